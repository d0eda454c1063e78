"""Weights as other people's training tools save them."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from numpy.testing import assert_allclose
from torch import nn

from fecam_cli.errors import FecamError
from fecam_cli.features.architectures import exact_name
from fecam_cli.features.backbones import load_backbone
from fecam_cli.features.choice import Choice
from fecam_cli.features.loading import Places, reload_backbone
from fecam_cli.settings import Settings
from fecam_cli.store.stats import StatsFile
from tests.material import pycil_resnet, stored, under


def network(name="test_resnet", seed=0, **options):
    torch.manual_seed(seed)
    model = timm.create_model(name, **options).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, 0.02, 0.1)
    return model


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(contents, name="test_resnet", **settings):
        torch.save(contents, tmp_path / "0.pkl")
        return load_backbone(Choice(name, tmp_path / "0.pkl"), Settings(**settings))

    return saved_and_loaded


@torch.no_grad()
def assert_same_features(backbone, model, size=32):
    images = torch.randn(2, 3, size, size)
    expected = model.forward_head(model.forward_features(images), pre_logits=True)
    assert_allclose(backbone.module.eval()(images), expected, rtol=1e-4, atol=1e-6)


WRAPPINGS = {
    "bare": lambda state: state,
    "PyCIL": lambda state: {
        "tasks": 0,
        "model_state_dict": under("convnet.", state) | {"fc.weight": torch.ones(5, 96)},
    },
    "DDP": lambda state: {"state_dict": under("module.", state), "best": np.float64(0.5)},
    "torch.compile in DDP": lambda state: under("module._orig_mod.", state),
    "Lightning": lambda state: {
        "state_dict": under("model._orig_mod.", state) | {"criterion.weight": torch.ones(3)},
        "hyper_parameters": {"lr": 0.1, "data": Path("data")},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
    },
    "DINO": lambda state: {
        "teacher": under("backbone.", state) | {"head.mlp.0.weight": torch.ones(2)},
        "args": argparse.Namespace(arch="resnet"),
    },
    "the same network twice": lambda state: {"model": state, "ema": under("module.", state)},
    "a tuple": lambda state: (state, 7),
}


@pytest.mark.parametrize("tool", WRAPPINGS)
def test_a_wrapped_state_dict_gives_the_features_of_the_bare_one(load, tool):
    model = network()
    assert_same_features(load(WRAPPINGS[tool](model.state_dict())), model)


def test_a_pickled_module_is_read_as_its_weights(load):
    assert_same_features(load(model := network()), model)


def test_a_file_in_torchs_older_format_is_read(tmp_path):
    model = network()
    torch.save(model.state_dict(), tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    backbone = load_backbone(Choice("test_resnet", tmp_path / "old.pth"), Settings())
    assert_same_features(backbone, model)


def test_nothing_in_a_checkpoint_is_run(load, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model = network()
    assert_same_features(load({"model": model.state_dict(), "extra": Payload()}), model)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("size", "pool"), [(32, False), (84, True)])
def test_pycils_small_stem_gives_the_features_of_its_own_network(load, size, pool):
    model, checkpoint = pycil_resnet(pool)
    backbone = load(checkpoint, "resnet18", img_size=size if pool else None)
    assert backbone.network.preprocessing.size == size
    images = torch.randn(2, 3, size, size)
    with torch.no_grad():
        assert_allclose(backbone.module.eval()(images), model(images), rtol=1e-4, atol=1e-6)


def test_the_user_chooses_among_networks_and_the_run_keeps_the_choice(fecam, photos):
    student, teacher = (network(seed=seed).state_dict() for seed in (1, 2))
    both = {"student": under("module.backbone.", student), "teacher": under("backbone.", teacher)}
    torch.save(both, "dino.pth")
    torch.save(teacher, "bare.pth")
    line = "run --dataset photos --backbone test_resnet --img-size 32 --no-amp --checkpoint"
    error = fecam(f"{line} dino.pth", status=2).err
    assert "'student.backbone', 'teacher.backbone'" in error
    assert "--checkpoint-key" in error
    fecam(f"{line} dino.pth --checkpoint-key teacher")
    fecam(f"{line} bare.pth --run-dir bare")
    ours, theirs = (stored(f"{run}/features/test.h5", "features") for run in ("fecam-run", "bare"))
    assert_allclose(ours, theirs)
    assert (
        fecam("predict photos/ant --json").json
        == fecam("predict photos/ant --json --run-dir bare").json
    )
    assert "--force" in fecam("extract --checkpoint-key student", status=1).err


def test_a_deeper_network_is_refused_with_its_unused_layers(load):
    with pytest.raises(FecamError, match=r"layers that resnet18\S* lacks \('layer1.2.conv1'"):
        load(timm.create_model("resnet34").state_dict(), "resnet18")


@pytest.mark.parametrize(
    "extra", ["blocks.0.adaptmlp.down_proj.weight", "blocks.1.attn.qkv.lora_A", "prompt", "gamma"]
)
def test_adapters_are_not_dropped(load, extra):
    state = network("test_vit").state_dict() | {extra: torch.ones(4, 64)}
    with pytest.raises(FecamError, match=extra.rpartition(".")[0] or extra):
        load(state, "test_vit", pooling="token")


def test_weights_for_another_input_size_are_resized_as_timm_does(load, tmp_path):
    state = network("test_vit", img_size=64).state_dict()
    backbone = load(state, "test_vit", img_size=32, pooling="token")
    overlay = {"file": str(tmp_path / "0.pkl")}
    theirs = timm.create_model("test_vit", True, pretrained_cfg_overlay=overlay, img_size=32)
    assert_same_features(backbone, theirs.eval())


def test_a_name_from_a_paper_is_timms_alias():
    assert exact_name("vit_base_patch16_224_in21k") == "vit_base_patch16_224.augreg_in21k"


def test_our_own_checkpoint_of_the_papers_vit_loads(fecam, photos, monkeypatch):
    create = timm.create_model
    small = {"pretrained": False, "depth": 1, "embed_dim": 24}
    monkeypatch.setattr(timm, "create_model", lambda name, **more: create(name, **more | small))
    fecam("train-base --dataset photos --backbone vit_b16_in21k --img-size 32 --epochs 1 -b 8")
    assert "of width 24" in fecam("extract").err


@pytest.mark.parametrize("extra", ["backbone.prompt.e_p_0", "adapter_list.0.down_proj.weight"])
def test_adapters_beside_the_network_are_not_dropped(load, extra):
    state = under("backbone.feat.", network("test_vit").state_dict()) | {extra: torch.ones(4)}
    with pytest.raises(FecamError, match=extra.rpartition(".")[0]):
        load({"model_state_dict": state}, "test_vit", pooling="token")


def test_patches_of_another_size_are_not_resampled(load):
    state = network("test_vit", img_size=32, patch_size=4).state_dict()
    with pytest.raises(FecamError, match=r"has the shape \(64, 3, 4, 4\)"):
        load(state, "test_vit", img_size=32, pooling="token")


def test_layers_by_other_names_are_not_taken_for_several_networks(load):
    with pytest.raises(FecamError, match="does not hold weights"):
        load(torchvision.models.mobilenet_v3_small().state_dict(), "tf_mobilenetv3_small_100")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("mobilenet_v2", "mobilenetv2_100"), ("mobilenet_v3_small", "mobilenetv3_small_100")],
)
@torch.no_grad()
def test_torchvisions_mobilenets_give_their_own_features(load, theirs, ours):
    torch.manual_seed(0)
    model, images = torchvision.models.get_model(theirs, num_classes=3), torch.randn(4, 3, 64, 64)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    model(images)  # which gives it statistics that keep the signal alive
    state = dict(sorted(model.state_dict().items()))  # as safetensors orders them
    backbone = load({"model": under("module.", state)}, ours, img_size=64)
    model.classifier[-1] = nn.Identity()
    assert_allclose(backbone.module.eval()(images), model.eval()(images), atol=1e-3)


def test_a_network_beside_its_average_is_asked_for_unless_the_run_has_the_file(load, tmp_path):
    model = network()
    both = {"state_dict": model.state_dict(), "state_dict_ema": network(seed=1).state_dict()}
    with pytest.raises(FecamError, match=r"'state_dict_ema'.*--checkpoint-key"):
        load(both)
    choice = Choice("test_resnet", tmp_path / "0.pkl")
    stored_without_key = replace(load(both, checkpoint_key="state_dict").network, key=None)
    assert_same_features(load_backbone(choice.following(stored_without_key), Settings()), model)


def test_a_vit_gets_images_of_the_size_that_it_was_trained_on(load):
    model = network("test_vit", img_size=48)
    backbone = load(model.state_dict(), "test_vit", pooling="token")
    assert backbone.network.preprocessing.size == 48
    assert_same_features(backbone, model, 48)


MEAN_AFTER_NORM = {"global_pool": "avg", "fc_norm": False}
TELLING = {
    "a fine-tuned MAE": ({"global_pool": "avg"}, lambda m: {"model": m.state_dict()}),
    "no class token": (MEAN_AFTER_NORM | {"class_token": False}, lambda m: m.state_dict()),
    "a pickled module": (MEAN_AFTER_NORM, lambda m: m),
    "timm's flag": (MEAN_AFTER_NORM, lambda m: (m.state_dict(), argparse.Namespace(gp="avg"))),
    "timm's default": ({}, lambda m: {"model": m.state_dict(), "args": {"gp": None}}),
    "MAE's flag": ({}, lambda m: {"model": m.state_dict(), "args": {"global_pool": False}}),
    "DINO": ({}, lambda m: {"teacher": m.state_dict()}),
}


@pytest.mark.parametrize("sign", TELLING)
def test_a_vit_is_pooled_as_its_file_tells(load, sign):
    options, saved = TELLING[sign]
    model = network("test_vit", img_size=32, **options)
    assert_same_features(load(saved(model), "test_vit", img_size=32), model)


def test_the_pooling_is_asked_for_where_the_file_cannot_tell_and_the_run_keeps_it(fecam, photos):
    model = network("test_vit", img_size=32, **MEAN_AFTER_NORM)
    torch.save(model.state_dict(), "vit.pth")
    flags = "--dataset photos --backbone test_vit --checkpoint vit.pth --img-size 32 --no-amp"
    assert "--pooling mean" in fecam(f"extract {flags}", status=2).err
    for command, folder in (("run", "frozen"), ("run --epochs 1 --lr 1e-12", "tuned")):
        fecam(f"{command} {flags} --pooling mean --run-dir {folder}")
        with StatsFile(Path(folder, "stats.h5")) as stats:
            recorded = stats.header.source.network
        assert_same_features(reload_backbone(recorded, Places(Path(folder))), model)
    assert "was mean, now token" in fecam("extract --pooling token --run-dir frozen", status=1).err


def test_a_run_that_took_the_class_token_unasked_goes_on_with_it(load, tmp_path):
    model = network("test_vit", img_size=32)
    earlier = load(model.state_dict(), "test_vit", img_size=32, pooling="token").network
    assert earlier.pooling is None  # as a run of 0.2.0 records it
    choice = Choice("test_vit", tmp_path / "0.pkl").following(earlier)
    assert_same_features(load_backbone(choice, Settings(img_size=32)), model)


def test_pooling_is_refused_for_a_network_that_has_no_tokens(load):
    with pytest.raises(FecamError, match="--pooling is for a ViT"):
        load(network().state_dict(), pooling="mean")
