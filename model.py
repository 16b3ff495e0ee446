"""The VLPT-STD network, in the order of section 3.1: image encoder, text encoder, cross-modal encoder.

Shapes: B images, S visual tokens (1025), K text tokens (30), d channels (384), V vocabulary entries.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from support.cli import Fraction, NonNegativeInt, PositiveInt, Range, make_field
from support.settings import ResNetName


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    arch: ResNetName = make_field("resnet50", "a --backbone file decides this itself")
    image_size: PositiveInt = make_field(512, "a multiple of 32; S = (size / 16)² + 1")
    text_length: Annotated[int, Range(2)] = make_field(30, "K, including [CLS]")
    width: PositiveInt = make_field(384, "d")
    heads: PositiveInt = make_field(6, "per attention layer; must divide d")
    text_layers: NonNegativeInt = make_field(3, "self-attention blocks of the text encoder")
    decoder_layers: NonNegativeInt = make_field(4, "blocks of the cross-modal encoder")
    dropout: Fraction = make_field(0.1, "on embeddings and residual branches, never on attention weights")
    original_fpn: bool = make_field(False, "Table 4: smooth each pyramid level with a 3×3 convolution")
    cross_attention: bool = make_field(True, "Table 4: without it, text and image tokens share one self-attention")


# ---------------------------------------------------------------- attention


class Attention(nn.Module):
    """Multi-head attention of `x` over `context`: softmax(q kᵀ / √(d / heads)) v."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # (B, N, d) -> (B, heads, N, d / heads)

    def compute_weights(self, x: Tensor, context: Tensor, mask: Tensor | None = None) -> Tensor:
        """The attention map, (B, heads, N, M)."""
        q, k = self.split_heads(self.query(x)), self.split_heads(self.key(context))
        scores = q / math.sqrt(q.shape[-1]) @ k.transpose(2, 3)
        return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(dim=-1)

    def forward(self, x: Tensor, context: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """x (B, N, d), context (B, M, d) and attention_mask (B, M), False at padding -> (B, N, d)."""
        v = self.split_heads(self.value(context))
        mask = None if attention_mask is None else attention_mask[:, None, None, :]
        if v.is_cpu and v.dtype == torch.bfloat16:  # here the explicit formula is twice as fast as the fused kernel
            attended = self.compute_weights(x, context, mask) @ v
        else:  # the same values, without materializing the attention map
            q, k = self.split_heads(self.query(x)), self.split_heads(self.key(context))
            attended = F.scaled_dot_product_attention(q, k, v, mask)
        return self.output(attended.transpose(1, 2).flatten(2))


class TransformerBlock(nn.Module):
    """A pre-LayerNorm Transformer layer. With `has_cross_attention`, a decoder layer."""

    def __init__(self, config: ModelConfig, has_cross_attention: bool) -> None:
        super().__init__()
        d = config.width
        self.self_norm, self.self_attention = nn.LayerNorm(d), Attention(d, config.heads)
        if has_cross_attention:
            self.cross_norm, self.cross_attention = nn.LayerNorm(d), Attention(d, config.heads)
        self.ffn = nn.Sequential(nn.LayerNorm(d), nn.Linear(d, 4 * d), nn.GELU(), nn.Linear(4 * d, d))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, attention_mask: Tensor, visual: Tensor | None = None) -> Tensor:
        normalized = self.self_norm(x)
        x = x + self.dropout(self.self_attention(normalized, normalized, attention_mask))
        if visual is not None:
            x = x + self.dropout(self.cross_attention(self.cross_norm(x), visual))
        return x + self.dropout(self.ffn(x))


# ---------------------------------------------------------------- image encoder


@contextmanager
def freeze_batch_norm_stats(module: nn.Module) -> Iterator[None]:
    """For a repeated forward pass: BatchNorm still uses batch statistics, but does not update its running ones."""
    norms = [(m, m.momentum, m.num_batches_tracked) for m in module.modules() if isinstance(m, nn.BatchNorm2d)]
    for norm, _, _ in norms:
        norm.momentum, norm.num_batches_tracked = 0.0, None
    try:
        yield
    finally:
        for norm, momentum, batch_count in norms:
            norm.momentum, norm.num_batches_tracked = momentum, batch_count


