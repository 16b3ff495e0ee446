"""What every training run does around its loop: resume, log, save, and exit on a signal or an error.

Ranks must stop and save together, so a signal or an error on one rank only sets a flag. The flags are gathered with the
losses in `Run._synchronize`, which is a step's only wait for the device.
"""

import dataclasses
import math
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from tqdm import tqdm

from support.errors import UserError, require
from support.runtime.checkpoints import FORMAT_VERSION, find_diverged_tensor, load_weights, save_torch_file
from support.runtime.dataloader import Batch, BatchDataset
from support.runtime.device import choose_worker_count, describe_device, get_peak_memory_gb, select_dtype
from support.runtime.outputs import OutputDirectory
from support.runtime.resume import PreviousRun
from support.runtime.signals import StopSignalHandler
from support.settings import RunSettings

MAX_SKIPPED_STEPS = 20
SAVE_INTERVAL_SECONDS = 270  # with the time that a save takes, at most 5 minutes
DIVERGENCE_REMEDY = "any checkpoint is intact. Start a new run with a lower --lr or --precision fp32"


class Run:
    """One run's state. Entering it locks the output directory and resumes; leaving it with an error saves first."""

    def __init__(
        self,
        previous: PreviousRun,
        settings: RunSettings,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        dataset: BatchDataset,
        backbone: nn.Module | None = None,
    ) -> None:
        """Pre-training gives its `backbone`, to export as backbone.pt. Otherwise the finished model is exported."""
        self.previous, self.settings, self.dataset, self.distributed = previous, settings, dataset, dataset.distributed
        self.model, self.backbone, self.optimizer = model, backbone, optimizer
        device = self.distributed.device
        self.dtype = select_dtype(settings.precision, device)
        self.scaler = torch.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.workers = choose_worker_count(device) if settings.workers is None else settings.workers

        checkpoint = previous.checkpoint
        self.step: int = checkpoint.get("step", 0)
        self.skipped_steps: int = checkpoint.get("bad_steps", 0)  # skipped in a row
        self.unreadable: set[str] = set(checkpoint.get("unreadable", ()))  # image names
        self.is_validation_pending: bool = checkpoint.get("validation_pending", False)  # a stop has interrupted it
        self._diverged_steps = 0  # those of `skipped_steps` that fp16's loss scale does not explain
        self._saved_state = self._get_state() if checkpoint else None
        self._buffers_before_step: Tensor | None = None
        self._error: Exception | None = None  # this rank's
        self._stop_signal, self._has_failed, self._is_save_overdue = 0, False, False  # any rank's

    # ------------------------------------------------------------ entering and leaving

    def __enter__(self) -> Self:
        distributed, output_directory = self.distributed, self.previous.path.parent
        with ExitStack() as cleanup:
            self._signals = cleanup.enter_context(StopSignalHandler())
            if distributed.rank == 0:
                self.directory = cleanup.enter_context(closing(OutputDirectory(output_directory)))
            self.previous.check_settings(self.settings)
            self._fingerprint = self.previous.check_training_split(self.dataset.samples)
            is_checkpointing = any(getattr(module, "checkpointing", False) for module in self.model.modules())
            device = describe_device(distributed.device, self.dtype, self.workers)
            distributed.print_rank_zero(f"{device}, ranks {distributed.world_size}, checkpointing {is_checkpointing}")
            if self.previous.checkpoint:
                self._resume()
            else:
                is_free = not any(output_directory.glob("*.pt"))
                require(is_free, f"{output_directory} holds another run's weights; choose another --out")
            is_shared = len(set(distributed.all_gather_objects(self.step))) == 1
            require(is_shared, f"the machines see different checkpoints in {output_directory}; put it on a shared disk")
            if distributed.rank == 0:  # after a kill
                for partial in output_directory.glob(".*.partial"):
                    partial.unlink()
                self.directory.truncate_log(self.step)
                if self.previous.checkpoint:
                    self._export_weights()
            disable = distributed.rank > 0 or None  # None: a bar only on a terminal
            progress_bar = tqdm(total=self.settings.steps, initial=self.step, unit="step", disable=disable)
            self._bar = cleanup.enter_context(progress_bar)
            self._cleanup = cleanup.pop_all()
        self._save_time = self._step_start_time = self._log_time = time.perf_counter()
        self._logged_step, self._data_wait_seconds = self.step, 0.0
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        with self._cleanup:
            if error is None and self.distributed.rank == 0:
                exported = "detector.pt" if self.backbone is None else "backbone.pt"
                self.distributed.print_rank_zero(f"saved {self.get_output_path('ckpt.pt')} and {exported}")
            is_unexpected = isinstance(error, Exception) and error is not self._error
            if is_unexpected and self.distributed.rank == 0 and self.step and not self._diverged_steps:
                self.is_validation_pending = False
                with suppress(Exception):  # the first error is the one to report
                    self._restore_buffers()
                    self._write_checkpoint()

    def _resume(self) -> None:
        checkpoint = self.previous.checkpoint
        load_weights(self.model, checkpoint.pop("model"), self.previous.path)
        self.optimizer.load_state_dict(checkpoint.pop("optimizer"))
        if checkpoint["scaler"]:
            self.scaler.load_state_dict(checkpoint["scaler"])
        self.distributed.print_rank_zero(f"resuming {self.previous.path.parent} from step {self.step}")
        consequence = "same batches, other BatchNorm groups and dropout"
        if checkpoint["processes"] != self.distributed.world_size:
            self.distributed.print_rank_zero(f"it ran on {checkpoint['processes']} processes: {consequence}")
        if (size := checkpoint["settings"].get("micro_batch_size")) != getattr(self.settings, "micro_batch_size", None):
            self.distributed.print_rank_zero(f"it ran with --micro-batch-size {size}: {consequence}")

    # ------------------------------------------------------------ steps

    def iterate_batches(self) -> Iterator[tuple[int, list[Batch]]]:
        """Each remaining step, counted from 0, with its micro-batches on the device."""
        steps = range(self.step, self.settings.steps)
        self._loader = self._cleanup.enter_context(closing(self.dataset.load(steps, self.workers)))
        self._next_batch = self._fetch_batch(self.dataset, self._loader)
        self.poll_stop_flags()
        for step in steps:
            self._step_start_time = time.perf_counter()
            torch.backends.cudnn.benchmark = True  # every training batch has the same shape
            self.model.train()
            self._buffers_before_step = torch.cat([buffer.flatten() for buffer in self.model.buffers()])
            yield step, self._next_batch

    def _fetch_batch(self, dataset: BatchDataset, loader: Generator[list[Batch]]) -> list[Batch]:
        start_time, micro_batches = time.perf_counter(), []
        if not self._signals.get_signal():
            with self.defer_errors():
                micro_batches = next(loader, [])
        self.unreadable |= dataset.unreadable
        self._data_wait_seconds += time.perf_counter() - start_time
        return micro_batches

    def is_interval_end(self, interval: int) -> bool:
        return self.step % interval == 0 or self.step == self.settings.steps

    def synchronize_step(self, losses: Batch, gradient_norm: Tensor, metrics: Batch | None = None) -> float:
        """After the backward pass: fetch the next batch, wait for the device, and return the gradient norm's value."""
        self._next_batch.clear()  # free this batch, and copy the next while the device is still in the backward pass
        self._next_batch = self._fetch_batch(self.dataset, self._loader)
        self._metrics = self._synchronize(**losses, **metrics or {}, grad_norm=gradient_norm)
        self._losses = {name: self._metrics.pop(name) for name in losses}
        return self._metrics["grad_norm"]

    def log_step(self, learning_rate: float, is_finite: bool) -> None:
        """Count the step, and log it if that is due. One that is not finite must not change BatchNorm's statistics."""
        if is_finite:
            self.skipped_steps = self._diverged_steps = 0
        else:
            self._restore_buffers()
            self.skipped_steps += 1
            self._diverged_steps += not (self.scaler.is_enabled() and math.isfinite(self._losses["loss"]))
            if self.skipped_steps >= MAX_SKIPPED_STEPS:
                self._error = UserError(f"{MAX_SKIPPED_STEPS} steps in a row were not finite; {DIVERGENCE_REMEDY}")
                raise self._error
        self._buffers_before_step = None
        self.step += 1
        self._bar.update()
        if self.is_interval_end(self.settings.log_every):
            self._write_step_record(self._losses, {"lr": learning_rate} | self._metrics)

    def _restore_buffers(self) -> None:
        if self._buffers_before_step is not None:
            buffers = list(self.model.buffers())
            for buffer, before in zip(buffers, self._buffers_before_step.split([b.numel() for b in buffers])):
                buffer.copy_(before.view_as(buffer))

    def _write_step_record(self, losses: dict[str, float], metrics: dict[str, float]) -> None:
        seconds, step_count = time.perf_counter() - self._log_time, self.step - self._logged_step
        speed = step_count * self.dataset.batch_size / seconds
        resources = {"images_per_second": speed, "data_wait": self._data_wait_seconds / seconds}
        memory = {"peak_memory_gb": get_peak_memory_gb(self.distributed.device)}
        self._append_log(losses | metrics | resources | memory | ({"skipped": True} if self.skipped_steps else {}))
        self._log_time, self._logged_step, self._data_wait_seconds = time.perf_counter(), self.step, 0.0
        status = "  ".join(f"{name} {mean:.3f}" for name, mean in losses.items()) + f"  {speed:.1f} images/s"
        self._bar.set_postfix_str(status)
        if self._bar.disable:
            remaining = tqdm.format_interval((self.settings.steps - self.step) * seconds / step_count)
            self.distributed.print_rank_zero(f"step {self.step}/{self.settings.steps}  {status}  {remaining} left")

    def _append_log(self, values: dict[str, Any]) -> None:
        if self.distributed.rank == 0:
            with self.defer_errors():
                self.directory.append_log({"step": self.step} | values)

    # ------------------------------------------------------------ validation

    def start_validation(self) -> bool:
        """Whether validation is due. If so the step is saved first, so that no fault in validation can lose it."""
        if not self.is_interval_end(self.settings.validate_every):
            return False
        if not self._stop_signal:
            self._save()
        self.is_validation_pending = True
        torch.backends.cudnn.benchmark = False  # or it would search again for each image size
        self.exit_if_signaled()
        return True

    def iterate_validation_batches(self, dataset: BatchDataset) -> Iterator[list[Batch]]:
        steps = range(max(1, len(dataset.samples) // dataset.batch_size))
        with closing(dataset.load(steps, self.workers)) as loader:
            for _ in steps:
                micro_batches = self._fetch_batch(dataset, loader)
                self.poll_stop_flags()
                yield micro_batches

    def finish_validation(self, metrics: dict[str, float], summary: str) -> None:
        self._append_log(metrics)
        self.distributed.print_rank_zero(f"step {self.step} held-out {summary}")
        self.is_validation_pending = False
        self._save()  # writes only if the validation was resumed, or has found unreadable images

    # ------------------------------------------------------------ stopping

    @contextmanager
    def defer_errors(self) -> Iterator[None]:
        """For work without collectives: an error is raised only once all ranks know of it and the run is saved."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def _synchronize(self, **scalars: Tensor) -> dict[str, float]:
        """Wait for the device, share the flags among the ranks, and return each scalar's mean over the ranks."""
        now = time.perf_counter()
        next_step_end_time = now + (now - self._step_start_time)
        is_overdue = next_step_end_time - self._save_time > SAVE_INTERVAL_SECONDS
        flags = torch.tensor([self._signals.get_signal(), self._error is not None, is_overdue], dtype=torch.float32)
        flags = flags.to(self.distributed.device, non_blocking=True)
        row = torch.hstack([flags, *(scalar.detach() for scalar in scalars.values())])
        rows = self.distributed.all_gather(row[None], self.distributed.world_size)  # one for each rank
        signals, failures, overdue, *columns = rows.T.tolist()
        self._stop_signal, self._has_failed, self._is_save_overdue = int(max(signals)), any(failures), any(overdue)
        return {name: sum(column) / len(column) for name, column in zip(scalars, columns)}

    def poll_stop_flags(self) -> None:
        """All ranks call this together. After a stop signal or a deferred error on any, it saves and exits."""
        self._synchronize()
        self.exit_if_signaled()

    def exit_if_signaled(self) -> None:
        """The same from the flags of the last synchronization, without waiting for the device."""
        if self._has_failed:
            self.is_validation_pending = False  # or the resumed run would fail in the same validation
            if self.step:
                self._save()
        elif self._stop_signal:
            self._save(is_required=True)
        if self._has_failed:
            raise self._error or SystemExit(1)  # the rank that failed prints the message
        if self._stop_signal and (self.step < self.settings.steps or self.is_validation_pending):
            self.distributed.print_rank_zero(
                f"stopped and saved at step {self.step}; the same command continues the run"
            )
            raise SystemExit(128 + self._stop_signal)

    # ------------------------------------------------------------ saving

    def _get_state(self) -> tuple[int, int, bool]:
        """Changes whenever the checkpoint would."""
        return self.step, len(self.unreadable), self.is_validation_pending

    def save_checkpoint_if_due(self) -> None:
        if self._is_save_overdue or self._is_snapshot_step() or self.is_interval_end(self.settings.save_every):
            self._save(is_required=self.step == self.settings.steps)

    def _save(self, is_required: bool = False) -> None:
        """All ranks call this together. A periodic save is skipped while steps are not finite.

        A required one, at a stop or at the end, tolerates a single such step, and is an error after more.
        """
        self.unreadable = set().union(*self.distributed.all_gather_objects(self.unreadable))
        if self.distributed.rank == 0 and (is_required or not self._diverged_steps):
            with self.defer_errors():
                message = f"the last {self._diverged_steps} steps were not finite, so step {self.step} is not saved"
                require(self._diverged_steps <= 1, f"{message}; {DIVERGENCE_REMEDY}")
                self._write_checkpoint()
        self._synchronize()  # also a barrier: torchrun kills the job as soon as one rank exits with an error

    def _write_checkpoint(self) -> None:
        self._save_time = time.perf_counter()
        if self._saved_state == self._get_state():
            return
        weights, directory = self.model.state_dict(), self.directory.resolve_path()
        name = find_diverged_tensor(weights)
        require(not name, f"{name} has diverged, so step {self.step} is not saved; {DIVERGENCE_REMEDY}")
        (directory / "log.jsonl").touch()
        contents = {
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "bad_steps": self.skipped_steps,
            "processes": self.distributed.world_size,
            "log_bytes": (directory / "log.jsonl").stat().st_size,
            "manifest": self.previous.manifest,
            "unreadable": sorted(self.unreadable),
            "validation_pending": self.is_validation_pending,
        }
        save_torch_file(self._get_model_entries() | contents | self.previous.entries, directory / "ckpt.pt")
        self._saved_state = self._get_state()
        self._export_weights()

    def _get_model_entries(self) -> dict[str, Any]:
        """The entries that inference needs."""
        return {
            "format_version": FORMAT_VERSION,
            "kind": self.previous.kind,
            "settings": dataclasses.asdict(self.settings),
            "model": self.model.state_dict(),
            "step": self.step,
            "data": self._fingerprint,
        }

    def _is_snapshot_step(self) -> bool:
        interval = getattr(self.settings, "snapshot_every", 0)
        return bool(interval and self.step and self.step % interval == 0)

    def _export_weights(self) -> None:
        if self.backbone is not None:
            weights = {name: values.cpu().contiguous() for name, values in self.backbone.state_dict().items()}
            save_torch_file(weights, self.get_output_path("backbone.pt"))
            if self._is_snapshot_step():
                save_torch_file(weights, self.get_output_path(f"backbone-{self.step:06}.pt"))
        elif self.step == self.settings.steps:
            save_torch_file(self._get_model_entries(), self.get_output_path("detector.pt"))

    def get_output_path(self, name: str) -> Path:
        """On rank 0 only."""
        return self.directory.resolve_path() / name
