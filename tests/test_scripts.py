"""Fine-tuning, evaluation, prediction and synthesis, through their command lines."""

import json
import shutil
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
    load_run_checkpoint,
    make_recipe,
    read_run_log,
    run_expecting_error,
    run_in_process,
    start_process,
    wait_for_exit,
    write_files,
)
from PIL import Image

import model
import predict
import synthesize
from detection import select_scale_and_schedule
from support.datasets.discovery import get_training_samples, read_dataset
from support.datasets.splits import split_train_validation
from support.errors import UserError
from support.geometry.masks import rasterize_polygon
from support.runtime.pretrained import read_backbone
from support.runtime.run import Run
from support.settings import SettingsBuilder

DETECTOR_NAMES = ["east", "psenet", "db"]
QUAD = "10,10,50,10,50,30,10,30"


def read_printed_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def train_without_saving(script, **flags):
    """Run a script without writing weights or examples.jpg. Return its Run and its initial parameters."""
    runs, initial_parameters, enter_run = [], {}, Run.__enter__

    def record_run(run):
        runs.append(run)
        initial_parameters.update({name: values.detach().clone() for name, values in run.model.named_parameters()})
        return enter_run(run)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "__enter__", record_run)
        patch.setattr(Run, "_write_checkpoint", lambda run: None)
        patch.setattr("support.runtime.previews.save_examples", lambda run: None)
        run_in_process(script, **flags)
    return runs[0], initial_parameters


@pytest.fixture
def single_step_flags(finetuning_flags, tmp_path):
    return finetuning_flags | {"steps": 1, "batch_size": 2, "image_size": 64, "held_out": 0, "out": tmp_path}


def test_all_resnet50_tensors_are_loaded_into_each_detector(tmp_path):
    source = model.VLPT(model.ModelConfig(), 10)
    for values in source.state_dict().values():
        values.random_(1, 100)
    torch.save({"format_version": 1, "kind": "pretrain", "model": source.state_dict()}, tmp_path / "ckpt.pt")
    arch, weights = read_backbone(str(tmp_path / "ckpt.pt"), None)
    expected = source.image_encoder.backbone.state_dict()
    assert arch == "resnet50" and len(expected) == 318

    def find_changed_keys(name, **overrides):
        detector, settings = make_recipe(name, "icdar2015", **overrides)
        loaded = detector(settings, weights).backbone.state_dict()
        return [key for key, values in expected.items() if not torch.equal(loaded[key], values)]

    assert [find_changed_keys(name) for name in DETECTOR_NAMES] == [[], [], []]
    assert [key[-12:] for key in find_changed_keys("db", deformable="random")] == ["conv2.weight"] * 13


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_backbone_flag_loads_pretrained_weights(single_step_flags, pretrained_run, name):
    run, _ = train_without_saving(f"finetune_{name}", **single_step_flags, backbone_lr=0)
    expected = torch.load(pretrained_run / "backbone.pt")
    for key, values in run.model.backbone.named_parameters():
        assert torch.equal(values, expected[key]), key
    assert run.model.backbone.bn1.num_batches_tracked == expected["bn1.num_batches_tracked"] + 1 == 5


def test_backbone_lr_scales_only_backbone_update(single_step_flags):
    def compute_updates(factor):
        run, initial = train_without_saving("finetune_db", **single_step_flags, lr=0.01, backbone_lr=factor)
        updates = {name: (values.detach() - initial[name]).flatten() for name, values in run.model.named_parameters()}
        backbone_update = torch.cat([updates.pop(name) for name in initial if name.startswith("backbone.")])
        return backbone_update, torch.cat(list(updates.values()))

    backbone_updates, head_updates = zip(*map(compute_updates, (0, 0.25, 1)))
    assert not backbone_updates[0].any()
    assert backbone_updates[2].abs().max() == pytest.approx(0.01, rel=0.02)  # Adam's first update has magnitude lr
    assert torch.allclose(backbone_updates[1], 0.25 * backbone_updates[2], rtol=0, atol=1e-6)
    assert head_updates[0].abs().max() == pytest.approx(0.01, rel=0.05)
    assert torch.equal(head_updates[0], head_updates[1]) and torch.equal(head_updates[0], head_updates[2])


