"""Label files and splits as Kaggle, labelling tools and hubs lay them out."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.layouts import write_class_folders, write_images

LABELS = {f"{label}{k}": label for label in ("pug", "husky") for k in range(5)}


def write(folder, labels=LABELS, suffix=".jpg"):
    paths = [Path(folder, name + suffix) for name in labels]
    write_images(paths, 0, np.random.default_rng(0), size=4)


def table(path, header, row, labels=LABELS):
    lines = [row.format(id=name, label=label) for name, label in labels.items()]
    Path(path).write_text("\n".join([header, *lines]))


def counts(fecam, line):
    found = fecam(f"inspect {line} --json").json["counts"]
    return {name: list(own.values()) for name, own in found.items()}


HELD_OUT = {"husky": [4, 1], "pug": [4, 1]}
TESTED = {"t1": "pug", "t2": "husky", "t3": "husky"}
SPLIT = {"husky": [5, 2], "pug": [5, 1]}


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,breed", "{id},{label}"),
        ("id,breed,Remarks", "{id},{label},checked"),
        ("breed;image_id", "{label};{id}"),
        (",Id,Category", "0,{id},{label}"),
        ("image_name,species", "train/{id}.jpg,{label}"),
        ("image_name,species", "{id}.jpg,{label}"),
    ],
)
@pytest.mark.parametrize("dataset", ["dogs", "dogs/labels.csv"])
def test_ids_may_lack_their_suffix_and_their_folder(fecam, header, row, dataset):
    write("dogs/train")
    write("dogs/test", TESTED)
    table("dogs/labels.csv", header, row)
    assert counts(fecam, dataset) == HELD_OUT


@pytest.mark.parametrize("row", ["{label},{id}", "{label},{id}.0"])
def test_numbers_as_ids_are_not_taken_for_the_labels(fecam, row):
    labels = {str(k): str(k % 2) for k in range(10)}
    write("digits-2/images", labels)
    table("digits-2/train.csv", "digit,id", row, labels)
    assert counts(fecam, "digits-2") == {"0": [4, 1], "1": [4, 1]}


def test_flags_name_the_columns_that_are_not_plain(fecam, tiny):
    write("dogs")
    table("dogs/all.csv", "photo,Dog Breed,owner", "{id}.jpg,{label},ann")
    assert "--label-column to one of 'Dog Breed', 'owner'" in fecam("inspect dogs/all.csv", 1).err
    assert "no column 'race'" in fecam("inspect dogs/all.csv --label-column race", 1).err
    assert counts(fecam, "dogs/all.csv --label-column dog_breed") == HELD_OUT
    fecam(f"run --dataset dogs/all.csv --label-column 'Dog Breed' {tiny}")
    assert fecam("status --json").json["next"] is None
    assert (
        len(fecam("evaluate dogs/all.csv --label-column 'Dog Breed' --json").json["per_class"]) == 2
    )


def test_a_column_flag_is_refused_for_folders(fecam, photos):
    assert "no effect" in fecam("inspect photos --label-column breed", status=2).err


def test_train_csv_beside_test_csv_gives_both_splits(fecam):
    write("dogs/images", LABELS | TESTED)
    table("dogs/train.csv", "id,breed", "{id},{label}")
    table("dogs/test.csv", "id,breed", "{id},{label}", TESTED)
    assert counts(fecam, "dogs") == SPLIT


@pytest.mark.parametrize(("header", "row"), [("id", "{id}"), ("id,width", "{id},4")])
def test_a_test_csv_without_labels_is_no_test_split(fecam, header, row):
    write("dogs/images", LABELS | TESTED)
    table("dogs/train.csv", "id,breed", "{id},{label}")
    table("dogs/test.csv", header, row, TESTED)
    table("dogs/sample_submission.csv", "id,breed", "{id},pug", TESTED)
    assert counts(fecam, "dogs") == HELD_OUT
    assert "test.csv has no labels" in fecam("inspect dogs").err


def test_roboflow_has_a_column_for_each_class(fecam):
    for split, labels in (("train", LABELS), ("valid", TESTED)):
        write(f"dogs/{split}", labels)
        marks = {name: "1, 0" if label == "husky" else "0, 1" for name, label in labels.items()}
        table(f"dogs/{split}/_classes.csv", "filename, husky, pug", "{id}.jpg, {label}", marks)
    assert counts(fecam, "dogs") == SPLIT
    table("dogs/train/_classes.csv", "filename, husky, pug", "{id}.jpg, 1, 1")
    assert "marks several classes" in fecam("inspect dogs", status=1).err


def test_hugging_face_keeps_json_lines_beside_the_images(fecam):
    for split, labels in (("train", LABELS), ("test", TESTED)):
        write(f"dogs/{split}", labels)
        records = [{"file_name": f"{name}.jpg", "label": own} for name, own in labels.items()]
        Path(f"dogs/{split}/metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert counts(fecam, "dogs") == SPLIT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_labels_are_read_as_they_were_typed(fecam, encoding):
    write(".", "abcd")
    Path("l.csv").write_bytes("a.jpg,café\nb.jpg,thé\nc.jpg,café\nd.jpg,thé".encode(encoding))
    outcome = fecam("inspect l.csv --json")
    assert outcome.json["classes"] == ["café", "thé"]
    assert ("not UTF-8" in outcome.err) == (encoding == "cp1252")


SIGNS = [f"{k:05}" for k in range(12)]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Final_Training/Images", "Final_Test/Images"),
        ("Training", "Testing"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainSet", "eval"),
    ],
)
def test_splits_by_other_names_are_not_classes(fecam, train, test):
    write_class_folders(Path("gtsrb", train), SIGNS, 3, size=4)
    write_class_folders(Path("gtsrb", test), SIGNS, 1, size=4)
    write("gtsrb/Meta", SIGNS, ".png")
    assert counts(fecam, "gtsrb") == {name: [3, 1] for name in SIGNS}
    assert "leaving out 'Meta'" in fecam("inspect gtsrb").err


def test_gtsrb_from_kaggle_takes_its_test_labels_from_the_list(fecam):
    train = write_class_folders(Path("gtsrb/Train"), map(str, range(12)), 3, size=4)
    tested = {f"Test/{k:05}": str(k) for k in range(12)}
    write("gtsrb/Test", SIGNS, ".png")
    write("gtsrb/Meta", map(str, range(12)), ".png")
    trained = {f"Train/{f.parent.name}/{f.stem}": f.parent.name for f in train.glob("*/*")}
    for name, labels in (("Train", trained), ("Test", tested), ("Meta", {"Meta/0": "0"})):
        table(f"gtsrb/{name}.csv", "Width,Height,ClassId,Path", "4,4,{label},{id}.png", labels)
    assert counts(fecam, "gtsrb") == {str(k): [3, 1] for k in range(12)}


def test_top_folders_that_may_be_splits_are_named(fecam):
    for part in ("learn", "check"):
        write_class_folders(Path("gtsrb", part), SIGNS, 2, size=4)
    for line in ("inspect gtsrb", "add gtsrb", "extract --dataset gtsrb"):
        assert "top folders of " in (error := fecam(line, status=1).err)
        assert "('check', 'learn')" in error
    Path("gtsrb/fecam-classes.txt").touch()
    assert len(counts(fecam, "gtsrb")) == 24


def test_a_class_may_be_called_train_station(fecam):
    write_class_folders(Path("places"), ["airport", "test_track", "train_station"], 2, size=4)
    assert list(counts(fecam, "places")) == ["airport", "test_track", "train_station"]


@pytest.mark.parametrize("name", ["labels.csv", "HAM_metadata.csv", "train.csv"])
def test_a_list_wins_over_folders_that_are_not_its_classes(fecam, name):
    for part in (0, 1):
        write(f"dogs/part{part}", list(LABELS)[part::2])
    table(f"dogs/{name}", "id,breed", "{id},{label}")
    assert counts(fecam, "dogs") == HELD_OUT
    table(f"dogs/{name}", "id,breed,age", "{id},{label},3")
    assert "set --label-column" in fecam("inspect dogs", status=1).err
    assert counts(fecam, "dogs --label-column breed") == HELD_OUT
    Path("dogs/fecam-classes.txt").touch()
    assert list(counts(fecam, "dogs")) == ["part0", "part1"]


@pytest.mark.parametrize(
    ("header", "row", "status"),
    [
        ("breed,size", "{label},small", 0),  # it is not about the images
        ("id,breed,age", "{id},{label},3", 0),  # the folders are one of its columns
        ("id,label", "{id},{label}\npug0,husky", 1),
        ("path", "{label}/{id}.jpg", 1),
    ],
)
def test_a_list_that_cannot_be_read_yields_to_folders_only_if_it_adds_nothing(
    fecam, header, row, status
):
    for label in HELD_OUT:
        write(f"dogs/{label}", [name for name in LABELS if LABELS[name] == label])
    table("dogs/train.csv", header, row)
    message = "fecam-classes.txt" if status else "taking the folders"
    assert message in fecam("inspect dogs", status).err


def test_a_test_list_may_head_its_labels_otherwise(fecam):
    write("dogs/images", LABELS | TESTED)
    table("dogs/train.csv", "id,breed", "{id},{label}")
    table("dogs/test.csv", "id,label", "{id},{label}", TESTED)
    assert counts(fecam, "dogs") == SPLIT


def test_class_folders_win_over_a_list_that_adds_nothing(fecam, photos):
    table("photos/labels.csv", "path,label", "{id}.png,{label}", {"ant/000": 0, "bee/000": 1})
    found = fecam("inspect photos --json").json
    assert (found["reader"], len(found["classes"])) == ("class folders", 6)


@pytest.mark.parametrize(
    ("header", "train", "test"),
    [
        ("name,label,is_valid", "{id}.jpg,{label},False", "{id}.jpg,{label},True"),
        ("name,label,is_training_image", "{id}.jpg,{label},1", "{id}.jpg,{label},0"),
        ("image,label,split", "/kaggle/input/{id}.jpg,{label},train", "{id}.jpg,['{label}'],dev"),
    ],
)
def test_a_list_may_give_its_split_and_its_paths_in_other_ways(fecam, header, train, test):
    write("dogs", LABELS | TESTED)
    table("dogs/all.csv", header, train)
    table("more.csv", "", test, TESTED)
    Path("dogs/all.csv").write_text(Path("dogs/all.csv").read_text() + Path("more.csv").read_text())
    assert counts(fecam, "dogs/all.csv") == SPLIT


@pytest.mark.parametrize(
    ("name", "text", "classes"),
    [
        ("l.csv", "a.jpg,1\nb.jpg,1.0", ["1"]),
        ("l.csv", "file,cat,dog,target\na.jpg,0,0,1\nb.jpg,0,0,1", ["target"]),
        ("l.jsonl", '{"file": "a.jpg", "label": " x "}\n{"file": "b.jpg", "label": "x"}', ["x"]),
        ("l.txt", "a.jpg 3 1\nb.jpg 3 1", ["3"]),
        (
            "l.jsonl",
            '{"file": "a.jpg", "labels": ["x"], "by": "ann"}\n{"file": "b.jpg", "labels": ["x"]}',
            ["x"],
        ),
    ],
)
def test_a_label_is_one_class_however_it_is_written(fecam, name, text, classes):
    write(".", "ab")
    Path(name).write_text(text)
    assert fecam(f"inspect {name} --json").json["classes"] == classes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,breed,source\na.jpg,,web\nb.jpg,pug,web", "which column holds the label"),
        ("image,label\na.jpg,#N/A\nb.jpg,pug", "line 2 has no label"),
        ("image,label\na.jpg,\"['pug', 'cat']\"", "is not one label"),
    ],
)
def test_a_label_that_is_missing_or_double_is_refused(fecam, text, message):
    write(".", "ab")
    Path("l.csv").write_text(text)
    assert message in fecam("inspect l.csv", status=1).err


def test_splits_without_class_folders_are_refused(fecam):
    write("dogs/train")
    write("dogs/test1", TESTED)
    assert "may be splits or classes" in fecam("inspect dogs", status=1).err


@pytest.mark.parametrize("name", ["data.csv", "labels.txt", "labels.json", "Breeds.xlsx"])
def test_a_lone_folder_beside_a_table_is_not_taken_for_a_class(fecam, name):
    write("dogs/images")
    table(f"dogs/{name}", "id,breed", "{id},{label}")
    for line in ("inspect dogs", "add dogs", "extract --dataset dogs"):
        assert f"{name} may have their labels" in fecam(line, status=1).err
    Path("dogs/fecam-classes.txt").touch()
    assert list(counts(fecam, "dogs")) == ["images"]


@pytest.mark.parametrize(
    ("cells", "status"),
    [
        (["pug|puppy"], 1),
        (["old;lying", "old;sitting"], 1),
        (["pug/husky"], 1),
        (["this|that"], 0),
        (["dogs/old", "dogs/young"], 0),
    ],
)
def test_a_cell_has_several_labels_even_if_some_never_stand_alone(fecam, cells, status):
    labels = LABELS | {f"x{k}": f'"{cell}"' for k, cell in enumerate(cells)}
    write("dogs/images", labels)
    table("dogs/labels.csv", "id,breed", "{id},{label}", labels)
    assert ("several labels" in fecam("inspect dogs", status).err) == bool(status)


@pytest.mark.parametrize("cell", ["-1", "N/A", "nan", "NULL", "Unlabeled"])
def test_a_word_for_no_label_is_no_class(fecam, cell):
    labels = LABELS | {"x": cell}
    write("dogs/images", labels)
    table("dogs/labels.csv", "id,breed", "{id},{label}", labels)
    assert counts(fecam, "dogs") == HELD_OUT
    assert "leaving out 1 image of dogs with no label" in fecam("inspect dogs").err


def test_minus_one_is_a_class_among_other_negative_numbers(fecam):
    labels = {f"x{k}": str(k % 3 - 2) for k in range(6)}
    write("dogs/images", labels)
    table("dogs/labels.csv", "id,tilt", "{id},{label}", labels)
    assert list(counts(fecam, "dogs")) == ["-2", "-1", "0"]


def test_images_that_no_list_labels_are_counted(fecam):
    write("dogs/images", LABELS | TESTED)
    table("dogs/labels.csv", "id,breed", "{id},{label}")
    assert f"leaving out 3 images in {Path.cwd()}/dogs that no" in fecam("inspect dogs").err


def test_a_list_that_only_renames_the_folders_is_pointed_out(fecam):
    for label in HELD_OUT:
        write(f"dogs/{label}", [name for name in LABELS if LABELS[name] == label])
    table("dogs/labels.csv", "id,breed", "{id},{label} dog")
    assert "name the list itself" in fecam("inspect dogs").err
    assert list(counts(fecam, "dogs/labels.csv")) == ["husky dog", "pug dog"]


def test_a_class_s_number_beside_its_name_is_no_domain(fecam):
    write("dogs")
    rows = [f"{name}.jpg,{len(label)},{label}" for name, label in LABELS.items()]
    Path("dogs/all.csv").write_text("\n".join(rows))
    assert "which column holds the label" in fecam("inspect dogs/all.csv", status=1).err


def test_a_test_folder_called_unknown_is_no_test_split(fecam):
    write_class_folders(Path("dogs/train"), HELD_OUT, 5, size=4)
    write("dogs/test/unknown", TESTED)
    assert counts(fecam, "dogs") == HELD_OUT


def test_a_split_within_a_class_may_be_called_eval(fecam):
    for label in HELD_OUT:
        write(f"dogs/{label}/train", "abcd")
        write(f"dogs/{label}/eval", "e")
    assert counts(fecam, "dogs") == HELD_OUT


@pytest.mark.parametrize(("first", "second"), [("plain", "wrapped"), ("wrapped", "plain")])
def test_a_folder_in_front_of_a_taught_name_makes_no_second_class(fecam, tiny, first, second):
    write_class_folders(Path("plain"), HELD_OUT, 2, size=8)
    write_class_folders(Path("wrapped/Photos"), HELD_OUT, 2, size=8)
    fecam(f"add {first} {tiny}")
    for command in ("add", "evaluate"):
        assert "nearly the name of a taught class" in fecam(f"{command} {second}", status=1).err
