"""Compares the defaults of `--adapt`, `--layers`, `fecam-pooled` and `add` with neighbours.

    python -m benchmarks.defaults pooled layers adapt weakening suspects confidence photos

Figures are on validation images: by default, the last accuracy of `fecam-pooled`. No test image is
read: each case is a data set whose test split is the original's validation split, or training
images that it leaves out.
"""

import argparse
import io
import json
import math
import shlex
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from benchmarks import trust
from benchmarks.inputs import DINO, RESNET, Arrays, Inputs, first_of_each, read_arrays
from fecam_cli import FeCAM, Run, machine
from fecam_cli.classifier.centres import on_sphere
from fecam_cli.classifier.methods import fecam_pooled
from fecam_cli.cli.main import execute
from fecam_cli.evaluation import cross_validation
from fecam_cli.features.layers import AUTO
from fecam_cli.run.photo_defaults import SMALL_NETWORK
from fecam_cli.store.stats import StatsFile
from fecam_cli.training import adaptation

DEPTHS = {DINO: 12, RESNET: 4}
DATA = {
    "signs": {"train": ("train", slice(30)), "test": ("val", slice(None))},
    "clothing": {"train": ("train", slice(None)), "test": ("val", slice(None))},
    "cifar100": {"every": 3, "train": ("train", slice(30)), "test": ("train", slice(30, 50))},
}
CONSTANTS = (
    "RIDGE",
    "RIDGE_SAMPLES",
    "OWN_WEIGHT",
    "OWN_SAMPLES",
    "EVENNESS",
    "VOLUME",
    "ALLOWANCE",
)
SHARES = [(1,), AUTO, (3 / 4, 1), (1 / 4, 1 / 2, 1), (1 / 4, 1 / 2, 3 / 4, 1)]  # of the depth
TRAININGS = ("", "--lr 0.0005", "--lr 0.003")


def _fecam(line: str, run: Path) -> str:
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as notes:
        status = execute([*shlex.split(line), "--run-dir", str(run)])
    assert status == 0, notes.getvalue()
    return out.getvalue()


