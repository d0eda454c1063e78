"""`fit`, `evaluate` and `add`, on real CIFAR-100 features."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.inputs import RESNET, VIT, Inputs, first_of_each
from benchmarks.measuring import apart, best_of, check, fecam, gemm_rate, note
from fecam_cli import Run
from fecam_cli.run.context import Context
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.learning import Addition, learn_and_save
from fecam_cli.run.writer import Writer
from fecam_cli.settings import Settings
from fecam_cli.store.features import Features
from fecam_cli.store.photo_index import PhotoIndex
from fecam_cli.store.stats import StatsFile

REPEATS = 5
RESNET_TASKS = "--init-cls 50 --increment 10"
VIT_TASKS = "--init-cls 10 --increment 10 --class-order natural"


def from_disk(
    inputs: Inputs, store: Path, tasks: str, device: str = "cpu", repeats: int = REPEATS
) -> tuple[float, float]:
    """Seconds for `fit` and `evaluate` as whole processes, and the last accuracy."""
    rounds = []
    for _ in range(repeats):
        run = inputs.scratch("processes")
        fitted = fecam(f"fit --features {store} {tasks} --device {device}", run)
        rounds.append((fitted, fecam(f"evaluate --json --device {device}", run)))
    fitted, scored = min(rounds, key=lambda pair: pair[0].seconds + pair[1].seconds)
    accuracy = scored.json["last_accuracy"]
    note(f"fit {fitted.seconds:.2f} s + evaluate {scored.seconds:.2f} s, accuracy {accuracy:.2f}")
    return fitted.seconds + scored.seconds, accuracy


def against_peers(inputs: Inputs) -> None:
    arrays = inputs.arrays(RESNET)
    order = np.random.RandomState(1993).permutation(100)
    tasks = [task.tolist() for task in np.split(order, range(50, 100, 10))]
    ours, accuracy = from_disk(inputs, inputs.store(RESNET), RESNET_TASKS)

    seconds, theirs, batch = apart(peers.avalanche, arrays, tasks)
    note(f"Avalanche: {seconds:.1f} s with batches of {batch}, last accuracy {theirs:.2f}")
    check("times as fast as Avalanche", seconds / ours, least=40)
    check("points from Avalanche, whose prototype differs", abs(accuracy - theirs), most=1.5)

    seconds, theirs = apart(peers.qda, arrays)
    note(f"QDA, last step alone: {seconds:.1f} s, accuracy {theirs:.2f}")
    check("times as fast as QDA", seconds / ours, least=4)
    check("points from QDA, a kindred classifier", abs(accuracy - theirs), most=3)


def against_the_arithmetic(inputs: Inputs) -> None:
    x, _, queries, _ = inputs.arrays(VIT)
    (rows, width), classes = x.shape, 100
    single, double = gemm_rate(np.float32), gemm_rate(np.float64)
    scoring = len(queries) * classes * width**2
    fitting = rows * width**2 + classes * 2 * width**3 / 3  # scatters, Cholesky and inverse
    limit = scoring / single + fitting / double
    note(f"GEMM: {single / 1e9:.0f} and {double / 1e9:.0f} GFLOP/s, so the limit is {limit:.2f} s")
    check(
        "times the arithmetic limit",
        from_disk(inputs, inputs.store(VIT), VIT_TASKS)[0] / limit,
        most=3,
    )

    with StatsFile(inputs.work / "scratch/processes/stats.h5") as stats:
        classifier = stats.classifier.in_memory()
    seconds = best_of(REPEATS, lambda: classifier.distances(queries))
    check("scoring's share of the GEMM rate", scoring / seconds / single, least=0.7)


def few_shot_cost(inputs: Inputs) -> None:
    """A hundred classes of five shots against a hundred full ones, within one process."""
    x, y, queries, truth = inputs.arrays(VIT)
    rows, folder = first_of_each(y, [5] * 100), inputs.scratch("five")
    np.savez(folder / "five.npz", X_train=x[rows], y_train=y[rows], X_test=queries, y_test=truth)
    fecam(f"import {folder / 'five.npz'}", folder)

    def cost(features: Path) -> tuple[float, int]:
        run = Run(inputs.scratch("cost"), features=features, device="cpu")
        stats = run.path / "stats.h5"
        seconds = best_of(
            REPEATS,
            lambda: (run.fit(), run.evaluate()),
            reset=lambda: stats.unlink(missing_ok=True),
        )
        return seconds, stats.stat().st_size

    full, few = cost(inputs.store(VIT)), cost(folder / "features")
    for name, (seconds, size) in {"full": full, "five shots": few}.items():
        note(f"{name}: {seconds:.2f} s, {size / 1e6:.1f} MB")
    check("times less time", full[0] / few[0], least=10)
    check("times less disk", full[1] / few[1], least=10)


def seconds_to_add(run: Run, features: Features) -> float:
    """From the features of a new class to the synced file, within one process."""
    rows = np.arange(len(features))
    photos = PhotoIndex.of(rows.astype(np.uint64), [None] * len(rows), features)
    directory, on_cpu = RunDirectory(run.path), Settings(device="cpu")

    def add() -> None:
        with Context(directory=directory, writer=Writer(directory), flags=on_cpu) as context:
            files = context.files
            before = files.require_stats().classifier
            addition = Addition.of(before, files.index, {"one more": rows}, photos)
            learn_and_save(context, files.require_header(), addition)

    def take_back() -> None:
        run.undo()
        shutil.rmtree(directory.history)  # or the timed `add` would delete the copy for `redo`

    add()
    return best_of(REPEATS, add, take_back)


def adding_a_class(inputs: Inputs) -> None:
    for backbone in (RESNET, VIT):
        (x, y, *_), times = inputs.arrays(backbone), []
        for method in ("fecam", "fecam-pooled"):
            run = Run(inputs.scratch("add"), features=inputs.store(backbone), device="cpu")
            unfit = partial((run.path / "stats.h5").unlink, missing_ok=True)
            fitting = best_of(REPEATS, partial(run.fit, method=method), unfit)
            times.append((fitting, seconds_to_add(run, x[y == 0][::-1])))
        (fitting, plain), (_, pooled) = times
        note(f"{backbone}: fit {fitting:.2f} s; add {plain:.2f} s, to fecam-pooled {pooled:.2f} s")
        check(f"share of the fit, fecam, width {x.shape[1]}", plain / fitting, most=0.25)
        check(f"share of the fit, fecam-pooled, width {x.shape[1]}", pooled / fitting, most=1)


def tuning(inputs: Inputs) -> None:
    grid = "--gamma1 0.3,1,3,10,30,100,300,1000,3000,10000 --gamma2 0,0.1"
    for tasks in ("--init-cls 50 --increment 10", "--init-cls 100"):
        run = inputs.scratch("tune")
        flags = f"--features {inputs.store(VIT)} {tasks} --device cpu"
        lines = (f"fit --force {flags}", "evaluate --force --device cpu", f"tune {grid} {flags}")
        rounds = [[fecam(line, run).seconds for line in lines] for _ in range(3)]
        fit, evaluate, tune = map(min, zip(*rounds, strict=True))
        note(f"{tasks}: tune {tune:.1f} s, fit + evaluate {fit + evaluate:.1f} s")
        check("20 settings, against one fit + evaluate", tune / (fit + evaluate), most=8)
