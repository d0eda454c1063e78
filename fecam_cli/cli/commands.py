"""The commands. Each imports its stage when called, so that `--help` answers at once."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fecam_cli.cli import printing
from fecam_cli.cli.flags import Command, Style, takes
from fecam_cli.cli.lists import seed_list, split_list, value_list
from fecam_cli.cli.overview import Overview
from fecam_cli.errors import MissingExtraError, UsageError
from fecam_cli.settings import BASELINES, COLUMNS, GROUPS, METHODS
from fecam_cli.version import __version__

if TYPE_CHECKING:
    from fecam_cli.run.outputs import Drawing
    from fecam_cli.run.request import Request

app = typer.Typer(
    name="fecam",
    cls=Overview,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

command = partial(app.command, cls=Command)

NETWORK_MACHINE = ("device", "batch_size", "workers", "amp", "compile")
IMAGES = ("checkpoint", "skip_broken", *COLUMNS, *NETWORK_MACHINE)
ADAPTING = ("adapt", "epochs", "lr", "weight_decay", "seed")
FORMULA = ("recipe", "tukey", "gamma1", "gamma2", "normalize", "merge")

Until = Annotated[
    int | None,
    typer.Option("--task", min=0, metavar="K", help="Fit tasks 0 to K only. Default: all."),
]
Seeds = Annotated[
    str | None,
    typer.Option(metavar="A,B,…", help="Repeat over these class orders: mean ± deviation."),
]
Sessions = Annotated[
    bool,
    typer.Option("--sessions", help="Show the accuracy after each task instead of the summary."),
]
Values = Annotated[str | None, typer.Option(metavar="A,B,…", help="The values to try.")]
Images = Annotated[list[Path], typer.Argument(metavar="FILE-OR-FOLDER…", show_default=False)]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fecam {__version__}")
        raise typer.Exit


def _input_lines() -> Iterator[bytes]:
    # A reader of its own, as a thread that waits in `sys.stdin` would crash Python's exit.
    with open(sys.stdin.fileno(), "rb", closefd=False) as stream:
        yield from stream


@app.callback()
def fecam(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Teach an image classifier new classes, without retraining it or keeping old images.

    For your own photos, start with `fecam add`. `fecam run --report` tries the four stages with no
    data and no download.
    """


@command("train-base")
@takes("preset", "data", "tasks", "network", "training", *NETWORK_MACHINE)
def train_base(request: "Request") -> None:
    """Train the backbone, or its adapters, on the base task. Run it again to resume."""
    from fecam_cli.commands.train_base import train_base

    header = train_base(request)
    if header and header.head_accuracy is not None:
        print(f"Cosine head, on the base task's test images: {header.head_accuracy:.2f}% accuracy")
    elif header and (scores := header.validation):
        print(
            f"On {scores.images:,} validation images of the base task: "
            f"{scores.frozen:.2f}% accuracy frozen, {scores.adapted:.2f}% adapted"
        )


@command()
@takes("run", "data", "tasks", "network", "machine")
def extract(request: "Request") -> None:
    """Write the features of every image. Run it again to resume."""
    from fecam_cli.commands.extract import extract

    extract(request)


@command()
@takes("run", "tasks", "classifier", "device")
def fit(request: "Request", task: Until = None) -> None:
    """Bring each class's mean and inverse covariance up to date."""
    from fecam_cli.commands.fit import fit

    fit(replace(request, until=task))


@command()
@takes("run", "classifier", "answers", "int8", *IMAGES)
def evaluate(
    request: "Request",
    style: Style,
    drawing: "Drawing",
    folder: Annotated[
        Path | None,
        typer.Argument(
            help="Class folders or a list to score instead of the test split.", show_default=False
        ),
    ] = None,
    distances: Annotated[
        Path | None, typer.Option(metavar="FILE.npy", help="Save the last step's distances.")
    ] = None,
    last: Annotated[
        bool, typer.Option("--last", help="Score only the last step, and replay no earlier one.")
    ] = False,
) -> None:
    """Give the accuracy after each fitted task."""
    from fecam_cli.commands.evaluate import evaluate

    printing.result(evaluate(request, drawing, distances, folder, last), style)


@command()
@takes(*GROUPS)
def init(
    request: "Request",
    show: Annotated[bool, typer.Option("--list", help="Show the presets instead.")] = False,
) -> None:
    """Write a commented fecam.toml, from a preset or from flags."""
    if show:
        request.refuse(request.flags.given(), "--list only shows the presets", zeros=True)
        printing.presets()
    else:
        from fecam_cli.commands.init import init

        init(request)


