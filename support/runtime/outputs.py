"""A run's output directory: its lock, its log, and what happens when either is moved or deleted during the run."""

import errno
import itertools
import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from support.cli import print_line
from support.errors import UserError
from support.fileio.files import atomic_write


def read_log(path: Path) -> list[dict[str, Any]]:
    """The records of a log.jsonl, without any line that a kill or an editor has cut."""
    records = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "step" in record]


def _acquire_lock(directory: Path) -> IO[bytes]:
    """An exclusive lock on the directory's .lock file, which the system releases however the process ends."""
    path = directory / ".lock"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock_file = path.open("ab")
    except OSError as error:
        raise UserError(f"cannot write to {directory} ({error.strerror}); choose another --out") from error
    try:
        os.lockf(lock_file.fileno(), os.F_TLOCK, 0)
        return lock_file
    except (OSError, AttributeError) as error:  # Windows has no lockf
        lock_file.close()
        if getattr(error, "errno", None) in (errno.EACCES, errno.EAGAIN):
            raise UserError(f"another run is using {directory}; choose another --out") from error
    # The file system has no locks, as on some clusters. Replacing the file makes any earlier owner move elsewhere.
    path.unlink()
    return path.open("xb")


class OutputDirectory:
    """Owned by rank 0. A directory belongs to this run as long as its .lock is the file that the run has open."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock_file = path, _acquire_lock(path)

    def close(self) -> None:
        self._lock_file.close()

    def _is_owner(self, directory: Path) -> bool:
        with suppress(OSError):
            return os.path.samestat((directory / ".lock").stat(), os.fstat(self._lock_file.fileno()))
        return False

    def resolve_path(self) -> Path:
        """Where to write now: the same directory under its current name, or else one that no other run has."""
        if self._is_owner(self._path):
            return self._path
        if renamed := next(filter(self._is_owner, self._path.parent.glob("*")), None):
            self._path = renamed
        else:
            numbered = (Path(f"{self._path.absolute()}-{number}") for number in itertools.count(2))
            self._path = next(path for path in itertools.chain([self._path], numbered) if not any(path.glob("*")))
            self.close()
            self._lock_file = _acquire_lock(self._path)
        print_line(f"the output directory was moved, deleted or taken by another run; writing to {self._path}")
        return self._path

    def truncate_log(self, last_step: int) -> None:
        """Keep the whole lines up to `last_step`. A resumed run writes the later ones again."""
        path = self.resolve_path() / "log.jsonl"
        path.touch()
        contents = "".join(f"{json.dumps(record)}\n" for record in read_log(path) if record["step"] <= last_step)
        if contents.encode() != path.read_bytes():
            with atomic_write(path) as stream:
                stream.write(contents.encode())

    def append_log(self, record: dict[str, Any]) -> None:
        """JSON has no NaN or infinity, so those become null."""
        record = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in record.items()}
        path = self.resolve_path() / "log.jsonl"
        with path.open("a+b") as log:
            log.seek(max(0, log.tell() - 1))
            is_cut = log.read() not in (b"", b"\n")
            log.write(b"\n" * is_cut + json.dumps(record).encode() + b"\n")
        if is_cut:
            self.truncate_log(record["step"])
