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
from fecam_cli.presets import Preset, find_preset, method_called
from fecam_cli.records import Network, Source
from fecam_cli.report.results import Published
from fecam_cli.settings import Settings, flag, show
from fecam_cli.version import __version__


def _commands(source: Source, settings: Settings, last: str) -> list[str]:
    """Return the shell lines that make these features, and then run the command `last` on them."""
    lines = []
    network = source.network
    if network is None:
        lines.append(f"fecam import {shlex.quote(source.dataset)}")  # a file, or the files' folder
    else:
        if network.training:
            lines.append(f"fecam train-base {Settings.recorded(network.training).as_flags()}")
        extraction = replace(
            settings.only("data", "network"),
            backbone=network.name,
            checkpoint=None if network.training else network.file,
            scenario="domain" if settings.scenario == "domain" else None,
            amp=settings.amp,
            int8=network.is_int8 or None,
        )
        lines.append(f"fecam extract {extraction.as_flags()}")
    lines.append(f"fecam {last} {settings.only('protocol', 'classifier').as_flags()}")
    return lines


def versions(libraries: Mapping[str, str]) -> dict[str, str]:
    """Return the versions of all that made a result. `libraries` has those that ran the network."""
    own = {"fecam": __version__, "python": platform.python_version()}
    return own | {"numpy": np.__version__, "h5py": h5py.__version__} | dict(libraries)


def shared_fields(
    source: Source, settings: Mapping[str, Any], last: str, libraries: Mapping[str, str]
) -> dict[str, Any]:
    """Return the fields that all results on one set of features share. `last` made them."""
    network = source.network
    return {
        "dataset": source.dataset,
        "backbone": network.describe() if network else "imported",
        "seed": settings.get("seed"),
        "pending_tasks": 0,
        "bound": is_upper_bound(network),
        "settings": dict(settings) | ({"backbone": network.name} if network else {}),
        "versions": versions(libraries),
        "commands": _commands(source, replace(Settings.recorded(settings), upper_bound=None), last),
    }


def identity(source: Source, statistics: str, features: str) -> dict[str, str]:
    """Return the digests of a result's inputs: the classifier, the features and any weights."""
    weights = {"weights": source.network.weights} if source.network else {}
    return {"statistics": statistics, "features": features} | weights


def _backbone_departures(preset: Preset, network: Network) -> list[str]:
    """Return, in words, how the backbone's weights differ from the paper's."""
    found = []
    if network.stands_in_for and network.training:
        found.append(f"its backbone has other weights than {network.stands_in_for}")
    started_pretrained = network.training.get("pretrained") or network.training.get("checkpoint")
    if started_pretrained and not preset.settings.adapt:
        found.append("its backbone started from pretrained weights")
    if network.is_int8:
        found.append("its backbone ran in 8 bits")
    if network.file and not network.training:
        found.append("its weights came from a local file")
    return found


def _departures(preset: Preset, source: Source, settings: Mapping[str, Any]) -> list[str]:
    """Return, in words, how the data, the backbone and the tasks differ from the paper's."""
    found = [preset.caveat] if preset.caveat else []
    paper = preset.settings.given("protocol") | {"shots": preset.settings.shots}
    ours, network = dict(settings), source.network
    if network is None:
        found.append("its features were imported")
    else:
        if (source.dataset, *source.sizes.values()) != (preset.settings.dataset, *preset.sizes):
            found.append(f"its data is not the whole of {preset.settings.dataset}")
        found += _backbone_departures(preset, network)
        ours.setdefault("layers", "last")
        ours |= Settings.recorded(network.training).given("training")
        ours["backbone"] = network.training.get("backbone", network.name)
        ours["batch_size"] = network.training.get("batch_size")
        paper["layers"] = "last"
        paper |= dict.fromkeys(("resize", "interpolation", "pixel_norm", "levels"))  # left unset
        paper |= preset.settings.given("network", "training") | preset.implied
    for name, value in paper.items():
        if ours.get(name) != value:
            found.append(f"{flag(name)} is {show(ours.get(name))}, not {show(value)}")
    return found


def published(
    name: str | None,
    source: Source,
    settings: Mapping[str, Any],
    method: str,
    formula: Formula | None = None,
    notes: Sequence[str] = (),
) -> Published | None:
    """Return the paper's figure for a method in the preset `name`, and how this run differs."""
    if name is None:
        return None
    preset = find_preset(name)
    differences = [*_departures(preset, source, settings), *notes]
    papers_name = next((each for each in preset.published if method_called(each) == method), "")
    figures: dict[str, Any] = {preset.figure: preset.published.get(papers_name)}
    if is_upper_bound(source.network):
        figures = {"last_accuracy": preset.upper_bound}
        differences.append("the paper's upper bound is the accuracy of a trained head")
    if formula:
        papers_formula, _ = resolve(replace(preset.settings, method=method), non_negative=True)
        if formula != papers_formula:
            differences.append(f"its classifier has other settings ({formula.describe()})")
    return Published(
        benchmark=f"{preset.benchmark}; {preset.figure.replace('_', ' ')}",
        comparable=not differences,
        differences=differences,
        others={k: v for k, v in preset.published.items() if v is not None and k != papers_name},
        **figures,
    )


def published_ablation(
    name: str | None, source: Source, settings: Mapping[str, Any], row: int, usual: bool
) -> Published | None:
    """Return the paper's figures for one row of its ablation, if the preset `name` has any.

    `usual` says that the rows start from the paper's own classifier.
    """
    if name is None:
        return None
    preset = find_preset(name)
    if not preset.ablation:
        return None
    differences = _departures(preset, source, settings)
    if not usual:
        differences.append("its classifier has other settings")
    if is_upper_bound(source.network):
        differences.append("its backbone saw all classes")
    last, average = preset.ablation[row]
    return Published(
        benchmark=preset.benchmark,
        average_accuracy=average,
        last_accuracy=last,
        comparable=not differences,
        differences=differences,
    )
