"""`improve`, and the adapting again that follows a `forget`."""

import shutil
import signal
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fecam_cli import Run, interrupts
from fecam_cli.records import Task
from fecam_cli.run import forgetting
from fecam_cli.run.improvement import candidates
from fecam_cli.run.improvement.judging import PhotoScores
from fecam_cli.run.improvement.search import Search
from fecam_cli.run.improvement.trials import TrialRunner
from fecam_cli.store.checkpoint import read_checkpoint
from fecam_cli.training.trainer import Trainer
from tests.layouts import write_class_folders, write_stripes
from tests.material import files_with, snapshot

pytestmark = pytest.mark.slow

RUN = Path("fecam-run")
ONLY_ADAPTERS = "--backbone test_resnet --img-size 32 --layers last"


@pytest.fixture(autouse=True)
def _small_networks(monkeypatch):
    """Keep the sizes small, and name networks that cannot be had, so that nothing is downloaded."""
    monkeypatch.setattr(candidates, "SMALL_NETWORK", "absent")
    monkeypatch.setattr(candidates, "LARGER_NETWORK", "absent_too")
    monkeypatch.setattr(candidates, "default_size", lambda side: 32)
    monkeypatch.setattr("fecam_cli.training.start.FEWEST_SHOWN", 0)  # four epochs are enough here


@pytest.fixture
def taught(fecam, stripes, tiny):
    write_stripes(Path("other-day"), 10, seed=1)
    fecam(f"add stripes {tiny}")


def accuracy(fecam):
    return fecam("evaluate other-day --json").json["last_accuracy"]


def run_files():
    return {name: (RUN / name).read_bytes() for name in ("stats.h5", "photos.h5")}


def test_it_swaps_in_a_better_network_as_one_step(fecam, taught, tiny):
    before, files = accuracy(fecam), run_files()
    found = fecam("improve --json").json
    assert found["after"] > found["before"] + 10
    assert accuracy(fecam) > before + 10
    present, *others = found["tried"]
    assert (present["outcome"], present["photos"]) == ("present", 240)
    (chosen,) = [each for each in others if each["outcome"] == "chosen"]
    assert "adapted" in chosen["network"]
    assert chosen["photos"] < 60  # only those that it was not trained on
    assert chosen["milliseconds"] > 0
    assert any("absent" in (each["reason"] or "") for each in others)
    assert not (RUN / ".improving").exists()
    status = fecam("status --json").json
    assert {each["state"] for each in status["stages"].values()} <= {"current", "unused"}

    improved = run_files()
    fecam("undo")
    assert (run_files(), (RUN / "backbone.safetensors").exists()) == (files, False)
    fecam("redo")
    assert run_files() == improved
    assert fecam("add stripes --json").json[0]["repeated"] == 40
    fecam("remove --label c0 stripes/c0/000.png")


def test_every_edit_is_kept(fecam, taught):
    write_class_folders(Path("walls"), "ab", 2)
    fecam("rename c1 'new name'")
    fecam("remove --label c0 stripes/c0/000.png")
    fecam("relabel stripes/c2/000.png --label c3")
    fecam("add --none walls --min-confidence 0.3")
    fecam("forget c5")
    kept = ("classes", "images", "counter_examples", "min_confidence")
    before = fecam("status --json").json
    assert fecam(f"improve {ONLY_ADAPTERS} --json").json["description"]
    after = fecam("status --json").json
    assert [after[key] for key in kept] == [before[key] for key in kept]
    assert all(each["unknown"] for each in fecam("predict walls --json").json)


def test_a_size_that_hides_the_classes_is_raised_and_judged_on_the_check_folder(
    fecam, stripes, tiny
):
    write_stripes(Path("other-day"), 20, seed=1)
    shutil.copy("stripes/c0/000.png", "other-day/c0/learned.png")
    fecam(f"add stripes {tiny.replace('32', '4')}")
    fecam("relabel stripes/c1/000.png --label c2")
    done = fecam("improve --no-adapt --check other-day --json")
    assert "leaves out 1 photo" in done.err
    assert "32 pixels" in done.json["network"]
    Path("other-day/c0/learned.png").unlink()
    assert accuracy(fecam) == pytest.approx(done.json["after"])
    assert not any(each["added"] for each in fecam("add stripes --json").json)


