"""What the three detectors share: settings, the base class, the sample transform, set-up and validation."""

import math
import statistics
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from model import Backbone
from support.cli import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, make_field, print_line
from support.datasets.discovery import get_training_samples, read_training_data
from support.datasets.splits import split_train_validation
from support.datasets.statistics import check_annotations, partition_annotations, sample_image_sizes
from support.datasets.structures import REMOVED_SAMPLE, Sample, SampleSubset
from support.errors import require
from support.fileio.images import ImageDecodeError, open_image
from support.geometry.polygons import compute_bounding_boxes, find_overlapping_boxes, is_simple_polygon
from support.geometry.transforms import AffineTransform, crop_near_text, jitter_colour
from support.metrics import ImageMatch, compute_metrics, count_matches, format_metrics, match_images
from support.runtime.checkpoints import load_weights
from support.runtime.dataloader import Batch, BatchDataset, normalize_images, resize_image
from support.runtime.device import autocast, needs_checkpointing, seed_torch
from support.runtime.distributed import DistributedContext
from support.runtime.resume import PreviousRun
from support.runtime.run import Run
from support.settings import DATASET_PROTOCOLS, ProtocolName, ResNetName, RunSettings, SettingsBuilder, check_image_size

MAX_TEST_SIDE = 4096
OUT_OF_MEMORY_REMEDY = "rerun with --checkpointing or on more GPUs, or start a new run with a lower --batch-size"
AUTOMATIC_VALUES = (("steps", 0), ("schedule", "auto"))  # a flag with this value counts as not given
Polygons = list[np.ndarray]  # each (n, 2) of x, y
Detections = tuple[Polygons, list[float]]  # polygons and their scores


@dataclass(frozen=True, kw_only=True)
class DetectorSettings(RunSettings):
    """Each detector's file gives the fields that are MISSING here their defaults, which are those for ICDAR2015."""

    data: tuple[str, ...] = make_field(("data/icdar2015",), "datasets to train on; the first selects the recipe")
    backbone: str = make_field("", "a pre-training ckpt.pt, a file that holds a ResNet, imagenet, or random")
    init: str = make_field("", "instead of --backbone: a trained detector of this kind")
    arch: ResNetName = make_field("resnet50", "a --backbone or --init file decides this itself")
    recipe: str = make_field("", "icdar2015, mlt, totaltext, ctw1500, td500, synthtext, textocr or custom")
    schedule: Literal["auto", "paper", "short"] = make_field("auto", "auto: paper for a benchmark at its own length")
    epochs: PositiveInt = make_field(MISSING, "the schedule scales with this")
    steps: NonNegativeInt = make_field(0, "instead of --epochs")
    batch_size: PositiveInt = make_field(MISSING, "over all processes")
    image_size: PositiveInt = make_field(MISSING, "of a training crop; a multiple of 32")
    crop_near_text: bool = make_field(False, "crop around words at test scale; on if --image-size < the recipe's")
    optimizer: Literal["adam", "adamw", "sgd"] = make_field(MISSING, "sgd has momentum 0.99")
    lr: PositiveFloat = make_field(MISSING, "the peak learning rate")
    backbone_lr: NonNegativeFloat = make_field(1.0, "the backbone's learning rate, as a multiple of --lr")
    weight_decay: NonNegativeFloat = make_field(MISSING, "on all parameters")
    milestones: tuple[Fraction, ...] = make_field(MISSING, "fractions of the run where lr falls tenfold; 0: polynomial")
    jitter: tuple[Fraction, ...] = make_field(MISSING, "of brightness, contrast, saturation and hue")
    held_out: NonNegativeInt | None = make_field(None, "validation images (default: a tenth if there is no test split)")
    train_images: PositiveInt | None = make_field(None, "train on only this many of the remaining images")
    test_size: PositiveInt = make_field(MISSING, "the short side in testing, before rounding to multiples of 32")
    test_side: Literal["short", "height"] = make_field("short", "the side that --test-size sets")
    min_score: Fraction = make_field(MISSING, "detections with a lower score are discarded")
    protocol: ProtocolName = make_field("iou", "for validation")

    def __post_init__(self) -> None:
        check_image_size(self.image_size)
        require(len(self.jitter) == 4, "--jitter takes four values: brightness, contrast, saturation and hue")

    def find_unused_fields(self) -> dict[str, str]:
        return {"milestones": "the short schedule decays linearly (see --schedule)"} if self.schedule == "short" else {}

    def compute_test_scale(self, size: tuple[int, int]) -> float:
        return min(self.test_size / (size[1] if self.test_side == "height" else min(size)), MAX_TEST_SIDE / max(size))


