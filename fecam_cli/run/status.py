"""`status`: what a run holds, the state of each stage, and what to do next."""

import logging
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from fecam_cli.data.patterns import is_pattern
from fecam_cli.errors import FecamError
from fecam_cli.features.loading import check_network_files
from fecam_cli.run.advice import can_undo_restore_classifier, with_remedy
from fecam_cli.run.config import FeatureSource
from fecam_cli.run.context import Context
from fecam_cli.run.files import RunFiles
from fecam_cli.run.history import Stack
from fecam_cli.run.networks import places
from fecam_cli.run.outputs import read_saved_result
from fecam_cli.run.paths import shortened
from fecam_cli.run.pipeline import STAGES, state_of
from fecam_cli.run.stages.state import State
from fecam_cli.settings import Settings
from fecam_cli.store.files import DamagedFileError
from fecam_cli.wording import Wording, word_command

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageStatus:
    state: str  # current, missing, unfinished, stale, damaged or unused
    detail: str
    command: str | None  # that brings it up to date, if one can without any loss


@dataclass(frozen=True, kw_only=True)
class LastCheck:
    """The last `evaluate` on a folder of photos."""

    folder: str
    accuracy: float | None
    is_current: bool  # the classes have not changed since


@dataclass(frozen=True, kw_only=True)
class Status:
    """These fields are the keys of `status --json`."""

    run_dir: str
    stages: dict[str, StageStatus]
    classes: list[str]
    images: dict[str, int]  # in each class
    next: str | None  # the first command that brings a stage up to date
    undo: str | None  # what `undo` would take back
    redo: str | None
    from_photos: bool  # the classifier was taught by `add`, and has no data set
    network: str | None  # the classifier's
    last_check: LastCheck | None
    counter_examples: int
    min_confidence: float | None  # that the run answers with
    remains: str | None  # what is left of a forgotten class, and how to remove it


def status(context: Context, wording: Wording) -> Status:
    """Return the status of the run, with its advice in this wording."""
    files = context.files
    states = {name: state_of(name, context) for name in STAGES}
    from_photos = context.config.feature_source is FeatureSource.NONE
    last_check = _last_check(files)
    if from_photos and last_check and not last_check.is_current:
        states["evaluate"] = _outdated_check(states["evaluate"], files)
    if {states["extract"].condition, states["fit"].condition} <= {"current", "unused"}:
        states["fit"] = _with_network_checked(context, states["fit"])
    commands = {name: state.next_command for name, state in states.items()}
    if _can_undo_restore_classifier(files):
        commands["fit"] = "fecam undo"

    stages = {}
    for name, state in states.items():
        command = commands[name]
        detail = wording(_detail(context, state, command))
        stages[name] = StageStatus(
            state.condition, detail, command and word_command(command, wording)
        )
    ready = [stages[name].command for name, state in states.items() if not state.is_waiting]
    redo = top_description(context, files.history.undone)
    if redo and files.is_blank:  # its first `add` was undone, so the stages would use the digits
        ready = [word_command("fecam redo", wording)]
    network = files.stats.source.network if files.stats else None
    recorded = Settings(min_confidence=files.stats.min_confidence if files.stats else None)
    return Status(
        run_dir=str(context.directory.root),
        stages=stages,
        classes=files.stats.class_names if files.stats else [],
        images=files.image_counts(),
        next=next(filter(None, ready), None),
        undo=top_description(context, files.history.done),
        redo=redo,
        from_photos=from_photos,
        network=network.describe() if network else None,
        last_check=last_check,
        counter_examples=files.counter_example_count,
        min_confidence=context.asked.over(recorded).min_confidence,
        remains=_remains(files, from_photos, wording),
    )


def _remains(files: RunFiles, from_photos: bool, wording: Wording) -> str | None:
    """Return, in words, what the run still has of a forgotten class, if anything."""
    base = files.backbone.base if files.backbone else None  # that its training began with
    if base and files.forgotten_among(base.trained_on):
        is_in_adapters = False
    elif files.network_remembers:
        is_in_adapters = from_photos and bool(files.backbone and files.backbone.is_of_photos)
    else:
        return None
    remedy = "Only training it again removes that"
    if is_in_adapters:
        remedy = "`fecam improve FOLDER` removes that, given the folders with the other photos"
    return wording(f"The network keeps what it learned from a forgotten class. {remedy}")


def _detail(context: Context, state: State, command: str | None) -> str:
    """Return what an output holds, why it is in its state, and a remedy if `command` is None."""
    if state.damage:
        return str(with_remedy(context, state.damage))
    parts = [state.summary, *state.reasons]
    if command is None and state.condition not in ("current", "unused"):
        obstacle = state.obstacle
        parts.append(str(with_remedy(context, obstacle)) if obstacle else state.advice)
    return "; ".join(filter(None, parts))


def _last_check(files: RunFiles) -> LastCheck | None:
    saved = read_saved_result(files.directory)
    if saved is None or not saved.per_class or files.stats is None:
        return None
    return LastCheck(
        folder=saved.folder or saved.dataset,
        accuracy=saved.last_accuracy,
        is_current=saved.identity.get("statistics") == files.stats.identity,
    )


def _outdated_check(state: State, files: RunFiles) -> State:
    """Return the state of a folder's result that is of an earlier classifier."""
    saved = read_saved_result(files.directory)
    assert saved is not None
    state = replace(state, condition="stale")
    scored_classes = {each.label for each in saved.per_class if each.samples}
    can_be_scored = not scored_classes.isdisjoint(files.require_header().class_names)
    if saved.folder and can_be_scored and _may_be_there(Path(saved.folder)):
        command = shlex.join(["fecam", "evaluate", shortened(saved.folder)])
        return replace(state, obstacle=None, command=command)
    return state


def _may_be_there(source: Path) -> bool:
    """Return whether a source of images exists. The files of a pattern are not looked for."""
    return source.exists() or is_pattern(source)


def _with_network_checked(context: Context, state: State) -> State:
    """Return the classifier's state as damaged, if its network's files are missing or changed."""
    network = context.files.stats.source.network if context.files.stats else None
    try:
        if network:
            check_network_files(network, places(context))
    except FecamError as error:
        return replace(state, condition="damaged", summary=None, obstacle=error)
    return state


def _can_undo_restore_classifier(files: RunFiles) -> bool:
    try:
        return can_undo_restore_classifier(files)
    except DamagedFileError:  # `top_description` reports it
        return False


def top_description(context: Context, stack: Stack) -> str | None:
    """Return the description of a history's newest step. Damage to it is only a warning."""
    try:
        step = stack.top()
    except DamagedFileError as error:
        log.warning("%s", with_remedy(context, error))
        return None
    return step.description if step else None
