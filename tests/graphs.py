"""ONNX backbones that load at once, and a check of exports."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose
from onnx import TensorProto, helper, numpy_helper

from fecam_cli.data.images import prepare
from fecam_cli.records import Preprocessing


def write_graph(shape, outputs=("features",), kind=TensorProto.FLOAT):
    """A graph whose outputs are all its input, as floats."""
    nodes = [helper.make_node("Cast", ["x"], [name], to=TensorProto.FLOAT) for name in outputs]
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(nodes, "g", [helper.make_tensor_value_info("x", kind, shape)], ends)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "net.onnx")


def write_convolution(seed=0):
    """A graph of 32 features that are never negative, and the flags for it. It exports quickly.

    Its weights lie outside, under a name that says nothing of the graph's.
    """
    weight = np.random.default_rng(seed).normal(size=(32, 3, 3, 3)).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w"], ["z"]), helper.make_node("Relu", ["z"], ["y"])],
        "g",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, 32, 32])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(weight, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    Path("weights.bin").unlink(missing_ok=True)
    onnx.save(model, "net.onnx", save_as_external_data=True, location="weights.bin")
    return "--backbone net.onnx --pixel-norm half"


def assert_export_answers_as_predict(fecam, files):
    """Export the run, and give it these photos in one batch, in a session with no options."""
    fecam("export model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    how = Preprocessing(**json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"]))
    images = np.stack([prepare(file, how) for file in files]).transpose(0, 3, 1, 2)
    distances, labels, confidence, unknown = session.run(None, {"images": images / np.float32(255)})
    answers = fecam(f"predict {' '.join(map(str, files))} --top 99 --json").json
    assert labels.tolist() == [each["label"] for each in answers]
    assert unknown.tolist() == [each["unknown"] for each in answers]
    assert_allclose(confidence, [each["confidence"] for each in answers], atol=1e-3)
    expected = [[near["distance"] for near in each["top"]] for each in answers]
    assert_allclose(np.sort(distances), expected, rtol=2e-3)
