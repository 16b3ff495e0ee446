import json
import math
import random
import zipfile

import numpy as np
import pytest
from helpers import make_box, write_files
from PIL import Image

from support.datasets.discovery import get_training_samples, read_dataset
from support.errors import UserError
from support.fileio import files
from support.fileio.images import open_image

QUAD, POINTS, IMAGE_SIZE = "100,200,180,200,180,220,100,220", make_box(100, 200, 180, 220).tolist(), (8, 8)
HEXAGON = "100,200,140,190,180,200,180,220,140,210,100,220"
FLAT_POINTS = np.ravel(POINTS).tolist()


def read_instances(root, require_images=True):
    splits = read_dataset(root, require_images).splits
    return {
        (split, sample.name): [(i.polygon.tolist(), i.text, i.dont_care) for i in sample.instances]
        for split, samples in splits.items()
        for sample in samples
    }


def read_single_image(root, labels):
    """Write a dataset of one image with `labels`, and return its instances."""
    (instances,) = read_instances(write_files(root, {"a.jpg": IMAGE_SIZE} | labels)).values()
    return instances


def make_paddle_line(path, text="A"):
    return f"{path}\t{json.dumps([{'transcription': text, 'points': POINTS}])}\n"


FORMATS = {
    "icdar": {"gt_a.txt": f"{QUAD},A\n{QUAD},###\n"},
    "bom and crlf": {"a.txt": f"\ufeff\r\n{QUAD.replace(',', '.0, ')}, A \r\n\r\n,,,,,,,,\r\n{QUAD},###"},
    "db": {"a.jpg.txt": f"{QUAD},A\n{QUAD},###\n"},
    "mlt": {"gt_a.txt": f"{QUAD},Latin,A\n{QUAD},None,###\n"},
    "td500": {"a.gt": "0 0 100 200 80 20 0 A\r\n1 1 100 200 80 20 0.0 ###\r\n"},
    "total-text": {
        "poly_gt_a.txt": "x: [[100 180  180\n 100]], y: [[200 200 220 220]], ornt: [u'h'], transcriptions: [u'A']\n"
        "x: [[100 180 180 100]], y: [[200 200 220 220]],\nornt: [u'#'], transcriptions: [u'#']"
    },
    "ctw xml": {
        "a.xml": f"<Annotations><image><box><label>A</label><segs>{QUAD}</segs></box>"
        f"<box><label>###</label><segs>{QUAD}</segs></box></image></Annotations>"
    },
    "paddle": {
        "Label.txt": "old\\a.jpg\t" + json.dumps([{"transcription": t, "points": POINTS} for t in ("A", "###")]),
        "fileState.txt": "C:\\old\\a.jpg\t1\n",
    },
    "paddle, csv-quoted": {
        "Label.txt": 'a.jpg\t"{}"'.format(
            json.dumps([{"transcription": t, "points": POINTS} for t in ("A", "###")]).replace('"', '""')
        )
    },
    "labelme": {
        "a.json": json.dumps(
            {
                "imagePath": "stale.jpg",
                "shapes": [
                    {"label": "A", "points": POINTS, "shape_type": "polygon"},
                    {"label": "###", "points": [POINTS[2], POINTS[0]], "shape_type": "rectangle"},
                ],
            }
        )
    },
    "textocr": {
        "TextOCR_0.1.json": json.dumps(
            {
                "imgs": {"x": {"file_name": "images/a.jpg"}},
                "anns": {t: {"image_id": "x", "points": FLAT_POINTS, "utf8_string": t} for t in ("A", ".")},
            }
        )
    },
}


@pytest.mark.parametrize("name", FORMATS)
def test_all_formats_parse_to_same_instances(tmp_path, name):
    assert read_single_image(tmp_path, FORMATS[name]) == [(POINTS, "A", False), (POINTS, "###", True)]


def test_both_mmocr_formats_are_parsed(tmp_path):
    new = {"data_list": [{"img_path": "a.jpg", "instances": [{"polygon": FLAT_POINTS, "ignore": True}]}]}
    old = {
        "images": [{"id": 4, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 4, "segmentation": [FLAT_POINTS], "iscrowd": 1}],
    }
    for name, labels in (("new", new), ("old", old)):
        assert read_single_image(tmp_path / name, {"textdet.json": json.dumps(labels)}) == [(POINTS, "", True)]


