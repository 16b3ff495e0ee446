"""Parsers for manifests, which label many images in one file: PaddleOCR, MMOCR, TextOCR and caption lists."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from support.datasets.annotations import parse_instance, wrap_parse_errors
from support.datasets.structures import ILLEGIBLE_TEXT, Instance
from support.errors import UserError, require
from support.fileio.files import File
from support.fileio.images import IMAGE_SUFFIXES

IMAGE_SUFFIX_REGEX = "(?:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"
PADDLE_LINE_PATTERN = re.compile(rf'{IMAGE_SUFFIX_REGEX}"? *[\t,;] *"?\[ *[\]{{]', re.IGNORECASE)
CAPTION_SEPARATOR_PATTERN = re.compile(
    rf'{IMAGE_SUFFIX_REGEX}"? *([\t,;])|([\t,;])[^\t,;\n]{{0,300}}{IMAGE_SUFFIX_REGEX}"? *$', re.IGNORECASE | re.M
)
WORD_COLUMNS = {"words", "word", "text", "texts", "caption", "captions", "transcription", "label", "labels"}


class ManifestEntry(NamedTuple):
    path: str  # the image path, as written in the manifest
    instances: list[Instance]
    size: tuple[Any, Any] = (None, None)  # the image (width, height) declared in the manifest, if any


def parse_paddle(file: File) -> Iterator[ManifestEntry]:
    for line_number, line in file.read_lines():
        with wrap_parse_errors(file, line_number):
            path, _, labels = line.partition("\t")
            if labels.startswith('"'):  # CSV-quoted by a spreadsheet program
                path, labels = next(csv.reader([line], delimiter="\t"))[:2]
            shapes = json.loads(labels)
            instances = [parse_instance(s["points"], s["transcription"], bool(s.get("difficult"))) for s in shapes]
        yield ManifestEntry(path.strip(), instances)


def parse_mmocr(file: File, contents: Any) -> Iterator[ManifestEntry]:
    """Parse the format of MMOCR 1.x, or the COCO format of 0.x."""
    with wrap_parse_errors(file):
        for entry in contents.get("data_list", ()):
            shapes = entry["instances"]
            instances = [parse_instance(s["polygon"], s.get("text"), bool(s.get("ignore"))) for s in shapes]
            yield ManifestEntry(str(entry["img_path"]), instances, (entry.get("width"), entry.get("height")))
        images = contents.get("images", ())
        entries = {i["id"]: ManifestEntry(str(i["file_name"]), [], (i.get("width"), i.get("height"))) for i in images}
        for shape in contents.get("annotations", ()):
            instance = parse_instance(shape["segmentation"][0], "", bool(shape.get("iscrowd")))
            entries[shape["image_id"]].instances.append(instance)
        yield from entries.values()


def parse_textocr(file: File, contents: Any) -> Iterator[ManifestEntry]:
    with wrap_parse_errors(file):
        entries = {
            key: ManifestEntry(str(i.get("file_name") or i["filename"]), []) for key, i in contents["imgs"].items()
        }
        for shape in contents["anns"].values():
            text = ILLEGIBLE_TEXT if shape["utf8_string"] == "." else shape["utf8_string"]
            entries[str(shape["image_id"])].instances.append(parse_instance(shape["points"], text))
        yield from entries.values()


def _is_image_path(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def parse_captions(file: File) -> Iterator[ManifestEntry]:
    """Parse CSV or TSV rows of an image path and its words. Rows before the first image path are headers."""
    match = CAPTION_SEPARATOR_PATTERN.search(file.text)
    if not match:
        raise UserError(
            f"{file}: no row has an image path, then a tab, comma or semicolon, then words; see docs/data.md"
        )
    separator = match[1] or match[2]
    reader = csv.reader(io.StringIO(file.text), delimiter=separator, skipinitialspace=True)
    header: list[str] = []
    image_column = None
    try:
        for row in reader:
            cells, location = [cell.strip() for cell in row], f"{file}, line {reader.line_num}"
            if not any(cells):
                continue
            if image_column is None:
                image_column = next((i for i, cell in enumerate(cells) if _is_image_path(cell)), None)
                if image_column is None:
                    header = [cell.lower() for cell in cells]
                    continue
            if [cell.lower() for cell in cells] == header:  # repeated header of concatenated files
                continue
            has_image_path = image_column < len(cells) and _is_image_path(cells[image_column])
            require(has_image_path, f"{location}: no image path; correct the row")
            is_unclosed = any("\n" in c and CAPTION_SEPARATOR_PATTERN.search(c.split("\n", 1)[1]) for c in cells)
            require(not is_unclosed, f'{location}: a quote (") in an earlier row is never closed; close or double it')
            words = _extract_words(row, image_column, header, separator)
            yield ManifestEntry(cells[image_column], [Instance(np.zeros((0, 2)), word) for word in words])
    except csv.Error as error:
        raise UserError(f"{file}, line {reader.line_num}: {error}; correct the row") from error


def _extract_words(row: list[str], image_column: int, header: list[str], separator: str) -> list[str]:
    word_columns = [i for i, name in enumerate(header) if name in WORD_COLUMNS]
    if not word_columns:  # use the cells after the image path or, if there are none, those before it
        return " ".join(row[image_column + 1 :] or row[:image_column]).split()
    if word_columns[0] == len(header) - 1:  # the last column keeps an unquoted separator, as in 12,500
        return separator.join(row[word_columns[0] :]).rstrip(separator if len(row) > len(header) else "").split()
    return " ".join(row[word_columns[0] : word_columns[0] + 1]).split()
