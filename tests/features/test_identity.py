"""A network has one identity, and whatever claims to be it must prove that."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
from huggingface_hub import constants
from onnx import numpy_helper
from safetensors.torch import load_file, save_file

from fecam_cli.features import local_files
from fecam_cli.features.graphs import graph_name
from fecam_cli.features.probe import probe_image, summarize
from fecam_cli.features.runtime import GraphEncoder
from fecam_cli.features.seals import read_seal, with_seal
from fecam_cli.records import GOOGLE_VIT, PAPER_VIT
from fecam_cli.store.stats import StatsFile
from tests.graphs import write_convolution
from tests.material import ROOT, HubAnswerError, snapshot
from tests.networks import tiny_hugging_face

pytestmark = pytest.mark.slow

PHOTO = "photos/cat/000.png"
USES = (f"predict {PHOTO}", f"add --label new {PHOTO}", "evaluate photos", "bundle out")


def source(run="fecam-run"):
    with StatsFile(Path(run, "stats.h5")) as stats:
        return stats.header.source


def distances(fecam, flags="", photo=PHOTO):
    top = fecam(f"predict {photo} --top 6 --json {flags}").json[0]["top"]
    return {each["label"]: each["distance"] for each in top}


def is_sound(fecam, run="fecam-run"):
    stages = fecam(f"status --json --run-dir {run}").json["stages"].values()
    return {each["state"] for each in stages}.isdisjoint({"damaged", "stale"})


def assert_found_everywhere(fecam, run="fecam-run"):
    before = snapshot(run)
    for line in USES:
        fecam(f"{line} --run-dir {run}", status=1)
    assert not is_sound(fecam, run)
    assert snapshot(run) == before


def change_tensors(file, ending):
    state = {k: t * 2 if k.endswith(ending) else t.clone() for k, t in load_file(file).items()}
    save_file(state, file, {"format": "pt"})


def change_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def zero_the_middle(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    file.write_bytes(content)


@pytest.fixture
def local(tiny_weights, tmp_path):
    """The flags for a small network whose weights the test may change."""
    shutil.copy(tiny_weights, tmp_path / "own.safetensors")
    return "--backbone test_resnet --checkpoint own.safetensors --img-size 32"


def test_the_probe_is_the_same_on_every_machine():
    assert hashlib.sha256(probe_image(64).tobytes()).hexdigest()[:16] == "64c1c588e44efa40"
    assert summarize(np.arange(100.0)[None])[:4] == [144.0, -145.0, -146.0, 153.0]


# One network answers for another


@pytest.mark.parametrize("difference", ["statistics", "configuration"])
def test_runs_on_the_same_parameters_each_use_their_own_network(
    fecam, photos, graphs, monkeypatch, difference
):
    for name in "ab":
        tiny_hugging_face("resnet", name)
    if difference == "statistics":
        change_tensors("b/model.safetensors", "running_var")
    else:
        change_config("b", hidden_act="gelu")
    for name in "ab":
        fecam(f"add photos --backbone hf:{name} --run-dir run-{name}")
    assert source("run-a").network.weights == source("run-b").network.weights
    assert source("run-a").identity != source("run-b").identity
    fecam("combine run-b --run-dir run-a", status=1)

    distances(fecam, "--run-dir run-a")
    from_graph = distances(fecam, "--run-dir run-b")
    monkeypatch.setenv("FECAM_GRAPH_DIR", "off")
    assert from_graph == pytest.approx(distances(fecam, "--run-dir run-b"), rel=1e-3)


def test_one_checkpoint_under_two_architectures_is_two_networks(fecam, photos):
    save_file(timm.create_model("resnet18", zero_init_last=False).state_dict(), "w.safetensors")
    flags = "--checkpoint w.safetensors --img-size 32 --resize 32 --interpolation bicubic"
    for name in ("resnet18", "resnetblur18"):
        fecam(f"add photos --backbone {name} {flags} --run-dir {name}")
    first, second = source("resnet18").network, source("resnetblur18").network
    assert (first.tensors, first.preprocessing) == (second.tensors, second.preprocessing)
    assert graph_name(first) != graph_name(second)
    fecam("combine resnetblur18 --run-dir resnet18", status=1)


# A network changes unseen


def test_a_damaged_cached_graph_is_made_again(fecam, photos, tiny, monkeypatch):
    monkeypatch.setenv("FECAM_GRAPH_DIR", "cache")
    fecam(f"add photos {tiny}")
    expected = distances(fecam)
    (graph,) = Path("cache").glob("*.onnx")
    zero_the_middle(graph)
    assert graph.name in fecam("status").err
    assert distances(fecam) == expected
    assert read_seal(graph).graph_name == graph_name(source().network)


@pytest.mark.parametrize("damage", ["zeros", "one bit", "no seal"])
def test_a_damaged_bundle_is_refused(fecam, photos, tiny, graphs, damage):
    fecam(f"add photos {tiny}")
    expected = distances(fecam)
    fecam("bundle box")
    assert (distances(fecam, "--run-dir box"), is_sound(fecam, "box")) == (expected, True)
    (graph,) = Path("box").glob("*.onnx")
    model = onnx.load(graph)
    if damage == "zeros":
        zero_the_middle(graph)
    elif damage == "one bit":  # the lowest of a weight, which no probe can see
        content = bytearray(graph.read_bytes())
        weight = max((each.raw_data for each in model.graph.initializer), key=len)
        content[content.index(weight)] ^= 1
        graph.write_bytes(content)
    else:
        del model.metadata_props[:]
        onnx.save(model, graph)
    assert_found_everywhere(fecam, "box")


def test_a_graph_with_a_good_checksum_must_still_give_the_probe(fecam, photos, tiny, graphs):
    fecam(f"add photos {tiny}")
    distances(fecam)
    fecam("bundle box")
    (graph,) = Path("box").glob("*.onnx")
    seal, model = read_seal(graph), onnx.load(graph)
    del model.metadata_props[:]
    weight = max(model.graph.initializer, key=lambda each: len(each.raw_data))
    weight.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(weight), weight.name))
    graph.write_bytes(with_seal(model.SerializeToString(), seal))
    fecam(f"predict {PHOTO} --run-dir box", status=1)


@pytest.mark.parametrize("same_runtime", [True, False])
def test_a_cached_graph_is_probed_again_in_another_runtime(
    fecam, photos, tiny, graphs, monkeypatch, same_runtime
):
    fecam(f"add photos {tiny}")
    expected, probed, probe = distances(fecam), [], GraphEncoder.probe
    monkeypatch.setattr(GraphEncoder, "probe", lambda self: probed.append(self) or probe(self))
    if not same_runtime:
        monkeypatch.setattr("onnxruntime.__version__", "0.0")
    assert distances(fecam) == expected
    assert len(probed) == (0 if same_runtime else 1)


def test_an_overwritten_checkpoint_is_found_but_a_bundle_needs_none(fecam, photos, local, graphs):
    fecam(f"add photos {local}")
    expected = distances(fecam)
    fecam("bundle box")
    change_tensors("own.safetensors", "running_var")
    assert_found_everywhere(fecam)
    Path("own.safetensors").unlink()
    assert_found_everywhere(fecam)
    assert (distances(fecam, "--run-dir box"), is_sound(fecam, "box")) == (expected, True)


def test_a_changed_base_of_adapters_is_found(fecam, photos, local):
    fecam(f"add photos {local} --adapt")
    assert is_sound(fecam)
    change_tensors("own.safetensors", "running_var")
    assert_found_everywhere(fecam)


@pytest.mark.parametrize("how", ["", "--adapt"])
def test_a_training_from_a_file_that_has_changed_is_not_taken_for_current(
    fecam, photos, local, how
):
    line = f"train-base --dataset photos {local} --epochs 1 {how}"
    fecam(line)
    assert "is current" in fecam(line).err
    change_tensors("own.safetensors", "running_var")
    assert "own.safetensors have changed" in fecam(line, status=1).err
    fecam(f"{line} --force")
    assert "is current" in fecam(line).err


def test_a_trained_backbone_outlives_the_file_that_it_started_from(fecam, photos, local):
    fecam(f"run --dataset photos {local} --epochs 1")
    change_tensors("own.safetensors", "running_var")
    assert is_sound(fecam)
    again = "train-base --backbone test_resnet --checkpoint fecam-run/backbone.safetensors"
    again += " --epochs 1"
    fecam(f"{again} --force")
    assert "is current" in fecam(again).err


def test_damage_inside_a_trained_backbone_is_found(fecam, photos):
    fecam("train-base --dataset photos --backbone test_resnet --epochs 1")
    fecam("add photos")
    assert is_sound(fecam)
    zero_the_middle(Path("fecam-run/backbone.safetensors"))
    assert_found_everywhere(fecam)


def test_replaced_outside_data_is_found(fecam, photos):
    fecam(f"add photos {write_convolution()}")
    assert is_sound(fecam)
    graph = Path("net.onnx").read_bytes()
    write_convolution(seed=1)
    assert Path("net.onnx").read_bytes() == graph
    assert_found_everywhere(fecam)


@pytest.mark.parametrize("part", ["statistics", "configuration"])
def test_a_changed_model_folder_is_found(fecam, photos, part):
    tiny_hugging_face("resnet", "model")
    fecam("add photos --backbone hf:model")
    Path("model/README.md").write_text("A note changes no feature.")
    assert is_sound(fecam)
    if part == "statistics":
        change_tensors("model/model.safetensors", "running_var")
    else:
        change_config("model", hidden_act="gelu")
    assert_found_everywhere(fecam)


def test_new_statistics_make_the_features_and_the_fit_stale(fecam, photos):
    tiny_hugging_face("resnet", "model")
    fecam("run --dataset photos --backbone hf:model --no-amp")
    before = source().identity
    change_tensors("model/model.safetensors", "running_var")
    assert fecam("status --json").json["stages"]["extract"]["state"] == "stale"
    fecam("run --force")
    assert source().identity != before
    assert is_sound(fecam)


def test_status_checks_the_files_without_torch(fecam, photos):
    fecam(f"add photos {write_convolution()}")
    code = "import sys; from fecam_cli.cli.main import execute; execute(['status']); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)


def test_one_add_reads_the_weights_for_their_digest_once(fecam, photos, local):
    before = local_files._digest_states.cache_info().misses
    fecam(f"add photos {local}")
    fecam(f"add --label new {PHOTO} {local}")
    assert local_files._digest_states.cache_info().misses == before + 1


# Other weights than the name says


@pytest.mark.parametrize("command", ["add photos", "extract --dataset photos", "fetch"])
def test_the_papers_name_never_brings_other_weights(fecam, photos, monkeypatch, tmp_path, command):
    asked = []

    def refuse(repo_id, *_, **__):
        asked.append(repo_id)
        raise HubAnswerError(403)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("timm.models._hub.hf_hub_download", refuse)
    monkeypatch.setattr("fecam_cli.features.backbones.paper_vit.hf_hub_download", refuse)
    error = fecam(f"{command} --backbone vit_b16_in21k", status=1).err
    assert f"--backbone {GOOGLE_VIT}" in error
    assert set(asked) == {f"timm/{PAPER_VIT}"}


# Equal networks are called different


@pytest.mark.parametrize("twin", ["left frozen", "saved anew", "in 16 bits"])
def test_runs_on_the_same_function_are_combined(fecam, photos, local, twin):
    Path("more").mkdir()
    for name in ("eel", "fox"):
        shutil.move(photos / name, "more")
    fecam(f"add photos {local}")
    torch.save({"model": load_file("own.safetensors")}, "again.pth")
    flags = {
        "left frozen": "--adapt",
        "saved anew": "--checkpoint again.pth",
        "in 16 bits": "--amp",
    }
    fecam(f"add more {local} {flags[twin]} --run-dir other")
    fecam("combine other")
    assert len(fecam("status --json").json["classes"]) == 6


def test_weights_that_were_saved_anew_can_be_named(fecam, photos, local):
    fecam(f"add photos {local}")
    expected = distances(fecam)
    torch.save(load_file("own.safetensors"), "again.pth")
    change_tensors("own.safetensors", "running_var")
    assert distances(fecam, "--checkpoint again.pth") == expected
    fecam(f"predict {PHOTO} --checkpoint own.safetensors", status=1)


# A place is recorded as typed


@pytest.mark.parametrize("typed", ["model", "./model/", "~/model"])
def test_a_model_folder_is_found_from_any_directory(fecam, photos, tmp_path, monkeypatch, typed):
    monkeypatch.setenv("HOME", str(tmp_path))
    tiny_hugging_face("resnet", "model")
    fecam(f"add photos --backbone hf:{typed}")
    fecam(f"add --label new {PHOTO} --backbone hf:model")
    expected = distances(fecam)
    monkeypatch.chdir(photos)
    assert distances(fecam, "--run-dir ../fecam-run", "cat/000.png") == expected


def test_a_model_folder_may_move_with_its_run_or_be_named(fecam, photos):
    tiny_hugging_face("resnet", "first/model")
    fecam("add photos --backbone hf:first/model --run-dir first")
    expected = distances(fecam, "--run-dir first")
    shutil.move("first", "second")
    assert distances(fecam, "--run-dir second") == expected
    shutil.move("second/model", "apart")
    fecam(f"predict {PHOTO} --run-dir second", status=1)
    assert distances(fecam, "--run-dir second --checkpoint apart") == expected
    fecam("add photos --backbone hf:./nowhere", status=2)


# The hub's revision is not recorded

FIRST, SECOND = "1" * 40, "2" * 40


class Hub:
    """A hub with one repository, which fills a cache as the real client does."""

    def __init__(self, root, monkeypatch):
        self.commits, self.main, self.cache = root / "commits", FIRST, root / "hub-cache"
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(self.cache))

    def snapshot(self, repository, revision):
        commit = revision or self.main
        if not (self.commits / commit).exists():
            raise HubAnswerError(404)
        folder = self.cache / f"models--{repository.replace('/', '--')}"
        shutil.copytree(self.commits / commit, folder / "snapshots" / commit, dirs_exist_ok=True)
        if revision is None:
            (folder / "refs").mkdir(exist_ok=True)
            (folder / "refs/main").write_text(commit)
        return folder / "snapshots" / commit

    def publish(self, changed):
        """Make a new commit the newest, and leave the user on a machine with an empty cache."""
        shutil.copytree(self.commits / FIRST, self.commits / SECOND)
        if changed:
            change_tensors(self.commits / SECOND / "model.safetensors", "running_var")
        self.main = SECOND
        shutil.rmtree(self.cache)


@pytest.fixture(params=["timm", "transformers"])
def hub(request, tmp_path, monkeypatch, tiny_weights):
    hub = Hub(tmp_path, monkeypatch)
    if request.param == "timm":
        (hub.commits / FIRST).mkdir(parents=True)
        shutil.copy(tiny_weights, hub.commits / FIRST / "model.safetensors")
        hub.flags = "--backbone test_resnet --img-size 32"
        hub.copy = f"{hub.flags} --checkpoint {tiny_weights}"

        def download(repo_id, filename, revision=None, **_):
            return str(hub.snapshot(repo_id, revision) / filename)

        monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
        return hub

    import transformers

    tiny_hugging_face("resnet", hub.commits / FIRST)
    hub.flags, hub.copy = "--backbone hf:someone/tiny", f"--backbone hf:{hub.commits / FIRST}"
    for auto in (transformers.AutoModel, transformers.AutoImageProcessor):

        def from_pretrained(name, revision=None, real=auto.from_pretrained, **options):
            return real(name if Path(name).is_dir() else hub.snapshot(name, revision), **options)

        monkeypatch.setattr(auto, "from_pretrained", from_pretrained)
    return hub


def test_a_run_keeps_its_revision_when_the_hub_moves_on(fecam, photos, hub):
    fecam(f"run --dataset photos {hub.flags} --no-amp")
    expected, identity = distances(fecam), source().identity
    assert source().network.revision == FIRST
    hub.publish(changed=True)
    fecam("fetch")
    assert [each.name for each in hub.cache.glob("*/snapshots/*")] == [FIRST]
    assert distances(fecam) == expected
    shutil.rmtree("fecam-run/features")
    fecam("run")
    assert source().identity == identity
    fecam(f"add photos {hub.flags} --run-dir new")
    assert source("new").network.revision == SECOND
    fecam("combine new", status=1)


@pytest.mark.parametrize("changed", [False, True])
def test_the_newest_revision_serves_for_a_lost_one_only_if_it_is_equal(fecam, photos, hub, changed):
    fecam(f"add photos {hub.flags}")
    expected = distances(fecam)
    hub.publish(changed)
    shutil.rmtree(hub.commits / FIRST)
    if changed:
        assert FIRST in fecam(f"predict {PHOTO}", status=1).err
    else:
        assert distances(fecam) == expected


def test_a_model_from_the_hub_and_its_local_copy_are_one_network(fecam, photos, hub):
    fecam(f"add photos {hub.flags}")
    fecam(f"add --label new {PHOTO} {hub.copy} --run-dir copy")
    fecam("combine copy")
    assert "new" in fecam("status --json").json["classes"]


# What earlier releases stored


@pytest.mark.parametrize(
    ("archive", "run", "identity", "graph", "weights"),
    [
        (
            "networks-0.2.0",
            "folder",
            "c00fa82738890516",
            "network-886c3f70d88da6b7.onnx",
            "25bac6ac4db35d47",
        ),
        (
            "v1",
            "fecam-run",
            "66836bd6dfbc7ada",
            "network-a0cd8321a8397fca.onnx",
            "1a3d638f318babe6",
        ),
        (
            "v2",
            "fecam-run",
            "f3bd6f9c46d81c61",
            "network-48a236496b0fbdf7.onnx",
            "7a802d16f34d3fda",
        ),
        (
            "v2-adapted",
            "fecam-run",
            "4d1945079aa5c0a0",
            "network-b5ace151e6c5ee11.onnx",
            "e018e373d0619f18",
        ),
    ],
)
def test_the_digests_of_stored_runs_are_frozen(fecam, archive, run, identity, graph, weights):
    shutil.unpack_archive(ROOT / f"tests/formats/{archive}.zip", ".")
    stored = source(run)
    assert (stored.identity, graph_name(stored.network)) == (identity, graph)
    photo = next(Path().rglob("*.png"))
    fecam(f"add --label new {photo} --run-dir {run}")  # which loads the weights, and checks them
    now = source(run)
    assert (stored.network.probe, len(now.network.probe) > 0) == (None, True)
    assert (now.identity, graph_name(now.network), now.network.weights) == (
        identity,
        graph,
        weights,
    )
    assert now.network.is_same_as(stored.network)


@pytest.fixture
def old(fecam):
    """A run of 0.2.0 on `hf:model`, its bundle, and the distances that they gave."""
    shutil.unpack_archive(ROOT / "tests/formats/networks-0.2.0.zip", ".")
    return pytest.approx(json.loads(Path("expected.json").read_text()), rel=1e-3)


def test_an_old_bundle_goes_on_and_gains_a_probe(fecam, old):
    shutil.rmtree("model")
    assert (distances(fecam, "--run-dir box"), is_sound(fecam, "box")) == (old, True)
    fecam("add --label ant photos/bee/000.png --run-dir box")
    fecam("bundle second --run-dir box")
    assert distances(fecam, "--run-dir second") == distances(fecam, "--run-dir box")
    (graph,) = Path("box").glob("*.onnx")
    model = onnx.load(graph)
    weight = max(model.graph.initializer, key=lambda each: len(each.raw_data))
    weight.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(weight), weight.name))
    onnx.save(model, graph)
    assert_found_everywhere(fecam, "box")


def test_a_graph_that_an_old_release_cached_is_not_used(fecam, old, monkeypatch):
    monkeypatch.setenv("FECAM_GRAPH_DIR", "cache")
    (graph,) = Path("box").glob("*.onnx")
    Path("cache").mkdir()
    zero_the_middle(Path(shutil.copy(graph, "cache")))
    assert distances(fecam, "--run-dir folder") == old


def test_an_old_run_on_a_relative_folder_goes_on_and_learns_its_place(fecam, old, monkeypatch):
    fecam("add photos --backbone hf:model --run-dir new")
    assert source("new").network.is_same_as(source("folder").network)
    fecam("add --label ant photos/bee/000.png --backbone hf:model --run-dir folder")
    expected = distances(fecam, "--run-dir folder")
    monkeypatch.chdir("photos")
    assert distances(fecam, "--run-dir ../folder", "cat/000.png") == expected
