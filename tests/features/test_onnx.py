"""ONNX files as backbones."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
from numpy.testing import assert_allclose
from onnx import TensorProto
from PIL import Image
from safetensors.torch import load_file

from fecam_cli.errors import FecamError, UsageError
from fecam_cli.features.backbones import load_backbone
from fecam_cli.features.choice import Choice
from fecam_cli.features.encoder import Encoder
from fecam_cli.features.onnx_joining import join, of_file
from fecam_cli.features.runtime import open_session
from fecam_cli.settings import PIXEL_NORMS, Settings
from tests.graphs import assert_export_answers_as_predict, write_graph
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


def test_one_of_several_outputs_is_named_and_may_be_scores(fecam, photos):
    write_graph(["n", 3, 32, 32], ("logits", "pooled"))
    line = "add photos --backbone net.onnx --pixel-norm half"
    error = fecam(line, status=2).err
    assert "'logits', 'pooled': name the one with the features with --checkpoint-key" in error
    assert "class scores" in fecam(f"{line} --checkpoint-key logits").err
    assert fecam("predict photos/fox/000.png --json").json[0]["label"] == "fox"


def test_scores_are_not_taken_for_features_unasked(fecam, photos):
    write_graph(["n", 3, 32, 32], ["logits"])
    error = fecam("add photos --backbone net.onnx --pixel-norm half", status=2).err
    assert "without its head, or take them all the same with --checkpoint-key logits" in error


def write_network(before="x2 = Identity(x)", after="y = Relu(map)", batch="n"):
    """A convolution from `x2` to `map`, between other nodes. It takes its channels last."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 7, opset_import: ["" : 13]>
        g (float[{batch}, 32, 32, 3] x) => (float[] y)
        <float k255 = {{255}}, float k127 = {{127.5}}, float half = {{0.5}}, float one = {{1}},
         int64[3] rows = {{0, -1, 8}}, int64[3] odd = {{0, -1, 16}}> {{
            {before}
            planes = Transpose<perm = [0, 3, 1, 2]>(x2)
            convolved = Conv<strides = [8, 8]>(planes, w)
            map = Transpose<perm = [0, 2, 3, 1]>(convolved)
            {after}
        }}""")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    weight = np.random.default_rng(0).normal(size=(8, 3, 3, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, "net.onnx")


def opened(earlier=None, **settings):
    return load_backbone(Choice("onnx", Path("net.onnx")).following(earlier), Settings(**settings))


@pytest.mark.parametrize(
    ("before", "norm"),
    [
        ("x2 = Div(x, k255)", "bytes"),
        ("a = Div(x, k127) x2 = Sub(a, one)", "bytes"),
        ("x2 = Sub(x, k127)", "bytes"),
        ("a = Sub(x, half) x2 = Div(a, half)", "none"),
        ("a = Mul(x, k255) x2 = Sub(a, k127)", "none"),
    ],
)
def test_a_graph_that_rescales_gets_the_pixels_that_it_expects(fecam, before, norm):
    write_network(before)
    how = opened().network.preprocessing
    assert (how.mean, how.std) == PIXEL_NORMS[norm]


@pytest.mark.parametrize("before", ["x2 = Identity(x)", "x2 = Mul(x, half)"])
def test_any_other_graph_asks_unless_the_run_has_it_already(fecam, before):
    write_network(before)
    with pytest.raises(UsageError, match="give --pixel-norm imagenet"):
        opened()
    earlier = opened(pixel_norm="imagenet").network
    assert opened(earlier).network == earlier


def test_tokens_are_averaged_if_none_is_a_class_token_and_else_asked_for(fecam):
    write_network("x2 = Div(x, k255)")
    mean_of_map = opened().network.probe
    write_network("x2 = Div(x, k255)", "a = Relu(map) y = Reshape(a, rows)")
    assert opened().network.probe == pytest.approx(mean_of_map, rel=1e-4)
    write_network("x2 = Div(x, k255)", "y = Reshape(map, odd)")
    with pytest.raises(UsageError, match=r"8 tokens.*--pooling token"):
        opened()
    assert opened(pooling="token").network.probe != opened(pooling="mean").network.probe


def test_a_map_with_its_channels_elsewhere_is_refused(fecam):
    write_network("x2 = Div(x, k255)", "y = Relu(convolved)")
    with pytest.raises(FecamError, match="channels are not where"):
        opened()


@pytest.mark.parametrize("batch", ["n", 1, 4])
@pytest.mark.parametrize("pooling", [None, "token", "mean"])
def test_a_joined_graph_feeds_and_pools_a_network_as_fecam_does(fecam, batch, pooling):
    write_network(after="y = Reshape(map, odd)" if pooling else "y = Relu(map)", batch=batch)
    backbone = opened(pixel_norm="imagenet", pooling=pooling)
    head = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 20]>
        g (float[n, d] features) => (float[n, d] same) { same = Identity(features) }""")
    inner = of_file(Path("net.onnx"), backbone.module, backbone.network.preprocessing)
    session = open_session(join(inner, head, 32).SerializeToString())
    pixels = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
    (found,) = session.run(None, {"images": pixels.transpose(0, 3, 1, 2) / np.float32(255)})
    assert_allclose(found, Encoder(backbone, Settings())(pixels), atol=1e-4)


@pytest.mark.slow
def test_an_export_on_an_onnx_file_answers_as_predict_does(fecam, photos):
    write_network("x2 = Div(x, k255)", batch=4)
    fecam("add photos --backbone net.onnx")
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # as a program may, before it exports
    try:
        assert_export_answers_as_predict(fecam, sorted(photos.glob("*/000.png")))
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    finally:
        torch.backends.cudnn.allow_tf32 = True


def test_a_run_from_photos_goes_on_with_a_data_set_on_the_same_file(fecam, photos):
    write_graph(["n", 3, 32, 32])
    fecam("add --label gnu photos/fox/000.png --backbone net.onnx --pixel-norm half")
    fecam("run --dataset photos")
    assert {"gnu", "ant"} <= set(fecam("status --json").json["classes"])


def test_a_changed_file_is_noticed_and_a_moved_one_can_be_named(fecam, photos):
    write_graph(["n", 3, 32, 32])
    fecam("add photos --backbone net.onnx --pixel-norm half")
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
