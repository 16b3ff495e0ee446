"""GradientCache against its reference implementation, and the logs, checkpoints and errors of pretrain.py."""

import copy
import math
import re
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gradients import (
    DISABLED_SCALER,
    DISTRIBUTED_CASES,
    LOSS_SUBSETS,
    compute_first_gradients,
    copy_gradients,
    prepare_first_step,
)
from helpers import (
    SMALL_MODEL,
    VOCABULARY,
    load_run_checkpoint,
    read_run_log,
    run_expecting_error,
    run_in_process,
    start_process,
    wait_for_exit,
    write_files,
)
from PIL import Image

from data import ImageTextTransform, WordPiece, collate_pairs
from model import VLPT, ModelConfig
from optimization import compute_linear_schedule, make_pretraining_optimizer
from pretrain import ModelWithLoss, Settings
from support.datasets.discovery import read_dataset
from support.runtime.device import seed_torch
from support.runtime.distributed import DistributedContext
from support.runtime.outputs import read_log

CPU = DistributedContext(torch.device("cpu"))
TASKS = ("itc", "wip", "mlm")


def assert_equal_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():  # attention's key bias has a gradient of 0, hence the absolute tolerance
        assert (actual[name] - values).norm() <= 2e-3 * values.norm() + 1e-6, name


@cache
def compute_reference_gradients(data_directory, losses, batch_size):
    """ModelWithLoss's gradients and losses for step 0, from one pass over the whole batch."""
    objective, (batch,) = prepare_first_step(data_directory, CPU, losses=losses, batch_size=batch_size)
    reference = ModelWithLoss(objective.model, objective.settings)
    values = reference(batch)
    values["loss"].backward()
    return copy_gradients(reference) | {name: value.detach() for name, value in values.items()}


@pytest.mark.parametrize(("losses", "micro_batch_size"), [(TASKS, 5), *((losses, 2) for losses in LOSS_SUBSETS)])
def test_gradient_cache_matches_reference(synthetic_dataset, losses, micro_batch_size):
    """A batch of 5, as one micro-batch or as three of 2, 2 and 1."""
    expected = compute_reference_gradients(synthetic_dataset, losses, 5)
    assert_equal_gradients(compute_first_gradients(synthetic_dataset, CPU, losses, 5, micro_batch_size), expected)
    assert all(expected[f"model.{task}.log_tau"].abs() > 1e-4 for task in set(losses) - {"mlm"})
    assert expected["loss"].item() == pytest.approx(sum(expected[task].item() for task in losses))  # Eq. (7)


def test_gradient_cache_on_two_ranks_matches_reference(synthetic_dataset, tmp_path):
    wait_for_exit(start_process("tests/gradients", processes=2, data=synthetic_dataset, out=tmp_path))
    for rank in (0, 1):
        for (losses, batch_size, _), actual in zip(DISTRIBUTED_CASES, torch.load(tmp_path / f"{rank}.pt"), strict=True):
            assert_equal_gradients(actual, compute_reference_gradients(synthetic_dataset, losses, batch_size))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradient_cache_repeats_dropout_and_updates_batch_norm_once(synthetic_dataset, checkpointing):
    objective, micro_batches = prepare_first_step(
        synthetic_dataset, CPU, losses=("itc",), batch_size=8, micro_batch_size=4, dropout=0.3
    )
    reference, embeddings = ModelWithLoss(copy.deepcopy(objective.train().model), objective.settings), []
    objective.model.image_encoder.backbone.checkpointing = checkpointing
    objective.compute_gradients(objective, micro_batches, DISABLED_SCALER, 5)
    for index, batch in enumerate(micro_batches):  # without a cache: both micro-batches' graphs at once
        seed_torch(0, 5, 0, index)
        embeddings.append(reference.embed(*reference.encode(batch)))
    caption_ids = torch.cat([batch["caption_id"] for batch in micro_batches])
    reference.compute_itc_term(torch.cat(embeddings), caption_ids).backward()
    assert_equal_gradients(
        *({n: p.grad for n, p in m.named_parameters() if p.grad is not None} for m in (objective, reference))
    )
    torch.testing.assert_close(dict(objective.named_buffers()), dict(reference.named_buffers()))


