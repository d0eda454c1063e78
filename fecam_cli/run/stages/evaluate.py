"""The state of the results."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from fecam_cli.errors import FecamError
from fecam_cli.evaluation import provenance
from fecam_cli.report.measures import percent
from fecam_cli.report.results import Published, Result
from fecam_cli.run.protocol import choose_formula
from fecam_cli.run.stages import Stage, Verdict
from fecam_cli.store.stats import StatsHeader


class Evaluate(Stage):
    name = "evaluate"
    takes = ("run",)

    @property
    def output(self) -> Path:
        return self.run.results

    @cached_property
    def saved(self) -> Result | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self.output.read_bytes(), type=Result)
        return None

    @cached_property
    def header(self) -> StatsHeader:
        """The classifier to score: as it was fitted, or as flags replay it from its moments."""
        fitted = self.held.stats or self.held.require_stats().header
        typed = self.request.flags.only("classifier")
        if not typed.given() or self.request.in_pipeline:
            return fitted
        chosen = choose_formula(self.request, fitted, fitted.source.non_negative)
        if not chosen.formula.can_use(fitted.space):
            advice = self.plan.fit.advice()
            raise FecamError(f"the stored moments do not serve {typed.as_flags()}: {advice}")
        return chosen.applied_to(fitted)

    @property
    def identity(self) -> dict[str, str]:
        header = self.header
        return provenance.identity(header.source, header.identity, header.features or "")

    @cached_property
    def published(self) -> Published | None:
        header = self.header
        notes = ["classes were added or forgotten"] * header.edited
        notes += ["not all tasks are fitted"] * bool(header.pending)
        preset = self.request.settings.preset or header.settings.get("preset")
        return provenance.published(
            preset, header.source, header.settings, header.formula.method, header.formula, notes
        )

    @property
    def current_result(self) -> Result | None:
        """The saved result, if it is the one that `evaluate` would give."""
        return self.saved if self._is_of_this_classifier and not self._is_partial else None

    @property
    def _is_of_this_classifier(self) -> bool:
        saved = self.saved
        return bool(saved and (saved.identity, saved.published) == (self.identity, self.published))

    @property
    def _is_partial(self) -> bool:
        return bool(self.saved and self.saved.last_only)

    @property
    def has_outdated_report(self) -> bool:
        report = self.run.report
        return report.exists() and (
            self._is_partial or self.header.identity.encode() not in report.read_bytes()
        )

    def summary(self) -> str | None:
        saved, stats = self.saved, self.held.stats
        if not (saved and stats and saved.identity.get("statistics") == stats.identity):
            return "the results are of another classifier" if saved else None
        last, average = percent(saved.last_accuracy), percent(saved.average_accuracy)
        return f"last accuracy {last} on {saved.dataset}" + f", average {average}" * (
            not saved.last_only
        )

    def judge(self) -> Verdict:
        held, state = self.held, "stale" if self.saved else "missing"
        try:
            header = self.header
        except FecamError as error:
            return Verdict(state, obstacle=error, waits=not held.stats)
        if header.features is None and not held.has_store:
            advice = "give a folder of class folders to `evaluate`"
            return Verdict(
                "unused", obstacle=FecamError(f"this classifier has no test split: {advice}")
            )
        if held.store is None:
            return Verdict(state, obstacle=self.plan.extract.absence(), waits=True)
        if self.plan.fit.is_outdated:
            mismatch = FecamError(
                f"{self.run.stats} was fitted on other features ({header.source.describe()}) than "
                f"those in {held.folder} ({held.store.header.source.describe()}): "
                + self.plan.fit.advice()
            )
            return Verdict(state, obstacle=mismatch, waits=True)
        if held.store.test.samples.by_class.keys().isdisjoint(header.class_names):
            raise FecamError(
                "no test sample is of a fitted class: give `evaluate` a folder instead"
            )
        if self._is_of_this_classifier and self._is_partial:
            return Verdict("unfinished", ["only the last step is scored"])
        if not self.current_result:
            return Verdict(state)
        if self.has_outdated_report:
            return Verdict("stale", [f"{self.run.report.name} is of another classifier"])
        return Verdict("current")

    def line(self, force: bool) -> str:
        return super().line(False).replace(self.name, f"{self.name} --report", 1)