@command("import")
@takes("features")
def import_(
    request: "Request",
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE…",
            help="Arrays such as X_train, y_train, X_test and y_test: in .npz, .npy, .pt or "
            ".safetensors files, or a folder of them.",
        ),
    ],
) -> None:
    """Make the feature store from features computed elsewhere."""
    from fecam_cli.commands.import_features import import_features

    import_features(request, files)


@command()
@takes(*(group for group in GROUPS if group != "answers"))
def run(request: "Request", style: Style, drawing: "Drawing", task: Until = None) -> None:
    """Run every stage that is missing or stale."""
    from fecam_cli.commands.run import run

    if result := run(replace(request, until=task), drawing):
        printing.result(result, style)


@command()
@takes("features", force=False)
def status(request: "Request", style: Style) -> None:
    """Show what the run holds, what is stale, and what to type next."""
    from fecam_cli.commands.status import status

    printing.status(status(request), style)


@command()
@takes("preset", "dataset", "data_dir", "backbone", force=False)
def fetch(request: "Request") -> None:
    """Download the data and the weights, for nodes with no network."""
    from fecam_cli.commands.fetch import fetch

    fetch(request)


@command()
@takes("run", "tasks", *FORMULA, "rank", "device")
def compare(
    request: "Request",
    style: Style,
    drawing: "Drawing",
    methods: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,…",
            help=f"Default: {', '.join(METHODS + BASELINES)}. "
            "MODULE:CLASS is a classifier of your own, and LABEL=NAME renames a row.",
        ),
    ] = None,
    seeds: Seeds = None,
    sessions: Sessions = False,
) -> None:
    """Score several methods on the same features and tasks."""
    from fecam_cli.commands.compare import compare

    printing.results(
        compare(request, split_list(methods), seed_list(seeds), drawing), "Methods", style, sessions
    )


@command()
@takes("run", "tasks", *FORMULA, "device")
def ablate(request: "Request", style: Style, drawing: "Drawing", seeds: Seeds = None) -> None:
    """Score the nine rows of the paper's ablation."""
    from fecam_cli.commands.ablate import ablate

    printing.results(ablate(request, seed_list(seeds), drawing), "Ablation", style)


@command()
@takes("run", "tasks", "device", force=False)
def tune(
    request: "Request",
    style: Style,
    gamma1: Values = None,
    gamma2: Values = None,
    tukey: Values = None,
    normalize: Values = None,
    recipe: Values = None,
    method: Values = None,
    merge: Values = None,
    rank: Values = None,
    all_tasks: Annotated[
        bool,
        typer.Option("--all-tasks", help="Use the later tasks too, which the protocol forbids."),
    ] = False,
) -> None:
    """Choose the classifier's settings on validation rows of the base task.

    It never reads the test split. With no list to choose from, it tries a grid of shrinkages.
    """
    from fecam_cli.commands.tune import tune

    texts = (method, recipe, tukey, gamma1, gamma2, normalize, merge, rank)
    typed = zip(("method", *FORMULA, "rank"), texts, strict=True)
    grid = {name: value_list(name, text) for name, text in typed if text is not None}
    printing.tuning(tune(request, grid, all_tasks), style)


@command()
@takes(force=False, page=False)
def table(
    request: "Request",
    style: Style,
    drawing: "Drawing",
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN-OR-LOG…",
            help="Run directories, fecam's JSON, and logs of PyCIL or Mammoth. "
            "LABEL=PATH names a row.",
            show_default=False,
        ),
    ] = None,
    sessions: Sessions = False,
) -> None:
    """Make one table from many runs and other tools' logs. --figures draws it too."""
    from fecam_cli.commands.table import table

    printing.results(table(request, sources or [], drawing), "Accuracy", style, sessions)


@command()
@takes("data_dir", *COLUMNS, "test_fraction", "split_seed", "seed", "scenario", force=False)
def inspect(
    request: "Request",
    style: Style,
    dataset: Annotated[str, typer.Argument(metavar="DATASET", show_default=False)],
) -> None:
    """Show how a data set would be read: its splits, classes and counts."""
    from fecam_cli.commands.inspect import inspect

    printing.inspection(inspect(request.with_flags(dataset=dataset)), style)


