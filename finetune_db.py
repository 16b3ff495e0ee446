"""Fine-tune DB (Liao et al., 2020): segment shrunk words with a learned threshold map, then dilate them.

python finetune_db.py --backbone runs/pretrain/ckpt.pt                           Table 3, ICDAR2015
python finetune_db.py --backbone imagenet --arch resnet18 --steps 800 --image-size 256      on a laptop
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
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
from losses import compute_dice_loss, compute_masked_mean, compute_ohem_mask
from model import interpolate
from optimization import compute_gradient_norm, compute_learning_rate, make_detector_optimizer, step_optimizer
from support.cli import PositiveFloat, PositiveFraction, make_field, parse_flags, run_script
from support.deform_conv import deform_conv
from support.geometry.masks import (
    compute_signed_distance,
    compute_window,
    dilate_polygon,
    extract_regions,
    fill_polygon,
    keep_largest_component,
    label_components,
)
from support.geometry.polygons import (
    compute_area,
    compute_bounding_boxes,
    compute_perimeter,
    find_overlapping_boxes,
    make_rectangle,
)
from support.geometry.transforms import AffineTransform
from support.runtime.dataloader import Batch
from support.runtime.device import autocast, report_out_of_memory
from support.runtime.distributed import init_distributed
from support.runtime.previews import save_examples
from support.runtime.run import Run

SHRINK_RATIO = 0.4  # r in D = A (1 - r²) / L
AMPLIFICATION_FACTOR = 50  # k in B = sigmoid(k (P - T))
MIN_WORD_SIDE = 8  # pixels; smaller words are ignored in training


@dataclass(frozen=True, kw_only=True)
class Settings(DetectorSettings):
    epochs: int = 1200
    batch_size: int = 16
    image_size: int = 640
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    lr: float = 1e-4
    weight_decay: float = 1e-4
    milestones: tuple[float, ...] = (800 / 1200,)
    jitter: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    test_size: int = 720
    min_score: float = 0.6
    deformable: Literal["pretrained", "random", "off"] = make_field("pretrained", "kernels of C3..C5; off for resnet18")
    threshold: PositiveFraction = make_field(0.3, "on the probability map")
    unclip: PositiveFloat = make_field(1.5, "a region is dilated by A / L times this")
    unclip_lines: bool = make_field(False, "dilate elongated regions by a larger ratio")
    polygons: bool = make_field(False, "return contours, not rotated rectangles")


CURVED_RECIPE = {"test_size": 800, "test_side": "height", "polygons": True, "unclip": 2.0}
GENERIC_RECIPE = {"test_size": 736, "polygons": True, "unclip_lines": True}
RECIPES: dict[str, dict[str, Any]] = {
    "icdar2015": {},  # tested at 1280×736
    "totaltext": CURVED_RECIPE | {"protocol": "iou"},
    "td500": {"test_size": 736, "test_side": "height", "min_score": 0.5},
    # The paper did not run the rest.
    "ctw1500": CURVED_RECIPE | {"unclip": 1.5, "unclip_lines": True},
    "mlt": {"test_size": 1024, "epochs": 300, "unclip_lines": True},
    "synthtext": GENERIC_RECIPE | {"epochs": 1, "milestones": (0,)},
    "textocr": GENERIC_RECIPE | {"epochs": 50},
    "custom": GENERIC_RECIPE,
}
SHORT_SCHEDULE: dict[str, Any] = {"optimizer": "adamw", "lr": 1e-3, "backbone_lr": 0.3, "weight_decay": 0.01}
SHORT_SCHEDULE |= {"threshold": 0.5, "min_score": 0.65}  # selected on held-out ICDAR2015 training images


# ---------------------------------------------------------------- training examples


def sample_augmentation(
    transform: AffineTransform, words: Polygons, ignored: Polygons, settings: Settings, rng: np.random.Generator
) -> AffineTransform:
    """Flip and rotate; then select a window that cuts no word, and resize its longer side to the crop size.

    DB also scales the image first, but resizing the window cancels that.
    """
    transform = transform.flip(rng).rotate(rng)
    boxes = compute_bounding_boxes([transform(word) for word in words])
    is_free = [np.ones(max(1, round(side)), bool) for side in transform.size]  # columns and rows that no word covers
    for box in boxes.clip(0):
        for axis in (0, 1):
            is_free[axis][int(box[axis]) : math.ceil(box[axis + 2])] = False
    if words and is_free[0].any() and is_free[1].any():
        gaps = [np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1) for indices in map(np.flatnonzero, is_free)]
        for _ in range(10):
            corners = [[rng.choice(axis_gaps[rng.integers(len(axis_gaps))]) for axis_gaps in gaps] for _ in range(2)]
            low, high = np.sort(corners, axis=0)
            has_word = len(find_overlapping_boxes(boxes, np.r_[low, high][None])[0])
            if has_word and (high - low >= 0.1 * transform.size).all():
                transform = transform.crop(low, high - low)
                break
    return transform.scale(settings.image_size / transform.size.max()).crop(np.zeros(2), settings.image_size)


def generate_targets(crop: CropAnnotations, settings: Settings) -> dict[str, np.ndarray]:
    """The shrunk words, and the threshold map, which peaks along each word's contour; each with its loss mask."""
    text, mask = np.zeros(crop.shape, bool), np.ones(crop.shape, bool)
    border, border_mask = np.zeros(crop.shape, np.float32), np.zeros(crop.shape, bool)
    for region in crop.ignored:
        fill_polygon(mask, region, False)
    for word in crop.words:
        word = word.clip(0, crop.shape[::-1])
        if np.ptp(word, axis=0).min() >= MIN_WORD_SIDE and (area := compute_area(word)) >= 1:
            offset = area * (1 - SHRINK_RATIO**2) / compute_perimeter(word)  # D
            window = compute_window(word, offset, crop.shape)
            distance = compute_signed_distance(word, window)
            if (kernel := distance >= offset).any():
                text[window] |= keep_largest_component(kernel) if len(word) > 4 else kernel  # one component per word
                border_mask[window] |= distance >= -offset
                border[window] = np.maximum(border[window], 1 - np.abs(distance) / offset)
                continue
        fill_polygon(mask, word, False)  # too small, or empty after shrinking
    return {"text": text, "mask": mask, "threshold": 0.3 + 0.4 * border, "threshold_mask": border_mask}


