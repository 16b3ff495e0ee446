"""Read a dataset in its original layout: detect the label formats, match labels to images, and group them by split.

Only paths relative to the dataset directory are used, never the name of that directory.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import takewhile
from pathlib import Path, PurePosixPath

from support.datasets.annotations import (
    Row,
    infer_comma_format,
    load_json,
    parse_comma_rows,
    parse_ctw_xml,
    parse_labelme,
    parse_td500,
    parse_total_text_mat,
    parse_total_text_txt,
    read_comma_rows,
)
from support.datasets.manifests import (
    CAPTION_SEPARATOR_PATTERN,
    PADDLE_LINE_PATTERN,
    parse_captions,
    parse_mmocr,
    parse_paddle,
    parse_textocr,
)
from support.datasets.structures import Instance, PackedSamples, Sample, SampleSubset
from support.datasets.synthtext import read_synthtext
from support.errors import UserError, require
from support.fileio.files import File, list_files
from support.fileio.images import IMAGE_SUFFIXES, ImageDecodeError, read_image_size

SPLIT_ALIASES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_ALIASES |= {"val": "val", "valid": "val", "validation": "val"}
IGNORED_FILE_PATTERN = re.compile(r"(readme|licen[sc]e|copying|notes?|classes|vocab|filestate)(\W.*)?", re.IGNORECASE)
BENCHMARK_BY_FORMAT = {"td500": "td500", "totaltext": "totaltext", "mlt": "mlt", "textocr": "textocr"}
BENCHMARK_BY_FORMAT |= {"ctw offsets": "ctw1500", "ctw absolute": "ctw1500", "ctw xml": "ctw1500"}
DOWNLOAD_HINT = (
    "SynthText is at https://www.robots.ox.ac.uk/~vgg/data/scenetext/ and ICDAR2015 at https://rrc.cvc.uab.es/?ch=4; "
    "or run `python synthesize.py --out data/synthetic` and pass --data data/synthetic"
)


@dataclass
class Dataset:
    benchmark: str  # icdar2015, mlt, totaltext, ctw1500, td500, synthtext, textocr, or custom
    splits: dict[str, PackedSamples]  # train, val, test, or "" if no path contains a split name
    notes: list[str] = field(default_factory=list)  # warnings about unmatched labels and images

    def describe(self) -> str:
        parts = [f"{split or 'all'}: {samples.describe()}" for split, samples in self.splits.items()]
        return "\n  ".join([f"{self.benchmark} data; " + "; ".join(parts), *self.notes])


@dataclass(eq=False)
class Label:
    """One image's labels, before they are matched to an image file."""

    file: File
    path: PurePosixPath  # of the label file or, for a manifest entry, of the image
    format: str
    instances: list[Instance]
    split: str
    size: tuple[object, object] = (None, None)  # the image (width, height) declared in the label file, if any


@lru_cache(maxsize=1024)
def infer_split(path: PurePosixPath) -> str:
    """Return the split of the innermost component that names exactly one: ch4_training_images, TextOCR_0.1_val."""
    for name in reversed(path.parts):
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
        splits = {SPLIT_ALIASES.get(word.lower()) for word in words} - {None}
        if len(splits) == 1:
            return splits.pop() or ""
    return ""


@lru_cache(maxsize=4096)
def get_image_key(name: str) -> str:
    """Map gt_img_1.txt, res_img_1.txt, img_1.jpg.txt and img_1.JPG to img_1, and strip CTW1500's zero padding."""
    stem = os.path.splitext(name)[0]
    stem = os.path.splitext(stem)[0] if stem.lower().endswith(IMAGE_SUFFIXES) else stem
    stem = re.sub(r"^(poly_gt_|gt_|res_|ts_)+", "", stem)
    return stem[3:] if re.fullmatch(r"000\d{4}", stem) else stem


def format_names(paths: Sequence[object]) -> str:
    return ", ".join(map(str, paths[:5])) + (", ..." if len(paths) > 5 else "")


