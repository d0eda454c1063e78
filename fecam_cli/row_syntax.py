"""How a row of a comparison is written: `LABEL=NAME(KEY=VALUE, KEY=[A, B])`."""

import ast
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fecam_cli.errors import UsageError
from fecam_cli.settings import BASELINES, LEARNERS, METHODS, show

BUILT_IN = METHODS + BASELINES + LEARNERS
_OPENING, _CLOSING = "([{", ")]}"
_EXAMPLE = "write a row as in 'fecam(gamma1=10, tukey=off)', in quotes for the shell"


def split_outside_brackets(text: str, separators: str) -> list[str]:
    """Split text at those separators that stand outside all brackets, and trim the parts."""
    parts, depth, start = [], 0, 0
    for place, sign in enumerate(text):
        depth = max(0, depth + (sign in _OPENING) - (sign in _CLOSING))
        if sign in separators and not depth:
            parts.append(text[start:place])
            start = place + 1
    return [part.strip() for part in [*parts, text[start:]]]


def split_label(text: str) -> tuple[str, str]:
    """Return the label and the name in LABEL=NAME. The label may hold "=", or be missing."""
    name = split_outside_brackets(text, "=")[-1]
    return text.strip().removesuffix(name).rstrip().removesuffix("=").rstrip(), name


def _names_a_method(text: str) -> bool:
    name = split_label(text)[1].partition("(")[0]
    return name in BUILT_IN or ":" in name.strip(":")


def split_rows(text: str) -> list[str]:
    """Return the rows in a list. Spaces part them as commas do, unless they lie within a label."""
    rows = []
    for part in filter(None, split_outside_brackets(text, ",")):
        words = list(filter(None, split_outside_brackets(part, " \t\n")))
        rows += words if all(map(_names_a_method, words)) else [part]
    return rows


def _is_plain(value: object) -> bool:
    """Return whether a value can be recorded in JSON."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | None) or (type(value) is float and math.isfinite(value))


def _value(text: str) -> Any:
    """Return a Python literal, a list of values, or else the text itself."""
    if text.startswith("[") and text.endswith("]"):
        return [_value(each) for each in split_outside_brackets(text[1:-1], ",") if each]
    try:
        value = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (SyntaxError, ValueError, TypeError):
        return text
    if not _is_plain(value):
        raise UsageError(f"{text} cannot be a row's setting", "give a number, a word or a tuple")
    return value


def _written(value: object) -> str:
    """Return a value as `_value` reads it."""
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    for text in (show(value), str(value)):
        if _value(text) == value:
            return text
    return repr(value)


def write_row(name: str, settings: Mapping[str, Any]) -> str:
    """Return the text of a row with these settings."""
    pairs = ",".join(f"{key}={_written(value)}" for key, value in settings.items())
    return f"{name}({pairs})" if pairs else name


@dataclass(frozen=True)
class RowRequest:
    """One row, as the user has asked for it."""

    label: str
    method: str  # a built-in name, or MODULE:CLASS
    own: dict[str, Any] = field(default_factory=dict)  # its settings
    grid: dict[str, list[Any]] = field(default_factory=dict)  # those that are to be tuned


def parse_row(text: str) -> RowRequest:
    label, call = split_label(text)
    found = re.fullmatch(r"([^()]+?|.*?:\w+)\s*(?:\((.*)\))?", call)
    if not found or call.count("(") != call.count(")") or call.count("[") != call.count("]"):
        raise UsageError(f"cannot read the row '{text}'", _EXAMPLE)
    settings: dict[str, Any] = {}
    for pair in filter(None, split_outside_brackets(found[2] or "", ",")):
        key, _, value = (each.strip() for each in pair.partition("="))
        key = key.replace("-", "_")
        if not (key.isidentifier() and value.strip("[ ]")):
            raise UsageError(f"'{pair}' in the row '{text}' is not KEY=VALUE", _EXAMPLE)
        if key in settings:
            raise UsageError(f"the row '{text}' sets '{key}' twice", "leave one out")
        settings[key] = _value(value)
    grid = {key: value for key, value in settings.items() if isinstance(value, list)}
    own = {key: value for key, value in settings.items() if key not in grid}
    return RowRequest(label or call, found[1], own, grid)
