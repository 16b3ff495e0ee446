"""Checkpoints of released format versions must keep opening. format_1.json lists what format 1 holds."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import ROOT, format_flags, load_run_checkpoint, run_in_process, run_until

import predict
import visualize

FORMAT_1 = json.loads(Path(__file__).with_name("format_1.json").read_text())
FORMAT_1_COMMIT = "da649c1"
# Runs that release's scripts in one process. A run whose directory is named "stopped" gets SIGTERM in step 2.
RELEASE_DRIVER = """
import contextlib, json, runpy, signal, sys
from support.training import Run

def update_and_signal(run, *arguments, update=Run.update):
    update(run, *arguments)
    if run.step == 2 and run.out.name == "stopped":
        signal.raise_signal(signal.SIGTERM)

Run.update = update_and_signal
for sys.argv in json.loads(sys.argv[1]):
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as error:
        assert error.code == 143, error.code
"""


def get_script_name(kind):
    return kind if kind == "pretrain" else f"finetune_{kind}"


def list_shapes(weights):
    """In order, since the optimizer's state is indexed by position. The ResNet's names are torchvision's."""
    return [f"{name} {list(values.shape)}" for name, values in weights.items() if "backbone." not in name]


def flatten_parameters(checkpoint):
    return torch.cat([values.flatten() for name, values in checkpoint["model"].items() if name.endswith("weight")])


@pytest.mark.parametrize("kind", FORMAT_1)
def test_checkpoint_with_only_format_1_entries_opens_and_resumes(
    kind, pretraining_flags, pretrained_run, finetuning_flags, finetuned_runs, tmp_path
):
    is_pretraining, released = kind == "pretrain", FORMAT_1[kind]
    flags = pretraining_flags if is_pretraining else finetuning_flags
    run_until(4, get_script_name(kind), **flags, save_every=3, out=tmp_path)
    current = load_run_checkpoint(tmp_path)
    assert current["step"] == 3 and list_shapes(current["model"]) == released["tensors"]
    contents = {name: current[name] for name in released["entries"].split()} | {"format_version": 1}
    contents["settings"] = {name: current["settings"][name] for name in released["settings"].split()}
    torch.save(contents, tmp_path / "ckpt.pt")
    if is_pretraining:
        torch.testing.assert_close(visualize.Pretrained(tmp_path / "ckpt.pt").model.state_dict(), current["model"])
    else:
        assert vars(predict.load(tmp_path / "ckpt.pt").network.settings).items() >= contents["settings"].items()
    run_in_process(get_script_name(kind), **flags, out=tmp_path)
    expected = load_run_checkpoint(pretrained_run if is_pretraining else finetuned_runs[kind])["model"]
    torch.testing.assert_close(load_run_checkpoint(tmp_path)["model"], expected, rtol=0, atol=0)


@pytest.mark.skipif(not os.environ.get("VLPT_TEST_RELEASES"), reason="set VLPT_TEST_RELEASES=1 to run old releases")
@pytest.mark.parametrize("kind", FORMAT_1)
def test_run_stopped_by_the_release_finishes_and_its_detector_predicts(
    kind, pretraining_flags, finetuning_flags, synthetic_dataset, tmp_path
):
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", FORMAT_1_COMMIT])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(tmp_path / "release")
    flags = pretraining_flags | {"original_fpn": True} if kind == "pretrain" else finetuning_flags
    flags = flags | {"precision": "fp32"} | ({"deformable": "pretrained"} if kind == "db" else {})
    script, image_path = get_script_name(kind), next(synthetic_dataset.glob("test/*.jpg"))
    commands = [[f"{script}.py", *format_flags(**flags, out=tmp_path / name)] for name in ("stopped", "finished")]
    thresholds = {"min_score": 0} | ({"threshold": 0.25} if kind == "db" else {})  # the maps are faint after 4 steps
    if kind != "pretrain":
        predict_flags = format_flags(checkpoint=tmp_path / "finished/ckpt.pt", out=tmp_path, **thresholds)
        commands.append(["predict.py", str(image_path), *predict_flags])
    subprocess.run([sys.executable, "-c", RELEASE_DRIVER, json.dumps(commands)], cwd=tmp_path / "release", check=True)

    stopped = load_run_checkpoint(tmp_path / "stopped")
    run_in_process(script, **flags, out=tmp_path / "stopped")
    actual, expected = (load_run_checkpoint(tmp_path / name) for name in ("stopped", "finished"))
    assert (stopped["step"], actual["step"]) == (2, 4) and actual["data"] == expected["data"]
    assert actual["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    if kind == "pretrain":  # WIP's gradient is summed in another order, so compare the error with the steps' size
        before, after, reference = (flatten_parameters(contents) for contents in (stopped, actual, expected))
        assert (after - reference).norm() < 0.02 * (before - reference).norm()
    else:
        torch.testing.assert_close(actual["model"], expected["model"], rtol=0, atol=0)
        expected_polygons = json.loads((tmp_path / "predictions.jsonl").read_text())["polygons"]
        polygons, _ = predict.load(tmp_path / "finished/ckpt.pt", **thresholds)(image_path)
        assert [polygon.round(2).tolist() for polygon in polygons] == expected_polygons
        assert polygons or kind == "psenet"  # whose kernels' threshold, 0.5, is fixed
