"""Each detector's network, targets, loss and recipes, against independently computed values."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import make_box, make_recipe, write_files
from torchvision.ops import deform_conv2d

import finetune_db
import finetune_east
import finetune_psenet
from detection import CropAnnotations, DetectionTransform
from optimization import compute_learning_rate, make_detector_optimizer
from support.datasets.statistics import partition_annotations
from support.datasets.structures import Instance, Sample
from support.deform_conv import deform_conv
from support.geometry.polygons import compute_area, compute_intersection_areas, make_rectangle
from support.geometry.transforms import AffineTransform, crop_near_text

DETECTOR_NAMES = ["east", "psenet", "db"]


def generate_targets(name, words, ignored=(), size=128):
    detector, settings = make_recipe(name, "icdar2015")
    return detector.generate_targets(CropAnnotations(list(words), list(ignored), np.ones((size, size), bool)), settings)


def make_batch(*examples):
    return {name: torch.from_numpy(np.stack([example[name] for example in examples])) for name in examples[0]}


def compute_mask_bounds(mask):
    rows, columns = np.nonzero(mask)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def test_db_targets_match_expected_values():
    words = [make_box(10, 20, 110, 40), make_box(10, 60, 60, 67)]  # for the first, D = 2000 · 0.84 / 240 = 7
    targets = generate_targets("db", words, [make_box(0, 100, 10, 110)])
    assert compute_mask_bounds(targets["text"]) == (17, 27, 103, 33)
    assert compute_mask_bounds(targets["threshold_mask"]) == (3, 13, 117, 47)
    assert targets["threshold"][[20, 16, 23, 30, 5], 50] == pytest.approx([0.7 - 0.4 / 14, 0.5, 0.5, 0.3, 0.3])
    assert (~targets["mask"]).sum() == 50 * 7 + 10 * 10  # a word under 8 pixels high, and the don't-care region


def test_east_targets_match_expected_values():
    assert finetune_east.shrink_quad(make_box(0, 0, 100, 20)).tolist() == make_box(6, 6, 94, 14).tolist()
    targets = generate_targets("east", [make_box(10, 22, 110, 42)])
    assert compute_mask_bounds(targets["text"]) == (4, 7, 27, 10)
    assert targets["distances"][:, 7, 10].tolist() == [6, 14, 30, 70]
    for angle in map(math.radians, (20, 60, -75)):
        word = make_rectangle(np.full(2, 64.0), np.array([80.0, 20]), angle)
        targets = generate_targets("east", [word])
        assert targets["angle"][16, 16] == pytest.approx(-angle)
        assert targets["distances"][:, 16, 16] == pytest.approx([10, 10, 40, 40])
        assert generate_targets("east", [word * (-1, 1) + (128, 0)])["angle"][16, 16] == pytest.approx(angle)
    targets = generate_targets("east", [make_box(40, 40, 80, 60), make_box(0, 0, 120, 120)])
    assert targets["distances"][:, 12, 15].tolist() == [8, 12, 20, 20]  # the smaller of two overlapping words


def test_east_has_no_box_target_for_truncated_word():
    targets = generate_targets("east", [make_box(80, 20, 200, 40)])
    assert targets["text"].any() and not targets["distances"].any()


def test_psenet_targets_match_expected_values():
    levels = generate_targets("psenet", [make_box(10, 20, 110, 40)])["levels"]
    offsets = (0, 2, 3, 4, 5, 6, 7)  # A / L = 8.33, times 1 - r² for r = 1, 0.9, ... 0.4
    expected = [(10 + offset, 20 + offset, 110 - offset, 40 - offset) for offset in offsets]
    assert [compute_mask_bounds(levels > k) for k in range(7)] == expected
    levels = generate_targets("psenet", [make_box(0, 0, 128, 128)])["levels"]
    assert compute_mask_bounds(levels == 7) == (20, 20, 108, 108)


def test_db_loss_matches_equation():
    with_text = generate_targets("db", [make_box(4, 4, 28, 20)], [make_box(0, 24, 32, 32)], 32)
    targets = make_batch(with_text, generate_targets("db", [], [], 32))
    logits, threshold_logits = torch.randn(2, 2, 32, 32)
    P, T, G, M = logits.sigmoid(), threshold_logits.sigmoid(), targets["text"], targets["mask"]
    positives, negatives = -P[G & M].log(), -(1 - P[~G & M]).log()
    bce = torch.cat([positives, negatives.sort(descending=True).values[: 3 * len(positives)]]).mean()
    B = 1 / (1 + torch.exp(-50 * (P - T)))
    dice = 1 - 2 * B[G & M].sum() / (B[M].sum() + G[M].sum())
    l1 = (T - targets["threshold"]).abs()[targets["threshold_mask"]].mean()
    actual = finetune_db.compute_losses(logits, threshold_logits, targets)["loss"]
    torch.testing.assert_close(actual, 5 * bce + dice + 10 * l1)


def test_east_loss_matches_equation():
    """The target box is 4 × 10, the predicted one 5 × 8, and their intersection 3 × 8."""
    targets = {"text": torch.tensor([[[True, False]]]), "mask": torch.tensor([[[True, True]]])}
    targets["distances"] = torch.tensor([[2.0, 0], [2, 0], [5, 0], [5, 0]]).view(1, 4, 1, 2)
    targets["angle"] = torch.zeros(1, 1, 2)
    maps = torch.tensor([[0.8, 0.2], [1, 9], [4, 9], [5, 9], [3, 9], [0.5, 1]]).view(1, 6, 1, 2)
    expected = 1 - 1.6 / 2 - math.log(25 / 57) + 10 * (1 - math.cos(0.5))
    assert finetune_east.compute_losses(maps, targets)["loss"].item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("balance_words", "expected"), [(False, 0.2), (True, 0.5)])
def test_east_balance_words_weights_words_equally(balance_words, expected):
    """One word has 4 cells and no angle error; the other has 1 cell and an error of 90°."""
    text, distances = torch.ones(1, 1, 5, dtype=torch.bool), torch.tensor([4.0, 4, 4, 4, 2]).expand(1, 4, 1, 5)
    targets = {"text": text, "mask": text, "distances": distances, "angle": torch.zeros(1, 1, 5)}
    angles = torch.tensor([0, 0, 0, 0, math.pi / 2]).view(1, 1, 1, 5)
    maps = torch.cat([torch.ones(1, 1, 1, 5), distances, angles], 1)
    assert finetune_east.compute_losses(maps, targets, balance_words)["angle"].item() == pytest.approx(expected)


def test_psenet_loss_matches_equation():
    words = make_box(4, 4, 20, 14), make_box(0, 0, 30, 22)
    targets = make_batch(*(generate_targets("psenet", [word], [make_box(0, 24, 32, 32)], 32) for word in words))
    batch_logits, expected = torch.randn(2, 7, 32, 32), 0

    def compute_dice(logits, target, mask):
        p, g = logits.sigmoid()[mask], target[mask].float()
        return 1 - 2 * (p * g).sum() / ((p**2).sum() + (g**2).sum() + 0.002)

    for logits, levels, mask in zip(batch_logits, targets["levels"], targets["mask"]):
        text = levels > 0
        ohem_threshold = logits[0][~text].sort(descending=True).values[: 3 * (text & mask).sum()][-1]
        expected += 0.7 * compute_dice(logits[0], text, ((logits[0] >= ohem_threshold) | text) & mask)
        expected += 0.3 * sum(compute_dice(logits[k], levels > k, text & mask) for k in range(1, 7)) / 6
    torch.testing.assert_close(finetune_psenet.compute_losses(batch_logits, targets)["loss"], expected / 2)


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_loss_penalizes_false_positives_without_text_and_is_finite_when_saturated(name):
    detector, settings = make_recipe(name, "icdar2015", arch="resnet18", schedule="short")
    model, images = detector(settings), torch.randn(2, 3, 64, 64)
    targets = make_batch(*[generate_targets(name, [], [], 64)] * 2)
    with torch.device("meta"):  # also checks that no tensor is created on the default device
        model.compute_losses(images, targets)["loss"].backward()
    output_layer = model.probability[-1] if name == "db" else model.head[-1]
    assert output_layer.bias.grad[0] > 1e-3 and all(p.grad.isfinite().all() for p in model.parameters())
    output_layer.bias.data.fill_(6e4)
    targets = make_batch(*[generate_targets(name, [make_box(4, 4, 50, 30)], [], 64)] * 2)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.compute_losses(images, targets)["loss"]
    assert loss.isfinite() and loss.dtype == torch.float32


@pytest.mark.parametrize("is_exporting", [False, True])  # a GPU takes the same branch as export
@pytest.mark.parametrize("stride", [1, 2])
def test_deformable_convolution_matches_torchvision(stride, is_exporting, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: is_exporting)
    size = math.ceil(9 / stride), math.ceil(7 / stride)
    inputs = [torch.randn(2, 5, 9, 7), 3 * torch.randn(2, 18, *size), torch.rand(2, 9, *size), torch.randn(4, 5, 3, 3)]
    x, offsets, mask, weight = (tensor.requires_grad_() for tensor in inputs)
    with torch.device("meta"):
        actual = deform_conv(x, offsets, mask, weight, None, stride)
    expected, output_gradient = deform_conv2d(x, offsets, weight, None, stride, 1, mask=mask), torch.randn(2, 4, *size)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(output, inputs, output_gradient) for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


def test_initial_deformable_layer_outputs_half_of_the_convolution():
    conv, x = torch.nn.Conv2d(4, 4, 3, 2, 1, bias=False), torch.randn(1, 4, 8, 8)
    torch.testing.assert_close(finetune_db.DeformableConv(conv, True)(x), F.conv2d(x, conv.weight, None, 2, 1) / 2)


def test_resnet50_parameter_counts_match_reference_architectures():
    def count_added_parameters(name):
        detector, settings = make_recipe(name, "icdar2015")
        with torch.device("meta"):
            return sum(p.numel() for p in detector(settings).parameters()) - 23_508_032

    def count_conv_bn(kernel_size, in_channels, out_channels, bias=0):
        return kernel_size**2 * in_channels * out_channels + (2 + bias) * out_channels

    merge_channels = (3072, 128), (640, 64), (320, 32)
    merges = sum(count_conv_bn(1, c, width, 1) + count_conv_bn(3, width, width, 1) for c, width in merge_channels)
    assert count_added_parameters("east") == merges + count_conv_bn(3, 32, 32, 1) + 33 * 6
    neck = sum(count_conv_bn(1, c, 256) for c in (256, 512, 1024, 2048)) + 3 * count_conv_bn(3, 256, 256)
    assert count_added_parameters("psenet") == neck + count_conv_bn(3, 1024, 256, 1) + 257 * 7
    offsets = sum(block_count * 27 * (9 * c + 1) for block_count, c in ((4, 128), (6, 256), (3, 512)))
    head = count_conv_bn(3, 256, 64) + count_conv_bn(2, 64, 64, 1) + 257
    assert count_added_parameters("db") == offsets + 3840 * 256 + 4 * 9 * 256 * 64 + 2 * head


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_folding_batch_norm_preserves_output(name):
    overrides = {"deformable": "random"} if name == "db" else {}
    detector, settings = make_recipe(name, "icdar2015", arch="resnet18", schedule="short", **overrides)
    model, images = detector(settings).requires_grad_(False), torch.randn(2, 3, 64, 96)
    for _ in range(8):  # update the running statistics
        model(images)
    folded = copy.deepcopy(model.eval())
    folded.fold_batch_norm()
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(images), model(images), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "name, recipe, image_size, batch_size, epochs, optimizer_name, lr, weight_decay, milestones, input_size, protocol",
    [
        ("psenet", "icdar2015", 736, 16, 600, "SGD", 1e-3, 5e-4, [200, 400], (1312, 736), "iou"),
        ("psenet", "totaltext", 736, 16, 600, "SGD", 1e-3, 5e-4, [200, 400], (1312, 736), "deteval"),
        ("psenet", "ctw1500", 736, 16, 600, "SGD", 1e-3, 5e-4, [200, 400], (1312, 736), "ctw"),
        ("east", "icdar2015", 512, 32, 600, "Adam", 1e-4, 0, [200, 400], (1280, 704), "iou"),
        ("east", "mlt", 640, 22, 300, "Adam", 1e-4, 0, [50, 100, 150, 200, 250], None, "iou"),
        ("east", "td500", 640, 22, 600, "Adam", 1e-4, 0, [200, 400], None, "iou"),
        ("db", "icdar2015", 640, 16, 1200, "Adam", 1e-4, 1e-4, [800], (1280, 736), "iou"),
        ("db", "totaltext", 640, 16, 1200, "Adam", 1e-4, 1e-4, [800], (1440, 800), "iou"),
        ("db", "td500", 640, 16, 1200, "Adam", 1e-4, 1e-4, [800], (1312, 736), "iou"),
    ],
)
def test_recipes_match_paper(
    name, recipe, image_size, batch_size, epochs, optimizer_name, lr, weight_decay, milestones, input_size, protocol
):
    detector, settings = make_recipe(name, recipe, steps=epochs)  # one step per epoch
    assert (settings.image_size, settings.batch_size, settings.epochs) == (image_size, batch_size, epochs)
    assert (settings.protocol, settings.arch) == (protocol, "resnet50")
    expected_rates = [lr / 10 ** sum(epoch >= milestone for milestone in milestones) for epoch in range(epochs)]
    assert [compute_learning_rate(epoch, settings) for epoch in range(epochs)] == pytest.approx(expected_rates)
    model = torch.nn.ModuleDict({"backbone": torch.nn.Linear(1, 1), "head": torch.nn.Linear(1, 1)})
    optimizer = make_detector_optimizer(model, settings)
    assert type(optimizer).__name__ == optimizer_name
    assert optimizer.defaults.get("momentum") == (0.99 if optimizer_name == "SGD" else None)
    groups = [(group["weight_decay"], group.get("lr_factor")) for group in optimizer.param_groups]
    assert groups == [(weight_decay, None), (weight_decay, 1)]
    assert input_size in (None, detector.compute_input_size((1280, 720), settings))


def test_decoding_settings_match_reference_implementations():
    def get_values(name, recipes, fields):
        return [tuple(getattr(make_recipe(name, recipe)[1], field) for field in fields) for recipe in recipes]

    actual = get_values("db", ("icdar2015", "totaltext", "td500"), ("min_score", "unclip", "polygons", "unclip_lines"))
    assert actual == [(0.6, 1.5, False, False), (0.6, 2.0, True, False), (0.5, 1.5, False, False)]
    actual = get_values("psenet", ("icdar2015", "totaltext", "ctw1500"), ("min_score", "min_scale", "polygons"))
    assert actual == [(0.85, 0.4, False), (0.87, 0.7, True), (0.85, 0.7, True)]
    detector, settings = make_recipe("db", "totaltext")
    assert detector.compute_input_size((600, 1200), settings) == (416, 800)  # test_size is the height, in portrait too


@pytest.mark.parametrize("name", ["east", "db"])
def test_crops_do_not_truncate_words(name):
    (detector, settings), rng = make_recipe(name, "icdar2015"), np.random.default_rng(0)
    words = [make_box(x, y, x + 150, y + 40) for x, y in ((200, 200), (500, 330), (900, 450))]
    visible_fractions = []
    for _ in range(60):
        transform = detector.sample_augmentation(AffineTransform.create_identity((1280, 720)), words, [], settings, rng)
        transformed_words = [transform(word) for word in words]
        visible_areas = compute_intersection_areas(transformed_words, [make_box(*transform.visible_box)] * 3)
        visible_fractions += list(visible_areas / [*map(compute_area, transformed_words)])
        assert transform.size.tolist() == [settings.image_size] * 2
    assert all(fraction < 0.011 or fraction > 0.989 for fraction in visible_fractions)
    assert 0.1 < np.mean(visible_fractions) < 0.9


@pytest.mark.parametrize("size", [(2000, 20), (20, 2000), (1, 1), (1, 9000), (301, 97)])
@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_transform_accepts_any_image_size(tmp_path, name, size):
    sample = Sample("a.png", [Instance(make_box(0, 0, 30, 15))], root=write_files(tmp_path, {"a.png": size}))
    for is_near_text in (False, True):
        transform = DetectionTransform(*make_recipe(name, "custom", image_size=128, crop_near_text=is_near_text))
        for seed in range(5):
            example = transform(sample, np.random.default_rng(seed))
            assert example["image"].shape == (128, 128, 3)
            assert all(np.isfinite(values).all() for values in example.values())


def test_crop_near_text_preserves_text_scale():
    rng, word = np.random.default_rng(0), make_box(900, 100, 1000, 130)
    quads = [crop_near_text(AffineTransform.create_identity((1280, 720)), [word], 256, rng)(word) for _ in range(200)]
    assert np.median([compute_area(quad) for quad in quads]) == pytest.approx(3000, rel=0.25)
    assert np.mean([(np.abs(quad.mean(axis=0) - 128) < 128).all() for quad in quads]) > 0.8


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_invalid_and_out_of_bounds_polygons_do_not_affect_other_targets(name):
    valid, collinear = make_box(10, 10, 90, 40), np.array([[0, 0], [5, 5], [9, 9.0]])
    invalid = [valid[[0, 2, 1, 3]] + (0, 60), make_box(0, 0, 1, 1), collinear, valid[[0, 0, 0, 0]], valid[:1]]
    out_of_bounds = np.array([[100, 100], [120, 100], [40_000, 40_000.0], [100, 120]])
    sample = Sample("", [Instance(polygon) for polygon in (valid[[0, 1, 1, 2, 3]], out_of_bounds, *invalid)])
    words, ignored, invalid_count = partition_annotations(sample)
    assert (len(words), len(ignored), invalid_count) == (2, 5, 5)
    actual, expected = generate_targets(name, words, ignored), generate_targets(name, [valid])
    key, rows = "levels" if name == "psenet" else "text", slice(1, 12 if name == "east" else 48)
    assert expected[key][rows].any() and np.array_equal(actual[key][rows], expected[key][rows])
    assert not actual["mask"].all()


@pytest.mark.parametrize("seed", range(4))
def test_db_short_schedule_initializes_half_of_the_output_weights_positive(seed):
    """If all were negative, the bias would be an upper bound on the logit, and the run might detect no word."""
    torch.manual_seed(seed)
    detector, settings = make_recipe("db", "icdar2015", arch="resnet18", schedule="short")
    logits = detector(settings).probability[-1](torch.eye(16)[:, :, None, None]).flatten(1)  # one-hot input channels
    torch.testing.assert_close(logits, torch.tensor([[-0.9] * 4, [-1.1] * 4] * 8), atol=0.045, rtol=0)
