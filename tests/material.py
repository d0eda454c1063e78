"""Inputs for the tests, and ways to look at what commands leave behind."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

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


def on_each_device(test):
    """Run a test with `device` as "cpu", and as "cuda" where there is one."""
    import torch

    no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
    devices = ["cpu", pytest.param("cuda", marks=no_gpu)]
    return pytest.mark.devices(pytest.mark.parametrize("device", devices)(test))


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
    """Every dataset of an HDF5 file, as bytes, but for the calibration.

    That one is fitted on whichever samples were at hand.
    """
    found = {}

    def note(name, item):
        if isinstance(item, h5py.Dataset) and name != "calibration":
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


class HubAnswerError(OSError):
    """An HTTP error, as the hub's client raises one."""

    __module__ = "httpx"

    def __init__(self, status):
        super().__init__(f"HTTP {status}")
        self.response = SimpleNamespace(status_code=status)


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def pycil_resnet(pool=False):
    """A ResNet-18 with PyCIL's small stem, and the checkpoint that PyCIL would save of it."""
    import torch
    import torchvision
    from torch import nn

    torch.manual_seed(0)
    model = torchvision.models.resnet18()
    stem = [nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU()]
    model.conv1 = nn.Sequential(*stem, *[nn.MaxPool2d(3, 2, 1)] * pool)
    model.bn1 = model.relu = model.maxpool = model.fc = nn.Identity()
    model(torch.randn(4, 3, 32, 32))  # so that its running statistics are not the defaults
    state = under("convnet.", model.eval().state_dict()) | {"fc.weight": torch.ones(5, 512)}
    return model, {"tasks": 0, "model_state_dict": state}


def pycil_log(curves=None, order=(3, 0, 2, 1), **changes):
    """A run as PyCIL logs it. `curves` has each classifier's accuracies."""
    curves = curves or {"CNN": [90.5, 81.25]}
    settings = {"dataset": "cifar224", "init_cls": 2, "increment": 2, "model_name": "simplecil"}
    settings |= {"convnet_type": "resnet18", "seed": 1993} | changes
    lines = [("trainer", f"{name}: {value}") for name, value in settings.items()]
    lines.append(("data_manager", list(order)))
    for task in range(max(map(len, curves.values()))):
        seen = settings["init_cls"] + task * settings["increment"]
        lines.append(("simplecil", f"Learning on {task and seen - settings['increment']}-{seen}"))
        for name, curve in curves.items():
            lines.append(("trainer", f"{name}: {{'total': {curve[task]}}}"))
            lines.append(
                ("trainer", f"{name} top1 curve: [{', '.join(map(str, curve[: task + 1]))}]")
            )
    return "".join(f"2025-03-01 10:00:00,000 [{file}.py] => {text}\n" for file, text in lines)


def compile_latex(tables, preamble=r"\usepackage{graphicx}"):
    """Typeset tables in a plain article, and return the log. With graphicx nothing may overflow."""
    if not shutil.which("pdflatex"):
        unavailable("pdflatex is not installed")
    opening = r"\documentclass{article}\usepackage{booktabs}" + preamble + r"\begin{document}"
    Path("paper.tex").write_text(f"{opening}\n{tables}\n\\end{{document}}\n")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    if "graphicx" in preamble:
        assert "Overfull" not in done.stdout, done.stdout
    return done.stdout


def files_with(folder, *traces):
    """The files of a run that hold any of these texts or bytes."""
    needles = [each.encode() if isinstance(each, str) else each for each in traces]
    return [path for path, data in snapshot(folder).items() if any(n in data for n in needles)]
