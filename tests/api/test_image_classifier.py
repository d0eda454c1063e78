import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fecam_cli import ImageClassifier


@pytest.fixture
def model(fecam, tiny_weights):
    return ImageClassifier(backbone="test_resnet", checkpoint=tiny_weights, img_size=32)


def forms(path):
    data = path.read_bytes()
    return [path, str(path), data, io.BytesIO(data), Image.open(path), np.asarray(Image.open(path))]


def test_every_form_of_an_image_gives_the_commands_answer_in_silence(fecam, model, photos, capsys):
    assert model.classes == []
    model.add(photos)
    answers = model.predict(forms(photos / "cat/000.png"))
    assert capsys.readouterr() == ("", "")
    (expected,) = fecam("predict photos/cat/000.png --json").json
    for answer in answers:
        assert (answer.label, answer.unknown) == ("cat", False)
        assert answer.confidence == pytest.approx(expected["confidence"], abs=1e-4)
        assert answer.top[1].distance == pytest.approx(expected["top"][1]["distance"], rel=1e-3)


def test_one_image_a_batch_a_folder_and_nothing(model, photos):
    model.add(photos)
    pixels = np.asarray(Image.open(photos / "dog/000.png"))
    inputs = [pixels, np.stack([pixels] * 2), photos / "dog", [], iter([pixels]), pixels[..., 0]]
    assert [len(model.predict(each)) for each in inputs] == [1, 2, 10, 0, 1, 1]


def test_an_image_is_the_same_one_in_any_form(model, photos):
    image = Image.open(photos / "cat/000.png").resize((40, 30)).convert("RGBA")
    image.putalpha(128)
    (exif := Image.Exif())[0x0112] = 6  # to be turned
    image.save(path := Path("turned.png"), exif=exif)
    (added,) = model.add([*forms(path)[:5], photos / "cat/001.png"], label="cat")
    assert (added.added, added.repeated) == (2, 4)
    model.remove(Image.open(path), label="cat")
    assert model.add(path, label="cat")[0].added == 1


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.zeros((8, 8, 3)), "float64"),
        (np.zeros((3, 8, 8), np.uint8), "height, width, channels"),
        (b"junk", "<image 0>"),
        (7, "of the type int"),
        ("nowhere.jpg", "does not exist"),
    ],
)
def test_what_is_no_image_is_a_value_error_with_the_cause(model, photos, image, cause):
    with pytest.raises(ValueError, match=r"`add\(\)`"):
        model.predict(photos)
    model.add(photos / "cat", label="cat")
    with pytest.raises(ValueError, match=cause):
        model.predict([image])
    with pytest.raises(ValueError, match=cause):
        model.add([image], label="dog")
    with pytest.raises(ValueError, match="`label`"):
        model.add(b"bytes")
    assert model.classes == ["cat"]


def test_threads_may_add_and_predict_at_once(fecam, model, photos):
    model.add(photos / "ant", label="ant")
    names = ["bee", "cat", "dog"]
    with ThreadPoolExecutor(8) as pool:
        adding = [pool.submit(model.add, photos / name, name) for name in names]
        answers = pool.map(lambda _: model.predict(photos / "ant/000.png")[0].label, range(40))
        assert set(answers) == {"ant"}
        assert [each.result()[0].added for each in adding] == [10] * 3
    assert sorted(model.classes) == ["ant", *names]
    fecam("forget ant")
    assert model.predict(photos / "ant/000.png")[0].label != "ant"


@pytest.mark.slow
def test_it_changes_nothing_of_its_callers(photos, tiny_weights, tmp_path):
    code = f"""
import warnings, torch, timm
from PIL import Image, PngImagePlugin
state = lambda: (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, torch.get_num_threads(),
                 [each for each in warnings.filters if each[2] is Image.DecompressionBombWarning])
torch.set_num_threads(3)
before = state()
from fecam_cli import ImageClassifier
model = ImageClassifier("run", backbone="test_resnet", checkpoint=r"{tiny_weights}", img_size=32)
model.add("photos/ant", "ant"), model.add("photos/ant", "Ant"), model.predict("photos")
assert state() == before
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
