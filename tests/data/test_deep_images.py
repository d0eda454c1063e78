"""Images with more than 8 bits, more than four bands, or unusual metadata."""

import struct
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from fecam_cli.data.images import BrokenImageError, open_image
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


def test_a_narrow_range_of_levels_is_warned_of_once(fecam, stripes, tiny):
    assert fecam(f"extract --dataset scans {tiny}").err.count("nearly flat") == 1
    assert "--levels" in fecam("inspect scans").err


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


def test_dark_16_bit_colours_are_warned_of(tmp_path):
    write_tiff(tmp_path / "a.tif", NOISE.astype(np.uint16) + 940)
    said = []
    open_image(tmp_path / "a.tif", warn=said.append)
    assert "nearly flat" in said[0]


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
