"""Running the stages: each alone, or all that are missing or stale."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fecam_cli import machine
from fecam_cli.command_settings import NO_TRAINING, SCORING_THE_STORE
from fecam_cli.errors import FecamError
from fecam_cli.evaluation.caveats import collecting_warnings
from fecam_cli.records import TRAINED
from fecam_cli.report.results import Result
from fecam_cli.run.config import FeatureSource
from fecam_cli.run.context import Context
from fecam_cli.run.outputs import Drawing, check_distances_file
from fecam_cli.run.protocol import choose_formula
from fecam_cli.run.stages import evaluate, fit, train_base
from fecam_cli.run.stages.state import State
from fecam_cli.settings import Settings
from fecam_cli.store.checkpoint import CheckpointHeader
from fecam_cli.store.transaction import sole_writer

log = logging.getLogger(__name__)

STAGES = ("train-base", "extract", "fit", "evaluate")


def state_of(stage: str, context: Context) -> State:
    """Return the state of the output of one of `STAGES`."""
    from fecam_cli.run.stages import extract  # it loads Pillow, which `fit` does not need

    modules = dict(zip(STAGES, (train_base, extract, fit, evaluate), strict=True))
    return modules[stage].state(context)


@contextmanager
def locked_for_training(context: Context) -> Iterator[Context]:
    """Like `Context.locked`, but under torchrun the first process takes the lock for all."""
    context.close()
    lock = sole_writer(context.directory.root)
    if machine.world_size() > 1:
        from fecam_cli.training.job import in_process_group  # torch takes seconds to import

        lock = in_process_group(context.asked, lock)
    with lock, context.reopened() as locked:
        yield locked


def run_train_base(context: Context) -> CheckpointHeader | None:
    """Bring the backbone up to date. Returns its header, in the first of torchrun's processes."""
    with locked_for_training(context) as context:
        state, header = train_base.state(context), context.files.backbone
        if state.should_build(context.force, context.rebuild):
            header = train_base.build(context, state)
    return header if machine.rank() == 0 else None


def run_extract(context: Context, keep_borrowed: bool = False) -> bool:
    """Bring the feature store up to date. Returns True in just one of several processes.

    It takes no lock, since shards work side by side.
    """
    from fecam_cli.run.stages import extract

    state = extract.state(context, keep_borrowed)
    if not state.should_build(context.force, context.rebuild):
        return machine.rank() == 0
    return extract.build(context, state)


def run_fit(context: Context, accept_other_features: bool = False) -> None:
    """Bring the classifier up to date."""
    if not context.directory.root.exists():  # the lock would make an empty run directory
        fit.state(context).check(context.force)
    with context.locked() as context:
        state = fit.state(context, accept_other_features)
        if state.should_build(context.force, context.rebuild):
            fit.build(context, state)


def run_evaluate(
    context: Context, drawing: Drawing, distances: Path | None = None, last_only: bool = False
) -> Result:
    """Score the classifier on the test split."""
    for situation in SCORING_THE_STORE:
        situation.refuse(context.own_flags)
    if not context.directory.stats.exists():
        context.files.require_stats()
    with collecting_warnings() as warnings, context.locked() as context:
        drawing.check(context.files)
        if distances:
            check_distances_file(context.files, distances, context.force)
        header = evaluate.header_to_score(context)
        evaluate.state(context).check(context.force)
        changes = choose_formula(context.config, header, header.source.non_negative).changes
        if changes:
            log.info("Evaluating as fitted, and not as the settings have it (%s)", changes[0])
        return evaluate.build(context, drawing, warnings, distances, last_only)


def _check_before_any_work(context: Context, drawing: Drawing) -> None:
    """Raise now what a later stage would raise only after hours of training or extracting."""
    from fecam_cli.run.stages import extract

    files, config = context.files, context.config
    drawing.check(files)
    choose_formula(config, files.stats, non_negative=True)
    if config.feature_source is FeatureSource.NONE:
        extract.state(context).check(context.force)
    if not config.trains:
        NO_TRAINING.refuse(context.own_flags)
        return
    is_first_training = not (files.backbone or files.training)
    if is_first_training and files.store and files.last_extraction and not context.force:
        with context.reopened(flags=_flags_after_training(context)) as later:
            changes = extract.setting_changes(later, files.last_extraction)
        if changes:
            raise FecamError(
                f"{files.store_folder} was made with other settings ({'; '.join(changes)})",
                "add --force to replace it, or choose another --run-dir",
            )
    if context.asked.int8:
        from fecam_cli.features.encoders import check_int8

        check_int8(context.asked)


def _flags_after_training(context: Context) -> Settings:
    """Return the flags for the later stages, less those that name where the training starts."""
    if context.asked.trains:
        return context.flags.without("backbone", "checkpoint")
    return context.flags


def run_all(context: Context, drawing: Drawing) -> Result | None:
    """Run each stage that is missing or stale, and return the result.

    Returns None where other shards are still at work: the last of them goes on.
    """
    with collecting_warnings() as warnings:
        _check_before_any_work(context, drawing)
        stage = _run_up_to_fit(context)
        if stage is None:
            return None
        with stage.locked() as scoring:
            evaluate.state(scoring).check(scoring.force)
            return evaluate.build(scoring, drawing, warnings, rescore=False)


def _run_up_to_fit(context: Context) -> Context | None:
    """Run the first three stages. Returns the context for the last, or None as `run_all` does."""
    context.close()
    flags = context.flags
    stage = replace(context, own_flags=Settings(), rebuild=False)
    if context.config.trains:
        start = flags.without("backbone") if flags.backbone == TRAINED else flags
        run_train_base(stage.reopened(flags=start))
        stage = stage.reopened(flags=_flags_after_training(context))
    with stage.reopened() as extracting:
        if not run_extract(extracting, keep_borrowed=True):
            return None
    run_fit(stage.reopened(), accept_other_features=True)
    return stage
