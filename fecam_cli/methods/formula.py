"""One formula covers the printed algorithm and the authors' code. These are its settings."""

from dataclasses import dataclass, replace
from typing import Any

from fecam_cli.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Space:
    """What the moments are taken of: T(x), or T(u(x)) where `unit`."""

    power: float | None
    unit: bool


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

    @property
    def space(self) -> Space:
        return Space(power=self.power, unit=self.scaling == "before")

    @property
    def ends_on_sphere(self) -> bool:
        """Whether points are scaled to unit length after T."""
        return self.scaling == "after" or self.method == "fecam-pooled"

    def can_use(self, space: Space) -> bool:
        """Whether moments taken in `space` serve. Nearest means need no scatter."""
        return space == self.space or (self.method == "ncm" and space.unit == self.space.unit)

    def settings(self) -> dict[str, Any]:
        """The settings that have an effect on this method."""
        values = {
            "method": self.method,
            "recipe": self.recipe,
            "tukey": "off" if self.power is None else f"{self.power:g}",
            "gamma1": self.gamma1,
            "gamma2": self.gamma2,
            "normalize": self.normalize,
            "merge": self.merge,
        }
        return {name: value for name, value in values.items() if name not in _IDLE[self.method]}

    def describe(self) -> str:
        values = self.settings()
        shrinkage = f"γ {self.gamma1:g}, {self.gamma2:g}" if "gamma2" in values else None
        parts = [
            f"recipe {self.recipe}",
            f"Tukey {values['tukey']}",
            shrinkage or ("gamma1" in values and f"γ {self.gamma1:g}"),
            "normalize" in values and f"normalize {self.normalize}",
            self.merge != "exact" and f"merge {self.merge}",
        ]
        return "; ".join(part for part in parts if part)


RECIPES = {
    "algorithm1": Formula(recipe="algorithm1", power=0.5, scaling="never", gamma1=1.0, gamma2=1.0),
    "resnet": Formula(recipe="resnet", power=0.5, scaling="after", gamma1=3.0, gamma2=3.0),
    "vit": Formula(recipe="vit", power=None, scaling="before", gamma1=1.0, gamma2=0.0),
}
_IDLE = {
    "fecam": (),
    "fecam-common": (),
    "fecam-diagonal": ("gamma2", "normalize"),
    "fecam-pooled": ("gamma1", "gamma2", "normalize"),
    "ncm": ("gamma1", "gamma2", "normalize"),
}


def resolve(settings: Settings, non_negative: bool) -> tuple[Formula, Space]:
    """The formula that these settings mean, and the space in which to take its moments."""
    recipe = RECIPES[settings.recipe or ("resnet" if non_negative else "vit")]
    formula = replace(recipe, method=settings.method or "fecam")
    if formula.method == "fecam-common":
        formula = replace(formula, normalize="none")
        if formula.recipe == "resnet":  # the authors shrink it once, not twice
            formula = replace(formula, gamma1=1.0, gamma2=1.0)
    overrides = {
        name: value
        for name, value in settings.given("classifier").items()
        if name in formula.settings() and name != "tukey"
    }
    if settings.tukey:
        overrides["power"] = None if settings.tukey == "off" else float(settings.tukey)
    formula = replace(formula, **overrides)
    if formula.method == "ncm" and not settings.tukey:
        # The moments stay the recipe's, so that a later change of method needs no features.
        plain = replace(formula, power=None)
        return plain, formula.space if non_negative else plain.space
    return formula, formula.space
