"""All that a run was taught, in memory, for a program that follows the run as it changes."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from fecam_cli.classifier.calibrating import judge_of
from fecam_cli.classifier.confidence import Judge
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.features.loading import require_network
from fecam_cli.records import Network
from fecam_cli.run.answers import judge_for
from fecam_cli.run.context import Context
from fecam_cli.run.moving import Moves, Target, owners_of
from fecam_cli.run.status import top_description
from fecam_cli.store.photo_index import PhotoIndex


@dataclass(frozen=True, kw_only=True, eq=False)
class Taught:
    """One state of a run. With no class yet, it has no classifier, network or judge."""

    classifier: IncrementalClassifier | None = None
    network: Network | None = None
    judge: Judge | None = None
    index: PhotoIndex = field(default_factory=PhotoIndex)
    undo: str | None = None  # what that would take back
    redo: str | None = None

    @property
    def names(self) -> list[str]:
        return self.classifier.names if self.classifier else []

    @cached_property
    def owners(self) -> dict[int, Target]:
        """Where each taught photo is, by its fingerprint."""
        return owners_of(self.classifier) if self.classifier else {}

    def after(self, moves: Moves) -> Self:
        """Return the state that these moves will lead to. It keeps the present calibration."""
        assert self.judge is not None
        classifier = moves.classifier
        judge = judge_of(classifier, self.judge.strictness, self.judge.min_confidence)
        return replace(self, classifier=classifier, judge=judge, index=moves.index)


def read_taught(context: Context) -> Taught:
    files = context.files
    state = Taught(
        undo=top_description(context, files.history.done),
        redo=top_description(context, files.history.undone),
    )
    if not files.has_stats_file:
        return state
    stats = files.require_stats()
    classifier = stats.classifier.in_memory()
    return replace(
        state,
        classifier=classifier,
        network=require_network(stats.header.source.network),
        judge=judge_for(context, stats.header, classifier),
        index=files.index,
    )
