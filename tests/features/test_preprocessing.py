"""A backbone gets the pixels that its own pipeline would give it, or is refused."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image

from fecam_cli.data.images import prepare
from fecam_cli.errors import FecamError
from fecam_cli.features import architectures
from fecam_cli.features.backbones import load_backbone
from fecam_cli.features.choice import Choice
from fecam_cli.features.encoder import Encoder
from fecam_cli.settings import Settings

VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
CONVNEXT = {"hidden_sizes": [8] * 4, "depths": [1] * 4}


def mobilevit(side):
    sizes = {"hidden_sizes": [16] * 3, "neck_hidden_sizes": [8] * 7, "initializer_range": 0.3}
    return hf.MobileViTConfig(**sizes), hf.MobileViTImageProcessor(size={"shortest_edge": side})


def convnext(side):
    processor = hf.ConvNextImageProcessor(size={"shortest_edge": side})
    return hf.ConvNextConfig(**CONVNEXT), processor


# Each model's configuration and processor, and the features that its authors take.
MODELS = {
    "MobileViT": (lambda: mobilevit(288), lambda out: out.pooler_output),
    "MobileViT, padded": (lambda: mobilevit(224), lambda out: out.pooler_output),
    "ConvNeXt at 224": (lambda: convnext(224), lambda out: out.pooler_output),
    "ConvNeXt at 384": (lambda: convnext(384), lambda out: out.pooler_output),
    "ViT-MAE": (
        lambda: (hf.ViTMAEConfig(**VIT, initializer_range=0.3), hf.ViTImageProcessor()),
        lambda out: out.last_hidden_state[:, 0],
    ),
    "I-JEPA": (
        lambda: (hf.IJepaConfig(**VIT), hf.ViTImageProcessor()),
        lambda out: out.last_hidden_state.mean(1),
    ),
}


def photo():
    coarse = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8) // np.uint8([1, 2, 8])
    return Image.fromarray(coarse).resize((600, 400), Image.Resampling.BICUBIC)


def saved(folder, config, processor):
    torch.manual_seed(0)
    hf.AutoModel.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return Choice(f"hf:{folder}")


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_hugging_face_model_gives_its_own_features_every_time(tmp_path, name):
    make, features = MODELS[name]
    config, processor = make()
    backbone = load_backbone(saved(tmp_path, config, processor), Settings())
    encoder = Encoder(backbone, Settings(device="cpu", amp=False))
    pixels = prepare(np.asarray(photo()), backbone.network.preprocessing)[None]
    model = hf.AutoModel.from_pretrained(tmp_path).eval()
    model.config.mask_ratio = 0.0
    theirs = features(model(**processor(photo(), return_tensors="pt"))).detach().numpy()
    assert np.linalg.norm(encoder(pixels) - theirs) < 0.02 * np.linalg.norm(theirs)
    assert (encoder(pixels) == encoder(pixels)).all()


@pytest.mark.slow
def test_a_processor_that_cannot_be_matched_is_refused(tmp_path):
    processor = hf.ViTImageProcessor(size={"height": 224, "width": 160})
    with pytest.raises(FecamError, match="cannot prepare images as the ViTImageProcessor"):
        load_backbone(saved(tmp_path, hf.ViTConfig(**VIT), processor), Settings())


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_each_of_timms_crops_gives_timms_pixels(monkeypatch, mode):
    config = replace(timm.models.get_pretrained_cfg("resnet18"), crop_mode=mode)
    monkeypatch.setattr(architectures, "timm_config", lambda _: config)
    how = architectures.timm_preprocessing("resnet18", Settings())
    ours = architectures.Normalize(how)(torch.from_numpy(prepare(np.asarray(photo()), how))[None])
    options = timm.data.resolve_data_config(pretrained_cfg=config.to_dict())
    assert (ours[0] - timm.data.create_transform(**options)(photo())).abs().max() < 1e-5


def test_an_input_that_is_not_square_is_refused(monkeypatch):
    config = replace(timm.models.get_pretrained_cfg("resnet18"), input_size=(3, 256, 128))
    monkeypatch.setattr(architectures, "timm_config", lambda _: config)
    with pytest.raises(FecamError, match="256 x 128"):
        load_backbone(Choice("resnet18"), Settings())
