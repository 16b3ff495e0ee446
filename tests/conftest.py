import multiprocessing
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import SMALL_MODEL, VOCABULARY, run_in_process, run_until

# Tests demand equal bits and start two ranks, so they run on the CPU whatever GPUs there are. torch reads this lazily.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# One thread here and in each script that a test starts, since `make test` runs a test on every core.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# All tests share one fork server, which synthesize.py would otherwise start without the loader's imports.
multiprocessing.set_forkserver_preload(["torchvision", "helpers"])


@pytest.fixture(scope="session", autouse=True)
def use_temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_HOME", str(tmp_path_factory.mktemp("torch")))
        yield


@pytest.fixture(autouse=True)
def reset_seed():
    torch.manual_seed(0)


@pytest.fixture
def tmp_path(tmp_path):
    """Emptied afterwards, since each checkpoint takes over 100 MB."""
    yield tmp_path
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory of real datasets that docs/development.md describes."""
    if not os.environ.get("VLPT_TEST_DATA"):
        pytest.skip("set VLPT_TEST_DATA to test on real data")
    return Path(os.environ["VLPT_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def downloads_enabled():
    if not os.environ.get("VLPT_TEST_DOWNLOADS"):
        pytest.skip("set VLPT_TEST_DOWNLOADS=1 to test with downloads")


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "synthetic"
    run_in_process(
        "synthesize", out=directory, images=24, test_share=0.25, size=96, distinct_words=12, text_height=(14, 24)
    )
    return directory


@pytest.fixture(scope="session")
def pretraining_flags(synthetic_dataset):
    """Flags for a pre-training run of a second or two."""
    vocab = synthetic_dataset.parent / "vocab.txt"
    vocab.write_text("\n".join(VOCABULARY))
    run_flags = {"steps": 4, "batch_size": 4, "log_every": 1, "validate_every": 2, "held_out": 4, "mask_rate": 0.5}
    return SMALL_MODEL | run_flags | {"data": synthetic_dataset, "vocab": vocab, "backbone": "random"}


@pytest.fixture(scope="session")
def pretrained_run(pretraining_flags, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretrained")
    run_in_process("pretrain", **pretraining_flags, out=directory)
    return directory


@pytest.fixture(scope="session")
def interrupted_run(pretraining_flags, tmp_path_factory):
    """A run that was killed after step 3, with a checkpoint from step 2."""
    directory = tmp_path_factory.mktemp("halfway")
    run_until(3, "pretrain", **pretraining_flags, out=directory, save_every=2)
    return directory


@pytest.fixture(scope="session")
def finetuning_flags(synthetic_dataset, pretrained_run):
    run_flags = {"steps": 4, "batch_size": 4, "log_every": 1, "held_out": 2}
    return run_flags | {"data": synthetic_dataset, "backbone": pretrained_run / "ckpt.pt"}


@pytest.fixture(scope="session")
def finetuned_runs(finetuning_flags, tmp_path_factory):
    """Each detector's run directory."""
    directories = {name: tmp_path_factory.mktemp(name) for name in ("east", "psenet", "db")}
    for name, directory in directories.items():
        run_in_process(f"finetune_{name}", **finetuning_flags, out=directory)
    return directories
