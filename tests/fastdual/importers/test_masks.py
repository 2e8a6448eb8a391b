"""Masks before a log-sum-exp or a log-softmax."""

import math

import pytest
import torch
from torch import nn

import fastdual
from fastdual.graph import logits_of

ENDS = {
    "total": lambda z, _: z.logsumexp(-1),
    "all": lambda z, _: z.logsumexp((1, 2)),
    "picked": lambda z, _: z.log_softmax(-1)[..., 1],
    "filled": lambda z, mask: z.log_softmax(-1).masked_fill(mask, 0.0),
    "shares": lambda z, _: z.log_softmax(-1).exp(),
}
FINITE_ENDS = {
    "total": ENDS["total"],
    "running": lambda z, _: z.logcumsumexp(-1)[..., 1:],
    "pair": lambda z, _: torch.logaddexp(z[..., 1:2], z),
}


class Masked(nn.Module):
    def __init__(self, end, fill):
        super().__init__()
        self.linear, self.end, self.fill = nn.Linear(3, 10), end, fill
        self.register_buffer("mask", torch.tensor([[0, 0, 1, 1, 1], [1, 0, 0, 1, 0]]).bool())

    def forward(self, x):
        return self.end(self.linear(x).view(-1, 2, 5).masked_fill(self.mask, self.fill), self.mask)


@pytest.mark.parametrize(
    ("end", "fill"),
    [
        *(pytest.param(end, -math.inf, id=f"{name}-inf") for name, end in ENDS.items()),
        *(pytest.param(end, -1e9, id=name) for name, end in FINITE_ENDS.items()),
        pytest.param(ENDS["total"], torch.finfo().min, id="least"),
    ],
)
def test_the_bounds_are_close_around_the_model_under_each_mask(end, fill):
    torch.manual_seed(0)
    model, x = Masked(end, fill), torch.randn(2, 3)
    graph = fastdual.trace(model, x)
    for outward in False, True:
        bounds = fastdual.bound(graph, fastdual.Ball(x, 0.01), outward=outward)
        y = model(x).reshape(bounds.lower.shape)
        assert ((y - 0.1 < bounds.lower) & (bounds.lower <= y)).all()
        assert ((y <= bounds.upper) & (bounds.upper < y + 0.1)).all()
        model.mask.copy_(model.mask.flip(0))


def test_a_row_with_no_entry_and_an_infinite_output_are_refused():
    model, ball = Masked(ENDS["total"], -math.inf), fastdual.Ball(torch.ones(1, 3), 0.1)
    graph = fastdual.trace(model, ball.centre)
    model.mask[0] = True
    with pytest.raises(ValueError, match="hides every entry"):
        fastdual.bound(graph, ball)
    with pytest.raises(ValueError, match="infinite"):
        fastdual.bound(Masked(lambda z, _: z.log_softmax(-1), -math.inf), ball)


def test_margins_skip_a_log_softmax_under_a_finite_mask():
    model = Masked(lambda z, _: z.flatten(1).log_softmax(1), -1e9)
    logits = logits_of(fastdual.trace(model, torch.ones(1, 3)))
    assert "softplus" not in {node.op for node in logits.nodes.values()}
