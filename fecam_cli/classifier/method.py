"""What a method is: a way to turn moments into class models. `methods/` has each of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fecam_cli.classifier.backend import Backend, Floats

if TYPE_CHECKING:
    from fecam_cli.classifier.forms import ClassModel
    from fecam_cli.classifier.formula import Formula
    from fecam_cli.classifier.incremental import IncrementalClassifier
    from fecam_cli.classifier.moments import Moments

Group = Sequence[tuple[str, "Moments"]]  # classes by name


class Method(ABC):
    """A way to fit class models. A subclass computes what all classes share in `__init__`."""

    ignores: tuple[str, ...] = ("rank",)  # the classifier's settings that have no effect on it
    independent_classes = True  # a class's model depends on that class alone
    needs_scatter = True  # and not only the means
    on_sphere = False  # points are scaled to unit length, whatever the recipe
    keeps_moments = False  # it fits old classes again when new ones come
    # The estimate of `Calibration.sharpness` for classes of one sample, and the power of the class
    # size with which it grows.
    sharpness, sharpness_growth = 9.5, 0.17

    def __init__(self, classifier: "IncrementalClassifier", backend: Backend) -> None:
        self.formula, self.backend = classifier.formula, backend
        self.shared: Floats | None = None  # S, for models that have a share of SᵀS
        # With S, this lets a method fit one class later on, without reading the others.
        self.prior_record: Mapping[str, Any] | None = None

    @staticmethod
    def defaults(recipe: "Formula") -> "Formula":
        """Return the recipe with any defaults that are this method's own."""
        return recipe

    @staticmethod
    def warnings(formula: "Formula", counts: Mapping[str, int], feature_dim: int) -> list[str]:
        """Return the warnings for a user whose classes have these numbers of samples."""
        return []

    @abstractmethod
    def fit(self, group: Group) -> Sequence["ClassModel"]:
        """Return the model of each class. A GPU is given many at once, and a CPU thread one."""


def method_named(name: str) -> type[Method]:
    """Return the class of the method that `--method` calls `name`."""
    return import_module(f"{__package__}.methods.{name.replace('-', '_')}").METHOD
