"""The files of a run as they stand at one moment: their headers, and any damage to them."""

import logging
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from fecam_cli.data.splits import SPLITS
from fecam_cli.errors import FecamError, MissingInputError, UsageError, some
from fecam_cli.records import Task, name_digest
from fecam_cli.run.config import EXTRACTION_SETTINGS, Recorded
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.history import History
from fecam_cli.run.paths import relocated, shortened
from fecam_cli.settings import Settings
from fecam_cli.store import migrate
from fecam_cli.store.checkpoint import CheckpointHeader, is_checkpoint, read_checkpoint_header
from fecam_cli.store.features import FeaturesHeader, FeatureStore, salvage_header, store_exists
from fecam_cli.store.files import DamagedFileError
from fecam_cli.store.forgotten import Forgotten, read_forgotten
from fecam_cli.store.parts import Parts
from fecam_cli.store.photo_index import PhotoIndex, read_index
from fecam_cli.store.stats import StatsFile, StatsHeader

log = logging.getLogger(__name__)

Value = TypeVar("Value")
Header = TypeVar("Header", CheckpointHeader, FeaturesHeader, StatsHeader)


def no_classifier(directory: RunDirectory) -> FecamError:
    """Return the error for a run that has no classifier."""
    remedy = "teach it photos with `fecam add`, or make one from a data set with `fecam fit`"
    if History(directory.history).undone.copies_of(directory.stats):
        remedy = "bring it back with `fecam redo`, or begin a new one with `fecam add`"
    return FecamError(f"there is no classifier in {directory.root}", remedy)


