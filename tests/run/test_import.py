import io
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

from tests.material import blobs, distances, stored, write_npz

DATA = blobs(classes=4)


def poisoned(value):
    x = DATA["X_train"].astype(np.float64)
    x[7, 2] = value
    return x


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X_train": poisoned(np.nan)}, f"row 7 (class '{DATA['y_train'][7]}')"),
        ({"X_train": poisoned(-np.inf)}, "NaN or infinite"),
        ({"X_train": poisoned(1e300)}, "NaN or infinite"),
        ({"X_test": DATA["X_test"][:, :5]}, "width 5"),
        ({"X_test": DATA["X_test"][0]}, "(samples, features)"),
        ({"X_train": DATA["X_train"][:0]}, "at least one"),
        ({"X_train": DATA["X_train"].astype(complex)}, "complex"),
        ({"y_train": DATA["y_train"][1:]}, "one value for each row"),
        ({"y_train": np.eye(4)[DATA["y_train"]]}, "one value for each row"),
        ({"y_train": DATA["y_train"] + 0.5}, "whole numbers"),
        ({"y_train": DATA["y_train"].astype(object)}, "astype(str)"),
        ({"y_train": DATA["y_train"].astype(str)}, "make them alike"),
        ({"class_names": ["a", "b"]}, "2 names"),
        ({"class_names": ["a", "b", "c", "a"]}, "repeats 'a'"),
        ({"y_test": None}, "lacks 'y_test'"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(fecam, tmp_path, changes, message):
    write_npz("bad.npz", **{k: v for k, v in (DATA | changes).items() if v is not None})
    assert message in fecam("import bad.npz", status=1).err
    assert not (tmp_path / "fecam-run").exists()


@pytest.mark.parametrize("content", [b"", b"1,2,3\n", b"PK\x03\x04 and no more"])
def test_a_file_that_is_no_npz_is_refused(fecam, tmp_path, content):
    (tmp_path / "bad.npz").write_bytes(content)
    assert "not an .npz" in fecam("import bad.npz", status=1).err


@pytest.mark.parametrize(
    ("shape", "message"), [((9, 10**6), "limit of 8,192"), ((10**12, 9), "memory")]
)
def test_a_vast_array_is_refused_by_its_header(fecam, shape, message):
    with zipfile.ZipFile("vast.npz", "w") as archive:
        for name in DATA:
            header = io.BytesIO()
            own = shape if name[0] == "X" else shape[:1]
            np.lib.format.write_array_header_1_0(
                header, {"descr": "<f4", "fortran_order": False, "shape": own}
            )
            archive.writestr(f"{name}.npy", header.getvalue())
    assert message in fecam("import vast.npz", status=1).err


@pytest.mark.parametrize(
    "labels",
    [
        [-5, 3, 20, 1000],
        ["ant", "bee", "cat", "égret"],
        [1.0, 2.0, 3.0, 10.0],
        [b"a", b"b", b"c", b"d"],
    ],
)
def test_gappy_and_string_labels_give_the_same_classifier(fecam, labels):
    write_npz("plain.npz", **DATA)
    renamed = {key: np.array(labels)[DATA[key]] for key in ("y_train", "y_test")}
    write_npz("renamed.npz", **DATA | renamed)
    for name in ("plain", "renamed"):
        fecam(f"import {name}.npz --run-dir {name}")
        fecam(f"fit --run-dir {name}")
    assert_allclose(distances(fecam, "--run-dir renamed"), distances(fecam, "--run-dir plain"))


def test_test_classes_absent_from_training_are_left_out_aloud(fecam):
    kept = DATA["y_train"] != 1
    write_npz("x.npz", **DATA | {key: DATA[key][kept] for key in ("X_train", "y_train")})
    fecam("import x.npz")
    fecam("fit")
    outcome = fecam("evaluate --json --distances d.npy")
    assert "10 test samples of classes that were not taught: '1'" in outcome.err
    assert outcome.json["steps"][-1]["test_samples"] == 30
    assert np.load("d.npy").shape == (40, 3)


def test_other_features_replace_a_store_only_by_force(fecam, imported):
    assert "is current" in fecam("import blobs.npz").err
    write_npz("other.npz", **DATA)
    assert "--force" in fecam("import other.npz", status=1).err
    assert "120 training" in fecam("import other.npz --force").err


def save_npy(arrays):
    for name, array in arrays.items():
        np.save(f"saved/{name}.npy", array)


def save_by_other_names(arrays):
    for split in ("train", "test"):
        np.save(f"saved/{split}_features.npy", arrays[f"X_{split}"])
        np.save(f"saved/{split}_labels.npy", arrays[f"y_{split}"])


def save_by_split(wrap):
    def save(arrays):
        for split in ("train", "test"):
            x, y = (torch.from_numpy(arrays[f"{kind}_{split}"]) for kind in "Xy")
            torch.save(wrap(x.requires_grad_(), y), f"saved/{split}.pt")

    return save


SAVERS = {
    "npy": save_npy,
    "npy by other names": save_by_other_names,
    "pt": lambda a: torch.save({k: torch.from_numpy(v) for k, v in a.items()}, "saved/all.pt"),
    "pt of arrays": lambda arrays: torch.save(arrays, "saved/all.pt"),
    "pt by split": save_by_split(lambda x, y: {"features": x, "labels": y.tolist()}),
    "pt of tuples": save_by_split(lambda x, y: (x, y)),
    "safetensors": lambda arrays: save_file(arrays, "saved/all.safetensors"),
}


@pytest.mark.parametrize("form", SAVERS)
def test_features_give_the_same_store_however_they_were_saved(fecam, imported, form):
    Path("saved").mkdir()
    SAVERS[form](blobs())
    files = " ".join(map(str, Path("saved").iterdir()))
    assert "is current" in fecam(f"import {files}").err
    assert "is current" in fecam("import saved").err


def test_a_deleted_store_is_imported_again_from_all_its_files(fecam):
    Path("saved").mkdir()
    save_npy(blobs())
    fecam("import saved")
    first = fecam("run --json").json["last_accuracy"]
    shutil.rmtree("fecam-run/features")
    assert fecam("run --json").json["last_accuracy"] == first


def test_a_validation_split_is_kept_and_other_arrays_are_named(fecam):
    other = blobs(test=3)
    write_npz("a.npz", **blobs(), X_val=other["X_test"], y_val=other["y_test"], ids=np.arange(3))
    notes = fecam("import a.npz").err
    assert "300 training, 30 validation and 100 test samples" in notes
    assert "leaving out 'ids in a.npz'" in notes
    assert (stored("fecam-run/features/val.h5", "features") == other["X_test"]).all()


def test_one_file_of_features_alone_says_what_is_missing(fecam):
    np.save("X_train.npy", np.ones((4, 3)))
    assert "lacks 'y_train', 'X_test', 'y_test'" in fecam("import X_train.npy", status=1).err


@pytest.mark.parametrize(
    ("key", "first"), [("train_image_names", "0"), ("feature_names", "0"), ("classes", "a")]
)
def test_only_names_of_classes_name_the_classes(fecam, key, first):
    arrays = {f"{k[2:]}_{'features' if 'X' in k else 'labels'}": v for k, v in blobs().items()}
    write_npz("a.npz", **arrays, **{key: np.array(list("abcdefghijklmnop"))})
    fecam("import a.npz")
    assert stored("fecam-run/features/train.h5", "class_names")[0].decode() == first
