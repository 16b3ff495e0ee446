"""Fine-tune EAST (Zhou et al., 2017): every cell inside a word predicts the word's rotated box, and NMS merges them.

python finetune_east.py --backbone runs/pretrain/ckpt.pt                         Table 2, ICDAR2015
python finetune_east.py --backbone imagenet --arch resnet18 --steps 800 --image-size 256    on a laptop
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from detection import (
    OUT_OF_MEMORY_REMEDY,
    CropAnnotations,
    Detections,
    Detector,
    DetectorSettings,
    ModelWithLoss,
    Polygons,
    init_convolutions,
    init_output_layer,
    make_conv_bn_relu,
    prepare_finetuning,
    validate_detector,
)
from losses import compute_dice_loss, compute_masked_mean
from model import interpolate
from optimization import compute_gradient_norm, compute_learning_rate, make_detector_optimizer, step_optimizer
from support.cli import make_field, parse_flags, run_script
from support.geometry.masks import (
    compute_signed_distance,
    compute_window,
)
from support.geometry.polygons import (
    compute_area,
    compute_bounding_boxes,
    compute_convex_ious,
    compute_intersection_areas,
    compute_min_area_rectangle,
    find_overlapping_boxes,
    get_next_vertices,
    make_rectangle,
)
from support.geometry.postprocess import apply_nms, merge_adjacent_boxes
from support.geometry.transforms import AffineTransform
from support.runtime.dataloader import Batch
from support.runtime.device import autocast, report_out_of_memory
from support.runtime.distributed import init_distributed
from support.runtime.previews import save_examples
from support.runtime.run import Run

STRIDE = 4  # cell [i, j] represents the point (4 j, 4 i)
MAX_DISTANCE = 512  # that the head can predict, in pixels
NMS_IOU = 0.2


@dataclass(frozen=True, kw_only=True)
class Settings(DetectorSettings):
    epochs: int = 600
    batch_size: int = 32
    image_size: int = 512
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    lr: float = 1e-4
    weight_decay: float = 0.0
    milestones: tuple[float, ...] = (200 / 600, 400 / 600)
    jitter: tuple[float, ...] = (0.5, 0.5, 0.5, 0.25)
    test_size: int = 720
    min_score: float = make_field(0.9, "cells with a lower score predict no box")
    align_corners: bool = make_field(True, "in upsampling; it shifts features by up to 28 pixels, which slows learning")
    balance_words: bool = make_field(False, "weight the words equally in the box losses, not by area")
    reading_order: bool = make_field(True, "a quad's first edge is along its text; otherwise angles are within ±45°")


LARGER_CROP = {"image_size": 640, "batch_size": 22}
GENERIC_RECIPE = {"test_size": 736, "reading_order": False}
RECIPES: dict[str, dict[str, Any]] = {
    "icdar2015": {},  # tested at 1280×704
    "mlt": LARGER_CROP | {"epochs": 300, "milestones": tuple(k / 6 for k in range(1, 6)), "test_size": 1024},
    "td500": LARGER_CROP | {"test_size": 640},
    # The paper did not run the rest.
    "totaltext": GENERIC_RECIPE | {"test_size": 512, "protocol": "iou"},
    "ctw1500": GENERIC_RECIPE | {"test_size": 512},
    "synthtext": {"test_size": 512, "epochs": 1, "milestones": (0,)},
    "textocr": GENERIC_RECIPE | {"epochs": 50},
    "custom": GENERIC_RECIPE,
}
# Selected on held-out ICDAR2015 training images.
SHORT_SCHEDULE: dict[str, Any] = {"optimizer": "adamw", "lr": 3e-3, "backbone_lr": 0.2, "weight_decay": 0.01}
SHORT_SCHEDULE |= {"jitter": (0.0, 0.0, 0.0, 0.0), "align_corners": False, "reading_order": False}
SHORT_SCHEDULE |= {"balance_words": True, "min_score": 0.999}


# ---------------------------------------------------------------- training examples


def sample_augmentation(
    transform: AffineTransform, words: Polygons, ignored: Polygons, settings: Settings, rng: np.random.Generator
) -> AffineTransform:
    """Stretch, flip and rotate; then sample up to 1000 crops, until one has 1% or less or 99% or more of each word."""
    size = settings.image_size
    transform = transform.scale(1, rng.uniform(0.8, 1.2)).flip(rng).rotate(rng)
    transform = transform.scale(max(1, size / transform.size.min()))
    words = [transform(word) for word in words]
    boxes, areas = compute_bounding_boxes(words), np.array([compute_area(word) for word in words])
    for _ in range(50):
        corners = rng.random((20, 2)) * (transform.size - size)
        crops = make_rectangle(corners + size / 2, np.full((20, 2), size), np.zeros(20))
        crop_indices, word_indices = find_overlapping_boxes(compute_bounding_boxes(crops), boxes)
        fractions = (
            compute_intersection_areas(crops[crop_indices], [words[i] for i in word_indices]) / areas[word_indices]
        )
        if len(valid_indices := np.setdiff1d(np.arange(20), crop_indices[(fractions >= 0.01) & (fractions <= 0.99)])):
            return transform.crop(corners[valid_indices[0]], size)
    return transform.crop(corners[-1], size)


def shrink_quad(quad: np.ndarray) -> np.ndarray:
    """Move both ends of each edge inward by 0.3 of the shorter edge at that end; the longer pair of edges first."""
    quad, lengths = quad.copy(), np.hypot(*(get_next_vertices(quad) - quad).T)
    offsets = 0.3 * np.minimum(lengths, np.roll(lengths, 1))
    for i in (0, 2, 1, 3) if lengths[0] + lengths[2] > lengths[1] + lengths[3] else (1, 3, 0, 2):
        j = (i + 1) % 4
        if (length := math.dist(quad[i], quad[j])) > 1:
            direction = (quad[j] - quad[i]) / length
            quad[i], quad[j] = quad[i] + offsets[i] * direction, quad[j] - offsets[j] * direction
    return quad


def find_covered_cells(polygon: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns of the cells within half a cell of the polygon, so that even the thinnest word has some."""
    polygon = polygon / STRIDE + 0.5
    window = compute_window(polygon, 1, shape)
    rows, columns = np.nonzero(compute_signed_distance(polygon, window) >= -0.5)
    return rows + window[0].start, columns + window[1].start


