"""Batches as a pure function of (seed, step), made by worker processes.

No random state passes from one batch to the next. So a resumed run, or one with other workers or ranks, gets the
same samples with the same augmentation.
"""

import atexit
import math
import multiprocessing
import warnings
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from support.cli import print_line, release_freed_memory
from support.datasets.structures import REMOVED_SAMPLE, Sample, SampleSubset
from support.errors import UserError, require
from support.fileio.images import ImageDecodeError
from support.runtime.device import copy_to_device
from support.runtime.distributed import DistributedContext
from support.runtime.signals import block_stop_signals, init_worker, kill_workers

Batch = dict[str, Tensor]
Arrays = dict[str, np.ndarray]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, for RGB in 0..1
MAX_ATTEMPTS = 20  # unreadable images in a row before the batch is an error
TOO_MANY_UNREADABLE = "too many images cannot be read (named above); repair or remove them, and rerun"
SHARED_MEMORY_REMEDY = "enlarge /dev/shm (docker run --shm-size 16g), or use --workers 0"


def resize_image(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Bilinear, to (width, height), as uint8 (H, W, 3). torch's kernel is several times faster than Pillow's."""
    pixels = torch.from_numpy(np.array(image)).unsqueeze(0).permute(0, 3, 1, 2)
    return F.interpolate(pixels, (size[1], size[0]), mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()


def normalize_images(images: Tensor) -> Tensor:
    """RGB in 0..255, (B, 3, H, W) -> ImageNet's statistics, channels-last."""
    mean, std = (
        torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device="cpu")
        .mul(255)
        .to(images.device, non_blocking=True)[:, :, None, None]
    )
    return ((images - mean) / std).contiguous(memory_format=torch.channels_last)


def stack_examples(examples: list[Arrays]) -> Arrays:
    return {name: np.stack([example[name] for example in examples]) for name in examples[0]}


@lru_cache(maxsize=4)
def _get_epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(np.arange(count, dtype=np.int32))


@dataclass(eq=False)
class BatchDataset(Dataset):
    """This rank's share of each step's batch, as micro-batches. Shuffled epochs are concatenated.

    A worker makes one micro-batch at a time, so the loader's memory does not grow with `batch_size`.
    """

    samples: SampleSubset
    transform: Callable[[Sample, np.random.Generator], Arrays]
    batch_size: int  # over all ranks
    seed: int
    distributed: DistributedContext
    micro_batch_size: int | None = None  # None: the rank's whole share
    collate: Callable[[list[Arrays]], Arrays] = stack_examples
    unreadable: set[str] = field(default_factory=set)  # image names

    def __post_init__(self) -> None:
        size, world_size = self.batch_size, self.distributed.world_size
        require(size >= world_size, f"a batch of {size} is too small for {world_size} processes")
        # For each step. It is the same on all ranks, and none is empty.
        self.micro_batch_count = min(math.ceil(size / world_size / (self.micro_batch_size or size)), size // world_size)
        self.max_micro_batch_size = math.ceil(size / world_size / self.micro_batch_count)

    def _prepare_example(self, position: int, errors: dict[str, str]) -> Arrays:
        """Another image replaces an unreadable one, so that all ranks keep their batch size."""
        epoch, offset = divmod(position, len(self.samples))
        index = _get_epoch_order(len(self.samples), self.seed, epoch)[offset]
        rng = np.random.default_rng([self.seed, 1, position])
        for _ in range(MAX_ATTEMPTS):
            if (sample := self.samples[index]).name != REMOVED_SAMPLE.name:
                try:
                    return self.transform(sample, rng)
                except ImageDecodeError as error:  # `transform` opens the image before it draws from `rng`
                    errors[sample.name] = str(error)
            index = rng.integers(len(self.samples))
        raise UserError(TOO_MANY_UNREADABLE)

    def __getitem__(self, index: int) -> tuple[Batch | UserError, dict[str, str]]:
        """Micro-batch `index`, counted from step 0, and a message for each unreadable image, by name.

        A UserError is returned, since DataLoader would put a traceback into its message.
        """
        step, micro_batch_index = divmod(index, self.micro_batch_count)
        rank, world_size = self.distributed.rank, self.distributed.world_size
        rank_positions = np.arange(step * self.batch_size + rank, (step + 1) * self.batch_size, world_size)
        positions = np.array_split(rank_positions, self.micro_batch_count)[micro_batch_index].tolist()
        errors: dict[str, str] = {}
        try:
            arrays = self.collate([self._prepare_example(position, errors) for position in positions])
            batch = {name: torch.from_numpy(values) for name, values in arrays.items()}
            return _move_to_shared_memory(batch) if get_worker_info() else batch, errors
        except UserError as error:
            return error, errors

    def load(self, steps: range, workers: int) -> Generator[list[Batch]]:
        """Each step's micro-batches, on the device. Over 10 unreadable images, and over 1%, are an error."""
        indices = range(steps.start * self.micro_batch_count, steps.stop * self.micro_batch_count)
        micro_batches = []
        for batch, errors in _start_loader(self, indices, min(workers, len(indices))):
            for name in sorted(errors.keys() - self.unreadable):
                print_line(f"skipped {errors[name]}")
            self.unreadable.update(errors)
            if isinstance(batch, UserError):
                raise batch
            require(len(self.unreadable) <= max(10, len(self.samples) // 100), TOO_MANY_UNREADABLE)
            micro_batches.append(copy_to_device(batch, self.distributed.device))
            if len(micro_batches) == self.micro_batch_count:
                yield micro_batches
                micro_batches = []


def _move_to_shared_memory(batch: Batch) -> Batch:
    """A worker's queue would do this in a thread, where a failure drops the batch and so hangs the run."""
    try:
        return {name: values.share_memory_() for name, values in batch.items()}
    except RuntimeError as error:
        raise UserError(f"the loader's workers are out of shared memory; {SHARED_MEMORY_REMEDY}") from error


def _start_loader(dataset: BatchDataset, indices: range, workers: int) -> Iterator:
    """The workers exit when the returned iterator is released."""
    multiprocessing.set_forkserver_preload(["__main__", "torchvision", __name__])  # or each worker imports them
    if workers:
        dataset.samples.share_memory()
        release_freed_memory()  # the private copy
    with block_stop_signals(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than CPUs, as --workers asks
        loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=indices,
            num_workers=workers,
            prefetch_factor=1 if workers else None,
            pin_memory=dataset.distributed.device.type == "cuda",
            worker_init_fn=init_worker,
        )
        try:
            return iter(loader)
        except OSError as error:  # the queues' semaphores are in /dev/shm too
            raise UserError(f"cannot start the loader's workers ({error}); {SHARED_MEMORY_REMEDY}") from error
        finally:
            atexit.unregister(kill_workers)
            atexit.register(kill_workers)  # after multiprocessing's own handler, so that it runs before it
