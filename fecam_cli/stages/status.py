"""`status`: what a run holds, what is stale, and the command to type next."""

import os
import shlex
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from fecam_cli.errors import FecamError, counted
from fecam_cli.settings import DEFAULT_RUN_DIR
from fecam_cli.stages import extract, train_base
from fecam_cli.stages.evaluate import saved_result
from fecam_cli.stages.pipeline import wants_training
from fecam_cli.stages.planning import choose_formula, task_changes
from fecam_cli.stages.request import Request
from fecam_cli.store.checkpoint import read_checkpoint_header
from fecam_cli.store.features import FeaturesHeader, FeatureStore, read_store_header
from fecam_cli.store.files import DamagedFileError
from fecam_cli.store.parts import Parts, Plan
from fecam_cli.store.stats import StatsHeader, read_stats_header


@dataclass(frozen=True)
class State:
    state: str  # current, missing, unfinished, stale, damaged or unused
    detail: str = ""
    command: str | None = None  # what makes it current


@dataclass(frozen=True)
class Status:
    run_dir: str
    stages: dict[str, State]
    classes: list[str]
    next: str | None


@dataclass(frozen=True)
class _Survey:
    request: Request
    folder: Path
    store: FeaturesHeader | None
    stats: StatsHeader | None

    @property
    def from_photos(self) -> bool:
        return bool(self.stats and self.stats.features is None and not self.store)

    @property
    def trains(self) -> bool:
        plan = None
        with suppress(FecamError):
            plan = Parts(self.folder).plan()
        return wants_training(self.request, extract.latest_header(self.folder, self.store, plan))

    def backbone(self) -> State:
        run, command = self.request.run, "fecam train-base"
        if run.training.exists():
            header = read_checkpoint_header(run.training)
            done = f"{header.epochs} of {header.settings['epochs']} epochs are done"
            return State("unfinished", done, command)
        if not run.backbone.exists():
            needed = not self.from_photos and self.trains
            return State("missing", command=command) if needed else State("unused")
        header = read_checkpoint_header(run.backbone)
        detail = (
            f"{header.settings['backbone']}, {counted(header.epochs, 'epoch')} on "
            f"{counted(len(header.trained_on.classes), 'class')} of {header.dataset}"
        )
        given = self.request.chosen(*train_base.GROUPS, earlier=header)
        changes = train_base.named_changes(header, given)
        if changes and self.trains:
            return State("stale", f"{detail}; {'; '.join(changes)}", f"{command} --force")
        return State("current", detail)

    def _unfinished(self, parts: Parts, plan: Plan) -> State:
        detail = plan.header.source.describe()
        if reason := extract.wanted(self.request, plan.header).staleness(plan.header):
            return State("stale", f"{detail}; {reason} since it began", "fecam extract --force")
        detail += f"; {parts.describe_missing(plan)}"
        if self.store:
            detail += f", or delete {parts.folder} to keep the earlier features"
        return State("unfinished", detail, parts.next_command(plan))

    def features(self) -> State:
        parts, command = Parts(self.folder), "fecam extract"
        if plan := parts.plan():
            return self._unfinished(parts, plan)
        header = read_store_header(self.folder)
        if header is None:
            return State("unused") if self.from_photos else State("missing", command=command)
        train, test = header.source.sizes.values()
        detail = f"{header.source.describe()}; {train:,} training and {test:,} test samples"
        if header.skipped:
            detail += f"; {counted(len(header.skipped), 'broken image')} skipped"
        if header.source.network is None:
            return State("current", detail)
        want = extract.wanted(self.request, header)
        if changes := want.changes(header):
            return State("stale", f"{detail}; {'; '.join(changes)}", f"{command} --force")
        if reason := extract.explain(want, self.folder, header):
            return State("stale", f"{detail}; {reason}", command)
        return State("current", detail + ("" if want.data_at_hand else "; the images are gone"))

    def statistics(self) -> State:
        header, command = read_stats_header(self.request.run.stats), "fecam fit"
        if header is None:
            return State("missing", command=command)
        detail = header.describe()
        if not self.store:
            detail += f"; {header.source.describe()}"
        method = header.formula.method if header.features is None else "fecam"
        chosen = choose_formula(self.request, header, header.source.non_negative, method)
        with FeatureStore(self.folder) if self.store else nullcontext() as store:
            changes = task_changes(self.request, header, store) + chosen.changes
        if self.store and self.store.identity != header.features:
            changes.append("the features have changed")
        if header.added and changes != chosen.changes:  # that would be no advice to follow
            changes.append("a refit would lose the added images, so use another --run-dir")
            return State("stale", f"{detail}; {'; '.join(changes)}")
        if changes:
            return State("stale", f"{detail}; {'; '.join(changes)}", f"{command} --force")
        return State("unfinished", detail, command) if header.pending else State("current", detail)

    def results(self) -> State:
        result, command = saved_result(self.request.run), "fecam evaluate --report"
        if result is None:
            return State("unused") if self.from_photos else State("missing", command=command)
        command = "fecam evaluate FOLDER" if self.from_photos else command
        made_from = result.identity.get("statistics", "")
        if not self.stats or made_from != self.stats.identity:
            return State("stale", "they are of another classifier", command)
        detail = f"last accuracy {result.last_accuracy:.2f}, average {result.average_accuracy:.2f}"
        report = self.request.run.report
        if report.exists() and made_from.encode() not in report.read_bytes():
            return State("stale", f"{detail}; {report.name} is of another classifier", command)
        return State("current", detail)


def _guarded(check: Callable[[], State]) -> State:
    try:
        return check()
    except DamagedFileError as error:
        return State("damaged", str(error), error.command)


def status(request: Request) -> Status:
    run, store, stats = request.run, None, None
    with suppress(FecamError):  # the stage's own row reports it
        stats = read_stats_header(run.stats)
    folder, typed = request.features(stats), request.flags.features
    with suppress(FecamError):
        store = read_store_header(folder)
    if folder != run.features:
        request = request.with_flags(features=str(folder))
    survey = _Survey(request, folder, store, stats)
    checks = {
        "train-base": survey.backbone,
        "extract": survey.features,
        "fit": survey.statistics,
        "evaluate": survey.results,
    }
    stages = {name: _guarded(check) for name, check in checks.items()}
    usual = Path(os.environ.get("FECAM_RUN_DIR") or DEFAULT_RUN_DIR)
    place = "" if run.root == usual else f" --run-dir {shlex.quote(str(run.root))}"
    due = [state for state in stages.values() if state.state not in ("current", "unused")]
    if typed and stages["train-base"] not in due:  # that command has no such flag
        place += f" --features {shlex.quote(typed)}"
    command = due[0].command + place if due and due[0].command else None
    return Status(str(run.root), stages, stats.class_names if stats else [], command)
