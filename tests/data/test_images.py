import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from fecam_cli.data import images
from fecam_cli.data.images import BrokenImageError, fingerprint, open_image, prepare, random_crop
from fecam_cli.errors import MissingExtraError
from fecam_cli.records import Preprocessing

PLAIN = Preprocessing(size=8, resize=8)


def noise(height=24, width=40):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def reread(image, path, **options):
    image.save(path, **options)
    return np.asarray(open_image(path))


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(np.rot90(noise(), turns))
    assert (reread(stored, tmp_path / f"a.{suffix}", exif=exif, lossless=True) == noise()).all()


def test_damaged_exif_data_does_not_break_a_photo(tmp_path):
    found = reread(Image.fromarray(noise()), tmp_path / "a.png", exif=b"Exif\0\0nonsense")
    assert (found == noise()).all()


@pytest.mark.parametrize(
    ("mode", "name"), [("CMYK", "a.tif"), ("RGBA", "a.PNG"), ("RGB", "a.bmp"), ("RGB", "a.ppm")]
)
def test_other_colour_modes_and_formats_give_the_clean_pixels(tmp_path, mode, name):
    assert (reread(Image.fromarray(noise()).convert(mode), tmp_path / name) == noise()).all()


def test_a_cmyk_jpeg_keeps_its_colours(tmp_path):
    found = reread(Image.new("RGB", (16, 16), (200, 90, 30)).convert("CMYK"), tmp_path / "a.jpg")
    np.testing.assert_allclose(found[8, 8], (200, 90, 30), atol=3)


@pytest.mark.parametrize("name", ["a.gif", "a.png"])
def test_a_palette_is_looked_up(tmp_path, name):
    image = Image.fromarray(noise()).quantize(16)
    assert (reread(image, tmp_path / name) == np.asarray(image.convert("RGB"))).all()


@pytest.mark.parametrize(
    ("dtype", "white", "name"),
    [
        ("u1", 255, "a.png"),
        ("<u2", 65535, "a.png"),
        ("<u2", 65535, "a.pgm"),
        (">u2", 65535, "a.tif"),
        ("i4", 65535, "a.tif"),
        ("f4", 1, "a.tif"),
        ("f4", 255, "a.tif"),
    ],
)
def test_gray_of_any_depth_is_rescaled_not_clipped(tmp_path, dtype, white, name):
    gray = noise()[..., :1] // 2
    deep = Image.fromarray((gray[..., 0] * (white / 255)).astype(dtype))
    assert (reread(deep, tmp_path / name) == gray).all()


@pytest.mark.parametrize(
    ("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0})]
)
def test_transparent_black_becomes_white(tmp_path, mode, options):
    assert (reread(Image.new(mode, (4, 4)), tmp_path / "a.png", **options) == 255).all()


def test_heic_is_read_with_the_extra_and_asks_for_it_without(tmp_path, monkeypatch):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.new("RGB", (64, 32), (200, 90, 30))).save(tmp_path / "a.HEIC")
    np.testing.assert_allclose(open_image(tmp_path / "a.HEIC").getpixel((8, 8)), (200, 90, 30), 0.1)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setattr(images, "_formats", images._formats.__wrapped__)
    with pytest.raises(MissingExtraError, match="heic"):
        open_image(tmp_path / "a.HEIC")


def encoded(kind):
    buffer = io.BytesIO()
    Image.fromarray(noise(64, 64)).save(buffer, kind)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("contents", "reason"),
    [
        (b"", "empty"),
        (encoded("JPEG")[:1500], "truncated"),
        (encoded("EPS"), "not in a known image format"),
        (None, "missing"),
    ],
    ids=["empty", "truncated", "eps", "missing"],
)
def test_a_broken_image_is_named_with_the_reason(tmp_path, contents, reason):
    if contents is not None:
        (tmp_path / "bad.jpg").write_bytes(contents)
    with pytest.raises(BrokenImageError, match=rf"bad\.jpg: .*{reason}"):
        open_image(tmp_path / "bad.jpg")


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    png = encoded("PNG")
    header = b"IHDR" + struct.pack(">II", 16_000, 16_000) + png[24:29]
    (tmp_path / "a.png").write_bytes(png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:])
    with pytest.raises(BrokenImageError, match="250,000,000 pixels"):
        open_image(tmp_path / "a.png")


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("size", "resize"), [(28, 32), (27, 32), (32, 32), (35, 32)])
def test_preparing_matches_torchvision_pixel_for_pixel(interpolation, size, resize):
    from torchvision import transforms

    mode = transforms.InterpolationMode(interpolation)
    for shape in [(50, 77), (91, 40), (33, 33), (7, 100), (32, 35)]:
        for squash in (False, True):
            resized = transforms.Resize((resize, resize) if squash else resize, mode)
            expected = transforms.CenterCrop(size)(resized(Image.fromarray(noise(*shape))))
            steps = Preprocessing(size=size, resize=resize, squash=squash, interpolation=mode.value)
            assert np.array_equal(prepare(noise(*shape), steps), expected)


def test_only_small_square_images_are_resized_whole():
    whole, cropped = (Preprocessing(size=32, resize=40, whole_up_to=side) for side in (32, 0))
    assert (prepare(noise(32, 32), whole) == noise(32, 32)).all()
    for shape in [(33, 33), (20, 32)]:
        assert (prepare(noise(*shape), whole) == prepare(noise(*shape), cropped)).all()


def test_a_thin_strip_is_cropped_without_being_resized_in_full():
    strip = np.zeros((1, 1_000_000, 3), np.uint8)
    strip[:, 499_990:500_010] = 200
    assert (prepare(strip, Preprocessing(size=224, resize=256)) == 200).all()


@pytest.mark.parametrize("shape", [(24, 40), (1, 500), (1, 1)])
def test_a_random_crop_has_the_size_and_follows_the_generator(shape):
    first, again = (
        random_crop(noise(*shape), 16, np.random.default_rng(1), PLAIN, False) for _ in range(2)
    )
    assert first.shape == (16, 16, 3)
    assert (first == again).all()


@pytest.mark.parametrize(("mild", "mirrored"), [(False, range(36, 65)), (True, [0])])
def test_about_half_of_the_random_crops_are_mirrored_and_no_mild_one(mild, mirrored):
    ramp = np.broadcast_to(np.arange(200, dtype=np.uint8)[:, None], (200, 200, 3))
    rng = np.random.default_rng(0)
    crops = [random_crop(ramp, 8, rng, PLAIN, mild) for _ in range(100)]
    assert sum(crop[0, 0, 0] > crop[0, -1, 0] for crop in crops) in mirrored


def test_a_fingerprint_follows_the_pixels():
    assert fingerprint(noise()) == fingerprint(np.asfortranarray(noise())) < 2**64
    assert fingerprint(noise()) != fingerprint(noise()[::-1])
