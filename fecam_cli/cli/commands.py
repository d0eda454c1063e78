"""The commands. Each calls one method of `Run`, and prints what that returns."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fecam_cli.cli import printing, printing_photos
from fecam_cli.cli.flags import FIGURES, PAGE_AND_FIGURES, Style, force, with_flags
from fecam_cli.cli.help import Command, Overview
from fecam_cli.cli.lists import STANDARD_INPUT, seed_list, split_list, value_list, with_piped_paths
from fecam_cli.command_settings import FORMULA, LISTING_PRESETS
from fecam_cli.errors import MissingExtraError, UsageError
from fecam_cli.report.comparisons import KEPT, MEASURES, Layout
from fecam_cli.row_syntax import split_outside_brackets, split_rows
from fecam_cli.settings import BASELINES, DEFAULT_MINUTES, LEARNERS, METHODS, Settings
from fecam_cli.version import __version__

if TYPE_CHECKING:
    from fecam_cli.run.run import Run

app = typer.Typer(
    name="fecam",
    cls=Overview,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

REPLACE = force("Make the output again, even one that was made with other settings.")
RESCORE = force("Train and score every row again, even one that is finished.")
OVERRULE = force("Go on even if another program has changed the classes since.")
LastTask = Annotated[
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


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def command(name: str, *more_flags: Parameter) -> Callable[[Callable[..., None]], object]:
    """Return a decorator that makes a function the command of that name."""
    return lambda function: app.command(name, cls=Command)(with_flags(name, function, *more_flags))


def _require_server(feature: str, extra: str) -> None:
    if not all(map(find_spec, ("starlette", "uvicorn", "python_multipart"))):
        raise MissingExtraError(feature, extra)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fecam {__version__}")
        raise typer.Exit


@app.callback()
def fecam(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Teach an image classifier new classes, without retraining it or keeping old images.

    For your own photos, start with `fecam teach`, or with `fecam add` if they are in folders by
    class. `fecam run --report` tries the four stages with no data and no download.
    """


# Teach it your photos


@command("teach")
def teach(
    run: "Run",
    folder: Annotated[
        Path | None, argument("FOLDER", "Photos to sort. More can be dropped on the page.")
    ] = None,
    port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, metavar="N", help="Default: a free one.", show_default=False
        ),
    ] = 0,
    open: Annotated[
        bool, typer.Option("--open/--no-open", help="From a terminal, open it in the browser.")
    ] = True,
    **flags: Any,
) -> None:
    """Open a page on which to sort photos, teach their classes and take the classifier away."""
    _require_server("The page", "teach")
    from fecam_cli.web.teaching.app import teach

    teach(run.path, folder, port, open and sys.stderr.isatty(), **flags)


@command("add", force("Change the classifier's settings to those given."))
def add(
    run: "Run",
    style: Style,
    paths: Annotated[
        list[Path],
        argument(
            "FILE-OR-FOLDER…",
            "A folder with a folder for each class, or a list. With --label, photos or folders.",
        ),
    ],
    label: Annotated[
        str | None, typer.Option(metavar="NAME", help="All of these photos are of this class.")
    ] = None,
    none: Annotated[
        bool,
        typer.Option("--none", help="These are counter-examples: photos like them are unknown."),
    ] = False,
    **flags: Any,
) -> None:
    """Learn classes from photos, or more photos of known classes.

    A nested folder is a class of its own, named by its path, such as dogs/pug. It says what
    accuracy to expect, which classes need more photos or are confused, and which
    photos look mislabelled.
    """
    printing_photos.addition(run, run.add(paths, label, none=none, **flags), style)


@command("sort")
def sort(
    run: "Run",
    style: Style,
    paths: Annotated[list[Path], argument("FOLDER…", "The photos, at any depth.")],
    into: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    link: Annotated[
        bool, typer.Option("--link", help="Make symbolic links instead of copies.")
    ] = False,
    **flags: Any,
) -> None:
    """Copy unlabelled photos into folders: one for each class, unsure, and new-1, new-2 and so on.

    A new-N folder has photos that are alike, and of no class that was taught. With no classifier
    yet, it makes only those. No photo is moved or changed.
    """
    printing_photos.sorting(run.sort(paths, into, link=link, **flags), style)


