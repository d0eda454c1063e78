"""`fecam-drift`: FeCAM on a network that keeps learning, with the old moments carried along.

The network learns as in `lwf`, and must also keep all that a linear projector P needs to give back
the old features x from the new ones y. X̃ and Ỹ hold those of a batch, centred and at unit norm:

    loss = CE among the task's own classes + weight · KD + feature_weight · ‖ỸPᵀ − X̃‖²

The task's images then go through the old and the new network, and one ridge regression, drawn
toward the identity, maps x to y:

    A = (YᵀX + λI)(XᵀX + λI)⁻¹,  b = ȳ − A·x̄,  with X and Y centred and λ = ridge · tr(XᵀX) / D

A prototype becomes Aμ + b, and a covariance AΣAᵀ. That happens after Tukey's transform, where the
moments are kept. Gomez-Villa et al. (ECCV 2024) carry means by a linear map in this way, and He et
al. (ICML 2025) second moments too. Rypeść et al. (NeurIPS 2024) distil through a projector.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.formula import Formula, resolve
from fecam_cli.classifier.incremental import IncrementalClassifier, Summary, loader
from fecam_cli.classifier.moments import Moments, measure
from fecam_cli.classifier.transforms import tukey, unit
from fecam_cli.classifier.triangles import pack, unpack_symmetric
from fecam_cli.settings import Settings
from fecam_cli.training.learner import Learner, Phase, distillation
from fecam_cli.training.trainer import Batch


def drift_map(before: Floats, after: Floats, ridge: float) -> tuple[Floats, Floats]:
    """Return A and b, for two networks' features (N, D) of the same images."""
    x, y = before - before.mean(axis=0), after - after.mean(axis=0)
    products = x.T @ x
    pull = (ridge * products.trace() / len(products) or 1e-12) * np.eye(len(products))
    matrix = np.linalg.solve(products + pull, x.T @ y + pull).T
    return matrix, after.mean(axis=0) - matrix @ before.mean(axis=0)


def standardized(features: Tensor) -> Tensor:
    """Return a batch centred and at unit norm, so that one learning rate suits any features."""
    centred = features.float() - features.float().mean(dim=0)
    return centred / (centred.square().sum() + 1e-8).sqrt()


class FecamDrift(Learner):
    epochs = 200
    milestones = None
    weight = 1.0
    temperature = 2.0
    feature_weight = 2.0
    ridge = 0.01
    # FeCAM's own, as in `fecam fit`.
    recipe: str | None = None
    tukey: float | str | None = None
    gamma1: float | None = None
    gamma2: float | None = None
    normalize: str | None = None
    DERIVED = ("_scorer",)

    non_negative: Tensor  # whether the first task's features are
    counts: Tensor
    prototypes: Tensor
    scatters: Tensor  # packed

    def build(self, backbone: nn.Module, feature_dim: int) -> None:
        super().build(backbone, feature_dim)
        names = ("recipe", "tukey", "gamma1", "gamma2", "normalize")
        self._settings = Settings(**{name: getattr(self, name) for name in names})

    def grow(self) -> None:
        super().grow()
        if self.task.number:
            self.projector = nn.Linear(self.feature_dim, self.feature_dim, bias=False)
            nn.init.eye_(self.projector.weight)

    def phases(self) -> Iterator[Phase]:
        yield Phase(learns=[self.network, self.projector])

    def loss(self, batch: Batch) -> Tensor:
        features, old = self.network.features(batch.images), self.previous.features(batch.images)
        logits, old_logits = self.network.logits(features), self.previous.logits(old)
        kept = distillation(logits[:, : self.task.old], old_logits, self.temperature)
        lost = (self.projector(standardized(features)) - standardized(old)).square().sum()
        return self.task_loss(logits, batch) + self.weight * kept + self.feature_weight * lost

    @property
    def formula(self) -> Formula:
        return resolve(self._settings, bool(self.non_negative))[0]

    def _transformed(self, features: Tensor) -> Floats:
        """Return features in the space in which the moments are kept."""
        x = features.cpu().double().numpy()
        return tukey(unit(x) if self.formula.space.unit else x, self.formula.power)

    def _carry(self, before: Tensor, after: Tensor) -> None:
        """Move the old classes' moments into the new network's space."""
        matrix, shift = drift_map(self._transformed(before), self._transformed(after), self.ridge)
        self.prototypes.copy_(torch.from_numpy(self.prototypes.cpu().numpy() @ matrix.T + shift))
        for scatter in self.scatters:
            carried = matrix @ unpack_symmetric(scatter.cpu().numpy()) @ matrix.T
            scatter.copy_(torch.from_numpy(pack(carried)))

    def finish(self) -> None:
        task = self.task
        features = task.features(self.network, task.rows)
        if task.number:
            self._carry(task.features(self.previous, task.rows), features)
            del self.projector
        else:
            self.non_negative = features.min() >= 0
        formula, names = self.formula, task.images.samples.class_names[task.old :]
        classes = zip(names, task.by_class(features, task.rows), strict=False)
        moments = [measure(name, rows.cpu().numpy(), formula.space) for name, rows in classes]
        self.extend("counts", [features.new_tensor(each.count) for each in moments])
        prototypes = (tukey(each.mean, formula.power) for each in moments)
        self.extend("prototypes", [features.new_tensor(each) for each in prototypes])
        self.extend("scatters", [features.new_tensor(each.packed()) for each in moments])
        self._scorer = self._classifier().scorer()

    def _classifier(self) -> IncrementalClassifier:
        """Return FeCAM for features that are transformed already."""
        scaling = "after" if self.formula.scaling == "after" else "never"
        formula = replace(self.formula, power=None, scaling=scaling)
        summaries = {}
        stored = (each.cpu().double().numpy() for each in (self.prototypes, self.scatters))
        names = self.task.images.samples.class_names
        for name, count, mean, scatter in zip(names, self.counts.tolist(), *stored, strict=False):
            varying = scatter if scatter.any() else None
            moments = Moments(count=int(count), mean=mean, center=mean, scatter=varying)
            summaries[name] = Summary(loader(moments))
        empty = IncrementalClassifier(
            formula=formula, space=formula.space, feature_dim=self.feature_dim
        )
        return empty.add_moments(summaries)

    def scores(self, images: Tensor) -> Tensor:
        return -torch.from_numpy(self._scorer(self._transformed(self.network.features(images))))


LEARNER = FecamDrift
