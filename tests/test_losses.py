"""The losses against the paper's equations and their reference implementations."""

import math

import pytest
import torch
import torch.nn.functional as F

from losses import (
    compute_dice_loss,
    compute_itc_logits,
    compute_itc_loss,
    compute_mlm_loss,
    compute_ohem_mask,
    compute_wip_logits,
    compute_wip_loss,
    compute_wip_loss_reference,
    mine_negatives,
)

TAU = torch.tensor(0.07)


def sample_unit_vectors(*shape):
    return F.normalize(torch.randn(*shape), dim=-1)


def compute_score(a, b):
    """exp(a · b / tau), the term that Eq. (2), (3) and (5) normalize."""
    return math.exp(float(a @ b) / 0.07)


def test_itc_loss_matches_equations_2_to_4():
    I, T = sample_unit_vectors(5, 8), sample_unit_vectors(5, 8)
    i2t = -sum(math.log(compute_score(I[j], T[j]) / sum(compute_score(I[j], T[k]) for k in range(5))) for j in range(5))
    t2i = -sum(math.log(compute_score(T[j], I[j]) / sum(compute_score(T[j], I[k]) for k in range(5))) for j in range(5))
    actual = compute_itc_loss(compute_itc_logits(I, T, torch.arange(5), TAU))
    assert actual.item() == pytest.approx((0.5 * i2t + 0.5 * t2i) / 5)


def test_itc_excludes_duplicate_captions_from_negatives():
    embeddings = sample_unit_vectors(1, 8).expand(3, 8)  # 2 candidates for each duplicate, 3 for the other pair
    loss = compute_itc_loss(compute_itc_logits(embeddings, embeddings, torch.tensor([7, 7, 9]), TAU))
    assert loss.item() == pytest.approx((2 * math.log(2) + math.log(3)) / 3)


def test_wip_loss_matches_equation_5():
    I, W = sample_unit_vectors(2, 8), sample_unit_vectors(30, 8)
    image_indices, candidates = torch.tensor([0, 0, 1]), torch.randperm(30)[:15].view(3, 5)
    expected = -sum(
        math.log(
            compute_score(I[b], W[word])
            / (compute_score(I[b], W[word]) + sum(compute_score(I[b], W[n]) for n in negatives))
        )
        for b, (word, *negatives) in zip(image_indices, candidates)
    )
    actual = compute_wip_loss(compute_wip_logits(I, W, image_indices, candidates, TAU), torch.tensor(3))
    assert actual.item() == pytest.approx(expected / 3)


@pytest.mark.parametrize(("word_count", "negative_count"), [(1, 1), (11, 63)])
def test_wip_loss_and_gradients_match_reference(word_count, negative_count):
    inputs = [x.requires_grad_() for x in (sample_unit_vectors(4, 8), sample_unit_vectors(100, 8), TAU.clone())]
    images, rows, temperature = inputs
    image_indices = torch.randint(4, (word_count,))
    candidates = torch.rand(word_count, 100).argsort()[:, : 1 + negative_count]
    logits = compute_wip_logits(images, rows, image_indices, candidates, temperature)
    actual = compute_wip_loss(logits, torch.tensor(word_count))
    words, negatives = rows[candidates[:, 0]], rows[candidates[:, 1:]]
    expected = compute_wip_loss_reference(images[image_indices], words, negatives, temperature)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, inputs) for loss in (actual, expected)), rtol=1e-4, atol=1e-4
    )


def test_mlm_loss_matches_equation_6():
    logits, targets = torch.randn(3, 9), torch.tensor([4, 0, 8])
    expected = -sum(math.log(row[target].exp() / row.exp().sum()) for row, target in zip(logits, targets)) / 3
    assert compute_mlm_loss(logits, targets, torch.tensor(3)).item() == pytest.approx(expected)
    assert compute_mlm_loss(logits[:0], targets[:0], torch.tensor(0)).item() == 0


@pytest.mark.parametrize(("vocabulary_size", "negative_count"), [(300, 63), (12, 63), (40, 5)])
def test_mined_negatives_are_the_nearest_allowed_rows(vocabulary_size, negative_count):
    table, negative_mask = (
        torch.randn(vocabulary_size, 8) * torch.rand(vocabulary_size, 1),
        torch.rand(3, vocabulary_size) < 0.7,
    )
    word_ids, image_indices, original_table = torch.randint(vocabulary_size, (9,)), torch.arange(9) // 3, table.clone()
    negative_mask[image_indices, word_ids] = negative_mask[:, :2] = False
    negatives = mine_negatives(table, word_ids, negative_mask[image_indices], negative_count).tolist()
    for negative_ids, word_id, image_index in zip(negatives, word_ids, image_indices, strict=True):
        nearest_ids = F.cosine_similarity(table[word_id], table, dim=-1).argsort(descending=True).tolist()
        expected = [token_id for token_id in nearest_ids if negative_mask[image_index, token_id]][:negative_count]
        assert [token_id for token_id in negative_ids if token_id >= 0] == expected
    assert torch.equal(table, original_table)


def test_wip_loss_ignores_missing_negatives():
    embeddings = sample_unit_vectors(1, 8).expand(4, 8)
    logits = compute_wip_logits(embeddings, embeddings, torch.tensor([0]), torch.tensor([[0, 1, 2, -1, -1]]), TAU)
    assert compute_wip_loss(logits, torch.tensor(1)).item() == pytest.approx(math.log(3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_does_not_round_the_logits(dtype):
    I, T, tau = sample_unit_vectors(6, 8), sample_unit_vectors(6, 8), torch.tensor(0.01)
    with torch.autocast("cpu", dtype):
        loss = compute_itc_loss(compute_itc_logits(I, T, torch.arange(6), tau))
    assert loss == compute_itc_loss(compute_itc_logits(I, T, torch.arange(6), tau))


def test_dice_loss_with_and_without_text():
    probability = torch.tensor([0.5, 1, 0.25, 1])
    target, mask = torch.tensor([1, 1, 0, 0]) > 0, torch.tensor([1, 1, 1, 0]) > 0
    assert compute_dice_loss(probability, target, mask, 0).item() == pytest.approx(1 - 2 * 1.5 / (1.75 + 2))
    assert compute_dice_loss(probability, target & False, mask, 1e-6).item() == pytest.approx(1.75 / 3)


def test_ohem_selects_three_negatives_per_positive():
    logits, positive = torch.arange(8.0).expand(3, 8), torch.arange(8) >= torch.tensor([[7], [5], [8]])
    ohem_mask = compute_ohem_mask(logits, positive, ~positive)
    assert [row.nonzero().flatten().tolist() for row in ohem_mask] == [[4, 5, 6], [0, 1, 2, 3, 4], list(range(8))]
