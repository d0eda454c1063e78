"""`export`: backbone, normalization and classifier as one ONNX graph."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.errors import FecamError, GraphError, MissingExtraError, UsageError
from fecam_cli.features.encoders import can_make_graphs
from fecam_cli.features.loading import reload_backbone, require_network
from fecam_cli.records import ONNX, Network
from fecam_cli.run.answers import judge_for
from fecam_cli.run.context import Context
from fecam_cli.run.networks import places
from fecam_cli.settings import Settings
from fecam_cli.store.files import write_file

log = logging.getLogger(__name__)

TOLERANCE = 2e-3  # of the graph's distances, relative to an image's mean distance


@dataclass(frozen=True)
class Export:
    """What `export` wrote."""

    classes: list[str]  # in the order of the graph's columns
    image_size: int  # the side of its input


def _refuse_what_cannot_be_exported(network: Network) -> None:
    if network.name == ONNX:
        raise FecamError(
            "the backbone is an ONNX file already, and export cannot join a classifier to one",
            "use `fecam predict`, or give its features to `fecam_cli.FeCAM.load`",
        )
    if network.is_int8:
        raise FecamError(
            "the run's network is in int8, and an export's would be in float32",
            "hand it over with `fecam bundle FOLDER`",
        )


def _check_graph(content: bytes, images: Floats, expected: Floats, names: list[str]) -> None:
    """Raise an error unless ONNX Runtime gives the `expected` distances for these images."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    found, labels = session.run(["distances", "labels"], {"images": images})
    error = float((np.abs(found - expected) / expected.mean(axis=1, keepdims=True)).max())
    if not error < TOLERANCE or labels.tolist() != [names[k] for k in found.argmin(axis=1)]:
        raise FecamError(
            f"in ONNX Runtime the graph differs from `fecam predict` by {error:.1e}, so it was not "
            "written",
            "use `fecam predict`, or another backbone",
        )
    log.debug("The graph's distances are within %.0e of torch's", error)


def export(context: Context, path: Path) -> Export:
    """Write the graph to `path`, after checking it against the classifier in torch."""
    if path.suffix.lower() != ".onnx":
        raise UsageError(
            f"{path} does not end in .onnx, the one format that export writes",
            "change the name, or use `fecam bundle` for a folder that needs no torch",
        )
    if not can_make_graphs():
        raise MissingExtraError("Exporting", "onnx")
    stats = context.files.require_stats()
    context.files.check_output(path)
    if path.exists() and not context.force:
        raise UsageError(f"{path} exists already", "add --force to replace it")
    classifier, network = stats.classifier, require_network(stats.header.source.network)
    _refuse_what_cannot_be_exported(network)

    import torch  # it takes seconds to import

    from fecam_cli.features.encoder import Encoder
    from fecam_cli.features.onnx_graph import MAX_BYTES, Graph, serialize

    backbone = reload_backbone(network, places(context))
    graph = Graph(backbone, classifier, judge_for(context, stats.header, classifier))
    if graph.size > MAX_BYTES:
        raise FecamError(
            f"the graph would take {graph.size / 1e9:.1f} GB, and one ONNX file holds 2",
            "change to a smaller classifier with `fecam fit --force --method fecam-common`",
        )
    size = network.preprocessing.size
    pixels = np.random.default_rng(0).integers(256, size=(3, size, size, 3), dtype=np.uint8)
    images = pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C") / 255
    metadata = {
        "class_names": json.dumps(classifier.names),
        "preprocessing": msgspec.json.encode(network.preprocessing).decode(),
    }
    try:
        content = serialize(graph, torch.from_numpy(images[:2]), classifier.names, metadata)
    except GraphError as error:
        raise FecamError(str(error), "use `fecam predict`, or another backbone") from error
    encoder = Encoder(backbone, Settings(device="cpu", amp=False))
    _check_graph(content, images, classifier.distances(encoder(pixels)), classifier.names)
    write_file(path, content)
    return Export(classifier.names, size)
