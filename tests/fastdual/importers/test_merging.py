"""Chains of affine layers become one matrix within a bound, which changes nothing but its time."""

import math

import pytest
import torch
from torch import nn

import fastdual
from fastdual import Ball, bound
from fastdual.importers.passes import merging
from fastdual.layers.merged import Merged
from tests.fastdual.outward import networks
from tests.fastdual.outward.trial import Trial
from tests.fastdual.outward.user_layers import registered
from tests.sweep import some


@pytest.fixture
def merged(monkeypatch):
    """The chains that have been merged, each by the names of its layers."""
    chains, build = [], Merged.__init__

    def noted(self, node, chain, like):
        chains.append([layer.node.name for layer in chain])
        build(self, node, chain, like)

    monkeypatch.setattr(Merged, "__init__", noted)
    return chains


def network() -> nn.Module:
    """The first chain is multiplied out by its columns, and the second by its rows."""
    torch.manual_seed(0)
    first = nn.Linear(4, 1024), nn.Unflatten(1, (64, 4, 4)), nn.Conv2d(64, 8, 3, padding=1)
    second = nn.Flatten(), nn.Linear(128, 512), nn.BatchNorm1d(512), nn.Linear(512, 16)
    return nn.Sequential(*first, nn.ReLU(), *second, nn.ReLU(), nn.Linear(16, 2)).double().eval()


def ball() -> Ball:
    return Ball(torch.randn(8, 4, generator=torch.Generator().manual_seed(1)).double(), 0.1)


def test_bounds_and_gradients_are_those_of_the_layers_even_after_an_edit(merged):
    model = network()
    for _ in range(2):
        found, expected = bound(model, ball()), bound(model, ball(), all_boxes=True)
        assert [(chain[0], chain[-1]) for chain in merged] == [("0", "2"), ("5", "7")]
        assert [*found.intermediate] == ["2", "7"]
        torch.testing.assert_close((found.lower, found.upper), (expected.lower, expected.upper))
        ours, theirs = (
            torch.autograd.grad(own.lower.sum(), [*model.parameters()]) for own in (found, expected)
        )
        torch.testing.assert_close(ours, theirs)
        with torch.no_grad():  # The kernel reads the matrix too.
            torch.testing.assert_close(bound(model, ball()).lower, expected.lower)
        model[5].weight.data.mul_(-2)
        merged.clear()


@torch.no_grad()
def test_a_layer_that_is_named_stays(merged):
    model = network()
    box = bound(model, ball(), all_boxes=True).intermediate["5"]
    found = bound(model, ball(), intermediate={"5": box}, beta={"5": torch.zeros(512)})
    assert [chain[0] for chain in merged] == ["0"]
    assert torch.equal(found.intermediate["5"].lower, box.lower)


@torch.no_grad()
def test_intervals_go_layer_by_layer(merged):
    bound(network(), ball(), intermediate="interval")
    fastdual.interval_bound(network(), ball())
    assert not merged


@torch.no_grad()
def test_a_weight_that_is_not_finite_is_named():
    model = network()
    model[5].weight[0, 0] = math.nan
    with pytest.raises(ValueError, match="weight of '5'"):
        bound(model, ball())


def chained(draws):
    writer = networks.Writer(draws)
    z = writer.input(draws.randint(1, 4))
    for _ in range(draws.randint(1, 3)):
        z = writer.linear(draws.choice(networks.AFFINE_BLOCKS)(writer, writer.linear(z)))
        z = writer.entrywise(z, draws.choice(["relu", "relu", "tanh", "square"]))
    return writer.finish(writer.linear(z))


@pytest.mark.parametrize("first", some(range(0, 2000, 50), 40))
def test_outward_bounds_cover_the_rounding_of_the_product(first, merged, monkeypatch):
    for name in "GREATEST_SHARE", "ROW_SHARE":
        monkeypatch.setattr(merging, name, math.inf)
    monkeypatch.setattr(merging, "LEAST_SAVING", -math.inf)
    monkeypatch.setattr(networks, "FAMILIES", [chained])
    with registered():
        trials = (Trial(seed, outward=True) for seed in range(first, first + 50))
        assert not [t for t in trials if t.like.dtype == torch.float64 and t.violations()]
    assert merged
