"""Render a labelled dataset of words on background images, so that everything runs without SynthText's 41 GB.

    python synthesize.py --out data/synthetic --images 2000
    python synthesize.py --out data/on-images --images 50000 --backgrounds my-images --fonts /usr/share/fonts

Writes train/ and test/, each with images and a Label.txt in PaddleOCR's format.
"""

import json
import math
from concurrent.futures import ProcessPoolExecutor
from dataclasses import MISSING, dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageStat
from tqdm import tqdm

from support.cli import (
    Fraction,
    NonNegativeInt,
    PositiveFraction,
    PositiveInt,
    Range,
    get_cpu_count,
    make_field,
    parse_flags,
    print_line,
    run_script,
)
from support.errors import UserError, require
from support.fileio.files import atomic_write, list_files
from support.fileio.images import IMAGE_SUFFIXES, open_image

WORDS = """
exit open sale stop food bank park hotel coffee market street north south east west free fresh pizza music books
taxi police school station garden river bridge tower museum cinema price shoes fashion beauty kitchen bakery water
fire danger welcome closed entrance parking ticket office floor level centre store shop city road way new best big
hot cold tea bar club house home world love life time day night star gold silver green blue red black white king
queen royal grand little happy lucky special offer only please push pull here now buy one two three save more less
lost last post most cost vote note voice work role safe scale said able sake worth both liver layer driver meter
right light might sign line fine wine nine mind wind window door wall hall mall ball call tall small smart start
art part card care car cart chart cheap clean clear dream cream ice rice nice spice space place plaza square fair
hair air chair repair service phone photo print paper press dress express train rain main plain bread break fast
first class glass grass travel table cable local total metro micro radio video audio studio sport short shirt gift
""".split()


@dataclass(frozen=True, kw_only=True)
class Settings:
    out: str = make_field(MISSING, "the output directory; it must be new or empty")
    images: PositiveInt = make_field(2000, "the total over both splits")
    test_share: Fraction = make_field(0.05, "the fraction of the images for test/")
    size: PositiveInt = make_field(256, "the side of each square image, in pixels")
    words: str = make_field("", "a text file to sample words from (default: a built-in list of 200)")
    distinct_words: PositiveInt | None = make_field(None, "use only this many of the words")
    words_per_image: PositiveInt = make_field(5, "the maximum")
    text_height: tuple[Annotated[float, Range(6)], ...] = make_field((14, 56), "the min and max font size, in pixels")
    curved: Fraction = make_field(0.2, "the fraction of words that follow an arc")
    blur: PositiveFraction = make_field(0.05, "on half the images: the maximum radius / the minimum font size")
    backgrounds: str = make_field("", "a directory of images, ideally without text (default: generated patterns)")
    fonts: str = make_field("", "a directory of .ttf or .otf files (default: variations of Pillow's built-in font)")
    seed: NonNegativeInt = make_field(0, "each image depends only on this and its index")


@lru_cache(maxsize=512)
def load_font(path: str, size: int) -> ImageFont.FreeTypeFont:
    if not path:
        return ImageFont.load_default(size)  # type: ignore[return-value]
    try:
        return ImageFont.truetype(path, size)
    except OSError as error:
        raise UserError(f"{path}: cannot read this font ({error}); remove it") from error


def has_glyphs(font: ImageFont.FreeTypeFont, word: str) -> bool:
    """Whether `font` has a glyph for each character. All missing characters render as the same fallback glyph."""
    fallback_glyph = bytes(font.getmask("\U0010ffff"))
    return all(bytes(font.getmask(char)) != fallback_glyph for char in set(word))


