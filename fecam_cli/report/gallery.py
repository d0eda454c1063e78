"""A labelled folder's wrong answers for the page: as pictures, and as a confusion matrix."""

import io
from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from fecam_cli.report.results import Mistake, Result

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PICTURES = 60  # of each kind of wrong answer; the others are listed by name
SIDE = 160  # pixels
MOST_CLASSES = 20  # in the matrix


class Matrix(NamedTuple):
    names: list[str]
    counts: list[list[int]]  # by true class, then by answer
    sizes: list[int]  # each class's images, some of which may have answers that are not shown
    is_whole: bool


def thumbnail(image: "Image") -> str:
    """Shrink the image in place, and return it as a data URL."""
    image.thumbnail((SIDE, SIDE))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=80)
    return "data:image/jpeg;base64," + b64encode(file.getvalue()).decode()


def pictured_paths(result: Result) -> list[str]:
    """Return the paths of the photos that the page shows as pictures."""
    kinds: list[list[Mistake]] = [
        result.mistakes,
        result.untaught_answered,
        result.right_but_unknown,
    ]
    return [each.path for answers in kinds for each in answers[:MOST_PICTURES]]


def confusion_matrix(result: Result) -> Matrix:
    """Return the confusion matrix of all classes, or of those with most to do with mistakes."""
    pairs = Counter((each.label, each.predicted) for each in result.mistakes)
    sizes = {each.label: each.samples for each in result.per_class}
    wrong = Counter(each.label for each in result.mistakes)
    pairs.update({(name, name): size - wrong[name] for name, size in sizes.items()})
    involved = wrong + Counter(each.predicted for each in result.mistakes)
    everyone: Sequence[str] = sorted({*sizes, *involved})
    most_involved = sorted(everyone, key=lambda name: -involved[name])[:MOST_CLASSES]
    names = sorted(most_involved)
    counts = [[pairs[label, answer] for answer in names] for label in names]
    return Matrix(names, counts, [sizes.get(name, 0) for name in names], names == everyone)
