"""Modulated deformable convolution (Zhu et al., 2019) in standard operators, for any device and for export."""

import torch
import torch.nn.functional as F
from torch import Tensor


def deform_conv(x: Tensor, offsets: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """A 3×3 convolution with each tap offset by (dy, dx) and scaled by `mask`. Equals torchvision's at padding 1.

    x (B, C, H, W), offsets (B, 18, h, w), mask (B, 9, h, w) and weight (O, C, 3, 3) -> (B, O, h, w).
    """
    (batch_size, channels, height, width), (h, w), device = x.shape, offsets.shape[2:], x.device
    taps = torch.arange(9, device=device)
    offsets = offsets.float().permute(0, 2, 3, 1)  # positions need fp32
    rows = offsets[..., 0::2] + (torch.arange(h, device=device)[:, None, None] * stride + taps // 3 - 1)  # (B, h, w, 9)
    columns = offsets[..., 1::2] + (torch.arange(w, device=device)[:, None] * stride + taps % 3 - 1)
    mask = mask.float().permute(0, 2, 3, 1)
    if device.type == "cpu" and not torch.compiler.is_exporting():
        sampled = _sample_bilinear(x, rows, columns, mask).reshape(batch_size, h, w, 9 * channels)
        kernel = weight.permute(0, 2, 3, 1).flatten(1)  # (O, 9 C)
    else:  # One tap at a time, and x channels-first, so that neighbouring GPU threads read neighbouring addresses.
        grid = torch.stack([(2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1], dim=-1)  # (B, h, w, 9, 2)
        grid, mask = grid.permute(0, 3, 1, 2, 4).flatten(1, 2), mask.permute(0, 3, 1, 2).flatten(1, 2)  # (B, 9 h, w)
        sampled = F.grid_sample(x.contiguous().float(), grid, align_corners=False)  # (B, C, 9 h, w)
        sampled = sampled.to(x.dtype) * mask[:, None].to(x.dtype)  # saved for backward, so not fp32 under autocast
        sampled, kernel = sampled.reshape(batch_size, 9 * channels, h, w).permute(0, 2, 3, 1), weight.flatten(1)
    return F.linear(sampled, kernel, bias).permute(0, 3, 1, 2)


def _sample_bilinear(x: Tensor, rows: Tensor, columns: Tensor, mask: Tensor) -> Tensor:
    """Bilinear sampling as a weighted sum of four rows of a (pixels, C) table. On CPU, faster than `grid_sample`."""
    batch_size, channels, height, width = x.shape
    corner = torch.arange(4, device=x.device)
    ys, xs = rows.detach().floor()[..., None] + corner // 2, columns.detach().floor()[..., None] + corner % 2
    dy, dx = rows[..., None] - ys[..., :1], columns[..., None] - xs[..., :1]
    weights = torch.where(corner // 2 == 1, dy, 1 - dy) * torch.where(corner % 2 == 1, dx, 1 - dx)  # (B, h, w, 9, 4)
    weights = weights * (mask[..., None] * ((ys >= 0) & (ys < height) & (xs >= 0) & (xs < width)))
    batch_index = torch.arange(batch_size, device=x.device).view(-1, 1, 1, 1, 1)
    indices = (batch_index * height + ys.long().clamp(0, height - 1)) * width + xs.long().clamp(0, width - 1)
    table = x.permute(0, 2, 3, 1).reshape(-1, channels).float()
    return F.embedding_bag(indices.reshape(-1, 4), table, per_sample_weights=weights.reshape(-1, 4), mode="sum")
