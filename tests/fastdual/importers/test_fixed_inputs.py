"""Padding masks and token ids that differ between the examples."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import crosscheck
from fastdual import Ball, Optimizer, bound, dual_pass, interval_bound, margins, models, trace
from tests.fastdual.importers.module_cases import Function

PADDING = torch.tensor([[0, 0, 1], [0, 0, 0], [0, 1, 1], [0, 0, 1]]).bool()


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return models.Transformer(3, 2, 2, heads=1, norm="none").double()


@pytest.fixture
def ball():
    torch.manual_seed(1)
    return Ball(torch.randn(4, 3, 2, dtype=torch.float64), torch.tensor([0.1, 0.2, 0.3, 0.4]))


@pytest.mark.parametrize("method", [bound, interval_bound])
def test_each_example_has_its_own_mask(model, ball, method):
    C = margins(torch.tensor([0, 1, 1, 0]), 2)
    together = method(model, (ball, PADDING), C)
    for i in range(4):
        own = slice(i, i + 1)
        alone = method(trace(model, (ball.x[own], PADDING[own])), ball[own], C[own])
        assert_close((together.lower[own], together.upper[own]), (alone.lower, alone.upper))
    # What lies under the padding does not count, however far it moves.
    hidden = method(model, (Ball(ball.x, 5.0 * PADDING[..., None]), PADDING))
    assert_close((hidden.lower, hidden.upper), (model(ball.x, PADDING),) * 2)


def test_results_can_be_passed_in_again(model, ball):
    best = bound(model, (ball, PADDING), alpha=Optimizer(steps=3))
    given = {"alpha": best.alpha, "beta": best.beta, "gamma": best.gamma}
    again = bound(model, (ball, PADDING), intermediate=best.intermediate, **given)
    assert_close(again.lower, best.lower)


def test_the_cross_check_takes_a_shared_mask(model, ball):
    region = ball[2:3], PADDING[2:3]
    report = crosscheck.check(model, region, None, "crown")
    assert report.ok, report
    expected = bound(model, region, all_boxes=True).lower.detach()
    assert_close(torch.from_numpy(report.dual["crown"]), expected)


def test_token_ids_and_a_stock_layer_are_exported_once(monkeypatch):
    def classify(m, ids, delta):
        return m.layer(m.embed(ids) + delta, src_key_padding_mask=ids == 0)[:, 0]

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    module = Function(classify, embed=nn.Embedding(5, 4), layer=layer).eval()
    ids, delta = torch.tensor([[1, 2, 3], [4, 1, 0], [2, 0, 0]]), torch.zeros(3, 3, 4)
    trace(module, (ids[:1], delta[:1]))
    monkeypatch.setattr(torch.export, "export", None)
    bounds = bound(module, (ids, Ball(delta, 0.0)))
    assert_close((bounds.lower, bounds.upper), (module(ids, delta),) * 2, rtol=0, atol=1e-4)


def test_a_mask_is_never_taken_for_another(model, ball):
    with pytest.raises(ValueError, match="differs between the examples"):
        trace(model, (ball.x, PADDING))
    with pytest.raises(ValueError, match="one row for each of the 4"):
        bound(model, (ball, PADDING[:2]))
    with pytest.raises(ValueError, match=r"torch\.bool"):
        bound(trace(model, (ball.x[:1], PADDING[:1])), (ball, PADDING))
    with pytest.raises(ValueError, match="examples that share a value"):
        dual_pass(model, (ball, PADDING), None, bound(model, (ball, PADDING)))
