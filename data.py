"""Image-text pairs for pre-training: WordPiece, the masking of Eq. (6), and the two augmentations of section 4.1."""

import hashlib
import math
import re
import string
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from support.datasets.structures import Sample, SampleSubset
from support.errors import require
from support.fileio.images import open_image
from support.runtime.dataloader import Batch, normalize_images, resize_image, stack_examples

IGNORE_INDEX = -1  # in `word_ids` and `mlm_targets`: no target at this position
CJK = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf"
    "\U0002f800-\U0002fa1f]"
)


@lru_cache(maxsize=4096)
def _normalize_character(char: str) -> str:
    """BERT's uncased normalization of one character. Punctuation and ideographs are surrounded by spaces."""
    if char in "\t\n\r":
        return " "
    if char == "\ufffd" or unicodedata.category(char) in ("Cc", "Cf", "Co", "Cs"):
        return ""
    unaccented = "".join(c.lower() for c in unicodedata.normalize("NFD", char) if unicodedata.category(c) != "Mn")
    return "".join(
        f" {c} " if c in string.punctuation or unicodedata.category(c)[0] == "P" or CJK.match(c) else c
        for c in unaccented
    )


class WordPiece:
    """BERT's tokenizer: "Unaffable!" -> una ##ffa ##ble !. Text that spells "[MASK]" is ordinary text."""

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self.vocabulary = list(vocabulary)
        self.ids = {token: i for i, token in enumerate(vocabulary)}
        special = ("[PAD]", "[UNK]", "[CLS]", "[MASK]")
        require(self.ids.keys() >= {*special}, f"--vocab needs one token on each line, among them {' '.join(special)}")
        self.pad, self.unk, self.cls, self.mask = (self.ids[token] for token in special)
        self.is_real = np.array([not re.fullmatch(r"(\[\w+\])?", token) for token in vocabulary])  # not [unused7]
        self.real_ids = np.flatnonzero(self.is_real)
        require(len(self.real_ids) > 1, "--vocab holds special tokens only; add the words or pieces to learn")

    def encode(self, text: str) -> list[int]:
        return [piece for word in "".join(map(_normalize_character, text)).split() for piece in self._encode_word(word)]

    def _encode_word(self, word: str) -> list[int]:
        """Greedy longest-prefix matching. If any part is unknown, the whole word is [UNK]."""
        if len(word) > 100:
            return [self.unk]
        pieces, prefix = [], ""
        while word:
            end = next((n for n in range(len(word), 0, -1) if prefix + word[:n] in self.ids), 0)
            if not end:
                return [self.unk]
            pieces.append(self.ids[prefix + word[:end]])
            word, prefix = word[end:], "##"
        return pieces


def check_captions(samples: SampleSubset, tokenizer: WordPiece) -> str:
    """Refuse data without usable transcriptions, and return a summary of the vocabulary's coverage."""
    require(any(sample.words for sample in samples), "no image has a transcription, which pre-training requires")
    tokens = [token for sample in samples.split(2000)[0] for word in sample.words for token in tokenizer.encode(word)]
    rate = tokens.count(tokenizer.unk) / max(len(tokens), 1)
    require(rate < 1, "every token of the captions is [UNK]; pass a vocabulary for their script with --vocab")
    return f"{rate:.1%} of tokens are unknown" + ("; --vocab takes another vocabulary" if rate > 0.05 else "")


def truncate_caption(words: list[list[int]], max_length: int, rng: np.random.Generator) -> list[int]:
    """At most `max_length` tokens: the whole caption, or else a random subset of whole words, in their order."""
    kept_indices, remaining_length = [], max_length
    for index in rng.permutation(len(words)):
        if len(words[index]) <= remaining_length:
            kept_indices.append(index)
            remaining_length -= len(words[index])
    if words and not kept_indices:  # every word is longer than max_length
        return words[rng.integers(len(words))][:max_length]
    return [token for index in sorted(kept_indices) for token in words[index]]


