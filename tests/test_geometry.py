"""Seeded property tests against shapely and OpenCV. Small integer grids give shared edges and touching corners."""

import numpy as np
import pytest
from helpers import import_oracle, make_box

from support.geometry.masks import (
    compute_signed_distance,
    dilate_polygon,
    extract_regions,
    fill_polygon,
    label_components,
)
from support.geometry.polygons import (
    compute_area,
    compute_convex_hull,
    compute_convex_ious,
    compute_intersection_areas,
    compute_min_area_rectangle,
    compute_perimeter,
    compute_signed_area,
    is_simple_polygon,
    make_rectangle,
    simplify_polygon,
)

shapely, cv2 = import_oracle("shapely"), import_oracle("cv2")


def make_star_polygon(rng, vertex_count, radius=30):
    """A simple polygon, usually concave."""
    angles = (np.arange(vertex_count) + rng.uniform(0, 0.9, vertex_count)) * 2 * np.pi / vertex_count
    radii = rng.uniform(0.3, 1, (vertex_count, 1)) * radius
    return radii * np.stack([np.cos(angles), np.sin(angles)], 1) + rng.uniform(30, 50, 2)


def compute_even_odd_interior(points):
    """The polygon's even-odd interior: the symmetric difference of a fan of triangles."""
    shape = shapely.Polygon()
    for a, b in zip(points[1:], points[2:]):
        if (triangle := shapely.Polygon([points[0], a, b])).area:
            shape = shape.symmetric_difference(triangle, grid_size=1e-9).buffer(0)
    return shape


def make_random_mask(rng, shape=(40, 50)):
    return cv2.blur(rng.random(shape), (int(rng.integers(1, 5)),) * 2) > rng.uniform(0.45, 0.55)


def extract_mask_regions(mask):
    return list(extract_regions(*label_components(mask), mask, 1, 0))


def test_intersection_areas_match_shapely_for_concave_polygons():
    rng = np.random.default_rng(0)
    a, b = ([make_star_polygon(rng, rng.integers(4, 40))[:: rng.choice([1, -1])] for _ in range(300)] for _ in range(2))
    expected = [shapely.Polygon(p).intersection(shapely.Polygon(q)).area for p, q in zip(a, b)]
    assert compute_intersection_areas(a, b) == pytest.approx(expected, abs=1e-5)
    assert compute_intersection_areas(a, a) == pytest.approx([shapely.Polygon(p).area for p in a], abs=1e-5)


def test_intersection_areas_match_shapely_for_shared_edges_and_self_intersections():
    rng = np.random.default_rng(1)
    a, b = ([rng.integers(5, size=(rng.integers(1, 8), 2)).astype(float) for _ in range(600)] for _ in range(2))
    interiors = zip(map(compute_even_odd_interior, a), map(compute_even_odd_interior, b))
    expected = [p.intersection(q, grid_size=1e-9).area for p, q in interiors]
    assert compute_intersection_areas(a, b) == pytest.approx(expected, abs=1e-5)


def test_simplicity_area_and_perimeter_match_shapely():
    rng = np.random.default_rng(2)
    for _ in range(1500):
        points = rng.integers(5, size=(rng.integers(3, 7), 2)).astype(float)
        shape = shapely.Polygon(points)
        assert is_simple_polygon(points) == shape.is_valid, points
        assert (compute_area(points), compute_perimeter(points)) == pytest.approx((shape.area, shape.length))


def test_convex_ious_match_shapely_including_identical_and_touching_boxes():
    rng = np.random.default_rng(3)
    rotated = make_rectangle(
        rng.uniform(0, 30, (2, 500, 2)), rng.uniform(1, 40, (2, 500, 2)), rng.uniform(-2, 2, (2, 500))
    )
    axis_aligned = make_rectangle(
        rng.integers(4, size=(2, 500, 2)), 2 * rng.integers(1, 3, (2, 500, 2)), np.zeros((2, 500))
    )
    for a, b in (rotated, axis_aligned + 1000, (rotated[0], rotated[0]), (rotated[0], rotated[1, :, ::-1])):
        p, q = shapely.polygons(a), shapely.polygons(b)
        expected = shapely.area(shapely.intersection(p, q)) / shapely.area(shapely.union(p, q))
        assert compute_convex_ious(a, b) == pytest.approx(expected, abs=1e-5)


