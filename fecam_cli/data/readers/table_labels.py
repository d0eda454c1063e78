"""Labels in a table that would each become a class, though they are not meant as one."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fecam_cli.data.folders import NO_LABEL
from fecam_cli.data.samples import Sample
from fecam_cli.data.spellings import spelt_alike
from fecam_cli.errors import FecamError

_SEPARATORS = re.compile(r"[,;|#+&/]")
_LIST_SEPARATORS = re.compile(r"[;|]")  # which, unlike the others, hardly occur within a name
_WRAPPING = " \t'\"[](){}"
_MISSING = {"N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null"}  # as programs write an empty cell


def without_placeholders(samples: list[Sample]) -> list[Sample]:
    """Return the samples, with no label where theirs only says that it is missing.

    So does −1, unless it is the opposite of a lone 1, or there are other negative numbers.
    """
    labels = {sample.label for sample in samples if sample.label and sample.number is None}
    missing = {label for label in labels if label in _MISSING or label.lower() in NO_LABEL}
    negatives = {label for label in labels if re.fullmatch(r"-[0-9]+", label)}
    if negatives == {"-1"} and not labels - missing <= {"-1", "1"}:
        missing |= negatives
    return [each._replace(label="") if each.label in missing else each for each in samples]


def _parts(pieces: list[str]) -> set[str]:
    return {piece.strip(_WRAPPING) for piece in pieces} - {""}


def _joined(labels: Sequence[str]) -> list[str]:
    """Return the cells that are made of other labels, or list a label that another cell has too."""
    known = set(labels)
    listed = {label: _parts(_LIST_SEPARATORS.split(label)) for label in labels}
    cells_having = Counter(part for parts in listed.values() for part in parts)

    def is_joined(label: str) -> bool:
        if len(listed[label]) > 1 and any(cells_having[part] > 1 for part in listed[label]):
            return True
        splits = _parts(_SEPARATORS.split(label)), _parts(label.split())
        return any(len(parts) > 1 and parts <= known for parts in splits)

    return list(filter(is_joined, labels))


def check_labels(path: Path, samples: Sequence[Sample]) -> None:
    """Refuse a cell with several of the labels, and labels that differ only in case or a full stop.

    Names that the data numbers are classes beyond doubt.
    """
    first: dict[str, Sample] = {}
    for sample in samples:
        if sample.label and sample.number is None:
            first.setdefault(sample.label, sample)
    joined = _joined(list(first))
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
