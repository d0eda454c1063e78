"""Settings that name files: making them absolute, and following a run that has moved."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fecam_cli.data.patterns import is_pattern
from fecam_cli.features.choice import absolute_backbone
from fecam_cli.run.directory import RunDirectory
from fecam_cli.settings import Settings
from fecam_cli.store.config import read_config
from fecam_cli.store.files import locate

_PATHS = ("features", "data_dir", "checkpoint", "shot_lists")
_NAMES_OR_PATHS = ("dataset", "class_order", "backbone")
_NEVER_PATHS = ("shuffled", "natural", "trained")
_INPUTS = ("checkpoint", "shot_lists", *_NAMES_OR_PATHS)  # they may lie inside the run directory


def _is_dataset_folder(value: str, path: Path) -> bool:
    """Return whether `--dataset` means a folder. A built-in name stays a name, even beside one."""
    from fecam_cli.data.builtin import builtin_name  # it loads Pillow, which `fit` does not need

    return path.is_dir() and not builtin_name(value)


def with_absolute_paths(settings: Settings) -> Settings:
    """Return the settings with each path made absolute, so that they hold in any folder."""
    absolute: dict[str, Any] = {}
    for name, value in settings.given(*_PATHS, *_NAMES_OR_PATHS).items():
        path = Path(os.path.expanduser(value))  # noqa: PTH111 (Path's own may raise)
        is_folder = name == "dataset" and _is_dataset_folder(value, path)
        is_files = path.is_file() or (name == "dataset" and is_pattern(path))
        if (name in _PATHS or is_files or is_folder) and value not in _NEVER_PATHS:
            absolute[name] = str(path.resolve())
        elif name == "backbone":
            absolute[name] = absolute_backbone(value)
    return replace(settings, **absolute)


def relocated(root: Path, values: Mapping[str, Any], *more_names: str) -> dict[str, Any]:
    """Return recorded settings, with the new paths of the inputs that have moved with the run."""
    result = dict(values)
    if "backbone" in values:
        result["backbone"] = absolute_backbone(values["backbone"], root)
    for name in (*_INPUTS, *more_names):
        if name in values and Path(values[name]).is_absolute():
            result[name] = str(locate(root, Path(values[name])))
    return result


def read_toml(directory: RunDirectory) -> Settings:
    """Return the settings in the run's fecam.toml, with absolute paths."""
    written = read_config(directory.toml).given()
    return with_absolute_paths(Settings(**relocated(directory.root, written)))


def shortened(path: str | Path) -> str:
    """Return a path as one would type it: from the current folder, if it lies below that."""
    here = Path.cwd()
    return str(Path(path).relative_to(here) if Path(path).is_relative_to(here) else path)