def test_milestones_zero_logs_polynomial_decay(single_step_flags, tmp_path):
    train_without_saving("finetune_db", **single_step_flags | {"steps": 3}, schedule="paper", milestones=0, lr=2e-4)
    expected = [2e-4 * (1 - step / 3) ** 0.9 for step in range(3)]
    assert [record["lr"] for record in read_run_log(tmp_path)] == pytest.approx(expected)


@pytest.mark.parametrize("checkpointing", [True, False, None])
@pytest.mark.parametrize("script", ["pretrain", "finetune_db"])
def test_checkpointing_flag_configures_backbone(
    pretraining_flags, single_step_flags, tmp_path, capsys, script, checkpointing
):
    flags = pretraining_flags | {"steps": 1, "out": tmp_path} if script == "pretrain" else single_step_flags
    with mock.patch.object(model, "checkpoint", wraps=model.checkpoint) as checkpoint:
        train_without_saving(script, **flags, checkpointing=checkpointing)
    expected = bool(checkpointing)  # the default is False on a CPU
    assert f"ranks 1, checkpointing {expected}" in capsys.readouterr().out
    assert checkpoint.called == expected


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_evaluate_uses_held_out_split_and_settings_of_run(finetuned_runs, synthetic_dataset, capsys, name):
    with Image.open(finetuned_runs[name] / "examples.jpg") as examples:
        assert examples.height > 1000
    checkpoint = finetuned_runs[name] / "ckpt.pt"
    assert load_run_checkpoint(finetuned_runs[name])["settings"]["arch"] == "resnet18"
    run_in_process("evaluate", checkpoint=checkpoint, data=synthetic_dataset, split="held-out", json=True)
    scores = read_printed_json(capsys)
    assert (scores["images"], scores["test_size"], scores["protocol"]) == (2, 96, "iou")
    _, held_out = split_train_validation(get_training_samples([read_dataset(synthetic_dataset)]), 2)
    assert scores["truths"] == sum(len(sample.instances) for sample in held_out) > 0


@pytest.fixture(scope="module")
def duplicated_dataset(tmp_path_factory):
    """Three copies each of two images, so that each of two held-out images has a copy in the training split."""
    directory = tmp_path_factory.mktemp("duplicated")
    options = {"images": 2, "size": 64, "words_per_image": 1, "distinct_words": 5, "text_height": (20, 22)}
    run_in_process("synthesize", out=directory, **options)
    label_path, image_paths = directory / "train/Label.txt", sorted(directory.glob("train/*.jpg"))
    lines = label_path.read_text().splitlines()
    for path, line in zip(image_paths, lines.copy(), strict=True):
        for suffix in "ab":
            copy_path = path.copy(path.with_stem(path.stem + suffix))
            lines.append(line.replace(path.name, copy_path.name))
    label_path.write_text("\n".join(lines))
    return directory


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_detector_overfits_and_evaluate_matches_validation(
    finetuning_flags, duplicated_dataset, tmp_path, capsys, name
):
    options = {"data": duplicated_dataset, "steps": 60, "lr": 3e-3, "log_every": 60, "jitter": [0] * 4}
    run_in_process(f"finetune_{name}", **finetuning_flags | options, min_score=0.6, out=tmp_path)
    options = {"checkpoint": tmp_path / "detector.pt", "data": duplicated_dataset, "json": True}
    run_in_process("evaluate", **options, split="train")
    assert read_printed_json(capsys)["recall"] == 1
    run_in_process("evaluate", **options, split="held-out")
    scores, logged = read_printed_json(capsys), read_run_log(tmp_path)[-1]
    for metric in ("precision", "recall", "f_measure"):
        assert scores[metric] == logged[metric] > 0


