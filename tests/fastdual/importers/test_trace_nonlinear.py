"""Every nonlinear op that a module may use: the graph equals the module, and its bounds hold."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn
from torch.testing import assert_close

from fastdual import Ball, bound, interval_bound, trace
from fastdual.importers.torch import sequential
from tests.fastdual.importers.module_cases import Function, assert_follows, side_by_side, weight


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


ENTRYWISE = [
    lambda m, x: F.leaky_relu(x, -0.3) + F.prelu(x, m.w[:2]) + x.abs(),
    lambda m, x: x.clamp(-0.5, 0.7) + x.clamp(max=0.1) + x.clamp(m.w - 1, m.w) + x.clamp(1, -1),
    lambda m, x: F.relu6(4 * x) + F.hardtanh(x) + F.hardswish(x) + F.hardsigmoid(x),
    lambda m, x: x.maximum(x.flip(2)) + x.min(m.w) + m.w.max(x) + x.clamp(-x.flip(1), x.roll(1, 2)),
    lambda m, x: x.tanh() + x.sigmoid() + F.silu(x) + x.exp(),
    lambda m, x: F.gelu(x) - F.gelu(x, approximate="tanh"),
    lambda m, x: x.square() + x**3 + x**1 + x**0 + x * x + x * x[:, :1] + F.glu(x, 1),
    lambda m, x: (y := x.exp()).sqrt() + y.rsqrt() + 2 / y + x / y + y**-2 + y**0.5 + y**-0.5,
]
REDUCTIONS = [
    lambda m, x: x.amax((1, 2)) + x.amin((1, 2)) + x.flatten(1).max(1).values,
    lambda m, x: x.min(1, keepdim=True)[0],
    lambda m, x: x.softmax(1) + x.softmax(-1),
    lambda m, x: x.var(2) + x.std(2, unbiased=False) + x.var((1, 2), correction=2)[:, None],
    lambda m, x: F.normalize(x + 3, dim=2) + x.norm(1, 1, keepdim=True),
    lambda m, x: F.layer_norm(x, (5,), m.w, -m.w) + F.layer_norm(x, (2, 5), eps=0.1),
    lambda m, x: F.rms_norm(x, (5,), m.w, 0.1) + F.group_norm(x, 2, m.w[:2], m.w[2:4]),
    lambda m, x: x @ x.mT + x.bmm(x.flip(2).mT) + torch.einsum("bik,bjk->bji", x, x.relu()),
    lambda m, x: F.max_pool1d(x, 2, 2, 1) + F.adaptive_max_pool1d(x, 3),
    lambda m, x: F.max_pool2d(x[:, None], 2, (1, 3), 1, (1, 2), ceil_mode=True),
    lambda m, x: F.max_pool3d(x[:, None, None], (1, 2, 2), return_indices=True)[0],
]
FOURIER = [
    lambda m, x: fft.fft2(x).real,
    lambda m, x: fft.fft2(x, norm="ortho").imag,
    lambda m, x: fft.fft(fft.fft(x, dim=-1), dim=-2).real,
    lambda m, x: fft.fftn(x, dim=(1, 2), norm="forward").real,
    lambda m, x: torch.real(fft.fft(x, dim=1, norm="ortho")),
    lambda m, x: (fft.fft(x) / 3).imag,
    lambda m, x: fft.ifft2(x).imag,
    lambda m, x: fft.ifft(x, norm="forward").real,
    lambda m, x: fft.rfft2(x).imag,
    lambda m, x: fft.fft2(x, s=(6, 3)).real,
]


@pytest.mark.parametrize("functions", [ENTRYWISE, REDUCTIONS], ids=["entrywise", "reductions"])
def test_functions(functions):
    assert_follows(side_by_side(functions, w=weight(5)), torch.randn(3, 2, 5))


def test_a_fourier_transform_is_one_node_and_adds_no_gap():
    module, x = side_by_side(FOURIER), torch.randn(2, 4, 5, dtype=torch.float64)
    graph = assert_follows(module, x)
    transforms = [node for node in graph.nodes.values() if node.op == "fourier"]
    assert len(transforms) == len(FOURIER)
    assert [node.inputs for node in transforms[:-1]] == [("input",)] * (len(FOURIER) - 1)
    matrix = module(torch.eye(20, dtype=x.dtype).unflatten(1, (4, 5)))
    assert_close(bound(graph, Ball(x, 0.1)).lower, module(x) - 0.1 * matrix.abs().sum(0))


def test_stock_layers_need_no_export_and_lower_alike_with_it(monkeypatch):
    def build():
        return nn.Sequential(
            *(nn.PReLU(2), nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.LeakyReLU(0.2), nn.GELU()),
            *(nn.AdaptiveMaxPool2d((3, None)), nn.LayerNorm(3), nn.ReLU6(), nn.Hardtanh(0.1, 1)),
            *(nn.Tanh(), nn.SiLU(), nn.Hardswish(), nn.Hardsigmoid(), nn.Sigmoid(), nn.Softmax(2)),
        )

    def outline(graph):
        return [(n.name, n.op, n.shape, n.inputs, n.options) for n in graph.nodes.values()]

    x = torch.randn(2, 2, 6, 5)
    with monkeypatch.context() as patch:
        patch.setattr(torch.export, "export", None)
        direct = assert_follows(build(), x)
    monkeypatch.setattr(sequential, "is_plain", lambda _: False)
    assert outline(trace(build(), x)) == outline(direct)


def test_padding_never_wins_a_max_pool():
    module = nn.Sequential(nn.MaxPool2d(2, 2, 1), nn.MaxPool2d(2))
    bounds = bound(module, Ball(torch.full((1, 1, 2, 2), -1.5), 0.5))
    assert_close((bounds.lower.item(), bounds.upper.item()), (-2.0, -1.0))


def test_subtracting_the_mean_is_one_node():
    module = side_by_side([lambda m, x: x - x.mean(-1, True), lambda m, x: x - x.mean(1, True)])
    graph = assert_follows(module, torch.randn(2, 3, 3))
    assert [node.op for node in graph.nodes.values()].count("centre") == 1


FILLS = [-math.inf, torch.finfo(torch.float32).min, -1e30, -1e9, -1e4]


def test_masks_delete_keys_and_are_read_on_every_call():
    """Each way to mask gives the bounds of a softmax over the visible keys alone."""
    ways = [
        way
        for fill in FILLS
        for way in (
            lambda m, x, fill=fill: (x / 2).masked_fill(m.hide, fill).softmax(-1),
            lambda m, x, fill=fill: (x / 2 + torch.where(m.hide, fill, 0.0)).softmax(-1),
        )
    ]
    ways += [
        lambda m, x: (torch.where(~m.hide, x, -math.inf) / 2).softmax(-1),
        lambda m, x: (x / 2 + m.added).masked_fill(m.hide, -math.inf).softmax(-1),
        lambda m, x: (x / 2 + m.added).softmax(-1),
    ]
    module = side_by_side(ways, buffers={"hide": torch.zeros(4) > 0, "added": torch.zeros(4)})
    x = torch.randn(2, 4)
    graph = trace(module, x)  # nothing is hidden yet
    module.hide[2], module.added[2] = True, -math.inf
    assert_close(graph(x), module(x))
    visible = [0, 1, 3]
    for method in (bound, interval_bound):
        alone = method(nn.Sequential(nn.Softmax(1)), Ball(x[:, visible] / 2, 0.25))
        masked = method(graph, Ball(x, 0.5))
        for ours, theirs in ((masked.lower, alone.lower), (masked.upper, alone.upper)):
            expected = torch.zeros(2, len(ways), 4)
            expected[..., visible] = theirs[:, None]
            assert_close(ours.view_as(expected), expected, rtol=0, atol=1e-5)
    module.added[:] = -math.inf
    with pytest.raises(ValueError, match="hides every key"):
        bound(graph, Ball(x, 0.5))


def test_masked_maximum_and_a_row_of_finfo_min():
    lowest = torch.finfo(torch.float32).min
    hide = torch.tensor([[True, False, False], [False, True, True]])
    module = side_by_side(
        [
            lambda m, x: x.masked_fill(m.hide, -math.inf).amax(2),
            lambda m, x: (x + torch.where(m.hide[:, :1].expand(2, 3), lowest, 0.0)).softmax(2),
        ],
        buffers={"hide": hide},
    )
    assert_follows(module, torch.randn(2, 2, 3))


def test_an_infinity_anywhere_else_is_named():
    module = Function(lambda m, x: (x + m.w).tanh(), buffers={"w": torch.tensor([0, -math.inf])})
    for method in (bound, interval_bound):
        with pytest.raises(ValueError, match="shift of layer 'add' is NaN or infinite"):
            method(module, Ball(torch.randn(2, 2), 0.1))


def test_a_box_beyond_the_domain_bounds_nothing():
    module = side_by_side([lambda m, x: 1 / x, lambda m, x: x.rsqrt(), lambda m, x: x.sqrt()])
    bounds = bound(module, Ball(torch.full((1, 1), 0.5), 1.0))
    assert (bounds.lower.tolist(), bounds.upper.tolist()) == ([[-math.inf] * 3], [[math.inf] * 3])
