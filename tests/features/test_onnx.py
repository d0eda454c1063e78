"""ONNX files as backbones."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from numpy.testing import assert_allclose
from onnx import TensorProto
from PIL import Image
from safetensors.torch import load_file

from tests.graphs import write_graph
from tests.material import stored


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_an_exported_network_gives_the_features_of_the_original(fecam, photos, tiny, tiny_weights):
    model = timm.create_model("test_resnet", num_classes=0).eval()
    model.load_state_dict(load_file(tiny_weights), strict=False)
    torch.onnx.export(model, (torch.zeros(4, 3, 32, 32),), "net.onnx", dynamo=True, verbose=False)
    same = "--dataset photos --pixel-norm half --interpolation bilinear"
    fecam(f"extract {same} {tiny} --run-dir torch")
    fecam(f"run {same} --backbone net.onnx")
    ours, theirs = (stored(f"{run}/features/test.h5", "features") for run in ("fecam-run", "torch"))
    assert_allclose(ours, theirs, atol=1e-4)
    assert fecam("predict photos/fox/000.png --json").json[0]["label"] == "fox"
    assert fecam("status --json").json["next"] is None


@pytest.mark.parametrize(
    ("shape", "kind", "flags"),
    [
        (["n", 3, 32, 32], TensorProto.FLOAT, "--pixel-norm bytes"),
        ([1, 32, 32, 3], TensorProto.UINT8, ""),
        (["n", "h", "w", 3], TensorProto.FLOAT, "--img-size 32 --pixel-norm bytes"),
    ],
)
def test_the_graph_says_how_it_takes_its_images(fecam, photos, shape, kind, flags):
    write_graph(shape, kind=kind)
    fecam(f"extract --dataset photos --backbone net.onnx {flags}")
    ids, features = (stored("fecam-run/features/test.h5", name) for name in ("ids", "features"))
    colours = [np.mean(Image.open(photos / name.decode()), axis=(0, 1)) for name in ids]
    assert_allclose(features, colours, rtol=1e-4)


def test_one_of_several_outputs_is_named_and_scores_are_warned_of(fecam, photos):
    write_graph(["n", 3, 32, 32], ("logits", "pooled"))
    error = fecam("add photos --backbone net.onnx", status=2).err
    assert "'logits', 'pooled': name the one with the features with --checkpoint-key" in error
    assert "class scores" in fecam("add photos --backbone net.onnx --checkpoint-key logits").err
    assert fecam("predict photos/fox/000.png --json").json[0]["label"] == "fox"


def test_a_run_from_photos_goes_on_with_a_data_set_on_the_same_file(fecam, photos):
    write_graph(["n", 3, 32, 32])
    fecam("add --label gnu photos/fox/000.png --backbone net.onnx")
    fecam("run --dataset photos")
    assert {"gnu", "ant"} <= set(fecam("status --json").json["classes"])


def test_a_changed_file_is_noticed_and_a_moved_one_can_be_named(fecam, photos):
    write_graph(["n", 3, 32, 32])
    fecam("add photos --backbone net.onnx")
    shutil.move("net.onnx", "moved.onnx")
    write_graph(["n", 3, 32, 32], ["other"])
    assert "--checkpoint" in fecam("predict photos/fox", status=1).err
    fecam("predict photos/fox --checkpoint moved.onnx")


@pytest.mark.parametrize(
    ("shape", "flags", "status", "message"),
    [
        (["n", 784], "", 1, "not one batch of colour images"),
        (["n", 3, 32, 32], "--img-size 64", 2, "not squares of 64 pixels"),
        (None, "", 1, "ONNX Runtime cannot load"),
    ],
)
def test_a_graph_that_does_not_fit_is_explained(fecam, photos, shape, flags, status, message):
    write_graph(shape) if shape else Path("net.onnx").write_text("version https://git-lfs")
    assert message in fecam(f"extract --dataset photos --backbone net.onnx {flags}", status).err
