import os

from fecam_cli.data.catalog import open_dataset
from fecam_cli.data.stamps import stamps
from tests.layouts import MINIATURES, write_class_folders


def test_only_the_stamps_of_changed_files_change(tmp_path):
    split = open_dataset(str(write_class_folders(tmp_path, ["a"], 5))).train
    before = stamps(split)
    os.utime(split.images[0], (1, 1))
    split.images[1].unlink()
    assert (stamps(split) != before).tolist() == [True, True, False, False]
    assert stamps(split)[1] == 0


def test_the_stamp_of_an_array_follows_its_pixels(tmp_path):
    split = open_dataset(str(MINIATURES["cifar100"](tmp_path, 1))).test
    before = stamps(split)
    split.images[1, 5, 5, 0] ^= 1
    assert (stamps(split) != before).tolist() == [False, True]
