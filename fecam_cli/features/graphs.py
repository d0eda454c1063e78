"""A network's ONNX graph: making it once, and opening a cached or bundled one with proof."""

import importlib.util
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_dir

from fecam_cli.errors import FecamError, GraphError, MissingExtraError, first_line
from fecam_cli.features.seals import Seal, read_seal, with_seal
from fecam_cli.records import ONNX, Network, digest, probes_agree
from fecam_cli.settings import Settings
from fecam_cli.store.files import DamagedFileError, locked, write_file

if TYPE_CHECKING:
    from fecam_cli.features.backbone import Backbone
    from fecam_cli.features.runtime import GraphEncoder

log = logging.getLogger(__name__)

Loader = Callable[[], "Backbone"]  # is called only if a graph has to be made


def is_installed(*packages: str) -> bool:
    """Return whether all these packages could be imported, without importing them."""
    return all(map(importlib.util.find_spec, packages))


def can_make_graphs() -> bool:
    """Return whether the packages that turn a network into a graph are installed."""
    return is_installed("torch", "onnx", "onnxruntime", "onnxscript")


def graph_name(network: Network) -> str:
    """Return the name of the network's graph in a bundle."""
    return f"network-{digest(*network.definition)}.onnx"


def cache_file(network: Network, private_to: Sequence[str | None] = ()) -> Path | None:
    """Return the network's place in the cache of graphs, unless that is turned off."""
    folder = os.environ.get("FECAM_GRAPH_DIR") or Path(user_cache_dir("fecam"), "graphs")
    if folder == "off":
        return None
    names = [network.name, network.training.get("backbone")]
    key = digest(network.definition, network.tensors, network.files, names, private_to)
    return Path(folder).expanduser() / f"network-{key}.onnx"


def make_graph(network: Network, load: Loader) -> bytes:
    """Export the network, quantize it if it is in int8, and return the sealed graph."""
    if network.name == ONNX:
        raise GraphError("the network is an ONNX file of your own, which runs as it was exported")
    if not can_make_graphs():
        raise MissingExtraError("--int8" if network.is_int8 else "Making a graph", "onnx")
    backbone = load()

    from fecam_cli.features.onnx_graph import serialize_backbone
    from fecam_cli.features.quantizing import quantized
    from fecam_cli.features.runtime import GraphEncoder, runtime_version

    log.info("Preparing the network for quick answers. This is done only once")
    log.debug("Making the ONNX graph of %s", network.describe())
    graph = serialize_backbone(backbone)
    if network.is_int8:
        graph = quantized(graph, network.preprocessing.size)
    probe = GraphEncoder(graph, network, Settings()).probe()
    if not (network.is_int8 or probes_agree(probe, backbone.network.probe)):
        raise GraphError("ONNX Runtime gives other features for this network than torch does")
    return with_seal(graph, Seal(graph_name(network), probe, runtime_version()))


def _check_seal(file: Path, seal: Seal | None, network: Network, required: bool) -> None:
    if seal is None and required:
        raise DamagedFileError(file, "its checksum is missing")
    if seal and seal.graph_name != graph_name(network):
        raise DamagedFileError(file, "it holds another network")


def _open_proven(
    file: Path, network: Network, settings: Settings, bundled: bool = False
) -> "GraphEncoder":
    """Open a graph's file, and raise unless its checksum and its probe show it to be `network`."""
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read_seal, file)

        from fecam_cli.features.runtime import GraphEncoder, runtime_version

        try:
            encoder = GraphEncoder(file, network, settings)
            seal = reading.result()
            if seal and not bundled and seal.runtime == runtime_version():
                probe = seal.probe  # these very bytes gave it here, so a forward pass is spared
            else:
                probe = encoder.probe()
        except (DamagedFileError, ImportError, MemoryError):
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise DamagedFileError(file, first_line(error)) from error
    # Only a record that names no architecture can have been bundled without a seal.
    needs_seal = not bundled or network.architecture is not None
    _check_seal(file, seal, network, needs_seal)
    # A record's probe is in float32, so a graph in 8 bits is held to the probe in its seal.
    expected = seal.probe if seal else None
    if not network.is_int8:
        expected = network.probe or expected
        encoder.network = replace(encoder.network, probe=network.probe or probe)
    if not probes_agree(probe, expected, rough=network.is_int8):
        raise DamagedFileError(file, "it sees a test image differently than the run's network")
    return encoder


def open_cached(file: Path, network: Network, settings: Settings, load: Loader) -> "GraphEncoder":
    """Open a cached graph, after making it if it is missing, damaged or another network's."""
    if file.exists():
        with suppress(DamagedFileError):
            return _open_proven(file, network, settings)
    with locked(file.with_suffix(".lock")):
        if file.exists():  # another process may have made it meanwhile
            try:
                return _open_proven(file, network, settings)
            except DamagedFileError as error:
                log.warning("%s: making it again", error)
        write_file(file, make_graph(network, load))
    return _open_proven(file, network, settings)


def read_cached(file: Path | None, network: Network) -> bytes | None:
    """Return the bytes of a cached graph, if it is there and proves to be the network's."""
    if file and file.exists():
        with suppress(DamagedFileError, ImportError):
            _open_proven(file, network, Settings())
            return file.read_bytes()
    return None


def warn_if_damaged(file: Path | None, network: Network) -> None:
    """Warn of a cached graph that fails its checksum. It is no error, as it will be made again."""
    if file and file.is_file():
        try:
            _check_seal(file, read_seal(file), network, required=True)
        except DamagedFileError as error:
            log.warning("%s: it is only a copy, which the next `fecam predict` makes again", error)


def is_bundled(network: Network, run_dir: Path) -> bool:
    """Return whether the run directory holds a graph under this network's name."""
    return (run_dir / graph_name(network)).exists()


@contextmanager
def _explaining_damage() -> Iterator[None]:
    try:
        yield
    except DamagedFileError as error:
        raise FecamError(
            str(error),
            "copy that file again from where the bundle came from, "
            "or from a new bundle of the original run",
        ) from error


def open_bundled(network: Network, run_dir: Path, settings: Settings) -> "GraphEncoder":
    """Open a bundle's graph, which must prove to be the network's."""
    if not is_installed("onnxruntime"):
        raise MissingExtraError("A bundled run", "onnx")
    with _explaining_damage():
        return _open_proven(run_dir / graph_name(network), network, settings, bundled=True)


def check_bundled(network: Network, run_dir: Path) -> None:
    """Raise if a bundle's graph is damaged or another network's. A sealed one is not even run."""
    file = run_dir / graph_name(network)
    with _explaining_damage():
        seal = read_seal(file)
        _check_seal(file, seal, network, required=False)
    if seal is None:
        open_bundled(network, run_dir, Settings())