class RunFiles:
    """Open files of a run. One that is missing or damaged is `None`; `damage` tells which.

    `store_folder` names the feature store, which is otherwise the one that the classifier was
    fitted on. `latest` gives the newest version of a file, which an open edit may have written.
    """

    def __init__(
        self,
        directory: RunDirectory,
        store_folder: str | None = None,
        latest: Callable[[Path], Path] = Path,
    ) -> None:
        self.directory, self._latest, self._open_files = directory, latest, ExitStack()
        self.damage: dict[Path, DamagedFileError] = {}
        self.history = History(directory.history)
        self.backbone = self._read(directory.backbone, self._read_checkpoint)
        self.training = self._read(directory.training, self._read_checkpoint)
        self.stats_file = self._read(directory.stats, self._open_stats)
        self.stats = self._relocated(self.stats_file.header) if self.stats_file else None
        self.has_stats_file = self.stats is not None or directory.stats in self.damage

        named = store_folder or (self.stats and self.stats.settings.get("features"))
        self.store_folder = Path(named or directory.features)
        self.owns_store = directory.owns(self.store_folder)
        # A link out of the run is not shared, since it may lead to scratch space.
        self.shares_store = bool(named) and not self.owns_store
        self.has_store_files = store_exists(self.store_folder)  # even damaged ones
        self.parts = Parts(self.store_folder)
        self.extraction_job = self._read(self.store_folder, lambda _: self.parts.job())
        self.store = self._read(self.store_folder, self._open_store)

    def close(self) -> None:
        """Close the files. Their headers can still be used."""
        self._open_files.close()

    def _read(self, path: Path, read: Callable[[Path], Value]) -> Value | None:
        try:
            return read(path)
        except FileNotFoundError:
            return None
        except DamagedFileError as error:
            self.damage[path] = error
            for each in filter(None, (error, error.__cause__)):  # or they keep the file open
                traceback.clear_frames(each.__traceback__)
            return None

    def _read_checkpoint(self, path: Path) -> CheckpointHeader:
        return self._relocated(read_checkpoint_header(path))

    def _open_stats(self, path: Path) -> StatsFile:
        return self._open_files.enter_context(StatsFile(self._latest(path)))

    def _open_store(self, folder: Path) -> FeatureStore | None:
        if not self.has_store_files:
            return None
        return self._open_files.enter_context(FeatureStore(folder))

    def _relocated(self, header: Header) -> Header:
        """Return the header with its paths into the run directory leading to where that is now."""
        root = self.directory.root
        return replace(
            header,
            given=relocated(root, header.given, "features"),
            settings=relocated(root, header.settings, "features"),
        )

    def require_stats(self) -> StatsFile:
        """Return the open classifier file, or raise the error that says why there is none."""
        if self.stats_file is None:
            raise self.damage.get(self.directory.stats) or no_classifier(self.directory)
        return self.stats_file

    def require_header(self) -> StatsHeader:
        """Return the classifier's header, or raise the error that says why there is none."""
        return self._relocated(self.require_stats().header)

    def missing_store(self) -> FecamError:
        """Return the error for work that needs a whole feature store, where there is none."""
        if self.store_folder in self.damage:
            return self.damage[self.store_folder]
        cause = f"there are no features in {self.store_folder}"
        if self.extraction_job:
            missing = self.parts.describe_missing(self.extraction_job)
            cause = f"the extraction into {self.store_folder} is unfinished; {missing}"
        return MissingInputError(cause, stage="extract")

    def require_store(self) -> FeatureStore:
        """Return the open feature store, or raise the error that says why there is none."""
        if self.store is None:
            raise self.missing_store()
        if self.extraction_job:
            log.warning("using the earlier features, as %s", self.missing_store())
        return self.store

    @property
    def is_blank(self) -> bool:
        """Whether no stage has left anything, not even a damaged file."""
        left = (self.damage, self.stats, self.has_store_files, self.extraction_job)
        return not (any(left) or self.backbone or self.training)

    @property
    def added_classes(self) -> list[str]:
        """The classes that have images from `add`, which the run cannot read again."""
        return list(self.stats.added) if self.stats else []

    @property
    def counter_example_count(self) -> int:
        """The number of the classifier's counter-examples, if that can be read."""
        with suppress(DamagedFileError):  # it is reported where that part is used
            if self.stats_file:
                return len(self.stats_file.classifier.counter_examples)
        return 0

    def image_counts(self) -> dict[str, int]:
        """Return the number of samples in each class of the classifier, if that can be read."""
        if self.stats_file is None:
            return {}
        header, counts = self.stats_file.header, Counter[str]()
        is_as_fitted = not (header.edited or self.is_fitted_on_other_features)
        try:
            for (task, name), summary in self.stats_file.classifier.summaries.items():
                count = len(summary.fingerprints)  # lists are quicker to read than moments
                if not count and self.store and is_as_fitted:
                    count = len(self.store.train.samples.rows(header.tasks[task], name))
                counts[name] += count or summary.moments().count
        except DamagedFileError:  # it is reported where those parts are used
            return {}
        return dict(counts)

    @property
    def is_fitted_on_other_features(self) -> bool:
        """Whether the run has a classifier and a store, and the one is not of the other."""
        return bool(self.stats and self.store and self.store.header.identity != self.stats.features)

    @property
    def own_store_files(self) -> list[Path]:
        """The files of the feature store, if it is whole and the run's own."""
        if self.store is None or not self.owns_store:
            return []
        return [self.store_folder / f"{split}.h5" for split in SPLITS]

    @property
    def backbone_is_in_history(self) -> bool:
        """Whether the classifier's backbone was retrained, and only `undo` can bring it back."""
        network = self.stats.source.network if self.stats else None
        if network is None or (self.backbone and self.backbone.weights == network.weights):
            return False
        copies = self.history.done.copies_of(self.directory.backbone)
        return any(read_checkpoint_header(copy).weights == network.weights for copy in copies)

    @cached_property
    def extraction_of_classifier(self) -> FeaturesHeader | None:
        """The header of the store that would go with the classifier, as far as that tells."""
        if self.stats is None:
            return None
        settings = Settings.recorded(self.stats.settings).only(*EXTRACTION_SETTINGS)
        settings = replace(settings, **dict.fromkeys(self.stats.from_file))
        network = self.stats.source.network
        if network and network.precision == "float32":
            settings = settings.over(Settings(amp=False))
        if network and network.file and not network.trained_on:
            settings = settings.over(Settings(checkpoint=network.file))
        values = relocated(self.directory.root, settings.given())
        return FeaturesHeader(identity="", given=values, settings=values, source=self.stats.source)

    @cached_property
    def last_extraction(self) -> FeaturesHeader | None:
        """What the last extraction was asked for, be it unfinished, whole, damaged or deleted."""
        latest = self.extraction_job or self.store
        header = latest.header if latest else salvage_header(self.store_folder)
        return self._relocated(header) if header else self.extraction_of_classifier

    def recorded(self, asked: Settings) -> Recorded:
        """Return all that `resolve` needs to know of these files, and of any that `asked` names."""
        return Recorded(
            backbone=self.backbone,
            training=self.training,
            extraction=self.last_extraction,
            store=self._relocated(self.store.header) if self.store else None,
            classifier=self.stats,
            other_checkpoints=self._named_checkpoints(asked),
            has_backbone_file=self.directory.backbone.exists(),
            has_store_files=self.has_store_files,
            is_extracting=self.extraction_job is not None,
            shares_store=self.shares_store,
            is_blank=self.is_blank,
        )

    def _named_checkpoints(self, asked: Settings) -> dict[str, CheckpointHeader]:
        """Return the header of each checkpoint that `asked` or the last extraction names."""
        names = [asked.backbone, asked.checkpoint]
        if last := self.last_extraction:
            names += [last.given.get("backbone"), last.given.get("checkpoint")]
            names.append(last.source.network.file if last.source.network else None)
        headers = {}
        for name in filter(None, dict.fromkeys(names)):
            with suppress(DamagedFileError):  # it is reported if the file is used
                if Path(name).is_file() and is_checkpoint(Path(name)):
                    headers[name] = self._read_checkpoint(Path(name))
        return headers

    @cached_property
    def index(self) -> PhotoIndex:
        """The index of the classifier's photos. It is empty if the run has none that it can use."""
        network = self.stats.source.network if self.stats and self.stats.keeps_index else None
        if network is None:
            return PhotoIndex()
        try:
            header, index = read_index(self._latest(self.directory.index))
        except FileNotFoundError:
            return PhotoIndex()
        except DamagedFileError as error:
            log.warning("going on without it, as %s. `fecam improve FOLDER` makes it anew", error)
            return PhotoIndex()
        return index if network.is_same_as(header.network) else PhotoIndex()

    @cached_property
    def forgotten(self) -> Forgotten:
        return read_forgotten(self._latest(self.directory.forgotten))

    def forgotten_among(self, trained_on: Task | None) -> frozenset[str]:
        """Return those of the classes that a network was trained on that this run has forgotten.

        The run's own checkpoint has a digest for each. Another, or one of fecam 0.2, has its name.
        """
        classes, erased = trained_on.classes if trained_on else [], set(self.forgotten.erased)
        found = erased.intersection(classes)
        # In a run with a data set, fecam 0.2 listed renamed classes too, so only a digest tells.
        if self.stats and self.stats.features is None:
            former = self.stats.former_names
            present = map(name_digest, [*self.stats.class_names, *former])
            gone = erased.difference(present, *former.values())
            found.update(name for name in classes if name_digest(name) in gone)
        return frozenset(found)

    @property
    def network_remembers(self) -> bool:
        """Whether the last training of the classifier's network had photos that were forgotten."""
        network = self.stats.source.network if self.stats else None
        if not (self.stats and network and network.trained_on):
            return False
        return self.stats.network_remembers or bool(self.forgotten_among(network.trained_on))

    @cached_property
    def forgot_without_record(self) -> bool:
        """Whether classes may have been forgotten that `forgotten.json` does not list."""
        if self.stats is None:
            return False
        if self.stats.unrecorded is not None:
            return self.stats.unrecorded
        in_store = None
        if self.store and not self.is_fitted_on_other_features:
            in_store = self.store.train.samples.by_class.keys()
        return migrate.may_have_forgotten(
            was_edited=self.stats.edited,
            source=self.stats.source,
            fitted_store=self.stats.features,
            classes=self.stats.planned_names,
            classes_in_store=in_store,
            owns_store=self.owns_store,
        )

    def excluded_among(self, names: Sequence[str], warn: bool = False) -> frozenset[str]:
        """Return those classes of a data set that must stay out of the run."""
        absent: set[str] = set()
        if self.stats and self.forgot_without_record:
            absent = set(names).difference(self.stats.planned_names)
        if len(absent) == len(names):  # this is other data altogether
            absent = set()
        excluded = frozenset(n for n in names if n in absent or self.forgotten.excludes(n))
        if excluded and warn:
            log.warning(
                "leaving out the data set's images of %s, which this run %s forgotten or changed: "
                "such a class has only what `fecam add` teaches it",
                some(sorted(excluded)),
                "may have" if absent else "has",
            )
        return excluded

    def check_output(self, path: Path) -> None:
        """Refuse an output that would land on a file of the run, or on one of its inputs."""
        is_input = path.is_file() and str(path.resolve()) in self._input_paths()
        if is_input or self.directory.is_reserved(path):
            raise UsageError(
                f"{shortened(path)} belongs to the run", "choose another name for the output"
            )

    def _input_paths(self) -> set[str]:
        """Return the absolute paths of the files and folders that the run was made from."""
        values: list[object] = list(self.stats.settings.values()) if self.stats else []
        for header in filter(None, (self.extraction_of_classifier, self.last_extraction)):
            source = header.source
            values += [*header.settings.values(), source.file, *source.other_files]
            values.append(source.network and source.network.file)
        return {value for value in values if isinstance(value, str) and Path(value).is_absolute()}