def mask_tokens(
    token_ids: np.ndarray, tokenizer: WordPiece, rate: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Select `rate` of the real tokens as targets. Of those, 80% become [MASK], 10% random, and 10% are unchanged."""
    is_target = tokenizer.is_real[token_ids] & (rng.random(len(token_ids)) < rate)
    uniform = rng.random(len(token_ids))
    replacements = np.where(uniform < 0.8, tokenizer.mask, rng.choice(tokenizer.real_ids, len(token_ids)))
    return np.where(is_target & (uniform < 0.9), replacements, token_ids), np.where(is_target, token_ids, IGNORE_INDEX)


@dataclass
class ImageTextTransform:
    """Sample -> one image-text pair. It runs in the loader's workers, and uses no boxes."""

    tokenizer: WordPiece
    image_size: int
    text_length: int
    mask_rate: float
    rotation: float  # the maximum angle, in degrees

    def __call__(self, sample: Sample, rng: np.random.Generator) -> dict[str, np.ndarray]:
        tokenizer, size = self.tokenizer, (self.image_size, self.image_size)
        image = resize_image(open_image(sample.image, sample.apply_exif, min_size=size), size)
        words = [pieces for word in sample.words if (pieces := tokenizer.encode(word))]
        caption = [tokenizer.cls, *truncate_caption(words, self.text_length - 1, rng)]
        token_ids = np.array(caption + [tokenizer.pad] * (self.text_length - len(caption)))
        masked_ids, mlm_targets = mask_tokens(token_ids, tokenizer, self.mask_rate, rng)
        negative_mask = tokenizer.is_real.copy()
        negative_mask[[token for word in words for token in word]] = False  # including truncated words
        digest = hashlib.blake2b(repr(sorted(words)).encode(), digest_size=8).digest()
        return {
            "image": image,  # (H, W, 3), uint8
            "angle": np.array(math.radians(rng.uniform(-self.rotation, self.rotation)), np.float32),
            "token_ids": masked_ids,  # (K,), the text encoder's input
            "attention_mask": np.arange(self.text_length) < len(caption),  # (K,)
            "word_ids": np.where(tokenizer.is_real[token_ids], token_ids, IGNORE_INDEX),  # (K,), WIP's positives
            "negative_mask": negative_mask,  # (V,), WIP's possible negatives
            "mlm_targets": mlm_targets,  # (K,)
            "caption_id": np.array(int.from_bytes(digest, signed=True)),  # equal for images with the same words
        }


def collate_pairs(pairs: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Stack B pairs, and locate the targets among their B K tokens. On a GPU, that search would stall the step."""
    batch = stack_examples(pairs)
    for name, targets in (("word", batch["word_ids"]), ("masked", batch["mlm_targets"])):
        batch[f"{name}_indices"] = indices = np.flatnonzero(targets != IGNORE_INDEX)  # (T,) and (M,)
        batch[f"{name}_count"] = np.array(len(indices))
    return batch


def rotate_images(batch: Batch) -> Tensor:
    """The network's input (B, 3, H, W): each image rotated by its angle, with black corners, and normalized.

    One batched warp on the device is much cheaper than a warp for each image in the workers.
    """
    images, cos, sin = batch["image"].permute(0, 3, 1, 2).float(), batch["angle"].cos(), batch["angle"].sin()
    size = images.shape[-1]
    centres = (torch.arange(size, device=images.device) + 0.5) * (2 / size) - 1  # in grid_sample's range, -1..1
    x_axis, y_axis = torch.stack([cos, sin], dim=1), torch.stack([-sin, cos], dim=1)  # (B, 2)
    grid = centres[:, None] * x_axis[:, None, None] + centres[:, None, None] * y_axis[:, None, None]  # (B, H, W, 2)
    return normalize_images(F.grid_sample(images, grid, align_corners=False))
