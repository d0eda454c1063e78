"""Images with more than 8 bits, more than four bands, or unusual metadata."""

import struct
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from fecam_cli import Run
from fecam_cli.data.images import BrokenImageError, open_image
from fecam_cli.data.levels import check_levels
from fecam_cli.errors import UsageError
from tests.material import stored

NOISE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)


@pytest.fixture
def stripes(fecam):
    """16-bit images whose levels lie between 940 and 1,100."""
    rng = np.random.default_rng(0)
    for name, turns in (("across", 0), ("down", 1)):
        Path("scans", name).mkdir(parents=True)
        for k in range(10):
            levels = 950 + 140 * (np.arange(32) // 4 % 2) + rng.integers(-10, 11, (32, 32))
            Image.fromarray(np.rot90(levels, turns).astype(np.uint16)).save(f"scans/{name}/{k}.tif")


def write_tiff(path, levels, more=()):
    """An uncompressed TIFF of any bands, which Pillow cannot write."""
    height, width, bands = levels.shape
    tags = {256: width, 257: height, 258: 8 * levels.itemsize, 259: 1, 262: 2 if bands == 3 else 1}
    tags |= {273: 8, 277: bands, 278: height, 279: levels.nbytes} | dict(more)
    entries = b"".join(
        struct.pack("<HHII", tag, 4, 1, value) for tag, value in sorted(tags.items())
    )
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + levels.nbytes) + levels.tobytes() + directory)


@pytest.mark.parametrize(
    "command",
    ["extract --dataset", "train-base --init-cls 2 --dataset", "add", "sort --into sorted"],
)
def test_a_narrow_range_of_levels_is_asked_for_before_any_learning(fecam, stripes, tiny, command):
    assert "give --levels 940:1100 " in fecam(f"{command} scans {tiny}", status=2).err
    assert not list(Path().glob("fecam-run/**/*.h5"))


def test_a_run_that_has_no_levels_learns_flat_scans_only_if_told_to(fecam, stripes, photos, tiny):
    assert "--levels" in fecam("inspect scans").err
    fecam(f"add --label ant photos/ant {tiny}")
    assert "in a new --run-dir" in fecam("add scans", status=2).err
    assert fecam("add scans --levels 0:65535").err.count("nearly flat") == 1
    assert "nearly flat" in fecam("predict scans/down/0.tif").err


def test_pillows_images_are_asked_about_too(stripes, network):
    with Image.open("scans/down/0.tif") as image, pytest.raises(UsageError, match="940:1100"):
        Run("run").add([image], label="down", **network)


def test_a_hot_pixel_or_one_dark_frame_does_not_decide(tmp_path):
    full = NOISE[..., 0].astype(np.uint16) * 257
    narrow = NOISE[..., 0].astype(np.uint16) + 1000
    narrow[0, 0] = 65535
    check_levels([Image.fromarray(each) for each in (narrow, full, full)], None)
    with pytest.raises(UsageError, match=r"--levels 1000:15\d\d "):
        check_levels([Image.fromarray(narrow)], None)


@pytest.mark.parametrize("rule", ["940:1100", "stretch"])
def test_the_run_records_its_rule_for_levels(fecam, stripes, tiny, rule):
    assert np.ptp(np.asarray(open_image(Path("scans/down/0.tif"), rule))) > 240
    outcome = fecam(f"run --dataset scans {tiny} --levels {rule} --method fecam-pooled --json")
    assert (outcome.json["last_accuracy"], "nearly flat" in outcome.err) == (100, False)
    assert f'"levels":"{rule}"' in stored("fecam-run/stats.h5", "header")[0].decode()
    assert {each["label"] for each in fecam("predict scans/down --json").json} == {"down"}
    assert "--force" in fecam("extract --levels 0:4095", status=1).err


def test_levels_leave_ordinary_photos_alone(tmp_path):
    Image.fromarray(NOISE // 4).save(tmp_path / "a.png")
    assert (np.asarray(open_image(tmp_path / "a.png", "stretch")) == NOISE // 4).all()


def test_dark_16_bit_colours_are_warned_of_and_not_learned(tmp_path):
    write_tiff(tmp_path / "a.tif", NOISE.astype(np.uint16) + 940)
    said = []
    open_image(tmp_path / "a.tif", warn=said.append)
    assert "nearly flat" in said[0]
    with pytest.raises(UsageError, match="or as 16-bit gray"):
        check_levels([tmp_path / "a.tif"], None)


@pytest.mark.parametrize("bands", [5, 6, 13])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_more_bands_than_four_are_refused_in_our_words(fecam, tiny, bands, dtype):
    write_tiff(Path("field/a.tif"), np.ones((8, 8, bands), dtype))
    (message,) = fecam(f"add --label field field {tiny}", status=1).err.splitlines()
    assert "more than four bands" in message


@pytest.mark.parametrize(
    ("levels", "tags"),
    [
        (np.full((8, 8, 3), 9000, np.uint16), {284: 2}),
        (np.full((8, 8, 1), -5, np.int8), {339: 2}),
        (np.full((8, 8, 1), 9000, np.uint16), {262: 0}),
        (np.full((8, 8, 1), 2**32 - 1, np.uint32), {}),
    ],
    ids=["planes", "signed bytes", "zero is white", "above 2³¹"],
)
def test_a_tiff_that_pillow_would_garble_is_refused(tmp_path, levels, tags):
    write_tiff(tmp_path / "a.tif", levels, tags)
    with pytest.raises(BrokenImageError, match="unusual type of level"):
        open_image(tmp_path / "a.tif")


def test_megabytes_of_text_do_not_break_a_png(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "<history/>" * 500_000, zip=True)
    Image.fromarray(NOISE).save(tmp_path / "a.png", pnginfo=text)
    assert (np.asarray(open_image(tmp_path / "a.png")) == NOISE).all()


def test_pillows_remarks_on_metadata_are_not_shown(fecam, tiny):
    Image.fromarray(NOISE).save("a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0\x12\x01")
    with pytest.warns(UserWarning, match="EXIF"), Image.open("a.jpg") as image:
        image.getexif()
    with warnings.catch_warnings(record=True, action="always") as shown:
        fecam(f"add --label a a.jpg {tiny}")
    assert not [each for each in shown if "PIL" in each.filename]


def test_avif_is_read(tmp_path):
    Image.new("RGB", (16, 16), (200, 30, 90)).save(tmp_path / "a.avif")
    assert open_image(tmp_path / "a.avif").getpixel((8, 8)) == pytest.approx((200, 30, 90), abs=4)
