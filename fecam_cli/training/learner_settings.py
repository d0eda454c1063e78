"""A learner's settings: the published ones, scaled to the base training, under a row's own."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from fecam_cli.errors import UsageError
from fecam_cli.settings import Settings, show, spelling_hint
from fecam_cli.training.learner import Learner
from fecam_cli.training.start import PAPER
from fecam_cli.training.trainer import OPTIMIZERS

_SCALED = ("epochs", "lr", "weight_decay", "batch_size")  # the endings of the names
_PLAIN = int | float | str | tuple | None


def _arguments(kind: type[Learner]) -> dict[str, Any]:
    """Return the default of each argument of a learner's own `__init__`."""
    parameters = inspect.signature(kind).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def default_settings(kind: type[Learner]) -> dict[str, Any]:
    """Return each setting of a learner with its published value."""
    values: dict[str, Any] = {}
    for owner in reversed(kind.__mro__):
        if issubclass(owner, Learner):
            values |= vars(owner)
    for name, value in values.items():
        if name.endswith("milestones") and isinstance(value, list):
            values[name] = tuple(value)
    return {
        name: value
        for name, value in values.items()
        if name.islower() and not name.startswith("_") and isinstance(value, _PLAIN)
    } | _arguments(kind)


def _expected(name: str, value: object, default: object, is_built_in: bool) -> str | None:
    """Return what a setting must be, if `value` is not that."""
    if name.endswith("milestones"):
        shares = value if isinstance(value, tuple) else (value,)
        holds = value is None or all(type(each) is float and 0 < each < 1 for each in shares)
        return None if holds else "shares of the schedule such as (0.5, 0.75), or None for a cosine"
    if name == "optimizer":
        return None if value in OPTIMIZERS else f"one of {', '.join(OPTIMIZERS)}"
    if not (is_built_in or name.endswith(_SCALED)):
        return None
    if name.endswith(("lr", "weight_decay")) or type(default) is float:
        holds = isinstance(value, int | float) and 0 <= value < math.inf
        return None if holds else "a number from 0 up"
    if type(default) is int:
        return None if type(value) is int and value > 0 else "a whole number from 1 up"
    return None


def check_settings(kind: type[Learner], method: str, own: Mapping[str, Any]) -> None:
    """Refuse a row's settings that the learner lacks, and any of either that cannot be right."""
    defaults, is_built_in = default_settings(kind), ":" not in method
    declared = {name: value for name, value in defaults.items() if value is not None}
    for name, value in (declared | dict(own)).items():
        if name not in defaults:
            hint = spelling_hint(name, defaults, f"it has {', '.join(defaults)}")
            raise UsageError(f"{method} has no setting '{name}'", hint)
        if expected := _expected(name, value, defaults[name], is_built_in):
            raise UsageError(f"'{name}' of {method} must be {expected}, not {show(value)}")


def _scaled(name: str, value: Any, base: Settings) -> Any:
    """Return a published value in the ratio in which the base training differs from the paper's."""
    ending = next((each for each in _SCALED if name.endswith(each)), None)
    if ending is None or value is None:
        return value
    scaled = value * getattr(base, ending) / getattr(PAPER, ending)
    if ending == "epochs":
        return math.ceil(scaled)
    return max(2, round(scaled)) if ending == "batch_size" else float(f"{scaled:.6g}")


def resolve_settings(
    kind: type[Learner], own: Mapping[str, Any], base: Settings, is_pretrained: bool
) -> dict[str, Any]:
    """Return all of a learner's settings. `base` has those of `train-base`, with its defaults."""
    values = default_settings(kind)
    if kind.FIRST_TASK != "frozen":
        values = {name: _scaled(name, value, base) for name, value in values.items()}
        if is_pretrained:  # such a network needs the warm-up that comes with the cosine
            values |= {name: None for name in values if name.endswith("milestones")}
    values |= own
    for name, value in values.items():
        if name.endswith("milestones") and isinstance(value, float):
            values[name] = (value,)
    return values


def new_learner(kind: type[Learner], settings: Mapping[str, Any]) -> Learner:
    """Return a learner with these settings, which has no network yet."""
    arguments = _arguments(kind)
    learner = kind(**{name: settings[name] for name in arguments})
    for name, value in settings.items():
        if name not in arguments:
            setattr(learner, name, value)
    return learner