def test_convex_hull_and_min_area_rectangle_match_shapely_and_opencv():
    rng = np.random.default_rng(4)
    for _ in range(300):
        points = rng.integers(20, size=(rng.integers(1, 15), 2)).astype(float)
        centre, size, angle = compute_min_area_rectangle(points)
        assert size.prod() == pytest.approx(np.prod(cv2.minAreaRect(points.astype("f"))[1]), abs=1e-3)
        corners = make_rectangle(centre, size, angle)
        assert shapely.MultiPoint(corners).convex_hull.buffer(1e-6).contains(shapely.MultiPoint(points))
        assert compute_signed_area(compute_convex_hull(points)) == shapely.MultiPoint(points).convex_hull.area


def test_signed_distance_matches_shapely_distance_and_buffer():
    rng, (y, x) = np.random.default_rng(5), np.mgrid[:80, :90] + 0.5
    for _ in range(20):
        shape = shapely.Polygon(points := make_star_polygon(rng, rng.integers(4, 14)))
        distances = compute_signed_distance(points, (slice(0, 80), slice(0, 90)))
        assert np.abs(distances) == pytest.approx(shapely.distance(shape.exterior, shapely.points(x, y)), abs=1e-3)
        for offset in (-5, 0, 3):
            assert ((distances >= offset) != shapely.contains_xy(shape.buffer(-offset, 64), x, y)).sum() <= 2


def test_dilate_polygon_matches_shapely_buffer():
    rng = np.random.default_rng(6)
    for distance in (0.5, 2, 7, 20, 60) * 6:
        points = make_star_polygon(rng, rng.integers(4, 14))
        actual = shapely.Polygon(dilate_polygon(points, distance))
        expected = shapely.Polygon(shapely.Polygon(points).buffer(distance).exterior)
        assert actual.is_valid and actual.intersection(expected).area / actual.union(expected).area > 0.92


def test_fill_polygon_clips_out_of_bounds_vertices():
    canvas = np.zeros((10, 20), bool)
    fill_polygon(canvas, make_box(-5, -1, 4e6, 4e6), True)
    fill_polygon(canvas, make_box(30, 30, 40, 40), False)
    assert canvas.all()


def test_label_components_matches_opencv():
    rng = np.random.default_rng(7)
    edge_cases = [np.ones((3, 1), bool), np.ones((1, 3), bool), np.zeros((3, 3), bool)]
    for mask in [make_random_mask(rng) for _ in range(60)] + edge_cases:
        label_count, expected = cv2.connectedComponents(mask.astype(np.uint8), connectivity=4)
        pixels, labels = label_components(mask)
        assert len(set(labels)) == len(set(zip(labels, expected.ravel()[pixels]))) == label_count - 1
        assert len(pixels) == mask.sum()


def test_region_contours_and_rectangles_match_shapely_and_opencv():
    rng = np.random.default_rng(8)
    regions = [region for _ in range(12) for region in extract_mask_regions(make_random_mask(rng))]
    assert len(regions) >= 12
    for region in regions:
        pixels = shapely.union_all(shapely.box(region.columns, region.rows, region.columns + 1, region.rows + 1))
        contour = shapely.Polygon(region.trace_contour())
        assert contour.is_valid and contour.equals(shapely.Polygon(pixels.exterior))
        assert shapely.Polygon(region.approximate_contour(1.0)).is_valid
        corners = np.array(pixels.exterior.coords, "f")
        expected_area = np.prod(cv2.minAreaRect(corners)[1])
        assert region.compute_min_area_rectangle()[1].prod() == pytest.approx(expected_area, rel=1e-4)


def test_simplify_polygon_stays_within_tolerance():
    rng = np.random.default_rng(9)
    for _ in range(30):
        points = make_star_polygon(rng, 60)
        simplified = simplify_polygon(points, 4)
        assert len(simplified) < 60
        assert shapely.distance(shapely.LinearRing(simplified), shapely.points(points)).max() <= 4