@command("improve", force("Go on without photos that are gone, even most of a class's."))
def improve(
    run: "Run",
    style: Style,
    photos: Annotated[
        list[Path] | None, argument("PHOTOS…", "Folders to search for photos that have moved.")
    ] = None,
    check: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Judge on these labelled photos. Default: on held-out ones."
        ),
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(metavar="N", help=f"The time to take. Default: {DEFAULT_MINUTES}."),
    ] = None,
    **flags: Any,
) -> None:
    """Learn the same classes again, on the best network that it can find. Run it again to resume.

    It tries other sizes, layers, adapters and a larger network, and keeps one only if it is clearly
    better. It leaves alone what --backbone, --img-size, --layers or --no-adapt names.
    """
    found = run.improve(photos or [], check=check, minutes=minutes, **flags)
    printing_photos.improvement(found, style)


@command("relabel")
def relabel(
    run: "Run",
    paths: Annotated[list[Path], argument("FILE-OR-FOLDER…", "Taught photos, or their folders.")],
    label: Annotated[str, typer.Option(metavar="NAME", help="Their right class, new or known.")],
    **flags: Any,
) -> None:
    """Move taught photos to another class."""
    printing_photos.change(run, run.relabel(paths, label, **flags), "that class has them already")


@command("remove")
def remove(
    run: "Run",
    paths: Annotated[list[Path], argument("FILE-OR-FOLDER…", "The photos, or their folders.")],
    label: Annotated[
        str | None, typer.Option(metavar="NAME", help="The class that has these photos.")
    ] = None,
    none: Annotated[bool, typer.Option("--none", help="They are counter-examples.")] = False,
    **flags: Any,
) -> None:
    """Unlearn some photos of one class."""
    printing_photos.change(run, run.remove(paths, label, none=none, **flags))


@command("rename", force("Merge the class into one that has the new name already."))
def rename(
    run: "Run",
    old: Annotated[str, argument("OLD", "The class.")],
    new: Annotated[str, argument("NEW", "Its new name.")],
    **flags: Any,
) -> None:
    """Rename a class, or merge it into another."""
    printing_photos.change(run, run.rename(old, new, **flags), "the class has that name already")


@command("combine", force("Merge classes that share some photos, though that is approximate."))
def combine(
    run: "Run",
    other: Annotated[Path, argument("OTHER-RUN-DIR", "The run to take classes from.")],
    **flags: Any,
) -> None:
    """Take in the classes of another run on the same network. No photo counts twice."""
    printing_photos.combination(run, run.combine(other, **flags))


@command("forget")
def forget(run: "Run", classes: Annotated[list[str], argument("CLASS…", "Their names.")]) -> None:
    """Take classes out of every file of the run, for good.

    A network that was adapted on them is adapted again without them, which takes minutes.
    """
    printing_photos.forgetting(run.forget(classes))


@command("undo", OVERRULE)
def undo(run: "Run", **flags: Any) -> None:
    """Take back the last change to the classes.

    That is an add, improve, relabel, remove, rename or combine, or a forced command that dropped
    added photos or a trained network. `fecam status` says what it would take back.
    """
    printing_photos.undoing(run.undo(**flags))


@command("redo", OVERRULE)
def redo(run: "Run", **flags: Any) -> None:
    """Bring back what undo took back."""
    printing_photos.redoing(run.redo(**flags))


# Put it to work


@command("predict")
def predict(
    run: "Run",
    style: Style,
    paths: Annotated[
        list[Path] | None,
        argument(
            "FILE-OR-FOLDER…",
            "Photos or folders. With none, or for -, a path on each line of standard input.",
        ),
    ] = None,
    top: Annotated[int, typer.Option(metavar="K", help="Classes to show per photo.")] = 3,
    jsonl: Annotated[
        bool,
        typer.Option("--jsonl", help="Print a line of JSON for each photo, as soon as it is done."),
    ] = False,
    **flags: Any,
) -> None:
    """Classify photos. Each gets its nearest classes, a confidence, and whether it is unknown."""
    if not paths and sys.stdin.isatty():
        raise UsageError("name some images or folders, or pipe their paths in")
    if jsonl and style is not Style.table:
        raise UsageError(f"--jsonl and {style} each choose how to print", "give one of them")
    images = with_piped_paths(paths or [STANDARD_INPUT])
    if jsonl:
        printing.json_lines(run.predict_each(images, top, **flags))
    else:
        printing_photos.predictions(run.predict(images, top, keep_loaded=False, **flags), style)


