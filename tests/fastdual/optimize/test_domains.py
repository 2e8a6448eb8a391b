"""The optimiser over narrowed boxes, as a search by branch and bound calls it."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import exact
import fastdual
from crosscheck.bridge.network import to_boxes, to_network, to_region
from fastdual import Interval, Optimizer
from fastdual.importers.model import graph_of
from fastdual.optimize import driver, groups
from tests.networks import FAMILIES, Lambda, interval, linear, random_network, random_region
from tests.sweep import some

# z₂ = r(x) − r(x) + 1 is 1, and the triangles let it be anywhere in [0.5, 1.5].
CANCELLING = nn.Sequential(linear([[1], [1]]), nn.ReLU(), linear([[1, -1]], [1]), nn.ReLU())


def split_at_random(boxes):
    """Each layer has one of its unstable neurons turned on or off."""
    narrowed = {name: Interval(*(end.detach().clone() for end in b)) for name, b in boxes.items()}
    for lower, upper in narrowed.values():
        unstable = ((lower < 0) & (upper > 0)).flatten().nonzero()[:, 0]
        end = lower if torch.rand(()) < 0.5 else upper
        end.view(-1)[unstable[torch.randperm(len(unstable))[:1]]] = 0
    return narrowed


@pytest.mark.parametrize("seed", some(range(36), 7, first=4))
def test_a_split_domain_reaches_its_own_lp_or_is_empty(seed):
    model, shape = random_network(FAMILIES[seed % 3], 2 + seed % 2, seed)
    region = random_region(shape, seed)
    root = fastdual.bound(model, region, alpha=Optimizer(10), upper=False)
    boxes = split_at_random(root.intermediate)
    b = fastdual.bound(model, region, alpha=Optimizer(start=root), intermediate=boxes, upper=False)
    network = to_network(graph_of(model, region))
    relaxation = exact.Relaxation(network, to_region(region, 0), to_boxes(boxes, 0))
    if b.empty:
        with pytest.raises(exact.SolverError, match="the LP is empty"):
            exact.solve_lp(relaxation, np.eye(3)[0])
        return
    optima = torch.tensor([[exact.solve_lp(relaxation, c).value for c in np.eye(3)]])
    # A thin domain needs huge multipliers. The optimiser then ends early, and claims no gap.
    gap, is_known = optima - b.lower, b.convergence.upper[-1].isfinite()
    assert ((gap >= -1e-7) & (gap <= torch.where(is_known, 1e-4, 1e-3) * (1 + optima.abs()))).all()
    assert_close(fastdual.dual_pass(model, region, None, b).objective, b.lower)


def test_a_box_on_a_stable_neuron_moves_the_optimum():
    b = fastdual.bound(CANCELLING, interval(-1, 1), alpha="optimized", intermediate={"2": (0.9, 2)})
    assert (b.lower.item(), b.upper.item()) == pytest.approx((0.9, 1.5), abs=2e-4)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("outward", [False, True])
def test_an_empty_domain_is_marked_and_spares_the_others(activation, outward):
    model = nn.Sequential(linear([[1], [1]]), activation(), linear([[1, 1]]))
    region = fastdual.Ball(torch.zeros(3, 1, dtype=torch.float64), 1.0)
    # The two neurons are equal. The second domain parts them, and the third has a crossed box.
    lower = torch.tensor([[0.5, -1], [0.5, -1], [0.5, -1]])
    upper = torch.tensor([[1, 1], [1, -0.5], [0.25, 1]])
    b = fastdual.bound(
        model, region, alpha="optimized", intermediate={"0": (lower, upper)}, outward=outward
    )
    assert b.empty.tolist() == [False, True, True]
    assert b.lower[1:].eq(math.inf).all()
    assert b.upper[1:].eq(-math.inf).all()
    least = 2 * activation()(torch.tensor(0.5)).item()
    assert least - 0.4 * (activation is nn.Tanh) - 1e-3 <= b.lower[0] <= least + 1e-6


def test_swapped_ends_and_nan_are_errors_rather_than_proofs():
    for box in (1, -1), (math.nan, 1):
        with pytest.raises(ValueError, match="reversed or NaN"):
            fastdual.bound(CANCELLING, interval(-1, 1), alpha="optimized", intermediate={"0": box})


def test_no_domain_is_empty_without_a_supplied_box():
    assert fastdual.bound(CANCELLING, interval(-1, 1), alpha="optimized").empty is None


@pytest.mark.parametrize("outward", [False, True])
def test_boxes_are_optimised_within_narrowed_ones(outward):
    """Turning the first neuron on turns its twin on too, and then z₂ is exact."""
    within = Optimizer(boxes={"0": (torch.tensor([[0, -1]]), None)})
    b = fastdual.bound(CANCELLING, interval(-1, 1), alpha=within, outward=outward)
    assert (b.lower.item(), b.upper.item()) == pytest.approx((1, 1), abs=1e-3)
    assert b.intermediate["0"].lower[0, 1] > -1e-3
    with pytest.raises(ValueError, match="give only one"):
        fastdual.bound(CANCELLING, interval(-1, 1), alpha=within, intermediate="crown")


def test_any_number_of_unstable_neurons():
    """Each term r(x) − x/2 is least at 0, where CROWN's line is off by 1/2."""
    count = groups.MOST_CONDENSED + 1
    model = Lambda(lambda x: (x.relu() - x / 2).sum(1))
    x = torch.zeros(2, count)
    x[1, 1:] = 2  # this example is condensed, beside one that is not
    b = fastdual.bound(model, fastdual.Ball(x, 1.0), alpha="optimized", upper=False)
    assert -0.005 * count < b.lower[0] <= 0
    assert b.lower[1].item() == pytest.approx((count - 1) / 2, rel=1e-4)
    assert b.convergence.upper[-1].isinf().flatten().tolist() == [True, False]


@pytest.mark.parametrize("outward", [False, True])
def test_the_ascent_alone_comes_near_the_finisher(monkeypatch, outward):
    model, shape = random_network("residual", 3, seed=2)
    region = random_region(shape, 0, batch=2)
    crown = fastdual.bound(model, region, upper=False).lower
    options = {"alpha": "optimized", "upper": False, "outward": outward}
    finished = fastdual.bound(model, region, **options)
    monkeypatch.setattr(groups, "MOST_CONDENSED", 0)
    alone = fastdual.bound(model, region, **options).lower
    assert (alone <= finished.convergence.ceiling + 1e-9).all()
    assert (alone - crown).sum() > 0.95 * (finished.lower - crown).sum() > 0


def test_boxes_that_nobody_asked_for_are_left_alone_when_they_cost_too_much(monkeypatch):
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1))
    ball, quick = fastdual.Ball(torch.zeros(1, 3), 1.0), Optimizer(5)

    def width(**options):
        return fastdual.bound(model, ball, **options).intermediate["2"].radius.sum()

    assert width(alpha=quick) < width()
    monkeypatch.setattr(driver, "AFFORDABLE_WORK", 10)
    assert width(alpha=quick, intermediate=quick) < width(alpha=quick) == width()
    assert width(alpha=quick, intermediate=Optimizer(5, max_work=10)) == width()
