"""Flags that are out of range or have no effect raise errors, and each setting is printed with its source."""

import dataclasses
import importlib
import re

import pytest
from helpers import run_expecting_error, run_in_process, run_until, write_files

import predict
from support.cli import get_ranges
from support.errors import UserError

SCRIPTS = "synthesize pretrain finetune_east finetune_psenet finetune_db evaluate predict visualize".split()


@pytest.mark.parametrize("script", SCRIPTS)
def test_numeric_fields_declare_ranges_that_contain_their_defaults(script):
    settings_class = importlib.import_module(script).Settings
    ranges = get_ranges(settings_class)
    for field in dataclasses.fields(settings_class):
        assert (field.name in ranges) == bool(re.search(r"\b(int|float)\b", str(field.type))), field.name
        if field.name in ranges and field.default is not None:
            defaults = field.default if isinstance(field.default, tuple) else [field.default]
            assert all(value in ranges[field.name] for value in defaults), field.name


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [
        ("pretrain", {"lr": "inf"}, "--lr must be above 0 and finite, not inf"),
        ("pretrain", {"lr": 0}, "--lr must be above 0"),
        ("pretrain", {"rotation": -5}, "--rotation must be at least 0 and at most 180, not -5.0"),
        ("pretrain", {"text_layers": -1}, "--text-layers must be at least 0"),
        ("pretrain", {"batch_size": 1}, "ITC needs a --batch-size of 2"),
        ("finetune_db", {"image_size": 100}, "--image-size must be a multiple of 32"),
        ("finetune_psenet", {"lr": "nan"}, "--lr must be"),
        ("finetune_east", {"backbone_lr": "nan"}, "--backbone-lr must be"),
        ("finetune_east", {"milestones": [0.5, 2]}, "--milestones must be at least 0 and at most 1, not 2.0"),
        ("finetune_db", {"threshold": 50}, "--threshold must be above 0 and at most 1"),
        ("evaluate", {"min_score": 65}, "--min-score must be"),
    ],
)
def test_out_of_range_value_raises_error(script, flags, expected):
    assert expected in run_expecting_error(script, **flags)


def test_predict_load_checks_ranges(finetuned_runs):
    with pytest.raises(UserError, match="--threshold must be"):
        predict.load(finetuned_runs["db"] / "ckpt.pt", threshold=50)


def test_milestones_under_short_schedule_raise_error_unless_default(finetuning_flags, tmp_path):
    message = run_expecting_error("finetune_db", **finetuning_flags, out=tmp_path, milestones=0.5)
    assert "--milestones has no effect" in message and "--schedule" in message
    run_until(1, "finetune_db", **finetuning_flags, out=tmp_path, milestones=800 / 1200)


def test_negatives_without_wip_raise_error_unless_default(pretraining_flags, tmp_path):
    options = pretraining_flags | {"losses": ["itc", "mlm"], "out": tmp_path}
    message = run_expecting_error("pretrain", **options, negatives=7)
    assert "--negatives has no effect, since wip is not in --losses" in message
    run_until(1, "pretrain", **options, negatives=63)


def test_detector_flags_with_results_raise_error_unless_default(tmp_path, capsys):
    quad = "10,10,50,10,50,30,10,30"
    write_files(tmp_path, {"labels/gt_img_1.txt": f"{quad},word", "results/res_img_1.txt": quad})
    options = {"data": tmp_path / "labels", "results": tmp_path / "results"}
    assert "--min-score has no effect" in run_expecting_error("evaluate", **options, min_score=0.5)
    assert "--precision has no effect" in run_expecting_error("evaluate", **options, precision="fp32")
    run_in_process("evaluate", **options, precision="auto")
    assert "matched 1 of 1 truths" in capsys.readouterr().out


def test_non_default_settings_are_printed_with_their_source(finetuning_flags, tmp_path, capsys):
    run_until(1, "finetune_db", **finetuning_flags, out=tmp_path, lr=0.002, seed=0)
    lines = re.findall(r"^from the (\w+): (.*)", capsys.readouterr().out, re.MULTILINE)
    printed = {source: set(values.split(", ")) for source, values in lines}
    assert printed["recipe"] == {"recipe custom", "polygons True", "unclip_lines True"}
    assert printed["data"] == {"image_size 96", "test_size 96"}
    assert printed["schedule"] >= {"schedule short", "optimizer adamw", "backbone_lr 0.3"}
    assert printed["file"] == {"arch resnet18", "deformable off"}
    assert printed["flags"] >= {"steps 4", "lr 0.002"}
    assert "lr 0.002" not in printed["schedule"] and "seed 0" not in printed["flags"]
