"""Stage 1: train a backbone on the base task. This module decides; `training_run` trains."""

import logging
from dataclasses import replace

import numpy as np

from fecam_cli import machine
from fecam_cli.data.protocol import plan_tasks
from fecam_cli.errors import UsageError
from fecam_cli.records import Task, digest
from fecam_cli.settings import Settings
from fecam_cli.stages.datasets import listing, load_dataset
from fecam_cli.stages.request import Request, differences
from fecam_cli.store.checkpoint import CheckpointHeader, read_checkpoint, read_checkpoint_header
from fecam_cli.store.files import sole_writer

log = logging.getLogger(__name__)

GROUPS = ("data", "tasks", "network", "training")


def named_changes(header: CheckpointHeader, wanted: Settings) -> list[str]:
    """The settings that differ from a checkpoint's. Later tasks do not touch the backbone."""
    asked = replace(wanted, increment=None, shots=None, amp=None).given()
    return differences(header.settings | header.given, asked)


def _changes(header: CheckpointHeader, wanted: Settings, samples: str) -> list[str]:
    """Data and tasks count only through `samples`, so a data set may be moved."""
    if samples != header.samples:
        return named_changes(header, wanted) or ["the base task's images have changed"]
    return named_changes(header, replace(wanted.without("data", "tasks"), seed=wanted.seed))


def train_base(request: Request) -> CheckpointHeader | None:
    """Returns the finished checkpoint's header, in the first of torchrun's processes."""
    if request.settings.epochs == 0:
        raise UsageError("--epochs is 0, so there is nothing to train: raise it")
    turn = sole_writer(request.run.root)
    if machine.world_size() > 1:
        from fecam_cli.stages.training_run import as_team

        turn = as_team(request.settings, turn)
    with turn:
        header = _train_base(request)
    return header if machine.rank() == 0 else None


def _train_base(request: Request) -> CheckpointHeader | None:
    run = request.run
    unfinished = request.existing(run.training, read_checkpoint_header)
    earlier = unfinished or request.existing(run.backbone, read_checkpoint_header)
    given = request.chosen(*GROUPS, earlier=earlier)
    given = request.remembered(given, "batch_size", "amp", earlier=earlier)

    # Hours of training are not made stale by a few more images, and outlive their deletion.
    may_stay = None if unfinished or request.redo else earlier
    if may_stay and not named_changes(may_stay, given):
        log.info("%s is current", run.backbone)
        return may_stay

    dataset, data_settings = load_dataset(given)
    train = listing(dataset, dataset.train)
    tasks, task_settings = plan_tasks(train, given)
    base = Task(classes=list(train.by_class)) if given.upper_bound else tasks[0]
    rows = np.concatenate([train.rows(base, name) for name in base.classes])
    samples = digest(dataset.name, base.classes, [train.ids[row] for row in rows])
    changes = _changes(earlier, given, samples) if earlier else []
    if may_stay and not changes:
        log.info("%s is current", run.backbone)
        return may_stay
    request.allow_changes(run.training if unfinished else run.backbone, changes)

    from fecam_cli.stages.training_run import train_backbone  # torch takes seconds to import

    settings = data_settings.over(task_settings).over(given).over(request.settings.only("machine"))
    if request.flags.shots is None:  # only a flag is handed on: fecam.toml speaks for itself
        settings = replace(settings, shots=None)
    begun = request.existing(run.training, read_checkpoint) if unfinished and not changes else None
    return train_backbone(run, dataset, base, samples, given, settings, begun)
