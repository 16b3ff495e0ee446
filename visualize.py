"""Inspect pre-trained models: Figure 3's attention maps, Table 7's nearest words, and the training curves.

python visualize.py --checkpoint runs/pretrain/ckpt.pt --out figures --image shop.jpg --text "open coffee"
python visualize.py --checkpoint runs/pretrain/ckpt.pt --out figures --data data/synthetic    measures both
python visualize.py --logs runs/db-icdar2015 --out figures                                    any run's curves
"""

from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from data import WordPiece
from model import VLPT, ModelConfig
from support.cli import PositiveInt, make_field, parse_flags, run_script
from support.datasets.discovery import read_dataset
from support.datasets.structures import SampleSubset
from support.errors import require
from support.fileio.images import open_image
from support.geometry.masks import rasterize_polygon
from support.runtime.checkpoints import build_settings, load_checkpoint, load_weights
from support.runtime.dataloader import normalize_images, resize_image
from support.runtime.device import describe_device
from support.runtime.outputs import read_log
from support.settings import check_unused_flags
from support.visualization import PLOT_SIZE, make_image_grid, overlay_heatmap, plot_curves

TABLE_7_WORDS = ("eco", "vote", "sale", "north", "river", "right", "special", "affected")
TRAINING_PANELS = {  # title -> the log keys that it shows. Any other key of a training step is a loss.
    "gradient norm": ("grad_norm",),
    "learning rate": ("lr",),
    "temperature": ("itc_temperature", "wip_temperature"),
    "images per second": ("images_per_second",),
    "share of time waiting for data": ("data_wait",),
    "peak memory, GB": ("peak_memory_gb",),
}
VALIDATION_PANELS: dict[str, tuple[str, ...]] = {
    f"held-out {t.upper()}": (f"{t}_accuracy", f"{t}_chance") for t in ("itc", "wip", "mlm")
}
VALIDATION_PANELS |= {"held-out detection": ("f_measure", "precision", "recall")}


@dataclass(frozen=True, kw_only=True)
class Settings:
    checkpoint: tuple[str, ...] = make_field((), "pre-training ckpt.pt files; several are drawn side by side")
    logs: tuple[str, ...] = make_field((), "log.jsonl files or output directories of any runs, to plot")
    out: str = make_field("runs/figures", "the output directory for attention.png and curves.png")
    image: str = make_field("", "an image to overlay attention maps on")
    text: str = make_field("", "the words in --image")
    block: PositiveInt = make_field(2, "of the cross-modal encoder, counted from 1")
    head: PositiveInt = make_field(1, "counted from 1")
    words: tuple[str, ...] = make_field(TABLE_7_WORDS, "to print the nearest neighbours of")
    data: str = make_field("", "a dataset whose test split has words and boxes, to measure attention and neighbours on")


