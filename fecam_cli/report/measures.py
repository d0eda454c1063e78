"""The name and meaning of each figure of a result, and how numbers are written."""

from dataclasses import dataclass

from fecam_cli.report.formats import MISSING
from fecam_cli.report.results import Result

QUOTED = "†"  # marks published figures


@dataclass(frozen=True)
class Measure:
    """One figure that sums a result up, such as its average accuracy."""

    key: str  # the field that holds it
    name: str
    short: str  # as a column's heading
    meaning: str
    unit: str = "%"  # or "points", for a difference of two accuracies

    def of(self, result: Result) -> float | None:
        """Return this figure of a result, if it has one."""
        return getattr(result.few_shot if self in FEW_SHOT else result, self.key, None)

    def deviation(self, result: Result) -> float | None:
        """Return this figure's standard deviation over seeds, if there were several."""
        return getattr(result.spread, self.key, None)

    def published(self, result: Result) -> float | None:
        """Return the paper's value of this figure, whether or not it is comparable."""
        return getattr(result.published, self.key, None)

    def comparable_published(self, result: Result) -> float | None:
        """Return the paper's value of this figure, only if it may stand beside the result's."""
        if result.published and result.published.comparable:
            return self.published(result)
        return None

    @property
    def is_a_loss(self) -> bool:
        """Whether less is better."""
        return self.key in ("forgetting", "drop")

    def text(self, result: Result, decimals: int = 2) -> str:
        """Return the figure as it is printed, with any deviation: "70.90 ± 0.25"."""
        mean = percent(self.of(result), decimals)
        deviation = self.deviation(result)
        return mean if deviation is None else f"{mean} ± {percent(deviation, decimals)}"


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
    """Return the figures that apply to a result."""
    return HEADLINE + FEW_SHOT if result.few_shot else HEADLINE


def name_of(result: Result) -> str:
    """Return the classifier's label, with a mark if it is quoted, a bound, or stopped early."""
    name = f"{result.label}{QUOTED}" if result.quoted_from else result.label
    if result.bound:
        name += " (upper bound)"
    if result.pending_tasks and result.sources:
        done = len(result.steps)
        name += f" (stopped early: {done} of {done + result.pending_tasks} tasks)"
    return name


def percent(value: float | None, decimals: int = 2) -> str:
    """Write a percentage without its sign "%"."""
    return MISSING if value is None else f"{value:z.{decimals}f}"


def millions(count: int | None) -> str:
    """Write a count in millions, to three digits."""
    return MISSING if count is None else f"{count / 1e6:.{3 if count < 999.5e6 else 4}g} M"


def duration(seconds: float | None) -> str:
    """Write a time in seconds, with fewer decimals the longer it is."""
    if seconds is None:
        return MISSING
    if seconds < 1:
        return f"{seconds:.2f} s"
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds:.0f} s"


def size(count: float | None) -> str:
    """Write a count of bytes to three digits, in decimal units."""
    if count is None:
        return MISSING
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
