"""`Run`: one run directory, and all that can be done with it."""

# Most methods import their module when they are called. Each command is a process of its own, and
# should not wait for Pillow, matplotlib or torch unless it uses them.
from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fecam_cli import machine, progress
from fecam_cli.command_settings import settings_for
from fecam_cli.errors import FecamError, UsageError
from fecam_cli.run.arguments import PathLike, as_path, check_type, one_or_many
from fecam_cli.run.changes import Change
from fecam_cli.run.context import Context
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.paths import with_absolute_paths
from fecam_cli.run.writer import Writer
from fecam_cli.settings import DEFAULT_RUN_DIR, Settings
from fecam_cli.store.transaction import settle, sole_writer
from fecam_cli.wording import Wording, errors_worded, for_python

if TYPE_CHECKING:
    from fecam_cli.data.samples import Samples
    from fecam_cli.report.results import Result
    from fecam_cli.run.answers import Prediction, Predictor, ReloadingPredictor, Unreadable
    from fecam_cli.run.embedder import Embedder
    from fecam_cli.run.exporting import Export
    from fecam_cli.run.images import Images
    from fecam_cli.run.improvement.improving import Improvement
    from fecam_cli.run.networks import LoadedEncoders
    from fecam_cli.run.outputs import Drawing
    from fecam_cli.run.preparing import Inspection
    from fecam_cli.run.sorting import Sorting
    from fecam_cli.run.status import Status
    from fecam_cli.run.studies.tuning import Tuning
    from fecam_cli.run.taught import Taught
    from fecam_cli.store.checkpoint import CheckpointHeader
    from fecam_cli.store.features import Features

STREAMED_TOGETHER = 64  # the most images that `predict_each` answers at once
_WITHIN_AN_EDIT = (
    "add",
    "remove",
    "relabel",
    "rename",
    "combine",
    "predict",
    "status",
    "inspect",
    "assign",
    "embed",
)
_DRAWING = ("report", "analyses", "figures", "figure_format")
# The writer of each open `edit` block, by its thread and its run directory. Any `Run` on that
# directory joins it, or the block's end would overwrite what the other one wrote.
_open_edits: dict[tuple[int, Path], Writer] = {}


