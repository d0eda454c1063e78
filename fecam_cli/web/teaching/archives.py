"""The downloads: ZIP files that are sent as they are made."""

import io
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from fecam_cli.data.sorted_folders import LIST
from fecam_cli.errors import FecamError
from fecam_cli.run.placing import as_csv, place
from fecam_cli.web.teaching.heap import Origin
from fecam_cli.web.teaching.workbench import Workbench

Entry = tuple[str, Path | bytes]  # a name in the archive, and its content


class _Pipe(io.RawIOBase):
    """A file that cannot seek, and gives away what is written to it."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self.chunks.append(bytes(data))
        return len(data)

    def drained(self) -> bytes:
        chunks, self.chunks = self.chunks, []
        return b"".join(chunks)


def zipped(entries: Iterable[Entry]) -> Iterator[bytes]:
    pipe = _Pipe()
    # Some programs cannot read a streamed entry unless it is deflated, if only at level 0.
    options = {"compression": zipfile.ZIP_DEFLATED, "compresslevel": 0, "strict_timestamps": False}
    with zipfile.ZipFile(pipe, "w", **options) as archive:  # type: ignore[call-overload]
        for name, content in entries:
            if isinstance(content, Path):
                archive.write(content, name)
            else:
                archive.writestr(name, content)
            yield pipe.drained()
    yield pipe.drained()


def folder_entries(folder: Path) -> list[Entry]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return [(path.relative_to(folder).as_posix(), path) for path in files]


def sorted_entries(bench: Workbench) -> list[Entry]:
    """Return the folders that `sort` would write, with each photo where the board has it."""
    heap, _, proposed = bench.shown
    if any(each.origin is not Origin.INDEX for each in heap.unread()):
        raise FecamError("some photos are still being read", "download the folders after that")
    photos = [
        (photo, proposed.verdicts[heap.readings[photo.id].fingerprint])
        for photo in heap.photos.values()
        if photo.id in heap.readings and photo.origin is not Origin.INDEX and photo.path.exists()
    ]
    if not photos:
        raise FecamError("there are no photos to sort", "first add some")
    placements = place([(Path(photo.name), verdict) for photo, verdict in photos])
    pairs = zip(photos, placements, strict=True)
    entries: list[Entry] = [(f"sorted/{each.sorted_as}", photo.path) for (photo, _), each in pairs]
    return [*entries, (f"sorted/{LIST}", as_csv(placements).encode())]
