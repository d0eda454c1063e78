"""From the rank of each test sample's true class to the figures of incremental learning."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fecam_cli.report.results import ClassScore, Confusion, FewShot, Result, Spread, Step

Indices = NDArray[np.int64]

TOP = 5
HEADLINE = ("average_accuracy", "last_accuracy", "forgetting", "backward_transfer")


def first_rivals(distances: NDArray[Any], truth: Indices) -> Indices:
    """Return, for each row, the first `TOP` columns that beat its true one.

    A row with fewer is filled up with the number of columns. The rivals below k give the true
    class's rank among the first k classes, up to `TOP`. As in `argmin`, a tie goes to the earlier.
    """
    rows = np.arange(len(truth))
    classes = distances.shape[1]
    own = distances[rows, np.minimum(truth, classes - 1), None]
    closer = (distances < own) | ((distances == own) & (np.arange(classes) < truth[:, None]))
    rivals = np.empty((len(truth), TOP), dtype=np.int64)
    for place in range(TOP):
        columns = closer.argmax(axis=1)
        rivals[:, place] = np.where(closer[rows, columns], columns, classes)
        closer[rows, columns] = False
    return rivals


def _percent(hits: NDArray[np.bool_]) -> float | None:
    """Return the percentage of `hits` that are true, or None if there are none to count."""
    return 100 * int(np.count_nonzero(hits)) / len(hits) if len(hits) else None


def _mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if all are."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def score_step(ranks: Indices, truth: Indices, classes: int, task_rows: Sequence[Indices]) -> Step:
    """Return the accuracies after the task at which `classes` columns are known.

    `ranks` is how many classes beat each row's true one, and `task_rows` are each task's test rows.
    """
    seen, right = truth < classes, ranks == 0
    old = np.zeros(len(truth), dtype=bool)
    for rows in task_rows[:-1]:
        old[rows] = True
    per_task = [_percent(right[rows]) for rows in task_rows]
    return Step(
        task=len(task_rows) - 1,
        classes=classes,
        test_samples=int(seen.sum()),
        accuracy=_percent(right[seen]),
        top5=_percent(ranks[seen] < TOP),
        old=_percent(right[old]),
        new=per_task[-1],
        per_task=per_task,
    )


def unscored_step(task: int, classes: int, **known: Any) -> Step:
    """Return a step with no figures but those that are `known`."""
    blank = Step(
        task=task,
        classes=classes,
        test_samples=0,
        accuracy=None,
        top5=None,
        old=None,
        new=None,
        per_task=[None] * (task + 1),
    )
    return replace(blank, **known)


def headline(steps: Sequence[Step]) -> dict[str, Any]:
    """Return the average and last accuracy, the forgetting and the backward transfer."""
    histories = []  # of each task but the last: its accuracy at every step since it was learned
    for task in range(len(steps) - 1):
        scores = (step.per_task[task] for step in steps[task:])
        if history := [score for score in scores if score is not None]:
            histories.append(history)
    return {
        "average_accuracy": _mean(step.accuracy for step in steps),
        "last_accuracy": steps[-1].accuracy,
        "forgetting": _mean(max(history) - history[-1] for history in histories),
        "backward_transfer": _mean(history[-1] - history[0] for history in histories),
    }


def few_shot(steps: Sequence[Step], ranks: Indices, task_rows: Sequence[Indices]) -> FewShot | None:
    """Return the few-shot figures from the last step's `ranks`, if all of them exist."""
    if len(steps) < 2:
        return None
    first = steps[0].accuracy
    last = steps[-1].accuracy
    base = steps[-1].per_task[0]
    new = _percent(ranks[np.concatenate(task_rows[1:])] == 0)
    if first is None or last is None or base is None or new is None:
        return None
    harmonic_mean = 2 * base * new / (base + new) if base + new else 0.0
    return FewShot(base=base, new=new, harmonic_mean=harmonic_mean, drop=first - last)


def per_class(predicted: Indices, truth: Indices, names: Sequence[str]) -> list[ClassScore]:
    """Return the accuracy on each class that has samples."""
    sizes = np.bincount(truth, minlength=len(names)).tolist()
    hits = np.bincount(truth[predicted == truth], minlength=len(names)).tolist()
    return [
        ClassScore(label=name, samples=size, accuracy=100 * right / size)
        for name, size, right in zip(names, sizes, hits, strict=False)
        if size
    ]


def most_confused(
    predicted: Indices, truth: Indices, names: Sequence[str], most: int = 10
) -> list[Confusion]:
    """Return the `most` commonest pairs of a true class and a wrong answer."""
    wrong = (predicted != truth) & (truth < len(names))
    pairs = Counter(zip(truth[wrong].tolist(), predicted[wrong].tolist(), strict=True))
    sizes = np.bincount(truth).tolist()
    return [
        Confusion(label=names[a], predicted=names[b], count=count, share=100 * count / sizes[a])
        for (a, b), count in pairs.most_common(most)
    ]


def over_seeds(results: Sequence[Result]) -> Result:
    """Join one method's results with several seeds into their means and deviations."""

    def means(items: Sequence[object], keys: Iterable[str]) -> dict[str, Any]:
        return {key: _mean(getattr(item, key) for item in items) for key in keys}

    def deviation(items: Sequence[object], key: str) -> float | None:
        values = [getattr(item, key) for item in items if getattr(item, key) is not None]
        return stdev(values) if len(values) > 1 else None

    steps = [
        replace(
            same[0],
            per_task=[_mean(column) for column in zip(*(s.per_task for s in same), strict=True)],
            domain=same[0].domain if len({step.domain for step in same}) == 1 else None,
            deviation=deviation(same, "accuracy"),
            **means(same, ("accuracy", "top5", "old", "new")),
        )
        for same in zip(*(result.steps for result in results), strict=True)
    ]
    shots = [result.few_shot for result in results if result.few_shot]
    orders = {result.order for result in results}
    spread = Spread(
        seeds=[result.seed for result in results if result.seed is not None],
        orders=len(orders) if all(orders) else None,
        **{key: deviation(results, key) for key in HEADLINE},
    )
    return replace(
        results[0],
        steps=steps,
        few_shot=FewShot(**means(shots, vars(shots[0]))) if shots else None,
        seed=None,
        spread=spread,
        per_seed=list(results),
        sources=list(dict.fromkeys(source for result in results for source in result.sources)),
        warnings=list(dict.fromkeys(line for result in results for line in result.warnings)),
        confusions=[],
        tuned={},
        tasks=[],
        class_order=[],
        **means(results, (*HEADLINE, "seconds")),
    )
