"""The map of a heap, and the proposals that are made on it."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.cluster.hierarchy import linkage, to_tree

from fecam_cli import FeCAM
from fecam_cli.classifier import heap_map
from fecam_cli.classifier.calibrating import judge_of
from fecam_cli.classifier.following import FollowedDistances
from fecam_cli.classifier.heap_map import HeapMap
from fecam_cli.classifier.proposals import NO_GROUP, UNLABELLED, group_only, propose
from fecam_cli.settings import METHODS
from fecam_cli.store.stats import StatsFile


def samples(counts, seed):
    """Classes whose samples differ most in a way that is the same for all, as backgrounds do."""
    centres, rng = np.random.default_rng(0).normal(size=(9, 64)), np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(counts)), counts)
    background = rng.uniform(-1, 1, (len(labels), 1)) * centres[-1]
    noise = 0.5 * rng.normal(size=(len(labels), 64))
    return (centres[labels] + background + noise).astype(np.float32), labels


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    path = tmp_path_factory.mktemp("classifier") / "stats.h5"
    FeCAM(method="fecam-pooled").fit(*samples([20] * 5, seed=1)).save(path)
    with StatsFile(path) as stats:
        return stats.classifier.in_memory()


def proposals_for(features, classifier):
    labels = np.full(len(features), UNLABELLED)
    heap, matrix = HeapMap.of(features, classifier), classifier.distances(features)
    return propose(heap, lambda rows: matrix[rows], labels, classifier, judge_of(classifier))


@pytest.mark.parametrize("most_landmarks", [5000, 150])
def test_taught_classes_are_filed_and_each_other_is_one_group(
    classifier, monkeypatch, most_landmarks
):
    monkeypatch.setattr(heap_map, "MOST_LANDMARKS", most_landmarks)
    features, truth = samples([30] * 8, seed=2)
    found = proposals_for(features, classifier)
    assert found.is_filed[truth < 5].mean() > 0.9
    assert (found.columns == truth)[found.is_filed].all()
    groups = [set(truth[found.groups == group]) for group in range(found.groups.max() + 1)]
    assert sorted(groups, key=min) == [{5}, {6}, {7}]


def test_a_heap_of_one_taught_class_has_no_new_group(classifier):
    found = proposals_for(samples([100], seed=2)[0], classifier)
    assert found.is_filed.mean() > 0.9
    assert (found.groups == NO_GROUP).all()


@pytest.mark.parametrize("features", [np.ones((1, 64)), np.ones((6, 64)), np.zeros((3, 64))])
def test_a_heap_with_nothing_to_go_by_gives_finite_proposals(classifier, features):
    assert np.isfinite(proposals_for(features, classifier).confidence).all()
    alone = group_only(HeapMap.of(features, None), np.full(len(features), UNLABELLED))
    assert np.isfinite(alone.typicality).all()


@pytest.mark.parametrize("seed", range(3))
def test_the_clusters_are_the_best_of_all_cuts_of_the_tree(seed):
    places = np.random.default_rng(seed).normal(size=(14, 3))
    weights = np.exp(-((places[:, None] - places) ** 2).sum(axis=2)) - np.eye(14)

    def modularity(clusters):
        chance = heap_map.RESOLUTIONS[0] / weights.sum()
        return sum(weights[np.ix_(c, c)].sum() - chance * weights[c].sum() ** 2 for c in clusters)

    def cuts(node):
        yield [node.pre_order()]
        if not node.is_leaf():
            yield from (left + right for left, right in product(cuts(node.left), cuts(node.right)))

    found = heap_map._clusters(places, sparse.csr_array(weights))
    ours = modularity([np.flatnonzero(found == each) for each in set(found)])
    assert ours == pytest.approx(max(map(modularity, cuts(to_tree(linkage(places, "ward"))))))


@pytest.mark.parametrize("method", METHODS)
def test_followed_distances_are_exact_at_first_and_close_after_a_change(classifier, method):
    first = classifier.with_formula(replace(classifier.formula, method=method))
    features, _ = samples([10] * 6, seed=2)
    followed = FollowedDistances(features, first)
    assert_allclose(followed.to(first), first.distances(features), rtol=1e-3)
    more = {"0": (features[:2], np.array([1, 2], np.uint64))}
    later = first.add_features(more | {"new": (features[50:55], np.arange(3, 8, dtype=np.uint64))})
    assert (followed.to(later).argmin(axis=1) == later.distances(features).argmin(axis=1)).all()
