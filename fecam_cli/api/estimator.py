"""FeCAM as a scikit-learn classifier, on the mathematics and the file format of the commands."""

import inspect
import io
import os
import threading
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fecam_cli.classifier import variants
from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.calibrating import calibrated, judge_of
from fecam_cli.classifier.centres import on_sphere
from fecam_cli.classifier.confidence import Judge, softmax
from fecam_cli.classifier.formula import resolve
from fecam_cli.classifier.held_out import ClassSamples
from fecam_cli.classifier.incremental import NO_IMAGES, IncrementalClassifier
from fecam_cli.errors import FecamError, some
from fecam_cli.limits import check_feature_dim
from fecam_cli.records import Source
from fecam_cli.settings import Settings
from fecam_cli.store.files import DamagedFileError, replacing
from fecam_cli.store.stats import StatsFile, StatsHeader, write_stats
from fecam_cli.wording import errors_worded, for_python

# How a label becomes one of this type, and how its text does.
_LABEL_TYPES: dict[str, tuple[Callable[[Any], object], Callable[[str], object]]] = {
    "str": (str, str),
    "int": (int, int),
    "float": (float, float),
    "bool": (bool, lambda text: text == "True"),
}
KEPT_PER_CLASS = 64  # rows, in memory only, on which the confidence is fitted after each change
_FLOAT_TYPES = [np.float64, np.float32]
_UPDATE_LOCK = threading.RLock()  # so that two threads that change one model lose nothing


def _labels_to_names(labels: list[Any], label_type: str) -> list[str]:
    """Return labels as the text that files hold. They must all be of `label_type`, or equal it."""
    with suppress(KeyError, TypeError, ValueError):
        convert, _ = _LABEL_TYPES[label_type]
        converted = [convert(label) for label in labels]
        if converted == labels:
            return [str(label) for label in converted]
    raise FecamError(
        f"the labels {some(labels)} are not strings, whole numbers or booleans "
        "of the same kind as the first labels"
    )


def _names_to_labels(names: list[str], label_type: str) -> NDArray[Any]:
    """Return the labels that `_labels_to_names` made these names from."""
    _, parse = _LABEL_TYPES[label_type]
    labels: list[Any] = [parse(name) for name in names]
    if label_type == "int" and max(labels) >= 2**63:  # NumPy would turn these into floats
        return np.array(labels, np.uint64 if min(labels) >= 0 else object)
    return np.array(labels)


def _kept_rows(earlier: ClassSamples | None, new: Floats) -> ClassSamples:
    """Return the few rows of a class to keep. They are the same in whatever steps the rows came."""
    rows = np.concatenate([earlier.features, new]) if earlier else new
    checksums = [zlib.crc32(row.data) for row in np.ascontiguousarray(rows, np.float32)]
    return ClassSamples(rows[np.argsort(checksums, kind="stable")[:KEPT_PER_CLASS]])


@dataclass(frozen=True)
class _FittedState:
    """All that was learned. It is replaced as a whole, so a thread never sees half a change."""

    header: StatsHeader
    classifier: IncrementalClassifier
    classes: NDArray[Any]  # the labels, sorted
    columns: NDArray[np.intp]  # the place of each among the classifier's names
    samples: Mapping[str, ClassSamples]
    precisions: dict[str, Floats] = field(default_factory=dict)  # a variant's, as they are needed

    @staticmethod
    def of(
        header: StatsHeader, classifier: IncrementalClassifier, samples: Mapping[str, ClassSamples]
    ) -> "_FittedState":
        """Return the state that has this classifier, with all of it loaded into memory."""
        labels = _names_to_labels(classifier.names, header.source.label_type)
        columns = np.argsort(labels)
        header = replace(header, tasks=list(classifier.tasks), space=classifier.space)
        return _FittedState(header, classifier.in_memory(), labels[columns], columns, samples)

    @cached_property
    def calibrated(self) -> IncrementalClassifier:
        """The classifier with its calibration, which is fitted when it is first needed."""
        return calibrated(self.classifier, self.samples)

    @cached_property
    def judge(self) -> Judge:
        return judge_of(self.calibrated)

    def name(self, label: object) -> str:
        """Return the classifier's name for one of its labels."""
        labels = self.classes.tolist()
        label = np.asarray(label).item()
        if label not in labels:
            raise FecamError(f"there is no class {label!r}", f"the classes are {some(labels)}")
        return self.classifier.names[self.columns[labels.index(label)]]


