"""Combinations at which the nonlinear layers once went wrong."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastdual import Ball, Optimizer, bound, interval_bound, trace
from fastdual.dual.budget import Budget
from fastdual.graph import Interval, Node
from fastdual.layers import Fused

POLICIES = ("crown", "wong-kolter", "one", 0.5)


class MaskedSoftmax(nn.Module):
    """The first row has two keys, and the second has none."""

    def __init__(self, added):
        super().__init__()
        self.added = added
        self.register_buffer("hide", torch.tensor([[False, False, True, True], [True] * 4]))
        self.scores = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def forward(self, x):
        s = 60 * self.scores(x)
        return (s + self.hide * -1e9 if self.added else s.masked_fill(self.hide, -1e9)).softmax(-1)


@pytest.fixture(scope="module", params=["filled", "added"])
def masked(request):
    torch.manual_seed(0)
    module, x = MaskedSoftmax(request.param == "added"), torch.randn(32, 2, 4)
    return module, trace(module, x), x, torch.randn(6, 8)


@pytest.mark.parametrize("alpha", [*POLICIES, Optimizer(steps=4)])
def test_a_mask_of_minus_1e9_in_float32_gives_true_bounds(masked, alpha):
    module, graph, x, c = masked
    bounds = bound(graph, Ball(x, 0.01), c, alpha)
    for output in (module(x), graph(x.double()).float()):
        value = output.flatten(1) @ c.T
        assert (bounds.lower <= value + 1e-4).all()
        assert (value - 1e-4 <= bounds.upper).all()
    if not module.added:
        bounds = bound(graph, Ball(x, 0.01), torch.eye(8)[4:], alpha)
        for end in (bounds.lower, bounds.upper):
            assert_close(end, torch.full_like(end, 0.25))


def test_an_example_that_overflowed_does_not_spoil_a_warm_start():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Softmax(1), nn.Linear(3, 2))
    region = Ball(torch.randn(2, 3), torch.tensor([0.1, 3e38]))
    first = bound(model, region, alpha=Optimizer(steps=1), upper=False)
    second = bound(model, region, alpha=Optimizer(steps=1, start=first), upper=False)
    assert (second.lower[0] >= first.lower[0] - 1e-6).all()
    assert second.lower.isfinite().tolist() == [[True, True], [False, False]]


def test_an_infinite_limit_of_a_clamp_is_not_blamed_for_a_pole():
    class Capped(nn.Module):
        def forward(self, x):
            return x.reciprocal().minimum(torch.tensor([math.inf, 1.0]))

    graph = trace(Capped(), x := torch.tensor([[0.1, 2.0], [1.0, 2.0]]))
    for method in (bound, interval_bound):
        bounds = method(graph, Ball(x, 0.5))
        assert (bounds.lower[0] == -math.inf).all()
        assert_close(bounds.upper[1, 0], torch.tensor(2.0))


@pytest.mark.parametrize(
    ("layer", "entries"), [(nn.GELU(), 36 * 256), (nn.AdaptiveMaxPool1d(1), 256 * 32)]
)
def test_a_chunk_of_examples_leaves_room_for_grids_and_for_the_planes_of_a_maximum(layer, entries):
    x, memory = torch.zeros(1, 1, 256), 16 << 20
    graph = trace(nn.Sequential(layer), x)
    examples = Budget(memory, x).examples(graph, graph.bind(x))
    assert 0 < examples * entries * x.element_size() <= memory / 4


def test_a_fused_layers_image_is_found_in_blocks_of_rows(monkeypatch):
    rows = []

    class Negated(Fused):
        def forward(self, z):
            return -z

        def backward(self, v, box):
            rows.append(v.shape[1])
            return (-v,), v.new_zeros(v.shape[:2])

    monkeypatch.setattr("fastdual.graph.tensors.BLOCK_ENTRIES", 2 * 6 * 5)
    layer = Negated(Node("y", "negated", (2, 3), ("x",), ((2, 3),)), {})
    lower = torch.arange(12.0).view(2, 2, 3)
    assert_close(tuple(layer.image(Interval(lower, lower + 1))), (-lower - 1, -lower))
    assert rows == [5, 5, 2]
