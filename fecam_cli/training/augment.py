"""Augmentation of whole batches of bytes, on the device that holds them.

Each image has its own random draws, as if augmented alone. They come from a NumPy generator,
so they do not depend on the device.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import AutoAugment, AutoAugmentPolicy
from torchvision.transforms.v2 import functional as tf

BRIGHTNESS = 63 / 255
MAX_PADDING = 4
_POLICY = AutoAugment(AutoAugmentPolicy.CIFAR10).policies
_GRAY = [128.0]


def _shear(images: Tensor, x: float, y: float) -> Tensor:
    degrees = np.degrees(np.arctan([x, y])).tolist()
    return tf.affine(images, 0.0, [0, 0], 1.0, degrees, fill=_GRAY, center=[0, 0])


def _translate(images: Tensor, x: float, y: float) -> Tensor:
    shift = [int(x * images.shape[-1]), int(y * images.shape[-2])]
    return tf.affine(images, 0.0, shift, 1.0, [0.0, 0.0], fill=_GRAY)


# Each takes images (N, 3, height, width) and a strength in [-1, 1].
_OPERATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "ShearX": lambda x, s: _shear(x, 0.3 * s, 0),
    "ShearY": lambda x, s: _shear(x, 0, 0.3 * s),
    "TranslateX": lambda x, s: _translate(x, 150 / 331 * s, 0),
    "TranslateY": lambda x, s: _translate(x, 0, 150 / 331 * s),
    "Rotate": lambda x, s: tf.rotate(x, 30 * s, fill=_GRAY),
    "Brightness": lambda x, s: tf.adjust_brightness(x, 1 + 0.9 * s),
    "Color": lambda x, s: tf.adjust_saturation(x, 1 + 0.9 * s),
    "Contrast": lambda x, s: tf.adjust_contrast(x, 1 + 0.9 * s),
    "Sharpness": lambda x, s: tf.adjust_sharpness(x, 1 + 0.9 * s),
    "Posterize": lambda x, s: tf.posterize(x, 8 - round(4 * abs(s))),
    "Solarize": lambda x, s: tf.solarize(x, 255 * (1 - abs(s))),
    "AutoContrast": lambda x, _: tf.autocontrast(x),
    "Equalize": lambda x, _: tf.equalize(x),
    "Invert": lambda x, _: tf.invert(x),
}


def crop_and_flip(images: Tensor, size: int, flip: bool, rng: np.random.Generator) -> Tensor:
    """Return a random window of side `size` from each zero-padded image (N, side, side, 3)."""
    count, side = images.shape[:2]
    padding = min(MAX_PADDING, max(1, side // 8))
    padded = torch.nn.functional.pad(images, (0, 0, padding, padding, padding, padding))
    rows, columns = rng.integers(side + 2 * padding - size + 1, size=(2, count, 1)) + range(size)
    if flip:
        columns = np.where(rng.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    indices = np.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]
    return padded[tuple(torch.as_tensor(index, device=images.device) for index in indices)]


def jitter_brightness(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Return each image at a random brightness."""
    factors = rng.uniform(1 - BRIGHTNESS, 1 + BRIGHTNESS, (len(images), 1, 1, 1))
    scaled = images * torch.as_tensor(factors.astype(np.float32), device=images.device)
    return scaled.clamp_(max=255).to(torch.uint8)


def auto_augment(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply AutoAugment's CIFAR-10 policy. Images that drew the same operation go together."""
    planes = images.permute(0, 3, 1, 2).contiguous()
    drawn = rng.integers(len(_POLICY), size=len(images))
    chances = rng.random((2, len(images)))
    signs = rng.choice([-1, 1], size=(2, len(images)))
    for index, pair in enumerate(_POLICY):
        for place, (name, probability, level) in enumerate(pair):
            for sign in (-1, 1):
                hit = (drawn == index) & (chances[place] < probability) & (signs[place] == sign)
                if hit.any():
                    rows = torch.as_tensor(np.flatnonzero(hit), device=images.device)
                    planes[rows] = _OPERATIONS[name](planes[rows], sign * (level or 0) / 9)
    return planes.permute(0, 2, 3, 1).contiguous()


def augment(images: Tensor, kind: str, size: int, rng: np.random.Generator) -> Tensor:
    """Return augmented images. Each kind adds one step to the one before.

    `shift` moves them, `crop` flips them, `jitter` changes their brightness, and `cifar` applies
    AutoAugment, as the paper does.
    """
    images = crop_and_flip(images, size, flip=kind != "shift", rng=rng)
    if kind in ("jitter", "cifar"):
        images = jitter_brightness(images, rng)
    return auto_augment(images, rng) if kind == "cifar" else images
