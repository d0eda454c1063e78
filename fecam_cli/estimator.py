"""FeCAM as a scikit-learn classifier, on the mathematics and the file format of the commands."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fecam_cli.errors import FecamError, some
from fecam_cli.limits import check_width
from fecam_cli.methods.backend import Floats
from fecam_cli.methods.family import METHODS, derive
from fecam_cli.methods.formula import resolve
from fecam_cli.methods.model import Classifier, ClassModel
from fecam_cli.methods.moments import MERGES, History, Moments, measure
from fecam_cli.methods.scoring import distances
from fecam_cli.records import Source
from fecam_cli.settings import Settings
from fecam_cli.store.stats import Fingerprints, Key, StatsFile, StatsHeader, writing_stats

# How a label becomes one of this type, and how its text does.
_LABEL_TYPES: dict[str, tuple[Callable[[Any], object], Callable[[str], object]]] = {
    "str": (str, str),
    "int": (int, int),
    "float": (float, float),
    "bool": (bool, "True".__eq__),
}
_FLOATS = [np.float64, np.float32]


def _names(labels: list[Any], label_type: str) -> list[str]:
    """Labels as the text that files hold, from which `_LABEL_TYPES` gives them back."""
    with suppress(KeyError, TypeError, ValueError):
        converted = [_LABEL_TYPES[label_type][0](label) for label in labels]
        if converted == labels:
            return [str(label) for label in converted]
    raise FecamError(
        f"the labels {some(labels)} are not strings, whole numbers or booleans "
        "of the same kind as the first labels"
    )


class FeCAM(ClassifierMixin, BaseEstimator):
    """Nearest class by Mahalanobis distance, learned from features without keeping any.

    Parameters are those of `fecam fit`, and `None` leaves one to the recipe.

    Parameters
    ----------
    method : "fecam", "fecam-pooled", "fecam-common", "fecam-diagonal" or "ncm"
    recipe : "algorithm1", "resnet" or "vit"
        By default "resnet" if the first features are never negative, else "vit".
    tukey : float or "off"
        The power of Tukey's transform; 0 is the logarithm.
    gamma1, gamma2 : float
        Shrinkage of each covariance's diagonal, and of its other entries.
    normalize : "correlation", "determinant" or "none"
    merge : "exact" or "halves"
        How `partial_fit` merges more samples into a known class.

    Attributes
    ----------
    classes_ : the labels seen so far, sorted.
    n_features_in_ : the width of the features.
    """

    classes_: NDArray[Any]
    n_features_in_: int

    def __init__(
        self,
        method: str = "fecam",
        *,
        recipe: str | None = None,
        tukey: float | str | None = None,
        gamma1: float | None = None,
        gamma2: float | None = None,
        normalize: str | None = None,
        merge: str = "exact",
    ) -> None:
        self.method = method
        self.recipe = recipe
        self.tukey = tukey
        self.gamma1 = gamma1
        self.gamma2 = gamma2
        self.normalize = normalize
        self.merge = merge

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_header")

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn these classes as the base task, and forget any earlier ones."""
        if self.__sklearn_is_fitted__():
            del self._header
        return self.partial_fit(X, y)

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Learn new classes, or more of known ones. `classes` need not be announced."""
        first = not self.__sklearn_is_fitted__()
        x, labels = validate_data(self, X, y, reset=first, dtype=_FLOATS)
        if not isinstance(labels[0], str | np.integer):  # it would warn of one-sample classes
            check_classification_targets(labels)
        check_width(x.shape[1], "X")
        values, rows = np.unique(labels, return_inverse=True)
        header = self._header_for(x, values.tolist()[0], first)
        moments, merged = {} if first else dict(self._moments), {}
        for index, name in enumerate(_names(values.tolist(), header.source.label_type)):
            merged[name] = measure([(name, x[rows == index])], header.space)[0]
            if name in header.latest_task:
                earlier = moments[header.latest_task[name], name]
                merged[name] = MERGES[header.formula.merge](earlier, merged[name])
        header = header.with_added(merged)
        moments |= {(header.latest_task[name], name): each for name, each in merged.items()}

        tasks = [task.classes for task in header.tasks]
        history = History(tasks, lambda task, name: moments[task, name], header.source.width)
        keep = (
            not first
            and METHODS[header.formula.method].local
            and header.formula == self._header.formula
        )
        stale = list(merged) if keep else history.names
        classifier = derive(header.formula, history, names=stale)
        models = (self._models if keep else {}) | dict(zip(stale, classifier.models, strict=True))
        self._adopt(header, moments, models, classifier.shared)
        if first:
            self._fingerprints: dict[Key, Fingerprints] = {}
        return self

    def _header_for(self, x: Floats, label: object, first: bool) -> StatsHeader:
        try:
            given = Settings(**{k: np.asarray(v).item() for k, v in self.get_params().items()})
        except FecamError as error:  # here they are parameters, not flags
            raise FecamError(str(error).removeprefix("--")) from None
        if first:
            label_type = type(np.asarray(label).item()).__name__
            source = Source(
                dataset="arrays",
                width=x.shape[1],
                non_negative=bool(x.min() >= 0),
                label_type=label_type,
            )
            formula, space = resolve(given, source.non_negative)
            header = StatsHeader(
                given={}, settings={}, formula=formula, space=space, source=source, tasks=[]
            )
        else:
            header = self._header
            formula = resolve(given, header.source.non_negative)[0]
            if not formula.can_use(header.space):
                raise FecamError("`recipe` and `tukey` cannot change between calls: use `fit`")
        return header.with_formula(given, formula)

    def _adopt(
        self,
        header: StatsHeader,
        moments: dict[Key, Moments],
        models: dict[str, ClassModel],
        shared: Floats | None,
    ) -> None:
        _, parse = _LABEL_TYPES[header.source.label_type]
        labels = np.array([parse(name) for name in header.class_names])
        order = np.argsort(labels)
        self._header: StatsHeader = header
        self._moments: dict[Key, Moments] = moments
        self._models: dict[str, ClassModel] = {
            name: models[name] for name in np.array(header.class_names, dtype=object)[order]
        }
        self._shared = shared
        self.classes_ = labels[order]

    def _distances(self, X: ArrayLike) -> Floats:
        check_is_fitted(self)
        x = validate_data(self, X, reset=False, dtype=_FLOATS)
        classifier = Classifier(self._header.formula, self._models.values(), self._shared)
        return distances(classifier, x, len(self._models))

    def decision_function(self, X: ArrayLike) -> NDArray[np.floating[Any]]:
        """Minus the squared distance to each of `classes_`.

        For two classes, as scikit-learn expects, one value that is positive for the second.
        """
        scores = -self._distances(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        nearest = self._distances(X).argmin(axis=1)
        return self.classes_[nearest]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `stats.h5`."""
        check_is_fitted(self)
        with writing_stats(Path(path), self._header) as out:
            for key, moments in self._moments.items():
                out.put_moments(*key, moments)
            for name, model in self._models.items():
                out.put_model(name, model)
            out.put_shared(self._shared)
            out.put_fingerprints(self._fingerprints)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a `stats.h5`, whether `save` or a command wrote it."""
        with StatsFile(Path(path)) as stats:
            header, classifier = stats.about, stats.classifier()
            keys = [(t, name) for t, task in enumerate(header.tasks) for name in task.classes]
            estimator = cls(**Settings.recorded(header.given).given("classifier"))
            models = dict(zip(header.class_names, classifier.models, strict=True))
            estimator._adopt(
                header, {k: stats.moments(*k) for k in keys}, models, classifier.shared
            )
            estimator._fingerprints = stats.fingerprints
        estimator.n_features_in_ = header.source.width
        return estimator
