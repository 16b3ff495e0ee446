"""Labels -> ideal maps -> polygons, for all three detectors; and the vectorized decoders against their references.

The references use `compute_convex_ious` and `label_components`; test_geometry.py checks those with shapely and OpenCV.
"""

import math

import numpy as np
import pytest
from helpers import decode_ideal_maps, import_oracle, make_box, make_recipe, score_polygons

import finetune_east
from benchmarks.inputs import generate_ideal_maps
from finetune_east import EAST, NMS_IOU, apply_locality_aware_nms_reference
from finetune_psenet import MIN_AREA, expand_kernels_reference
from support.datasets.discovery import read_dataset
from support.datasets.structures import Instance, Sample
from support.fileio.images import read_image_size
from support.geometry.polygons import make_rectangle
from support.geometry.postprocess import apply_nms, expand_kernels, merge_adjacent_boxes

shapely, cv2 = import_oracle("shapely"), import_oracle("cv2")
DETECTOR_NAMES = ["east", "psenet", "db"]


def compute_iou(a, b):
    a, b = shapely.Polygon(a), shapely.Polygon(b)
    intersection_area = a.intersection(b).area
    return intersection_area / (a.area + b.area - intersection_area)


@pytest.mark.parametrize("recipe", ["icdar2015", "custom"])
@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_decoding_recovers_word_for_every_vertex_order_and_rotation(name, recipe):
    detector, settings = make_recipe(name, recipe, test_size=160)
    for degrees in range(0, 360, 15):
        word = make_rectangle(np.array([81.0, 78]), np.array([90.0, 36]), math.radians(degrees))
        quads = [np.roll(word, shift, axis=0)[::direction] for shift in range(4) for direction in (1, -1)]
        quads = quads[: 8 if degrees < 90 else 2]
        detections = [decode_ideal_maps(detector, settings, [quad], (160, 160)) for quad in quads]
        assert all(compute_iou(polygon, detections[0][0]) > 0.99 for (polygon,) in detections)
        assert compute_iou(detections[0][0], word) > {"east": 0.99, "psenet": 0.9, "db": 0.75}[name]


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_decoding_recovers_1200_words_and_adjacent_words(name):
    dense_words = [make_box(x, y, x + 44, y + 18) for x in range(8, 1508, 50) for y in range(8, 968, 24)]
    adjacent_words = [make_box(20, 20, 100, 50), make_box(100, 20, 180, 50), make_box(20, 50, 100, 80)]
    for words, size in ((dense_words, (1536, 992)), (adjacent_words, (224, 96))):
        detections = decode_ideal_maps(*make_recipe(name, "custom", test_size=size[1]), words, size)
        assert score_polygons([words], [detections])["f_measure"] == 1 and len(detections) == len(words)


def test_long_line_is_decoded_or_causes_warning():
    line = make_box(50, 60, 650, 90)

    def compute_decoded_iou(name, recipe):
        (polygon,) = decode_ideal_maps(*make_recipe(name, recipe, test_size=160), [line], (704, 160))
        return compute_iou(polygon, line)

    assert compute_decoded_iou("db", "custom") >= 0.7
    assert compute_decoded_iou("db", "icdar2015") == pytest.approx(0.48, abs=0.02)
    assert compute_decoded_iou("psenet", "custom") > 0.99
    assert "finetune_db.py" in EAST.check_word_sizes([make_box(0, 0, 1500, 40)]) and not EAST.check_word_sizes([line])


@pytest.mark.parametrize("recipe", ["icdar2015", "totaltext"])
@pytest.mark.parametrize("name", ["psenet", "db"])
def test_rings_and_thin_regions_decode_to_valid_polygons_with_their_mean_score(name, recipe):
    detector, settings = make_recipe(name, recipe)
    y, x = np.mgrid[-100:100, -100:100]
    radius = np.hypot(x, y)
    ring, thin_ring = (radius > 50) & (radius < 70), (radius > 60) & (radius < 62)
    for mask in (ring, ring & ((x < 0) | (abs(y) > 1)), thin_ring & (y < 0), (y == 0) & (abs(x) < 50), x == y):
        maps = np.where(mask, 0.9, 0.1)[None].repeat(7 if name == "psenet" else 1, axis=0).astype("f")
        polygons, scores = detector.decode(maps, settings)
        assert all(shapely.Polygon(polygon).is_valid for polygon in polygons)
        assert scores == pytest.approx([0.9] * len(polygons))
        assert len(polygons) == 1 or mask.sum() < 1000


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_empty_full_and_noisy_maps_decode_to_valid_polygons(name):
    detector, settings = make_recipe(name, "custom")
    shape = {"east": (6, 40, 60), "psenet": (7, 160, 240), "db": (1, 160, 240)}[name]
    noise = np.random.default_rng(0).random(shape, dtype="f")
    for maps, count in ((0 * noise, 0), (0 * noise + 1, 1), (noise, None), (noise**0.2, None), (noise * np.nan, 0)):
        if name == "east":
            maps[1:5] *= 10
        polygons, scores = detector.decode(maps, settings)
        assert all(shapely.Polygon(polygon).is_valid for polygon in polygons)
        assert all(0 <= score <= 1 + 1e-9 for score in scores)
        assert count is None or (len(polygons) > 1 if name == "east" and count else len(polygons) == count)


