"""Among many classes, a few photos more or less cost the work of their own classes."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fecam_cli import Run
from fecam_cli.classifier.methods.fecam_pooled import Pooled
from fecam_cli.errors import UsageError
from fecam_cli.store.stats import StatsFile
from tests.layouts import pixels

CLASSES, PHOTOS = 52, 4  # in each class, so that two photos are a small change and three are not


def photo(label, number):
    return pixels(label, np.random.default_rng([label, number]))


@pytest.fixture(scope="module")
def taught(tmp_path_factory, tiny_weights):
    run = Run(tmp_path_factory.mktemp("many"), backbone="test_resnet", img_size=32)
    photos = {f"c{k}": [photo(k, n) for n in range(PHOTOS)] for k in range(CLASSES)}
    run.assign(photos, checkpoint=tiny_weights)
    return run.path


@pytest.fixture
def run(taught, tmp_path):
    return Run(shutil.copytree(taught, tmp_path / "run"))


@pytest.fixture
def fitted(monkeypatch):
    """Has the name of each class whose model is fitted."""
    names, fit = set(), Pooled.fit

    def noting(method, group):
        names.update(name for name, _ in group)
        return fit(method, group)

    monkeypatch.setattr(Pooled, "fit", noting)
    return names


def distances_and_those_of_a_whole_fit(run):
    with StatsFile(run.path / "stats.h5") as stats:
        classifier = stats.classifier
        points = classifier.centres.means[10:]
        return classifier.distances(points), replace(classifier, models={}).distances(points)


def is_fitted_whole(run):
    return np.allclose(*distances_and_those_of_a_whole_fit(run), rtol=1e-9, atol=0)


@pytest.mark.parametrize("label", ["c3", "new"])
def test_adding_a_photo_fits_its_class_and_tests_it_against_a_few_rivals(run, fitted, label):
    number = 3 if label == "c3" else CLASSES
    (added,) = run.add(photo(number, 9), label).added
    assert label in fitted
    assert len(fitted) <= 6
    assert added.accuracy == (100 if label == "c3" else None)
    assert run.predict(photo(number, 10))[0].label == label


def test_removing_a_photo_fits_only_its_class_and_stays_near_a_whole_fit(run, fitted):
    run.remove(photo(3, 0), "c3")
    assert fitted == {"c3"}
    assert not is_fitted_whole(run)
    assert_allclose(*distances_and_those_of_a_whole_fit(run), rtol=0.02)


def test_all_classes_are_fitted_once_the_changes_add_up_to_a_hundredth(run):
    outcomes = []
    for number in range(4):
        run.add(photo(3, 10 + number), "c3")
        outcomes.append(is_fitted_whole(run))
    assert outcomes == [False, False, True, False]


@pytest.mark.parametrize(
    "command",
    [
        lambda run: run.forget("c5"),
        lambda run: run.rename("c5", "five"),
        lambda run: run.add(photo(99, 0), none=True),
    ],
)
def test_any_other_change_fits_all_classes(run, command):
    run.remove(photo(3, 0), "c3")
    command(run)
    assert is_fitted_whole(run)


def test_a_bundle_has_no_trace_of_a_removed_photo_and_answers_as_its_run(run, graphs, tmp_path):
    run.remove(photo(3, 0), "c3")
    bundle = run.bundle(tmp_path / "bundle")
    assert is_fitted_whole(bundle)
    assert bundle.predict(photo(3, 7)) == run.predict(photo(3, 7))
    run.undo()
    assert run.status().images["c3"] == PHOTOS


@pytest.mark.parametrize("command", ["bundle", "export"])
def test_a_refused_handover_changes_nothing(run, tmp_path, command):
    run.remove(photo(3, 0), "c3")
    (tmp_path / "taken.onnx").touch()
    with pytest.raises(UsageError, match="exists already"):
        getattr(run, command)(tmp_path / "taken.onnx")
    assert not is_fitted_whole(run)