class Backbone(nn.Module):
    """torchvision's ResNet without its classifier: the only module that is transferred to the detectors."""

    def __init__(self, arch: str, weights: dict[str, Tensor] | None = None) -> None:
        super().__init__()
        resnet = torchvision.models.get_model(arch)
        self.conv1, self.bn1, self.relu, self.maxpool = resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool
        self.stages = (resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4)
        self.layer1, self.layer2, self.layer3, self.layer4 = self.stages
        self.channels = [width * self.layer1[0].expansion for width in (64, 128, 256, 512)]
        # An estimate of the values stored for the backward pass: the stem's, and 3.6 for each output of a block.
        block_outputs = sum(len(self.stages[k]) * self.channels[k] / (4 * 2**k) ** 2 for k in range(4))
        self.activations_per_pixel = 50 + 3.6 * block_outputs
        self.checkpointing = False
        if weights is not None:
            self.load_state_dict(weights)

    def run_stem(self, images: Tensor) -> Tensor:
        return self.maxpool(self.relu(self.bn1(self.conv1(images))))

    def run_segment(self, segment: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """With checkpointing, store only `x`, and recompute the segment during the backward pass."""
        if not (self.checkpointing and torch.is_grad_enabled()):
            return segment(x)
        if torch.compiler.is_compiling():  # a compiled graph updates BatchNorm's statistics only once by itself
            return checkpoint(segment, x, use_reentrant=False)
        recompute_context = freeze_batch_norm_stats(segment if isinstance(segment, nn.Module) else self.bn1)
        return checkpoint(segment, x, use_reentrant=False, context_fn=lambda: (nullcontext(), recompute_context))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Normalized images (B, 3, H, W) -> C2, C3, C4, C5 at strides 4, 8, 16, 32."""
        x = self.run_segment(self.run_stem, images)
        features = []
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            for block in stage:
                x = self.run_segment(block, x)
            features.append(x)
        return features


def interpolate(x: Tensor, size: Any = None, **options: Any) -> Tensor:
    """`F.interpolate` in the dtype of `x`. CUDA's autocast returns fp32, which doubles the memory of what follows."""
    return F.interpolate(x, size, **options).to(x.dtype)


class FPN(nn.Module):
    """C2..C5 -> the feature map F_c of Eq. (1), (B, d, H / 16, W / 16)."""

    def __init__(self, channels: list[int], config: ModelConfig) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(c, 256, 1, bias=False) for c in channels)
        self.smooth = nn.ModuleList(nn.Conv2d(256, 256, 3, padding=1) for _ in channels if config.original_fpn)
        self.fuse = nn.Conv2d(4 * 256, config.width, 1)

    def forward_reference(self, features: list[Tensor]) -> Tensor:
        """Eq. (1) as printed."""
        pyramid = [lateral(c) for lateral, c in zip(self.laterals, features)]
        for k in (2, 1, 0):  # top-down: P4, P3, P2
            pyramid[k] = pyramid[k] + interpolate(pyramid[k + 1], scale_factor=2)
        for k, smooth in enumerate(self.smooth):
            pyramid[k] = smooth(pyramid[k])
        stacked = torch.cat([interpolate(p, pyramid[1].shape[2:], mode="bilinear") for p in pyramid], dim=1)
        return self.fuse(stacked[:, :, ::2, ::2])  # a 1×1 convolution with stride 2

    def forward(self, features: list[Tensor]) -> Tensor:
        """The values of `forward_reference`, computed only at the quarter of the positions that stride 2 reads."""
        if self.smooth:
            return self.forward_reference(features)
        (c2, c3, c4, c5), (lateral2, lateral3, lateral4, lateral5) = features, self.laterals
        p5 = lateral5(c5)
        p4 = lateral4(c4) + interpolate(p5, scale_factor=2)
        p3 = lateral3(F.avg_pool2d(c3, 1, stride=2)) + p4
        p2 = lateral2(F.avg_pool2d(c2, 2, stride=4)) + p3  # bilinear downsampling by 2 is a 2×2 mean
        p4, p5 = (F.avg_pool2d(interpolate(p, c3.shape[2:], mode="bilinear"), 1, stride=2) for p in (p4, p5))
        return self.fuse(torch.cat([p2, p3, p4, p5], dim=1))


