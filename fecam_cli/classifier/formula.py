"""One formula covers the printed algorithm and the authors' code. These are its settings."""

import math
from dataclasses import dataclass, replace
from typing import Any

from fecam_cli.classifier.methods import method_named
from fecam_cli.settings import Settings, show


@dataclass(frozen=True, kw_only=True)
class Space:
    """What the moments are taken of: T(x), or T(u(x)) where `unit`."""

    power: float | None
    unit: bool
    rank: int | None = None  # the most directions that a class's scatter keeps


@dataclass(frozen=True, kw_only=True)
class Formula:
    method: str = "fecam"
    recipe: str
    power: float | None  # of Tukey's transform T
    scaling: str  # when features are scaled to unit length: "never", "before" T or "after" it
    gamma1: float
    gamma2: float
    normalize: str = "correlation"
    merge: str = "exact"
    rank: int | None = None

    @property
    def space(self) -> Space:
        return Space(power=self.power, unit=self.scaling == "before", rank=self.rank)

    @property
    def ends_on_sphere(self) -> bool:
        """Whether points are scaled to unit length after T."""
        return self.scaling == "after" or method_named(self.method).on_sphere

    def can_use(self, space: Space) -> bool:
        """Whether moments taken in `space` serve. The mean does not depend on the power."""
        if method_named(self.method).needs_scatter:
            enough = space.rank is None or (self.rank or math.inf) <= space.rank
            return enough and replace(space, rank=self.rank) == self.space
        return space.unit == self.space.unit

    def settings(self) -> dict[str, Any]:
        """The settings that have an effect on this method."""
        values = {
            "method": self.method,
            "recipe": self.recipe,
            "tukey": "off" if self.power is None else show(self.power),
            "gamma1": self.gamma1,
            "gamma2": self.gamma2,
            "normalize": self.normalize,
            "merge": self.merge,
            "rank": self.rank or 0,
        }
        ignored = method_named(self.method).ignores
        return {name: value for name, value in values.items() if name not in ignored}

    def describe(self) -> str:
        values = self.settings()
        shrinkage = f"γ {self.gamma1:g}, {self.gamma2:g}" if "gamma2" in values else None
        parts = [
            f"recipe {self.recipe}",
            f"Tukey {values['tukey']}",
            shrinkage or ("gamma1" in values and f"γ {self.gamma1:g}"),
            "normalize" in values and f"normalize {self.normalize}",
            self.merge != "exact" and f"merge {self.merge}",
            self.rank and f"rank {self.rank}",
        ]
        return "; ".join(part for part in parts if part)


RECIPES = {
    "algorithm1": Formula(recipe="algorithm1", power=0.5, scaling="never", gamma1=1.0, gamma2=1.0),
    "resnet": Formula(recipe="resnet", power=0.5, scaling="after", gamma1=3.0, gamma2=3.0),
    "vit": Formula(recipe="vit", power=None, scaling="before", gamma1=1.0, gamma2=0.0),
}


def resolve(settings: Settings, non_negative: bool) -> tuple[Formula, Space]:
    """The formula that these settings mean, and the space in which to take its moments."""
    recipe = RECIPES[settings.recipe or ("resnet" if non_negative else "vit")]
    method = method_named(settings.method or "fecam")
    formula = method.defaults(replace(recipe, method=settings.method or "fecam"))
    overrides = {
        name: value
        for name, value in settings.given("classifier").items()
        if name in formula.settings() and name != "tukey"
    }
    if settings.tukey:
        overrides["power"] = None if settings.tukey == "off" else float(settings.tukey)
    overrides["rank"] = overrides.get("rank") or None
    formula = replace(formula, **overrides)
    if non_negative and not (method.needs_scatter or settings.tukey):
        return formula, recipe.space  # so that a later change of method needs no features
    return formula, formula.space
