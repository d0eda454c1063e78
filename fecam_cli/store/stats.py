"""`stats.h5`: an `IncrementalClassifier`, and a header that says where it came from."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import IO, Any, Self

import h5py
import msgspec
import numpy as np
from numpy.typing import NDArray

from fecam_cli import progress
from fecam_cli.classifier.backend import NUMPY, Backend
from fecam_cli.classifier.calibrating import calibrated
from fecam_cli.classifier.confidence import Calibration
from fecam_cli.classifier.forms import ClassModel, model_from_record
from fecam_cli.classifier.formula import Formula, Space
from fecam_cli.classifier.held_out import ClassSamples
from fecam_cli.classifier.incremental import (
    NO_IMAGES,
    CounterExamples,
    Fingerprints,
    IncrementalClassifier,
    Summary,
    loader,
)
from fecam_cli.classifier.moments import Moments
from fecam_cli.data.samples import encode
from fecam_cli.errors import counted
from fecam_cli.limits import check_class_count, check_feature_dim
from fecam_cli.records import Source, Task, digest
from fecam_cli.settings import Settings
from fecam_cli.store import hdf5
from fecam_cli.store.files import explained_writing

FORMAT = "fecam-stats"
VERSION = 3


@dataclass(frozen=True, kw_only=True)
class StatsHeader:
    """How a classifier was made, and what it was taught since."""

    given: dict[str, Any] = field(default_factory=dict)  # the settings that the user chose
    settings: dict[str, Any] = field(default_factory=dict)  # all of them, resolved
    formula: Formula
    space: Space  # of the moments
    source: Source
    features: str | None = None  # identity of the store that `fit` read
    tasks: list[Task] = field(default_factory=list)  # those fitted
    pending: list[Task] = field(default_factory=list)  # those that `fit` has yet to bring in
    added: dict[str, str] = field(default_factory=dict)  # a digest of what each class was taught
    approximate: list[str] = field(default_factory=list)  # merged though they shared some images
    # The `name_digest` of each name that a class had before. A class that has lost all its images
    # keeps an entry, so that `forget` still knows of it.
    former_names: dict[str, list[str]] = field(default_factory=dict)
    # The fingerprints of the photos that `relabel` has moved, whose folders no longer decide.
    relabelled: list[int] = field(default_factory=list)
    from_file: list[str] = field(default_factory=list)  # those of `given` that fecam.toml gave
    edited: bool = False  # `add` or `forget` has changed the tasks since they were planned
    # Classes were forgotten, and the run has no record of which. None: see `migrate.py`.
    unrecorded: bool | None = None
    feature_names: list[str] | None = None  # of the columns that `FeCAM` was fitted on
    min_confidence: float | None = None  # below which an answer is unknown
    keeps_index: bool = True  # of the photos, in `photos.h5`
    # The network was trained on photos that were in a class when that was forgotten.
    network_remembers: bool = False
    unsettled: int = 0  # photos that have come or gone since all classes were fitted

    @property
    def class_names(self) -> list[str]:
        """The classes in the order learned."""
        return list(dict.fromkeys(name for task in self.tasks for name in task.classes))

    @property
    def planned_names(self) -> list[str]:
        """The classes that are learned, and those of the pending tasks."""
        tasks = self.tasks + self.pending
        return list(dict.fromkeys(name for task in tasks for name in task.classes))

    @property
    def identity(self) -> str:
        """A digest of all that decides the distances. Results hold it, so it must never change."""
        formula = {k: v for k, v in vars(self.formula).items() if k != "rank" or v}
        return digest(msgspec.to_builtins([formula, self.features, self.tasks, self.added]))

    def describe(self) -> str:
        fitted, classes = len(self.tasks), counted(len(self.class_names), "class")
        extent = f"tasks 0 to {fitted - 1}" if fitted > 1 else "task 0"
        extent += f" ({len(self.pending)} more to come)" if self.pending else ""
        extent = f"{classes}, {extent}" if self.features else classes
        return f"{extent}, by {self.formula.method} ({self.formula.describe()})"

    def with_formula(self, given: Settings, formula: Formula) -> Self:
        """Return the header with this formula, which the choices `given` have led to."""

        def others(values: dict[str, Any]) -> dict[str, Any]:
            return Settings.recorded(values).without("classifier").given()

        return replace(
            self,
            formula=formula,
            given=others(self.given) | given.given(),
            settings=others(self.settings) | formula.settings(),
        )

    def with_min_confidence(self, least: float | None) -> Self:
        """Return the header with this least confidence, if one is given. At 0, it has none."""
        return self if least is None else replace(self, min_confidence=least or None)

    def with_added(self, classes: Mapping[str, tuple[NDArray[Any], Fingerprints]]) -> Self:
        """Return the header as it is once these classes have learned these features."""
        marks = {
            name: digest(self.added.get(name), len(rows), rows.sum(axis=0).tolist())
            for name, (rows, _) in classes.items()
        }
        return replace(self, added=self.added | marks, edited=self.edited or bool(marks))

    def without(self, gone: frozenset[str]) -> Self:
        """Return the header as it is once these classes are forgotten."""
        pending = [task.without(gone) for task in self.pending]
        return replace(
            self,
            source=self.source.hiding(gone),
            pending=[task for task in pending if task.classes],
            added={name: mark for name, mark in self.added.items() if name not in gone},
            approximate=[name for name in self.approximate if name not in gone],
            former_names={k: names for k, names in self.former_names.items() if k not in gone},
            edited=True,
        )

    def empty_classifier(self) -> IncrementalClassifier:
        """Return a classifier with this header's formula and no class."""
        space = self.formula.space if self.formula.rank else self.space
        return IncrementalClassifier(
            formula=self.formula, space=space, feature_dim=self.source.width
        )


