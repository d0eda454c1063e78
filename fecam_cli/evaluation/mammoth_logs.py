"""The runs in Mammoth's `logs.pyd`, as its `utils/loggers.py` writes them.

A run is one printed dict, with its settings and every evaluation. Those are numbered as they came,
and not by task: `--eval_epochs` adds some within each task, `--eval_future` one after it, and
`--validation` one at the end. The Task-IL figures go to a like file in the folder `task-il`.
"""

import ast
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, groupby, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from fecam_cli.evaluation.metrics import unscored_step
from fecam_cli.report.results import Step

log = logging.getLogger(__name__)


class Record(NamedTuple):
    method: str
    label: str
    steps: list[Step]
    values: dict[str, Any]


class _Evaluation(NamedTuple):
    accuracy: float
    per_task: list[float]  # empty unless the run is Class-IL


def _literals(record: str) -> dict[str, Any] | None:
    """Return the strings and numbers in a printed dict, without running anything in it."""
    try:
        tree = ast.parse(record, mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        return None
    if not isinstance(tree, ast.Dict):
        return None
    values = {}
    for key, node in zip(tree.keys, tree.values, strict=True):
        if isinstance(node, ast.Call) and node.args:  # such as np.float64(90.5)
            node = node.args[0]
        with suppress(ValueError, TypeError):
            value = ast.literal_eval(node)
            if isinstance(value, str | int | float):
                values[str(getattr(key, "value", ""))] = value
    return values


def _evaluations(values: dict[str, Any]) -> list[_Evaluation]:
    found = []
    for number in takewhile(lambda n: f"accmean_task{n}" in values, count(1)):
        keys = takewhile(values.__contains__, (f"accuracy_{k}_task{number}" for k in count(1)))
        per_task = [float(values[key]) for key in keys]
        found.append(_Evaluation(float(values[f"accmean_task{number}"]), per_task))
    return found


def _by_task(values: dict[str, Any]) -> list[list[_Evaluation]]:
    """Return the evaluations of each task. It raises `ValueError` if they cannot be told apart."""
    found, every = _evaluations(values), values.get("eval_epochs")
    in_a_task = 1 + (int(values.get("n_epochs", 1)) - 1) // int(every) if every else 1
    if values.get("eval_future"):
        found = [each for index, each in enumerate(found) if index % (in_a_task + 1) < in_a_task]
    if all(each.per_task for each in found):
        return [list(same) for _, same in groupby(found, lambda each: len(each.per_task))]
    if len(found) % in_a_task:
        raise ValueError
    return [found[start : start + in_a_task] for start in range(0, len(found), in_a_task)]


def _record(values: dict[str, Any], path: Path) -> Record:
    tasks, method = _by_task(values), str(values.get("model", path.stem))
    if len(tasks) > 1 and len(tasks[-1]) > len(tasks[-2]):
        log.warning(
            "'%s' in %s used validation images, and test images only after its last task",
            *(method, path),
        )
    steps = []
    for task, (*_, last) in enumerate(tasks):
        per_task = [*last.per_task, *[None] * (task + 1)][: task + 1]
        steps.append(unscored_step(task, 0, accuracy=last.accuracy, per_task=per_task))
    is_task_il = "task-il" in path.absolute().parts[-4:-1]
    kind = "task-il" if is_task_il else values.get("result_type", "class-il")
    return Record(method, method if kind == "class-il" else f"{method} ({kind})", steps, values)


def records(text: str, path: Path) -> Iterator[Record]:
    """Yield the runs in the log at `path`, and name each that cannot be read."""
    # A record goes on in indented lines, where it holds an array such as the class order.
    for found in re.finditer(r"^\{'.*(?:\n[ \t].*)*", text, re.MULTILINE):
        values = _literals(found[0].rstrip())
        try:
            record = _record(values, path) if values else None
        except ValueError:
            record = None
        if record and record.steps:
            yield record
        elif "accmean_task" in found[0] or path.suffix == ".pyd":
            line = text.count("\n", 0, found.start()) + 1
            log.warning("leaving out the run in line %d of %s, which cannot be read", line, path)