# ---------------------------------------------------------------- the base class


class Detector(nn.Module):
    """A network with its augmentation, targets, loss and decoder. `forward` returns the maps that `decode` reads."""

    name: ClassVar[str]  # its file is finetune_NAME.py
    settings_class: ClassVar[type[Any]]
    recipes: ClassVar[dict[str, dict[str, Any]]]  # for each dataset, the settings that differ from the defaults
    short_schedule: ClassVar[dict[str, Any]]  # those for any run that is not a benchmark at its recipe's length
    arch_settings: ClassVar[dict[str, dict[str, Any]]] = {}  # those for particular ResNets
    network_fields: ClassVar[tuple[str, ...]] = ("arch",)  # the settings that an --init file decides
    activations_per_pixel: ClassVar[int]  # values stored for the backward pass, in addition to the plain ResNet's
    round_test_size: ClassVar[Callable[[float], int]] = math.ceil  # to multiples of 32
    sample_augmentation: ClassVar[Callable[..., AffineTransform]]  # (transform, words, ignored, settings, rng)
    generate_targets: ClassVar[Callable[..., dict[str, np.ndarray]]]  # (annotations, settings)
    decode: ClassVar[Callable[..., Detections]]  # (maps, settings)

    def __init__(self, settings: Any, backbone_weights: dict[str, Tensor] | None = None) -> None:
        super().__init__()
        self.settings, self.backbone = settings, Backbone(settings.arch, backbone_weights)

    def compute_losses(self, images: Tensor, targets: Batch) -> dict[str, Tensor]:
        """The total under "loss", and its terms."""
        raise NotImplementedError

    @classmethod
    def get_recipe(cls, dataset_name: str) -> dict[str, Any]:
        require(dataset_name in cls.recipes, f"--recipe must be one of {', '.join(cls.recipes)}")
        return {"recipe": dataset_name, "protocol": DATASET_PROTOCOLS[dataset_name]} | cls.recipes[dataset_name]

    @classmethod
    def check_word_sizes(cls, words: Polygons) -> str:
        """A warning, if some of these words, at test size, exceed this detector's range."""
        return ""

    @classmethod
    def compute_input_size(cls, size: tuple[int, int], settings: DetectorSettings) -> tuple[int, int]:
        scale = settings.compute_test_scale(size)
        width, height = (32 * max(1, cls.round_test_size(round(side * scale) / 32)) for side in size)
        return width, height

    @torch.inference_mode()
    def detect(self, image: Image.Image, dtype: torch.dtype) -> Detections:
        """Polygons in the RGB image's own coordinates. The network must be in eval mode."""
        input_size, device = self.compute_input_size(image.size, self.settings), next(self.parameters()).device
        pixels = torch.from_numpy(resize_image(image, input_size)).to(device).permute(2, 0, 1)[None]
        with autocast(device, dtype):
            maps = self(normalize_images(pixels))[0]
        polygons, scores = type(self).decode(maps.contiguous().cpu().numpy(), self.settings)
        return [scale_to_original(polygon, input_size, image.size) for polygon in polygons], scores

    def fold_batch_norm(self) -> None:
        """For inference only: merge each BatchNorm into the convolution registered immediately before it."""
        for parent in list(self.eval().modules()):
            children = list(parent.named_children())
            for (conv_name, conv), (norm_name, norm) in zip(children, children[1:]):
                if isinstance(conv, nn.Conv2d | nn.ConvTranspose2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm, isinstance(conv, nn.ConvTranspose2d)))
                    setattr(parent, norm_name, nn.Identity())


def scale_to_original(polygon: np.ndarray, input_size: tuple[int, int], original_size: tuple[int, int]) -> np.ndarray:
    """From the network input's coordinates to the image's, clipped unless that makes the polygon invalid."""
    scaled = polygon * np.divide(original_size, input_size)
    clipped = scaled.clip(0, original_size)
    return clipped if (clipped == scaled).all() or is_simple_polygon(clipped) else scaled


