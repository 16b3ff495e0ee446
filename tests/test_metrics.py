import json
import zipfile

import numpy as np
import pytest
from helpers import make_box, run_expecting_error, run_in_process, score_polygons, write_files

from support.datasets.discovery import get_image_key, read_dataset
from support.datasets.results import write_submission
from support.datasets.structures import Instance, Sample
from support.errors import UserError

WORD = make_box(0, 0, 100, 10)


def compute_counts(ground_truths, detections, protocol="iou"):
    metrics = score_polygons([ground_truths], [detections], protocol)
    return tuple(metrics[name] for name in ("recall_credit", "precision_credit", "truths", "detections"))


def test_iou_protocol_matches_first_detection_above_threshold():
    assert compute_counts([WORD], [make_box(0, 0, 50, 10)]) == (0, 0, 1, 1)  # IoU must exceed 0.5
    assert compute_counts([WORD], [make_box(0, 0, 51, 10)[::-1], WORD]) == (1, 1, 1, 2)  # anticlockwise; a duplicate
    # A ground truth matches the first detection, not the one with the highest IoU.
    assert compute_counts([WORD, make_box(0, 0, 50, 10)], [make_box(0, 0, 60, 10), WORD]) == (1, 1, 2, 2)
    assert compute_counts([], []) == (0, 0, 0, 0) and score_polygons([[WORD]], [[]])["f_measure"] == 0


def test_dont_care_overlap_is_computed_per_region():
    halves = [Instance(make_box(0, 0, 50, 10), "###", True), Instance(make_box(50, 0, 100, 10), "###", True)]
    assert compute_counts(halves, [WORD]) == (0, 0, 0, 1)
    # The detection is ignored before matching.
    assert compute_counts([*halves, Instance(WORD)], [make_box(0, 0, 99, 10)]) == (0, 0, 1, 0)


def test_degenerate_polygons_match_reference_scorers():
    self_intersecting = np.array([[0, 0], [100, 10], [100, 0], [0, 10.0]])  # area 0, intersection area 500
    assert compute_counts([WORD], [self_intersecting]) == (1, 1, 1, 1)  # 500 / (1000 + 0 - 500)
    assert compute_counts([WORD, WORD[:1]], [WORD[:2], WORD[:1], WORD[:0], WORD]) == (1, 1, 2, 4)


def test_deteval_protocol_credits_splits_and_merges():
    halves = [make_box(0, 0, 50, 10), make_box(50, 0, 100, 10)]
    assert compute_counts([WORD], [make_box(0, 0, 71, 10)], "deteval") == (1, 1, 1, 1)
    assert compute_counts([WORD], [make_box(0, 0, 70, 10)], "deteval") == (0, 0, 1, 1)
    assert compute_counts([WORD], halves, "deteval") == (0.8, 1.6, 1, 2)
    assert compute_counts(halves, [WORD], "deteval") == (1.6, 0.8, 2, 1)
    assert compute_counts([WORD, WORD], [WORD], "deteval") == (2, 2, 2, 1)


def test_ctw_protocol_matches_at_threshold_and_counts_once():
    assert compute_counts([WORD], [make_box(0, 0, 50, 10)], "ctw") == (1, 1, 1, 1)
    assert compute_counts([WORD, WORD], [WORD, WORD], "ctw") == (1, 1, 2, 2)  # the first detection consumes both


def test_evaluate_parses_and_validates_result_files(tmp_path, capsys):
    line = "0,0,100,0,100,10,0,10"
    write_files(tmp_path, {f"gt/gt_{name}.txt": f"{line},A" for name in "ab"})
    write_files(
        tmp_path, {"results/res_a.txt": f"\ufeff{line.replace(',', ', ')},0.9\r\n\r\n", "results/README.txt": "notes"}
    )
    run_in_process("evaluate", results=tmp_path / "results", data=tmp_path / "gt", json=True)
    output = capsys.readouterr()
    assert [json.loads(output.out)[name] for name in ("precision", "recall", "protocol")] == [1, 0.5, "iou"]
    assert "1 images have no result file" in output.err
    write_files(tmp_path, {"results/res_b.txt": f"{line}\n1,2,3,nan,5,6"})
    assert "res_b.txt, line 2" in run_expecting_error("evaluate", results=tmp_path / "results", data=tmp_path / "gt")
    for malformed in (f"{line},n/a,5", line[:-3]):
        write_files(tmp_path, {"results/res_b.txt": malformed})
        assert "line 1: expected" in run_expecting_error("evaluate", results=tmp_path / "results", data=tmp_path / "gt")
    write_files(tmp_path, {"results/res_c.txt": line})
    assert "match no label (res_c.txt)" in run_expecting_error(
        "evaluate", results=tmp_path / "results", data=tmp_path / "gt"
    )