def generate_background(size: int, backgrounds: list[Path], rng: np.random.Generator) -> Image.Image:
    if backgrounds:
        image = open_image(backgrounds[rng.integers(len(backgrounds))], min_size=(3 * size, 3 * size))
        side = min(min(image.size), size * math.exp(rng.uniform(-0.3, 1.0)))
        left, top = (rng.uniform(0, length - side) for length in image.size)
        return image.resize((size, size), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
    grid_size = rng.integers(2, 7)  # an upsampled colour grid, with non-text shapes as distractors
    colour_grid = (rng.uniform(30, 225, 3) + rng.normal(0, 25, (grid_size, grid_size, 3))).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(colour_grid).resize((size, size), Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(image, "RGBA")
    for _ in range(rng.integers(2, 9)):
        corners = rng.uniform(0, size, (2, 2))
        colour = (*rng.integers(256, size=3).tolist(), int(rng.integers(30, 110)))
        if rng.random() < 0.4:
            draw.line(corners.ravel().tolist(), colour, width=int(rng.integers(1, 6)))
        else:
            draw_shape = draw.ellipse if rng.random() < 0.5 else draw.rectangle
            draw_shape(np.sort(corners, axis=0).ravel().tolist(), colour)
    return image


def render_word(
    word: str, font: ImageFont.FreeTypeFont, is_curved: bool, rng: np.random.Generator
) -> tuple[Image.Image, np.ndarray]:
    """The word's alpha mask, and its outline (n, 2) in that mask, clockwise from the word's top left."""
    stroke, margin = int(rng.random() < 0.4) * int(font.size // 24), max(2, int(font.size // 8))
    left, top, right, bottom = font.getbbox(word, stroke_width=stroke)
    width, height = int(right - left) + 2 * margin, int(bottom - top) + 2 * margin
    mask = Image.new("L", (width, height))
    ImageDraw.Draw(mask).text((margin - left, margin - top), word, 255, font, stroke_width=stroke)
    outline = np.array([[0, 0], [width, 0], [width, height], [0, height]], float)
    if is_curved and width > 2 * height:  # shift each strip of columns vertically along a parabola
        columns = np.linspace(0, width, 7).round().astype(int)
        offsets = rng.choice([-1, 1]) * rng.uniform(0.08, 0.2) * width * (2 * columns / width - 1) ** 2
        offsets -= offsets.min()
        curved_height = height + math.ceil(offsets.max())
        mesh = [
            ((int(x0), 0, int(x1), curved_height), (x0, -y0, x0, curved_height - y0, x1, curved_height - y1, x1, -y1))
            for x0, x1, y0, y1 in zip(columns, columns[1:], offsets, offsets[1:])
        ]
        mask = mask.transform((width, curved_height), Image.Transform.MESH, mesh, Image.Resampling.BILINEAR)
        outline = np.concatenate([np.stack([columns, offsets], 1), np.stack([columns, offsets + height], 1)[::-1]])
    angle, slant, stretch = rng.normal(0, 0.2), rng.normal(0, 0.1), rng.uniform(0.8, 1.2)
    matrix = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    matrix = matrix @ np.array([[stretch, slant], [0, 1]])
    outline = outline @ matrix.T
    corner, inverse = outline.min(axis=0), np.linalg.inv(matrix)
    size = np.ceil(outline.max(axis=0) - corner).astype(int).tolist()
    coefficients = np.column_stack([inverse, inverse @ corner]).ravel().tolist()
    warped = mask.transform(tuple(size), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR)
    return warped, outline - corner


def sample_text_colour(background: Image.Image, rng: np.random.Generator) -> tuple[int, ...]:
    is_light = ImageStat.Stat(background.convert("L").reduce(4)).mean[0] > 127
    shade = rng.uniform(0, rng.uniform(20, 110), 3)
    return tuple((shade if is_light else 255 - shade).astype(int).tolist())


def render_sample(settings: Settings, words: list[str], fonts: list[str], backgrounds: list[Path], path: Path) -> str:
    """Render and save one image, and return its line of Label.txt."""
    rng = np.random.default_rng([settings.seed, int(path.stem)])
    image = generate_background(settings.size, backgrounds, rng)
    occupied, labels = np.zeros((settings.size,) * 2, bool), []
    word_count = rng.integers((settings.words_per_image + 1) // 2, settings.words_per_image + 1)
    for _ in range(3 * word_count):
        word = words[rng.integers(len(words))]
        word = (word, word.upper(), word.capitalize())[rng.integers(3)]
        font = load_font(fonts[rng.integers(len(fonts))], round(math.exp(rng.uniform(*np.log(settings.text_height)))))
        if not has_glyphs(font, word):
            continue
        mask, outline = render_word(word, font, rng.random() < settings.curved, rng)
        if max(mask.size) > settings.size:
            continue
        positions = rng.integers(settings.size + 1 - np.array(mask.size), size=(20, 2)).tolist()
        free_positions = [(x, y) for x, y in positions if not occupied[y : y + mask.height, x : x + mask.width].any()]
        if free_positions:
            x, y = free_positions[0]
            box = (x, y, x + mask.width, y + mask.height)
            occupied[y : y + mask.height, x : x + mask.width] = True
            image.paste(sample_text_colour(image.crop(box), rng), box, mask)
            labels.append({"transcription": word, "points": (outline + (x, y)).round(1).tolist()})
        if len(labels) == word_count:
            break
    if rng.random() < 0.5:
        max_radius = settings.blur * settings.text_height[0]
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(min(0.2, max_radius), max_radius)))
    image.save(path, quality=int(rng.integers(70, 96)))
    return f"{path.name}\t{json.dumps(labels, ensure_ascii=False)}\n"


def find_files(directory: str, suffixes: tuple[str, ...]) -> list[Path]:
    paths = [file.root / file.path for file in list_files(Path(directory)) if file.path.suffix.lower() in suffixes]
    require(paths, f"{directory} contains no {', '.join(suffixes)} files; check the path")
    return paths


def main() -> None:
    settings = Settings(**parse_flags(Settings, __doc__))
    heights, output_directory = settings.text_height, Path(settings.out)
    require(len(heights) == 2 and heights[0] <= heights[1], "--text-height takes two sizes: minimum, then maximum")
    require(settings.test_share < 1, "--test-share must be below 1")
    is_empty = not output_directory.exists() or not any(output_directory.iterdir())
    require(is_empty, f"{output_directory} is not empty; remove it or choose another --out")
    words = " ".join(file.text for file in list_files(Path(settings.words))).split() if settings.words else WORDS
    words = list(dict.fromkeys(words))[: settings.distinct_words]
    require(words, f"{settings.words} contains no words")
    fonts = list(map(str, find_files(settings.fonts, (".ttf", ".otf")))) if settings.fonts else [""]
    fonts = [font for font in fonts if any(has_glyphs(load_font(font, 20), word) for word in words[:50])]
    require(fonts, "no font has the words' characters; pass a directory of fonts for their script with --fonts")
    backgrounds = find_files(settings.backgrounds, IMAGE_SUFFIXES) if settings.backgrounds else []

    train_count = settings.images - int(settings.test_share * settings.images)
    worker_count = min(get_cpu_count(), 1 + settings.images // 200, 32)
    print_line(f"device cpu, workers {worker_count}")
    with ProcessPoolExecutor(worker_count) as executor:
        for split, indices in (("train", range(train_count)), ("test", range(train_count, settings.images))):
            if indices:
                (output_directory / split).mkdir(parents=True)
                paths = [output_directory / split / f"{index:07}.jpg" for index in indices]
                lines = executor.map(partial(render_sample, settings, words, fonts, backgrounds), paths, chunksize=100)
                with atomic_write(output_directory / split / "Label.txt") as stream:
                    stream.writelines(line.encode() for line in tqdm(lines, split, len(paths), disable=None))
    print(f"wrote {train_count:,} training and {settings.images - train_count:,} test images to {output_directory}")


if __name__ == "__main__":
    run_script(main)