def make_conv_bn_relu(in_channels: int, out_channels: int, kernel_size: int, bias: bool = False) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=bias)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def init_convolutions(*modules: nn.Module, mode: Literal["fan_in", "fan_out"]) -> None:
    """He initialization of a neck or head."""
    for layer in nn.ModuleList(modules).modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.kaiming_normal_(layer.weight, mode=mode)


@torch.no_grad()
def init_output_layer(layer: Any, logits: list[float]) -> None:
    """Initialize the outputs near `logits`. He initialization saturates the sigmoid, which slows a short run."""
    layer.weight.normal_(std=0.01)
    layer.bias.copy_(torch.tensor(logits))


class ModelWithLoss(nn.Module):
    """DDP needs a module whose forward pass returns the loss. A detector's own returns its maps."""

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model
        is_compiled = model.settings.compile
        self.compute_losses = (
            torch.compile(model.compute_losses, dynamic=False) if is_compiled else model.compute_losses
        )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.compute_losses(normalize_images(batch["image"].permute(0, 3, 1, 2)), batch)


# ---------------------------------------------------------------- training examples


@dataclass
class CropAnnotations:
    """The annotations of one augmented training image, in its own coordinates."""

    words: Polygons
    ignored: Polygons  # don't-care regions and invalid polygons
    valid_mask: np.ndarray  # (H, W): False on padding and on the corners that rotation left empty

    @property
    def shape(self) -> tuple[int, ...]:
        return self.valid_mask.shape


@dataclass
class DetectionTransform:
    """Sample -> an augmented image with its target maps. It runs in the loader's workers."""

    detector: type[Detector]
    settings: DetectorSettings

    def __call__(self, sample: Sample, rng: np.random.Generator) -> dict[str, np.ndarray]:
        image, (words, ignored, _) = open_image(sample.image, sample.apply_exif), partition_annotations(sample)
        transform = AffineTransform.create_identity(image.size).scale(self.settings.compute_test_scale(image.size))
        if self.settings.crop_near_text:
            transform = crop_near_text(transform, words, self.settings.image_size, rng)
        else:
            transform = self.detector.sample_augmentation(transform, words, ignored, self.settings, rng)
        crop = jitter_colour(transform.warp(image), self.settings.jitter, rng)
        words, ignored = (transform_visible_polygons(polygons, transform) for polygons in (words, ignored))
        annotations = CropAnnotations(words, ignored, transform.compute_valid_mask(image.size))
        return {"image": np.asarray(crop)} | self.detector.generate_targets(annotations, self.settings)


def transform_visible_polygons(polygons: Polygons, transform: AffineTransform) -> Polygons:
    transformed = [transform(polygon) for polygon in polygons]
    indices, _ = find_overlapping_boxes(compute_bounding_boxes(transformed), transform.visible_box[None])
    return [transformed[index] for index in indices]


# ---------------------------------------------------------------- set-up and validation


