"""Memory and time at large and small sizes, on generated features."""

import shutil

import numpy as np

from benchmarks.classifier import REPEATS, seconds_to_add
from benchmarks.generated import write_features
from benchmarks.inputs import Inputs
from benchmarks.measuring import Timed, best_of, check, fecam, note
from fecam_cli import Run
from fecam_cli.run.directory import RunDirectory
from fecam_cli.store.files import sync

POOLED = "fit --force --method fecam-pooled --rank 32"


def _timed(inputs: Inputs, lines: list[str], classes: int, width: int, **rows: int) -> list[Timed]:
    run, found = inputs.scratch("scale"), []
    write_features(run / "features", classes, width, **rows)
    for line in lines:
        found.append(timed := fecam(f"{line} --device cpu".replace("RUN", str(run)), run))
        size = f"{classes:,} classes, {classes * rows['test']:,} test rows"
        note(f"{size}, {line}: {timed.seconds:.1f} s, {timed.peak_bytes / 1e9:.2f} GB")
    shutil.rmtree(run)
    return found


def imagenet_size(inputs: Inputs) -> None:
    stages, shape = ["fit", "evaluate"], {"width": 768, "train": 1280, "test": 50}
    tenth = _timed(inputs, stages, 100, **shape)
    *whole, _, pooled = _timed(inputs, [*stages, POOLED, "evaluate --last"], 1000, **shape)
    # Ten times the rows and the classes: fitting grows with either, and scoring with both.
    for name, growth, small, large in zip(stages, (10, 100), tenth, whole, strict=True):
        check(f"GB for {name}", large.peak_bytes / 1e9, most=2)
        check(f"growth in the time of {name}", large.seconds / small.seconds, most=growth)
    check("last step at --rank 32, against fecam", pooled.seconds / whole[1].seconds, most=0.2)


def many_test_rows(inputs: Inputs) -> None:
    lines = ["fit", "evaluate", "evaluate --distances RUN/distances.npy"]
    few, many = (_timed(inputs, lines, 5000, 64, train=5, test=rows) for rows in (1, 10))
    for line, small, large in list(zip(lines, few, many, strict=True))[1:]:
        check(f"memory for ten times the rows, {line}", large.peak_bytes / small.peak_bytes, most=2)
    _, largest = _timed(inputs, lines[:2], 10_000, 64, train=5, test=20)
    check("GB for 10,000 classes and 200,000 rows", largest.peak_bytes / 1e9, most=2)
    check("its time, for eight times the distances", largest.seconds / many[1].seconds, most=8)


def adding_to_many_classes(inputs: Inputs) -> None:
    for rows in (200, 20):  # a class is stored as a matrix, or by its few directions
        run = RunDirectory(inputs.scratch("scale"))
        write_features(run.features, 2000, 512, train=rows, test=1)
        fecam("fit --device cpu", run.root)
        adding = seconds_to_add(Run(run), np.random.default_rng(0).random((rows, 512), "f4"))
        copying = _seconds_to_copy(run)
        size = f"{run.stats.stat().st_size / 1e9:.2f} GB"
        note(f"2,000 classes of {rows} rows, {size}: add {adding:.2f} s, copy {copying:.2f} s")
        check(f"add against a synced copy, {size}", adding / copying, most=2)
        shutil.rmtree(run.root)


def _seconds_to_copy(run: RunDirectory) -> float:
    copy = run.root / "copy"
    return best_of(
        REPEATS,
        lambda: sync(shutil.copyfile(run.stats, copy)),
        lambda: copy.unlink(missing_ok=True),
    )


def comparing_on_few_samples(inputs: Inputs) -> None:
    line = "compare --init-cls 2 --increment 2"
    least, every = _timed(inputs, [f"{line} --methods deesil", line], 10, 512, train=40, test=10)
    # That baseline needs little beyond the libraries.
    check("memory of all methods, against one", every.peak_bytes / least.peak_bytes, most=2.5)
