"""The seal at the end of a graph's file: whose graph it is, its probe, and a checksum.

The seal is an entry in the model's metadata, so the file stays a plain ONNX file. Protobuf lets a
field be appended to a message, which is why neither writing nor reading it needs the onnx package.
"""

import hashlib
import mmap
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fecam_cli.store.files import DamagedFileError

KEY = b"fecam-seal"
TEXT_BYTES, CHECKSUM_BYTES = 1024, 64  # the entry's value: padded JSON, then SHA-256 in hex


@dataclass(frozen=True)
class Seal:
    graph_name: str  # of the network that the graph was made from
    probe: list[float]  # as the graph gave it when it was made
    runtime: str  # the version of ONNX Runtime in which it did so


def _field_start(number: int, length: int) -> bytes:
    """Return protobuf's prefix for a field of `length` bytes, which must be from 128 to 16,383."""
    return bytes([number << 3 | 2, length & 127 | 128, length >> 7])


# ModelProto.metadata_props is field 14. Its key is field 1, and its value field 2.
_ENTRY_START = bytes([1 << 3 | 2, len(KEY)]) + KEY + _field_start(2, TEXT_BYTES + CHECKSUM_BYTES)
_SEAL_START = _field_start(14, len(_ENTRY_START) + TEXT_BYTES + CHECKSUM_BYTES) + _ENTRY_START
_SEAL_BYTES = len(_SEAL_START) + TEXT_BYTES + CHECKSUM_BYTES


def with_seal(graph: bytes, seal: Seal) -> bytes:
    """Return the bytes of a graph with its seal appended."""
    start = _SEAL_START + msgspec.json.encode(seal).ljust(TEXT_BYTES)
    checksum = hashlib.sha256(graph)
    checksum.update(start)
    return b"".join([graph, start, checksum.hexdigest().encode()])


def read_seal(path: Path) -> Seal | None:
    """Return the seal of a graph's file if it has one, after checking all the file's bytes."""
    if path.stat().st_size < _SEAL_BYTES:
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        ending = content[-_SEAL_BYTES:]
        if not ending.startswith(_SEAL_START):
            return None
        # One call for the whole file, so that a thread need not wait for Python's lock in between.
        with memoryview(content) as view:
            checksum = hashlib.sha256(view[:-CHECKSUM_BYTES]).hexdigest()
    if checksum.encode() != ending[-CHECKSUM_BYTES:]:
        raise DamagedFileError(path, "it fails its checksum")
    return msgspec.json.decode(ending[len(_SEAL_START) : -CHECKSUM_BYTES], type=Seal)
