"""No score rests silently on images that were learned."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.packing import pack
from fecam_cli.data.copies import digests_of_images
from fecam_cli.data.held_out import hold_out
from fecam_cli.data.near_copies import are_near_copies
from fecam_cli.data.samples import Sample, Samples
from fecam_cli.data.shots import draw
from fecam_cli.records import Task
from fecam_cli.store.checkpoint import encode_checkpoint, read_checkpoint
from tests.layouts import write_class_folders
from tests.material import blobs, open_dataset, stored, write_npz

TRAIN = "--backbone test_resnet --img-size 32 --epochs 1 --no-amp --class-order natural --tasks 2"
BACKBONE = Path("fecam-run/backbone.safetensors")


def scored(result):
    return result["steps"][-1]["test_samples"]


@pytest.fixture
def split(fecam):
    write_class_folders(Path("data/train"), "abcd", 5)
    write_class_folders(Path("data/test"), "abcd", 2, seed=1)


def test_a_held_out_image_with_a_copy_in_training_is_no_test_image(fecam, tiny):
    write_class_folders(Path("data"), "abcd", 10)
    listed = open_dataset("data")
    for name in "ab":
        held, learned = (
            each.images[each.by_class[name][0]] for each in (listed.test, listed.train)
        )
        held.write_bytes(learned.read_bytes() + b"other metadata")
    outcome = fecam(f"run --dataset data {tiny} --tasks 2 --json")
    assert (scored(outcome.json), outcome.json["copies"]) == (6, 0)
    assert "Leaving out 2 held-out images" in outcome.err
    assert outcome.json["last_accuracy"] == 100  # so each feature has kept its label
    rows = fecam("compare --methods ncm,finetune --epochs 1 --json").json
    assert [(scored(row), row["copies"]) for row in rows] == [(6, 0), (6, 0)]


def scene(rng):
    """An image of smooth patches, as a photo has them."""
    return Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((160, 120))


def test_a_held_out_photo_that_was_saved_again_is_no_test_image(fecam, tiny):
    rng = np.random.default_rng(0)
    for name in "abcd":
        Path("data", name).mkdir(parents=True)
        for number in range(10):
            scene(rng).save(f"data/{name}/{number}.jpg", quality=95)
    listed = open_dataset("data")
    for name, size in {"a": (160, 120), "b": (80, 60)}.items():
        held, learned = (
            each.images[each.by_class[name][0]] for each in (listed.test, listed.train)
        )
        Image.open(learned).resize(size).save(held, quality=85)
    outcome = fecam(f"run --dataset data {tiny} --tasks 2 --json")
    assert scored(outcome.json) == 6
    assert "Leaving out 2 held-out images" in outcome.err
    (row,) = fecam("compare --methods finetune --epochs 1 --json").json
    assert scored(row) == 6


def test_the_images_of_a_fixed_camera_are_no_copies():
    rng = np.random.default_rng(0)
    view = np.asarray(scene(rng)) * 0.9
    frames = [(view + rng.uniform(0, 20, view.shape)).astype(np.uint8) for _ in range(30)]
    samples = Samples.of([Sample(str(k), frame, "part") for k, frame in enumerate(frames)])
    is_test = np.arange(30) < 6
    assert not are_near_copies(samples.take(~is_test), samples.take(is_test), None).any()


def test_near_copies_are_found_in_a_class_of_many_blocks(monkeypatch):
    monkeypatch.setattr("fecam_cli.data.near_copies.BLOCK", 4)
    rng = np.random.default_rng(0)
    images = [np.asarray(scene(rng)) for _ in range(220)]
    images[200::2] = [image ^ 1 for image in images[:200:20]]
    samples = Samples.of([Sample(str(k), image, "a") for k, image in enumerate(images)])
    is_test = np.arange(220) >= 200
    found = are_near_copies(samples.take(~is_test), samples.take(is_test), None)
    assert found.tolist() == [True, False] * 10


def test_a_test_split_of_nothing_but_copies_is_refused(fecam, tiny):
    for folder in write_class_folders(Path("data"), "ab", 1).iterdir():
        shutil.copy(folder / "000.png", folder / "copy.png")
    assert "remove the copies" in fecam(f"extract --dataset data {tiny}", status=1).err


@pytest.mark.parametrize("seed", range(5))
def test_validation_takes_all_copies_of_an_image_or_none(tmp_path, seed):
    rows = []
    for label, contents in {"a": "AAABBCCDDEEFZ", "b": "ZGHIJKLMNO"}.items():
        for number, content in enumerate(contents):
            (file := tmp_path / f"{label}{number}").write_text(content)
            rows.append(Sample(file.name, file, label))
    held = hold_out(Samples.of(rows), [Task(classes=["a", "b"])], seed).tolist()
    sides = [
        {s.image.read_text() for k, s in enumerate(rows) if (k in held) == side} for side in (0, 1)
    ]
    assert (len(sides[1]), sides[0] & sides[1]) == (3, set())


def test_validation_without_copies_is_a_plain_draw():
    train = Samples.of([Sample(str(k), np.full(1, k, np.uint8), "a") for k in range(30)])
    assert hold_out(train, [Task(classes=["a"])], 3).tolist() == draw(list(range(30)), "a", 6, 3)


@pytest.mark.parametrize("form", ["parquet", "shards"])
def test_a_file_has_the_same_digest_in_a_container(split, form):
    places = ("data", str(pack(Path("data"), Path("packed"), form)))
    splits = [open_dataset(place).splits["train"] for place in places]
    plain, packed = (
        set(zip(digests_of_images(s.images_of()), s.labels, strict=True)) for s in splits
    )
    assert (len(plain), packed) == (20, plain)


def test_images_that_the_backbone_was_trained_on_are_not_scored(fecam, split):
    fecam(f"train-base --dataset data {TRAIN}")
    for name in "abc":  # c is no base class
        Path(f"data/train/{name}/000.png").rename(f"data/test/{name}/moved.png")
    shutil.copy("data/train/a/001.png", "data/test/a/copy.png")
    result = fecam("run --json").json
    assert (scored(result), result["copies"]) == (10, 1)
    assert "left out 2 test images that the backbone was trained on" in result["warnings"][0]
    assert fecam("evaluate --force --json").json["warnings"] == result["warnings"]
    assert "learned from 3 of these 12 images" in fecam("evaluate data/test").err

    write_class_folders(Path("data/train"), "a", 6)
    assert "(2 added, 4 changed)" in fecam("status --json").json["stages"]["extract"]["detail"]
    fecam("forget a")
    assert list(read_checkpoint(BACKBONE)[0].images) == ["b"]


def test_a_backbone_that_records_no_images_warns_once_they_have_changed(fecam, split):
    fecam(f"train-base --dataset data {TRAIN}")
    header, tensors = read_checkpoint(BACKBONE)
    BACKBONE.write_bytes(encode_checkpoint(replace(header, images={}), tensors))
    assert "warning" not in fecam("extract").err
    Path("data/train/a/000.png").rename("data/test/a/moved.png")
    assert "does not record which" in fecam("run --json").json["warnings"][0]


def test_test_images_that_add_has_taught_are_counted(fecam, split, tiny):
    fecam(f"run --dataset data {tiny} --tasks 2")
    fecam("add --label a data/test/a")
    assert fecam("evaluate --json").json["copies"] == 2


def test_imported_rows_are_known_again_by_their_features(fecam):
    data = blobs(classes=4, train=10, test=5)
    data["X_test"][:3] = data["X_train"][:3]
    data["X_val"], data["y_val"] = data["X_test"], data["y_test"]
    fecam(f"import {write_npz('a.npz', **data)}")
    fecam("fit")
    assert fecam("evaluate --json").json["copies"] == 3
    assert "17 rows" in fecam("tune --all-tasks --gamma1 1,3 --gamma2 1 --json").json["validation"]
    assert len(set(stored("fecam-run/features/train.h5", "row_digests"))) == 40


def test_a_photo_that_was_saved_again_is_counted_beside_the_score(fecam, tiny):
    write_class_folders(Path("all"), "ab", 8, size=32)
    for name in "ab":
        Path("check", name).mkdir(parents=True)
        Path(f"all/{name}/007.png").rename(f"check/{name}/new.png")
    fecam(f"add all {tiny}")
    assert fecam("evaluate check --json").json["warnings"] == []
    pixels = np.array(Image.open("all/a/000.png"))
    Image.fromarray(pixels | 1).save("check/a/again.png")
    (warning,) = fecam("evaluate check --json").json["warnings"]
    assert "near copies of 1 of these 3 images" in warning
