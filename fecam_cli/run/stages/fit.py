"""The state of the classifier."""

import shlex
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from fecam_cli.errors import FecamError, UsageError, some
from fecam_cli.records import Source
from fecam_cli.run.protocol import ChosenFormula, choose_formula, choose_tasks, named_task_changes
from fecam_cli.run.stages import Stage, Verdict
from fecam_cli.settings import Settings, differences, names_in
from fecam_cli.store.files import DamagedFileError
from fecam_cli.store.stats import StatsHeader


def _source_changes(then: Source, now: Source) -> list[str]:
    """How features differ in kind, if they are not merely newer."""
    a, b = then.network, now.network
    retrained = a and b and a.trained_on and (a.file, a.preprocessing) == (b.file, b.preprocessing)
    if a and then.dataset == now.dataset and (a.is_same_as(b) or retrained):
        return []
    if then.describe() == now.describe():
        return ["the features are of other weights, or of images that were prepared in another way"]
    return [f"the features were {then.describe()}, now others: {now.describe()}"]


class Fit(Stage):
    name = "fit"
    takes = ("run", "classifier")

    @property
    def output(self) -> Path:
        return self.run.stats

    def summary(self) -> str | None:
        if (old := self.held.stats) is None:
            return None
        return old.describe() + f"; {old.source.describe()}" * (not self.held.store)

    @cached_property
    def chosen(self) -> ChosenFormula:
        header = self.held.store.header if self.held.store else self.held.stats
        return choose_formula(
            self.request, self.held.stats, not header or header.source.non_negative
        )

    @property
    def is_outdated(self) -> bool:
        """Whether the store is not the one that the classifier was fitted on."""
        old, store = self.held.stats, self.held.store
        return bool(old and store and store.header.identity != old.features)

    def _task_changes(self, old: StatsHeader) -> list[str]:
        found, store = named_task_changes(self.request, old), self.held.store
        if found or store is None or self.is_outdated:
            return found
        try:
            tasks, settings = choose_tasks(self.request, self.held, store, old)
        except FecamError:
            if self.request.settings.given("tasks"):
                raise
            return []  # a file that gave the tasks is gone, but the header has them
        if tasks == old.tasks + old.pending:
            return []
        found = differences(
            old.settings, dict.fromkeys(names_in("tasks")) | settings.given("tasks")
        )
        unnamed = "the order or the files that give the tasks have changed"
        return found if found or old.edited else [unnamed]

    @cached_property
    def changes(self) -> list[str]:
        """The changes of settings that need the moments to be taken anew."""
        old, store = self.held.stats, self.held.store
        if old is None:
            return []
        found = self._task_changes(old)
        if store and self.is_outdated and old.features and not self.request.in_pipeline:
            found += _source_changes(old.source, store.header.source)
        return found + ([] if self.chosen.formula.can_use(old.space) else self.chosen.changes)

    @property
    def keeps_added(self) -> bool:
        """Whether what `add` taught can join moments that are taken anew from the store."""
        old, store = self.held.stats, self.held.store
        if not (old and old.added and store and old.source.network):
            return False
        same_network = old.source.network.is_same_as(store.header.source.network)
        return same_network and self.chosen.formula.can_use(old.space)

    @property
    def is_anew(self) -> bool:
        """Whether all moments are taken from the store again, or the stored ones still serve."""
        harmless = self.held.store and (self.keeps_added or not self.held.added)
        repeat = self.request.redo and harmless and not self.chosen.changes
        return bool(not self.held.stats or self.changes or self.is_outdated or repeat)

    @cached_property
    def start(self) -> StatsHeader:
        """The header to build on: the old one, or one with all its tasks still pending."""
        old, store, chosen = self.held.stats, self.held.store, self.chosen
        if old and not self.is_anew:
            return old
        assert store is not None, "the verdict has an obstacle otherwise"
        tasks, settings = choose_tasks(self.request, self.held, store, old)
        kept = old if self.keeps_added else None
        classes = store.header.class_names
        unrecorded = old and self.held.unrecorded and not set(old.class_names).isdisjoint(classes)
        return StatsHeader(
            given=self.request.resolve("tasks", earlier=old).given(),
            settings=settings.over(
                Settings.recorded(old.settings if old else {}).only("run")
            ).given(),
            formula=chosen.formula,
            space=kept.space if kept else chosen.space,
            source=store.header.source,
            features=store.header.identity,
            pending=tasks,
            added=kept.added if kept else {},
            approximate=kept.approximate if kept else [],
            former_names=old.former_names if old else {},
            from_file=self.request.from_file("tasks"),
            edited=bool(kept or unrecorded or self.held.forgotten.digests),
            unrecorded=bool(unrecorded),
        )

    @cached_property
    def goal(self) -> StatsHeader:
        """The header to end with, before any added classes join its tasks."""
        start, until = self.start, self.request.until
        tasks = start.tasks + start.pending
        if until is not None and until >= len(tasks):
            raise UsageError(f"--task is {until}, but the tasks run from 0 to {len(tasks) - 1}")
        count = len(tasks) if until is None else until + 1
        if not self.request.redo or start.added:  # only --force drops tasks, and never added images
            count = max(count, len(start.tasks))
        places = self.request.settings.given("run" if self.held.store else "preset")
        header = self.chosen.applied_to(start)
        return replace(
            header, tasks=tasks[:count], pending=tasks[count:], settings=header.settings | places
        )

    def _waiting(self, state: str, reasons: list[str]) -> Verdict:
        """The verdict where the work needs features, and there are none."""
        error = self.plan.extract.absence()
        if reasons and self.plan.extract.is_unused:
            error = FecamError(
                f"this change needs the features ({'; '.join(reasons)}), and the run has none: "
                "add all images anew in another --run-dir"
            )
        elif reasons and not self.plan.extract.damage:
            error = FecamError(
                f"this change needs the features ({'; '.join(reasons)}), and {error}"
            )
        waits = self.plan.extract.verdict.state != "unused" and not self.damage
        return Verdict(
            state,
            reasons,
            bool(reasons),
            obstacle=error,
            waits=waits and not (reasons and self.held.added),
        )

    def judge(self) -> Verdict:
        old, store = self.held.stats, self.held.store
        if store is None and (self.is_anew or self.request.flags.features):
            return self._waiting("stale" if old else "missing", self.changes)
        goal = self.goal
        if old is None:
            return Verdict("missing")
        if old.features is None and store is None:
            self.request.refuse(
                names_in("tasks"), "the classifier has no features to cut into tasks"
            )
        lost = old.added and self.is_anew and not self.keeps_added
        loss = f"the added images of {some(old.added)}" if lost else None
        if old.added and not lost and self.chosen.formula.rank not in (None, old.space.rank):
            loss = f"some directions of the added {some(old.added)}"
        changes = list(dict.fromkeys(self.changes + self.chosen.changes))
        notes = ["the features have changed: fitting anew"] * self.is_outdated
        notes += differences(old.settings, Settings.recorded(goal.settings).given("run"))
        state = "stale" if changes or notes else "current"
        if len(goal.tasks) > len(old.tasks) and not self.is_anew:
            if store is None:
                return self._waiting("unfinished", [])
            state = state.replace("current", "unfinished")
        return Verdict(state, changes or notes, bool(changes or lost), loss)

    @property
    def command(self) -> str | None:
        step = not self.held.stats and self.held.history.done.top()
        if step and step.kept == [self.output.name]:  # it has all that was taught but the last step
            return "fecam undo"
        return super().command

    def line(self, force: bool) -> str:
        old = self.held.stats
        # Advice for another purpose leaves a half-fitted classifier half-fitted.
        half = old and old.pending and not old.added and self.request.flags.given("classifier")
        return super().line(force) + (f" --task {len(old.tasks) - 1}" if old and half else "")

    def repair(self, error: DamagedFileError) -> str | None:
        if self.damage:
            cost = (
                "its last step"
                if self.command == "fecam undo"
                else "its settings and any added classes"
            )
            return self.command and f"`{self.command}`, at the cost of {cost}"
        if error.owner is None:  # a model, which the moments give again
            return super().repair(error)
        assert self.held.stats_file is not None
        taught = self.held.stats_file.classifier.taught.get(error.owner)
        try:
            if taught:
                taught.moments()
        except DamagedFileError:
            return f"`fecam forget {shlex.quote(error.owner)}`, and then add that class again"
        if self.held.store is None and (command := self.plan.extract.command):
            return f"`{command}` and then `{self.line(True)}`"
        return super().repair(error) if self.is_anew else None
