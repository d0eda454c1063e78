"""What happens to features before a covariance or a distance is taken."""

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.formula import Formula
from fecam_cli.errors import CannotFitError


def tukey(x: Floats, power: float | None) -> Floats:
    """Apply Tukey's transform, equation 9: T(x) = x^λ, or log x for λ = 0.

    No power leaves x alone. A stray negative value keeps its sign under a positive power.
    """
    if power is None:
        return x
    with np.errstate(all="ignore"):
        if power > 0 and x.min(initial=0) < 0:
            return np.copysign(np.abs(x) ** power, x)
        return np.log(x) if power == 0 else x**power


def unit(x: Floats) -> Floats:
    """Scale each row to unit length: u(x) = x / ‖x‖. A row of zeros stays."""
    lengths = np.sqrt(np.vecdot(x, x))[..., None]
    return x / np.where(lengths > 0, lengths, 1)


def check_tukey(x: Floats, power: float | None, owner: str) -> None:
    """Refuse features on which Tukey's transform is not defined. Errors name their `owner`."""
    if power is None:
        return
    least = x.min(initial=1)
    if least < 0:
        raise CannotFitError(
            f"{owner} has negative features, for which Tukey's transform is not defined",
            "set --tukey off, or --recipe vit",
        )
    if least == 0 and power <= 0:
        raise CannotFitError(
            f"{owner} has features that are 0, for which Tukey's transform with power {power:g} "
            "is not defined",
            "set --tukey above 0, or off",
        )


def _transform(x: Floats, formula: Formula) -> Floats:
    """Apply Tukey's transform, and then any scaling to unit length that the formula has."""
    x = tukey(x, formula.power)
    return unit(x) if formula.ends_on_sphere else x


def embed(features: Floats, formula: Formula) -> Floats:
    """Return rows of features as the points whose distances are taken."""
    x: Floats = features.astype(np.float64)
    if formula.power is not None and formula.power <= 0:
        check_tukey(x, formula.power, "a sample to be classified")
    if formula.scaling == "before":
        x = unit(x)
    return _transform(x, formula)


def prototype(mean: Floats, formula: Formula) -> Floats:
    """Return a class's prototype: T of its mean, not the mean of T.

    A mean of unit vectors is not scaled again before T.
    """
    return _transform(mean, formula)
