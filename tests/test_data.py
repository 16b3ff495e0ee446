"""Tokenization, masking, truncation and rotation of image-text pairs."""

import math
import random
import string

import numpy as np
import pytest
import torch
from helpers import VOCABULARY, import_oracle, write_files
from PIL import Image

from data import IGNORE_INDEX, ImageTextTransform, WordPiece, mask_tokens, rotate_images, truncate_caption
from support.datasets.discovery import read_dataset
from support.datasets.structures import Instance, Sample
from support.runtime.dataloader import IMAGENET_MEAN, IMAGENET_STD
from support.runtime.pretrained import read_vocabulary

EDGE_CASE_TEXTS = [
    "Café NAÏVE Ångström İstanbul ΟΔΟΣ straße",
    "路标 出口A 한국어 ひらがな ｆｕｌｌ 𠀀",
    "a\x00b\x07c\u200bd\ufffde\tf\ng\u00a0h\u2028i\x0bj\x85k\ue000l\u0378m",
    "12,500 it's $5+3 “q” a—b ¿x? 😀 e\u0301 \u1fef",
    "x" * 100,
    "x" * 101,
    "",
]


def assert_matches_tokenizers_library(vocabulary, texts):
    tokenizers = import_oracle("tokenizers")
    tokenizer = WordPiece(vocabulary)
    model = tokenizers.models.WordPiece(tokenizer.ids, unk_token="[UNK]", max_input_chars_per_word=100)
    oracle = tokenizers.Tokenizer(model)
    oracle.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=True)
    oracle.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    oracle = oracle.compile() if hasattr(oracle, "compile") else oracle  # from version 1
    for text in texts:
        assert tokenizer.encode(text) == oracle.encode(text).ids, ascii(text)


def test_wordpiece_matches_tokenizers_library():
    letters = string.ascii_lowercase + string.digits + "οδσςßıᄒひら"
    vocabulary = VOCABULARY + list(letters + ",'$“路出") + [f"##{c}" for c in letters] + ["cafe", "##ve"]
    rng, alphabet = random.Random(0), "".join(EDGE_CASE_TEXTS[:4]) + "   "
    random_texts = ["".join(rng.choices(alphabet, k=12)) for _ in range(2000)]
    assert_matches_tokenizers_library(vocabulary, EDGE_CASE_TEXTS + random_texts)


def test_wordpiece_matches_tokenizers_library_on_icdar2015(real_data_directory, downloads_enabled):
    splits = read_dataset(real_data_directory / "icdar2015").splits.values()
    texts = [instance.text for samples in splits for sample in samples for instance in sample.instances]
    assert len(texts) == 11_886 + 5_230
    assert_matches_tokenizers_library(read_vocabulary("bert"), texts + EDGE_CASE_TEXTS)


def test_special_token_in_text_is_encoded_literally():
    tokenizer = WordPiece([*VOCABULARY, "[", "mask", "]"])
    assert [tokenizer.vocabulary[token_id] for token_id in tokenizer.encode("[MASK]")] == ["[", "mask", "]"]


def test_masking_selects_15_percent_and_splits_80_10_10():
    tokenizer = WordPiece(VOCABULARY)
    token_ids = np.tile([tokenizer.cls, 10, tokenizer.unk, tokenizer.pad], 100_000)
    masked_ids, targets = mask_tokens(token_ids, tokenizer, 0.15, np.random.default_rng(0))
    is_target = targets != IGNORE_INDEX
    assert set(targets[is_target]) == {10} and (masked_ids[~is_target] == token_ids[~is_target]).all()
    assert is_target.sum() / 100_000 == pytest.approx(0.15, abs=0.005)
    assert (masked_ids[is_target] == tokenizer.mask).mean() == pytest.approx(0.8, abs=0.01)
    assert (masked_ids[is_target] == 10).mean() == pytest.approx(0.1, abs=0.01)
    assert set(masked_ids[is_target]) == {tokenizer.mask, *range(6, len(VOCABULARY))}


def test_truncation_samples_random_subsets_of_whole_words():
    words, rng = [[i, i] for i in range(10)], np.random.default_rng(0)
    captions = [truncate_caption(words, 5, rng) for _ in range(100)]
    assert all(len(caption) == 4 and caption[0] == caption[1] < caption[2] == caption[3] for caption in captions)
    assert {token for caption in captions for token in caption} == set(range(10))
    assert truncate_caption(words[:2], 5, rng) == [0, 0, 1, 1] and truncate_caption([[1, 2, 3]], 2, rng) == [1, 2]


def test_transform_excludes_untruncated_caption_from_negatives(tmp_path):
    write_files(tmp_path, {"a.png": (50, 20)})
    transform, rng = ImageTextTransform(WordPiece(VOCABULARY), 64, 3, 0.0, 20), np.random.default_rng(0)

    def make_pair(*texts):
        return transform(Sample("a.png", [Instance(np.zeros((0, 2)), text) for text in texts], root=tmp_path), rng)

    pair = make_pair("EXIT open", "Sale", "###", "路")
    assert np.flatnonzero(~pair["negative_mask"]).tolist() == list(range(9))  # 6 special tokens and the 3 words
    assert pair["image"].shape == (64, 64, 3) and pair["token_ids"][0] == 3
    assert abs(pair["angle"]) <= math.radians(20)
    assert make_pair("路")["word_ids"].tolist() == [IGNORE_INDEX] * 3
    assert make_pair()["attention_mask"].tolist() == [True, False, False]
    caption_ids = [make_pair(*texts)["caption_id"] for texts in (["EXIT", "open"], ["open exit"], ["exit"])]
    assert caption_ids[0] == caption_ids[1] != caption_ids[2]


def test_rotation_matches_pillow():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((64, 64))
    actual = rotate_images({"image": torch.tensor(np.array(image))[None], "angle": torch.tensor([math.radians(20)])})
    actual = (actual[0].permute(1, 2, 0).numpy() * IMAGENET_STD + IMAGENET_MEAN) * 255
    expected = np.array(image.rotate(20, Image.Resampling.BILINEAR))
    assert np.abs(actual - expected)[12:-12, 12:-12].max() < 1.5 and np.abs(actual[0, 0]).max() < 1e-3
