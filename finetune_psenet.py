"""Fine-tune PSENet (Wang et al., 2019): segment each word at seven scales, and expand the smallest through the rest.

python finetune_psenet.py --backbone runs/pretrain/ckpt.pt                       Table 1, ICDAR2015
python finetune_psenet.py --backbone imagenet --arch resnet18 --steps 800 --image-size 256  on a laptop
"""

import math
from collections import deque
from dataclasses import dataclass, replace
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
from losses import compute_masked_mean, compute_ohem_mask
from model import interpolate
from optimization import compute_gradient_norm, compute_learning_rate, make_detector_optimizer, step_optimizer
from support.cli import PositiveFraction, make_field, parse_flags, run_script
from support.geometry.masks import (
    compute_signed_distance,
    compute_window,
    extract_regions,
    fill_polygon,
    keep_largest_component,
    label_components,
)
from support.geometry.polygons import (
    compute_area,
    compute_perimeter,
    make_rectangle,
)
from support.geometry.postprocess import expand_kernels
from support.geometry.transforms import AffineTransform
from support.runtime.dataloader import Batch
from support.runtime.device import autocast, report_out_of_memory
from support.runtime.distributed import init_distributed
from support.runtime.previews import save_examples
from support.runtime.run import Run

NUM_KERNELS = 7  # n: the whole text, then six progressively smaller kernels
MAX_OFFSET = 20  # pixels by which a kernel is shrunk
MIN_AREA = 16  # pixels, of a smallest kernel


@dataclass(frozen=True, kw_only=True)
class Settings(DetectorSettings):
    epochs: int = 600
    batch_size: int = 16
    image_size: int = 736
    optimizer: Literal["adam", "adamw", "sgd"] = "sgd"
    lr: float = 1e-3
    weight_decay: float = 5e-4
    milestones: tuple[float, ...] = (200 / 600, 400 / 600)
    jitter: tuple[float, ...] = (32 / 255, 0.0, 0.5, 0.0)
    test_size: int = 736
    min_score: float = 0.85
    min_scale: PositiveFraction = make_field(0.4, "m, the scale of the smallest kernel")
    stretch: bool = make_field(True, "vary the aspect ratio in training")
    polygons: bool = make_field(False, "return contours, not rotated rectangles")

    def find_unused_fields(self) -> dict[str, str]:
        return super().find_unused_fields() | ({"stretch": "--crop-near-text is on"} if self.crop_near_text else {})


CURVED_RECIPE = {"min_scale": 0.7, "stretch": False, "polygons": True}
RECIPES: dict[str, dict[str, Any]] = {
    "icdar2015": {},  # tested at 1312×736
    "totaltext": CURVED_RECIPE | {"min_score": 0.87},
    "ctw1500": CURVED_RECIPE,
    "synthtext": {"min_scale": 0.7, "epochs": 1, "milestones": (0,)},
    # The paper did not run the rest.
    "td500": {"min_scale": 0.7},
    "mlt": {"test_size": 1024, "epochs": 300},
    "textocr": {"polygons": True, "epochs": 50},
    "custom": {"min_scale": 0.5, "polygons": True},
}
# On held-out ICDAR2015 training images, no other min_score was clearly better.
SHORT_SCHEDULE: dict[str, Any] = {"optimizer": "adamw", "lr": 1e-3, "backbone_lr": 0.3, "weight_decay": 0.01}


# ---------------------------------------------------------------- training examples


