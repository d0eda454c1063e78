"""What one call of a `Run` works with: the run's files, and the settings resolved against them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from fecam_cli.run.config import Config, asked_for, resolve
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.files import RunFiles
from fecam_cli.run.paths import read_toml
from fecam_cli.run.writer import Writer
from fecam_cli.settings import Settings
from fecam_cli.store.transaction import sole_writer


@dataclass(frozen=True, kw_only=True)
class Context:
    """A context manager. Files are opened when they are first needed, and closed at its end.

    It never sees a later change to them: `reopened` and `locked` give one that does.
    """

    directory: RunDirectory
    writer: Writer
    flags: Settings = field(default_factory=Settings)  # with absolute paths
    # Those flags that were given to this very command, and not to a `Run` or to `run` for all
    # its stages. Only they are refused for being meant for another command.
    own_flags: Settings = field(default_factory=Settings)
    force: bool = False  # an output that was made with other settings may be replaced
    rebuild: bool = False  # an output is made again even if it is current
    last_task: int | None = None  # for `fit`

    @cached_property
    def toml(self) -> Settings:
        return read_toml(self.directory)

    @cached_property
    def asked(self) -> Settings:
        """The same as `config.asked`, for work that need not open the run's other files."""
        return asked_for(self.flags, self.toml).values

    @cached_property
    def files(self) -> RunFiles:
        return RunFiles(self.directory, self.asked.features, self.writer.latest)

    @cached_property
    def config(self) -> Config:
        return resolve(self.flags, self.toml, self.files.recorded(self.asked))

    @cached_property
    def datasets(self) -> dict[Settings, Any]:
        """The data sets that were listed already, by their settings: see `stages.datasets`."""
        return {}

    def reopened(self, **changes: Any) -> Self:
        """Return a context on the files as they are now, with any of its fields changed."""
        return replace(self, **changes)

    @contextmanager
    def locked(self) -> Iterator[Self]:
        """Wait until no other command writes to the run, and yield a new context on it."""
        self.close()
        with sole_writer(self.directory.root), self.reopened() as context:
            yield context

    def close(self) -> None:
        if "files" in vars(self):
            self.files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
