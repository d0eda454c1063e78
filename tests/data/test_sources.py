"""Every command reads a source in one way, and none reads it as something that it is not."""

import csv
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.packing import pack
from fecam_cli.data.catalog import find_images, labelled_images
from fecam_cli.data.heaps import check_heap_folder, photos_in
from fecam_cli.data.images import open_image
from fecam_cli.errors import FecamError
from fecam_cli.run.directory import RunDirectory
from fecam_cli.settings import Settings
from fecam_cli.web.teaching.heap import Heap
from tests.layouts import write_class_folders
from tests.material import open_dataset

FOLDERS = st.sampled_from(["hat", "shoes", "train", "test", "val", "images", "labels", "data"])


def tree(root, *folders):
    """Two files in each folder. Listing reads no image, so each holds only its own path."""
    for file in (Path(root, folder, f"{k}.png") for folder in folders for k in range(2)):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(file))
    return Path(root)


def counts(samples):
    return {name: len(rows) for name, rows in samples.by_class.items()}


@given(st.lists(st.lists(FOLDERS, min_size=1, max_size=3).map("/".join), min_size=1, max_size=5))
def test_add_and_evaluate_take_the_classes_and_splits_that_inspect_shows(folders):
    with tempfile.TemporaryDirectory() as place:
        root = tree(Path(place, "data"), *folders)
        try:
            taken = {split: labelled_images(root, split, Settings()) for split in ("train", "test")}
        except FecamError:
            with pytest.raises(FecamError):
                open_dataset(str(root))
            return
        shown = open_dataset(str(root))
    expected = {"train": Counter(counts(shown.train)), "test": Counter(counts(shown.test))}
    if shown.settings.test_fraction:  # only a benchmark holds out a test split
        expected = dict.fromkeys(expected, expected["train"] + expected["test"])
    assert {split: Counter(s.label for s in own) for split, own in taken.items()} == expected


JUNK = ["@eaDir", ".cache", "__MACOSX", "#recycle"]
ANY_FOLDERS = st.one_of(FOLDERS, st.sampled_from([*JUNK, "no_label", "unsure"]))


@given(st.lists(st.lists(ANY_FOLDERS, min_size=1, max_size=5).map("/".join), max_size=5))
def test_predict_sort_and_the_page_see_the_photos_that_inspect_does(folders):
    """They also take those that `inspect` leaves out for having no class or split."""
    with tempfile.TemporaryDirectory() as place:
        root, run = tree(Path(place, "data"), "hat/a/b/c", *folders), Path(place, "run")
        expected = {file for file in root.rglob("*.png") if set(file.parts).isdisjoint(JUNK)}
        for stray in ("hat/._0.png", "hat/backup.tar", "hat/backup.zip", "Thumbs.db"):
            (root / stray).write_text("no photo")
        for paths in ([root], [each for each in root.iterdir() if each.name != ".cache"]):  # data/*
            assert {each.image for each in find_images(paths, Settings())} == expected
            assert set(photos_in(paths, run)) == expected
        check_heap_folder(root)
        heap = Heap(root, RunDirectory(run), new_embedder=None, on_change=lambda: None)
        heap.scan([])
        assert {photo.path for photo in heap.now.photos.values()} == expected
        with suppress(FecamError):
            splits = open_dataset(str(root)).splits.values()
            shown = {image for split in splits for image in split.images}
            has_all = {"train", "no_label", "unsure"}.isdisjoint("/".join(folders).split("/"))
            assert shown == expected if has_all else shown <= expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("photos.zip", "unpack it"),
        ("photos.tar.gz", "unpack it"),
        ("shards", "tar files"),
        ("shards/train-{000000..000001}.tar", "tar files"),
        ("parquet", "read as Parquet"),
        ("list.csv", "read as an image list"),
    ],
)
def test_sort_and_the_page_refuse_photos_that_are_not_files(fecam, source, cause):
    photos = tree("photos", "train/hat")
    for form in ("zip", "gztar"):
        shutil.make_archive("photos", form, photos)
    for form in ("shards", "parquet"):
        tree(pack(photos, Path(form), form), "figures")  # as a README has
    Path("list.csv").write_text("photos/train/hat/0.png,hat")
    for line in (f"sort {source} --into sorted", f"teach {source}"):
        assert cause in fecam(line, status=1).err


@pytest.mark.parametrize(
    ("images", "beside"),
    [
        (["train/images", "valid/images"], "train/labels"),
        (["images/train", "images/val"], "labels/train"),
        (["JPEGImages"], "Annotations"),
        (["images", "masks"], "masks"),
    ],
)
def test_a_data_set_for_detection_is_refused_by_every_command(fecam, images, beside):
    (tree("data", *images) / beside).mkdir(parents=True, exist_ok=True)
    for line in ("inspect data", "add data", "extract --dataset data"):
        assert "detection" in fecam(line, status=1).err