@command()
@takes("network", *ADAPTING, "classifier", "int8", *IMAGES)
def add(
    request: "Request",
    style: Style,
    paths: Images,
    label: Annotated[
        str | None, typer.Option(metavar="NAME", help="All of these images are of this class.")
    ] = None,
) -> None:
    """Learn class folders or a list, or with --label the images of one class.

    A nested folder is a class of its own, named by its path, such as dogs/pug. It says what
    accuracy to expect, which classes are confused, and which images look mislabelled.
    """
    from fecam_cli.commands.add import add, gather

    if additions := add(request, gather(paths, label, request)):
        printing.additions(additions, style)


@command()
@takes("answers", "int8", *IMAGES, force=False)
def predict(
    request: "Request",
    style: Style,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE-OR-FOLDER…",
            help="Images or folders. With none, or for -, a path on each line of standard input.",
            show_default=False,
        ),
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="Classes to show per image.")] = 3,
    jsonl: Annotated[
        bool,
        typer.Option("--jsonl", help="Print a line of JSON for each image, as soon as it is done."),
    ] = False,
) -> None:
    """Classify images. Each gets its nearest classes, a confidence, and whether it is unknown."""
    from fecam_cli.commands.predict import STANDARD_INPUT, predict, predict_as_they_come

    if not paths and sys.stdin.isatty():
        raise UsageError("name some images or folders, or pipe their paths in")
    if jsonl and style is not Style.table:
        raise UsageError(f"--jsonl and {style} each choose how to print: give one of them")
    job = request, paths or [STANDARD_INPUT], _input_lines(), top
    if jsonl:
        printing.lines(predict_as_they_come(*job))
    else:
        printing.predictions(predict(*job), style)


@command()
@takes("answers", "checkpoint", "device", "amp", "int8", force=False)
def serve(
    request: "Request",
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")
    ] = 8000,
) -> None:
    """Answer POST /predict over HTTP, with a page to drop photos on."""
    if not all(map(find_spec, ("starlette", "uvicorn", "python_multipart"))):
        raise MissingExtraError("Serving", "serve")
    from fecam_cli.api.server import serve
    from fecam_cli.data.images import set_pillows_limits

    set_pillows_limits()
    serve(request, host, port)


@command()
@takes(*IMAGES, force=False)
def remove(
    request: "Request",
    paths: Images,
    label: Annotated[str, typer.Option(metavar="NAME", help="The class that has these images.")],
) -> None:
    """Unlearn some images of one class."""
    from fecam_cli.commands.add import gather
    from fecam_cli.commands.remove import remove

    remove(request, label, gather(paths, label, request))


@command()
@takes()
def rename(
    request: "Request",
    old: Annotated[str, typer.Argument(metavar="OLD", show_default=False)],
    new: Annotated[str, typer.Argument(metavar="NEW", show_default=False)],
) -> None:
    """Rename a class. With --force, merge it into a class that has the new name."""
    from fecam_cli.commands.rename import rename

    rename(request, old, new)


@command()
@takes()
def combine(
    request: "Request",
    other: Annotated[Path, typer.Argument(metavar="OTHER-RUN-DIR", show_default=False)],
) -> None:
    """Take in the classes of another run on the same network. No image counts twice."""
    from fecam_cli.commands.combine import combine

    combine(request, other)


@command()
@takes(force=False)
def forget(
    request: "Request",
    classes: Annotated[list[str], typer.Argument(metavar="CLASS…", show_default=False)],
) -> None:
    """Remove classes, and every trace of them, from the run."""
    from fecam_cli.commands.forget import forget

    forget(request, classes)


@command()
@takes()
def undo(request: "Request") -> None:
    """Take back the last step. That is an add, remove, rename or combine, or one that lost work."""
    from fecam_cli.commands.undo import undo

    undo(request)


@command()
@takes()
def redo(request: "Request") -> None:
    """Bring back the step that `undo` took back."""
    from fecam_cli.commands.undo import undo

    undo(request, redo=True)


@command()
@takes("checkpoint", "answers")
def export(request: "Request", file: Annotated[Path, typer.Argument(metavar="FILE.onnx")]) -> None:
    """Write the backbone and the classifier as one ONNX graph."""
    from fecam_cli.commands.export import export

    export(request, file)


@command()
@takes("checkpoint", "answers", "int8", force=False)
def bundle(request: "Request", folder: Annotated[Path, typer.Argument(metavar="FOLDER")]) -> None:
    """Copy the run into a folder that needs no torch and no download."""
    from fecam_cli.commands.bundle import bundle

    bundle(request, folder)
