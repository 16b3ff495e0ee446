"""Inputs that benchmarks and tests share: a detector's ideal maps, and a gt.mat of any size."""

import struct
import zlib

import numpy as np

from detection import CropAnnotations
from support.datasets.statistics import partition_annotations


def generate_ideal_maps(detector, settings, sample, size):
    """The maps of a zero-error network for an image of `size`, and the network's input size."""
    width, height = detector.compute_input_size(size, settings)
    words = [word * (width / size[0], height / size[1]) for word in partition_annotations(sample)[0]]
    targets = detector.generate_targets(CropAnnotations(words, [], np.ones((height, width), bool)), settings)
    if detector.name == "db":
        maps = targets["text"][None]
    elif detector.name == "east":
        maps = np.concatenate([targets["text"][None], targets["distances"].clip(0, 512), targets["angle"][None]])
    else:
        maps = targets["levels"] > np.arange(7)[:, None, None]
    return maps.astype(np.float32), (width, height)


def _pack_element(data_type, data):
    return struct.pack("<II", data_type, len(data)) + data + bytes(-len(data) % 8)


def _pack_header(matrix_class, shape, name=b""):
    shape = struct.pack(f"<{len(shape)}i", *shape)
    return _pack_element(6, struct.pack("<II", matrix_class, 0)) + _pack_element(5, shape) + _pack_element(1, name)


def _pack_cell(value):
    if isinstance(value, np.ndarray):
        data = value.astype("<f4").tobytes(order="F")
        return _pack_element(14, _pack_header(7, value.shape) + _pack_element(7, data))
    rows = [row.ljust(max(map(len, value))) for row in value]
    text = "".join(map("".join, zip(*rows))).encode("utf-16-le")
    return _pack_element(14, _pack_header(4, (len(rows), len(rows[0]))) + _pack_element(4, text))


def write_synthtext(path, count, seed=0):
    """A compressed gt.mat like SynthText's: 1 to 16 words an image, and a box for each character too."""
    rng = np.random.default_rng(seed)
    captions = [["".join(rng.choice(list("abcdefghij"), 5)) for _ in range(rng.integers(1, 17))] for _ in range(500)]
    variables = {
        b"charBB": [rng.integers(600, size=(2, 4, 5 * len(caption))) for caption in captions],
        b"wordBB": [rng.uniform(0, 600, (2, 4, len(caption))).squeeze() for caption in captions],
        b"imnames": None,
        b"txt": [["\n".join(caption[i : i + 3]) for i in range(0, len(caption), 3)] for caption in captions],
    }
    with open(path, "wb") as file:
        file.write(b"MATLAB 5.0 MAT-file".ljust(124) + b"\x00\x01IM")
        for name, values in variables.items():
            packed = values and list(map(_pack_cell, values))
            cells = [packed[i % 500] if packed else _pack_cell([f"{i % 200 + 1}/scene_{i}.jpg"]) for i in range(count)]
            header, compressor = _pack_header(1, (1, count), name), zlib.compressobj(1)
            parts = [compressor.compress(struct.pack("<II", 14, len(header) + sum(map(len, cells))) + header)]
            parts += [*map(compressor.compress, cells), compressor.flush()]
            file.writelines([struct.pack("<II", 15, sum(map(len, parts))), *parts])
