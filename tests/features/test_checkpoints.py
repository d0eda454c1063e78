"""Weights as other people's training tools save them."""

import argparse
import os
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
from fecam_cli.settings import Settings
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
        load(state, "test_vit")


def test_weights_for_another_input_size_are_resized_as_timm_does(load, tmp_path):
    backbone = load(network("test_vit", img_size=64).state_dict(), "test_vit", img_size=32)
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
        load({"model_state_dict": state}, "test_vit")


def test_patches_of_another_size_are_not_resampled(load):
    state = network("test_vit", img_size=32, patch_size=4).state_dict()
    with pytest.raises(FecamError, match=r"has the shape \(64, 3, 4, 4\)"):
        load(state, "test_vit", img_size=32)


def test_layers_by_other_names_are_not_taken_for_several_networks(load):
    with pytest.raises(FecamError, match="does not hold weights"):
        load(torchvision.models.mobilenet_v2().state_dict(), "mobilenetv2_100")
