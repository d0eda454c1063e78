"""The loop from images to features: its order, its overlap, and enlarging on the device."""

import numpy as np
import pytest
import timm
import torch
from numpy.testing import assert_array_equal

from fecam_cli.data.images import fingerprint, prepare
from fecam_cli.data.samples import ImageBytes
from fecam_cli.errors import FecamError
from fecam_cli.features.backbone import Backbone
from fecam_cli.features.embedding import Encodes, embed
from fecam_cli.features.encoder import Encoder
from fecam_cli.features.enlarging import Enlarge
from fecam_cli.records import Network, Preprocessing
from fecam_cli.settings import Settings
from tests.material import on_each_device

IMAGES = list(np.random.default_rng(0).integers(256, size=(23, 12, 12, 3), dtype=np.uint8))
HOW = Preprocessing(size=32, resize=36, whole_up_to=128, interpolation="bicubic")


class Watched(Encodes):
    network = Network(name="", weights="", preprocessing=HOW)
    feature_dim, batch_size = 3, 10

    def __init__(self):
        self.events = []

    def begin(self, pixels):
        self.events.append("begin")
        return lambda: self.events.append("wait") or (pixels[:, 0, 0], None)


def columns(batches):
    return list(map(np.concatenate, zip(*batches, strict=True)))


@pytest.mark.parametrize("workers", [0, 1, 3, 16])
def test_rows_keep_their_order_and_a_batch_begins_before_the_last_is_back(workers):
    encoder, prepared = Watched(), [prepare(image, HOW) for image in IMAGES]
    features, hashes, _, _ = columns(embed(IMAGES, encoder, Settings(workers=workers), None))
    assert_array_equal(features, [each[0, 0] for each in prepared])
    assert hashes.tolist() == list(map(fingerprint, prepared))
    assert encoder.events == ["begin", "begin", "wait", "begin", "wait", "wait"]


def test_all_batches_before_a_broken_image_come_out():
    done = []
    with pytest.raises(FecamError, match="junk"):
        done.extend(embed([*IMAGES, ImageBytes(b"", "junk")], Watched(), Settings(), None))
    assert len(done) == 2


@on_each_device
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("side", "size"), [(32, 224), (8, 33), (64, 112)])
def test_a_device_enlarges_to_the_bytes_of_pillow(device, interpolation, side, size):
    how = Preprocessing(size=size, resize=size, interpolation=interpolation)
    images = np.random.default_rng(1).choice([0, 3, 128, 255], (4, side, side, 3)).astype(np.uint8)
    ours = Enlarge(side, how).to(device)(torch.from_numpy(images).to(device))
    assert_array_equal(ours.cpu(), [prepare(image, how) for image in images])


@on_each_device
def test_small_images_travel_as_they_are_and_keep_their_features(monkeypatch, device):
    network = Network(name="test_resnet", weights="", preprocessing=HOW)
    backbone = Backbone(timm.create_model("test_resnet", num_classes=0).eval(), network)
    encoder, sides = Encoder(backbone, Settings(device=device, amp=False, batch_size=10)), []
    begin, outcomes = encoder.begin, []
    monkeypatch.setattr(encoder, "begin", lambda p: sides.append(p.shape[1]) or begin(p))
    for devices in ((), (device,)):
        monkeypatch.setattr("fecam_cli.features.encoder.ENLARGING", devices)
        outcomes.append(columns(embed(IMAGES, encoder, Settings(), None)))
    assert sides == [32] * 3 + [12] * 3
    for before, after in zip(*outcomes, strict=True):
        assert_array_equal(before, after)
