import gc
import json
import logging
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

# Tests run side by side, and oneDNN's threads spin while they wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from hypothesis import settings

from fecam_cli import machine
from fecam_cli.cli.main import execute, log
from fecam_cli.data.builtin import BUILTIN
from tests.layouts import write_class_folders, write_stripes
from tests.material import SHARED, blobs, unavailable, write_npz

machine.keep_freed_memory()  # as the command does
machine.collect_garbage_less_often()
settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Real data, cached graphs and a browser make any test slow. Others have the mark `slow`.
SLOW_FIXTURES = {"shared", "graphs", "browser"}
LIBRARY_HANDLERS = tuple(log.handlers)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Spare the garbage collector the imported libraries, which it would search again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_real_downloads(monkeypatch, tmp_path):
    """Point every data set's download at a missing local file, and the cache at an empty folder."""
    monkeypatch.setenv("FECAM_DATA_DIR", str(tmp_path / "cache" / "fecam"))
    monkeypatch.setenv("FECAM_GRAPH_DIR", "off")  # a graph takes seconds to make
    monkeypatch.delenv("FECAM_RUN_DIR", raising=False)
    for name, known in BUILTIN.items():
        if known.archive and known.archive.url:
            archive = replace(known.archive, url=(tmp_path / "nowhere").as_uri())
            monkeypatch.setitem(BUILTIN, name, replace(known, archive=archive))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        unavailable(f"the reference material is not in {SHARED}")
    return SHARED


@dataclass
class Outcome:
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def fecam(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        capsys.readouterr()
        actual = execute(shlex.split(line))
        outcome = Outcome(*capsys.readouterr())
        assert actual == status, outcome.err
        return outcome

    return run


@pytest.fixture(autouse=True)
def _logging_as_a_library():
    """Take back what the command line has done to the package's logger."""
    yield
    log.handlers, log.propagate = list(LIBRARY_HANDLERS), True
    log.setLevel(logging.NOTSET)


@pytest.fixture
def imported(fecam):
    """A run that holds 10 classes of imported features, which are never negative."""
    write_npz("blobs.npz", **blobs())
    fecam("import blobs.npz")
    return Path("fecam-run")


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    save_file(timm.create_model("test_resnet", zero_init_last=False).state_dict(), path)
    return path


@pytest.fixture(scope="session")
def tiny(tiny_weights):
    """The flags for a small frozen network."""
    return f"--backbone test_resnet --checkpoint {tiny_weights} --img-size 32 --no-amp"


@pytest.fixture
def network(tiny_weights):
    """The same as keywords."""
    return {"backbone": "test_resnet", "checkpoint": str(tiny_weights), "img_size": 32}


@pytest.fixture
def embedded(monkeypatch):
    """Has the fingerprint of each image that goes through a network in torch."""
    from fecam_cli.data.images import fingerprint
    from fecam_cli.features.encoder import Encoder

    seen, begin = [], Encoder.begin

    def noting(encoder, pixels):
        seen.extend(map(fingerprint, pixels))
        return begin(encoder, pixels)

    monkeypatch.setattr(Encoder, "begin", noting)
    return seen


@pytest.fixture
def graphs(monkeypatch, tmp_path_factory):
    """Turns the cache of graphs on. Tests share it, so that each network's is made once."""
    folder = tmp_path_factory.getbasetemp() / "graphs"
    monkeypatch.setenv("FECAM_GRAPH_DIR", str(folder))
    return folder


@pytest.fixture
def photos(tmp_path):
    """One folder of six classes."""
    return write_class_folders(tmp_path / "photos", ["ant", "bee", "cat", "dog", "eel", "fox"], 10)


@pytest.fixture
def stripes(tmp_path):
    """Six classes that a tiny network tells apart only once it is adapted."""
    return write_stripes(tmp_path / "stripes")
