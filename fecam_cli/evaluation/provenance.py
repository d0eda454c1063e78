"""What a result must say of itself: how to repeat it, and how it stands to the paper's."""

import platform
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from fecam_cli.classifier.formula import Formula, resolve
from fecam_cli.data.leaks import is_upper_bound
from fecam_cli.presets import Preset, find_preset
from fecam_cli.records import Source
from fecam_cli.report.results import Published
from fecam_cli.settings import Settings, flag, show
from fecam_cli.version import __version__


def _commands(source: Source, settings: Settings, last: str) -> list[str]:
    network = source.network
    if network is None:
        first = [f"fecam import {shlex.quote(source.dataset)}"]  # a file, or the files' folder
    else:
        exact = replace(
            settings.only("data", "network"),
            backbone=network.name,
            checkpoint=None if network.training else network.file,
            scenario="domain" if settings.scenario == "domain" else None,
            amp=settings.amp,
            int8=network.is_int8 or None,
        )
        first = [f"fecam extract {exact.as_flags()}"]
        if network.training:
            first.insert(0, f"fecam train-base {Settings.recorded(network.training).as_flags()}")
    return [*first, f"fecam {last} {settings.only('tasks', 'classifier').as_flags()}"]


def shared_fields(
    source: Source, settings: Mapping[str, Any], last: str, versions: Mapping[str, str]
) -> dict[str, Any]:
    """The fields that all results on one set of features share. `last` is their command."""
    network = source.network
    own = {"fecam": __version__, "python": platform.python_version()}
    return {
        "dataset": source.dataset,
        "backbone": network.describe() if network else "imported",
        "seed": settings.get("seed"),
        "pending_tasks": 0,
        "bound": is_upper_bound(network),
        "settings": dict(settings) | ({"backbone": network.name} if network else {}),
        "versions": own | {"numpy": np.__version__, "h5py": h5py.__version__} | dict(versions),
        "commands": _commands(source, replace(Settings.recorded(settings), upper_bound=None), last),
    }


def identity(source: Source, statistics: str, features: str) -> dict[str, str]:
    weights = {"weights": source.network.weights} if source.network else {}
    return {"statistics": statistics, "features": features} | weights


def _departures(preset: Preset, source: Source, settings: Mapping[str, Any]) -> list[str]:
    """How the data, the backbone and the tasks differ from the paper's."""
    found = [preset.caveat] if preset.caveat else []
    paper = preset.settings.given("tasks") | {"shots": preset.settings.shots}
    ours, network = dict(settings), source.network
    if network is None:
        found.append("its features were imported")
    else:
        if (source.dataset, *source.sizes.values()) != (preset.settings.dataset, *preset.sizes):
            found.append(f"its data is not the whole of {preset.settings.dataset}")
        own = Settings.recorded(network.training).only("training").given()
        ours |= own | {"backbone": network.training.get("backbone", network.name)}
        ours["batch_size"] = network.training.get("batch_size")
        unchanged = dict.fromkeys(("resize", "interpolation", "pixel_norm", "levels"))
        paper["layers"] = "last"
        ours = {"layers": "last"} | ours
        if network.stands_in_for and network.training:
            found.append(f"its backbone has other weights than {network.stands_in_for}")
        paper |= unchanged | preset.settings.given("network", "training") | preset.implied
        if not preset.settings.adapt and (
            network.training.get("pretrained") or network.training.get("checkpoint")
        ):
            found.append("its backbone started from pretrained weights")
        if network.is_int8:
            found.append("its backbone ran in 8 bits")
        if network.file and not network.training:
            found.append("its weights came from a local file")
    return found + [
        f"{flag(name)} is {show(ours.get(name))}, not {show(value)}"
        for name, value in paper.items()
        if ours.get(name) != value
    ]


def published(
    name: str | None,
    source: Source,
    settings: Mapping[str, Any],
    method: str,
    formula: Formula | None = None,
    notes: Sequence[str] = (),
) -> Published | None:
    """The paper's figure for a method, in the preset called `name`."""
    if name is None:
        return None
    preset = find_preset(name)
    differences = [*_departures(preset, source, settings), *notes]
    figures: dict[str, Any] = {preset.figure: preset.published.get(method)}
    if is_upper_bound(source.network):
        figures = {"last_accuracy": preset.upper_bound}
        differences.append("the paper's upper bound is the accuracy of a trained head")
    if formula and formula != resolve(replace(preset.settings, method=method), True)[0]:
        differences.append(f"its classifier has other settings ({formula.describe()})")
    return Published(
        benchmark=f"{preset.benchmark}; {preset.figure.replace('_', ' ')}",
        comparable=not differences,
        differences=differences,
        others={k: v for k, v in preset.published.items() if v is not None and k != method},
        **figures,
    )


def published_ablation(
    name: str | None, source: Source, settings: Mapping[str, Any], row: int, usual: bool
) -> Published | None:
    """`usual` says that the rows start from the paper's own classifier."""
    if name is None or not (preset := find_preset(name)).ablation:
        return None
    differences = _departures(preset, source, settings)
    differences += [] if usual else ["its classifier has other settings"]
    differences += ["its backbone saw all classes"] if is_upper_bound(source.network) else []
    last, average = preset.ablation[row]
    return Published(
        benchmark=preset.benchmark,
        average_accuracy=average,
        last_accuracy=last,
        comparable=not differences,
        differences=differences,
    )
