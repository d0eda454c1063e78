import shutil

import numpy as np
import pytest

from fecam_cli.data.builtin import BUILTIN, builtin_name
from fecam_cli.data.images import open_image
from fecam_cli.errors import FecamError
from tests.layouts import MINIATURES, imagenet_wnids, pixels, write_class_folders
from tests.material import open_dataset


@pytest.mark.parametrize("name", MINIATURES)
def test_every_image_of_a_known_layout_gets_its_label(tmp_path, name):
    MINIATURES[name](tmp_path, 11)
    dataset = open_dataset(name, data_dir=tmp_path)
    assert (dataset.name, len(dataset.train.class_names)) == (name, 11)
    sizes = (16, 6) if name == "core50" else (6, 2)
    for split, size in zip(dataset.splits.values(), sizes, strict=True):
        assert np.bincount(split.labels).tolist() == [size] * 11
        for image, label in zip(split.images, split.labels, strict=True):
            expected = pixels(label, np.random.default_rng(0)).mean((0, 1))
            np.testing.assert_allclose(np.mean(open_image(image), (0, 1)), expected, atol=5)


@pytest.mark.parametrize("name", MINIATURES)
def test_a_known_layout_is_found_from_any_level_of_a_doubled_folder(tmp_path, name):
    top = MINIATURES[name](tmp_path / "single", 2).name
    root = MINIATURES[name](tmp_path / "data" / top, 2)
    (tmp_path / "data" / "unrelated").mkdir()
    found = [open_dataset(name, data_dir=folder) for folder in (root, *root.parents[:2])]
    found += [open_dataset(str(folder)) for folder in (root, root.parent)]
    assert {(each.name, *each.test.ids_of()) for each in found} == {(name, *found[0].test.ids_of())}


@pytest.mark.parametrize("name", sorted(MINIATURES.keys() - {"imagenet1k", "imagenet-subset"}))
def test_a_renamed_folder_is_recognized_by_its_layout(tmp_path, name):
    assert open_dataset(str(MINIATURES[name](tmp_path, 2).rename(tmp_path / "x"))).name == name


@pytest.mark.parametrize("other", ["tinyimagenet", "imagenet-r", "imagenet-subset"])
def test_one_data_set_is_not_taken_for_another(tmp_path, other):
    MINIATURES[other](tmp_path, 2)
    with pytest.raises(FecamError, match=r"(?s)image-net\.org.*train/<wnid>"):
        open_dataset("imagenet1k", data_dir=tmp_path)


def test_names_forgive_case_hyphens_and_underscores():
    spellings = ["CIFAR-100", "tiny-imagenet", "imagenet100", "ImageNet_R", "./digits", "pets"]
    names = ["cifar100", "tinyimagenet", "imagenet-subset", "imagenet-r", None, None]
    assert [builtin_name(text) for text in spellings] == names
    assert set(BUILTIN) == {"digits", *MINIATURES}


def test_a_mistyped_name_gets_a_suggestion():
    with pytest.raises(FecamError, match="did you mean cifar100"):
        open_dataset("cifra100")


def test_data_sets_are_looked_for_in_the_variable_and_else_in_the_cache(tmp_path, monkeypatch):
    MINIATURES["cifar100"](tmp_path / "cache" / "fecam", 2)
    MINIATURES["cifar100"](tmp_path / "shared", 3)
    assert len(open_dataset("cifar100").train.class_names) == 2
    monkeypatch.setenv("FECAM_DATA_DIR", str(tmp_path / "shared"))
    assert len(open_dataset("cifar100").train.class_names) == 3


def test_a_known_name_that_is_also_its_folder_here_starts_no_download(tmp_path, monkeypatch):
    monkeypatch.chdir(MINIATURES["imagenet-r"](tmp_path, 2).parent)
    assert open_dataset("imagenet-r", download=False).settings.given("split_seed")