TEXTS = [
    "12,500",
    ",",
    "1",
    "#1",
    "2015,2016",
    "36,000,000",
    "1,2,GO",
    "110,250,300",
    "Latin",
    "####",
    "a.jpg",
    "路 标",
]


@pytest.mark.parametrize("text", TEXTS)
def test_ambiguous_transcription_is_parsed_as_text(tmp_path, text):
    assert read_single_image(tmp_path, {"a.txt": f"{QUAD},{text}\n{QUAD},word"})[0] == (POINTS, text, False)
    if text != "1":  # also as the dataset's only label
        assert read_single_image(tmp_path, {"a.txt": f"{QUAD},{text}"}) == [(POINTS, text, False)]


def test_vertex_count_is_inferred_per_line(tmp_path):
    def parse_lines(text):
        instances = read_single_image(tmp_path, {"a.jpg.txt": text})
        return [(len(points), text, dont_care) for points, text, dont_care in instances]

    assert parse_lines(f"{HEXAGON},2015\n{QUAD},12,500\n{HEXAGON},###") == [
        (6, "2015", False),
        (4, "12,500", False),
        (6, "###", True),
    ]
    assert parse_lines(f"{HEXAGON}\n{QUAD}") == [(6, "", False), (4, "", False)]
    assert parse_lines(f"{QUAD},1\n{QUAD},0") == [(4, "###", True), (4, "", False)]
    assert parse_lines("0,0,40,0,80,0,80,20,40,20,0,20,edge") == [(6, "edge", False)]
    assert parse_lines("0,0,40,0,80,0,80,20,0,20,edge") == [(5, "edge", False)]


def test_both_ctw1500_formats_are_parsed(tmp_path):
    offsets = np.array([[x, y] for y, xs in ((0, range(0, 70, 10)), (9, range(60, -10, -10))) for x in xs])
    absolute = ",".join(map(str, (offsets + (5, 7)).ravel()))
    old = {
        "test/text_image/1001.jpg": IMAGE_SIZE,
        "test/text_label_circum/1001.txt": f"5,7,65,16,{','.join(map(str, offsets.ravel()))}",
    }
    new = {"test_images/1001.jpg": IMAGE_SIZE, "test_labels/0001001.txt": f"{absolute},####a,1\n{absolute},#######"}
    points = (offsets + (5, 7)).tolist()
    assert read_instances(write_files(tmp_path / "a", old)) == {
        ("test", "test/text_image/1001.jpg"): [(points, "", False)]
    }
    assert [*read_instances(write_files(tmp_path / "b", new)).values()] == [
        [(points, "a,1", False), (points, "###", True)]
    ]
    assert {read_dataset(tmp_path / name).benchmark for name in "ab"} == {"ctw1500"}


def test_td500_rotates_clockwise_about_centre(tmp_path):
    ((points, _, _),) = read_single_image(tmp_path, {"a.gt": f"0 0 0 0 40 20 {math.pi / 2}"})
    assert np.round(points).tolist() == [[30, -10], [30, 30], [10, 30], [10, -10]]


@pytest.mark.parametrize(
    "layout",
    [
        ("ch4_{s}ing_images/img_1.jpg", "ch4_{s}ing_localization_transcription_gt/gt_img_1.txt"),
        ("ICDAR_2015/{s}_img/img_1.jpg", "ICDAR_2015/{s}_gt/gt_img_1.txt"),
        ("{s}_images/img_1.JPG", "{s}_gts/img_1.JPG.txt"),
        ("Images/{S}/img1.jpg", "Groundtruth/Polygon/{S}/poly_gt_img1.txt"),
        ("Groundtruth/{s}/a.jpg", "Groundtruth/{s}/a.txt"),
        ("{s}/rect_1.jpg", "{s}/rect_1.txt"),
        ("{s}/路 标.png", "{s}/路 标.txt"),
        ("{s}/images/a.1.jpg", "{s}/labels/a.1.txt"),
        ("images/{s}/{s}1.jpg", "labels/{s}1.txt"),
    ],
)
def test_splits_are_inferred_from_relative_paths(tmp_path, layout):
    root, expected = tmp_path / "test" / "train_totaltext", {}
    for split in ("train", "test"):
        image, labels = (path.format(s=split, S=split.title()) for path in layout)
        write_files(root, {image: IMAGE_SIZE, labels: f"{QUAD},{split}", f"{split}_list.txt": "img_1.jpg\n"})
        expected[split, image] = [(POINTS, split, False)]
    assert read_instances(root) == expected and read_dataset(root).benchmark == "custom"


