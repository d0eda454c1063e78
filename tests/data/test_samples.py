import os

import numpy as np

from fecam_cli.data.samples import file_signature
from tests.layouts import MINIATURES, write_class_folders
from tests.material import open_dataset


def signatures(split):
    return np.array([file_signature(image) for image in split.images], np.uint64)


def test_only_the_signatures_of_changed_files_change(tmp_path):
    split = open_dataset(str(write_class_folders(tmp_path, ["a"], 5))).train
    before = signatures(split)
    os.utime(split.images[0], (1, 1))
    split.images[1].unlink()
    assert (signatures(split) != before).tolist() == [True, True, False, False]
    assert signatures(split)[1] == 0


def test_the_signature_of_an_array_follows_its_pixels(tmp_path):
    split = open_dataset(str(MINIATURES["cifar100"](tmp_path, 1))).test
    before = signatures(split)
    split.images[1][5, 5, 0] ^= 1
    assert (signatures(split) != before).tolist() == [False, True]
