"""The scripts as users call them, from interpreter start to exit, with ResNet-18."""

import time

import numpy as np
import torch
from PIL import Image

from benchmarks.timing import print_row, run_python
from predict import DETECTORS
from support.runtime.checkpoints import save_torch_file
from support.runtime.outputs import read_log


def time_command(label, *arguments, rounds=1):
    results = [run_python(*arguments) for _ in range(rounds)]
    print_row(label, [seconds for seconds, _, _ in results], note=f"{results[0][1]:.1f} GB")


def time_scripts(data_root, temp_directory, rounds):
    icdar, short_rounds = data_root / "icdar2015", min(rounds, 3)
    time_command("Baseline: `import torch, torchvision`", "-c", "import torch, torchvision", rounds=short_rounds)
    for script in ("synthesize", "evaluate", "pretrain", "predict"):
        time_command(f"`{script}.py --help`", f"{script}.py", "--help", rounds=short_rounds)
    time_command("`synthesize.py`, 2,000 images of 256²", "synthesize.py", "--out", temp_directory / "synthetic")

    small_flags = ["--backbone", "imagenet", "--arch", "resnet18", "--image-size", 256, "--batch-size", 16]
    small_flags += ["--data", icdar, "--held-out", 16, "--log-every", 1]
    for script in ("pretrain", *(f"finetune_{name}" for name in DETECTORS)):
        output_directory, step_count = temp_directory / script, 2 * rounds + 2
        arguments = [f"{script}.py", *small_flags, "--steps", step_count, "--out", output_directory]
        start_time = time.time()
        _, peak_memory, _ = run_python(*arguments)
        records = read_log(output_directory / "log.jsonl")[:-1]
        seconds = [16 / record["images_per_second"] for record in records]
        data_wait = np.median([record["data_wait"] for record in records])
        note = f"{16 / np.median(seconds):.0f} images/s, {data_wait:.0%} waiting for data"
        print_row(f"`{script}.py`, step of 16 × 256²", seconds[1:], note=f"{note}; {peak_memory:.1f} GB")
        log_time, lock_time = ((output_directory / name).stat().st_mtime for name in ("log.jsonl", ".lock"))
        print_row("  from start until the run begins", [lock_time - start_time])
        save_time = max(path.stat().st_mtime for path in output_directory.glob("*.pt"))  # precedes validation
        print_row("  saving", [save_time - lock_time - sum(seconds)])
        print_row("  validating on 16 images", [log_time - save_time])
        time_command("  from start, through resuming, to exit", *arguments)

    contents = torch.load(temp_directory / "finetune_db/ckpt.pt")
    contents["model"]["probability.6.bias"].fill_(-9)  # a trained detector's maps are nearly empty
    save_torch_file(contents, temp_directory / "db.pt")
    image = Image.open(icdar / "ch4_test_images/img_1.jpg")
    checkpoint_flags = ["--checkpoint", temp_directory / "db.pt"]
    predict_command = ["predict.py", *checkpoint_flags, "--out", temp_directory]
    for size in ((64, 36), (1280, 720), (8000, 6000)):
        image.resize(size).save(temp_directory / "image.jpg")
        time_command(f"`predict.py`, one {size[0]}×{size[1]} image", *predict_command, temp_directory / "image.jpg")
    time_command("`predict.py`, 40 Total-Text images", *predict_command, data_root / "totaltext/Images/Test")
    if rounds > 2:
        time_command("`evaluate.py`, a checkpoint on 500 images", "evaluate.py", *checkpoint_flags, "--data", icdar)
    for results, labels in (
        ("icdar2015-pixellink", "icdar2015-test.zip"),
        ("totaltext-baseline", "totaltext-test"),
        ("ctw1500-ctd", "ctw1500-test"),
    ):
        paths = ["--results", data_root / f"results/{results}.zip", "--data", data_root / "labels" / labels]
        time_command(f"`evaluate.py --results`, {results}", "evaluate.py", *paths, rounds=short_rounds)
