"""The benchmarks' three protocols. Each pools its counts over all images, in original image coordinates.

As in the reference scorers, a self-intersecting polygon's area is its absolute shoelace sum, and intersections use
its even-odd interior.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from support.datasets.structures import Instance
from support.errors import require
from support.geometry.polygons import (
    compute_bounding_boxes,
    compute_intersection_areas,
    compute_signed_area,
    find_overlapping_boxes,
)

MAX_PAIRS = 10**7  # (ground truth, detection) pairs per image


@dataclass
class ImageMatch:
    """The matching result for one image: the credit of each ground truth and each detection, or NaN if ignored."""

    recall: np.ndarray  # (G,)
    precision: np.ndarray  # (D,)


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator == 0, np.inf, denominator)


def _match_iou(intersections: np.ndarray, gt_areas: np.ndarray, detection_areas: np.ndarray) -> ImageMatch:
    """ICDAR2015: in file order, each ground truth matches the first unmatched detection with IoU > 0.5."""
    match = ImageMatch(np.zeros(len(gt_areas)), np.zeros(len(detection_areas)))
    ious = _divide_or_zero(intersections, gt_areas[:, None] + detection_areas - intersections)
    for g, d in zip(*np.nonzero(ious > 0.5)):
        if not match.recall[g] and not match.precision[d]:
            match.recall[g] = match.precision[d] = 1
    return match


def _match_ctw(intersections: np.ndarray, gt_areas: np.ndarray, detection_areas: np.ndarray) -> ImageMatch:
    """PSENet's CTW1500 script: a detection consumes all unmatched ground truths with IoU >= 0.5, and counts once."""
    match = ImageMatch(np.zeros(len(gt_areas)), np.zeros(len(detection_areas)))
    ious = _divide_or_zero(intersections, gt_areas[:, None] + detection_areas - intersections)
    unmatched = np.ones(len(gt_areas), bool)
    for d, above_threshold in enumerate((ious >= 0.5).T):
        if (matched := above_threshold & unmatched).any():
            match.recall[matched.argmax()] = match.precision[d] = 1
            unmatched &= ~matched
    return match


def _match_deteval(intersections: np.ndarray, gt_areas: np.ndarray, detection_areas: np.ndarray) -> ImageMatch:
    """PSENet's Total-Text script: one-to-one, then one-to-many, then many-to-one matches; the last two score 0.8."""
    min_recall, min_precision, penalty = 0.7, 0.6, 0.8
    sigma = _divide_or_zero(intersections, gt_areas[:, None])  # area recall, (G, D)
    tau = _divide_or_zero(intersections, detection_areas)  # area precision, (G, D)
    match = ImageMatch(np.zeros(len(gt_areas)), np.zeros(len(detection_areas)))
    for g in np.flatnonzero(((sigma > min_recall).sum(axis=1) == 1) & ((tau > min_precision).sum(axis=1) == 1)):
        match.recall[g] = 1
        match.precision[sigma[g] > min_recall] += 1  # as in that script, a detection can be credited more than once
    for g in np.flatnonzero((match.recall == 0) & ((sigma > 0).sum(axis=1) > 1)):
        parts = (match.precision == 0) & (tau[g] >= min_precision)
        if sigma[g, parts].sum() >= min_recall:
            match.recall[g] = match.precision[parts] = 1 if parts.sum() == 1 else penalty
    for d in np.flatnonzero((match.precision == 0) & ((tau > 0).sum(axis=0) > 1)):
        parts = (match.recall == 0) & (sigma[:, d] >= min_precision)
        if tau[parts, d].sum() >= min_precision and (parts.sum() > 1 or sigma[parts, d].sum() >= min_recall):
            match.recall[parts] = match.precision[d] = 1 if parts.sum() == 1 else penalty
    return match


PROTOCOLS: dict[str, Callable[..., ImageMatch]] = {"iou": _match_iou, "deteval": _match_deteval, "ctw": _match_ctw}


