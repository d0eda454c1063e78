"""What comes before the stages: `init`, `fetch` and `inspect`."""

import logging
from dataclasses import dataclass

import numpy as np

from fecam_cli.command_settings import NO_DATASET
from fecam_cli.data.catalog import open_dataset
from fecam_cli.data.images import BrokenImageError, open_image
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.features.choice import choose_backbone
from fecam_cli.features.loading import reload_backbone
from fecam_cli.run.config import asked_for
from fecam_cli.run.context import Context
from fecam_cli.run.networks import places
from fecam_cli.run.stages.datasets import refuse_idle_data_flags
from fecam_cli.settings import Settings
from fecam_cli.store.config import format_config
from fecam_cli.store.files import write_file
from fecam_cli.store.transaction import sole_writer

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """How a data set would be read. These fields are the keys of `inspect --json`."""

    dataset: str
    reader: str
    summary: str
    splits: dict[str, int]  # images in each
    test_fraction: float | None  # if the test split is held out
    classes: list[str]  # in the order of their labels
    counts: dict[str, dict[str, int]]  # by class, then by split
    domains: list[str]
    examples: dict[str, str]  # each class's first sample


def init(context: Context) -> None:
    """Write the flags, and the lines of any preset, to `fecam.toml`."""
    path, text = context.directory.toml, format_config(asked_for(context.flags, Settings()).values)
    with sole_writer(context.directory.root):
        if path.exists() and path.read_bytes() == text.encode():
            log.info("%s is current", path)
            return
        if path.exists() and not context.force:
            raise FecamError(f"{path} exists already", "edit it, or add --force to replace it")
        write_file(path, text)
    log.info("Wrote %s. Next: `fecam run`", path)


def fetch(context: Context) -> None:
    """Download the data set and the pretrained weights that the run will need."""
    settings, own_backbone = context.asked, context.directory.backbone
    if settings.dataset:
        log.info("The data set %s is here", open_dataset(settings).name)
    else:
        NO_DATASET.refuse(context.own_flags)
    last = context.files.extraction_of_classifier or context.files.last_extraction
    network = last.source.network if last else None
    if network and not settings.given("backbone", "checkpoint"):
        loaded = reload_backbone(network, places(context))  # at the revision that the run records
        log.info("The weights of %s are here", loaded.network.describe())
        return
    starts_pretrained = settings.adapt or settings.pretrained or "." in (settings.backbone or "")
    trains_from_scratch = settings.epochs and not starts_pretrained
    choice = choose_backbone(settings, own_backbone).following(network)
    is_local = choice.file or (own_backbone.exists() and not settings.backbone)
    if not (trains_from_scratch or is_local):
        from fecam_cli.features.backbones import load_backbone  # torch takes seconds to import

        log.info("The weights of %s are here", load_backbone(choice, settings).network.describe())


def inspect(context: Context) -> Inspection:
    """List the data set that the settings name, and warn of what looks wrong in it."""
    dataset = open_dataset(context.asked, download=False)
    refuse_idle_data_flags(context.own_flags, dataset)
    splits, train = dataset.splits, dataset.train
    for split, samples in splits.items():
        _warn_of_unreadable_images(split, samples)
    for split in ("train", "test"):
        if absent := [name for name in train.class_names if name not in splits[split].by_class]:
            log.warning("%s has no image of %s", split, some(absent))
    return Inspection(
        dataset=dataset.name,
        reader=dataset.reader,
        summary=dataset.describe(),
        splits={split: len(samples) for split, samples in splits.items()},
        test_fraction=dataset.settings.test_fraction,
        classes=train.class_names,
        counts={
            name: {split: len(each.by_class.get(name, ())) for split, each in splits.items()}
            for name in train.class_names
        },
        domains=train.domain_names,
        examples={name: train.ids_of(rows[:1])[0] for name, rows in train.by_class.items()},
    )


def _warn_of_unreadable_images(split: str, samples: Samples) -> None:
    """Warn of the files that a split lacks, and of whatever opening its first image shows."""
    is_missing = samples.file_signatures == 0  # a file that is not there has no signature
    if missing := samples.ids_of(np.flatnonzero(is_missing)):
        log.warning("%s lacks %s: %s", split, counted(len(missing), "file"), some(missing, 3))
    try:
        open_image(samples.images_of(slice(1))[0], warn=lambda text: log.warning("%s", text))
    except BrokenImageError as error:
        log.warning("%s", error)
