"""How far confidence, "unknown" and the hints at wrong labels can be trusted.

Each figure is on a test split, or with `split="val"` on images that no reported figure uses.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from benchmarks.inputs import VIT, Arrays, Inputs, first_of_each
from benchmarks.measuring import check, note
from fecam_cli import FeCAM, Run
from fecam_cli.classifier.calibrating import calibrated, judge_of, untaught_share
from fecam_cli.classifier.centres import on_sphere
from fecam_cli.classifier.formula import resolve
from fecam_cli.classifier.held_out import ClassSamples
from fecam_cli.classifier.incremental import NO_IMAGES, CounterExamples, IncrementalClassifier
from fecam_cli.data.samples import Indices
from fecam_cli.evaluation.cross_validation import cross_validate
from fecam_cli.run.photo_defaults import DEFAULT_METHOD, RANK
from fecam_cli.settings import DEFAULT_SEED, Settings
from fecam_cli.store.features import Features

OTHER = {"clothing": "signs", "signs": "clothing"}
SHOTS = (5, 20, None)
CHOICES = 5  # of two or four classes
FOREIGN_IMAGES = 200


class Answers(NamedTuple):
    labels: Indices
    confidence: np.ndarray
    unknown: np.ndarray


def taught(x: Features, y: Indices, counter: Features | None = None) -> IncrementalClassifier:
    """The classifier that `add` makes of these features, and of any counter-examples."""
    formula, space = resolve(Settings(method=DEFAULT_METHOD, rank=RANK), bool(x.min() >= 0))
    classes = {str(k): (x[y == k], NO_IMAGES) for k in np.unique(y)}
    classifier = IncrementalClassifier(formula=formula, space=space, feature_dim=x.shape[1])
    classifier = classifier.add_features(classes).in_memory()
    if counter is not None:
        numbers = np.arange(len(counter), dtype=np.uint64)
        classifier = replace(classifier, counter_examples=CounterExamples(counter, numbers))
    return calibrated(classifier, {name: ClassSamples(rows) for name, (rows, _) in classes.items()})


def answers(classifier: IncrementalClassifier, queries: Features) -> Answers:
    distances = classifier.distances(queries)
    verdicts = judge_of(classifier).verdicts(on_sphere(queries, classifier.space), distances)
    labels = np.array(classifier.names, int)[distances.argmin(axis=1)]
    return Answers(labels, verdicts.confidences.max(axis=1), verdicts.unknown)


def calibration_error(known: Answers, truth: Indices, untaught: Answers, share: float) -> float:
    """The gap between confidence and accuracy in ten equal bins, with a `share` of untaught."""
    confidence = np.concatenate([known.confidence, untaught.confidence])
    hits = np.concatenate([known.labels == truth, np.zeros(len(untaught.labels))])
    counts = [len(truth), len(untaught.labels)]
    weights = np.repeat(np.divide([1 - share, share], counts), counts)
    bins = np.minimum(10 * confidence, 9).astype(int)
    return 100 * float(np.abs(np.bincount(bins, weights * (confidence - hits))).sum())


def pointed_out(x: Features, y: Indices, seed: int) -> tuple[float, float]:
    """With a tenth of the labels swapped: the shares of those and of the rest that `add` names."""
    rng, classes = np.random.default_rng(seed), y.max() + 1
    swapped = rng.permutation(len(y)) < len(y) // 10
    labels = (y + swapped * rng.integers(1, classes, len(y))) % classes
    rows = {str(k): np.flatnonzero(labels == k) for k in range(classes)}
    samples = {name: ClassSamples(x[own]) for name, own in rows.items()}
    reviews = cross_validate(taught(x, labels), samples)
    named = [rows[name][row] for name, each in reviews.items() for _, row, _ in each.suspects]
    flagged = np.isin(np.arange(len(y)), named)
    return 100 * flagged[swapped].mean(), 100 * flagged[~swapped].mean()


@cache
def _features(inputs: Inputs, name: str, of: str, split: str) -> tuple[Features, Indices]:
    """A split of the data set `of`, through the network that `add` takes for the one `name`."""
    file = inputs.work / "trust" / f"{name}-{of}-{split}.npz"
    if not file.exists():
        photos = sorted((inputs.images(of) / split).glob("*/*"))
        photos = photos if of == name else photos[:: len(photos) // FOREIGN_IMAGES]
        run = Run(inputs.scratch("trust"))
        run.add(sorted((inputs.images(name) / "train").glob("*/*"))[:9], label="any")
        labels = np.unique([photo.parent.name for photo in photos], return_inverse=True)[1]
        file.parent.mkdir(exist_ok=True)
        np.savez(file, x=run.embed(photos), y=labels)
    with np.load(file) as arrays:
        return arrays["x"], arrays["y"]


def _choices_of_classes(classes: int, count: int) -> list[Indices]:
    seeds = range(CHOICES if count < classes else 1)
    return [np.random.default_rng(seed).permutation(classes)[:count] for seed in seeds]


def _with_counter_examples(arrays: Arrays) -> None:
    """Half of the classes are taught, and ten photos of each other class are counter-examples."""
    x, y, queries, truth = arrays
    first_ten = first_of_each(y, [10] * (y.max() + 1))
    for counter in (None, x[first_ten][y[first_ten] % 2 == 1]):
        found = answers(taught(x[y % 2 == 0], y[y % 2 == 0], counter), queries)
        is_known = truth % 2 == 0
        note(
            f"half of the classes, {'no' if counter is None else 'with'} counter-examples: "
            f"kept {100 - 100 * found.unknown[is_known].mean():.1f}, "
            f"caught {100 * found.unknown[~is_known].mean():.1f}, "
            f"unseen above 0.9 {100 * (found.confidence[~is_known] > 0.9).mean():.1f}"
        )


def on_photos(inputs: Inputs, split: str = "test") -> None:
    for name, other in OTHER.items():
        x, y = _features(inputs, name, name, "train")
        queries, truth = _features(inputs, name, name, split)
        foreign, classes = _features(inputs, name, other, split)[0], y.max() + 1
        for count, shots in product((2, 4, classes), SHOTS):
            rows, kept, caught = first_of_each(y, [shots or len(y)] * classes), [], []
            for chosen in _choices_of_classes(classes, count):
                own, asked = rows[np.isin(y[rows], chosen)], np.isin(truth, chosen)
                classifier = taught(x[own], y[own])
                known, untaught = answers(classifier, queries[asked]), answers(classifier, foreign)
                kept.append(100 - 100 * known.unknown.mean())
                caught.append(100 * untaught.unknown.mean())
            note(f"{name}, {count} classes, {shots or 'all'} images of each")
            check("known images that are kept, at worst", min(kept), least=90)
            check("foreign images that are caught, at worst", min(caught), least=95)
            if count == classes:
                share = untaught_share(classes)
                error = calibration_error(known, truth, untaught, share)
                check(f"calibration error, with {share:.0%} untaught", error, most=5)
        _with_counter_examples((x, y, queries, truth))
        if name == "clothing":
            wrong, others = np.mean([pointed_out(x, y, seed) for seed in range(3)], axis=0)
            check("swapped labels that are pointed out", wrong, least=80)
            check("other labels that are", others, most=5)


def _cifar_rows(inputs: Inputs, split: str) -> Iterator[tuple[int, Arrays]]:
    """Yield each number of images a class, with that many random ones, and the rows to ask."""
    x, y, queries, truth = inputs.arrays(VIT)
    order = np.random.default_rng(0).permutation(len(y))
    x, y = x[order], y[order]
    if split == "val":
        spared = np.isin(np.arange(len(y)), first_of_each(y, [40] * 100))
        x, y, queries, truth = x[~spared], y[~spared], x[spared], y[spared]
    for shots in (10, 100, 500):
        rows = first_of_each(y, [shots] * 100)
        yield shots, (x[rows], y[rows], queries, truth)


def on_cifar(inputs: Inputs, split: str = "test") -> None:
    """Half of CIFAR-100's classes, in the field's usual order, are learned in five steps."""
    known = np.random.RandomState(DEFAULT_SEED).permutation(100)[:50]
    for shots, (x, y, queries, truth) in _cifar_rows(inputs, split):
        is_known = np.isin(truth, known)
        for method in (DEFAULT_METHOD, "fecam"):
            model = FeCAM(method)
            for step in np.split(known, 5):
                model.partial_fit(x[np.isin(y, step)], y[np.isin(y, step)])
            unknown, sure = (
                model.score_samples(queries) < -1,
                model.predict_confidence(queries) > 0.9,
            )
            note(f"{method}, {shots} images of each class")
            check("known images that are kept", 100 - 100 * unknown[is_known].mean(), least=92)
            check("unseen images that are caught", 100 * unknown[~is_known].mean(), least=35)
            check("unseen images above 0.9", 100 * sure[~is_known].mean(), most=10)
            check(
                "right answers above 0.9",
                100 * sure[model.predict(queries) == truth].mean(),
                least=50,
            )
