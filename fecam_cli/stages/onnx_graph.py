"""A backbone and a classifier as one torch module, and that module as ONNX."""

import logging
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fecam_cli.backbones.architectures import Normalize
from fecam_cli.backbones.pretrained import Backbone
from fecam_cli.errors import FecamError, first_line
from fecam_cli.methods.model import Classifier, ClassModel
from fecam_cli.methods.triangles import unpack_lower


def _unit(x: Tensor) -> Tensor:
    return x / x.square().sum(dim=1, keepdim=True).sqrt().clamp(min=1e-30)


def _stack(arrays: list[np.ndarray]) -> Tensor | None:
    """Padded with zeros to the greatest length."""
    if not any(map(len, arrays)):
        return None
    return nn.utils.rnn.pad_sequence([torch.tensor(a, dtype=torch.float32) for a in arrays], True)


class Graph(nn.Module):
    """From images (N, 3, size, size) in [0, 1] to distances (N, classes)."""

    def __init__(
        self, backbone: Backbone, classifier: Classifier, models: list[ClassModel]
    ) -> None:
        super().__init__()
        self.normalize = Normalize(backbone.network.preprocessing)
        self.backbone, self.formula = backbone.module, classifier.formula
        dense = [k for k, model in enumerate(models) if model.factor is not None]
        rest = [k for k, model in enumerate(models) if model.factor is None]
        self.dense, self.order = len(dense), torch.tensor(np.argsort(dense + rest))
        self.prototypes = _stack([models[k].prototype for k in dense + rest])
        self.factors = _stack([unpack_lower(models[k].factor) for k in dense])

        width, others = len(models[0].prototype), [models[k] for k in rest]
        self.diagonals = _stack(
            [np.zeros(width) if m.diagonal is None else m.diagonal for m in others]
        )
        self.weights = _stack([np.zeros(0) if m.weights is None else m.weights for m in others])
        self.directions = _stack(
            [np.zeros((0, width)) if m.directions is None else m.directions for m in others]
        )
        self.shares = torch.tensor([[float(model.shared or 0)] for model in others])
        self.shared = None if classifier.shared is None else torch.tensor(classifier.shared).float()

    def _embed(self, x: Tensor) -> Tensor:
        power = self.formula.power
        x = _unit(x) if self.formula.scaling == "before" else x
        if power is not None:
            x = x.log() if power == 0 else x.sign() * x.abs() ** power
        return _unit(x) if self.formula.ends_on_sphere else x

    def forward(self, images: Tensor) -> Tensor:
        points = self._embed(self.backbone(self.normalize(255 * images.permute(0, 2, 3, 1))))
        assert self.prototypes is not None
        first, rest = self.prototypes[: self.dense, None], self.prototypes[self.dense :, None]
        parts = []  # each (classes, N)
        if self.factors is not None:
            parts.append(((points - first) @ self.factors.mT).square().sum(dim=2))
        if self.diagonals is not None:
            deltas = points - rest
            total = (deltas.square() * self.diagonals[:, None]).sum(dim=2)
            if self.shared is not None:
                whitened = points @ self.shared.T - rest @ self.shared.T
                total = total + self.shares * whitened.square().sum(dim=2)
            if self.directions is not None and self.weights is not None:
                along = (deltas @ self.directions.mT).square()
                total = total + (along * self.weights[:, None]).sum(dim=2)
            parts.append(total.clamp(min=0))
        return torch.cat(parts)[self.order].T

    def size(self) -> int:
        own = [value for value in vars(self).values() if isinstance(value, Tensor)]
        return sum(tensor.nbytes for tensor in [*own, *self.state_dict().values()])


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
