"""The last accuracy of `fecam-pooled`: on full, mixed and five-shot classes, and by `--rank`."""

import numpy as np

from benchmarks.classifier import VIT_TASKS
from benchmarks.inputs import RESNET, VIT, Inputs, first_of_each
from benchmarks.measuring import check, fecam, note
from fecam_cli import FeCAM

SIZES = {"all": [500] * 100, "mixed": [500] * 60 + [5] * 40, "five of each": [5] * 100}
# The least last accuracy that a change to the method may leave.
TARGETS = {RESNET: (70.0, 56.0, 37.4), VIT: (83.6, 73.4, 72.8)}
METHODS = "ncm,fecam,fecam-pooled"


def six_rows(inputs: Inputs) -> None:
    for backbone, floors in TARGETS.items():
        x, y, queries, truth = inputs.arrays(backbone)
        for (name, counts), floor in zip(SIZES.items(), floors, strict=True):
            rows, run = first_of_each(y, counts), inputs.scratch("pooled")
            np.savez(run / "x.npz", X_train=x[rows], y_train=y[rows], X_test=queries, y_test=truth)
            fecam(f"import {run / 'x.npz'}", run)
            results = fecam(f"compare --methods {METHODS} --init-cls 100 --json", run).json
            note(", ".join(f"{each['method']} {each['last_accuracy']:.2f}" for each in results))
            check(f"{backbone}, {name}", results[-1]["last_accuracy"], least=floor)


def fewer_directions(inputs: Inputs) -> None:
    store, last = inputs.store(VIT), {}
    for rank in (0, 64, 16, 32):
        run = inputs.scratch("rank")
        fecam(f"fit --features {store} --method fecam-pooled --rank {rank} --init-cls 100", run)
        last[rank] = fecam("evaluate --json", run).json["last_accuracy"]
        megabytes = (run / "stats.h5").stat().st_size / 1e6
        note(f"--rank {rank}: {last[rank]:.2f}, and stats.h5 has {megabytes:.1f} MB")
    check("points lost at --rank 32", last[0] - last[32], most=0.3)
    check("megabytes at --rank 32", megabytes, most=45)

    x, y, queries, truth = inputs.arrays(VIT)
    whole = FeCAM("fecam-pooled", rank=32).fit(x, y).decision_function(queries)
    for count in (2, 10):
        model = FeCAM("fecam-pooled", rank=32)
        for part in range(count):
            model.partial_fit(x[part::count], y[part::count])
        scores = model.decision_function(queries)
        note(
            f"each class in {count} parts: {100 * (scores.argmax(1) == truth).mean():.2f}; "
            f"{(scores.argmax(1) != whole.argmax(1)).mean():.2%} of the answers change, "
            f"and a distance by {np.abs(scores / whole - 1).mean():.2%} on average"
        )


def replay(inputs: Inputs) -> None:
    """`evaluate` over ten tasks, as whole processes."""
    seconds = {}
    for method in ("fecam", "fecam-pooled", "fecam-pooled --rank 32"):
        run = inputs.scratch("replay")
        fecam(f"fit --features {inputs.store(VIT)} {VIT_TASKS} --method {method}", run)
        seconds[method] = min(fecam("evaluate --device cpu", run).seconds for _ in range(2))
        last = fecam("evaluate --last --device cpu", run).seconds
        note(f"{method}: {seconds[method]:.1f} s, and {last:.1f} s with --last")
    check("--rank 32, against fecam", seconds[method] / seconds["fecam"], most=1.5)