def test_excessive_pair_or_crossing_count_raises_error():
    with pytest.raises(UserError, match="too many pairs"):
        compute_counts([WORD] * 1001, [WORD] * 10_000)
    with pytest.raises(UserError, match="not valid text contours"):
        compute_counts([WORD], [np.random.default_rng(0).uniform(0, 50, (1000, 2))])


def test_submission_contains_clockwise_integer_quads(tmp_path):
    pentagon = np.insert(WORD, 1, [50, 1], axis=0)
    samples = [Sample("test/img_7.jpg", []), Sample("ts_img_00001.png", []), Sample("img_8.jpg", [])]
    write_submission(tmp_path / "s.zip", samples, [([WORD[::-1] + 0.3], [0.9]), ([pentagon], [0.75]), ([], [])])
    with zipfile.ZipFile(tmp_path / "s.zip") as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == {
            "res_img_7.txt": b"0,0,100,0,100,10,0,10\r\n",
            "res_img_00001.txt": b"0,0,100,0,100,10,0,10,0.75\r\n",
            "res_img_8.txt": b"",
        }


@pytest.mark.parametrize(
    ("results", "labels", "protocol", "expected"),
    [  # from the reference scorers
        ("icdar2015-pixellink", "icdar2015", "iou", (0.8289, 0.8166, 0.8227, 1696, 1696, 2077, 2046)),
        ("icdar2015-pixellink", "labels/icdar2015-test.zip", None, (0.8289, 0.8166, 0.8227, 1696, 1696, 2077, 2046)),
        ("icdar2015-pixellink", "formats/paddleocr", None, (0.8289, 0.8166, 0.8227, 1696, 1696, 2077, 2046)),
        ("totaltext-baseline", "labels/totaltext-test", None, (0.7869, 0.6861, 0.7330, 1512.2, 1520.2, 2204, 1932)),
        ("totaltext-baseline", "labels/totaltext-test", "iou", (0.8043, 0.7051, 0.7515, 1554, 1554, 2204, 1932)),
        ("ctw1500-ctd", "labels/ctw1500-test", None, (0.7497, 0.8162, 0.7815, 2504, 2504, 3068, 3340)),
    ],
)
def test_metrics_match_reference_scorers_on_published_results(
    real_data_directory, capsys, results, labels, protocol, expected
):
    run_in_process(
        "evaluate",
        results=real_data_directory / f"results/{results}.zip",
        data=real_data_directory / labels,
        protocol=protocol,
        json=True,
    )
    assert tuple(round(value, 4) for value in list(json.loads(capsys.readouterr().out).values())[:7]) == expected


@pytest.mark.parametrize("tool", ["icdar", "db", "paddle", "labelme", "mmocr"])
def test_icdar2015_metrics_are_equal_in_every_annotation_format(real_data_directory, tmp_path, capsys, tool):
    samples, files, entries = list(read_dataset(real_data_directory / "icdar2015").splits["test"]), {}, []
    for sample in samples:
        name, labels = sample.image.name, [(p.tolist(), p.ravel().tolist(), t, d) for p, t, d in sample.instances]
        if tool in ("icdar", "db"):
            path = f"{name[:-4]}.txt" if tool == "icdar" else f"test_gts/{name}.txt"
            files[path] = "".join(f"{','.join(map(str, coordinates))},{text}\n" for _, coordinates, text, _ in labels)
        elif tool == "labelme":
            files[f"{name[:-4]}.json"] = json.dumps({"shapes": [{"label": t, "points": p} for p, _, t, _ in labels]})
        elif tool == "paddle":
            entries.append(f"{name}\t{json.dumps([{'transcription': t, 'points': p} for p, _, t, _ in labels])}")
            files["Label.txt"] = "\n".join(entries)
        else:
            entries.append({"img_path": name, "instances": [{"polygon": f, "ignore": d} for _, f, _, d in labels]})
    write_files(tmp_path, files or {"textdet_test.json": json.dumps({"data_list": entries})})
    (converted,) = read_dataset(tmp_path, require_images=False).splits.values()
    by_name = {get_image_key(sample.image.name): sample.instances for sample in converted}
    for sample in samples:
        for actual, expected in zip(by_name[sample.image.stem], sample.instances, strict=True):
            assert np.array_equal(actual.polygon, expected.polygon) and actual.dont_care == expected.dont_care
            assert actual.text == ("" if tool == "mmocr" else expected.text)
    run_in_process("evaluate", results=real_data_directory / "results/icdar2015-pixellink.zip", data=tmp_path)
    assert "F 0.8227  (matched 1696 of 2077 truths, 1696 of 2046" in capsys.readouterr().out
