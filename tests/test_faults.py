"""After a kill, divergence or invalid input, a run either resumes exactly or exits with an error message."""

import errno
import hashlib
import json
import os
import pickle
import re
import shutil
import signal
from unittest import mock

import pytest
import torch
from helpers import (
    assert_same_run,
    call_after_step,
    load_run_checkpoint,
    read_run_log,
    run_expecting_error,
    run_in_process,
    run_until,
    write_files,
)

import data
from support.errors import UserError
from support.runtime import checkpoints, pretrained
from support.runtime.outputs import OutputDirectory


def test_killed_run_resumes_exactly_with_different_worker_count(
    pretraining_flags, pretrained_run, interrupted_run, tmp_path
):
    shutil.copytree(interrupted_run, tmp_path / "run")
    write_files(tmp_path, {"run/.ckpt.pt.123.partial": b"truncated checkpoint"})
    assert load_run_checkpoint(interrupted_run)["step"] == 2 and read_run_log(interrupted_run)[-1]["step"] == 3
    run_in_process("pretrain", **pretraining_flags, out=tmp_path / "run", workers=2)
    assert_same_run(tmp_path / "run", pretrained_run)
    assert not list(tmp_path.glob("run/.*partial"))


@pytest.mark.parametrize("name", ["east", "psenet", "db"])
def test_finetuning_resumes_exactly_with_checkpointing(finetuning_flags, finetuned_runs, tmp_path, name):
    run_until(3, f"finetune_{name}", **finetuning_flags, out=tmp_path, save_every=2)
    run_in_process(f"finetune_{name}", **finetuning_flags, out=tmp_path, checkpointing=True)
    assert_same_run(tmp_path, finetuned_runs[name])


@pytest.mark.parametrize("script", ["pretrain", "finetune_db"])
def test_resumed_run_inherits_omitted_settings(
    pretrained_run, interrupted_run, finetuning_flags, finetuned_runs, tmp_path, capsys, script
):
    if script == "pretrain":
        shutil.copytree(interrupted_run, tmp_path, dirs_exist_ok=True)
    else:
        run_until(3, script, **finetuning_flags, out=tmp_path, save_every=2)
    message = run_expecting_error(script, out=tmp_path, seed=1)
    assert "holds a run with --seed 0 (now 1);" in message  # the only conflict
    run_in_process(script, out=tmp_path)
    assert re.search(r"^from the checkpoint: .*\bsave_every 2\b", capsys.readouterr().out, re.MULTILINE)
    assert_same_run(tmp_path, pretrained_run if script == "pretrain" else finetuned_runs["db"])


