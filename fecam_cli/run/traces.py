"""Where a run holds a class, and under which names. `forget` erases what this module finds."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.data.sorted_folders import was_written_by_sort
from fecam_cli.errors import FecamError
from fecam_cli.records import name_digest
from fecam_cli.report.results import Result
from fecam_cli.run.class_names import existing_class, find_class, tidy_name
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.files import RunFiles
from fecam_cli.store.features import PARTS, FeatureStore, salvage_header, store_exists
from fecam_cli.store.files import DamagedFileError
from fecam_cli.store.parts import Parts
from fecam_cli.store.stats import StatsFile

log = logging.getLogger(__name__)


class Folders(NamedTuple):
    """The folders inside a run directory that may hold classes, besides its history and results."""

    stores: set[Path]  # its feature stores, finished or not
    other_runs: list[Path]  # such as a bundle
    sorted: list[Path]  # that `sort` has written


def find_folders(files: RunFiles) -> Folders:
    """Search the run directory for feature stores, and for other runs."""
    run = files.directory
    in_use = (run.features, files.store_folder)
    stores = {each.resolve() for each in in_use if each.exists() and run.owns(each)}
    other_runs, sorted_folders = [], []
    for name, subfolders, _ in os.walk(run.root):
        folder = Path(name)
        if folder in (run.history, run.compare_work):
            subfolders.clear()
        elif (folder / PARTS).exists() or (store_exists(folder) and salvage_header(folder)):
            stores.add(folder.resolve())
        elif folder != run.root and folder.resolve() not in stores and _is_a_run(folder):
            other_runs.append(folder)
            subfolders.clear()
        elif was_written_by_sort(folder):
            sorted_folders.append(folder)
        subfolders[:] = [each for each in subfolders if not each.startswith(".")]
    return Folders(stores, other_runs, sorted_folders)


def _is_a_run(folder: Path) -> bool:
    run = RunDirectory(folder)
    return any(sign.exists() for sign in (run.stats, run.toml, run.backbone, folder / ".lock"))


def names_trained_on(files: RunFiles) -> set[str]:
    """Return the classes that the run's networks were trained on. Forgotten ones are digests."""
    checkpoints = [each for each in (files.backbone, files.training) if each]
    networks = [each.base for each in checkpoints]
    networks.append(files.stats.source.network if files.stats else None)
    tasks = [each.trained_on for each in checkpoints]
    tasks += [each.trained_on for each in networks if each and each.trained_on]
    return {name for task in tasks for name in task.classes}


def _names_in_stores(stores: set[Path]) -> set[str]:
    """Return the classes in these feature stores, finished or not."""
    names: set[str] = set()
    for folder in stores:
        job = Parts(folder).job()
        if job:
            names.update(job.header.class_names)
        if store_exists(folder):
            with FeatureStore(folder) as store:
                names.update(store.header.class_names)
    return names


def _names_in_results(run: RunDirectory) -> set[str]:
    """Return the classes that the run's present and earlier results were scored on."""
    paths = [path for path in run.all_results if path.suffix == ".json"]
    names: set[str] = set()
    for path in (*paths, *run.earlier_results.glob("*.json")):
        with suppress(OSError, msgspec.DecodeError):
            found = msgspec.json.decode(path.read_bytes(), type=Result | list[Result])
            for result in found if isinstance(found, list) else [found]:
                names.update(*result.tasks, (each.label for each in result.per_class))
                names.update(each.label for each in result.untaught_answered)
    return names


def _classes_in_history(files: RunFiles) -> Iterator[tuple[str, StatsFile]]:
    """Yield each class that only `undo` or `redo` could bring back, with a file that has it."""
    present = set(files.stats.planned_names if files.stats else ())
    for stack in (files.history.done, files.history.undone):
        for copy in stack.copies_of(files.directory.stats):
            with suppress(DamagedFileError), StatsFile(copy) as earlier:
                yield from ((n, earlier) for n in earlier.header.planned_names if n not in present)


