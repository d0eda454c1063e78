"""`--layers`: a feature that joins several layers of one forward pass."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from numpy.testing import assert_allclose
from safetensors.torch import save_file

from fecam_cli.errors import FecamError
from fecam_cli.features.backbones import load_backbone
from fecam_cli.features.choice import Choice
from fecam_cli.features.encoder import Encoder
from fecam_cli.settings import Settings
from tests.material import stored
from tests.networks import tiny_hugging_face

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), np.uint8)


def local(name, folder):
    torch.manual_seed(0)
    options = {"img_size": 64} if "vit" in name else {}
    model = timm.create_model(name, num_classes=0, **options).eval()
    save_file(model.state_dict(), folder / "w.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": name, "global_pool": "token"}))
    return model, Choice(name, folder / "w.safetensors")


def features(choice, layers):
    settings = Settings(img_size=64, pixel_norm="none", layers=layers, device="cpu", amp=False)
    return Encoder(load_backbone(choice, settings), settings)(PIXELS)


def joined(*parts):
    return torch.cat([part / part.norm(dim=1, keepdim=True) for part in parts], 1).detach()


IMAGES = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_mambaout", "test_nfnet"])
def test_a_convolutional_network_gives_the_means_of_its_stages(tmp_path, name):
    model, choice = local(name, tmp_path)
    maps = (
        model.forward_intermediates(IMAGES, 3, intermediates_only=True)
        if name != "test_nfnet"
        else [second := model.stages[:2](model.stem(IMAGES)), model.stages[2](second)]
    )
    expected = joined(*(each.mean((2, 3)) for each in maps[:2]), model(IMAGES))
    assert_allclose(features(choice, "auto"), expected, atol=1e-4)


def test_a_transformer_gives_the_means_of_its_tokens(tmp_path):
    model, choice = local("test_vit", tmp_path)
    tokens = model._pos_embed(model.patch_embed(IMAGES))
    second, fifth = (model.blocks[:k](tokens).mean(1) for k in (2, 5))
    assert_allclose(features(choice, "2,5,last"), joined(second, fifth, model(IMAGES)), atol=1e-5)
    assert_allclose(features(choice, "5"), joined(fifth), atol=1e-5)
    assert (features(choice, "6") == features(choice, None)).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dinov2", "resnet"])
def test_a_hugging_face_model_gives_its_hidden_states(tmp_path, kind):
    model = tiny_hugging_face(kind, tmp_path)
    output = model(IMAGES, output_hidden_states=True)
    means = [s.mean(1 if s.ndim == 3 else (2, 3)) for s in output.hidden_states[2:4]]
    expected = joined(*means, output.pooler_output.flatten(1))
    assert_allclose(features(Choice(f"hf:{tmp_path}"), "auto"), expected, atol=1e-4)


def test_layers_that_give_no_single_tensor_are_refused(tmp_path):
    save_file(timm.create_model("pit_ti_224").state_dict(), tmp_path / "w.safetensors")
    with pytest.raises(FecamError, match=r"cannot read the layers.*leave out --layers"):
        load_backbone(Choice("pit_ti_224", tmp_path / "w.safetensors"), Settings(layers="auto"))


@pytest.mark.parametrize("value", ["0", "-1", "first", "auto,3", "''", "2.5"])
def test_what_is_no_list_of_layers_is_refused(fecam, value):
    assert "--layers must be auto, last, or" in fecam(f"extract --layers {value}", status=2).err


def test_a_layer_beyond_the_last_is_refused(fecam, photos, tiny):
    assert "from 1 to 4" in fecam(f"add photos {tiny} --layers 2,5", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("typed", ["[4, 2]", "'2,4'", "'4, 2, 2'", "'2 4'", "['2', '4']"])
def test_a_list_in_the_settings_file_means_what_the_flag_does(fecam, photos, tiny, typed):
    fecam(f"extract --dataset photos {tiny} --layers 2,4")
    Path("fecam-run/fecam.toml").write_text(f"layers = {typed}")
    assert "is current" in fecam("extract").err


def test_the_layers_are_recorded_and_a_change_is_no_accident(fecam, photos, tiny):
    fecam(f"run --dataset photos {tiny}")
    assert "is current" in fecam("extract --layers last").err
    assert "--layers was last, now auto" in fecam("run --layers auto", status=1).err
    result = fecam("run --layers auto --force --json").json
    assert "(layers 2,3,4)" in result["backbone"]
    assert "--layers auto" in result["commands"][0]
    assert stored("fecam-run/features/test.h5", "features").shape[1] == 48 + 192 + 96
    assert "is current" in fecam("extract").err
    assert fecam("predict photos/cat/000.png --json").json[0]["label"] == "cat"
    assert "--layers was auto, now last" in fecam("add photos --layers last", status=1).err