def test_full_disk_preserves_last_checkpoint(pretraining_flags, interrupted_run, tmp_path):
    resource = pytest.importorskip("resource")
    shutil.copytree(interrupted_run, tmp_path / "run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (80 * 2**20, limits[1]))  # larger than backbone.pt, smaller than ckpt.pt
    try:
        message = run_expecting_error("pretrain", **pretraining_flags, out=tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write" in message and load_run_checkpoint(tmp_path / "run")["step"] == 2
    assert not list(tmp_path.glob("run/.*partial"))


def test_changed_settings_data_or_kind_raise_error(
    pretraining_flags, finetuning_flags, synthetic_dataset, interrupted_run, tmp_path
):
    before = (interrupted_run / "log.jsonl").read_bytes()
    message = run_expecting_error("pretrain", **pretraining_flags | {"batch_size": 2}, seed=1, out=interrupted_run)
    assert "--batch-size 4 (now 2)" in message and "--seed 0 (now 1)" in message
    labels = shutil.copytree(synthetic_dataset, tmp_path / "edited") / "train/Label.txt"
    labels.write_text(labels.read_text().replace('"transcription": "', '"transcription": "s', 1))
    (tmp_path / "edited/train/0000005.jpg").unlink()
    message = run_expecting_error("pretrain", **pretraining_flags | {"data": tmp_path / "edited"}, out=interrupted_run)
    assert "removed: train/0000005.jpg; relabelled: train/0000000.jpg)" in message
    assert "holds a checkpoint of kind pretrain" in run_expecting_error(
        "finetune_db", **finetuning_flags, out=interrupted_run
    )
    assert "holds a checkpoint of kind pretrain" in run_expecting_error(
        "predict", synthetic_dataset, checkpoint=interrupted_run / "ckpt.pt"
    )
    assert (interrupted_run / "log.jsonl").read_bytes() == before


@pytest.mark.parametrize("script", ["pretrain", "finetune_db"])
def test_run_resumes_exactly_after_unreadable_images_are_removed(
    pretraining_flags, finetuning_flags, synthetic_dataset, tmp_path, script
):
    dataset = shutil.copytree(synthetic_dataset, tmp_path / "data")
    corrupt_paths = [dataset / f"train/{index:07}.jpg" for index in (0, 7)]  # one held out, one trained on
    options = (pretraining_flags if script == "pretrain" else finetuning_flags) | {"data": dataset, "image_size": 64}
    options |= {"steps": 3, "batch_size": 16, "validate_every": 1}
    for path in corrupt_paths:
        path.write_bytes(b"")
    run_in_process(script, **options | {"validate_every": 9}, out=tmp_path / "a")
    run_until(2, script, **options, out=tmp_path / "b")
    for path in corrupt_paths:
        path.unlink()
    run_in_process(script, **options | {"validate_every": 9}, out=tmp_path / "b")
    torch.testing.assert_close(
        load_run_checkpoint(tmp_path / "b")["model"], load_run_checkpoint(tmp_path / "a")["model"], rtol=0, atol=0
    )


def test_resume_accepts_moved_backbone_and_rejects_different_backbone(
    finetuning_flags, pretrained_run, interrupted_run, tmp_path, capsys
):
    shutil.copy(pretrained_run / "backbone.pt", path := tmp_path / "first.pt")
    options = finetuning_flags | {"out": tmp_path / "run", "steps": 1, "held_out": 0}
    run_in_process("finetune_db", **options | {"backbone": path})
    moved = path.rename(tmp_path / "moved.pt")
    for backbone in (path, f"{tmp_path}/./first.pt", moved, pretrained_run / "ckpt.pt"):
        run_in_process("finetune_db", **options | {"backbone": backbone})
        assert "from step 1" in capsys.readouterr().out
    for backbone in ("random", interrupted_run / "backbone.pt"):
        assert f"(now --backbone {backbone})" in run_expecting_error(
            "finetune_db", **options | {"backbone": backbone}, arch="resnet18"
        )


@pytest.mark.parametrize("fault", ["delete log", "truncate log", "delete directory"])
def test_run_continues_after_output_files_are_deleted_or_truncated(
    pretraining_flags, pretrained_run, tmp_path, monkeypatch, fault
):
    output_directory, log_path = tmp_path / "run", tmp_path / "run/log.jsonl"
    inject_fault, expected_steps = {
        "delete log": (log_path.unlink, [4, 4]),
        "truncate log": (lambda: os.truncate(log_path, log_path.stat().st_size - 9), [1, 2, 4, 4]),
        "delete directory": (lambda: shutil.rmtree(output_directory), [4, 4]),
    }[fault]
    call_after_step(monkeypatch, 3, lambda run: inject_fault())
    run_in_process("pretrain", **pretraining_flags | {"validate_every": 99}, out=output_directory)
    assert [json.loads(line)["step"] for line in log_path.read_text().splitlines()] == expected_steps
    torch.testing.assert_close(
        load_run_checkpoint(output_directory)["model"], load_run_checkpoint(pretrained_run)["model"], rtol=0, atol=0
    )


@pytest.mark.parametrize(("destination", "expected"), [("renamed", "renamed"), ("elsewhere/run", "run-2")])
def test_moved_run_does_not_write_to_reused_output_directory(tmp_path, destination, expected):
    first = OutputDirectory(tmp_path / "run")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "run").rename(tmp_path / destination)
    second = OutputDirectory(tmp_path / "run")
    assert (first.resolve_path(), second.resolve_path()) == (tmp_path / expected, tmp_path / "run")
    first.close(), second.close()


def test_missing_lock_support_is_tolerated_and_unwritable_directory_raises_error(
    pretraining_flags, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "lockf", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks available")), raising=False)
    first, second = OutputDirectory(tmp_path / "run"), OutputDirectory(tmp_path / "run")
    assert (first.resolve_path(), second.resolve_path()) == (tmp_path / "run-2", tmp_path / "run")
    first.close(), second.close()
    write_files(tmp_path, {"file": ""})
    assert f"cannot write to {tmp_path / 'file/run'}" in run_expecting_error(
        "pretrain", **pretraining_flags, out=tmp_path / "file/run"
    )


def inject_nan(monkeypatch):
    rotate_images = data.rotate_images
    monkeypatch.setattr(data, "rotate_images", lambda batch: rotate_images(batch) * torch.nan)


def test_nan_step_preserves_weights_and_batch_norm_statistics(pretraining_flags, tmp_path, monkeypatch):
    run_until(4, "pretrain", **pretraining_flags, out=tmp_path, save_every=3)
    before = load_run_checkpoint(tmp_path)
    inject_nan(monkeypatch)
    run_in_process("pretrain", **pretraining_flags, out=tmp_path)
    assert (before["step"], load_run_checkpoint(tmp_path)["step"]) == (3, 4)
    torch.testing.assert_close(load_run_checkpoint(tmp_path)["model"], before["model"], rtol=0, atol=0)
    assert [(record["step"], record["loss"]) for record in read_run_log(tmp_path) if record.get("skipped")] == [
        (4, None)
    ]


@pytest.mark.parametrize("stop_cause", ["last step", "signal"])
def test_skipped_steps_preserve_checkpoint_and_raise_error(pretraining_flags, tmp_path, monkeypatch, stop_cause):
    options = pretraining_flags | {
        "steps": 4 if stop_cause == "last step" else 9,
        "out": tmp_path,
        "validate_every": 99,
    }
    run_until(2, "pretrain", **options, save_every=1)
    inject_nan(monkeypatch)
    if stop_cause == "signal":
        call_after_step(monkeypatch, 3, lambda run: signal.raise_signal(signal.SIGTERM))
    assert "the last 3 steps were not finite" in run_expecting_error("pretrain", **options, save_every=1000)
    assert load_run_checkpoint(tmp_path)["step"] == 1


@pytest.mark.parametrize(
    "flags",
    [
        {"steps": 12, "lr": 1e12},
        {"steps": 3, "lr": 1e12, "save_every": 1},
        {"steps": 12, "schedule": "paper", "optimizer": "sgd", "lr": 100, "save_every": 4},
    ],
)
def test_diverged_weights_are_never_saved(finetuning_flags, tmp_path, flags):
    assert "lower --lr" in run_expecting_error("finetune_db", **finetuning_flags | flags, image_size=64, out=tmp_path)
    if (tmp_path / "ckpt.pt").exists():
        assert flags["lr"] == 100 and all(
            values.isfinite().all() for values in load_run_checkpoint(tmp_path)["model"].values()
        )


@pytest.mark.parametrize(("name", "value"), [("bn1.running_var", torch.inf), ("conv1.weight", torch.nan)])
def test_diverged_weights_are_never_loaded(
    finetuning_flags, pretrained_run, finetuned_runs, synthetic_dataset, tmp_path, name, value
):
    backbone = torch.load(pretrained_run / "backbone.pt")
    detector = torch.load(finetuned_runs["db"] / "detector.pt")
    backbone[name].view(-1)[0] = detector["model"][f"backbone.{name}"][0] = value
    torch.save(backbone, tmp_path / "backbone.pt")
    torch.save(detector, path := tmp_path / "detector.pt")
    options = finetuning_flags | {"out": tmp_path / "run"}
    for message in (
        run_expecting_error("finetune_db", **options | {"backbone": tmp_path / "backbone.pt"}),
        run_expecting_error("finetune_db", **options | {"backbone": None, "init": path}),
        run_expecting_error("predict", synthetic_dataset, checkpoint=path, out=tmp_path),
    ):
        assert "diverged" in message and name in message


def test_validation_error_saves_step_and_is_not_repeated(finetuning_flags, finetuned_runs, tmp_path, monkeypatch):
    monkeypatch.setattr("detection.match_images", mock.Mock(side_effect=UserError("too many pairs")))
    options = finetuning_flags | {"out": tmp_path, "validate_every": 3}
    for step in (3, 4):
        assert "too many pairs" in run_expecting_error("finetune_db", **options)
        assert load_run_checkpoint(tmp_path)["step"] == step
    run_in_process("finetune_db", **options)
    torch.testing.assert_close(
        load_run_checkpoint(tmp_path)["model"], load_run_checkpoint(finetuned_runs["db"])["model"], rtol=0, atol=0
    )


def test_out_of_memory_saves_checkpoint_and_resumes_with_suggested_flags(
    pretraining_flags, interrupted_run, tmp_path, monkeypatch
):
    """The error is raised in the backward pass of step 3, when BatchNorm's statistics have already changed."""
    options = pretraining_flags | {"out": tmp_path, "validate_every": 99}
    error = torch.OutOfMemoryError("CUDA out of memory.")
    with monkeypatch.context() as patch:
        call_after_step(patch, 2, lambda run: patch.setattr(torch.Tensor, "backward", mock.Mock(side_effect=error)))
        message = run_expecting_error("pretrain", **options)
    assert "out of GPU memory" in message and "--micro-batch-size" in message and "--checkpointing" in message
    torch.testing.assert_close(
        load_run_checkpoint(tmp_path)["model"], load_run_checkpoint(interrupted_run)["model"], rtol=0, atol=0
    )
    run_in_process("pretrain", **options, micro_batch_size=2, checkpointing=True)
    assert load_run_checkpoint(tmp_path)["step"] == 4


def test_checkpoints_are_saved_at_time_interval(pretraining_flags, tmp_path, monkeypatch):
    """Each step takes 100 seconds, so that the third would end 5 minutes after the last save."""
    timestamps, saved_steps, backward = [0], [], torch.Tensor.backward
    monkeypatch.setattr("support.runtime.run.time", mock.Mock(perf_counter=lambda: timestamps[-1]))
    monkeypatch.setattr(
        torch.Tensor, "backward", lambda loss: timestamps.append(timestamps[-1] + 100) or backward(loss)
    )
    monkeypatch.setattr(
        "support.runtime.run.save_torch_file", lambda contents, path: saved_steps.append(contents.get("step"))
    )
    run_in_process("pretrain", **pretraining_flags | {"steps": 7, "validate_every": 99}, out=tmp_path)
    assert list(filter(None, saved_steps)) == [2, 4, 6, 7]


def test_twenty_nan_steps_raise_error_and_preserve_checkpoint(pretraining_flags, tmp_path, monkeypatch):
    options = pretraining_flags | {"steps": 30, "out": tmp_path, "validate_every": 99}
    run_until(2, "pretrain", **options, save_every=1)
    inject_nan(monkeypatch)
    assert "20 steps in a row" in run_expecting_error("pretrain", **options, save_every=5)
    assert load_run_checkpoint(tmp_path)["step"] == 1 and read_run_log(tmp_path)[-1]["step"] == 20


def test_fp16_lowers_loss_scale_until_gradients_are_finite_and_resumes_exactly(pretraining_flags, tmp_path):
    options = pretraining_flags | {"steps": 12, "batch_size": 2, "precision": "fp16", "validate_every": 99}
    run_in_process("pretrain", **options, out=tmp_path / "a")
    skipped_count = sum(record.get("skipped", 0) for record in read_run_log(tmp_path / "a"))
    checkpoint = load_run_checkpoint(tmp_path / "a")
    assert 0 < skipped_count < 12 and checkpoint["scaler"]["scale"] == 2 ** (16 - skipped_count)
    assert checkpoint["model"]["image_encoder.backbone.bn1.num_batches_tracked"] == 12 - skipped_count
    run_until(7, "pretrain", **options, out=tmp_path / "b", save_every=6)
    run_in_process("pretrain", **options, out=tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_invalid_backbone_raises_error(pretrained_run, finetuned_runs, tmp_path):
    weights = torch.load(pretrained_run / "backbone.pt")
    torch.save({"student": weights, "teacher": weights}, tmp_path / "two_resnets.pt")
    torch.save({"encoder.weight": torch.ones(3)}, tmp_path / "no_resnet.pt")
    torch.save(weights | {"conv1.weight": torch.ones(64, 1, 7, 7)}, tmp_path / "wrong_shape.pt")
    torch.save({name: values for name, values in weights.items() if name != "bn1.bias"}, tmp_path / "missing_key.pt")
    torch.save({"format_version": 99}, tmp_path / "future.pt")
    (tmp_path / "truncated.pt").write_bytes((pretrained_run / "backbone.pt").read_bytes()[:100_000])
    for path, arch, message in [
        (tmp_path / "absent.pt", None, "is not a file"),
        (pretrained_run / "ckpt.pt", "resnet50", "holds a resnet18, but --arch is resnet50"),
        (tmp_path / "two_resnets.pt", None, "several ResNets.*student.*teacher"),
        (tmp_path / "no_resnet.pt", None, "holds no torchvision-style ResNet"),
        (tmp_path / "wrong_shape.pt", None, "does not fit.*conv1.weight"),
        (tmp_path / "missing_key.pt", None, "bn1.bias"),
        (tmp_path / "truncated.pt", None, "is truncated"),
        (tmp_path / "future.pt", None, "upgrade"),
        (finetuned_runs["db"] / "ckpt.pt", None, "--init"),
        (finetuned_runs["db"] / "detector.pt", None, "--init"),
    ]:
        with pytest.raises(UserError, match=message):
            pretrained.read_backbone(str(path), arch)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("prefix", ["resnet.", "module.image_encoder.backbone."])
def test_backbone_is_read_under_any_prefix(pretrained_run, tmp_path, prefix, is_nested):
    expected = torch.load(pretrained_run / "backbone.pt")
    tensors = {prefix + name: values for name, values in expected.items()}
    tensors |= dict.fromkeys((f"{prefix}fc.weight", "conv1.weight", "neck.layer1.0.conv1.weight"), torch.ones(3))
    torch.save({"state_dict": tensors, "epoch": 3} if is_nested else tensors, tmp_path / "weights.pt")
    arch, weights = pretrained.read_backbone(str(tmp_path / "weights.pt"), None)
    assert arch == "resnet18"
    torch.testing.assert_close(dict(weights), expected, rtol=0, atol=0)


def test_checkpoint_cannot_execute_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Payload()}, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes(pickle.dumps(Payload()))
    for name in ("a.pt", "b.pt"):
        with pytest.raises(UserError, match="not a file of plain weights"):
            checkpoints.load_checkpoint(tmp_path / name, "db")
    assert not (tmp_path / "ran").exists()


def test_download_is_cached_only_if_checksum_matches(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(pretrained, "HUB_URL", tmp_path.as_uri())
    monkeypatch.setitem(pretrained.DOWNLOADS, "vocabulary", ("v.txt", hashlib.sha256(b"one\ntwo\n").hexdigest()))
    for contents in (None, b"one\nt", b"one\nsix\n"):  # missing, truncated, different contents
        write_files(tmp_path, {"v.txt": contents} if contents else {})
        with pytest.raises(UserError, match=r"cannot download .*v\.txt.*--vocab FILE"):
            pretrained.read_vocabulary("bert")
    write_files(tmp_path, {"v.txt": b"one\ntwo\n"})
    assert pretrained.read_vocabulary("bert") == ["one", "two"]
    (tmp_path / "v.txt").unlink()
    assert pretrained.read_vocabulary("bert") == ["one", "two"]
