"""A script's process: a dataclass as its flags, its printed lines, and bad input as one line."""

import argparse
import ctypes
import dataclasses
import gc
import inspect
import math
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO, get_args, get_origin

from tqdm import tqdm

from support.errors import UserError, require

CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that a numeric setting accepts, as `Annotated[float, Range(0, 1)]`. Never infinity or NaN."""

    low: float
    high: float = math.inf
    includes_low: bool = True

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high and value != math.inf and (self.includes_low or value != self.low)

    def __str__(self) -> str:
        upper_bound = f"at most {self.high}" if self.high < math.inf else "finite"
        return f"{'at least' if self.includes_low else 'above'} {self.low} and {upper_bound}"


PositiveInt = Annotated[int, Range(1)]
NonNegativeInt = Annotated[int, Range(0)]
PositiveFloat = Annotated[float, Range(0, includes_low=False)]
NonNegativeFloat = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
PositiveFraction = Annotated[float, Range(0, 1, includes_low=False)]


def _find_range(annotation: Any) -> Range | None:
    """The range within an annotation such as `tuple[Fraction, ...]` or `PositiveInt | None`."""
    nested = filter(None, map(_find_range, get_args(annotation)))
    return annotation if isinstance(annotation, Range) else next(nested, None)


def get_ranges(settings_class: type) -> dict[str, Range]:
    """Each numeric field's range. A subclass that only changes the default inherits it."""
    annotations = [item for base in reversed(settings_class.__mro__) for item in inspect.get_annotations(base).items()]
    return {name: bounds for name, annotation in annotations if (bounds := _find_range(annotation))}


def check_ranges(settings_class: type, values: dict[str, Any]) -> None:
    """For the values that a user gives. Those in a checkpoint are not checked, so that it always opens."""
    for name, bounds in get_ranges(settings_class).items():
        if (given := values.get(name)) is not None:
            for value in given if isinstance(given, tuple | list) else [given]:
                require(value in bounds, f"{format_flag(name)} must be {bounds}, not {value}")


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def make_field(default: Any, help_text: str) -> Any:
    """A dataclass field with its flag's help. A subclass that only changes the default inherits the help."""
    return dataclasses.field(default=default, metadata={"help": help_text})


def _get_program_name() -> str | None:
    """`vlpt-std evaluate` for the installed command; None leaves it to argparse."""
    package, _, script = getattr(sys.modules["__main__"].__spec__, "name", "").partition(".")
    return f"vlpt-std {script}" if package == "vlpt_std" else None


def parse_flags(settings_class: type, description: str | None, positional: str = "") -> dict[str, Any]:
    """The flags that the user gave, by field name. Each field of `settings_class` is a flag."""
    parser = argparse.ArgumentParser(
        prog=_get_program_name(),
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    inherited_fields = [field for base in reversed(settings_class.__mro__[:-1]) for field in dataclasses.fields(base)]
    help_texts = {field.name: field.metadata["help"] for field in inherited_fields if field.metadata}
    for field in dataclasses.fields(settings_class):
        options = _get_argument_options(field.type)
        options["help"] = help_texts.get(field.name, "").replace("%", "%%")
        if field.default is dataclasses.MISSING:
            options |= {} if field.name == positional else {"required": True}
        elif field.default not in (None, "", ()):
            default = " ".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
            options["help"] += f" (default: {default})"
        parser.add_argument(field.name if field.name == positional else format_flag(field.name), **options)
    flags = {name: tuple(v) if isinstance(v, list) else v for name, v in vars(parser.parse_args()).items()}
    check_ranges(settings_class, flags)
    return flags


def _get_argument_options(annotation: Any) -> dict[str, Any]:
    if get_origin(annotation) is tuple:
        return _get_argument_options(get_args(annotation)[0]) | {"nargs": "+"}
    if get_origin(annotation) is Literal:
        return {"choices": get_args(annotation)}
    if get_origin(annotation) is Annotated or type(None) in get_args(annotation):  # int | None
        return _get_argument_options(get_args(annotation)[0])
    return {"action": argparse.BooleanOptionalAction} if annotation is bool else {"type": annotation}


def print_line(message: str, stream: TextIO | None = None) -> None:
    """Print at once, also into a file, and above any progress bar. A closed pipe or terminal acts as SIGTERM."""
    stream = stream or sys.stdout
    try:
        tqdm.write(message, stream)
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        signal.raise_signal(signal.SIGTERM)


def get_cpu_count() -> int:
    """The CPUs that this process may use: its affinity mask, as under SLURM, and its cgroup's quota, as in Docker."""
    count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = map(int, CPU_QUOTA_PATH.read_text().split())
        return min(count, math.ceil(quota / period))
    return count


def keep_freed_memory() -> None:
    """By default glibc unmaps each large tensor when it is freed, so that the next step page-faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)  # never
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def release_freed_memory() -> None:
    """Return to the system what `keep_freed_memory` has kept so far."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def run_script(main: Callable[[], object]) -> None:
    """Run a script's `main`. A UserError or OSError ends in a one-line message, without a traceback."""
    keep_freed_memory()
    tqdm.set_lock(threading.RLock())  # its own would start multiprocessing's resource tracker, which SIGHUP kills
    gc.freeze()  # or each full collection would traverse all the objects that importing torch created
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.unfreeze()  # frozen objects are never finalized, which torch's extension modules report as leaks at exit
