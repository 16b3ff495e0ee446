"""The processes of one job: one when run with python, several under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from support.cli import print_line
from support.errors import UserError
from support.runtime.device import select_device


class _AllGather(torch.autograd.Function):
    """Every rank's (n, ...) as (n, ranks, ...). Each rank gets back the sum of all ranks' gradients for its rows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x)
        return torch.stack(parts, dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)
        return gradient[:, dist.get_rank()]


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    is_distributed: bool = False  # under torchrun, even with one process

    def print_rank_zero(self, message: str) -> None:
        if self.rank == 0:
            print_line(message)

    def all_gather(self, x: Tensor, row_count: int) -> Tensor:
        """A global batch of `row_count` rows, with gradient. Rank r holds rows r, r + world_size, and so on."""
        if not self.is_distributed:
            return x
        padding = x.new_zeros(-(-row_count // self.world_size) - len(x), *x.shape[1:])
        return _AllGather.apply(torch.cat([x, padding])).flatten(0, 1)[:row_count]

    def all_gather_objects[T](self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.is_distributed:
            dist.all_gather_object(values, value)
        return values

    def all_reduce_sum(self, x: Tensor) -> Tensor:
        """The sum over ranks, on the device."""
        x = x.detach().to(self.device, copy=True, non_blocking=True)
        if self.is_distributed:
            dist.all_reduce(x)
        return x

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Give every rank the BatchNorm statistics of rank 0, which are the ones that are saved."""
        if self.is_distributed:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)

    def wrap_ddp(self, module: nn.Module, find_unused_parameters: bool = False) -> nn.Module:
        if not self.is_distributed:
            return module
        return DistributedDataParallel(module, find_unused_parameters=find_unused_parameters)

    def wait_at_barrier(self) -> None:
        if self.is_distributed:
            dist.barrier(device_ids=[self.device.index] if self.device.type == "cuda" else None)

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Rank 0 downloads and indexes first, then one rank on each other machine, then the rest, from the caches."""
        phase = 0 if self.rank == 0 else 1 if os.environ.get("LOCAL_RANK") == "0" else 2
        for _ in range(phase):
            self.wait_at_barrier()
        yield
        for _ in range(2 - phase):
            self.wait_at_barrier()


@contextmanager
def init_distributed(device_name: str) -> Iterator[DistributedContext]:
    device = select_device(device_name)
    if "RANK" not in os.environ:
        yield DistributedContext(device)
        return
    # The others wait while one process downloads or indexes, which can exceed NCCL's default of 10 minutes.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(minutes=30))
    try:
        yield DistributedContext(device, dist.get_rank(), dist.get_world_size(), is_distributed=True)
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
            raise UserError(f"lost contact with another process of this job ({str(error)[:200]!r})") from error
        raise
    dist.destroy_process_group()  # not after an error, when it could block on ranks that have exited
