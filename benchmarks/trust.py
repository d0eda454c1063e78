"""How far confidence, "unknown" and the hints at wrong labels can be trusted, on test splits."""

from itertools import product
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.adapting import BACKBONES
from benchmarks.inputs import Inputs, first_of_each, read_arrays
from benchmarks.measuring import check, fecam, note
from fecam_cli import FeCAM
from fecam_cli.classifier.formula import resolve
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.data.samples import Indices
from fecam_cli.evaluation.cross_validation import cross_validate
from fecam_cli.settings import Settings
from fecam_cli.store.features import Features, store_exists

OTHER = {"clothing": "signs", "signs": "clothing"}
SHOTS = (5, 20, None)


def learned(x: Features, y: Indices, shots: int | None, method: str = "fecam-pooled") -> FeCAM:
    """The classifier after three additions of classes, each with its first images."""
    rows, model = first_of_each(y, [shots or len(y)] * (y.max() + 1)), FeCAM(method)
    for part in range(3):
        model.partial_fit(x[own := rows[y[rows] % 3 == part]], y[own])
    return model


def calibration_error(model: FeCAM, queries: Features, truth: Indices) -> float:
    """The gap between confidence and accuracy in ten bins of equal width, in points."""
    chances = model.predict_proba(queries)
    confidence, hits = chances.max(axis=1), model.classes_[chances.argmax(axis=1)] == truth
    bins = np.minimum(10 * confidence, 9).astype(int)
    return 100 * float(np.abs(np.bincount(bins, confidence - hits)).sum()) / len(truth)


def unknown_share(model: FeCAM, queries: Features) -> float:
    return 100 * float((model.score_samples(queries) < -1).mean())


def pointed_out(x: Features, y: Indices, seed: int) -> tuple[float, float]:
    """With a tenth of the labels swapped: the shares of those and of the rest that `add` names."""
    rng, classes = np.random.default_rng(seed), y.max() + 1
    swapped = rng.permutation(len(y)) < len(y) // 10
    labels = (y + swapped * rng.integers(1, classes, len(y))) % classes
    rows = {str(k): rng.permutation(np.flatnonzero(labels == k)) for k in range(classes)}
    formula, space = resolve(Settings(method="fecam-pooled"), bool(x.min() >= 0))
    empty = IncrementalClassifier(formula=formula, space=space, feature_dim=x.shape[1])
    reviews = cross_validate(empty, {name: x[own] for name, own in rows.items()})
    named = [rows[name][row] for name, each in reviews.items() for _, row, _ in each.suspects]
    flagged = np.isin(np.arange(len(y)), named)
    return 100 * flagged[swapped].mean(), 100 * flagged[~swapped].mean()


def store(inputs: Inputs, backbone: str, name: str) -> Path:
    run = inputs.work / "trust" / f"{backbone}-{name}"
    if not store_exists(run / "features"):
        fecam(f"extract --dataset {inputs.images(name)} --backbone {BACKBONES[backbone]}", run)
    return run / "features"


def on_photos(inputs: Inputs) -> None:
    for backbone, name in product(BACKBONES, OTHER):
        x, y, queries, truth = read_arrays(store(inputs, backbone, name))
        foreign = read_arrays(store(inputs, backbone, OTHER[name]))[2]
        for shots in SHOTS:
            model, even = learned(x, y, shots), y % 2 == 0
            scores = learned(x[even], y[even], shots).score_samples(queries)
            figures = (
                calibration_error(model, queries, truth),
                100 - unknown_share(model, queries),
                unknown_share(model, foreign),
                100 * roc_auc_score(truth % 2 == 0, scores),
            )
            note(
                f"| {backbone} | {name} | {shots or 'all'} | "
                + "".join(f"{f:.1f} | " for f in figures)
            )
            check("calibration error", figures[0], most=5)
            check("known images that are kept", figures[1], least=90)
            check("foreign images that are caught", figures[2], least=95)
        if name == "clothing":
            wrong, others = np.mean([pointed_out(x, y, seed) for seed in range(3)], axis=0)
            check(f"{backbone}: swapped labels that are pointed out", wrong, least=80)
            check(f"{backbone}: other labels that are", others, most=5)
