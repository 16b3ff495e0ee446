"""The installed command: `vlpt-std SCRIPT ...`, or `torchrun ... -m vlpt_std SCRIPT ...`."""

import runpy
import sys
from pathlib import Path

DETECTOR_SCRIPTS = sorted(path.stem for path in Path(__file__).parent.glob("finetune_*.py"))
SCRIPTS = ["synthesize", "pretrain", *DETECTOR_SCRIPTS, "evaluate", "predict", "visualize"]


def main() -> None:
    script = sys.argv.pop(1).removesuffix(".py") if len(sys.argv) > 1 else ""
    if script not in SCRIPTS:
        print(f"usage: vlpt-std {{{','.join(SCRIPTS)}}} [--help] ...")
        sys.exit(0 if script in ("-h", "--help") else 2)
    runpy.run_module(f"vlpt_std.{script}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
