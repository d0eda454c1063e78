"""One photo on the page: its pictures, what the classifier says of it, and its upload."""

import hashlib
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from fecam_cli.classifier.transforms import unit
from fecam_cli.data.folders import is_image_name
from fecam_cli.data.images import open_image, prepare
from fecam_cli.data.samples import ImageBytes
from fecam_cli.errors import FecamError
from fecam_cli.limits import check_page_photo_count
from fecam_cli.records import Preprocessing
from fecam_cli.run.answers import Prediction, answers_of
from fecam_cli.run.moving import Outside
from fecam_cli.store.files import remove, write_file
from fecam_cli.web.messages import as_jpeg
from fecam_cli.web.teaching.heap import Origin, Photo
from fecam_cli.web.teaching.workbench import Workbench

THUMBNAIL_SIDE, LARGE_SIDE = 256, 1400
NEAREST = 6
LONGEST_NAME = 50  # in characters, which take up to four bytes each


@dataclass(frozen=True)
class Neighbour:
    id: str
    name: str
    label: str | None  # None for a counter-example


@dataclass(frozen=True, kw_only=True)
class Details:
    is_read: bool
    answer: Prediction | None  # of `predict`
    nearest: list[Neighbour]  # among the taught photos


@lru_cache(maxsize=10_000)
def thumbnail(photo: Photo, levels: str | None) -> bytes:
    return as_jpeg(open_image(photo.path, levels, side=THUMBNAIL_SIDE), THUMBNAIL_SIDE)


def large_picture(photo: Photo, levels: str | None) -> bytes:
    return as_jpeg(open_image(photo.path, levels, side=LARGE_SIDE), LARGE_SIDE)


def crop(photo: Photo, how: Preprocessing) -> bytes:
    """Return the very part of a photo that the network is given."""
    return as_jpeg(Image.fromarray(prepare(photo.path, how)), how.size)


def details(bench: Workbench, photo: Photo) -> Details:
    heap, state, proposed = bench.shown
    reading = heap.readings.get(photo.id)
    if not (reading and state.classifier and state.judge):
        return Details(is_read=bool(reading), answer=None, nearest=[])

    features, classifier = reading.features[None], state.classifier
    distances = classifier.distances(features)
    (answer,) = answers_of([photo.name], features, distances, classifier, state.judge, top=3)
    taught = {
        other.fingerprint: (heap.photos[photo_id], other.features)
        for photo_id, other in heap.readings.items()
        if other.fingerprint in proposed.owners and photo_id in heap.photos
    }
    taught.pop(reading.fingerprint, None)
    nearest = []
    if taught:
        similarity = unit(np.stack([each for _, each in taught.values()])) @ reading.features
        for fingerprint in np.array(list(taught), np.uint64)[np.argsort(-similarity)[:NEAREST]]:
            other, owner = taught[int(fingerprint)][0], proposed.owners[int(fingerprint)]
            label = None if isinstance(owner, Outside) else owner
            nearest.append(Neighbour(other.id, other.name, label))
    return Details(is_read=True, answer=answer, nearest=nearest)


def _file_name(typed: str) -> str:
    """Return a name that any file system takes, and by which the file counts as a photo."""
    name = Path(re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", typed).strip(". ") or "photo")
    if is_image_name(name.name):
        return name.stem[:LONGEST_NAME] + name.suffix
    return name.name[:LONGEST_NAME] + ".jpg"  # a decoder goes by the content


def keep_upload(bench: Workbench, image: ImageBytes) -> Photo:
    """Store a photo in the run as it came, unless the run has it already."""
    open_image(image, side=THUMBNAIL_SIDE)  # which refuses anything else
    folder = bench.directory.uploads / hashlib.sha256(image.data).hexdigest()[:16]
    path = next(folder.glob("[!.]*"), folder / _file_name(image.name))
    if not path.exists():
        check_page_photo_count(bench.status().photos + 1, "the page")
        write_file(path, image.data)
    return bench.heap.add_upload(path)


def delete_upload(bench: Workbench, photo: Photo) -> None:
    heap, _, proposed = bench.shown
    reading = heap.readings.get(photo.id)
    if photo.origin is not Origin.UPLOADED or not reading or reading.fingerprint in proposed.owners:
        raise FecamError("only an untaught photo that was added on this page can be deleted here")
    folder = photo.path.parent
    remove(photo.path if folder == bench.directory.uploads else folder)
    bench.scan_soon()
