import struct
import zlib

import numpy as np
import pytest
from helpers import make_box
from PIL import Image, ImageOps

from support.fileio.images import ImageDecodeError, open_image, read_image_size
from support.geometry.transforms import AffineTransform, crop_near_text, jitter_colour

TEXT_MASK = np.zeros((16, 32), bool)
TEXT_MASK[4:12, 8:24] = True
GREY_IMAGE = Image.fromarray(np.where(TEXT_MASK, 40, 200).astype(np.uint8))


def make_transparent_image(intensity):
    return Image.fromarray(np.dstack([np.full((16, 32, 3), intensity), TEXT_MASK * 255]).astype(np.uint8))


@pytest.mark.parametrize(
    ("name", "image", "options", "foreground", "background"),
    [
        ("black.png", make_transparent_image(0), {}, 0, 255),
        ("white.png", make_transparent_image(255), {}, 255, 0),
        ("grey-alpha.png", make_transparent_image(0).convert("LA"), {}, 0, 255),
        ("keyed.gif", GREY_IMAGE.convert("P"), {"transparency": 200}, 40, 255),
        ("16.png", Image.fromarray(np.array(GREY_IMAGE).astype(np.uint16) * 257), {}, 40, 200),
        ("12.tif", Image.fromarray(np.array(GREY_IMAGE).astype(np.uint16) * 16), {}, 40, 200),
        ("rgb.avif", GREY_IMAGE.convert("RGB"), {"quality": 100}, 40, 200),
        ("palette.png", GREY_IMAGE.convert("P"), {}, 40, 200),
        ("cmyk.jpg", GREY_IMAGE.convert("CMYK"), {"quality": 100}, 40, 200),
        (
            "pair.mpo",
            GREY_IMAGE.convert("RGB"),
            {"save_all": True, "append_images": [GREY_IMAGE.convert("RGB")], "quality": 100},
            40,
            200,
        ),
    ],
)
def test_open_image_preserves_text_contrast(tmp_path, name, image, options, foreground, background):
    image.save(tmp_path / name, **options)
    expected = np.dstack([np.where(TEXT_MASK, foreground, background)] * 3)
    assert np.array(open_image(tmp_path / name), int) == pytest.approx(expected, abs=3)


def test_unreadable_or_oversized_image_raises_error_with_filename(tmp_path):
    GREY_IMAGE.save(tmp_path / "a.jpg")
    GREY_IMAGE.save(tmp_path / "a.png")
    png = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + png[24:29]
    oversized = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    for contents in (b"", (tmp_path / "a.jpg").read_bytes()[:-20], b"%!PS-Adobe-3.0 EPSF-3.0\n", oversized):
        (tmp_path / "b.jpg").write_bytes(contents)
        with pytest.raises(ImageDecodeError, match=r"b\.jpg: cannot read"):
            open_image(tmp_path / "b.jpg")


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg", "webp", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow_and_header_size(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 32, 3), dtype=np.uint8)).save(path, exif=exif)
    assert np.array_equal(open_image(path), ImageOps.exif_transpose(Image.open(path)))
    assert read_image_size(path, apply_exif=True) == ((16, 32) if orientation >= 5 else (32, 16))
    assert read_image_size(path, apply_exif=False) == open_image(path, apply_exif=False).size


def test_corrupt_exif_decodes_or_raises_error_with_filename(tmp_path):
    path, exif, rng, sizes = tmp_path / "a.jpg", Image.Exif(), np.random.default_rng(0), []
    exif.update({0x0112: 6, 0x010F: "Camera", 0x011A: 72.0})
    exif.get_ifd(0x8825)[2] = (1.0, 2.0, 3.0)
    for _ in range(300):
        corrupted = bytearray(exif.tobytes())
        corrupted[rng.integers(6, len(corrupted))] = rng.integers(13)
        GREY_IMAGE.save(path, exif=bytes(corrupted), dpi=(72, 72))
        try:
            sizes.append(open_image(path).size)
        except ImageDecodeError as error:
            assert "a.jpg" in str(error)
        else:
            assert sizes[-1] == read_image_size(path, apply_exif=True)
    assert sizes.count((16, 32)) > 240  # the header and the orientation's entry are 22 of about 120 bytes


@pytest.mark.parametrize("scale", [0.2, 1, 2.5])
def test_transformed_polygons_align_with_warped_image(scale):
    image, word = Image.new("RGB", (403, 301), (0, 0, 255)), make_box(180, 140, 210, 160)
    image.paste((255, 0, 255), (180, 140, 210, 160))
    checked_count = 0
    for seed in range(10):
        transform = crop_near_text(
            AffineTransform.create_identity(image.size).scale(scale), [word], 512, np.random.default_rng(seed)
        )
        canvas = np.array(transform.warp(image)) / 255
        assert (transform.compute_valid_mask(image.size) != (canvas[..., 2] > 0.5)).mean() < 0.002
        if transform(word).min() > 0 and transform(word).max() < 512:
            centre = [np.average(np.arange(512) + 0.5, weights=canvas[..., 0].sum(axis)) for axis in (0, 1)]
            assert centre == pytest.approx(transform(word).mean(axis=0), abs=0.3)
            checked_count += 1
    assert checked_count >= 5


@pytest.mark.parametrize("index", [0, 1, 2])
def test_colour_jitter_matches_torchvision(index):
    from torchvision.transforms.v2 import functional

    image = Image.fromarray(np.random.default_rng(0).integers(60, 160, (32, 32, 3), dtype=np.uint8))
    factor = 1 + 0.5 * np.random.default_rng(2).uniform(-1, 1, 4)[index]
    assert abs(factor - 1) > 0.1  # otherwise an unchanged image would be within the tolerance
    adjust = (functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation)[index]
    actual = jitter_colour(image, tuple(0.5 * np.eye(4)[index]), np.random.default_rng(2))
    assert np.abs(np.array(actual, int) - np.array(adjust(image, factor))).max() <= 2