def _read_state(path: Path, data: io.BytesIO | None = None) -> _FittedState:
    """Read a `stats.h5` from `path`, or from `data`, which errors then call `path`."""
    try:
        with StatsFile(path, data) as stats:
            return _FittedState.of(stats.header, stats.classifier, {})
    except DamagedFileError as error:
        raise FecamError(str(error), "restore it from a copy, or fit it again") from error


class FeCAM(ClassifierMixin, BaseEstimator):
    """Nearest class by Mahalanobis distance, learned from features in any number of steps.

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
    rank : int
        For "fecam-pooled", how many directions of its own scatter each class keeps. Adding samples
        to a known class is then approximate.

    Attributes
    ----------
    classes_ : the labels seen so far, sorted.
    means_ : (classes, features) the mean of each. In the "vit" recipe, of its rows at unit length.
    n_features_in_ : the width of the features.
    feature_names_in_ : their names, if the first features had any.

    Notes
    -----
    The classes are learned as moments, and `predict` uses nothing else. Up to 64 rows of each class
    stay in memory, to fit the confidence and the novelty on. No file or pickle holds them.

    A subclass may fix these parameters in its `__init__`, and may have others of its own. As
    everywhere in scikit-learn, `set_params` does not run `__init__` again: a parameter that is
    derived from another is to be set in `fit`.

    A subclass that overrides `estimate_covariance` or `measure_distance` is a variant of the
    method "fecam". Its files hold the moments, so the commands answer from them as FeCAM does.
    """

    _fitted: _FittedState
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
        rank: int | None = None,
    ) -> None:
        self.method = method
        self.recipe = recipe
        self.tukey = tukey
        self.gamma1 = gamma1
        self.gamma2 = gamma2
        self.normalize = normalize
        self.merge = merge
        self.rank = rank

    def _parameters(self) -> dict[str, Any]:
        """Return the values of FeCAM's own parameters.

        `get_params` would not do, as it follows the signature of a subclass.
        """
        return {name: getattr(self, name, default) for name, default in _defaults().items()}

    def _fill_open_parameters(self, flags: Mapping[str, Any]) -> None:
        """Take a command's settings for the parameters that are still at their defaults."""
        for name, value in flags.items():
            if self._parameters()[name] == _defaults()[name]:
                setattr(self, name, value)

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted copy, which also has what a subclass passed on as `**kwargs`."""
        copy = super().__sklearn_clone__()
        if inspect.getfullargspec(type(self).__init__).varkw:
            vars(copy).update(self._parameters() | copy.get_params(deep=False))
        return copy

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    @property
    def _state(self) -> _FittedState:
        check_is_fitted(self)
        return self._fitted

    @property
    def classes_(self) -> NDArray[Any]:
        return self._state.classes

    @property
    def means_(self) -> Floats:
        state = self._state
        means = [state.classifier.summary(name).moments().mean for name in state.classifier.names]
        return np.stack(means)[state.columns]

    def get_precision(self, label: object) -> Floats:
        """Return the matrix in the distance to one class: the inverse of `get_covariance`."""
        state = self._state
        if self._is_variant:
            return self._variant(state).precision(state.name(label))
        model = state.classifier.models[state.name(label)]()
        return model.precision(state.classifier.shared())

    def get_covariance(self, label: object) -> Floats:
        """Return one class's shrunk, normalized covariance."""
        return np.linalg.pinv(self.get_precision(label), hermitian=True)

    def estimate_covariance(self, covariance: Floats, count: int) -> Floats:
        """Return a class's covariance for the distance, from that of its `count` samples.

        Here it is shrunk and normalized. A variant of FeCAM overrides this.
        """
        return variants.fecams_covariance(covariance, self._state.classifier.formula)

    def measure_distance(self, offsets: Floats, precision: Floats) -> Floats:
        """Return the distance of each row to one class, from its offset to the prototype.

        Here it is the squared Mahalanobis distance. A variant of FeCAM overrides this.
        """
        return np.vecdot(offsets @ precision, offsets)

    @property
    def _is_variant(self) -> bool:
        names = ("estimate_covariance", "measure_distance")
        return any(getattr(type(self), name) is not getattr(FeCAM, name) for name in names)

    def _variant(self, state: _FittedState) -> variants.Variant:
        return variants.Variant(
            state.classifier, self.estimate_covariance, self.measure_distance, state.precisions
        )

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn these classes as the base task, and forget any earlier ones."""
        return self._learn(X, y, None)

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Learn new classes, or more of known ones. `classes` need not be announced."""
        with _UPDATE_LOCK:
            return self._learn(X, y, getattr(self, "_fitted", None))

    def _settings(self) -> Settings:
        """Return the parameters as checked settings."""
        # A grid search may have set them to NumPy scalars.
        plain = {name: np.asarray(value).item() for name, value in self._parameters().items()}
        return Settings(**plain)

    @errors_worded(for_python)
    def _learn(self, X: ArrayLike, y: ArrayLike, old: _FittedState | None) -> Self:
        """Learn these samples on top of the state `old`, or from nothing."""
        checker = self if old else FeCAM()  # a failed fit must leave no attribute behind
        x, labels = validate_data(checker, X, y, reset=not old, dtype=_FLOAT_TYPES)
        if not isinstance(labels[0], str | np.integer):  # it would warn of one-sample classes
            check_classification_targets(labels)
        check_feature_dim(x.shape[1], "X")
        given = self._settings()
        classes, class_of_row = np.unique(labels, return_inverse=True)

        if old:
            header, classifier = old.header, old.classifier
            formula, _ = resolve(given, header.source.non_negative)
            if not formula.can_use(header.space):
                raise FecamError(
                    "`recipe` and `tukey` cannot change between calls, nor can `rank` rise",
                    "use `fit`",
                )
        else:
            source = Source(
                dataset="arrays",
                width=x.shape[1],
                non_negative=bool(x.min() >= 0),
                label_type=type(np.asarray(classes[0]).item()).__name__,
            )
            formula, space = resolve(given, source.non_negative)
            columns = list(getattr(checker, "feature_names_in_", ())) or None
            header = StatsHeader(formula=formula, space=space, source=source, feature_names=columns)
            classifier = header.empty_classifier()

        names = _labels_to_names(classes.tolist(), header.source.label_type)
        features_by_class = {
            name: (x[class_of_row == index], NO_IMAGES) for index, name in enumerate(names)
        }
        header = header.with_formula(given, formula).with_added(features_by_class)
        classifier = classifier.with_formula(formula).add_features(features_by_class)
        samples = dict(old.samples) if old else {}
        for name, (rows, _) in features_by_class.items():
            samples[name] = _kept_rows(samples.get(name), rows)
        state = _FittedState.of(header, classifier, samples)
        if old and formula == old.classifier.formula:
            state.precisions.update({n: p for n, p in old.precisions.items() if n not in names})
        return self._set_state(state)

    def forget(self, labels: ArrayLike) -> Self:
        """Forget one class or several, as if they had never been learned."""
        with _UPDATE_LOCK:
            state = self._state
            gone = frozenset(map(state.name, np.array(labels, dtype=object).ravel()))
            if len(gone) == len(state.classes):
                raise FecamError("a classifier needs a class", "use `fit` to start anew")
            header = replace(state.header.without(gone), unrecorded=bool(state.header.features))
            samples = {name: each for name, each in state.samples.items() if name not in gone}
            return self._set_state(_FittedState.of(header, state.classifier.forget(gone), samples))

    def _set_state(self, fitted: _FittedState) -> Self:
        """Take `fitted` as what was learned, and set scikit-learn's attributes from it."""
        self.n_features_in_ = fitted.header.source.width
        if names := fitted.header.feature_names:
            self.feature_names_in_ = np.array(names, dtype=object)
        else:
            self.__dict__.pop("feature_names_in_", None)
        self._fitted = fitted
        return self

    def _rows(self, X: ArrayLike) -> Floats:
        return validate_data(self, X, reset=False, dtype=_FLOAT_TYPES)

    @errors_worded(for_python)
    def _distances(
        self, X: ArrayLike, state: _FittedState | None = None
    ) -> tuple[NDArray[Any], Floats]:
        """Return the classes, and the distance from each row to each of them."""
        state = state or self._state
        classifier = self._variant(state) if self._is_variant else state.classifier
        return state.classes, classifier.distances(self._rows(X))[:, state.columns]

    def decision_function(self, X: ArrayLike) -> NDArray[np.floating[Any]]:
        """Return minus the squared distance to each of `classes_`.

        For two classes, as scikit-learn expects, one value that is positive for the second.
        """
        scores = -self._distances(X)[1]
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the label of each sample's nearest class."""
        classes, distances = self._distances(X)
        return classes[distances.argmin(axis=1)]

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Return the probability of each of `classes_`, if the sample is of one of them."""
        state = self._state
        distances = self._distances(X, state)[1].astype(np.float64)
        calibration = state.judge.calibration
        if len(state.classes) == 2:
            # scikit-learn wants these to rise with `decision_function`, so all rows get one scale.
            scale = calibration.usual_distance or state.classifier.distances(self.means_).max()
            return softmax(distances, calibration.sharpness, scale)
        return softmax(distances, calibration.sharpness)

    def predict_confidence(self, X: ArrayLike) -> Floats:
        """Return the chance that `predict` is right, allowing for classes that were not taught."""
        state = self._state
        distances = self._distances(X, state)[1].astype(np.float64)
        points = on_sphere(self._rows(X), state.classifier.space)
        return state.judge.verdicts(points, distances).confidences.max(axis=1)

    def score_samples(self, X: ArrayLike) -> Floats:
        """Return how familiar each sample is, up to 0. Below −1, it is like no class."""
        state = self._state
        return -state.judge.novelty(on_sphere(self._rows(X), state.classifier.space))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `stats.h5`."""
        state = self._state
        with replacing(Path(path)) as temporary:
            write_stats(temporary, state.header, state.calibrated)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **own_params: Any) -> Self:
        """Read a `stats.h5`, whether `save` or a command wrote it.

        FeCAM's parameters come from the file. It has none of a subclass's: give those as keywords.
        """
        fitted = _read_state(Path(path))
        recorded = _defaults() | Settings.recorded(fitted.header.given).given("classifier")
        accepted = inspect.signature(cls).parameters
        model = cls(**{name: recorded[name] for name in recorded if name in accepted}, **own_params)
        for name, value in recorded.items():  # also those that a subclass does not take
            setattr(model, name, value)
        return model._set_state(fitted)

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes, with what was learned as a `stats.h5` for any later release."""
        state = dict(super().__getstate__())
        if fitted := state.get("_fitted"):
            file = io.BytesIO()
            write_stats(file, fitted.header, fitted.calibrated)
            state["_fitted"] = file.getvalue()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the attributes that `__getstate__` gave."""
        if "_fitted" in state:
            state["_fitted"] = _read_state(Path("the pickle"), io.BytesIO(state["_fitted"]))
        super().__setstate__(state)


def _defaults() -> dict[str, Any]:
    """Return the default of each parameter of `FeCAM`."""
    return {name: each.default for name, each in inspect.signature(FeCAM).parameters.items()}
