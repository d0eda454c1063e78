"""From a backbone's graph in float32 to one in 8 bits.

Matrix products find the range of their inputs anew for each image. ONNX Runtime is quick at
convolutions only with fixed ranges, which come from built-in images, and so from no user's data.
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

log = logging.getLogger(__name__)

CALIBRATING, CHECKED = 64, 8
LEAST_COSINE = 0.9  # of the features in 8 bits to those in float32


def _calibration_images(size: int) -> Pixels:
    """Return parts of scikit-learn's two photos, varied in size, colour and sharpness."""
    from sklearn.datasets import load_sample_images

    rng, photos, images = np.random.default_rng(0), load_sample_images().images, []
    for index in range(CALIBRATING + CHECKED):
        photo = photos[index % len(photos)][..., rng.permutation(3)]
        side = rng.integers(64, len(photo))
        top, left = (rng.integers(length - side) for length in photo.shape[:2])
        image = Image.fromarray(np.rot90(photo[top:, left:][:side, :side], index // 2))
        image = ImageOps.autocontrast(image.resize((rng.choice([32, 64, size, size]),) * 2))
        images.append(np.asarray(image.resize((size, size))))
    return np.stack(images)


def _rounded_to(values: Floats, sums: Floats) -> Floats:
    """Return the whole numbers nearest to `values` whose last axis adds up to `sums`."""
    nearest = values.round()
    lacking = sums[..., None] - nearest.sum(axis=-1, keepdims=True)
    turns = (np.sign(lacking) * (nearest - values)).argsort(axis=-1).argsort(axis=-1)
    return nearest + np.sign(lacking) * (turns < np.abs(lacking))


def balanced(weight: Floats) -> Floats:
    """Round a convolution's weights to the 8-bit steps of each filter, with errors that cancel.

    Inputs are positive and change slowly over an image, so it is the sum of the errors that tells:
    within each kernel, and within each filter (Guo et al., SQuant, 2022).
    """
    kernels = weight.reshape(*weight.shape[:2], -1)
    step = np.abs(kernels).max(axis=(1, 2), keepdims=True).clip(min=1e-30) / 127
    kernels = kernels / step
    sums = kernels.sum(axis=2)
    whole = _rounded_to(kernels, _rounded_to(sums, sums.sum(axis=1).round()))
    whole = np.where(np.abs(kernels) > 126, kernels.round(), whole)  # the largest sets the step
    return (whole * step).astype(np.float32).reshape(weight.shape)


def _quantize(graph: bytes, images: Pixels, target: Path) -> None:
    """Write a graph in 8 bits to `target`. Convolutions take their ranges from the `images`."""
    import onnx
    from onnx.numpy_helper import from_array, to_array
    from onnxruntime import quantization

    model = onnx.load_from_string(graph)
    del model.graph.value_info[:]  # the quantizer infers the shapes again, after its rewrites
    names = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    filters = [tensor for tensor in model.graph.initializer if tensor.name in names]
    is_mostly_convolutions = 2 * sum(tensor.ByteSize() for tensor in filters) > len(graph)
    if is_mostly_convolutions:
        for tensor in filters:
            tensor.CopyFrom(from_array(balanced(to_array(tensor)), tensor.name))
        feeds = ({"pixels": image[None]} for image in images)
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
    """Return the graph in 8 bits, after checking it against the original."""
    images, disabled_level = _calibration_images(size), logging.root.manager.disable
    try:
        logging.disable(logging.WARNING)  # the quantizer advises through the root logger
        with tempfile.TemporaryDirectory() as folder:
            target = Path(folder, "int8.onnx")
            _quantize(graph, images[:CALIBRATING], target)
            result = target.read_bytes()
        exact, rough = (
            np.concatenate(
                [session.run(None, {"pixels": p[None]})[0] for p in images[CALIBRATING:]]
            )
            for session in map(open_session, (graph, result))
        )
    except (MemoryError, OSError):
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise GraphError(
            f"ONNX Runtime cannot quantize this network ({first_line(error)})"
        ) from error
    finally:
        logging.disable(disabled_level)
    cosine = np.vecdot(unit(exact), unit(rough)).mean()
    if not cosine >= LEAST_COSINE:  # or is NaN
        log.debug("The cosine of the features in 8 bits to those in float32 is %.2f", cosine)
        raise GraphError("8 bits spoil what this network sees in a photo")
    return result
