"""Timing commands and functions, and reporting each figure against its target."""

import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_missed: list[str] = []


@dataclass(frozen=True)
class Timed:
    seconds: float
    peak_bytes: int
    out: str
    notes: list[tuple[float, str]]  # each line of standard error, and when it came

    @property
    def json(self) -> Any:
        return json.loads(self.out)

    def when(self, text: str) -> float:
        return next(moment for moment, line in self.notes if text in line)


# The peak that the system reports for a child starts from its parent's size, so it reads its own.
_LAUNCHER = """
import atexit, pathlib, re, runpy, sys
if (status := pathlib.Path("/proc/self/status")).exists():
    atexit.register(lambda: print(re.search("VmHWM.*", status.read_text())[0], file=sys.stderr))
runpy.run_module("fecam_cli", run_name="__main__")
"""


def fecam(line: str, run: Path) -> Timed:
    """One command, as a whole process."""
    command = [sys.executable, "-c", _LAUNCHER, *shlex.split(line), "--run-dir", os.fspath(run)]
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as out:
        with subprocess.Popen(command, stdout=out, stderr=subprocess.PIPE, text=True) as process:
            notes = [(time.perf_counter() - began, note) for note in process.stderr or ()]
        seconds = time.perf_counter() - began
        if process.returncode:
            raise RuntimeError(f"fecam {line} failed: {''.join(note for _, note in notes)}")
        peaks = [1024 * int(note.split()[1]) for _, note in notes if note.startswith("VmHWM")]
        out.seek(0)
        return Timed(seconds, max(peaks, default=0), out.read(), notes)


def seconds_to_stop(line: str, run: Path, after: str) -> float:
    """From a SIGTERM, sent some seconds after the command says `after`, to its exit."""
    command = [sys.executable, "-m", "fecam_cli", *shlex.split(line), "--run-dir", os.fspath(run)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(note for note in process.stderr or () if after in note)
        time.sleep(4)
        process.terminate()
        began = time.perf_counter()
        process.communicate()
    assert process.returncode == 143
    return time.perf_counter() - began


def best_of(repeats: int, work: Callable[[], object], reset: Callable[[], object] = list) -> float:
    times = []
    for _ in range(repeats):
        reset()
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def gemm_rate(dtype: type) -> float:
    """The flops per second of NumPy's product of two large matrices."""
    matrix = np.random.default_rng(0).random((4096, 4096)).astype(dtype)
    other, out = matrix.copy(), np.empty_like(matrix)
    return 2 * 4096**3 / best_of(4, lambda: np.matmul(matrix, other, out=out))


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Run a peer in a fresh process, free of our tuning and of our thread pools."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def note(text: str) -> None:
    print(f"    {text}", flush=True)


def check(
    name: str, value: float, *, least: float | None = None, most: float | None = None
) -> None:
    holds = (least is None or value >= least) and (most is None or value <= most)
    target = f"at least {least:g}" if least is not None else f"at most {most:g}"
    print(f"  {name}: {value:.3g} ({target}: {'holds' if holds else 'MISSED'})", flush=True)
    if not holds:
        _missed.append(name)


def finish() -> None:
    """Exit with status 1 if a target was missed."""
    sys.exit(f"\nMissed: {'; '.join(_missed)}" if _missed else 0)
