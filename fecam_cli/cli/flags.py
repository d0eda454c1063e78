"""Flags are made from the settings, so that each is declared once and means the same everywhere."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fecam_cli.cli.notes import NOTES
from fecam_cli.errors import UsageError
from fecam_cli.settings import DEFAULT_RUN_DIR, FIELDS, Settings, flag, names_in

log = logging.getLogger(__name__)

_SHORT = {"batch_size": ["-b"], "workers": ["-j"]}
# A second one of these reads as one more, while for other flags it reads as a correction.
_NOT_REPEATABLE = ("dataset", "label", "features", "methods", "seeds", "distances", "figures")


class Command(TyperCommand):
    """A command that passes over no repeated flag in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = Counter(self.make_parser(ctx).parse_args(args=list(args))[2])
        for option in (each for each, count in typed.items() if count > 1):
            if option.name in _NOT_REPEATABLE:
                raise UsageError(f"{option.opts[0]} is given more than once, and takes one value")
            log.warning("%s is given more than once: the last one counts", option.opts[0])
        return super().parse_args(ctx, args)


class Style(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"
    markdown = "markdown"
    latex = "latex"


class FigureFormat(StrEnum):
    pdf = "pdf"
    png = "png"


def _option(kind: Any, name: str, default: Any, help: str, **more: Any) -> inspect.Parameter:
    spellings = more.pop("spellings", [flag(name)])
    option = typer.Option(*spellings, help=help, show_default=False, **more)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def _setting(name: str) -> inspect.Parameter:
    rule, spelling = FIELDS[name]["rule"], flag(name)
    if rule.kind is bool:
        spelling += "/" + flag(f"no_{name}")
    return _option(
        rule.kind | None,
        name,
        None,
        FIELDS[name]["help"],
        spellings=[spelling, *_SHORT.get(name, [])],
        metavar=rule.metavar,
    )


_RUN_DIR = _option(
    Path,
    "run_dir",
    Path(DEFAULT_RUN_DIR),
    f"The run directory. Default: ./{DEFAULT_RUN_DIR}.",
    envvar="FECAM_RUN_DIR",
    metavar="DIR",
)
_FORCE = _option(bool, "force", False, "Replace an output, even one made with other settings.")
_STYLE = [
    _option(Style | None, "format", None, "How to print. Default: table.", metavar="|".join(Style)),
    _option(bool, "json", False, "Print one JSON value, and nothing else."),
    _option(bool, "csv", False, "Print CSV."),
]
_DRAWING = [
    _option(bool, "report", False, "Also write a self-contained HTML page."),
    _option(bool, "analyses", False, "Add singular values and t-SNE, which take longer."),
    _option(Path | None, "figures", None, "Save the figures here.", metavar="DIR"),
    _option(FigureFormat | None, "figure_format", None, "Default: pdf.", metavar="pdf|png"),
]
COMMON = [parameter.name for parameter in (_RUN_DIR, _FORCE, *_STYLE, *_DRAWING)]


def _style(named: Style | None, json: bool, csv: bool) -> Style:
    asked = {*filter(None, [named, *[Style.json] * json, *[Style.csv] * csv])}
    if len(asked) > 1:
        raise UsageError("--format, --json and --csv each choose how to print: give one of them")
    return next(iter(asked), Style.table)


def takes(
    *wanted: str, force: bool = True, page: bool = True
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the settings of these groups or names, gathered into its `request`.

    Parameters called `style` and `drawing` are likewise filled from their flags. A command
    with no `page` draws only figures.
    """
    names, drawing_flags = names_in(*wanted), _DRAWING if page else _DRAWING[2:]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = dict(inspect.signature(command).parameters)
        del own["request"]
        style, drawing = own.pop("style", None), own.pop("drawing", None)

        @wraps(command)
        def gathered(**values: Any) -> None:
            from fecam_cli.run.directory import Run
            from fecam_cli.run.plan import recovering
            from fecam_cli.run.request import Request

            flags = Settings(**{name: values.pop(name) for name in names})
            run, forced = Run(values.pop("run_dir")), values.pop("force", False)
            request, NOTES.addressed = Request(run, flags, forced), run.addressed
            # Every command that reads images has that setting, and `evaluate` needs a folder too.
            if "image_column" in names and values.get("folder", True):
                from fecam_cli.data.images import set_pillows_limits

                set_pillows_limits()
            if style:
                values["style"] = _style(*(values.pop(each.name) for each in _STYLE))
            if drawing:
                from fecam_cli.run.outputs import Drawing

                values["drawing"] = Drawing(**{p.name: values.pop(p.name) for p in drawing_flags})
            with recovering(request):
                command(request, **values)

        parameters = [*own.values(), _RUN_DIR, *[_FORCE] * force, *map(_setting, names)]
        parameters += (_STYLE if style else []) + (drawing_flags if drawing else [])
        gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathered.__annotations__ = {each.name: each.annotation for each in parameters}
        return gathered

    return decorate
