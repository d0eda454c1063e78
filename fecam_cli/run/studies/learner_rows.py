"""The rows of methods that train the network on every task."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import timm
import torch

from fecam_cli.data.containers import reading_order
from fecam_cli.data.leaks import copies_of_training_images
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, UsageError, counted, some
from fecam_cli.evaluation import provenance
from fecam_cli.evaluation.replay import Evaluation, Ranking, warn_of_unlearned_classes
from fecam_cli.features import architectures
from fecam_cli.features.hardware import choose_hardware
from fecam_cli.records import PAPER_VIT_ALIAS, TRAINED, Network, Source, digest
from fecam_cli.report.results import Result
from fecam_cli.row_syntax import RowRequest
from fecam_cli.run.paths import with_absolute_paths
from fecam_cli.run.studies.class_order import ClassOrder
from fecam_cli.run.studies.comparison import Row, check_nothing_was_forgotten, method_settings
from fecam_cli.run.studies.kept_rows import row_name
from fecam_cli.settings import DEFAULT_MEMORY, LEARNERS, Settings, show
from fecam_cli.store.checkpoint import Tensors, read_checkpoint
from fecam_cli.store.files import write_file
from fecam_cli.store.learner_state import Position, encode_state
from fecam_cli.training.images import Images, samples_of_task
from fecam_cli.training.incremental import IncrementalTraining, Outcome
from fecam_cli.training.learner import Learner
from fecam_cli.training.learner_settings import check_settings, new_learner, resolve_settings
from fecam_cli.training.learners import learner_named
from fecam_cli.training.start import Start, starting_point
from fecam_cli.user_code import digest_of_source, load_class, users_code

log = logging.getLogger(__name__)

_NETWORK = ("backbone", "checkpoint", "img_size")  # a learner on a frozen backbone may have its own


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
        self.memory = own.pop("memory", self.order.context.asked.memory)
        self.memory = Settings(memory=self.memory).over(Settings(memory=DEFAULT_MEMORY)).memory or 0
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
        if self.request.grid:
            raise UsageError(
                f"{name} cannot be tuned on the base task, as its settings act on the later ones",
                "give it a row for each value",
            )
        if training.adapt or training.upper_bound or training.epochs == 0:
            flags = training.only("adapt", "upper_bound") if training.epochs != 0 else None
            raise UsageError(
                f"{name} trains the whole network on each task in turn, which "
                f"{flags.as_flags() if flags else '--epochs 0'} does not",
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
            raise UsageError("the row's img_size is for a backbone of its own", "name one too")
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
        versions = {"torch": str(torch.__version__), "timm": timm.__version__}
        note = "it is quoted from other code, with its own network and schedule"
        flags = self.order.training.without("device", "workers", "compile", "protocol")
        flags = flags.over(
            self.protocol.without("seed") if "--seeds" in self.command else self.protocol
        )
        fields: dict[str, Any] = {
            "label": self.request.label,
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
        weights = self.start.base.definition if self.start.base else None
        stamp = digest(dataset.digest, [vars(task) for task in self.tasks], weights, code)
        score = partial(self._score, row_name("compare", fields), stamp, versions)
        return Row(fields, stamp, score, is_training=True)

    def _samples(self, split: Samples, names: list[str]) -> Samples:
        """Return a split's samples of these classes, labelled by their order."""
        label_of = {name: label for label, name in enumerate(names)}
        labels = np.array([label_of.get(name, -1) for name in split.class_names])[split.labels]
        samples = replace(split, labels=labels, class_names=names).take(labels >= 0)
        return samples.take(reading_order(samples.images_of()))

    def _score(self, name: str, stamp: str, versions: dict[str, str]) -> Result:
        order, learner, start = self.order, self.learner, self.start
        hardware, file = choose_hardware(start.settings), order.context.directory.state_of_row(name)
        names = list(dict.fromkeys(label for task in self.tasks for label in task.classes))
        warn_of_unlearned_classes(order.dataset.test, self.tasks)
        train, test = (
            Images(self._samples(split, names), start.preprocessing, start.settings, hardware)
            for split in (order.dataset.train, order.dataset.test)
        )
        # The evaluation's "features" are the rows themselves, as each task has its own network.
        evaluation = Evaluation(self.tasks, test.samples, lambda rows: rows, 1)  # type: ignore[arg-type, return-value]

        def distances(rows: Any) -> Any:
            scores = test.apply(learner.scores, learner, rows).cpu().numpy()
            _check_scores(self.request.method, scores, (len(rows), learner.task.classes))
            return -scores

        def rank(number: int) -> Outcome:
            ranking = evaluation.rank(number, distances)
            seen = evaluation.truth < evaluation.known[number]
            right = int((ranking.nearest == evaluation.truth)[seen].sum())
            log.info(
                "After task %d: %s of %s right",
                number,
                f"{right:,}",
                counted(int(seen.sum()), "test image"),
            )
            return ranking._asdict()

        def keep(position: Position, tensors: Tensors) -> None:
            check_nothing_was_forgotten(order.context)
            write_file(file, encode_state(stamp, position, tensors))

        base: Callable[[], Tensors] | None = None
        if self._starts_from_base:
            base = lambda: read_checkpoint(order.checkpoint)[1]  # noqa: E731
        training = IncrementalTraining(
            name=self.request.label,
            learner=learner,
            backbone=start.module,
            tasks=self.tasks,
            images=train,
            memory=self.memory,
            seed=start.settings.seed_or_default,
            is_pretrained=start.base is not None,
            base=base,
            test=rank,
            file=file,
            stamp=stamp,
            keep=keep,
        )
        with self.guard():
            kept = training.run()
        result = evaluation.score(
            (Ranking(**outcome) for outcome in training.outcomes),
            method=self.request.method,
            label=self.request.label,
            description=", ".join(
                f"{key} {_shown(value)}"
                for key, value in self.settings.items()
                if value is not None
            ),
            trains_network=True,
            seconds=training.seconds,
            copies=copies_of_training_images(train.samples, test.samples, self.tasks),
            identity={"images": order.dataset.digest},
            versions=provenance.versions(versions),
            **vars(kept),
        )
        labels = {label: number for number, label in enumerate(order.dataset.train.class_names)}
        return replace(result, class_order=[labels[label] for label in names])


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return (
            f"({', '.join(f'{each:.2g}' if type(each) is float else str(each) for each in value)})"
        )
    return show(value)


def _check_scores(name: str, scores: Any, shape: tuple[int, int]) -> None:
    if scores.shape != shape:
        raise FecamError(
            f"{name} gives scores of the shape {scores.shape} for {shape[0]} images and {shape[1]} "
            "classes",
            "have `scores` give one for each image and known class",
        )
    if np.isnan(scores).any():
        raise FecamError(
            f"{name} gives scores that are NaN", "give its row a lower lr, or use --no-amp"
        )