def _read_labels(files: list[File], image_keys: set[str]) -> Iterator[Label]:
    """Detect each file's format from its suffix and first line. All comma-separated files share one inferred format."""
    comma_rows: dict[File, list[Row]] = {}
    for file in files:
        suffix, has_image = file.path.suffix.lower(), get_image_key(file.path.name) in image_keys
        instances, entries, label_format, size = None, None, "", (None, None)
        if suffix not in (".txt", ".gt", ".mat", ".xml", ".json", ".csv", ".tsv"):
            continue
        if not has_image and file.path.name.startswith("rect_gt_"):  # Total-Text's redundant axis-aligned boxes
            continue
        if not has_image and (
            IGNORED_FILE_PATTERN.fullmatch(file.path.stem) or (image_keys and suffix in (".mat", ".xml"))
        ):
            continue
        if suffix == ".gt":
            label_format, instances = "td500", parse_td500(file)
        elif suffix == ".mat":
            label_format, instances = "totaltext", parse_total_text_mat(file)
        elif suffix == ".xml":
            label_format, instances = "ctw xml", parse_ctw_xml(file)
        elif suffix == ".json":
            contents = load_json(file)
            keys = contents.keys() if isinstance(contents, dict) else set()
            if "shapes" in keys:
                label_format, instances = "labelme", parse_labelme(file, contents)
                size = contents.get("imageWidth"), contents.get("imageHeight")
            elif "data_list" in keys or keys >= {"images", "annotations"}:
                label_format, entries = "mmocr", parse_mmocr(file, contents)
            elif keys >= {"imgs", "anns"}:
                label_format, entries = "textocr", parse_textocr(file, contents)
        elif file.text.lstrip().startswith("x:"):
            label_format, instances = "totaltext", parse_total_text_txt(file)
        elif PADDLE_LINE_PATTERN.search(file.text[:2000]):
            label_format, entries = "paddle", parse_paddle(file)
        elif has_image or re.match(r"\s*(-?[\d.]+ *, *-?[\d.]+ *,|\Z)", file.text):
            comma_rows[file] = read_comma_rows(file)
        elif CAPTION_SEPARATOR_PATTERN.search(file.text):
            label_format, entries = "captions", parse_captions(file)
        elif suffix == ".txt" and not image_keys and not file.read_lines()[0][1].lower().endswith(IMAGE_SUFFIXES):
            comma_rows[file] = read_comma_rows(file)  # without images to match, any .txt but an image list is labels
        if instances is not None:
            yield Label(file, file.path, label_format, instances, infer_split(file.path.parent), size)
        for name, instances, size in entries or ():
            path = file.path.parent / name.replace("\\", "/")
            split = infer_split(file.path.with_suffix("")) or infer_split(path.parent)
            yield Label(file, path, label_format, instances, split, size)
    label_format = infer_comma_format([row for rows in comma_rows.values() for row in rows])
    for file, rows in comma_rows.items():
        instances = parse_comma_rows(file, rows, label_format)
        yield Label(file, file.path, label_format, instances, infer_split(file.path.parent))


def _score_match(label: Label, image: PurePosixPath) -> tuple[int, ...]:
    """Sort key for images with equal keys: same split, then common directory count, then same name or stem."""
    a, b = label.path.parent.parts, image.parent.parts
    common_counts = [len(list(takewhile(lambda p: p[0] == p[1], zip(a[::step], b[::step])))) for step in (1, -1)]
    name = label.path.name
    return (
        label.split == infer_split(image.parent),
        sum(common_counts),
        name.startswith(image.name),
        name.startswith(image.stem),
    )


