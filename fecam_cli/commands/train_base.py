"""`train-base`: train a backbone on the base task."""

import logging
from contextlib import suppress
from dataclasses import replace

from fecam_cli import machine
from fecam_cli.data.samples import Samples
from fecam_cli.run.plan import plan
from fecam_cli.run.request import Request
from fecam_cli.run.stages.train_base import AdaptOnPhotos, TrainBase
from fecam_cli.store.checkpoint import (
    CheckpointHeader,
    Tensors,
    encode_checkpoint,
    read_checkpoint,
)
from fecam_cli.store.files import DamagedFileError, write_file
from fecam_cli.store.transaction import sole_writer

log = logging.getLogger(__name__)


def train_base(request: Request, photos: Samples | None = None) -> CheckpointHeader | None:
    """The finished checkpoint's header, in the first of torchrun's processes.

    `photos` are the base task, where there is no data set.
    """
    turn = sole_writer(request.run.root)
    if machine.world_size() > 1:
        from fecam_cli.training.job import joined

        turn = joined(request.settings, turn)
    with turn, plan(request) as current:
        stage = AdaptOnPhotos(current, photos) if photos else current.train_base
        header = _train(stage) if stage.begin() else current.held.backbone
    return header if machine.rank() == 0 else None


def _train(stage: TrainBase) -> CheckpointHeader | None:
    request, held, run = stage.request, stage.held, stage.run
    dataset = stage.fetch_data()
    base, samples, resolved = stage.base_task(dataset)
    settings = resolved.over(stage.settings).over(request.settings.only("machine"))
    if request.flags.shots is None:  # only a flag is handed on: fecam.toml speaks for itself
        settings = replace(settings, shots=None)
    begun = None
    if held.training and not stage.verdict.reasons:
        with suppress(*[DamagedFileError] * request.force):
            begun = read_checkpoint(run.training)

    from fecam_cli.training.job import TrainingJob  # torch takes seconds to import

    def keep(header: CheckpointHeader, state: Tensors) -> None:
        write_file(run.training, encode_checkpoint(header, state))

    finished = TrainingJob(
        dataset=dataset,
        task=base,
        samples=samples,
        given=stage.settings,
        settings=settings,
        output=run.backbone,
        begun=begun,
        keep=keep,
    ).run()
    if finished is None:
        return None
    step = "the retraining of the backbone" if run.backbone.exists() else None
    with held.changing(step, [run.backbone, *held.store_files]) as change:
        change.stage(run.backbone).write_bytes(encode_checkpoint(*finished))
        change.remove(run.training)
    log.info("Wrote %s", run.backbone)
    return finished[0]
