"""A backbone and a classifier as one torch module, and that module as ONNX."""

import logging
import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.scoring import by_form
from fecam_cli.errors import FecamError, first_line
from fecam_cli.features.architectures import Normalize
from fecam_cli.features.backbones.base import Backbone


def _unit(x: Tensor) -> Tensor:
    return x / x.square().sum(dim=1, keepdim=True).sqrt().clamp(min=1e-30)


class Graph(nn.Module):
    """From images (N, 3, size, size) in [0, 1] to distances (N, classes)."""

    def __init__(self, backbone: Backbone, classifier: IncrementalClassifier) -> None:
        super().__init__()
        self.normalize = Normalize(backbone.network.preprocessing)
        self.backbone, self.formula = backbone.module, classifier.formula
        self.size = sum(tensor.nbytes for tensor in backbone.module.state_dict().values())
        shared, models = classifier.class_models()
        self.kernels, columns = [], list[int]()
        for group in by_form(models, math.inf):
            members = list(group.values())
            self.kernels.append(members[0].graph(members, shared, self._constant))
            columns += group
        self.order = torch.tensor(np.argsort(columns))

    def _constant(self, array: Floats) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array, dtype=np.float32))
        self.size += tensor.nbytes
        return tensor

    def _embed(self, x: Tensor) -> Tensor:
        power = self.formula.power
        x = _unit(x) if self.formula.scaling == "before" else x
        if power is not None:
            x = x.log() if power == 0 else x.sign() * x.abs() ** power
        return _unit(x) if self.formula.ends_on_sphere else x

    def forward(self, images: Tensor) -> Tensor:
        points = self._embed(self.backbone(self.normalize(255 * images.permute(0, 2, 3, 1))))
        return torch.cat([kernel(points) for kernel in self.kernels], dim=1)[:, self.order]


def serialize(graph: Graph, example: Tensor, names: list[str], metadata: dict[str, str]) -> bytes:
    from onnx import TensorProto, helper

    for talkative in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(talkative).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph.eval(),
                (example,),
                input_names=["images"],
                output_names=["distances"],
                dynamic_shapes=[{0: "batch"}],
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise FecamError(
            f"torch cannot export this backbone ({first_line(error.__cause__ or error)}): "
            "use `fecam predict`, or another backbone"
        ) from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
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
    model.graph.output.append(
        helper.make_tensor_value_info("labels", TensorProto.STRING, ["batch"])
    )
    helper.set_model_props(model, metadata)
    return bytes(model.SerializeToString())
