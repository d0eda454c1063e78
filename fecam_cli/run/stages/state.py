"""The state of a stage's output, and what follows from it: advice, a refusal, or work."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from fecam_cli.errors import FecamError, MissingInputError
from fecam_cli.run.paths import shortened
from fecam_cli.settings import Settings
from fecam_cli.store.files import DamagedFileError

log = logging.getLogger(__name__)

Condition = Literal["current", "missing", "unfinished", "stale", "damaged", "unused"]


@dataclass(frozen=True, kw_only=True)
class State:
    output: Path
    command: str  # the command line that builds the output, without --force
    summary: str | None = None  # what the output holds, if there is one
    condition: Condition = "missing"
    reasons: Sequence[str] = ()  # for that condition
    needs_force: bool = False  # the output was made with other settings, or is damaged
    loss: str | None = None  # what cannot be made again, and would go if the stage ran
    obstacle: FecamError | None = None  # why the stage cannot run
    damage: DamagedFileError | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether the obstacle is only that an earlier stage has yet to run."""
        return isinstance(self.obstacle, MissingInputError)

    @property
    def next_command(self) -> str | None:
        """The command that mends the output: None if it is needless, blocked or would lose work."""
        if self.condition in ("current", "unused") or (self.obstacle and not self.is_waiting):
            return None
        if self.loss and self.condition != "unfinished":  # unfinished work was forced already
            return None
        return f"{self.command} --force" if self.needs_force else self.command

    @property
    def advice(self) -> str:
        """How to mend an output that has no obstacle, as the remedy of an error."""
        if self.loss and not self.next_command:
            return (
                f"remaking {self.output} would lose {self.loss}, so go back to the settings that "
                "it was made with, or choose another --run-dir"
            )
        return f"run `{self.next_command or self.command}`"

    def check(self, force: bool) -> None:
        """Raise whatever keeps the stage from running."""
        if self.damage and not force:
            raise self.damage
        if self.obstacle:
            raise self.obstacle
        if self.needs_force and not force:
            remedy = "add --force to replace it, or choose another --run-dir"
            if self.loss:
                remedy = f"{self.advice}. With --force that is given up"
            reasons = "; ".join(self.reasons)
            raise FecamError(f"{self.output} was made with other settings ({reasons})", remedy)

    def should_build(self, force: bool, rebuild: bool) -> bool:
        """Return whether the stage has work to do, and log why. Raises what keeps it from that."""
        self.check(force)
        reasons = f" ({'; '.join(self.reasons)})" if self.reasons else ""
        if self.condition == "current" and not rebuild:
            log.info("%s is current%s", self.output, reasons)
            return False
        if self.condition in ("stale", "damaged"):
            log.info("Replacing %s%s", self.output, reasons)
        if self.loss:
            log.warning("giving up %s", self.loss)
        return True


def judged(state: State, judge: Callable[[State], State]) -> State:
    """Return the state as `judge` fills it in. An error that it raises becomes the obstacle.

    `judge` takes a damaged output for a missing one; the damage is put in afterwards.
    """
    try:
        state = judge(state)
    except FecamError as error:
        state = replace(state, condition="stale" if state.summary else "missing", obstacle=error)
    if state.damage:
        return replace(state, condition="damaged", reasons=[str(state.damage)], needs_force=True)
    return state


def command_line(words: str, flags: Settings) -> str:
    """Return the line that runs a command with these flags."""
    if flags.features:
        flags = replace(flags, features=shortened(flags.features))
    return f"fecam {words} {flags.as_flags()}".rstrip()
