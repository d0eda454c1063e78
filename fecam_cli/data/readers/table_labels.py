"""Labels in a table that would each become a class, though they are not meant as one."""

import re
from collections.abc import Sequence
from pathlib import Path

from fecam_cli.data.samples import Sample
from fecam_cli.data.spellings import spelt_alike
from fecam_cli.errors import FecamError

_SEPARATORS = re.compile(r"[,;|#+&]")
_WRAPPING = " \t'\"[](){}"


def _parts(label: str, known: set[str]) -> set[str]:
    """Return the known labels that a cell is made of, if it has nothing else."""
    for pieces in (_SEPARATORS.split(label), label.split()):
        parts = {piece.strip(_WRAPPING) for piece in pieces}
        if len(parts) > 1 and parts <= known:
            return parts
    return set()


def check_labels(path: Path, samples: Sequence[Sample]) -> None:
    """Refuse a cell with several of the labels, and labels that differ only in case or a full stop.

    Names that the data numbers are classes beyond doubt.
    """
    first: dict[str, Sample] = {}
    for sample in samples:
        if sample.label and sample.number is None:
            first.setdefault(sample.label, sample)
    known = set(first)
    joined = [label for label in first if _parts(label, known)]
    # One name of two words, such as "hot dog" beside "hot" and "dog", is likely to be just that.
    if len(joined) > 1 or any(map(_SEPARATORS.search, joined)):
        raise FecamError(
            f"in {path}, {first[joined[0]].id} has several labels ('{joined[0]}')",
            "give each image a single class. If that is one, rename it",
        )
    if pair := spelt_alike(first):
        one, other = pair
        raise FecamError(
            f"in {path}, {first[one].id} is a '{one}' and {first[other].id} a '{other}'",
            "spell them alike, or if they are two classes, let them differ more",
        )
