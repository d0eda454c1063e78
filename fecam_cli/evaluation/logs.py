"""Results from other tools' logs: PyCIL and its kin (LAMDA-PILOT, APER, FeCAM), and Mammoth."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from fecam_cli.data.tasks import task_sizes
from fecam_cli.evaluation import mammoth_logs
from fecam_cli.evaluation.metrics import headline, unscored_step
from fecam_cli.report.results import Result, Step

log = logging.getLogger(__name__)

LINE = re.compile(r"(?:.*?\[(\w+)\.py\] => )?(.*)")  # people paste lines without the prefix
SETTING = re.compile(r"(\w+): (?!\{'total')(.*)")
LEARNING = re.compile(r"Learning on (\d+)-(\d+)")
CURVE = re.compile(r"(.+?) top([15]) curve: \[(.*)\]")
# Mammoth's results, and what it notes of the job, which it logs among its settings.
MEASURED = re.compile(
    r"acc(mean|uracy_\d+)_task\d+|forgetting|\w+_transfer|conf_.*|.*(_usage|_ram|[cg]pu).*"
)

Scores = list[float | None]


def _numbers(text: str) -> Scores:
    """Return the numbers in a printed list, which NumPy 2 writes as np.float64(90.5)."""
    values = (float(re.sub(r"[\w.]+\(|\)", "", cell)) for cell in text.split(",") if cell.strip())
    return [value if math.isfinite(value) else None for value in values]


def _result(method: str, label: str, steps: Sequence[Step], settings: dict[str, Any]) -> Result:
    """Return the result of a logged run, whose settings give its seed, data and backbone."""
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
class _PycilRun:
    """What a PyCIL log has said of one run so far."""

    settings: dict[str, str] = field(default_factory=dict)
    order: list[int] = field(default_factory=list)
    classes: list[int] = field(default_factory=list)  # after each task that was begun
    curves: dict[tuple[str, str], Scores] = field(default_factory=dict)  # by classifier and top-k

    def read_line(self, origin: str, text: str) -> None:
        """Note what one line of the log says. `origin` is the module that wrote it."""
        if found := LEARNING.match(text):
            self.classes.append(int(found[2]))
        elif found := CURVE.fullmatch(text):
            scores = _numbers(found[3])  # a classifier may have none for the first tasks
            missing: Scores = [None] * (len(self.classes) - len(scores))
            self.curves[found[1], found[2]] = missing + scores
        elif origin == "data_manager" and re.fullmatch(r"\[.*\]", text):
            self.order = [int(label or 0) for label in _numbers(text[1:-1])]
        elif origin == "trainer" and not self.curves:
            setting = SETTING.fullmatch(text)
            if setting:
                self.settings[setting[1]] = setting[2]

    def planned(self) -> list[int]:
        """Return the class count after each task of the whole run; none if it is not logged."""
        with suppress(KeyError, ValueError):  # also if the log has no class order
            first, increment = (int(self.settings[key]) for key in ("init_cls", "increment"))
            return list(accumulate(task_sizes(len(self.order), first, increment)))
        return []

    def results(self, name: str) -> Iterator[Result]:
        """Yield a result for each classifier that has a top-1 curve."""
        method = self.settings.get("model_name", name)
        planned = self.planned()
        # A run that was resumed has no curve for the tasks before.
        skipped = 0
        if self.classes and self.classes[0] in planned:
            skipped = planned.index(self.classes[0])
        begun = planned[:skipped] + self.classes
        gap: Scores = [None] * skipped
        curves = {k: s if len(s) > len(self.classes) else gap + s for k, s in self.curves.items()}
        for (classifier, top), scores in curves.items():
            if top != "1" or all(score is None for score in scores):
                continue
            # Both are padded, as a log may give neither the class counts nor top-5.
            classes = [*begun, *planned[len(begun) :], *[0] * len(scores)]
            top5 = [*curves.get((classifier, "5"), []), *[None] * len(scores)]
            steps = [
                unscored_step(k, classes[k], accuracy=a, top5=top5[k]) for k, a in enumerate(scores)
            ]
            result = _result(method, f"{method} ({classifier})", steps, self.settings)
            pending = sum(each > classes[len(scores) - 1] for each in planned) if planned else None
            yield replace(result, class_order=self.order, pending_tasks=pending)


def _read_pycil(text: str, name: str) -> list[Result]:
    """Return the results in a log of PyCIL's, to which several runs may have been appended."""
    runs = [_PycilRun()]
    for line in LINE.finditer(text):
        origin, message = line[1] or "", line[2].strip()
        run = runs[-1]
        setting = SETTING.fullmatch(message) if origin == "trainer" else None
        if setting and setting[1] in run.settings:  # a new run lists its settings again
            runs.append(_PycilRun())
        elif message.startswith("Learning on 0-") and run.classes:  # or just starts anew
            runs.append(_PycilRun(dict(run.settings), run.order))
        with suppress(ValueError):  # a line that is cut short, or that only looks like ours
            runs[-1].read_line(origin, message)
    empty = sum(not run.curves for run in runs)
    if 0 < empty < len(runs):
        log.warning("%s also has %d of its runs that ended before any result", name, empty)
    return [result for run in runs for result in run.results(name)]


def read_log(text: str, path: Path) -> list[Result]:
    """Return a result for each classifier of each run in the log at `path`."""
    results = []
    for record in mammoth_logs.records(text, path):
        results.append(_result(record.method, record.label, record.steps, record.values))
    return results or _read_pycil(text, path.stem)
