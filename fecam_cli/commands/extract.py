"""`extract`: write the features of every image, alone or as one of several shards."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from fecam_cli import machine
from fecam_cli.commands.import_features import import_features
from fecam_cli.data import leaks
from fecam_cli.errors import FecamError
from fecam_cli.features.encoders import new_encoder
from fecam_cli.features.loading import reload_backbone, require_network, stem_setting
from fecam_cli.records import Source
from fecam_cli.run.plan import Plan, plan
from fecam_cli.run.protocol import plan_as_typed
from fecam_cli.run.request import Request
from fecam_cli.settings import Settings
from fecam_cli.store.features import FeaturesHeader
from fecam_cli.store.parts import ExtractionJob
from fecam_cli.store.transaction import sole_writer

if TYPE_CHECKING:
    from fecam_cli.features.extraction import Extraction

log = logging.getLogger(__name__)


def _prepare(current: Plan) -> "Extraction":
    """List the images and load the network: the one that any unfinished work was done with."""
    request, held, stage = current.request, current.held, current.extract
    dataset = stage.fetch_data()
    settings = dataset.settings.over(stage.settings.without("data"))
    log.info("%s", dataset.describe())

    import timm
    import torch

    from fecam_cli.features.backbones import load_backbone
    from fecam_cli.features.extraction import Extraction

    if held.job and stage.verdict.state == "unfinished":
        backbone = reload_backbone(require_network(held.job.header.source.network), request.places)
        precision = backbone.network.precision
    else:
        backbone, precision = load_backbone(stage.choice, settings), None
    if request.flags.given("tasks") and not (held.stats and request.in_pipeline):
        leaks.check_tasks(backbone.network, plan_as_typed(request, dataset.train, settings)[0])
    encoder = new_encoder(backbone, settings, precision)
    network = encoder.network

    # Task flags are handed on to `fit`. Those in fecam.toml are not, as it may yet change.
    written = dict.fromkeys(set(request.from_file("tasks")) - {"scenario"})
    amp, size = network.precision.endswith("16"), network.preprocessing.size
    resolved = replace(settings.without("machine"), amp=amp, img_size=size, **written)
    resolved = resolved.over(stem_setting(network)).over(Settings(int8=network.is_int8 or None))
    gone = held.forgotten_among(dataset.train.class_names, aloud=True) if held.owns_store else ()
    splits = {name: split.without(gone)[0] for name, split in dataset.splits.items()}
    source = Source(
        dataset=dataset.name,
        samples=dataset.digest,
        sizes={name: len(split) for name, split in splits.items() if name != "val"},
        network=network,
        width=encoder.feature_dim,
        non_negative=False,  # not known until the end
    )
    header = FeaturesHeader(
        identity=source.identity,
        given=replace(stage.given, **written).given(),
        settings=resolved.given() | {"backbone": stage.choice.name or network.name},
        source=source,
        class_names=dataset.train.class_names,
        domain_names=dataset.train.domain_names,
        val_samples=dataset.val_digest,
        val_size=len(splits.get("val", ())),
        versions={"torch": str(torch.__version__), "timm": timm.__version__},
    )
    shards = int(settings.shard.split("/")[1]) if settings.shard else machine.world_size()
    job = ExtractionJob(header=header.without(gone), shards=shards)
    return Extraction(job, held.parts, splits, encoder, settings)


class _OvertakenError(Exception):
    """Another shard has begun the same extraction meanwhile, in the precision of its hardware."""


def _join(first: Plan, job: ExtractionJob) -> bool:
    """Begin the job or join it, unless another process has done it since the `first` plan."""
    with plan(first.request) as now:
        held, theirs = now.held, now.held.job and now.held.job.header
        if held.forgotten != first.held.forgotten:
            raise FecamError("a class was forgotten meanwhile: run the command again")
        changed = now.extract.record != first.extract.record or held.job != first.held.job
        if changed and not now.extract.begin():
            return False
        same_val = theirs and theirs.val_samples in (None, job.header.val_samples)
        if not (theirs and theirs.identity == job.header.identity and same_val):
            if theirs and held.job != first.held.job and now.extract.verdict.state == "unfinished":
                raise _OvertakenError
            if theirs and job.shards > 1 and not now.request.force:
                reasons = "; ".join(now.extract.staleness(theirs)) or "their settings have changed"
                raise FecamError(
                    f"the shards in {held.folder} cannot be mixed with this one, as "
                    f"{reasons} since: add --force to start all shards anew"
                )
            held.parts.discard()
        held.parts.begin(job)
    return True


def _finish(first: Plan, extraction: "Extraction") -> bool:
    """Put the store together, if the parts cover every row."""
    from fecam_cli.features.embedding import list_skipped

    with plan(first.request) as now:
        held, job = now.held, extraction.job
        if not held.job or held.job.header.identity != job.header.identity:
            log.info("Another process has finished or replaced this extraction")
            return False
        if held.parts.missing(job):
            log.info("This shard is done; %s", held.parts.describe_missing(job))
            return False
        header = held.replace_store(*extraction.assemble())
    list_skipped([each.reason for each in header.skipped])
    return True


def extract(request: Request) -> bool:
    """Whether the store is ready. That is so in just one of the processes that share the work."""
    with plan(request) as first, ExitStack() as turn:

        def take_turn() -> None:
            for folder in (request.run.root, first.held.folder):
                turn.enter_context(sole_writer(folder))

        if not first.extract.begin():
            return machine.rank() == 0
        if files := first.extract.imported_files:
            first.held.close()
            import_features(request, files)
            return True
        extraction = _prepare(first)
        first.held.close()  # its files are to be replaced
        index, count = map(int, (extraction.settings.shard or "0/1").split("/"))
        index, count = index * machine.world_size() + machine.rank(), count * machine.world_size()
        take_turn()
        try:
            if not _join(first, extraction.job):
                return machine.rank() == 0
        except _OvertakenError:
            turn.close()
            return extract(request)
        if count > 1:  # shards work side by side, and take turns only to begin and to finish
            turn.close()
        extraction.compute(extraction.job.shard(index, count))
        take_turn()
        return _finish(first, extraction)
