"""An ONNX backbone that loads at once. Its features are an image's mean colour."""

import onnx
from onnx import TensorProto, helper


def write_graph(shape, outputs=("features",), kind=TensorProto.FLOAT):
    """A graph whose outputs are all its input, as floats."""
    nodes = [helper.make_node("Cast", ["x"], [name], to=TensorProto.FLOAT) for name in outputs]
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(nodes, "g", [helper.make_tensor_value_info("x", kind, shape)], ends)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "net.onnx")
