"""`export`: backbone, normalization and classifier as one ONNX graph."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.data.samples import Pixels
from fecam_cli.errors import FecamError, GraphError, MissingExtraError, UsageError, first_line
from fecam_cli.features.encoders import bundle_graphs, can_make_graphs
from fecam_cli.features.loading import Places, find_weights, reload_backbone, require_network
from fecam_cli.features.local_files import outside_data
from fecam_cli.features.runtime import GraphEncoder
from fecam_cli.records import Network
from fecam_cli.run.answers import judge_for
from fecam_cli.run.context import Context
from fecam_cli.run.networks import places
from fecam_cli.run.small_changes import with_all_classes_fitted
from fecam_cli.settings import Settings
from fecam_cli.store.features import Features
from fecam_cli.store.files import write_file

if TYPE_CHECKING:
    from fecam_cli.features.onnx_graph import Head

log = logging.getLogger(__name__)

TOLERANCE = 2e-3  # of the graph's distances, relative to an image's mean distance


@dataclass(frozen=True)
class Export:
    """What `export` wrote."""

    classes: list[str]  # in the order of the graph's columns
    image_size: int  # the side of its input


def _check_size(size: int) -> None:
    """Raise an error if a graph of so many bytes is too large for one file."""
    from fecam_cli.features.onnx_graph import MAX_BYTES

    if size > MAX_BYTES:
        raise FecamError(
            f"the graph would take {size / 1e9:.1f} GB, and one ONNX file holds 2",
            "change to a smaller classifier with `fecam fit --force --method fecam-common`",
        )


def _images_of(pixels: Pixels) -> Floats:
    """Return pixels as an export takes them."""
    return pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C") / 255


def _whole_model(
    network: Network, where: Places, head: "Head", pixels: Pixels
) -> tuple[Any, Features]:
    """Return the ONNX model of the network and the head, and `predict`'s features of `pixels`."""
    import torch

    from fecam_cli.features import onnx_joining
    from fecam_cli.features.backbones.onnx_file import Session
    from fecam_cli.features.encoder import Encoder
    from fecam_cli.features.onnx_graph import Graph, answering_model

    plainly = Settings(device="cpu", amp=False)
    if network.is_int8:
        (content,) = bundle_graphs(network, where, Settings()).values()
        features = GraphEncoder(content, network, plainly)(pixels)
        inner = onnx_joining.of_int8(content)
    else:
        backbone = reload_backbone(network, where)
        module = backbone.module
        if not isinstance(module, Session):
            _check_size(head.size + sum(tensor.nbytes for tensor in module.state_dict().values()))
            example = torch.from_numpy(_images_of(pixels[:2]))
            model = answering_model(Graph(backbone, head), example)
            return model, Encoder(backbone, plainly)(pixels)
        features = Encoder(backbone, plainly)(pixels)
        file = Path(str(find_weights(network, where).file))
        _check_size(head.size + sum(each.stat().st_size for each in (file, *outside_data(file))))
        inner = onnx_joining.of_file(file, module, network.preprocessing)
    _check_size(head.size + inner.model.ByteSize())
    head_model = answering_model(head, torch.from_numpy(features[:2]))
    return onnx_joining.join(inner, head_model, network.preprocessing.size), features


def _check_graph(content: bytes, images: Floats, expected: Floats, names: list[str]) -> None:
    """Raise an error unless ONNX Runtime gives the `expected` distances for these images."""
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        found, labels = session.run(["distances", "labels"], {"images": images})
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise GraphError(f"ONNX Runtime cannot run the export ({first_line(error)})") from error
    difference = float((np.abs(found - expected) / expected.mean(axis=1, keepdims=True)).max())
    if not difference < TOLERANCE or labels.tolist() != [names[k] for k in found.argmin(axis=1)]:
        raise FecamError(
            f"in ONNX Runtime the graph differs from `fecam predict` by {difference:.1e}, so it "
            "was not written",
            "use `fecam predict`, or another backbone",
        )
    log.debug("The graph's distances are within %.0e of `predict`'s", difference)


def export(context: Context, path: Path) -> Export:
    """Write the graph to `path`, after checking it against the answers of `predict`."""
    if path.suffix.lower() != ".onnx":
        raise UsageError(
            f"{path} does not end in .onnx, the one format that export writes",
            "change the name, or use `fecam bundle` for a folder that needs no torch",
        )
    if not can_make_graphs():
        raise MissingExtraError("Exporting", "onnx")
    context.files.require_stats()
    context.files.check_output(path)
    if path.exists() and not context.force:
        raise UsageError(f"{path} exists already", "add --force to replace it")
    with with_all_classes_fitted(context) as fitted:
        return _write_graph(fitted, path)


def _write_graph(context: Context, path: Path) -> Export:
    stats = context.files.require_stats()
    classifier, network = stats.classifier, require_network(stats.header.source.network)

    from fecam_cli.features.onnx_graph import Head, serialize  # torch takes seconds to import

    head = Head(classifier, judge_for(context, stats.header, classifier))
    size = network.preprocessing.size
    pixels = np.random.default_rng(0).integers(256, size=(3, size, size, 3), dtype=np.uint8)
    metadata = {
        "class_names": json.dumps(classifier.names),
        "preprocessing": msgspec.json.encode(network.preprocessing).decode(),
    }
    try:
        model, features = _whole_model(network, places(context), head, pixels)
        content = serialize(model, classifier.names, metadata)
        _check_graph(content, _images_of(pixels), classifier.distances(features), classifier.names)
    except GraphError as error:
        raise FecamError(str(error), "use `fecam predict`, or another backbone") from error
    write_file(path, content)
    return Export(classifier.names, size)