def _find_image(label: Label, images_by_key: dict[str, list[PurePosixPath]]) -> PurePosixPath | None:
    is_manifest_entry = label.path != label.file.path
    if is_manifest_entry and os.path.isfile(label.file.root / label.path):
        return PurePosixPath(os.path.normpath(label.path).replace(os.sep, "/"))
    candidates = images_by_key.get(get_image_key(label.path.name), [])
    if label.format != "textocr":  # TextOCR stores its validation images in train_images
        candidates = [c for c in candidates if not label.split or infer_split(c.parent) in ("", label.split)]
    if len(candidates) > 1:
        candidates = sorted(candidates, key=lambda c: _score_match(label, c), reverse=True)
        is_unambiguous = _score_match(label, candidates[0]) > _score_match(label, candidates[1])
        require(is_unambiguous, f"{label.file} matches both {candidates[0]} and {candidates[1]}; rename or remove one")
    return candidates[0] if candidates else None


def _match_images(labels: list[Label], images: list[PurePosixPath]) -> list[PurePosixPath | None]:
    """Return each label's image or None. In a directory with matched pairs, labels match only within it."""
    images_by_key = defaultdict(list)
    for image in images:
        images_by_key[get_image_key(image.name)].append(image)
    pairs = [(label.path.parent, _find_image(label, images_by_key)) for label in labels]
    colocated = {parent for parent, image in pairs if image and image.parent == parent}
    return [None if image and parent in colocated and image.parent != parent else image for parent, image in pairs]


def _select_label(candidates: list[Label], image: PurePosixPath) -> Label:
    """Select one label for `image`. Some benchmarks include two formats; prefer the one that the paper's code read."""
    if len(candidates) == 1:
        return candidates[0]
    first = candidates[0]
    if all(label.format == "captions" and label.file is first.file for label in candidates):  # one row per word
        return replace(first, instances=[i for label in candidates for i in label.instances])

    def get_priority(label: Label) -> tuple[int, ...]:
        is_preferred = label.path.suffix == ".mat" or bool(re.search("text_label_circum|Task1_GT", str(label.path)))
        return is_preferred, _score_match(label, image)[1] * (label.format == "td500")

    def get_contents(label: Label) -> list[tuple[object, ...]]:
        return [(i.polygon.tolist(), i.dont_care) if i.polygon.size else (i.text,) for i in label.instances]

    best = max(candidates, key=lambda label: (get_priority(label), any(i.text for i in label.instances)))
    for candidate in candidates:
        is_consistent = get_priority(candidate) < get_priority(best) or get_contents(candidate) == get_contents(best)
        require(is_consistent, f"{image} has different labels in {best.file} and {candidate.file}; remove one")
    return best


def _infer_benchmark(root: Path, label_by_image: dict[PurePosixPath, Label]) -> str:
    label_formats = {label.format for label in label_by_image.values()}
    if benchmarks := sorted(BENCHMARK_BY_FORMAT[name] for name in label_formats if name in BENCHMARK_BY_FORMAT):
        return benchmarks[0]
    keys = [get_image_key(path.name) for path in label_by_image]
    if label_formats == {"flags"} and all(re.fullmatch(r"IMG_\d+", key) for key in keys):
        return "td500"
    if label_formats == {"polygons"} and all(re.fullmatch(r"img\d+", key) for key in keys):
        return "totaltext"
    if all(re.fullmatch(r"img_\d+", key) for key in keys):
        images = [root / path for path in label_by_image if path.suffix.lower() in IMAGE_SUFFIXES][:20]
        try:
            if all(read_image_size(image, apply_exif=True) == (1280, 720) for image in images if os.path.isfile(image)):
                return "icdar2015"
        except ImageDecodeError:  # reported later, when the image is decoded
            return "icdar2015"
    return "custom"


def _infer_apply_exif(label: Label, image: Path, benchmark: str) -> bool:
    """Labelling tools apply the EXIF orientation; benchmarks use raw pixels. `label.size`, if set, takes precedence."""
    default = label.format in ("labelme", "paddle") or (benchmark == "custom" and label.format != "mmocr")
    if all(isinstance(side, int) and side > 0 for side in label.size):
        with suppress(ImageDecodeError):  # reported later, when the image is decoded
            for apply_exif in (default, not default):
                if read_image_size(image, apply_exif) == label.size:
                    return apply_exif
            size = "{}×{}".format(*label.size)
            raise UserError(f"{label.file} declares size {size}, but {image} differs; restore the original")
    return default


