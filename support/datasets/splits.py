"""The division of a dataset's training images into those to train on and those held out for validation."""

from support.datasets.structures import SampleSubset
from support.errors import require


def split_train_validation(
    samples: SampleSubset, held_out_count: int, max_train_count: int | None = None
) -> tuple[SampleSubset, SampleSubset]:
    """(training samples, held-out samples). The split depends on no seed, so every script can reproduce it."""
    held_out, train = samples.split(held_out_count)
    require(
        len(train), f"no image is left to train on after holding out {len(held_out)}; add images or lower --held-out"
    )
    return train.split(max_train_count or len(train))[0], held_out
