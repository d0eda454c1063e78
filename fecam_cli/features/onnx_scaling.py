"""Which pixels an ONNX graph expects, where it rescales them before its first layer.

Exporters spell a rescaling in many ways, so the nodes before that layer are run, and not read.
"""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fecam_cli.features.runtime import open_session

_LAYERS = ("Conv", "FusedConv", "ConvInteger", "QLinearConv", "MatMul", "MatMulInteger", "Gemm")
_WHITES = {"bytes": 255.0, "none": 1.0}  # the pixels of each `--pixel-norm` run from 0 to this


def _before_first_layer(model: Any, input_name: str) -> Any:
    """Return the part of a model that leads from its input to its first layer, if it has one."""
    from onnx import TensorProto, helper

    graph, from_image = model.graph, {input_name}
    for node in graph.node:  # they are in the order in which they can run
        if node.op_type in _LAYERS and node.input[0] in from_image:
            end = node.input[0]
            break
        if from_image.intersection(node.input):
            from_image.update(node.output)
    else:
        return None
    needed, nodes = {end}, [helper.make_node("Cast", [end], ["scaled"], to=TensorProto.FLOAT)]
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.insert(0, node)
    part = helper.make_graph(
        nodes,
        "scaling",
        [each for each in graph.input if each.name == input_name],
        [helper.make_tensor_value_info("scaled", TensorProto.FLOAT, None)],
        [each for each in graph.initializer if each.name in needed],
    )
    return helper.make_model(
        part,
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        functions=model.functions,
    )


def _is_usual_range(black: float, white: float) -> bool:
    """Return whether a first layer may be meant to get pixels from `black` to `white`."""
    is_unit_range = abs(black) < 0.01 and abs(white - 1) < 0.01
    # A mean has been taken off. Any other pixels would lie almost wholly on one side of it.
    is_centred = black < 0 < white and 1 / 3 < white / -black < 3
    return is_unit_range or is_centred


def expected_norm(file: Path, input_name: str, example: NDArray[Any]) -> str | None:
    """Return the `--pixel-norm` that the graph's own rescaling expects, if it has one that tells.

    `example` is a batch that the graph takes.
    """
    import onnx

    try:
        model = onnx.load_model(file, load_external_data=False)
        part = _before_first_layer(model, input_name)
        if part is None:
            return None
        onnx.load_external_data_for_model(part, str(file.parent))
        session = open_session(part.SerializeToString())
        scaled = {
            level: float(np.median(session.run(None, {input_name: example + level})[0]))
            for level in (0.0, *_WHITES.values())
        }
    except Exception:  # ONNX Runtime's errors have no common base, and the user can still tell
        return None
    if abs(scaled[0]) < 0.01 and abs(scaled[1] - 1) < 0.01:  # it takes the pixels as they come
        return None
    fitting = [name for name, white in _WHITES.items() if _is_usual_range(scaled[0], scaled[white])]
    return fitting[0] if len(fitting) == 1 else None
