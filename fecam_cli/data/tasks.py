"""How a data set's training samples are cut into tasks."""

import csv
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile, zip_longest
from pathlib import Path

import numpy as np

from fecam_cli.data import shots
from fecam_cli.data.samples import Samples
from fecam_cli.data.text import read_lines, whole_number
from fecam_cli.errors import FecamError, UsageError, some
from fecam_cli.records import Task
from fecam_cli.settings import Settings

LATER_TASKS = 5  # after the base task, by default


def task_sizes(classes: int, first: int | None, increment: int | None) -> list[int]:
    """Return the number of classes in each task. A remainder makes a smaller last task.

    `first` and `increment` are the values of `--init-cls` and `--increment`.
    """
    if first is None:
        first = max(1, classes // 2)
        if increment:  # the largest base task up to half that leaves whole increments
            first = max(0, classes - increment * math.ceil((classes - first) / increment))
    if first > classes:
        raise UsageError(
            f"--init-cls is {first}, but the data has only {classes} classes", "lower it"
        )
    increment = increment or max(1, math.ceil((classes - first) / LATER_TASKS))
    first = first or min(increment, classes)
    return [first] + [min(increment, classes - seen) for seen in range(first, classes, increment)]


def equal_sizes(classes: int, tasks: int) -> list[int]:
    """Return the sizes of tasks that are as equal as they can be. The larger ones come first."""
    if tasks > classes:
        raise UsageError(f"--tasks is {tasks}, but the data has only {classes} classes", "lower it")
    size, larger = divmod(classes, tasks)
    return [size + 1] * larger + [size] * (tasks - larger)


def _entries(line: str, known: set[str]) -> list[str]:
    """Return the class names and numbers on a line of a file that gives an order.

    A `known` name is never cut at its commas or spaces. A number may be written as 2.0e+00.
    """
    cells = [line] if line in known else re.split(r"[,;\t]", line.strip("[]"))
    cells = [cell.strip().strip("\"'") for cell in cells]
    words = [word for cell in cells for word in ([cell] if cell in known else cell.split())]
    return [word if word in known else whole_number(word) for word in words]


def _column_of_names(path: Path, lines: list[str], known: set[str]) -> list[str] | None:
    """Return the column that has each `known` name once, if the lines end in a table with one.

    A table whose other columns may give another order, as "class,position" does, is refused.
    """
    for separator in ",;\t":
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        table = [[cell.strip() for cell in row] for row in rows if "".join(row).strip()]
        above, body = table[: -len(known)], table[-len(known) :]
        columns = [list(column) for column in zip_longest(*body, fillvalue="")]
        named = [column for column in columns if set(column) == known]
        if not named or any(known.intersection(row) for row in above):
            continue
        others = [list(map(whole_number, column)) for column in columns if column is not named[0]]
        numbers = [list(map(int, column)) for column in others if all(map(str.isdecimal, column))]
        if len(named) > 1 or any(column != sorted(column) for column in numbers):
            raise FecamError(
                f"several columns of {path} may give the order",
                "put the rows in the order that you want, and keep only the column of names",
            )
        return named[0]
    return None


def _order_from_file(path: Path, names: list[str], noun: str) -> list[str]:
    """Return `names` in the order of a file that lists them, or their numbers from 0."""
    if not path.is_file():
        raise UsageError(f"--class-order must be shuffled, natural or a file, not '{path}'")
    known, texts = set(names), read_lines(path)
    with suppress(csv.Error):  # then it is no table
        if column := _column_of_names(path, texts, known):
            return column
    lines = (_entries(line, known) for line in texts)
    numbered = {str(number): name for number, name in enumerate(names)}
    meaningful = known | numbered.keys()
    body = dropwhile(meaningful.isdisjoint, lines)  # without any title or heading
    entries = [entry for line in body for entry in line]
    if not known.issuperset(entries):
        entries = [numbered.get(entry, entry) for entry in entries]
    faults = {
        f"names unknown {noun}": [entry for entry in entries if entry not in known],
        "repeats": [entry for entry, count in Counter(entries).items() if count > 1],
        "lacks": sorted(known.difference(entries)),
    }
    for fault, culprits in faults.items():
        if culprits:
            raise FecamError(
                f"{path} {fault} {some(culprits)}",
                f"list each of the {len(names)} {noun} once, by name or by its number from 0",
            )
    return entries


def class_order(names: list[str], order: str, seed: int, noun: str = "classes") -> list[str]:
    """Return `names` in the order that `--class-order` means. Errors call them `noun`."""
    if order == "natural":
        return names
    if order == "shuffled":  # the legacy generator gives the order that the field uses
        return [names[label] for label in np.random.RandomState(seed).permutation(len(names))]
    return _order_from_file(Path(order), names, noun)


def _domain_tasks(train: Samples, settings: Settings) -> list[Task]:
    """Return one task for each domain, with the classes that the domain has."""
    if train.domains is None:
        raise FecamError(
            "--scenario domain needs data with domains",
            "extract <domain>/<class>/ folders with --scenario domain, or import a file that has "
            "domain_train",
        )
    numbers = {train.domain_names[index]: index for index in np.unique(train.domains)}
    order = class_order(
        list(numbers), settings.class_order or "natural", settings.seed_or_default, "domains"
    )
    labels = {name: np.unique(train.labels[train.domains == numbers[name]]) for name in order}
    return [
        Task(classes=[train.class_names[k] for k in labels[name]], domain=name) for name in order
    ]


def _class_tasks(train: Samples, settings: Settings) -> list[Task]:
    """Return tasks that each bring new classes: from `--shot-lists`, or by order and size."""
    if settings.shot_lists:
        owners = [train.class_names[label] for label in train.labels]
        later = shots.listed_tasks(Path(settings.shot_lists), train.ids_of(), owners)
        taken = {name for task in later for name in task.classes}
        base = [name for name in train.by_class if name not in taken]
        if not base:
            raise FecamError(f"the lists in {settings.shot_lists} leave no class for the base task")
        return [Task(classes=base), *later]
    order = settings.class_order or "shuffled"
    names = iter(class_order(list(train.by_class), order, settings.seed_or_default))
    if settings.tasks:
        sizes = equal_sizes(len(train.by_class), settings.tasks)
    else:
        sizes = task_sizes(len(train.by_class), settings.init_cls, settings.increment)
    return [Task(classes=[next(names) for _ in range(size)]) for size in sizes]


def seed_matters(resolved: Settings) -> bool:
    """Return whether another seed would give other tasks."""
    return resolved.class_order == "shuffled" or bool(resolved.shots and not resolved.shot_lists)


def plan_tasks(train: Samples, settings: Settings) -> tuple[list[Task], Settings]:
    """Return the tasks, and the task settings that had an effect, with defaults filled in."""
    seed = settings.seed_or_default
    resolved = settings.only("protocol").over(Settings(seed=seed, scenario="class"))
    resolved = replace(resolved, shots=settings.shots or None)
    if settings.scenario == "domain":
        tasks = _domain_tasks(train, settings)
        resolved = replace(resolved, init_cls=None, increment=None, tasks=None, shot_lists=None)
    elif settings.tasks and not settings.shot_lists:
        tasks = _class_tasks(train, settings)
        resolved = resolved.over(Settings(class_order="shuffled"))
    else:
        tasks = _class_tasks(train, settings)
        increment = None if settings.shot_lists else settings.increment
        if not increment and len(tasks) > 1:
            increment = len(tasks[1].classes)
        order = "natural" if settings.shot_lists else settings.class_order or "shuffled"
        resolved = replace(
            resolved,
            init_cls=len(tasks[0].classes),
            increment=increment,
            tasks=None,
            class_order=order,
        )
    if resolved.shot_lists:
        sizes = [len(ids) for ids in tasks[1].shots.values()]
        resolved = replace(resolved, shots=sizes[0] if settings.shots else None)
    elif settings.shots:
        for index, task in enumerate(tasks[1:], start=1):
            ids = {n: train.ids_of(train.rows(task, n)) for n in task.classes}
            drawn = {n: shots.draw(ids[n], n, settings.shots, seed) for n in task.classes}
            tasks[index] = replace(task, shots=drawn)
    return tasks, resolved