class Pretrained:
    def __init__(self, path: Path) -> None:
        checkpoint = load_checkpoint(path, "pretrain")
        self.name = f"{path.resolve().parent.name}, step {checkpoint['step']}"
        self.tokenizer = WordPiece(checkpoint["vocabulary"])
        self.config = build_settings(ModelConfig, checkpoint["settings"])
        self.has_attention_maps = self.config.cross_attention and "mlm" in checkpoint["settings"]["losses"]
        self.model = VLPT(self.config, len(checkpoint["vocabulary"])).eval().requires_grad_(False)
        load_weights(self.model, checkpoint["model"], path)

    def encode_image(self, image: Image.Image) -> Tensor:
        pixels = torch.from_numpy(resize_image(image, (self.config.image_size,) * 2)).permute(2, 0, 1)
        return self.model.image_encoder(normalize_images(pixels[None]))

    def compute_attention_maps(self, visual: Tensor, words: list[list[int]], block: int, head: int) -> list[np.ndarray]:
        """For each word, a map of the image's cells that sums to 1: the mean of its tokens' cross-attention."""
        config, token_ids = self.config, [self.tokenizer.cls, *(token for word in words for token in word)]
        require(self.has_attention_maps, f"{self.name} has no attention maps: they require MLM and cross-attention")
        limits = f"--block must be at most {config.decoder_layers} and --head at most {config.heads}"
        require(block <= config.decoder_layers and head <= config.heads, f"{limits} for {self.name}")
        padding = config.text_length - len(token_ids)
        require(padding >= 0, f"--text exceeds {config.text_length - 1} tokens; give fewer words")
        padded_ids, maps = F.pad(torch.tensor([token_ids]), (0, padding)), []
        attention_mask = torch.arange(config.text_length)[None] < len(token_ids)
        layer = self.model.get_submodule(f"cross_modal_encoder.blocks.{block - 1}.cross_attention")
        with layer.register_forward_hook(lambda module, inputs, _: maps.append(module.compute_weights(*inputs))):
            self.model.cross_modal_encoder(self.model.text_encoder(padded_ids, attention_mask), attention_mask, visual)
        weights = maps[0][0, head - 1, 1 : len(token_ids), 1:]  # (tokens, S - 1): without either [CLS]
        word_maps = weights.unflatten(1, (config.image_size // 16, -1)).split([len(word) for word in words])
        return [(word_map.sum(dim=0) / word_map.sum()).numpy() for word_map in word_maps]

    def find_neighbours(self, token: int, candidate_ids: np.ndarray, count: int = 5) -> list[str]:
        """The `count` tokens among `candidate_ids` with the highest cosine similarity to `token`."""
        table = F.normalize(self.model.text_encoder.table.weight, dim=-1)
        candidate_ids = candidate_ids[candidate_ids != token]
        nearest = (table[candidate_ids] @ table[token]).argsort(descending=True)[:count]
        return [self.tokenizer.vocabulary[i] for i in candidate_ids[nearest.numpy()]]


def draw_attention(models: list[Pretrained], settings: Settings) -> Image.Image:
    """Figure 3: a row for each checkpoint, a column for each word."""
    image, rows = open_image(Path(settings.image)), []
    for model in models:
        words = [word for word in settings.text.split() if model.tokenizer.encode(word)]
        require(words, "--image requires --text with the words in the image")
        token_ids = [model.tokenizer.encode(word) for word in words]
        maps = model.compute_attention_maps(model.encode_image(image), token_ids, settings.block, settings.head)
        rows.append([(model.name, image), *zip(words, (overlay_heatmap(image, heatmap) for heatmap in maps))])
    return make_image_grid(rows)


def measure_attention_in_polygons(model: Pretrained, samples: SampleSubset, settings: Settings) -> tuple[float, float]:
    """Mask each word in turn. Return the mean fractions of its attention and of the image area inside its polygon."""
    size, encode, fractions = model.config.image_size, model.tokenizer.encode, []
    for sample in samples:
        labelled = [i for i in sample.instances if len(i.polygon) and not i.dont_care and encode(i.text)]
        words = [encode(instance.text) for instance in labelled]
        if not 0 < sum(map(len, words)) < model.config.text_length:
            continue
        image = open_image(sample.image, sample.apply_exif)
        visual = model.encode_image(image)
        for i, instance in enumerate(labelled):
            masked = [*words[:i], [model.tokenizer.mask] * len(words[i]), *words[i + 1 :]]
            polygon_mask = rasterize_polygon(instance.polygon * size / image.size, (slice(0, size), slice(0, size)))
            coverage = polygon_mask.reshape(size // 16, 16, size // 16, 16).mean(axis=(1, 3))  # per cell
            attention = model.compute_attention_maps(visual, masked, settings.block, settings.head)[i]
            fractions.append(((attention * coverage).sum(), coverage.mean()))
    max_length = model.config.text_length
    require(fractions, f"no test image of {settings.data} has boxes and a caption of under {max_length} tokens")
    return tuple(np.mean(fractions, axis=0))


def compute_edit_distance(a: str, b: str) -> int:
    row = list(range(len(b) + 1))
    for i, letter in enumerate(a, 1):
        previous_row, row = row, [i]
        for j, other in enumerate(b):
            row.append(min(row[j] + 1, previous_row[j + 1] + 1, previous_row[j] + (letter != other)))
    return row[-1]


def measure_neighbour_distances(model: Pretrained, samples: SampleSubset) -> tuple[float, float]:
    """The mean edit distance from a token to its 5 nearest neighbours, and to 5 random tokens.

    Both are selected from the tokens in `samples`, since the rest of the table has hardly been trained.
    """
    token_ids = np.unique([token for sample in samples for token in model.tokenizer.encode(" ".join(sample.words))])
    require(len(token_ids) > 1, "--data has fewer than 2 distinct tokens to compare")
    names = [name.removeprefix("##") for name in model.tokenizer.vocabulary]  # the prefix is not part of the spelling
    rng, neighbour_distances, random_distances = np.random.default_rng(0), [], []
    for token in token_ids:
        neighbours, random_ids = model.find_neighbours(token, token_ids), rng.choice(token_ids[token_ids != token], 5)
        neighbour_distances += [compute_edit_distance(names[token], other.removeprefix("##")) for other in neighbours]
        random_distances += [compute_edit_distance(names[token], names[other]) for other in random_ids]
    return float(np.mean(neighbour_distances)), float(np.mean(random_distances))


def draw_curves(logs: list[Path]) -> Image.Image:
    """Two rows for each run: its losses and held-out scores, then its optimization and throughput metrics."""
    rows = []
    for log in logs:
        curves = defaultdict(list)
        for record in read_log(log):
            for name, value in record.items():
                if name != "step" and type(value) in (int, float):
                    curves[name].append((record["step"], value))
        require(curves, f"{log} has no logged step yet; give a run's log.jsonl")
        known_keys = {name for names in (TRAINING_PANELS | VALIDATION_PANELS).values() for name in names}
        losses = {f"{log.resolve().parent.name}: losses": tuple(name for name in curves if name not in known_keys)}
        for panels in (losses | VALIDATION_PANELS, TRAINING_PANELS):
            plots = {title: {name: curves[name] for name in names if name in curves} for title, names in panels.items()}
            rows.append([(title, plot_curves(panel)) for title, panel in plots.items() if panel])
    return make_image_grid(rows, cell_size=PLOT_SIZE)


def main() -> None:
    flags = parse_flags(Settings, __doc__)
    settings = Settings(**flags)
    require(settings.checkpoint or settings.logs, "give --checkpoint, --logs or both")
    needs_checkpoint = settings.image or settings.data
    require(settings.checkpoint or not needs_checkpoint, "--image and --data require a pre-training --checkpoint")
    check_unused_flags(flags, asdict(Settings()), {} if settings.image else {"text": "--image is not given"})
    print(describe_device(torch.device("cpu"), torch.float32))
    models, output_directory = [Pretrained(Path(path)) for path in settings.checkpoint], Path(settings.out)
    splits = read_dataset(Path(settings.data)).splits if settings.data else {}
    require(not settings.data or "test" in splits, f"{settings.data} has no test split to measure on")
    for model in models:
        print(f"{model.name}: nearest rows of the embedding table")
        for word in settings.words:
            token_ids = model.tokenizer.encode(word)
            nearest = ["(not a single token)"]
            if len(token_ids) == 1 and model.tokenizer.is_real[token_ids[0]]:
                nearest = model.find_neighbours(token_ids[0], model.tokenizer.real_ids)
            print(f"  {word:12}{' '.join(nearest)}")
        if settings.data:
            samples = SampleSubset([splits["test"]]).split(500)[0]
            neighbour_distance, random_distance = measure_neighbour_distances(model, samples)
            print(f"edit distance to neighbours {neighbour_distance:.2f}, to random tokens {random_distance:.2f}")
            attention, area = measure_attention_in_polygons(model, samples, settings)
            print(f"a masked word's polygon gets {attention:.1%} of its attention, and is {area:.1%} of the image")
    output_directory.mkdir(parents=True, exist_ok=True)
    if settings.image:
        draw_attention(models, settings).save(output_directory / "attention.png")
        print(f"wrote {output_directory / 'attention.png'}")
    logs = [log for path in settings.checkpoint if (log := Path(path).with_name("log.jsonl")).exists()]
    logs += [path / "log.jsonl" if path.is_dir() else path for path in map(Path, settings.logs)]
    if logs:
        draw_curves(logs).save(output_directory / "curves.png")
        print(f"wrote {output_directory / 'curves.png'}")


if __name__ == "__main__":
    run_script(main)
