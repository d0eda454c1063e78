"""From a backbone's graph in float32 to one in 8 bits.

Matrix products find the range of their inputs anew for each image. ONNX Runtime is quick at
convolutions only with fixed ranges, which come from probe images, and so from no user's data.
"""

import logging
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fecam_cli.classifier.transforms import unit
from fecam_cli.data.samples import Pixels
from fecam_cli.errors import GraphError, first_line
from fecam_cli.features.runtime import open_session

PROBES, CHECKED = 64, 8
LEAST_COSINE = 0.9  # of the features in 8 bits to those in float32


def _probes(size: int) -> Pixels:
    """Parts of scikit-learn's two photos, in many sizes, colours and degrees of sharpness."""
    from sklearn.datasets import load_sample_images

    rng, photos, probes = np.random.default_rng(0), load_sample_images().images, []
    for index in range(PROBES + CHECKED):
        photo = photos[index % len(photos)][..., rng.permutation(3)]
        side = rng.integers(64, len(photo))
        top, left = (rng.integers(length - side) for length in photo.shape[:2])
        image = Image.fromarray(np.rot90(photo[top:, left:][:side, :side], index // 2))
        image = ImageOps.autocontrast(image.resize((rng.choice([32, 64, size, size]),) * 2))
        probes.append(np.asarray(image.resize((size, size))))
    return np.stack(probes)


def _is_convolutional(model: Any) -> bool:
    """Whether convolutions have most of the weights."""
    sizes = {tensor.name: np.prod(tensor.dims) for tensor in model.graph.initializer}
    convolutions = (node for node in model.graph.node if node.op_type == "Conv")
    return 2 * sum(sizes.get(node.input[1], 0) for node in convolutions) > sum(sizes.values())


def _quantize(graph: bytes, probes: Pixels, target: Path) -> None:
    import onnx
    from onnxruntime import quantization

    model = onnx.load_from_string(graph)
    del model.graph.value_info[:]  # the quantizer infers the shapes again, after its rewrites
    if _is_convolutional(model):
        feeds = ({"pixels": probe[None]} for probe in probes)
        quantization.quantize_static(
            model,
            target,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv", "Relu", "Clip", "Add", "MaxPool"],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    else:
        quantization.quantize_dynamic(model, target, ["MatMul"], per_channel=True)


def quantized(graph: bytes, size: int) -> bytes:
    """The graph in 8 bits, checked against the original."""
    probes, chatter = _probes(size), logging.root.manager.disable
    try:
        logging.disable(logging.WARNING)  # the quantizer advises through the root logger
        with tempfile.TemporaryDirectory() as folder:
            _quantize(graph, probes[:PROBES], target := Path(folder, "int8.onnx"))
            result = target.read_bytes()
        exact, rough = (
            np.concatenate([session.run(None, {"pixels": p[None]})[0] for p in probes[PROBES:]])
            for session in map(open_session, (graph, result))
        )
    except (MemoryError, OSError):
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise GraphError(
            f"ONNX Runtime cannot quantize this backbone ({first_line(error)})"
        ) from error
    finally:
        logging.disable(chatter)
    if not (cosine := np.vecdot(unit(exact), unit(rough)).mean()) >= LEAST_COSINE:
        raise GraphError(f"8 bits spoil this backbone's features (their cosine is {cosine:.2f})")
    return result