@command("serve")
def serve(
    run: "Run",
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")
    ] = 8000,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A host name by which a proxy reaches it. Repeatable."),
    ] = None,
    **flags: Any,
) -> None:
    """Answer POST /predict over HTTP, with a page to drop photos on."""
    _require_server("Serving", "serve")
    from fecam_cli.web.server import serve

    serve(run, host, port, allow_host or [], **flags)


@command("bundle")
def bundle(
    run: "Run", folder: Annotated[Path, argument("FOLDER", "A new or empty folder.")], **flags: Any
) -> None:
    """Copy the classifier into a folder that needs no torch and no download."""
    printing_photos.bundle(folder, run.bundle(folder, **flags).classes)


@command("export", force("Replace the file if it exists."))
def export(
    run: "Run", file: Annotated[Path, argument("FILE.onnx", "The file to write.")], **flags: Any
) -> None:
    """Write the network and the classifier as one ONNX graph."""
    printing_photos.export(file, run.export(file, **flags))


# Run the four stages


@command("train-base", REPLACE)
def train_base(run: "Run", **flags: Any) -> None:
    """Train the backbone, or its adapters, on the base task. Run it again to resume."""
    printing.training(run.train_base(**flags))


@command("extract", REPLACE)
def extract(run: "Run", **flags: Any) -> None:
    """Write the features of every image. Run it again to resume."""
    run.extract(**flags)


@command("fit", REPLACE)
def fit(run: "Run", task: LastTask = None, **flags: Any) -> None:
    """Bring each class's mean and inverse covariance up to date."""
    run.fit(task, **flags)


@command("evaluate", *PAGE_AND_FIGURES, REPLACE)
def evaluate(
    run: "Run",
    style: Style,
    folder: Annotated[
        Path | None,
        argument(
            "FOLDER", "A folder of photos for each class, or a list. Default: the test split."
        ),
    ] = None,
    distances: Annotated[
        Path | None, typer.Option(metavar="FILE.npy", help="Save the last step's distances.")
    ] = None,
    last: Annotated[
        bool, typer.Option("--last", help="Score only the last step, and replay no earlier one.")
    ] = False,
    **flags: Any,
) -> None:
    """Give the accuracy on a folder of labelled photos, or after each fitted task."""
    printing.result(run.evaluate(folder, distances=distances, last=last, **flags), style)


@command("run", *PAGE_AND_FIGURES, force("Replace outputs that were made with other settings."))
def run_all(run: "Run", style: Style, task: LastTask = None, **flags: Any) -> None:
    """Run every stage that is missing or stale."""
    if result := run.run(task, **flags):
        printing.result(result, style)


# Prepare and look at a run


@command("status")
def status(run: "Run", style: Style, **flags: Any) -> None:
    """Show what the run holds, what is out of date, and what to type next."""
    printing.status(run.status(**flags), style)


@command("init", force("Replace a fecam.toml that exists."))
def init(
    run: "Run",
    show: Annotated[bool, typer.Option("--list", help="Show the presets instead.")] = False,
    **flags: Any,
) -> None:
    """Write a commented fecam.toml, from a preset or from flags."""
    if show:
        LISTING_PRESETS.refuse(Settings.recorded(flags))
        printing.presets()
    else:
        run.init(**flags)


@command("inspect")
def inspect(
    run: "Run",
    style: Style,
    dataset: Annotated[str, argument("DATASET", "A known data set, a folder or a file.")],
    **flags: Any,
) -> None:
    """Show how a data set would be read: its splits, classes and counts."""
    printing.inspection(run.inspect(dataset, **flags), style)


@command("fetch")
def fetch(run: "Run", **flags: Any) -> None:
    """Download the data and the weights, for nodes with no network."""
    run.fetch(**flags)


