"""The templates of the HTML files, in which users' text stays text."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from fecam_cli.errors import counted
from fecam_cli.report.formats import printable


def _visible(value: object) -> object:
    """Return a value that the template prints, with escapes for any hidden characters."""
    # A subclass of str is markup that the template made, and whose parts have been through here.
    return printable(value) if type(value) is str else value


def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("fecam_cli.report"),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["counted"] = counted
    return environment