def test_a_wrong_layout_under_a_known_name_shows_the_expected_one(tmp_path):
    write_class_folders(tmp_path / "CUB_200_2011", ["a"], 1)
    with pytest.raises(FecamError, match=r"(?s)does not hold cub200.*train_test_split\.txt"):
        open_dataset("cub200", data_dir=tmp_path)


def test_the_digits_are_small_colour_images_with_a_held_out_split():
    dataset = open_dataset("digits")
    assert dataset.train.class_names == list("0123456789")
    assert dataset.settings.given("split_seed")
    assert np.stack(dataset.train.images).shape == (1438, 8, 8, 3)
    assert np.stack(dataset.train.images).max() == 255
    assert set(np.bincount(dataset.test.labels)) <= {35, 36, 37}


def test_core50_has_eight_training_sessions_and_three_test_ones(tmp_path):
    root = MINIATURES["core50"](tmp_path, 2)
    dataset = open_dataset(str(root))
    assert " ".join(dataset.train.domain_names) == "s1 s2 s4 s5 s6 s8 s9 s11 s3 s7 s10"
    assert (set(dataset.train.domains), set(dataset.test.domains)) == (set(range(8)), {8, 9, 10})
    shutil.rmtree(root / "s11")
    with pytest.raises(FecamError, match="'s11'"):
        open_dataset(str(root))


@pytest.mark.parametrize("place", ["val/{}", "val/{}/images", "test/{}"])
@pytest.mark.parametrize("transfer", [shutil.move, shutil.copy])
def test_tinyimagenet_may_have_its_validation_images_rearranged(tmp_path, place, transfer):
    root = MINIATURES["tinyimagenet"](tmp_path, 2)
    for line in (root / "val/val_annotations.txt").read_text().splitlines():
        file, wnid = line.split()[:2]
        (root / place.format(wnid)).mkdir(parents=True, exist_ok=True)
        transfer(root / "val/images" / file, root / place.format(wnid))
    test = open_dataset(str(root)).test
    labels = sorted(zip((path.stem for path in test.images), test.labels, strict=True))
    assert labels == [("val_0", 0), ("val_1", 1), ("val_2", 0), ("val_3", 1)]


def test_a_flat_validation_folder_without_labels_is_refused(tmp_path):
    root = MINIATURES["tinyimagenet"](tmp_path, 2)
    (root / "val/val_annotations.txt").unlink()
    with pytest.raises(FecamError, match=r"val_annotations\.txt"):
        open_dataset(str(root))


def test_the_subset_is_drawn_from_imagenet_as_kaggle_ships_it(tmp_path, caplog):
    root, rows = tmp_path / "ILSVRC/Data/CLS-LOC", ["ImageId,PredictionString"]
    (root / "val").mkdir(parents=True)
    for number, wnid in enumerate(imagenet_wnids()):
        (root / "train" / wnid).mkdir(parents=True)
        (root / "train" / wnid / "0.JPEG").touch()
        (root / f"val/val_{number}.JPEG").touch()
        rows.append(f"val_{number},{wnid} 1 2 3 4")
    (tmp_path / "LOC_val_solution.csv").write_text("\n".join(rows))
    assert open_dataset(str(tmp_path)).name == "imagenet1k"
    subset = open_dataset("imagenet-subset", data_dir=tmp_path)
    first = [subset.train.class_names[label] for label in (68, 56, 78, 8, 23)]
    assert first == ["n03710193", "n03089624", "n04152593", "n01806567", "n02107574"]
    assert sorted(subset.test.labels) == list(range(100))
    assert not caplog.text  # which also holds the draw to the digest of the published list


def test_the_meta_learning_edition_of_miniimagenet_is_refused(tmp_path):
    root = MINIATURES["miniimagenet"](tmp_path, 2)
    (root / "split/test.csv").write_text("filename,label\nn0999999900000001.jpg,n09999999\n")
    with pytest.raises(FecamError, match="meta-learning"):
        open_dataset(str(root))
