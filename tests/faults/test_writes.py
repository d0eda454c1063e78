"""Each writing command, failed at each of its renames, links, removals and syncs in turn."""

import errno
import io
import itertools
import os
import shlex
import shutil
from contextlib import redirect_stderr
from pathlib import Path

import pytest

from fecam_cli.cli.main import execute
from fecam_cli.store.checkpoint import read_checkpoint
from tests.graphs import write_graph
from tests.layouts import write_class_folders
from tests.material import blobs, snapshot, write_npz

pytestmark = pytest.mark.slow

CALLS = ("rename", "replace", "link", "unlink", "rmdir", "fsync")
RUN, START = Path("fecam-run"), Path("start")
TRAIN = "train-base --dataset photos --backbone test_resnet --no-amp"
# Commands run hundreds of times here, and what they write does not depend on the network.
NETWORK = "--backbone net.onnx --img-size 32 --pixel-norm bytes"
FITTED = [f"extract --dataset photos {NETWORK}", "fit", "evaluate"]
ADDED = [*FITTED, "add --label gnu spare/gnu"]
SCENES = {  # what comes before, and then the command that is failed
    "init": ["init --seed 1", "init --seed 2 --force"],
    "import": ["import a.npz", "import b.npz --force"],
    "train-base": [f"{TRAIN} --epochs 1", f"{TRAIN} --epochs 1 --lr 0.01 --force"],
    "extract": [*ADDED, "extract --img-size 16 --force"],
    "fit": [*ADDED, "fit --tukey off --force"],
    "evaluate": [*FITTED, "evaluate --method ncm"],
    "compare": [*FITTED, "compare --methods ncm", "compare --methods lda"],
    "add": [*ADDED, "add --label hen spare/hen"],
    "forget": [*ADDED, "forget ant"],
    "undo": [*ADDED, "add --label hen spare/hen", "undo"],
}


class Crash(BaseException):
    """The process is gone: from here on, nothing that it does reaches the disk."""


def failing(monkeypatch, line, at, crash):
    """Run a line whose `at`-th call fails, and every later one. Says whether it came to that."""
    counter, reached = itertools.count(), []

    def wrap(real):
        def call(*arguments, **keywords):
            if next(counter) < at:
                return real(*arguments, **keywords)
            reached.append(real)
            raise Crash if crash else OSError(errno.ENOSPC, "No space left on device")

        return call

    with monkeypatch.context() as patch, redirect_stderr(io.StringIO()) as err:
        for name in CALLS:
            patch.setattr(os, name, wrap(getattr(os, name)))
        try:
            status = execute(shlex.split(line))
        except Crash:
            status = None
    return bool(reached), status, err.getvalue()


def content(path, data):
    if path.endswith(".safetensors"):  # whose metadata comes in any order
        return read_checkpoint(Path(path))[0]
    return b"".join(line for line in data.splitlines() if b'"seconds"' not in line)


def finished_files():
    """What the run holds, less leftovers, the times in a comparison, and what serves to resume."""
    return {
        path: content(path, data)
        for path, data in snapshot(RUN).items()
        if "/." not in path and "training" not in path and "compare-rows" not in path
    }


def restart():
    shutil.rmtree(RUN)
    shutil.copytree(START, RUN)


@pytest.mark.parametrize("crash", [True, False], ids=["crash", "full disk"])
@pytest.mark.parametrize("scene", SCENES)
def test_a_failed_command_leaves_the_old_run_or_the_new(fecam, monkeypatch, scene, crash):
    write_graph(["n", 3, "h", "w"])
    write_class_folders(Path("photos"), ["ant", "bee", "cat", "dog"], 5)
    write_class_folders(Path("spare"), ["gnu", "hen"], 3, seed=1)
    write_npz("a.npz", **blobs())
    write_npz("b.npz", **blobs(seed=1))
    *before, line = SCENES[scene]
    for each in before:
        fecam(each)
    shutil.copytree(RUN, START)
    old = finished_files()
    fecam(line)
    new, outcomes = finished_files(), []
    assert new != old

    for at in itertools.count():
        restart()
        reached, status, err = failing(monkeypatch, line, at, crash)
        if not reached:
            break
        fecam("status")
        found = finished_files()
        assert found in (old, new), f"call {at}"
        if scene == "compare":  # its row is kept before its results, and must be whole or absent
            table = fecam("table --json")
            assert (len(table.json) in (2, 3), table.err.count("damaged")) == (True, 0)
        outcomes.append(found == new)
        if status == 0:
            assert found == new
        elif not crash:
            assert "No space left on device" in err
            assert ("change is made" if found == new else "changed nothing") in err, f"call {at}"
        if found == old:
            fecam(line)
            assert finished_files() == new
            assert not [*RUN.rglob("*.fecam-tmp"), *RUN.rglob(".next")]
    assert outcomes == sorted(outcomes)  # there is one moment at which the change is made
    assert set(outcomes) == {False, True}