class Run:
    """A run directory. Each method does what the command of its name does, and returns its result.

    The keywords of a method are the command's flags, such as `img_size=64` for `--img-size 64`.
    Settings that are given here count as keywords of every call that has a use for them.

    An image is a path, a binary file or its bytes, a PIL image, or a uint8 array in RGB order. The
    path of a folder stands for all the images in it.

    A `Run` prints nothing: notes go to the logger `fecam_cli`, and the progress of long jobs to
    `on_progress`. Bad input raises `FecamError`. It loads its network once, sees the changes that
    other programs make, and may be called from several threads.
    """

    def __init__(
        self,
        path: PathLike | RunDirectory = DEFAULT_RUN_DIR,
        *,
        on_progress: progress.Callback | None = None,
        wording: Wording = for_python,
        **settings: Any,
    ) -> None:
        if not isinstance(path, RunDirectory):
            path = RunDirectory(as_path("path", path).absolute())
        check_type("on_progress", on_progress, Callable | None, "a function")
        self._directory = path
        self._on_progress, self._wording = on_progress, wording
        with errors_worded(wording):
            self._settings = with_absolute_paths(settings_for("init", settings))
        self._lock = threading.Lock()
        self.changes_made = 0  # how many calls and `edit` blocks have changed the run's files

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def path(self) -> Path:
        """The run directory."""
        return self._directory.root

    @property
    def classes(self) -> list[str]:
        """The names of the classes, in the order learned."""
        from fecam_cli.run.answers import open_classifier

        with self._call("status") as context:
            if not context.writer.latest(self._directory.stats).exists():
                return []
            with open_classifier(context) as stats:
                return stats.header.class_names

    # Teaching

    def add(
        self,
        images: Images,
        label: str | None = None,
        *,
        none: bool = False,
        force: bool = False,
        **settings: Any,
    ) -> Change:
        """Learn images of one class, or without a `label`, folders of class folders and lists.

        With `none` they are counter-examples, and images like them are unknown.
        """
        from fecam_cli.run import adding
        from fecam_cli.run.images import as_list

        with self._call("add", settings, force) as context:
            if _are_counter_examples(label, none):
                return adding.add_counter_examples(context, self._encoders, as_list(images))
            return adding.add(context, self._encoders, as_list(images), label)

    def remove(
        self, images: Images, label: str | None = None, *, none: bool = False, **settings: Any
    ) -> Change:
        """Unlearn these images of that class, or with `none` these counter-examples."""
        from fecam_cli.run import editing
        from fecam_cli.run.images import as_list

        with self._locked_call("remove", settings) as context:
            if _are_counter_examples(label, none):
                return editing.remove_counter_examples(context, self._encoders, as_list(images))
            if label is None:
                raise UsageError("the photos' class is not named", "give --label, or --none")
            return editing.remove(context, self._encoders, as_list(images), label)

    def remove_class(self, label: str) -> Change:
        """Unlearn a whole class. Unlike `forget` it erases nothing, so `undo` takes it back."""
        from fecam_cli.run import editing

        with self._locked_call("remove") as context:
            return editing.remove_class(context, label)

    def relabel(self, images: Images, label: str, **settings: Any) -> Change:
        """Move taught images to this class, from whichever classes have them."""
        from fecam_cli.run import editing
        from fecam_cli.run.images import as_list

        with self._locked_call("relabel", settings) as context:
            return editing.relabel(context, self._encoders, as_list(images), label)

    def assign(
        self,
        classes: Mapping[str, Images] | None = None,
        *,
        none: Images = (),
        remove: Images = (),
        **settings: Any,
    ) -> Change:
        """Give each class these images, be they new or taught as something else, in one step.

        Those in `none` become counter-examples, and those in `remove` are unlearned.
        """
        from fecam_cli.run import assigning
        from fecam_cli.run.images import as_list
        from fecam_cli.run.moving import Outside

        with self._call("assign", settings) as call, call.locked() as context:
            check_type("classes", classes, Mapping | None, "a dictionary from names to images")
            wishes = [
                *(classes or {}).items(),
                (Outside.NO_CLASS, none),
                (Outside.UNTAUGHT, remove),
            ]
            images: dict[Any, list[Any]] = {target: as_list(own) for target, own in wishes}
            return assigning.assign(context, self._encoders, images)

    def improve(
        self,
        photos: PathLike | Iterable[PathLike] = (),
        *,
        check: PathLike | None = None,
        minutes: float | None = None,
        force: bool = False,
        **settings: Any,
    ) -> Improvement:
        """Learn the same classes again, on the best network that it finds within the `minutes`.

        `photos` are folders to search for photos that have moved. `check` has photos to test on.
        """
        from fecam_cli.run.improvement import improving

        with self._locked_call("improve", settings, force) as context:
            check_type("minutes", minutes, int | float | None, "a number")
            folders = [as_path("photos", each) for each in one_or_many("photos", photos)]
            tests = None if check is None else as_path("check", check)
            return improving.improve(context, self._encoders, folders, tests, minutes)

    def rename(self, old: str, new: str, *, force: bool = False) -> Change:
        """Rename a class. With `force`, merge it into a class that has the new name."""
        from fecam_cli.run import editing

        with self._locked_call("rename", force=force) as context:
            return editing.rename(context, old, new)

    def combine(self, other: PathLike | Run, *, force: bool = False) -> Change:
        """Take in the classes of another run on the same network. No image counts twice."""
        from fecam_cli.run import combining

        path = other.path if isinstance(other, Run) else as_path("other", other)
        with self._locked_call("combine", force=force) as context:
            return combining.combine(context, path)

    def forget(self, classes: str | Iterable[str]) -> Change:
        """Take these classes out of every file of the run. That cannot be undone."""
        from fecam_cli.run import forgetting

        with self._locked_call("forget") as context:
            return forgetting.forget(context, self._encoders, one_or_many("classes", classes))

    def undo(self, *, force: bool = False) -> Change:
        """Take back the last step. The result describes that step."""
        from fecam_cli.run import undoing

        with self._locked_call("undo", force=force) as context:
            return undoing.undo(context)

    def redo(self, *, force: bool = False) -> Change:
        """Bring back the step that `undo` took back last."""
        from fecam_cli.run import undoing

        with self._locked_call("redo", force=force) as context:
            return undoing.redo(context)

    @contextmanager
    def edit(self, description: str | None = None) -> Iterator[Run]:
        """Make a with-block's changes to the classes one step for `undo`.

        Other threads and programs see none of them until the block ends, and their own changes
        wait for that. If the block raises an error, the run stays as it was. A block inside another
        is only a part of the outer one, and takes nothing back by itself.
        """
        check_type("description", description, str | None, "text")
        place = self._place_of_edit()
        if place in _open_edits:
            yield self
            return
        writer = _open_edits[place] = Writer(self._directory)
        try:
            with sole_writer(self.path), writer.grouping(description):
                yield self
        finally:
            del _open_edits[place]
            self.changes_made += writer.has_committed

    # Answering

    def predict(
        self, images: Images, top: int = 3, *, keep_loaded: bool = True, **settings: Any
    ) -> list[Prediction]:
        """Return each image's `label`, `confidence`, `unknown`, `novelty` and `top` classes.

        The classes stay in memory for the next call. Without `keep_loaded` they are read one by
        one instead, which suits a single call on a large classifier.
        """
        from fecam_cli.run import answers
        from fecam_cli.run.images import as_list

        with self._call("predict", settings) as context:
            if keep_loaded:
                return answers.predict(
                    context, self._predictor.latest(context), as_list(images), top
                )
            with answers.streaming_predictor(context, self._encoders) as predictor:
                return answers.predict(context, predictor, as_list(images), top)

    def predict_each(
        self, images: Images, top: int = 3, **settings: Any
    ) -> Iterator[Prediction | Unreadable]:
        """Yield an answer for each image as the images arrive, from the classes at that moment.

        With `skip_broken`, an image that cannot be read gets its `path` and the `error`.
        """
        from fecam_cli.data.samples import Samples
        from fecam_cli.run.answers import check_top
        from fecam_cli.run.images import as_iterable, each_sample

        with self._call("predict", settings) as context:
            check_top(top)
            reading = self._predictor.latest(context).settings
            samples = each_sample(as_iterable(images), reading, lenient=True)
        for group in machine.batches_as_ready(samples, STREAMED_TOGETHER):
            with self._call("predict", settings) as context:
                answers = self._predictor.latest(context).predict_all(Samples.of(group), top)
            yield from answers

    def predictor(self, **settings: Any) -> Predictor:
        """Return the classifier as it is now, loaded with its network, as a server needs it."""
        with self._call("predict", settings) as context:
            return self._predictor.latest(context)

    def embed(self, images: Images, **settings: Any) -> Features:
        """Return the features (images, D) that the classifier would learn from these images."""
        from fecam_cli.run import answers
        from fecam_cli.run.images import as_list

        with self._call("embed", settings) as context:
            return answers.features_of(context, self._encoders, as_list(images))

    def sort(
        self,
        photos: PathLike | Iterable[PathLike],
        into: PathLike,
        *,
        link: bool = False,
        **settings: Any,
    ) -> Sorting:
        """Copy or `link` unlabelled photos into a folder for each class, new group or doubt."""
        from fecam_cli.run import sorting

        with self._call("sort", settings) as context:
            check_type("link", link, bool, "True or False")
            heaps = [as_path("photos", each) for each in one_or_many("photos", photos)]
            return sorting.sort(context, self._encoders, heaps, as_path("into", into), link)

    def embedder(self, photos: Samples, **settings: Any) -> Embedder:
        """Return what `embed` would use for these photos, for a page that reads them in turn."""
        from fecam_cli.run.photo_network import heap_embedder

        with self._call("teach", settings) as context:
            return heap_embedder(context, self._encoders, photos)

    def taught(self, **settings: Any) -> Taught:
        """Return the classifier and its photos as they are now, in memory, as a page needs them."""
        from fecam_cli.run.taught import read_taught

        with self._call("teach", settings) as context:
            return read_taught(context)

    def bundle(self, folder: PathLike, **settings: Any) -> Run:
        """Copy the classifier into a folder that needs no torch or download, and return that."""
        from fecam_cli.run import bundling

        with self._locked_call("bundle", settings) as context:
            bundling.bundle(context, as_path("folder", folder))
        return Run(folder, on_progress=self._on_progress, wording=self._wording)

    def export(self, file: PathLike, *, force: bool = False, **settings: Any) -> Export:
        """Write the network and the classifier as one ONNX graph."""
        from fecam_cli.run import exporting

        with self._call("export", settings, force) as context:
            return exporting.export(context, as_path("file", file))

    # The four stages

    def train_base(self, *, force: bool = False, **settings: Any) -> CheckpointHeader | None:
        """Train the backbone on the base task, or resume that. Returns the checkpoint's header."""
        from fecam_cli.run import pipeline

        with self._call("train-base", settings, force) as context:
            return pipeline.run_train_base(context)

    def extract(self, *, force: bool = False, **settings: Any) -> bool:
        """Write the features of every image. Returns False while other shards have work left."""
        from fecam_cli.run import pipeline

        with self._call("extract", settings, force) as context:
            return pipeline.run_extract(context)

    def fit(self, task: int | None = None, *, force: bool = False, **settings: Any) -> None:
        """Bring the classifier up to date: with all tasks, or with those up to `task`."""
        from fecam_cli.run import pipeline

        with self._call("fit", settings, force, task) as context:
            pipeline.run_fit(context)

    def evaluate(
        self,
        folder: PathLike | None = None,
        *,
        distances: PathLike | None = None,
        last: bool = False,
        force: bool = False,
        **settings: Any,
    ) -> Result:
        """Score the test split after each task, or the labelled photos in `folder`."""
        from fecam_cli.run import pipeline

        drawing = _take_drawing(settings)
        file = as_path("distances", distances) if distances else None
        if folder is None:
            with self._call("evaluate", settings, force) as context:
                return pipeline.run_evaluate(context, drawing, file, last)

        from fecam_cli.run.folder_evaluation import evaluate_folder

        with self._locked_call("evaluate", settings, force) as context:
            if last:
                raise UsageError("--last would have no effect, as photos are scored just once")
            photos = as_path("folder", folder)
            return evaluate_folder(context, self._encoders, photos, drawing, file)

    def run(
        self, task: int | None = None, *, force: bool = False, **settings: Any
    ) -> Result | None:
        """Run every stage that is missing or stale. Returns None if other shards have work left."""
        from fecam_cli.run import pipeline

        drawing = _take_drawing(settings)
        with self._call("run", settings, force, task) as context:
            return pipeline.run_all(context, drawing)

    def status(self, **settings: Any) -> Status:
        """Return what the run holds, what is stale, and what to do next."""
        from fecam_cli.run.status import status

        with self._call("status", settings) as context:
            return status(context, self._wording)

    # Preparing

    def init(self, *, force: bool = False, **settings: Any) -> None:
        """Write these settings, and those of any preset, to `fecam.toml`."""
        from fecam_cli.run import preparing

        with self._call("init", settings, force) as context:
            preparing.init(context)

    def inspect(self, dataset: PathLike, **settings: Any) -> Inspection:
        """Return how a data set would be read: its splits, classes and counts."""
        from fecam_cli.run import preparing

        with self._call("inspect", settings) as context:
            check_type("dataset", dataset, str | os.PathLike, "a name or a path")
            named = with_absolute_paths(Settings(dataset=os.fspath(dataset)))
            return preparing.inspect(context.reopened(flags=named.over(context.flags)))

    def fetch(self, **settings: Any) -> None:
        """Download the data and the weights, for machines with no network."""
        from fecam_cli.run import preparing

        with self._call("fetch", settings) as context:
            preparing.fetch(context)

    def import_features(
        self, files: PathLike | Iterable[PathLike], *, force: bool = False, **settings: Any
    ) -> None:
        """Make the feature store from features that were computed elsewhere."""
        from fecam_cli.run.stages.making_features import import_features

        with self._call("import", settings, force) as context:
            import_features(context, [as_path("files", f) for f in one_or_many("files", files)])

    # Studying

    def tune(
        self,
        grid: Mapping[str, Sequence[Any]] | None = None,
        *,
        all_tasks: bool = False,
        seeds: Iterable[int] = (),
        **settings: Any,
    ) -> Tuning:
        """Score each combination in a `grid`, such as {"gamma1": [1, 10]}, on validation rows."""
        from fecam_cli.run.studies.tuning import tune

        with self._call("tune", settings) as context:
            return tune(context, grid or {}, list(seeds), all_tasks, self._wording)

    def compare(
        self,
        methods: str | Iterable[str] = (),
        seeds: Iterable[int] = (),
        *,
        force: bool = False,
        **settings: Any,
    ) -> list[Result]:
        """Score several methods on the same tasks. By default, all that need no training."""
        from fecam_cli.run.studies.compare import compare

        drawing = _take_drawing(settings)
        with self._call("compare", settings, force) as context:
            return compare(context, one_or_many("methods", methods), list(seeds), drawing)

    def ablate(
        self, seeds: Iterable[int] = (), *, force: bool = False, **settings: Any
    ) -> list[Result]:
        """Score the nine rows of the paper's ablation."""
        from fecam_cli.run.studies.ablation import ablate

        drawing = _take_drawing(settings)
        with self._call("ablate", settings, force) as context:
            return ablate(context, list(seeds), drawing)

    def table(
        self,
        sources: PathLike | Iterable[PathLike] = (),
        rows: str | Iterable[str] = (),
        **settings: Any,
    ) -> list[Result]:
        """Return a row for each experiment in some runs and logs, or in this run.

        `rows` chooses some by their labels, in its order. "NEW=LABEL" renames one.
        """
        from fecam_cli.run.studies import tables

        drawing = _take_drawing(settings)
        with self._call("table", settings) as context:
            drawing.check(context.files)
            found = tables.collect(one_or_many("sources", sources) or [str(self.path)])
            chosen = tables.choose(found, one_or_many("rows", rows))
            drawing.draw("", chosen, None)
            return chosen

    # What all calls share

    @property
    def _encoders(self) -> LoadedEncoders:
        with self._lock:
            return self._loaded[0]

    @property
    def _predictor(self) -> ReloadingPredictor:
        with self._lock:
            return self._loaded[1]

    @cached_property
    def _loaded(self) -> tuple[LoadedEncoders, ReloadingPredictor]:
        """What stays in memory between calls."""
        from fecam_cli.run.answers import ReloadingPredictor
        from fecam_cli.run.networks import LoadedEncoders

        encoders = LoadedEncoders()
        return encoders, ReloadingPredictor(encoders)

    def _place_of_edit(self) -> tuple[int, Path]:
        return threading.get_ident(), self.path.resolve()

    @contextmanager
    def _call(
        self,
        command: str,
        keywords: Mapping[str, Any] | None = None,
        force: bool = False,
        last_task: int | None = None,
    ) -> Iterator[Context]:
        """Yield the context of one call, and complete and word any error that it raises."""
        check_type("force", force, bool, "True or False")
        edit = _open_edits.get(self._place_of_edit())
        writer = edit or Writer(self._directory)
        with errors_worded(self._wording), progress.reporting_to(self._on_progress):
            if edit and command not in _WITHIN_AN_EDIT:
                raise UsageError(
                    f"`fecam {command}` cannot be part of an edit", "call it afterwards"
                )
            own_flags = with_absolute_paths(settings_for(command, keywords or {}))
            settle(self.path)  # completes any change that a killed program had committed
            context = Context(
                directory=self._directory,
                writer=writer,
                flags=own_flags.over(self._settings),
                own_flags=own_flags,
                force=force,
                rebuild=force,
                last_task=last_task,
            )
            try:
                with context:
                    yield context
            except FecamError as error:
                from fecam_cli.run.advice import with_remedy

                with context.reopened() as now:
                    completed = with_remedy(now, error)
                if completed is error:
                    raise
                raise completed from error
            finally:
                if not edit:
                    self.changes_made += writer.has_committed

    @contextmanager
    def _locked_call(
        self, command: str, keywords: Mapping[str, Any] | None = None, force: bool = False
    ) -> Iterator[Context]:
        """Like `_call`, but once no other program writes to the run, which must exist."""
        with self._call(command, keywords, force) as context:
            if not self.path.exists():  # the lock would make an empty run directory
                context.files.require_stats()
            with context.locked() as locked:
                yield locked


def _are_counter_examples(label: str | None, none: bool) -> bool:
    check_type("none", none, bool, "True or False")
    if none and label is not None:
        raise UsageError("--none is for photos of no class", "give that or --label, not both")
    return none


def _take_drawing(keywords: dict[str, Any]) -> Drawing:
    """Take the keywords that ask for a page or for figures out of `keywords`, and return them."""
    from fecam_cli.run.outputs import Drawing

    values = {name: keywords.pop(name) for name in _DRAWING if name in keywords}
    if values.get("figures"):
        values["figures"] = as_path("figures", values["figures"])
    return Drawing(**values)
