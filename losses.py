"""The three pre-training tasks of section 3.2, and the pixel losses that the detectors share.

Each task is a classification: one function computes its logits and another its cross-entropy. Validation takes the
logits' argmax. Eq. (2), (3) and (5) are sums in the paper; we average, as its authors' code does.
Shapes: N images in the global batch and B in this one, K tokens in a caption, T real tokens in the B captions,
L negatives, d channels, V vocabulary entries.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_cosine_similarity(a: Tensor, b: Tensor) -> Tensor:
    """Unit vectors (M, d) and (N, d) -> (M, N). Always fp32, since the temperature scales errors by up to 100."""
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float().T


def compute_itc_logits(images: Tensor, texts: Tensor, caption_ids: Tensor, temperature: Tensor) -> Tensor:
    """I_j · T_k / tau, (N, N). Pairs with equal `caption_ids` (N,) are not each other's negatives."""
    duplicate_mask = caption_ids[:, None] == caption_ids[None, :]
    duplicate_mask.fill_diagonal_(False)
    return (compute_cosine_similarity(images, texts) / temperature).masked_fill(duplicate_mask, -torch.inf)


def compute_itc_loss(logits: Tensor) -> Tensor:
    """Image-text contrastive learning: cross-entropy over the rows and over the columns, positives on the diagonal."""
    targets = torch.arange(len(logits), device=logits.device)
    image_to_text = F.cross_entropy(logits, targets)  # Eq. (2)
    text_to_image = F.cross_entropy(logits.T, targets)  # Eq. (3)
    return 0.5 * image_to_text + 0.5 * text_to_image  # Eq. (4)


@torch.no_grad()
def mine_negatives(table: Tensor, word_ids: Tensor, negative_mask: Tensor, count: int) -> Tensor:
    """For each of `word_ids` (T,), the ids of the `count` most similar rows of the embedding table (V, d): (T, L).

    negative_mask (T, V) is False for special tokens and the caption's own. If too few rows remain, the id is -1.
    """
    table = F.normalize(table, dim=-1)
    similarity = compute_cosine_similarity(table[word_ids], table).masked_fill_(~negative_mask, -torch.inf)  # (T, V)
    nearest = similarity.topk(min(count, len(table)))
    return nearest.indices.masked_fill(nearest.values == -torch.inf, -1)


def compute_wip_loss_reference(images: Tensor, words: Tensor, negatives: Tensor, temperature: Tensor) -> Tensor:
    """Word-in-image prediction, Eq. (5), as printed: cross-entropy over one positive token and L hard negatives.

    All are unit vectors: words (T, d), the image of each word (T, d), and its negatives (T, L, d).
    """
    positive_scores = ((images * words).sum(dim=-1) / temperature).exp()  # (T,)
    negative_scores = ((images[:, None] * negatives).sum(dim=-1) / temperature).exp()  # (T, L)
    return -(positive_scores / (positive_scores + negative_scores.sum(dim=1))).log().mean()


def compute_wip_logits(
    images: Tensor, rows: Tensor, image_indices: Tensor, candidates: Tensor, temperature: Tensor
) -> Tensor:
    """The reference's exponents, (T, 1 + L), from one matrix product of unit vectors: images (B, d) and rows (U, d).

    image_indices (T,) index `images`. candidates (T, 1 + L) index `rows`, the positive first; -1 marks no candidate.
    """
    logits = (compute_cosine_similarity(images, rows) / temperature)[image_indices[:, None], candidates]
    return logits.masked_fill(candidates < 0, -torch.inf)


def compute_wip_loss(logits: Tensor, word_count: Tensor) -> Tensor:
    """Eq. (5) from its logits. With the global batch's `word_count`, the micro-batches' losses sum to its mean."""
    return -logits.log_softmax(dim=1)[:, 0].sum() / word_count.clamp(min=1e-6)  # 0 for a batch without words


def compute_mlm_loss(logits: Tensor, targets: Tensor, masked_count: Tensor) -> Tensor:
    """Masked language modelling, Eq. (6), from logits (M, V) at the M masked positions. Normalized as WIP is."""
    return F.cross_entropy(logits, targets, reduction="sum") / masked_count.clamp(min=1e-6)


# ---------------------------------------------------------------- shared by the detectors


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean where `mask` is set; 0 if the mask is empty."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def compute_dice_loss(probability: Tensor, target: Tensor, mask: Tensor, eps: float) -> Tensor:
    """1 - 2 |P ∩ G| / (|P| + |G|) over the whole batch, as EAST and DB use it.

    For a batch without text that is 1 for any prediction, so the mean probability is returned instead.
    """
    probability, target = probability * mask, target * mask
    dice = 1 - 2 * (probability * target).sum() / (probability.sum() + target.sum() + eps)
    return torch.where(target.any(), dice, compute_masked_mean(probability, mask))


@torch.no_grad()
def compute_ohem_mask(logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """Online hard example mining in each row: the highest-scoring negatives, three for each positive.

    All three are (rows, pixels). A row without positives keeps every negative, so false positives are still penalized.
    """
    logits = logits.masked_fill(~negative, -torch.inf)
    keep_counts = torch.where(positive.any(dim=1), 3 * positive.sum(dim=1), 1).clamp(max=logits.shape[1])
    # On a CPU a partial sort is much faster. Elsewhere, reading its length would synchronize with the device.
    sorted_count = int(keep_counts.max()) if logits.is_cpu and not torch.compiler.is_compiling() else logits.shape[1]
    thresholds = logits.topk(sorted_count).values.gather(1, keep_counts[:, None] - 1)  # (rows, 1)
    return negative & ((logits >= thresholds) | ~positive.any(dim=1, keepdim=True))
