"""Every writing command, with system calls that refuse what Windows refuses."""

import errno
import fcntl
import os
import shutil
import signal
import stat
from contextlib import suppress
from pathlib import Path

import pytest

from fecam_cli import interrupts, machine
from tests.layouts import write_class_folders
from tests.material import blobs, flip_a_bit, write_npz

pytestmark = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it reads Linux's /proc")


def refuse_if_open(path, folder=None):
    base = Path(f"/proc/self/fd/{folder}") if folder else Path()
    real = (base / path).parent.resolve() / Path(path).name
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if (held := descriptor.readlink()).is_relative_to(real) and held.is_file():
                raise PermissionError(errno.EACCES, "used by another process", str(held))


@pytest.fixture
def windows(monkeypatch):
    real = {name: getattr(os, name) for name in ("open", "fsync", "replace", "unlink")}

    def open_(path, flags, *arguments, **keywords):
        if Path(path).is_dir() and flags & os.O_TMPFILE != os.O_TMPFILE:  # Windows has its own way
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real["open"](path, flags, *arguments, **keywords)

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real["fsync"](descriptor)

    def replace(source, target):
        if Path(target).is_dir():
            raise PermissionError(errno.EACCES, "Access is denied", str(target))
        refuse_if_open(source), refuse_if_open(target)
        real["replace"](source, target)

    def unlink(path, *, dir_fd=None):
        refuse_if_open(path, dir_fd)
        real["unlink"](path, dir_fd=dir_fd)

    def rmtree(path, **_):  # Windows has no descriptors of folders to walk by
        for inner in sorted(Path(path).rglob("*"), reverse=True):
            inner.rmdir() if stat.S_ISDIR(inner.lstat().st_mode) else inner.unlink()
        Path(path).rmdir()

    for name, call in zip(real, (open_, fsync, replace, unlink), strict=True):
        monkeypatch.setattr(os, name, call)
    monkeypatch.setattr(shutil, "rmtree", rmtree)
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.delattr(signal, "SIGUSR1")


@pytest.mark.slow
def test_a_run_lives_its_whole_life(fecam, photos, tiny, windows):
    write_class_folders(Path("spare"), ["gnu", "hen"], 3, seed=1)
    for line in (
        "init --seed 1",
        f"run --dataset photos {tiny} --report",
        "evaluate --distances d.npy --method ncm",
        "add --label gnu spare/gnu",
        "remove --label gnu spare/gnu/000.png",
        "rename gnu yak",
        f"add spare/ {tiny} --run-dir other",
        "combine other",
        "undo",
        "extract --force",
        "fit --force",
        "compare --methods ncm",
        "forget ant",
        "run --backbone test_resnet --epochs 1 --force",
        "undo",
    ):
        fecam(line)
    assert "yak" in fecam("status --json").json["classes"]


@pytest.mark.parametrize("file", ["stats.h5", "features/test.h5"])
def test_a_damaged_file_is_replaced(fecam, imported, windows, file):
    fecam("fit")
    flip_a_bit(imported / file, "header")
    write_npz("other.npz", **blobs(seed=1))
    fecam("import other.npz --force")
    fecam("fit --force")
    assert fecam("evaluate --json").json["dataset"] == "other.npz"


def test_signals_and_cpus_need_nothing_that_windows_lacks(monkeypatch, windows):
    handled = []
    monkeypatch.setattr(signal, "signal", lambda number, _: handled.append(number))
    monkeypatch.setattr(signal, "SIGBREAK", 21, raising=False)
    interrupts.install()
    assert handled == [signal.SIGINT, signal.SIGTERM, 21]
    assert 1 <= machine.cpus() <= os.cpu_count()
