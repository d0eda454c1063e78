"""The backbone as an ONNX graph: made once, then found in the cache or in a bundled run."""

import importlib.util
import logging
import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_dir

from fecam_cli import machine
from fecam_cli.errors import FecamError, GraphError, MissingExtraError
from fecam_cli.features.embedding import Encodes
from fecam_cli.features.runtime import GraphEncoder, graph_name
from fecam_cli.records import ONNX, Network
from fecam_cli.run.networks import encoder_for, find_weights, reload_backbone, require
from fecam_cli.run.request import Request
from fecam_cli.store.files import CannotWriteError, DamagedFileError, locked, write_file

log = logging.getLogger(__name__)


def _is_installed(*packages: str) -> bool:
    return all(map(importlib.util.find_spec, packages))


def can_make_graphs() -> bool:
    return _is_installed("torch", "onnx", "onnxruntime", "onnxscript")


def _cached(network: Network) -> Path:
    folder = os.environ.get("FECAM_GRAPH_DIR") or Path(user_cache_dir("fecam"), "graphs")
    return Path(folder).expanduser() / graph_name(network)


def graph_of(request: Request, network: Network) -> bytes:
    """The network's graph, from wherever it lies already, or else made now."""
    for file in (request.run.root / graph_name(network), _cached(network)):
        with suppress(OSError):
            return file.read_bytes()
    if network.name == ONNX:
        raise FecamError("the backbone is an ONNX file of your own, which fecam runs through torch")
    if not can_make_graphs():
        raise MissingExtraError("Making a backbone's graph", "onnx")
    backbone = reload_backbone(request, network)

    from fecam_cli.features.onnx_graph import serialize_backbone

    log.info("Making the graph of %s, once", network.describe())
    return serialize_backbone(backbone)


def _from_cache(request: Request, network: Network) -> GraphEncoder | None:
    """The cached graph, which is made if it is missing. A failure is noted, and not tried again."""
    file = _cached(network)
    failure = file.with_suffix(".failed")
    with suppress(DamagedFileError):  # or missing
        return GraphEncoder(file, network, request.settings)
    if failure.exists() or not can_make_graphs():
        return None
    try:
        with locked(file.with_suffix(".lock")):
            with suppress(DamagedFileError):  # another process may have made it meanwhile
                return GraphEncoder(file, network, request.settings)
            file.unlink(missing_ok=True)
            try:
                write_file(file, graph_of(request, network))
            except GraphError as error:
                write_file(failure, f"{error}\n")
                raise
    except (GraphError, CannotWriteError) as error:
        log.warning("running the network in torch, which starts more slowly, as %s", error)
        return None
    return GraphEncoder(file, network, request.settings)


def teaching_encoder(request: Request, network: Network | None) -> Encodes:
    """The encoder that a classifier's images went through, or the graph of a bundled run."""
    bundled = request.run.root / graph_name(require(network))
    return (quick_encoder if bundled.exists() or not _is_installed("torch") else encoder_for)(
        request, network
    )


def quick_encoder(request: Request, network: Network | None) -> Encodes:
    """An encoder for answers: the network's graph on a CPU, and torch for anything else."""
    network, settings = require(network), request.settings
    on_cpu = settings.device == "cpu" or (
        settings.device in (None, "auto") and not machine.has_gpu()
    )
    suits = on_cpu and not (settings.amp or settings.compile) and _is_installed("onnxruntime")
    if (bundled := request.run.root / graph_name(network)).exists():
        if not _is_installed("onnxruntime"):
            raise MissingExtraError("A bundled run", "onnx")
        return GraphEncoder(bundled, network, settings)
    if suits and network.name != ONNX and os.environ.get("FECAM_GRAPH_DIR") != "off":
        if _is_installed("torch"):
            find_weights(request, network)  # the run must not come to depend on a cache
        if encoder := _from_cache(request, network):
            return encoder
    if not _is_installed("torch"):
        raise FecamError(
            f"torch is not installed, and {request.run.root} has no graph of its network: "
            "hand it over with `fecam bundle FOLDER` on a machine that has torch"
        )
    return encoder_for(request, network)
