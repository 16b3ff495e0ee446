"""Print the CPU speed table of docs/performance.md. Run it on an otherwise idle machine.

python -m benchmarks --data PATH [--quick] [--only GROUP ...]
"""

import platform
import tempfile
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Literal

import torch

from benchmarks import samples, scripts, steps
from benchmarks.timing import HEADER
from support.cli import make_field, parse_flags, run_script
from support.errors import require

GROUPS = {  # each takes (data_root, temp_directory, rounds)
    "pretraining": steps.time_pretraining,
    "loading": samples.time_loading,
    "decoding": samples.time_decoding,
    "doctr": steps.compare_with_doctr,
    "deformable": steps.time_deformable_conv,
    "index": samples.time_indexing,
    "extremes": samples.time_extreme_inputs,
    "scripts": scripts.time_scripts,
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    data: str = make_field(MISSING, "the directory of real datasets that docs/development.md describes")
    quick: bool = make_field(False, "fewer rounds, and none of the largest inputs")
    only: tuple[Literal[*GROUPS], ...] = make_field((), "(default: all groups)")


def main():
    settings = Settings(**parse_flags(Settings, __doc__))
    data_root = Path(settings.data).resolve()
    require((data_root / "icdar2015").is_dir(), f"{data_root} has no icdar2015 directory; see docs/development.md")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, Python {platform.python_version()}")
    print(f"\n{HEADER}")
    for name, run_group in GROUPS.items():
        if name in settings.only or not settings.only:
            with tempfile.TemporaryDirectory() as temp_directory:
                run_group(data_root, Path(temp_directory), 2 if settings.quick else 5)


if __name__ == "__main__":
    run_script(main)
