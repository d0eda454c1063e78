"""Folds of a class of which only some samples are at hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fecam_cli.classifier.formula import resolve
from fecam_cli.classifier.held_out import ClassSamples, held_out_folds
from fecam_cli.classifier.incremental import NO_IMAGES, IncrementalClassifier
from fecam_cli.settings import Settings

WIDTH = 16


def taught(*lessons, **settings):
    """A classifier whose one class has learned these features, one lesson after the other."""
    formula, space = resolve(Settings(method="fecam", **settings), non_negative=True)
    classifier = IncrementalClassifier(formula=formula, space=space, feature_dim=WIDTH)
    for features in lessons:
        classifier = classifier.add_features({"a": (features, NO_IMAGES)})
    return classifier


@pytest.mark.parametrize("at_hand", [3, 10])  # a scatter's factor, and its matrix
def test_a_fold_has_the_distances_of_a_classifier_that_never_had_it(at_hand):
    x = np.random.default_rng(0).random((60, WIDTH))
    (fold,) = held_out_folds(taught(x), {"a": ClassSamples(x[:at_hand])})
    assert_allclose(fold.distances, taught(x[at_hand:]).distances(x[:at_hand]), rtol=1e-5)


def test_samples_that_a_merge_by_halves_has_weakened_leave_no_negative_variance():
    x = np.random.default_rng(0).random((15, WIDTH))
    classifier = taught(x[:12], x[12:], merge="halves", gamma1=0.01, gamma2=0)
    (fold,) = held_out_folds(classifier, {"a": ClassSamples(x[:3])})
    assert (fold.distances > classifier.distances(x[:3])).all()
