"""What the four stages share. Each judges its own output, from the headers and the settings."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fecam_cli.errors import FecamError
from fecam_cli.store.files import DamagedFileError

if TYPE_CHECKING:
    from fecam_cli.run.plan import Plan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    state: str  # current, missing, unfinished, stale, damaged or unused
    reasons: Sequence[str] = ()
    needs_force: bool = False  # the output was made with other settings, or is damaged
    loss: str | None = None  # what was taught, and would go if the stage ran
    obstacle: FecamError | None = None  # why the stage cannot run
    waits: bool = False  # the obstacle is only that an earlier stage has yet to run


class Stage(ABC):
    name: str
    takes: tuple[str, ...] = ()  # the flags that its advice repeats

    def __init__(self, plan: "Plan") -> None:
        self.plan, self.request, self.held = plan, plan.request, plan.held
        self.run = plan.request.run

    @property
    @abstractmethod
    def output(self) -> Path: ...

    @abstractmethod
    def summary(self) -> str | None:
        """What the output holds, if there is one."""

    @abstractmethod
    def judge(self) -> Verdict:
        """The state of the output, with a damaged one taken as missing. Errors are obstacles."""

    @property
    def damage(self) -> DamagedFileError | None:
        return self.held.damage.get(self.output)

    @cached_property
    def verdict(self) -> Verdict:
        try:
            verdict = self.judge()
        except FecamError as error:
            verdict = Verdict("stale" if self.summary() else "missing", obstacle=error)
        if self.damage:
            return replace(verdict, state="damaged", reasons=[str(self.damage)], needs_force=True)
        return verdict

    def line(self, force: bool) -> str:
        """The command line that runs this stage as it was asked for."""
        flags = self.request.flags.only(*self.takes).as_flags() if self.takes else ""
        return f"fecam {self.name}{' --force' * force} {flags}".rstrip()

    @property
    def command(self) -> str | None:
        """The command that mends the output, unless none can without losing what was taught."""
        verdict = self.verdict
        if verdict.state in ("current", "unused") or (verdict.obstacle and not verdict.waits):
            return None
        begun = verdict.state == "unfinished"  # by a command that was forced already
        return None if verdict.loss and not begun else self.line(verdict.needs_force)

    def advice(self) -> str:
        """How to mend the output, as the end of an error's message."""
        verdict = self.verdict
        if verdict.obstacle:
            return str(verdict.obstacle)
        if verdict.loss and not self.command:
            return (
                f"remaking {self.output} would lose {verdict.loss}, so go back to the settings "
                "that it was made with, or choose another --run-dir"
            )
        return f"run `{self.command or self.line(False)}`"

    def repair(self, error: DamagedFileError) -> str | None:
        """How to make a damaged output anew without loss, in a plan that is forced."""
        return None if self.verdict.obstacle or self.verdict.loss else f"`{self.line(True)}`"

    def check(self) -> None:
        """Raise whatever keeps the stage from running as it was asked to."""
        verdict, force = self.verdict, self.request.force
        if self.damage and not force:
            raise self.damage
        if verdict.obstacle:
            raise verdict.obstacle
        self.check_force(verdict)

    def check_force(self, verdict: Verdict) -> None:
        if verdict.needs_force and not self.request.force:
            remedy = "add --force to replace it, or choose another --run-dir"
            if verdict.loss:
                remedy = f"{self.advice()}. With --force that is given up"
            reasons = "; ".join(verdict.reasons)
            raise FecamError(f"{self.output} was made with other settings ({reasons}): {remedy}")

    def begin(self) -> bool:
        """Whether the stage has work to do. Says why, and what goes."""
        self.check()
        verdict = self.verdict
        reasons = f" ({'; '.join(verdict.reasons)})" * bool(verdict.reasons)
        if verdict.state == "current" and not self.request.redo:
            log.info("%s is current%s", self.output, reasons)
            return False
        if verdict.state in ("stale", "damaged"):
            log.info("Replacing %s%s", self.output, reasons)
        if verdict.loss:
            log.warning("giving up %s", verdict.loss)
        return True
