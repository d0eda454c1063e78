"""An ONNX backbone that loads at once and gives an image's mean colour, and a check of exports."""

import json

import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose
from onnx import TensorProto, helper

from fecam_cli.data.images import prepare
from fecam_cli.records import Preprocessing


def write_graph(shape, outputs=("features",), kind=TensorProto.FLOAT):
    """A graph whose outputs are all its input, as floats."""
    nodes = [helper.make_node("Cast", ["x"], [name], to=TensorProto.FLOAT) for name in outputs]
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(nodes, "g", [helper.make_tensor_value_info("x", kind, shape)], ends)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "net.onnx")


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
