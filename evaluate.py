"""Score a detector, or any result files, by a benchmark's own protocol.

python evaluate.py --checkpoint runs/db-icdar2015/ckpt.pt --data data/icdar2015
python evaluate.py --results submit.zip --data gt.zip --protocol iou
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from tqdm import tqdm

from support.cli import make_field, parse_flags, run_script
from support.datasets.discovery import Dataset, get_training_samples, read_dataset
from support.datasets.results import find_unlabelled_test_images, read_results, write_submission
from support.datasets.splits import split_train_validation
from support.datasets.structures import Sample
from support.errors import require
from support.fileio.files import make_unique_stems
from support.fileio.images import open_image
from support.metrics import ImageMatch, compute_metrics, count_matches, format_metrics, match_images
from support.settings import DATASET_PROTOCOLS, PredictionSettings, ProtocolName, check_unused_flags
from support.visualization import draw_polygons

REPORTED_SETTINGS = ("test_size", "test_side", "min_score", "threshold", "unclip")


@dataclass(frozen=True, kw_only=True)
class Settings(PredictionSettings):
    data: str = make_field("data/icdar2015", "a dataset; for --results, its labels alone or a zip of them suffice")
    checkpoint: str = make_field("", "a detector's ckpt.pt or detector.pt")
    results: str = make_field("", "instead of --checkpoint: a directory or zip with a file of x,y pairs for each image")
    protocol: ProtocolName | None = make_field(None, "(default: the paper's for this detector and dataset)")
    split: Literal["test", "val", "train", "held-out"] | None = make_field(None, "(default: test, val or held-out)")
    json: bool = make_field(False, "print one JSON object")
    pictures: str = make_field("", "a directory for overlays: matched green, missed red, false yellow, don't care grey")
    submission: str = make_field("", "a zip to write for the ICDAR2015 or ICDAR2017-MLT server")


def select_split(dataset: Dataset, settings: Settings, predictor: Any) -> tuple[str, list[Sample]]:
    """The test split, or else the validation split, or else the images that the detector was not trained on."""
    split: str = settings.split or next((name for name in ("test", "val") if name in dataset.splits), "")
    if predictor and split in ("", "held-out"):
        trained, samples = predictor.network.settings, get_training_samples([dataset])
        if len(samples) > trained.held_out:
            train, held_out = split_train_validation(samples, trained.held_out, trained.train_images)
            if train.compute_fingerprint() == predictor.data_fingerprint:
                require(len(held_out), "this detector trained on all these images; use --held-out N, or add test/")
                return "held-out", list(held_out)
        remedy = "its held-out score is in its log.jsonl"
        require(not split, f"{settings.data} alone is not what this detector trained on; {remedy}")
        is_training_data = Path(settings.data).resolve() in [Path(path).resolve() for path in trained.data]
        require(not is_training_data, f"this detector trained on some of {settings.data}; {remedy}")
    available = ", ".join(name or "no named split" for name in dataset.splits)
    message = f"{settings.data} has no {split or 'test'} labels (it has: {available}); select one with --split"
    require(split in dataset.splits, message)
    return split or "all", list(dataset.splits[split])


def run_detector(predictor: Any, samples: list[Sample]) -> list[tuple[list[np.ndarray], list[float]]]:
    """An unreadable image is an error, since skipping it would change the score."""
    progress = tqdm(samples, unit="image", disable=None)
    return [predictor.detect(open_image(sample.image, sample.apply_exif)) for sample in progress]


def draw_matches(sample: Sample, polygons: list[np.ndarray], match: ImageMatch, path: Path) -> None:
    """A credit is 0 for an unmatched polygon, and NaN for one that does not count."""
    unmatched = [(instance, credit) for instance, credit in zip(sample.instances, match.recall) if not credit > 0]
    shapes = [(instance.polygon, "red" if credit == 0 else "grey") for instance, credit in unmatched]
    for polygon, credit in zip(polygons, match.precision):
        shapes.append((polygon, "lime" if credit > 0 else "yellow" if credit == 0 else "grey"))
    path.parent.mkdir(parents=True, exist_ok=True)
    draw_polygons(open_image(sample.image, sample.apply_exif), shapes).save(path, quality=90)


def main() -> None:
    settings = Settings(**(flags := parse_flags(Settings, __doc__)))
    require(bool(settings.checkpoint) != bool(settings.results), "give either --checkpoint or --results")
    predictor, details, data_path = None, dict[str, Any](), Path(settings.data)
    if settings.results:
        unused = dict.fromkeys(("submission", "precision", "test_size", "min_score", "threshold"), "no detector is run")
        check_unused_flags(flags, vars(Settings()), unused)
    else:
        from predict import load  # here, so that scoring result files does not import torch

        predictor = load(settings.checkpoint, **settings.get_overrides())
        print(predictor.describe_device(), file=sys.stderr)
        details = {name: value for name, value in vars(predictor.network.settings).items() if name in REPORTED_SETTINGS}
        if settings.submission and not settings.split and (samples := find_unlabelled_test_images(data_path)):
            write_submission(Path(settings.submission), samples, run_detector(predictor, samples))
            print(f"wrote {settings.submission}; MLT's test labels are private, so its server computes the score")
            return
    dataset = read_dataset(data_path, require_images=bool(settings.checkpoint or settings.pictures))
    print(f"{settings.data}: {dataset.describe()}", file=sys.stderr)
    split, samples = select_split(dataset, settings, predictor)
    has_boxes = any(instance.polygon.size for sample in samples for instance in sample.instances)
    require(has_boxes, f"{settings.data} has no boxes to score against")
    if predictor:
        detections = run_detector(predictor, samples)
        polygons = [image_polygons for image_polygons, _ in detections]
        protocol = settings.protocol or predictor.network.get_recipe(dataset.benchmark)["protocol"]
        if settings.submission:
            write_submission(Path(settings.submission), samples, detections)
    else:
        polygons = read_results(Path(settings.results), samples)
        protocol = settings.protocol or DATASET_PROTOCOLS[dataset.benchmark]
    matches = list(match_images([sample.instances for sample in samples], polygons, protocol))
    if settings.pictures:
        for index, stem in enumerate(make_unique_stems([sample.image for sample in samples])):
            draw_matches(samples[index], polygons[index], matches[index], Path(settings.pictures, f"{stem}.scored.jpg"))
    metrics = compute_metrics(count_matches(matches))
    details = {"protocol": protocol, "split": split, "images": len(samples)} | details
    if settings.json:
        print(json.dumps(metrics | details))
    else:
        counts = "matched {recall_credit:g} of {truths} truths, {precision_credit:g} of {detections} detections"
        print(f"{format_metrics(metrics)}  ({counts.format(**metrics)})")
        print(", ".join(f"{name} {value}" for name, value in details.items()))


if __name__ == "__main__":
    run_script(main)
