import numpy as np
import pytest
import timm
import torch
from numpy.testing import assert_allclose

from fecam_cli.features.backbone import Backbone
from fecam_cli.features.encoder import Encoder
from fecam_cli.features.hardware import Hardware
from fecam_cli.features.shortcuts import LinearAsConvolution, drop_unread_tokens, fold_batch_norms
from fecam_cli.records import Network, Preprocessing
from fecam_cli.settings import Settings
from fecam_cli.training import augment
from tests.material import on_each_device

PIXELS = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)


def network(name, **options):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0, **options)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.uniform_(0.5, 1)
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 1)
    return model.eval()


def encoder(monkeypatch, hardware, batch_size=None):
    monkeypatch.setattr("fecam_cli.features.encoder.choose_hardware", lambda *_: hardware)
    how = Preprocessing(size=32, resize=32, mean=(0.1, 0.2, 0.3), std=(0.5, 0.6, 0.7))
    record = Network(name="test_resnet", weights="", preprocessing=how)
    return Encoder(Backbone(network("test_resnet"), record), Settings(batch_size=batch_size))


@pytest.mark.parametrize(
    ("name", "folds"), [("test_resnet", True), ("test_efficientnet", True), ("resnetv2_18", False)]
)
def test_folding_keeps_the_function_and_is_dropped_where_it_would_not(name, folds):
    model, images = network(name), torch.rand(2, 3, 32, 32)
    folded = fold_batch_norms(model, 32)
    assert any(isinstance(layer, torch.nn.BatchNorm2d) for layer in folded.modules()) != folds
    assert_allclose(folded(images).detach(), model(images).detach(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "saves"),
    [({}, True), ({"init_values": 0.5, "reg_tokens": 2}, True), ({"global_pool": "avg"}, False)],
)
def test_a_vit_skips_only_the_tokens_that_nothing_reads(options, saves):
    model, images = network("test_vit", img_size=32, **options), torch.rand(2, 3, 32, 32)
    expected = model(images).detach()
    drop_unread_tokens(model)
    assert (model.forward_features(images).shape[1] == 1) == saves
    assert_allclose(model(images).detach(), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 5), (2, 4, 3, 5)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_linear_layer_gives_the_same_as_a_convolution(shape, bias):
    layer, rows = torch.nn.Linear(5, 7, bias), torch.rand(*shape, 2)[..., 0]
    with torch.no_grad(), LinearAsConvolution(), torch.profiler.profile() as profile:
        found = layer(rows)
    assert "aten::conv2d" in {event.name for event in profile.events()}
    assert_allclose(found, layer(rows).detach(), atol=1e-6)


@on_each_device
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_the_tuned_path_gives_the_features_of_a_plain_one(monkeypatch, device, dtype, tolerance):
    images = (PIXELS / 255 - [0.1, 0.2, 0.3]) / [0.5, 0.6, 0.7]
    plain = (
        network("test_resnet")(torch.tensor(images).float().permute(0, 3, 1, 2)).detach().numpy()
    )
    tuned = encoder(monkeypatch, Hardware(torch.device(device), dtype))(PIXELS)
    assert np.linalg.norm(tuned - plain) < tolerance * np.linalg.norm(plain)


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("MPS backend out of memory")],
)
def test_running_out_of_memory_lowers_the_batch_size(monkeypatch, error):
    tight = encoder(monkeypatch, Hardware(torch.device("cpu"), torch.float32), batch_size=8)
    expected, launch = tight(PIXELS), tight._launch

    def launch_small_batches(pixels):
        if len(pixels) > 2:
            raise error
        return launch(pixels)

    monkeypatch.setattr(tight, "_launch", launch_small_batches)
    assert_allclose(tight(PIXELS), expected, atol=1e-5)
    assert tight.batch_size == 2


def test_each_crop_is_a_window_of_its_own_padded_image():
    images = torch.from_numpy(PIXELS).repeat(8, 1, 1, 1)
    crops = augment.crop_and_flip(images, 32, True, np.random.default_rng(0)).numpy()
    places = set()
    for image, crop in zip(np.pad(images, ((0, 0), (4, 4), (4, 4), (0, 0))), crops, strict=True):
        (place,) = [
            (top, left, step)
            for top, left in np.ndindex(9, 9)
            for step in (1, -1)
            if np.array_equal(image[top : top + 32, left : left + 32][:, ::step], crop)
        ]
        places.add(place)
    assert len(places) > 30
    assert {step for *_, step in places} == {1, -1}


@pytest.mark.parametrize("name", augment._OPERATIONS)
def test_a_batched_operation_is_torchvisions_on_each_image(name):
    from torchvision.transforms import AutoAugment, InterpolationMode, autoaugment

    images = torch.from_numpy(PIXELS // 2).permute(0, 3, 1, 2)
    levels, _ = AutoAugment()._augmentation_space(10, (32, 32))[name]
    magnitude = float(levels[7]) if levels.ndim else 0.0
    expected = [
        autoaugment._apply_op(image, name, magnitude, InterpolationMode.NEAREST, [128.0] * 3)
        for image in images
    ]
    errors = (augment._OPERATIONS[name](images, 7 / 9).int() - torch.stack(expected).int()).abs()
    assert (errors <= 1).float().mean() > 0.99
