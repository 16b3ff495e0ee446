"""The signals that ask a run to save and exit, and how its loader workers are shielded from them.

A terminal or a scheduler signals every process of a job. The workers must outlive the signal until the main process
has saved, and must not outlive the main process.
"""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]


class StopSignalHandler:
    """While entered, a stop signal is only recorded, and the run exits between two steps."""

    def __enter__(self) -> Self:
        self._number, self._parent_pid = 0, os.getppid()
        self._previous_handlers = {
            number: signal.signal(number, self._record_signal)
            for number in STOP_SIGNALS
            if not (number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN)  # nohup
        }
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _record_signal(self, number: int, frame: object) -> None:
        if number == self._number == signal.SIGINT:  # a second Ctrl-C does not wait for the step
            raise KeyboardInterrupt
        self._number = self._number or number

    def get_signal(self) -> int:
        """The first signal's number, or 0. torchrun dies of a signal that it does not forward, which counts too."""
        if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self._parent_pid:
            return self._number or signal.SIGTERM
        return self._number


@contextmanager
def block_stop_signals() -> Iterator[None]:
    """Defer the signals in this thread. A process started meanwhile inherits the mask from its first instruction."""
    if os.name != "posix":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def init_worker(worker_index: int) -> None:
    """Ignore the stop signals, and exit with the main process. torch's own watchdog only monitors the fork server."""
    gc.freeze()  # a collection would write to, and so copy, the pages that the worker shares with the fork server
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def kill_workers() -> None:
    """At exit, multiprocessing sends SIGTERM to any daemon process that is left, and would wait for these forever."""
    for process in multiprocessing.active_children():
        if process.daemon:
            process.kill()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
