"""Inputs for the tests, and ways to look at what commands leave behind."""

import os
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

from fecam_cli.data import catalog
from fecam_cli.settings import Settings

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"


def unavailable(reason):
    """Material from outside may be missing on a laptop, but never in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def open_dataset(name, data_dir=None, download=True, **settings):
    settings = Settings(dataset=name, data_dir=data_dir and str(data_dir), **settings)
    return catalog.open_dataset(settings, download)


def blobs(classes=10, train=30, test=10, width=16, signed=False, seed=0):
    """Overlapping classes with shapes of their own, in shuffled rows, as `fecam import` takes."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(classes, width))
    shapes = rng.normal(size=(classes, width, width)) / width**0.5
    arrays = {}
    for split, count in (("train", train), ("test", test)):
        y = rng.permutation(np.repeat(np.arange(classes), count))
        x = centres[y] + np.einsum("nij,nj->ni", shapes[y], rng.normal(size=(len(y), width)))
        arrays[f"X_{split}"] = (x if signed else np.log1p(np.exp(x))).astype(np.float32)
        arrays[f"y_{split}"] = y
    return arrays


def write_npz(path, **arrays):
    np.savez(path, **arrays)
    return path


def contents(path):
    """Every dataset of an HDF5 file, as bytes."""
    found = {}

    def note(name, item):
        if isinstance(item, h5py.Dataset):
            found[name] = item[...].tobytes()

    with h5py.File(path, locking=False) as file:
        file.visititems(note)
    return found


def stored(path, name):
    with h5py.File(path, locking=False) as file:
        return file[name][...]


def snapshot(folder):
    """The bytes of every file in a run, locks aside."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path): path.read_bytes() for path in files if not path.name.startswith(".lock")}


def flip_a_bit(path, dataset):
    with h5py.File(path, locking=False) as file:
        chunk = file[dataset].id.get_chunk_info(0)
    data = bytearray(Path(path).read_bytes())
    data[chunk.byte_offset + chunk.size // 2] ^= 1
    Path(path).write_bytes(data)


def type_advice(fecam, message):
    """Run the commands that a message quotes."""
    lines = re.findall(r"`fecam ([^`]+)`", message)
    assert lines, message
    for line in lines:
        fecam(line)


def distances(fecam, flags=""):
    fecam(f"evaluate --distances distances.npy {flags}")
    return np.load("distances.npy")