# ---------------------------------------------------------------- loss


def compute_losses(logits: Tensor, threshold_logits: Tensor, targets: Batch) -> dict[str, Tensor]:
    """From the two heads' logits, (B, H, W). Negatives are mined across the whole batch."""
    text, mask, threshold = targets["text"], targets["mask"], threshold_logits.sigmoid()
    positive, negative = text & mask, ~text & mask
    bce_mask = positive | compute_ohem_mask(*(x.reshape(1, -1) for x in (logits, positive, negative))).view_as(mask)
    bce = compute_masked_mean(F.binary_cross_entropy_with_logits(logits, text.float(), reduction="none"), bce_mask)
    binary = torch.sigmoid(AMPLIFICATION_FACTOR * (logits.sigmoid() - threshold))  # B: differentiable binarization
    dice = compute_dice_loss(binary, text, mask, eps=1e-6)
    l1 = compute_masked_mean((threshold - targets["threshold"]).abs(), targets["threshold_mask"])
    return {"loss": 5 * bce + dice + 10 * l1, "bce": bce, "dice": dice, "l1": l1}


# ---------------------------------------------------------------- decoding


def compute_unclip_distance(area: float, perimeter: float, settings: Settings) -> float:
    """Shrinking removes nearly all of a long line's height, so the ratio that suits words leaves lines too thin."""
    elongation = perimeter**2 / (4 * area)  # about a rectangle's aspect ratio plus 2
    ratio = settings.unclip * (min(max(elongation / 8, 1), 20) ** 0.3 if settings.unclip_lines else 1)
    return area * ratio / perimeter


def decode(maps: np.ndarray, settings: Settings) -> Detections:
    """P (1, H, W) -> each component above the threshold with a high enough score, dilated to its word's size."""
    polygons, scores = [], []
    for region in extract_regions(*label_components(maps[0] > settings.threshold), maps[0], 9, settings.min_score):
        centre, size, angle = region.compute_min_area_rectangle()
        if size.min() < (1 if settings.polygons else 3):
            continue
        if settings.polygons:
            contour = region.approximate_contour(max(1.0, 0.004 * size.sum()))
            distance = compute_unclip_distance(compute_area(contour), compute_perimeter(contour), settings)
            polygons.append(dilate_polygon(contour, distance))
        else:
            distance = compute_unclip_distance(size.prod(), 2 * size.sum(), settings)
            polygons.append(make_rectangle(centre, size + 2 * distance, angle))
        scores.append(region.score)
    return polygons, scores


# ---------------------------------------------------------------- network


