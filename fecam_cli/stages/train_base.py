"""Stage 1: train a backbone on the base task. This module decides; `training_run` trains."""

import logging
from dataclasses import replace

import numpy as np

from fecam_cli import machine
from fecam_cli.data.protocol import plan_tasks
from fecam_cli.errors import UsageError
from fecam_cli.records import TRAINED, Task, digest
from fecam_cli.settings import Settings
from fecam_cli.stages.datasets import listing, load_dataset
from fecam_cli.stages.request import Request, differences
from fecam_cli.store.checkpoint import CheckpointHeader, read_checkpoint_header
from fecam_cli.store.files import sole_writer

log = logging.getLogger(__name__)

GROUPS = ("data", "tasks", "network", "training")


def changes(header: CheckpointHeader, wanted: Settings, samples: str) -> list[str]:
    """Why a checkpoint is not the one wanted. Data and tasks count only through `samples`."""
    recipe = Settings(seed=wanted.seed, batch_size=wanted.batch_size)
    found = differences(header.settings, recipe.over(wanted.only("network", "training")).given())
    if samples != header.samples:
        named = differences(header.settings, wanted.given("data", "tasks"))
        found = list(dict.fromkeys(found + (named or ["the base task's images have changed"])))
    return found


def agrees(header: CheckpointHeader, wanted: Settings) -> bool:
    """Hours of training are not made stale by a few more images, and outlive their deletion."""
    return not differences(header.settings | header.given, wanted.given())


def train_base(request: Request) -> CheckpointHeader | None:
    """Returns the finished checkpoint's header, in the first of torchrun's processes."""
    if request.settings.epochs == 0:
        raise UsageError("--epochs is 0, so there is nothing to train: raise it")
    if request.settings.backbone == TRAINED:
        raise UsageError("train-base takes an architecture, such as --backbone resnet18")
    turn = sole_writer(request.run.root)
    if machine.world_size() > 1:
        from fecam_cli.stages.training_run import as_team

        turn = as_team(request.settings, turn)
    with turn:
        return _train_base(request)


def _train_base(request: Request) -> CheckpointHeader | None:
    run = request.run
    unfinished = request.existing(run.training, read_checkpoint_header)
    finished = request.existing(run.backbone, read_checkpoint_header)
    earlier = unfinished or finished
    given = request.chosen(*GROUPS, earlier=earlier and earlier.given)
    batch_size = request.settings.batch_size or (earlier and earlier.given.get("batch_size"))
    given = replace(given, batch_size=batch_size)

    if finished and not unfinished and not request.redo and agrees(finished, given):
        log.info("%s is current", run.backbone)
        return finished

    dataset, data_settings = load_dataset(given)
    train = listing(dataset, dataset.train)
    tasks, task_settings = plan_tasks(train, given)
    base = Task(classes=list(train.by_class)) if given.upper_bound else tasks[0]
    rows = np.concatenate([train.rows(base, name) for name in base.classes])
    samples = digest(dataset.name, base.classes, [train.ids[row] for row in rows])

    resume = unfinished is not None and not changes(unfinished, given, samples)
    if earlier and not resume:
        found = changes(earlier, given, samples)
        if not found and not request.redo:
            log.info("%s is current", run.backbone)
            return finished
        request.allow_changes(run.training if unfinished else run.backbone, found)

    from fecam_cli.stages.training_run import train_backbone  # torch takes seconds to import

    settings = data_settings.over(task_settings).over(given).over(request.settings.only("machine"))
    return train_backbone(run, dataset, base, samples, given, settings, resume)
