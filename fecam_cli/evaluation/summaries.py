"""What a method is, in a line for the reader of a comparison. Its own docstring says it."""

import sys
from typing import Any


def _first_line(docstring: str | None) -> str:
    return (docstring or "").strip().partition("\n")[0]


def summary_of(kind: Any, is_built_in: bool) -> str:
    """Return the first line of a user's docstring, or of a built-in method's module.

    Such a module opens with the method's name, as in "`lda`: …", which is left out.
    """
    if not is_built_in:
        return _first_line(kind.__doc__)
    line = _first_line(sys.modules[kind.__module__].__doc__)
    text = line.partition("`: ")[2].replace("`", "")
    return text[:1].upper() + text[1:]
