"""What a network's features say of the base task: its class means, and its validation accuracy."""

import copy
from dataclasses import dataclass

import numpy as np

from fecam_cli.classifier.formula import resolve
from fecam_cli.classifier.incremental import NO_IMAGES, IncrementalClassifier
from fecam_cli.classifier.transforms import unit
from fecam_cli.data.samples import Samples
from fecam_cli.features.backbone import Backbone
from fecam_cli.features.embedding import embed_samples
from fecam_cli.features.encoder import Encoder
from fecam_cli.settings import Settings
from fecam_cli.store.features import Features

# So many images place the classes well enough, and bound the time that a probe takes.
ENOUGH_IMAGES, ENOUGH_PER_CLASS = 2500, 10


def enough_of(samples: Samples, in_all: int = ENOUGH_IMAGES) -> Samples:
    """Return images from all parts of each class, up to its share of `in_all`, or ten."""
    most = max(in_all // max(1, len(samples.by_class)), ENOUGH_PER_CLASS)
    chosen = [np.empty(0, int)]
    for rows in samples.by_class.values():
        places = np.linspace(0, len(rows) - 1, min(len(rows), most)).astype(int)
        chosen.append(rows[places])
    return samples.take(np.concatenate(chosen))


@dataclass(frozen=True)
class Probe:
    """A copy of a network as it is now, and its features of some training images by class."""

    encoder: Encoder
    settings: Settings
    features: dict[str, Features]

    @staticmethod
    def of(backbone: Backbone, train: Samples, settings: Settings) -> "Probe":
        """Copy a network, and compute its features of enough of the training images."""
        settings = settings.only("device", "workers", "amp")
        encoder = Encoder(backbone._replace(module=copy.deepcopy(backbone.module).cpu()), settings)
        samples, features = embed_samples(enough_of(train), encoder, settings)
        return Probe(encoder, settings, {n: features[rows] for n, rows in samples.by_class.items()})

    def means(self, names: list[str]) -> Features:
        """Return the mean direction of each class; zero for one with no readable image."""
        nothing = np.zeros((1, self.encoder.feature_dim), np.float32)
        return np.stack([unit(self.features.get(name, nothing)).mean(axis=0) for name in names])

    @property
    def usual_length(self) -> float:
        """The mean length of the features."""
        return float(np.linalg.norm(np.concatenate(list(self.features.values())), axis=1).mean())

    def accuracy(self, validation: Samples) -> float:
        """Return the percentage of these images that `fecam-pooled` gets right."""
        non_negative = all(rows.min() >= 0 for rows in self.features.values())
        formula, space = resolve(Settings(method="fecam-pooled"), non_negative)
        classifier = IncrementalClassifier(
            formula=formula, space=space, feature_dim=self.encoder.feature_dim
        ).add_features({name: (rows, NO_IMAGES) for name, rows in self.features.items()})
        samples, features = embed_samples(validation, self.encoder, self.settings)
        answers = classifier.nearest(features)
        return 100 * float((answers == np.array(samples.class_names)[samples.labels]).mean())
