"""A run that begins with four classes, grows in five steps, and is then improved. No flags."""

import shutil
from pathlib import Path

import numpy as np

from benchmarks.inputs import Inputs
from benchmarks.measuring import check, fecam, note

FIRST_CLASSES, LATER_STEPS = 4, 5


def _grow(inputs: Inputs, name: str, photos: int | None) -> tuple[Path, float]:
    """A run that has learned the first photos of each class in steps, and the seconds for that."""
    classes = sorted((inputs.images(name) / "train").iterdir())
    later = np.array_split(np.array(classes[FIRST_CLASSES:]), LATER_STEPS)
    work, seconds = inputs.scratch(f"improve-{name}-{photos or 'all'}"), 0.0
    for number, step in enumerate([classes[:FIRST_CLASSES], *later]):
        for source in step:
            (folder := work / f"step{number}" / source.name).mkdir(parents=True)
            for file in sorted(source.iterdir())[:photos]:
                (folder / file.name).hardlink_to(file)
        seconds += fecam(f"add {work}/step{number}", work / "run").seconds
    return work / "run", seconds


def _before_and_after(inputs: Inputs, name: str, photos: int | None) -> tuple[float, float, float]:
    """The accuracy on the test split before and after `improve`, and the minutes of all steps."""
    run, adding = _grow(inputs, name, photos)
    shutil.copytree(run, run.with_name("before"))
    improving = fecam("improve", run)
    note(f"add: {adding:.0f} s, improve: {improving.seconds:.0f} s")
    for line in improving.out.splitlines():
        note(line)
    before, after = (
        fecam(f"evaluate {inputs.images(name)}/test --json", each).json
        for each in (run.with_name("before"), run)
    )
    kept = [
        100 - 100 * r["unknowns"]["refused"] / r["unknowns"]["known_images"]
        for r in (before, after)
    ]
    accuracies = before["last_accuracy"], after["last_accuracy"]
    note("{}: {:.1f}% right, and then {:.1f}%".format(name, *accuracies))
    note("{:.1f}% kept as known, and then {:.1f}%".format(*kept))
    return *accuracies, (adding + improving.seconds) / 60


def _with_all_photos(inputs: Inputs, name: str, target: float) -> None:
    _, accuracy, minutes = _before_and_after(inputs, name, None)
    check("accuracy after improve", accuracy, least=target)
    check("minutes", minutes, most=20)


def on_signs(inputs: Inputs) -> None:
    _with_all_photos(inputs, "signs", 93)


def on_clothing(inputs: Inputs) -> None:
    _with_all_photos(inputs, "clothing", 94)


def with_five_photos(inputs: Inputs) -> None:
    for name in ("clothing", "signs"):
        before, after, _ = _before_and_after(inputs, name, 5)
        check(f"{name}: points gained", after - before, least=0)
