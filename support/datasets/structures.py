"""Labelled images: `Sample` holds one, and `PackedSamples` stores any number in a few flat arrays.

A list of 858,750 Python objects would be copied into every loader worker. Arrays can be shared with them.
"""

import itertools
import json
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.sharedctypes import RawArray
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

ILLEGIBLE_TEXT = "###"


class Instance(NamedTuple):
    polygon: np.ndarray  # (n, 2) of x, y; n is 0 if only the text is labelled
    text: str = ""
    dont_care: bool = False  # ignored in evaluation: neither a true positive, a false positive nor a false negative


@dataclass
class Sample:
    name: str  # the image path, relative to `root`
    instances: list[Instance]
    apply_exif: bool = True  # True if the coordinates refer to the EXIF-oriented image, False if to raw pixels
    root: Path = field(default_factory=Path)

    @property
    def image(self) -> Path:
        return self.root / self.name

    @property
    def words(self) -> list[str]:
        return [word for i in self.instances if not i.dont_care and i.text != ILLEGIBLE_TEXT for word in i.text.split()]


REMOVED_SAMPLE = Sample("", [])  # in a resumed run, the placeholder for an unreadable image that the user has removed


class SharedArrays(dict[str, np.ndarray]):
    """Named arrays in shared memory. A worker receives their file descriptors when it starts, not copies."""

    def __init__(self, buffers: dict[str, tuple[tuple[int, ...], np.dtype, Any]]) -> None:
        super().__init__({name: np.ndarray(*shape_dtype_buffer) for name, shape_dtype_buffer in buffers.items()})
        self.buffers = buffers

    def __reduce__(self) -> tuple[type, tuple]:
        return SharedArrays, (self.buffers,)


def share_arrays(arrays: dict[str, np.ndarray]) -> SharedArrays:
    if isinstance(arrays, SharedArrays):
        return arrays
    shared = SharedArrays({name: (v.shape, v.dtype, RawArray("B", v.nbytes)) for name, v in arrays.items()})
    for name, values in arrays.items():
        shared[name][...] = values
    return shared


@dataclass
class PackedSamples:
    """The samples of one split of one dataset."""

    root: Path
    arrays: dict[str, np.ndarray]

    @classmethod
    def pack(cls, root: Path, samples: Iterable[Sample]) -> Self:
        strings, points, dont_care = bytearray(), bytearray(), bytearray()
        string_ends, instance_ends, point_ends = array("q", [0]), array("q", [0]), array("q", [0])
        for sample in samples:
            strings += json.dumps([sample.name, sample.apply_exif, *(i.text for i in sample.instances)]).encode()
            for instance in sample.instances:
                points += instance.polygon.astype(np.float32, copy=False).tobytes()
                point_ends.append(len(points) // 8)
                dont_care.append(instance.dont_care)
            string_ends.append(len(strings))
            instance_ends.append(len(dont_care))
        arrays: dict[str, np.ndarray] = {
            "strings": np.frombuffer(strings, np.uint8),
            "points": np.frombuffer(points, np.float32).reshape(-1, 2),
            "dont_care": np.frombuffer(dont_care, np.bool_),
            "string_ends": np.array(string_ends),
            "instance_ends": np.array(instance_ends),
            "point_ends": np.array(point_ends),
        }
        return cls(root, arrays)

    def __len__(self) -> int:
        return len(self.arrays["string_ends"]) - 1

    def __getitem__(self, index: int) -> Sample:
        arrays = self.arrays
        string_start, string_end = arrays["string_ends"][index], arrays["string_ends"][index + 1]
        name, apply_exif, *texts = json.loads(arrays["strings"][string_start:string_end].tobytes())
        first, last = arrays["instance_ends"][index : index + 2].tolist()
        point_ends = arrays["point_ends"][first : last + 1].tolist()
        polygons = [arrays["points"][start:end].astype(float) for start, end in zip(point_ends, point_ends[1:])]
        instances = list(map(Instance, polygons, texts, arrays["dont_care"][first:last].tolist()))
        return Sample(name, instances, apply_exif, self.root)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def compute_checksums(self) -> dict[str, int]:
        """Map each image name to the CRC-32 of its labels, in sample order. For speed, no `Sample` is constructed."""
        arrays, decoder, checksums = self.arrays, json.JSONDecoder(), {}
        strings, points, dont_care = (
            arrays[name].ravel().view(np.uint8).data for name in ("strings", "points", "dont_care")
        )
        point_byte_ends = 8 * arrays["point_ends"][arrays["instance_ends"]]
        offsets = zip(arrays["string_ends"].tolist(), arrays["instance_ends"].tolist(), point_byte_ends.tolist())
        for (string_start, first, point_start), (string_end, last, point_end) in itertools.pairwise(offsets):
            text = strings[string_start:string_end]
            checksum = zlib.crc32(points[point_start:point_end], zlib.crc32(dont_care[first:last], zlib.crc32(text)))
            checksums[decoder.raw_decode(str(text, "ascii"), 1)[0]] = checksum
        return checksums

    def describe(self) -> str:
        dont_care = self.arrays["dont_care"]
        return f"{len(self):,} images, {len(dont_care):,} instances ({dont_care.sum():,} don't care)"


class SampleSubset:
    """A subset, by index, of the concatenation of several datasets."""

    def __init__(self, parts: Sequence[PackedSamples], indices: np.ndarray | None = None) -> None:
        self.parts, self.starts = parts, np.cumsum([0, *map(len, parts)])
        self.arrays = {"indices": np.arange(self.starts[-1]) if indices is None else indices}

    @property
    def indices(self) -> np.ndarray:
        return self.arrays["indices"]

    def share_memory(self) -> None:
        self.arrays = share_arrays(self.arrays)
        for part in self.parts:
            part.arrays = share_arrays(part.arrays)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Sample:
        part_index = int(np.searchsorted(self.starts, self.indices[index], side="right")) - 1
        return self.parts[part_index][self.indices[index] - self.starts[part_index]]

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def split(self, count: int) -> tuple[SampleSubset, SampleSubset]:
        """Return (`count` evenly spaced samples, the remainder). No seed is used, so every run gets the same split."""
        count = min(count, len(self))
        positions = np.arange(count) * len(self) // max(count, 1)
        selected, remainder = self.indices[positions], np.delete(self.indices, positions)
        return SampleSubset(self.parts, selected), SampleSubset(self.parts, remainder)

    def compute_fingerprint(self) -> int:
        """Return a CRC-32 of the indices, names and labels. It does not depend on the dataset's root directory."""
        checksum = 0
        for values in (self.indices, *(values for part in self.parts for values in part.arrays.values())):
            checksum = zlib.crc32(values.ravel().data, checksum)
        return checksum