@dataclass(frozen=True)
class _Record:
    """Loads moments or a model from a file. A writer that finds one copies it unread."""

    reader: hdf5.Reader
    name: str
    owner: str | None = None  # the class, if these are its moments

    def __call__(self) -> Any:
        with self.reader.checked(self.owner):
            record = hdf5.get_record(self.reader.file, self.name)
            return model_from_record(record) if self.owner is None else Moments.from_record(record)

    def copy_to(self, file: h5py.File, name: str, base: hdf5.Reader | None) -> None:
        """Put the record into a file, unless that began as a copy of a `base` that has it there."""
        if self.reader is base and self.name == name:
            return
        with self.reader.checked(self.owner):  # so that damage is not taken for a failed write
            h5py.h5d.open(self.reader.file.id, self.name.encode())
        hdf5.copy_record(self.reader.file, self.name, file, name)


class StatsFile(hdf5.Reader):
    """An open `stats.h5`, from the disk or from `data` in memory."""

    def __init__(self, path: Path, data: IO[bytes] | None = None) -> None:
        super().__init__(path, FORMAT, VERSION, data)
        self.header = self.read_header(StatsHeader)
        check_feature_dim(self.header.source.width, path)
        check_class_count(len(self.header.class_names), path)

    def _fingerprints(self, dataset: str) -> dict[tuple[int, int], Fingerprints]:
        """Return the fingerprints in a dataset, by their task and their class's number."""
        images = self.optional(dataset)
        if images is None or not len(images):
            return {}
        tasks, classes, fingerprints = images["task"], images["class"], images["fingerprint"]
        starts = np.flatnonzero(np.r_[True, np.diff(tasks) | np.diff(classes)])
        owners = zip(tasks[starts].tolist(), classes[starts].tolist(), strict=True)
        return dict(zip(owners, np.split(fingerprints, starts[1:]), strict=True))

    @cached_property
    def classifier(self) -> IncrementalClassifier:
        """The classifier, which reads its moments and models from this file as it needs them."""
        numbers = {name: number for number, name in enumerate(self.header.class_names)}

        def summary(group: str, task: int, name: str) -> Summary:
            record = _Record(self, f"{group}/{task}/{numbers[name]}", name)
            return Summary(record, images[group].get((task, numbers[name]), NO_IMAGES))

        images = {group: self._fingerprints(dataset) for group, dataset in _IMAGES.items()}
        whole = replace(
            self.header.empty_classifier(),
            tasks=self.header.tasks,
            summaries={
                (index, name): summary("moments", index, name)
                for index, task in enumerate(self.header.tasks)
                for name in task.classes
            },
            models={name: _Record(self, f"classes/{number}") for name, number in numbers.items()},
            shared=cache(partial(self.optional, "shared")),
            prior=self._optional_record("prior"),
            unsettled=self.header.unsettled,
        )
        with self.checked():
            apart = set(self.file.get("taught/0", ()))
        # Where no part of an added class is kept apart, all of it counts as taught.
        taught = {
            name: summary("taught", 0, name) if str(numbers[name]) in apart else whole.summary(name)
            for name in self.header.added
        }
        whole = replace(whole, taught=taught)
        if "centres" not in self:  # as in the versions before 3
            return whole
        centres = dict(zip(numbers, map(loader, self.array("centres")), strict=True))
        return replace(
            whole,
            cached_centres=centres,
            counter_examples=self._counter_examples(),
            trained_images=self.array("trained_images") if "trained_images" in self else NO_IMAGES,
            calibration=self._calibration(),
        )

    def _counter_examples(self) -> CounterExamples:
        if "counter_examples" not in self:
            return CounterExamples()
        return CounterExamples(self.array("counter_examples"), self.array("counter_images"))

    def _optional_record(self, name: str) -> dict[str, Any] | None:
        with self.checked():
            return hdf5.get_record(self.file, name) if name in self.file else None

    def _calibration(self) -> Calibration | None:
        record = self._optional_record("calibration")
        return Calibration(**{k: float(value) for k, value in record.items()}) if record else None


