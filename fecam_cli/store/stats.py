"""`stats.h5`: each class's model, and the moments of each task that it came from."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import h5py
import msgspec
import numpy as np
from numpy.typing import NDArray

from fecam_cli.errors import counted
from fecam_cli.limits import check_class_count, check_width
from fecam_cli.methods.backend import Floats
from fecam_cli.methods.formula import Formula, Space
from fecam_cli.methods.model import Classifier, ClassModel
from fecam_cli.methods.moments import History, Moments
from fecam_cli.records import Source, Task, digest
from fecam_cli.settings import Settings
from fecam_cli.store import hdf5
from fecam_cli.store.files import replacing

FORMAT = "fecam-stats"
VERSION = 1
REMAKE = "fecam fit --force"

Key = tuple[int, str]  # a task and one of its classes
Fingerprints = NDArray[np.uint64]
NO_IMAGES = np.empty(0, dtype=np.uint64)


@dataclass(frozen=True, kw_only=True)
class StatsHeader:
    given: dict[str, Any]  # the settings that the user chose
    settings: dict[str, Any]  # all of them, resolved
    formula: Formula
    space: Space  # of the moments
    source: Source
    features: str | None = None  # identity of the store that `fit` read
    tasks: list[Task]  # those fitted
    pending: list[Task] = field(default_factory=list)  # those that `fit` has yet to bring in
    # Classes with samples from outside the store, which a refit would lose, with their digests.
    added: dict[str, str] = field(default_factory=dict)
    from_file: list[str] = field(default_factory=list)  # those of `given` that fecam.toml gave
    edited: bool = False  # `add` or `forget` has changed the tasks since they were planned

    @property
    def class_names(self) -> list[str]:
        """In the order learned."""
        return list(dict.fromkeys(name for task in self.tasks for name in task.classes))

    @property
    def identity(self) -> str:
        return digest(msgspec.to_builtins([self.formula, self.features, self.tasks, self.added]))

    def describe(self) -> str:
        fitted, classes = len(self.tasks), counted(len(self.class_names), "class")
        extent = f"tasks 0 to {fitted - 1}" if fitted > 1 else "task 0"
        extent += f" ({len(self.pending)} more to come)" if self.pending else ""
        extent = f"{classes}, {extent}" if self.features else classes
        return f"{extent}, by {self.formula.method} ({self.formula.describe()})"

    @cached_property
    def latest_task(self) -> dict[str, int]:
        """The last task that brought each class. More of its samples join that task."""
        return {name: index for index, task in enumerate(self.tasks) for name in task.classes}

    def with_added(self, merged: Mapping[str, Moments]) -> Self:
        """After samples from outside the store. New classes make one new task."""
        new = [name for name in merged if name not in self.latest_task]
        check_class_count(len(self.latest_task) + len(new), "the classifier")
        marks = {name: digest(each.count, each.mean.tolist()) for name, each in merged.items()}
        return replace(
            self,
            tasks=[*self.tasks, Task(classes=new)] if new else self.tasks,
            added=self.added | marks,
            edited=self.edited or bool(merged),
        )

    def with_settings(self, settings: Settings) -> Self:
        return replace(self, settings=self.settings | settings.given())

    def with_formula(self, given: Settings, formula: Formula) -> Self:
        """The same, but for the classifier's settings."""

        def others(values: dict[str, Any]) -> dict[str, Any]:
            return Settings.recorded(values).without("classifier").given()

        return replace(
            self,
            formula=formula,
            given=others(self.given) | given.given(),
            settings=others(self.settings) | formula.settings(),
        )


class _Records:
    """The names of the records in a file with this header."""

    about: StatsHeader

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.about.class_names)}

    def moments_key(self, task: int, name: str) -> str:
        return f"moments/{task}/{self.numbers[name]}"

    def model_key(self, name: str) -> str:
        return f"classes/{self.numbers[name]}"

    def record(self, name: str) -> dict[str, Any]:
        raise NotImplementedError

    def moments(self, task: int, name: str) -> Moments:
        fields = self.record(self.moments_key(task, name))
        return Moments(count=int(fields.pop("count")), **fields)

    def history(self) -> History:
        tasks = [task.classes for task in self.about.tasks]
        return History(tasks, self.moments, self.about.source.width)