def test_splits_may_lie_inside_the_classes(tmp_path):
    found = open_dataset(str(tree(tmp_path, "hat/train", "hat/test", "a/b/Train", "a/b/Test")))
    assert counts(found.train) == counts(found.test) == {"a/b": 2, "hat": 2}
    assert found.settings.test_fraction is None


@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "_unlabeled", "#recycle", "@Recycle"])
def test_a_folder_that_a_tool_adds_is_no_class(tmp_path, name):
    assert open_dataset(str(tree(tmp_path, "hat", "shoes", name))).train.class_names == [
        "hat",
        "shoes",
    ]


def test_the_lists_of_food_101_give_its_splits(tmp_path):
    (tree(tmp_path, "images/pie", "images/soup") / "meta").mkdir()
    (tmp_path / "meta/train.txt").write_text("pie/0\nsoup/1\n")
    (tmp_path / "meta/test.txt").write_text("pie/1\nsoup/0.png\n")
    assert open_dataset(str(tmp_path)).test.ids_of() == ["images/pie/1.png", "images/soup/0.png"]
    for line, cause in [("pie/0", "another split"), ("pie/7", "lacks")]:
        (tmp_path / "meta/test.txt").write_text(line)
        with pytest.raises(FecamError, match=cause):
            open_dataset(str(tmp_path))


def test_numbered_tables_find_an_accent_however_it_is_encoded(tmp_path):
    tree(tmp_path, "images/cafe\u0301")
    (tmp_path / "images.txt").write_text("1 caf\u00e9/0.png\n2 caf\u00e9/1.png")
    (tmp_path / "train_test_split.txt").write_text("1 1\n2 0")
    assert [each.image.exists() for each in labelled_images(tmp_path, "test", Settings())] == [True]


@pytest.mark.parametrize("lists", ["meta/train.txt", "images.txt train_test_split.txt"])
def test_an_empty_list_does_not_leave_the_splits_to_chance(tmp_path, lists):
    (tree(tmp_path, "images/pie", "images/soup") / "meta").mkdir()
    for name in lists.split():
        (tmp_path / name).touch()
    with pytest.raises(FecamError, match="is empty"):
        open_dataset(str(tmp_path))


@pytest.mark.parametrize("flags", ["", "--label hat"])
def test_an_archive_is_to_be_unpacked(fecam, flags):
    shutil.make_archive("photos", "zip", tree("photos", "hat"))
    assert "unpack it" in fecam(f"add photos.zip {flags}", status=1).err


def listed(root, labels, **columns):
    tree(root, *map(str, range(len(labels))))
    with (root / "list.csv").open("w", newline="") as file:
        rows = [
            [f"{k}/{n}.png", label, *columns.values()]
            for k, label in enumerate(labels)
            for n in "01"
        ]
        csv.writer(file).writerows([["path", "label", *columns], *rows])
    return open_dataset(str(root / "list.csv")).train.class_names


@pytest.mark.parametrize(
    "cell",
    [
        *("hat,shoes", "hat|shoes", "hat; shoes", "hat#shoes", "[hat, shoes]", "('hat', 'shoes')"),
        *('{"choices": ["hat", "shoes"]}', "{'hat', 'shoes'}"),
    ],
)
def test_several_labels_in_a_cell_are_refused(tmp_path, cell):
    with pytest.raises(FecamError, match="a single class"):
        listed(tmp_path, ["hat", "shoes", cell])


def test_a_name_with_a_separator_or_a_single_choice_is_one_label(tmp_path):
    labels = ["A", "a", "dog", "hot", "hot dog", "maillot", "maillot, tank suit"]
    assert listed(tmp_path, [*labels, '{"choices": ["dog"]}'], subset="indoor") == labels


@pytest.mark.parametrize("slip", ["Hat", "hat.", "ｈａｔ"])
def test_two_spellings_of_a_label_are_refused_with_their_images(tmp_path, slip):
    with pytest.raises(FecamError, match=f"0/0.png is a '{slip}' and 2/0.png a 'hat'"):
        listed(tmp_path, [slip, "shoes", "hat"])


@pytest.mark.parametrize(("labels", "classes"), [([0, 1, -1], ["0", "1"]), ([-1, 1], ["-1", "1"])])
def test_parquet_with_minus_one_a_subset_and_paths_from_the_root(tmp_path, labels, classes):
    write_class_folders(tmp_path, ["pictures"], 1)
    (tmp_path / "data").mkdir()
    rows = [{"image": "pictures/000.png", "label": k, "subset": "indoor"} for k in labels * 2]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "data/train-0.parquet")
    train = open_dataset(str(tmp_path)).train
    assert (train.class_names, open_image(train.images[0]).size) == (classes, (32, 32))


def test_a_folder_of_one_class_of_its_own_name_is_no_wrapper(tmp_path):
    found = labelled_images(tree(tmp_path / "fox", "fox"), "train", Settings())
    assert {each.label for each in found} == {"fox"}