def test_finished_run_exports_detector_for_load_and_init(finetuned_runs, single_step_flags):
    path = finetuned_runs["db"] / "detector.pt"
    exported, expected = torch.load(path), load_run_checkpoint(finetuned_runs["db"])["model"]
    assert "optimizer" not in exported and path.stat().st_size < path.with_name("ckpt.pt").stat().st_size / 2
    torch.testing.assert_close(exported["model"], expected, rtol=0, atol=0)
    assert torch.equal(predict.load(path).network.laterals[0].weight, expected["laterals.0.weight"])
    _, initial = train_without_saving("finetune_db", **single_step_flags | {"backbone": None, "init": path})
    torch.testing.assert_close(initial, {name: expected[name] for name in initial}, rtol=0, atol=0)


def test_predictor_accepts_path_pillow_image_and_uint8_array(finetuned_runs, synthetic_dataset):
    predictor = predict.load(finetuned_runs["db"] / "detector.pt", threshold=1e-6, min_score=0)
    path = synthetic_dataset / "train/0000000.jpg"
    (expected_polygon,), expected_scores = predictor(path)
    with Image.open(path) as image:
        pixels = np.asarray(image)
        for source in (str(path), image, pixels):
            (polygon,), scores = predictor(source)
            assert np.array_equal(polygon, expected_polygon) and scores == expected_scores
    assert predictor(pixels[:, :, ::-1])[1] != expected_scores  # the score depends on the channel order
    for invalid in (pixels / 255, pixels.transpose(2, 0, 1)):
        with pytest.raises(UserError, match="must be uint8 of shape"):
            predictor(invalid)


def test_finetuning_under_torchrun_from_trained_detector(finetuning_flags, finetuned_runs, tmp_path):
    options = finetuning_flags | {
        "backbone": None,
        "init": finetuned_runs["east"] / "ckpt.pt",
        "batch_size": 5,
        "lr": 1e-12,
    }
    wait_for_exit(start_process("finetune_east", processes=2, **options, out=tmp_path))
    before, after = load_run_checkpoint(finetuned_runs["east"])["model"], load_run_checkpoint(tmp_path)["model"]
    torch.testing.assert_close(after["head.3.weight"], before["head.3.weight"])
    assert after["head.1.num_batches_tracked"] == 8 and "f_measure" in read_run_log(tmp_path)[-1]
    assert "holds a checkpoint of kind east" in run_expecting_error("finetune_db", **options)


def write_benchmark_sample(root, data):
    """One image, in the layout and label format of a benchmark."""
    ctw = "10,10,70,30," + ",".join([f"{x},0" for x in range(0, 70, 10)] + [f"{x},20" for x in range(60, -10, -10)])
    total_text = "x: [[10 30 50 50 30 10]], y: [[10 5 10 30 25 30]], ornt: [u'c'], transcriptions: [u'A']"
    image, labels, text = {
        "icdar2015": ("ch4_training_images/img_1.jpg", "ch4_training_gt/gt_img_1.txt", f"{QUAD},A"),
        "mlt": ("ch8_validation_images/img_1.png", "ch8_validation_gt/gt_img_1.txt", f"{QUAD},Arabic,A"),
        "td500": ("train/IMG_1.JPG", "train/IMG_1.gt", "0 0 10 10 40 20 0.1"),
        "totaltext": ("Images/Train/img1.jpg", "txt_format/Train/poly_gt_img1.txt", total_text),
        "ctw1500": ("train/text_image/0001.jpg", "train/text_label_curve/0001.txt", ctw),
    }[data]
    return write_files(root, {image: (1280, 720) if data == "icdar2015" else (80, 60), labels: text})


@pytest.mark.parametrize("data", ["icdar2015", "mlt", "td500", "totaltext", "ctw1500"])
@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_each_recipe_trains_one_step_at_default_image_size(tmp_path, name, data):
    options = {"backbone": "random", "arch": "resnet18", "steps": 1, "batch_size": 1, "schedule": "paper"}
    directory = write_benchmark_sample(tmp_path / "data", data)
    run, _ = train_without_saving(f"finetune_{name}", data=directory, out=tmp_path, **options)
    (record,), (_, expected) = read_run_log(tmp_path), make_recipe(name, data)
    assert (run.settings.recipe, run.settings.image_size) == (data, expected.image_size)
    assert record["loss"] > 0 and 0 < record["lr"] <= expected.lr


