"""The promises hold over any commands, edits of fecam.toml, and deleted or touched files."""

import io
import itertools
import json
import os
import shlex
import shutil
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from fecam_cli import FeCAM
from fecam_cli.cli.main import execute
from fecam_cli.store.stats import StatsFile
from tests.layouts import write_class_folders
from tests.material import files_with, snapshot

pytestmark = pytest.mark.slow

RUN, COPY = Path("fecam-run"), Path("copy")
# The names are long, so that no file holds one by chance.
IN_DATA, SPARE = ["antelope", "butterfly", "crocodile", "dormouse"], ["flamingo", "gazelle"]
IN_OTHER_DATA = ["crocodile", "hedgehog", "kangaroo", "lobster"]
# For a long search: FECAM_SEQUENCES=34 FECAM_STEPS=100. There are three ways to begin.
EXAMPLES = int(os.environ.get("FECAM_SEQUENCES", 6))
STEPS = int(os.environ.get("FECAM_STEPS", 30))

COMMANDS = [
    "run",
    "run --task 0",
    "run --gamma1 5",
    "run --tukey off",
    "run --img-size 16",
    "run --dataset others",
    "extract",
    "extract --img-size 16",
    "extract --dataset photos",
    "extract --shard 0/2",
    "fit",
    "fit --task 0",
    "fit --method fecam-pooled",
    "fit --method ncm",
    "fit --tukey off",
    "fit --increment 2",
    "evaluate",
    "evaluate --method ncm",
    "evaluate photos",
    "train-base --backbone test_resnet --epochs 1",
    "train-base --backbone test_resnet --epochs 2",
]
LINES = {
    "tukey": "'off'",
    "gamma1": "7",
    "method": "'fecam-common'",
    "increment": "2",
    "img_size": "24",
    "test_fraction": "0.4",
    "epochs": "3",
    "dataset": "'photos'",
}
FILES = ["features", "features/test.h5", "results.json", "report.html", "undo-history", "photos.h5"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def fecam(line):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = execute(shlex.split(line.removeprefix("fecam ")))
    if not line.startswith("status"):
        note(f"$ {line} → {status}\n{err.getvalue()}")
    return Outcome(status, out.getvalue(), err.getvalue())


def status():
    outcome = fecam("status --json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def distances():
    if not (RUN / "stats.h5").exists():
        return None
    model = FeCAM.load(RUN / "stats.h5")
    queries = np.random.default_rng(0).random((3, model.n_features_in_))
    return model.classes_.tolist(), model.decision_function(queries).tolist()


def backbone():
    return snapshot(RUN).get(str(RUN / "backbone.safetensors"))


def traces(name):
    """The bytes of a class's mean and of its images' fingerprints, less any that others have."""
    own, others = set(), set()
    with StatsFile(RUN / "stats.h5") as stats:
        for (_, owner), summary in stats.classifier.summaries.items():
            found = {each.tobytes() for each in summary.fingerprints}
            (own if owner == name else others).update(found, [summary.moments().mean.tobytes()])
    return own - others


def planned_classes():
    if not (RUN / "stats.h5").exists():
        return set()
    with StatsFile(RUN / "stats.h5") as stats:
        return set(stats.header.planned_names)


class Moment(NamedTuple):
    """What `undo` and `redo` must bring back."""

    distances: object
    backbone: bytes | None
    taught: frozenset[str]
    former_names: dict[str, set[str]]


def has_classes(count):
    return precondition(lambda _: len(status()["classes"]) >= count)


class Sequences(RuleBasedStateMachine):
    def __init__(self, beginning):
        super().__init__()
        self.folder = tempfile.mkdtemp(dir=beginning.parent)
        shutil.copytree(beginning, self.folder, dirs_exist_ok=True)
        self.lines = {}
        self.taught = set()  # the classes that `add` has taught, or that an edit has made its own
        self.former_names = {}  # of each class
        self.forgotten = set()  # the names that only `add` may bring back
        self.earlier, self.undone = [], []  # a `Moment` for each step of `undo` and of `redo`
        self.new_names = (f"renamed{k}x" for k in itertools.count())
        self.former_names_in_copy = {}

    def teardown(self):
        os.chdir(Path(self.folder).parent)
        shutil.rmtree(self.folder)

    @initialize()
    def begin(self):
        os.chdir(self.folder)
        assert fecam(Path("first").read_text()).status == 0
        if status()["undo"]:  # undoing the first `add` would leave a blank run, on the default ViT
            shutil.rmtree(RUN / "undo-history")
            self.taught = set(IN_DATA)
        self.copy_the_run()

    def steps(self):
        return {path.parent.name for path in RUN.glob("undo-history/*/step.json")}

    def now(self):
        return Moment(distances(), backbone(), frozenset(self.taught), dict(self.former_names))

    def names_of(self, name):
        return {name, *self.former_names.get(name, ())}

    def do(self, line, may_end=None):
        """Run a command, and check that it loses nothing but the class that it `may_end`."""
        before, steps = self.now(), self.steps()
        outcome = fecam(line)
        if stepped := self.steps() - steps:
            assert len(stepped) == 1
            self.earlier = [*self.earlier, before][-len(self.steps()) :]
            self.undone.clear()
        classes = set(status()["classes"])
        if may_end and outcome.status == 0 and may_end not in classes:
            assert stepped
            self.taught.discard(may_end)
        if self.taught - classes or (before.backbone and backbone() != before.backbone):
            assert "--force" in line
            assert stepped
        if "giving up the added images" in outcome.err and outcome.status == 0:
            self.taught = set()
        assert self.taught <= classes
        assert line.startswith("add") or not classes & self.forgotten
        return outcome

    @rule(line=st.sampled_from(COMMANDS), force=st.booleans())
    def command(self, line, force):
        self.do(line + " --force" * force)

    @rule(name=st.sampled_from([*SPARE, "crocodile"]), image=st.sampled_from(["", "000.png"]))
    def add(self, name, image):
        outcome = self.do(f"add --label {name} spare/{name}/{image} --json")
        if outcome.status == 0:
            self.taught.add(name)
            self.forgotten.discard(name)
            assert name in status()["classes"]

    @has_classes(3)
    @rule(data=st.data(), whole=st.booleans())
    def remove(self, data, whole):
        before = status()["images"]
        name = data.draw(st.sampled_from(sorted(before)))
        folders = [
            f for each in sorted(self.names_of(name)) for f in sorted(Path().glob(f"*/{each}"))
        ]
        files = sorted(data.draw(st.sampled_from(folders)).iterdir())
        files = files if whole else files[:1]  # the class may lack some, such as test images
        files = [f for f in files if self.do(f"remove --label {name} {f}", name).status == 0]
        expected = before | {name: before[name] - len(files)}
        assert status()["images"] == {each: count for each, count in expected.items() if count}

    @has_classes(3)
    @rule(data=st.data(), name=st.sampled_from(SPARE))
    def relabel(self, data, name):
        before = status()["images"]
        label = data.draw(st.sampled_from(sorted(before)))
        # No class ends here, and none leaves its data set.
        if label in self.taught and min(before.values()) > 1:
            outcome = self.do(f"relabel spare/{name}/001.png --label {label}")
            assert outcome.status == 0 or status()["images"] == before
            assert sum(status()["images"].values()) <= sum(before.values())

    @has_classes(1)
    @rule(command=st.sampled_from(["add", "add", "remove"]))
    def counter_example(self, command):
        before = status()["images"]
        self.do(f"{command} --none walls")
        assert status()["images"] == before

    @has_classes(3)
    @rule(data=st.data(), merge=st.booleans())
    def rename(self, data, merge):
        before = status()["images"]
        old, other = data.draw(st.permutations(sorted(before)))[:2]
        new = other if merge else next(self.new_names)
        assert self.do(f"rename {old} {new}" + " --force" * merge, old).status == 0
        self.former_names[new] = self.names_of(old) | self.former_names.get(new, set())
        self.former_names.pop(old, None)
        self.taught.add(new)
        after = status()["images"]
        assert after.keys() == before.keys() - {old} | {new}
        assert before[old] <= after[new] <= before[old] + before.get(new, 0)

    @rule()
    def copy_the_run(self):
        shutil.rmtree(COPY, ignore_errors=True)
        shutil.copytree(RUN, COPY)
        self.former_names_in_copy = dict(self.former_names)

    @rule(force=st.booleans())
    def combine(self, force):
        before = status()["images"]
        if self.do(f"combine {COPY}" + " --force" * force).status == 0:
            after = status()["images"]
            assert all(after[name] >= count for name, count in before.items())
            for name in (name for name in after if after[name] != before.get(name)):
                theirs = self.former_names_in_copy.get(name, set())
                assert not theirs & self.forgotten
                self.former_names[name] = theirs | self.former_names.get(name, set())
                self.taught.add(name)

    @has_classes(3)
    @rule(data=st.data())
    def forget(self, data):
        classes = status()["classes"]
        emptied = [name for name in self.former_names if name not in classes]
        name = data.draw(st.sampled_from(classes + emptied))
        names, found = self.names_of(name), traces(name)
        if fecam(f"forget {name}").status != 0:
            assert status()["classes"] == classes
            return
        assert status()["classes"] == [each for each in classes if each != name]
        reused = names & planned_classes()  # by a class that was taught after the renaming
        assert files_with(RUN, *(names - reused), *(() if reused else found)) == []
        self.taught.discard(name)
        self.former_names.pop(name, None)
        self.forgotten |= names - reused
        self.earlier.clear()
        self.undone.clear()

    @rule(command=st.sampled_from(["undo", "undo", "redo"]))
    def undo_or_redo(self, command):
        stacks = self.earlier, self.undone
        source, target = stacks if command == "undo" else reversed(stacks)
        assert bool(status()[command]) == bool(source)
        before = self.now()
        assert fecam(command).status == (0 if source else 1)
        if source:
            then = source.pop()
            target.append(before)
            self.taught, self.former_names = set(then.taught), then.former_names
            assert distances() == then.distances
            assert not then.backbone or backbone() == then.backbone

    @rule()
    def redo_takes_back_an_undo(self):
        if self.earlier:
            before = distances(), backbone()
            self.undo_or_redo("undo")
            self.undo_or_redo("redo")
            assert (distances(), backbone()) == before

    @rule(name=st.sampled_from(sorted(LINES)))
    def write_or_delete_a_line(self, name):
        if not self.lines.pop(name, None):
            self.lines[name] = LINES[name]
        (RUN / "fecam.toml").write_text("".join(f"{k} = {v}\n" for k, v in self.lines.items()))

    @rule(name=st.sampled_from(FILES))
    def delete(self, name):
        path = RUN / name
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        if name == "undo-history":
            self.earlier.clear()
            self.undone.clear()

    @rule(name=st.sampled_from(["photos/antelope/000.png", "fecam-run/stats.h5"]))
    def touch(self, name):
        if (path := Path(name)).exists():
            os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))

    @rule(stage=st.sampled_from(["train-base", "extract", "fit", "evaluate"]))
    def a_stage_is_current_exactly_when_its_command_does_nothing(self, stage):
        state, before = status()["stages"][stage]["state"], snapshot(RUN)
        if state != "unused":
            idle = self.do(stage).status == 0 and snapshot(RUN) == before
            assert idle == (state == "current"), state

    @rule()
    def the_advice_succeeds_loses_nothing_and_ends(self):
        taught, weights = set(self.taught), backbone()
        for _ in range(6):
            if (line := status()["next"]) is None:
                break
            assert self.do(line).status == 0
        assert status()["next"] is None
        assert self.taught == taught
        assert not weights or backbone() == weights


@pytest.mark.parametrize(
    "first",
    [
        "run --dataset photos {tiny}",
        "run --dataset photos --backbone test_resnet --epochs 1 --no-amp",
        "add photos {tiny}",
    ],
    ids=["pretrained", "trained", "added"],
)
def test_any_sequence_keeps_the_promises(fecam, tmp_path, tiny, first):
    beginning = tmp_path / "beginning"
    write_class_folders(beginning / "photos", IN_DATA, 5)
    write_class_folders(beginning / "others", IN_OTHER_DATA, 5, seed=1)
    write_class_folders(beginning / "spare", [*SPARE, "crocodile"], 3, seed=2)
    write_class_folders(beginning / "walls", ["wall"], 2, size=24, seed=3)
    (beginning / "first").write_text(first.format(tiny=tiny))
    search = settings(
        max_examples=EXAMPLES,
        stateful_step_count=STEPS,
        phases=[Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],  # a precondition runs `status`
    )
    run_state_machine_as_test(lambda: Sequences(beginning), settings=search)