def select_scale_and_schedule(detector: type[Detector], builder: SettingsBuilder, train: SampleSubset) -> None:
    """Fill in the settings that follow from the training images and from the length of the run."""
    from_data, from_schedule = builder.layers["data"], builder.layers["schedule"]
    if builder["recipe"] == "custom":  # small images are not upscaled to a benchmark's size
        median_side = int(statistics.median(min(size) for _, size in sample_image_sizes(train)))
        from_data["test_size"] = test_size = min(builder.get_default("test_size"), median_side)
        from_data["image_size"] = min(builder.get_default("image_size"), max(64, test_size // 32 * 32))
    from_data["crop_near_text"] = builder["image_size"] < builder.get_default("image_size")

    from_schedule["steps"] = max(1, builder["epochs"] * len(train) // builder["batch_size"])
    recipe_steps = max(1, builder.get_default("epochs") * len(train) // builder["batch_size"])
    is_papers_run = builder["recipe"] != "custom" and builder["steps"] == recipe_steps
    from_schedule["schedule"] = "paper" if is_papers_run else "short"
    if builder["schedule"] == "short":
        from_schedule |= detector.short_schedule


def prepare_finetuning(
    detector: type[Detector], flags: dict[str, Any], distributed: DistributedContext
) -> tuple[Detector, BatchDataset, SampleSubset, PreviousRun]:
    """The model on its device, the training batches, the validation samples, and any run to resume."""
    flags = {name: value for name, value in flags.items() if value != "" and (name, value) not in AUTOMATIC_VALUES}
    require(not flags.keys() >= {"steps", "epochs"}, "give either --steps or --epochs, not both")
    with distributed.main_process_first():
        previous = PreviousRun(flags.get("out"), detector.name)
        builder = SettingsBuilder(detector.settings_class, flags, previous.get_inherited_settings(flags))
        datasets = read_training_data(builder["data"], distributed.print_rank_zero)
        builder.layers["recipe"] |= detector.get_recipe(builder["recipe"] or datasets[0].benchmark)
        if "out" not in flags:  # the default directory depends on the recipe
            builder.layers["recipe"]["out"] = f"runs/{detector.name}-{builder['recipe']}"
            previous = PreviousRun(builder["out"], detector.name)
            builder.layers["checkpoint"] |= previous.get_inherited_settings(flags)
            builder.layers["checkpoint"].pop("data", None)  # it has been read
        require(
            bool(builder["backbone"]) != bool(builder["init"]),
            "give either --backbone (a file, imagenet or random) or --init",
        )

        samples = get_training_samples(datasets)
        require(all(len(part.arrays["points"]) for part in samples.parts), "--data has a set with no boxes; remove it")
        samples = previous.restore_samples(samples)
        has_test = any(d.splits.keys() & {"test", "val"} or d.benchmark in ("synthtext", "textocr") for d in datasets)
        builder.layers["data"]["held_out"] = 0 if has_test else min(math.ceil(len(samples) / 10), len(samples) - 1, 500)
        train, held_out = split_train_validation(samples, builder["held_out"], builder["train_images"])
        select_scale_and_schedule(detector, builder, train)

        backbone_weights, initial = None, previous.read_detector(builder["init"]) if builder["init"] else None
        if initial:
            builder.layers["file"] |= {name: initial["settings"][name] for name in detector.network_fields}
        else:
            arch, backbone_weights = previous.read_backbone(builder["backbone"], flags.get("arch"))
            builder.layers["file"] |= {"arch": arch} | detector.arch_settings.get(arch, {})
    settings = builder.build(distributed.print_rank_zero)
    summary, words = check_annotations(train, settings.compute_test_scale)
    counts = f"{len(train):,} images to train on, {len(held_out):,} held out"
    distributed.print_rank_zero(f"{counts}; {summary}\n{detector.check_word_sizes(words)}".strip())
    dataset = BatchDataset(
        train, DetectionTransform(detector, settings), settings.batch_size, settings.seed, distributed
    )

    seed_torch(settings.seed)
    model = detector(settings, backbone_weights)
    model.to(distributed.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if initial and not previous.checkpoint:
        load_weights(model, initial["model"], settings.init)
    activations_per_pixel = model.backbone.activations_per_pixel + model.activations_per_pixel
    activation_count = dataset.max_micro_batch_size * settings.image_size**2 * activations_per_pixel
    model.backbone.checkpointing = needs_checkpointing(settings, distributed.device, activation_count)
    return model, dataset, held_out, previous


def match_sample(model: Detector, sample: Sample, run: Run) -> ImageMatch:
    """Match the model's detections with the sample's annotations. The words of an unreadable image count as missed."""
    polygons: Polygons = []
    try:
        if sample.name != REMOVED_SAMPLE.name:
            polygons, _ = model.detect(open_image(sample.image, sample.apply_exif), run.dtype)
    except ImageDecodeError as error:
        print_line(f"counted as missed: {error}")
        run.unreadable.add(sample.name)
    return next(match_images([sample.instances], [polygons], model.settings.protocol))


def validate_detector(model: Detector, samples: SampleSubset, run: Run) -> None:
    """Log precision, recall and F on the held-out samples, which are sharded across the ranks."""
    settings, distributed, matches = model.settings, run.distributed, list[ImageMatch]()
    distributed.broadcast_buffers(model.eval())
    for first_index in range(0, len(samples), distributed.world_size):
        if (index := first_index + distributed.rank) < len(samples):
            with run.defer_errors():
                matches.append(match_sample(model, samples[index], run))
        run.poll_stop_flags()
    metrics = compute_metrics(distributed.all_reduce_sum(torch.from_numpy(count_matches(matches))).tolist())
    conditions = f"{settings.protocol}, test size {settings.test_size}, min score {settings.min_score}"
    logged = {name: metrics[name] for name in ("precision", "recall", "f_measure")}
    run.finish_validation(logged, f"{format_metrics(metrics)} ({conditions})")
