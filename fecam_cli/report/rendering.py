"""Tables in the format that a user names."""

from collections.abc import Callable, Sequence

from fecam_cli.errors import UsageError, some
from fecam_cli.report.formats import Table, to_csv, to_markdown
from fecam_cli.report.latex import to_latex

_WRITERS: dict[str, Callable[[Sequence[Table]], str]] = {
    "csv": to_csv,
    "markdown": lambda tables: "\n".join(map(to_markdown, tables)),
    "latex": lambda tables: "\n".join(map(to_latex, tables)),
}


def render(tables: Sequence[Table], style: str) -> str:
    """Return the tables as "csv", "markdown" or "latex", ending in a newline."""
    if style not in _WRITERS:
        raise UsageError(f"there is no table format '{style}'", f"choose from {some(_WRITERS)}")
    return _WRITERS[style](tables)
