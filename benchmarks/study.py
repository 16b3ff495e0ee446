"""Measure pre-training's gain: fine-tune a small DB from three initializations, and print docs/results.md's table.

python -m benchmarks.study --data data/icdar2015 --fonts /usr/share/fonts

The same command again resumes it. Every stage is one of the ordinary scripts, and its command is printed.
"""

import itertools
import json
import os
import re
import shlex
import shutil
import statistics
import string
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from benchmarks.timing import ROOT
from support.cli import NonNegativeInt, PositiveInt, get_cpu_count, make_field, parse_flags, run_script
from support.datasets.discovery import get_training_samples, read_training_data
from support.datasets.splits import split_train_validation
from support.errors import require
from support.fileio.images import open_image
from support.geometry.polygons import compute_bounding_boxes, find_overlapping_boxes
from support.runtime.checkpoints import load_checkpoint
from support.runtime.outputs import read_log
from support.runtime.pretrained import read_vocabulary

StartName = Literal["imagenet", "vlpt", "region"]
STARTS = {"imagenet": "ImageNet", "vlpt": "Pre-trained on words", "region": "Pre-trained on boxes"}
LETTERS = string.ascii_lowercase + string.digits
TILE_SIZE = 240  # the side of a background, in pixels

SYNTHESIZE_FLAGS = "--test-share 0.005 --size 128 --words-per-image 2 --text-height 12 44 --curved 0.05 --blur 0.15"
COMMON_PRETRAINING_FLAGS = "--arch resnet18 --image-size 128 --batch-size 32 --log-every 50 --validate-every 1000"
VLPT_FLAGS = "--width 128 --heads 4 --text-length 17 --text-layers 1 --decoder-layers 2 --dropout 0 --mask-rate 0.3"
VLPT_FLAGS += " --lr 3e-4 --warmup 0.03"
REGION_FLAGS = "--recipe icdar2015 --test-size 128 --schedule short"  # text keeps about its size, as it does for VLPT
FINETUNE_FLAGS = "--arch resnet18 --image-size 256 --batch-size 16 --schedule short --save-every 100"


@dataclass(frozen=True, kw_only=True)
class Settings:
    data: str = make_field("data/icdar2015", "a dataset with boxes, and training and test splits")
    out: str = "runs/study"
    fonts: str = make_field("", "a directory of fonts (default: Pillow's built-in font)")
    starts: tuple[StartName, ...] = make_field(get_args(StartName), "the initializations to compare")
    labelled: tuple[PositiveInt, ...] = make_field((1000, 100), "the maximum numbers of fine-tuning images")
    seeds: tuple[NonNegativeInt, ...] = make_field((0, 1, 2), "of the fine-tuning; each start is pre-trained once")
    split: Literal["test", "held-out"] = make_field("test", "to score on; tune only on held-out")
    held_out: PositiveInt = make_field(150, "images excluded from backgrounds and, with --split held-out, training")
    images: PositiveInt = make_field(100_000, "to synthesize")
    vlpt_steps: PositiveInt = 12_250
    region_steps: PositiveInt = make_field(11_750, "set this so that the two pre-trainings take the same time")
    finetune_steps: PositiveInt = 400
    pretrain_flags: str = make_field("", "more flags for pretrain.py, in quotes")
    finetune_flags: str = make_field("", "more flags for each fine-tuning, in quotes")
    backbone: str = make_field("imagenet", "or a ResNet-18 file, on a machine with no network")
    vocab: str = make_field("bert", "or a file; its whole words are rendered")
    jobs: PositiveInt = make_field(2, "concurrent scripts, which share the cores evenly")


