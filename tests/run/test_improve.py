"""`improve`, and the adapting again that follows a `forget`."""

import shutil
import signal
from pathlib import Path

import pytest

from fecam_cli import Run, interrupts
from fecam_cli.run.improvement import recipes
from fecam_cli.run.improvement.workshop import Workshop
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
    monkeypatch.setattr(recipes, "SMALL_NETWORK", "absent")
    monkeypatch.setattr(recipes, "LARGER_NETWORK", "absent_too")
    monkeypatch.setattr(recipes, "default_size", lambda side: 32)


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
    done = fecam("improve --no-adapt --check other-day --json")
    assert "leaves out 1 photo" in done.err
    assert "32 pixels" in done.json["network"]
    Path("other-day/c0/learned.png").unlink()
    assert accuracy(fecam) == pytest.approx(done.json["after"])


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
    run, tried = Workshop.run, []

    def stopping(workshop, recipe, *arguments):
        if len(tried) == 1:
            tried.append(None)
            raise KeyboardInterrupt
        tried.append(recipe)
        return run(workshop, recipe, *arguments)

    monkeypatch.setattr(Workshop, "run", stopping)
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
    assert "network keeps what it learned" in fecam("forget later").err
    fecam("rename c1 one")
    assert "forgotten class" in fecam("status").out
    fecam("improve moved")
    assert fecam("status --json").json["remains"] is None
    assert not (RUN / "undo-history").exists()


def test_with_too_few_photos_left_the_pretrained_network_returns(fecam, taught):
    fecam(f"improve {ONLY_ADAPTERS}")
    fecam("forget c0 c1 c2 c3")
    assert not (RUN / "backbone.safetensors").exists()
    assert "adapted" not in fecam("status --json").json["network"]
    assert len(fecam("predict stripes/c4 --json").json) == 40