def _compute_areas(polygons: list[np.ndarray]) -> np.ndarray:
    """The area of each polygon, vectorized over polygons with the same vertex count."""
    vertex_counts, areas = np.array([*map(len, polygons)], int), np.zeros(len(polygons))
    for vertex_count in np.unique(vertex_counts):
        indices = np.flatnonzero(vertex_counts == vertex_count)
        areas[indices] = compute_signed_area(np.array([polygons[i] for i in indices.tolist()], float))
    return np.abs(2 * areas).round(6) / 2  # so that floating-point error does not decide a match at a threshold


def match_images(
    ground_truths: Sequence[Sequence[Instance]], detections: Sequence[Sequence[np.ndarray]], protocol: str
) -> Iterator[ImageMatch]:
    """Apply a protocol to each image. The intersections of all images are computed together, which is much faster."""
    polygons: list[np.ndarray] = []
    spans = []  # image i has its ground truths in polygons[start:middle], its detections in [middle:end]
    for instances, image_detections in zip(ground_truths, detections, strict=True):
        gt_count, detection_count = len(instances), len(image_detections)
        message = f"an image has {gt_count:,} ground truths and {detection_count:,} detections, too many pairs"
        require(gt_count * detection_count <= MAX_PAIRS, f"{message}; remove low-score detections")
        start = len(polygons)
        polygons += [p if len(p) else np.zeros((1, 2)) for p in (*(i.polygon for i in instances), *image_detections)]
        spans.append((start, start + gt_count, len(polygons)))
    boxes, areas = compute_bounding_boxes(polygons), _compute_areas(polygons)
    candidates = [find_overlapping_boxes(boxes[start:middle], boxes[middle:end]) for start, middle, end in spans]
    gt_polygons = [polygons[start + g] for (start, _, _), (rows, _) in zip(spans, candidates) for g in rows.tolist()]
    detection_polygons = [
        polygons[middle + d] for (_, middle, _), (_, columns) in zip(spans, candidates) for d in columns.tolist()
    ]
    split_indices = np.cumsum([len(rows) for rows, _ in candidates])
    pair_areas = np.split(compute_intersection_areas(gt_polygons, detection_polygons), split_indices)

    for instances, (start, middle, end), pairs, image_pair_areas in zip(ground_truths, spans, candidates, pair_areas):
        intersections = np.zeros((middle - start, end - middle))
        intersections[pairs] = image_pair_areas
        gt_mask = np.array([not i.dont_care for i in instances], bool)
        # Ignore detections with more than half of their area inside one don't-care region.
        detection_mask = ~(_divide_or_zero(intersections[~gt_mask], areas[middle:end]) > 0.5).any(axis=0)
        gt_areas, detection_areas = areas[start:middle][gt_mask], areas[middle:end][detection_mask]
        valid_match = PROTOCOLS[protocol](intersections[gt_mask][:, detection_mask], gt_areas, detection_areas)
        match = ImageMatch(np.full(len(gt_mask), np.nan), np.full(end - middle, np.nan))
        match.recall[gt_mask], match.precision[detection_mask] = valid_match.recall, valid_match.precision
        yield match


def count_matches(matches: Sequence[ImageMatch]) -> np.ndarray:
    """Return [recall credit, precision credit, ground truth count, detection count], which are additive over images."""
    credits = [np.concatenate([[], *(getattr(m, field) for m in matches)]) for field in ("recall", "precision")]
    return np.array([*map(np.nansum, credits), *((~np.isnan(c)).sum() for c in credits)])


def compute_metrics(counts: Sequence[float] | np.ndarray) -> dict[str, float]:
    recall_credit, precision_credit, gt_count, detection_count = (round(float(count), 6) for count in counts)
    precision, recall = precision_credit / max(detection_count, 1), recall_credit / max(gt_count, 1)
    return {
        "precision": precision,
        "recall": recall,
        "f_measure": 2 * precision * recall / (precision + recall) if precision + recall else 0.0,
        "recall_credit": recall_credit,
        "precision_credit": precision_credit,
        "truths": int(gt_count),
        "detections": int(detection_count),
    }


def format_metrics(metrics: dict[str, float]) -> str:
    return "P {precision:.4f}  R {recall:.4f}  F {f_measure:.4f}".format(**metrics)
