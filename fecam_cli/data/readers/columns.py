"""Which column of a table holds the image, the label, the split and the domain."""

import logging
import re
from collections.abc import Sequence

from fecam_cli.data.folders import LayoutError
from fecam_cli.errors import some

log = logging.getLogger(__name__)

FLAGGED_SPLITS = {  # headings of yes-or-no columns, with the splits that no and yes mean
    **dict.fromkeys(("isvalid", "isval"), ("train", "val")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("test", "train")),
    "istest": ("train", "test"),
}
HEADINGS = {  # in order of preference, without case, spaces and punctuation
    "image": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img"),
    "label": (
        *("label", "class", "classname", "labelname", "category", "target", "labels"),
        *("cls", "finelabel", "classid"),
    ),
    "split": ("split", "set", "subset", "partition", *FLAGGED_SPLITS),
    "domain": ("domain", "session"),
}
REMARKS = re.compile(r"(note|remark|comment|description|caption)s?")


class NoLabelsError(LayoutError):
    """A table lacks its column of labels."""


def normalized(heading: str) -> str:
    """Return a heading in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", heading.lower())


def named_columns(header: Sequence[str]) -> dict[str, int]:
    """Return the position of each column whose heading says what it holds, by that role."""
    titles = [normalized(heading) for heading in header]
    columns = {}
    for role, headings in HEADINGS.items():
        if present := [heading for heading in headings if heading in titles]:
            columns[role] = titles.index(present[0])
    return columns


def choose_column(
    role: str, candidates: Sequence[str], asked: str | None, likely: Sequence[str] = ()
) -> str:
    """Return the "image" or "label" column: the one asked for, named so, or alone likely."""
    error = NoLabelsError if role == "label" else LayoutError
    if asked:
        alike = [name for name in candidates if normalized(name) == normalized(asked)]
        if asked not in candidates and len(alike) != 1:
            raise error(
                f"it has no column '{asked}' that can hold the {role}",
                f"set --{role}-column to one of {some(candidates, 20) or 'none'}",
            )
        return asked if asked in candidates else alike[0]
    named = named_columns(candidates)
    if role in named:
        return candidates[named[role]]
    likely = likely or [name for name in candidates if not REMARKS.fullmatch(normalized(name))]
    if len(likely) == 1:
        if role == "label" and len(candidates) > 1:
            log.info("Taking the labels from '%s': --label-column names another", likely[0])
        return likely[0]
    if not candidates:
        raise error(f"no column can hold the {role}")
    raise error(
        f"cannot tell which column holds the {role}",
        f"set --{role}-column to one of {some(candidates, 20)}",
    )