def _renamings_in_history(files: RunFiles) -> dict[str, str]:
    """Return the names in the history whose photos a present class has, each with that class.

    The classifier has no record of a renaming that was undone, or that fecam 0.2 made.
    """
    if files.stats_file is None:
        return {}
    now, emptied = files.stats_file.classifier, files.stats_file.header.former_names
    owners = {photo: name for name in now.names for photo in _photos(now, name)}
    by_digest = {name_digest(name): name for name in now.names}
    heirs = {}
    for name, earlier in _classes_in_history(files):
        with suppress(DamagedFileError):
            then = earlier.classifier
            photos = _photos(then, name)
            candidates = {owners.get(photo) for photo in photos}
            if not photos:  # imported features have no fingerprints
                candidates = {by_digest.get(d) for d in earlier.header.former_names.get(name, ())}
            heir = candidates.pop() if len(candidates) == 1 else None
            if heir and name not in emptied and not (photos and photos <= _photos(then, heir)):
                heirs[name] = heir
    return heirs


def _photos(classifier: IncrementalClassifier, name: str) -> set[int]:
    """Return the fingerprints of a class's photos, or none if there is no such class."""
    has_class = name in classifier.appearances
    return set(classifier.summary(name).fingerprints.tolist()) if has_class else set()


class Traces:
    """The names that a run's files hold, and which of them mean the same class."""

    def __init__(self, files: RunFiles) -> None:
        self.files, self.folders = files, find_folders(files)
        self.present = files.stats.planned_names if files.stats else []
        self.trained_on = names_trained_on(files)
        self.in_stores = _names_in_stores(self.folders.stores)
        recorded = files.stats.former_names if files.stats else {}
        self._former_digests = {name: set(digests) for name, digests in recorded.items()}
        for name, heir in _renamings_in_history(files).items():
            self._former_digests.setdefault(heir, set()).add(name_digest(name))

    def digests_of(self, classes: set[str]) -> set[str]:
        """Return the digest of each name that these classes have, or have had."""
        former = (self._former_digests.get(name, ()) for name in classes)
        return set(map(name_digest, classes)).union(*former)

    def classes_meant(self, typed_names: Sequence[str]) -> set[str]:
        """Return the classes that the user names, less those of which nothing is left already."""
        meant = set()
        for typed in typed_names:
            name = find_class(typed, self.present) or self._absent_class(typed)
            if name is None and self.files.forgotten.excludes(tidy_name(typed)):
                log.info("'%s' is forgotten already", typed)
            else:
                meant.add(name or existing_class(typed, self.files.require_header().planned_names))
        return meant

    def _absent_class(self, typed: str) -> str | None:
        """Return the class of this name that the classifier lacks, but another file still has."""
        for heir in self.present:
            if name_digest(tidy_name(typed)) in self._former_digests.get(heir, ()):
                raise FecamError(
                    f"the photos of '{typed}' now belong to the class '{heir}'",
                    f"forget '{heir}', or first give them back their name",
                )
        names = {*self._former_digests, *self.in_stores, *self.trained_on}
        names |= {name for name, _ in _classes_in_history(self.files)}
        return find_class(typed, names | _names_in_results(self.files.directory))

    def names_in_files(self, classes: set[str]) -> frozenset[str]:
        """Return the names under which the feature stores and the networks hold these classes.

        A run may have no record of a renaming. So any name counts too that was once a class of the
        run, and that leads to none of its classes now.
        """
        forgotten, backbone = self.files.forgotten, self.files.backbone
        doomed, accounted_for = self.digests_of(classes), self.digests_of(set(self.present))
        adapted_on = self.trained_on if backbone and backbone.is_of_photos else set()
        names = set(classes)
        for name in (self.in_stores | self.trained_on).difference(forgotten.digests):
            was_a_class = forgotten.excludes(name) or name in adapted_on
            is_orphan = was_a_class and name_digest(name) not in accounted_for
            if is_orphan or name_digest(name) in doomed:
                names.add(name)
        return frozenset(names)

    def is_in_use_by_the_dataset(self, name: str) -> bool:
        """Return whether the classifier has a class of this name, which a data set may add to."""
        return name in self.present and not self.files.forgotten.excludes(name)
