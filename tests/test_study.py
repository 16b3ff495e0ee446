import json
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import load_run_checkpoint, make_box, run_expecting_error, run_in_process
from PIL import Image

from benchmarks import study
from support.datasets.structures import Instance, Sample


def test_backgrounds_exclude_tiles_overlapping_labels(tmp_path):
    pixels = np.zeros((500, 730), np.uint8)
    pixels[100:120, 230:260] = pixels[300:320, 500:520] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    labels = [Instance(make_box(230, 100, 260, 120), "A"), Instance(make_box(500, 300, 520, 320), "###", True)]
    study.crop_backgrounds([Sample("a.png", labels, root=tmp_path)], tmp_path / "out")
    tiles = sorted((tmp_path / "out").iterdir())
    assert [tile.stem for tile in tiles] == ["0000-0-240", "0000-240-240", "0000-480-0"]
    assert all(np.array(Image.open(tile)).max() == 0 for tile in tiles)


def test_table_reports_mean_standard_deviation_and_gain():
    scores = {("imagenet", 9, seed): f for seed, f in enumerate([0.50, 0.52, 0.54])}
    scores |= {("vlpt", 9, seed): f for seed, f in enumerate([0.51, 0.50, 0.52])}
    rows = study.format_table(SimpleNamespace(starts=("imagenet", "vlpt"), labelled=(9,), seeds=(0, 1, 2)), scores)
    assert rows.splitlines()[2:] == [
        "| 9 | ImageNet | 52.0 ± 2.0 |  | 50.0, 52.0, 54.0 |",
        "| 9 | Pre-trained on words | 51.0 ± 1.0 | -1.0 | 51.0, 50.0, 52.0 |",
    ]


@pytest.fixture
def executed_scripts(monkeypatch, capsys):
    """Run the study's scripts in this process, to import torch only once. Return the list of their names."""
    names = []

    def run_stage_script(settings, name, flags, log_path):
        names.append(name)
        run_in_process(name, *flags)
        return capsys.readouterr().out.splitlines()[-1]

    monkeypatch.setattr(study, "run_stage_script", run_stage_script)
    return names


def test_study_runs_and_resumes(executed_scripts, pretraining_flags, tmp_path, monkeypatch, capsys):
    dataset_flags = {"images": 8, "test_share": 0.25, "size": 480, "words_per_image": 1, "text_height": (20, 22)}
    run_in_process("synthesize", out=tmp_path / "d", **dataset_flags)
    options = ["--data", tmp_path / "d", "--out", tmp_path]
    options += ["--backbone", "random", "--vocab", pretraining_flags["vocab"]]
    options += "--labelled 3 --seeds 1 --held-out 2 --images 20 --jobs 1 --vlpt-steps 1 --region-steps 2".split()
    options += ["--finetune-steps", 1, "--finetune-flags", "--batch-size 2 --test-size 64"]
    monkeypatch.setattr(study, "COMMON_PRETRAINING_FLAGS", "--arch resnet18 --image-size 64 --batch-size 2")
    monkeypatch.setattr("signal.signal", lambda *_: None)  # only the main thread may install signal handlers
    monkeypatch.setattr("sys.argv", ["study", *map(str, options)])
    study.main()
    first_output = capsys.readouterr().out.splitlines()[-5:]
    assert {tile.name[:4] for tile in tmp_path.glob("inputs/backgrounds/*")} == {"0000", "0001", "0002", "0003"}
    runs = {start: tmp_path / f"test-{start}-3-seed1-batch-size-2-test-size-64" for start in study.STARTS}
    state_dicts = [load_run_checkpoint(directory)["model"] for directory in runs.values()]
    assert [weights["backbone.bn1.num_batches_tracked"] for weights in state_dicts] == [1, 2, 3]
    assert [weights["probability.1.num_batches_tracked"] for weights in state_dicts] == [1, 1, 3]
    assert json.loads((runs["vlpt"] / "scores.json").read_text())["images"] == 2

    executed_scripts.clear()
    study.main()
    assert capsys.readouterr().out.splitlines()[-5:] == first_output and set(executed_scripts) == {
        "pretrain",
        "finetune_db",
    }
    assert "was generated with different settings" in run_expecting_error("benchmarks/study", *options, "--images", 30)


def test_failed_stage_is_reported_and_cancels_pending_stages(synthetic_dataset, tmp_path):
    options = {
        "data": synthetic_dataset,
        "out": tmp_path,
        "starts": "imagenet",
        "labelled": 3,
        "seeds": (0, 1),
        "jobs": 1,
    }
    assert "absent.pt is not a file" in run_expecting_error("benchmarks/study", **options, backbone="absent.pt")
    assert [log_path.name for log_path in tmp_path.glob("*.log")] == ["test-imagenet-3-seed0.log"]
