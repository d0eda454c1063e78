import errno
import fcntl
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from fecam_cli.cli.main import execute
from fecam_cli.records import Preprocessing, Task
from fecam_cli.store import checkpoint, features
from fecam_cli.store.files import DamagedFileError
from tests.material import blobs, distances, snapshot, write_npz

READERS = {
    "stats.h5": "evaluate",
    "features/test.h5": "evaluate",
    "features/train.h5": "compare --methods ncm",
}


@pytest.fixture
def fitted(fecam, imported):
    fecam("run")
    return imported


def someone_elses(path):
    with h5py.File(path, "w") as file:
        file["features"] = [1, 2, 3]


def from_the_future(path):
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 99


DAMAGE = {
    "empty": (lambda path: path.write_bytes(b""), "damaged"),
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged"),
    "foreign": (someone_elses, "not fecam's"),
    "newer": (from_the_future, "upgrade fecam"),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("kind", DAMAGE)
def test_an_unusable_file_gives_one_message_and_results_stay(fecam, fitted, name, kind):
    spoil, message = DAMAGE[kind]
    spoil(fitted / name)
    before = snapshot(fitted)
    (line,) = fecam(READERS[name], status=1).err.splitlines()
    assert message in line
    assert name in line
    assert snapshot(fitted) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stats.h5", "features/test.h5"])
def test_a_flipped_bit_is_caught_or_harmless(fecam, fitted, name):
    expected, path = distances(fecam), fitted / name
    original, caught = path.read_bytes(), 0
    for place in np.random.default_rng(0).integers(len(original), size=60):
        spoiled = bytearray(original)
        spoiled[place] ^= 1 << place % 8
        path.write_bytes(spoiled)
        if execute(["evaluate", "--distances", "again.npy"]) == 1:
            caught += 1
        else:
            assert np.array_equal(np.load("again.npy"), expected)
    assert caught > 10


def test_force_replaces_a_damaged_file_but_not_a_newer_one(fecam, fitted):
    (fitted / "stats.h5").write_bytes(b"torn")
    assert fecam("status --json").json["next"] == "fecam fit --force"
    fecam("fit --force")
    from_the_future(fitted / "stats.h5")
    assert "upgrade fecam" in fecam("fit --force", status=1).err


def test_a_checkpoint_keeps_transposed_arrays_and_notices_any_flipped_bit(tmp_path):
    path, matrix = tmp_path / "backbone.safetensors", np.arange(9.0).reshape(3, 3).T
    header = checkpoint.CheckpointHeader(
        given={},
        settings={},
        dataset="x",
        samples="",
        trained_on=Task(classes=["a"]),
        preprocessing=Preprocessing(size=8, resize=8),
    )
    path.write_bytes(checkpoint.encode_checkpoint(header, {"matrix": matrix}))
    assert np.array_equal(checkpoint.read_checkpoint(path)[1]["matrix"], matrix)
    original = path.read_bytes()
    for place in range(len(original)):
        path.write_bytes(original[:place] + bytes([original[place] ^ 1]) + original[place + 1 :])
        with pytest.raises(DamagedFileError):
            checkpoint.read_checkpoint(path)


def test_a_store_caught_between_its_two_renames_reads_as_the_new_one(fecam, imported):
    fecam(f"import {write_npz('new.npz', **blobs(classes=3))} --run-dir new")
    shutil.copytree("new/features", imported / "features" / features.NEXT)
    (imported / "features" / features.NEXT / "test.h5").replace(imported / "features/test.h5")
    assert fecam("run --json").json["steps"][-1]["classes"] == 3


@pytest.mark.parametrize("number", [37, 38, 524])
def test_a_file_system_without_locks_works(fecam, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    fecam(f"import {write_npz('x.npz', **blobs())}")
    assert fecam("run --json").json["last_accuracy"] > 80


def test_hdf5s_own_locks_are_not_used(fecam, fitted):
    with (fitted / "stats.h5").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # HDF5 would fail here as it does on NFS without locks
        assert fecam("evaluate --json").json["last_accuracy"] > 80


def test_a_failed_rename_leaves_no_leftovers(fecam, fitted, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EDQUOT, "quota")

    before = snapshot(fitted)
    monkeypatch.setattr(Path, "replace", refuse)
    assert "quota" in fecam("fit --force --gamma1 5", status=1).err
    assert snapshot(fitted) == before


def test_files_follow_the_umask(fecam, photos):
    usual = os.umask(0o002)
    try:
        fecam("init --dataset photos --backbone test_resnet --epochs 1 --no-amp")
        fecam("run --report")
    finally:
        os.umask(usual)
    modes = {path.stat().st_mode & 0o777 for path in Path("fecam-run").rglob("*")}
    assert modes == {0o664, 0o775}


def test_fit_does_not_build_on_a_damaged_task(fecam, imported):
    fecam("fit --task 1")
    with h5py.File(imported / "stats.h5") as file:
        place = file["moments/0/0"].id.get_chunk_info(0).byte_offset
    with (imported / "stats.h5").open("r+b") as file:
        file.seek(place)
        file.write(b"torn")
    assert "fails a checksum" in fecam("fit", status=1).err
