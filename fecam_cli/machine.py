"""What this job was given: its CPUs, its place among torchrun's processes, its memory."""

import ctypes
import gc
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import TypeVar

from fecam_cli import interrupts

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

CGROUPS = Path("/sys/fs/cgroup")


def _number_from_environment(name: str, default: int) -> int:
    """Return the whole number in an environment variable, or `default` if it has none."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else default


def rank() -> int:
    """Return this process's number among all of torchrun's; 0 without torchrun."""
    return _number_from_environment("RANK", 0) if world_size() > 1 else 0


def local_rank() -> int:
    """Return this process's number among torchrun's on this node."""
    return _number_from_environment("LOCAL_RANK", 0)


def local_world_size() -> int:
    """Return how many processes torchrun has started on this node."""
    return max(1, _number_from_environment("LOCAL_WORLD_SIZE", 1))


def world_size() -> int:
    """Return how many processes torchrun has started in all; 1 without torchrun."""
    return _number_from_environment("WORLD_SIZE", 1) if "LOCAL_RANK" in os.environ else 1


def cpus() -> int:
    """Return this process's share of the CPUs that its affinity, container and SLURM allow."""
    count = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = len(os.sched_getaffinity(0))
    count = min(count, _number_from_environment("SLURM_CPUS_PER_TASK", count))
    count = min(count, _cpu_quota(CGROUPS) or count)
    return max(1, count // local_world_size())


@cache
def _cpu_quota(cgroups: Path) -> int | None:
    """Return how many CPUs' worth of time this process's container has, if that is limited."""
    # Version 2 of cgroups has the quota and the period in one file, and version 1 in two.
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such cgroup, or a quota of "max"
            text = " ".join((cgroups / file).read_text() for file in files)
            quota, period = map(int, text.split())
            if quota > 0:
                return math.ceil(quota / period)
    return None


def cpu_has(*features: str) -> bool:
    """Return whether the CPU has any of these features, as far as the system says."""
    with suppress(OSError):
        return not set(features).isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


def threads() -> int:
    """Return how many threads to use for arithmetic."""
    if world_size() > 1:  # torchrun's own OMP_NUM_THREADS=1 is not the user's wish
        return cpus()
    return max(1, min(cpus(), _number_from_environment("OMP_NUM_THREADS", cpus())))


def limit_threads() -> None:
    """Size the pools of the libraries that load later, which would count the node's CPUs."""
    os.environ["OMP_NUM_THREADS"] = str(threads())


def keep_freed_memory() -> None:
    """Stop glibc from returning each large array to the system, only to fault it in again."""
    trim_threshold, mmap_threshold = -1, -3  # the numbers of these options in malloc.h
    with suppress(AttributeError, OSError, TypeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 1 << 30)


def collect_garbage_less_often() -> None:
    """Spare the searches for cycles that take a tenth of importing torch, and more of an export."""
    gc.set_threshold(30_000)


def in_threads(
    function: Callable[[Item], Outcome], items: Iterable[Item], workers: int, ahead: int = 0
) -> Iterator[Outcome]:
    """Yield `function` of each item in order, computed on `workers` threads, or here if 0.

    The threads work `ahead` items ahead of the reader, or two each if that is more.
    """
    if workers == 0:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(workers)
    waiting: deque[Future[Outcome]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > max(ahead, 2 * workers):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=interrupts.received() is None, cancel_futures=True)


def pipelined(jobs: Iterable[Callable[[], Outcome]]) -> Iterator[Outcome]:
    """Yield the outcome of each job, but wait for it only once the next job has begun.

    Taking a job from `jobs` begins it, and calling it waits for its outcome. If a job fails to
    begin, the outcome of the one before is still yielded.
    """
    stream = iter(jobs)
    waiting = next(stream, None)
    while waiting:
        try:
            following = next(stream, None)
        except Exception:
            yield waiting()
            raise
        yield waiting()
        waiting = following


def batches_as_ready(items: Iterable[Item], most: int) -> Iterator[list[Item]]:
    """Yield the items of a slow source in groups of up to `most`, never waiting to fill one."""
    # Items are wrapped in tuples, to tell them from the end (None) and from an error.
    waiting: Queue[tuple[Item] | Exception | None] = Queue(2 * most)

    def read() -> None:
        try:
            for item in items:
                waiting.put((item,))
            waiting.put(None)
        except Exception as error:
            waiting.put(error)

    Thread(target=read, daemon=True).start()
    group: list[Item] = []
    while True:
        message = waiting.get()
        if not isinstance(message, tuple):
            break
        group.append(message[0])
        if len(group) == most or waiting.empty():
            yield group
            group = []
    if group:
        yield group
    if message is not None:
        raise message
