"""Work outside the network: transforms, map decoding, scoring and indexing. The baseline is Pillow's JPEG decode."""

import contextlib
import io
import os
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from benchmarks.inputs import generate_ideal_maps, write_synthtext
from benchmarks.timing import print_row, run_python, time_interleaved
from data import ImageTextTransform, WordPiece
from detection import DetectionTransform
from predict import DETECTORS
from support.datasets.discovery import read_dataset
from support.datasets.results import read_results
from support.datasets.structures import Instance, Sample
from support.fileio.images import read_image_size
from support.metrics import count_matches, match_images
from support.runtime.dataloader import normalize_images, resize_image
from support.runtime.pretrained import read_vocabulary

BASELINE_NAME = "Pillow's decode"


@contextlib.contextmanager
def use_one_thread():
    """As in a loader's worker."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def make_jpeg_decoding(samples):
    return lambda: [Image.open(sample.image).load() and None for sample in samples]


def time_against_jpeg(function, samples, rounds):
    """Seconds per sample of `function`, and of decoding the samples' images."""
    return time_interleaved(function, make_jpeg_decoding(samples), rounds=rounds, item_count=len(samples))


def make_sample_loading(transform, samples):
    rng = np.random.default_rng(0)
    return lambda: [transform(sample, rng) and None for sample in samples]


def make_recipe(name, dataset_name):
    detector = DETECTORS[name]
    return detector, detector.settings_class(**detector.get_recipe(dataset_name))


def make_map_decoding(detector, settings, maps):
    return lambda: [detector.decode(image_maps, settings) for image_maps in maps]


def read_icdar_samples(data_root, split="train"):
    return list(read_dataset(data_root / "icdar2015").splits[split])[::10]


