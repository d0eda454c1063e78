"""Writing the feature store: from images, alone or in shards, or from a file of features."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fecam_cli import machine
from fecam_cli.data import leaks
from fecam_cli.data.dataset import Dataset
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, UsageError
from fecam_cli.records import Source
from fecam_cli.run.config import EXTRACTION_SETTINGS
from fecam_cli.run.context import Context
from fecam_cli.run.files import RunFiles
from fecam_cli.run.networks import chosen_backbone, places
from fecam_cli.run.protocol import split_into_tasks
from fecam_cli.run.stages.state import State
from fecam_cli.run.stages.unseen import with_unseen_test_images
from fecam_cli.run.writer import Undoable
from fecam_cli.settings import Settings, names_in
from fecam_cli.store.checkpoint import CheckpointHeader
from fecam_cli.store.features import Features, FeaturesHeader, Splits, in_blocks, write_store
from fecam_cli.store.parts import ExtractionJob, JobEndedError
from fecam_cli.store.transaction import sole_writer, transaction

if TYPE_CHECKING:
    from fecam_cli.features.extraction import Extraction

log = logging.getLogger(__name__)


def _replace_store(context: Context, header: FeaturesHeader, splits: Splits) -> FeaturesHeader:
    """Write the feature store. One that the added classes cannot join is a step for `undo`."""
    files = context.files
    network = files.stats.source.network if files.stats else None
    is_other_network = network is not None and not network.is_same_as(header.source.network)
    undoable = None
    if files.added_classes and files.store and is_other_network:
        undoable = Undoable("the change of features", also_restores=files.own_store_files)
    if files.owns_store:
        changing = context.writer.changing(files, undoable)
    else:
        changing = transaction(files.store_folder)
    with changing as change:
        header = write_store(change, files.store_folder, header, splits)
        files.close()
    log.info("Wrote %s: %s", files.store_folder, header.describe())
    return header


def excluded_classes(files: RunFiles, names: list[str], warn: bool = False) -> frozenset[str]:
    """Return those of a data set's classes that a new store leaves out.

    It raises an error if that is all of them. A store outside the run keeps every class.
    """
    if not files.owns_store:
        return frozenset()
    excluded = files.excluded_among(names, warn)
    if len(excluded) == len(names):
        raise FecamError(
            "this run has forgotten or changed every class of the data set, so it takes none of "
            "its images",
            "use `fecam evaluate FOLDER`, or extract them in another --run-dir",
        )
    return excluded


def import_features(context: Context, paths: Sequence[Path]) -> None:
    """Make the feature store from files of arrays, unless it holds those very features."""
    from fecam_cli.features.array_files import read_features  # it loads Pillow

    source, splits, val_digest = read_features(paths)
    with context.locked() as context:
        files, folder = context.files, context.files.store_folder
        old = files.store.header if files.store else None
        is_same = old is not None and old.source.samples == source.samples
        if old and is_same and old.val_samples == val_digest and not context.rebuild:
            log.info("%s is current", folder)
            return
        if files.shares_store and files.has_store_files and not context.asked.features:
            raise UsageError(f"{folder} is shared", "to replace it, name it with --features")
        if folder in files.damage and not context.force:
            raise files.damage[folder]
        if old and not (is_same or context.force):
            raise FecamError(
                f"{folder} holds other features ({old.source.describe()})",
                "add --force to replace it, or choose another --run-dir",
            )
        train = splits["train"][0]
        excluded = excluded_classes(files, train.class_names, warn=True)

        def in_store_order(split: str) -> tuple[Samples, Iterator[Features]]:
            samples, features = splits[split]
            samples, rows = samples.without(excluded)
            order = samples.grouped() if split == "train" else np.arange(len(samples))
            return samples.take(order), (features[block] for block in in_blocks(rows[order]))

        header = FeaturesHeader(
            identity=source.identity,
            source=source,
            class_names=train.class_names,
            domain_names=train.domain_names,
            val_samples=val_digest,
        )
        with sole_writer(folder):
            ordered = {split: in_store_order(split) for split in splits}
            _replace_store(context, header.without(excluded), ordered)


def extract_features(
    context: Context, dataset: Dataset, state: State, judge: Callable[[Context], State]
) -> bool:
    """Compute this process's share of the store. Returns whether it was the one to finish it.

    Shards work side by side, and take the locks only to begin and to finish. `state` is the store's
    state before the locks, and `judge` gives it again if another process has changed it since.
    """
    extraction = _prepare(context, dataset, resume=state.condition == "unfinished")
    before, job = context.files, extraction.job
    forgotten, checkpoint = before.forgotten, chosen_backbone(context).checkpoint
    context.close()  # its files are to be replaced
    index, count = map(int, (extraction.settings.shard or "0/1").split("/"))
    index, count = index * machine.world_size() + machine.rank(), count * machine.world_size()

    with ExitStack() as locks:

        def take_locks() -> None:
            locks.enter_context(sole_writer(context.directory.root))
            locks.enter_context(sole_writer(before.store_folder))

        take_locks()
        with context.reopened() as now:
            if now.files.forgotten != forgotten:
                raise FecamError("a class was forgotten meanwhile", "run the command again")
            theirs = now.files.extraction_job
            has_joined = theirs is not None and theirs.is_same_as(job)
            if (
                theirs != before.extraction_job
                or now.files.last_extraction != before.last_extraction
            ):
                state = judge(now)
                if not state.should_build(now.force, now.rebuild):
                    return machine.rank() == 0
                if state.condition == "unfinished" and not has_joined:
                    # Another shard has just begun, in the precision of its hardware: follow it.
                    locks.close()
                    return extract_features(now, dataset, state, judge)
            if not has_joined:
                now.files.parts.discard()
            now.files.parts.begin(job)
        if count > 1:
            locks.close()
        with suppress(JobEndedError):  # `_finish` says so
            extraction.compute(job.shard(index, count))
        take_locks()
        with context.reopened() as now:
            return _finish(now, dataset, extraction, checkpoint)


def _prepare(context: Context, dataset: Dataset, resume: bool) -> "Extraction":
    """Load the network, and describe the store to be. Resumed work keeps its very network."""
    files, config = context.files, context.config
    settings = dataset.settings.over(config.extraction.values.without("data"))
    choice = chosen_backbone(context)
    log.info("%s", dataset.describe())

    import timm  # it takes seconds to import
    import torch

    from fecam_cli.data.levels import check_levels
    from fecam_cli.features.backbones import load_backbone
    from fecam_cli.features.encoders import new_encoder
    from fecam_cli.features.extraction import Extraction
    from fecam_cli.features.loading import reload_backbone, require_network, stem_setting

    if resume and files.extraction_job:
        begun_with = require_network(files.extraction_job.header.source.network)
        backbone = reload_backbone(begun_with, replace(places(context), insist=False))
        encoder = new_encoder(backbone, settings, begun_with.precision)
    else:
        backbone = load_backbone(choice, settings)
        check_levels(dataset.train.images_of(), backbone.network.preprocessing.levels)
        encoder = new_encoder(backbone, settings)
    network = encoder.network
    if context.flags.given("protocol") and not files.stats:  # refuse now what `fit` would refuse
        leaks.check_tasks(network, split_into_tasks(config, dataset.train, settings)[0])

    # Task flags are handed on to `fit`. Lines of fecam.toml are not, since they may yet change.
    unset = {name: None for name in names_in("protocol") if name in config.from_toml}
    unset.pop("scenario", None)  # it decides how the images are listed
    used = replace(
        settings.without("machine"),
        backbone=choice.name or network.name,
        img_size=network.preprocessing.size,
        amp=network.precision.endswith("16"),
        **unset,
    )
    used = used.over(stem_setting(network)).over(Settings(int8=network.is_int8 or None))
    excluded = excluded_classes(files, dataset.train.class_names, warn=True)
    splits = {name: split.without(excluded)[0] for name, split in dataset.splits.items()}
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
        given=replace(config.extraction.chosen.only(*EXTRACTION_SETTINGS), **unset).given(),
        settings=used.given(),
        source=source,
        class_names=dataset.train.class_names,
        domain_names=dataset.train.domain_names,
        val_samples=dataset.val_digest,
        val_size=len(splits.get("val", ())),
        versions={"torch": str(torch.__version__), "timm": timm.__version__},
    )
    shards = int(settings.shard.split("/")[1]) if settings.shard else machine.world_size()
    job = ExtractionJob(header=header.without(excluded), shards=shards)
    return Extraction(job, files.parts, splits, encoder, settings)


def _finish(
    context: Context,
    dataset: Dataset,
    extraction: "Extraction",
    checkpoint: CheckpointHeader | None,
) -> bool:
    """Put the store together if the parts cover every row. Returns whether they did."""
    from fecam_cli.features.embedding import list_skipped

    files, job = context.files, extraction.job
    if files.extraction_job is None or not files.extraction_job.is_same_as(job):
        log.info("Another process has finished or replaced this extraction")
        return False
    if files.parts.missing(job):
        log.info("This shard is done; %s", files.parts.describe_missing(job))
        return False
    header, splits = with_unseen_test_images(*extraction.assemble(), dataset, checkpoint)
    header = _replace_store(context, header, splits)
    list_skipped([each.reason for each in header.skipped])
    return True
