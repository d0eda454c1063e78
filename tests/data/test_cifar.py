import pickle
from pathlib import Path

import numpy as np
import pytest

from fecam_cli.errors import FecamError
from tests.layouts import MINIATURES
from tests.material import open_dataset

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
PLANES = IMAGES.transpose(0, 3, 1, 2).reshape(2, -1)


def python2_batch():
    """What Python 2 wrote: its strings are bytes, and NumPy's core had another name."""

    def string(value):
        return b"T" + len(value).to_bytes(4, "little") + value

    dtype = b"cnumpy\ndtype\n" + string(b"u1") + b"K\0K\1\x87R"
    empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
    array = empty + b"(K\1K\2M\0\x0c\x86" + dtype + b"\x89" + string(PLANES.tobytes()) + b"tb"
    return b"\x80\2}(" + string(b"data") + array + string(b"fine_labels") + b"](K\1K\0eu."


def batch(protocol=4, **changes):
    return pickle.dumps({"data": PLANES, "fine_labels": [1, 0]} | changes, protocol)


def read_with(tmp_path, contents):
    root = MINIATURES["cifar100"](tmp_path, 2)
    (root / "train").write_bytes(contents)
    return open_dataset(str(root)).train


@pytest.mark.parametrize(
    "contents",
    [python2_batch(), batch(2), batch(4), batch(5), batch(fine_labels=np.array([1, 0]))],
    ids=["python2", "2", "4", "5", "array-labels"],
)
def test_pickles_of_every_age_give_the_same_images(tmp_path, contents):
    train = read_with(tmp_path, contents)
    assert np.array_equal(list(train.images_of()), IMAGES)
    assert (train.ids_of(), train.labels.tolist()) == (["0", "1"], [1, 0])


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(FecamError, match="asks to run"):
        read_with(tmp_path, batch(data=Trap()))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "contents",
    [b"", batch()[:999], batch(fine_labels=[0]), batch(fine_labels=[0, 2]), batch(data=PLANES / 2)],
    ids=["empty", "truncated", "few-labels", "large-label", "floats"],
)
def test_a_damaged_pickle_is_named(tmp_path, contents):
    with pytest.raises(FecamError, match="train as a CIFAR file"):
        read_with(tmp_path, contents)
