"""`sort`, and `add` of the folders that it writes."""

import csv
import errno
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fecam_cli import Run
from fecam_cli.data.folders import JUNK, class_name
from fecam_cli.data.sorted_folders import awaits_a_name, class_of_folder, folders_of_classes
from tests.layouts import write_class_folders, write_heap
from tests.material import files_with, snapshot

CLASSES = ["ant", "bee", "cat", "dog", "eel", "fox"]


@pytest.fixture
def heap(fecam):
    return write_heap(Path("heap"), CLASSES, 12)


@pytest.fixture
def taught(fecam, photos, tiny):
    """A run that knows the first four classes."""
    for name in CLASSES[4:]:
        shutil.rmtree(photos / name)
    fecam(f"add photos {tiny}")


def kinds_by_folder(root="sorted"):
    folders = [each for each in Path(root).iterdir() if each.is_dir()]
    return {f.name: {file.name.split("_")[0] for file in f.iterdir()} for f in folders}


def test_known_photos_are_filed_and_new_classes_are_grouped(fecam, taught, heap):
    before, classifier = snapshot(heap), Path("fecam-run/stats.h5").read_bytes()
    done = fecam("sort heap --into sorted --json").json
    kinds = kinds_by_folder()
    assert [kinds[name] for name in CLASSES[:4]] == [{name} for name in CLASSES[:4]]
    assert sorted(kind for folder in done["new"] for kind in kinds[folder]) == ["eel", "fox"]
    assert sum(done["classes"].values()) + sum(done["new"].values()) + done["unsure"] == 72
    assert (snapshot(heap), Path("fecam-run/stats.h5").read_bytes()) == (before, classifier)

    rows = list(csv.DictReader(Path(done["list_file"]).read_text().splitlines()))
    copies = {row["path"]: Path("sorted", row["sorted_as"]).read_bytes() for row in rows}
    assert copies == before
    assert Path(done["contact_sheet"]).read_text().count("<img ") == 72
    answers = {each["path"]: each for each in fecam("predict heap --json").json}
    for row in rows:
        if row["reason"] == "sure":
            assert (answers[row["path"]]["label"], answers[row["path"]]["unknown"]) == (
                row["folder"],
                False,
            )


def test_with_no_classifier_it_only_groups_and_add_takes_the_renamed_folders(fecam, heap, tiny):
    done = fecam(f"sort heap --into sorted {tiny} --json").json
    kinds = kinds_by_folder()
    assert (done["classes"], sorted(kind for new in done["new"] for kind in kinds[new])) == (
        {},
        CLASSES,
    )
    assert "rename" in fecam(f"add sorted {tiny}", status=1).err
    write_class_folders(Path("sorted"), ["unsure"], 2)
    Path("sorted/new-1").rename("sorted/train")
    Path("sorted/new-2").rename("sorted/test")
    outcome = fecam(f"add sorted {tiny} --json")
    assert [each["label"] for each in outcome.json] == ["test", "train"]
    assert "'new-3'" in outcome.err


def test_no_photo_is_embedded_twice_across_commands(fecam, heap, tiny, embedded):
    shutil.copy(heap / "ant_0.png", heap / "ant_copy.png")
    fecam(f"sort heap --into sorted {tiny}")
    for folder, (kind, *_) in kinds_by_folder().items():
        Path("sorted", folder).rename(Path("sorted", kind))
    fecam(f"add sorted {tiny}")
    write_class_folders(Path("later"), CLASSES, 2, seed=2)
    for line in ("evaluate later", "sort later heap --into again", "evaluate later", "add later"):
        fecam(line)
    fecam("relabel heap/ant_1.png --label bee")
    assert Run().embed([heap, "later"]).shape == (85, 96)
    assert len(embedded) == len(set(embedded)) == 84


def test_a_cached_feature_never_stands_for_another_photo_or_network(fecam, heap, network):
    run, other = Run(**network), network | {"img_size": 24}
    ant, bee = run.embed([heap / "ant_0.png", heap / "bee_0.png"])
    shutil.copy2(heap / "bee_0.png", heap / "ant_0.png")
    assert run.embed(heap / "ant_0.png")[0].tolist() == bee.tolist() != ant.tolist()
    assert np.allclose(Run(**other).embed(heap), Run("fresh", **other).embed(heap), atol=1e-5)


@pytest.mark.parametrize("start", [0, 4096, 20_000])
def test_a_damaged_cache_changes_no_feature(fecam, heap, network, start):
    expected = Run(**network).embed(heap)
    (file,) = Path("fecam-run/feature-cache").iterdir()
    data = file.read_bytes()
    file.write_bytes(data[:start] + b"\x01" * 700 + data[start + 700 :])
    for _ in range(2):
        assert np.allclose(Run(**network).embed(heap), expected, atol=1e-5)


def test_forget_and_no_index_leave_no_features_of_a_heap(fecam, taught, heap, tiny):
    fecam("sort heap --into sorted")
    trace = Run().embed(heap / "cat_0.png")[0, :8].tobytes()
    assert files_with("fecam-run", trace)
    fecam("sort heap --into fecam-run/sorted")
    assert "fecam-run/sorted" in fecam("forget cat").err
    assert not files_with("fecam-run", trace)
    fecam(f"add photos {tiny} --no-index --run-dir plain")
    fecam("sort heap --into again --run-dir plain")
    assert not Path("plain/feature-cache").exists()


