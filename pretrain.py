"""Pre-train a text detection backbone from images and their words (sections 3.2 and 4.1).

torchrun --nproc_per_node 8 pretrain.py      the paper's run: SynthText, 120K steps, batch 800
python pretrain.py                           the same run on one device, a micro-batch at a time
python pretrain.py --data data/icdar2015 --arch resnet18 --image-size 256 --batch-size 16 --steps 200
"""

import math
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from data import ImageTextTransform, WordPiece, check_captions, collate_pairs, rotate_images
from losses import (
    compute_itc_logits,
    compute_itc_loss,
    compute_mlm_loss,
    compute_wip_logits,
    compute_wip_loss,
    mine_negatives,
)
from model import VLPT, ModelConfig, freeze_batch_norm_stats
from optimization import compute_gradient_norm, compute_linear_schedule, make_pretraining_optimizer, step_optimizer
from support.cli import Fraction, NonNegativeInt, PositiveFloat, PositiveInt, Range, make_field, parse_flags, run_script
from support.datasets.discovery import get_training_samples, read_training_data
from support.datasets.splits import split_train_validation
from support.errors import require
from support.runtime.dataloader import Batch, BatchDataset
from support.runtime.device import autocast, needs_checkpointing, report_out_of_memory, seed_torch
from support.runtime.distributed import DistributedContext, init_distributed
from support.runtime.resume import PreviousRun
from support.runtime.run import Run
from support.settings import RunSettings, SettingsBuilder, check_image_size

LossName = Literal["itc", "mlm", "wip"]
OUT_OF_MEMORY_REMEDY = "rerun with --checkpointing or a lower --micro-batch-size; the run continues either way"


@dataclass(frozen=True, kw_only=True)
class Settings(ModelConfig, RunSettings):
    data: tuple[str, ...] = make_field(("data/SynthText",), "datasets, or lists of images and words; several are mixed")
    out: str = "runs/pretrain"
    backbone: str = make_field("imagenet", "the ResNet's initial weights: imagenet, random or a file")
    vocab: str = make_field("bert", "bert (uncased), or a file with one WordPiece token on each line")
    losses: tuple[LossName, ...] = make_field(get_args(LossName), "Table 5")
    steps: PositiveInt = make_field(120_000, "the schedule scales with this")
    batch_size: PositiveInt = make_field(800, "over all processes")
    micro_batch_size: PositiveInt = make_field(100, "the maximum number of images in one forward and backward pass")
    lr: PositiveFloat = make_field(1e-4, "the peak learning rate")
    warmup: Fraction = make_field(2500 / 120_000, "as a fraction of the steps")
    weight_decay: Fraction = make_field(0.01, "not on biases, norms and temperatures")
    negatives: PositiveInt = make_field(63, "L, for WIP")
    mask_rate: Fraction = make_field(0.15, "the fraction of tokens that MLM predicts")
    rotation: Annotated[float, Range(0, 180)] = make_field(20.0, "the maximum angle, in degrees")
    held_out: PositiveInt | None = make_field(None, "validation images (default: 20,000, or 5% of a smaller set)")
    snapshot_every: NonNegativeInt = make_field(0, "steps between copies of the ResNet, backbone-STEP.pt; 0 is never")

    def __post_init__(self) -> None:
        check_image_size(self.image_size)
        require(self.width % self.heads == 0, f"--heads {self.heads} must divide --width {self.width}")
        has_negatives = self.batch_size > 1 or "itc" not in self.losses
        require(has_negatives, "ITC needs a --batch-size of 2 or more; to save memory, lower --micro-batch-size")

    def find_unused_fields(self) -> dict[str, str]:
        losses_by_field = {"negatives": "wip", "cross_attention": "mlm"}
        return {name: f"{loss} is not in --losses" for name, loss in losses_by_field.items() if loss not in self.losses}


# ---------------------------------------------------------------- the objective


