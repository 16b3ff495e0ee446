"""Read the cell arrays of a MATLAB version 5 file, one cell at a time, so SynthText's gt.mat needs little memory.

After a 128-byte header, a file is a sequence of elements: a type, a size, and data padded to 8 bytes. A variable is a
matrix element, optionally zlib-compressed, which holds elements for its class, shape, name and contents.
"""

import io
import math
import struct
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from support.errors import UserError

MATRIX, COMPRESSED = 14, 15  # element types
CELL, CHAR, NUMERIC = 1, 4, range(6, 16)  # matrix classes
DTYPES = {1: "i1", 2: "u1", 3: "<i2", 4: "<u2", 5: "<i4", 6: "<u4", 7: "<f4", 9: "<f8", 12: "<i8", 13: "<u8"}
ENCODINGS = {1: "latin-1", 2: "latin-1", 4: "utf-16-le", 16: "utf-8", 17: "utf-16-le", 18: "utf-32-le"}
MAX_CELL_BYTES, MAX_CELLS = 2**20, 10**7

Cell = np.ndarray | list[str]  # numbers, or the rows of a character matrix


class _ZlibReader(io.RawIOBase):
    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.decompressor = stream, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data and not self.decompressor.eof:
            compressed = self.decompressor.unconsumed_tail or self.stream.read(2**16)
            data = self.decompressor.decompress(compressed, len(buffer))
            if not compressed:
                break
        buffer[: len(data)] = data
        return len(data)


def _read_element(stream: IO[bytes]) -> tuple[int, bytes]:
    tag = stream.read(8)
    element_type, size = struct.unpack("<II", tag)
    if element_type >> 16:  # small data element: size, type and up to 4 bytes of data share the tag
        return element_type & 0xFFFF, tag[4 : 4 + (element_type >> 16)]
    if size > MAX_CELL_BYTES:
        raise ValueError("a cell exceeds the 1 MiB limit")
    data = stream.read(size + -size % 8)
    if len(data) < size:
        raise ValueError("unexpected end of file")
    return element_type, data[:size]


def _read_matrix_header(stream: IO[bytes]) -> tuple[int, tuple[int, ...], str]:
    flags, dimensions, name = _read_element(stream)[1], _read_element(stream)[1], _read_element(stream)[1]
    return flags[0], struct.unpack(f"<{len(dimensions) // 4}I", dimensions), name.decode("latin-1")


def _parse_cell(data: bytes) -> Cell:
    if not data:
        return np.zeros((0, 0))
    stream = io.BytesIO(data)
    matrix_class, shape, _ = _read_matrix_header(stream)
    if matrix_class != CHAR and matrix_class not in NUMERIC:
        raise ValueError("a cell is neither a numeric nor a character matrix")
    element_type, data = _read_element(stream)
    if matrix_class == CHAR:  # column-major order
        text = data.decode(ENCODINGS[element_type])
        return [text[row :: shape[0]] for row in range(min(shape[0], len(text)))]
    return np.frombuffer(data, DTYPES[element_type]).reshape(shape, order="F")


@contextmanager
def _wrap_mat_errors(source: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, IndexError, struct.error, zlib.error) as error:
        raise UserError(
            f"{source}: cannot read this MAT file ({error}); download it again, or save it with -v7"
        ) from error


def _read_cells(stream: IO[bytes], count: int, source: object) -> Iterator[Cell]:
    with _wrap_mat_errors(source):
        for _ in range(count):
            yield _parse_cell(_read_element(stream)[1])


def read_cell_arrays(
    stream: IO[bytes], names: Collection[str], source: object, max_bytes: int = 2**32
) -> Iterator[tuple[str, tuple[int, ...], Iterator[Cell]]]:
    """Yield (name, shape, column-major cells) for each variable in `names`. Exhaust the cells before advancing."""
    with _wrap_mat_errors(source):
        if stream.read(128)[124:] != b"\x00\x01IM":
            raise ValueError("expected the little-endian version 5 format")
        while tag := stream.read(8):
            element_type, size = struct.unpack("<II", tag)
            end_offset, body = stream.tell() + size, stream
            if element_type == COMPRESSED:
                body = io.BufferedReader(_ZlibReader(stream), 2**16)
                element_type, size = struct.unpack("<II", body.read(8))
            if element_type != MATRIX:
                raise ValueError(f"expected a matrix element, got type {element_type}")
            matrix_class, shape, name = _read_matrix_header(body)
            if name in names:
                if size > max_bytes or 8 * math.prod(shape) > size or (matrix_class != CELL and math.prod(shape)):
                    raise ValueError(f"{name} is not a cell array of at most {max_bytes:,} bytes")
                if math.prod(shape) > MAX_CELLS:
                    raise ValueError(f"{name} has more than {MAX_CELLS:,} cells")
                yield name, shape, _read_cells(body, math.prod(shape), source)
            stream.seek(end_offset)