def run_stage_script(settings, name, flags, log_path):
    """Run one of the project's scripts, and return the last line that it printed."""
    arguments = [str(flag) for flag in flags]
    print(f"python {name}.py {shlex.join(arguments)}", flush=True)
    threads = {"OMP_NUM_THREADS": str(max(1, get_cpu_count() // settings.jobs))}
    with log_path.open("a") as output:
        command = [sys.executable, "-u", ROOT / f"{name}.py", *arguments]
        exit_code = subprocess.call(command, stdout=output, stderr=output, env=threads | dict(os.environ))
    last_line = "".join(log_path.read_text().splitlines()[-1:])
    require(exit_code == 0, f"{name}.py failed ({last_line.removeprefix('error: ')}); its output is in {log_path}")
    return last_line


def crop_backgrounds(samples, output_directory):
    """Save the tiles that overlap no label. Real text in a background would be a false negative for the baseline."""
    output_directory.mkdir(parents=True)
    for index, sample in enumerate(samples):
        image = open_image(sample.image, sample.apply_exif)
        labels = compute_bounding_boxes([instance.polygon for instance in sample.instances if len(instance.polygon)])
        for x, y in itertools.product(*(range(0, side - TILE_SIZE + 1, TILE_SIZE) for side in image.size)):
            tile = (x, y, x + TILE_SIZE, y + TILE_SIZE)
            if not len(find_overlapping_boxes(labels, np.array([tile]))[0]):
                image.crop(tile).save(output_directory / f"{index:04}-{x}-{y}.jpg", quality=95)


def generate_inputs(settings, samples):
    """Create out/inputs: words rendered on tiles of the training images, and a character-level vocabulary."""
    inputs, staging = Path(settings.out) / "inputs", Path(settings.out) / "inputs.partial"
    options = [settings.held_out, settings.images, settings.fonts, settings.vocab, SYNTHESIZE_FLAGS]
    provenance = json.dumps([samples.compute_fingerprint(), *options])
    if not inputs.exists():
        shutil.rmtree(staging, ignore_errors=True)
        crop_backgrounds(split_train_validation(samples, settings.held_out)[0], staging / "backgrounds")
        words = [word for word in read_vocabulary(settings.vocab) if 3 <= len(word) <= 8 and {*word} <= {*LETTERS}]
        (staging / "words.txt").write_text("\n".join(words))
        letters = ["[PAD]", "[UNK]", "[CLS]", "[MASK]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
        (staging / "letters.txt").write_text("\n".join(letters))
        flags = ["--out", staging / "synthetic", "--images", settings.images, "--words", staging / "words.txt"]
        flags += ["--fonts", settings.fonts, "--backgrounds", staging / "backgrounds", *SYNTHESIZE_FLAGS.split()]
        run_stage_script(settings, "synthesize", flags, Path(settings.out) / "synthesize.log")
        (staging / "made-from.json").write_text(provenance)
        staging.rename(inputs)
    remedy = "restore --data, --held-out, --images, --fonts and --vocab, or choose another --out"
    is_current = (inputs / "made-from.json").read_text() == provenance
    require(is_current, f"{inputs} was generated with different settings; {remedy}")


def run_pretraining(settings, start):
    """Both pre-trainings use the same images: vlpt with their words, region with their boxes."""
    inputs, output_directory = Path(settings.out) / "inputs", Path(settings.out) / start
    flags = ["--data", inputs / "synthetic", "--out", output_directory, "--backbone", settings.backbone]
    flags += [*COMMON_PRETRAINING_FLAGS.split(), "--held-out", min(640, settings.images // 10)]
    log_path = output_directory.with_suffix(".log")
    if start == "vlpt":
        flags += ["--steps", settings.vlpt_steps, "--vocab", inputs / "letters.txt", *VLPT_FLAGS.split()]
        run_stage_script(settings, "pretrain", flags + shlex.split(settings.pretrain_flags), log_path)
    else:
        flags += ["--steps", settings.region_steps, *REGION_FLAGS.split()]
        run_stage_script(settings, "finetune_db", flags, log_path)


def run_finetuning(settings, start, labelled, seed, pretraining):
    """One run's F. As in the paper, region transfers its whole detector, and vlpt only its ResNet."""
    if pretraining:
        pretraining.result()
    variant = re.findall(r"\w+", settings.finetune_flags)  # each variant has its own directory; pre-training is shared
    output_directory = Path(settings.out) / "-".join([settings.split, start, str(labelled), f"seed{seed}", *variant])
    weights = settings.backbone if start == "imagenet" else Path(settings.out) / start / "ckpt.pt"
    flags = ["--init" if start == "region" else "--backbone", weights]
    flags += ["--data", settings.data, "--out", output_directory, "--seed", seed]
    flags += ["--train-images", labelled, "--held-out", settings.held_out if settings.split == "held-out" else 0]
    flags += ["--steps", settings.finetune_steps, *FINETUNE_FLAGS.split(), *shlex.split(settings.finetune_flags)]
    log_path = output_directory.with_suffix(".log")
    run_stage_script(settings, "finetune_db", flags, log_path)  # a finished run only verifies its settings
    checkpoint, scores = output_directory / "ckpt.pt", output_directory / "scores.json"
    if not (scores.exists() and scores.stat().st_size and scores.stat().st_mtime > checkpoint.stat().st_mtime):
        flags = ["--checkpoint", checkpoint, "--data", settings.data, "--split", settings.split, "--json"]
        scores.write_text(run_stage_script(settings, "evaluate", flags, log_path))
    return json.loads(scores.read_text())["f_measure"]


def compute_training_minutes(output_directory):
    """From the logged speeds, so that stops and validation do not count."""
    records = [record for record in read_log(output_directory / "log.jsonl") if "images_per_second" in record]
    batch_size = load_checkpoint(output_directory / "ckpt.pt", "pretrain", "db")["settings"]["batch_size"]
    steps = np.diff([0, *(record["step"] for record in records)])
    return sum(count * batch_size / record["images_per_second"] for count, record in zip(steps, records)) / 60


def format_table(settings, scores):
    """`scores` has the F of each (start, labelled, seed). The spread is the standard deviation over seeds."""
    rows = ["| Labelled images | Start | F, mean ± spread | Over ImageNet | Each seed |", "|---|---|---|---|---|"]
    percentages = {
        (n, start): [100 * scores[start, n, seed] for seed in settings.seeds]
        for n in settings.labelled
        for start in settings.starts
    }
    for (labelled, start), values in percentages.items():
        mean, baseline = statistics.mean(values), percentages.get((labelled, "imagenet"))
        spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        gain = f"{mean - statistics.mean(baseline):+.1f}" if baseline and start != "imagenet" else ""
        per_seed = ", ".join(f"{value:.1f}" for value in values)
        rows.append(f"| {labelled} | {STARTS[start]} | {mean:.1f}{spread} | {gain} | {per_seed} |")
    return "\n".join(rows)


def main():
    settings = Settings(**parse_flags(Settings, __doc__))
    deduplicated = {name: tuple(dict.fromkeys(getattr(settings, name))) for name in ("starts", "labelled", "seeds")}
    settings = replace(settings, **deduplicated)
    datasets = read_training_data([settings.data], print)
    has_split = settings.split != "test" or "test" in datasets[0].splits
    require(has_split, f"{settings.data} has no test split; use --split held-out")
    Path(settings.out).mkdir(parents=True, exist_ok=True)
    pretrained = [start for start in settings.starts if start != "imagenet"]
    if pretrained:
        generate_inputs(settings, get_training_samples(datasets))
    executor, failed = ThreadPoolExecutor(settings.jobs), threading.Event()

    def run_stage(function, *arguments):
        """After a failure, running stages finish but no new stage starts."""
        try:
            return None if failed.is_set() else function(settings, *arguments)
        except BaseException:
            failed.set()
            raise

    try:
        pretrainings = {start: executor.submit(run_stage, run_pretraining, start) for start in pretrained}
        cases = itertools.product(settings.starts, settings.labelled, settings.seeds)
        runs = {case: executor.submit(run_stage, run_finetuning, *case, pretrainings.get(case[0])) for case in cases}
        for future in as_completed([*pretrainings.values(), *runs.values()]):
            future.result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
    for start in pretrained:
        print(f"{STARTS[start]} for {compute_training_minutes(Path(settings.out) / start):.0f} minutes")
    scores = {case: run.result() for case, run in runs.items()}
    print(f"Scored on the {settings.split} images\n\n{format_table(settings, scores)}")


if __name__ == "__main__":
    run_script(main)
