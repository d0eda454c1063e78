"""`export`: backbone, normalization and classifier as one ONNX graph."""

import json
import logging
from pathlib import Path

import msgspec
import numpy as np
import torch

from fecam_cli.classifier.confidence import calibrate
from fecam_cli.errors import FecamError, GraphError, MissingExtraError, UsageError, counted
from fecam_cli.features.encoder import Encoder
from fecam_cli.features.encoders import can_make_graphs
from fecam_cli.features.loading import reload_backbone, require_network
from fecam_cli.features.onnx_graph import MAX_BYTES, Graph, serialize
from fecam_cli.records import ONNX
from fecam_cli.run.contents import Contents
from fecam_cli.run.request import Request
from fecam_cli.settings import Settings
from fecam_cli.store.files import write_file

log = logging.getLogger(__name__)

TOLERANCE = 2e-3


def export(request: Request, path: Path) -> None:
    if path.suffix.lower() != ".onnx":
        raise UsageError(
            f"{path} does not end in .onnx, the one format that export writes. "
            "For a folder that needs no torch, use `fecam bundle`"
        )
    if not can_make_graphs():
        raise MissingExtraError("Exporting", "onnx")
    import onnxruntime

    with Contents(request) as held:
        stats = held.require_stats()
        held.check_output(path)
        if path.exists() and not request.force:
            raise UsageError(f"{path} exists already", "add --force to replace it")
        network, names = require_network(stats.header.source.network), stats.header.class_names
        if network.name == ONNX:
            raise FecamError(
                "the backbone is an ONNX file already, and export cannot join a classifier to one: "
                "use `fecam predict`, or give its features to `fecam_cli.FeCAM.load`"
            )
        if network.is_int8:
            raise FecamError(
                "the run's network is in int8, and an export's would be in float32: "
                "hand it over with `fecam bundle FOLDER`"
            )
        backbone = reload_backbone(network, request.places)
        calibration = calibrate(stats.classifier, stats.classifier.distances)
        graph = Graph(backbone, stats.classifier, calibration.stricter(request.settings.strictness))
        if graph.size > MAX_BYTES:
            raise FecamError(
                f"the graph would take {graph.size / 1e9:.1f} GB, and one ONNX file holds 2: "
                "change to a smaller classifier with `fecam fit --force --method fecam-common`"
            )
        size = network.preprocessing.size
        pixels = np.random.default_rng(0).integers(256, size=(3, size, size, 3), dtype=np.uint8)
        images = pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C") / 255
        metadata = {
            "class_names": json.dumps(names),
            "preprocessing": msgspec.json.encode(network.preprocessing).decode(),
        }
        try:
            content = serialize(graph, torch.from_numpy(images[:2]), names, metadata)
        except GraphError as cause:
            raise FecamError(f"{cause}: use `fecam predict`, or another backbone") from cause
        encoder = Encoder(backbone, Settings(device="cpu", amp=False))
        expected = stats.classifier.distances(encoder(pixels))

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    found, labels = session.run(["distances", "labels"], {"images": images})
    error = float((np.abs(found - expected) / expected.mean(axis=1, keepdims=True)).max())
    if not error < TOLERANCE or labels.tolist() != [names[k] for k in found.argmin(axis=1)]:
        raise FecamError(
            f"in onnxruntime the graph differs from `fecam predict` by {error:.1e}, so it was not "
            "written: use `fecam predict`, or another backbone"
        )
    write_file(path, content)
    log.info(
        "Wrote %s: %s, images (N, 3, %d, %d) in [0, 1]; within %.0e of `fecam predict --no-amp`",
        path,
        counted(len(names), "class"),
        size,
        size,
        error,
    )
