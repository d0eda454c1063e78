"""One formula covers the printed algorithm and the authors' code. These are its settings."""

import math
from dataclasses import dataclass, replace
from typing import Any

from fecam_cli.classifier.method import method_named
from fecam_cli.settings import Settings, show


@dataclass(frozen=True, kw_only=True)
class Space:
    """The transform under which moments are taken: T(x), or T(u(x)) where `unit`."""

    power: float | None  # of Tukey's transform T
    unit: bool  # features are scaled to unit length first
    rank: int | None = None  # the most directions that a class's scatter keeps


@dataclass(frozen=True, kw_only=True)
class Formula:
    """All the settings that decide how moments become distances."""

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
        """The space in which this formula needs its moments."""
        return Space(power=self.power, unit=self.scaling == "before", rank=self.rank)

    @property
    def ends_on_sphere(self) -> bool:
        """Whether points are scaled to unit length after T."""
        return self.scaling == "after" or method_named(self.method).on_sphere

    def can_use(self, space: Space) -> bool:
        """Return whether this formula can be fitted from moments that were taken in `space`."""
        if space.unit != self.space.unit:
            return False
        if not method_named(self.method).needs_scatter:
            return True  # the mean depends on neither the power nor the rank
        has_enough_rank = space.rank is None or (self.rank or math.inf) <= space.rank
        return has_enough_rank and space.power == self.power

    def settings(self) -> dict[str, Any]:
        """Return the settings that have an effect on this method, by name."""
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
        """Return the settings in a line for researchers, such as "recipe vit; Tukey off"."""
        used = self.settings()
        parts = [f"recipe {self.recipe}", f"Tukey {used['tukey']}"]
        if "gamma2" in used:
            parts.append(f"γ {self.gamma1:g}, {self.gamma2:g}")
        elif "gamma1" in used:
            parts.append(f"γ {self.gamma1:g}")
        if "normalize" in used:
            parts.append(f"normalize {self.normalize}")
        if self.merge != "exact":
            parts.append(f"merge {self.merge}")
        if self.rank:
            parts.append(f"rank {self.rank}")
        return "; ".join(parts)


RECIPES = {
    "algorithm1": Formula(recipe="algorithm1", power=0.5, scaling="never", gamma1=1.0, gamma2=1.0),
    "resnet": Formula(recipe="resnet", power=0.5, scaling="after", gamma1=3.0, gamma2=3.0),
    "vit": Formula(recipe="vit", power=None, scaling="before", gamma1=1.0, gamma2=0.0),
}


def resolve(settings: Settings, non_negative: bool) -> tuple[Formula, Space]:
    """Return the formula that these settings mean, and the space in which to take its moments.

    `non_negative` says that no feature is negative, which decides the default recipe.
    """
    recipe = RECIPES[settings.recipe or ("resnet" if non_negative else "vit")]
    method_name = settings.method or "fecam"
    method = method_named(method_name)
    formula = method.defaults(replace(recipe, method=method_name))
    overrides = {
        name: value
        for name, value in settings.given("classifier").items()
        if name in formula.settings() and name != "tukey"
    }
    if settings.tukey:
        overrides["power"] = None if settings.tukey == "off" else float(settings.tukey)
    overrides["rank"] = overrides.get("rank") or None  # 0 keeps all directions
    formula = replace(formula, **overrides)
    if non_negative and not (method.needs_scatter or settings.tukey):
        return formula, recipe.space  # so that a later change of method needs no features
    return formula, formula.space
