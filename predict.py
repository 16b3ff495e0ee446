"""Detect the text in images with a fine-tuned detector.

    python predict.py --checkpoint runs/db-icdar2015/ckpt.pt --out predictions photo.jpg more-photos/

writes predictions/predictions.jsonl and predictions/overlays/. The same from Python:

    polygons, scores = load("runs/db-icdar2015/ckpt.pt")("photo.jpg")
"""

import importlib
import json
import os
import sys
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from detection import Detections, Detector
from support.cli import check_ranges, make_field, parse_flags, print_line, run_script
from support.errors import require
from support.fileio.files import atomic_write, list_files, make_unique_stems
from support.fileio.images import IMAGE_SUFFIXES, ImageDecodeError, apply_exif_orientation, convert_to_rgb, open_image
from support.runtime.checkpoints import build_settings, load_checkpoint, load_weights
from support.runtime.device import describe_device, report_out_of_memory, select_device, select_dtype
from support.settings import PredictionSettings
from support.visualization import draw_polygons


def import_detector(path: Path) -> type[Detector]:
    """The Detector subclass that the script at `path` defines."""
    module = importlib.import_module(f"{__package__}.{path.stem}" if __package__ else path.stem)
    classes = [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Detector)]
    return next(detector for detector in classes if detector.__module__ == module.__name__)


DETECTORS = {d.name: d for d in map(import_detector, sorted(Path(__file__).parent.glob("finetune_*.py")))}


@dataclass(frozen=True, kw_only=True)
class Settings(PredictionSettings):
    images: tuple[str, ...] = make_field(MISSING, "image files, or directories to search")
    checkpoint: str = make_field(MISSING, "a detector's ckpt.pt or detector.pt")
    out: str = make_field("runs/predictions", "the output directory; earlier predictions in it are replaced")
    overlays: bool = make_field(True, "also draw the polygons on each image")


@dataclass
class Predictor:
    network: Detector
    dtype: torch.dtype
    data_fingerprint: int  # of its training images

    def __call__(self, image: str | os.PathLike | Image.Image | np.ndarray) -> Detections:
        """Polygons (n, 2) of x, y in the upright image's pixels, and their scores. An array is uint8, RGB or grey."""
        if isinstance(image, np.ndarray):
            is_image = image.size and image.dtype == np.uint8 and image.ndim > 1 and image.shape[2:] in ((), (3,), (4,))
            expected = "uint8 of shape (H, W), (H, W, 3) or (H, W, 4)"
            require(is_image, f"an image array must be {expected}, not {image.dtype} of shape {image.shape}")
            image = Image.fromarray(image)
        if isinstance(image, Image.Image):
            return self.detect(convert_to_rgb(apply_exif_orientation(image)))
        return self.detect(open_image(Path(image)))

    def detect(self, image: Image.Image) -> Detections:
        """The same for an RGB image, without applying its EXIF orientation."""
        with report_out_of_memory("lower --test-size"):
            return self.network.detect(image, self.dtype)

    def describe_device(self) -> str:
        return describe_device(next(self.network.parameters()).device, self.dtype)


def load(checkpoint: str | Path, device: str = "auto", precision: str = "auto", **overrides: Any) -> Predictor:
    """`overrides` replace the checkpoint's settings, such as `test_size` and `min_score`."""
    contents, torch_device = load_checkpoint(Path(checkpoint), *DETECTORS), select_device(device)
    detector = DETECTORS[contents["kind"]]
    overrides = {name: value for name, value in overrides.items() if value is not None}
    unknown = overrides.keys() - contents["settings"].keys()
    require(not unknown, f"{detector.__name__} has no setting {', '.join(unknown)}; remove it")
    check_ranges(detector.settings_class, overrides)
    network = detector(build_settings(detector.settings_class, contents["settings"] | overrides))
    load_weights(network, contents["model"], checkpoint)
    network.fold_batch_norm()
    network.to(torch_device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Predictor(network, select_dtype(precision, torch_device), contents["data"])


def find_images(arguments: tuple[str, ...], overlay_directory: Path) -> list[Path]:
    paths = []
    for path in map(Path, arguments):
        contained = [file.root / file.path for file in list_files(path) if file.path.suffix.lower() in IMAGE_SUFFIXES]
        paths += contained if path.is_dir() else [path]
    paths = [path for path in dict.fromkeys(paths) if path.parent.resolve() != overlay_directory.resolve()]
    require(paths, f"no images in {', '.join(arguments)}, excluding {overlay_directory}; check the path")
    return paths


def main() -> None:
    settings = Settings(**parse_flags(Settings, __doc__, positional="images"))
    predictions_path, overlay_directory = Path(settings.out, "predictions.jsonl"), Path(settings.out, "overlays")
    paths, failure_count = find_images(settings.images, overlay_directory), 0
    predictor = load(settings.checkpoint, **settings.get_overrides())
    print_line(predictor.describe_device(), sys.stderr)
    with atomic_write(predictions_path) as stream:
        for path, stem in zip(tqdm(paths, unit="image", disable=None), make_unique_stems(paths)):
            try:
                image = open_image(path)
            except ImageDecodeError as error:
                print_line(f"skipped {error}", sys.stderr)
                failure_count += 1
                continue
            polygons, scores = predictor.detect(image)
            record = {"polygons": [p.round(2).tolist() for p in polygons], "scores": [round(x, 4) for x in scores]}
            stream.write(json.dumps({"image": str(path)} | record).encode() + b"\n")
            if settings.overlays:
                overlay_directory.mkdir(exist_ok=True)
                overlay = draw_polygons(image, ((polygon, "lime") for polygon in polygons))
                overlay.save(overlay_directory / f"{stem}.jpg", quality=90)
    print(f"wrote {predictions_path}" + (f" and overlays in {overlay_directory}" if settings.overlays else ""))
    require(
        not failure_count, f"{failure_count} of {len(paths)} images could not be read (named above); the rest are done"
    )


if __name__ == "__main__":
    run_script(main)
