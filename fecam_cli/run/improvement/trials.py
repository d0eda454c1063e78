"""The slow work of `improve`: training adapters, and passing the photos through a network.

All of it is kept in one folder until `improve` ends, so that a stopped one goes on from there.
"""

import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fecam_cli.classifier.centres import on_sphere
from fecam_cli.classifier.twins import deal, twin_groups
from fecam_cli.data.dataset import Dataset
from fecam_cli.data.samples import Sample, Samples
from fecam_cli.features.choice import Choice, choose_backbone
from fecam_cli.features.embedding import Encodes, embed_samples
from fecam_cli.features.encoders import new_encoder
from fecam_cli.features.loading import require_network
from fecam_cli.records import TRAINED, Network, Task, digest
from fecam_cli.run.context import Context
from fecam_cli.run.improvement.candidates import Candidate
from fecam_cli.run.improvement.finding import TaughtPhotos
from fecam_cli.settings import DEFAULT_SEED, Settings
from fecam_cli.store.checkpoint import CheckpointHeader, Tensors, encode_checkpoint, read_checkpoint
from fecam_cli.store.features import Features
from fecam_cli.store.files import DamagedFileError, remove, replacing, write_file
from fecam_cli.store.photo_index import IndexHeader, PhotoIndex, read_index, write_index

