"""Flags are made from the settings, so that each is declared once and means the same everywhere."""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fecam_cli.cli.notes import NOTES
from fecam_cli.cli.progress_bars import ProgressBars
from fecam_cli.cli.stopping import after_a_stop
from fecam_cli.command_settings import TAKES
from fecam_cli.errors import UsageError
from fecam_cli.interrupts import Interrupted
from fecam_cli.settings import DEFAULT_RUN_DIR, FIELDS, flag, names_in
from fecam_cli.wording import for_command_line

if TYPE_CHECKING:
    from fecam_cli.run.run import Run

_SHORT = {"batch_size": ["-b"], "workers": ["-j"]}


class Style(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"
    markdown = "markdown"
    latex = "latex"


def _option(kind: Any, name: str, default: Any, help: str, **more: Any) -> inspect.Parameter:
    """Return the parameter from which typer makes a flag."""
    spellings = more.pop("spellings", [flag(name)])
    option = typer.Option(*spellings, help=help, show_default=False, **more)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def _setting(name: str) -> inspect.Parameter:
    """Return the parameter for the flag of a setting."""
    rule, spelling = FIELDS[name]["rule"], flag(name)
    if rule.kind is bool:
        spelling += "/" + flag(f"no_{name}")
    spellings, help = [spelling, *_SHORT.get(name, [])], FIELDS[name]["help"]
    return _option(rule.kind | None, name, None, help, spellings=spellings, metavar=rule.metavar)


_RUN_DIR = _option(
    Path,
    "run_dir",
    Path(DEFAULT_RUN_DIR),
    f"The folder that holds the classifier and its files. Default: ./{DEFAULT_RUN_DIR}.",
    envvar="FECAM_RUN_DIR",
    metavar="DIR",
)
_VERBOSE = _option(bool, "verbose", False, "Also give the technical details.")
_STYLE = [
    _option(str | None, "format", None, "How to print. Default: table.", metavar="|".join(Style)),
    _option(bool, "json", False, "Print one JSON value, and nothing else."),
    _option(bool, "csv", False, "Print CSV."),
]
FIGURES = [
    _option(Path | None, "figures", None, "Save the figures here.", metavar="DIR"),
    _option(str | None, "figure_format", None, "Default: pdf.", metavar="pdf|png"),
]
PAGE_AND_FIGURES = [
    _option(bool, "report", False, "Also write a self-contained HTML page."),
    _option(bool, "analyses", False, "Add singular values and t-SNE, which take longer."),
    *FIGURES,
]
COMMON = [parameter.name for parameter in (_RUN_DIR, _VERBOSE, *_STYLE, *PAGE_AND_FIGURES)]


def force(help: str) -> inspect.Parameter:
    """Return the parameter for `--force`, with what it means to one command."""
    return _option(bool, "force", False, help)


def _take_style(values: dict[str, Any]) -> Style:
    """Take `--format`, `--json` and `--csv` out of `values`, and return the style they name."""
    named = values.pop("format")
    if named not in (None, *Style):
        raise UsageError(f"--format must be one of {', '.join(Style)}, not {named!r}")
    asked = {Style(named)} if named else set()
    for style in (Style.json, Style.csv):
        if values.pop(style.value):
            asked.add(style)
    if len(asked) > 1:
        raise UsageError("--format, --json and --csv each choose how to print", "give one of them")
    return asked.pop() if asked else Style.table


@contextmanager
def _opened_run(command: str, values: dict[str, Any]) -> Iterator["Run"]:
    """Yield the `Run` that `--run-dir` names, set up to speak to a user of the command line."""
    from fecam_cli.run.directory import RunDirectory
    from fecam_cli.run.run import Run

    directory = RunDirectory(values.pop("run_dir"))  # as it was typed, for short messages
    NOTES.wording = for_command_line(directory.root)
    if values.pop("verbose"):
        logging.getLogger("fecam_cli").setLevel(logging.DEBUG)
    reads_images = command in ("serve", "sort", "teach") or "image_column" in names_in(
        *TAKES[command]
    )
    if reads_images and (command != "evaluate" or values["folder"]):
        from fecam_cli.data.images import set_pillows_limits

        set_pillows_limits()
    run = Run(directory, on_progress=ProgressBars(), wording=NOTES.wording)
    try:
        yield run
    except Interrupted as stop:
        stop.outcome = after_a_stop(command, run.changes_made > 0, directory.training.exists())
        raise


def with_flags(
    command: str, function: Callable[..., None], *more: inspect.Parameter
) -> Callable[..., None]:
    """Return `function(run, …, **flags)` as typer needs it: with a parameter for each flag.

    Its `flags` get the command's settings and `more`. A `style` gets the way to print.
    """
    own = dict(inspect.signature(function).parameters)
    del own["run"]
    own.pop("flags", None)
    prints = own.pop("style", None) is not None

    @wraps(function)
    def call(**values: Any) -> None:
        if prints:
            values["style"] = _take_style(values)
        with _opened_run(command, values) as run:
            function(run, **values)

    parameters = [*own.values(), _RUN_DIR, *map(_setting, names_in(*TAKES[command]))]
    parameters += [*(_STYLE if prints else ()), *more, _VERBOSE]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    return call
