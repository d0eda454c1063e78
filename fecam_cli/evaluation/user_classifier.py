"""A user's own classifier, named MODULE:CLASS, in the place of a baseline."""

import importlib
import importlib.util
import inspect
import pickle
import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fecam_cli.classifier.backend import Floats
from fecam_cli.errors import FecamError, UsageError, some
from fecam_cli.evaluation.baselines import Baseline, Labels

CONTRACT = "it needs partial_fit(X, y), decision_function(X) and classes_, as in scikit-learn"
SEED_PARAMETERS = ("random_state", "seed")  # the parameters that are given the seed


@contextmanager
def _users_code(name: str) -> Iterator[None]:
    """Run a user's code: report its errors with their traceback, and its prints on stderr."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        trace = traceback.TracebackException.from_exception(error)
        machinery = (__file__, contextmanager.__code__.co_filename, importlib.__file__, "<frozen")
        trace.stack[:] = [
            frame for frame in trace.stack if not frame.filename.startswith(machinery)
        ]
        raise FecamError(f"{name} has failed:\n{''.join(trace.format()).rstrip()}") from error


def _import_file(file: Path) -> Any:
    """Run a Python file as a new module, under a name that no installed module has."""
    spec: Any = importlib.util.spec_from_file_location(f"_users_{file.stem}", file.resolve())
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(place: str, name: str) -> Any:
    """Import `place`: as a file if there is one, else as a module. Errors give `name`."""
    is_path = place.endswith(".py")
    package = place.partition(".")[0]
    file = Path(place if is_path else f"{place}.py")
    folder = str(file.parent.resolve())
    if folder not in sys.path:
        sys.path.append(folder)  # for the modules beside it
    is_module = not is_path and package.isidentifier() and importlib.util.find_spec(package)
    if not (file.is_file() or is_module):
        raise UsageError(f"there is no file {file} and no module for {name}", "check the name")
    with _users_code(name):
        return _import_file(file) if file.is_file() else importlib.import_module(place)


def load_class(name: str) -> Any:
    """Return the class that `mine:Mine` names, in ./mine.py or in an importable module."""
    place, _, wanted = name.rpartition(":")
    module = _import_module(place, name)
    kind = getattr(module, wanted, None)
    if not callable(kind):
        fitting = [key for key, value in vars(module).items() if hasattr(value, "partial_fit")]
        hint = f"did you mean {some(fitting)}?" if fitting else f"define it there; {CONTRACT}"
        raise UsageError(f"{place} has no class '{wanted}'", hint)
    if inspect.isclass(kind) and not hasattr(kind, "partial_fit"):
        raise UsageError(f"{name} has no partial_fit", CONTRACT)
    try:
        inspect.signature(kind).bind(**_seed_arguments(kind, 0))
    except TypeError as error:
        raise UsageError(
            f"{name} needs arguments ({error})",
            "give them defaults, or name a function that returns the classifier",
        ) from None
    return kind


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

    def __init__(self, name: str, feature_dim: int, classes: int, seed: int) -> None:
        super().__init__(0, 0, seed)
        self.name = name
        self.classes = classes
        self.rng = np.random.default_rng(seed)
        kind = load_class(name)  # anew, so that a file keeps nothing from another seed
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
        with _users_code(name):
            self.model = kind(**_seed_arguments(kind, seed))

    def learn(self, x: Floats, y: Labels) -> None:
        """Give the task's rows to the model's `partial_fit`, shuffled."""
        order = self.rng.permutation(len(y))  # as the rows come class by class
        with _users_code(self.name):
            announced = _takes(self.model.partial_fit, "classes")
            more = {"classes": np.arange(self.classes)} if announced else {}
            self.model.partial_fit(x[order], y[order], **more)

    def distances(self, x: Floats, classes: int) -> Floats:
        """Return the model's negated scores by column, after checking their shape and classes."""
        with _users_code(self.name):
            names = (n for n in ("decision_function", "predict_proba") if hasattr(self.model, n))
            scorer = next(names, "") if "classes_" in dir(self.model) else ""
        if not scorer:
            raise FecamError(f"{self.name} cannot give scores after partial_fit", CONTRACT)
        with _users_code(self.name):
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
        """Return the size of the model's pickle, or None if it cannot be pickled."""
        with suppress(Exception):
            return len(pickle.dumps(self.model))
        return None
