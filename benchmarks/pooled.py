"""The last accuracy of `fecam-pooled` with full, mixed and five-shot classes."""

import numpy as np

from benchmarks.inputs import RESNET, VIT, Inputs, first_of_each
from benchmarks.measuring import check, fecam, note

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