def test_batch_of_empty_captions_has_zero_losses(synthetic_dataset):
    objective, _ = prepare_first_step(synthetic_dataset, CPU, batch_size=2)
    transform, rng = ImageTextTransform(WordPiece(VOCABULARY), 64, 6, 0.5, 20), np.random.default_rng(0)
    samples = list(read_dataset(synthetic_dataset).splits["test"])[:2]
    pairs = [transform(replace(sample, instances=[]), rng) for sample in samples]
    batch = {name: torch.from_numpy(values) for name, values in collate_pairs(pairs).items()}
    losses = objective.compute_gradients(objective.train(), [batch], DISABLED_SCALER, 0)
    assert [loss.item() for loss in losses.values()] == [0] * 4
    assert all(p.grad.isfinite().all() for p in objective.parameters())  # DDP needs a gradient for every parameter


def test_no_tensor_is_created_on_the_default_device(synthetic_dataset):
    objective, micro_batches = prepare_first_step(synthetic_dataset, CPU, batch_size=4, micro_batch_size=2)
    expected = objective.compute_gradients(objective, micro_batches, DISABLED_SCALER, 0)
    with torch.device("meta"):  # as in a GPU run, the default device differs from the model's
        assert objective.compute_gradients(objective, micro_batches, DISABLED_SCALER, 0) == expected


