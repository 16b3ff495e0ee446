"""Decode common image formats to 8-bit RGB, handling EXIF orientation, high bit depths and transparency."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageStat

from support.errors import UserError

IMAGE_SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp")
IMAGE_SUFFIXES += (".avif", ".heic", ".heif")  # HEIF cannot be decoded, but must raise an error, not be skipped
ALLOWED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF")  # Pillow's EPS decoder runs a subprocess
# EXIF orientation -> the transposition that applies it. From 5 on, width and height are swapped.
EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageDecodeError(UserError):
    pass


@contextmanager
def _open_image_file(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=ALLOWED_FORMATS) as image:
            yield image
    except MemoryError:
        raise
    except Exception as error:  # a corrupt file can make a decoder raise almost any exception type
        raise ImageDecodeError(
            f"{path}: cannot read this image ({error}); save it as JPEG or PNG, or remove it"
        ) from error


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation still to be applied: 1 (identity) to 8. Pillow already applies it for TIFF."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except IndexError:  # the tag is present but has no value
        return 1
    return int(orientation) if orientation in EXIF_TRANSPOSITIONS and image.format != "TIFF" else 1


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, this does not re-encode the other tags, which fails if one is corrupt."""
    orientation = _read_orientation(image)
    return image if orientation == 1 else image.transpose(EXIF_TRANSPOSITIONS[orientation])


def read_image_size(path: Path, apply_exif: bool) -> tuple[int, int]:
    """Return the (width, height) of `open_image(path, apply_exif)`, reading only the header."""
    with _open_image_file(path) as image:
        return (image.height, image.width) if apply_exif and _read_orientation(image) >= 5 else image.size


def open_image(path: Path, apply_exif: bool = True, min_size: tuple[int, int] | None = None) -> Image.Image:
    """Decode `path` to RGB. A JPEG much larger than `min_size` (width, height) is decoded at reduced resolution."""
    with _open_image_file(path) as image:
        if min_size:
            image.draft(None, (min_size[1], min_size[0]) if apply_exif and _read_orientation(image) >= 5 else min_size)
        image.load()
        return convert_to_rgb(apply_exif_orientation(image) if apply_exif else image)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """`Image.convert` alone clips 16-bit greyscale to white, and makes black text on transparency all black."""
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(0)
        max_value = float(values.max())
        white_level = 1 if image.mode == "F" and max_value <= 1 else 2 ** max(8, int(max_value).bit_length()) - 1
        image = Image.fromarray((values * (255 / white_level)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        is_light = alpha.getbbox() and ImageStat.Stat(image.convert("L"), alpha).mean[0] > 127
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")
