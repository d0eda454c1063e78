"""The encoder for each job: the network in torch, or its graph in ONNX Runtime."""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fecam_cli import gpus
from fecam_cli.errors import FecamError, GraphError, MissingExtraError, UsageError
from fecam_cli.features import graphs
from fecam_cli.features.embedding import Encodes
from fecam_cli.features.graphs import Loader, can_make_graphs, graph_name, is_installed
from fecam_cli.features.loading import Places, graph_cache_file, reload_backbone, require_network
from fecam_cli.features.runtime import GraphEncoder
from fecam_cli.records import INT8, ONNX, Network
from fecam_cli.settings import Settings
from fecam_cli.store.files import CannotWriteError, write_file

if TYPE_CHECKING:
    from fecam_cli.features.backbone import Backbone

log = logging.getLogger(__name__)


def new_encoder(backbone: "Backbone", settings: Settings, precision: str | None = None) -> Encodes:
    """Return the encoder for a new store or classifier. Begun work brings its `precision`."""
    if precision == INT8 or (settings.int8 and not precision):
        network = backbone.network.in_precision(int8=True)
        return _int8_encoder(network, graphs.cache_file(network), settings, lambda: backbone)

    from fecam_cli.features.encoder import Encoder

    return Encoder(backbone, settings, precision)


def exact_encoder(network: Network | None, places: Places, settings: Settings) -> Encodes:
    """Return an encoder that gives the features that a classifier has learned from.

    In float32 on a CPU that is the network's graph, which needs no torch.
    """
    network = require_network(network)
    if graphs.is_bundled(network, places.run_dir):
        return graphs.open_bundled(network, places.run_dir, settings)
    if network.precision == "float32" and network.tensors:  # only the weights can give it those
        encoder = _cached_encoder(network, places, settings)
        if encoder:
            return encoder
    if not is_installed("torch"):
        raise FecamError(
            f"torch is not installed, and {places.run_dir} has no copy of the network "
            f"{network.describe()} that runs without it",
            "hand the run over with `fecam bundle FOLDER` on a machine that has torch",
        )
    if network.is_int8:
        if network.probe is None:  # only the weights can give the record one
            network = reload_backbone(network, places).network
        load = partial(reload_backbone, network, places)
        return _int8_encoder(network, graph_cache_file(network, places), settings, load)
    backbone = reload_backbone(network, places)

    from fecam_cli.features.encoder import Encoder

    # Float32 stays float32; 16 bits stay 16 bits on hardware that has them.
    if network.precision == "float32":
        settings = settings.over(Settings(amp=False))
    return Encoder(backbone, settings)


def fastest_encoder(network: Network | None, places: Places, settings: Settings) -> Encodes:
    """Return the encoder for answers. On a CPU that is a graph, even for a network in 16 bits."""
    network = with_precision(network, settings)
    if not graphs.is_bundled(network, places.run_dir):
        if network.is_int8 and is_installed("onnxruntime", "torch"):
            load = partial(reload_backbone, network, places)
            return _int8_encoder(network, graph_cache_file(network, places), settings, load)
        encoder = _cached_encoder(network, places, settings)
        if encoder:
            return encoder
    return exact_encoder(network, places, settings)


def with_precision(network: Network | None, settings: Settings) -> Network:
    """Return a classifier's network in the precision that `--int8` or `--no-int8` asks for."""
    network = require_network(network)
    if settings.int8 in (None, network.is_int8):
        return network
    asked = network.in_precision(int8=bool(settings.int8))
    log.info(
        "Answering in %s with classes that were learned in %s", asked.precision, network.precision
    )
    return asked


def check_int8(settings: Settings) -> None:
    """Raise whatever keeps a network from running in int8."""
    is_needed = {
        "--no-amp": settings.amp,
        "--no-compile": settings.compile,
        "--device cpu": settings.device not in (None, "auto", "cpu"),
    }
    flags = " ".join(flag for flag, needed in is_needed.items() if needed)
    if flags:
        raise UsageError(
            "a network in int8 runs in ONNX Runtime on the CPU", f"give {flags}, or --no-int8"
        )
    if not is_installed("onnxruntime"):
        raise MissingExtraError("--int8", "onnx")


def bundle_graphs(network: Network | None, places: Places, settings: Settings) -> dict[str, bytes]:
    """Return a bundle's graphs by file name: the network's, and any that `--int8` asks for."""
    network = require_network(network)
    wanted = {graph_name(each): each for each in (network, with_precision(network, settings))}
    try:
        return {name: _proven_graph(each, places) for name, each in wanted.items()}
    except GraphError as error:
        raise FecamError(
            str(error), "hand over the run directory, to a machine with torch"
        ) from error


def _proven_graph(network: Network, places: Places) -> bytes:
    """Return the network's graph from the run's own bundle, else the cache, else made now."""
    if graphs.is_bundled(network, places.run_dir):
        graphs.check_bundled(network, places.run_dir)
        return (places.run_dir / graph_name(network)).read_bytes()
    cached = graphs.read_cached(graph_cache_file(network, places), network)
    return cached or graphs.make_graph(network, partial(reload_backbone, network, places))


def _suits_a_graph(network: Network, settings: Settings) -> bool:
    """Return whether the settings ask for what a float32 graph does: plain work on the CPU."""
    if network.name == ONNX or network.is_int8 or settings.amp or settings.compile:
        return False
    if settings.device in (None, "auto"):
        return not gpus.is_present()
    return settings.device == "cpu"


def _int8_encoder(
    network: Network, cache_file: Path | None, settings: Settings, load: Loader
) -> GraphEncoder:
    check_int8(settings)
    try:
        if cache_file:
            try:
                return graphs.open_cached(cache_file, network, settings, load)
            except CannotWriteError:
                log.warning(
                    "cannot keep the prepared network in %s: name another folder in the "
                    "environment variable FECAM_GRAPH_DIR",
                    cache_file.parent,
                )
        return GraphEncoder(graphs.make_graph(network, load), network, settings)
    except GraphError as error:
        raise FecamError(str(error), "leave out --int8") from error


def _cached_encoder(network: Network, places: Places, settings: Settings) -> GraphEncoder | None:
    """Open the float32 graph if that suits. If none can be made, that is noted for next time."""
    if not (is_installed("onnxruntime") and _suits_a_graph(network, settings)):
        return None
    cache_file, load = graph_cache_file(network, places), partial(reload_backbone, network, places)
    if cache_file is None:
        return None
    failure_note = cache_file.with_suffix(".failed")
    if failure_note.exists() or not (cache_file.exists() or can_make_graphs()):
        return None
    try:
        return graphs.open_cached(cache_file, network, settings, load)
    except (GraphError, CannotWriteError, MissingExtraError) as error:
        log.warning("running the network in torch, which starts more slowly, as %s", error)
        if isinstance(error, GraphError):
            write_file(failure_note, f"{error}\n")
    return None
