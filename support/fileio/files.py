"""List files in a directory or a zip, read them within a size limit, and write files atomically."""

import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from support.errors import UserError, require

MAX_LABEL_FILE_BYTES = 2**30  # TextOCR's JSON is the largest known label file
MAX_ZIP_BYTES = 2**26  # total uncompressed size


@dataclass(eq=False)
class File:
    root: Path  # a directory or a zip
    path: PurePosixPath  # relative to `root`
    archive: zipfile.ZipFile | None = None

    def __str__(self) -> str:
        return str(self.root / self.path)

    def read(self) -> bytes:
        if self.archive is None:
            require(os.path.getsize(str(self)) <= MAX_LABEL_FILE_BYTES, f"{self} exceeds the 1 GiB limit; split it")
            return (self.root / self.path).read_bytes()
        try:
            with self.archive.open(str(self.path)) as member:
                return member.read(self.archive.getinfo(str(self.path)).file_size + 1)
        except Exception as error:  # each compression method has its own exception type
            raise UserError(f"{self}: cannot extract it ({error}); unzip the archive and pass the directory") from error

    @cached_property
    def text(self) -> str:
        try:
            return self.read().decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError as error:
            line = error.object[: error.start].count(b"\n") + 1
            raise UserError(f"{self}, line {line}: invalid UTF-8; save the file as UTF-8") from error

    def read_lines(self) -> list[tuple[int, str]]:
        """Return (1-based line number, stripped line) for each non-blank line."""
        return [(number, line.strip()) for number, line in enumerate(self.text.split("\n"), 1) if line.strip()]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def list_files(root: Path) -> list[File]:
    """List the non-hidden files in a directory or zip, sorted by path. For any other file, list only that file."""
    require(root.exists(), f"{root} does not exist; check the path")
    if root.is_dir():
        paths, visited = [], set()
        for directory, subdirectories, names in os.walk(root, followlinks=True):
            visited.add(os.path.realpath(directory))  # symbolic links can form a cycle
            subdirectories[:] = [
                d for d in subdirectories if not _is_hidden(d) and os.path.realpath(f"{directory}/{d}") not in visited
            ]
            relative_directory = PurePosixPath(Path(directory).relative_to(root).as_posix())
            paths += [relative_directory / name for name in names if not _is_hidden(name)]
        return [File(root, path) for path in sorted(paths, key=str)]
    if root.suffix.lower() != ".zip":
        return [File(root.parent, PurePosixPath(root.name))]
    try:
        archive = zipfile.ZipFile(root)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise UserError(f"{root}: cannot open this zip ({error}); download it again") from error
    total_bytes = sum(member.file_size for member in archive.infolist())
    require(total_bytes <= MAX_ZIP_BYTES, f"{root} exceeds 64 MiB uncompressed; unzip it first")
    paths = [PurePosixPath(name) for name in sorted(archive.namelist()) if not name.endswith("/")]
    return [File(root, path, archive) for path in paths if not any(map(_is_hidden, path.parts))]


def make_unique_stems(paths: list[Path]) -> list[str]:
    """Return the stems of `paths`, with a numeric suffix on those that collide on a case-insensitive file system."""
    names, used_names = [], set()
    for path in paths:
        name, counter = path.stem, 1
        while name.casefold() in used_names:
            name = f"{path.stem}-{(counter := counter + 1)}"
        used_names.add(name.casefold())
        names.append(name)
    return names


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write a temporary file, sync it and rename it to `path`, so SIGKILL or a full disk leaves the old file intact."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise UserError(
            f"cannot write {path} ({cause}); any earlier version is intact. Free space and rerun"
        ) from error
    finally:
        temporary_path.unlink(missing_ok=True)