def read_dataset(path: Path, require_images: bool = True) -> Dataset:
    """`path` is a directory, a manifest file or, if `require_images` is False, a zip of labels."""
    require(path.exists(), f"no data at {path.absolute()}. {DOWNLOAD_HINT}")
    for mat_path in (path, path / "gt.mat", path / "SynthText" / "gt.mat"):
        if mat_path.suffix == ".mat" and mat_path.is_file() and not mat_path.name.startswith(("poly_gt_", "gt_")):
            return Dataset("synthtext", {"train": read_synthtext(mat_path)})
    files = list_files(path)
    require(files, f"{path} is empty. {DOWNLOAD_HINT}")
    root, is_zip = files[0].root, files[0].archive is not None
    require(not (is_zip and require_images), f"{path} is a zip; extract it and pass the directory")
    images = [f.path for f in files if f.path.suffix.lower() in IMAGE_SUFFIXES]
    if any(f.path.name.startswith("poly_gt_") for f in files):  # Total-Text's masks have the same names as its images
        images = [image for image in images if "Groundtruth" not in image.parts] or images
    labels = list(_read_labels(files, {get_image_key(image.name) for image in images}))
    require(labels, f"{path} contains no labels in a supported format; docs/data.md lists the formats")
    labels = [label for label in labels if label.format != "captions"] or labels  # polygons override caption tables
    if root != path and not all(os.path.isfile(root / label.path) for label in labels):  # search near a manifest
        images = [f.path for f in list_files(root) if f.path.suffix.lower() in IMAGE_SUFFIXES]
    candidates, unmatched = defaultdict(list), []
    for label, image in zip(labels, _match_images(labels, images)):
        if image is None:
            unmatched.append(label.path)
        if image or not require_images:
            candidates[image or label.path].append(label)
    require(candidates, f"no label in {path} has an image of the same name ({format_names(unmatched)}); add the images")
    label_by_image = {image: _select_label(group, image) for image, group in candidates.items()}
    benchmark, notes = _infer_benchmark(root, label_by_image), []
    if images and unmatched:
        consequence = " and are skipped" * require_images
        notes.append(f"{len(unmatched):,} labels have no image{consequence}: {format_names(unmatched)}")
    elif require_images and unmatched:
        notes.append(f"{len(unmatched):,} listed images are missing and are skipped: {format_names(unmatched)}")
    if root == path and (unlabelled := [image for image in images if image not in label_by_image]):
        notes.append(f"{len(unlabelled):,} images have no labels and are skipped: {format_names(unlabelled)}")

    splits = defaultdict(list)
    for image, label in sorted(label_by_image.items(), key=lambda pair: str(pair[0])):
        apply_exif = _infer_apply_exif(label, root / image, benchmark)
        split = label.split or infer_split(image.parent)
        splits[split if root == path or not require_images else ""].append(
            Sample(str(image), label.instances, apply_exif)
        )
    return Dataset(benchmark, {split: PackedSamples.pack(root, splits[split]) for split in sorted(splits)}, notes)


def get_training_samples(datasets: Sequence[Dataset]) -> SampleSubset:
    """Concatenate the train and unnamed splits. The paper trains on MLT's validation split too."""
    split_keys = [(d, name) for d in datasets for name in ("train", "", *["val"] * (d.benchmark == "mlt"))]
    return SampleSubset([dataset.splits[name] for dataset, name in split_keys if name in dataset.splits])


def read_training_data(paths: Sequence[str], print_line: Callable[[str], None]) -> list[Dataset]:
    datasets = [read_dataset(Path(path)) for path in paths]
    for path, dataset in zip(paths, datasets):
        print_line(f"{path}: {dataset.describe()}")
        splits = " and ".join(dataset.splits)
        require(len(get_training_samples([dataset])), f"{path} has only {splits} images; add a training split")
    return datasets
