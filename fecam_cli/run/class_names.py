"""Class names as people type them."""

import difflib
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from fecam_cli.data.folders import class_name
from fecam_cli.data.spellings import plain_spelling
from fecam_cli.errors import FecamError, UsageError, some

log = logging.getLogger(__name__)


def tidy_name(typed: str) -> str:
    """Return a name without the spaces around it, or the ./ and / of a shell's completion."""
    if not isinstance(typed, str):
        raise UsageError(f"the name of a class must be text, not {typed!r}")
    return class_name(typed).strip().removeprefix("./").removeprefix(".\\").rstrip("/\\").strip()


def find_class(typed: str, names: Collection[str]) -> str | None:
    """Return the one of `names` that was meant, whichever way its accents are encoded."""
    tidied = tidy_name(typed)
    return typed if typed in names else {class_name(name): name for name in names}.get(tidied)


def existing_class(typed: str, names: Collection[str]) -> str:
    """Return the one of `names` that was meant, or raise an error that lists the likely ones."""
    found = find_class(typed, names)
    if found is not None:
        return found
    close = difflib.get_close_matches(typed, set(names))
    hint = f"did you mean {some(close)}?" if close else f"it has {some(dict.fromkeys(names))}"
    raise FecamError(f"the classifier has no class '{typed}'", hint)


def class_to_teach(typed: str, names: Collection[str]) -> str:
    """Return the class that a label means: one of `names`, or a new one."""
    name = tidy_name(typed)
    if not name:
        raise UsageError(f"{typed!r} is empty or is not a name", "give the class a name")
    found = find_class(name, names) or find_class(typed, names)
    if found is not None:
        return found
    folder = Path(name)
    if typed.endswith(("/", "\\")) and folder.name in names and folder.is_dir():
        raise UsageError(
            f"'{typed}' is a folder, and would make a second class beside '{folder.name}'",
            f"write '{folder.name}', or '{name}' if you do want a new class of that name",
        )
    close = difflib.get_close_matches(folder.name, names, n=1, cutoff=0.8)
    if close:
        log.info("'%s' is taken as a new class, and not as '%s'", name, close[0])
    return name


def refuse_other_spellings(found: Collection[str], taught: Collection[str], if_new: str) -> None:
    """Refuse a name in a folder or a list that is nearly that of a taught class.

    So is one with a folder more or less in front, as 'Photos/hat' and 'hat' are, unless both are
    `found`. `if_new` says what to do if it is another class.
    """
    known, spellings = set(taught), {plain_spelling(tidy_name(name)): name for name in taught}
    absent = known.difference(found)
    unwrapped = {name.partition("/")[2]: name for name in sorted(absent)}
    for name in found:
        inner = name.partition("/")[2]
        other = spellings.get(plain_spelling(tidy_name(name)))
        other = other or (inner if inner in absent else unwrapped.get(name))
        if other is not None and name not in known:
            raise FecamError(
                f"'{name}' is nearly the name of a taught class",
                f"if '{name}' is the class '{other}', give it that very name. If not, {if_new}",
            )


def warn_of_lookalikes(images: Mapping[str, Iterable[int]], changed: Collection[str]) -> None:
    """Warn where a `changed` class shares photos with another, or has nearly its name.

    `images` has the fingerprints of each class's photos.
    """
    first_class_of: dict[int, str] = {}
    shares_with: dict[str, set[str]] = defaultdict(set)
    spellings: dict[str, list[str]] = defaultdict(list)
    for name, fingerprints in images.items():
        spellings[tidy_name(name).casefold()].append(name)
        for fingerprint in fingerprints:
            other = first_class_of.setdefault(fingerprint, name)
            if other != name:
                shares_with[name].add(other)
                shares_with[other].add(name)
    for name in changed:
        if name not in images:
            continue
        if shares_with[name]:
            others = some(sorted(shares_with[name]))
            log.warning("'%s' has images that are also in %s", name, others)
        alike = [other for other in spellings[tidy_name(name).casefold()] if other != name]
        if alike:
            log.warning(
                "'%s' is kept apart from %s, whose name is nearly the same", name, some(alike)
            )
