"""The examples of docs/export.md, run as printed; and the package, installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, format_flags, import_oracle, load_run_checkpoint, make_recipe, run_in_process, write_files
from PIL import Image

import predict
from model import Backbone

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
BACKBONE_EXAMPLE, LIBRARY_EXAMPLE, ONNX_EXPORT_EXAMPLE, ONNX_INFERENCE_EXAMPLE = EXAMPLES


def test_backbone_gives_equal_features_in_torchvision_and_timm(pretrained_run):
    import_oracle("timm")
    code = BACKBONE_EXAMPLE.replace("runs/pretrain", pretrained_run.as_posix()).replace("resnet50", "resnet18")
    exec(code, namespace := {})
    prefix, images = "image_encoder.backbone.", torch.randn(1, 3, 64, 96)
    weights = load_run_checkpoint(pretrained_run)["model"]
    weights = {name.removeprefix(prefix): values for name, values in weights.items() if name.startswith(prefix)}
    expected = Backbone("resnet18", weights).eval()(images)
    torch.testing.assert_close(namespace["pyramid"].eval()(images), expected)
    torch.testing.assert_close(namespace["resnet"].eval()(images), expected[-1].mean(dim=(2, 3)))


def save_untrained_detector(name, path):
    """With BatchNorm statistics that fit, and a DB that has deformable layers with non-zero offsets."""
    overrides = {"deformable": "pretrained"} if name == "db" else {}
    detector, settings = make_recipe(name, "icdar2015", arch="resnet18", schedule="short", test_size=80, **overrides)
    network = detector(settings)
    for key, values in network.state_dict().items():
        if "offsets" in key:
            values.normal_(std=0.01)
    for _ in range(10):
        network(torch.randn(2, 3, 64, 64))
    weights = network.state_dict()
    torch.save({"format_version": 1, "kind": name, "settings": vars(settings), "model": weights, "data": 0}, path)


@pytest.mark.parametrize("name", ["east", "psenet", "db"])
def test_onnx_example_gives_the_same_maps_and_polygons(name, finetuning_flags, tmp_path, monkeypatch):
    """The image is resized, and to another size than the exported one. EAST is trained until it detects its word."""
    import_oracle("onnxscript"), import_oracle("onnxruntime")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "vlpt_std", SimpleNamespace(load=predict.load))
    run_in_process(
        "synthesize", out="data", images=1, size=64, words_per_image=1, distinct_words=5, text_height=(20, 22)
    )
    Image.open("data/train/0000000.jpg").resize((141, 133)).save("photo.jpg", quality=95)
    if name == "east":
        flags = {"data": "data", "held_out": 0, "steps": 40, "log_every": 40, "min_score": 0.6}
        run_in_process("finetune_east", **finetuning_flags | flags, out=".")
    else:
        save_untrained_detector(name, "detector.pt")
    exec((ONNX_EXPORT_EXAMPLE + ONNX_INFERENCE_EXAMPLE).replace("runs/db-icdar2015/", ""), namespace := {})

    predictor, expected_maps = predict.load("detector.pt", precision="fp32"), []
    predictor.network.register_forward_hook(lambda module, inputs, maps: expected_maps.append(maps))
    expected_polygons, _ = predictor("photo.jpg")
    np.testing.assert_allclose(namespace["maps"], expected_maps[0], rtol=0.02, atol=0.01)  # resizing rounds differently
    images = torch.from_numpy(namespace["pixels"]).permute(2, 0, 1)[None]
    np.testing.assert_allclose(namespace["maps"], predictor.network(images).detach(), rtol=1e-3, atol=1e-4)
    if name == "east":
        assert expected_polygons
        np.testing.assert_allclose(np.clip(namespace["polygons"], 0, (141, 133)), expected_polygons, atol=1)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_works_beside_a_programs_own_modules(downloads_enabled, pretraining_flags, tmp_path, source):
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}

    def run_command(*command):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    checkout = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "runs", "data", "build", "*.egg-info")
    shutil.copytree(ROOT, checkout, ignore=ignored)
    if source == "wheel":  # built from the source distribution
        run_command(sys.executable, "-m", "build", "--outdir", ".", checkout)
        package = next(tmp_path.glob("*.whl"))
    else:
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-ma"]):
            run_command("git", "-C", checkout, *arguments)
        package = f"git+{checkout.as_uri()}"
    run_command(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", package)
    shutil.rmtree(checkout)
    assert {path.name.split("-")[0] for path in tmp_path.glob("site/*")} == {"vlpt_std", "bin"}
    user_modules = ("model.py", "data.py", "losses.py", "predict.py", "finetune_db.py", "support/__init__.py")
    write_files(tmp_path, dict.fromkeys(user_modules, "raise SystemExit('imported a module of the user')"))

    tool = tmp_path / "site/bin/vlpt-std"
    assert run_command(tool, "evaluate", "--help").startswith("usage: vlpt-std evaluate")
    run_command(tool, "synthesize", *format_flags(out="d", images=20, size=96, distinct_words=9, text_height=(14, 20)))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    run_command(*torchrun, "-m", "vlpt_std", "pretrain", *format_flags(**pretraining_flags | {"data": "d"}, workers=1))
    flags = format_flags(backbone="runs/pretrain/ckpt.pt", data="d", steps=2, batch_size=2, workers=1, threshold=1e-6)
    run_command(tool, "finetune_db", *flags, "--min-score", "0")
    assert "protocol iou" in run_command(tool, "evaluate", *format_flags(checkpoint="runs/db-custom/ckpt.pt", data="d"))
    run_command(tool, "predict", "d/test", "--checkpoint", "runs/db-custom/ckpt.pt")
    assert len((tmp_path / "runs/predictions/predictions.jsonl").read_text().splitlines()) == 1
    shutil.copy(next(tmp_path.glob("d/test/*.jpg")), tmp_path / "photo.jpg")
    program = LIBRARY_EXAMPLE.replace("icdar2015", "custom") + "import vlpt_std.model; print(len(polygons))"
    assert run_command(sys.executable, "-c", program) == "1\n"  # at that threshold, the whole image
