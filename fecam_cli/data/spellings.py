"""Names that differ so little that they may be meant as one class."""

from collections.abc import Iterable
from unicodedata import normalize


def plain_spelling(name: str) -> str:
    """Return a name without its case, or a full stop or spaces at its end.

    A single letter keeps its case, since 'A' and 'a' are two letters to tell apart.
    """
    bare = name.rstrip(". ") or name
    return normalize("NFKC", bare).casefold().rstrip(". ") if len(bare) > 1 else bare


def spelt_alike(names: Iterable[str]) -> tuple[str, str] | None:
    """Return the first two different names that have the same `plain_spelling`, if any do."""
    first: dict[str, str] = {}
    for name in names:
        other = first.setdefault(plain_spelling(name), name)
        if other != name:
            return other, name
    return None