def test_default_settings_match_paper():
    settings = Settings()
    assert (settings.steps, settings.batch_size, settings.lr) == (120_000, 800, 1e-4)
    assert (settings.negatives, settings.mask_rate, settings.rotation) == (63, 0.15, 20)
    warmup_steps = round(settings.warmup * settings.steps)
    factors = [compute_linear_schedule(step, settings.steps, warmup_steps) for step in (0, 1249, 2499, 61_250, 119_999)]
    assert factors == pytest.approx([1 / 2500, 0.5, 1, 0.5, 1 / 117_500])
    model = VLPT(ModelConfig(**SMALL_MODEL), len(VOCABULARY))
    optimizer = make_pretraining_optimizer(model, settings.lr, settings.weight_decay)
    weight_decays = {p: group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    for name, parameter in model.named_parameters():
        assert weight_decays[parameter] == (0.01 if parameter.ndim > 1 else 0), name
    assert weight_decays[model.itc.log_tau] == weight_decays[model.image_encoder.backbone.bn1.weight] == 0


def test_run_writes_log_and_checkpoint(pretrained_run):
    records, checkpoint = read_run_log(pretrained_run), load_run_checkpoint(pretrained_run)
    assert [record["step"] for record in records] == [1, 2, 2, 3, 4, 4]
    assert [record["lr"] for record in records if "lr" in record] == pytest.approx([1e-4, 0.75e-4, 0.5e-4, 0.25e-4])
    assert records[0]["mlm"] == pytest.approx(math.log(len(VOCABULARY)), abs=0.3)
    assert records[-1].keys() == {"step"} | {f"{task}_{metric}" for task in TASKS for metric in ("accuracy", "chance")}
    assert records[0]["itc_temperature"] == records[0]["wip_temperature"] == pytest.approx(0.07)
    assert 0.1 < read_log(pretrained_run / "log.jsonl")[0]["peak_memory_gb"] < 100
    assert checkpoint["vocabulary"] == VOCABULARY and checkpoint["format_version"] == 1


def test_training_clips_both_temperatures(pretraining_flags, interrupted_run, tmp_path):
    """Resumed from step 2 with temperatures of 0.001, step 3 uses that value, and step 4 the minimum of 0.01."""
    checkpoint = load_run_checkpoint(interrupted_run)
    for task in ("itc", "wip"):
        checkpoint["model"][f"{task}.log_tau"].fill_(math.log(0.001))
    torch.save(checkpoint, tmp_path / "ckpt.pt")
    shutil.copy(interrupted_run / "log.jsonl", tmp_path)
    run_in_process("pretrain", **pretraining_flags, out=tmp_path)
    records = [record for record in read_run_log(tmp_path) if "lr" in record and record["step"] > 2]
    weights = load_run_checkpoint(tmp_path)["model"]
    for task in ("itc", "wip"):
        assert [record[f"{task}_temperature"] for record in records] == pytest.approx([0.001, 0.01], rel=1e-3)
        assert weights[f"{task}.log_tau"].exp().item() == pytest.approx(0.01, rel=1e-3)


def test_logged_gradient_norm_matches_adam_first_moment(pretraining_flags, tmp_path):
    run_in_process("pretrain", **pretraining_flags | {"steps": 1}, out=tmp_path)
    moments = [state["exp_avg"].flatten() for state in load_run_checkpoint(tmp_path)["optimizer"]["state"].values()]
    expected = torch.cat(moments).double().norm().item() / (1 - 0.9)  # after one step, m = (1 - beta1) g
    assert read_run_log(tmp_path)[0]["grad_norm"] == pytest.approx(expected, rel=1e-3)


def test_snapshots_contain_the_backbone_of_their_step(pretraining_flags, interrupted_run, tmp_path):
    run_in_process("pretrain", **pretraining_flags | {"validate_every": 99}, snapshot_every=2, out=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("backbone-*")) == ["backbone-000002.pt", "backbone-000004.pt"]
    for name, directory in (("backbone-000002.pt", interrupted_run), ("backbone-000004.pt", tmp_path)):
        torch.testing.assert_close(torch.load(tmp_path / name), torch.load(directory / "backbone.pt"), rtol=0, atol=0)


@pytest.mark.parametrize("vocabulary_size", [len(VOCABULARY), 5000])
def test_wip_logits_match_per_word_loop_in_both_projection_branches(synthetic_dataset, vocabulary_size):
    objective, (batch,) = prepare_first_step(synthetic_dataset, CPU, batch_size=6, negatives=7)
    table = objective.model.text_encoder.table = torch.nn.Embedding(vocabulary_size, 32)
    negative_mask = batch["negative_mask"] = F.pad(batch["negative_mask"], (0, vocabulary_size - len(VOCABULARY)))
    visual, head, expected = torch.randn(6, 17, 32), objective.model.wip, []
    for image_index, position in (batch["word_ids"] >= 0).nonzero():
        word_id = batch["word_ids"][image_index, position]
        nearest_ids = torch.cosine_similarity(table(word_id), table.weight, dim=-1).argsort(descending=True)
        candidates = torch.cat([word_id[None], nearest_ids[negative_mask[image_index, nearest_ids]][:7]])
        similarities = head.project_text(table(candidates)) @ head.project_image(visual[image_index, 0])
        expected.append(similarities / head.temperature)
    assert (8 * len(expected) < vocabulary_size) == (vocabulary_size == 5000)  # the two branches
    torch.testing.assert_close(objective.predict_wip(batch, visual), torch.stack(expected), rtol=1e-4, atol=1e-4)


class PoolingBackbone(torch.nn.Module):
    """A stub for the ResNet, whose 11M parameters dominate a step's time: C2..C5 from average-pooled pixels."""

    channels, activations_per_pixel = (8, 8, 8, 8), 0

    def __init__(self, arch, weights):
        super().__init__()
        self.stem = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1), torch.nn.BatchNorm2d(8))

    def forward(self, images):
        features = self.stem(F.avg_pool2d(images, 4))
        return [F.avg_pool2d(features, 2**k) for k in range(4)]


