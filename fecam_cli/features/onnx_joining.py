"""Joining a network that exists only as an ONNX graph to the graph of a classifier.

That is a network in int8, or a user's own file. The joined graph feeds it as `predict` does.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, inliner, numpy_helper, version_converter

from fecam_cli.errors import GraphError, first_line
from fecam_cli.features.backbones.onnx_file import Session
from fecam_cli.records import Preprocessing
from fecam_cli.settings import PIXEL_NORMS

_PREFIX = "network/"  # of every name in the network's graph


@dataclass(frozen=True, kw_only=True)
class NetworkGraph:
    """A network's graph, with the way in which it takes images and gives features."""

    model: Any
    input: str
    output: str
    dtype: Any  # of its input
    channels_last: bool
    mean: tuple[float, ...]  # of pixels in [0, 1], to take off before the graph
    std: tuple[float, ...]
    batch_size: int | None  # if it must get so many images at a time
    output_shape: tuple[int, ...] = (-1,)  # for one image
    averaged_axes: tuple[int, ...] = ()  # otherwise, the first of several tokens is the feature


def of_int8(content: bytes) -> NetworkGraph:
    """Describe one of fecam's own graphs in int8, and make it safe for a session with no options.

    Without VNNI, ONNX Runtime's products of unsigned and signed bytes may overflow. So weights and
    their zero points are shifted into unsigned bytes, which leaves their differences as they are.
    """
    model = onnx.load_from_string(content)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8:
            shifted = numpy_helper.to_array(tensor).astype(np.int16) + 128
            tensor.CopyFrom(numpy_helper.from_array(shifted.astype(np.uint8), tensor.name))
    # The images of a batch would share the range of their activations, and so change each other.
    finds_ranges = any(node.op_type.startswith("DynamicQuantize") for node in model.graph.node)
    mean, std = PIXEL_NORMS["bytes"]
    return NetworkGraph(
        model=model,
        input=model.graph.input[0].name,
        output=model.graph.output[0].name,
        dtype=np.uint8,
        channels_last=True,
        mean=mean,
        std=std,
        batch_size=1 if finds_ranges else None,
    )


def of_file(file: Path, session: Session, how: Preprocessing) -> NetworkGraph:
    """Describe a user's ONNX file, as its open `session` runs it."""
    shape = session.example_output(how.size).shape
    return NetworkGraph(
        model=onnx.load_model(file),
        input=session.input.name,
        output=session.output,
        dtype=session.dtype,
        channels_last=session.channels_last,
        mean=how.mean,
        std=how.std,
        batch_size=session.batch_size,
        output_shape=shape[1:],
        averaged_axes=session.averaged_axes(len(shape)),
    )


class _Steps:
    """The nodes and constants of a graph that is being written."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, operation: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return the name of its output. An input is a name, or a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"step/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, names, [output], **attributes))
        return output

    def _constant(self, values: Any) -> str:
        array, name = np.asarray(values), f"step/constant{len(self.constants)}"
        dtype = np.int64 if array.dtype.kind == "i" else np.float32
        self.constants.append(numpy_helper.from_array(array.astype(dtype), name))
        return name


def _element_type(network: NetworkGraph) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(network.dtype)))


def _prepare(steps: _Steps, images: str, network: NetworkGraph) -> str:
    """Add the steps from images (N, 3, size, size) in [0, 1] to the network's input."""
    mean, std = (
        255 * np.array(each, np.float32).reshape(3, 1, 1) for each in (network.mean, network.std)
    )
    pixels = steps.add("Div", steps.add("Sub", steps.add("Mul", images, 255.0), mean), std)
    if network.dtype is np.uint8:
        pixels = steps.add("Clip", steps.add("Round", pixels), 0.0, 255.0)
    if network.channels_last:
        pixels = steps.add("Transpose", pixels, perm=[0, 2, 3, 1])
    return steps.add("Cast", pixels, to=_element_type(network))


def _run(steps: _Steps, pixels: str, network: NetworkGraph, graph: Any, size: int) -> str:
    """Add the network's `graph`, and return its output for all images in float32."""
    takes, gives = _PREFIX + network.input, "step/output"
    nodes = [
        *graph.node,
        helper.make_node("Cast", [_PREFIX + network.output], [gives], to=onnx.TensorProto.FLOAT),
    ]
    if network.batch_size is None:
        steps.nodes += [helper.make_node("Identity", [pixels], [takes]), *nodes]
        steps.constants += graph.initializer
        return steps.add("Reshape", gives, [0, *network.output_shape])

    batch = network.batch_size
    sides = [size, size, 3] if network.channels_last else [3, size, size]
    body = helper.make_graph(
        nodes,
        "one batch",
        [helper.make_tensor_value_info(takes, _element_type(network), [batch, *sides])],
        [helper.make_tensor_value_info(gives, onnx.TensorProto.FLOAT, None)],
        graph.initializer,
    )
    # The last batch is filled up with the first images, whose outputs are cut off again.
    count = steps.add("Gather", steps.add("Shape", pixels), 0)
    filled = steps.add("Mul", steps.add("Div", steps.add("Add", count, batch - 1), batch), batch)
    rows = steps.add("Mod", steps.add("Range", 0, filled, 1), count)
    batches = steps.add("Reshape", steps.add("Gather", pixels, rows), [-1, batch, *sides])
    outputs = steps.add("Scan", batches, body=body, num_scan_inputs=1)
    shape = steps.add("Concat", steps.add("Reshape", filled, [1]), network.output_shape, axis=0)
    return steps.add(
        "Gather", steps.add("Reshape", outputs, shape), steps.add("Range", 0, count, 1)
    )


def _pool(steps: _Steps, output: str, network: NetworkGraph) -> str:
    """Add the steps from the network's output to features (N, D)."""
    if network.averaged_axes:
        return steps.add("ReduceMean", output, network.averaged_axes, keepdims=0)
    return steps.add("Gather", output, 0, axis=1) if len(network.output_shape) == 2 else output


def _opset(model: Any) -> int:
    return int(max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx")))


def _in_opset(model: Any, version: int) -> Any:
    """Return a model with no functions of its own, in this version of ONNX's operators."""
    try:
        model = inliner.inline_local_functions(model) if model.functions else model
        if _opset(model) == version:
            return model
        return version_converter.convert_version(model, version)
    except Exception as error:  # the converter's errors have no common base
        raise GraphError(
            f"onnx cannot convert this network to opset {version} ({first_line(error)})"
        ) from error


def join(network: NetworkGraph, head: Any, size: int) -> Any:
    """Return the model from `images` of side `size`, through the network, to the head's outputs.

    `head` is a model whose one input is the features.
    """
    version = max(_opset(network.model), _opset(head))
    inner, head = _in_opset(network.model, version), _in_opset(head, version)
    graph, steps = compose.add_prefix_graph(inner.graph, _PREFIX), _Steps()
    output = _run(steps, _prepare(steps, "images", network), network, graph, size)
    features = _pool(steps, output, network)
    handing_over = helper.make_node("Identity", [features], [head.graph.input[0].name])
    whole = helper.make_graph(
        [*steps.nodes, handing_over, *head.graph.node],
        "classifier",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", 3, size, size])],
        head.graph.output,
        [*steps.constants, *head.graph.initializer],
    )
    versions = {each.domain: each.version for each in (*head.opset_import, *inner.opset_import)}
    return helper.make_model(
        whole,
        opset_imports=[helper.make_opsetid(*each) for each in versions.items()],
        ir_version=max(inner.ir_version, head.ir_version),
    )
