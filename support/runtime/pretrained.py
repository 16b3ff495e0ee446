"""Initial weights and vocabularies: downloads with a checksum, and a ResNet extracted from any file of weights."""

from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any, get_args

import torch
import torchvision
from torch import Tensor, nn

from support.datasets.discovery import format_names
from support.errors import UserError, require
from support.fileio.files import list_files
from support.runtime.checkpoints import load_torch_file, load_weights
from support.settings import ResNetName

HUB_URL = "https://huggingface.co"
DOWNLOADS = {  # name -> path on the hub, SHA-256. The ResNets are torchvision's IMAGENET1K_V1.
    "resnet50": (
        "timm/resnet50.tv_in1k/resolve/main/pytorch_model.bin",
        "065b941a162ea3d2ef6b4b5c3f13b8ccdf8b761496d2ee334ad9b09cbca3c4f8",
    ),
    "resnet18": (
        "timm/resnet18.tv_in1k/resolve/main/pytorch_model.bin",
        "19b09237bf0e4694f5807b91b082bd026d9c932ae21174b39583b6aaf2c80901",
    ),
    "vocabulary": (
        "google-bert/bert-base-uncased/resolve/main/vocab.txt",
        "07eced375cec144d27c900241f3e339478dec958f92fddbc551f295c992038a3",
    ),
}
RESNET_MODULES = ("conv1.", "bn1.", "layer1.", "layer2.", "layer3.", "layer4.")
MARKER_KEY = "layer4.0.downsample.0.weight"  # every torchvision-style ResNet has this tensor


def download_file(name: str, flag: str) -> Path:
    """Download once into torch.hub's directory. The file gets its final name only after its checksum is verified."""
    require(name in DOWNLOADS, f"no download is known for {name}; pass its weights with {flag} FILE")
    source, sha256 = DOWNLOADS[name]
    path = Path(torch.hub.get_dir()) / "checkpoints" / f"vlpt-std-{name}-{sha256[:8]}{Path(source).suffix}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(f"{HUB_URL}/{source}", str(path), hash_prefix=sha256)
        except (OSError, RuntimeError, HTTPException) as error:
            remedy = f"try again, or download it another way and pass it with {flag} FILE"
            raise UserError(f"cannot download {HUB_URL}/{source} ({error}); {remedy}") from error
    return path


def read_vocabulary(source: str) -> list[str]:
    path = download_file("vocabulary", "--vocab") if source == "bert" else Path(source)
    require(path.is_file(), f"--vocab {path} is not a file; give a text file with one token on each line")
    return [token for _, token in list_files(path)[0].read_lines()]


def _iterate_tensors(contents: dict[Any, Any], prefix: str = "", depth: int = 2) -> Iterator[tuple[str, Tensor]]:
    """Flatten containers such as {"state_dict": ...}, joining their keys with dots."""
    for name, value in contents.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{name}", value
        elif isinstance(value, dict) and depth:
            yield from _iterate_tensors(value, f"{prefix}{name}.", depth - 1)


def _make_resnet(arch: str) -> nn.Module:
    with torch.device("meta"):
        resnet = torchvision.models.get_model(arch)
    del resnet.fc
    return resnet


def read_backbone(source: str, arch: str | None) -> tuple[str, dict[str, Tensor] | None]:
    """The architecture and weights that `--backbone` and `--arch` (None if not given) specify."""
    if source == "random":
        return arch or "resnet50", None
    path = download_file(arch or "resnet50", "--backbone") if source == "imagenet" else Path(source)
    contents = load_torch_file(path)
    is_detector = "format_version" in contents and contents.get("kind") != "pretrain"
    require(not is_detector, f"{path} is a trained detector; pass it with --init")
    tensors = dict(_iterate_tensors(contents))
    prefixes = [name.removesuffix(MARKER_KEY) for name in tensors if name.endswith(MARKER_KEY)]
    require(prefixes, f"{path} holds no torchvision-style ResNet (no key ends in {MARKER_KEY}); check the file")
    require(len(prefixes) == 1, f"{path} holds several ResNets ({format_names(prefixes)}); save the one to use alone")
    module_prefixes = tuple(prefixes[0] + module for module in RESNET_MODULES)
    weights = {name.removeprefix(prefixes[0]): v for name, v in tensors.items() if name.startswith(module_prefixes)}
    resnets = {name: _make_resnet(name) for name in get_args(ResNetName)}
    file_arch = min(resnets, key=lambda name: len(dict(resnets[name].named_parameters()).keys() ^ weights.keys()))
    require(arch in (None, file_arch), f"{path} holds a {file_arch}, but --arch is {arch}; remove --arch")
    resnet = resnets[file_arch].to_empty(device="cpu")
    for name, buffer in resnet.named_buffers():  # older files lack these counters
        if name.endswith("num_batches_tracked"):
            buffer.zero_()
    load_weights(resnet, weights, path)
    return file_arch, resnet.state_dict()
