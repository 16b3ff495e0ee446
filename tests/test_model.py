"""The network's modules against torch's layers and the paper's equations."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL_MODEL
from torch import nn

from model import FPN, VLPT, Attention, AttentionPooling, Backbone, ContrastiveHead, ModelConfig, TransformerBlock

SMALL_CONFIG = ModelConfig(**SMALL_MODEL, dropout=0.0)


def make_torch_attention(attention):
    reference = nn.MultiheadAttention(32, 2, batch_first=True)
    reference.in_proj_weight.data = torch.cat(
        [attention.query.weight, attention.key.weight, attention.value.weight]
    ).data
    reference.in_proj_bias.data = torch.cat([attention.query.bias, attention.key.bias, attention.value.bias]).data
    reference.out_proj.load_state_dict(attention.output.state_dict())
    return reference


@pytest.mark.parametrize("original_fpn", [False, True])
def test_fpn_matches_equation_1(original_fpn):
    fpn = FPN([3, 4, 5, 6], ModelConfig(width=8, original_fpn=original_fpn)).double()
    features = [torch.randn(2, 3 + k, 24 >> k, 16 >> k, dtype=torch.double) for k in range(4)]
    p2, p3, p4, p5 = (F.conv2d(c, lateral.weight) for c, lateral in zip(features, fpn.laterals))
    p4 = p4 + p5.repeat_interleave(2, 2).repeat_interleave(2, 3)
    p3 = p3 + p4.repeat_interleave(2, 2).repeat_interleave(2, 3)
    p2 = p2 + p3.repeat_interleave(2, 2).repeat_interleave(2, 3)
    if original_fpn:
        p2, p3, p4, p5 = (smooth(p) for smooth, p in zip(fpn.smooth, (p2, p3, p4, p5)))
    scaled = [F.interpolate(p, scale_factor=2.0**k, mode="bilinear") for k, p in enumerate((p2, p3, p4, p5), start=-1)]
    expected = F.conv2d(torch.cat(scaled, 1), fpn.fuse.weight, fpn.fuse.bias, stride=2)
    torch.testing.assert_close(fpn(features), expected)
    torch.testing.assert_close(fpn.forward_reference(features), expected)


def test_attention_output_and_weights_match_torch():
    attention, x, context = Attention(32, 2), torch.randn(2, 5, 32), torch.randn(2, 7, 32)
    expected_output, expected_weights = make_torch_attention(attention)(x, context, context, average_attn_weights=False)
    torch.testing.assert_close(attention(x, context), expected_output)
    torch.testing.assert_close(attention.compute_weights(x, context), expected_weights)


def test_attention_in_bf16_matches_fp32():
    attention, x = Attention(32, 2), torch.randn(2, 5, 32)
    attention_mask = torch.arange(5) < torch.tensor([[2], [5]])
    with torch.autocast("cpu", torch.bfloat16):
        actual = attention(x, x, attention_mask)
    torch.testing.assert_close(actual.float(), attention(x, x, attention_mask), atol=0.02, rtol=0)


def test_transformer_block_matches_torch_pre_norm_decoder_layer():
    block = TransformerBlock(SMALL_CONFIG, has_cross_attention=True)
    reference = nn.TransformerDecoderLayer(32, 2, 128, 0.0, "gelu", batch_first=True, norm_first=True)
    reference.self_attn, reference.multihead_attn = map(
        make_torch_attention, (block.self_attention, block.cross_attention)
    )
    reference.linear1, reference.linear2 = block.ffn[1], block.ffn[3]
    for norm, reference_norm in zip(
        (block.self_norm, block.cross_norm, block.ffn[0]), (reference.norm1, reference.norm2, reference.norm3)
    ):
        nn.init.uniform_(norm.weight, 0.5, 1.5)  # at their initial values, the three are interchangeable
        reference_norm.load_state_dict(norm.state_dict())
    x, visual = torch.randn(2, 5, 32), torch.randn(2, 7, 32)
    attention_mask = torch.arange(5) < torch.tensor([[2], [5]])
    expected = reference(x, visual, tgt_key_padding_mask=~attention_mask)
    torch.testing.assert_close(block(x, attention_mask, visual), expected)


def test_attention_pooling_prepends_the_mean():
    pooling, feature_map = AttentionPooling(SMALL_CONFIG), torch.randn(2, 32, 4, 4)
    cells = [feature_map[:, :, row, column] for row in range(4) for column in range(4)]
    x = torch.stack([feature_map.mean((2, 3)), *cells], 1) + pooling.positions
    normalized = F.layer_norm(x, (32,))
    expected = F.layer_norm(x + make_torch_attention(pooling.attention)(normalized, normalized, normalized)[0], (32,))
    torch.testing.assert_close(pooling(feature_map), expected)


def test_default_model_dimensions_match_paper():
    with torch.device("meta"):
        model = VLPT(ModelConfig(), 30522)
        visual = model.image_encoder(torch.empty(2, 3, 512, 512))
    assert visual.shape == (2, 1025, 384) and model.text_encoder.positions.shape == (30, 384)
    assert (len(model.text_encoder.blocks), len(model.cross_modal_encoder.blocks)) == (3, 4)
    assert sum(p.numel() for p in model.image_encoder.backbone.parameters()) == 25_557_032 - 2_049_000  # without `fc`


@pytest.mark.parametrize("cross_attention", [True, False])
def test_cross_modal_encoder_depends_on_image_and_ignores_padding(cross_attention):
    model = VLPT(ModelConfig(**SMALL_MODEL, cross_attention=cross_attention), 20).eval()
    attention_mask, visual = torch.arange(6)[None] < 3, torch.randn(1, 17, 32)

    def encode_tokens(token_ids, visual):
        text = model.text_encoder(torch.tensor([token_ids]), attention_mask)
        return model.cross_modal_encoder(text, attention_mask, visual)[:, :3]

    expected = encode_tokens([1, 2, 3, 0, 0, 0], visual)
    torch.testing.assert_close(encode_tokens([1, 2, 3, 7, 8, 9], visual), expected)
    assert not torch.allclose(expected, encode_tokens([1, 2, 3, 0, 0, 0], -visual), atol=1e-3)
    assert any("cross_attention" in name for name in model.state_dict()) == cross_attention


def test_checkpointing_preserves_gradients_and_batch_norm_statistics():
    reference, images = Backbone("resnet18"), torch.randn(2, 3, 64, 64)
    checkpointed = copy.deepcopy(reference)
    checkpointed.checkpointing, forward_calls = True, []
    checkpointed.layer3[1].conv1.register_forward_pre_hook(lambda module, inputs: forward_calls.append(module))
    for backbone in (reference, checkpointed):
        sum(c.square().mean() for c in backbone(images)).backward()
    torch.testing.assert_close(checkpointed.state_dict(), reference.state_dict())
    torch.testing.assert_close([p.grad for p in checkpointed.parameters()], [p.grad for p in reference.parameters()])
    assert len(forward_calls) == 2 and checkpointed.layer3[1].bn2.num_batches_tracked == 1


def test_temperature_starts_at_007_and_is_clipped_at_001():
    head = ContrastiveHead(4)
    head.clip_temperature()
    assert head.temperature.item() == pytest.approx(0.07)
    head.log_tau.data.fill_(math.log(0.001))
    head.clip_temperature()
    assert head.temperature.item() == pytest.approx(0.01)
