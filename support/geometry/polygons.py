"""Polygons as (n, 2) arrays of x, y, with y pointing down: areas, exact intersections, hulls and rectangles."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from support.errors import require

MAX_CROSSINGS = 50_000  # between the edges of two polygons; real text polygons have dozens
CHUNK_ELEMENTS = 2**19  # array elements processed per chunk, which bounds memory use


def get_next_vertices(points: np.ndarray) -> np.ndarray:
    """Return the successor of each vertex of `points` (..., n, 2)."""
    return np.concatenate([points[..., 1:, :], points[..., :1, :]], axis=-2)


def compute_cross_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def compute_signed_area(polygons: np.ndarray) -> np.ndarray:
    """The shoelace formula for `polygons` (..., n, 2): positive when clockwise on screen."""
    return compute_cross_product(polygons, get_next_vertices(polygons)).sum(axis=-1) / 2


def compute_area(polygon: np.ndarray) -> float:
    return abs(float(compute_signed_area(polygon)))


def compute_perimeter(polygon: np.ndarray) -> float:
    return float(np.hypot(*(get_next_vertices(polygon) - polygon).T).sum())


def _find_edge_crossings(starts: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """For each pair of `edges` (..., E, 2), return the x coordinate of their proper intersection, or NaN."""
    i, j = np.nonzero(np.arange(edges.shape[-2])[:, None] < np.arange(edges.shape[-2]))
    (x, y), (dx, dy) = np.ascontiguousarray(starts.T), np.ascontiguousarray(edges.T)
    offset_x, offset_y, dx_i, dy_i, dx_j, dy_j = x[j] - x[i], y[j] - y[i], dx[i], dy[i], dx[j], dy[j]
    with np.errstate(divide="ignore", invalid="ignore"):
        determinant = dx_i * dy_j - dy_i * dx_j
        t = (offset_x * dy_j - offset_y * dx_j) / determinant  # parameter along edge i
        u = (offset_x * dy_i - offset_y * dx_i) / determinant  # parameter along edge j
        return np.where(np.maximum(np.abs(t - 0.5), np.abs(u - 0.5)) < 0.5 - 1e-12, x[i] + t * dx_i, np.nan).T


def is_simple_polygon(polygon: np.ndarray) -> bool:
    """Whether `polygon` has an interior and never crosses or touches itself, ignoring consecutive duplicates."""
    polygon = polygon[(polygon != get_next_vertices(polygon)).any(axis=1)]
    if len(polygon) < 3:
        return False
    edges, offsets = get_next_vertices(polygon) - polygon, polygon - polygon[:, None]  # offsets: [edge, vertex]
    t = (offsets * edges[:, None]).sum(axis=2) / (edges**2).sum(axis=1)[:, None]
    on_edge = (np.abs(compute_cross_product(offsets, edges[:, None])) < 1e-9) & (np.abs(t - 0.5) < 0.5 + 1e-9)
    return on_edge.sum() == 2 * len(polygon) and bool(np.isnan(_find_edge_crossings(polygon, edges)).all())


def _integrate_slabs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the intersection areas of the even-odd interiors of a (P, n, 2) and b (P, m, 2).

    Partition the plane into vertical slabs at every vertex and crossing. No edges cross inside a slab, so there the
    intersection is a set of trapezoids, whose area is the slab's width times their total height at its midline.
    """
    starts = np.concatenate([a, b], axis=1)  # (P, E, 2)
    ends = np.concatenate([get_next_vertices(a), get_next_vertices(b)], axis=1)
    (x, y), (dx, dy) = starts.transpose(2, 0, 1), (ends - starts).transpose(2, 0, 1)
    crossings = _find_edge_crossings(starts, ends - starts)
    max_crossings = int((~np.isnan(crossings)).sum(axis=1).max())
    message = f"two polygons have more than {MAX_CROSSINGS:,} edge crossings; they are not valid text contours"
    require(max_crossings <= MAX_CROSSINGS, message)
    bounds = np.sort(np.concatenate([x, crossings], axis=1))[:, : x.shape[1] + max_crossings]  # NaN sorts last
    left, right = np.maximum(a[..., :1].min(1), b[..., :1].min(1)), np.minimum(a[..., :1].max(1), b[..., :1].max(1))
    bounds = bounds.clip(left, right)  # only slabs within the x range of both polygons contribute
    pairs, slabs = np.nonzero(np.diff(bounds) > 0)
    slope, areas = dy / np.where(dx == 0, 1, dx), np.zeros(len(a))
    chunk_size = max(1, CHUNK_ELEMENTS // 16 // x.shape[1])
    for offset in range(0, len(pairs), chunk_size):
        p, k = pairs[offset : offset + chunk_size], slabs[offset : offset + chunk_size]
        mid_x = (bounds[p, k] + bounds[p, k + 1])[:, None] / 2  # (slabs, 1)
        spans_slab = (x[p] <= mid_x) != (ends[p, :, 0] <= mid_x)  # (slabs, E)
        heights = np.where(spans_slab, y[p] + (mid_x - x[p]) * slope[p], 1e30)
        order = heights.argsort(axis=1)
        in_a = np.logical_xor.accumulate(order < a.shape[1], axis=1)
        in_b = np.logical_xor.accumulate(order >= a.shape[1], axis=1)
        heights = np.take_along_axis(heights, order, axis=1)
        inside = (in_a & in_b & (heights < 1e30))[:, :-1]
        areas += np.bincount(p, (inside * np.diff(heights)).sum(axis=1) * (bounds[p, k + 1] - bounds[p, k]), len(a))
    return areas


def _pad_polygons(polygons: Sequence[np.ndarray], vertex_count: int) -> np.ndarray:
    """Pad to (P, vertex_count, 2) by repeating the last vertex, which leaves the geometry unchanged."""
    padded = [p if len(p) == vertex_count else p[np.minimum(np.arange(vertex_count), len(p) - 1)] for p in polygons]
    return np.array(padded, float)


def compute_intersection_areas(a: Sequence[np.ndarray], b: Sequence[np.ndarray]) -> np.ndarray:
    """The exact area of a[i] ∩ b[i], for any polygons: concave, touching or self-intersecting."""
    groups, areas = defaultdict(list), np.zeros(len(a))  # pair indices, grouped by padded vertex counts
    for i, (p, q) in enumerate(zip(a, b)):
        if min(len(p), len(q)) >= 3:
            groups[len(p) + -len(p) % 4, len(q) + -len(q) % 4].append(i)
    for (n, m), indices in groups.items():
        for offset in range(0, len(indices), chunk_size := max(1, CHUNK_ELEMENTS // (n + m) ** 2 // 8)):
            chunk = indices[offset : offset + chunk_size]
            padded_a, padded_b = _pad_polygons([a[i] for i in chunk], n), _pad_polygons([b[i] for i in chunk], m)
            areas[chunk] = _integrate_slabs(padded_a, padded_b)
    return areas.round(6)  # so that floating-point error does not decide a match at an IoU of exactly 0.5


def compute_convex_ious(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """IoU of convex a[i] and b[i], both (P, n, 2), to within 1e-5. For NMS: 10 times faster than the exact method.

    The intersection is bounded by a's edges clipped to b and b's clipped to a. Its shoelace sum is order-independent.
    """
    centre = b.mean(axis=1, keepdims=True)
    pairs = np.stack([a - centre + (1.3e-7, 0.7e-7), (b - centre) * (1 - 1e-7)])  # perturbed so no edges coincide
    areas = compute_signed_area(pairs)  # (2, P)
    pairs = np.where(areas[..., None, None] < 0, pairs[:, :, ::-1], pairs)
    x, y = np.ascontiguousarray(pairs.transpose(3, 2, 0, 1))  # (n, 2, P)
    x1, y1 = np.ascontiguousarray(get_next_vertices(pairs).transpose(3, 2, 0, 1))
    ox, oy, odx, ody = (v[:, None, ::-1] for v in (x, y, x1 - x, y1 - y))  # the other polygon's edges
    start_side = odx * (y - oy) - ody * (x - ox)  # (other's edge, vertex, 2, P): positive on the edge's inner side
    end_side = np.roll(start_side, -1, axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        t = start_side / (start_side - end_side)
    t_enter = np.where(start_side < 0, np.where(end_side < 0, 1, t), 0).max(axis=0)
    t_exit = np.where(end_side < 0, np.where(start_side < 0, 0, t), 1).min(axis=0)
    intersections = ((t_exit - t_enter).clip(0) * (x * y1 - y * x1)).sum(axis=(0, 1)) / 2
    intersections = intersections.clip(0, np.abs(areas).min(axis=0))
    return intersections / np.maximum(np.abs(areas).sum(axis=0) - intersections, 1e-9)


def compute_bounding_boxes(polygons: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """(P, 4) of left, top, right, bottom. Every polygon must have at least one vertex."""
    if not len(polygons):
        return np.zeros((0, 4))
    if isinstance(polygons, np.ndarray):
        return np.concatenate([polygons.min(axis=1), polygons.max(axis=1)], axis=1)
    points, starts = np.concatenate(polygons), np.cumsum([0, *map(len, polygons[:-1])])
    return np.concatenate([np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)], axis=1)


def find_overlapping_boxes(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index pairs (i, j), in row-major order, at which the bounding boxes a[i] and b[j] overlap."""
    i, j = np.nonzero((a[:, None, 1] < b[:, 3].copy()) & (b[:, 1].copy() < a[:, None, 3]))
    keep = (a[i, 0] < b[j, 2]) & (b[j, 0] < a[i, 2])
    return i[keep], j[keep]


def compute_convex_hull(points: np.ndarray) -> np.ndarray:
    """Andrew's monotone chain; clockwise on screen."""
    sorted_points, hull = sorted(points.tolist()), []
    for sweep in (sorted_points, sorted_points[::-1]):
        chain: list[list[float]] = []
        for point in sweep:
            while len(chain) > 1:
                (ax, ay), (bx, by) = chain[-2:]
                if (bx - ax) * (point[1] - ay) > (by - ay) * (point[0] - ax):
                    break
                chain.pop()
            chain.append(point)
        hull += chain[:-1]
    return np.array(hull or sorted_points, float)


def make_rectangle(centre: np.ndarray, size: np.ndarray, angle: np.ndarray | float) -> np.ndarray:
    """Corners (..., 4, 2), clockwise from the top left. A positive `angle` rotates clockwise on screen."""
    x, y = size[..., :1] * (-0.5, 0.5, 0.5, -0.5), size[..., 1:] * (-0.5, -0.5, 0.5, 0.5)
    cos, sin = np.asarray(np.cos(angle))[..., None], np.asarray(np.sin(angle))[..., None]
    return np.stack([x * cos - y * sin, x * sin + y * cos], axis=-1) + centre[..., None, :]


def compute_min_area_rectangle(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The centre, (width, height) and angle, in ±45°, of the minimum-area rectangle that encloses `points`.

    One of its sides is collinear with an edge of the convex hull, so the angle of each hull edge is a candidate.
    """
    hull = compute_convex_hull(points).view(complex)[:, 0]  # x + iy, so that rotation is multiplication
    angles = (np.angle(hull - np.concatenate([hull[1:], hull[:1]])) + np.pi / 4) % (np.pi / 2) - np.pi / 4
    rotated = (hull[:, None] * np.exp(-1j * angles)).view(float).reshape(len(hull), -1, 2)  # (points, angles, 2)
    low, high = rotated.min(axis=0), rotated.max(axis=0)
    index = (high - low).prod(axis=1).argmin()
    centre = complex(*(low[index] + high[index]) / 2) * np.exp(1j * angles[index])
    return np.array([centre.real, centre.imag]), high[index] - low[index], float(angles[index])


def compute_squared_segment_distance(
    x: np.ndarray, y: np.ndarray, start: Sequence[float], end: Sequence[float]
) -> np.ndarray:
    """The squared distance from the points (x, y), which broadcast, to a line segment."""
    x, y, dx, dy = x - start[0], y - start[1], end[0] - start[0], end[1] - start[1]
    scale = 1 / max(dx * dx + dy * dy, 1e-12)
    t = (x * (dx * scale) + y * (dy * scale)).clip(0, 1)
    return (x - t * dx) ** 2 + (y - t * dy) ** 2


def simplify_polygon(polygon: np.ndarray, tolerance: float) -> np.ndarray:
    """Douglas-Peucker: split each span at the vertex farthest from its chord, while that exceeds `tolerance`."""
    ring = np.concatenate([polygon, polygon[:1]])
    kept_indices, spans = [0], [(0, len(polygon))]
    while spans:
        first, last = spans.pop()
        if last - first > 1:
            interior, start, end = ring[first + 1 : last], ring[first].tolist(), ring[last].tolist()
            squared_distances = compute_squared_segment_distance(interior[:, 0], interior[:, 1], start, end)
            if squared_distances.max() > tolerance**2:
                kept_indices.append(farthest := first + 1 + int(squared_distances.argmax()))
                spans += [(first, farthest), (farthest, last)]
    return polygon[sorted(kept_indices)]
