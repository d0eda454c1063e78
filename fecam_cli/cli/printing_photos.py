"""What the commands for photos print. It assumes no knowledge of the method."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fecam_cli.cli.flags import Style
from fecam_cli.cli.printing import print_in_style
from fecam_cli.data.sorted_folders import UNSURE
from fecam_cli.errors import counted, some
from fecam_cli.report.formats import Table
from fecam_cli.report.measures import percent

if TYPE_CHECKING:
    from fecam_cli.run.answers import Prediction
    from fecam_cli.run.changes import Added, Change
    from fecam_cli.run.exporting import Export
    from fecam_cli.run.improvement.improving import Improvement
    from fecam_cli.run.run import Run
    from fecam_cli.run.sorting import Sorting

log = logging.getLogger(__name__)

FEW_TESTED = 10
MOST_GAINS_SHOWN = 20
MOST_NAMED, MOST_SUSPECTS = 8, 30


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
        "Wrote %s, with %s and the network. Its README.md says how to use it",
        folder,
        counted(len(classes), "class"),
    )


def export(file: Path, written: "Export") -> None:
    classes, size = counted(len(written.classes), "class"), written.image_size
    log.info("Wrote %s: %s, for images of %d x %d pixels", file, classes, size, size)


def addition(run: "Run", done: "Change", style: Style) -> None:
    """Print what each class got, the accuracy to expect, and what would make it better."""
    if not done.added:  # this is one of torchrun's other processes
        return
    change(run, done, "it has all of these images")
    tables = [_classes_table(done)]
    if any(each.suspects for each in done.added):
        tables.append(_suspects_table(done.added))
    print_in_style(done.added, tables, style)


def _classes_table(done: "Change") -> Table:
    rows, notes = [], []
    for each in done.added:
        counts = map(str, (each.added, each.repeated, each.total))
        commonest = [f"{name} ({count})" for name, count in each.confused_with.items()][:2]
        label = "(counter-examples)" if each.label is None else each.label
        rows.append([label, *counts, percent(each.accuracy), ", ".join(commonest)])
    if any(each.repeated for each in done.added):
        notes.append(
            "Repeated: the class had the photo already, or one that the network sees alike, "
            "since it sees only the middle of a photo."
        )
    return Table(
        title="Images by class",
        header=["label", "added", "repeated", "total", "accuracy", "confused with"],
        rows=rows,
        numeric=[False, True, True, True, True, False],
        notes=[*notes, *_accuracy_notes(done.added), *_advice(done)],
    )


def _accuracy_notes(classes: Sequence["Added"]) -> list[str]:
    tested = sum(each.tested for each in classes)
    if not tested:
        return []
    accuracy = sum(each.tested * (each.accuracy or 0) for each in classes) / tested
    expected = (
        f"Expected accuracy: {accuracy:.0f}% on photos like the {counted(tested, 'new image')}, "
        "each tested while it and its near twins were left out."
    )
    if tested < FEW_TESTED:
        return [f"{expected} That is too few to go by."]
    caution = (
        "Photos that were all taken together still flatter that figure: check it with "
        "`fecam evaluate` on photos from another day."
    )
    return [expected, caution]


def _advice(done: "Change") -> list[str]:
    """Return what the classes need, and whether `improve` is likely to help."""
    notes = []
    if few := [each.label for each in done.added if each.needs_more]:
        notes.append(f"More photos would help: {some(few, MOST_NAMED)}.")
    pairs = {
        frozenset((each.label, other)): f"'{each.label}' and '{other}'"
        for each in reversed(done.added)
        for other in each.indistinct_from
    }
    if pairs:
        notes.append(f"Hard to tell apart: {_listed(list(pairs.values())[::-1])}.")
    overlaps = [
        f"'{each.label}' with {some(each.overlaps)}" for each in done.added if each.overlaps
    ]
    if overlaps:
        notes.append(f"Overlaps an earlier class, which may now lose photos: {_listed(overlaps)}.")
    if len(done.classes) == 1:
        notes.append(
            "With only one class, many other things will be given its name: add a second, or "
            "counter-examples with `fecam add --none`."
        )
    is_tested = sum(each.tested for each in done.added) >= FEW_TESTED
    if is_tested and done.why_not_improve:
        notes.append(f"`fecam improve` is unlikely to help yet: {done.why_not_improve}.")
    elif is_tested:
        notes.append("`fecam improve` is likely to help: it fits the network to these photos.")
    return notes


def _listed(phrases: Sequence[str]) -> str:
    more = f"; and {len(phrases) - MOST_NAMED:,} more" if len(phrases) > MOST_NAMED else ""
    return "; ".join(phrases[:MOST_NAMED]) + more


def _suspects_table(classes: Sequence["Added"]) -> Table:
    rows = [[s.path, str(each.label), s.looks_like] for each in classes for s in each.suspects]
    notes = (
        [f"{len(rows) - MOST_SUSPECTS:,} more: --json lists all."] if rows[MOST_SUSPECTS:] else []
    )
    files_by_class: dict[str, list[str]] = {}
    for path, _, looks_like in rows[:MOST_SUSPECTS]:
        if Path(path).is_file():  # and not a row of a table
            as_argument = f"./{path}" if path.startswith("-") else path
            files_by_class.setdefault(looks_like, []).append(as_argument)
    if files_by_class:
        notes.append("Look at each, since it may only be hard. These move them to the other class:")
    for name, paths in files_by_class.items():
        notes.append(f"`fecam relabel {shlex.join([*paths, '--label', name])}`")
    return Table(
        title="Images that look mislabelled",
        header=["path", "label", "looks like"],
        rows=rows[:MOST_SUSPECTS],
        numeric=[False] * 3,
        notes=notes,
    )


def sorting(done: "Sorting", style: Style) -> None:
    """Print how many photos each folder got, and what to do next."""
    log.info("Wrote %s, and the list %s", done.contact_sheet, done.list_file)
    rows = [[name, str(count), "a taught class"] for name, count in done.classes.items()]
    rows += [[name, str(count), "perhaps a new class"] for name, count in done.new.items()]
    if done.unsure:
        rows.append([UNSURE, str(done.unsure), "for you to decide"])
    renaming = ", and rename each new-N folder after its class" if done.new else ""
    notes = [
        f"Look at {done.contact_sheet}. Move any photo that is in a wrong folder{renaming}.",
        f"Then `fecam add {shlex.quote(done.into)}` learns the folders that are named for a class.",
    ]
    table = Table(
        title=f"{counted(len(done.photos), 'photo')} in {done.into}",
        header=["folder", "photos", "holds"],
        rows=rows,
        numeric=[False, True, False],
        notes=notes,
    )
    print_in_style(done, [table], style)


def improvement(found: "Improvement", style: Style) -> None:
    """Print each network's accuracy beside its cost, and which one the run has now."""
    rows = []
    for each in found.tried:
        if each.accuracy is not None and each.present_accuracy is not None:
            gain = "" if each is found.tried[0] else f"{each.accuracy - each.present_accuracy:+.1f}"
            figures = [f"{each.photos:,}", f"{each.accuracy:.1f}", gain, f"{each.milliseconds:.0f}"]
            rows.append([each.network, *figures, each.outcome])
    notes = ["Gain: in points over the present network, on the same photos."] if rows[1:] else []
    if any((each.accuracy or 0) > (found.after or 100) for each in found.tried[1:]):
        notes.append("The choice also goes by how sure each was of the right class, and by cost.")
    notes += [
        f"Not tried: {each.network}, as {each.reason}." for each in found.tried if each.reason
    ]
    if found.out_of_time:
        notes.append("With more --minutes, it would try more.")
    if found and found.before is not None:
        notes.append(f"The accuracy went from {found.before:.1f}% to {found.after:.1f}%.")
        notes.append(f"`fecam undo` takes back {found.description}.")
    elif not found:
        notes.append("No other network was clearly better, so the classifier stays as it is.")
    table = Table(
        title=f"Networks, tested on {found.judged_on or 'held-out photos'}",
        header=["network", "photos", "right (%)", "gain", "ms a photo", "outcome"],
        rows=rows,
        numeric=[False, True, True, True, True, False],
        notes=notes,
    )
    print_in_style(found, [table] if rows else [], style)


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
            novelty = f"{answer.novelty:.2f}" if path else ""
            rows.append([path, str(rank), candidate.label, distance, confidence, unknown, novelty])
    notes = [
        "The class at the least distance wins. Confidence is the chance that it is right, if few "
        "images are of classes that were never taught.",
        "An image is unknown if it is like none of the classes, with a novelty above 1, or if its "
        "confidence is below --min-confidence.",
    ]
    table = Table(
        title="Nearest classes",
        header=["path", "rank", "label", "distance", "confidence", "unknown", "novelty"],
        rows=rows,
        numeric=[False, True, False, True, True, False, True],
        notes=notes,
    )
    print_in_style(answers, [table], style)
