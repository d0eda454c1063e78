"""`forgotten.json`: the classes that must not come back, each by its `name_digest`."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import msgspec

from fecam_cli.records import name_digest
from fecam_cli.store.files import DamagedFileError, check_version
from fecam_cli.store.migrate import upgrade_header

FORMAT = "fecam-forgotten"
VERSION = 3


@dataclass(frozen=True, kw_only=True)
class Forgotten:
    version: int = VERSION
    # No stage takes these classes from a data set: they were forgotten, renamed or lost images.
    digests: list[str] = field(default_factory=list)
    # `combine` does not take these classes from another run: they were forgotten.
    erased: list[str] = field(default_factory=list)

    def excludes(self, name: str) -> bool:
        """Return whether a data set's images of this class must stay out of the run."""
        return name_digest(name) in self.digests

    def excluding(self, name_digests: Iterable[str]) -> Self:
        """Return a copy that also keeps these classes from coming back from a data set."""
        return replace(self, digests=sorted({*self.digests, *name_digests}))

    def erasing(self, name_digests: Iterable[str]) -> Self:
        """Return a copy that also keeps these classes from coming back from another run."""
        return replace(self, erased=sorted({*self.erased, *name_digests}))

    def encode(self) -> bytes:
        return msgspec.json.encode(replace(self, version=VERSION))


def read_forgotten(path: Path) -> Forgotten:
    """Read the file. A run that has none has forgotten nothing."""
    if not path.exists():
        return Forgotten()
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict)
        check_version(path, fields["version"], VERSION)
        return msgspec.convert(upgrade_header(FORMAT, fields["version"], fields), Forgotten)
    except (msgspec.DecodeError, KeyError, TypeError) as error:
        raise DamagedFileError(path, error) from error
