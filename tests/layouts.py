"""Miniatures of the real data sets' layouts. A class is one colour with noise, so it is learnable.

Each builder takes a parent folder and a class count, and returns the data set's folder.
"""

import pickle
from collections.abc import Callable, Iterable
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from PIL import Image

from fecam_cli.data.builtin.imagenet import draw_subset

COUNTS = {"train": 6, "test": 2}


def pixels(label: int, rng: np.random.Generator, size: int = 32) -> np.ndarray:
    """An image in one of 216 colours. Neighbouring labels get colours that are far apart."""
    colour = 20 + 43 * np.array(np.unravel_index(label * 101 % 216, (6, 6, 6)))
    return (colour + rng.integers(-12, 13, (size, size, 3))).astype(np.uint8)


def write_images(paths: Iterable[Path], label: int, rng: np.random.Generator, size=32) -> None:
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(label, rng, size)).save(path, quality=90, compress_level=1)


def write_class_folders(root: Path, names: Iterable[str], count: int, size=32, seed=0) -> Path:
    """Write root/<name>/000.png and so on. A class's colour follows its position in `names`."""
    rng = np.random.default_rng(seed)
    for label, name in enumerate(names):
        write_images((root / name / f"{k:03}.png" for k in range(count)), label, rng, size)
    return root


def write_heap(root: Path, names: Iterable[str | None], count: int, seed=1) -> Path:
    """Write root/<name>_0.png and so on, in the colours of `write_class_folders`."""
    rng = np.random.default_rng(seed)
    for label, name in enumerate(names):
        write_images((root / f"{name}_{k}.png" for k in range(count) if name), label, rng)
    return root


