"""Visualization: polygon and attention overlays, line plots and image grids."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

MAX_SIDE = 2048  # larger images are downscaled before drawing
PLOT_SIZE = 320
CURVE_COLOURS = ("#1764ab", "#d95f02", "#1b9e77", "#7570b3")


def draw_polygons(image: Image.Image, polygons: Iterable[tuple[np.ndarray, str]]) -> Image.Image:
    """Return a copy of `image` with each polygon drawn in its colour."""
    factor = -(-max(image.size) // MAX_SIDE)
    canvas = image.reduce(factor)
    draw, line_width = ImageDraw.Draw(canvas), max(2, max(canvas.size) // 500)
    for polygon, colour in polygons:
        points = (polygon / factor).clip(-MAX_SIDE, 2 * MAX_SIDE).ravel().tolist()
        if points:
            draw.line(points + points[:2], colour, line_width)
    return canvas


def overlay_heatmap(image: Image.Image, weights: np.ndarray) -> Image.Image:
    """Return `image` darkened except where the low-resolution map `weights` is high."""
    size = (512, 512)
    alpha = Image.fromarray((50 + 205 * weights / weights.max()).astype(np.uint8)).resize(size)
    return Image.composite(image.resize(size), Image.new("RGB", size), alpha)


def plot_curves(curves: dict[str, list[tuple[float, float]]]) -> Image.Image:
    """Plot each named list of (step, value) points in `curves`. Both axes start at 0."""
    canvas, margin = Image.new("RGB", (PLOT_SIZE, PLOT_SIZE), "white"), 36
    draw, end = ImageDraw.Draw(canvas), PLOT_SIZE - margin
    limits = np.max([point for points in curves.values() for point in points], axis=0)
    limits = np.where(limits > 0, limits, 1)
    draw.rectangle((margin, 8, end + 28, end), outline="grey")
    labels = ((4, 4), f"{limits[1]:.3g}"), ((24, end), "0"), ((end - 30, end + 2), f"step {limits[0]:.0f}")
    for position, label in labels:
        draw.text(position, label, "black")
    for i, ((name, points), colour) in enumerate(zip(curves.items(), itertools.cycle(CURVE_COLOURS))):
        pixels = (np.array(points) / limits * (end - 8, 8 - end) + (margin, end)).tolist()
        draw.line([tuple(pixel) for pixel in pixels], colour, 2)
        draw.circle(pixels[-1], 3, colour)
        draw.text((margin + (end - 8) // len(curves) * i, end + 18), name, colour)
    return canvas


def make_image_grid(rows: Sequence[Sequence[tuple[str, Image.Image]]], cell_size: int = 256) -> Image.Image:
    """Arrange `rows` of (title, image) in a grid, each image resized to a square of `cell_size` below its title."""
    title_height, font = 20, ImageFont.load_default(14)
    grid = Image.new(
        "RGB", ((cell_size + 4) * max(map(len, rows)) - 4, (cell_size + title_height) * len(rows)), "white"
    )
    for y, row in enumerate(rows):
        for x, (title, image) in enumerate(row):
            left, top = x * (cell_size + 4), y * (cell_size + title_height)
            ImageDraw.Draw(grid).text((left + 2, top + 2), title, "black", font)
            grid.paste(image.resize((cell_size, cell_size)), (left, top + title_height))
    return grid