def test_total_text_masks_and_rectangle_labels_are_ignored(tmp_path):
    ignored_files = {
        "Groundtruth/Pixel/Train/img1.jpg": IMAGE_SIZE,
        "Groundtruth/Rectangular/Train/rect_gt_img1.txt": "1,2,3,4,A",
    }
    write_files(
        tmp_path,
        {"Images/Train/img1.jpg": IMAGE_SIZE, "Groundtruth/Train/poly_gt_img1.txt": f"{QUAD},A"} | ignored_files,
    )
    assert read_instances(tmp_path) == {("train", "Images/Train/img1.jpg"): [(POINTS, "A", False)]}
    assert not read_dataset(tmp_path).notes


def test_labels_match_by_name_and_unmatched_files_are_reported(tmp_path):
    ignored_files = dict.fromkeys([".DS_Store", "._a.1.jpg", "Thumbs.db", "readme.txt"], b"\xff") | {"x.json": "{}"}
    labels = {f"{name}.txt": f"{QUAD},{name}" for name in ("a.1", "a.2", "gone", "b.jpg", "b.png", "c", "gt_c")}
    images = dict.fromkeys(["a.1.jpg", "a.2.jpg", "a.0.jpg", "b.jpg", "b.png", "c.jpg", "gt_c.jpg"], IMAGE_SIZE)
    actual = {
        name: instances[0][1]
        for (_, name), instances in read_instances(write_files(tmp_path, ignored_files | labels | images)).items()
    }
    assert actual == {
        "a.1.jpg": "a.1",
        "a.2.jpg": "a.2",
        "b.jpg": "b.jpg",
        "b.png": "b.png",
        "c.jpg": "c",
        "gt_c.jpg": "gt_c",
    }
    notes = read_dataset(tmp_path).notes
    assert notes == [
        "1 labels have no image and are skipped: gone.txt",
        "1 images have no labels and are skipped: a.0.jpg",
    ]


def test_duplicate_names_in_td500_and_tr400_match_within_directory(tmp_path):
    for width, directory in enumerate(("TD500/train", "TD500/test", "TR400/TR400"), 1):
        write_files(tmp_path, {f"{directory}/IMG_1.JPG": IMAGE_SIZE, f"{directory}/IMG_1.gt": f"0 0 0 0 {width} 9 0"})
    samples = get_training_samples([read_dataset(tmp_path)])
    assert [(s.name, s.instances[0].polygon[1, 0]) for s in samples] == [
        ("TD500/train/IMG_1.JPG", 1),
        ("TR400/TR400/IMG_1.JPG", 3),
    ]


def test_colocated_label_does_not_match_image_in_other_directory(tmp_path):
    write_files(tmp_path, {"day1/a.jpg": IMAGE_SIZE, "day1/b.jpg": IMAGE_SIZE, "day1/b.txt": f"{QUAD},B"})
    write_files(tmp_path, {"day2/a.txt": f"{QUAD},A", "day2/c.jpg": IMAGE_SIZE, "day2/c.txt": f"{QUAD},C"})
    assert [name for _, name in read_instances(tmp_path)] == ["day1/b.jpg", "day2/c.jpg"]


