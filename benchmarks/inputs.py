"""Real images and their features, made on first use and kept in the work folder."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.measuring import fecam, note
from fecam_cli.data.samples import Indices
from fecam_cli.store.features import Features, FeatureStore, store_exists

RESNET = "resnet18.a1_in1k"
VIT = "google/vit-base-patch16-224-in21k"
# Where it is there, this saves a download and an hour of running the ViT.
SHARED = Path(__file__).resolve().parents[2] / "shared"
SHARED_TOOL = SHARED / "tools/cifar100.py"
DINO = "hf:facebook/dinov2-small"

Arrays = tuple[Features, Indices, Features, Indices]


@dataclass(frozen=True)
class Inputs:
    work: Path

    @property
    def data_dir(self) -> Path:
        folder = self.work / "data"
        if not folder.exists() and SHARED_TOOL.exists():
            subprocess.run([sys.executable, SHARED_TOOL, "pickles", folder], check=True)
        return folder

    def store(self, backbone: str) -> Path:
        """The features of all 60,000 images."""
        run = self.work / ("vit" if backbone == VIT else "resnet")
        if not store_exists(run / "features"):
            note(f"making the features of {backbone}, once")
            if backbone == VIT and SHARED_TOOL.exists():
                file = self.work / "vit.npz"
                self.work.mkdir(parents=True, exist_ok=True)
                subprocess.run([sys.executable, SHARED_TOOL, "features", file], check=True)
                fecam(f"import {file}", run)
            else:
                data = f"--dataset cifar100 --data-dir {self.data_dir}"
                fecam(f"extract {data} --backbone {backbone}", run)
        return run / "features"

    def arrays(self, backbone: str) -> Arrays:
        return read_arrays(self.store(backbone))

    def images(self, name: str) -> Path:
        """The split folders of "cifar100", "signs" or "clothing". The last two have val/."""
        folder = self.work / "images" / name
        if not folder.exists():
            if not SHARED.exists():
                sys.exit(f"Put the images of {name} into {folder}: docs/results.md names them")
            if name == "cifar100":
                subprocess.run([sys.executable, SHARED_TOOL, "folders", folder], check=True)
            else:
                shutil.unpack_archive(SHARED / f"data/{name}.zip", folder.parent)
        return folder

    def subset(self, name: str, every: int = 1, **splits: tuple[str, slice]) -> Path:
        """A data set of links. Each split takes a slice of each class from an original split."""
        target = self.scratch("subset") / name
        for split, (source, rows) in splits.items():
            for folder in sorted((self.images(name) / source).iterdir())[::every]:
                (target / split / folder.name).mkdir(parents=True)
                for file in sorted(folder.iterdir())[rows]:
                    (target / split / folder.name / file.name).hardlink_to(file)
        return target

    def new_run(self, name: str) -> Path:
        """An empty run, which shares its cache of features with all others that this makes."""
        run, cache = self.scratch(name), self.work / "feature-cache"
        cache.mkdir(exist_ok=True)
        (run / cache.name).symlink_to(cache)
        return run

    def scratch(self, name: str) -> Path:
        folder = self.work / "scratch" / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        return folder


def read_arrays(folder: Path, queries: str = "test") -> Arrays:
    """A store's training features and labels, and those of another split."""
    with FeatureStore(folder) as store:
        train, other = store.train, getattr(store, queries)
        return train.features(), train.samples.labels, other.features(), other.samples.labels


def first_of_each(labels: Indices, counts: list[int]) -> Indices:
    """The rows of each class's first samples."""
    return np.concatenate([np.flatnonzero(labels == k)[:count] for k, count in enumerate(counts)])
