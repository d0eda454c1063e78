"""`--adapt`: adapters that are trained on the base task, and kept only if they help."""

import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from fecam_cli import interrupts
from fecam_cli.features import adapters
from fecam_cli.store.checkpoint import read_checkpoint, read_checkpoint_header
from fecam_cli.training.adaptation import weakened
from fecam_cli.training.probing import Probe
from fecam_cli.training.trainer import Trainer
from tests.layouts import write_class_folders
from tests.material import distances, snapshot
from tests.networks import tiny_hugging_face

pytestmark = pytest.mark.slow

CHECKPOINT = Path("fecam-run/backbone.safetensors")
TASKS = "--dataset stripes --init-cls 4 --class-order natural"


@pytest.fixture
def scores(monkeypatch):
    """The validation accuracies that are found in turn: frozen, adapted, frozen and so on."""
    found = [50.0, 90.0] * 5
    monkeypatch.setattr(Probe, "accuracy", lambda *_: found.pop(0))
    return found


def header(run="fecam-run"):
    return read_checkpoint_header(Path(run, CHECKPOINT.name))


def nearest(fecam, flags=""):
    top = fecam(f"predict stripes/c0/000.png --top 6 --json {flags}").json[0]["top"]
    return {each["label"]: each["distance"] for each in top}


def test_adapters_help_later_classes_too_and_are_all_that_is_stored(fecam, stripes, tiny):
    flags = f"{TASKS} {tiny} --method fecam-pooled --json"
    frozen = fecam(f"run {flags} --run-dir frozen").json
    adapted = fecam(f"run {flags} --adapt")
    assert adapted.json["last_accuracy"] > frozen["last_accuracy"] + 10
    assert "Keeping the adapted network" in adapted.err
    assert "adapted on 4 classes" in adapted.json["backbone"]

    saved, tensors = read_checkpoint(CHECKPOINT)
    assert {name.rpartition(".")[2] for name in tensors} == {"up", "down", "scale", "directions"}
    assert saved.base.weights == frozen["identity"]["weights"]
    assert "% adapted" in fecam("train-base").out
    assert fecam("status --json").json["next"] is None


def test_merged_weights_give_the_features_that_were_trained(tmp_path):
    images, network = torch.rand(2, 3, 32, 32), tiny_hugging_face("resnet", tmp_path)
    network.register_forward_hook(lambda _, __, output: output.pooler_output)
    network.unused = torch.nn.Linear(2, 2)
    before = network(images).detach()
    adapted = adapters.Adapted(network, images)
    assert not any("unused" in name for name in adapted.layer_keys | adapted.weight_keys)
    assert torch.equal(adapted(images), before)

    for update in adapted.adapters.values():
        torch.nn.init.normal_(update.up, std=0.01)
    trained = adapted(images).detach()
    assert adapters.merge(network, adapted.adapters.state_dict())
    assert_allclose(network(images), trained, atol=1e-6)
    assert not torch.allclose(trained, before, atol=1e-3)
    assert not adapters.merge(network, adapted.adapters.state_dict())  # now other weights


@pytest.mark.parametrize("kind", ["timm", "dinov2", "resnet"])
def test_all_three_options_reach_predict_and_export(fecam, stripes, tiny, scores, kind):
    if kind != "timm":
        tiny_hugging_face(kind, "model")
    network = tiny if kind == "timm" else "--backbone hf:model"
    fecam(f"add stripes {network} --adapt --epochs 1 --layers auto --rank 3")
    fecam(f"add stripes {network} --layers auto --rank 3 --run-dir frozen")
    expected = nearest(fecam)
    assert expected != pytest.approx(nearest(fecam, "--run-dir frozen"), rel=1e-3)

    fecam("export model.onnx")
    image = np.float32(Image.open(stripes / "c0/000.png")).transpose(2, 0, 1)[None] / 255
    (found,) = onnxruntime.InferenceSession("model.onnx").run(["distances"], {"images": image})
    assert_allclose(found[0], [expected[name] for name in sorted(expected)], rtol=2e-3)


