"""Flags are made from the settings, so that each is declared once and means the same everywhere."""

import inspect
from collections.abc import Callable
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from fecam_cli.settings import DEFAULT_RUN_DIR, FIELDS, Settings, flag

_SHORT = {"batch_size": ["-b"], "workers": ["-j"]}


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
    about = FIELDS[name]
    rule, spelling = about["rule"], flag(name)
    if rule.kind is bool:
        spelling += "/" + flag(f"no_{name}")
    return _option(
        rule.kind | None,
        name,
        None,
        about["help"],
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
    _option(Style, "format", Style.table, "How to print. Default: table.", metavar="|".join(Style)),
    _option(bool, "json", False, "Print one JSON value, and nothing else."),
    _option(bool, "csv", False, "Print CSV."),
]
_DRAWING = [
    _option(bool, "report", False, "Also write a self-contained HTML page."),
    _option(bool, "analyses", False, "Add singular values and t-SNE, which take longer."),
    _option(Path | None, "figures", None, "Save the figures here.", metavar="DIR"),
    _option(FigureFormat, "figure_format", FigureFormat.pdf, "Default: pdf.", metavar="pdf|png"),
]
COMMON = [parameter.name for parameter in (_RUN_DIR, _FORCE, *_STYLE, *_DRAWING)]


def takes(*wanted: str, force: bool = True) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the settings of these groups or names, gathered into its `request`.

    Parameters called `style` and `drawing` are likewise filled from their flags.
    """
    names = [name for name, about in FIELDS.items() if name in wanted or about["group"] in wanted]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = dict(inspect.signature(command).parameters)
        del own["request"]
        style, drawing = own.pop("style", None), own.pop("drawing", None)

        @wraps(command)
        def gathered(**values: Any) -> None:
            from fecam_cli.stages.request import Request
            from fecam_cli.store.run import Run

            flags = Settings(**{name: values.pop(name) for name in names})
            request = Request(Run(values.pop("run_dir")), flags, values.pop("force", False))
            if style:
                named, *shortcuts = (values.pop(each.name) for each in _STYLE)
                values["style"] = (
                    Style.json if shortcuts[0] else Style.csv if shortcuts[1] else named
                )
            if drawing:
                from fecam_cli.stages.outputs import Drawing

                values["drawing"] = Drawing(**{p.name: values.pop(p.name) for p in _DRAWING})
            command(request, **values)

        parameters = [*own.values(), _RUN_DIR, *[_FORCE] * force, *map(_setting, names)]
        parameters += (_STYLE if style else []) + (_DRAWING if drawing else [])
        gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathered.__annotations__ = {each.name: each.annotation for each in parameters}
        return gathered

    return decorate
