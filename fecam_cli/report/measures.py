"""The name and meaning of each figure of a result, and how numbers are written."""

from dataclasses import dataclass

from fecam_cli.report.formats import MISSING
from fecam_cli.report.results import Result


@dataclass(frozen=True)
class Measure:
    key: str  # the field that holds it
    name: str
    short: str  # as a column's heading
    meaning: str
    unit: str = "%"  # or "points", for a difference of two accuracies

    def of(self, result: Result) -> float | None:
        return getattr(result.few_shot if self in FEW_SHOT else result, self.key, None)

    def deviation(self, result: Result) -> float | None:
        return getattr(result.spread, self.key, None)

    def published(self, result: Result) -> float | None:
        return getattr(result.published, self.key, None)

    def beside(self, result: Result) -> float | None:
        """The published figure, only where it may stand beside ours."""
        return self.published(result) if result.published and result.published.comparable else None

    def merit(self, result: Result) -> float | None:
        """The figure, with the sign under which more is better."""
        value = self.of(result)
        return value and (-value if self.key in ("forgetting", "drop") else value)

    def text(self, result: Result) -> str:
        mean, deviation = percent(self.of(result)), self.deviation(result)
        return mean if deviation is None else f"{mean} ± {percent(deviation)}"


AVERAGE = Measure("average_accuracy", "Average accuracy", "Average", "mean top-1 over all steps")
LAST = Measure("last_accuracy", "Last accuracy", "Last", "top-1 after the final task")
FORGETTING = Measure(
    "forgetting", "Forgetting", "Forgetting", "old tasks' mean fall from their best", "points"
)
TRANSFER = Measure(
    "backward_transfer",
    "Backward transfer",
    "Transfer",
    "old tasks' mean change since learnt",
    "points",
)
HEADLINE = (AVERAGE, LAST, FORGETTING, TRANSFER)
FEW_SHOT = (
    Measure("base", "Base accuracy", "Base", "final top-1 on base classes"),
    Measure("new", "New accuracy", "New", "final top-1 on all later classes"),
    Measure("harmonic_mean", "Harmonic mean", "H-mean", "balance of base and new accuracy"),
    Measure("drop", "Drop", "Drop", "fall in top-1, first step to last", "points"),
)


def measures_of(result: Result) -> tuple[Measure, ...]:
    return HEADLINE + FEW_SHOT if result.few_shot else HEADLINE


def name_of(result: Result) -> str:
    """The classifier's name wherever its numbers appear."""
    name, done = result.label + " (upper bound)" * result.bound, len(result.steps)
    if result.pending_tasks and result.sources:
        name += f" (stopped early: {done} of {done + result.pending_tasks} tasks)"
    return name


def percent(value: float | None) -> str:
    return MISSING if value is None else f"{value:z.2f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 100 else 0}f} s"


def size(count: float | None) -> str:
    """Bytes, to three digits in decimal units."""
    if count is None:
        return MISSING
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
