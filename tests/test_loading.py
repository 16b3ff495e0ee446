"""Batches do not depend on the micro-batch size or the worker count, and loader failures raise errors."""

import sys

import numpy as np
import pytest
import torch
from helpers import load_run_checkpoint, run_expecting_error, run_in_process, write_files

from support.datasets.discovery import get_training_samples, read_dataset
from support.errors import UserError
from support.fileio.images import open_image
from support.runtime.dataloader import BatchDataset
from support.runtime.distributed import DistributedContext

CPU = torch.device("cpu")


def get_index_and_random_value(sample, rng):
    open_image(sample.image)
    return {"index": np.array(int(sample.image.stem)), "random_value": rng.random(())}


def make_numbered_samples(root, count, corrupt_indices=()):
    files = {f"{index}.png": b"" if index in corrupt_indices else (4, 4) for index in range(count)}
    write_files(root, files | {"list.tsv": "".join(f"{index}.png\tword\n" for index in range(count))})
    return get_training_samples([read_dataset(root)])


def concatenate_field(steps, name):
    return torch.cat([part[name] for parts in steps for part in parts])


def test_epochs_are_permutations_and_each_sample_has_distinct_random_state(tmp_path):
    dataset = BatchDataset(
        make_numbered_samples(tmp_path, 20), get_index_and_random_value, 50, 0, DistributedContext(CPU)
    )  # batch_size > 20
    loaded = list(dataset.load(range(20), workers=2))
    epochs = concatenate_field(loaded, "index").view(50, 20)
    assert (epochs.sort().values == torch.arange(20)).all() and len(epochs.unique(dim=0)) == 50
    assert len(concatenate_field(loaded, "random_value").unique()) == 1000


def test_worker_loads_one_micro_batch_at_a_time(tmp_path):
    samples, distributed = make_numbered_samples(tmp_path, 20), DistributedContext(CPU, rank=1, world_size=2)
    unsplit, split = (BatchDataset(samples, get_index_and_random_value, 21, 0, distributed, size) for size in (None, 4))
    assert [len(split[index][0]["index"]) for index in range(3)] == [4, 3, 3]
    loaded = list(split.load(range(2, 5), workers=2))
    assert torch.equal(
        concatenate_field(loaded, "random_value"),
        concatenate_field(unsplit.load(range(2, 5), workers=0), "random_value"),
    )
    assert not loaded[0][0]["random_value"].is_shared()  # or many micro-batches would exhaust the file descriptors


def read_first_coordinate(sample, rng):
    return {"x": sample.instances[0].polygon[0, 0]}


def test_workers_share_sample_arrays_with_main_process(synthetic_dataset):
    samples = get_training_samples([read_dataset(synthetic_dataset)])
    loader = BatchDataset(samples, read_first_coordinate, 1, 0, DistributedContext(CPU)).load(range(4), workers=1)
    assert next(loader)[0]["x"] >= 0
    samples.parts[0].arrays["points"][:] = -7  # a worker with a copy would not see this
    assert list(loader)[-1][0]["x"] == -7


def test_unreadable_images_are_reported_and_too_many_raise_error(tmp_path, capsys):
    samples = make_numbered_samples(tmp_path / "few", 8, corrupt_indices=[3])
    for rank in (0, 1):
        indices = concatenate_field(
            BatchDataset(samples, get_index_and_random_value, 8, 0, DistributedContext(CPU, rank, 2)).load(range(6), 0),
            "index",
        )
        assert len(indices) == 24 and 3 not in indices
    assert "3.png: cannot read this image" in capsys.readouterr().out
    dataset = BatchDataset(
        make_numbered_samples(tmp_path / "many", 40, range(15)),
        get_index_and_random_value,
        8,
        0,
        DistributedContext(CPU),
    )
    with pytest.raises(UserError, match="too many images"):
        list(dataset.load(range(5), workers=0))


def test_too_many_unreadable_images_save_checkpoint_and_run_resumes_without_them(pretraining_flags, tmp_path, capsys):
    make_numbered_samples(tmp_path / "data", 40, corrupt_indices=range(1, 12))
    options = pretraining_flags | {
        "data": tmp_path / "data",
        "held_out": 1,
        "steps": 10,
        "validate_every": 99,
        "workers": 1,
    }
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[MASK]\nword\nother")
    options |= {"vocab": tmp_path / "vocab.txt", "out": tmp_path / "run"}
    assert "too many images" in run_expecting_error("pretrain", **options)
    checkpoint = load_run_checkpoint(tmp_path / "run")
    assert (
        f"step {checkpoint['step']}/" in capsys.readouterr().out.split("skipped")[-1]
        and len(checkpoint["unreadable"]) == 11
    )
    for name in [*(f"data/{name}" for name in checkpoint["unreadable"]), "vocab.txt"]:
        (tmp_path / name).unlink()
    run_in_process("pretrain", **options)
    assert load_run_checkpoint(tmp_path / "run")["step"] == 10
    assert not any(line.startswith("skipped") for line in capsys.readouterr().out.splitlines())


def exceed_shared_memory(sample, rng):
    """Shared memory is a file, so a limit on file sizes makes it fail as a full /dev/shm does."""
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    return {"image": np.zeros(10_000)}


@pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's /dev/shm")
def test_full_shared_memory_raises_error(tmp_path):
    with pytest.raises(UserError, match=r"^the loader's workers are out of shared memory.*--workers 0$"):
        next(
            BatchDataset(make_numbered_samples(tmp_path, 2), exceed_shared_memory, 2, 0, DistributedContext(CPU)).load(
                range(3), workers=1
            )
        )