def sample_augmentation(
    transform: AffineTransform, words: Polygons, ignored: Polygons, settings: Settings, rng: np.random.Generator
) -> AffineTransform:
    """Scale, flip and rotate; then crop, with probability 5/8 within the extent of the text. Words may be cut."""
    scale, crop_size = rng.integers(7, 14) / 10, settings.image_size
    aspect = math.sqrt(rng.integers(18, 23) / 20) if settings.stretch else 1
    size = np.ceil((transform.size * (scale / aspect, scale * aspect)).round().clip(1) / 32) * 32
    transform = replace(transform, nearest=True)  # the reference rotates with nearest-neighbour resampling
    transform = transform.scale(*size / transform.size).flip(rng).rotate(rng)
    low, high = np.zeros(2), (size - crop_size).clip(0)
    if (words or ignored) and rng.random() < 5 / 8:
        points = transform(np.concatenate(words + ignored)).clip(0, size)
        low, high = (points.min(axis=0) - crop_size).clip(0), (points.max(axis=0) - crop_size).clip(0)
    return transform.crop(rng.uniform(low, high), crop_size)


def generate_targets(crop: CropAnnotations, settings: Settings) -> dict[str, np.ndarray]:
    """The kernels are nested, so one array holds them all: kernel k is set where `levels` > k."""
    levels, mask = np.zeros(crop.shape, np.uint8), crop.valid_mask.copy()
    for region in crop.ignored:
        fill_polygon(levels, region, 1)  # text, so never a hard negative, but excluded from the loss
        fill_polygon(mask, region, False)
    for word in crop.words:
        window = compute_window(word, 0, levels.shape)
        distance, area_per_perimeter = (
            compute_signed_distance(word, window),
            compute_area(word) / compute_perimeter(word),
        )
        is_inside_crop = (word >= 0).all() and (word <= levels.shape[::-1]).all()
        kernel, word_levels = distance > 0, np.zeros_like(levels[window])
        for k in range(NUM_KERNELS):
            scale = 1 - (1 - settings.min_scale) * k / (NUM_KERNELS - 1)
            shrunk = kernel & (distance >= min(int(area_per_perimeter * (1 - scale**2) + 0.5), MAX_OFFSET))
            if is_inside_crop and len(word) > 4 and shrunk.any():  # a word's kernel must stay one component
                shrunk = keep_largest_component(shrunk)
            if shrunk.any() or not is_inside_crop:  # and must not become empty
                kernel = shrunk
            word_levels += kernel
        np.maximum(levels[window], word_levels, out=levels[window])
    return {"levels": levels, "mask": mask}


# ---------------------------------------------------------------- loss


