"""What an evaluation found. These fields are the keys of `--json` and `results.json`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Step:
    """Accuracies in percent after one task. `None` means that there were no such test samples."""

    task: int
    classes: int  # seen so far
    test_samples: int
    accuracy: float | None  # top-1, over the test samples of all classes seen
    top5: float | None
    old: float | None  # on the classes of earlier tasks
    new: float | None  # on this task's
    per_task: list[float | None]  # on each task's, from task 0 to this one
    domain: str | None = None  # that this task brought
    deviation: float | None = None  # of `accuracy` over seeds


@dataclass(frozen=True, kw_only=True)
class FewShot:
    """The figures that few-shot work adds, after the last task."""

    base: float  # accuracy on the base classes
    new: float  # on all later classes
    harmonic_mean: float  # of those two
    drop: float  # accuracy after the base task, less the last accuracy


@dataclass(frozen=True, kw_only=True)
class ClassScore:
    label: str
    samples: int
    accuracy: float | None


@dataclass(frozen=True, kw_only=True)
class Confusion:
    """How often the samples of one class were taken for another."""

    label: str
    predicted: str
    count: int
    share: float  # percent of the label's test samples


@dataclass(frozen=True, kw_only=True)
class Mistake:
    """One labelled image that got a wrong class, or was wrongly called known or unknown."""

    path: str
    label: str
    predicted: str
    confidence: float
    unknown: bool


@dataclass(frozen=True, kw_only=True)
class Unknowns:
    """How many images were called unknown: of the classifier's classes, and of others."""

    known_images: int
    refused: int  # of those, wrongly
    foreign_images: int
    caught: int  # of those, rightly


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """How many of a folder's images get an answer, if one needs at least this confidence."""

    min_confidence: float
    answered: int  # those that are not unknown
    right: int  # of those
    foreign: int  # of those, the images of classes that were not taught


@dataclass(frozen=True, kw_only=True)
class Published:
    """The paper's figures for the same method."""

    benchmark: str  # such as "CIFAR-100, T = 5, ResNet-18"
    average_accuracy: float | None = None
    last_accuracy: float | None = None
    comparable: bool  # backbone, data and protocol are the paper's; otherwise it is only context
    differences: list[str] = field(default_factory=list)  # why not
    others: dict[str, float] = field(default_factory=dict)  # other methods' headline figure


@dataclass(frozen=True, kw_only=True)
class Spread:
    """Sample standard deviations over seeds. The result's own figures are the means."""

    seeds: list[int]
    orders: int | None = None  # how many different orders of classes or domains they gave
    average_accuracy: float | None
    last_accuracy: float | None
    forgetting: float | None
    backward_transfer: float | None


@dataclass(frozen=True, kw_only=True)
class Result:
    """The figures of one classifier on one sequence of tasks, or on a labelled folder."""

    method: str
    label: str  # its name in tables and legends: the method, or an ablation's row
    summary: str = ""  # what the method is, in a comparison
    description: str = ""  # its settings in words, such as "recipe vit, Tukey off, γ 1, 0"
    average_accuracy: float | None
    last_accuracy: float | None
    forgetting: float | None  # needs two tasks
    backward_transfer: float | None
    steps: list[Step]
    last_only: bool = False  # the earlier steps were not scored
    few_shot: FewShot | None = None
    confusions: list[Confusion] = field(default_factory=list)  # after the last task, most first
    per_class: list[ClassScore] = field(default_factory=list)  # for a labelled folder
    mistakes: list[Mistake] = field(default_factory=list)  # on it, the most confident first
    untaught_answered: list[Mistake] = field(default_factory=list)  # and not called unknown
    right_but_unknown: list[Mistake] = field(default_factory=list)  # nearest to their own class
    unknowns: Unknowns | None = None
    min_confidence: float | None = None  # that those were counted at
    coverage: list[Coverage] = field(default_factory=list)
    bound: bool = False  # it saw what the protocol forbids: an upper bound, not a method
    seconds: float | None = None  # to fit and score, in a comparison
    stored_bytes: int | None = None  # what the method keeps besides one backbone, in a comparison
    trains_network: bool = False  # on every task; otherwise the features are frozen
    exemplars: int | None = None  # old images that such a method keeps
    parameters: int | None = None  # of its network at the end, or of the frozen backbone
    tuned: dict[str, Any] = field(default_factory=dict)  # what the base task chose from the lists
    copies: int | None = None  # test images that have the very pixels of a training image
    warnings: list[str] = field(default_factory=list)  # that were given as it was made
    protocol: str = ""  # in `table`, the name of its data and tasks
    quoted_from: str | None = None  # for figures that were published, and not measured
    seed: int | None = None
    spread: Spread | None = None
    per_seed: list["Result"] = field(default_factory=list)  # the results that `spread` is over
    pending_tasks: int | None = None  # those that were planned and not reached, if that is known
    sources: list[str] = field(default_factory=list)  # in `table`, the runs and logs of the row
    published: Published | None = None
    dataset: str = ""
    folder: str | None = None  # where the labelled images lie, if those were scored
    backbone: str = ""  # the weights really used, or "imported"
    tasks: list[list[str]] = field(default_factory=list)  # each task's class names
    class_order: list[int] = field(default_factory=list)  # their original labels, in that order
    settings: dict[str, Any] = field(default_factory=dict)  # resolved, named as in fecam.toml
    identity: dict[str, str] = field(default_factory=dict)  # digests of the inputs
    versions: dict[str, str] = field(default_factory=dict)
    commands: list[str] = field(default_factory=list)  # shell lines that repeat the run

    @property
    def is_of_folder(self) -> bool:
        """Whether a folder of labelled photos was scored, which may have only untaught classes."""
        return bool(self.per_class or self.unknowns)

    @property
    def runs(self) -> list["Result"]:
        """Each seed's result, or this one if it is no mean."""
        return self.per_seed or [self]

    @property
    def order(self) -> tuple[object, ...]:
        """The order of the domains or of the classes; empty if it is not known."""
        domains = tuple(step.domain for step in self.steps if step.domain)
        return domains or tuple(self.class_order or (n for task in self.tasks for n in task))