def generate_targets(crop: CropAnnotations, settings: Settings) -> dict[str, np.ndarray]:
    """On each shrunk word: the distances to its box's top, bottom, left and right, and its negated angle."""
    shape = (crop.shape[0] // STRIDE, crop.shape[1] // STRIDE)
    text, mask = np.zeros(shape, bool), np.ones(shape, bool)
    boxes = np.zeros((5, *shape), np.float32)  # four distances and the angle
    for region in crop.ignored:
        mask[find_covered_cells(region, shape)] = False
    for word in sorted(crop.words, key=compute_area, reverse=True):  # where words overlap, the smaller overwrites
        centre, size, angle = compute_min_area_rectangle(word)
        quad = word if len(word) == 4 else make_rectangle(centre, size, angle)
        first_edge_angle = math.atan2(*(quad[1] - quad[0])[::-1])
        if settings.reading_order and abs(math.cos(first_edge_angle - angle)) < 0.7:  # the text is along the height
            size, angle = size[::-1], angle - math.copysign(math.pi / 2, angle)
        rows, columns = find_covered_cells(shrink_quad(quad), shape)
        x, y = STRIDE * columns - centre[0], STRIDE * rows - centre[1]
        box_x, box_y = x * math.cos(angle) + y * math.sin(angle), y * math.cos(angle) - x * math.sin(angle)
        distances = [size[1] / 2 + box_y, size[1] / 2 - box_y, size[0] / 2 + box_x, size[0] / 2 - box_x]
        text[rows, columns] = True
        if np.abs(word - word.clip(0, crop.shape[::-1])).max() < size.min():  # else its end is outside the crop
            boxes[:4, rows, columns], boxes[4, rows, columns] = np.maximum(distances, 0), -angle
    return {"text": text, "mask": mask, "distances": boxes[:4], "angle": boxes[4]}


# ---------------------------------------------------------------- loss


def compute_box_area(distances: Tensor) -> Tensor:
    return (distances[:, 0] + distances[:, 1]) * (distances[:, 2] + distances[:, 3])


def compute_losses(maps: Tensor, targets: Batch, balance_words: bool = False) -> dict[str, Tensor]:
    """Dice on the score. On text cells, the IoU of the two boxes as if both were axis-aligned, and their angle."""
    predicted, target = maps[:, 1:5], targets["distances"]
    dice = compute_dice_loss(maps[:, 0], targets["text"], targets["mask"], eps=1e-5)
    intersection, target_area = compute_box_area(torch.minimum(predicted, target)), compute_box_area(target)
    weights = (target_area > 0).float()
    if balance_words:  # otherwise the few largest words of a small batch dominate the gradient
        weights = weights * MAX_DISTANCE**2 / target_area.clamp(min=STRIDE**2)
    ious = (intersection + 1) / (compute_box_area(predicted) + target_area - intersection + 1)
    iou = compute_masked_mean(-torch.log(ious), weights)
    angle = compute_masked_mean(1 - torch.cos(maps[:, 5] - targets["angle"]), weights)
    return {"loss": dice + iou + 10 * angle, "dice": dice, "iou": iou, "angle": angle}


# ---------------------------------------------------------------- decoding


def apply_locality_aware_nms_reference(quads: np.ndarray, scores: np.ndarray) -> Polygons:
    """EAST's Algorithm 1, for quads (N, 4, 2) in row-major order. `decode` calls its vectorized equivalent."""

    def overlaps(a: np.ndarray, b: np.ndarray) -> bool:
        return bool(compute_convex_ious(a[None], b[None])[0] > NMS_IOU)

    groups: list[tuple[np.ndarray, float]] = []  # each one's score-weighted mean quad, and its summed score
    for quad, score in zip(quads, scores):
        if groups and overlaps(quad, groups[-1][0]):
            mean, total = groups[-1]
            groups[-1] = (total * mean + score * quad) / (total + score), total + score
        else:
            groups.append((quad, score))
    kept: Polygons = []
    for quad, _ in sorted(groups, key=lambda group: -group[1]):  # standard NMS
        if not any(overlaps(quad, other) for other in kept):
            kept.append(quad)
    return kept


def decode(maps: np.ndarray, settings: Settings) -> Detections:
    """Score, four distances and angle, (6, H / 4, W / 4) -> rotated boxes, each with the mean score of its cells."""
    rows, columns = np.divmod(np.flatnonzero(maps[0] > settings.min_score), maps.shape[2])
    scores, top, bottom, left, right, theta = maps[:, rows, columns].astype(float)
    x, y = np.stack([-left, right, right, -left]), np.stack([-top, -top, bottom, bottom])  # (4, N)
    cos, sin = np.cos(theta), np.sin(theta)
    x, y = STRIDE * columns + x * cos + y * sin, STRIDE * rows - x * sin + y * cos
    is_outside = (x < -1) | (y < -1) | (x > STRIDE * maps.shape[2] + 1) | (y > STRIDE * maps.shape[1] + 1)
    is_valid = (is_outside.sum(axis=0) < 2) & (np.minimum(top + bottom, left + right) >= 1)
    if not is_valid.any():
        return [], []
    quads, score_sums, counts = merge_adjacent_boxes(np.stack([x.T, y.T], axis=2)[is_valid], scores[is_valid], NMS_IOU)
    kept_indices = apply_nms(quads, score_sums, NMS_IOU)
    return list(quads[kept_indices]), (score_sums / counts)[kept_indices].tolist()


# ---------------------------------------------------------------- network


class EAST(Detector):
    name, settings_class, recipes, short_schedule = "east", Settings, RECIPES, SHORT_SCHEDULE
    network_fields, activations_per_pixel, round_test_size = ("arch", "align_corners"), 115, math.floor
    sample_augmentation, generate_targets = staticmethod(sample_augmentation), staticmethod(generate_targets)
    decode = staticmethod(decode)

    def __init__(self, settings: Settings, backbone_weights: dict[str, Tensor] | None = None) -> None:
        super().__init__(settings, backbone_weights)
        c2, c3, c4, c5 = self.backbone.channels
        self.merges = nn.ModuleList(
            nn.Sequential(*make_conv_bn_relu(c, width, 1, bias=True), *make_conv_bn_relu(width, width, 3, bias=True))
            for c, width in ((c5 + c4, 128), (128 + c3, 64), (64 + c2, 32))
        )
        self.head = nn.Sequential(*make_conv_bn_relu(32, 32, 3, bias=True), nn.Conv2d(32, 6, 1))
        init_convolutions(self.merges, self.head, mode="fan_out")
        nn.init.zeros_(self.head[-1].bias)  # type: ignore[arg-type]
        if settings.schedule == "short":  # boxes start at about 50×20 pixels, not 512×512
            init_output_layer(self.head[-1], [-2.0, -3.9, -3.9, -3.0, -3.0, 0.0])

    def extract_features(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> C5 merged with C4, C3 and C2 in turn: (B, 32, H / 4, W / 4)."""
        *skip_features, x = self.backbone(images)
        for merge, c in zip(self.merges, reversed(skip_features)):
            x = interpolate(x, scale_factor=2, mode="bilinear", align_corners=self.settings.align_corners)
            x = merge(torch.cat([x, c], dim=1))
        return x

    def forward(self, images: Tensor) -> Tensor:
        """Score, distances to top, bottom, left and right, and angle: (B, 6, H / 4, W / 4)."""
        score, distances, angle = self.head(self.extract_features(images)).float().sigmoid().split([1, 4, 1], dim=1)
        return torch.cat([score, MAX_DISTANCE * distances, math.pi * (angle - 0.5)], dim=1)

    def compute_losses(self, images: Tensor, targets: Batch) -> dict[str, Tensor]:
        return compute_losses(self(images), targets, self.settings.balance_words)

    @classmethod
    def check_word_sizes(cls, words: Polygons) -> str:
        count = sum(compute_min_area_rectangle(word)[1].max() > 2 * MAX_DISTANCE for word in words)
        message = f"{count} sampled lines are over {2 * MAX_DISTANCE} pixels long, beyond EAST's range"
        return f"{message}; use finetune_db.py or finetune_psenet.py, or a smaller --test-size" if count else ""


# ---------------------------------------------------------------- training


def main() -> None:
    flags = parse_flags(Settings, __doc__)
    with init_distributed(flags.get("device", "auto")) as distributed, report_out_of_memory(OUT_OF_MEMORY_REMEDY):
        model, dataset, validation_samples, previous = prepare_finetuning(EAST, flags, distributed)
        settings, optimizer = model.settings, make_detector_optimizer(model, model.settings)
        with Run(previous, settings, model, optimizer, dataset) as run:
            save_examples(run)
            ddp_model = distributed.wrap_ddp(ModelWithLoss(model))
            if run.is_validation_pending:
                validate_detector(model, validation_samples, run)
            for step, micro_batches in run.iterate_batches():
                with autocast(distributed.device, run.dtype):
                    losses = ddp_model(micro_batches[0])  # a detector's batch is not split
                run.scaler.scale(losses["loss"]).backward()
                gradient_norm = run.synchronize_step(losses, compute_gradient_norm(optimizer, run.scaler))
                learning_rate = compute_learning_rate(step, settings)
                is_finite = step_optimizer(optimizer, run.scaler, learning_rate, gradient_norm)
                run.log_step(learning_rate, is_finite)
                if len(validation_samples) and run.start_validation():
                    validate_detector(model, validation_samples, run)
                run.save_checkpoint_if_due()
                run.exit_if_signaled()


if __name__ == "__main__":
    run_script(main)
