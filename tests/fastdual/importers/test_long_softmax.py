"""A softmax whose differences do not fit the budget takes the long form."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import crosscheck
import fastdual
from crosscheck.common.layer_files import layer_notes
from fastdual import Ball, Optimizer, bound
from fastdual.boxes.rows import attention
from fastdual.graph import logits_of
from fastdual.importers import with_softmax_forms
from fastdual.layers import Softmax
from tests.sweep import some

KEYS, SMALL = 33, 1 << 17  # the differences of 33 scores take a little more
NAME = "attention/softmax"


class Attention(nn.Module):
    def __init__(self, queries: int, mask: torch.Tensor | None = None, heads: int = 1) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.queries, self.mask, self.heads = queries, mask, heads
        self.project, self.head = nn.Linear(2, 6), nn.Linear(2, 2)

    def forward(self, x):
        q, k, v = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q[:, :, : self.queries], k, v, self.mask)
        return self.head(y.transpose(1, 2).flatten(2).tanh()).mean(1)


def tokens(count: int = KEYS) -> torch.Tensor:
    return torch.randn(2, count, 2, generator=torch.Generator().manual_seed(1)).double()


def padding(fill: float) -> torch.Tensor:
    return torch.zeros(1, KEYS).double().masked_fill(torch.arange(KEYS) % 3 == 0, fill)


@pytest.fixture(scope="module")
def graph():
    return fastdual.trace(
        Attention(2, padding(-torch.inf)).double().requires_grad_(False), tokens()
    )


def assert_encloses(bounds, model, x, eps):
    corners = torch.randn(64, *x.shape, generator=torch.Generator().manual_seed(2)).sign()
    y = model((x + eps * corners.to(x)).flatten(0, 1)).view(64, len(x), -1)
    assert ((bounds.lower <= y) & (y <= bounds.upper)).all()


@pytest.mark.parametrize("eps", [0.01, 0.3, 30.0])
@pytest.mark.parametrize("alpha", ["crown", "wong-kolter"])
def test_the_long_form_is_sound_and_about_as_tight(graph, eps, alpha):
    ball = Ball(tokens(), eps)
    forms = graph, with_softmax_forms(graph, SMALL)
    tight, long = (bound(own, ball, None, alpha, outward=True) for own in forms)
    assert (tight.long_softmaxes, long.long_softmaxes) == ((), (NAME,))
    assert_encloses(long, graph, tokens(), eps)
    assert (long.upper - long.lower < 1.2 * (tight.upper - tight.lower)).all()


def test_an_earlier_result_keeps_its_form_under_any_budget(graph):
    ball = Ball(tokens()[:1], 0.1)
    for own, other in (1 << 30, SMALL), (SMALL, 1 << 30):
        first = bound(graph, ball, memory=own)
        warm = Optimizer(steps=0, start=first)
        for again in {"intermediate": first.intermediate}, {"alpha": first.alpha}, {"alpha": warm}:
            second = bound(graph, ball, memory=other, **again)
            assert second.long_softmaxes == first.long_softmaxes
            assert (second.lower > first.lower - 1e-9).all()


def test_a_users_softmax_layer_is_never_passed_over(graph):
    class Own(Softmax):
        pass

    found = bound(graph, Ball(tokens(), 0.1), memory=SMALL, layers={"softmax": Own})
    assert found.long_softmaxes == ()


def test_the_optimiser_raises_the_long_form(graph):
    long, x = with_softmax_forms(graph, SMALL), tokens()[:1]
    start, found = (bound(long, Ball(x, 0.3), None, a) for a in ("crown", Optimizer(5)))
    assert (found.lower > start.lower).all()
    assert_encloses(found, graph, x, 0.3)


def test_the_long_form_meets_its_own_lp(graph):
    long = with_softmax_forms(graph, SMALL)
    assert crosscheck.check(long, Ball(tokens()[:1], 0.2), torch.eye(1, 2)).ok
    assert NAME in layer_notes(long)[0]
    assert repr(with_softmax_forms(long, 1 << 30)) == repr(graph)


@pytest.mark.parametrize("outward", [False, True])
@pytest.mark.parametrize("mask", some([padding(-1e9), padding(-1e9).clamp(max=-1e9)], 2))
def test_large_fills_in_float32(mask, outward):
    model, x = Attention(2, mask.float()).requires_grad_(False), tokens().float()
    found = bound(model, Ball(x, 0.1), memory=SMALL, outward=outward)
    assert found.long_softmaxes
    assert_encloses(found, model, x, 0.1)


def test_masks_that_differ_between_examples():
    torch.manual_seed(0)
    model = fastdual.models.Transformer(KEYS, 2, 2, heads=1, norm="none").double().eval()
    x, hidden = tokens(), torch.arange(KEYS) >= torch.tensor([[KEYS], [5]])
    with torch.no_grad():
        found = bound(model, (Ball(x, 0.05), hidden), memory=5 << 20)
        assert found.long_softmaxes
        assert_encloses(found, lambda z: model(z, hidden.repeat(64, 1)), x, 0.05)


@pytest.mark.parametrize("memory", [1 << 30, 1 << 23])
def test_rows_on_their_own_queries_equal_whole_rows(memory, monkeypatch):
    shift = torch.randn(KEYS, KEYS).double().masked_fill(torch.ones(KEYS, KEYS).triu(1) > 0, -1e300)
    # The rows of the first tanh reach one query, and those of the second reach all.
    model = nn.Sequential(Attention(KEYS, shift, heads=2), nn.Tanh()).double()
    ball = Ball(tokens(), 0.1)
    calls, on_lines = [], attention.Attention._on_lines
    monkeypatch.setattr(
        attention.Attention, "_on_lines", lambda *given: calls.append(1) or on_lines(*given)
    )
    whole = bound(model, ball, memory=memory)  # Under autograd the rows are whole.
    assert not calls
    with torch.no_grad():
        found = bound(model, ball, memory=memory)
    assert calls
    torch.testing.assert_close(dict(found.intermediate), dict(whole.intermediate))


class Apply(nn.Module):
    def __init__(self, function) -> None:
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, -1)


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax, torch.logsumexp])
def test_65536_entries(function):
    x = torch.randn(1, 1 << 16, generator=torch.Generator().manual_seed(0)).double()
    graph = fastdual.trace(Apply(function), x)
    found = bound(graph, Ball(x, 0.01), torch.eye(1, graph.output_size), outward=True)
    # The first output is greatest where its own entry rises, and the others fall or rise.
    step = torch.full_like(x, 0.01 if function is torch.logsumexp else -0.01)
    step[0, 0] = 0.01
    least, most = (function(x + sign * step, -1).flatten()[0] for sign in (-1, 1))
    assert found.lower <= least < most <= found.upper
    assert found.upper - found.lower < 1.05 * (most - least)
    assert function is torch.logsumexp or [*logits_of(graph).nodes] == ["input"]
