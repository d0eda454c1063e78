"""`status`: print the plan, and what `undo` would take back."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from fecam_cli.errors import FecamError
from fecam_cli.features.loading import check_network_files
from fecam_cli.run.contents import Contents
from fecam_cli.run.history import History
from fecam_cli.run.plan import plan, remedy
from fecam_cli.run.request import Request
from fecam_cli.run.stages import Stage
from fecam_cli.store.files import DamagedFileError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageStatus:
    state: str
    detail: str
    command: str | None


@dataclass(frozen=True)
class Status:
    run_dir: str
    stages: dict[str, StageStatus]
    classes: list[str]
    images: dict[str, int]  # in each class
    next: str | None
    undo: str | None


def _detail(stage: Stage) -> str:
    verdict = stage.verdict
    if stage.damage:
        return f"{stage.damage}: {remedy(stage.request, stage.damage)}"
    stuck = verdict.state not in ("current", "unused") and not stage.command
    parts = [stage.summary(), *verdict.reasons, stage.advice() if stuck else None]
    return "; ".join(filter(None, parts))


def _undo(request: Request) -> str | None:
    try:
        step = History(request.run.history).done.top()
    except DamagedFileError as error:
        log.warning("%s: %s", error, remedy(request, error))
        return None
    return step.description if step else None


def _images(held: Contents) -> dict[str, int]:
    """Each class's number of samples: from lists if it can, as moments are slow to read."""
    if held.stats_file is None:
        return {}
    header, store, counts = held.stats_file.header, held.store, Counter[str]()
    is_fitted_on_store = store and store.header.identity == header.features and not header.edited
    with suppress(DamagedFileError):  # it is reported where those parts are used
        for (task, name), each in held.stats_file.classifier.summaries.items():
            rows = (
                store.train.samples.rows(header.tasks[task], name)
                if store and is_fitted_on_store
                else ()
            )
            counts[name] += len(each.fingerprints) or len(rows) or each.moments().count
        return dict(counts)
    return {}


def status(request: Request) -> Status:
    run = request.run

    def typed(command: str | None) -> str | None:
        return command and run.command_line(command)

    with plan(request) as current:
        stages = {
            each.name: StageStatus(
                each.verdict.state, run.addressed(_detail(each)), typed(each.command)
            )
            for each in current.stages
        }
        network = current.held.stats and current.held.stats.source.network
        if network and {stages[name].state for name in ("extract", "fit")} <= {"current", "unused"}:
            try:
                check_network_files(network, request.places)
            except FecamError as error:
                stages["fit"] = StageStatus("damaged", run.addressed(str(error)), None)
        classes = current.held.stats.class_names if current.held.stats else []
        return Status(
            str(run.root),
            stages,
            classes,
            _images(current.held),
            typed(current.next),
            _undo(request),
        )