_IMAGES = {"moments": "images", "taught": "taught_images"}  # each group's list of fingerprints


def _put_summaries(
    file: h5py.File,
    group: str,
    summaries: Mapping[tuple[int, int], Summary],
    feature_dim: int,
    base: StatsFile | None,
) -> dict[Summary, Summary]:
    """Write moments by task and class number. Returns those that now load from `file` instead."""
    keys = {f"{group}/{task}/{number}": each for (task, number), each in sorted(summaries.items())}
    present = set(file.get(group, ()))
    for task in sorted({task for task, _ in summaries if str(task) not in present}):
        file.create_group(f"{group}/{task}")
    fresh = {}
    for key, summary in keys.items():
        if isinstance(summary.moments, _Record):
            summary.moments.copy_to(file, key, base)
        else:
            fresh[key] = summary
    measured = NUMPY.map(lambda summary: summary.moments(), fresh.values(), feature_dim)
    with progress.track("Measuring", len(fresh), "classes") as advance:
        for key, moments in zip(fresh, measured, strict=True):
            hdf5.put_record(file, key, moments.record())
            advance(1)

    sizes = [len(each.fingerprints) for each in keys.values()]
    images = np.empty(sum(sizes), [("task", "u4"), ("class", "u4"), ("fingerprint", "u8")])
    images["task"], images["class"] = np.repeat(sorted(summaries), sizes, axis=0).T
    images["fingerprint"] = np.concatenate([np.sort(each.fingerprints) for each in keys.values()])
    hdf5.put(file, _IMAGES[group], images)

    def reread(key: str) -> Moments:
        return Moments.from_record(hdf5.get_record(file, key))

    return {each: replace(each, moments=partial(reread, key)) for key, each in fresh.items()}


def _put_prior(file: h5py.File, classifier: IncrementalClassifier) -> None:
    """Write what the method has learned from all classes together, if anything."""
    shared = classifier.shared()
    if shared is not None:
        hdf5.put(file, "shared", shared)
    hdf5.discard(file, "prior")
    if classifier.prior:
        hdf5.put_record(file, "prior", dict(classifier.prior))


