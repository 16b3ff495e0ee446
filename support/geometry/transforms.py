"""The detectors' augmentations. Geometric ones compose into one affine transform, so the image is warped once."""

import math
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageStat

from support.geometry.masks import rasterize_polygon

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


@dataclass(frozen=True)
class AffineTransform:
    """An affine map from a source image to an output canvas."""

    size: np.ndarray  # the canvas's width and height
    matrix: np.ndarray  # (3, 3), from image coordinates (x, y) to canvas coordinates
    visible_box: np.ndarray  # left, top, right, bottom: the image is clipped to this box on the canvas
    nearest: bool = False  # use nearest-neighbour resampling, unless upscaling would cause blocking artifacts

    @classmethod
    def create_identity(cls, size: tuple[int, int]) -> AffineTransform:
        return cls(np.array(size, float), np.eye(3), np.array([0, 0, *size], float))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return points @ self.matrix[:2, :2].T + self.matrix[:2, 2]

    def _compose(self, a: float, b: float, x: float, c: float, d: float, y: float) -> AffineTransform:
        return replace(self, matrix=np.array([[a, b, x], [c, d, y], [0, 0, 1]]) @ self.matrix)

    def scale(self, x: float, y: float | None = None) -> AffineTransform:
        y = x if y is None else y
        scaled = self._compose(x, 0, 0, 0, y, 0)
        return replace(scaled, size=self.size * (x, y), visible_box=self.visible_box * (x, y, x, y))

    def flip(self, rng: np.random.Generator) -> AffineTransform:
        """Flip horizontally with probability 0.5. Call `flip` and `rotate` before `crop`."""
        return self._compose(-1, 0, self.size[0], 0, 1, 0) if rng.random() < 0.5 else self

    def rotate(self, rng: np.random.Generator, max_degrees: float = 10) -> AffineTransform:
        """Rotate about the centre by a uniform angle in ±`max_degrees`, keeping the canvas size."""
        angle, (x, y) = math.radians(rng.uniform(-max_degrees, max_degrees)), self.size / 2
        cos, sin = math.cos(angle), math.sin(angle)
        return self._compose(cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y)

    def crop(self, corner: np.ndarray, size: np.ndarray | float) -> AffineTransform:
        """Crop to `size` from the top-left `corner`. Any area outside the canvas is padded with black."""
        size = np.broadcast_to(size, 2).astype(float)
        visible_box = (self.visible_box - np.tile(corner, 2)).clip(0, np.tile(size, 2))
        return replace(self._compose(1, 0, -corner[0], 0, 1, -corner[1]), size=size, visible_box=visible_box)

    def warp(self, image: Image.Image) -> Image.Image:
        """Render the canvas. Downscaling by 2 or more applies a box filter first, to prevent aliasing of the text."""
        inverse = np.linalg.inv(self.matrix)
        stride = np.hypot(*inverse[:2, :2]).min()  # in image pixels per canvas pixel
        resample = Image.Resampling.NEAREST if self.nearest and stride > 0.7 else Image.Resampling.BILINEAR
        if (factor := int(stride)) > 1:
            image, inverse = image.reduce(factor), np.diag([1 / factor, 1 / factor, 1]) @ inverse
        left, top, right, bottom = self.visible_box.round().astype(int).tolist()
        inverse = inverse @ np.array([[1, 0, left], [0, 1, top], [0, 0, 1]])
        size, coefficients = (right - left, bottom - top), inverse[:2].ravel().tolist()
        canvas = Image.new("RGB", self.size.round().astype(int).tolist())
        canvas.paste(image.transform(size, Image.Transform.AFFINE, coefficients, resample), (left, top))
        return canvas

    def compute_valid_mask(self, image_size: tuple[int, int]) -> np.ndarray:
        """Whether each canvas pixel comes from the image, rather than from padding added by `crop` or `rotate`."""
        (width, height), (left, top, right, bottom) = image_size, self.visible_box.round().astype(int).tolist()
        mask, window = np.zeros(self.size[::-1].round().astype(int), bool), (slice(top, bottom), slice(left, right))
        corners = np.array([[0, 0], [width, 0], [width, height], [0, height]], float)
        mask[window] = rasterize_polygon(self(corners), window)
        return mask


def crop_near_text(
    transform: AffineTransform, words: list[np.ndarray], size: int, rng: np.random.Generator
) -> AffineTransform:
    """For crops smaller than the recipe's. Text stays near its test-time scale; 7 in 8 crops contain a word."""
    transform = transform.flip(rng).rotate(rng).scale(math.exp(rng.uniform(-0.35, 0.45)))
    max_offset = transform.size - size
    corner = rng.random(2) * max_offset
    if words and rng.random() < 7 / 8:
        corner = transform(words[rng.integers(len(words))]).mean(axis=0) - rng.uniform(0.15, 0.85, 2) * size
    return transform.crop(corner.clip(np.minimum(max_offset, 0), np.maximum(max_offset, 0)), size)


def jitter_colour(image: Image.Image, strengths: tuple[float, ...], rng: np.random.Generator) -> Image.Image:
    """Random brightness, contrast, saturation and hue, as one colour matrix. Hue rotates RGB about its grey axis."""
    if not any(strengths):
        return image
    brightness, contrast, saturation, hue = 1 + rng.uniform(-1, 1, 4) * strengths
    cos, sin, eye = math.cos(2 * math.pi * hue), math.sin(2 * math.pi * hue), np.eye(3)
    hue_rotation = cos * eye + (1 - cos) / 3 + sin * np.cross(eye, np.full(3, 3**-0.5))
    matrix = brightness * contrast * hue_rotation @ (saturation * eye + (1 - saturation) * LUMA_WEIGHTS)
    mean_luma = brightness * LUMA_WEIGHTS @ ImageStat.Stat(image.resize((32, 32), Image.Resampling.NEAREST)).mean
    bias = np.full(3, (1 - contrast) * mean_luma)
    return image.convert("RGB", tuple(np.column_stack([matrix, bias]).ravel().tolist()))
