"""The classifier: a formula, and the moments of its classes by task.

It never changes. Learning or forgetting gives a new one, which keeps the class models that still
hold. Moments and models are loaded on demand, so that they may lie in memory, stream from a file,
or be measured only as they are written: those of many classes outgrow memory.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fecam_cli.classifier.backend import NUMPY, Backend, Floats, in_groups
from fecam_cli.classifier.centres import Centres, centre_of
from fecam_cli.classifier.confidence import Calibration
from fecam_cli.classifier.forms import ClassModel
from fecam_cli.classifier.formula import Formula, Space
from fecam_cli.classifier.method import method_named
from fecam_cli.classifier.moments import MERGES, Moments, measure, subtract
from fecam_cli.classifier.scoring import Advance, Scorer, row_blocks, squared_distances
from fecam_cli.limits import check_class_count, check_counter_example_count
from fecam_cli.records import Task

Value = TypeVar("Value")
Key = tuple[int, str]  # a task and one of its classes
Fingerprints = NDArray[np.uint64]

NO_IMAGES = np.empty(0, dtype=np.uint64)
MODEL_CACHE_BYTES = 64 << 20  # of class models, from one block of rows to the next
SMALL_BYTES = 512 << 20  # of moments, up to which they are loaded once and not streamed


def loader(value: Value) -> Callable[[], Value]:
    """Return a function that gives `value`, for a place that expects to load it on demand."""
    return lambda: value


NOTHING_SHARED = loader(None)


def _load_truncated(load: Callable[[], Moments], rank: int | None) -> Moments:
    return load().truncated(rank)


@dataclass(frozen=True, eq=False)
class Summary:
    """What is kept of some samples of one class: their moments, and which images they were."""

    moments: Callable[[], Moments]
    fingerprints: Fingerprints = field(default_factory=NO_IMAGES.copy)  # of their images


@dataclass(frozen=True, eq=False)
class CounterExamples:
    """Samples of none of the classes. They change no distance, but what is like them is unknown."""

    features: Floats = field(default_factory=lambda: np.empty((0, 0), np.float32))
    fingerprints: Fingerprints = field(default_factory=NO_IMAGES.copy)

    def __len__(self) -> int:
        return len(self.fingerprints)

    def joined(self, other: "CounterExamples") -> "CounterExamples":
        """Return these counter-examples and the `other` ones, each image once."""
        if not (self and other):
            return self or other
        both = np.concatenate([self.fingerprints, other.fingerprints])
        fingerprints, rows = np.unique(both, return_index=True)
        check_counter_example_count(len(rows))
        return CounterExamples(np.concatenate([self.features, other.features])[rows], fingerprints)

    def without(self, fingerprints: Fingerprints) -> "CounterExamples":
        kept = ~np.isin(self.fingerprints, fingerprints)
        return CounterExamples(self.features[kept], self.fingerprints[kept])


@dataclass(frozen=True, kw_only=True, eq=False)
class IncrementalClassifier:
    """An immutable classifier. Each method that changes it returns a new one.

    A class's samples are "taught" if they came from `add_features` or `add_moments`, and not from
    a task of a data set. S is the whitening matrix that some methods share among all classes.
    """

    formula: Formula
    space: Space  # of the moments
    feature_dim: int
    tasks: Sequence[Task] = ()
    summaries: Mapping[Key, Summary] = field(default_factory=dict)  # all that each task brought
    taught: Mapping[str, Summary] = field(default_factory=dict)  # the taught part of each class
    # The cached class models. Those that are missing are derived from the moments when needed.
    models: Mapping[str, Callable[[], ClassModel]] = field(default_factory=dict)
    shared: Callable[[], Floats | None] = NOTHING_SHARED  # S, which goes with `models`
    prior: Mapping[str, Any] | None = None  # likewise: the method's `prior_record`
    cached_centres: Mapping[str, Callable[[], Floats]] = field(default_factory=dict)
    counter_examples: CounterExamples = CounterExamples()
    # The images that the network was trained on, as far as that is known. They cannot test it.
    trained_images: Fingerprints = field(default_factory=NO_IMAGES.copy)
    calibration: Calibration | None = None  # the last that was fitted, perhaps before a change
    # See `small_changes.py`: how many photos have come or gone since all classes were fitted, and
    # whether S, the prior and the calibration are to outlast any further change.
    unsettled: int = 0
    keeps_prior: bool = False

    @cached_property
    def appearances(self) -> dict[str, list[int]]:
        """The numbers of the tasks that bring each class, with the classes in the order learned."""
        found: dict[str, list[int]] = {}
        for index, task in enumerate(self.tasks):
            for name in task.classes:
                found.setdefault(name, []).append(index)
        return found

    @property
    def names(self) -> list[str]:
        """The names of the classes in the order learned, which is that of the distances."""
        return list(self.appearances)

    @cached_property
    def centres(self) -> Centres:
        """The size, the spread and the mean of each of `names`."""

        def centre(name: str) -> Floats:
            cached = self.cached_centres.get(name)
            return cached() if cached else centre_of(self.summary(name).moments())

        return Centres(np.stack([centre(name) for name in self.names]))

    def summary(self, name: str) -> Summary:
        """Return the summary of all of a class's samples, merged over its tasks."""
        return reduce(self._merged, (self.summaries[task, name] for task in self.appearances[name]))

    def _merged(self, first: Summary, second: Summary) -> Summary:
        """Return the summary of both sets of samples. Its moments are merged when loaded."""
        merge = MERGES[self.formula.merge]
        return Summary(
            lambda: merge(first.moments(), second.moments()).truncated(self.space.rank),
            np.concatenate([first.fingerprints, second.fingerprints]),
        )

    def _without_models_of(self, names: Collection[str]) -> Self:
        """Return a copy without the cached models and centres that depend on `names`."""
        if not names:
            return self
        centres = {name: each for name, each in self.cached_centres.items() if name not in names}
        if not (self.keeps_prior or method_named(self.formula.method).independent_classes):
            return replace(self._without_models(), cached_centres=centres)
        kept = {name: model for name, model in self.models.items() if name not in names}
        return replace(self, models=kept, cached_centres=centres)

    def _without_models(self) -> Self:
        return replace(self, models={}, shared=NOTHING_SHARED, prior=None, keeps_prior=False)

    def settled(self) -> Self:
        """Return a copy without any models that rest on a prior from before the last changes."""
        holds = not self.unsettled or method_named(self.formula.method).independent_classes
        return replace(self if holds else self._without_models(), unsettled=0, keeps_prior=False)

    def with_formula(self, formula: Formula) -> Self:
        """Return the classifier of another method or other settings, on the same moments.

        A lower rank truncates the moments.
        """
        if formula == self.formula:
            return self
        calibration = self.calibration if formula.method == self.formula.method else None
        other = replace(self._without_models(), formula=formula, calibration=calibration)
        if formula.rank in (None, self.space.rank):
            return other
        return replace(other, space=formula.space)._with_summaries(
            replace(each, moments=partial(_load_truncated, each.moments, formula.rank))
            for each in self._distinct_summaries
        )

    @property
    def _distinct_summaries(self) -> list[Summary]:
        """Each summary once. One object may be in both `summaries` and `taught`."""
        return list(dict.fromkeys([*self.summaries.values(), *self.taught.values()]))

    def _with_summaries(self, summaries: Iterable[Summary]) -> Self:
        """Return a copy that has these summaries in place of `_distinct_summaries`, in order."""
        new = dict(zip(self._distinct_summaries, summaries, strict=True))
        return replace(
            self,
            summaries={key: new[each] for key, each in self.summaries.items()},
            taught={name: new[each] for name, each in self.taught.items()},
        )

    def with_tasks(self, tasks: Sequence[Task], summarize: Callable[[Task, str], Summary]) -> Self:
        """Return a copy with further tasks. `summarize` gives what a task brings of a class."""
        new = {}
        for index, task in enumerate(tasks, start=len(self.tasks)):
            for name in task.classes:
                new[index, name] = summarize(task, name)
        return replace(
            self._without_models_of({name for _, name in new}),
            tasks=[*self.tasks, *tasks],
            summaries={**self.summaries, **new},
        )

    def summarize(self, name: str, features: Floats, fingerprints: Fingerprints) -> Summary:
        """Return the summary of one class's features. Its moments are measured when loaded."""
        whole = partial(measure, name, features, self.space)
        return Summary(partial(_load_truncated, whole, self.space.rank), fingerprints)

    def add_features(self, classes: Mapping[str, tuple[Floats, Fingerprints]]) -> Self:
        """Return a copy that was taught these features. New classes make one new task."""
        return self.add_moments({n: self.summarize(n, *each) for n, each in classes.items()})

    def copy_added_from(self, other: "IncrementalClassifier") -> Self:
        """Return a copy that was also taught all that `other` was, in the same steps."""
        other = other.with_formula(self.formula)  # of no higher rank
        by_first_task: dict[int, dict[str, Summary]] = {}
        for name, tasks in other.appearances.items():
            if name in other.taught:
                by_first_task.setdefault(tasks[0], {})[name] = other.taught[name]
        classifier = self.with_counter_examples(other.counter_examples)
        for classes in by_first_task.values():
            classifier = classifier.add_moments(classes)
        return classifier

    def with_trained_images(self, more: Fingerprints) -> Self:
        """Return a copy that knows the network to have been trained on these images too."""
        return replace(self, trained_images=np.union1d(self.trained_images, more))

    def is_trained_on(self, fingerprints: Fingerprints) -> NDArray[np.bool_]:
        """Return which of these images the network is known to have been trained on."""
        trained = self.trained_images  # which are sorted
        if not len(trained):
            return np.zeros(len(fingerprints), bool)
        return trained[np.searchsorted(trained, fingerprints) % len(trained)] == fingerprints

    def with_counter_examples(self, more: CounterExamples) -> Self:
        """Return a copy that has these counter-examples too."""
        return replace(self, counter_examples=self.counter_examples.joined(more))

    def without_counter_examples(self, fingerprints: Fingerprints) -> Self:
        """Return a copy in which these images are no counter-examples."""
        return replace(self, counter_examples=self.counter_examples.without(fingerprints))

    def add_moments(self, classes: Mapping[str, Summary]) -> Self:
        """Return a copy that was taught these summaries.

        Samples of a known class are merged into its last task. The other classes make a new task.
        """
        new = {name: each for name, each in classes.items() if name not in self.appearances}
        check_class_count(len(self.appearances) + len(new), "the classifier")
        summaries = dict(self.summaries)
        taught = {**self.taught, **classes}
        for name in classes.keys() - new.keys():
            key = (self.appearances[name][-1], name)
            before = self.taught.get(name)
            summaries[key] = self._merged(summaries[key], classes[name])
            if before is self.summaries[key]:  # the task has nothing but what was taught
                taught[name] = summaries[key]
            elif before:
                taught[name] = self._merged(before, classes[name])
        known = replace(self._without_models_of(classes), summaries=summaries, taught=taught)
        new_tasks = [Task(classes=list(new))] if new else []
        return known.with_tasks(new_tasks, lambda _, name: new[name])

    def unlearn(self, name: str, features: Floats, fingerprints: Fingerprints) -> Self:
        """Return a copy without these samples of a class. A class with none left is forgotten."""

        def without_samples(summary: Summary) -> Summary:
            """Return the summary less the samples. Its moments are subtracted when loaded."""

            def moments() -> Moments:
                removed = measure(name, features, self.space)
                return subtract(summary.moments(), removed).truncated(self.space.rank)

            is_removed = np.isin(summary.fingerprints, fingerprints)
            return Summary(moments, summary.fingerprints[~is_removed])

        whole = self.summary(name)
        if len(fingerprints) == len(whole.fingerprints):
            return self.forget([name])
        if self.is_all_taught(name) or not self.was_taught(name, fingerprints):
            return self.replace_class(name, name, without_samples(whole))

        # Only taught samples go, so the class keeps its place in the tasks of its data set.
        taught = {**self.taught, name: without_samples(self.taught[name])}
        if not len(taught[name].fingerprints):
            del taught[name]
        key = (self.appearances[name][-1], name)
        summaries = {**self.summaries, key: without_samples(self.summaries[key])}
        return replace(self._without_models_of([name]), summaries=summaries, taught=taught)

    def is_truncated(self, name: str) -> bool:
        """Return whether `--rank` has cut anything from the scatter of a class.

        A change to a class is exact if this is false both before and after it.
        """
        return self.space.rank is not None and self.summary(name).moments().is_truncated

    def image_count(self, name: str) -> int:
        """Return how many images a class has: 0 for an unknown one, or one of bare features."""
        return len(self.summary(name).fingerprints) if name in self.appearances else 0

    def is_all_taught(self, name: str) -> bool:
        """Return whether no sample of a class came with a task of a data set."""
        size = len(self.summary(name).fingerprints)
        return name in self.taught and len(self.taught[name].fingerprints) == size

    def was_taught(self, name: str, fingerprints: Fingerprints) -> bool:
        """Return whether all these images of a class were taught, and are not a data set's."""
        known = self.taught[name].fingerprints if name in self.taught else NO_IMAGES
        return bool(np.isin(fingerprints, known).all())

    def replace_class(self, old: str, new: str, summary: Summary) -> Self:
        """Return a copy with the class `new` in place of `old`. All of `new` counts as taught."""
        first = self.appearances[old][0]
        tasks = [task.without([old]) for task in self.tasks]
        classes = [new if name == old else name for name in self.tasks[first].classes]
        tasks[first] = replace(tasks[first], classes=classes)
        taught = {name: each for name, each in self.taught.items() if name != old}
        replaced = replace(
            self._without_models_of([old]),
            tasks=tasks,
            summaries={**self.summaries, (first, new): summary},
            taught=taught | {new: summary},
        )
        return replaced.forget(())  # which drops the summaries of `old`, and any emptied task

    def with_summaries_of(self, classes: Mapping[str, Summary]) -> Self:
        """Return a copy in which each of these classes has just that summary, in its first task.

        The classes keep their order. They all count as taught.
        """
        later = {(task, name) for name in classes for task in self.appearances[name][1:]}
        tasks = [
            task.without({name for name in task.classes if (index, name) in later})
            for index, task in enumerate(self.tasks)
        ]
        firsts = {(self.appearances[name][0], name): each for name, each in classes.items()}
        replaced = replace(
            self._without_models_of(classes),
            tasks=tasks,
            summaries={**self.summaries, **firsts},
            taught={**self.taught, **classes},
        )
        return replaced.forget(())  # which drops the later summaries, and any emptied task

    def forget(self, names: Collection[str]) -> Self:
        """Return a copy that never had these classes. A task with no class left goes too."""
        tasks: list[Task] = []
        summaries = {}
        for old_index, task in enumerate(self.tasks):
            remaining = task.without(names)
            for name in remaining.classes:
                summaries[len(tasks), name] = self.summaries[old_index, name]
            if remaining.classes:
                tasks.append(remaining)
        taught = {name: each for name, each in self.taught.items() if name not in names}
        return replace(
            self._without_models_of(names), tasks=tasks, summaries=summaries, taught=taught
        )

    def until(self, task: int) -> Self:
        """Return the classifier as it was after the task with this number."""
        later = {name for each in self.tasks[task + 1 :] for name in each.classes}
        summaries = {key: each for key, each in self.summaries.items() if key[0] <= task}
        return replace(
            self._without_models_of(later), tasks=self.tasks[: task + 1], summaries=summaries
        )

    def derive_missing_models(self, backend: Backend = NUMPY) -> tuple[Self, Iterator[ClassModel]]:
        """Return a copy that has S and the prior, and a stream of the models that are not cached.

        The stream fits them in the order of `names`.
        """
        stale = [name for name in self.names if name not in self.models]
        if not stale:
            return self, iter(())
        method = method_named(self.formula.method)(self, backend)
        classes = ((name, self.summary(name).moments()) for name in stale)
        groups = in_groups(classes, backend.group_size(self.feature_dim))
        fitted = backend.map(method.fit, groups, self.feature_dim)
        with_prior = replace(self, shared=loader(method.shared), prior=method.prior_record)
        return with_prior, (model for group in fitted for model in group)

    def class_models(self, backend: Backend = NUMPY) -> tuple[Floats | None, Iterator[ClassModel]]:
        """Return S, and a stream of every class's model, whether cached or derived."""
        with_prior, derived = self.derive_missing_models(backend)
        models = (
            self.models[name]() if name in self.models else next(derived) for name in self.names
        )
        return with_prior.shared(), models

    def verify(self) -> None:
        """Load everything once, so that any damage to a file is found."""
        for summary in self._distinct_summaries:
            summary.moments()
        for load_model in self.models.values():
            load_model()

    def loaded(self) -> Self:
        """Return a copy with all its moments in memory."""

        def load(summary: Summary) -> Summary:
            return replace(summary, moments=loader(summary.moments()))

        return self._with_summaries(NUMPY.map(load, self._distinct_summaries, self.feature_dim))

    def loaded_if_small(self) -> Self:
        """Return `loaded`, if a method would read all the moments twice and they fit in memory."""
        most_bytes = len(self.summaries) * 4 * self.feature_dim**2
        reads_twice = method_named(self.formula.method).keeps_moments
        return self.loaded() if reads_twice and most_bytes <= SMALL_BYTES else self

    def in_memory(self, backend: Backend = NUMPY) -> Self:
        """Return a copy with all its moments in memory, and all its models derived and cached."""
        whole = self.loaded()
        shared, models = whole.class_models(backend)
        by_name = dict(zip(self.names, map(loader, models), strict=True))
        centres = dict(zip(self.names, map(loader, whole.centres.table), strict=True))
        return replace(whole, models=by_name, shared=loader(shared), cached_centres=centres)

    def with_cached_models(self, backend: Backend = NUMPY) -> Self:
        """Return a copy with as many of its models in memory as `MODEL_CACHE_BYTES` allows.

        To read a small model again takes longer than to score a block of rows with it.
        """
        shared, models = self.class_models(backend)
        cached = dict(self.models)
        cached_bytes = 0
        for name, model in zip(self.names, models, strict=True):
            cached_bytes += sum(getattr(value, "nbytes", 0) for value in vars(model).values())
            if cached_bytes > MODEL_CACHE_BYTES:
                break
            cached[name] = loader(model)
        return replace(self, models=cached, shared=loader(shared))

    def distances(
        self, features: Floats, backend: Backend = NUMPY, advance: Advance = lambda _: None
    ) -> Floats:
        """Return the squared distance from each row of features to each of `names`."""
        shared, models = self.class_models(backend)
        classes = len(self.appearances)
        return squared_distances(features, self.formula, models, shared, classes, backend, advance)

    def nearest(self, features: Floats, backend: Backend = NUMPY) -> NDArray[np.str_]:
        """Return the name of each row's nearest class."""
        blocks = row_blocks(len(features), len(self.appearances), self.feature_dim, backend)
        columns = [self.distances(features[rows], backend).argmin(axis=1) for rows in blocks]
        return np.array(self.names)[np.concatenate(columns)]

    def scorer(self) -> Scorer:
        """Return a function like `distances` that keeps all models ready, for small batches."""
        shared, models = self.class_models()
        return Scorer(self.formula, list(models), shared)

    def replay(self) -> list[Self]:
        """Return the classifier to score after each task.

        Where old classes never change, that is this one, with its later columns left unread.
        """
        returning = any(len(tasks) > 1 for tasks in self.appearances.values())
        if method_named(self.formula.method).independent_classes and not returning:
            return [self] * len(self.tasks)
        earlier = [self.until(task) for task in range(len(self.tasks) - 1)]
        return [*earlier, self]
