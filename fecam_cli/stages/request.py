"""What a stage was asked to do, and how that is reconciled with what the run already holds."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from fecam_cli.errors import FecamError
from fecam_cli.presets import find_preset
from fecam_cli.settings import Settings, flag, show
from fecam_cli.store.config import read_config
from fecam_cli.store.files import DamagedFileError
from fecam_cli.store.run import Run

log = logging.getLogger(__name__)

Header = TypeVar("Header")

_PATHS = ("features", "data_dir", "checkpoint", "shot_lists")
_NAMES_OR_PATHS = ("dataset", "class_order", "backbone")
_NEVER_PATHS = ("shuffled", "natural", "trained")
# A new value for one of these makes the earlier choices in some groups meaningless.
_LEADERS = {
    "dataset": ("data", "tasks"),
    "backbone": ("network", "training"),
    "checkpoint": ("network",),
}
_NO_EFFECT_ON_OUTPUT = ("data_dir", "skip_broken")


class Recorded(Protocol):
    """The header of a stage's output."""

    @property
    def given(self) -> Mapping[str, Any]: ...
    @property
    def settings(self) -> Mapping[str, Any]: ...


def _is_folder(dataset: str, path: Path) -> bool:
    """A known data set's name stays a name, even beside a run directory called the same."""
    from fecam_cli.data.catalog import known_name

    return path.is_dir() and not known_name(dataset)


def expanded(settings: Settings) -> Settings:
    """With the preset's values, and with absolute paths, as later stages may run elsewhere."""
    if settings.preset:
        settings = settings.over(find_preset(settings.preset).settings)
    changes: dict[str, Any] = {}
    for name, value in settings.given().items():
        if name in _PATHS + _NAMES_OR_PATHS and value not in _NEVER_PATHS:
            path = Path(os.path.expanduser(value))  # noqa: PTH111 (Path's own may raise)
            if name in _PATHS or path.is_file() or (name == "dataset" and _is_folder(value, path)):
                changes[name] = str(path.resolve())
    return replace(settings, **changes)


@dataclass(frozen=True)
class Request:
    run: Run
    flags: Settings = field(default_factory=Settings)
    force: bool = False
    in_pipeline: bool = False  # `run` remakes what is stale, and nothing that is current

    @cached_property
    def settings(self) -> Settings:
        """The flags, with their gaps filled from `fecam.toml` and then from the preset."""
        return expanded(self.flags.over(read_config(self.run.config)))

    @property
    def redo(self) -> bool:
        """Whether to make an output again even though it is current."""
        return self.force and not self.in_pipeline

    def with_flags(self, **changes: Any) -> Self:
        return replace(self, flags=replace(self.flags, **changes))

    def features(self, stats: Recorded | None = None) -> Path:
        """The feature store: the one asked for, else the one fitted on, else the run's own."""
        named = self.settings.features or (stats.settings.get("features") if stats else None)
        return Path(named) if named else self.run.features

    @property
    def from_file(self) -> list[str]:
        """The settings that fecam.toml or its preset gives."""
        return [name for name in self.settings.given() if getattr(self.flags, name) is None]

    def kept(self, *groups: str, earlier: Recorded | None) -> Settings:
        """The user's `earlier` choices, less those since deleted from fecam.toml."""
        deleted = set(getattr(earlier, "from_file", ())) - self.settings.given().keys()
        choices = Settings.recorded(earlier.given if earlier else {}).only(*groups)
        return replace(choices, **dict.fromkeys(deleted))

    def chosen(self, *groups: str, earlier: Recorded | None) -> Settings:
        """The settings in `groups`, with their gaps filled from the user's `earlier` choices."""
        asked, kept = self.settings.only(*groups), self.kept(*groups, earlier=earlier)
        for leader, followers in _LEADERS.items():
            before = earlier.settings.get(leader) if earlier else None
            if getattr(asked, leader) not in (None, before):
                kept = kept.without(*followers).over(Settings(data_dir=kept.data_dir))
        return asked.over(kept)

    def remembered(self, given: Settings, *names: str, earlier: Recorded | None) -> Settings:
        """`given`, with those settings of the machine that also shape the output."""
        values = {**(earlier.given if earlier else {}), **self.settings.given()}
        return replace(given, **{name: values.get(name) for name in names})

    def existing(self, path: Path, read: Callable[[Path], Header | None]) -> Header | None:
        """The header of a stage's own earlier output. `--force` may replace a damaged one."""
        try:
            return read(path) if path.exists() else None
        except DamagedFileError:
            if self.force:
                log.warning("replacing the damaged %s; any settings it cannot give are lost", path)
                return None
            raise

    def allow_changes(self, output: Path, changes: list[str]) -> None:
        """Replacing an output that was made with other settings takes `--force`."""
        if changes and not self.force:
            raise FecamError(
                f"{output} was made with other settings ({'; '.join(changes)}): "
                "add --force to replace it, or choose another --run-dir"
            )
        if changes:
            log.info("Replacing %s (%s)", output, "; ".join(changes))


def differences(recorded: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Each wanted setting that the record disagrees with, in words."""
    return [
        f"{flag(name)} was {show(recorded.get(name))}, now {show(value)}"
        for name, value in wanted.items()
        if value != recorded.get(name)
        and name not in _NO_EFFECT_ON_OUTPUT
        and (value or name in recorded)
    ]