@pytest.mark.parametrize(
    ("recipe", "flags", "expected"),
    [
        ("icdar2015", {}, ("paper", "adam", 1350)),  # 1200 epochs of 18 images at batch size 16
        ("icdar2015", {"epochs": 1200}, ("paper", "adam", 1350)),
        ("icdar2015", {"steps": 1350}, ("paper", "adam", 1350)),
        ("synthtext", {}, ("paper", "adam", 1)),
        ("icdar2015", {"steps": 800}, ("short", "adamw", 800)),
        ("icdar2015", {"steps": 20_000}, ("short", "adamw", 20_000)),
        ("icdar2015", {"epochs": 8, "optimizer": "sgd"}, ("short", "sgd", 9)),
        ("custom", {}, ("short", "adamw", 1350)),
        ("icdar2015", {"schedule": "short"}, ("short", "adamw", 1350)),
        ("icdar2015", {"schedule": "paper", "steps": 800}, ("paper", "adam", 800)),
    ],
)
def test_paper_schedule_is_default_only_for_benchmark_at_recipe_length(synthetic_dataset, recipe, flags, expected):
    detector = predict.DETECTORS["db"]
    builder = SettingsBuilder(detector.settings_class, flags, {})
    builder.layers["recipe"] |= detector.get_recipe(recipe)
    select_scale_and_schedule(detector, builder, get_training_samples([read_dataset(synthetic_dataset)]))
    settings = builder.build(print)
    assert (settings.schedule, settings.optimizer, settings.steps) == expected


def test_dataset_without_test_split_holds_out_ten_percent(finetuning_flags, synthetic_dataset, tmp_path, capsys):
    data = shutil.copytree(synthetic_dataset / "train", tmp_path / "custom")
    run_in_process("finetune_db", **finetuning_flags | {"data": data, "held_out": None, "steps": 1}, out=tmp_path)
    assert "16 images to train on, 2 held out" in capsys.readouterr().out
    run_in_process("evaluate", checkpoint=tmp_path / "ckpt.pt", data=data, json=True)
    assert read_printed_json(capsys)["split"] == "held-out"
    (data / "0000003.jpg").unlink()
    assert "trained on some of" in run_expecting_error("evaluate", checkpoint=tmp_path / "ckpt.pt", data=data)


def test_invalid_finetuning_input_raises_error(finetuning_flags, tmp_path):
    write_files(tmp_path, {"a/1.png": (99, 99), "a/1.txt": f"{QUAD},###", "b/1.png": (9, 9), "b/l.csv": "1.png,word"})
    assert "no box to learn from" in run_expecting_error(
        "finetune_db", backbone="random", data=tmp_path / "a", held_out=0
    )
    assert "no boxes" in run_expecting_error(
        "finetune_db", **finetuning_flags | {"data": [finetuning_flags["data"], tmp_path / "b"]}
    )
    assert "--backbone" in run_expecting_error("finetune_db", data=tmp_path / "a")
    assert "multiple of 32" in run_expecting_error("finetune_db", **finetuning_flags, image_size=100)


def test_evaluate_writes_overlays_and_submission_and_rejects_unreadable_image(
    finetuned_runs, synthetic_dataset, tmp_path, capsys
):
    checkpoint, data = finetuned_runs["db"] / "ckpt.pt", shutil.copytree(synthetic_dataset, tmp_path / "data")
    options = {"pictures": tmp_path / "p", "submission": tmp_path / "s.zip", "threshold": 1e-6, "min_score": 0}
    run_in_process("evaluate", checkpoint=checkpoint, data=data, **options)
    with zipfile.ZipFile(tmp_path / "s.zip") as submission:
        assert all(len(submission.read(name).splitlines()) == 1 for name in submission.namelist())
    assert "protocol iou, split test, images 6, test_size 96" in capsys.readouterr().out
    assert len(list(tmp_path.glob("p/*.jpg"))) == len(zipfile.ZipFile(tmp_path / "s.zip").namelist()) == 6
    write_files(tmp_path, {"mlt/ch8_test_images/ts_img_00001.png": (64, 64), "data/test/0000020.jpg": b""})
    run_in_process("evaluate", checkpoint=checkpoint, data=tmp_path / "mlt", submission=tmp_path / "s.zip")
    assert zipfile.ZipFile(tmp_path / "s.zip").namelist() == ["res_img_00001.txt"]
    assert "0000020.jpg" in run_expecting_error("evaluate", checkpoint=checkpoint, data=data)


