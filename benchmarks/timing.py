"""Interleaved timing, subprocess timing, and the result table's rows."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
HEADER = "| Benchmark | Time | Baseline | Baseline time | Ratio |\n|---|---|---|---|---|"


def time_interleaved(*functions, rounds, item_count=1):
    """Each function's seconds per item in each round, after one warm-up round. Interleaving cancels speed drift."""
    times = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, durations in zip(functions, times):
            start_time = time.perf_counter()
            function()
            durations.append((time.perf_counter() - start_time) / item_count)
    return [durations[1:] for durations in times]


def format_duration(seconds):
    """The median, with half the range as a percentage of it."""
    median = statistics.median(seconds)
    text = f"{median:.3g} s" if median >= 0.9995 else f"{1000 * median:.3g} ms"
    return text + (f" ±{(max(seconds) - min(seconds)) / 2 / median:.0%}" if len(seconds) > 1 else "")


def print_row(label, seconds, baseline_name="", baseline_seconds=None, note=""):
    """The ratio is the median of `seconds` over that of `baseline_seconds`, so lower is better."""
    ratio = baseline_seconds and statistics.median(seconds) / statistics.median(baseline_seconds)
    cells = [label, format_duration(seconds) + (f"; {note}" if note else ""), baseline_name]
    cells += [format_duration(baseline_seconds), f"{ratio:.2f}"] if baseline_seconds else ["", ""]
    print(f"| {' | '.join(cells)} |", flush=True)


def run_python(*arguments):
    """Run Python in the project's directory, and return its seconds, its peak memory in GB and its output."""
    with tempfile.TemporaryFile("w+") as output:
        # A child's peak memory starts at its parent's size, so it is started from a small launcher process.
        launcher = (
            "import resource, subprocess, sys, time; start = time.perf_counter(); "
            "code = subprocess.call([sys.executable, *sys.argv[1:]]); "
            "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(code)"
        )
        command = [sys.executable, "-c", launcher, *map(str, arguments)]
        exit_code = subprocess.call(command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT, env=os.environ)
        output.seek(0)
        *lines, last_line = output.read().splitlines()
    if exit_code:
        raise RuntimeError("\n".join(lines))
    seconds, peak_memory = map(float, last_line.split())
    return seconds, peak_memory / (1e9 if sys.platform == "darwin" else 1e6), "\n".join(lines)
