"""The encoder for a job: torch, or an ONNX graph that is made once and then cached or bundled."""

import importlib.util
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_dir

from fecam_cli import gpus
from fecam_cli.errors import FecamError, GraphError, MissingExtraError, UsageError
from fecam_cli.features.embedding import Encodes
from fecam_cli.features.runtime import GraphEncoder, graph_name
from fecam_cli.records import INT8, ONNX, Network
from fecam_cli.run.networks import encoder_for, find_weights, reload_backbone, require
from fecam_cli.run.request import Request
from fecam_cli.settings import Settings
from fecam_cli.store.files import CannotWriteError, DamagedFileError, locked, write_file

if TYPE_CHECKING:
    from fecam_cli.features.backbones.base import Backbone

log = logging.getLogger(__name__)


def _is_installed(*packages: str) -> bool:
    return all(map(importlib.util.find_spec, packages))


def can_make_graphs() -> bool:
    return _is_installed("torch", "onnx", "onnxruntime", "onnxscript")


def _cached(network: Network) -> Path | None:
    folder = os.environ.get("FECAM_GRAPH_DIR") or Path(user_cache_dir("fecam"), "graphs")
    return None if folder == "off" else Path(folder).expanduser() / graph_name(network)


def _make(network: Network, load: Callable[[], "Backbone"]) -> bytes:
    if network.name == ONNX:
        raise GraphError("the backbone is an ONNX file of your own, which runs as it was exported")
    if not can_make_graphs():
        raise MissingExtraError("--int8" if network.is_int8 else "Making a graph", "onnx")
    backbone = load()

    from fecam_cli.features.onnx_graph import serialize_backbone
    from fecam_cli.features.quantizing import quantized

    log.info("Making the graph of %s, once", network.describe())
    graph = serialize_backbone(backbone)
    return quantized(graph, network.preprocessing.size) if network.is_int8 else graph


def graph_of(request: Request, network: Network) -> bytes:
    """The network's graph, from wherever it lies already, or else made now."""
    for file in filter(None, (request.run.root / graph_name(network), _cached(network))):
        with suppress(DamagedFileError, ImportError):  # or missing
            GraphEncoder(file, network, request.settings)
            return file.read_bytes()
    return _make(network, partial(reload_backbone, request, network))


def _from_cache(
    file: Path, network: Network, settings: Settings, load: Callable[[], "Backbone"]
) -> GraphEncoder:
    """The cached graph, which is made if it is missing or damaged."""
    with suppress(DamagedFileError):
        return GraphEncoder(file, network, settings)
    with locked(file.with_suffix(".lock")):
        with suppress(DamagedFileError):  # another process may have made it meanwhile
            return GraphEncoder(file, network, settings)
        write_file(file, _make(network, load))
    return GraphEncoder(file, network, settings)


def check_int8(settings: Settings) -> None:
    """Raise whatever keeps a network from running in int8."""
    clashes = {
        "--no-amp": settings.amp,
        "--no-compile": settings.compile,
        "--device cpu": settings.device not in (None, "auto", "cpu"),
    }
    if flags := " ".join(flag for flag, clash in clashes.items() if clash):
        raise UsageError(
            f"a network in int8 runs in ONNX Runtime on the CPU: give {flags}, or --no-int8"
        )
    if not _is_installed("onnxruntime"):
        raise MissingExtraError("--int8", "onnx")


def _in_int8(network: Network, settings: Settings, load: Callable[[], "Backbone"]) -> GraphEncoder:
    check_int8(settings)
    try:
        if file := _cached(network):
            try:
                return _from_cache(file, network, settings, load)
            except CannotWriteError:
                log.warning("cannot cache the graph in %s: set FECAM_GRAPH_DIR", file.parent)
        return GraphEncoder(_make(network, load), network, settings)
    except GraphError as error:
        raise FecamError(f"{error}: leave out --int8") from error


def _if_possible(file: Path, request: Request, network: Network) -> GraphEncoder | None:
    """The cached graph, unless none can be made. Such a failure is noted, and not tried again."""
    failure = file.with_suffix(".failed")
    if failure.exists() or not (file.exists() or can_make_graphs()):
        return None
    try:
        return _from_cache(
            file, network, request.settings, partial(reload_backbone, request, network)
        )
    except (GraphError, CannotWriteError, MissingExtraError) as error:
        log.warning("running the network in torch, which starts more slowly, as %s", error)
        if isinstance(error, GraphError):
            write_file(failure, f"{error}\n")
    return None


def new_encoder(backbone: "Backbone", settings: Settings, precision: str | None = None) -> Encodes:
    """The encoder for a new store or classifier. Work that has begun brings its `precision`."""
    if precision == INT8 or (settings.int8 and not precision):
        return _in_int8(replace(backbone.network, precision=INT8), settings, lambda: backbone)

    from fecam_cli.features.encoder import Encoder

    return Encoder(backbone, settings, precision)


def as_asked(network: Network | None, settings: Settings) -> Network:
    """A classifier's network, in the precision that `--int8` or `--no-int8` asks for answers in."""
    network = require(network)
    if settings.int8 in (None, network.is_int8):
        return network
    asked = replace(network, precision=INT8 if settings.int8 else "float32")
    log.info(
        "Answering in %s with classes that were learned in %s", asked.precision, network.precision
    )
    return asked


def teaching_encoder(request: Request, network: Network | None) -> Encodes:
    """The encoder that a classifier's images went through, or the graph of a bundled run."""
    network = require(network)
    if (bundled := request.run.root / graph_name(network)).exists():
        if not _is_installed("onnxruntime"):
            raise MissingExtraError("A bundled run", "onnx")
        return GraphEncoder(bundled, network, request.settings)
    if not _is_installed("torch"):
        raise FecamError(
            f"torch is not installed, and {request.run.root} has no graph of {network.describe()}: "
            "hand it over with `fecam bundle FOLDER` on a machine that has torch"
        )
    if network.is_int8:
        find_weights(request, network)
        return _in_int8(network, request.settings, partial(reload_backbone, request, network))
    return encoder_for(request, network)


def quick_encoder(request: Request, network: Network | None) -> Encodes:
    """An encoder for answers: the network's graph on a CPU, and torch for anything else."""
    network, settings = as_asked(network, request.settings), request.settings
    on_cpu = settings.device == "cpu" or (
        settings.device in (None, "auto") and not gpus.is_present()
    )
    suits = on_cpu and not (settings.amp or settings.compile or network.is_int8)
    is_bundled = (request.run.root / graph_name(network)).exists()
    possible = network.name != ONNX and _is_installed("onnxruntime")
    if suits and possible and not is_bundled and (file := _cached(network)):
        if _is_installed("torch"):
            find_weights(request, network)  # the run must not come to depend on a cache
        if encoder := _if_possible(file, request, network):
            return encoder
    return teaching_encoder(request, network)