def test_with_nothing_to_gain_nothing_changes(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    before = snapshot(RUN)
    out = fecam("improve").out
    assert "stays as it is" in out
    assert "adapting takes 100 photos" in out
    assert snapshot(RUN) == before


def test_what_there_is_no_time_for_is_not_tried(fecam, taught):
    found = fecam("improve --minutes 0.0001 --json").json
    assert (found["out_of_time"], found["description"]) == (True, None)
    assert [each["outcome"] for each in found["tried"][1:]] == ["not tried"] * (
        len(found["tried"]) - 1
    )


def test_moved_photos_are_named_and_then_found_by_their_pixels(fecam, taught):
    before = snapshot(RUN)
    Path("moved").mkdir()
    for number, file in enumerate(sorted(Path("stripes/c4").iterdir())):
        file.rename(f"moved/{number}.png")
    refusal = fecam("improve --force", status=1).err
    assert all(text in refusal for text in ("40 photos", "'c4'", "c4/000.png", "improve FOLDER"))
    assert snapshot(RUN) == before

    Path("stripes/c0/000.png").unlink()
    done = fecam(f"improve moved {ONLY_ADAPTERS} --json")
    assert "c0/000.png" in done.err
    assert [Path(path).parts[-2:] for path in done.json["missing"]] == [("c0", "000.png")]
    assert fecam("status --json").json["images"] == {f"c{k}": 40 - (k == 0) for k in range(6)}


def test_a_class_that_has_lost_most_of_its_photos_needs_force(fecam, taught):
    for file in sorted(Path("stripes/c4").iterdir())[5:]:
        file.unlink()
    assert "--force" in fecam("improve", status=1).err
    fecam(f"improve {ONLY_ADAPTERS} --force")
    assert fecam("status --json").json["images"]["c4"] == 5


def test_a_run_with_no_index_gets_one_from_the_folders(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    index = (RUN / "photos.h5").read_bytes()
    (RUN / "photos.h5").unlink()
    assert "no path for 60" in fecam("improve", status=1).err
    fecam(f"improve photos {ONLY_ADAPTERS}")
    assert len((RUN / "photos.h5").read_bytes()) == len(index)
    fecam(f"improve {ONLY_ADAPTERS}")


def test_a_stopped_training_goes_on_to_the_same_network(fecam, taught, monkeypatch):
    shutil.copytree(RUN, "unstopped")
    fecam(f"improve {ONLY_ADAPTERS} --run-dir unstopped")
    before, step, steps = run_files(), Trainer._step, []

    def counting(trainer, *arguments):
        steps.append(trainer.steps)
        if len(steps) == 9:
            monkeypatch.setattr(interrupts, "_received", signal.SIGTERM)
        return step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_step", counting)
    with pytest.raises(interrupts.Interrupted) as stop:
        fecam(f"improve {ONLY_ADAPTERS}")
    assert "run the same command" in stop.value.outcome
    assert run_files() == before
    monkeypatch.setattr(interrupts, "_received", None)
    fecam(f"improve {ONLY_ADAPTERS}")
    assert steps == list(range(len(steps)))
    whole, resumed = (read_checkpoint(Path(r, "backbone.safetensors")) for r in ("unstopped", RUN))
    assert whole[0].weights == resumed[0].weights


def test_a_finished_trial_is_not_run_again(fecam, taught, monkeypatch):
    run, tried = TrialRunner.run, []

    def stopping(runner, candidate, *arguments):
        if len(tried) == 1:
            tried.append(None)
            raise KeyboardInterrupt
        tried.append(candidate)
        return run(runner, candidate, *arguments)

    monkeypatch.setattr(TrialRunner, "run", stopping)
    with pytest.raises(KeyboardInterrupt):
        Run().improve()
    assert Run().improve()
    assert len(tried) == len(set(tried)) > 2


def test_fecam_toml_pins_the_network_and_stays_true(fecam, stripes, tiny):
    fecam(f"init {tiny} --layers last")
    fecam("add stripes")
    assert fecam("improve --json").json["network"].endswith("32 pixels, last layer, adapted")
    fecam("add --label c0 stripes/c1/000.png")
    assert fecam("status --json").json["next"] is None


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("improve --minutes 0", 2, "above 0"),
        ("improve nowhere", 1, "does not exist"),
        ("improve --check nowhere", 1, "does not exist"),
        ("improve --check photos", 1, "learned every photo"),
        ("improve --check stripes", 1, "of a class that was taught"),
        ("improve --run-dir stages", 1, "features of a data set"),
        ("improve --run-dir empty", 1, "no classifier"),
    ],
)
def test_what_cannot_be_improved_is_refused(fecam, photos, stripes, tiny, line, status, cause):
    fecam(f"add photos {tiny}")
    if "stages" in line:
        fecam(f"run --dataset photos {tiny} --run-dir stages")
    before = snapshot(RUN)
    assert cause in fecam(line, status=status).err
    assert snapshot(RUN) == before