def test_validation_split_is_training_data_for_mlt_but_not_textocr(tmp_path):
    for split in ("training", "validation"):
        write_files(
            tmp_path,
            {f"a/ch8_{split}_images/img_1.gif": IMAGE_SIZE, f"a/ch8_{split}_gt_v2/gt_img_1.txt": f"{QUAD},Korean,a,b"},
        )
    for split in ("train", "val"):
        labels = json.dumps({"imgs": {split: {"file_name": f"train/{split}.jpg"}}, "anns": {}})
        write_files(tmp_path, {f"b/train_images/{split}.jpg": IMAGE_SIZE, f"b/TextOCR_0.1_{split}.json": labels})
    assert [s.words for s in get_training_samples([read_dataset(tmp_path / "a")])] == [["a,b"], ["a,b"]]
    assert [s.name for s in get_training_samples([read_dataset(tmp_path / "b")])] == ["train_images/train.jpg"]
    assert list(read_instances(tmp_path / "b")) == [
        ("train", "train_images/train.jpg"),
        ("val", "train_images/val.jpg"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "pics/a.jpg\tEXIT 12,500\npics/b.jpg\t\n",
        '\ufeffpath,words\r\n"pics\\a.jpg","EXIT 12,500"\r\n,\r\n\r\npics\\b.jpg,\r\n',
        "My photos;;\nimage;text;\npics/a.jpg;EXIT 12,500;\n;;\npics/b.jpg;;\n",
        'id,words,image,seen\n1,"EXIT\n12,500",C:\\old\\pics\\a.jpg,2020\n2,,C:\\old\\pics\\b.jpg,2021\n',
        "image,words\npics/a.jpg,EXIT 12,500\npics/b.jpg\n",
        "pics/a.jpg\tEXIT\t12,500\npics/b.jpg\n",
        "./pics/a.jpg; EXIT\n./pics/a.jpg; 12,500\n./pics/b.jpg;\n",
    ],
)
def test_caption_csv_dialects_are_parsed(tmp_path, text):
    write_files(tmp_path, {"pics/a.jpg": IMAGE_SIZE, "pics/b.jpg": IMAGE_SIZE, "list.csv": text})
    for path in (tmp_path, tmp_path / "list.csv"):
        samples = get_training_samples([read_dataset(path)])
        assert [(s.name, s.words) for s in samples] == [("pics/a.jpg", ["EXIT", "12,500"]), ("pics/b.jpg", [])]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"a.txt": f"{QUAD},A\n\n{QUAD.replace('180', 'NaN')},B"}, r"a.txt, line 3: a coordinate is NaN"),
        ({"a.txt": f"{QUAD},A\n1,2,3,4,5,6,7,B"}, "a.txt, line 2: expected 8"),
        ({"a.txt": f"{QUAD},A\n{QUAD},café".encode("latin-1")}, "a.txt, line 2: invalid UTF-8"),
        ({"a.txt": f"{QUAD},A".encode("utf-16")}, "a.txt, line 1: invalid UTF-8"),
        ({"a.txt": "0 0.5 0.5 0.2 0.1"}, "a.txt, line 1: expected 8"),
        ({"a.txt": f"{QUAD},A", "gt/gt_a.txt": f"{HEXAGON},A"}, "different labels"),
        ({"a.txt": f"{QUAD},A", "a.png": IMAGE_SIZE}, "matches both"),
        ({"b.txt": f"{QUAD},A"}, "has an image of the same name"),
        ({"a.json": '{"shapes":\n[,]}'}, "a.json, line 2"),
        ({"a.json": '{"shapes": [{"label": "A"}]}'}, "'points' is missing"),
        ({"a.txt": "1," * 3_000_000}, "exceeds 4 MiB"),
        ({"a.json": "[" * 100_000}, r"a\.json.*(while decoding a JSON array|Expecting value)"),
        ({"a.json": json.dumps({"shapes": [{"label": "A", "points": [[1, 2]] * 2001}]})}, "more than 2000 vertices"),
        ({"a.xml": '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>'}, "entities"),
        ({"l.csv": 'a.jpg,"open\na.jpg,shut\n'}, "never closed"),
        ({"l.csv": "a.jpg,open\na,shut\n"}, "l.csv, line 2: no image path"),
        ({"Label.txt": make_paddle_line("x" * 1000 + "/b.jpg")}, "has an image of the same name"),
        ({"Label.txt": make_paddle_line("a.jpg") + "a.jpg\t[{"}, "Label.txt, line 2"),
    ],
)
def test_invalid_labels_raise_error(tmp_path, labels, message):
    with pytest.raises(UserError, match=message):
        read_single_image(tmp_path, labels)


@pytest.mark.parametrize("method", ["DEFLATED", "BZIP2", "LZMA", "ZSTANDARD"])
def test_corrupt_zip_member_raises_error(tmp_path, method):
    with zipfile.ZipFile(tmp_path / "gt.zip", "w", getattr(zipfile, f"ZIP_{method}")) as archive:
        archive.writestr("gt_a.txt", "0,0,5,0,5,5,0,5,word\n" * 50)
    corrupted = bytearray((tmp_path / "gt.zip").read_bytes())
    corrupted[38:54] = b"\xff" * 16  # the member's data starts after a 30-byte header and its 8-byte name
    (tmp_path / "gt.zip").write_bytes(corrupted)
    with pytest.raises(UserError, match=r"gt_a\.txt: cannot extract"):
        read_dataset(tmp_path / "gt.zip", require_images=False)


