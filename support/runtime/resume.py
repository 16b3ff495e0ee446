"""Check that a command continues the run in its output directory: same settings, initial weights and data."""

import dataclasses
import json
import os
import zlib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support.cli import format_flag
from support.datasets.discovery import format_names
from support.datasets.structures import REMOVED_SAMPLE, PackedSamples, SampleSubset
from support.errors import require
from support.runtime.checkpoints import load_checkpoint
from support.runtime.pretrained import read_backbone, read_vocabulary
from support.settings import RunSettings

# A resumed run may change these. For the paths among them, the contents are compared instead.
RESUME_OVERRIDABLE_FIELDS = {"data", "backbone", "init", "vocab", "out", "device", "workers", "compile"}
RESUME_OVERRIDABLE_FIELDS |= {"save_every", "log_every", "validate_every", "snapshot_every"}
RESUME_OVERRIDABLE_FIELDS |= {"checkpointing", "micro_batch_size"}  # the remedies for running out of memory
REPLACED_FIELDS = {"backbone": "init", "init": "backbone", "epochs": "steps"}  # flag -> the setting that it replaces


def compute_weights_checksum(weights: dict[str, Tensor] | None) -> int:
    checksum = 0
    for values in (weights or {}).values():
        checksum = zlib.crc32(values.contiguous().view(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


class PreviousRun:
    """The ckpt.pt of an output directory. If there is none, `checkpoint` is empty and every check passes."""

    def __init__(self, output_directory: str | None, kind: str) -> None:
        self.path, self.kind = Path(output_directory or "") / "ckpt.pt", kind
        self.checkpoint = load_checkpoint(self.path, kind) if output_directory and os.path.exists(self.path) else {}
        self.settings: dict[str, Any] = self.checkpoint.get("settings", {})
        # Further entries for the next checkpoint. "initial_weights" is a checksum.
        self.entries: dict[str, Any] = {"initial_weights": self.checkpoint.get("initial_weights")}
        self._has_placeholders = False

    def get_inherited_settings(self, flag_names: Iterable[str]) -> dict[str, Any]:
        """The checkpoint's settings, except those specific to a machine and those that a given flag replaces."""
        excluded = {"out", "device", "workers", *map(REPLACED_FIELDS.get, flag_names)}
        return {name: value for name, value in self.settings.items() if name not in excluded}

    def _require_same(self, differences: list[str]) -> None:
        message = f"{self.path.parent} holds a run with {', '.join(differences)}"
        require(not differences, f"{message}; restore that, or choose another --out")

    def check_settings(self, settings: RunSettings) -> None:
        """Only a flag can differ, since the rest is inherited. A setting that is newer than the checkpoint passes."""
        self._require_same(
            [
                f"{format_flag(name)} {self.settings[name]} (now {value})"
                for name, value in dataclasses.asdict(settings).items()
                if name not in RESUME_OVERRIDABLE_FIELDS and self.settings.get(name, value) != value
            ]
        )

    # ------------------------------------------------------------ files that the checkpoint makes unnecessary

    def _has_source(self, name: str, source: str) -> bool:
        """Whether the run started from this path, however it is spelled, or from this keyword."""
        return bool(self.settings.get(name)) and Path(self.settings[name]).resolve() == Path(source).resolve()

    def _check_initial_weights(self, name: str, source: str, weights: dict[str, Tensor] | None) -> None:
        checksum, old_source = compute_weights_checksum(weights), self.settings.get(name, "")
        old_checksum = self.entries["initial_weights"]
        if old_checksum is None:  # an older checkpoint: accept any file if the old path no longer exists
            is_same = source != "random" and old_source not in ("", "imagenet", "random")
            is_same = is_same and not os.path.exists(old_source)
        else:
            is_same = checksum == old_checksum
        if self.checkpoint and not is_same:
            old_name = "init" if self.settings.get("init") else "backbone"
            old_flag = f"{format_flag(old_name)} {self.settings[old_name]}"
            self._require_same([f"{old_flag} (now {format_flag(name)} {source})"])
        self.entries["initial_weights"] = checksum

    def read_backbone(self, source: str, arch: str | None) -> tuple[Any, dict[str, Tensor] | None]:
        if self._has_source("backbone", source):
            return arch or self.settings["arch"], None
        file_arch, weights = read_backbone(source, arch)
        self._check_initial_weights("backbone", source, weights)
        return file_arch, weights

    def read_detector(self, source: str) -> dict[str, Any]:
        """The checkpoint that --init names."""
        if self._has_source("init", source):
            return self.checkpoint
        contents = load_checkpoint(Path(source), self.kind)
        self._check_initial_weights("init", source, contents["model"])
        return contents

    def read_vocabulary(self, source: str) -> list[str]:
        is_inherited = self._has_source("vocab", source) and not os.path.isfile(source)
        vocabulary = self.checkpoint["vocabulary"] if is_inherited else read_vocabulary(source)
        self.entries["vocabulary"] = vocabulary
        self._require_same(["another vocabulary"] * (self.checkpoint.get("vocabulary", vocabulary) != vocabulary))
        return vocabulary

    # ------------------------------------------------------------ data

    def restore_samples(self, samples: SampleSubset) -> SampleSubset:
        """`samples` as the run first saw them. An image that it reported as unreadable may have been removed since.

        A placeholder takes that image's index, so the held-out split and every batch stay the same.
        """
        self._samples = samples
        if (
            "manifest" not in self.checkpoint
            or self.checkpoint["manifest"]["fingerprint"] == samples.compute_fingerprint()
        ):
            return samples
        before = json.loads(zlib.decompress(self.checkpoint["manifest"]["checksums"].numpy().data))
        now = [part.compute_checksums() for part in samples.parts]
        self._require_same([f"{len(before)} training splits in --data (now {len(now)})"] * (len(before) != len(now)))
        unreadable, pairs = set(self.checkpoint["unreadable"]), list(zip(before, now))
        changes = {
            "added": [name for old, new in pairs for name in new if name not in old],
            "removed": [name for old, new in pairs for name in old if name not in new and name not in unreadable],
            "relabelled": [name for old, new in pairs for name in new if old.get(name, new[name]) != new[name]],
        }
        self._require_same_data([f"{kind}: {format_names(names)}" for kind, names in changes.items() if names])
        indices = []
        for start, (old, new) in zip(samples.starts, pairs):
            index_by_name = {name: start + index for index, name in enumerate(new)}
            indices += [index_by_name.get(name, len(samples)) for name in old]
        self._has_placeholders = True
        return SampleSubset([*samples.parts, PackedSamples.pack(Path(), [REMOVED_SAMPLE])], np.array(indices))

    def _require_same_data(self, differences: list[str]) -> None:
        message = f"the data differs from what {self.path.parent} was trained on ({'; '.join(differences)})"
        require(not differences, f"{message}; restore it, or choose another --out")

    def check_training_split(self, train: SampleSubset) -> int:
        """Return the fingerprint to save. For a checkpoint without a manifest, this is the only check of the data."""
        fingerprint = self.checkpoint["data"] if self._has_placeholders else train.compute_fingerprint()
        self._require_same_data(["names or labels"] * (self.checkpoint.get("data", fingerprint) != fingerprint))
        return fingerprint

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """Each image's name with a checksum of its labels, as compressed JSON, for naming later changes."""
        if "manifest" in self.checkpoint:
            return self.checkpoint["manifest"]
        compressed = zlib.compress(json.dumps([part.compute_checksums() for part in self._samples.parts]).encode(), 1)
        checksums = torch.frombuffer(bytearray(compressed), dtype=torch.uint8)
        return {"fingerprint": self._samples.compute_fingerprint(), "checksums": checksums}