def _put_models(
    file: h5py.File, classifier: IncrementalClassifier, backend: Backend, base: StatsFile | None
) -> IncrementalClassifier:
    """Write every class's model. Returns a classifier that loads the new ones from `file`."""

    def reread(key: str) -> ClassModel:
        return model_from_record(hdf5.get_record(file, key))

    classifier, derived = classifier.derive_missing_models(backend)
    if not (base and classifier.keeps_prior):  # or the copy has them already
        _put_prior(file, classifier)
    file.require_group("classes")
    models = dict(classifier.models)
    with progress.track("Fitting", len(classifier.names), "classes") as advance:
        for number, name in enumerate(classifier.names):
            key, load_model = f"classes/{number}", models.get(name)
            if isinstance(load_model, _Record):
                load_model.copy_to(file, key, base)
            else:
                hdf5.put_record(file, key, vars(load_model() if load_model else next(derived)))
                models[name] = partial(reread, key)
            advance(1)
    return replace(classifier, models=models)


def _put_calibration(
    file: h5py.File, classifier: IncrementalClassifier, samples: Mapping[str, ClassSamples]
) -> None:
    """Write what a `Judge` is made of, with a calibration that is fitted on these samples."""
    table = classifier.centres.table
    hdf5.put(file, "centres", table)
    centres = dict(zip(classifier.names, map(loader, table), strict=True))
    calibration = classifier.calibration
    if samples:
        calibration = calibrated(replace(classifier, cached_centres=centres), samples).calibration
    for name in ("calibration", "counter_examples", "counter_images", "trained_images"):
        hdf5.discard(file, name)
    if calibration:
        hdf5.put_record(file, "calibration", vars(calibration))
    if classifier.counter_examples:
        hdf5.put(file, "counter_examples", classifier.counter_examples.features)
        hdf5.put(file, "counter_images", classifier.counter_examples.fingerprints)
    if len(classifier.trained_images):
        hdf5.put(file, "trained_images", classifier.trained_images)


def write_stats(
    target: Path | IO[bytes],
    header: StatsHeader,
    classifier: IncrementalClassifier,
    backend: Backend = NUMPY,
    base: StatsFile | None = None,
    samples: Mapping[str, ClassSamples] | None = None,
) -> StatsHeader:
    """Stream a classifier into a new file. Returns the header, with the classifier's tasks.

    Its calibration is fitted anew on any `samples`, which are not written.

    A classifier that has only grown since a `base` is written as a copy of its bytes, in which the
    changed records are replaced. That leaves traces of the old ones, so nothing may be unlearned.
    """
    if not classifier.keeps_prior:
        classifier = classifier.settled()
    header = replace(
        header, tasks=list(classifier.tasks), space=classifier.space, unsettled=classifier.unsettled
    )
    numbers = {name: number for number, name in enumerate(classifier.names)}
    summaries = {(task, numbers[name]): s for (task, name), s in classifier.summaries.items()}
    # A class that has images from both a data set and `add` keeps the added part a second time.
    added_parts = {
        (0, numbers[name]): added
        for name, added in classifier.taught.items()
        if added is not classifier.summary(name)
    }
    with ExitStack() as stack:
        if base:  # any failure but the system's refusal to write comes from damage to it
            stack.enter_context(base.checked())
            stack.enter_context(explained_writing(base.path))
        file = stack.enter_context(
            hdf5.creating(target, FORMAT, VERSION, header, base.path if base else None)
        )
        hdf5.put(file, "class_names", encode(numbers))
        written = _put_summaries(file, "moments", summaries, classifier.feature_dim, base)
        if added_parts:
            _put_summaries(file, "taught", added_parts, classifier.feature_dim, base)
        loaders = {key: written.get(each, each) for key, each in classifier.summaries.items()}
        classifier = _put_models(file, replace(classifier, summaries=loaders), backend, base)
        _put_calibration(file, classifier, samples or {})
    return header