def test_thresholds_can_be_changed_after_training(finetuned_runs, synthetic_dataset, capsys):
    options = {"data": synthetic_dataset, "threshold": 1e-6, "min_score": 0}
    run_in_process("evaluate", checkpoint=finetuned_runs["db"] / "ckpt.pt", json=True, **options)
    assert read_printed_json(capsys)["detections"] == 6  # one per image, covering all of it
    assert "EAST has no setting threshold" in run_expecting_error(
        "evaluate", checkpoint=finetuned_runs["east"] / "ckpt.pt", **options
    )


def test_predictions_use_exif_oriented_image_coordinates(finetuned_runs, tmp_path):
    contents = load_run_checkpoint(finetuned_runs["db"])
    contents["model"]["probability.6.bias"].fill_(50)  # every pixel is text, so one polygon covers the image
    torch.save(
        contents | {"optimizer": {}, "settings": contents["settings"] | {"polygons": False}}, tmp_path / "ckpt.pt"
    )
    sizes = {
        "a.jpg": (2000, 20),
        "a.png": (20, 2000),
        "sub/A.jpg": (1, 1),
        "路 标.JPG": (301, 97),
        "z.jpg": (8000, 6000),
    }
    image_directory, exif = write_files(tmp_path / "images", sizes | {"empty.jpg": b"", "notes.txt": "x"}), Image.Exif()
    exif[0x0112], sizes["phone.jpg"] = 6, (40, 90)
    Image.new("RGB", (90, 40)).save(image_directory / "phone.jpg", exif=exif)
    for _ in range(2):  # the second run must exclude the first run's overlays from its input
        assert "1 of 7 images" in run_expecting_error(
            "predict", image_directory, checkpoint=tmp_path / "ckpt.pt", out=image_directory / "out"
        )
    lines = [json.loads(line) for line in (image_directory / "out/predictions.jsonl").read_text().splitlines()]
    assert {line["image"]: np.max(line["polygons"][0], axis=0).tolist() for line in lines} == {
        str(image_directory / name): list(size) for name, size in sizes.items()
    }
    assert len(list(image_directory.glob("out/overlays/*.jpg"))) == 6
    for image in (image_directory / "phone.jpg", Image.open(image_directory / "phone.jpg")):
        (polygon,), scores = predict.load(tmp_path / "ckpt.pt")(image)
        assert polygon.max(axis=0).tolist() == [40, 90] and scores == [1]


@pytest.mark.parametrize("curved", [False, True])
def test_synthesized_polygons_contain_all_text_pixels(curved):
    rng = np.random.default_rng(0)
    for word in ("jumping", "WELCOME", "restaurant") * 5:
        text_mask, outline = synthesize.render_word(word, synthesize.load_font("", 30), curved, rng)
        inside = rasterize_polygon(outline, (slice(0, text_mask.height), slice(0, text_mask.width)))
        assert np.array(text_mask)[~inside].max() == 0 and np.array(text_mask)[inside].mean() > 30
        assert len(outline) == (14 if curved else 4)


def test_synthesis_is_deterministic_and_uses_given_words_and_backgrounds(synthetic_dataset, tmp_path):
    write_files(tmp_path, {"images/a.png": (30, 500), "words.txt": '12,500\n"quoted"\n路'})
    for name in "ab":
        run_in_process(
            "synthesize", out=tmp_path / name, images=6, words=tmp_path / "words.txt", backgrounds=tmp_path / "images"
        )
    assert (tmp_path / "a/train/0000005.jpg").read_bytes() == (tmp_path / "b/train/0000005.jpg").read_bytes()
    samples = read_dataset(tmp_path / "a").splits["train"]
    assert {word.lower() for sample in samples for word in sample.words} == {"12,500", '"quoted"'}  # the font lacks 路
    assert np.median(np.array(Image.open(samples[0].image))) == 128
    assert "not empty" in run_expecting_error("synthesize", out=synthetic_dataset)