@pytest.mark.parametrize("command", [f"train-base {TASKS}", "add stripes"])
def test_a_resumed_adaptation_ends_where_an_unbroken_one_does(
    fecam, stripes, tiny, scores, monkeypatch, command
):
    line, step = f"{command} {tiny} --adapt --epochs 2", Trainer._step
    fecam(f"{line} --run-dir unbroken")

    def step_then_signal(trainer, *arguments):
        if trainer.steps == 3:
            patch.setattr(interrupts, "_received", signal.SIGTERM)
        return step(trainer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", step_then_signal)
        with pytest.raises(interrupts.Interrupted):
            fecam(line)
    scores[:] = [50.0, 90.0]
    advice = "fecam train-base" if "train-base" in command else "the same `add --adapt`"
    assert advice in fecam("status").out
    assert fecam("status --json").json["stages"]["train-base"]["state"] == "unfinished"
    assert "Resuming after 4 steps" in fecam(line).err
    assert header().weights == header("unbroken").weights


@pytest.mark.parametrize("command", [f"train-base {TASKS}", "add stripes"])
def test_two_processes_adapt_together(fecam, stripes, tiny, command):
    torchrun = f"-m torch.distributed.run --standalone --nproc-per-node 2 -m fecam_cli {command}"
    line = [sys.executable, *shlex.split(f"{torchrun} {tiny} --adapt --device cpu")]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Keeping the adapted network") == 1
    assert header().validation.adapted > header().validation.frozen


@pytest.mark.parametrize(
    ("found", "reason"), [([60, 60], "gave no gain"), ([100], "no gain to show")]
)
def test_without_a_gain_the_features_are_the_frozen_ones(
    fecam, stripes, tiny, scores, found, reason
):
    scores[:] = found
    fecam(f"run {TASKS} {tiny} --run-dir frozen")
    assert reason in fecam(f"run {TASKS} {tiny} --adapt --epochs 1").err
    assert (distances(fecam) == distances(fecam, "--run-dir frozen")).all()
    assert read_checkpoint(CHECKPOINT)[1] == {}
    assert "left frozen" in fecam("status").out
    fecam("fit --force --init-cls 2")  # nothing can leak


@pytest.mark.parametrize(
    ("task", "strength"), [((5, 5000), 0.7), ((50, 250), 0.7), ((20, 1000), 1), ((100, 5000), 1)]
)
def test_few_classes_or_images_weaken_the_updates(task, strength):
    tensors = weakened({"key.scale": np.array(2, np.float32), "key.up": np.ones(3)}, *task)
    assert (tensors["key.scale"], *tensors["key.up"]) == pytest.approx([2 * strength, 1, 1, 1])


@pytest.mark.parametrize(
    ("names", "count", "reason"),
    [("abc", 5, "15 images are too few"), ("a", 120, "one class"), (range(101), 1, "to spare")],
)
def test_too_little_to_learn_from_leaves_the_network_frozen(fecam, tiny, names, count, reason):
    write_class_folders(Path("photos"), map(str, names), count)
    assert reason in fecam(f"add photos {tiny} --adapt").err
    assert header().steps == 0
    assert "stays frozen" in fecam(f"add photos {tiny} --adapt").err
    assert "trained on" not in fecam(f"forget {names[0]}").err


def test_adapters_see_nothing_but_the_base_tasks_training_images(fecam, stripes, tiny):
    Path("data").mkdir()
    for split in ("train", "val", "test"):
        shutil.copytree(stripes, f"data/{split}")
    flags = f"{tiny} --adapt --epochs 1 --dataset data --init-cls 4 --class-order natural"
    fecam(f"train-base {flags} --run-dir whole")
    for path in [*Path("data/test").rglob("*.png"), *Path("data").glob("*/c[45]/*.png")]:
        path.write_bytes(b"no image")
    assert "on 160 images" in fecam(f"train-base {flags}").err
    assert (header().weights, header().validation.images) == (header("whole").weights, 160)


def test_tasks_that_bring_adapted_classes_later_are_refused(fecam, stripes, tiny, scores):
    fecam(f"run {TASKS} {tiny} --adapt --epochs 1")
    assert "leak" in fecam("fit --force --init-cls 2", status=1).err


def test_the_stages_follow_the_checkpoint_and_layers_need_no_new_one(fecam, stripes, tiny, scores):
    fecam(f"train-base {TASKS} {tiny} --adapt --epochs 1 --layers auto")
    weights = header().weights
    assert "adapted on 4 classes (layers 2,3,4)" in fecam(f"extract {tiny}").err
    assert "is current" in fecam("extract").err
    result = fecam("run --force --layers last --json").json
    assert (result["backbone"], header().weights) == ("test_resnet adapted on 4 classes", weights)
    assert "adapted" not in fecam("run --force --no-adapt --json").json["backbone"]
    assert "adapted" not in fecam("run --json").json["backbone"]
    assert fecam("run --force --adapt --json").json["identity"]["weights"] == weights


def test_a_results_commands_repeat_it(fecam, stripes, tiny, scores):
    flags = "--adapt --epochs 1 --layers auto --method fecam-pooled --rank 3"
    commands = fecam(f"run {TASKS} {tiny} {flags} --json").json["commands"]
    for line in commands[:-1]:
        fecam(
            f"{line.removeprefix('fecam')} --run-dir again" + " --no-amp" * ("train-base" in line)
        )
    assert (distances(fecam) == distances(fecam, "--run-dir again")).all()


def test_a_bundle_of_an_adapted_run_needs_no_checkpoint(fecam, stripes, tiny, scores):
    fecam(f"add {stripes} {tiny} --adapt --epochs 1")
    fecam("bundle box")
    shutil.rmtree("fecam-run")
    assert "Everything is current" in fecam("status --run-dir box").out


def test_only_the_first_add_adapts_and_undo_takes_that_back(fecam, stripes, tiny, scores):
    (stripes / "c5").rename("later")
    fecam(f"add stripes {tiny} --adapt --epochs 1")
    weights = header().weights
    for flags in ("", tiny, f"{tiny} --adapt"):
        fecam(f"add --label c5 later {flags}")
    assert "adapted already" in fecam("add stripes --adapt --epochs 2", status=1).err
    assert (header().weights, len(nearest(fecam))) == (weights, 6)

    fecam("undo")
    fecam("undo")
    assert not [path for path in snapshot("fecam-run") if "undo-history" not in path]
    fecam(f"add stripes {tiny}")
    assert "`fecam improve`" in fecam("add --label c5 later --adapt", status=2).err
    assert "nothing is trained" in fecam("add --label c5 later --epochs 2", status=2).err


def test_other_or_missing_pretrained_weights_are_noticed(fecam, stripes, tiny_weights, scores):
    shutil.copy(tiny_weights, "w.safetensors")
    network = "--backbone test_resnet --checkpoint w.safetensors --img-size 32"
    fecam(f"add stripes {network} --adapt --epochs 1")
    before = nearest(fecam)
    Path("w.safetensors").rename("kept")
    assert "put that file back" in fecam("predict stripes", status=1).err
    assert "damaged" not in fecam(f"predict stripes --checkpoint {tiny_weights}", status=1).err
    Path("kept").rename("fecam-run/w.safetensors")
    assert nearest(fecam) == before

    tiny_hugging_face("resnet", "model")
    fecam("add stripes --backbone hf:model --adapt --epochs 1 --run-dir hf")
    tiny_hugging_face("resnet", "model", seed=1)
    assert "have changed" in fecam("predict stripes --run-dir hf", status=1).err


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--adapt --backbone net.onnx", "leave out --adapt"),
        ("--adapt --backbone resnet18 --no-pretrained", "leave out --no-pretrained"),
        ("--adapt --backbone trained", "name a pretrained --backbone"),
        ("--adapt --backbone resnet18 --checkpoint nowhere.pt", "check the path"),
        ("--backbone hf:facebook/dinov2-small", "add --adapt"),
    ],
)
def test_what_cannot_be_adapted_is_refused(fecam, photos, flags, remedy):
    assert remedy in fecam(f"train-base --dataset photos {flags}", status=2).err


