"""Memory and time at the size of ImageNet, on generated features."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.inputs import Inputs
from benchmarks.measuring import Timed, check, fecam, note
from fecam_cli.data.samples import Samples
from fecam_cli.records import Source
from fecam_cli.store.features import Features, FeaturesHeader, write_store
from fecam_cli.store.transaction import transaction

WIDTH = 768
ROWS_PER_CLASS = {"train": 1280, "test": 50}


def _generate(folder: Path, classes: int) -> None:
    rng = np.random.default_rng(0)
    names = [str(label) for label in range(classes)]
    centres = 0.2 * rng.standard_normal((classes, WIDTH), dtype=np.float32)

    def split(count: int) -> tuple[Samples, Iterator[Features]]:
        labels = np.repeat(np.arange(classes), count)
        blocks = (c + rng.standard_normal((count, WIDTH), dtype=np.float32) for c in centres)
        return Samples(
            class_names=names, ids=np.arange(len(labels)).astype("S7"), labels=labels
        ), blocks

    source = Source(dataset="generated", width=WIDTH, non_negative=False)
    header = FeaturesHeader(identity=f"generated-{classes}", source=source, class_names=names)
    with transaction(folder) as change:
        write_store(change, folder, header, {k: split(n) for k, n in ROWS_PER_CLASS.items()})


def _stages(inputs: Inputs, classes: int) -> tuple[Timed, Timed]:
    run = inputs.scratch("scale")
    _generate(run / "features", classes)
    timed = fecam("fit --device cpu", run), fecam("evaluate --json --device cpu", run)
    shutil.rmtree(run)
    for name, each in zip(("fit", "evaluate"), timed, strict=True):
        note(f"{classes} classes, {name}: {each.seconds:.1f} s, {each.peak_bytes / 1e9:.2f} GB")
    return timed


def imagenet_size(inputs: Inputs) -> None:
    tenth, whole = _stages(inputs, 100), _stages(inputs, 1000)
    # Ten times the rows and the classes: fitting grows with either, and scoring with both.
    for name, growth, small, large in zip(
        ("fit", "evaluate"), (10, 100), tenth, whole, strict=True
    ):
        check(f"GB for {name}", large.peak_bytes / 1e9, most=2)
        check(f"growth in the time of {name}", large.seconds / small.seconds, most=growth)
