"""The optimiser: valid at every step, never worse than its start, and aware of its own gap."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import crosscheck
import exact
import fastdual
from crosscheck.bridge.network import to_boxes, to_network, to_region
from exact.lp.reduced import minimiser
from fastdual import Optimizer
from fastdual.importers.model import graph_of
from fastdual.optimize import adam, domains
from fastdual.optimize.condensed import primal_dual
from tests.networks import FAMILIES, ends, interval, linear, random_network, random_region
from tests.sweep import some

KINDS = ("inf", "box", "clipped", "l1", "clipped l1", "l2", "clipped l2")
RELU = nn.Sequential(nn.ReLU())


def lp_optima(model, region, boxes, sign=1):
    """min sign·output for each example, over these boxes or, for None, LP-tight ones."""
    network, optima = to_network(graph_of(model, region)), []
    for example in range(len(fastdual.regions.anchor(region))):
        own = to_region(region, example)
        tight = exact.lp_boxes(network, own) if boxes is None else to_boxes(boxes, example)
        minimise = minimiser(exact.Relaxation(network, own, tight))
        optima.append([minimise(sign * c).value for c in np.eye(network.sizes[network.output])])
    return torch.tensor(optima, dtype=torch.float64)


def assert_below(smaller, larger, tolerance=1e-7):
    assert (smaller <= larger + tolerance * (1 + larger.abs())).all()


@pytest.fixture
def case():
    model, shape = random_network("dense", 4, seed=8)
    return model.requires_grad_(False), fastdual.Ball(torch.rand(3, *shape).double(), 1.0)


@pytest.mark.parametrize(("family", "kind"), some(itertools.product(FAMILIES, KINDS), 3))
def test_it_reaches_the_lp_from_both_sides(family, kind):
    seed = KINDS.index(kind)
    model, shape = random_network(family, 2 + seed % 3, seed)
    region = random_region(shape, seed, batch=2, kinds=[kind])
    b = fastdual.bound(model, region, alpha="optimized", intermediate="wong-kolter")
    optima, history = lp_optima(model, region, b.intermediate), b.convergence
    assert_below(history.lower, optima)
    assert_below(optima, history.upper[-1], 1e-6)
    assert_close(b.lower, optima, rtol=1e-4, atol=1e-4)
    assert_close(b.upper, -lp_optima(model, region, b.intermediate, -1), rtol=1e-4, atol=1e-4)
    assert (history.lower.diff(dim=0) >= 0).all()
    assert (history.upper.diff(dim=0) <= 0).all()
    assert history.steps[-1] < Optimizer().steps, "it stops because it knows its gap"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", some(range(3), 3))
def test_optimised_boxes_enclose_lp_all_at_any_budget(family, seed):
    model, shape = random_network(family, 3, seed)
    region = random_region(shape, seed, batch=2, kinds=["inf", "clipped l1", "box"])
    optima, crown = lp_optima(model, region, None), fastdual.bound(model, region)
    for steps in (0, 3, 20, 3000):
        b = fastdual.bound(model, region, alpha=Optimizer(steps))
        assert (b.lower >= crown.lower).all()
        assert (b.upper <= crown.upper).all()
        if steps >= 20:
            # The result is clamped to CROWN's, so only a pass of its own shows what was found.
            found = fastdual.dual_pass(model, region, None, b).objective
            assert_below(crown.lower, found)
            assert_close(found, b.lower)
        assert_below(b.lower, optima)
        assert_below(optima, b.convergence.ceiling)
    assert_close(b.lower, optima, rtol=1e-3, atol=1e-3)
    assert_close(b.convergence.ceiling, optima, rtol=1e-3, atol=1e-3)


def test_optimised_boxes_pass_the_cross_check(case):
    assert crosscheck.check(*case, intermediate="optimized", policies={"best": "optimized"}).ok


def test_it_escapes_a_local_maximum():
    """J = α₃(1/4 − α₂) has a local maximum of 0 at (1, 0). The LP is 1/4."""
    model = nn.Sequential(linear([[1]]), nn.ReLU(), linear([[1]], [0.25]), nn.ReLU())
    trap = {"1": torch.ones(1, 1), "3": torch.zeros(1, 1)}
    options = {"model": model, "region": interval(-1, 1), "intermediate": "wong-kolter"}
    assert fastdual.bound(alpha=trap, **options).lower.item() == 0
    escaped = fastdual.bound(alpha=Optimizer(start=trap), **options)
    assert escaped.convergence.lower[0].item() == 0
    assert escaped.lower.item() == pytest.approx(0.25, abs=1e-4)


@pytest.mark.parametrize("rate", [1e12, 1e-12, math.nan])
def test_a_wild_step_never_ends_below_the_start(rate, monkeypatch):
    model = nn.Sequential(linear([[1], [1]], [0, 2]), nn.ReLU(), linear([[1, -0.5]], [1]))
    assert fastdual.bound(model, interval(-1, 2), alpha="optimized").lower > -1e-4
    monkeypatch.setattr(primal_dual, "FIRST_STEP", rate)
    monkeypatch.setattr(primal_dual, "NEURON_SCALE", rate)
    monkeypatch.setattr(adam, "QUICK", replace(adam.QUICK, first_rate=rate))
    for steps in (1, 60):
        b = fastdual.bound(model, interval(-1, 2), alpha=Optimizer(steps, start="wong-kolter"))
        assert -1 / 6 - 1e-12 <= b.lower.item() <= 1e-12


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_with_and_without_unstable_neurons(mode):
    with mode():
        for low, high, expected in [
            (1, 2, (1, 2)),
            (-2, -1, (0, 0)),
            (-1, 1, (0, 1)),
            (0, 0, (0, 0)),
        ]:
            b = fastdual.bound(RELU, interval(low, high), alpha="optimized")
            assert ends(b) == pytest.approx(expected, abs=1e-4)
        assert ends(fastdual.bound(linear([[2]]), interval(0, 1), alpha="optimized")) == (0, 2)
        ball = fastdual.Ball(torch.zeros(1, 2), 1.0, p=2)
        assert fastdual.bound(RELU, ball, alpha="optimized").upper.max() < 1.001


def test_its_parameters_reproduce_the_bound_and_warm_start_it(case):
    b = fastdual.bound(*case, alpha="optimized", upper=False)
    boxes = {"intermediate": b.intermediate, "upper": False}
    assert_close(fastdual.bound(*case, alpha=b.alpha, beta=b.beta, **boxes).lower, b.lower)
    assert_close(fastdual.dual_pass(*case, None, b).objective, b.lower)
    warm = fastdual.bound(*case, alpha=Optimizer(steps=0, start=b), **boxes)
    assert_close(warm.convergence.lower[0], b.lower)
    assert (fastdual.bound(*case, alpha=Optimizer(steps=0), **boxes).lower < b.lower - 1e-3).any()


def test_budgets(case, monkeypatch):
    def last_step(**settings):
        b = fastdual.bound(*case, alpha=Optimizer(tolerance=0, **settings), intermediate="crown")
        return b.convergence.steps[-1]

    assert last_step(steps=13) == 13
    ticks = iter(range(10**6))
    monkeypatch.setattr("time.monotonic", lambda: next(ticks))
    assert last_step(seconds=0) == 0
    assert 0 < last_step(seconds=10) <= 50


def test_layers_that_need_no_steps_leave_their_time_to_the_rest(monkeypatch):
    model, shape = random_network("dense", 1, seed=1)
    deadlines, solve = [], domains.solve
    monkeypatch.setattr("time.monotonic", lambda: 0)
    monkeypatch.setattr(domains, "solve", lambda *a: deadlines.append(a[2]) or solve(*a))
    fastdual.bound(model, random_region(shape, 0), alpha=Optimizer(seconds=8), upper=False)
    assert deadlines == [8]


def test_decide_leaves_the_upper_bound_alone(case):
    quick, full = (fastdual.bound(*case, alpha=Optimizer(decide=d)) for d in (True, False))
    assert_close(quick.upper, full.upper)


def test_decide_stops_once_the_sign_is_known():
    # r(x) − x/2 + shift has the LP minimum `shift`, and the CROWN bound shift − 1/2.
    for shift in (0.1, -0.1):
        model = nn.Sequential(
            linear([[1], [1]], [0, 2]), nn.ReLU(), linear([[1, -0.5]], [1 + shift])
        )
        quick, full = (
            fastdual.bound(
                model, interval(-1, 2), alpha=Optimizer(decide=d, tolerance=1e-9)
            ).convergence
            for d in (True, False)
        )
        assert quick.lower[-1] > 0 if shift > 0 else quick.ceiling <= 0
        assert quick.steps[-1] < full.steps[-1]


def test_a_box_that_is_not_implied_gets_no_false_feasible_point():
    model = nn.Sequential(
        linear([[1], [1]]), nn.ReLU(), linear([[1, -1]]), nn.ReLU(), linear([[-1]])
    )
    b = fastdual.bound(model, interval(-1, 1), alpha="optimized", intermediate={"2": (-0.1, 0.1)})
    assert b.lower.item() == pytest.approx(-0.1, abs=1e-4)  # α alone stops at −0.3
    assert (b.convergence.upper >= -0.1 - 1e-9).all()


@pytest.mark.parametrize("memory", [1, 30_000])
def test_chunks_keep_examples_and_objectives_in_their_places(case, memory):
    whole = fastdual.bound(*case, alpha="optimized")
    split = fastdual.bound(*case, alpha="optimized", memory=memory)
    assert_close((split.lower, split.upper), (whole.lower, whole.upper), rtol=2e-3, atol=2e-3)
    assert_close(split.convergence.lower[-1], split.lower)


def test_two_relus_on_one_tensor_and_several_inputs():
    class Shared(nn.Module):
        def forward(self, a, b):
            h = a - b
            return (h.relu() - 0.4).relu() - 0.7 * h.relu() + h / 5

    zeros = torch.zeros(1, 2, dtype=torch.float64)
    regions = fastdual.Ball(zeros, 1.0, p=1), fastdual.Ball(zeros, 0.3)
    b = fastdual.bound(Shared(), regions, alpha="optimized")
    report = crosscheck.check(Shared(), regions, intermediate=b.intermediate)
    assert report.ok
    np.testing.assert_allclose(b.lower, report.lp, atol=2e-4)


def test_an_overflow_stays_infinite_and_spares_the_other_examples():
    layers = [linear([[w]], dtype=torch.float32) for w in (1e30, -1e-30, 1.0)]
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    b = fastdual.bound(
        model, fastdual.Ball(torch.zeros(2, 1), torch.tensor([1e30, 1e-30])), alpha="optimized"
    )
    assert b.lower.flatten().tolist() == pytest.approx([-math.inf, 0], abs=1e-4)
    assert (b.convergence.lower[-1, 0], b.convergence.ceiling[0]) == (-math.inf, math.inf)


def test_float32_and_gradients():
    model, shape = random_network("convolutional", 2, seed=3)
    region = random_region(shape, 0, batch=2, kinds=["clipped l2"])
    expected, lower = (
        fastdual.bound(model, region.to(dtype), alpha="optimized", upper=False).lower
        for dtype in (torch.float64, torch.float32)
    )
    assert_close(lower, expected.float(), rtol=1e-3, atol=1e-3)
    lower.sum().backward()
    assert model[0].weight.grad.abs().sum() > 0


@pytest.mark.parametrize(
    "settings", [{"steps": -1}, {"tolerance": math.nan}, {"start": "interval"}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Optimizer(**settings)


@given(*[st.floats(-5, 5)] * 2, *[st.floats(0.01, 3)] * 2)
def test_the_projection_is_the_nearest_point_of_the_triangle(z, y, below, above):
    given_point = torch.tensor([z, y], dtype=torch.float64)
    corners = torch.tensor([[-below, 0], [0, 0], [above, above]], dtype=torch.float64)
    nearest = torch.stack(primal_dual.onto_triangle(*given_point, corners[0, 0], corners[2, 0]))
    assert (
        nearest[0].relu() - 1e-12
        <= nearest[1]
        <= above * (nearest[0] + below) / (above + below) + 1e-12
    )
    assert ((corners - nearest) @ (given_point - nearest) <= 1e-10).all()
