import numpy as np
import pytest

from fecam_cli.evaluation.metrics import (
    few_shot,
    first_rivals,
    headline,
    most_confused,
    over_seeds,
    score_step,
)
from fecam_cli.report.results import Confusion, FewShot
from tests.report.samples import SHOTS, result


def replay(sizes, truth, ranks):
    """The steps and each task's rows, for tasks of these sizes and ranks that never change."""
    truth, stops = np.array(truth), np.cumsum(sizes)
    tasks = np.searchsorted(stops, truth, side="right")
    rows = [np.flatnonzero(tasks == task) for task in range(len(sizes))]
    steps = [score_step(np.array(ranks), truth, n, rows[: t + 1]) for t, n in enumerate(stops)]
    return steps, rows


@pytest.mark.parametrize("classes", [3, 7, 12])
def test_the_first_rivals_give_the_rank_in_a_stable_sort_of_any_first_columns(classes):
    rng = np.random.default_rng(0)
    distances, truth = rng.integers(4, size=(200, 12)), rng.integers(classes, size=200)  # many ties
    ranks = (first_rivals(distances, truth) < classes).sum(axis=1)
    order = np.argsort(distances[:, :classes], axis=1, kind="stable")
    assert (ranks == (order == truth[:, None]).argmax(axis=1).clip(max=5)).all()


def test_average_and_last_accuracy_are_different_figures():
    figures = headline(result(accuracies=(90, 70, 50)).steps)
    assert (figures["average_accuracy"], figures["last_accuracy"]) == (70, 50)


def test_a_last_task_of_one_class_is_scored():
    steps, _ = replay([10, 1], range(11), [0] * 10 + [1])
    assert steps[-1].per_task == [100, 0]
    assert (steps[-1].old, steps[-1].new) == (100, 0)
    assert steps[-1].accuracy == pytest.approx(1000 / 11)


def test_accuracy_is_grouped_by_the_real_task_sizes():
    steps, _ = replay([3, 2, 2], range(7), [0, 0, 0, 0, 1, 1, 1])
    assert [step.per_task for step in steps] == [[100], [100, 50], [100, 50, 0]]
    assert [(step.classes, step.test_samples) for step in steps] == [(3, 3), (5, 5), (7, 7)]


def test_top5_counts_the_fifth_place_but_not_the_sixth():
    (step,), _ = replay([6], [0, 1], [4, 5])
    assert (step.accuracy, step.top5, step.old) == (0, 50, None)


def test_a_task_without_test_samples_has_no_accuracy_and_no_part_in_forgetting():
    steps, _ = replay([1, 1, 1], [0, 2], [0, 1])
    assert steps[-1].per_task == [100, None, 0]
    assert headline(steps)["forgetting"] == 0


def test_forgetting_starts_from_the_best_score_and_transfer_from_the_first():
    figures = headline(result(accuracies=(60, 80, 50)).steps)
    assert (figures["forgetting"], figures["backward_transfer"]) == (30, -20)


def test_one_task_has_no_forgetting_and_no_few_shot_figures():
    steps, rows = replay([2], [0, 1], [0, 0])
    assert headline(steps)["forgetting"] is headline(steps)["backward_transfer"] is None
    assert few_shot(steps, np.zeros(2), rows) is None


def test_few_shot_figures_pool_all_later_tasks():
    ranks = [0, 0, 0, 0, 0, 1, 1, 1]
    steps, rows = replay([4, 1, 3], range(8), ranks)
    expected = FewShot(base=100, new=25, harmonic_mean=40, drop=37.5)
    assert few_shot(steps, np.array(ranks), rows) == expected


def test_confusions_give_the_original_names_commonest_first():
    truth, predicted = np.array([0, 0, 1, 1, 1, 1, 3]), np.array([0, 2, 0, 0, 0, 1, 0])
    assert most_confused(predicted, truth, ["2", "0", "1"]) == [
        Confusion(label="0", predicted="2", count=3, share=75),
        Confusion(label="2", predicted="1", count=1, share=50),
    ]


def test_seeds_give_means_and_sample_deviations():
    runs = [result(accuracies=(90, last), few_shot=SHOTS) for last in (40, 50, 60)]
    merged = over_seeds(runs)
    assert (merged.last_accuracy, merged.spread.last_accuracy) == (50, 10)
    assert merged.steps[-1].per_task == [50, 50]
    assert merged.few_shot == SHOTS
    assert over_seeds(runs[:1]).spread.last_accuracy is None
