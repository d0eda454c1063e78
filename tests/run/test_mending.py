"""`remove`, `rename` and `combine` leave what one clean `add` makes, and `undo` takes them back."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fecam_cli import FeCAM
from fecam_cli.classifier.formula import Space
from fecam_cli.classifier.moments import measure, subtract
from tests.layouts import write_class_folders
from tests.material import snapshot

pytestmark = pytest.mark.slow

STATS = Path("fecam-run/stats.h5")


def answers(fecam, run="fecam-run"):
    rows = fecam(f"predict queries --top 9 --json --run-dir {run}").json
    return {
        (row["path"], each["label"], key): each[key]
        for row in rows
        for each in row["top"]
        for key in ("distance", "confidence")
    }


@pytest.fixture
def is_clean(fecam, tiny):
    """Checks that the run is the one that `add photos` makes now."""
    write_class_folders(Path("queries"), "abcd", 1, seed=5)

    def check(flags=""):
        shutil.rmtree("clean", ignore_errors=True)
        fecam(f"add photos {tiny} {flags} --run-dir clean")
        assert answers(fecam) == pytest.approx(answers(fecam, "clean"), rel=2e-3, abs=1e-4)
        sizes = [
            fecam(f"status --json --run-dir {r}").json["images"] for r in ("fecam-run", "clean")
        ]
        assert sizes[0] == sizes[1]

    return check


@given(st.integers(2, 40), st.integers(1, 39), st.sampled_from([4, 32]))
def test_subtracting_moments_gives_those_of_the_rest(count, gone, width):
    x, space = np.random.default_rng(count).random((count, width)), Space(power=0.5, unit=False)
    gone = min(gone, count - 1)
    found = subtract(measure("x", x, space), measure("x", x[:gone], space))
    expected = measure("x", x[gone:], space)
    assert (found.count, found.scatter is None) == (expected.count, expected.scatter is None)
    assert len(found.scatter_rows) == len(expected.scatter_rows)
    assert_allclose(found.packed(), expected.packed(), atol=1e-7)
    assert_allclose([found.mean, found.center], [expected.mean, expected.center])


@pytest.mark.parametrize("method", ["fecam-pooled", "fecam", "ncm"])
@pytest.mark.parametrize(("count", "gone"), [(6, 1), (6, 5), (30, 2), (30, 10)])
def test_removing_images_leaves_the_classifier_that_never_had_them(
    fecam, tiny, is_clean, method, count, gone
):
    write_class_folders(Path("photos"), "abc", count)
    write_class_folders(Path("spare"), "xy", gone, seed=1)
    for path in sorted(Path("photos/a").iterdir())[:gone]:
        path.unlink()
    fecam(f"add photos {tiny} --method {method}")
    fecam("add --label a spare/y")
    before = STATS.read_bytes()
    assert "approximate" not in fecam("remove --label a spare/y spare/y/000.png").err
    is_clean(f"--method {method}")
    fecam("undo")
    assert STATS.read_bytes() == before


def test_an_image_that_the_class_never_had_is_refused_and_nothing_changes(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    fecam("remove --label cat photos/cat/001.png")
    before = snapshot("fecam-run")
    assert (
        "look in 'dog'"
        in fecam("remove --label cat photos/cat/000.png photos/dog/000.png", status=1).err
    )
    assert "cat/001.png" in fecam("remove --label cat photos/cat/001.png", status=1).err
    assert "did you mean 'cat'" in fecam("remove --label cats photos/cat", status=1).err
    assert snapshot("fecam-run") == before
    assert fecam("add photos --json").json[2]["added"] == 1


def test_a_class_goes_with_its_last_image_unless_it_is_the_only_one(fecam, photos, tiny, is_clean):
    fecam(f"add photos {tiny}")
    fecam("remove --label cat photos/cat")
    shutil.rmtree(photos / "cat")
    is_clean()
    fecam(f"add --label dog photos/dog {tiny} --run-dir one")
    assert "only class" in fecam("remove --label dog photos/dog --run-dir one", status=1).err


@pytest.mark.parametrize(("flags", "reason"), [("--rank 3", "--rank 3"), ("--amp", "bfloat16")])
def test_what_cannot_be_exact_says_so_first(fecam, photos, tiny, flags, reason):
    fecam(f"add photos {tiny} {flags} --no-index")
    notes = fecam("remove --label cat photos/cat/000.png").err
    assert notes.index("approximate") < notes.index(reason) < notes.index("Wrote")
    assert fecam("predict photos/cat/001.png --json").json[0]["label"] == "cat"


def test_renaming_keeps_the_place_and_merges_only_by_force(fecam, photos, tiny, is_clean):
    shutil.copy(photos / "bee/000.png", photos / "ant/copy.png")
    fecam(f"add photos {tiny}")
    fecam("rename cat/ 'big cat'")
    (photos / "cat").rename(photos / "big cat")
    is_clean()
    assert fecam("status --json").json["classes"][2] == "big cat"

    before = STATS.read_bytes()
    assert "--force" in fecam("rename dog eel", status=1).err
    fecam("rename dog eel --force")
    (photos / "dog").rename("dog")
    for path in Path("dog").iterdir():
        path.rename(photos / f"eel/dog{path.name}")
    is_clean()
    fecam("undo")
    assert STATS.read_bytes() == before
    assert "approximate" not in fecam("rename ant bee --force").err  # though they share a photo
    fecam("undo")
    Path("fecam-run/photos.h5").unlink()
    assert "approximate" in fecam("rename ant bee --force").err
    assert fecam("status --json").json["images"]["bee"] == 20


def test_combining_counts_no_image_twice(fecam, photos, tiny, is_clean):
    def add(run, **classes):
        for name, files in classes.items():
            paths = " ".join(map(str, sorted((photos / name).iterdir())[files]))
            fecam(f"add --label {name} {paths} {tiny} --run-dir {run}")

    whole, first, last = slice(None), slice(4), slice(4, None)
    add("fecam-run", ant=whole, bee=first, cat=first, dog=whole, eel=whole)
    add("other", bee=last, cat=whole, dog=first, eel=whole, fox=whole)
    before, other = STATS.read_bytes(), snapshot("other")
    assert "approximate" not in fecam("combine other").err
    is_clean()
    assert "is current" in fecam("combine other").err
    fecam("undo")
    assert (STATS.read_bytes(), snapshot("other")) == (before, other)

    add("third", bee=slice(2, 7))
    Path("third/photos.h5").unlink()
    assert "cannot be exact" in fecam("combine third", status=1).err
    assert "approximate" in fecam("combine third --force").err
    assert fecam("status --json").json["images"]["bee"] == 7


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--img-size 24", "another network"), ("--tukey off", "--tukey"), ("--rank 2", "--rank 2")],
)
def test_a_run_of_other_features_is_refused(fecam, photos, tiny, flags, cause):
    fecam(f"add --label ant photos/ant {tiny}")
    fecam(f"add --label bee photos/bee {tiny} {flags} --run-dir other")
    assert cause in fecam("combine other", status=1).err
    assert "no stats.h5" in fecam("combine photos", status=1).err


def test_combining_cuts_to_the_rank_and_brings_no_forgotten_class(fecam, photos, tiny, is_clean):
    fecam(f"add photos {tiny} --run-dir other")
    for name in ("ant", "bee"):
        fecam(f"add --label {name} photos/{name} {tiny} --rank 2")
    fecam("forget bee")
    assert "leaving out 'bee'" in fecam("combine other").err
    shutil.rmtree(photos / "bee")
    is_clean("--rank 2")


@pytest.mark.parametrize("edit", ["rename cat lion", "remove --label cat data/train/cat/000.png"])
def test_a_change_to_a_class_of_a_data_set_outlasts_its_stages(fecam, photos, tiny, edit):
    Path("data").mkdir()
    for split in ("train", "test"):
        shutil.copytree(photos, f"data/{split}")
    fecam(f"run --dataset data {tiny}")
    before = fecam("status --json").json["images"]
    assert "so that this change lasts" in fecam(edit).err
    after = fecam("status --json").json["images"]
    for line in ("run", "fit --force --increment 2", "extract --force", "run"):
        fecam(line)
        assert fecam("status --json").json["images"] == after != before
    fecam("undo")
    fecam("extract --force")
    fecam("run")
    assert fecam("status --json").json["images"] == before


def test_taking_an_added_image_out_of_a_class_of_a_data_set_leaves_it_there(fecam, photos, tiny):
    write_class_folders(Path("spare"), "x", 2, seed=3)
    fecam(f"run --dataset photos {tiny}")
    mean = FeCAM.load(STATS).means_
    fecam("add --label cat spare/x")
    for name in ("000.png", "001.png"):
        assert "lasts" not in fecam(f"remove --label cat spare/x/{name}").err
    assert_allclose(FeCAM.load(STATS).means_, mean, atol=1e-5)
    fecam("fit --force --tukey off")


def test_a_class_stays_marked_after_a_merge_that_could_not_be_exact(fecam, photos, tiny):
    fecam(f"add --label pet photos/cat photos/dog {tiny} --no-index")
    fecam(f"add --label pet photos/cat photos/eel {tiny} --run-dir other")
    assert "New images: 'pet' (10)" in fecam("combine other --force").err
    fecam("rename pet beast/")
    assert "an earlier merge" in fecam("remove --label beast photos/eel").err
    fecam("forget beast")
    fecam(f"add --label beast photos/cat photos/eel {tiny}")
    assert "approximate" not in fecam("remove --label beast photos/eel").err


def test_mending_warns_of_shared_images_and_similar_names(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    shutil.copytree("fecam-run", "copy")
    assert "kept apart from 'dog'" in fecam("rename cat Dog").err
    assert "'cat' has images that are also in 'Dog'" in fecam("combine copy").err


def test_with_the_index_every_edit_of_a_ranked_run_is_exact(fecam, photos, tiny, is_clean):
    write_class_folders(Path("spare"), ["ant", "bee"], 4, seed=3)
    fecam(f"add photos {tiny} --rank 3")
    fecam(f"add --label bee spare/bee photos/bee/000.png {tiny} --rank 3 --run-dir other")
    lines = [
        "add --label ant spare/ant",
        "combine other",
        "remove --label cat photos/cat/000.png",
        "relabel photos/dog/000.png photos/eel/000.png --label fox",
        "relabel photos/cat/001.png photos/cat/002.png --label gnu",
    ]
    assert not any("approximate" in fecam(line).err for line in lines)
    moves = {f"spare/{name}/00{k}.png": name for name in ("ant", "bee") for k in range(4)}
    moves |= {"photos/dog/000.png": "fox", "photos/eel/000.png": "fox"}
    moves |= {"photos/cat/001.png": "gnu", "photos/cat/002.png": "gnu"}
    (photos / "gnu").mkdir()
    for number, (path, name) in enumerate(moves.items()):
        Path(path).rename(photos / name / f"moved{number}.png")
    (photos / "cat/000.png").unlink()
    is_clean("--rank 3")


def test_relabelling_is_one_step_and_all_or_nothing(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    before, (stranger,) = (
        STATS.read_bytes(),
        write_class_folders(Path("new"), "a", 1, seed=9).iterdir(),
    )
    assert "nothing was moved" in fecam(f"relabel photos/cat {stranger} --label dog", status=1).err
    assert "has them already" in fecam("relabel photos/dog --label dog").err
    assert STATS.read_bytes() == before
    fecam("relabel photos/cat photos/dog/000.png --label dog")
    status = fecam("status --json").json
    assert ("cat" in status["classes"], status["images"]["dog"]) == (False, 20)
    assert status["undo"] == "the moving of 10 images to 'dog'"
    fecam("undo")
    assert STATS.read_bytes() == before


def test_the_index_is_only_a_cache(fecam, photos, tiny):
    index = Path("fecam-run/photos.h5")
    fecam(f"add photos {tiny}")
    fecam("remove --label cat photos/cat/003.png")
    assert b"cat/004.png" in index.read_bytes()
    assert b"cat/003.png" not in index.read_bytes()
    assert b"cat/004.png" not in STATS.read_bytes()
    expected = fecam("predict photos/cat --json").json
    index.write_bytes(index.read_bytes()[:999])
    assert fecam("predict photos/cat --json").json == expected
    assert "makes it anew" in fecam("add --label cat photos/cat/003.png").err

    fecam("add photos --no-index")
    fecam("add --label cat photos/dog/003.png")
    assert not index.exists()
