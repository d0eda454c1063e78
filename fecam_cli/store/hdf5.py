"""What the HDF5 formats share: a name, a version, a JSON header, and checksums on everything."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import h5py
import msgspec
import numpy as np
from numpy.typing import NDArray

from fecam_cli.data.samples import encode
from fecam_cli.errors import FecamError
from fecam_cli.store.files import DamagedFileError, check_version
from fecam_cli.store.migrate import upgrade_header

Header = TypeVar("Header")

CHUNK_BYTES = 96 << 10


@contextmanager
def creating(
    path: Path | IO[bytes], kind: str, version: int, header: object, base: Path | None = None
) -> Iterator[h5py.File]:
    """Yield a new file with this header: an otherwise empty one, or a copy of `base`."""
    if base and isinstance(path, Path):
        shutil.copyfile(base, path)
    # The 1.10 layout checksums HDF5's own metadata. Its locks are not needed, as no file is
    # ever changed under its final name, and they fail on many cluster file systems. Without a
    # chunk cache, a failed write raises at once instead of in a destructor.
    file = h5py.File(
        path, "r+" if base else "w", libver=("v110", "v110"), locking=False, rdcc_nbytes=0
    )
    try:
        file.attrs["format"] = np.bytes_(kind)
        file.attrs["version"] = version
        put(file, "header", encode([msgspec.json.encode(header).decode()]))
        yield file
    except BaseException:
        with suppress(OSError, RuntimeError):
            file.close()
        raise
    file.close()


def allocate(group: h5py.Group, name: str, shape: tuple[int, ...], dtype: Any) -> h5py.Dataset:
    """Create a dataset with a checksum on each chunk.

    That is the Adler-32 of zlib, told not to compress: Fletcher-32 passes a chunk that has been
    overwritten with zeros. Strings have a fixed length, as HDF5 cannot checksum the others.
    """
    if np.dtype(dtype).kind == "S":
        dtype = h5py.string_dtype(length=np.dtype(dtype).itemsize)
    if not shape[0]:
        return group.create_dataset(name, shape, dtype)
    row_bytes = np.dtype(dtype).itemsize * int(np.prod(shape[1:]))
    chunks = (min(shape[0], max(1, CHUNK_BYTES // row_bytes)), *shape[1:])
    return group.create_dataset(
        name, shape, dtype, chunks=chunks, compression="gzip", compression_opts=0
    )


def discard(group: h5py.Group, name: str) -> None:
    """Free the place of an object, if there is one."""
    if group.id.links.exists(name.encode()):
        del group[name]


def put(group: h5py.Group, name: str, array: NDArray[Any]) -> None:
    """Write an array as a dataset, in place of any that has the name."""
    discard(group, name)
    dataset = allocate(group, name, array.shape, array.dtype)
    dataset[...] = array.view(dataset.dtype)


# Records go through h5py's low-level calls, which take a tenth of the time of the usual ones:
# for a class with few samples, that overhead would be most of its cost.
@lru_cache(maxsize=64)
def _record_type(dtype: np.dtype[Any]) -> Any:
    return h5py.h5t.py_create(dtype)


@lru_cache(maxsize=256)
def _record_dtype(encoded_type: bytes) -> np.dtype[Any]:
    return h5py.h5t.decode(encoded_type).dtype


@cache
def _record_layout() -> tuple[Any, Any]:
    """Return the shape and the layout of a record: one element in one chunk, with a checksum."""
    layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    layout.set_chunk((1,))
    layout.set_fletcher32()
    layout.set_obj_track_times(False)
    layout.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    return h5py.h5s.create_simple((1,)), layout


def put_record(file: h5py.File, name: str, fields: dict[str, Any]) -> None:
    """Write several arrays as one dataset of one element, which costs less than one for each."""
    arrays = {key: np.asarray(value) for key, value in fields.items() if value is not None}
    record = np.empty(1, [(key, array.dtype, array.shape) for key, array in arrays.items()])
    for key, array in arrays.items():
        record[key] = array
    kind = _record_type(record.dtype)
    discard(file, name)
    dataset = h5py.h5d.create(file.id, name.encode(), kind, *_record_layout())
    dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, record, kind)


def get_record(file: h5py.File, name: str) -> dict[str, Any]:
    """Read the arrays that `put_record` wrote."""
    dataset = h5py.h5d.open(file.id, name.encode())
    record = np.empty(1, _record_dtype(dataset.get_type().encode()))
    one_element, _ = _record_layout()
    dataset.read(one_element, h5py.h5s.ALL, record, _record_type(record.dtype))
    if not record.view(np.bool_).any():  # no record is all zeros, whose Fletcher-32 is zero too
        raise ValueError("checksum")
    return {key: record[key][0] for key in record.dtype.names or ()}


def copy_record(source: h5py.File, name: str, target: h5py.File, new_name: str) -> None:
    """Copy a record unread. Its checksum goes with it, so any damage is found on use."""
    discard(target, new_name)
    h5py.h5o.copy(source.id, name.encode(), target.id, new_name.encode())


class Reader:
    """An open file whose every fault becomes one clear message."""

    def __init__(self, path: Path, kind: str, version: int, data: IO[bytes] | None = None) -> None:
        self.path, self.kind = path, kind
        with self.checked():
            self.file = h5py.File(data or path, "r", locking=False, rdcc_nbytes=0)
            found = self.file.attrs.get("format")
            if not isinstance(found, bytes) or found.decode() != kind:
                raise DamagedFileError(path, f"it is not a {kind} file")
            self.version = int(self.file.attrs["version"])
            check_version(path, self.version, version)

    @contextmanager
    def checked(self, owner: str | None = None) -> Iterator[None]:
        """Report a failure to read in the block as damage, to the class `owner` if given."""
        try:
            yield
        except (FecamError, FileNotFoundError, IsADirectoryError, PermissionError):
            raise
        except (OSError, LookupError, RuntimeError, TypeError, ValueError) as error:
            failed_sum = "filter returned failure" in str(error) or "checksum" in str(error)
            cause = "it fails a checksum" if failed_sum else error
            raise DamagedFileError(self.path, cause, owner) from error

    def read_header(self, kind: type[Header]) -> Header:
        with self.checked():
            fields = msgspec.json.decode(bytes(self.file["header"][0]))
            return msgspec.convert(upgrade_header(self.kind, self.version, fields), kind)

    def array(self, name: str) -> NDArray[Any]:
        with self.checked():
            return self.file[name][...]

    def __contains__(self, name: str) -> bool:
        with self.checked():
            return name in self.file

    def optional(self, name: str) -> NDArray[Any] | None:
        return self.array(name) if name in self else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()