@pytest.mark.parametrize("how", ["add stripes --adapt", "add stripes"])
def test_forgetting_adapts_again_without_the_class(fecam, stripes, tiny, how):
    Path("stripes/c5").rename("stripes/secret")
    Path("stripes/c0/039.png").rename("stripes/secret/stray.png")
    fecam(f"{how} {tiny}")
    fecam("relabel stripes/secret/stray.png --label c0")
    if "--adapt" not in how:
        fecam(f"improve {ONLY_ADAPTERS}")
    old = read_checkpoint(RUN / "backbone.safetensors")[1]
    assert "keeps what it" not in fecam("forget secret").err
    header, _ = read_checkpoint(RUN / "backbone.safetensors")
    assert header.trained_on.classes == ["c0", "c1", "c2", "c3", "c4"]
    trained = next(tensor for name, tensor in old.items() if name.endswith(".up"))
    assert files_with(RUN, "secret", trained.tobytes()) == []
    status = fecam("status --json").json
    assert (status["remains"], status["undo"]) == (None, None)
    assert fecam("predict stripes/c0/000.png --json").json[0]["label"] == "c0"


def test_without_the_other_photos_status_says_what_remains_until_they_are_found(fecam, taught):
    fecam(f"improve {ONLY_ADAPTERS}")
    fecam("relabel stripes/c0/000.png stripes/c0/001.png stripes/c0/002.png --label later")
    Path("stripes").rename("moved")
    warning = fecam("forget later").err
    assert ("network keeps what it learned" in warning, ".png" in warning) == (True, False)
    fecam("rename c1 one")
    assert "forgotten class" in fecam("status").out
    fecam("improve moved")
    assert fecam("status --json").json["remains"] is None
    assert not (RUN / "undo-history").exists()


def test_with_too_few_photos_left_the_pretrained_network_returns(fecam, taught, monkeypatch):
    fecam(f"improve {ONLY_ADAPTERS}")
    monkeypatch.setattr(candidates, "default_size", lambda side: 40)
    assert "40 pixels" in fecam("forget c0 c1 c2 c3").err
    assert not (RUN / "backbone.safetensors").exists()
    assert "adapted" not in fecam("status --json").json["network"]
    assert len(fecam("predict stripes/c4 --json").json) == 40


def test_no_training_is_planned_for_a_network_that_there_was_no_time_to_try(fecam, taught):
    found = fecam("improve --backbone test_vit --minutes 0.0001 --json").json
    assert {each["reason"] for each in found["tried"][1:]} == {"there is no time for it"}