def test_validation_tells_learning_from_chance(pretraining_flags, tmp_path, monkeypatch):
    """Each image has one of 4 colours and a one-word caption, which is either determined by it or independent of it."""
    monkeypatch.setattr("model.Backbone", PoolingBackbone)
    colours, words = ["red", "lime", "blue", "white"], ["exit", "open", "sale", "stop"]
    colour_indices = [(index + index // 4) % 4 for index in range(128)]
    for index, colour_index in enumerate(colour_indices):
        Image.new("RGB", (8, 8), colours[colour_index]).save(tmp_path / f"{index:03}.png")
    flags = pretraining_flags | {"steps": 80, "batch_size": 8, "lr": 2e-3, "held_out": 64, "validate_every": 99}
    flags |= {"mask_rate": 0.4, "rotation": 0, "dropout": 0, "decoder_layers": 1, "log_every": 99}

    def train_and_validate(name, word_indices, **overrides):
        captions = "".join(f"{index:03}.png\t{words[word_index]}\n" for index, word_index in enumerate(word_indices))
        write_files(tmp_path, {f"{name}.tsv": captions})
        run_in_process("pretrain", **flags | overrides | {"data": tmp_path / f"{name}.tsv"}, out=tmp_path / name)
        return read_run_log(tmp_path / name)[-1]

    dependent = train_and_validate("dependent", colour_indices)
    independent = train_and_validate("independent", [index // 32 for index in range(128)], steps=40)
    # Masking replaces the word in 36% of the captions, which limits ITC's expected accuracy to about 0.73.
    for task, min_accuracy in (("itc", 0.6), ("wip", 0.9), ("mlm", 0.9)):
        assert dependent[f"{task}_accuracy"] >= min_accuracy and dependent[f"{task}_chance"] <= 0.4, (task, dependent)
        assert independent[f"{task}_accuracy"] <= independent[f"{task}_chance"] + 0.2, (task, independent)


@pytest.mark.parametrize("ablation", [{"original_fpn": True}, {"cross_attention": False}, {"losses": ["wip", "itc"]}])
def test_ablations_run_on_mixed_datasets(pretraining_flags, synthetic_dataset, tmp_path, ablation, capsys):
    write_files(tmp_path, {"custom/a.png": (40, 30), "custom/list.csv": "a.png,exit 路\n"})
    overrides = {"steps": 1, "data": [synthetic_dataset, tmp_path / "custom/list.csv"]}
    run_in_process("pretrain", **pretraining_flags | overrides | ablation, out=tmp_path)
    output, weights = capsys.readouterr().out, load_run_checkpoint(tmp_path)["model"]
    assert "15 images to train on, 4 held out" in output
    assert float(re.search(r"([\d.]+)% of tokens are unknown", output)[1]) > 0
    assert ("mlm" in read_run_log(tmp_path)[0]) == ("losses" not in ablation)
    assert ("image_encoder.fpn.smooth.0.weight" in weights) == ("original_fpn" in ablation)
    assert any("cross_attention" in name for name in weights) == ("cross_attention" not in ablation)


def test_unusable_data_raises_error(pretraining_flags, tmp_path):
    write_files(tmp_path / "illegible", {"1.png": (9, 9), "1.txt": "0,0,5,0,5,5,0,5,###"})
    write_files(tmp_path / "unknown", {"1.png": (9, 9), "l.csv": "1.png,路标"})
    for name, expected in (("illegible", "no image has a transcription"), ("unknown", "--vocab")):
        assert expected in run_expecting_error("pretrain", **pretraining_flags | {"data": tmp_path / name})
    message = run_expecting_error("pretrain", data=tmp_path / "missing")
    assert str(tmp_path / "missing") in message and "https://" in message and "synthesize.py" in message


def test_torchrun_trains_validates_and_saves_on_real_images(real_data_directory, downloads_enabled, tmp_path):
    flags = {"arch": "resnet18", "image_size": 128, "width": 64, "heads": 2, "batch_size": 8, "steps": 3}
    process = start_process("pretrain", processes=2, data=real_data_directory / "icdar2015", out=tmp_path, **flags)
    assert "950 images to train on, 50 held out" in wait_for_exit(process)
    assert load_run_checkpoint(tmp_path)["processes"] == 2
    record = read_run_log(tmp_path)[-1]
    assert record["step"] == 3 and 0 < record["itc_accuracy"] < 1  # 96 predictions at a chance level of 1 / 8 or more


def test_full_size_checkpoint_initializes_full_db_recipe(real_data_directory, downloads_enabled, tmp_path):
    flags = {"data": real_data_directory / "icdar2015", "steps": 2}
    pretraining_directory, finetuning_directory = tmp_path / "pretrain", tmp_path / "db"
    run_in_process("pretrain", **flags, out=pretraining_directory, batch_size=4, micro_batch_size=2, held_out=2)
    assert 0 < read_run_log(pretraining_directory)[0]["loss"] < math.inf
    assert load_run_checkpoint(pretraining_directory)["model"]["image_encoder.pooling.positions"].shape == (1025, 384)
    flags |= {"backbone": pretraining_directory / "ckpt.pt", "batch_size": 2, "schedule": "paper"}
    wait_for_exit(start_process("finetune_db", processes=2, out=finetuning_directory, **flags))
    assert load_run_checkpoint(finetuning_directory)["model"]["backbone.layer4.2.conv2.offsets.weight"].any()
