"""Run the scripts, and create small inputs."""

import importlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import synthesize
from benchmarks.inputs import generate_ideal_maps
from detection import scale_to_original
from predict import DETECTORS
from support.datasets.structures import Instance, Sample
from support.metrics import compute_metrics, count_matches, match_images
from support.runtime.run import Run

ROOT = Path(__file__).parent.parent
VOCABULARY = ["[PAD]", "[unused0]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *synthesize.WORDS[:80], "##s", "##ing", "!"]
SMALL_MODEL = {"arch": "resnet18", "image_size": 64, "width": 32, "heads": 2, "text_length": 6}
SMALL_MODEL |= {"text_layers": 1, "decoder_layers": 2}


def import_oracle(name):
    """A library that a test compares us with. In CI a missing one fails, unless it has no build for this Python."""
    has_build = name != "onnxruntime" or sys.version_info < (3, 15)
    return importlib.import_module(name) if os.environ.get("CI") and has_build else pytest.importorskip(name)


def format_flags(**values):
    arguments = []
    for name, value in values.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            arguments += [f"--{name}", *map(str, value if isinstance(value, list | tuple) else [value])]
    return arguments


def run_in_process(script, *positional, **values):
    """Run a script in this process, as `python script.py --name value ...` would."""
    with mock.patch.object(sys, "argv", [script, *map(str, positional), *format_flags(**values)]):
        runpy.run_path(str(ROOT / f"{script}.py"), run_name="__main__")


class SimulatedKill(BaseException):
    pass


def call_after_step(monkeypatch, step, function):
    """In runs in this process, call `function(run)` just after `step` is logged."""
    log_step = Run.log_step

    def log_step_and_call(self, *arguments):
        log_step(self, *arguments)
        if self.step == step:
            function(self)

    monkeypatch.setattr(Run, "log_step", log_step_and_call)


def run_until(step, script, **values):
    """Simulate a kill, which saves nothing, immediately after `step` is logged."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SimulatedKill):
        call_after_step(patch, step, mock.Mock(side_effect=SimulatedKill))
        run_in_process(script, **values)


def run_expecting_error(script, *positional, **values):
    """The one-line error message that a script exits with."""
    with pytest.raises(SystemExit) as exit_info:
        run_in_process(script, *positional, **values)
    assert exit_info.value.code.startswith("error: ") and "\n" not in exit_info.value.code
    return exit_info.value.code


def start_process(script, processes=0, **values):
    """Start a script in a process group of its own, under torchrun if `processes` is given."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}"] if processes else []
    command = [sys.executable, *torchrun, str(ROOT / f"{script}.py"), *format_flags(**values)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": ""}, **options)


def wait_for_output(process, text):
    assert any(text in line for line in process.stdout), f"the process exited before printing {text!r}"


def wait_for_exit(process, code=0):
    try:
        output = process.communicate(timeout=200)[0]
    finally:
        process.kill()
    assert process.returncode == code, output
    return output


def load_run_checkpoint(output_directory):
    return torch.load(output_directory / "ckpt.pt", weights_only=True)


def read_run_log(output_directory):
    """The lines of log.jsonl, without their timings and memory."""
    lines = map(json.loads, (output_directory / "log.jsonl").read_text().splitlines())
    return [
        {k: v for k, v in line.items() if k not in ("images_per_second", "data_wait", "peak_memory_gb")}
        for line in lines
    ]


def assert_same_run(a, b):
    torch.testing.assert_close(load_run_checkpoint(a)["model"], load_run_checkpoint(b)["model"], rtol=0, atol=0)
    assert read_run_log(a) == read_run_log(b)


def make_box(left, top, right, bottom):
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], float)


def write_files(root, files):
    """Files from a dict of path: text, bytes, or the size of a grey image."""
    for name, contents in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, tuple):
            Image.new("RGB", contents, "grey").save(root / name)
        else:
            (root / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return root


def make_recipe(name, data, **overrides):
    """A detector's class, and its settings for the dataset `data`."""
    detector = DETECTORS[name]
    defaults = detector.get_recipe(data) | detector.arch_settings.get(overrides.get("arch"), {})
    return detector, detector.settings_class(**defaults | overrides)


def decode_ideal_maps(detector, settings, sample, size):
    """The polygons that a sample's perfect maps decode to."""
    if not isinstance(sample, Sample):
        sample = Sample("", [Instance(polygon) for polygon in sample])
    maps, input_size = generate_ideal_maps(detector, settings, sample, size)
    return [scale_to_original(polygon, input_size, size) for polygon in detector.decode(maps, settings)[0]]


def score_polygons(ground_truths, detections, protocol="iou"):
    ground_truths = [[i if isinstance(i, Instance) else Instance(i) for i in instances] for instances in ground_truths]
    return compute_metrics(count_matches(list(match_images(ground_truths, detections, protocol))))
