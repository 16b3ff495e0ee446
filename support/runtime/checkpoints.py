"""Read and write checkpoints. Files are loaded with `weights_only=True`, so none can run code."""

import dataclasses
import math
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from support.errors import UserError, require
from support.fileio.files import atomic_write

FORMAT_VERSION = 1
MAX_WEIGHT = torch.finfo(torch.float16).max


def save_torch_file(contents: dict[str, Any], path: Path) -> None:
    with atomic_write(path) as stream:
        torch.save(contents, stream)


def load_torch_file(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"{path} is not a file; check the path (a run's checkpoint is its ckpt.pt)")
    try:
        with warnings.catch_warnings(action="ignore"):
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a corrupt file can make the unpickler raise almost any exception
        raise UserError(f"{path} is truncated, corrupt or not a file of plain weights; copy it again") from error
    require(isinstance(contents, dict), f"{path} holds no named weights; give a ckpt.pt or a state dict")
    version = contents.get("format_version", FORMAT_VERSION)
    require(version == FORMAT_VERSION, f"{path} has format version {version}; upgrade vlpt-std to read it")
    return contents


def load_checkpoint(path: Path, *kinds: str) -> dict[str, Any]:
    """One of our checkpoints. `kinds` are the accepted ones: "pretrain", or detectors' names."""
    contents = load_torch_file(path)
    is_checkpoint = contents.keys() >= {"format_version", "kind", "model", "settings"}
    actual = f"a checkpoint of kind {contents['kind']}" if is_checkpoint else "a plain state dict"
    message = f"{path} holds {actual}; a checkpoint of kind {' or '.join(kinds)} is required here"
    require(is_checkpoint and contents["kind"] in kinds, message)
    return contents


def build_settings[T](settings_class: type[T], values: dict[str, Any]) -> T:
    """An instance of the dataclass, from those of `values` that it has fields for."""
    names = {field.name for field in dataclasses.fields(settings_class)}  # type: ignore[arg-type]
    return settings_class(**{name: value for name, value in values.items() if name in names})


def find_diverged_tensor(weights: dict[str, Tensor]) -> str | None:
    """The name of a tensor that is not finite, or of a parameter so large that the next pass would overflow."""
    for name, values in weights.items():
        limit = math.inf if name.endswith(("running_mean", "running_var")) else MAX_WEIGHT
        if values.is_floating_point() and not torch.linalg.vector_norm(values, math.inf).item() < limit:
            return name
    return None


def load_weights(model: nn.Module, weights: dict[str, Tensor], source: object) -> None:
    """Strict loading: no tensor may be missing, unexpected or diverged. `source` names the file in errors."""
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).split("\n")[1].strip()[:120]
        raise UserError(f"{source} does not fit this network ({cause}...); check the file and the flags") from error
    name = find_diverged_tensor(weights)
    require(not name, f"{source} holds diverged weights ({name}); use an earlier file, or train with a lower --lr")