@dataclass
class Case:
    inputs: Inputs
    backbone: str
    data: str

    def flags(self) -> str:
        folder = self.inputs.subset(self.data, **DATA[self.data])
        return f"--dataset {folder} --backbone {self.backbone} --img-size 112"

    @cached_property
    def _all_layers(self) -> Arrays:
        """The features of every layer, extracted once and kept in the work folder."""
        run = self.inputs.work / "defaults" / f"{Path(self.backbone).name}-{self.data}"
        if not (run / "features/train.h5").exists():
            layers = ",".join(str(k + 1) for k in range(DEPTHS[self.backbone]))
            _fecam(f"extract {self.flags()} --layers {layers}", run)
        return read_arrays(run / "features")

    def arrays(self, shares: tuple[float, ...]) -> Arrays:
        x, y, queries, truth = self._all_layers
        depth = DEPTHS[self.backbone]
        widths = [64, 128, 256, 512] if self.backbone == RESNET else [x.shape[1] // depth] * depth
        wanted = [math.ceil(share * depth) for share in shares]
        columns = np.isin(np.repeat(np.arange(depth) + 1, widths), wanted)
        return x[:, columns], y, queries[:, columns], truth

    def accuracy(self, shares: tuple[float, ...], shots: int | None = None) -> float:
        x, y, queries, truth = self.arrays(shares)
        rows = first_of_each(y, [shots or len(y)] * (y.max() + 1))
        return 100 * FeCAM("fecam-pooled").fit(x[rows], y[rows]).score(queries, truth)

    def adapted(self, flags: str) -> float:
        line = f"run {self.flags()} --adapt {flags} --method fecam-pooled --json"
        return json.loads(_fecam(line, self.inputs.scratch("defaults")))["last_accuracy"]


Rows = Iterator[tuple[str, Callable[[Case], float]]]


def pooled() -> Rows:
    """Each constant times 2/3 and 3/2: a mean over one and three layers, five shots and all."""

    def score(case: Case) -> float:
        return float(np.mean([case.accuracy(*each) for each in product(SHARES[:2], (5, None))]))

    yield "as it is", score
    for name, factor in product(CONSTANTS, (2 / 3, 3 / 2)):
        with patch.object(fecam_pooled, name, value := factor * getattr(fecam_pooled, name)):
            yield f"{name} {value:.3g}", score


def layers() -> Rows:
    for shots, shares in product((None, 5), SHARES):
        name = f"{' '.join(f'{share:g}' for share in shares)}, {shots or 'all'} images"
        yield name, lambda case, shares=shares, shots=shots: case.accuracy(shares, shots)


def adapt() -> Rows:
    yield "frozen", lambda case: case.accuracy((1,))
    for flags in TRAININGS:
        yield flags or "as it is", lambda case, flags=flags: case.adapted(flags)


def weakening() -> Rows:
    for least in (0.3, 1.0):
        with patch.object(adaptation, "LEAST_STRENGTH", least):
            yield f"LEAST_STRENGTH {least}", lambda case: case.adapted("")


def suspects() -> Rows:
    """The percentages of the swapped labels, and of the others, that `add` points out."""
    for odds, kind in product((5, 15, 45), (0, 1)):
        with patch.object(cross_validation, "SUSPECT_ODDS", odds):
            name = f"odds {odds}, {('swapped', 'others')[kind]}"
            yield name, lambda case, kind=kind: trust.pointed_out(*case.arrays((1,))[:2], 9)[kind]


def confidence(inputs: Inputs) -> None:
    """The figures of the benchmarks `unknown` and `trust`, on validation images."""
    trust.on_cifar(inputs, "val")
    trust.on_photos(inputs, "val")


def photos(inputs: Inputs) -> None:
    """The size, the layers and the rank of the network that a first `add` takes."""
    for data, sizes in {"clothing": (112, 224), "signs": (70, 112, 168)}.items():
        folder = inputs.subset(data, train=("train", slice(None)), test=("val", slice(None)))
        for size in sizes:
            run = inputs.work / "defaults" / f"photos-{data}-{size}"
            network = f"--backbone {SMALL_NETWORK} --img-size {size} --layers auto --no-amp"
            if not (run / "features/train.h5").exists():
                _fecam(f"extract --dataset {folder} {network}", run)
            x, y, queries, truth = read_arrays(run / "features")
            width = x.shape[1] // len(AUTO)
            for count, shots, rank in product((1, 3), (5, 20, None), (None, 64, 32)):
                rows = first_of_each(y, [shots or len(y)] * (y.max() + 1))
                model = FeCAM("fecam-pooled", rank=rank).fit(x[rows, -count * width :], y[rows])
                accuracy = 100 * model.score(queries[:, -count * width :], truth)
                print(
                    f"  {data}, {size} pixels, {count} layers, {shots} images, rank {rank}:", end=""
                )
                print(f" {accuracy:.1f}", flush=True)


def copies(inputs: Inputs) -> None:
    """How far validation photos lie from the nearest taught one, in units of a class's variance."""
    classes = {f.name: sorted(f.iterdir()) for f in (inputs.images("clothing") / "val").iterdir()}

    def saved_again(files: list[Path], scale: float, quality: int) -> Iterator[bytes]:
        for image in map(Image.open, files[:3]):
            data = io.BytesIO()
            image.resize([int(scale * n) for n in image.size]).save(data, "JPEG", quality=quality)
            yield data.getvalue()

    kinds = {"other photos": lambda files: files[6:18]} | {
        f"size {scale}, quality {quality}": partial(saved_again, scale=scale, quality=quality)
        for scale, quality in ((1, 85), (1, 60), (0.8, 85))
    }
    for backbone in (None, RESNET):
        run = Run(inputs.scratch("copies"), backbone=backbone)
        run.assign({name: files[:6] for name, files in classes.items()})
        with StatsFile(run.path / "stats.h5") as stats:
            space, variance = stats.classifier.space, stats.classifier.centres.variance
        for kind, make in kinds.items():
            found = []
            for files in classes.values():
                points, taught = (on_sphere(run.embed(x), space) for x in (make(files), files[:6]))
                found += list((2 - 2 * (points @ taught.T).max(axis=1)) / variance)
            least, middle, most = np.quantile(found, [0, 0.5, 1])
            print(f"  {backbone or 'default'}, {kind}: {least:.2f}, {middle:.2f}, {most:.2f}")


def main() -> None:
    studies = {study.__name__: study for study in (pooled, layers, adapt, weakening, suspects)}
    others = {study.__name__: study for study in (confidence, photos, copies)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.defaults", description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*studies, *others])
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / "work")
    arguments = parser.parse_args()
    machine.keep_freed_memory()
    cases = [
        Case(Inputs(arguments.work.resolve()), *each) for each in product(DEPTHS, arguments.data)
    ]
    for name in arguments.names:
        if name in others:
            others[name](Inputs(arguments.work.resolve()))
            continue
        print(f"\n{name}: the mean, then", "; ".join(f"{c.backbone} {c.data}" for c in cases))
        for label, score in studies[name]():
            figures = [score(case) for case in cases]
            print(
                f"  {label:32} {np.mean(figures):.2f}", *(f"{x:6.1f}" for x in figures), flush=True
            )


if __name__ == "__main__":
    main()