def write_stripes(root: Path, count: int = 40, seed: int = 0) -> Path:
    """Write six classes of stripes under random colours, which distract an untrained network."""
    rng, (down, across) = np.random.default_rng(seed), np.mgrid[:32, :32]
    for label in range(6):
        (folder := root / f"c{label}").mkdir(parents=True)
        along = down * np.sin(label % 2 * np.pi / 2) + across * np.cos(label % 2 * np.pi / 2)
        for index in range(count):
            wave = 40 * np.sin(along * 0.4 * 2 ** (label // 2) + rng.uniform(0, 7))
            pixels = rng.uniform(70, 180, 3) + wave[..., None] + rng.uniform(-25, 25, (32, 32, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index:03}.png")
    return root


def imagenet_wnids() -> list[str]:
    """ImageNet-1k's classes, from timm's files, without the seconds that importing it takes."""
    file = distribution("timm").locate_file("timm/data/_info/imagenet_synsets.txt")
    return file.read_text().split()


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def _write_cifar(root: Path, files: dict[str, list[str]], labels_key: str, classes: int) -> None:
    root.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for split, names in files.items():
        every_label = np.tile(np.arange(classes), COUNTS[split])
        for name, labels in zip(names, np.array_split(every_label, len(names)), strict=True):
            planes = np.stack([pixels(label, rng).transpose(2, 0, 1).ravel() for label in labels])
            (root / name).write_bytes(pickle.dumps({"data": planes, labels_key: labels.tolist()}))


def _class_names(classes: int) -> list[str]:
    return [f"class_{label:03}" for label in range(classes)]


def cifar10(parent: Path, classes: int) -> Path:
    root = parent / "cifar-10-batches-py"
    files = {"train": [f"data_batch_{k}" for k in range(1, 6)], "test": ["test_batch"]}
    _write_cifar(root, files, "labels", classes)
    (root / "batches.meta").write_bytes(pickle.dumps({"label_names": _class_names(classes)}))
    return root


def cifar100(parent: Path, classes: int) -> Path:
    root = parent / "cifar-100-python"
    _write_cifar(root, {"train": ["train"], "test": ["test"]}, "fine_labels", classes)
    (root / "meta").write_bytes(pickle.dumps({"fine_label_names": _class_names(classes)}))
    return root


def tinyimagenet(parent: Path, classes: int) -> Path:
    root, rng = parent / "tiny-imagenet-200", np.random.default_rng(0)
    wnids, annotations = imagenet_wnids()[:classes], []
    for label, wnid in enumerate(wnids):
        folder = root / "train" / wnid
        train = [folder / "images" / f"{wnid}_{k}.JPEG" for k in range(COUNTS["train"])]
        val = [root / f"val/images/val_{k * classes + label}.JPEG" for k in range(COUNTS["test"])]
        write_images(train + val, label, rng, size=64)
        _write_lines(folder / f"{wnid}_boxes.txt", (f"{f.name}\t0\t0\t63\t63" for f in train))
        annotations += [f"{file.name}\t{wnid}\t0\t0\t63\t63" for file in val]
    write_images([root / "test/images/test_0.JPEG"], 0, rng, size=64)
    _write_lines(root / "val/val_annotations.txt", annotations)
    _write_lines(root / "wnids.txt", reversed(wnids))
    return root


def _imagenet(root: Path, wnids: list[str]) -> Path:
    rng = np.random.default_rng(0)
    for label, wnid in enumerate(wnids):
        train = [root / f"train/{wnid}/{wnid}_{k}.JPEG" for k in range(COUNTS["train"])]
        numbers = (k * len(wnids) + label + 1 for k in range(COUNTS["test"]))
        val = [root / f"val/{wnid}/ILSVRC2012_val_{number:08}.JPEG" for number in numbers]
        write_images(train + val, label, rng)
    return root


def imagenet_subset(parent: Path, classes: int) -> Path:
    return _imagenet(parent / "imagenet-subset", draw_subset(imagenet_wnids())[:classes])


def imagenet1k(parent: Path, classes: int) -> Path:
    return _imagenet(parent / "imagenet", imagenet_wnids()[:classes])


def imagenet_r(parent: Path, classes: int) -> Path:
    """Unsplit, as published. Holding out a fifth of eight images leaves six and two."""
    root, rng = parent / "imagenet-r", np.random.default_rng(0)
    for label, wnid in enumerate(imagenet_wnids()[:classes]):
        names = (f"{style}_{k}.jpg" for style in ("art", "toy") for k in range(4))
        write_images((root / wnid / name for name in names), label, rng)
    _write_lines(root / "README.txt", ["Renditions"])
    return root


def core50(parent: Path, classes: int) -> Path:
    root, rng = parent / "core50_128x128", np.random.default_rng(0)
    for session in range(1, 12):
        for number in range(1, classes + 1):
            names = (f"C_{session:02}_{number:02}_{frame:03}.png" for frame in range(2))
            write_images((root / f"s{session}/o{number}" / n for n in names), number - 1, rng)
    return root


def cub200(parent: Path, classes: int) -> Path:
    root, rng = parent / "CUB_200_2011", np.random.default_rng(0)
    flags, rows = [0] * COUNTS["test"] + [1] * COUNTS["train"], []
    for label in range(classes):
        bird = f"Bird_{label}" if label else "Black_footed_Albatross"
        files = [f"{label + 1:03}.{bird}/{bird}_{k:04}.jpg" for k in range(len(flags))]
        write_images((root / "images" / file for file in files), label, rng)
        rows += [(file, label + 1, flag) for file, flag in zip(files, flags, strict=True)]
    for column, table in enumerate(("images", "image_class_labels", "train_test_split")):
        _write_lines(root / f"{table}.txt", (f"{n} {row[column]}" for n, row in enumerate(rows, 1)))
    return root


def miniimagenet(parent: Path, classes: int) -> Path:
    root, rng = parent / "miniimagenet", np.random.default_rng(0)
    wnids = imagenet_wnids()[:classes]
    for first, (split, count) in zip((0, 1000), COUNTS.items(), strict=True):
        lines = ["filename,label"]
        for label, wnid in enumerate(wnids):
            files = [f"{wnid}{first + k:08}.jpg" for k in range(count)]
            write_images((root / "images" / file for file in files), label, rng)
            lines += [f"{file},{wnid}" for file in files]
        _write_lines(root / f"split/{split}.csv", lines)
    return root


MINIATURES: dict[str, Callable[[Path, int], Path]] = {
    "cifar10": cifar10,
    "cifar100": cifar100,
    "tinyimagenet": tinyimagenet,
    "imagenet-subset": imagenet_subset,
    "imagenet1k": imagenet1k,
    "imagenet-r": imagenet_r,
    "core50": core50,
    "cub200": cub200,
    "miniimagenet": miniimagenet,
}
