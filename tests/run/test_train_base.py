import signal
from pathlib import Path

import numpy as np
import pytest

from fecam_cli import interrupts
from fecam_cli.store.checkpoint import read_checkpoint_header
from fecam_cli.training.trainer import Trainer
from tests.layouts import write_class_folders

pytestmark = pytest.mark.slow

TRAIN = "train-base --dataset photos --backbone test_resnet --epochs 3 -b 8 --no-amp"


def header(run="fecam-run"):
    return read_checkpoint_header(Path(run, "backbone.safetensors"))


def test_training_learns_the_base_classes_and_records_them(fecam, photos):
    out = fecam(f"{TRAIN} --epochs 12 --augment crop --class-order natural").out
    assert header().trained_on.classes == ["ant", "bee", "cat"]
    assert header().head_accuracy > 80
    assert "Cosine head" in out


def test_the_seed_decides_the_weights(fecam, photos):
    for run, seed in (("a", 1), ("b", 1), ("c", 2)):
        fecam(f"{TRAIN} --class-order natural --split-seed 0 --seed {seed} --run-dir {run}")
    assert header("a").weights == header("b").weights != header("c").weights


@pytest.mark.parametrize("flags", ["--augment cifar", "--augment imagenet", "--amp"])
@pytest.mark.parametrize("stop", [3, 5])
def test_a_resumed_training_ends_where_an_unbroken_one_does(
    fecam, photos, monkeypatch, flags, stop
):
    fecam(f"{TRAIN} {flags} --run-dir unbroken")
    step = Trainer._step

    def step_then_signal(trainer, *arguments):
        if trainer.steps + 1 == stop:
            patch.setattr(interrupts, "_received", signal.SIGTERM)
        return step(trainer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", step_then_signal)
        with pytest.raises(interrupts.Interrupted):
            fecam(f"{TRAIN} {flags}")
    assert "unfinished" in fecam("extract", status=1).err
    assert fecam("status --json").json["next"] == "fecam train-base"
    assert f"Resuming after {stop} steps" in fecam(f"train-base --no-amp {flags}").err
    assert header().weights == header("unbroken").weights


def test_a_loss_that_is_not_finite_stops_the_training(fecam, photos):
    assert "--lr" in fecam(f"{TRAIN} --lr 1e30", status=1).err
    assert not Path("fecam-run/backbone.safetensors").exists()


def test_a_finished_training_is_replaced_only_by_force(fecam, photos):
    fecam(TRAIN)
    assert "is current" in fecam("train-base").err
    assert "--epochs was 3, now 1" in fecam("train-base --epochs 1", status=1).err
    fecam("train-base --epochs 1 --force")
    assert (header().epochs, header().dataset) == (1, "photos")


def test_later_stages_take_their_settings_from_the_checkpoint(fecam, photos):
    fecam(f"{TRAIN} --init-cls 2 --increment 2 --seed 7")
    fecam("extract")
    fecam("fit")
    result = fecam("evaluate --json").json
    assert result["tasks"][0] == header().trained_on.classes
    assert (len(result["tasks"]), result["dataset"]) == (3, "photos")


def test_tasks_whose_later_classes_the_backbone_saw_are_refused(fecam, photos):
    fecam(f"{TRAIN} --class-order natural")
    assert "'cat'" in fecam("extract --init-cls 2", status=1).err
    assert "another split" in fecam("extract --split-seed 3", status=1).err
    fecam("extract")
    assert "'cat'" in fecam("fit --init-cls 2", status=1).err
    fecam("fit --init-cls 4")
    photos.rename("gone")  # with its images, `compare` would train a base for each seed
    assert "would leak" in fecam("compare --seeds 1,2,3 --class-order shuffled", status=1).err


def test_another_run_can_use_the_checkpoint(fecam, photos):
    fecam(f"{TRAIN} --run-dir first")
    assert (
        "trained on 3 classes"
        in fecam("run --checkpoint first/backbone.safetensors --json").json["backbone"]
    )


def test_retraining_makes_the_later_stages_stale(fecam, photos):
    fecam(TRAIN)
    first = fecam("run --json").json["identity"]
    fecam("train-base --force --epochs 1")
    assert fecam("status --json").json["stages"]["extract"]["state"] == "stale"
    assert fecam("run --json").json["identity"]["weights"] != first["weights"]


@pytest.mark.parametrize(
    ("flags", "stem"),
    [("", "small"), ("--img-size 72", "small-pool"), ("--backbone test_vit", "standard")],
)
def test_the_stem_suits_the_images(fecam, tmp_path, flags, stem):
    write_class_folders(tmp_path / "photos", "abcd", 3, size=8)
    fecam(f"train-base --dataset photos --epochs 1 --no-amp {flags}")
    fecam("extract")
    assert header().settings["stem"] == stem


def test_training_can_start_from_given_weights(fecam, photos, tiny, tiny_weights):
    from safetensors.numpy import load_file

    fecam(f"train-base --dataset photos {tiny} --epochs 1 --lr 1e-9")
    trained = load_file("fecam-run/backbone.safetensors")["backbone.conv1.0.weight"]
    np.testing.assert_allclose(trained, load_file(tiny_weights)["conv1.0.weight"], atol=1e-6)


def test_the_recorded_crops_are_those_that_the_network_gets(fecam, tmp_path, monkeypatch):
    from fecam_cli.features.architectures import Normalize

    write_class_folders(tmp_path / "photos", "abcd", 5, size=64)
    sides, forward = [], Normalize.forward
    monkeypatch.setattr(
        Normalize, "forward", lambda s, x: sides.append(x.shape[1]) or forward(s, x)
    )
    fecam(f"{TRAIN} --epochs 1 --img-size 56 --resize 64 --train-size 32 --augment crop")
    assert sides == [32, 56]
    assert (header().settings["train_size"], header().preprocessing.size) == (32, 56)


def test_tuning_pretrained_weights_starts_gently(fecam, photos, tiny, tiny_weights):
    from safetensors.numpy import load_file

    fecam(f"train-base --dataset photos {tiny} --epochs 1")
    trained, start = load_file("fecam-run/backbone.safetensors"), load_file(tiny_weights)
    assert header().head_accuracy == 100  # after one step, so the head began at the class means
    assert (trained["backbone.bn1.running_var"] == start["bn1.running_var"]).all()
    moved = trained["backbone.conv1.0.weight"] - start["conv1.0.weight"]
    assert 0 < np.linalg.norm(moved) <= 2 * header().settings["lr"]
