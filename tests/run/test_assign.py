"""`Run.assign`, which gives photos their classes whatever they had."""

import numpy as np
import pytest

from fecam_cli import FecamError, Run
from tests.material import snapshot


@pytest.fixture
def run(fecam, photos, network):
    run = Run(**network)
    run.assign({name: photos / name for name in ("ant", "bee", "cat")})
    return run


def distances(run, images):
    return [sorted((c.label, c.distance) for c in each.top) for each in run.predict(images, 9)]


def test_one_step_adds_moves_marks_and_removes_as_one_clean_add_would(run, photos, network):
    ant, bee, dog = (sorted((photos / name).iterdir()) for name in ("ant", "bee", "dog"))
    run.assign(none=dog[0])
    before = run.status()
    change = run.assign(
        {"ant": [bee[0], ant[0]], "dog": dog}, none=[ant[1], bee[1]], remove=photos / "cat"
    )
    assert change.gained == {"ant": 0, "bee": -2, "cat": -10, "dog": 10}
    assert run.status().counter_examples == 2

    clean = Run("clean", **network)
    clean.assign({"ant": [bee[0], ant[0], *ant[2:]], "bee": bee[2:], "dog": dog})
    for ours, theirs in zip(distances(run, dog), distances(clean, dog), strict=True):
        assert [name for name, _ in ours] == [name for name, _ in theirs]
        assert np.allclose([d for _, d in ours], [d for _, d in theirs], rtol=1e-3)
    run.undo()
    assert (run.status().images, run.status().counter_examples) == (before.images, 1)


def test_two_classes_can_swap_all_their_photos(run, photos):
    run.assign({"ant": photos / "bee", "bee": photos / "ant"})
    assert run.predict(photos / "ant/000.png")[0].label == "bee"
    assert not run.add(photos / "ant", label="bee")


def test_what_is_so_already_is_no_step(run, photos):
    assert not run.assign({"ant": photos / "ant"}, remove=photos / "fox")
    assert not run.assign()


def test_a_refusal_changes_nothing(run, photos, network):
    before, ant = snapshot(run.path), photos / "ant"
    with pytest.raises(FecamError, match="two places"):
        run.assign({"bee": ant}, none=ant / "000.png")
    with pytest.raises(FecamError, match="no class"):
        run.assign(remove=photos)
    with pytest.raises(FecamError, match="give the class a name"):
        run.assign({" ": ant})
    with pytest.raises(FecamError, match="no class yet"):
        Run("new", **network).assign(none=ant)
    with pytest.raises(FecamError, match="two places"):
        Run("new", **network).assign({"ant": ant, "bee": ant / "000.png"})
    assert snapshot(run.path) == before
