"""What a cell means as a label or a split, in a list, a Parquet file or a shard alike."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress

from fecam_cli.data.folders import LayoutError, class_name
from fecam_cli.data.readers.columns import FLAGGED_SPLITS, normalized
from fecam_cli.data.splits import SPLIT_WORDS

ON, OFF = {"1", "1.0", "true"}, {"0", "0.0", "false", ""}
SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?)")


def label_text(value: object) -> str:
    """Return a cell's class name, or "" for a missing value. 1, 1.0 and [1] are one class."""
    if isinstance(value, str) and re.match(r"""[\[({]["']""", value):  # as pandas or JSON write it
        with suppress(SyntaxError, TypeError, ValueError):
            value = ast.literal_eval(value)
    if isinstance(value, dict) and value.keys() == {"choices"}:  # of Label Studio
        value = value["choices"]
    if isinstance(value, list | tuple | set) and len(value) < 2:
        return label_text(next(iter(value), None))
    if isinstance(value, list | tuple | set | dict):
        raise LayoutError(f"{value!r:.60} is not one label", "give each image a single class")
    is_nan = value != value
    if value is None or is_nan or SPREADSHEET_ERROR.fullmatch(str(value)):
        return ""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    text = re.sub(r"^(-?\d+)\.0$", r"\1", text.rstrip("\0").strip())
    return class_name(re.sub(r"\s", " ", text))


def split_of(value: str, place: object, heading: str = "") -> str:
    """Return the split that a cell names, or that it flags under a heading such as is_valid."""
    flagged = FLAGGED_SPLITS.get(normalized(heading))
    if flagged and value.lower() in ON | OFF:
        if_false, if_true = flagged
        return if_true if value.lower() in ON else if_false
    if value.lower() not in SPLIT_WORDS:
        raise LayoutError(f"{place} has the split '{value}'", "write train, val or test")
    return SPLIT_WORDS[value.lower()]


def is_about_splits(heading: str, values: Iterable[str]) -> bool:
    """Return whether a column has the splits. One called "subset" may be about anything."""
    is_vague = normalized(heading) in ("set", "subset", "partition")
    return not is_vague or any(value.lower() in SPLIT_WORDS for value in values)