def compute_squared_dice_loss(probability: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """The mean of 1 - 2 Σ p g / (Σ p² + Σ g²), with the sums over the last axis where `mask` is set."""
    p, g = probability * mask, (target & mask).float()
    return (1 - 2 * (p * g).sum(-1) / ((p * p).sum(-1) + g.sum(-1) + 0.002)).mean()


def compute_losses(logits: Tensor, targets: Batch) -> dict[str, Tensor]:
    """Dice for each image: of the text against its hardest negatives, and of the kernels within the target text."""
    text_logits, kernel_logits = logits.flatten(2).split([1, NUM_KERNELS - 1], dim=1)  # (B, 1, H W), (B, 6, H W)
    text_logits, levels, mask = text_logits[:, 0], targets["levels"].flatten(1), targets["mask"].flatten(1)
    probability, positive = text_logits.sigmoid(), (levels > 0) & mask
    text_mask = positive | (compute_ohem_mask(text_logits, positive, levels == 0) & mask)
    text = compute_squared_dice_loss(probability, positive, text_mask)
    text = torch.where(positive.any(), text, compute_masked_mean(probability, mask))  # as in `compute_dice_loss`
    target_kernels = levels[:, None] > torch.arange(1, NUM_KERNELS, device=levels.device, dtype=levels.dtype)[:, None]
    kernels = compute_squared_dice_loss(kernel_logits.sigmoid(), target_kernels, positive[:, None])
    return {"loss": 0.7 * text + 0.3 * kernels, "text": text, "kernels": kernels}


# ---------------------------------------------------------------- decoding


def expand_kernels_reference(kernels: np.ndarray) -> np.ndarray:
    """Progressive scale expansion: masks (n, H, W), largest first -> labels (H, W), 0 for background.

    `decode` calls its vectorized equivalent, `expand_kernels`.
    """
    labels, (height, width) = np.zeros(kernels.shape[1:], int), kernels.shape[1:]
    pixels, components = label_components(kernels[-1] & kernels[0])
    labels.flat[pixels] = np.where(np.bincount(components)[components] >= MIN_AREA, components + 1, 0)
    for kernel in kernels[-2::-1] & kernels[0]:  # breadth-first search through each larger kernel in turn
        queue = deque(np.argwhere(labels).tolist())
        while queue:
            y, x = queue.popleft()
            for row, column in ((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)):
                if 0 <= row < height and 0 <= column < width and kernel[row, column] and not labels[row, column]:
                    labels[row, column] = labels[y, x]
                    queue.append([row, column])
    return labels


def decode(maps: np.ndarray, settings: Settings) -> Detections:
    """Probabilities (7, H, W) -> the contour or rectangle of each expanded kernel with a high enough score."""
    regions = list(extract_regions(*expand_kernels(maps > 0.5, MIN_AREA), maps[0], MIN_AREA, settings.min_score))
    polygons = [
        region.approximate_contour(1.0) if settings.polygons else make_rectangle(*region.compute_min_area_rectangle())
        for region in regions
    ]
    return polygons, [region.score for region in regions]


# ---------------------------------------------------------------- network


def upsample(x: Tensor, factor: int) -> Tensor:
    return interpolate(x, scale_factor=factor, mode="bilinear")


class PSENet(Detector):
    name, settings_class, recipes, short_schedule = "psenet", Settings, RECIPES, SHORT_SCHEDULE
    activations_per_pixel = 340
    sample_augmentation, generate_targets = staticmethod(sample_augmentation), staticmethod(generate_targets)
    decode = staticmethod(decode)

    def __init__(self, settings: Settings, backbone_weights: dict[str, Tensor] | None = None) -> None:
        super().__init__(settings, backbone_weights)
        width = self.backbone.channels[0]  # 256; 64 with a ResNet-18, whose neck would otherwise cost more than it
        self.laterals = nn.ModuleList(make_conv_bn_relu(c, width, 1) for c in self.backbone.channels)
        self.smooth = nn.ModuleList(make_conv_bn_relu(width, width, 3) for _ in range(3))
        self.head = nn.Sequential(*make_conv_bn_relu(4 * width, width, 3, bias=True), nn.Conv2d(width, NUM_KERNELS, 1))
        init_convolutions(self.laterals, self.smooth, self.head, mode="fan_out")
        if settings.schedule == "short":
            init_output_layer(self.head[-1], [-1.0] * NUM_KERNELS)

    def extract_features(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> the four pyramid levels concatenated, finest first: (B, 1024, H / 4, W / 4)."""
        pyramid = [lateral(c) for lateral, c in zip(self.laterals, self.backbone(images))]
        for k in (2, 1, 0):
            pyramid[k] = self.smooth[k](pyramid[k] + upsample(pyramid[k + 1], 2))
        return torch.cat(pyramid[:1] + [upsample(pyramid[k], 2**k) for k in (1, 2, 3)], dim=1)

    def compute_logits(self, images: Tensor) -> Tensor:
        return upsample(self.head(self.extract_features(images)).float().contiguous(), 4)

    def forward(self, images: Tensor) -> Tensor:
        """The probability of text, then of six progressively smaller kernels: (B, 7, H, W)."""
        return self.compute_logits(images).sigmoid()

    def compute_losses(self, images: Tensor, targets: Batch) -> dict[str, Tensor]:
        return compute_losses(self.compute_logits(images), targets)


# ---------------------------------------------------------------- training


def main() -> None:
    flags = parse_flags(Settings, __doc__)
    with init_distributed(flags.get("device", "auto")) as distributed, report_out_of_memory(OUT_OF_MEMORY_REMEDY):
        model, dataset, validation_samples, previous = prepare_finetuning(PSENet, flags, distributed)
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
