"""A hub that fails. Nothing here reaches a network."""

import pytest
import timm
from safetensors.torch import load_file

from fecam_cli.features.backbones import hub, load_backbone, timm_models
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
