"""ONNX graphs: of a backbone alone, and of a backbone with its classifier."""

import logging
import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.confidence import Judge
from fecam_cli.classifier.float32 import old_switch_readable
from fecam_cli.classifier.formula import Space
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.scoring import by_form
from fecam_cli.errors import GraphError, first_line
from fecam_cli.features.architectures import Normalize
from fecam_cli.features.backbone import Backbone
from fecam_cli.features.runtime import open_session
from fecam_cli.features.shortcuts import drop_unread_tokens

MAX_BYTES = 2_100_000_000  # protobuf's limit on one message, less a margin


def _unit(x: Tensor) -> Tensor:
    return x / x.square().sum(dim=1, keepdim=True).sqrt().clamp(min=1e-30)


def _transformed(x: Tensor, space: Space) -> Tensor:
    """Return features after the scaling and the Tukey transform of a space."""
    x = _unit(x) if space.unit else x
    if space.power is None:
        return x
    return x.log() if space.power == 0 else x.sign() * x.abs() ** space.power


class Head(nn.Module):
    """From features (N, D) to distances, confidences and "unknown"."""

    def __init__(self, classifier: IncrementalClassifier, judge: Judge) -> None:
        super().__init__()
        self.formula, self.space = classifier.formula, classifier.space
        self.size = 0  # in bytes
        shared, models = classifier.class_models()
        self.kernels, columns = [], list[int]()
        for group in by_form(models, math.inf):
            members = list(group.values())
            self.kernels.append(members[0].graph(members, shared, self._constant))
            columns += group
        self.order = torch.tensor(np.argsort(columns))
        marks = judge.landmarks
        origin, points, offsets = map(self._constant, (marks.origin, marks.points, marks.offsets))
        marks = replace(marks, origin=origin, points=points, offsets=offsets)
        self.judge = replace(judge, landmarks=marks)

    def _constant(self, array: Floats) -> Tensor:
        """Return an array as a float32 tensor, and count it in the graph's size."""
        tensor = torch.from_numpy(np.ascontiguousarray(array, dtype=np.float32))
        self.size += tensor.nbytes
        return tensor

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        points = _transformed(features, self.formula.space)
        points = _unit(points) if self.formula.ends_on_sphere else points
        distances = torch.cat([kernel(points) for kernel in self.kernels], dim=1)[:, self.order]
        verdicts = self.judge.verdicts(_unit(_transformed(features, self.space)), distances)
        return distances, verdicts.confidences.amax(dim=1), verdicts.unknown


class Graph(nn.Module):
    """From images (N, 3, size, size) in [0, 1], through a backbone, to the outputs of a head."""

    def __init__(self, backbone: Backbone, head: Head) -> None:
        super().__init__()
        self.normalize = Normalize(backbone.network.preprocessing)
        self.backbone, self.head = backbone.module, head

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.head(self.backbone(self.normalize(255 * images.permute(0, 2, 3, 1))))


def _exported(graph: nn.Module, example: Tensor, takes: str, gives: list[str]) -> Any:
    """Export a module as an ONNX model, for batches of any size."""
    for talkative in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(talkative).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), old_switch_readable():
            program = torch.onnx.export(
                graph.eval(),
                (example,),
                input_names=[takes],
                output_names=gives,
                dynamic_shapes=[{0: "batch"}],
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise GraphError(
            f"torch cannot export this network ({first_line(error.__cause__ or error)})"
        ) from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    return model


@torch.no_grad()
def serialize_backbone(backbone: Backbone) -> bytes:
    """Return the ONNX graph from bytes (N, size, size, 3) to features, checked against torch."""
    how = backbone.network.preprocessing
    pixels = np.random.default_rng(0).integers(256, size=(3, how.size, how.size, 3), dtype=np.uint8)
    if sum(tensor.nbytes for tensor in backbone.module.state_dict().values()) > MAX_BYTES:
        raise GraphError("this network is too large for one ONNX file")
    drop_unread_tokens(backbone.module)
    module = nn.Sequential(Normalize(how), backbone.module).eval()
    expected = module(torch.from_numpy(pixels)).numpy()
    content = _exported(
        module, torch.from_numpy(pixels[:2]), "pixels", ["features"]
    ).SerializeToString()
    try:
        (found,) = open_session(content).run(None, {"pixels": pixels})
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise GraphError(f"ONNX Runtime cannot run this network ({first_line(error)})") from error
    if not np.linalg.norm(found - expected) <= 1e-4 * np.linalg.norm(expected):
        raise GraphError("ONNX Runtime gives other features for this network than torch does")
    return bytes(content)


def answering_model(graph: Graph | Head, example: Tensor) -> Any:
    """Export a whole classifier, or its head alone, as an ONNX model."""
    takes = "images" if isinstance(graph, Graph) else "features"
    return _exported(graph, example, takes, ["distances", "confidence", "unknown"])


def serialize(model: Any, names: list[str], metadata: dict[str, str]) -> bytes:
    """Return the ONNX file of a backbone with its classifier, which also gives class names."""
    from onnx import TensorProto, helper

    texts: Any = [name.encode() for name in names]
    model.graph.initializer.append(
        helper.make_tensor("class_names", TensorProto.STRING, [len(names)], texts)
    )
    model.graph.node.extend(
        [
            helper.make_node("ArgMin", ["distances"], ["nearest"], axis=1, keepdims=0),
            helper.make_node("Gather", ["class_names", "nearest"], ["labels"]),
        ]
    )
    labels = helper.make_tensor_value_info("labels", TensorProto.STRING, ["batch"])
    model.graph.output.insert(1, labels)  # programs rely on this order
    helper.set_model_props(model, metadata)
    return bytes(model.SerializeToString())
