"""EAST's NMS and PSENet's expansion, optimized. Each detector's file has the reference implementation."""

import numpy as np

from support.geometry.masks import label_components
from support.geometry.polygons import compute_bounding_boxes, compute_convex_ious, find_overlapping_boxes


def merge_adjacent_boxes(
    quads: np.ndarray, scores: np.ndarray, iou_threshold: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Locality-aware merging: in row-major order, a box joins the last group if it overlaps that group's mean box.

    Each decision depends on the previous ones, so this is a fixed-point iteration: estimate all decisions, then
    re-evaluate those whose group start changed, until none does. Returns each group's mean box, score sum and size.
    """
    indices = np.arange(len(quads))
    quad_sums = np.concatenate([np.zeros((1, 4, 2)), quads * scores[:, None, None]]).cumsum(axis=0)
    score_sums = np.concatenate([[0], scores]).cumsum()

    def compute_mean_quads(first: np.ndarray, end: np.ndarray) -> np.ndarray:
        return (quad_sums[end] - quad_sums[first]) / (score_sums[end] - score_sums[first])[:, None, None]

    centres, diagonals = quads.sum(axis=1) / 4, np.hypot(*(quads[:, 2] - quads[:, 0]).T)
    is_start = np.concatenate([[True], np.hypot(*np.diff(centres, axis=0).T) > diagonals[1:] / 4])  # initial estimate
    compared_start = np.full(len(quads), -1)  # the start of the group that each box was last compared with
    while True:
        group_start = np.maximum.accumulate(indices * is_start)[:-1]  # of the group that box i + 1 is compared with
        stale = np.flatnonzero(group_start != compared_start[1:]) + 1
        if not len(stale):
            break
        compared_start[stale] = group_start[stale - 1]
        mean_quads = compute_mean_quads(compared_start[stale], stale)
        is_start[stale] = compute_convex_ious(quads[stale], mean_quads) <= iou_threshold
    first = np.flatnonzero(is_start)
    end = np.append(first[1:], len(quads))
    return compute_mean_quads(first, end), np.add.reduceat(scores, first), end - first


def apply_nms(quads: np.ndarray, scores: np.ndarray, iou_threshold: float) -> list[int]:
    """Greedy non-maximum suppression of convex quads, in batches of the 64 highest-scoring remaining boxes."""
    boxes, remaining, kept_indices = compute_bounding_boxes(quads), np.argsort(-scores, kind="stable"), []

    def find_overlaps(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        i, j = find_overlapping_boxes(boxes[a], boxes[b])
        above_threshold = compute_convex_ious(quads[a[i]], quads[b[j]]) > iou_threshold
        return i[above_threshold], j[above_threshold]

    while len(remaining):
        batch, remaining, suppressed = remaining[:64], remaining[64:], set()
        for i, j in np.transpose(find_overlaps(batch, batch)).tolist():
            if i < j and i not in suppressed:
                suppressed.add(j)
        selected = np.delete(batch, list(suppressed))
        kept_indices += selected.tolist()
        remaining = np.delete(remaining, find_overlaps(selected, remaining)[1]) if len(remaining) else remaining
    return kept_indices


def expand_kernels(kernels: np.ndarray, min_area: int) -> tuple[np.ndarray, np.ndarray]:
    """Progressive scale expansion: from (n, H, W) masks, the largest first, to labelled pixels as flat indices.

    Seeds expand breadth-first through each larger mask in turn, one whole frontier per iteration. A pixel adjacent to
    several labels gets the one that would reach it first with a FIFO queue.
    """
    height, width = kernels.shape[1:]
    text_pixels = np.flatnonzero(kernels[0])
    membership = kernels.reshape(len(kernels), -1)[:, text_pixels]  # (n, P): only text pixels are processed below
    seeds, seed_labels = label_components(kernels[-1] & kernels[0])
    keep_seed = np.bincount(seed_labels)[seed_labels] >= min_area
    index_map = np.full((height + 2) * width, len(text_pixels), np.int32)  # index in `text_pixels`, or P if absent
    index_map[text_pixels + width] = np.arange(len(text_pixels))
    neighbours = index_map[text_pixels[:, None] + (0, 2 * width, width - 1, width + 1)]  # up, down, left, right
    neighbours[text_pixels % width == 0, 2] = neighbours[text_pixels % width == width - 1, 3] = len(text_pixels)
    labels = np.full(len(text_pixels), -1)
    labels[index_map[seeds[keep_seed] + width]] = seed_labels[keep_seed]
    for kernel in membership[-2::-1]:
        unlabelled, frontier = np.append(kernel & (labels < 0), False), np.flatnonzero(labels >= 0)
        while len(frontier):
            candidates = neighbours[frontier].ravel()
            accepted = np.flatnonzero(unlabelled[candidates])
            accepted = accepted[np.sort(np.unique(candidates[accepted], return_index=True)[1])]  # first occurrences
            labels[candidates[accepted]] = labels[frontier[accepted // 4]]
            frontier = candidates[accepted]
            unlabelled[frontier] = False
    return text_pixels[labels >= 0], labels[labels >= 0]
