"""From a backbone's graph in float32 to one in 8 bits.

Matrix products find the range of their inputs anew for each image. ONNX Runtime is quick at
convolutions only with fixed ranges, which come from probe images, and so from no user's data.
"""

import logging
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image, ImageOps

from fecam_cli.classifier.backend import Floats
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


def _rounded_to(values: Floats, sums: Floats) -> Floats:
    """Whole numbers, as near to `values` as can be while their last axis adds up to `sums`."""
    nearest = values.round()
    lacking = sums[..., None] - nearest.sum(axis=-1, keepdims=True)
    turns = (np.sign(lacking) * (nearest - values)).argsort(axis=-1).argsort(axis=-1)
    return nearest + np.sign(lacking) * (turns < np.abs(lacking))


def balanced(weight: Floats) -> Floats:
    """A convolution's weights on the 8-bit steps of each filter, with errors that cancel.

    Inputs are positive and change slowly over an image, so it is the sum of the errors that tells:
    within each kernel, and within each filter (Guo et al., SQuant, 2022).
    """
    kernels = weight.reshape(*weight.shape[:2], -1)
    step = np.abs(kernels).max(axis=(1, 2), keepdims=True).clip(min=1e-30) / 127
    sums = (kernels := kernels / step).sum(axis=2)
    whole = _rounded_to(kernels, _rounded_to(sums, sums.sum(axis=1).round()))
    whole = np.where(np.abs(kernels) > 126, kernels.round(), whole)  # the largest sets the step
    return (whole * step).astype(np.float32).reshape(weight.shape)


def _quantize(graph: bytes, probes: Pixels, target: Path) -> None:
    import onnx
    from onnx.numpy_helper import from_array, to_array
    from onnxruntime import quantization

    model = onnx.load_from_string(graph)
    del model.graph.value_info[:]  # the quantizer infers the shapes again, after its rewrites
    names = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    filters = [tensor for tensor in model.graph.initializer if tensor.name in names]
    if 2 * sum(tensor.ByteSize() for tensor in filters) > len(graph):
        for tensor in filters:
            tensor.CopyFrom(from_array(balanced(to_array(tensor)), tensor.name))
        feeds = ({"pixels": probe[None]} for probe in probes)
        quantization.quantize_static(
            model,
            target,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv", "Relu", "Clip", "Add", "MaxPool"],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"CalibMovingAverage": True},  # the usual extremes, not the rarest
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
