"""The row of a method that trains the network on every task: its settings, checks and identity."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from fecam_cli.errors import UsageError, some
from fecam_cli.evaluation import provenance
from fecam_cli.evaluation.summaries import summary_of
from fecam_cli.features import architectures
from fecam_cli.records import PAPER_VIT_ALIAS, TRAINED, Network, Source, digest
from fecam_cli.report.results import Result
from fecam_cli.row_syntax import RowRequest
from fecam_cli.run.paths import with_absolute_paths
from fecam_cli.run.studies.class_order import ClassOrder
from fecam_cli.run.studies.comparison import Row, method_settings
from fecam_cli.run.studies.kept_rows import row_name
from fecam_cli.run.studies.learner_scoring import LearnerScoring
from fecam_cli.settings import DEFAULT_MEMORY, LEARNERS, Settings, show
from fecam_cli.training.images import samples_of_task
from fecam_cli.training.learner import Learner
from fecam_cli.training.learner_settings import check_settings, new_learner, resolve_settings
from fecam_cli.training.learners import learner_named
from fecam_cli.training.start import Start, starting_point
from fecam_cli.user_code import digest_of_source, load_class, users_code

# A learner on a frozen backbone may have its own.
_NETWORK = ("backbone", "checkpoint", "checkpoint_key", "pooling", "img_size")


@dataclass
class LearnerRow:
    """One learner on one class order. Making it refuses what would fail later."""

    order: ClassOrder
    request: RowRequest
    command: str

    def __post_init__(self) -> None:
        name, own = self.request.method, dict(self.request.own)
        self.kind: type[Learner] = learner_named(name) if name in LEARNERS else load_class(name)
        self.guard = nullcontext if name in LEARNERS else partial(users_code, name)
        self.tasks, self.protocol = self.order.protocol
        asked = self.order.context.asked
        if self.kind.KEEPS_EXEMPLARS and "memory" in own:
            asked = Settings(memory=own.pop("memory"))
        self.memory = DEFAULT_MEMORY if asked.memory is None else asked.memory
        is_frozen = self.kind.FIRST_TASK == "frozen"
        network = {key: own.pop(key) for key in _NETWORK if is_frozen and key in own}
        check_settings(self.kind, name, own)
        self._check_protocol()

        self.start = self._starting_point(with_absolute_paths(Settings(**network)))
        # Only a learner that has them takes the classifier's settings.
        flags = self.order.config.classifier.values.given()
        given = {key: value for key, value in flags.items() if hasattr(self.kind, key)}
        if is_frozen and self.order.training.epochs:
            given["epochs"] = min(self.kind.epochs, self.order.training.epochs)
        is_pretrained = self.start.base is not None
        self.settings = resolve_settings(self.kind, given | own, self.start.settings, is_pretrained)
        size = self.start.preprocessing.size
        width = architectures.measure_feature_dim(self.start.module, self._architecture, size)
        with self.guard():
            self.learner = new_learner(self.kind, self.settings)
            self.learner.build(self.start.module, width)

    def _check_protocol(self) -> None:
        name, training = self.request.method, self.order.training
        classes = {label for task in self.tasks for label in task.classes}
        if any(key.endswith("milestones") for key in self.request.grid):
            raise UsageError(
                "square brackets list the values to tune",
                f"give the milestones in round ones, as in '{name}(milestones=(0.5,0.75))'",
            )
        if self.request.grid:
            raise UsageError(
                f"{name} cannot be tuned on the base task, as its settings act on the later ones",
                "give it a row for each value",
            )
        clashing = training.only("adapt", "upper_bound").as_flags()
        if training.adapt or training.upper_bound or training.epochs == 0:
            raise UsageError(
                f"{name} trains the whole network on each task in turn, which "
                f"{clashing or '--epochs 0'} does not",
                "compare it without that, in another --run-dir",
            )
        if training.scenario == "domain" and not self.kind.TAKES_DOMAINS:
            able = [each for each in LEARNERS if learner_named(each).TAKES_DOMAINS]
            raise UsageError(
                f"{name} needs new classes in each task, and --scenario domain brings none",
                f"choose from {some(able, len(able))}",
            )
        if self.kind.KEEPS_EXEMPLARS and self.memory < len(classes):
            raise UsageError(
                f"{name} needs an exemplar of each of the {len(classes)} classes, and --memory is "
                f"{self.memory}",
                "raise it",
            )

    def _starting_point(self, network: Settings) -> Start:
        """Return the untrained or pretrained backbone, and the settings of the base training."""
        order, settings, begun = self.order, self.order.training, self.order.runs_own_base()
        if self.kind.FIRST_TASK == "frozen" and not settings.given("backbone", "checkpoint"):
            network = network.over(Settings(backbone=PAPER_VIT_ALIAS))
        if network.given("backbone", "checkpoint"):
            others = settings.without("network", "training")
            settings, begun = network.over(Settings(pretrained=True)).over(others), None
        elif network.given():
            typed = " and ".join(network.given())
            raise UsageError(f"the row's {typed} is for a backbone of its own", "name one too")
        settings = self.protocol.over(order.dataset.settings).over(settings)
        images = samples_of_task(order.dataset.train, self.tasks[0]).images_of()
        torch.manual_seed(settings.seed_or_default)
        return starting_point(
            order.dataset, images, settings, begun, order.context.directory.backbone
        )

    @property
    def _architecture(self) -> str:
        return str(self.start.settings.backbone)

    @property
    def _starts_from_base(self) -> bool:
        first = self.kind.FIRST_TASK
        return first == "shared" or (first == "frozen" and self.start.base is None)

    @cached_property
    def row(self) -> Row:
        dataset, name, settings = self.order.dataset, self.request.method, self.start.settings
        training = settings.without("machine").over(settings.only("batch_size")).given()
        network = Network(
            name=TRAINED,
            weights="",
            preprocessing=self.start.preprocessing,
            trained_on=self.tasks[0],
            training=training,
        )
        source = Source(
            dataset=dataset.name,
            sizes={"train": len(dataset.train), "test": len(dataset.test)},
            network=network,
            width=self.learner.feature_dim,
            non_negative=False,
        )
        memory = {"memory": self.memory} if self.kind.KEEPS_EXEMPLARS else {}
        note = "it is quoted from other code, with its own network and schedule"
        flags = self.order.training.without("device", "workers", "compile", "protocol")
        flags = flags.over(
            self.protocol.without("seed") if "--seeds" in self.command else self.protocol
        )
        fields: dict[str, Any] = {
            "label": self.request.label,
            "summary": summary_of(self.kind, is_built_in=name in LEARNERS),
            "dataset": dataset.name,
            "backbone": network.describe() if self._starts_from_base else self._architecture,
            "seed": settings.seed,
            "pending_tasks": 0,
            "settings": training | memory | {"method": name} | method_settings(self.settings),
            "commands": [f"fecam {self.command} {flags.as_flags()}"],
            "published": provenance.published(
                self.order.preset, source, training, name, None, [note]
            ),
        }
        code = "" if name in LEARNERS else digest_of_source(self.kind)
        fields["identity"] = {"images": dataset.digest} | ({"code": code} if code else {})
        weights = self.start.base.definition if self.start.base else None
        stamp = digest(dataset.digest, [vars(task) for task in self.tasks], weights, code)
        score = partial(self._score, row_name("compare", fields), stamp)
        return Row(fields, stamp, score, is_training=True)

    def _score(self, name: str, stamp: str) -> Result:
        scoring = LearnerScoring(
            order=self.order,
            request=self.request,
            learner=self.learner,
            start=self.start,
            starts_from_base=self._starts_from_base,
            memory=self.memory,
            file=self.order.context.directory.state_of_row(name),
            stamp=stamp,
            guard=self.guard,
        )
        used = {key: value for key, value in self.settings.items() if value is not None}
        return scoring.result(", ".join(f"{key} {_shown(each)}" for key, each in used.items()))


def _shown(value: object) -> str:
    if not isinstance(value, tuple):
        return show(value)
    parts = [f"{each:.2g}" if isinstance(each, float) else str(each) for each in value]
    return f"({', '.join(parts)})"
