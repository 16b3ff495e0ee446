"""Which annotations a detector can learn from, and the check of them that precedes fine-tuning."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from support.datasets.structures import ILLEGIBLE_TEXT, Sample, SampleSubset
from support.errors import require
from support.fileio.images import ImageDecodeError, read_image_size
from support.geometry.polygons import compute_area, compute_convex_hull, is_simple_polygon

CHECKED_IMAGE_COUNT = 2000


def partition_annotations(sample: Sample) -> tuple[list[np.ndarray], list[np.ndarray], int]:
    """The polygons to learn, those to ignore, and how many of the latter are self-intersecting or degenerate."""
    words, ignored, invalid_count = [], [], 0
    for polygon, text, dont_care in sample.instances:
        if not polygon.size or not np.isfinite(polygon).all():
            continue
        if dont_care or text == ILLEGIBLE_TEXT:
            ignored.append(polygon)
        elif compute_area(polygon) > 1 and is_simple_polygon(polygon):
            words.append(polygon)
        else:
            ignored.append(compute_convex_hull(polygon))
            invalid_count += 1
    return words, ignored, invalid_count


def sample_image_sizes(samples: SampleSubset) -> list[tuple[Sample, tuple[int, int]]]:
    """Up to 50 of the samples, each with its image's size. Unreadable images are reported later, by the loader."""
    sizes = []
    for sample in samples.split(50)[0]:
        with suppress(ImageDecodeError):
            sizes.append((sample, read_image_size(sample.image, sample.apply_exif)))
    require(sizes, f"no image can be read, {samples[0].image} among them; download the dataset again")
    return sizes


def check_annotations(
    samples: SampleSubset, compute_scale: Callable[[tuple[int, int]], float]
) -> tuple[str, list[np.ndarray]]:
    """Refuse a set without a usable box. Return a summary, and some images' words scaled by `compute_scale(size)`."""
    counts, checked = Counter[str](), samples.split(CHECKED_IMAGE_COUNT)[0]
    for words, ignored, invalid_count in map(partition_annotations, checked):
        counts.update(used=len(words), ignored=len(ignored), invalid=invalid_count)
    require(counts["used"], "there is no box to learn from: every annotation is don't care, invalid, or text only")
    summary = "{used:,} instances used, {ignored:,} ignored ({invalid:,} of them invalid)".format(**counts)
    summary += f" in {len(checked):,} sampled images" if len(checked) < len(samples) else ""
    sizes = sample_image_sizes(samples)
    return summary, [word * compute_scale(size) for sample, size in sizes for word in partition_annotations(sample)[0]]
