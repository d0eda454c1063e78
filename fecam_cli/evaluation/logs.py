"""Results from other tools' logs: PyCIL and its kin (LAMDA-PILOT, APER, FeCAM), and Mammoth."""

import ast
import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, count, takewhile
from typing import Any

from fecam_cli.data.tasks import task_sizes
from fecam_cli.evaluation.metrics import headline, unscored_step
from fecam_cli.report.results import Result, Step

log = logging.getLogger(__name__)

LINE = re.compile(r"\[(\w+)\.py\] => (.*)")
SETTING = re.compile(r"(\w+): (?!\{'total')(.*)")
LEARNING = re.compile(r"Learning on (\d+)-(\d+)")
CURVE = re.compile(r"(.+?) top([15]) curve: \[(.*)\]")
# Mammoth's results, and what it notes of the job, which it logs among its settings.
MEASURED = re.compile(
    r"acc(mean|uracy_\d+)_task\d+|forgetting|\w+_transfer|conf_.*|.*(_usage|_ram|[cg]pu).*"
)

Scores = list[float | None]


def _numbers(text: str) -> Scores:
    """The numbers in a printed list, which NumPy 2 writes as np.float64(90.5)."""
    values = (float(re.sub(r"[\w.]+\(|\)", "", cell)) for cell in text.split(",") if cell.strip())
    return [value if math.isfinite(value) else None for value in values]


def _result(method: str, label: str, steps: Sequence[Step], settings: dict[str, Any]) -> Result:
    seed = re.fullmatch(r"\[?(\d+)\]?", str(settings.get("seed")))
    backbones = (settings.get(key) for key in ("convnet_type", "backbone_type", "backbone"))
    return Result(
        method=method,
        label=label,
        steps=list(steps),
        seed=int(seed[1]) if seed else None,
        dataset=str(settings.get("dataset", "")),
        backbone=str(next(filter(None, backbones), "")),
        settings={key: value for key, value in settings.items() if not MEASURED.fullmatch(key)},
        **headline(steps),
    )


@dataclass
class _Run:
    """What a PyCIL log has said of one run so far."""

    settings: dict[str, str] = field(default_factory=dict)
    order: list[int] = field(default_factory=list)
    classes: list[int] = field(default_factory=list)  # after each task that was begun
    curves: dict[tuple[str, str], Scores] = field(default_factory=dict)  # by classifier and top-k

    def take(self, origin: str, text: str) -> None:
        if found := LEARNING.match(text):
            self.classes.append(int(found[2]))
        elif found := CURVE.fullmatch(text):
            scores = _numbers(found[3])  # a classifier may have none for the first tasks
            self.curves[found[1], found[2]] = [*[None] * (len(self.classes) - len(scores)), *scores]
        elif origin == "data_manager" and re.fullmatch(r"\[.*\]", text):
            self.order = [int(label or 0) for label in _numbers(text[1:-1])]
        elif origin == "trainer" and not self.curves and (found := SETTING.fullmatch(text)):
            self.settings[found[1]] = found[2]

    def planned(self) -> list[int]:
        """The number of classes after each task of the whole run; none if the log does not say."""
        with suppress(KeyError, ValueError):  # also if the log has no class order
            first, increment = (int(self.settings[key]) for key in ("init_cls", "increment"))
            return list(accumulate(task_sizes(len(self.order), first, increment)))
        return []

    def results(self, name: str) -> Iterator[Result]:
        method, planned = self.settings.get("model_name", name), self.planned()
        # A run that was resumed has no curve for the tasks before.
        skipped = planned.index(self.classes[0]) if set(self.classes[:1]) & set(planned) else 0
        begun = planned[:skipped] + self.classes
        gap: Scores = [None] * skipped
        curves = {k: s if len(s) > len(self.classes) else gap + s for k, s in self.curves.items()}
        for (classifier, top), scores in curves.items():
            if top != "1" or all(score is None for score in scores):
                continue
            classes = [*begun, *planned[len(begun) :], *[0] * len(scores)]
            top5 = [*curves.get((classifier, "5"), []), *[None] * len(scores)]
            steps = [
                unscored_step(k, classes[k], accuracy=a, top5=top5[k]) for k, a in enumerate(scores)
            ]
            result = _result(method, f"{method} ({classifier})", steps, self.settings)
            pending = sum(each > classes[len(scores) - 1] for each in planned) if planned else None
            yield replace(result, class_order=self.order, pending_tasks=pending)


def _pycil(text: str, name: str) -> list[Result]:
    runs = [_Run()]
    for origin, said in (found.groups() for found in LINE.finditer(text)):
        run, setting = runs[-1], origin == "trainer" and SETTING.fullmatch(said := said.strip())
        if setting and setting[1] in run.settings:  # runs are appended to one file
            runs.append(_Run())
        elif said.startswith("Learning on 0-") and run.classes:
            runs.append(_Run(dict(run.settings), run.order))
        with suppress(ValueError):  # a line that is cut short, or that only looks like ours
            runs[-1].take(origin, said.strip())
    if (empty := sum(not run.curves for run in runs)) < len(runs) and empty:
        log.warning("%s also has %d of its runs that ended before any result", name, empty)
    return [result for run in runs for result in run.results(name)]


def _literals(line: str) -> dict[str, Any]:
    """The plain values in a printed dict. Nothing in it is run."""
    values = {}
    with suppress(SyntaxError, ValueError, RecursionError):
        if not isinstance(tree := ast.parse(line, mode="eval").body, ast.Dict):
            return {}
        for key, node in zip(tree.keys, tree.values, strict=True):
            plain = node.args[0] if isinstance(node, ast.Call) and node.args else node
            with suppress(ValueError, TypeError):
                if isinstance(value := ast.literal_eval(plain), str | int | float):
                    values[str(getattr(key, "value", ""))] = value
    return values


def _mammoth(text: str, name: str) -> Iterator[Result]:
    for values in (_literals(line) for line in text.splitlines() if line.startswith("{")):
        tasks = takewhile(lambda task: f"accmean_task{task}" in values, count(1))  # noqa: B023
        steps = [
            unscored_step(
                task - 1,
                0,
                accuracy=float(values[f"accmean_task{task}"]),
                per_task=[values.get(f"accuracy_{k}_task{task}") for k in range(1, task + 1)],
            )
            for task in tasks
        ]
        if steps:
            method, kind = str(values.get("model", name)), values.get("result_type", "class-il")
            yield _result(
                method, method if kind == "class-il" else f"{method} ({kind})", steps, values
            )


def read_log(text: str, name: str) -> list[Result]:
    """A result for each classifier of each run. `name` stands in for a method that is not named."""
    return _pycil(text, name) or list(_mammoth(text, name))
