"""Each stage on a GPU, beside a peer. It downloads nothing.

The images and features are generated and the weights are random, which changes no time.
`make gpu` runs the tests that take a device first. Without make, that is:

    python -m pytest -m devices -k cuda && python -m benchmarks.gpu
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from safetensors.torch import save_file

from benchmarks import peers
from benchmarks.classifier import from_disk
from benchmarks.generated import write_features, write_photos
from benchmarks.inputs import Inputs, read_arrays
from benchmarks.measuring import apart, check, fecam, finish, note
from benchmarks.networks import against_a_plain_training
from fecam_cli import machine
from fecam_cli.classifier.transforms import unit


class Sizes(NamedTuple):
    networks: dict[str, int]  # with the side of their input
    classes: int
    photos: int  # of each class
    training_images: int
    width: int  # of the features
    rows: int
    training_flags: str = ""
    training_batch: int = 128


FULL = Sizes({"resnet50": 224, "vit_base_patch16_224": 224}, 100, 150, 200, 768, 500)
MINIATURE = Sizes({"test_resnet": 64}, 2, 4, 4, 16, 10, "--backbone test_resnet", 4)


def extraction(inputs: Inputs, sizes: Sizes, device: str) -> None:
    photos = write_photos(inputs.scratch("photos"), sizes.classes, sizes.photos, (500, 375), ".jpg")
    for name, side in sizes.networks.items():
        weights, run = inputs.work / "weights.safetensors", inputs.scratch("extract")
        torch.manual_seed(0)
        save_file(timm.create_model(name, num_classes=0).state_dict(), weights)
        plain, theirs = apart(peers.timms_own_loop, name, weights, photos / "train", side)
        flags = f"--backbone {name} --checkpoint {weights} --img-size {side} --device {device}"
        timed = fecam(f"extract --dataset {photos} {flags}", run)
        rate = (len(theirs) + sizes.classes) / (timed.when("Wrote") - timed.when("Extracting"))
        note(
            f"{name}: timm {plain:.0f}, fecam {rate:.0f} images/s: {rate / plain:.2f} times as fast"
        )
        cosine = np.vecdot(unit(read_arrays(run / "features")[0]), unit(theirs)).min()
        check(f"least cosine of its features to timm's, {name}", cosine, least=0.99)


def training(inputs: Inputs, sizes: Sizes, device: str) -> None:
    folder = inputs.scratch("small")
    write_photos(folder, sizes.classes, sizes.training_images, (32, 32), ".png")
    flags = f"--device {device} {sizes.training_flags}"
    ratio, _ = against_a_plain_training(inputs, folder, flags, sizes.training_batch)
    note(f"train-base: {ratio:.2f} times as fast")


def classifier(inputs: Inputs, sizes: Sizes, device: str) -> None:
    shape = {"train": sizes.rows, "test": sizes.rows}
    store = write_features(inputs.scratch("features"), sizes.classes, sizes.width, **shape)
    cpu, gpu = (from_disk(inputs, store, "", each, repeats=1) for each in ("cpu", device))
    note(f"{device}: {cpu[0] / gpu[0]:.2f} times as fast as the CPU, start-up included")
    check("points from the CPU", abs(cpu[1] - gpu[1]), most=0.05)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("--miniature", action="store_true", help="tiny sizes, on the CPU")
    miniature = parser.parse_args().miniature
    if not (miniature or torch.cuda.is_available()):
        sys.exit("torch finds no GPU here. --miniature tries these steps on the CPU")
    device, sizes = ("cpu", MINIATURE) if miniature else ("cuda", FULL)
    name = "no GPU" if miniature else torch.cuda.get_device_name()
    print(f"{name}, {machine.cpus()} CPUs, torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as work:
        for stage in (extraction, training, classifier):
            print(f"\n{stage.__name__}", flush=True)
            stage(Inputs(Path(work)), sizes, device)
    finish()


if __name__ == "__main__":
    main()