class ModelWithLoss(nn.Module):
    """The reference implementation of Figure 2 and Eq. (7): one batch on one device."""

    def __init__(self, model: VLPT, settings: Settings) -> None:
        super().__init__()
        self.model, self.settings = model, settings

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        visual, text = self.encode(batch)
        losses = {}
        if "itc" in self.settings.losses:
            losses["itc"] = self.compute_itc_term(self.embed(visual, text), batch["caption_id"])
        if "wip" in self.settings.losses:
            losses["wip"] = compute_wip_loss(self.predict_wip(batch, visual), batch["word_count"])
        if "mlm" in self.settings.losses:
            losses["mlm"] = compute_mlm_loss(*self.predict_mlm(batch, visual, text), batch["masked_count"])
        return {"loss": torch.stack(list(losses.values())).sum()} | losses  # Eq. (7)

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """V (B, S, d) and W (B, K, d). One pass over the masked text serves both ITC and MLM."""
        visual = self.model.image_encoder(rotate_images(batch))
        return visual, self.model.text_encoder(batch["token_ids"], batch["attention_mask"])

    def embed(self, visual: Tensor, text: Tensor) -> Tensor:
        """I and T of Eq. (2), from the two [CLS] tokens: (B, 2, d)."""
        return torch.stack([self.model.itc.project_image(visual[:, 0]), self.model.itc.project_text(text[:, 0])], dim=1)

    def compute_itc_term(self, embeddings: Tensor, caption_ids: Tensor) -> Tensor:
        images, texts = embeddings.unbind(dim=1)
        return compute_itc_loss(compute_itc_logits(images, texts, caption_ids, self.model.itc.temperature))

    def predict_wip(self, batch: Batch, visual: Tensor) -> Tensor:
        """Logits (T, 1 + L). Words are rows of the embedding table: contextual outputs would identify the positive."""
        rows, head = self.model.text_encoder.table.weight, self.model.wip
        image_indices = batch["word_indices"] // self.settings.text_length  # (T,)
        word_ids = batch["word_ids"].flatten()[batch["word_indices"]]  # (T,)
        negatives = mine_negatives(rows, word_ids, batch["negative_mask"][image_indices], self.settings.negatives)
        candidates = torch.cat([word_ids[:, None], negatives], dim=1)  # (T, 1 + L)
        if candidates.numel() < len(rows):  # then it is cheaper to project the candidates than the whole table
            rows = F.embedding(candidates.clamp(min=0).flatten(), rows)
            row_indices = torch.arange(len(rows), device=rows.device).view_as(candidates)
            candidates = row_indices.masked_fill(candidates < 0, -1)
        images = head.project_image(visual[:, 0])
        return compute_wip_logits(images, head.project_text(rows), image_indices, candidates, head.temperature)

    def predict_mlm(self, batch: Batch, visual: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (M, V) and targets (M,), at the masked positions only."""
        hidden = self.model.cross_modal_encoder(text, batch["attention_mask"], visual).flatten(0, 1)  # (B K, d)
        masked_indices = batch["masked_indices"]
        return self.model.mlm_head(hidden[masked_indices]).float(), batch["mlm_targets"].flatten()[masked_indices]


# ---------------------------------------------------------------- micro-batches and multiple ranks


class GradientCache(ModelWithLoss):
    """Gradient accumulation would give ITC only one micro-batch of negatives, which is a different objective.

    So, as in Gao et al. (2021), we first embed all micro-batches without gradient, then recompute each with gradient
    and contrast it with the cached embeddings of the others, on all ranks.
    """

    def __init__(self, model: VLPT, settings: Settings, distributed: DistributedContext, dtype: torch.dtype) -> None:
        super().__init__(model, settings)
        self.distributed, self.autocast = distributed, partial(autocast, distributed.device, dtype)

    def gather_itc_logits(self, embeddings: Tensor, caption_ids: Tensor, size: int, temperature: Tensor) -> Tensor:
        """Logits (N, N) for a global batch of N = `size` pairs, from this rank's."""
        images, texts = self.distributed.all_gather(embeddings, size).unbind(dim=1)
        return compute_itc_logits(images, texts, self.distributed.all_gather(caption_ids, size), temperature)

    def compute_itc_term(self, embeddings: Tensor, caption_ids: Tensor) -> Tensor:
        # Every pass computes the whole loss, so only the last one adds its value and the temperature's gradient.
        is_last, temperature = not self.cached_after, self.model.itc.temperature
        embeddings = torch.cat([*self.cached_before, embeddings, *self.cached_after])
        temperature = temperature if is_last else temperature.detach()
        loss = compute_itc_loss(self.gather_itc_logits(embeddings, caption_ids, self.settings.batch_size, temperature))
        return loss if is_last else loss - loss.detach()

    def compute_gradients(self, ddp: nn.Module, batches: list[Batch], scaler: torch.GradScaler, step: int) -> Batch:
        """Accumulate the global batch's gradient from this rank's micro-batches, and return the losses."""
        seed_dropout, cache = partial(seed_torch, self.settings.seed, step, self.distributed.rank), []
        if len(batches) > 1 and "itc" in self.settings.losses:
            with torch.no_grad(), freeze_batch_norm_stats(self), self.autocast():
                for index, batch in enumerate(batches):
                    seed_dropout(index)
                    cache.append(self.embed(*self.encode(batch)))
        # WIP and MLM are means over the global batch's tokens. DDP also divides by the number of ranks.
        shared = {"caption_id": torch.cat([batch["caption_id"] for batch in batches])}
        for name in ("word_count", "masked_count"):
            count = self.distributed.all_reduce_sum(torch.stack([batch[name] for batch in batches]).sum())
            shared[name] = count / self.distributed.world_size
        totals: Batch = {}
        for index, batch in enumerate(batches):
            seed_dropout(index)  # the same masks as in the first pass
            self.cached_before, self.cached_after = cache[:index], cache[index + 1 :]
            is_last = index == len(batches) - 1
            with ddp.no_sync() if isinstance(ddp, DistributedDataParallel) and not is_last else nullcontext():
                with self.autocast():
                    losses = ddp(batch | shared)
                scaler.scale(losses["loss"]).backward()
            totals = {name: totals.get(name, 0) + loss.detach() for name, loss in losses.items()}
        return totals


# ---------------------------------------------------------------- validation and training


@torch.no_grad()
@torch.compiler.set_stance("force_eager")  # compiling for evaluation would take longer than it saves
def validate_model(objective: GradientCache, dataset: BatchDataset, run: Run) -> None:
    """Log each task's held-out accuracy, and its chance level: the same metric with the images rotated by one."""
    distributed, size, temperature = objective.distributed, dataset.batch_size, objective.model.itc.temperature
    distributed.broadcast_buffers(objective.eval())
    correct_counts, total_counts = Counter[str](), Counter[str]()

    def count_correct(name: str, is_correct: Tensor) -> None:
        correct_counts[name] += int(is_correct.sum())
        total_counts[name] += len(is_correct)

    for batches in run.iterate_validation_batches(dataset):
        caption_ids = torch.cat([batch["caption_id"] for batch in batches])
        with objective.autocast():
            visuals, texts = zip(*map(objective.encode, batches))
            mismatched = torch.cat(visuals).roll(1, dims=0).tensor_split(len(batches))
            for metric, images in (("accuracy", visuals), ("chance", mismatched)):
                embeddings = torch.cat(list(map(objective.embed, images, texts)))
                logits = objective.gather_itc_logits(embeddings, caption_ids, size, temperature)
                for dim in (0, 1):
                    count_correct(f"itc_{metric}", logits.argmax(dim) == torch.arange(size, device=logits.device))
                for batch, visual, text in zip(batches, images, texts):
                    count_correct(f"wip_{metric}", objective.predict_wip(batch, visual).argmax(dim=1) == 0)
                    logits, targets = objective.predict_mlm(batch, visual, text)
                    count_correct(f"mlm_{metric}", logits.argmax(dim=1) == targets)
    tasks = [task for task in ("itc", "wip", "mlm") if task in objective.settings.losses]
    names = [f"{task}_{metric}" for task in tasks for metric in ("accuracy", "chance")]
    counts = distributed.all_reduce_sum(torch.tensor([[correct_counts[name], total_counts[name]] for name in names]))
    metrics = {name: correct / total if total else math.nan for name, (correct, total) in zip(names, counts.tolist())}
    report = [f"{t.upper()} {metrics[f'{t}_accuracy']:.3f} (chance {metrics[f'{t}_chance']:.3f})" for t in tasks]
    run.finish_validation(metrics, f"accuracy: {'  '.join(report)}")


def prepare_pretraining(
    flags: dict[str, Any], distributed: DistributedContext
) -> tuple[Settings, VLPT, BatchDataset, BatchDataset, PreviousRun]:
    """The settings, the model on its device, the training and validation batches, and any run to resume."""
    with distributed.main_process_first():
        previous = PreviousRun(flags.get("out", Settings.out), "pretrain")
        builder = SettingsBuilder(Settings, flags, previous.get_inherited_settings(flags))
        samples = get_training_samples(read_training_data(builder["data"], distributed.print_rank_zero))
        samples = previous.restore_samples(samples)
        tokenizer = WordPiece(previous.read_vocabulary(builder["vocab"]))
        coverage = check_captions(samples, tokenizer)
        builder.layers["file"]["arch"], weights = previous.read_backbone(builder["backbone"], flags.get("arch"))
    settings = builder.build(distributed.print_rank_zero)

    train, held_out = split_train_validation(samples, settings.held_out or min(20_000, max(2, len(samples) // 20)))
    distributed.print_rank_zero(f"{len(train):,} images to train on, {len(held_out):,} held out; {coverage}")
    transform = ImageTextTransform(
        tokenizer, settings.image_size, settings.text_length, settings.mask_rate, settings.rotation
    )
    options = distributed, settings.micro_batch_size, collate_pairs
    train_dataset = BatchDataset(train, transform, settings.batch_size, settings.seed, *options)
    # Validation takes whole batches of fixed pairs, and its chance level needs two images on each rank.
    validation_batch_size = max(min(settings.batch_size, len(held_out)), 2 * distributed.world_size)
    validation_dataset = BatchDataset(held_out, transform, validation_batch_size, 0, *options)

    seed_torch(settings.seed)
    model = VLPT(settings, len(tokenizer.vocabulary), weights)
    model.to(distributed.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    backbone, pixel_count = model.image_encoder.backbone, train_dataset.max_micro_batch_size * settings.image_size**2
    activation_count = pixel_count * (backbone.activations_per_pixel + 85)  # with those of the FPN and the attention
    backbone.checkpointing = needs_checkpointing(settings, distributed.device, activation_count)
    if settings.compile:  # not the text encoder, whose dropout must repeat in the gradient cache's second pass
        model.image_encoder.compile(dynamic=False)
        model.cross_modal_encoder.compile(dynamic=False)
    return settings, model, train_dataset, validation_dataset, previous


def main() -> None:
    flags = parse_flags(Settings, __doc__)
    if "losses" in flags:
        flags["losses"] = tuple(sorted(set(flags["losses"])))
    with init_distributed(flags.get("device", "auto")) as distributed, report_out_of_memory(OUT_OF_MEMORY_REMEDY):
        settings, model, train_dataset, validation_dataset, previous = prepare_pretraining(flags, distributed)
        optimizer = make_pretraining_optimizer(model, settings.lr, settings.weight_decay)
        with Run(previous, settings, model, optimizer, train_dataset, model.image_encoder.backbone) as run:
            objective = GradientCache(model, settings, distributed, run.dtype)
            ddp = distributed.wrap_ddp(objective, find_unused_parameters=set(settings.losses) != set(Settings.losses))
            if run.is_validation_pending:
                validate_model(objective, validation_dataset, run)
            for step, micro_batches in run.iterate_batches():
                losses = objective.compute_gradients(ddp, micro_batches, run.scaler, step)
                temperatures = {"itc_temperature": model.itc.temperature, "wip_temperature": model.wip.temperature}
                gradient_norm = run.synchronize_step(losses, compute_gradient_norm(optimizer, run.scaler), temperatures)
                warmup_steps = round(settings.warmup * settings.steps)
                learning_rate = settings.lr * compute_linear_schedule(step, settings.steps, warmup_steps)
                is_finite = step_optimizer(optimizer, run.scaler, learning_rate, gradient_norm)
                model.itc.clip_temperature()
                model.wip.clip_temperature()
                run.log_step(learning_rate, is_finite)
                if run.start_validation():
                    validate_model(objective, validation_dataset, run)
                run.save_checkpoint_if_due()
                run.exit_if_signaled()


if __name__ == "__main__":
    run_script(main)
