"""Everything to check and time on a GPU, most important first. Each row is printed as soon as it is measured.

python -m benchmarks.gpu --out runs/gpu --data data/icdar2015
python -m benchmarks.gpu --out runs/gpu --parts runs pretraining detectors      needs no dataset and no network
python -m benchmarks.gpu --out runs/gpu --data data/icdar2015 --device cpu --small --minutes 0.1      a smoke test
"""

import itertools
import json
import math
import signal
import statistics
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Literal

import torch

import predict
import synthesize
from benchmarks import steps
from benchmarks.timing import HEADER, ROOT, print_row, run_python, time_interleaved
from support.cli import PositiveFloat, make_field, parse_flags, run_script
from support.datasets.discovery import get_training_samples, read_dataset
from support.datasets.splits import split_train_validation
from support.errors import require
from support.fileio.images import open_image
from support.metrics import compute_metrics, count_matches, format_metrics, match_images
from support.runtime.device import describe_device, select_device, select_dtype
from support.runtime.outputs import read_log

PartName = Literal["runs", "pretraining", "finetune", "detectors", "tests"]
SMALL_FLAGS = ["--arch", "resnet18", "--image-size", 64, "--batch-size", 4]
# Runs a script, with a warning from torch for each operation that waits for the GPU.
SYNC_DEBUG_LAUNCHER = (
    "import runpy, sys, torch, warnings; del sys.argv[0]; warnings.filterwarnings('always', '.*synchronizing CUDA'); "
    "torch.cuda.is_available() and torch.cuda.set_sync_debug_mode('warn'); "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    out: str = make_field(MISSING, "the output directory; it must be new")
    data: str = make_field("", "ICDAR2015; only the finetune part requires it (default: synthesized images)")
    parts: tuple[PartName, ...] = make_field((), "(default: all except tests)")
    backbone: str = make_field("imagenet", "for the finetune part; a ResNet-50 file on a machine with no network")
    vocab: str = make_field("", "bert, or a file (default: a generated one of BERT's size)")
    minutes: PositiveFloat = make_field(6, "of training in the finetune part")
    device: str = make_field("cuda", "or cpu")
    small: bool = make_field(False, "use tiny models and images")


def prepare_inputs(settings):
    """Generate the dataset and the vocabulary if they are not given, and return the settings with their paths."""
    output_directory = Path(settings.out)
    output_directory.mkdir(parents=True, exist_ok=True)
    if not settings.vocab:
        pieces = [*synthesize.WORDS, *(prefix + c for prefix in ("", "##") for c in string.ascii_lowercase)]
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[MASK]", *pieces]
        tokens += [f"token{i}" for i in range(30_522 - len(tokens))]
        (output_directory / "vocab.txt").write_text("\n".join(tokens))
        settings = replace(settings, vocab=str(output_directory / "vocab.txt"))
    if not settings.data:
        settings = replace(settings, data=str(output_directory / "synthetic"))
        if not Path(settings.data).exists():
            sizes = ["--images", 40, "--size", 96] if settings.small else ["--size", 736, "--words-per-image", 16]
            run_python("synthesize.py", "--out", settings.data, *sizes)
    return settings


def build_arguments(settings, script, name, *flags):
    """The run's output directory and its command line. Later flags override earlier ones."""
    output_directory = Path(settings.out) / name
    require(not output_directory.exists(), f"{output_directory} exists; choose another --out")
    arguments = [f"{script}.py", "--data", settings.data, "--out", output_directory, "--device", settings.device]
    arguments += ["--backbone", "random", *(["--vocab", settings.vocab] if script == "pretrain" else []), *flags]
    if settings.small:
        arguments += [*SMALL_FLAGS, *(["--width", 48] if script == "pretrain" else ["--test-size", 64])]
    return output_directory, list(map(str, arguments))


def check_stop_and_resume(settings, script, precision):
    step_count, process_count = (24, 2) if settings.small else (100, torch.cuda.device_count())
    flags = ["--steps", step_count, "--log-every", 1, "--precision", precision, "--held-out", 8, "--workers", 2]
    flags += ["--batch-size", 4 * process_count, *(["--micro-batch-size", 2] if script == "pretrain" else [])]
    output_directory, arguments = build_arguments(settings, script, f"{script}-{precision}", *flags)
    arguments = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={process_count}", *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT}
    with subprocess.Popen([sys.executable, *arguments], **options) as process:
        output = "".join(itertools.takewhile(lambda line: f"step {step_count // 4}/" not in line, process.stdout))
        process.send_signal(signal.SIGTERM)
        output += process.stdout.read()
    require("stopped and saved" in output, f"{output_directory} did not stop and save:\n{output}")
    seconds, _, output = run_python(*arguments)
    *records, validation = read_log(output_directory / "log.jsonl")
    is_complete = [record["step"] for record in records] == [*range(1, step_count + 1)] and "loss" not in validation
    require("resuming" in output and is_complete, f"{output_directory} did not resume:\n{output}")
    losses = [record["loss"] for record in records if "skipped" not in record] or [math.nan]
    note = f"loss {losses[0]:.2f} to {losses[-1]:.2f}, {sum('skipped' in record for record in records)} steps skipped"
    print_row(f"`{script}.py`, {precision}, resumed under torchrun", [seconds], note=note)


def check_runs(settings, device):
    """Each script's real network on a small batch, in both precisions, is stopped and resumed. Four run at a time."""
    scripts = ["pretrain", *(f"finetune_{name}" for name in predict.DETECTORS)]
    with ThreadPoolExecutor(1 if settings.small else len(scripts)) as executor:
        cases = itertools.product(("bf16", "fp16"), scripts)
        list(executor.map(lambda case: check_stop_and_resume(settings, case[1], case[0]), cases))


def time_training(settings, script, name, *flags, log_every=20):
    """Seconds for one image, in each logging interval after the first; and a note on the run."""
    log_every = 2 if settings.small else log_every
    flags = ["--steps", 5 * log_every, "--log-every", log_every, *flags]
    output_directory, arguments = build_arguments(settings, script, name, *flags)
    output = run_python("-c", SYNC_DEBUG_LAUNCHER, *arguments)[2]
    records = [record for record in read_log(output_directory / "log.jsonl") if "loss" in record][1:]
    for path in output_directory.glob("*.pt"):
        path.unlink()
    interval_output = output.split(f"step {3 * log_every}/")[1].split(f"step {4 * log_every}/")[0]
    speed, data_wait = (statistics.median(r[key] for r in records) for key in ("images_per_second", "data_wait"))
    note = f"{speed:.0f} images/s, {records[-1]['peak_memory_gb']:.1f} GB, data wait {data_wait:.0%}, "
    note += f"{interval_output.count('synchronizing CUDA') / log_every:g} device waits a step"
    return [1 / record["images_per_second"] for record in records], note


def time_pretraining(settings, device):
    """The goal on an H100 is 600 images/s. With checkpointing, the step must fit a 32 GB V100."""
    batch_size, image_size = (4, 64) if settings.small else (100, 512)
    baseline_step = steps.make_resnet_step(batch_size, image_size, device, select_dtype("auto", device))
    (baseline_seconds,) = time_interleaved(baseline_step, rounds=5, item_count=batch_size)
    del baseline_step
    torch.cuda.empty_cache()
    variants = ["--no-checkpointing", "--checkpointing", "--precision fp16", "--batch-size 800"]
    variants += ["--compile --no-checkpointing", "--compile --checkpointing"]
    for index, variant in enumerate(variants):
        flags = ["--batch-size", 100, "--held-out", 2, *variant.split()]
        try:
            log_every = 3 if "800" in variant else 10
            seconds, note = time_training(settings, "pretrain", f"pretraining-{index}", *flags, log_every=log_every)
            print_row(f"`pretrain.py {variant}`, an image", seconds, "ResNet-50", baseline_seconds, note=note)
        except RuntimeError as error:  # out of memory is this row's result
            print(f"| `pretrain.py {variant}` | {str(error).splitlines()[-1]} | | | |", flush=True)


def time_detectors(settings, device):
    """Training through each script at its recipe's size; inference on images, with a head that detects nothing."""
    samples, dtype = get_training_samples([read_dataset(Path(settings.data))]), select_dtype("auto", device)
    images = [open_image(sample.image).resize((1280, 720)) for sample in samples.split(10)[0]]
    for name, detector in predict.DETECTORS.items():
        seconds, note = time_training(settings, f"finetune_{name}", f"detector-{name}", "--recipe", "icdar2015")
        print_row(f"`finetune_{name}.py`, an image", seconds, note=note)
        overrides = {"arch": "resnet18", "test_size": 64} if settings.small else {}
        network = detector(detector.settings_class(schedule="short", **overrides))
        last_layer = (network.probability if name == "db" else network.head)[-1]
        last_layer.weight.data.zero_(), last_layer.bias.data.fill_(-9)  # decoding is timed by `python -m benchmarks`
        network.fold_batch_norm()
        network.to(device, memory_format=torch.channels_last)
        (seconds,) = time_interleaved(
            lambda n=network: [n.detect(image, dtype) for image in images], rounds=5, item_count=len(images)
        )
        print_row(f"{detector.__name__}, 1280×720 image to polygons", seconds)
    steps.time_deformable_conv(None, None, 1 if settings.small else 10, device, 1 if settings.small else 16)


def select_thresholds(checkpoint, settings):
    """DB's `threshold` and `min_score` with the best F on the run's held-out images, and that F."""
    predictor = predict.load(checkpoint, settings.device)
    training_settings = predictor.network.settings
    samples = get_training_samples([read_dataset(Path(settings.data))])
    _, held_out = split_train_validation(samples, training_settings.held_out)
    images, scores = [open_image(sample.image, sample.apply_exif) for sample in held_out], {}
    for threshold in (0.2, 0.3, 0.4, 0.5):
        predictor.network.settings = replace(training_settings, threshold=threshold, min_score=0)
        detections = [predictor.detect(image) for image in images]
        for min_score in (0.5, 0.6, 0.7, 0.8):
            kept = [[polygon for polygon, score in zip(*result) if score >= min_score] for result in detections]
            matches = match_images([sample.instances for sample in held_out], kept, "iou")
            scores[threshold, min_score] = compute_metrics(count_matches(list(matches)))["f_measure"]
    return *max(scores, key=scores.get), max(scores.values())


def train_db(settings, device):
    """The longest ResNet-50 DB run that fits in --minutes, estimated from a trial. The goal is a test F of 0.83."""
    flags = ["--schedule", "short", "--held-out", 100, "--validate-every", 10**6]
    flags += [] if settings.small else ["--backbone", settings.backbone]
    seconds, _ = time_training(settings, "finetune_db", "db-trial", *flags, "--held-out", 0)
    step_count = math.ceil(60 * settings.minutes / (16 * statistics.median(seconds)))
    output_directory, arguments = build_arguments(settings, "finetune_db", "db", *flags, "--steps", step_count)
    training_seconds = run_python(*arguments)[0]
    threshold, min_score, held_out_f = select_thresholds(output_directory / "ckpt.pt", settings)
    flags = ["--checkpoint", output_directory / "ckpt.pt", "--data", settings.data]
    flags += ["--device", settings.device, "--json"]
    output = run_python("evaluate.py", *flags, "--threshold", threshold, "--min-score", min_score)[2]
    note = f"threshold {threshold} and min score {min_score} give held-out F {held_out_f:.4f}; "
    note += f"test {format_metrics(json.loads(output.splitlines()[-1]))}"
    print_row(f"DB on ICDAR2015, {step_count} steps", [training_seconds], note=note)


def run_tests(settings, device):
    selection = ["tests/test_losses.py"] if settings.small else []
    subprocess.run([sys.executable, "-m", "pytest", "-q", *selection], cwd=ROOT, check=False)


PARTS = {"runs": check_runs, "pretraining": time_pretraining, "finetune": train_db, "detectors": time_detectors}
PARTS |= {"tests": run_tests}


def main():
    settings = Settings(**parse_flags(Settings, __doc__))
    parts = settings.parts or ("runs", "pretraining", "finetune", "detectors")
    require(settings.data or "finetune" not in parts, 'the part "finetune" needs ICDAR2015; give --data, or --parts')
    for name in ("out", "data", "backbone", "vocab"):  # the scripts run in the project's directory
        if (value := getattr(settings, name)) not in ("", "imagenet", "random", "bert"):
            settings = replace(settings, **{name: str(Path(value).resolve())})
    device = select_device(settings.device)
    settings = prepare_inputs(settings)
    versions = f"torch {torch.__version__}, Python {sys.version.split()[0]}"
    print(f"{versions}, {describe_device(device, select_dtype('auto', device))}\n\n{HEADER}", flush=True)
    for part in parts:
        PARTS[part](settings, device)


if __name__ == "__main__":
    run_script(main)
