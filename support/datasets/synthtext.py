"""Read SynthText's gt.mat through an index in the user's cache directory. The dataset directory is never modified."""

import hashlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from support.datasets.structures import Instance, PackedSamples, Sample
from support.errors import UserError, require
from support.fileio.files import atomic_write
from support.fileio.matfile import read_cell_arrays

INDEX_VERSION = 1


def read_synthtext(path: Path) -> PackedSamples:
    import torch.hub  # imported lazily, so that evaluating result files does not import torch

    stat = path.stat()  # modifying gt.mat changes the cache key
    cache_key = repr((INDEX_VERSION, str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    digest = hashlib.sha256(cache_key.encode()).hexdigest()[:16]
    index_path = Path(torch.hub.get_dir()) / "vlpt-std" / f"synthtext-{digest}.npz"
    try:
        with np.load(index_path, allow_pickle=False) as arrays:
            return PackedSamples(path.parent, {name: arrays[name] for name in PackedSamples.pack(path, []).arrays})
    except OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile:  # the index is missing or corrupt
        samples = PackedSamples.pack(path.parent, _parse_samples(path))
    with atomic_write(index_path) as stream:
        np.savez(stream, **samples.arrays)  # type: ignore[arg-type]
    return samples


def _parse_samples(path: Path) -> Iterator[Sample]:
    columns: dict[str, list[Any]] = {}
    with path.open("rb") as stream:
        for name, shape, cells in read_cell_arrays(stream, ("imnames", "wordBB", "txt"), path):
            progress = tqdm(cells, f"indexing {name}", max(shape), leave=False, disable=None)
            columns[name] = [_compact_cell(cell, name, path) for cell in progress]
    is_complete = len(columns) == 3 and len({len(column) for column in columns.values()}) == 1
    require(is_complete, f"{path} lacks imnames, wordBB and txt of equal length; download SynthText's gt.mat again")
    for name, boxes, text in zip(columns["imnames"], columns["wordBB"], columns["txt"]):
        quads, words = np.frombuffer(boxes, np.float32).reshape(-1, 4, 2), text.split()
        if len(quads) != len(words):  # unpaired words are still usable in pre-training, and boxes in fine-tuning
            instances = [Instance(quad) for quad in quads] + [Instance(np.zeros((0, 2)), word) for word in words]
        else:
            instances = list(map(Instance, quads, words))
        yield Sample(name, instances, apply_exif=False)


def _compact_cell(cell: np.ndarray | list[str], name: str, path: Path) -> bytes | str:
    """wordBB is (x/y, corner, word), with no third axis for one word. txt holds blocks of words, padded with spaces."""
    if isinstance(cell, list) and name != "wordBB":
        return " ".join(" ".join(cell).split()) if name == "txt" else "".join(cell)
    if isinstance(cell, np.ndarray) and not cell.size:
        return b"" if name == "wordBB" else ""
    if isinstance(cell, np.ndarray) and name == "wordBB" and cell.shape[:2] == (2, 4):
        return cell.astype(np.float32).tobytes(order="F")
    raise UserError(f"{path}: a cell of {name} has an invalid type or shape; download SynthText's gt.mat again")