def test_taught_photos_keep_their_class_and_counter_examples_make_no_group(fecam, taught, heap):
    fecam("add heap/ant_0.png --label bee")
    fecam("add --none heap/fox_0.png heap/fox_1.png heap/fox_2.png")
    placed = {Path(each.path).name: each for each in Run().sort(heap, "sorted").photos}
    assert (placed["ant_0.png"].folder, placed["ant_0.png"].reason) == ("bee", "taught")
    assert {each.folder for name, each in placed.items() if "fox" in name} == {"unsure"}


def test_a_taught_photo_that_is_moved_to_another_folder_changes_its_class(fecam, taught, heap):
    fecam("add heap/ant_0.png --label bee")
    before = Run().status().images
    done = Run().sort(heap, "sorted")
    Path("sorted/bee/ant_0.png").rename("sorted/ant/ant_0.png")
    fecam("add sorted")
    images = Run().status().images
    assert (images["ant"], images["bee"]) == (11 + done.classes["ant"], 9 + done.classes["bee"])
    fecam("undo")
    assert Run().status().images == before


def test_long_names_are_cut_or_blamed(fecam, taught):
    for folder in "ab":
        file = write_heap(Path("heap", folder), ["ant"], 1, seed=ord(folder)) / "ant_0.png"
        file.rename(file.with_stem("é" * 125))
    assert Run().sort("heap", "sorted").classes == {"ant": 2}
    fecam(f"rename ant {'é' * 200}")
    assert "too long a name" in fecam("sort heap --into again", status=1).err


def test_only_the_names_that_sort_gives_are_no_classes(fecam, tiny):
    write_class_folders(Path("own"), ["new-1", "new-2024", "unsure", "unsure of it"], 2)
    outcome = fecam(f"add own {tiny} --json")
    assert [each["label"] for each in outcome.json] == ["new-2024", "unsure of it"]
    assert "warning: leaving out 'new-1', 'unsure'" in outcome.err


def test_a_least_confidence_holds_for_filing(fecam, taught, heap):
    assert fecam("sort heap --into sorted --min-confidence 0.9999 --json").json["classes"] == {}


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_few_photos_are_sorted_too(fecam, taught, tiny, count):
    write_heap(Path("few"), ["ant"], count)
    assert fecam("sort few --into sorted --json").json["classes"] == {"ant": count}
    assert len(fecam(f"sort few --into new --run-dir none {tiny} --json").json["photos"]) == count


def test_equal_names_stay_apart_and_links_lead_to_the_photos(fecam, taught):
    for folder, name in (("a", "x.png"), ("b", "x.png"), ("c", "X.png"), ("d", "x (2).png")):
        write_heap(Path("heap", folder), ["ant"], 1, seed=ord(folder))
        Path("heap", folder, "ant_0.png").rename(Path("heap", folder, name))
    fecam("sort heap --into heap/sorted --link")
    links = list(Path("heap/sorted/ant").iterdir())
    assert len({each.name.lower() for each in links}) == 4
    assert {each.readlink() for each in links} == set(Path("heap").resolve().glob("?/*"))
    assert len(fecam("sort heap --into heap/again --json").json["photos"]) == 4


def test_any_class_comes_back_from_its_folder_and_stays_text(fecam, photos, network, heap):
    names = ["../up", "unsure", "new-1", "dogs/pug", "=1+1 <b>: 50%25", ".hidden"]
    run = Run(**network)
    run.assign({name: photos / kind for name, kind in zip(names, CLASSES, strict=True)})
    done = run.sort(heap, "out/sorted")
    assert [each.name for each in Path("out").iterdir()] == ["sorted"]
    assert "<b>:" not in Path(done.contact_sheet).read_text()
    assert ",=1+1" not in Path(done.list_file).read_text()
    assert run.add("out/sorted").gained == done.classes
    assert sorted(done.classes) == sorted(run.classes) == sorted(names)


@given(st.lists(st.text("aA./\\%2 :é-1", min_size=1) | st.sampled_from(sorted(JUNK)), unique=True))
def test_each_class_has_a_visible_folder_of_its_own(names):
    folders = folders_of_classes(names)
    assert [class_name(class_of_folder(each)) for each in folders.values()] == names
    assert len({each.casefold() for each in folders.values()}) == len(names)
    for folder in folders.values():
        assert not awaits_a_name(folder)
        assert all(part and part[0] != "." and part not in JUNK for part in folder.split("/"))


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("heap --into photos", 2, "exists already"),
        ("heap --into heap/ant_0.png", 2, "exists already"),
        ("heap --into fecam-run/features", 2, "belongs to the run"),
        ("nowhere --into sorted", 1, "does not exist"),
        ("fecam-run --into sorted", 1, "no photos"),
        ("heap --into sorted --img-size 24", 1, "another network"),
        ("heap --into sorted", 1, "--skip-broken"),
    ],
)
def test_a_refusal_writes_nothing(fecam, taught, heap, line, status, cause):
    (heap / "z.png").write_text("no photo")
    before = snapshot("heap") | snapshot("photos")
    assert cause in fecam(f"sort {line}", status=status).err
    assert (snapshot("heap") | snapshot("photos"), Path("sorted").exists()) == (before, False)


def test_a_full_disk_leaves_no_half_sorted_folder(fecam, taught, heap, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copy2", fail)
        assert "free some space" in fecam("sort heap --into sorted", status=1).err
    assert not Path("sorted").exists()
    Path("sorted").mkdir()
    (heap / "z.png").write_text("no photo")
    assert len(fecam("sort heap --into sorted --skip-broken --json").json["photos"]) == 72
