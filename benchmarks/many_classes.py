"""What one photo costs in `add` and `predict` as the classes grow, on the default network."""

import os
import shutil
import time
from pathlib import Path

import numpy as np

from benchmarks.inputs import Inputs
from benchmarks.measuring import best_of, check, fecam, note
from fecam_cli import Run
from fecam_cli.run.context import Context
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.learning import Addition, learn_and_save
from fecam_cli.run.writer import Writer
from fecam_cli.store.photo_index import PhotoIndex

PHOTOS_PER_CLASS, REPEATS = 5, 11


def run_of(inputs: Inputs, classes: int, hats: list[Path]) -> Path:
    """A run with a class of real hats. The features of its other classes are made up."""
    run = Run(inputs.scratch(f"classes-{classes}"))
    run.add(hats[:PHOTOS_PER_CLASS], "hat")
    real, rng = run.embed(hats[:PHOTOS_PER_CLASS]), np.random.default_rng(0)
    labels = np.repeat(np.arange(classes - 1), PHOTOS_PER_CLASS)
    centres = rng.normal(real.mean(axis=0), real.std(axis=0), (classes, real.shape[1]))
    features = rng.normal(centres[labels], real.std(axis=0)).astype(np.float32)
    numbers = np.arange(len(labels), dtype=np.uint64)
    photos = PhotoIndex.of(numbers, [run.path / f"{n}.jpg" for n in numbers], features)
    rows = {f"class {k}": np.flatnonzero(labels == k) for k in range(classes - 1)}
    directory = RunDirectory(run.path)
    with Context(directory=directory, writer=Writer(directory)) as context:
        files = context.files
        addition = Addition.of(files.require_stats().classifier, files.index, rows, photos)
        learn_and_save(context, files.require_header(), addition)
    shutil.rmtree(directory.history)
    return run.path


def one_photo(inputs: Inputs) -> None:
    os.environ["FECAM_GRAPH_DIR"] = str(inputs.scratch("graphs"))
    hats = sorted((inputs.images("clothing") / "train/hat").iterdir())
    new_hats = hats[PHOTOS_PER_CLASS:][:REPEATS]
    runs = {classes: run_of(inputs, classes, hats) for classes in (20, 100, 2000)}
    fecam(f"predict {hats[0]}", runs[20])  # which makes the graph
    for command in ("predict", "add --label hat"):
        rounds = [[fecam(f"{command} {hat}", runs[n]) for n in (20, 2000)] for hat in new_hats]
        few, many = np.median([[each.seconds for each in pair] for pair in rounds], axis=0)
        note(f"{command}: {few:.2f} s among 20 classes, {many:.2f} s among 2,000")
        check("among 2,000 against 20", many / few, most=1.5)

    run, seconds = Run(runs[100]), []
    encoder = run.predictor().encoder
    pixels = np.zeros((1, *[encoder.network.preprocessing.size] * 2, 3), np.uint8)
    forward = best_of(2 * REPEATS, lambda: encoder(pixels))
    for hat in new_hats:
        began = time.perf_counter()
        run.add(hat, "hat")
        seconds.append(time.perf_counter() - began)
    note(f"a forward pass: {forward:.3f} s; add: {', '.join(f'{s:.2f}' for s in seconds)} s")
    check("add among 100 in an open Run, in forward passes", np.median(seconds) / forward, most=5)


def small_changes(inputs: Inputs) -> None:
    """The answers after the largest change that spares the other classes, against a whole fit."""
    parts = {"train": slice(10), "more": slice(10, 11), "test": slice(11, 16)}
    root = inputs.subset("cifar100", **{name: ("train", rows) for name, rows in parts.items()})
    run = Run(inputs.scratch("small-changes"))
    run.add(root / "train")
    for photo in sorted(root.glob("more/*/*"))[::10]:  # a hundredth of the photos
        run.add(photo, photo.parent.name)
    spared = run.predict(root / "test")
    whole = run.bundle(inputs.scratch("whole")).predict(root / "test")
    pairs = list(zip(spared, whole, strict=True))
    distances = [abs(a.top[0].distance / b.top[0].distance - 1) for a, b in pairs]
    confidences = [abs(a.confidence - b.confidence) for a, b in pairs]
    note(f"distances differ by {np.mean(distances):.2%}, and at most {max(distances):.2%}")
    note(f"confidences differ by {np.mean(confidences):.3f}, and at most {max(confidences):.3f}")
    note(f"{sum(a.label != b.label for a, b in pairs)} of {len(pairs)} labels differ")
