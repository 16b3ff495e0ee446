"""The device of one process: which one, in which precision, with how much memory and how many loader workers."""

import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

from support.cli import get_cpu_count, print_line
from support.errors import UserError, require
from support.settings import RunSettings

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
MAX_WORKERS = 12


def _find_nvidia_gpu() -> str:
    """The first GPU that the driver lists; "" if there is none, or if CUDA_VISIBLE_DEVICES hides them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return ""
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return listing.split(" (UUID")[0].strip() if listing.startswith("GPU") else ""


def _diagnose_cuda(index: int) -> str:
    """Why torch cannot run a kernel on that GPU; "" if it can. `is_available` is true even for a build without one."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=f"cuda:{index}").sum().item()
    except (RuntimeError, AssertionError) as error:  # a CPU-only build raises AssertionError
        return str(error).splitlines()[0][:200]
    return ""


def select_device(name: str) -> torch.device:
    """`auto` is a GPU if torch can use one. A GPU that it cannot use is reported, and ends a job of several ranks."""
    has_gpu = name == "auto" and (torch.cuda.device_count() or _find_nvidia_gpu())
    try:
        device = torch.device(("cuda" if has_gpu else "cpu") if name == "auto" else name)
    except RuntimeError as error:
        raise UserError(f"--device {name} is not a device; use auto, cpu, cuda or cuda:N") from error
    require(device.type in ("cpu", "cuda"), f"--device {name} is not supported; use auto, cpu, cuda or cuda:N")
    if device.type == "cpu":
        return device
    index, count = int(os.environ.get("LOCAL_RANK", device.index or 0)), torch.cuda.device_count()
    out_of_range = f"CUDA device index {index} is out of range (device count {count})"
    require(index < count or not count, f"{out_of_range}; lower --nproc_per_node, or use --device cpu")
    if cause := _diagnose_cuda(index):
        message = f"torch {torch.__version__} cannot use {_find_nvidia_gpu() or 'a GPU'} ({cause}); "
        message += "docs/training.md lists the torch build for each GPU and driver"
        require(name == "auto" and "RANK" not in os.environ, f"{message}. To run without it, pass --device cpu")
        print_line(f"warning: {message}. Running on the CPU instead", sys.stderr)
        return torch.device("cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def select_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 where the hardware has it, fp16 on older GPUs such as the V100, and otherwise fp32."""
    if name == "auto" and device.type == "cuda":
        name = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    elif name == "auto":
        name = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
    return PRECISIONS[name]


def seed_torch(*numbers: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, None if dtype == torch.float32 else dtype, enabled=dtype != torch.float32)


def choose_worker_count(device: torch.device) -> int:
    """On a GPU, this rank's share of the job's CPUs, less one for the rank itself. On a CPU, torch needs them all."""
    cpus_per_rank = get_cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(MAX_WORKERS, max(1, cpus_per_rank - 1)) if device.type == "cuda" else 0


def describe_device(device: torch.device, dtype: torch.dtype, worker_count: int = 0) -> str:
    name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"
    precision = next(key for key, value in PRECISIONS.items() if value == dtype)
    return f"device {name}, precision {precision}, workers {worker_count}"


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def copy_to_device(batch: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Always a copy, which frees the loader's shared memory. A GPU makes it beside the kernels already queued."""
    if device.type != "cuda":
        return {name: values.to(device, copy=True) for name, values in batch.items()}
    with torch.cuda.stream(copy_stream := _get_copy_stream(device)):
        copies = {name: values.to(device, non_blocking=True) for name, values in batch.items()}
    compute_stream = torch.cuda.current_stream(device)
    compute_stream.wait_stream(copy_stream)
    for values in copies.values():
        values.record_stream(compute_stream)  # or the allocator would reuse the memory while a kernel reads it
    return copies


def needs_checkpointing(settings: RunSettings, device: torch.device, activation_count: float) -> bool:
    """--checkpointing if given; else whether that many stored values would take over 70% of the GPU's free memory."""
    if settings.checkpointing is not None or device.type != "cuda":
        return bool(settings.checkpointing)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return activation_count * select_dtype(settings.precision, device).itemsize > 0.7 * free_bytes


def get_peak_memory_gb(device: torch.device) -> float | None:
    """The most that tensors have occupied on the GPU, or on a CPU the peak resident size of this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    if sys.platform == "win32":
        return None
    import resource  # POSIX only

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


@contextmanager
def report_out_of_memory(remedy: str) -> Iterator[None]:
    """Turn a failed allocation, on either kind of device, into one line."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "CPUAllocator")):
            raise
        raise UserError(f"out of {'GPU' if 'CUDA' in str(error) else 'host'} memory; {remedy}") from error
