"""A user's own classifier, named MODULE:CLASS, in the place of a baseline."""

import inspect
import pickle
import random
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fecam_cli.classifier.backend import NUMPY, Floats
from fecam_cli.errors import FecamError, UsageError, some
from fecam_cli.evaluation.baselines import Baseline, Labels
from fecam_cli.evaluation.sizes import stored_bytes
from fecam_cli.settings import Settings, names_in
from fecam_cli.user_code import load_class, users_code

CONTRACT = "it needs partial_fit(X, y), decision_function(X) and classes_, as in scikit-learn"
_MARK_OF_FECAM = "_fill_open_parameters"  # a method of `FeCAM`, which lies in a higher layer
SEED_PARAMETERS = ("random_state", "seed")  # the parameters that are given the seed


def _new_model(name: str, own: Mapping[str, Any], seed: int) -> Any:
    """Return a new classifier of the class or function `name`, with a row's own settings."""
    kind = load_class(name)  # anew, so that a file keeps nothing from another seed
    if inspect.isclass(kind) and not hasattr(kind, "partial_fit"):
        raise UsageError(f"{name} has no partial_fit", CONTRACT)
    # A subclass of FeCAM has its parameters, even where its `__init__` does not take them.
    inherited = names_in("classifier") if hasattr(kind, _MARK_OF_FECAM) else ()
    attributes = {key: own[key] for key in own if key in inherited and not _takes(kind, key)}
    arguments = {key: own[key] for key in own if key not in attributes}
    arguments = _seed_arguments(kind, seed) | arguments
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise UsageError(
            f"{name} does not take the row's arguments ({error})",
            f"give them as in '{name}(KEY=VALUE)', or name a function that returns the classifier",
        ) from None
    with users_code(name):
        model = kind(**arguments)
    for key, value in attributes.items():
        setattr(model, key, value)
    return model


def takes_classifier_settings(name: str, own: Mapping[str, Any]) -> bool:
    """Return whether a user's classifier is a FeCAM. It refuses one that cannot be made."""
    return hasattr(_new_model(name, own, 0), _MARK_OF_FECAM)


def _takes(function: Any, parameter: str) -> bool:
    """Return whether a function or class has a parameter of this name."""
    with suppress(TypeError, ValueError):
        return parameter in inspect.signature(function).parameters
    return False


def _seed_arguments(kind: Any, seed: int) -> dict[str, int]:
    """Return the keyword arguments that give the seed to a class, if it takes one."""
    return {name: seed for name in SEED_PARAMETERS if _takes(kind, name)}


def _to_array(values: Any, dtype: type) -> NDArray[Any]:
    """Return an array of a list, a dict's keys or a torch tensor on any device."""
    plain = values.detach().cpu().tolist() if hasattr(values, "detach") else values
    return np.asarray(plain if hasattr(plain, "shape") else list(plain), dtype)


class UserClassifier(Baseline):
    """A baseline that passes its work to the user's classifier called `name`."""

    def __init__(
        self,
        name: str,
        own: Mapping[str, Any],
        given: Settings,
        feature_dim: int,
        classes: int,
        seed: int,
    ) -> None:
        """`own` are the row's settings. A FeCAM takes the `given` ones that it leaves open."""
        super().__init__(0, 0, seed)
        self.name = name
        self.classes = classes
        self.rng = np.random.default_rng(seed)
        load_class(name)  # which may import torch
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
        self.model = _new_model(name, own, seed)
        if hasattr(self.model, _MARK_OF_FECAM):
            flags = given.without("method").given("classifier")
            getattr(self.model, _MARK_OF_FECAM)({k: flags[k] for k in flags if k not in own})

    def learn(self, x: Floats, y: Labels) -> None:
        """Give the task's rows to the model's `partial_fit`, shuffled."""
        order = self.rng.permutation(len(y))  # as the rows come class by class
        with users_code(self.name):
            announced = _takes(self.model.partial_fit, "classes")
            more = {"classes": np.arange(self.classes)} if announced else {}
            self.model.partial_fit(x[order], y[order], **more)

    def distances(self, x: Floats, classes: int) -> Floats:
        """Return the model's negated scores by column, after checking their shape and classes."""
        with users_code(self.name):
            names = (n for n in ("decision_function", "predict_proba") if hasattr(self.model, n))
            scorer = next(names, "") if "classes_" in dir(self.model) else ""
        if not scorer:
            raise FecamError(f"{self.name} cannot give scores after partial_fit", CONTRACT)
        with users_code(self.name):
            scores = _to_array(getattr(self.model, scorer)(x.copy()), np.float64)
            labels = _to_array(self.model.classes_, np.int64)
        if len(labels) == 2 and scores.shape == (len(x),):  # positive for the second class
            scores = np.column_stack([-scores, scores])
        if scores.shape != (len(x), len(labels)) or np.isnan(scores).any():
            found = "NaN" if np.isnan(scores).any() else f"the shape {scores.shape}"
            raise FecamError(
                f"{self.name} gives {found} for {len(x)} rows and {len(labels)} classes_",
                "give a score for each row and class, highest for the likeliest",
            )
        known = (labels >= 0) & (labels < classes)
        if sorted(labels[known].tolist()) != list(range(classes)):
            raise FecamError(
                f"{self.name} has been taught the classes 0 to {classes - 1}, but its classes_ "
                f"are {some(labels.tolist(), 8)}",
                "list each once, in the order of the scores",
            )
        return -scores[:, known][:, np.argsort(labels[known])]

    def stored_bytes(self) -> int | None:
        """Return a FeCAM's size as for fecam's own row, and otherwise that of any pickle."""
        if hasattr(self.model, _MARK_OF_FECAM):
            return stored_bytes(self.model._state.classifier.in_memory(NUMPY))
        with suppress(Exception):
            return len(pickle.dumps(self.model))
        return None
