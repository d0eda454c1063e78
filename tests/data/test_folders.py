import os
import sys
from collections import Counter

import pytest

from fecam_cli import limits
from fecam_cli.data.catalog import find_images, labelled_images
from fecam_cli.errors import FecamError
from fecam_cli.settings import Settings
from tests.layouts import write_class_folders

any_file_name = pytest.mark.skipif(sys.platform != "linux", reason="others restrict file names")


def counts(root):
    return Counter(sample.label for sample in labelled_images(root, "train", Settings()))


def test_hidden_entries_and_junk_are_passed_over(tmp_path):
    junk = [".ipynb_checkpoints", "a/.ipynb_checkpoints", "__MACOSX/a"]
    write_class_folders(tmp_path, ["a", "b", *junk], 1)
    for name in ("a/._000.png", "a/.DS_Store", "a/Thumbs.db", "README.txt"):
        (tmp_path / name).touch()
    assert counts(tmp_path) == {"a": 1, "b": 1}
    assert len(find_images(sorted(tmp_path.glob("[_ab]*")), Settings())) == 2


def test_nested_folders_are_classes_named_by_their_path(tmp_path):
    write_class_folders(tmp_path, ["dogs", "dogs/white", "cats/white"], 1)
    assert counts(tmp_path) == {"cats/white": 1, "dogs": 1, "dogs/white": 1}


@any_file_name
def test_composed_and_decomposed_names_are_one_class(tmp_path):
    write_class_folders(tmp_path, ["caf\u00e9", "cafe\u0301", "猫 と 犬"], 1)
    assert counts(tmp_path) == {"caf\u00e9": 2, "猫 と 犬": 1}


@any_file_name
def test_names_that_are_not_utf8_stay_distinct_and_can_be_stored(tmp_path):
    write_class_folders(tmp_path, [os.fsdecode(b"caf\xe9"), os.fsdecode(b"caf\xe8")], 1)
    assert len({name.encode() for name in counts(tmp_path)}) == 2


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = write_class_folders(tmp_path / "photos", ["a"], 1)
    (root / "b").symlink_to(write_class_folders(tmp_path / "elsewhere", ["b"], 2) / "b")
    (root / "a/up").symlink_to(root)
    (root / "a/further").symlink_to(tmp_path)
    (root / "a/itself").symlink_to("itself")
    (root / "a/dangling.jpg").symlink_to("gone.jpg")
    assert counts(root) == {"a": 2, "b": 2}


def test_an_empty_class_folder_and_files_of_unknown_types_are_mentioned(tmp_path, caplog):
    caplog.set_level("INFO")
    write_class_folders(tmp_path, ["a"], 1)
    (tmp_path / "nothing").mkdir()
    (tmp_path / "a/raw.CR2").touch()
    assert counts(tmp_path) == {"a": 1}
    assert "'nothing'" in caplog.text
    assert "raw.CR2" in caplog.text


@pytest.mark.parametrize(
    ("folders", "remedy"),
    [
        (["."], "--label NAME"),
        ([".", "a"], "a folder for each class"),
        ([], "no images"),
    ],
)
def test_a_folder_that_is_not_one_of_classes_gets_a_remedy(tmp_path, folders, remedy):
    with pytest.raises(FecamError, match=remedy):
        counts(write_class_folders(tmp_path, folders, 1))


@pytest.mark.parametrize("names", [["train"], ["bus", "train"], ["bus", "test", "train"]])
def test_a_class_may_be_called_train(tmp_path, names):
    assert list(counts(write_class_folders(tmp_path, names, 1))) == names


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_folder_of_splits_gives_the_one_that_is_asked_for(tmp_path, split):
    write_class_folders(tmp_path, ["train/a", "test/a"], 1)
    assert [each.id for each in labelled_images(tmp_path, split, Settings())] == [
        f"{split}/a/000.png"
    ]


def test_too_many_classes_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CLASSES", 2)
    with pytest.raises(FecamError, match="above the limit"):
        counts(write_class_folders(tmp_path, "abc", 1))


def test_files_are_found_as_given_and_folders_in_order(tmp_path):
    write_class_folders(tmp_path / "in", ["b", "a/deep"], 1)
    (tmp_path / "no_suffix").touch()
    found = [
        each.image for each in find_images([tmp_path / "no_suffix", tmp_path / "in"], Settings())
    ]
    assert found == [tmp_path / name for name in ("no_suffix", "in/a/deep/000.png", "in/b/000.png")]


@pytest.mark.parametrize(("name", "cause"), [("gone", "does not exist"), (".", "no images")])
def test_finding_nothing_is_an_error(tmp_path, name, cause):
    with pytest.raises(FecamError, match=cause):
        find_images([tmp_path / name], Settings())


def test_loose_photos_get_advice_about_folders_and_labels(photos):
    with pytest.raises(FecamError) as caught:
        labelled_images(photos / "cat", "train", Settings())
    assert "a folder for each class" in caught.value.remedy
    assert "--label" in caught.value.remedy
    assert "domain" not in str(caught.value)
