"""`study` beyond ReLU: the parts of every gap, by layer and by kind, and false planes."""

import numpy as np
import pytest
import torch
from torch import nn

import crosscheck
import fastdual
from fastdual.layers import LAYERS
from tests.blocks import Block
from tests.crosscheck.checks.test_check_layers import (
    GELU,
    SlidingSoftplus,
    around,
    ball,
    entrywise,
    maximum,
    mixture,
)
from tests.networks import interval, linear

FIRST_OUTPUT = torch.tensor([[1.0, 0, 0]])


def assert_parts_add_up(trial, tolerance=1e-7):
    gaps = {**trial.policies, **trial.above_lp}
    for name, gap in gaps.items():
        assert sum(gap.parts.values()) == pytest.approx(gap.gap, abs=tolerance), name
        assert sum(gap.by_kind.values()) == pytest.approx(gap.gap.mean(), abs=tolerance)
        for layer, neurons in gap.by_neuron.items():
            assert neurons.sum() == pytest.approx(gap.by_layer[layer], abs=1e-12)
    for outcome in trial.policies.values():
        whole = outcome.gap + sum(gap.gap for gap in trial.above_lp.values())
        assert whole == pytest.approx(trial.attack - outcome.lower)
        assert not outcome.unsound.any()


@pytest.mark.parametrize(
    ("middle", "kinds", "p"),
    [
        (GELU, ["gelu"], 1),
        (maximum, ["max"], np.inf),
        (mixture, ["tanh", "relu", "clamp", "max", "product"], 2),
    ],
)
def test_the_parts_add_up(middle, kinds, p):
    policies = ["crown", 0.3, fastdual.Optimizer(steps=3)]
    (trial,) = crosscheck.study(around(middle), ball(0.5, batch=2, p=p), policies=policies).trials
    assert_parts_add_up(trial, 1e-6)
    assert list(trial.relaxation.by_kind) == ["input", *kinds]
    assert trial.policies["0.3"].by_kind[kinds[-1]] > 1e-3


@pytest.mark.parametrize(("kind", "seed"), [("attention", 2), ("fourier", 1)])
def test_the_parts_of_a_transformer_add_up(kind, seed):
    block = Block.random(kind, seed)
    policies = ["crown", fastdual.Optimizer(steps=3)]
    (trial,) = crosscheck.study(
        block.graph(), block.regions(), FIRST_OUTPUT, policies=policies, tighter="crown"
    ).trials
    assert_parts_add_up(trial)
    assert trial.boxes.gap.min() > 0
    expected = {"normalise", "softmax", "matmul"} if kind == "attention" else {"normalise", "gelu"}
    assert {
        name for name, part in trial.policies["crown"].by_kind.items() if part > 1e-5
    } > expected


def test_a_users_layer_is_a_kind_of_its_own():
    fastdual.register("own_softplus")(SlidingSoftplus)
    try:
        graph = around(entrywise("own_softplus"))
        (trial,) = crosscheck.study(graph, ball(), policies=["crown", "one"]).trials
    finally:
        fastdual.layers.unregister("own_softplus")
    assert_parts_add_up(trial)
    assert trial.policies["one"].by_kind["own_softplus"] > 1e-3


def test_what_the_boxes_cost_is_told_from_what_the_relaxation_does():
    # |z| − |z| is 0, with z = (x + 1) − x/2 − 1 in ±1/2. Intervals put z within ±3/2.
    # The LP lifts the second |z| to its chord at z = 0, which is the box's radius.
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.both = linear([[1], [0.5]], [2, 1])
            self.z, self.out = linear([[1, -1], [1, -1]], [-1, -1]), linear([[1, -1]])

        def forward(self, x):
            return self.out(self.z(self.both(x).relu()).abs())

    (trial,) = crosscheck.study(
        Twins(), interval(-1, 1), policies=["crown"], intermediate="interval", tighter="lp"
    ).trials
    assert (trial.lp.item(), trial.attack.item()) == pytest.approx((-1.5, 0))
    assert trial.boxes.gap.item() == pytest.approx(1)
    assert trial.relaxation.by_kind == pytest.approx({"input": 0, "relu": 0, "abs": 0.5})


def test_a_false_plane_certifies_nothing_though_the_dual_and_the_lp_agree(monkeypatch):
    planes = LAYERS["tanh"].planes

    def lifted(self, lower, upper):
        below, above = planes(self, lower, upper)
        return [(slope, offset + 1e-3) for slope, offset in below], above

    monkeypatch.setattr(LAYERS["tanh"], "planes", lifted)
    model = nn.Sequential(linear([[1]]), nn.Tanh(), linear([[-1]], [5]))
    with pytest.warns(RuntimeWarning, match="false claim.*layer '1'.*lower plane"):
        result = crosscheck.study(model, interval(-1, 1), policies=["crown"])
    (trial,) = result.trials
    assert 0 < trial.policies["crown"].lower <= trial.lp
    assert result.unsound == ["crown"]
    assert not (trial.lp_certified.any())
    assert not (trial.policies["crown"].certified.any())


def test_an_example_without_finite_planes_has_no_lp():
    with pytest.warns(RuntimeWarning, match="FAILED on 3 of 3"):
        result = crosscheck.study(around(entrywise("reciprocal")), ball(1.0), policies=["crown"])
    assert not result.trials[0].policies["crown"].certified.any()


@pytest.mark.parametrize(
    "region",
    [
        fastdual.Ball(torch.full((1, 3), 0.5), 1, p=0, clip=(0, 1)),
        fastdual.Constrained(ball(0.5), torch.tensor([[1.0, -1, 1]]), torch.tensor([0.4])),
    ],
    ids=["l0", "constrained"],
)
def test_the_parts_add_up_over_other_regions(region):
    (trial,) = crosscheck.study(around(GELU), region, policies=["crown"]).trials
    assert_parts_add_up(trial)