class DeformableConv(nn.Conv2d):
    """Replaces a 3×3 convolution. Its offsets start at zero and its masks at 0.5, so it outputs half of that one."""

    def __init__(self, conv: nn.Conv2d, keep_weights: bool) -> None:
        super().__init__(conv.in_channels, conv.out_channels, 3, conv.stride[0], padding=1, bias=False)
        if keep_weights:
            self.weight = conv.weight
        self.offsets = nn.Conv2d(conv.in_channels, 27, 3, conv.stride[0], padding=1)
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        offsets, mask = self.offsets(x).split([18, 9], dim=1)
        return deform_conv(x, offsets, mask.sigmoid(), self.weight, self.bias, self.stride[0])


def make_head(width: int) -> nn.Sequential:
    """(B, width, H / 4, W / 4) -> logits (B, 1, H, W)."""
    hidden_width = width // 4
    return nn.Sequential(
        *make_conv_bn_relu(width, hidden_width, 3),
        nn.ConvTranspose2d(hidden_width, hidden_width, 2, stride=2),
        nn.BatchNorm2d(hidden_width),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(hidden_width, 1, 2, stride=2),
    )


@torch.no_grad()
def init_probability_layer(layer: Any) -> None:
    """Give half of the input channels positive weights, and the other half negative ones.

    Otherwise all of so few channels may learn to activate on background. Text is then where the ReLUs output 0, so
    the bias is an upper bound on the logit, and if that is below `min_score`, no word is ever detected.
    """
    init_output_layer(layer, [-1.0])
    shift = 0.4 / math.sqrt(layer.in_channels)
    layer.weight[0::2] += shift
    layer.weight[1::2] -= shift


class DB(Detector):
    name, settings_class, recipes, short_schedule = "db", Settings, RECIPES, SHORT_SCHEDULE
    arch_settings: ClassVar = {"resnet18": {"deformable": "off"}}
    network_fields, activations_per_pixel = ("arch", "deformable"), 450
    sample_augmentation, generate_targets = staticmethod(sample_augmentation), staticmethod(generate_targets)
    decode = staticmethod(decode)

    def __init__(self, settings: Settings, backbone_weights: dict[str, Tensor] | None = None) -> None:
        super().__init__(settings, backbone_weights)
        if settings.deformable != "off":  # the paper initializes these randomly, which discards 13 pre-trained kernels
            for block in (*self.backbone.layer2, *self.backbone.layer3, *self.backbone.layer4):
                block.conv2 = DeformableConv(block.conv2, keep_weights=settings.deformable == "pretrained")
        width = self.backbone.channels[0]  # 256; 64 with a ResNet-18, whose neck would otherwise cost more than it
        self.laterals = nn.ModuleList(nn.Conv2d(c, width, 1, bias=False) for c in self.backbone.channels)
        self.smooth = nn.ModuleList(nn.Conv2d(width, width // 4, 3, padding=1, bias=False) for _ in range(4))
        self.probability, self.threshold = make_head(width), make_head(width)
        init_convolutions(self.laterals, self.smooth, self.probability, self.threshold, mode="fan_in")
        if settings.schedule == "short":
            init_probability_layer(self.probability[-1])
            init_output_layer(self.threshold[-1], [0.0])

    def extract_features(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> the four pyramid levels concatenated, coarsest first: (B, 256, H / 4, W / 4)."""
        pyramid = [lateral(c) for lateral, c in zip(self.laterals, self.backbone(images))]
        for k in (2, 1, 0):
            pyramid[k] = pyramid[k] + interpolate(pyramid[k + 1], scale_factor=2)
        levels = [smooth(p) for smooth, p in zip(self.smooth, pyramid)]
        return torch.cat([interpolate(levels[k], scale_factor=2**k) for k in (3, 2, 1)] + levels[:1], dim=1)

    def forward(self, images: Tensor) -> Tensor:
        """The probability map P, (B, 1, H, W). The threshold map is used only in training."""
        return self.probability(self.extract_features(images)).float().sigmoid()

    def compute_losses(self, images: Tensor, targets: Batch) -> dict[str, Tensor]:
        features = self.extract_features(images)
        return compute_losses(self.probability(features)[:, 0].float(), self.threshold(features)[:, 0].float(), targets)


# ---------------------------------------------------------------- training


def main() -> None:
    flags = parse_flags(Settings, __doc__)
    with init_distributed(flags.get("device", "auto")) as distributed, report_out_of_memory(OUT_OF_MEMORY_REMEDY):
        model, dataset, validation_samples, previous = prepare_finetuning(DB, flags, distributed)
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
