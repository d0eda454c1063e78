"""A hub that fails. Nothing here reaches a network."""

from pathlib import Path

import pytest
import timm
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file

from fecam_cli.errors import FecamError
from fecam_cli.features.backbones import hub, hugging_face, load_backbone, timm_models
from fecam_cli.features.choice import Choice
from fecam_cli.records import PAPER_VIT, PAPER_VIT_ALIAS
from fecam_cli.settings import Settings
from tests.material import HubAnswerError


class ProxyError(Exception):
    __module__ = "httpx"


@pytest.fixture
def failing(monkeypatch):
    """Empties the cache, and makes downloads raise these errors in turn before they succeed."""
    create, errors = timm.create_model, []

    def download(name, pretrained=False, **options):
        if pretrained and "file" in options["pretrained_cfg_overlay"]:
            return create(name, pretrained=True, **options)
        if pretrained and errors:
            raise errors.pop(0)
        return create("test_resnet", num_classes=0)

    monkeypatch.setattr(timm, "create_model", download)
    monkeypatch.setattr(timm_models, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(hub, "PAUSES", (0, 0))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    return errors


def test_cached_weights_need_no_request(failing, monkeypatch, tiny_weights):
    failing += [ProxyError("no route")] * 9
    monkeypatch.setattr(timm_models, "try_to_load_from_cache", lambda *_, **__: str(tiny_weights))
    module = load_backbone(Choice("test_resnet"), Settings()).module
    assert module.bn1.weight.equal(load_file(tiny_weights)["bn1.weight"])
    assert len(failing) == 9


@pytest.mark.parametrize("error", [HubAnswerError(503), HubAnswerError(429), ProxyError("reset")])
def test_one_failed_request_is_tried_again(failing, error):
    failing.append(error)
    network = load_backbone(Choice(PAPER_VIT_ALIAS), Settings()).network
    assert (network.name, network.stands_in_for) == (PAPER_VIT, None)


@pytest.mark.parametrize("error", [HubAnswerError(503), ProxyError("reset")])
def test_a_fault_that_lasts_is_reported(fecam, photos, failing, error):
    failing += [error] * 3
    message = fecam(f"extract --dataset photos --backbone {PAPER_VIT_ALIAS}", status=1).err
    assert f"cannot get the weights of {PAPER_VIT} ({error}): try again later" in message


def test_a_gated_repository_asks_to_log_in(failing):
    failing.append(GatedRepoError.__new__(GatedRepoError))  # its arguments differ between versions
    with pytest.raises(FecamError, match=r"is gated\): ask for access.*hf auth login"):
        load_backbone(Choice(PAPER_VIT_ALIAS), Settings())


@pytest.mark.parametrize(
    ("typed", "remedy"),
    [
        ("facebook/dinov2-small", "--backbone hf:facebook/dinov2-small"),
        ("hf_hub:timm/resnet18.a1_in1k", "--backbone resnet18.a1_in1k"),
        ("model", "--backbone hf:model"),
        ("model/model.safetensors", "--backbone hf:model"),
        ("lora", "merge the adapter"),
        ("hf:lora", "merge the adapter"),
        ("lora/adapter_model.safetensors", "merge the adapter"),
    ],
)
def test_what_is_no_backbone_gets_the_remedy_that_fits(tmp_path, monkeypatch, typed, remedy):
    monkeypatch.chdir(tmp_path)
    for folder, prefix in ((Path("model"), ""), (Path("lora"), "adapter_")):
        folder.mkdir()
        (folder / f"{prefix}config.json").write_text('{"model_type": "vit"}')
        (folder / f"{prefix}model.safetensors").write_bytes(b"")
    is_file = Path(typed).is_file()
    with pytest.raises(FecamError, match=remedy):
        load_backbone(Choice(None, Path(typed)) if is_file else Choice(typed), Settings())


def test_an_adapter_on_the_hub_is_to_be_merged(monkeypatch):
    def no_model(*_):
        raise ValueError("Unrecognized model")

    monkeypatch.setattr(hugging_face, "_from_transformers", no_model)
    monkeypatch.setattr(hugging_face, "hf_hub_download", lambda *_, **__: "adapter_config.json")
    with pytest.raises(FecamError, match="merge the adapter"):
        load_backbone(Choice("hf:someone/lora"), Settings())
