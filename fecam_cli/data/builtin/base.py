"""What is known of a built-in data set: its names, its layout and where it comes from."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from fecam_cli.data.dataset import label_order
from fecam_cli.data.samples import Sample


def squeeze_name(name: str) -> str:
    """Return a name in lower case, without hyphens, underscores and spaces."""
    return re.sub(r"[-_ ]", "", name.lower())


@dataclass(frozen=True)
class Archive:
    """A data set as it is published."""

    file: str
    folder: str  # what it unpacks to
    md5: str | None = None
    url: str | None = None


@dataclass(frozen=True, kw_only=True)
class Builtin:
    """A data set that is known by name: how to recognize it, read it and get it."""

    name: str
    classes: int
    aliases: tuple[str, ...] = ()  # for the data set and for its folder
    layout: str = ""  # as shown to the user; none for a data set that needs no folder
    read: Callable[[Path], list[Sample]]
    order: Callable[[Path, Iterable[str]], list[str]] = lambda _, names: label_order(names)
    matches: Callable[[Path], bool] = lambda _: False  # the folder can be nothing else
    may_match: Callable[[Path], bool] = lambda _: False  # enough if something names the data set
    drawn_from: str | None = None  # a larger data set that can stand in
    archive: Archive | None = None
    where: str = ""  # to get it, if it cannot be downloaded

    def is_called(self, text: str) -> bool:
        """Return whether `text` is this data set's name or an alias, in any spelling."""
        return squeeze_name(text) in map(squeeze_name, (self.name, *self.aliases))

    def fits(self, root: Path) -> bool:
        """Return whether the folder's layout could be this data set's."""
        return self.may_match(root) or self.matches(root)
