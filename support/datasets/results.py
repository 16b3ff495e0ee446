"""Read and write results in the benchmark servers' format: one text file per image, one polygon per line."""

import sys
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np

from support.datasets.annotations import parse_results
from support.datasets.discovery import IGNORED_FILE_PATTERN, format_names, get_image_key
from support.datasets.structures import Sample
from support.errors import require
from support.fileio.files import atomic_write, list_files
from support.fileio.images import IMAGE_SUFFIXES
from support.geometry.polygons import compute_min_area_rectangle, compute_signed_area, make_rectangle


def _get_unique_keys(names: list[str]) -> list[str]:
    keys = [get_image_key(name.rpartition("/")[2]) for name in names]
    duplicates = [key for key, count in Counter(keys).items() if count > 1]
    require(not duplicates, f"results are matched by file name; rename the duplicates: {format_names(duplicates)}")
    return keys


def read_results(path: Path, samples: list[Sample]) -> list[list[np.ndarray]]:
    """Return each sample's detected polygons. An image with no result file has no detections."""
    keys = _get_unique_keys([sample.name for sample in samples])
    sample_keys, files = set(keys), [file for file in list_files(path) if file.path.suffix.lower() == ".txt"]
    files = [
        file
        for file in files
        if get_image_key(file.path.name) in sample_keys or not IGNORED_FILE_PATTERN.fullmatch(file.path.stem)
    ]
    require(files, f"{path} contains no .txt result files; check the path")
    files_by_key = dict(zip(_get_unique_keys([file.path.name for file in files]), files))
    unmatched = [file.path for key, file in files_by_key.items() if key not in sample_keys]
    require(
        not unmatched,
        f"{len(unmatched)} files in {path} match no label ({format_names(unmatched)}); check --data and --split",
    )
    if missing := [key for key in keys if key not in files_by_key]:
        print(f"{len(missing)} images have no result file and count as empty: {format_names(missing)}", file=sys.stderr)
    return [parse_results(files_by_key[key]) if key in files_by_key else [] for key in keys]


def find_unlabelled_test_images(path: Path) -> list[Sample]:
    """Return ICDAR2017-MLT's ts_img_NNNNN images as samples without instances."""
    files = [
        f for f in list_files(path) if f.path.name.startswith("ts_img_") and f.path.suffix.lower() in IMAGE_SUFFIXES
    ]
    return [Sample(str(file.path), [], apply_exif=False, root=file.root) for file in files]


def write_submission(path: Path, samples: list[Sample], detections: list[tuple[list[np.ndarray], list[float]]]) -> None:
    """Write a flat zip of res_img_N.txt with clockwise integer quads. MLT's server also requires a confidence."""
    with atomic_write(path) as stream, zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for sample, key, (polygons, scores) in zip(samples, _get_unique_keys([s.name for s in samples]), detections):
            lines = []
            for polygon, score in zip(polygons, scores):
                quad = polygon if len(polygon) == 4 else make_rectangle(*compute_min_area_rectangle(polygon))
                quad = quad.round().astype(int)
                values = (quad if compute_signed_area(quad) >= 0 else quad[::-1]).ravel().tolist()
                lines.append(",".join(map(str, values + [round(score, 4)] * sample.image.name.startswith("ts_"))))
            archive.writestr(f"res_{key}.txt", "".join(f"{line}\r\n" for line in lines))
