"""torch's attention, unmodified, and the ready-made models."""

import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fastdual import Ball, UnsupportedError, bound, interval_bound, load_onnx, models, trace
from tests.fastdual.importers.module_cases import Function, assert_follows, side_by_side, weight


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


sdpa = F.scaled_dot_product_attention
MASKS = {
    "causal": nn.Transformer.generate_square_subsequent_mask(3),
    "future": torch.ones(3, 3, dtype=torch.bool).triu(1),
    "padding": torch.tensor([[False, False, True]]),
}


def with_masks(function, **members):
    return Function(function, {k: mask.clone() for k, mask in MASKS.items()}, **members).eval()


def ops(graph):
    return Counter(node.op for node in graph.nodes.values())


def test_scaled_dot_product_attention():
    calls = [
        lambda m, x: sdpa(x, x.flip(3), -x),
        lambda m, x: sdpa(x[:, :, :2], x, x, is_causal=True, scale=0.3),
        lambda m, x: sdpa(x, x, x, ~m.future),
        lambda m, x: sdpa(x, x, x, m.causal + m.w),
        lambda m, x: sdpa(m.w[:, :2].expand_as(x), x, x),
        lambda m, x: sdpa(x, x[:, :1], x[:, 1:], enable_gqa=True),
        lambda m, x: sdpa(x[:, 0], m.w[:, :2], m.w),
    ]
    buffers = {name: mask.clone() for name, mask in MASKS.items()}
    assert_follows(side_by_side(calls, w=weight(3, 3), buffers=buffers), torch.randn(2, 2, 3, 2))


def test_multihead_attention():
    def attend(m, x, memory):
        own = m.own(x, x, x, m.padding.expand(len(x), 3), attn_mask=m.future)[0]
        keys = memory.transpose(0, 1)
        other, shares = m.cross(own.transpose(0, 1), keys, keys[..., :2])
        return torch.cat([other.transpose(0, 1), shares], 2)

    own = nn.MultiheadAttention(4, 2, batch_first=True)
    cross = nn.MultiheadAttention(4, 1, kdim=3, vdim=2, add_bias_kv=True, add_zero_attn=True)
    module = with_masks(attend, own=own, cross=cross)
    assert_follows(module, torch.randn(2, 3, 4), torch.randn(2, 2, 3))


def test_an_encoder_layer_has_no_needless_node():
    # Frozen weights make torch prefer its fused kernel.
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval().requires_grad_(False)
    found = ops(assert_follows(layer, torch.randn(2, 3, 4)))
    expected = {"linear": 6, "permute": 4, "matmul": 2, "scale_shift": 4, "gather": 0, "reshape": 0}
    assert {op: found[op] for op in expected} == expected


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(("norm_first", "batch_first"), [(False, True), (True, False)])
def test_encoder_and_decoder_stacks(norm_first, batch_first):
    def translate(m, source, target):
        padding = m.padding.expand(len(source), 3)
        source, target = (x.transpose(0, int(not batch_first)) for x in (source, target))
        masks = {"src_mask": m.future, "tgt_mask": m.causal, "memory_key_padding_mask": padding}
        return m.net(source, target, **masks).transpose(0, int(not batch_first))

    net = nn.Transformer(4, 2, 1, 1, 4, 0.1, "gelu", batch_first=batch_first, norm_first=norm_first)
    assert_follows(with_masks(translate, net=net), *torch.randn(2, 2, 3, 4), eps=0.01)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_fast_path_that_changes_the_result_is_named():
    """Under no_grad, this encoder returns zeros at the padded positions."""
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    module = with_masks(
        lambda m, x: m.net(x, src_key_padding_mask=m.padding.expand(len(x), 3)), net=net
    )
    with pytest.raises(UnsupportedError, match="set_fastpath_enabled"):
        trace(module, torch.randn(1, 3, 4))


READY = {
    "attention": lambda: models.Transformer(4, 4, 3, activation="gelu"),
    "fourier": lambda: models.FourierTransformer(
        4, 4, 3, depth=2, norm="centre", pooling="flatten"
    ),
    "decoder": lambda: models.FourierEncoderDecoder(
        4, 4, 3, target_tokens=3, gain=0.5, norm_first=True
    ),
}


@pytest.mark.parametrize("name", READY)
def test_ready_made_models_are_bounded_and_trainable(name):
    model = nn.Sequential(models.PatchEmbedding(1, 2, 4), READY[name]())
    x = torch.rand(2, 1, 4, 4)
    graph = assert_follows(model, x, eps=0.01)
    interval_bound(graph, Ball(x.double(), 1e-4)).lower.sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
    assert model[0].project.weight.grad.abs().max() > 0


@pytest.mark.parametrize("kind", [models.Transformer, models.FourierTransformer])
def test_a_head_on_the_first_token_sees_the_others_only_through_the_mixing(kind):
    torch.manual_seed(0)
    model, x = kind(3, 4, 2, pooling="first", norm="none"), torch.randn(2, 3, 4)
    assert_follows(model, x, eps=0.01)
    x = x.double()
    other = torch.cat([x[:, :1], torch.randn_like(x[:, 1:])], 1)
    assert not torch.allclose(model(x), model(other))
    model.encoder.blocks[0].mix.register_forward_hook(lambda _, inputs, output: 0 * output)
    assert_close(model(x), model(other))


def test_fourier_mixing_is_the_papers_formula():
    def unitary(n):
        turns = torch.arange(n, dtype=torch.float64)
        return (-2j * math.pi * turns.outer(turns) / n).exp() / math.sqrt(n)

    x = torch.randn(2, 5, 4, dtype=torch.float64)
    mixed = (unitary(5) @ x.cdouble() @ unitary(4)).real
    mix = models.FourierTransformer(5, 4, 2).encoder.blocks[0].mix
    assert_close(mix(x, None), mixed)
    assert_close(mix(x[:, 3:], x[:, :3]), mixed[:, 3:])


def test_the_join_of_encoder_and_decoder_adds_no_gap():
    model = models.FourierEncoderDecoder(3, 4, 2, target_tokens=2, norm="centre").double()
    regions = tuple(Ball(torch.randn(2, n, 4, dtype=torch.float64), 1e-5) for n in (3, 2))
    inputs = [region.x.clone().requires_grad_() for region in regions]
    y = model(*inputs)[:, 0]
    reach = sum(g.abs().sum((1, 2)) for g in torch.autograd.grad(y.sum(), inputs))
    assert_close(bound(model, regions).lower[:, 0], y - 1e-5 * reach, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "option",
    [{"heads": 3}, {"norm": "batch"}, {"activation": "elu"}, {"pooling": ""}, {"depth": 0}],
)
def test_a_wrong_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        models.Transformer(3, 4, 2, **option)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_ready_made_models_export_to_onnx(tmp_path):
    plain = {"norm": "none", "hidden": 2}
    module = side_by_side(
        [lambda m, x: m.attention(x), lambda m, x: m.fourier(x), lambda m, x: m.decoder(x)],
        attention=models.Transformer(3, 4, 2),
        fourier=models.FourierTransformer(3, 4, 2, **plain),
        decoder=models.FourierEncoderDecoder(3, 4, 2, **plain),
    ).eval()
    x = torch.randn(2, 3, 4)
    torch.onnx.export(module, (x[:1],), tmp_path / "models.onnx", verbose=False)
    assert_close(load_onnx(tmp_path / "models.onnx")(x), module(x))