class AttentionPooling(nn.Module):
    """One attention layer over the feature map's cells and their mean, which becomes V_[CLS]."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn((config.image_size // 16) ** 2 + 1, config.width))
        self.norm, self.attention = nn.LayerNorm(config.width), Attention(config.width, config.heads)
        self.final_norm = nn.LayerNorm(config.width)

    def forward(self, feature_map: Tensor) -> Tensor:
        cells = feature_map.flatten(2).transpose(1, 2)  # (B, S - 1, d), in row-major order
        x = torch.cat([cells.mean(dim=1, keepdim=True), cells], dim=1) + self.positions  # (B, S, d)
        normalized = self.norm(x)
        return self.final_norm(x + self.attention(normalized, normalized))


class ImageEncoder(nn.Module):
    def __init__(self, config: ModelConfig, backbone_weights: dict[str, Tensor] | None) -> None:
        super().__init__()
        self.backbone = Backbone(config.arch, backbone_weights)
        self.fpn = FPN(self.backbone.channels, config)
        self.pooling = AttentionPooling(config)

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> the paper's V, (B, S, d)."""
        return self.pooling(self.fpn(self.backbone(images)))


# ---------------------------------------------------------------- text and cross-modal encoders


class TextEncoder(nn.Module):
    def __init__(self, config: ModelConfig, vocabulary_size: int) -> None:
        super().__init__()
        self.table = nn.Embedding(vocabulary_size, config.width)
        self.positions = nn.Parameter(0.02 * torch.randn(config.text_length, config.width))
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(TransformerBlock(config, False) for _ in range(config.text_layers))
        self.final_norm = nn.LayerNorm(config.width)

    def forward(self, token_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Token ids (B, K), [CLS] first -> the paper's W, (B, K, d)."""
        x = self.dropout(self.table(token_ids) + self.positions)
        for block in self.blocks:
            x = block(x, attention_mask)
        return self.final_norm(x)


class CrossModalEncoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.has_cross_attention, layer_count = config.cross_attention, config.decoder_layers
        self.blocks = nn.ModuleList(TransformerBlock(config, config.cross_attention) for _ in range(layer_count))
        self.final_norm = nn.LayerNorm(config.width)

    def forward(self, text: Tensor, attention_mask: Tensor, visual: Tensor) -> Tensor:
        """W (B, K, d) attends to V (B, S, d) -> (B, K, d)."""
        x = text
        if not self.has_cross_attention:  # Table 4's "only self-attention": one sequence of K + S tokens
            x, attention_mask = torch.cat([text, visual], 1), F.pad(attention_mask, (0, visual.shape[1]), value=True)
        for block in self.blocks:
            x = block(x, attention_mask, visual if self.has_cross_attention else None)
        return self.final_norm(x[:, : text.shape[1]])


# ---------------------------------------------------------------- heads, and the complete model


class ContrastiveHead(nn.Module):
    """L2-normalized projections of images and text into one embedding space, and a learned temperature."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.image_projection, self.text_projection = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.log_tau = nn.Parameter(torch.tensor(math.log(0.07)))

    @property
    def temperature(self) -> Tensor:
        return self.log_tau.exp()

    def project_image(self, x: Tensor) -> Tensor:
        return F.normalize(self.image_projection(x).float(), dim=-1)

    def project_text(self, x: Tensor) -> Tensor:
        return F.normalize(self.text_projection(x).float(), dim=-1)

    @torch.no_grad()
    def clip_temperature(self) -> None:
        """Limit the logit scale to 100. Clipping the parameter rather than its value keeps its gradient non-zero."""
        self.log_tau.clamp_(min=math.log(0.01))


class VLPT(nn.Module):
    """The modules of Figure 2. `pretrain.ModelWithLoss` connects them to the three losses."""

    def __init__(self, config: ModelConfig, vocabulary_size: int, backbone: dict[str, Tensor] | None = None) -> None:
        super().__init__()
        d = config.width
        self.image_encoder = ImageEncoder(config, backbone)
        self.text_encoder = TextEncoder(config, vocabulary_size)
        self.cross_modal_encoder = CrossModalEncoder(config)
        self.itc, self.wip = ContrastiveHead(d), ContrastiveHead(d)
        self.mlm_head = nn.Sequential(nn.Linear(d, d), nn.GELU(), nn.LayerNorm(d), nn.Linear(d, vocabulary_size))
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