class StatsFile(hdf5.Reader, _Records):
    def __init__(self, path: Path) -> None:
        super().__init__(path, FORMAT, VERSION, REMAKE)
        self.about = self.header(StatsHeader)
        check_width(self.about.source.width, path)
        check_class_count(len(self.about.class_names), path)

    @cached_property
    def fingerprints(self) -> dict[Key, Fingerprints]:
        """Hashes of the images behind each task's moments of a class; none for imported ones."""
        images, names = self.array("images"), self.about.class_names
        owners = images[["task", "class"]]
        groups = np.split(images, np.flatnonzero(owners[1:] != owners[:-1]) + 1)
        return {
            (int(g["task"][0]), names[g["class"][0]]): g["fingerprint"] for g in groups if len(g)
        }

    def classifier(self) -> Classifier:
        """Its models are read one by one, as they are used."""
        with self.checked():
            shared = self.array("shared") if "shared" in self.file else None
        models = (ClassModel(**self.record(self.model_key(name))) for name in self.numbers)
        return Classifier(self.about.formula, models, shared)

    def verify(self) -> None:
        """Read every record, and so check it."""
        for task, each in enumerate(self.about.tasks):
            for name in each.classes:
                self.moments(task, name)
        for name in self.numbers:
            self.record(self.model_key(name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class StatsWriter(_Records):
    def __init__(self, file: h5py.File, header: StatsHeader) -> None:
        self.file, self.about = file, header
        self._copied: dict[str, tuple[StatsFile, str]] = {}
        hdf5.put(file, "class_names", hdf5.encode(header.class_names))
        for group in ("classes", *(f"moments/{task}" for task in range(len(header.tasks)))):
            file.create_group(group)

    def record(self, name: str) -> dict[str, Any]:
        if name in self._copied:  # so that any damage is reported of the file that has it
            old, old_name = self._copied[name]
            return old.record(old_name)
        return hdf5.get_record(self.file, name)

    def put_moments(self, task: int, name: str, moments: Moments) -> None:
        hdf5.put_record(self.file, self.moments_key(task, name), vars(moments))

    def put_model(self, name: str, model: ClassModel) -> None:
        hdf5.put_record(self.file, self.model_key(name), vars(model))

    def put_shared(self, shared: Floats | None) -> None:
        if shared is not None:
            hdf5.put(self.file, "shared", shared)

    def put_fingerprints(self, fingerprints: Mapping[Key, Fingerprints]) -> None:
        owners = sorted((task, self.numbers[name], name) for task, name in fingerprints)
        hashes = [np.sort(fingerprints[task, name]) for task, _, name in owners]
        sizes = [len(each) for each in hashes]
        images = np.empty(sum(sizes), [("task", "u4"), ("class", "u4"), ("fingerprint", "u8")])
        if owners:
            images["task"], images["class"] = np.repeat([o[:2] for o in owners], sizes, axis=0).T
            images["fingerprint"] = np.concatenate(hashes)
        hdf5.put(self.file, "images", images)

    def copy(self, old: StatsFile, old_key: str, key: str) -> None:
        """Carry a record over unread. Its checksum goes with it, so damage is found on use."""
        with old.checked():
            h5py.h5d.open(old.file.id, old_key.encode())
        hdf5.copy_record(old.file, old_key, self.file, key)
        self._copied[key] = old, old_key


@contextmanager
def writing_stats(path: Path, header: StatsHeader) -> Iterator[StatsWriter]:
    """Always a new file: HDF5 would keep the bytes of whatever is deleted from an old one."""
    with replacing(path) as temporary, hdf5.creating(temporary, FORMAT, VERSION, header) as file:
        yield StatsWriter(file, header)


def read_stats_header(path: Path) -> StatsHeader | None:
    if not path.exists():
        return None
    with StatsFile(path) as stats:
        return stats.about
