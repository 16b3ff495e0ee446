"""One pre-training gradient, with dropout off and BatchNorm frozen. As a script: the same under torchrun."""

import itertools
import sys
from pathlib import Path

import torch
from helpers import SMALL_MODEL, VOCABULARY

from data import ImageTextTransform, WordPiece, collate_pairs
from model import VLPT
from pretrain import GradientCache, Settings
from support.datasets.discovery import get_training_samples, read_dataset
from support.runtime.dataloader import BatchDataset
from support.runtime.distributed import init_distributed

ALL_LOSSES = ("itc", "wip", "mlm")
LOSS_SUBSETS = [subset for count in (1, 2, 3) for subset in itertools.combinations(ALL_LOSSES, count)]
# losses, batch size, micro-batch size. A batch of 5 gives the two ranks unequal shares.
DISTRIBUTED_CASES = [((name,), 5, 2) for name in ALL_LOSSES] + [(ALL_LOSSES, 5, 2), (ALL_LOSSES, 4, 100)]
DISABLED_SCALER = torch.GradScaler("cpu", enabled=False)


def prepare_first_step(data_directory, distributed, **overrides):
    """A GradientCache in eval mode, and this rank's micro-batches for step 0."""
    settings = Settings(**SMALL_MODEL | {"dropout": 0.0} | overrides)
    torch.manual_seed(0)
    objective = GradientCache(VLPT(settings, len(VOCABULARY)), settings, distributed, torch.float32).eval()
    transform = ImageTextTransform(WordPiece(VOCABULARY), image_size=64, text_length=6, mask_rate=0.5, rotation=20)
    samples = get_training_samples([read_dataset(data_directory)])
    options = distributed, settings.micro_batch_size, collate_pairs
    (micro_batches,) = BatchDataset(samples, transform, settings.batch_size, 0, *options).load(range(1), workers=0)
    return objective, micro_batches


def copy_gradients(module):
    """The first 20,000 values of each parameter's gradient, by name."""
    return {name: p.grad.flatten()[:20_000].clone() for name, p in module.named_parameters() if p.grad is not None}


def compute_first_gradients(data_directory, distributed, losses, batch_size, micro_batch_size):
    """GradientCache's gradients and losses for step 0, by name."""
    objective, micro_batches = prepare_first_step(
        data_directory, distributed, losses=losses, batch_size=batch_size, micro_batch_size=micro_batch_size
    )
    ddp = distributed.wrap_ddp(objective, find_unused_parameters=len(losses) < 3)
    rank_losses = objective.compute_gradients(ddp, micro_batches, DISABLED_SCALER, 0)
    mean_losses = {name: distributed.all_reduce_sum(x) / distributed.world_size for name, x in rank_losses.items()}
    return copy_gradients(objective) | mean_losses


if __name__ == "__main__":
    with init_distributed("cpu") as distributed:
        results = [compute_first_gradients(Path(sys.argv[2]), distributed, *case) for case in DISTRIBUTED_CASES]
        torch.save(results, Path(sys.argv[4]) / f"{distributed.rank}.pt")
