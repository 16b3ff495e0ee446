"""Learning-rate schedules, parameter groups and the optimizer step, for all four training scripts."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from detection import Detector, DetectorSettings


def compute_linear_schedule(step: int, step_count: int, warmup_steps: int) -> float:
    """The learning rate's factor at `step`, counted from 0: linearly up to 1, then linearly down to 0."""
    return (step + 1) / warmup_steps if step < warmup_steps else (step_count - step) / (step_count - warmup_steps)


def compute_learning_rate(step: int, settings: DetectorSettings) -> float:
    """Fine-tuning: our warm-up and linear decay, or the paper's polynomial or step decay."""
    if settings.schedule == "short":
        return settings.lr * compute_linear_schedule(step, settings.steps, settings.steps // 20)
    if settings.milestones == (0,):
        return settings.lr * (1 - step / settings.steps) ** 0.9
    return settings.lr * 0.1 ** sum(step >= round(fraction * settings.steps) for fraction in settings.milestones)


def make_pretraining_optimizer(model: nn.Module, learning_rate: float, weight_decay: float) -> torch.optim.Optimizer:
    decayed = [p for p in model.parameters() if p.ndim > 1]
    not_decayed = [p for p in model.parameters() if p.ndim <= 1]  # biases, norms and temperatures
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": not_decayed, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, learning_rate, betas=(0.9, 0.98), eps=1e-8, fused=True)


def make_detector_optimizer(model: Detector, settings: DetectorSettings) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [p for name, p in model.named_parameters() if not name.startswith("backbone.")]},
        {"params": list(model.backbone.parameters()), "lr_factor": settings.backbone_lr},
    ]
    options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay, "fused": True}
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.99, **options)
    return (torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW)(groups, **options)


def compute_gradient_norm(optimizer: torch.optim.Optimizer, scaler: torch.GradScaler) -> Tensor:
    """Remove fp16's loss scale from the gradients, and return their L2 norm. After DDP it is equal on all ranks."""
    scaler.unscale_(optimizer)
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    return nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])


def step_optimizer(
    optimizer: torch.optim.Optimizer, scaler: torch.GradScaler, learning_rate: float, gradient_norm: float
) -> bool:
    """Apply the gradients if they are finite, and return whether they were."""
    if is_finite := math.isfinite(gradient_norm):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * group.get("lr_factor", 1.0)
        optimizer.step()
    scaler.update()
    optimizer.zero_grad()
    return is_finite
