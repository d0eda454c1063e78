"""What a command was asked for, and the one rule that settles every setting.

A setting is a flag, else a line of `fecam.toml`, else what a file records, else its default.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

from fecam_cli.errors import UsageError
from fecam_cli.features.choice import absolute_backbone
from fecam_cli.features.loading import Places
from fecam_cli.presets import find_preset
from fecam_cli.run.directory import Run
from fecam_cli.settings import COLUMNS, Settings
from fecam_cli.store.config import read_config

_PATHS = ("features", "data_dir", "checkpoint", "shot_lists")
_NAMES_OR_PATHS = ("dataset", "class_order", "backbone")
_NEVER_PATHS = ("shuffled", "natural", "trained")
# A new value for one of these makes the earlier choices in some groups meaningless.
_LEADERS = {
    "dataset": ("data", "tasks"),
    "backbone": ("network", "training"),
    "checkpoint": ("network",),
}
_NO_COLUMNS = "the images are not read from a table: leave that out"


class Recorded(Protocol):
    """The header of a stage's output."""

    @property
    def given(self) -> Mapping[str, Any]: ...
    @property
    def settings(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class Record:
    """Settings that a later file holds in place of a header that is gone."""

    given: Mapping[str, Any]
    settings: Mapping[str, Any]


def _is_folder(dataset: str, path: Path) -> bool:
    """Whether `--dataset` means a folder. A built-in name stays a name, even beside one."""
    from fecam_cli.data.builtin import builtin_name

    return path.is_dir() and not builtin_name(dataset)


def expanded(settings: Settings) -> Settings:
    """The settings with the preset's values, and with absolute paths, for use from anywhere."""
    if settings.preset:
        settings = settings.over(find_preset(settings.preset).settings)
    changes: dict[str, Any] = {}
    for name, value in settings.given(*_PATHS, *_NAMES_OR_PATHS).items():
        path = Path(os.path.expanduser(value))  # noqa: PTH111 (Path's own may raise)
        named = name in _PATHS or path.is_file() or (name == "dataset" and _is_folder(value, path))
        if named and value not in _NEVER_PATHS:
            changes[name] = str(path.resolve())
    if settings.backbone:
        changes.setdefault("backbone", absolute_backbone(settings.backbone))
    return replace(settings, **changes)


def relocated(run: Run, values: Mapping[str, Any], *more: str) -> dict[str, Any]:
    """Recorded settings, with the paths of inputs that have moved with the run."""
    paths = {"checkpoint", "shot_lists", *_NAMES_OR_PATHS, *more}
    if values.get("backbone"):
        values = {**values, "backbone": absolute_backbone(values["backbone"], run.root)}
    return {
        name: str(run.locate(Path(value))) if name in paths and Path(value).is_absolute() else value
        for name, value in values.items()
    }


@dataclass(frozen=True)
class Request:
    run: Run
    flags: Settings = field(default_factory=Settings)
    force: bool = False
    until: int | None = None  # the last task to fit
    in_pipeline: bool = False  # `run` remakes what is stale, and nothing that is current

    @cached_property
    def settings(self) -> Settings:
        """The flags, with their gaps filled from `fecam.toml` and then from the preset."""
        written = Settings(**relocated(self.run, read_config(self.run.config).given()))
        if written.adapt and self.flags.adapt is False:  # those lines were meant for adapters
            written = written.without("training")
        return expanded(self.flags.over(written))

    @property
    def places(self) -> Places:
        named = self.settings.checkpoint
        typed = bool(self.flags.checkpoint) and not self.in_pipeline
        return Places(self.run.root, Path(named) if named else None, typed)

    @property
    def redo(self) -> bool:
        """Whether to make an output again even though it is current."""
        return self.force and not self.in_pipeline

    def with_flags(self, **changes: Any) -> Self:
        return replace(self, flags=replace(self.flags, **changes))

    def from_file(self, *groups: str) -> list[str]:
        """The settings that fecam.toml gives, by a line or through its preset."""
        typed = expanded(self.flags).given()
        return [name for name in self.settings.given(*groups) if name not in typed]

    def resolve(self, *groups: str, earlier: Recorded | None) -> Settings:
        """The settings in `groups`, with their gaps filled from the user's `earlier` choices.

        A choice that came from a line of fecam.toml goes with that line.
        """
        asked = self.settings.only(*groups)
        if earlier is None:
            return asked
        kept = Settings.recorded(earlier.given).only(*groups)
        kept = replace(kept, **dict.fromkeys(getattr(earlier, "from_file", ())))
        for leader, followers in _LEADERS.items():
            if getattr(asked, leader) not in (None, earlier.settings.get(leader)):
                kept = kept.without(*followers).over(kept.only("data_dir"))
        return asked.over(kept)

    def check_columns(self, paths: Iterable[Path]) -> None:
        """Refuse flags that name columns, if none of these inputs has any."""
        from fecam_cli.data.catalog import has_columns

        if self.flags.given(*COLUMNS) and not any(map(has_columns, paths)):
            self.refuse(COLUMNS, _NO_COLUMNS)

    def check_dataset_flags(self, used: Settings) -> None:
        """Refuse the flags that a data set has not `used`."""
        if not used.test_fraction:
            reason = "the data has a test split of its own: leave that out"
            self.refuse(("test_fraction", "split_seed"), reason)
        if not used.given(*COLUMNS):
            self.refuse(COLUMNS, _NO_COLUMNS)

    def refuse(self, names: Iterable[str], reason: str, zeros: bool = False) -> None:
        """Refuse any of these settings that was typed as a flag, since it would be ignored.

        A flag that is 0 or off asks for nothing, unless `zeros` says that it does.
        """
        flags = self.flags.given()
        if typed := [name for name in names if name in flags and (zeros or flags[name])]:
            ignored = self.flags.only(*typed).as_flags()
            raise UsageError(f"{ignored} would have no effect, as {reason}")
