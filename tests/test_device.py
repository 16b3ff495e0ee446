"""What a GPU run depends on, checked without a GPU: host synchronizations, graph breaks, and device selection."""

import os
from collections import Counter
from unittest import mock

import pytest
import torch
from gradients import DISABLED_SCALER, prepare_first_step
from helpers import call_after_step, make_recipe, run_in_process
from torch.overrides import TorchFunctionMode

from detection import DetectionTransform
from support import cli
from support.datasets.discovery import get_training_samples, read_dataset
from support.errors import UserError
from support.runtime import device
from support.runtime.dataloader import BatchDataset, normalize_images
from support.runtime.distributed import DistributedContext
from support.settings import RunSettings

CPU, GPU = torch.device("cpu"), torch.device("cuda")


class SynchronizationCounter(TorchFunctionMode):
    """Counts the calls that need a tensor's values on the host, each of which synchronizes with a GPU."""

    SYNCHRONIZING_FUNCTIONS = (
        "item tolist cpu numpy __int__ __float__ __bool__ __index__ nonzero unique masked_select equal".split()
    )

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), options=None):
        name = getattr(function, "__name__", "")
        indices = arguments[1] if name in ("__getitem__", "__setitem__") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        if name in self.SYNCHRONIZING_FUNCTIONS or any(
            isinstance(i, torch.Tensor) and i.dtype == torch.bool for i in indices
        ):
            self.counts[name] += 1
        return function(*arguments, **(options or {}))


def test_counter_detects_synchronizations():
    x = torch.arange(4)
    with SynchronizationCounter() as counter:
        int(x.max()), x[x > 1], x.unique(), x.nonzero(), x[x], x + 1
    assert counter.counts.total() == 4


@pytest.mark.parametrize("micro_batch_size", [8, 1])
def test_pretraining_step_synchronizes_once(pretraining_flags, tmp_path, monkeypatch, micro_batch_size):
    """From the end of step 1 to the end of step 2, with its log line. A worker loads the batches, as on a GPU."""
    counter = SynchronizationCounter()
    call_after_step(monkeypatch, 1, lambda run: counter.__enter__())
    call_after_step(monkeypatch, 2, lambda run: counter.__exit__(None, None, None))
    options = {"steps": 2, "batch_size": 8, "micro_batch_size": micro_batch_size, "workers": 1}
    run_in_process("pretrain", **pretraining_flags | options, out=tmp_path)
    assert counter.counts == {"tolist": 1}


def make_detector_inputs(name, synthetic_dataset):
    deformable = {"deformable": "pretrained"} if name == "db" else {}
    detector, settings = make_recipe(name, "custom", arch="resnet18", image_size=64, crop_near_text=True, **deformable)
    samples = get_training_samples([read_dataset(synthetic_dataset)])
    batch = BatchDataset(samples, DetectionTransform(detector, settings), 2, 0, DistributedContext(CPU))[0][0]
    return detector(settings), normalize_images(batch["image"].permute(0, 3, 1, 2)), batch


@pytest.mark.parametrize("name", ["east", "psenet", "db"])
def test_detector_has_no_synchronization_or_graph_break(synthetic_dataset, name):
    """Tensors on the meta device have no values, so a synchronization raises an error. They take a GPU's branches."""
    model, images, batch = make_detector_inputs(name, synthetic_dataset)
    model.to("meta").backbone.checkpointing = True
    inputs = images.to("meta"), {key: values.to("meta") for key, values in batch.items()}
    model.compute_losses(*inputs)["loss"].backward()
    torch.compiler.reset()
    assert torch.compile(model.compute_losses, fullgraph=True, backend="eager")(*inputs)["loss"].shape == ()


def test_encoders_have_no_graph_break_and_update_batch_norm_once(synthetic_dataset):
    objective, (batch,) = prepare_first_step(synthetic_dataset, DistributedContext(CPU), batch_size=2)
    model = objective.train().model
    model.image_encoder.backbone.checkpointing = True
    model.image_encoder.compile(fullgraph=True, backend="aot_eager")
    for encoder in (model.text_encoder, model.cross_modal_encoder):
        encoder.compile(fullgraph=True, backend="eager")
    objective.compute_gradients(objective, [batch], DISABLED_SCALER, 0)
    assert {int(count) for name, count in model.named_buffers() if name.endswith("num_batches_tracked")} == {1}


def test_unusable_gpu_prints_warning_or_raises_error(monkeypatch, capsys):
    assert device.select_device("auto") == CPU and not capsys.readouterr().err  # CUDA_VISIBLE_DEVICES is empty
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("no kernel image is available\nadvice")))
    monkeypatch.setattr(device.shutil, "which", lambda name: name)
    monkeypatch.setattr(device.subprocess, "run", lambda *_, **__: mock.Mock(stdout="GPU 0: Tesla V100 (UUID: GPU-1)"))
    assert device.select_device("auto") == CPU
    assert "cannot use GPU 0: Tesla V100 (no kernel image is available)" in capsys.readouterr().err
    with pytest.raises(UserError, match="cannot use GPU 0: Tesla V100"):
        device.select_device("cuda")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(UserError, match="pass --device cpu"):
        device.select_device("auto")


@pytest.mark.parametrize(
    ("cpu_count", "quota", "rank_count", "expected"),
    [(4, "max 100000", 1, 3), (128, "max 100000", 8, 12), (128, "1600000 100000", 4, 3), (4, "max 100000", 8, 1)],
)
def test_worker_count_depends_on_cpu_quota_and_rank_count(
    tmp_path, monkeypatch, cpu_count, quota, rank_count, expected
):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(cli, "CPU_QUOTA_PATH", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "process_cpu_count", lambda: cpu_count)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(rank_count))
    assert (device.choose_worker_count(GPU), device.choose_worker_count(CPU)) == (expected, 0)


@pytest.mark.parametrize(("gigabytes", "flag", "expected"), [(32, None, True), (80, None, False), (32, False, False)])
def test_default_micro_batch_needs_checkpointing_with_32_gb_only(monkeypatch, gigabytes, flag, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (gigabytes * 2**30,) * 2)
    settings, activation_count = RunSettings(precision="fp16", checkpointing=flag), 100 * 512**2 * 530
    assert device.needs_checkpointing(settings, GPU, activation_count) == expected