def make_page_sample(count):
    """A sample with `count` separate words, 40 to a row."""
    word = np.array([[0, 0], [30, 0], [30, 14], [0, 14.0]])
    return Sample("", [Instance(word + (8 + 36 * (i % 40), 8 + 20 * (i // 40)), "word") for i in range(count)])


def time_loading(data_root, temp_directory, rounds):
    samples = read_icdar_samples(data_root)
    pair_transform = ImageTextTransform(WordPiece(read_vocabulary("bert")), 512, 30, 0.15, 20)
    small = [replace(sample, root=temp_directory, name=f"{i}.jpg") for i, sample in enumerate(samples)]
    for source, sample in zip(samples, small):
        Image.open(source.image).resize((600, 450)).save(sample.image)
    with use_one_thread():
        load = make_sample_loading(pair_transform, small)
        seconds, baseline = time_against_jpeg(load, small, rounds)
        print_row("Pre-training sample, 600×450 JPEG", seconds, BASELINE_NAME, baseline)
        for name in DETECTORS:
            detector, settings = make_recipe(name, "icdar2015")
            load = make_sample_loading(DetectionTransform(detector, settings), samples)
            seconds, baseline = time_against_jpeg(load, samples, rounds)
            print_row(f"{detector.__name__} sample, ICDAR2015", seconds, BASELINE_NAME, baseline)


def time_decoding(data_root, temp_directory, rounds):
    samples = read_icdar_samples(data_root, "test")[:30]
    for name in DETECTORS:
        detector, settings = make_recipe(name, "icdar2015")
        maps = [generate_ideal_maps(detector, settings, sample, (1280, 720))[0] for sample in samples]
        decode = make_map_decoding(detector, settings, maps)
        seconds, baseline = time_against_jpeg(decode, samples, 3 * rounds)
        print_row(f"{detector.__name__} decoding, ideal ICDAR2015 map", seconds, BASELINE_NAME, baseline)

    def score_results():
        labelled = list(read_dataset(data_root / "labels/icdar2015-test.zip", require_images=False).splits[""])
        with contextlib.redirect_stderr(io.StringIO()):
            detections = read_results(data_root / "results/icdar2015-pixellink.zip", labelled)
        count_matches(list(match_images([sample.instances for sample in labelled], detections, "iou")))

    seconds, baseline = time_interleaved(score_results, make_jpeg_decoding(samples), rounds=3 * rounds)
    print_row("Scoring 500 ICDAR2015 results, files read", seconds, BASELINE_NAME, [t / len(samples) for t in baseline])


def time_extreme_inputs(data_root, temp_directory, rounds):
    """Inputs unlike ICDAR2015. Ten times the words should cost at most about ten times as much."""
    curved, rng = list(read_dataset(data_root / "totaltext").splits["test"])[:20], np.random.default_rng(0)
    Image.open(curved[0].image).resize((8000, 6000)).save(temp_directory / "large.jpg")
    large = replace(make_page_sample(5), name="large.jpg", root=temp_directory)
    torch.manual_seed(0)
    for name in DETECTORS:
        detector, settings = make_recipe(name, "custom")
        maps = [
            generate_ideal_maps(detector, settings, make_page_sample(count), (1472, 736))[0] for count in (1200, 120, 0)
        ]
        maps += [rng.random(maps[0].shape, "f"), np.ones_like(maps[0])]
        if name == "east":
            for m in maps[3:]:
                m[1:5], m[5] = 40 * m[1:5], m[5] - 0.5
        with torch.no_grad():
            pixels = torch.from_numpy(resize_image(Image.open(curved[0].image), (1280, 736))).permute(2, 0, 1)
            network = detector(replace(settings, arch="resnet18", **detector.arch_settings.get("resnet18", {})))
            maps.append(network(normalize_images(pixels[None]))[0].contiguous().numpy())
        times = time_interleaved(*(make_map_decoding(detector, settings, [m]) for m in maps), rounds=2)
        print_row(f"{detector.__name__} decoding, 1,200 words", times[0], "120 words", times[1])
        for label, seconds in zip(("no text", "noise", "text everywhere", "an untrained network"), times[2:]):
            print_row(f"{detector.__name__} decoding, {label}", seconds)
        if name != "east":
            detector, settings = make_recipe(name, "totaltext")
            sizes = [read_image_size(sample.image, False) for sample in curved]
            maps = [generate_ideal_maps(detector, settings, sample, size)[0] for sample, size in zip(curved, sizes)]
            decode = make_map_decoding(detector, settings, maps)
            (seconds,) = time_interleaved(decode, rounds=2, item_count=len(maps))
            print_row(f"{detector.__name__} decoding, ideal Total-Text map", seconds)
        for label, samples in (("Total-Text", curved), ("48 megapixels", [large])):
            load = make_sample_loading(DetectionTransform(detector, settings), samples)
            seconds, baseline = time_against_jpeg(load, samples, rounds=2)
            print_row(f"{detector.__name__} sample, {label}", seconds, BASELINE_NAME, baseline)


def time_indexing(data_root, temp_directory, rounds):
    os.environ["TORCH_HOME"], torch_home = str(temp_directory / "home"), os.environ.get("TORCH_HOME")
    code = (
        "import sys, time, pathlib, torch; from support.datasets.discovery import read_dataset; "
        "start = time.perf_counter(); "
        "assert len(read_dataset(pathlib.Path(sys.argv[1])).splits['train']) == int(sys.argv[2]); "
        "print(time.perf_counter() - start)"
    )
    for count in (85_875, 858_750)[: 1 + (rounds > 2)]:
        write_synthtext(temp_directory / "gt.mat", count)
        _, peaks, outputs = zip(*(run_python("-c", code, temp_directory, count) for _ in range(4)))
        build_seconds, *open_seconds = map(float, outputs)  # the first call builds the index
        print_row(f"SynthText index, {count:,} records: build", [build_seconds], note=f"{peaks[0]:.2f} GB")
        print_row("The same: open", open_seconds, note=f"{peaks[1]:.2f} GB")
    os.environ.update({"TORCH_HOME": torch_home}) if torch_home else os.environ.pop("TORCH_HOME")
