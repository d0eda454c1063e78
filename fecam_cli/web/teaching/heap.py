"""The photos that the page may show, and the thread that reads them."""

import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fecam_cli.data.folders import SIDECAR_SUFFIXES, Entries, class_name, is_image_name
from fecam_cli.data.samples import Sample, Samples
from fecam_cli.data.sorted_folders import heap_files, was_written_by_sort
from fecam_cli.errors import FecamError, MissingExtraError
from fecam_cli.limits import check_page_photo_count
from fecam_cli.records import Network
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.embedder import Embedder
from fecam_cli.store.feature_cache import file_stamp
from fecam_cli.store.features import Features

log = logging.getLogger(__name__)

SECONDS_BETWEEN_TRIES = 10


class Origin(IntEnum):
    """Where a photo is from, in the order in which such photos are read."""

    UPLOADED = 0
    FOLDER = 1
    INDEX = 2  # it was taught from elsewhere, so it is shown only in its class


class Photo(NamedTuple):
    id: str  # it changes with the file
    path: Path
    name: str
    origin: Origin


class Reading(NamedTuple):
    fingerprint: int
    features: Features


@dataclass(frozen=True, kw_only=True, eq=False)
class Snapshot:
    """The heap at one moment. Its dictionaries are by the photos' ids, and never change."""

    photos: dict[str, Photo]
    readings: dict[str, Reading]
    faults: dict[str, str]  # why a photo cannot be read
    passed_over: dict[str, str]  # the names of other files and folders, each with the reason
    network: Network | None  # that gave the readings

    def unread(self) -> Iterable[Photo]:
        photos = self.photos.values()
        return (p for p in photos if p.id not in self.readings and p.id not in self.faults)


class Heap:
    """Finds photos and reads them in the background. `now` is replaced at each change."""

    def __init__(
        self,
        folder: Path | None,
        directory: RunDirectory,
        new_embedder: Callable[[Samples], Embedder],
        on_change: Callable[[], None],
    ) -> None:
        self.now = Snapshot(photos={}, readings={}, faults={}, passed_over={}, network=None)
        self.problem: str | None = None  # why the reading has stopped
        self._folder, self._directory = folder, directory
        self._new_embedder, self._on_change = new_embedder, on_change
        self._embedder: Embedder | None = None
        self._changed, self._scanning = threading.Condition(), threading.Lock()
        self._is_closed = False
        self._thread = threading.Thread(target=self._keep_reading, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if self._embedder:  # else it may be deep in a download
            self._thread.join()

    def scan(self, taught_files: Iterable[Path]) -> None:
        """List the photos anew: the uploaded ones, the folder's, and the `taught_files`."""
        with self._scanning:
            root = self._directory.root
            uploaded = heap_files(self._directory.uploads, root).images
            entries = heap_files(self._folder, root) if self._folder else Entries([], [], [])
            check_page_photo_count(len(entries.images) + len(uploaded), self._folder or "the page")
            found = [(path, Origin.UPLOADED) for path in uploaded]
            found += [(path, Origin.FOLDER) for path in entries.images]
            found += [(path, Origin.INDEX) for path in taught_files if is_image_name(path.name)]

            others = [p for p in entries.others if not p.name.lower().endswith(SIDECAR_SUFFIXES)]
            reasons = dict.fromkeys(others, "it is not a photo")
            earlier = filter(was_written_by_sort, entries.folders)
            reasons |= dict.fromkeys(earlier, "this folder has photos that fecam has sorted")
            photos: dict[str, Photo] = {}
            for path, origin in found:
                if stamp := file_stamp(path):
                    name = self._name_of(path) if origin is Origin.FOLDER else class_name(path.name)
                    photos.setdefault(stamp.hex(), Photo(stamp.hex(), path, name, origin))
                elif origin is Origin.FOLDER:
                    reasons[path] = "it is a link to a missing file"
            passed_over = {self._name_of(path): reason for path, reason in reasons.items()}
            if (photos, passed_over) != (self.now.photos, self.now.passed_over):
                self._update(photos=photos, passed_over=passed_over)

    def _name_of(self, path: Path) -> str:
        """Return a path from the heap's folder."""
        assert self._folder is not None
        return class_name("/".join(path.parts[len(self._folder.parts) :]))

    def add_upload(self, path: Path) -> Photo:
        """Take in one more uploaded photo, to be read before all others."""
        with self._scanning:
            stamp = file_stamp(path) or b""
            photo = Photo(stamp.hex(), path, class_name(path.name), Origin.UPLOADED)
            self._update(photos={photo.id: photo} | self.now.photos)
        return photo

    def follow(self, network: Network | None) -> None:
        """Begin to read all photos again, if the run now has another network than they had."""
        with self._changed:
            if network and self.now.network and not network.is_same_as(self.now.network):
                self._embedder = None
                self._update(readings={}, faults={}, network=None)

    def _update(self, **changes: object) -> None:
        with self._changed:
            self.now = replace(self.now, **changes)  # type: ignore[arg-type]
            self._changed.notify()
        self._on_change()

    def _keep_reading(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or any(self.now.unread()))
                if self._is_closed:
                    return
            try:
                self._read_some()
                self.problem = None
            except Exception as error:  # the page shows it, and its cause may pass
                if str(error) != self.problem:
                    log.error("%s", error, exc_info=not isinstance(error, FecamError | OSError))
                self.problem = str(error)
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed, SECONDS_BETWEEN_TRIES)

    def _read_some(self) -> None:
        embedder = self._embedder
        if embedder is None:
            samples = Samples.of([Sample("", each.path, "") for each in self.now.photos.values()])
            embedder = self._new_embedder(samples)
            embedder = replace(embedder, settings=replace(embedder.settings, skip_broken=True))
            with self._changed:
                self._embedder = embedder
                self._update(network=embedder.encoder.network)
        # Each update copies the readings, so a large heap takes more photos at a time.
        count = max(embedder.encoder.batch_size, len(self.now.photos) // 1000)
        photos, readings, faults = list(islice(self.now.unread(), count)), {}, {}
        for photo, outcome in zip(photos, _read(embedder, photos), strict=True):
            if isinstance(outcome, Reading):
                readings[photo.id] = outcome
            else:
                faults[photo.id] = class_name(outcome.removeprefix(_prefix(photo)))
        with self._changed:
            if embedder is self._embedder:
                self._update(readings=self.now.readings | readings, faults=self.now.faults | faults)


def _prefix(photo: Photo) -> str:
    return f"cannot read the image {photo.path}: "


def _read(embedder: Embedder, photos: list[Photo]) -> list[Reading | str]:
    """Return each photo's reading, or why it has none."""
    try:
        read = embedder.images([each.path for each in photos])
    except MissingExtraError as error:  # one photo in such a format must not stop the others
        if len(photos) == 1:
            return [str(error)]
        return [_read(embedder, [each])[0] for each in photos]
    rows = zip(read.faults, read.fingerprints.tolist(), read.features, strict=True)
    return [fault or Reading(fingerprint, features) for fault, fingerprint, features in rows]
