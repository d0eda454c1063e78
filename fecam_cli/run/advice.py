"""Completing errors whose remedy depends on the state of the whole run.

The code that meets a damaged file or a missing input knows only the cause.
"""

import shlex
from contextlib import suppress

from fecam_cli.errors import FecamError, MissingInputError
from fecam_cli.features.choice import WeightsMissingError
from fecam_cli.run.context import Context
from fecam_cli.run.files import RunFiles
from fecam_cli.run.pipeline import state_of
from fecam_cli.run.stages import extract, fit, train_base
from fecam_cli.run.stages.state import State
from fecam_cli.settings import Settings
from fecam_cli.store.files import DamagedFileError


def with_remedy(context: Context, error: FecamError) -> FecamError:
    """Return an error that has the remedy which this one lacks, or else this one."""
    if isinstance(error, DamagedFileError):
        return FecamError(error.cause, _remedy_for_damage(context, error))
    if isinstance(error, MissingInputError):
        return _with_remedy_of_stage(context, error)
    if isinstance(error, WeightsMissingError) and context.files.backbone_is_in_history:
        return FecamError(
            "the network was retrained since this classifier was made",
            "go back with `fecam undo`, or go on with `fecam run`",
        )
    return error


def _with_remedy_of_stage(context: Context, error: MissingInputError) -> FecamError:
    """Return the error with the advice of the stage that makes the missing input."""
    state = state_of(error.stage, context)
    if state.obstacle:
        obstacle = with_remedy(context, state.obstacle)
        if state.condition == "unused" or obstacle.cause == error.cause:
            return obstacle
        return FecamError(error.cause, str(obstacle))
    remedy = state.advice
    if error.stage == "extract" and context.files.is_blank:
        remedy += ", or bring your own with `fecam import FILE.npz`"
    return FecamError(error.cause, remedy)


def can_undo_restore_classifier(files: RunFiles) -> bool:
    """Return whether the classifier is gone or unreadable, and the history has its last version."""
    step = None if files.stats else files.history.done.top()
    return step is not None and set(step.kept) - {files.directory.index.name} == {
        files.directory.stats.name
    }


def _remedy_for_damage(context: Context, error: DamagedFileError) -> str:
    if error.path.resolve() == context.directory.forgotten.resolve():
        return "restore it from a copy. Without it, the forgotten classes can return from the data"
    flags, repair = context.flags.only("features"), None
    forced = context.reopened(flags=flags, own_flags=Settings(), force=True, rebuild=True)
    with suppress(FecamError), forced:
        repair = _repair(forced, error)
    return "restore it from a copy, or " + (f"mend it with {repair}" if repair else "remove it")


def _forced(state: State) -> str | None:
    """Return the command that builds an output again, if it can run and loses nothing."""
    return None if state.obstacle or state.loss else f"`{state.command} --force`"


def _repair(context: Context, error: DamagedFileError) -> str | None:
    """Return, in words, the commands that make a damaged file anew, if any can."""
    files, directory, path = context.files, context.directory, error.path.resolve()
    if path in (directory.backbone.resolve(), directory.training.resolve()):
        if train_base.classes_lost_by_retraining(files):
            return None
        state = train_base.state(context)
        return None if state.obstacle else f"`{state.command} --force`"
    if path == directory.stats.resolve():
        return _repair_classifier(context, error)
    if path.parent == files.parts.folder.resolve() and files.extraction_job:
        return f"`{extract.state(context).command}`"  # the damaged part has been removed
    if path.is_relative_to(files.store_folder.resolve()):
        return _forced(extract.state(context))
    return None


def _repair_classifier(context: Context, error: DamagedFileError) -> str | None:
    files, state = context.files, fit.state(context)
    if can_undo_restore_classifier(files):
        return "`fecam undo`, at the cost of its last step"
    if files.stats_file is None:
        command = _forced(state)
        return command and f"{command}, at the cost of its settings and any added classes"
    if error.owner is None:  # a class's model is damaged, and its moments give it again
        return _forced(state)
    added = files.stats_file.classifier.taught.get(error.owner)
    try:
        if added:
            added.moments()
    except DamagedFileError:
        return f"`fecam forget {shlex.quote(error.owner)}`, and then add that class again"
    extraction = None if files.store else extract.state(context).next_command
    if extraction:
        return f"`{extraction}` and then `{state.command} --force`"
    return _forced(state) if fit.choose_approach(context).from_scratch else None
