"""Parsers for the label formats with one file per image. docs/data.md has an example of each."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from xml.etree import ElementTree

import numpy as np

from support.datasets.structures import ILLEGIBLE_TEXT, Instance
from support.errors import UserError, require
from support.fileio.files import File
from support.fileio.matfile import read_cell_arrays
from support.geometry.polygons import make_rectangle

MAX_VERTICES, MAX_COORDINATE = 2000, 1e7
MLT_SCRIPTS = {"Arabic", "Latin", "Chinese", "Japanese", "Korean", "Bangla", "Hindi", "Symbols", "Mixed", "None"}
PARSE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    csv.Error,
    RecursionError,
    SyntaxError,
)
Row = tuple[int, list[str], list[float]]  # line number, comma-separated fields, the leading numeric fields as floats


@contextmanager
def wrap_parse_errors(file: File, line: int | None = None) -> Iterator[None]:
    """Convert any of PARSE_ERRORS into a UserError that names the file and line."""
    try:
        yield
    except PARSE_ERRORS as error:
        line = line or getattr(error, "lineno", None)
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise UserError(f"{file}{f', line {line}' if line else ''}: {reason}; correct or remove that label") from error


def parse_polygon(coordinates: Any) -> np.ndarray:
    points = np.array(coordinates, float)
    if points.size % 2 or points.shape[1:] not in ((), (2,)):
        raise ValueError("the coordinates are not x,y pairs")
    if points.size > 2 * MAX_VERTICES:
        raise ValueError(f"a polygon has more than {MAX_VERTICES} vertices")
    if not all([abs(value) <= MAX_COORDINATE for value in points.ravel().tolist()]):  # NaN fails this too
        raise ValueError(f"a coordinate is NaN, infinite or greater than {MAX_COORDINATE:,.0f} in magnitude")
    return points.reshape(-1, 2)


def parse_instance(coordinates: Any, text: object, dont_care: bool = False) -> Instance:
    return Instance(parse_polygon(coordinates), "" if text is None else str(text), dont_care or text == ILLEGIBLE_TEXT)


# ---------------------------------------------------------------- lines of comma-separated numbers


def read_comma_rows(file: File) -> list[Row]:
    require(len(file.text) <= 2**22, f"{file} exceeds 4 MiB, the limit for one image's polygons; check the file")
    rows = []
    for line_number, line in file.read_lines():
        fields, values = line.split(","), []
        try:
            for field in fields:
                values.append(float(field))
        except ValueError:
            pass
        if line.strip(", "):  # skip empty spreadsheet rows
            rows.append((line_number, fields, values))
    return rows


def _count_coordinates(row: Row) -> int:
    """Count the coordinate fields of a variable-vertex line. The last field is text, even if it is numeric."""
    _, fields, values = row
    return min(len(values), len(fields) - 1) // 2 * 2


def _has_more_vertices(row: Row) -> bool:
    """Whether the fields after the eighth are further vertices rather than text such as `36,000,000` or `1,2,GO`."""
    _, fields, values = row
    count = _count_coordinates(row)
    if count < 10 or any(re.match(r"\s*0\d", field) for field in fields[8:count]):
        return False
    if count == 10 and len(fields) == 11 and re.match(r"\d{3}\b", fields[10]):  # thousands separators
        return False
    xs, ys = values[0:8:2], values[1:8:2]
    max_distance = 3 * max(max(xs) - min(xs), max(ys) - min(ys))
    return math.dist(values[6:8], values[8:10]) <= max_distance and min(values[8:10]) >= 0.1 * min(*xs, *ys)


def infer_comma_format(rows: Sequence[Row]) -> str:
    """Infer the comma-separated format from all rows of a dataset, because a single row can be ambiguous."""
    if not rows:
        return "quads"
    if all(len(v) == len(f) == 32 for _, f, v in rows) and all(min(v[4:]) < (v[2] - v[0]) / 4 for _, _, v in rows[:9]):
        return "ctw offsets"
    if all(len(v) == 28 < len(f) and f[28].lstrip().startswith("####") for _, f, v in rows):
        return "ctw absolute"
    if all(len(f) > 9 and f[8].strip() in MLT_SCRIPTS for _, f, _ in rows):
        return "mlt"
    if all(len(f) % 2 and f[-1].strip() in ("0", "1") and len(v) == len(f) for _, f, v in rows):
        return "flags"
    if not any(_has_more_vertices(row) for row in rows if len(row[2]) >= 10):
        return "quads"
    return "vertices only" if all(len(v) == len(f) and len(f) % 2 == 0 for _, f, v in rows) else "polygons"


def _parse_leading_polygon(file: File, line: int, values: list[float], count: int) -> np.ndarray:
    if len(values) >= count <= 2 * MAX_VERTICES and math.hypot(*values) <= MAX_COORDINATE:  # fast path for valid input
        return np.array(values[:count]).reshape(-1, 2)
    with wrap_parse_errors(file, line):
        if len(values) < count:
            raise ValueError(f"expected {count} comma-separated coordinates")
        return parse_polygon(values[:count])


def parse_comma_rows(file: File, rows: Sequence[Row], label_format: str) -> list[Instance]:
    instances, fixed_count = [], {"quads": 8, "mlt": 8, "ctw offsets": 32, "ctw absolute": 28}.get(label_format)
    for row in rows:
        line, fields, values = row
        has_no_text = label_format == "vertices only" or len(values) == len(fields) == 8
        count = fixed_count or (len(fields) if has_no_text else max(_count_coordinates(row), 2))
        points = _parse_leading_polygon(file, line, values, count)
        text = ",".join(fields[count + (label_format == "mlt") :]).strip()
        if label_format == "ctw offsets":
            points = points[2:] + points[0]
        elif label_format == "ctw absolute":
            text = text.removeprefix("####")
        elif label_format == "flags":
            text = ILLEGIBLE_TEXT if text == "1" else ""
        instances.append(Instance(points, text, text == ILLEGIBLE_TEXT))
    return instances


def parse_results(file: File) -> list[np.ndarray]:
    """Parse a detector's output: x,y pairs and an optional confidence, which none of our protocols uses."""
    polygons = []
    for line, fields, values in read_comma_rows(file):
        is_complete = len(values) >= max(2, len(fields) - 1) and len(values) != 7  # 7 values: a truncated quad
        count = len(values) // 2 * 2 if is_complete else max(8, len(fields))
        polygons.append(_parse_leading_polygon(file, line, values, count))
    return polygons


