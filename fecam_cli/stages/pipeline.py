"""The commands around the stages: `init`, `fetch` and `run`."""

import logging
from dataclasses import replace

from fecam_cli.data.catalog import known_name
from fecam_cli.errors import FecamError
from fecam_cli.records import TRAINED
from fecam_cli.report.results import Result
from fecam_cli.stages import networks
from fecam_cli.stages.datasets import DEFAULT_DATASET, load_dataset
from fecam_cli.stages.evaluate import evaluate
from fecam_cli.stages.extract import extract, held, latest_header, wanted
from fecam_cli.stages.fit import fit
from fecam_cli.stages.inputs import open_store
from fecam_cli.stages.outputs import Drawing
from fecam_cli.stages.request import Request, expanded
from fecam_cli.stages.train_base import train_base
from fecam_cli.store.config import format_config
from fecam_cli.store.features import FeaturesHeader, store_exists
from fecam_cli.store.files import sole_writer, write_file
from fecam_cli.store.stats import read_stats_header

log = logging.getLogger(__name__)

_ON_IMAGES = ("data", "network", "training")


def init(request: Request) -> None:
    path, text = request.run.config, format_config(expanded(request.flags))
    with sole_writer(request.run.root):
        if path.exists() and path.read_bytes() == text.encode():
            log.info("%s is current", path)
            return
        if path.exists() and not request.force:
            raise FecamError(f"{path} exists already: edit it, or add --force to replace it")
        write_file(path, text)
    log.info("Wrote %s. Next: `fecam run`", path)


def fetch(request: Request) -> None:
    """Download what a run will need, for nodes that have no network."""
    settings = request.settings
    if settings.dataset:
        log.info("The data set %s is here", load_dataset(settings)[0].name)
    from_scratch = settings.epochs and not (settings.pretrained or "." in (settings.backbone or ""))
    choice = networks.choose(request.run, settings)
    if not from_scratch and not choice.file:
        log.info("The weights of %s are here", networks.load(choice, settings).network.describe())


def _names_only_a_store(request: Request) -> bool:
    """Such a run cannot make the store, since nothing says what from."""
    run, settings = request.run, request.settings
    described = settings.given(*_ON_IMAGES) or run.backbone.exists() or run.training.exists()
    return settings.features is not None and not described


def _is_input(request: Request, store: FeaturesHeader) -> bool:
    """A shared store is only read. So is an imported one, unless flags ask for images."""
    imported = store.source.network is None and not request.flags.given(*_ON_IMAGES)
    return imported or request.settings.features is not None


def _check_input(request: Request, store: FeaturesHeader) -> None:
    if store.source.network is None:
        return
    folder, want = request.features(), wanted(request, store)
    if changes := want.changes(store):
        raise FecamError(
            f"the store {folder} was made with other settings ({'; '.join(changes)}): "
            "leave those settings out, or leave out --features"
        )
    if reason := want.staleness(store):
        log.warning("using %s as it is, though %s", folder, reason)


def wants_training(request: Request, store: FeaturesHeader | None) -> bool:
    """`run` trains where the settings describe training, or the run is on its own backbone."""
    run, settings = request.run, networks.preferring_trained(request).settings
    if (
        settings.epochs == 0
        or _names_only_a_store(request)
        or (store and _is_input(request, store))
    ):
        return False
    if settings.given("training") or settings.upper_bound:
        return True
    name = settings.backbone or settings.checkpoint
    if store and not name:
        network = store.source.network
        borrowed = "checkpoint" in store.given or store.given.get("backbone", TRAINED) != TRAINED
        if network is None or borrowed:
            return False
        name = network.name
    if name not in (None, TRAINED):
        return False
    fresh = not store_exists(request.features())  # a damaged store is no cue for the demo
    on_digits = known_name(settings.dataset) == DEFAULT_DATASET if settings.dataset else fresh
    return name == TRAINED or on_digits or run.backbone.exists() or run.training.exists()


def run_all(request: Request, until: int | None, drawing: Drawing) -> Result | None:
    """Returns nothing where other shards are still at work: the last of them goes on."""
    request, run = replace(request, in_pipeline=True), request.run
    fitted = request.existing(run.stats, read_stats_header)
    if (folder := request.features(fitted)) != run.features:
        request = request.with_flags(features=str(folder))
    if _names_only_a_store(request):
        open_store(folder).close()  # says why, if it is missing, unfinished or damaged
    store, plan = held(request, folder)
    on_images = request.settings.given(*_ON_IMAGES)
    if fitted and fitted.features is None and not (store or on_images):
        raise FecamError(
            f"{run.stats} was made by `fecam add`, so there are no stages to run: "
            "try `fecam predict`, or choose another --run-dir"
        )

    if wants_training(request, latest_header(folder, store, plan)):
        train_base(
            request.with_flags(backbone=None) if request.flags.backbone == TRAINED else request
        )
        if request.settings.given("training"):
            request = request.with_flags(backbone=TRAINED)
    if store and _is_input(request, store):
        _check_input(request, store)
    elif not extract(request):
        return None
    fit(request, until)
    return evaluate(request, drawing)
