"""What `--layers auto` costs: time in `extract`, and memory in the later stages."""

import numpy as np

from benchmarks.inputs import DINO, RESNET, VIT, Inputs
from benchmarks.measuring import check, fecam, note

REPEATS = 2


def _extracting(flags: str, inputs: Inputs) -> float:
    """The seconds from the first image to the end, without the loading that both have."""
    timed = fecam(f"extract {flags}", inputs.scratch("layers"))
    return timed.when("Wrote") - timed.when("Extracting")


def cost(inputs: Inputs) -> None:
    data = inputs.subset("signs", train=("train", slice(15)), test=("val", slice(5)))
    for backbone in (f"{DINO} --img-size 112", RESNET):
        flags = f"--dataset {data} --backbone {backbone} --layers"
        times = [
            [_extracting(f"{flags} {k}", inputs) for k in ("last", "auto")] for _ in range(REPEATS)
        ]
        last, auto = np.min(times, axis=0)
        check(f"time of extract, {backbone}", auto / last, most=1.1)

    # Memory depends on the shapes alone, so the ViT's last layer stands in for the two others.
    x, y, queries, truth = inputs.arrays(VIT)
    wide = [np.hstack([rows, np.tanh(rows), np.sin(3 * rows)]) for rows in (x, queries)]
    run = inputs.scratch("layers")
    np.savez(run / "x.npz", X_train=wide[0], y_train=y, X_test=wide[1], y_test=truth)
    fecam(f"import {run / 'x.npz'}", run)
    for flags in ("--method fecam-pooled --rank 32", "--rank 0", "--method fecam"):
        stages = [fecam(line, run) for line in (f"fit --force --init-cls 100 {flags}", "evaluate")]
        size = (run / "stats.h5").stat().st_size / 1e6
        note(f"fit {stages[0].seconds:.0f} s, evaluate {stages[1].seconds:.0f} s, {size:.0f} MB")
        peak = max(stage.peak_bytes for stage in stages) / 1e9
        check(f"gigabytes for 100 classes of width {wide[0].shape[1]}, {flags}", peak, most=2)