# ---------------------------------------------------------------- the other formats


def parse_td500(file: File) -> list[Instance]:
    """index, difficult, x, y, w, h, theta: a rectangle rotated about its centre. HUST-TR400 adds the text."""
    instances = []
    for line_number, line in file.read_lines():
        with wrap_parse_errors(file, line_number):
            fields = line.split(maxsplit=7)
            _, difficult, x, y, w, h, theta = map(float, fields[:7])
            corner, size, _ = parse_polygon([x, y, w, h, theta, 0])  # validates the values
            corners = make_rectangle(corner + size / 2, size, theta)
            instances.append(parse_instance(corners, "".join(fields[7:]), difficult == 1))
    return instances


def _parse_total_text(xs: Any, ys: Any, text: str, orientation: str) -> Instance:
    """The evaluation scripts treat orientation `#` as don't care. Text `#` is evaluated, but not trained on."""
    if len(xs) != len(ys):
        raise ValueError("x and y differ in length")
    return Instance(
        parse_polygon(np.stack([xs, ys], axis=1)), ILLEGIBLE_TEXT if text == "#" else text, orientation == "#"
    )


def parse_total_text_mat(file: File) -> list[Instance]:
    """Parse a cell array with one row per word: `x:`, the x values, `y:`, the y values, text, orientation."""
    for _, shape, cells in read_cell_arrays(io.BytesIO(file.read()), ("polygt", "gt"), file, max_bytes=2**24):
        table = list(cells)
        with wrap_parse_errors(file):
            rows = [table[row :: shape[0]] for row in range(shape[0] if table else 0)]
            words = [["".join(cell) if isinstance(cell, list) else "" for cell in (r[4], r[5])] for r in rows]
            return [_parse_total_text(np.ravel(r[1]), np.ravel(r[3]), *strings) for r, strings in zip(rows, words)]
    raise UserError(f"{file} has no variable polygt; use Total-Text's polygon labels")


def parse_total_text_txt(file: File) -> list[Instance]:
    """Parse records like `x: [[1 2 3]], y: [[4 5 6]], ornt: [u'c'], transcriptions: [u'A']`, possibly multiline."""
    pattern = r"x: *\[\[([^\]]*)\]\],\s*y: *\[\[([^\]]*)\]\],\s*ornt: *\[([^\]]*)\],\s*transcriptions: *\[(.*)\]\s*"
    instances, line = [], 1
    for record in re.split(r"(?m)^(?= *x:)", file.text):
        if record.strip():
            with wrap_parse_errors(file, line):
                if not (match := re.fullmatch(pattern, record.strip(), re.DOTALL)):
                    raise ValueError("expected x: [[...]], y: [[...]], ornt: [...], transcriptions: [...]")
                xs, ys = ([float(v) for v in values.replace(",", " ").split()] for values in match.group(1, 2))
                text, orientation = (quoted.strip().removeprefix("u")[1:-1] for quoted in match.group(4, 3))
                instances.append(_parse_total_text(xs, ys, text, orientation))
        line += record.count("\n")
    return instances


def parse_ctw_xml(file: File) -> list[Instance]:
    require("<!ENTITY" not in file.text, f"{file} defines XML entities, which labels never need; remove them")
    with wrap_parse_errors(file):
        root = ElementTree.fromstring(file.text)
        if root.find(".//image") is None:
            raise ValueError("expected CTW1500's XML, with an <image> element")
        return [
            parse_instance(box.findtext("segs", "?").split(","), box.findtext("label", "").strip())
            for box in root.iter("box")
        ]


def load_json(file: File) -> Any:
    with wrap_parse_errors(file):
        return json.loads(file.text)


def parse_labelme(file: File, contents: Any) -> list[Instance]:
    instances = []
    with wrap_parse_errors(file):
        for shape in contents["shapes"]:
            points, shape_type = parse_polygon(shape["points"]), shape.get("shape_type") or "polygon"
            if shape_type not in ("polygon", "rectangle", "oriented_rectangle", "rotation"):
                raise ValueError(f"the shape {shape['label']!r} is a {shape_type}, not a polygon or a rectangle")
            if shape_type == "rectangle" and len(points) == 2:
                (left, top), (right, bottom) = points.min(axis=0), points.max(axis=0)
                points = parse_polygon([left, top, right, top, right, bottom, left, bottom])
            instances.append(parse_instance(points, shape["label"], bool(shape.get("difficult"))))
    return instances
