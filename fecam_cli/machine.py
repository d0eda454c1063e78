"""What this job was given: its CPUs, its place among torchrun's processes, its memory."""

import ctypes
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import TypeVar

from fecam_cli import interrupts

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

CGROUPS = Path("/sys/fs/cgroup")


def _variable(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else default


def rank() -> int:
    return _variable("RANK", 0) if world_size() > 1 else 0


def local_rank() -> int:
    return _variable("LOCAL_RANK", 0)


def local_world_size() -> int:
    return max(1, _variable("LOCAL_WORLD_SIZE", 1))


def world_size() -> int:
    return _variable("WORLD_SIZE", 1) if "LOCAL_RANK" in os.environ else 1


def cpus() -> int:
    """This process's share of the CPUs that its affinity, its container and SLURM allow."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    count = min(count, _variable("SLURM_CPUS_PER_TASK", count))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such cgroup, or a quota of "max"
            quota, period = map(int, " ".join((CGROUPS / f).read_text() for f in files).split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return max(1, count // local_world_size())


def cpu_has(*features: str) -> bool:
    """Whether the CPU has any of these features, as far as the system says."""
    with suppress(OSError):
        return not set(features).isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


def threads() -> int:
    """Threads for arithmetic. torchrun's own OMP_NUM_THREADS=1 is not the user's wish."""
    if world_size() > 1:
        return cpus()
    return max(1, min(cpus(), _variable("OMP_NUM_THREADS", cpus())))


def limit_threads() -> None:
    """Size the pools of the libraries that load later, which would count the node's CPUs."""
    os.environ["OMP_NUM_THREADS"] = str(threads())


def keep_freed_memory() -> None:
    """Stop glibc from returning each large array to the system, only to fault it in again."""
    trim_threshold, mmap_threshold = -1, -3
    with suppress(AttributeError, OSError, TypeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 1 << 30)


def in_threads(
    function: Callable[[Item], Outcome], items: Iterable[Item], workers: int, ahead: int = 0
) -> Iterator[Outcome]:
    """Like `map`, but working a bounded number of items ahead of the reader."""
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


def one_behind(jobs: Iterable[Callable[[], Outcome]]) -> Iterator[Outcome]:
    """The outcome of each job, asked for once the next has begun, or has failed to."""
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


def as_they_come(items: Iterable[Item], most: int) -> Iterator[list[Item]]:
    """Groups of up to `most` items of a slow source. An item never waits for a later one."""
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
    while isinstance(found := waiting.get(), tuple):
        group += found
        if len(group) == most or waiting.empty():
            yield group
            group = []
    if group:
        yield group
    if found:
        raise found
