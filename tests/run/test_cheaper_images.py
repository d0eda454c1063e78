"""`--int8` and `--draft`, which change the features a little, and so are recorded."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from fecam_cli.classifier.transforms import unit
from fecam_cli.data.images import prepare
from fecam_cli.features.quantizing import balanced
from fecam_cli.records import Preprocessing
from tests.formats import record
from tests.graphs import assert_export_answers_as_predict
from tests.material import stored
from tests.networks import tiny_hugging_face

pytestmark = pytest.mark.slow

FEATURES = "fecam-run/features/train.h5", "features"


@pytest.mark.parametrize("kind", ["convolutional", "transformer"])
def test_int8_is_near_float32_and_the_same_in_any_batch(fecam, photos, tiny, graphs, kind):
    tiny_hugging_face("dinov2", "dino")
    network = tiny if kind == "convolutional" else "--backbone hf:dino --no-amp"
    fecam(f"extract --dataset photos {network}")
    exact = stored(*FEATURES)
    assert "--int8 was False, now True" in fecam("extract --int8", status=1).err
    assert "in int8" in fecam("extract --int8 --force").err
    rough = stored(*FEATURES)
    assert 0.98 < np.vecdot(unit(exact), unit(rough)).min() <= 1.001
    assert not np.allclose(exact, rough, atol=1e-5)
    assert "Preparing the network" not in fecam("extract --force --batch-size 5").err
    assert_array_equal(stored(*FEATURES), rough)
    assert "--int8" in fecam("run --json").json["commands"][0]
    assert_export_answers_as_predict(fecam, sorted(photos.glob("*/000.png")))
    fecam("extract --force --no-int8")
    assert_array_equal(stored(*FEATURES), exact)


def test_classes_keep_to_their_precision_and_answers_may_leave_it(fecam, photos, tiny, graphs):
    fecam(f"add photos {tiny} --int8")
    assert fecam("add photos --json").json[0]["repeated"] == 10
    fecam("remove --label ant photos/ant/000.png")
    assert "--int8 was True, now False" in fecam("add photos --no-int8", status=1).err
    assert "--no-int8" in fecam("predict photos/ant --amp", status=2).err
    fecam("bundle handed")
    line = "predict photos/bee/000.png --json"
    assert fecam(f"{line} --run-dir handed").json == fecam(line).json

    fecam(f"add photos {tiny} --run-dir exact")
    assert "in int8" in fecam("combine exact", status=1).err
    assert "int8" not in fecam(f"{line} --run-dir exact").err
    assert "Answering in int8" in fecam(f"{line} --run-dir exact --int8").err
    scored = [fecam(f"evaluate photos --json {flag}").json for flag in ("", "--no-int8")]
    assert [each["backbone"].endswith(" in int8") for each in scored] == [True, False]
    assert "name a folder" in fecam("evaluate --no-int8", status=2).err
    fecam("bundle quick --int8 --run-dir exact")
    assert fecam(f"{line} --run-dir quick").json == fecam(f"{line} --run-dir exact --int8").json


def test_int8_that_cannot_run_is_refused_before_the_training(fecam, photos):
    line = "run --dataset photos --backbone test_resnet --epochs 1 --int8 --amp"
    assert "give --no-amp, or" in fecam(line, status=2).err
    assert not Path("fecam-run/backbone.safetensors").exists()


def test_balanced_weights_lie_on_their_steps_and_keep_their_sums():
    weight = np.random.default_rng(0).normal(size=(8, 64, 3, 3)).astype(np.float32)
    step = np.abs(weight).max(axis=(1, 2, 3), keepdims=True) / 127
    exact, whole = weight / step, balanced(weight) / step
    assert np.allclose(whole, whole.round(), atol=1e-3)
    assert np.abs(whole - exact).max() < 1
    assert np.abs((whole - exact).sum(axis=(1, 2, 3))).max() < 2  # plain rounding leaves about 7


def phone_photo(path, size=(2048, 1536), **options):
    image = Image.merge("RGB", [Image.effect_mandelbrot(size, (-2, -1, 1, 1), 20)] * 3)
    image.save(path, **options)
    return Path(path)


def test_a_draft_is_the_same_picture_and_only_of_large_jpegs(tmp_path):
    (exif := Image.Exif())[274] = 6  # turned on its side
    files = [
        phone_photo(tmp_path / "large.jpg", exif=exif),
        phone_photo(tmp_path / "large.png"),
        phone_photo(tmp_path / "small.jpg", (1920, 1080)),
    ]
    whole, draft = (Preprocessing(size=64, resize=72, draft=each) for each in (None, True))
    errors = [np.abs(prepare(f, whole).astype(int) - prepare(f, draft)).mean() for f in files]
    assert 0 < errors[0] < 1
    assert errors[1:] == [0, 0]


def test_new_runs_draft_and_old_runs_keep_their_pixels(fecam, photos, tiny):
    def fingerprints(run):
        return stored(f"{run}/stats.h5", "images")["fingerprint"].tolist()

    phone_photo("big.jpg")
    for run, flag in (("new", ""), ("whole", "--no-draft")):
        fecam(f"add --label big big.jpg {tiny} {flag} --run-dir {run}")
    assert fingerprints("new") != fingerprints("whole")
    assert "--draft was False" in fecam("add photos --draft --run-dir whole", status=1).err

    shutil.unpack_archive(record.HERE / "release-0.1.0.zip", ".")
    record.place_backbones()
    fecam(f"extract --dataset photos {tiny} --no-draft")
    for run in ("edited", "fecam-run"):
        fecam(f"run --run-dir {run}")
        shutil.rmtree(f"{run}/features")
        fecam(f"run --run-dir {run}")
        assert b'"draft":true' not in stored(f"{run}/features/test.h5", "header")[0]
