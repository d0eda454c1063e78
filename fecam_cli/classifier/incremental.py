"""The classifier: a formula, and the moments of its classes by task.

It never changes. Learning or forgetting gives a new one, which keeps the class models that still
hold. Moments and models are loaded on demand, so that they may lie in memory, stream from a file,
or be measured only as they are written: those of many classes outgrow memory.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fecam_cli.classifier.backend import NUMPY, Backend, Floats, in_groups
from fecam_cli.classifier.forms import ClassModel
from fecam_cli.classifier.formula import Formula, Space
from fecam_cli.classifier.methods import method_named
from fecam_cli.classifier.moments import MERGES, Moments, measure, subtract
from fecam_cli.classifier.scoring import Advance, Scorer, row_blocks, squared_distances
from fecam_cli.limits import check_class_count
from fecam_cli.records import Task

Value = TypeVar("Value")
Key = tuple[int, str]  # a task and one of its classes
Fingerprints = NDArray[np.uint64]

NO_IMAGES = np.empty(0, dtype=np.uint64)
HELD_BYTES = 64 << 20  # of class models, from one block of rows to the next


def loader(value: Value) -> Callable[[], Value]:
    """A loader for a value that is in memory."""
    return lambda: value


NOTHING_SHARED = loader(None)


def _truncated(load: Callable[[], Moments], rank: int | None) -> Moments:
    return load().truncated(rank)


@dataclass(frozen=True, eq=False)
class Summary:
    """What is kept of some samples of one class."""

    moments: Callable[[], Moments]
    fingerprints: Fingerprints = field(default_factory=NO_IMAGES.copy)  # of their images


@dataclass(frozen=True, kw_only=True, eq=False)
class IncrementalClassifier:
    formula: Formula
    space: Space  # of the moments
    feature_dim: int
    tasks: Sequence[Task] = ()
    summaries: Mapping[Key, Summary] = field(default_factory=dict)  # all that each task brought
    taught: Mapping[str, Summary] = field(
        default_factory=dict
    )  # the part that `add_features` brought
    models: Mapping[str, Callable[[], ClassModel]] = field(default_factory=dict)  # those that hold
    shared: Callable[[], Floats | None] = NOTHING_SHARED  # S, which goes with `models`

    @cached_property
    def appearances(self) -> dict[str, list[int]]:
        """The tasks that bring each class, with the classes in the order learned."""
        found: dict[str, list[int]] = {}
        for index, task in enumerate(self.tasks):
            for name in task.classes:
                found.setdefault(name, []).append(index)
        return found

    @property
    def names(self) -> list[str]:
        return list(self.appearances)

    def summary(self, name: str) -> Summary:
        """All of a class's samples, over all tasks."""
        return reduce(self._merged, (self.summaries[task, name] for task in self.appearances[name]))

    def _merged(self, first: Summary, second: Summary) -> Summary:
        merge = MERGES[self.formula.merge]
        return Summary(
            lambda: merge(first.moments(), second.moments()).truncated(self.space.rank),
            np.concatenate([first.fingerprints, second.fingerprints]),
        )

    def _changing(self, names: Collection[str]) -> Self:
        """The same, less the models that a change to these classes outdates."""
        local = method_named(self.formula.method).local
        kept = {n: m for n, m in self.models.items() if local and n not in names}
        return replace(self, models=kept, shared=NOTHING_SHARED) if names else self

    def with_formula(self, formula: Formula) -> Self:
        """The classifier of another method or other settings, on the same moments."""
        if formula == self.formula:
            return self
        other = replace(self, formula=formula, models={})
        if formula.rank in (None, self.space.rank):
            return other
        return replace(other, space=formula.space)._with_summaries(
            replace(each, moments=partial(_truncated, each.moments, formula.rank))
            for each in self._distinct
        )

    @property
    def _distinct(self) -> list[Summary]:
        """Each summary once: what a class was taught may be all that its task brought."""
        return list(dict.fromkeys([*self.summaries.values(), *self.taught.values()]))

    def _with_summaries(self, summaries: Iterable[Summary]) -> Self:
        """The classifier with these in place of `_distinct`."""
        new = dict(zip(self._distinct, summaries, strict=True))
        return replace(
            self,
            summaries={key: new[each] for key, each in self.summaries.items()},
            taught={name: new[each] for name, each in self.taught.items()},
        )

    def with_tasks(self, tasks: Sequence[Task], summarize: Callable[[Task, str], Summary]) -> Self:
        """The classifier after further tasks. `summarize` gives what a task brings of a class."""
        numbered = enumerate(tasks, start=len(self.tasks))
        new = {(i, name): summarize(task, name) for i, task in numbered for name in task.classes}
        kept = self._changing({name for _, name in new})
        return replace(kept, tasks=[*self.tasks, *tasks], summaries={**self.summaries, **new})

    def add_features(self, classes: Mapping[str, tuple[Floats, Fingerprints]]) -> Self:
        """The classifier after these features. New classes make one new task."""

        def summarize(name: str, rows: Floats, fingerprints: Fingerprints) -> Summary:
            whole = partial(measure, name, rows, self.space)
            return Summary(partial(_truncated, whole, self.space.rank), fingerprints)

        return self.add_moments({name: summarize(name, *each) for name, each in classes.items()})

    def copy_added_from(self, other: "IncrementalClassifier") -> Self:
        """The classifier after all that `other` was taught, in the steps in which it was."""
        other = other.with_formula(self.formula)  # of no higher rank
        steps: dict[int, dict[str, Summary]] = {}
        for name, tasks in other.appearances.items():
            if name in other.taught:
                steps.setdefault(tasks[0], {})[name] = other.taught[name]
        return reduce(lambda so_far, step: so_far.add_moments(step), steps.values(), self)

    def add_moments(self, classes: Mapping[str, Summary]) -> Self:
        """Merge samples of known classes into their last task, and make the others a new one."""
        new = {name: each for name, each in classes.items() if name not in self.appearances}
        check_class_count(len(self.appearances) + len(new), "the classifier")
        summaries, taught = dict(self.summaries), {**self.taught, **classes}
        for name in classes.keys() - new.keys():
            key, before = (self.appearances[name][-1], name), self.taught.get(name)
            summaries[key] = self._merged(summaries[key], classes[name])
            if before is self.summaries[key]:  # the task has nothing but what was taught
                taught[name] = summaries[key]
            elif before:
                taught[name] = self._merged(before, classes[name])
        known = replace(self._changing(classes), summaries=summaries, taught=taught)
        return known.with_tasks([Task(classes=list(new))] if new else [], lambda _, n: new[n])

    def unlearn(self, name: str, features: Floats, fingerprints: Fingerprints) -> Self:
        """The classifier that never had these samples of a class. A class with none left goes."""

        def less(summary: Summary) -> Summary:
            part = partial(measure, name, features, self.space)
            left = summary.fingerprints[~np.isin(summary.fingerprints, fingerprints)]
            rank = self.space.rank
            return Summary(lambda: subtract(summary.moments(), part()).truncated(rank), left)

        whole, taught = self.summary(name), self.taught.get(name)
        if len(fingerprints) == len(whole.fingerprints):
            return self.forget([name])
        if self.is_all_taught(name) or not self.was_taught(name, fingerprints):
            return self.replace_class(name, name, less(whole))
        assert taught is not None
        key, others = (self.appearances[name][-1], name), {**self.taught, name: less(taught)}
        if not len(others[name].fingerprints):
            del others[name]
        summaries = {**self.summaries, key: less(self.summaries[key])}
        return replace(self._changing([name]), summaries=summaries, taught=others)

    def is_truncated(self, name: str) -> bool:
        """Return whether `--rank` has cut anything from the scatter of a class.

        A change to a class is exact if this is false both before and after it.
        """
        return self.space.rank is not None and self.summary(name).moments().is_truncated

    def is_all_taught(self, name: str) -> bool:
        """Whether no sample of a class came with a task of a data set."""
        size = len(self.summary(name).fingerprints)
        return name in self.taught and len(self.taught[name].fingerprints) == size

    def was_taught(self, name: str, fingerprints: Fingerprints) -> bool:
        """Whether all these images of a class came from `add_features`."""
        known = self.taught[name].fingerprints if name in self.taught else NO_IMAGES
        return bool(np.isin(fingerprints, known).all())

    def replace_class(self, old: str, new: str, summary: Summary) -> Self:
        """The classifier with `new`, which counts as taught, in the place of `old`."""
        first = self.appearances[old][0]
        tasks = [task.without([old]) for task in self.tasks]
        classes = [new if name == old else name for name in self.tasks[first].classes]
        tasks[first] = replace(tasks[first], classes=classes)
        taught = {name: each for name, each in self.taught.items() if name != old} | {new: summary}
        summaries = {**self.summaries, (first, new): summary}
        return replace(
            self._changing([old]), tasks=tasks, summaries=summaries, taught=taught
        ).forget(())

    def forget(self, names: Collection[str]) -> Self:
        """The classifier that never had these classes. A task with no class left goes too."""
        tasks = {index: task.without(names) for index, task in enumerate(self.tasks)}
        left = [(index, task) for index, task in tasks.items() if task.classes]
        return replace(
            self._changing(names),
            tasks=[task for _, task in left],
            summaries={
                (place, name): self.summaries[index, name]
                for place, (index, task) in enumerate(left)
                for name in task.classes
            },
            taught={name: each for name, each in self.taught.items() if name not in names},
        )

    def until(self, task: int) -> Self:
        """The classifier as it was after one of its tasks."""
        later = {name for each in self.tasks[task + 1 :] for name in each.classes}
        summaries = {key: each for key, each in self.summaries.items() if key[0] <= task}
        return replace(self._changing(later), tasks=self.tasks[: task + 1], summaries=summaries)

    def derive(self, backend: Backend = NUMPY) -> tuple[Floats | None, Iterator[ClassModel]]:
        """S, and a stream of the models that `models` lacks, in the order of `names`."""
        stale = [name for name in self.names if name not in self.models]
        if not stale:
            return self.shared(), iter(())
        method = method_named(self.formula.method)(self, backend)
        classes = ((name, self.summary(name).moments()) for name in stale)
        groups = in_groups(classes, backend.group_size(self.feature_dim))
        fitted = backend.map(method.fit, groups, self.feature_dim)
        return method.shared, (model for group in fitted for model in group)

    def class_models(self, backend: Backend = NUMPY) -> tuple[Floats | None, Iterator[ClassModel]]:
        """S, and a stream of every class's model."""
        shared, derived = self.derive(backend)
        return shared, (self.models[n]() if n in self.models else next(derived) for n in self.names)

    def verify(self) -> None:
        """Load everything once, so that any damage to a file is found."""
        for load in [*(each.moments for each in self._distinct), *self.models.values()]:
            load()

    def loaded(self) -> Self:
        """The same classifier, with all its moments in memory."""

        def load(summary: Summary) -> Summary:
            return replace(summary, moments=loader(summary.moments()))

        return self._with_summaries(NUMPY.map(load, self._distinct, self.feature_dim))

    def in_memory(self, backend: Backend = NUMPY) -> Self:
        """The same classifier, with all its moments loaded and all its models derived."""
        shared, models = (whole := self.loaded()).class_models(backend)
        by_name = dict(zip(self.names, map(loader, models), strict=True))
        return replace(whole, models=by_name, shared=loader(shared))

    def for_many_blocks(self, backend: Backend = NUMPY) -> Self:
        """The same classifier, with as many of its models in memory as `HELD_BYTES` allows.

        To read a small model again takes longer than to score a block of rows with it.
        """
        shared, models = self.class_models(backend)
        held, room = dict(self.models), HELD_BYTES
        for name, model in zip(self.names, models, strict=True):
            if (room := room - sum(getattr(v, "nbytes", 0) for v in vars(model).values())) < 0:
                break
            held[name] = loader(model)
        return replace(self, models=held, shared=loader(shared))

    def distances(
        self, features: Floats, backend: Backend = NUMPY, advance: Advance = lambda _: None
    ) -> Floats:
        """The squared distance from each row of features to each of `names`."""
        shared, models = self.class_models(backend)
        classes = len(self.appearances)
        return squared_distances(features, self.formula, models, shared, classes, backend, advance)

    def nearest(self, features: Floats, backend: Backend = NUMPY) -> NDArray[np.str_]:
        """The name of each row's nearest class."""
        blocks = row_blocks(len(features), len(self.appearances), self.feature_dim, backend)
        columns = [self.distances(features[rows], backend).argmin(axis=1) for rows in blocks]
        return np.array(self.names)[np.concatenate(columns)]

    def scorer(self) -> Scorer:
        """`distances` with all models in memory, for many small batches."""
        shared, models = self.class_models()
        return Scorer(self.formula, list(models), shared)

    def replay(self) -> list[Self]:
        """The classifier to score after each task.

        Where old classes never change, that is this one, with its later columns left unread.
        """
        returning = any(len(tasks) > 1 for tasks in self.appearances.values())
        if method_named(self.formula.method).local and not returning:
            return [self] * len(self.tasks)
        return [*map(self.until, range(len(self.tasks) - 1)), self]
