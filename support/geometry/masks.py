"""Rasterization and contour extraction. Pixel [row, column] is the unit square centred at (column + ½, row + ½)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from support.geometry.polygons import (
    compute_convex_hull,
    compute_min_area_rectangle,
    compute_squared_segment_distance,
    get_next_vertices,
    is_simple_polygon,
    simplify_polygon,
)

Window = tuple[slice, slice]  # rows and columns of a map


def compute_window(polygon: np.ndarray, margin: float, shape: tuple[int, ...]) -> Window:
    """The bounding box of `polygon`, padded by `margin` and clipped to `shape`, which bounds memory for any vertex."""
    low = np.floor(polygon.min(axis=0) - margin).clip(0, shape[::-1]).astype(int).tolist()
    high = np.ceil(polygon.max(axis=0) + margin).clip(0, shape[::-1]).astype(int).tolist()
    return slice(low[1], high[1]), slice(low[0], high[0])


def _compute_pixel_centres(window: Window) -> tuple[np.ndarray, np.ndarray]:
    y, x = (np.arange(axis.start, axis.stop, dtype=np.float32) + 0.5 for axis in window)
    return x, y[:, None]


def rasterize_polygon(polygon: np.ndarray, window: Window) -> np.ndarray:
    """Whether each pixel's centre is in the polygon: an odd number of edges lie to its left."""
    x, y = _compute_pixel_centres(window)
    (x0, y0), (x1, y1) = polygon.T, get_next_vertices(polygon).T
    rows, edges = np.nonzero((y0 <= y) != (y1 <= y))
    crossing_x = x0[edges] + (y[rows, 0] - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
    flat_indices = rows * len(x) + np.searchsorted(x, crossing_x)
    toggles = np.sort(np.concatenate([[0], flat_indices, [len(y) * len(x)]]))
    return np.repeat(np.arange(len(toggles) - 1) % 2 == 1, np.diff(toggles)).reshape(len(y), len(x))


def fill_polygon(canvas: np.ndarray, polygon: np.ndarray, value: float) -> None:
    window = compute_window(polygon, 0, canvas.shape)
    canvas[window][rasterize_polygon(polygon, window)] = value


def compute_signed_distance(polygon: np.ndarray, window: Window) -> np.ndarray:
    """Each pixel's distance to the boundary, negative outside. `distance >= d` erodes by d, or dilates if d < 0."""
    x, y = _compute_pixel_centres(window)
    distances = np.full((len(y), len(x)), np.inf, np.float32)
    for start, end in zip(polygon.tolist(), get_next_vertices(polygon).tolist()):
        np.minimum(distances, compute_squared_segment_distance(x, y, start, end), out=distances)
    np.sqrt(distances, out=distances)
    return np.where(rasterize_polygon(polygon, window), distances, -distances)


def _mark_run_starts(pixels: np.ndarray, width: int) -> np.ndarray:
    """Whether each flat index in `pixels` starts a run of consecutive pixels in a row."""
    is_start = pixels % width == 0
    is_start[1:] |= pixels[1:] != pixels[:-1] + 1
    is_start[:1] = True
    return is_start


def label_components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat indices of the nonzero pixels, and their 4-connected component labels, from 0 in row-major order."""
    pixels, width = np.flatnonzero(mask), mask.shape[1]
    starts = np.flatnonzero(_mark_run_starts(pixels, width))
    lengths = np.concatenate([starts[1:], [len(pixels)]]) - starts
    left = pixels[starts]
    right = left + lengths
    # Each run is adjacent to a contiguous range of the runs in the row above. Enumerate those pairs.
    first, last = np.searchsorted(right, left - width, side="right"), np.searchsorted(left, right - width)
    counts = last - first
    below = np.repeat(np.arange(len(left)), counts)
    above = np.arange(len(below)) + np.repeat(first - (counts.cumsum() - counts), counts)
    root = np.arange(len(left))
    while len(below):  # vectorized union-find: link the larger root to the smaller, then compress the paths
        a, b = root[above], root[below]
        np.minimum.at(root, np.maximum(a, b), np.minimum(a, b))
        for _ in range(len(root).bit_length()):  # each iteration halves every path
            root = root[root]
        disjoint = root[above] != root[below]
        above, below = above[disjoint], below[disjoint]
    root_labels = (root == np.arange(len(left))).cumsum() - 1
    return pixels, np.repeat(root_labels[root], lengths)


def keep_largest_component(mask: np.ndarray) -> np.ndarray:
    pixels, labels = label_components(mask)
    component = np.zeros(mask.shape, bool)
    component.flat[pixels[labels == np.bincount(labels, minlength=1).argmax()]] = True
    return component


@dataclass
class Region:
    """A 4-connected set of pixels, in row-major order."""

    rows: np.ndarray
    columns: np.ndarray
    score: float = 1.0

    def compute_min_area_rectangle(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Only a row's two endpoints can be hull vertices, and only where they differ from the adjacent row's."""
        row_starts = (np.flatnonzero(self.rows[1:] != self.rows[:-1]) + 1).tolist()
        top, points = int(self.rows[0]), []
        left, right = self.columns[[0, *row_starts]], self.columns[[*(start - 1 for start in row_starts), -1]] + 1
        for ends in (left.tolist(), right.tolist()):
            points += [(x, top + i) for i, x in enumerate(ends) if i == 0 or x != ends[i - 1]]
            points += [(x, top + i + 1) for i, x in enumerate(ends) if i == len(ends) - 1 or x != ends[i + 1]]
        return compute_min_area_rectangle(np.array(points, float))

    def trace_contour(self) -> np.ndarray:
        """The outer contour along pixel edges, clockwise. It encloses any holes and never touches itself."""
        left, top = int(self.columns.min()) - 1, int(self.rows[0]) - 1
        width = int(self.columns.max()) - left + 2
        mask = np.zeros((self.rows[-1] - top + 2, width), np.uint8)
        mask[self.rows - top, self.columns - left] = 1
        # Traverse pixel corners with the region on the right. A corner has the index of the pixel at its lower right.
        is_set, steps = mask.tobytes(), (1, width, -1, -width)  # east, south, west, north
        front_right = (0, -1, -width - 1, -width)
        start = corner = width + int(self.columns[0]) - left
        corners, direction = [start], 0
        while (corner := corner + steps[direction]) != start:
            if is_set[corner + front_right[direction - 1]]:
                direction = (direction - 1) % 4
            elif not is_set[corner + front_right[direction]]:
                direction = (direction + 1) % 4
            else:
                continue
            corners.append(corner)
        rows, columns = np.divmod(corners, width)
        return np.stack([columns + left, rows + top], axis=1).astype(float)

    def approximate_contour(self, tolerance: float) -> np.ndarray:
        """A simple polygon with few vertices, within `tolerance` of the contour if possible, else the convex hull."""
        contour = self.trace_contour()
        tolerance = max(tolerance, len(contour) / 1000)  # only noise has so many corners
        for current_tolerance in (tolerance, tolerance / 2):
            polygon = simplify_polygon(contour, current_tolerance)
            if 3 < len(polygon) <= 500 and is_simple_polygon(polygon):
                return polygon
        return compute_convex_hull(contour)


def extract_regions(
    pixels: np.ndarray, labels: np.ndarray, probability: np.ndarray, min_area: int, min_score: float
) -> Iterator[Region]:
    """Yield the labelled regions with at least `min_area` pixels and a mean `probability` of at least `min_score`."""
    areas = np.bincount(labels)
    scores = np.bincount(labels, probability.ravel()[pixels]) / np.maximum(areas, 1)
    rows, columns = np.divmod(pixels[np.argsort(labels, kind="stable")], probability.shape[1])
    ends = areas.cumsum()
    for label in np.flatnonzero((areas >= min_area) & (scores >= min_score)).tolist():
        span = slice(ends[label] - areas[label], ends[label])
        yield Region(rows[span], columns[span], float(scores[label]))


def dilate_polygon(polygon: np.ndarray, distance: float) -> np.ndarray:
    """The contour of all points within `distance` of `polygon`, accurate to about `distance` / 8 or one pixel."""
    low, high = polygon.min(axis=0) - distance, polygon.max(axis=0) + distance
    cell_size = max(0.5, distance / 12, math.sqrt((high - low).prod() * len(polygon) / 4e6))
    width, height = np.ceil((high - low) / cell_size).astype(int).tolist()
    window = slice(0, height), slice(0, width)
    dilated = compute_signed_distance((polygon - low) / cell_size, window) >= -max(distance / cell_size, 1)
    rows, columns = np.nonzero(dilated)
    return Region(rows, columns).approximate_contour(1.5) * cell_size + low