@command("import", force("Replace a store that holds other features."))
def import_features(
    run: "Run",
    files: Annotated[
        list[Path],
        argument(
            "FILE…",
            "Arrays such as X_train, y_train, X_test and y_test: in .npz, .npy, .pt or "
            ".safetensors files, or a folder of them.",
        ),
    ],
    **flags: Any,
) -> None:
    """Make the feature store from features computed elsewhere."""
    run.import_features(files, **flags)


# Study the results


@command("tune")
def tune(
    run: "Run",
    style: Style,
    gamma1: Values = None,
    gamma2: Values = None,
    tukey: Values = None,
    normalize: Values = None,
    recipe: Values = None,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,…", help="The methods to try, or your own, as 'mine:Mine(alpha=[0.1,1])'."
        ),
    ] = None,
    merge: Values = None,
    rank: Values = None,
    seeds: Annotated[
        str | None, typer.Option(metavar="A,B,…", help="Tune for each of these class orders.")
    ] = None,
    all_tasks: Annotated[
        bool,
        typer.Option("--all-tasks", help="Use the later tasks too, which the protocol forbids."),
    ] = False,
    **flags: Any,
) -> None:
    """Choose the classifier's settings on validation rows of the base task.

    It never reads the test split. With no list to choose from, it tries a grid of shrinkages.
    """
    texts = (recipe, tukey, gamma1, gamma2, normalize, merge, rank)
    typed = zip((*FORMULA, "rank"), texts, strict=True)
    grid = {"method": list(dict.fromkeys(split_rows(method)))} if method else {}
    grid |= {name: value_list(name, text) for name, text in typed if text is not None}
    printing.tuning(run.tune(grid, all_tasks=all_tasks, seeds=seed_list(seeds), **flags), style)


@command("compare", *PAGE_AND_FIGURES, RESCORE)
def compare(
    run: "Run",
    style: Style,
    methods: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,…",
            help=f"On frozen features, and the default: {', '.join(METHODS + BASELINES)}. "
            f"Training the network on every task: {', '.join(LEARNERS)}. "
            "MODULE:CLASS is a method of your own, LABEL=NAME renames a row, 'fecam(gamma1=10)' "
            "gives it settings, and 'fecam(gamma1=[1,10])' tunes them for each class order.",
        ),
    ] = None,
    seeds: Seeds = None,
    sessions: Sessions = False,
    **flags: Any,
) -> None:
    """Score several methods on the same tasks. Run it again to resume, or to add a row.

    Given a data set, it trains the base and extracts the features that its rows need.
    """
    results = run.compare(split_rows(methods or ""), seed_list(seeds), **flags)
    printing.results(results, "Methods", style, sessions)


@command("ablate", *PAGE_AND_FIGURES, RESCORE)
def ablate(run: "Run", style: Style, seeds: Seeds = None, **flags: Any) -> None:
    """Score the nine rows of the paper's ablation."""
    printing.results(run.ablate(seed_list(seeds), **flags), "Ablation", style)


@command("table", *FIGURES)
def table(
    run: "Run",
    style: Style,
    sources: Annotated[
        list[str] | None,
        argument(
            "RUN-OR-LOG…",
            "Run directories, fecam's JSON, logs of PyCIL or Mammoth, and CSV files of published "
            "figures. LABEL=PATH names a row, or the protocol of a run with several.",
        ),
    ] = None,
    rows: Annotated[
        str | None,
        typer.Option(metavar="A,NEW=B,…", help="The rows to show, in order. NEW= renames one."),
    ] = None,
    columns: Annotated[
        str | None,
        typer.Option(metavar="A,B,…", help=f"From {', '.join([*MEASURES, *KEPT])}."),
    ] = None,
    decimals: Annotated[
        int, typer.Option(min=0, max=6, metavar="N", help="Default: 2.", show_default=False)
    ] = 2,
    sessions: Sessions = False,
    **flags: Any,
) -> None:
    """Make one table from many runs, other tools' logs and published figures.

    Each protocol gets a group of columns, and with --figures a panel.
    """
    if sessions and columns:
        raise UsageError("--sessions has columns of its own", "leave out --columns")
    layout = Layout(split_list(columns and columns.lower()), decimals)
    found = run.table(sources or [], split_outside_brackets(rows, ",") if rows else [], **flags)
    printing.results(found, "Accuracy", style, sessions, layout)