def assert_nms_matches_reference(quads, scores):
    merged_quads, score_sums, _ = merge_adjacent_boxes(quads, scores, NMS_IOU)
    actual = merged_quads[apply_nms(merged_quads, score_sums, NMS_IOU)]
    np.testing.assert_allclose(actual, apply_locality_aware_nms_reference(quads, scores), atol=1e-5)
    return len(merged_quads), len(actual)


def assert_expansion_matches_reference(kernels):
    (pixels, actual), expected = expand_kernels(kernels, MIN_AREA), expand_kernels_reference(kernels).ravel()
    assert len(pixels) and np.array_equal(pixels, np.flatnonzero(expected))
    assert len(set(actual)) == len(set(expected[pixels])) == len(set(zip(actual, expected[pixels])))  # a bijection


@pytest.mark.parametrize("box_width", [6, 14, 30, 62])
def test_vectorized_nms_matches_reference(box_width):
    rng = np.random.default_rng(box_width)
    centres = np.argwhere(rng.random((8, 30)) < 0.7)[:, ::-1] * 4.0
    sizes = rng.uniform(0.5, 1.5, centres.shape) * (box_width, 10)
    quads = make_rectangle(centres + rng.normal(0, 2, centres.shape), sizes, rng.normal(0, 0.2, len(centres)))
    merged_count, kept_count = assert_nms_matches_reference(quads, rng.uniform(0.9, 1, len(centres)))
    assert 1 < kept_count < merged_count < len(quads)  # both stages remove boxes
    assert box_width > 6 or merged_count > 64  # more than one of apply_nms's batches


@pytest.mark.parametrize("seed", range(8))
def test_vectorized_kernel_expansion_matches_reference(seed):
    rng = np.random.default_rng(seed)
    field = cv2.GaussianBlur(rng.normal(size=(60, 70)), (0, 0), 2)
    thresholds = np.linspace(-0.8, 0.8, 7)[:, None, None]
    assert_expansion_matches_reference(field / field.std() + rng.normal(0, 0.1, (7, 60, 70)) > thresholds)


def test_vectorized_decoders_match_references_on_real_labels(real_data_directory, monkeypatch):
    rng, merge_inputs = np.random.default_rng(0), []

    def record_and_merge(quads, scores, iou_threshold):
        merge_inputs.append((quads, scores))
        return merge_adjacent_boxes(quads, scores, iou_threshold)

    monkeypatch.setattr(finetune_east, "merge_adjacent_boxes", record_and_merge)
    samples = read_dataset(real_data_directory / "icdar2015").splits["train"]
    samples = [sample for sample in samples if len(sample.words) > 8][:12]
    assert len(samples) == 12
    for sample in samples:
        detector, settings = make_recipe("east", "icdar2015")
        maps, _ = generate_ideal_maps(detector, settings, sample, (1280, 720))
        detector.decode(maps * rng.uniform(0.85, 1.15, maps.shape), settings)
        assert_nms_matches_reference(*merge_inputs.pop())
        maps, _ = generate_ideal_maps(*make_recipe("psenet", "icdar2015"), sample, (1280, 720))
        assert_expansion_matches_reference(maps > 0.5)


def compute_ideal_f_measure(name, recipe, samples, sizes, **overrides):
    detector, settings = make_recipe(name, recipe, **overrides)
    detections = [decode_ideal_maps(detector, settings, sample, size) for sample, size in zip(samples, sizes)]
    f_measure = score_polygons([sample.instances for sample in samples], detections, settings.protocol)["f_measure"]
    print(f"{name} on {recipe}: F {f_measure:.4f}")
    return f_measure


@pytest.mark.parametrize(
    ("name", "directory_name", "min_f_measure"),
    [
        *((name, "icdar2015", 0.97) for name in DETECTOR_NAMES),
        ("db", "totaltext", 0.97),
        ("psenet", "totaltext", 0.97),
        ("db", "MSRA-TD500", 0.93),
        ("east", "MSRA-TD500", 0.93),
    ],
)
def test_ideal_maps_recover_real_labels(real_data_directory, name, directory_name, min_f_measure):
    dataset = read_dataset(real_data_directory / directory_name)
    for samples in dataset.splits.values():
        sizes = [read_image_size(sample.image, sample.apply_exif) for sample in samples]
        assert compute_ideal_f_measure(name, dataset.benchmark, samples, sizes) >= min_f_measure


def test_ideal_maps_recover_ctw1500_labels(real_data_directory):
    """The images are not available, so each one's size is the extent of its labels plus 10 pixels."""
    samples = read_dataset(real_data_directory / "labels/ctw1500-test", require_images=False).splits[""]
    points = [np.concatenate([instance.polygon for instance in sample.instances]) for sample in samples]
    sizes = [tuple((sample_points.max(axis=0).astype(int) + 10).tolist()) for sample_points in points]
    assert compute_ideal_f_measure("psenet", "ctw1500", samples, sizes) >= 0.97


@pytest.mark.parametrize("flip", [1, -1])
def test_east_recovers_real_labels_under_every_rotation(real_data_directory, flip):
    rotated_samples = []
    for degrees, sample in zip(range(360), read_dataset(real_data_directory / "icdar2015").splits["train"]):
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        matrix = np.array([[flip * cos, flip * sin], [-sin, cos]])
        instances = [Instance((polygon - (640, 360)) @ matrix + 752, *fields) for polygon, *fields in sample.instances]
        rotated_samples.append(Sample("", instances))
    assert compute_ideal_f_measure("east", "icdar2015", rotated_samples, [(1504, 1504)] * 360, test_size=1504) >= 0.97
