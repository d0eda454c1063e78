"""The training samples of few-shot tasks: drawn by seed, or named in the field's lists."""

import re
import zlib
from collections import defaultdict
from pathlib import Path
from typing import TypeVar

import numpy as np

from fecam_cli.data.text import read_lines
from fecam_cli.errors import FecamError, some
from fecam_cli.records import Task

Id = TypeVar("Id")


def draw(ids: list[Id], name: str, count: int, seed: int) -> list[Id]:
    """Draw `count` of the samples of the class `name`, whatever other classes there are."""
    order = np.random.default_rng([seed, zlib.crc32(name.encode())]).permutation(len(ids))
    return [ids[row] for row in sorted(order[:count])]


def _list_files(folder: Path) -> list[Path]:
    """Return session_2.txt onwards. Session 1 is the base task, which takes all its samples."""
    numbered = {}
    for file in folder.glob("session_*.txt"):
        if match := re.fullmatch(r"session_(\d+)", file.stem):
            numbered[int(match[1])] = file
    wanted = range(2, max([2, *numbered]) + 1)
    if missing := [f"session_{number}.txt" for number in wanted if number not in numbered]:
        raise FecamError(
            f"{folder} lacks {some(missing)}",
            "--shot-lists takes the folder that holds session_2.txt, session_3.txt and so on, "
            "such as index_list/cifar100",
        )
    return [numbered[number] for number in wanted]


def listed_tasks(folder: Path, ids: list[str], owners: list[str]) -> list[Task]:
    """Return the few-shot tasks that a folder's lists name. `owners` is each sample's class.

    A line is a row number or a path. Paths are matched by file name, since the lists' folders
    differ from those on disk, and then by the folder above where that is not enough.
    """
    by_file_name = defaultdict(list)
    for row, sample in enumerate(ids):
        by_file_name[sample.rpartition("/")[2]].append(row)

    tasks, taken = [], set[str]()
    for file in _list_files(folder):
        shots = defaultdict(list)
        for line in dict.fromkeys(read_lines(file)):
            parts = line.strip('"').replace("\\", "/").split("/")
            rows = by_file_name[parts[-1]]
            if len(rows) > 1:
                rows = [row for row in rows if ids[row].split("/")[-2:] == parts[-2:]]
            if len(rows) != 1:
                raise FecamError(
                    f"{file} names '{line}', which is not one of the training samples",
                    "check that the lists belong to this data set, or draw with --shots instead",
                )
            shots[owners[rows[0]]].append(ids[rows[0]])
        if not shots:
            raise FecamError(f"{file} is empty", "list one training sample on each line")
        if len({len(samples) for samples in shots.values()}) != 1 or taken.intersection(shots):
            raise FecamError(
                f"{file} does not give equally many samples of new classes. Lists of row numbers "
                "need the data set's official row order",
                "use its official files, or --shots",
            )
        taken.update(shots)
        tasks.append(Task(classes=list(shots), shots=dict(shots)))
    return tasks
