"""How fast images reach the network: phone photos, and `extract` when the network is free."""

import multiprocessing
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from benchmarks.inputs import RESNET, Inputs
from benchmarks.measuring import best_of, check, fecam, note
from fecam_cli import Run, machine
from fecam_cli.data.catalog import open_dataset
from fecam_cli.data.images import prepare
from fecam_cli.data.samples import ImageSource, Pixels
from fecam_cli.features import encoders
from fecam_cli.features.embedding import Encodes, Pending
from fecam_cli.features.extraction import Extraction
from fecam_cli.records import Network, Preprocessing
from fecam_cli.settings import Settings

PHONE, GRAIN = (3000, 4000), 4  # pixels, and the deviation of the sensor's noise in levels


def _as_a_phone_would(folder: Path) -> None:
    """Replace each photo by a JPEG of 12 megapixels, with the grain that makes those large."""
    grain = np.random.default_rng(0).normal(0, GRAIN, (*PHONE[::-1], 1)).astype(np.int16)

    def enlarge(file: Path) -> None:
        pixels = np.asarray(Image.open(file).convert("RGB").resize(PHONE)) + grain
        file.unlink()  # it is a link to the original
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)

    list(machine.in_threads(enlarge, list(folder.glob("*/*")), machine.cpus()))


def phone_photos(inputs: Inputs) -> None:
    data = inputs.subset("clothing", train=("train", slice(30)), test=("test", slice(20)))
    _as_a_phone_would(data / "test")
    photos, seconds, accuracy = sorted(data.glob("test/*/*")), {}, {}
    for flag, draft in (("--no-draft", None), ("", True)):
        how = Preprocessing(size=224, resize=235, interpolation="bicubic", draft=draft)
        seconds[draft] = best_of(3, lambda how=how: [prepare(p, how) for p in photos[::10]])
        line = f"run --dataset {data} --backbone {RESNET} --method fecam-pooled --no-amp {flag}"
        accuracy[draft] = fecam(f"{line} --json", inputs.scratch("phone")).json["last_accuracy"]
        each = 1000 * seconds[draft] / len(photos[::10])
        note(f"{flag or 'by default'}: {each:.0f} ms, accuracy {accuracy[draft]:.1f}")
    note(f"{len(photos)} photos of {np.mean([p.stat().st_size for p in photos]) / 1e6:.1f} MB")
    check("times as fast", seconds[None] / seconds[True], least=3)
    check("points lost", round(accuracy[None] - accuracy[True], 6), most=0.5)


class _Free(Encodes):
    """A network that costs nothing, and has the batches and the output of a ViT-B on a GPU."""

    feature_dim, batch_size = 768, 256

    def __init__(self, network: Network, resizes: bool) -> None:
        self.network, self._resizes, size = network, resizes, network.preprocessing.size
        self._enlarged = np.ones((self.batch_size, size, size, 3), np.uint8)

    def enlarges(self, side: int) -> bool:
        return self._resizes

    def begin(self, pixels: Pixels) -> Pending:
        enlarged = self._enlarged[: len(pixels)] if self._resizes else None
        return lambda: (np.ones((len(pixels), self.feature_dim), np.float32), enlarged)


def _extracting(settings: Settings, resizes: bool, run: Path) -> tuple[float, Preprocessing]:
    """The seconds of `extract` from its first image to its synced store."""
    compute, began = Extraction.compute, []

    def timed(self: Extraction, shard: range) -> None:
        began.append((time.perf_counter(), self.encoder.network.preprocessing))
        compute(self, shard)

    with (
        patch.object(
            encoders, "new_encoder", lambda backbone, *_: _Free(backbone.network, resizes)
        ),
        patch.object(Extraction, "compute", timed),
    ):
        Run(run).extract(backbone=RESNET, **settings.given())
    return time.perf_counter() - began[0][0], began[0][1]


def _decode(images: list[ImageSource], how: Preprocessing) -> None:
    for image in images:
        prepare(image, how)


def _decoding(images: list[ImageSource], how: Preprocessing) -> float:
    """The seconds that a process on each core takes to prepare the images, and drop them."""
    cores, fork = machine.cpus(), multiprocessing.get_context("fork")
    processes = [fork.Process(target=_decode, args=(images[k::cores], how)) for k in range(cores)]
    began = time.perf_counter()
    for step in (fork.Process.start, fork.Process.join):
        for process in processes:
            step(process)
    return time.perf_counter() - began


def with_a_free_network(inputs: Inputs) -> None:
    cifar = Settings(dataset="cifar100", data_dir=str(inputs.data_dir))
    cases = {
        "JPEGs": (Settings(dataset=str(inputs.images("clothing"))), False),
        "CIFAR's arrays, enlarged by the device": (cifar, True),
        "CIFAR's arrays, enlarged by Pillow": (cifar, False),
    }
    for name, (settings, resizes) in cases.items():
        images = [i for split in open_dataset(settings).splits.values() for i in split.images_of()]
        rounds = []
        for _ in range(2 if settings is cifar else 8):  # short jobs vary more
            seconds, how = _extracting(settings, resizes, inputs.scratch("overlap"))
            rounds.append((seconds, _decoding(images, how)))
        ours, alone = len(images) / np.min(rounds, axis=0)
        note(f"{name}: extract {ours:.0f}, decoding alone {alone:.0f} images/s")
        check(f"share of the rate of decoding, {name}", ours / alone, least=0.8)