def test_a_frozen_run_is_adapted_on_its_own_network_and_keeps_its_layers(
    fecam, stripes, tiny, scores
):
    frozen = fecam(f"run {TASKS} {tiny} --layers auto --json").json
    assert "--force" in fecam("run --adapt --epochs 1", status=1).err
    assert not CHECKPOINT.exists()
    for _ in range(2):
        adapted = fecam("run --adapt --epochs 1 --force --json").json["backbone"]
        assert adapted == "test_resnet adapted on 4 classes (layers 2,3,4)"
        assert fecam("run --no-adapt --force --json").json["steps"] == frozen["steps"]
    assert "is current" in fecam("extract --layers 2,3,4").err
    assert "`fecam extract`" in fecam("train-base --layers 1,4", status=2).err


def test_no_adapt_sets_aside_the_training_lines_of_the_settings_file(fecam, stripes, tiny, scores):
    fecam(f"init {TASKS} {tiny} --adapt --epochs 1")
    fecam("run")
    assert "trained" not in fecam("run --no-adapt --force --json").json["backbone"]
    assert header().adapts


def test_what_is_wrong_is_found_before_the_training(fecam, stripes, tiny):
    assert "from 1 to 4" in fecam(f"add stripes {tiny} --adapt --layers 9", status=2).err
    for path in (stripes / "c1").glob("00*.png"):
        content = path.read_bytes()
        path.write_bytes(b"no image")
        notes = fecam(f"add stripes {tiny} --adapt", status=1).err
        assert "--skip-broken" in notes
        assert "Adapting" not in notes
        assert "digits" not in notes
        path.write_bytes(content)


def test_adapters_can_be_adapted_again_but_not_tuned(fecam, stripes, tiny, scores):
    fecam(f"add stripes {tiny} --adapt --epochs 1 --run-dir first")
    start = "--checkpoint first/backbone.safetensors --epochs 1"
    assert "only adapters" in fecam(f"train-base {TASKS} {start}", status=2).err
    assert "Adapting test_resnet" in fecam(f"add stripes {start} --adapt").err
    assert nearest(fecam) != nearest(fecam, "--run-dir first")
