"""What the commands for photos print. It assumes no knowledge of the method."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fecam_cli.cli.flags import Style
from fecam_cli.cli.printing import MOST_SHOWN, print_in_style
from fecam_cli.errors import counted, some
from fecam_cli.report.formats import Table
from fecam_cli.report.measures import percent

if TYPE_CHECKING:
    from fecam_cli.run.answers import Prediction
    from fecam_cli.run.changes import Added, Change
    from fecam_cli.run.exporting import Export
    from fecam_cli.run.run import Run

log = logging.getLogger(__name__)

FEW_TESTED = 10
MOST_GAINS_SHOWN = 20


def change(run: "Run", done: "Change", why_not: str = "there was nothing to change") -> None:
    """Say what an edit did and how to take it back, or `why_not` if it did nothing."""
    if done:
        log.info("Wrote the classifier in %s: %s", run.path, counted(len(done.classes), "class"))
        log.info("`fecam undo` takes back %s", done.description)
    else:
        log.info("The classifier in %s is current: %s", run.path, why_not)


def combination(run: "Run", done: "Change") -> None:
    change(run, done, "the other run has no new image that it can take")
    if gains := [f"'{name}' ({count:,})" for name, count in done.gained.items()]:
        more = ", …" if len(gains) > MOST_GAINS_SHOWN else ""
        log.info("New images: %s%s", ", ".join(gains[:MOST_GAINS_SHOWN]), more)


def _what_is_left(done: "Change") -> str:
    if done.classes:
        return f"The classifier now has {counted(len(done.classes), 'class')}"
    return "The run now has no classifier"


def forgetting(done: "Change") -> None:
    if done:
        log.info("Forgot %s. %s", some(done.gained), _what_is_left(done))


def undoing(done: "Change") -> None:
    log.info("Took back %s", done.description)
    log.info("%s. If that was a mistake, use `fecam redo`", _what_is_left(done))


def redoing(done: "Change") -> None:
    log.info("Brought back %s", done.description)
    log.info("%s", _what_is_left(done))


def bundle(folder: Path, classes: Sequence[str]) -> None:
    log.info(
        "Wrote %s, with %s and the network. Name it as the --run-dir of predict or serve",
        folder,
        counted(len(classes), "class"),
    )


def export(file: Path, written: "Export") -> None:
    classes, size = counted(len(written.classes), "class"), written.image_size
    log.info("Wrote %s: %s, for images of %d x %d pixels", file, classes, size, size)


def addition(run: "Run", done: "Change", style: Style) -> None:
    """Print what each class got, the accuracy to expect, and the photos that look mislabelled."""
    if not done.added:  # this is one of torchrun's other processes
        return
    change(run, done, "it has all of these images")
    tables = [_classes_table(done.added)]
    if any(each.suspects for each in done.added):
        tables.append(_suspects_table(done.added))
    print_in_style(done.added, tables, style)


def _classes_table(classes: Sequence["Added"]) -> Table:
    rows, notes = [], []
    for each in classes:
        counts = map(str, (each.added, each.repeated, each.total))
        commonest = [f"{name} ({count})" for name, count in each.confused_with.items()][:2]
        rows.append([each.label, *counts, percent(each.accuracy), ", ".join(commonest)])
    if any(each.repeated for each in classes):
        notes.append(
            "Repeated: the class had the photo already, or one that the network sees alike, "
            "since it sees only the middle of a photo."
        )
    if tested := sum(each.tested for each in classes):
        accuracy = sum(each.tested * (each.accuracy or 0) for each in classes) / tested
        notes.append(
            f"Expected accuracy: {accuracy:.0f}%, from testing {counted(tested, 'new image')} "
            "while left out of the classifier."
        )
        if tested < FEW_TESTED:
            notes[-1] += " That is too few to go by."
        else:
            notes.append(
                "Photos that were taken together flatter that figure: "
                "check it with `fecam evaluate` on photos from another day."
            )
    return Table(
        title="Images by class",
        header=["label", "added", "repeated", "total", "accuracy", "confused with"],
        rows=rows,
        numeric=[False, True, True, True, True, False],
        notes=notes,
    )


def _suspects_table(classes: Sequence["Added"]) -> Table:
    rows = [[s.path, each.label, s.looks_like] for each in classes for s in each.suspects]
    notes = ["Look at each. `fecam remove --label LABEL PATH` takes one out."]
    if len(rows) > MOST_SHOWN:
        notes.insert(0, f"{len(rows) - MOST_SHOWN:,} more: --json lists all.")
    return Table(
        title="Images that look mislabelled",
        header=["path", "label", "looks like"],
        rows=rows[:MOST_SHOWN],
        numeric=[False] * 3,
        notes=notes,
    )


def predictions(answers: Sequence["Prediction"], style: Style) -> None:
    """Print a row for each of each photo's nearest classes."""
    rows = []
    for answer in answers:
        for rank, candidate in enumerate(answer.top, start=1):
            if style is not Style.table:
                path, unknown = answer.path, str(int(answer.unknown))
            elif rank == 1:
                path, unknown = answer.path, "unknown" if answer.unknown else ""
            else:
                path = unknown = ""
            distance, confidence = f"{candidate.distance:.6g}", f"{candidate.confidence:.3f}"
            rows.append([path, str(rank), candidate.label, distance, confidence, unknown])
    notes = [
        "The class at the least distance wins. Confidence, from 0 to 1, is how sure that is.",
        "An image that is like none of the classes is marked unknown, whatever its confidence.",
    ]
    table = Table(
        title="Nearest classes",
        header=["path", "rank", "label", "distance", "confidence", "unknown"],
        rows=rows,
        numeric=[False, True, False, True, True, False],
        notes=notes,
    )
    print_in_style(answers, [table], style)
