import io
import random

import numpy as np
import pytest
from helpers import import_oracle

from benchmarks.inputs import write_synthtext
from support.datasets import synthtext
from support.datasets.discovery import read_dataset
from support.errors import UserError
from support.fileio.matfile import read_cell_arrays

scipy_io = import_oracle("scipy.io")


def make_cells(*values, shape=(1, -1)):
    array = np.empty(len(values), object)
    for i, value in enumerate(values):
        array[i] = value
    return array.reshape(shape)


def assert_equals_scipy(contents, names):
    reference = scipy_io.loadmat(io.BytesIO(contents))
    actual = {
        name: (shape, list(values)) for name, shape, values in read_cell_arrays(io.BytesIO(contents), names, "test")
    }
    assert actual.keys() == set(names)
    for name, (shape, values) in actual.items():
        assert shape == reference[name].shape
        for value, expected in zip(values, reference[name].ravel(order="F"), strict=True):
            if isinstance(value, list):
                assert value == expected.tolist()
            else:
                np.testing.assert_array_equal(value, expected, strict=True)


def serialize_with_scipy(variables, compressed):
    stream = io.BytesIO()
    scipy_io.savemat(stream, variables, do_compression=compressed)
    return stream.getvalue()


@pytest.mark.parametrize("compressed", [False, True])
def test_read_cell_arrays_equals_scipy(compressed):
    rng = np.random.default_rng(0)
    numbers = [rng.uniform(0, 99, rng.integers(1, 5, rng.integers(2, 4))).astype(t) for t in "bBhHiIqQfd" * 30]
    text = make_cells("a", "", "naïve 路", np.array(["ab\ncd ", "efghij"]), np.zeros((0, 0)), "x:", shape=(3, 2))
    variables = {"skipped": np.eye(300), "numbers": make_cells(*numbers), "t": text}
    assert_equals_scipy(serialize_with_scipy(variables, compressed), ["t", "numbers"])


def test_read_cell_arrays_equals_scipy_on_real_files(real_data_directory):
    mat_path = real_data_directory / "labels/synthtext-first-record.mat"
    assert_equals_scipy(mat_path.read_bytes(), ["imnames", "wordBB", "txt"])
    sample = read_dataset(mat_path).splits["train"][0]
    assert sample.name == "8/ballet_106_0.jpg" and len(sample.words) == len(sample.instances) == 15
    paths = [*real_data_directory.glob("labels/totaltext-test/*.mat"), *real_data_directory.glob("totaltext/**/*.mat")]
    assert len(paths) >= 300
    for path in paths:
        assert_equals_scipy(path.read_bytes(), ["polygt"])


def test_synthtext_pairs_words_with_boxes(tmp_path):
    one_box, three_boxes = np.array([[1, 5, 5, 1], [2, 2, 4, 4]], "f"), np.arange(24.0).reshape(2, 4, 3)
    variables = {
        "txt": make_cells(np.array(["Solo  "]), np.array(["a b\n", "12,5"])),
        "wordBB": make_cells(one_box, three_boxes),
    }
    scipy_io.savemat(
        tmp_path / "gt.mat", variables | {"imnames": make_cells("1/a.jpg", "2/b.jpg")}, do_compression=True
    )
    first, second = read_dataset(tmp_path).splits["train"]
    assert (first.image, first.words, second.words) == (tmp_path / "1/a.jpg", ["Solo"], ["a", "b", "12,5"])
    assert first.instances[0].polygon.tolist() == [[1, 2], [5, 2], [5, 4], [1, 4]]
    assert second.instances[2].polygon.tolist() == three_boxes[:, :, 2].T.tolist()


def test_synthtext_index_is_cached_and_rebuilt_when_stale_or_corrupt(tmp_path, monkeypatch):
    (directory := tmp_path / "SynthText").mkdir()
    write_synthtext(directory / "gt.mat", 30)
    assert_equals_scipy((directory / "gt.mat").read_bytes(), ["imnames", "wordBB", "txt"])
    directory.chmod(0o555)
    parse_calls, parse_samples = [], synthtext._parse_samples
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(synthtext, "_parse_samples", lambda path: parse_calls.append(1) or parse_samples(path))

    def read_counts():
        return len(read_dataset(directory).splits["train"]), len(parse_calls)

    assert read_counts() == read_counts() == (30, 1) and list(directory.iterdir()) == [directory / "gt.mat"]
    index_path = next(tmp_path.rglob("*.npz"))
    index_path.write_bytes(index_path.read_bytes()[:-50])
    assert read_counts() == (30, 2)
    with np.load(index_path) as index:
        arrays = {name: values.astype(object) for name, values in index.items()}
    np.savez(index_path, **arrays)  # a complete index, but pickled arrays are never loaded
    assert read_counts() == (30, 3)
    write_synthtext(directory / "gt.mat", 31)
    assert read_counts() == (31, 4)
    directory.chmod(0o755)


@pytest.mark.parametrize("compressed", [False, True])
def test_corrupt_mat_file_parses_or_raises_user_error(tmp_path, compressed):
    row = ["x:", np.array([[1, 5, 5]], "h"), "y:", np.array([[2, 2, 4]], "h"), "word", "c"]
    variables = {"polygt": make_cells(*row, *row, shape=(2, 6)), "imnames": make_cells("a.jpg"), "txt": make_cells("w")}
    original = serialize_with_scipy(variables | {"wordBB": make_cells(np.ones((2, 4)))}, compressed)
    rng, error_count = random.Random(0), 0
    for trial in range(600):
        corrupted = bytearray(original[: rng.randrange(len(original))] if trial % 5 == 0 else original)
        for _ in range(2 * (len(corrupted) > 128)):
            corrupted[rng.randrange(128, len(corrupted))] = rng.choice([0, 1, 14, 255, rng.randrange(256)])
        (path := tmp_path / ("gt.mat" if trial % 3 == 0 else "poly_gt_a.mat")).write_bytes(corrupted)
        try:
            read_dataset(path, require_images=False)
        except UserError as error:
            error_count += path.name in str(error)
    assert error_count > 100
