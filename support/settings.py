"""The settings that several scripts share, and how a run's settings are assembled from their sources."""

import dataclasses
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from support.cli import Fraction, NonNegativeInt, PositiveFraction, PositiveInt, format_flag, make_field
from support.errors import require

ResNetName = Literal["resnet50", "resnet18"]  # names in torchvision.models
ProtocolName = Literal["iou", "deteval", "ctw"]
# Each dataset's scoring protocol. A detector's recipe overrides it where the paper's baseline used another.
DATASET_PROTOCOLS = dict.fromkeys(("icdar2015", "mlt", "td500", "synthtext", "textocr", "custom"), "iou")
DATASET_PROTOCOLS |= {"totaltext": "deteval", "ctw1500": "ctw"}


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    device: str = make_field("auto", "cpu, cuda or cuda:N")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = make_field("auto", "bf16 if supported; fp16 on older GPUs")


@dataclass(frozen=True, kw_only=True)
class PredictionSettings(DeviceSettings):
    test_size: PositiveInt | None = make_field(None, "raise it for small text (default: the checkpoint's)")
    min_score: Fraction | None = make_field(None, "lower it to detect more (default: the checkpoint's)")
    threshold: PositiveFraction | None = make_field(None, "DB only: on the probability map (default: the checkpoint's)")

    def get_overrides(self) -> dict[str, Any]:
        """The keyword arguments of `predict.load`."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(PredictionSettings)}


@dataclass(frozen=True, kw_only=True)
class RunSettings(DeviceSettings):
    out: str = make_field("", "the output directory; the same command again resumes the run")
    steps: NonNegativeInt = 0
    save_every: PositiveInt = make_field(1000, "steps; a run also saves at least every 5 minutes")
    log_every: PositiveInt = make_field(20, "steps")
    validate_every: PositiveInt = make_field(2000, "steps")
    workers: NonNegativeInt | None = make_field(None, "loader processes per rank (default: up to 12 on a GPU, else 0)")
    seed: NonNegativeInt = make_field(0, "of the initial weights, data order, augmentation and dropout")
    checkpointing: bool | None = make_field(None, "recompute the ResNet's activations (default: if memory is short)")
    compile: bool = make_field(False, "torch.compile the networks, for a GPU")

    def find_unused_fields(self) -> dict[str, str]:
        """The fields that have no effect, given the others, each with the reason."""
        return {}


def check_image_size(size: int) -> None:
    """The ResNet's stride is 32, and BatchNorm needs more than one cell in its last feature map."""
    require(size >= 64 and size % 32 == 0, f"--image-size must be a multiple of 32 and at least 64, not {size}")


def check_unused_flags(flags: dict[str, Any], defaults: Any, reasons: dict[str, str]) -> None:
    """Refuse a flag that has no effect, unless it merely repeats its value in the mapping `defaults`."""
    for name, reason in reasons.items():
        is_changed = name in flags and flags[name] != defaults[name]
        require(not is_changed, f"{format_flag(name)} has no effect, since {reason}; remove it")


class SettingsBuilder[T: RunSettings]:
    """Collects a run's settings in `layers`. Each overrides the ones before it, and the first the class's defaults."""

    def __init__(self, settings_class: type[T], flags: dict[str, Any], checkpoint: dict[str, Any]) -> None:
        self.settings_class = settings_class
        self.defaults = {field.name: field.default for field in dataclasses.fields(settings_class)}
        self.layers: dict[str, dict[str, Any]] = {"recipe": {}, "data": {}, "schedule": {}, "file": {}}
        self.layers |= {"checkpoint": checkpoint, "flags": flags}
        self._create_settings()  # so that invalid flags are refused before any data is read

    def _create_settings(self) -> T:
        return self.settings_class(**{name: self[name] for name in self.defaults})

    def _merge(self, *sources: str) -> ChainMap[str, Any]:
        return ChainMap(*(self.layers[source] for source in reversed(sources)), self.defaults)

    def __getitem__(self, name: str) -> Any:
        return self._merge(*self.layers)[name]

    def get_default(self, name: str) -> Any:
        """The recipe's value for this data."""
        return self._merge("recipe", "data")[name]

    def build(self, print_line: Callable[[str], None]) -> T:
        """Create the frozen settings, and print each value that is not the default, with its source."""
        settings = self._create_settings()
        without_flags = self._merge(*list(self.layers)[:-1])
        check_unused_flags(self.layers["flags"], without_flags, settings.find_unused_fields())
        sources = {name: source for source, layer in self.layers.items() for name in layer}
        for source in self.layers:
            names = [n for n, default in self.defaults.items() if sources.get(n) == source and self[n] != default]
            if names:
                print_line(f"from the {source}: " + ", ".join(f"{name} {self[name]}" for name in names))
        return settings