# Adapters do not train on this share of the photos, which then tests them and fits the confidence.
SPARED_SHARE, MOST_SPARED = 1 / 6, 400
TIMED_PHOTOS = 8


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One network, with its features of all the photos."""

    candidate: Candidate
    network: Network
    index: PhotoIndex  # with the rows of `TaughtPhotos.samples`
    trained_on: NDArray[np.bool_]  # for each of those, whether the network was trained on it
    checks: Features  # of the photos of `--check`
    seconds: float  # that the network takes for one photo


def seconds_per_photo(encoder: Encodes) -> float:
    """Return how long a network takes for each photo of a batch, on this machine."""
    size, count = encoder.network.preprocessing.size, max(TIMED_PHOTOS, encoder.batch_size // 2)
    pixels = np.zeros((count, size, size, 3), np.uint8)
    times = []
    for _ in range(2):  # the first pass also sets the network up
        began = time.perf_counter()
        encoder(pixels)
        times.append(time.perf_counter() - began)
    return min(times) / count


@dataclass(frozen=True)
class TrialRunner:
    """Makes the trials of other networks on one set of photos."""

    context: Context
    photos: TaughtPhotos
    checks: Samples  # the photos of `--check`, if any
    present: Trial  # of the run's own network

    @cached_property
    def folder(self) -> Path:
        """Where the work on just these photos is kept. Any other work is cleared away."""
        header, classes = self.context.files.require_header(), self.photos.classes
        photos = [self.photos.fingerprints.tolist(), {n: r.tolist() for n, r in classes.items()}]
        checks = np.asarray(self.checks.fingerprints).tolist()
        root = self.context.directory.trials
        folder = root / digest(header.source.identity, photos, checks)
        for other in root.glob("*"):
            if other != folder:
                remove(other)
        return folder

    @cached_property
    def is_spared(self) -> np.ndarray:
        """Which photos new adapters do not train on: some of each class, with their near twins.

        Where it can, it takes photos that the run's own network was not trained on either.
        """
        space, index = self.context.files.require_header().space, self.present.index
        is_spared, share = np.zeros(len(index), bool), min(SPARED_SHARE, MOST_SPARED / len(index))
        for own in self.photos.classes.values():
            fresh = own[~self.present.trained_on[own]]
            rows = fresh if len(fresh) else own
            groups = twin_groups(on_sphere(index.features[rows], space))
            folds = deal(groups, max(1, round(len(rows) / (share * len(own)))))
            if len(own) > 1 and (folds.max() > 0 or len(rows) < len(own)):
                is_spared[rows[folds == folds.max()]] = True
        return is_spared

    @property
    def training_photos(self) -> Samples:
        return self.photos.labelled(~self.is_spared)

    def encoder(self, candidate: Candidate) -> Encodes:
        """Load a candidate's network, in float32 or in the 8 bits that the run has."""
        from fecam_cli.features.backbones import load_backbone  # torch takes seconds to import

        own = require_network(self.context.files.require_header().source.network)
        choice = choose_backbone(candidate.settings, self.context.directory.backbone).following(own)
        settings = candidate.settings
        if candidate.adapters:
            choice, settings = (
                Choice(TRAINED, candidate.adapters),
                settings.only("img_size", "layers"),
            )
        running = self.context.asked.only("machine").over(Settings(amp=False, int8=own.is_int8))
        return new_encoder(load_backbone(choice, settings), running)

    def finished(self, candidate: Candidate) -> Trial | None:
        """Return a candidate's trial, if a stopped `improve` had finished it."""
        try:
            header, both = read_index(self.folder / f"{candidate.key}.h5")
        except (FileNotFoundError, DamagedFileError):
            return None
        return self._trial(candidate, header, both)

    def _trial(self, candidate: Candidate, header: IndexHeader, both: PhotoIndex) -> Trial:
        """Return a trial from the features of `both` the taught photos and those of `--check`."""
        taught = self.present.index
        trained_on = np.zeros(len(taught), bool)
        if candidate.adapters and candidate.adapters.parent == self.folder:
            rows = np.concatenate(list(self.photos.classes.values()))
            trained_on[rows] = ~self.is_spared[rows]
        elif header.network.weights == self.present.network.weights:
            trained_on = self.present.trained_on
        return Trial(
            candidate=candidate,
            network=header.network,
            index=replace(both.take(np.arange(len(taught))), paths=taught.paths),
            trained_on=trained_on,
            checks=both.features[len(taught) :],
            seconds=header.seconds or 0.0,
        )

    def run(self, candidate: Candidate, encoder: Encodes, seconds: float) -> Trial:
        """Pass all the photos through a candidate's network, and keep their features."""
        images = [*self.photos.samples.images_of(), *self.checks.images_of()]
        everything = Samples.of([Sample("", image, "") for image in images])
        strict = replace(self.context.asked, skip_broken=False)  # they could all be read just now
        read, features = embed_samples(everything, encoder, strict)
        header = IndexHeader(network=encoder.network, seconds=seconds)
        no_paths = [None] * len(images)  # as they may name a forgotten class
        both = PhotoIndex.of(np.asarray(read.fingerprints), no_paths, features)
        with replacing(self.folder / f"{candidate.key}.h5") as draft:
            write_index(draft, header, both)
        return self._trial(candidate, header, both)

    def _adapter_files(self, base: Candidate) -> tuple[Path, Path]:
        """Return where the adapters of a network lie when finished, and until then."""
        key = digest(base.settings.without("img_size", "layers").given())
        return self.folder / f"{key}.safetensors", self.folder / f"{key}-training.safetensors"

    def begun_training(self, base: Candidate) -> tuple[CheckpointHeader, Tensors] | None:
        """Return the adapters for a network, finished or not, that a stopped call has left."""
        for file in self._adapter_files(base):
            try:
                return read_checkpoint(file)
            except (FileNotFoundError, DamagedFileError):
                file.unlink(missing_ok=True)
        return None

    def adapted(self, base: Candidate, training: Settings) -> Candidate:
        """Train adapters for a network, or resume that, and return the candidate that has them.

        `training` has the `img_size` to train at, and any settings of the training.
        """
        from fecam_cli.training.job import TrainingJob  # torch takes seconds to import

        finished, unfinished = self._adapter_files(base)
        begun, photos = self.begun_training(base), self.training_photos
        if begun and finished.exists():
            return Candidate(base.settings, finished)
        given = Settings(adapt=True).over(training).over(base.settings.without("layers"))
        if begun:
            given = Settings.recorded(begun[0].given)
        outcome = TrainingJob(
            dataset=Dataset(name="photos", settings=Settings(), train=photos, test=photos),
            task=Task(classes=list(photos.by_class)),
            samples=self.folder.name,
            given=given,
            settings=given.over(Settings(seed=DEFAULT_SEED)).over(
                self.context.asked.only("machine")
            ),
            output=finished,
            begun=begun,
            keep=lambda header, tensors: write_file(unfinished, encode_checkpoint(header, tensors)),
            validates=False,
        ).run()
        assert outcome is not None
        write_file(finished, encode_checkpoint(*outcome))
        return Candidate(base.settings, finished)