def test_the_photos_of_a_damaged_archive_are_missing_and_found_elsewhere(fecam, photos, tiny):
    archive = Path("packed.tar")
    with tarfile.open(archive, "w") as shard:
        for number, file in enumerate(sorted(photos.glob("*/*"))):
            Path("label").write_text(file.parent.name)
            shard.add(file, f"{number}.png")
            shard.add("label", f"{number}.cls")
    fecam(f"add {archive} {tiny}")
    archive.write_bytes(archive.read_bytes()[:200])
    assert "60 photos" in fecam("improve", status=1).err
    assert fecam(f"improve photos {ONLY_ADAPTERS} --json").json["missing"] == []


def test_losing_most_counter_examples_needs_force(fecam, taught):
    fecam("add --none " + str(write_class_folders(Path("walls"), "ab", 2)))
    shutil.rmtree("walls")
    refusal = fecam("improve", status=1).err
    assert ("counter-examples" in refusal, "--force" in refusal) == (True, True)


@pytest.mark.parametrize("flag", ["--index", "--no-index"])
def test_photos_that_the_adapters_saw_are_known_under_any_later_class(fecam, stripes, tiny, flag):
    fecam(f"add stripes {tiny} {flag}")
    fecam(f"improve stripes {ONLY_ADAPTERS}")
    some = " ".join(f"stripes/c0/{k:03}.png" for k in range(20))
    fecam(f"remove --label c0 {some}")
    assert fecam(f"add --label later {some} --json").json[0]["tested"] < 10
    Path("stripes").rename("moved")
    fecam("forget later")
    assert fecam("status --json").json["remains"]


def test_a_fully_trained_network_remembers_and_stays_nameless_through_improve(fecam, stripes):
    Path("stripes/c5").rename("stripes/secret")
    training = "--backbone test_resnet --epochs 1 --img-size 4 --no-amp"
    fecam(f"train-base --dataset stripes --init-cls 6 {training} --run-dir base")
    fecam("add stripes --backbone base/backbone.safetensors")
    fecam("forget secret")
    assert "32 pixels" in fecam("improve --no-adapt --json").json["network"]
    assert "training it again" in fecam("status --json").json["remains"]
    assert files_with(RUN, "secret") == []


def test_no_folder_above_a_photo_keeps_the_name_of_a_forgotten_class(fecam, photos, tiny):
    (photos / "cat").rename(photos / "secret")
    (photos / "dog").rename(photos / "secret/pug")
    fecam(f"add photos {tiny}")
    fecam("rename secret/pug pug")
    fecam("forget secret")
    assert files_with(RUN, "secret") == []
    assert fecam(f"improve {ONLY_ADAPTERS} --json").json["missing"] == []


def test_a_class_that_version_2_forgot_is_seen_to_remain_in_the_network(
    fecam, stripes, tiny, monkeypatch
):
    fecam(f"add stripes --adapt {tiny}")
    with monkeypatch.context() as as_in_version_2:
        as_in_version_2.setattr(Task, "hiding", lambda task, _: task)
        as_in_version_2.setattr(forgetting, "_classes_that_the_network_learned", lambda *_: [])
        as_in_version_2.setattr(forgetting, "_make_the_network_forget", lambda *_: None)
        fecam("forget c5")
    assert "fecam improve" in fecam("status --json").json["remains"]
    fecam("improve")
    assert fecam("status --json").json["remains"] is None
    assert "c5" not in read_checkpoint(RUN / "backbone.safetensors")[0].trained_on.classes


@pytest.mark.parametrize(
    ("seconds", "mended", "wins"), [(1.0, 2, True), (3.0, 2, False), (3.0, 20, True)]
)
def test_a_much_slower_network_must_surely_get_more_photos_right(seconds, mended, wins):
    search = Search(runner=None, variations=None, deadline=0, can_adapt=False)
    own = PhotoScores(np.full(200, 1.0), np.arange(200) < 100)
    search.present = search.best = SimpleNamespace(seconds=1.0), own
    surer = PhotoScores(np.full(200, 0.5), np.arange(200) < 100 + mended)
    assert search._wins(SimpleNamespace(seconds=seconds), surer) == wins