def test_zip_over_size_limit_raises_error(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "gt.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("gt/gt_a.txt", f"{QUAD},A" + "\n" * 5000)
        archive.writestr("__MACOSX/gt/._gt_a.txt", b"\xff")
    assert list(read_instances(tmp_path / "gt.zip", require_images=False).values()) == [[(POINTS, "A", False)]]
    monkeypatch.setattr(files, "MAX_ZIP_BYTES", 4000)
    with pytest.raises(UserError, match="exceeds 64 MiB uncompressed"):
        read_dataset(tmp_path / "gt.zip", require_images=False)


@pytest.mark.parametrize("name", FORMATS)
def test_corrupt_labels_parse_or_raise_user_error(tmp_path, name):
    (path, original), rng, error_count = next(iter(FORMATS[name].items())), random.Random(0), 0
    noise = ["", ",", "\n", "[", "]", '"', "nan", "1e999", "null", "{}", "[]", "-", "\t", "\0", "9" * 400, "x:", "../"]
    write_files(tmp_path, {"a.jpg": IMAGE_SIZE})
    for _ in range(250):
        offset = rng.randrange(len(original))
        corrupted = original[:offset] + rng.choice(noise) + original[offset + rng.choice([0, 1, 3, 10, 999]) :]
        write_files(tmp_path, {path: corrupted})
        try:
            for instances in read_instances(tmp_path).values():
                assert all(np.isfinite(points).all() for points, _, _ in instances)
        except UserError:
            error_count += 1
    assert error_count > 20


@pytest.mark.parametrize(
    ("name", "size"), [("labelme", (10, 30)), ("paddle", (10, 30)), ("icdar", (10, 30)), ("td500", (30, 10))]
)
def test_apply_exif_default_depends_on_format(tmp_path, name, size):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 10)).save(write_files(tmp_path, FORMATS[name]) / "a.jpg", exif=exif)
    (sample,) = get_training_samples([read_dataset(tmp_path)])
    assert open_image(sample.image, sample.apply_exif).size == size


def test_declared_size_determines_apply_exif(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 10)).save(tmp_path / "a.jpg", exif=exif)

    def read_sample(width, height):
        entry = {"img_path": "a.jpg", "instances": [], "width": width, "height": height}
        return read_dataset(write_files(tmp_path, {"a.json": json.dumps({"data_list": [entry]})})).splits[""][0]

    assert read_sample(10, 30).apply_exif and not read_sample(30, 10).apply_exif
    with pytest.raises(UserError, match="declares size 60×20"):
        read_sample(60, 20)


@pytest.mark.parametrize(
    ("path", "benchmark", "split", "expected"),
    [
        ("icdar2015", "icdar2015", "train", (1000, 11_886, 7418)),
        ("icdar2015", "icdar2015", "test", (500, 5230, 3153)),
        ("labels/totaltext-test", "totaltext", "", (300, 2548, 344)),
        ("labels/ctw1500-test", "ctw1500", "", (500, 3068, 0)),
    ],
)
def test_real_datasets_have_expected_counts(real_data_directory, path, benchmark, split, expected):
    dataset = read_dataset(real_data_directory / path, require_images=False)
    dont_care = [i.dont_care for sample in dataset.splits[split] for i in sample.instances]
    assert (dataset.benchmark, len(dataset.splits[split]), len(dont_care), sum(dont_care)) == (benchmark, *expected)


@pytest.mark.parametrize("tool", ["paddleocr", "labelme", "mmocr"])
def test_real_third_party_labels_equal_official_labels(real_data_directory, tool):
    def normalize_instances(instances):  # MMOCR stores no text
        return [(points, tool == "mmocr" or text, dont_care) for points, text, dont_care in instances]

    official = {
        (split, name.rpartition("/")[2]): i
        for (split, name), i in read_instances(real_data_directory / "icdar2015").items()
    }
    for (_, name), actual in read_instances(real_data_directory / "formats" / tool, require_images=False).items():
        candidates = [official[split, name.rpartition("/")[2]] for split in ("train", "test")]
        assert normalize_instances(actual) in map(normalize_instances, candidates), name
