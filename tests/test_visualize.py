import numpy as np
import pytest
import torch
from helpers import read_run_log, run_expecting_error, run_in_process
from PIL import Image

import visualize
from support.datasets.discovery import read_dataset
from support.datasets.structures import Instance, Sample, SampleSubset
from support.visualization import plot_curves


def test_edit_distance_matches_known_values():
    pairs = [("kitten", "sitting"), ("", "abc"), ("lost", "lost"), ("vote", "note"), ("ab", "ba")]
    assert [visualize.compute_edit_distance(a, b) for a, b in pairs] == [3, 3, 0, 1, 2]


def test_uniform_attention_in_polygon_equals_area_fraction(pretrained_run, synthetic_dataset):
    model = visualize.Pretrained(pretrained_run / "ckpt.pt")
    samples = SampleSubset([read_dataset(synthetic_dataset).splits["test"]])
    model.model.cross_modal_encoder.blocks[1].cross_attention.key.weight.zero_()
    attention, area = visualize.measure_attention_in_polygons(model, samples, visualize.Settings(checkpoint=()))
    assert attention == pytest.approx(area) and 0.03 < area < 0.3


def test_neighbours_are_ranked_by_cosine_similarity(pretrained_run):
    model = visualize.Pretrained(pretrained_run / "ckpt.pt")
    table = model.model.text_encoder.table.weight
    table[8], table[1] = 0.01 * table[6] + 1e-6 * torch.randn(32), table[6]  # "sale" and [unused0] parallel to "exit"
    assert model.find_neighbours(6, model.tokenizer.real_ids)[0] == "sale"
    assert model.find_neighbours(6, np.array([6, 7])) == ["open"]


def test_neighbour_distances_ignore_subword_prefix(pretrained_run):
    samples = [Sample("", [Instance(np.zeros((0, 2)), "stops")])]  # "stop" is 3 edits from "s", and 4 from "##s"
    assert visualize.measure_neighbour_distances(visualize.Pretrained(pretrained_run / "ckpt.pt"), samples) == (3, 3)


def test_script_draws_one_row_per_checkpoint(pretrained_run, synthetic_dataset, tmp_path, capsys):
    options = {
        "checkpoint": [pretrained_run / "ckpt.pt"] * 2,
        "out": tmp_path,
        "image": synthetic_dataset / "test/0000020.jpg",
    }
    run_in_process("visualize", **options, text="exit opens", words=["exit", "opens"], data=synthetic_dataset)
    output = capsys.readouterr().out
    assert output.count("(not a single token)") == output.count("of its attention") == 2
    assert Image.open(tmp_path / "attention.png").size == (3 * 260 - 4, 2 * 276)
    assert Image.open(tmp_path / "curves.png").size == (6 * 324 - 4, 4 * 340)
    assert "--head" in run_expecting_error("visualize", **options, text="exit", head=3)


def test_text_without_image_raises_error(tmp_path):
    assert "--text has no effect" in run_expecting_error("visualize", logs=tmp_path, out=tmp_path, text="exit")


def test_curves_match_detector_log(finetuned_runs, tmp_path, monkeypatch):
    panels, plot = [], plot_curves
    monkeypatch.setattr("support.visualization.plot_curves", lambda curves: panels.append(curves) or plot(curves))
    run_in_process("visualize", logs=finetuned_runs["db"], out=tmp_path)
    records = read_run_log(finetuned_runs["db"])
    assert panels[0] == {name: [(r["step"], r[name]) for r in records[:4]] for name in ("loss", "bce", "dice", "l1")}
    assert panels[1] == {name: [(4, records[4][name])] for name in ("f_measure", "precision", "recall")}
    assert Image.open(tmp_path / "curves.png").size == (5 * 324 - 4, 2 * 340)
    assert "no logged step" in run_expecting_error(
        "visualize", logs=finetuned_runs["db"] / "examples.jpg", out=tmp_path
    )
