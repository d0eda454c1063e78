"""`fetch`: download what a run will need, for nodes that have no network."""

import logging

from fecam_cli.data.catalog import open_dataset
from fecam_cli.features.choice import choose_backbone
from fecam_cli.features.loading import reload_backbone
from fecam_cli.run.contents import Contents
from fecam_cli.run.request import Request

log = logging.getLogger(__name__)


def fetch(request: Request) -> None:
    settings, own = request.settings, request.run.backbone
    if settings.dataset:
        log.info("The data set %s is here", open_dataset(settings).name)
    else:
        request.refuse(["data_dir"], "no data set is named: add --dataset or --preset")
    from_scratch = settings.epochs and not (
        settings.adapt or settings.pretrained or "." in (settings.backbone or "")
    )
    with Contents(request) as held:
        header = held.stats or (held.store.header if held.store else None)
    network = header.source.network if header else None
    if network and not settings.given("backbone", "checkpoint"):
        loaded = reload_backbone(network, request.places)
        log.info("The weights of %s are here", loaded.network.describe())
        return
    choice = choose_backbone(settings, own).following(network)
    if not (from_scratch or choice.file or (own.exists() and not settings.backbone)):
        from fecam_cli.features.backbones import load_backbone

        log.info("The weights of %s are here", load_backbone(choice, settings).network.describe())
