"""The scripts' training steps and DB's inference, against torchvision's ResNet-50 and deform_conv2d, and docTR."""

import io
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from unittest import mock

import numpy as np
import torch
import torchvision
from PIL import Image

import finetune_db
import pretrain
from benchmarks.timing import print_row, run_python, time_interleaved
from support.datasets.discovery import get_training_samples, read_dataset
from support.datasets.statistics import partition_annotations
from support.deform_conv import deform_conv
from support.runtime.device import autocast, select_dtype
from support.runtime.outputs import read_log
from support.runtime.run import Run

CPU = torch.device("cpu")


def synchronize_after(function, device):
    """CUDA kernels are asynchronous, so synchronize before reading the clock."""
    return function if device.type == "cpu" else lambda: (function(), torch.cuda.synchronize())


def make_resnet_step(batch_size, image_size, device, dtype):
    """A plain ResNet-50's forward and backward pass: a lower bound on a pre-training step."""
    torch.backends.cudnn.benchmark = True  # as in the training scripts
    resnet = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    images = torch.randn(batch_size, 3, image_size, image_size, device=device)
    images = images.contiguous(memory_format=torch.channels_last)

    def run_step():
        with autocast(device, dtype):
            loss = resnet(images).float().mean()
        loss.backward()
        resnet.zero_grad()

    return synchronize_after(run_step, device)


def time_script_steps(script, flags, baseline_step, rounds):
    """Run the module `script` on the CPU in this process, and call `baseline_step` after each of its training steps.

    Return the seconds of each for `rounds` steps. The script's include loading the next batch.
    """
    log_step, timestamps = Run.log_step, []

    def log_step_and_run_baseline(run, *arguments):
        log_step(run, *arguments)
        step_end_time = time.perf_counter()
        baseline_step()
        timestamps.append((step_end_time, time.perf_counter()))

    # The first step is a warm-up, and the last one loads no next batch, so neither is reported.
    argv = [script.__file__, *map(str, [*flags, "--device", "cpu", "--workers", 0, "--steps", rounds + 2])]
    with (
        mock.patch.object(Run, "log_step", log_step_and_run_baseline),
        mock.patch.object(sys, "argv", argv),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        script.main()
    step_ends, baseline_ends = np.array(timestamps[:-1]).T
    return (step_ends[1:] - baseline_ends[:-1]).tolist(), (baseline_ends - step_ends)[1:].tolist()


def time_pretraining(data_root, temp_directory, rounds):
    dtype = select_dtype("auto", CPU)
    baseline_step = make_resnet_step(8, 512, CPU, dtype)
    flags = ["--data", data_root / "icdar2015", "--backbone", "random", "--batch-size", 8, "--held-out", 2]
    seconds, baseline = time_script_steps(pretrain, [*flags, "--out", temp_directory / "step"], baseline_step, rounds)
    print_row(f"Pre-training step with loading, 8 × 512², {dtype}", seconds, "ResNet-50 forward and backward", baseline)

    # Peak memory and data wait require a process that runs nothing else.
    flags += ["--device", "cpu", "--workers", 0, "--steps", rounds + 2, "--log-every", 1]
    _, peak_memory, _ = run_python("pretrain.py", *flags, "--out", temp_directory / "process")
    records = read_log(temp_directory / "process/log.jsonl")[2:-1]
    baseline += time_interleaved(baseline_step, rounds=rounds)[0]
    note = f"{np.median([record['data_wait'] for record in records]):.0%} waiting for data; {peak_memory:.1f} GB"
    seconds = [8 / record["images_per_second"] for record in records]
    print_row("The same in a separate process", seconds, "the same, before and after", baseline, note)


def time_deformable_conv(data_root, temp_directory, rounds, device=CPU, batch_size=2):
    for channels, side in ((128, 80), (256, 40), (512, 20)):  # C3, C4 and C5 at DB's crop
        shapes = [(batch_size, c, side, side) for c in (channels, 18, 9)] + [(channels, channels, 3, 3)]
        inputs = [torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last) for shape in shapes]
        x, offsets, mask, weight = (tensor.requires_grad_() for tensor in inputs)
        forwards = (
            lambda x=x, o=offsets, m=mask, w=weight: deform_conv(x, o, m, w, None, 1),
            lambda x=x, o=offsets, m=mask, w=weight: torchvision.ops.deform_conv2d(x, o, w, padding=1, mask=m),
        )
        passes = [synchronize_after(lambda f=f: f().square().sum().backward(), device) for f in forwards]
        seconds, baseline = time_interleaved(*passes, rounds=rounds)
        label = f"Deformable 3×3, forward and backward, {batch_size} × {channels} × {side}², fp32"
        print_row(label, seconds, "torchvision", baseline)


def compare_with_doctr(data_root, temp_directory, rounds):
    """Both run in this process, so the allocator setting of `run_script` applies to docTR too."""
    if not find_spec("doctr"):
        return print('| docTR is not installed: `pip install ".[benchmarks]"` | | | | |')
    from doctr.models import db_resnet50, detection_predictor

    samples = get_training_samples([read_dataset(data_root / "icdar2015")])
    doctr_model = db_resnet50(pretrained=False, pretrained_backbone=False)
    doctr_model.cfg = doctr_model.cfg | {"input_shape": (3, 640, 640)}
    optimizer, images = torch.optim.Adam(doctr_model.parameters(), 1e-4), torch.rand(2, 3, 640, 640)
    words = [np.array(partition_annotations(samples[i])[0]) / (1280, 720) for i in (0, 2)]
    boxes = [{"words": np.hstack([w.min(axis=1), w.max(axis=1)]).clip(0, 1).astype("f")} for w in words]

    def run_doctr_step():
        doctr_model.train()(images, boxes)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    default_dtype = select_dtype("auto", CPU)
    labels = {"auto": f"DB-ResNet-50 step with loading, 2 × 640², defaults ({default_dtype})"}
    labels |= {"fp32": "The same, both in fp32"}
    for precision, label in labels.items():
        flags = ["--data", data_root / "icdar2015", "--out", temp_directory / precision, "--precision", precision]
        flags += ["--backbone", "random", "--batch-size", 2, "--deformable", "off", "--schedule", "short"]
        seconds, baseline = time_script_steps(finetune_db, flags, run_doctr_step, rounds)
        print_row(label, seconds, "docTR (fp32)", baseline)

    # Neither network is trained, so both are biased to detect nothing. Decoding has rows of its own.
    model = finetune_db.DB(finetune_db.Settings(deformable="off", test_size=640, schedule="short"))
    for layer in (model.probability[-1], doctr_model.prob_head[-1]):
        layer.weight.data.zero_(), layer.bias.data.fill_(-9)
    model.fold_batch_norm()
    model.to(memory_format=torch.channels_last)
    predictor = detection_predictor(doctr_model.eval(), pretrained=False, pretrained_backbone=False)
    image = Image.open(samples[0].image).resize((640, 640))
    pixels = np.array(image)
    default_seconds, fp32_seconds, baseline = time_interleaved(
        lambda: model.detect(image, default_dtype),
        lambda: model.detect(image, torch.float32),
        lambda: predictor([pixels]),
        rounds=2 * rounds,
    )
    label = f"DB-ResNet-50 image to polygons, 640², defaults ({default_dtype})"
    print_row(label, default_seconds, "docTR (fp32)", baseline)
    print_row("The same, both in fp32", fp32_seconds, "docTR (fp32)", baseline)
