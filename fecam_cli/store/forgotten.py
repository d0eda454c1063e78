"""The classes that must not return from the data: by a digest, so that their names are gone."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fecam_cli.records import digest
from fecam_cli.store.files import DamagedFileError, check_version

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Forgotten:
    version: int = VERSION
    digests: list[str]

    def __contains__(self, name: str) -> bool:
        return digest("forgotten", name) in self.digests

    def encode_with(self, names: Iterable[str]) -> bytes:
        """The file that has these classes too."""
        digests = {*self.digests, *(digest("forgotten", name) for name in names)}
        return msgspec.json.encode(Forgotten(digests=sorted(digests)))


def read_forgotten(path: Path) -> Forgotten:
    if not path.exists():
        return Forgotten(digests=[])
    try:
        forgotten = msgspec.json.decode(path.read_bytes(), type=Forgotten)
    except msgspec.DecodeError as error:
        raise DamagedFileError(path, error) from error
    check_version(path, forgotten.version, VERSION)
    return forgotten
