"""`train-base`: train a backbone on the base task."""

import logging
from contextlib import suppress
from dataclasses import replace

from fecam_cli import machine
from fecam_cli.run.plan import Plan, plan
from fecam_cli.run.request import Request
from fecam_cli.store.checkpoint import (
    CheckpointHeader,
    Tensors,
    encode_checkpoint,
    read_checkpoint,
)
from fecam_cli.store.files import DamagedFileError, write_file
from fecam_cli.store.transaction import sole_writer

log = logging.getLogger(__name__)


def train_base(request: Request) -> CheckpointHeader | None:
    """The finished checkpoint's header, in the first of torchrun's processes."""
    turn = sole_writer(request.run.root)
    if machine.world_size() > 1:
        from fecam_cli.training.job import joined

        turn = joined(request.settings, turn)
    with turn, plan(request) as current:
        header = _train(current) if current.train_base.begin() else current.held.backbone
    return header if machine.rank() == 0 else None


def _train(current: Plan) -> CheckpointHeader | None:
    request, held, stage = current.request, current.held, current.train_base
    run = request.run
    dataset = stage.fetch_data()
    base, samples, resolved = stage.base_task(dataset)
    settings = resolved.over(stage.settings).over(request.settings.only("machine"))
    if request.flags.shots is None:  # only a flag is handed on: fecam.toml speaks for itself
        settings = replace(settings, shots=None)
    begun = None
    if held.training and not stage.verdict.reasons:
        with suppress(*[DamagedFileError] * request.force):
            begun = read_checkpoint(run.training)

    from fecam_cli.training.job import train_backbone  # torch takes seconds to import

    def keep(header: CheckpointHeader, state: Tensors) -> None:
        write_file(run.training, encode_checkpoint(header, state))

    finished = train_backbone(dataset, base, samples, stage.settings, settings, begun, keep)
    if finished is None:
        return None
    step = "the retraining of the backbone" if run.backbone.exists() else None
    with held.changing(step, [run.backbone, *held.store_files]) as change:
        change.stage(run.backbone).write_bytes(encode_checkpoint(*finished))
        change.remove(run.training)
    log.info("Wrote %s", run.backbone)
    return finished[0]
