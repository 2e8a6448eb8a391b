"""Faults that other verifiers have had, each as a tiny case with its right answer."""

import argparse
import math
from dataclasses import replace

import cvxpy
import highspy
import numpy as np
import pytest
import torch
from torch import nn

import crosscheck
import exact
import fastdual
from crosscheck.decide.classifier import decide
from exact.lp.warm import WarmModel
from fastdual.layers import LAYERS
from tests.networks import Lambda, ends, interval, linear

BOTH_SIDES = torch.tensor([[1.0], [-1.0]])
RELU = nn.Sequential(nn.ReLU())


def relu_net(first, first_bias, last, last_bias=None, dtype=torch.float64):
    return nn.Sequential(
        linear(first, first_bias, dtype), nn.ReLU(), linear(last, last_bias, dtype)
    )


def lp_range(model, region, **options):
    report = crosscheck.check(model, region, BOTH_SIDES, **options)
    assert report.ok, str(report)
    return pytest.approx((report.lp[0, 0], -report.lp[0, 1]), abs=1e-9)


def assert_range(model, region, expected):
    """The LP and every policy give exactly this range."""
    assert lp_range(model, region) == expected
    for policy in fastdual.POLICIES:
        assert ends(fastdual.bound(model, region, alpha=policy)) == pytest.approx(
            expected, abs=1e-9
        )


def test_sign_of_the_relu_term():
    model, region = relu_net([[1]], None, [[-1]], [1]), interval(-1, 3)
    assert lp_range(model, region) == (-2, 1)
    assert ends(fastdual.bound(model, region, alpha="wong-kolter")) == (-2, 1.75)


def test_crossed_bounds_raise():
    class Swapped(LAYERS["relu"]):
        def lines(self, lower, upper, alpha):
            lines = super().lines(lower, upper, alpha)
            return replace(lines, upper_offset=-10 * lines.upper_offset)

    for model in (RELU, nn.Sequential(nn.ReLU(), linear([[1]]), nn.ReLU())):
        with pytest.raises(fastdual.CrossedBoundsError):
            fastdual.bound(model, interval(-1, 3), alpha="wong-kolter", layers={"relu": Swapped})
    report = crosscheck.check(model, interval(-1, 3), layers={"relu": Swapped})
    assert {(f.check, f.layer) for f in report.failures} == {("boxes", "1")}


def test_alpha_strictly_inside_its_range():
    model, region = relu_net([[1], [1]], [0, 2], [[1, -0.5]], [1]), interval(-1, 2)
    for alpha, expected in [(0, -1), ("wong-kolter", -1 / 6), (1, -0.5), (0.5, 0)]:
        assert fastdual.bound(model, region, alpha=alpha).lower.item() == pytest.approx(expected)
    report = crosscheck.check(model, region, policies={"half": 0.5})
    assert (report.lp.item(), report.dual["half"].item()) == pytest.approx((0, 0))
    # A loose α breaks complementarity, and no other condition.
    broken = {name: [c for c, r in kkt.items() if r > 1e-9] for name, kkt in report.kkt.items()}
    assert (broken["wong-kolter"], broken["half"], broken["lp"]) == (["complementarity"], [], [])


def test_the_gradient_in_alpha_is_right_at_zero():
    model = relu_net([[1], [1]], [0, 2], [[1, -0.5]], [1])
    alpha = {"1": torch.zeros(1, 2, dtype=torch.float64, requires_grad=True)}
    fastdual.bound(model, interval(-1, 2), alpha=alpha).lower.backward()
    assert alpha["1"].grad.tolist() == [[2, 0]]


def test_an_lp_minimiser_is_not_taken_for_an_attack():
    model = relu_net([[1], [1]], None, [[1, -1]], [0.25])
    assert lp_range(model, interval(-1, 1)) == (-0.25, 0.75)
    report = crosscheck.check(model, interval(-1, 1))
    assert report.replayed.item() == pytest.approx(0.25)
    assert "unknown" in str(report)
    assert "violated" not in str(report)


@pytest.mark.parametrize("boxes", [None, "interval"])
@pytest.mark.parametrize("policy", fastdual.POLICIES)
@pytest.mark.parametrize("weights", [(1e30, 1e30), (3e38, 1.0), (1e30, -1e30)])
def test_overflow_is_no_proof(weights, policy, boxes):
    first, second = (linear([[w]], dtype=torch.float32) for w in weights)
    last = linear([[math.copysign(1, -weights[1])]], [1], torch.float32)
    hidden = [nn.ReLU()] if weights[1] > 0 else []
    model = nn.Sequential(first, nn.ReLU(), second, *hidden, last)
    region = interval(-1, 1, torch.float32)
    b = fastdual.bound(model, region, alpha=policy, intermediate=boxes)
    for bounds in (b, fastdual.interval_bound(model, region)):
        assert bounds.lower.item() <= -2.9e38
        assert bounds.upper.item() >= 1
    assert not any(end.isnan().any() for box in b.intermediate.values() for end in box)


def test_an_overflow_in_one_example_spares_the_others():
    model = relu_net([[1e30]], None, [[1.0]], dtype=torch.float32)
    b = fastdual.bound(model, fastdual.Ball(torch.tensor([[1e30], [1.0]]), 0.0))
    assert b.lower.flatten().tolist() == pytest.approx([-math.inf, 1e30])


@pytest.mark.parametrize("p", [math.inf, 2])  # by highspy, and by cvxpy
@pytest.mark.parametrize("failure", ["raises", "times out", "infeasible"])
def test_a_solver_failure_is_no_proof(monkeypatch, failure, p):
    model, region = relu_net([[1]], None, [[1]], [5]), fastdual.Ball(torch.zeros(1, 1), 1.0, p)
    assert crosscheck.check(model, region).certified.all()

    def solve(problem, *arguments, **options):
        if failure == "raises":
            raise cvxpy.SolverError("out of order")
        problem._status = cvxpy.USER_LIMIT if failure == "times out" else cvxpy.INFEASIBLE

    statuses = highspy.HighsModelStatus
    status = statuses.kTimeLimit if failure == "times out" else statuses.kInfeasible
    monkeypatch.setattr(cvxpy.Problem, "solve", solve)
    monkeypatch.setattr(highspy.Highs, "run", solve)
    monkeypatch.setattr(highspy.Highs, "getModelStatus", lambda _: status)
    report = crosscheck.check(model, region)
    assert not report.ok
    assert not report.certified.any()


def test_a_wrong_reduced_lp_breaks_the_full_kkt_conditions(monkeypatch):
    """Here it lacks the triangle's top edge, so its minimiser is not a point of the LP."""
    model, region = relu_net([[1], [1]], None, [[1, -1]]), interval(-1, 1)
    assert crosscheck.check(model, region).lp.item() == pytest.approx(-0.5)
    add_rows = WarmModel.add_rows

    def loosened(model, rows, lower, upper):
        return add_rows(model, rows, lower, upper + 1 if np.isinf(lower).all() else upper)

    monkeypatch.setattr(WarmModel, "add_rows", loosened)
    failures = crosscheck.check(model, region).failures
    assert any("breaks the primal condition" in finding.message for finding in failures)


def test_the_full_lp_serves_where_the_reduced_one_is_too_large(monkeypatch):
    monkeypatch.setattr(
        "exact.lp.model.check_size", lambda *_: exact.problem.errors.check_size(10**9, 0)
    )
    report = crosscheck.check(relu_net([[1], [1]], None, [[1, -1]]), interval(-1, 1))
    assert report.ok
    assert report.lp.item() == pytest.approx(-0.5)


def test_a_narrow_box_is_not_a_point():
    assert_range(relu_net([[1]], None, [[1e6]], [-1]), interval(0, 4e-6), (-1, 3))


def test_tiny_coefficients_are_kept():
    assert_range(nn.Sequential(linear([[1e-10]]), linear([[1e10]])), interval(0, 1), (0, 1))
    assert_range(relu_net([[1e-10]], None, [[1e10]]), interval(0, 1), (0, 1))


def test_bounds_are_about_the_reals():
    big = [linear([[1]], [sign * 2**24], torch.float32) for sign in (1, -1)]
    model = nn.Sequential(*big)
    assert model(torch.tensor([[0.5]])).item() == 0
    assert_range(model, interval(0.25, 0.75), (0.25, 0.75))


def test_certify_does_not_believe_float32_when_terms_cancel():
    # The margin is 0.6 − r((x + 2²⁴) − 2²⁴): −0.15 at x = 0.75, but 0.6 throughout in float32.
    layers = [linear([[1]], [sign * 2**24], torch.float32) for sign in (1, -1)]
    model = nn.Sequential(*layers, nn.ReLU(), linear([[0], [1]], [0.6, 0], torch.float32))
    x, labels = torch.tensor([[0.5]]), torch.tensor([0])
    ball = fastdual.Ball(x.double(), 0.25)
    (decision,) = decide(fastdual.trace(model, x), ball, labels, "crown")
    assert decision.margin == pytest.approx(-0.15, abs=1e-6)


def certified(model, x, eps, p=math.inf):
    ball, labels = fastdual.Ball(x.double(), eps, p), torch.zeros(len(x), dtype=torch.long)
    decisions = decide(fastdual.trace(model, x), ball, labels, "crown")
    return any(decision.verdict == "certified" for decision in decisions)


def test_certify_does_not_believe_float32_over_a_long_sum():
    x, weight = torch.ones(32, 3072), torch.full((64, 3072), 0.99 * 2**-24)
    weight[:, [0, -1]], x[:, -1] = 1, 0
    highest = (weight[0].double() @ (x[0].double() + 1e-4)).item()
    last = [[-1] + [0] * 63, [0] * 64]
    model = relu_net(weight.tolist(), [2.1e-5 - highest] * 64, last, [2e-5, 0], torch.float32)
    assert not certified(model, x, 1e-4)


def test_certify_does_not_believe_float64_when_terms_cancel():
    layers = [linear([[1]], [sign * 2.0**60]) for sign in (1, -1)]
    model = nn.Sequential(*layers, nn.ReLU(), linear([[-1], [0]], [1, 0]))
    assert not certified(model, torch.tensor([[3.0]]), 0.0)


@pytest.mark.parametrize("clip", [None, (-9, 9)])
@pytest.mark.parametrize(("weight", "eps"), [(1e-24, 1.0), (1.0, 1e-24)])
def test_an_l2_norm_does_not_underflow(weight, eps, clip):
    model = relu_net([[weight] * 2], None, [[-1e25]], [1], torch.float32)
    lower = fastdual.bound(model, fastdual.Ball(torch.zeros(1, 2), eps, 2, clip)).lower
    assert lower.item() == pytest.approx(1 - 10 * math.sqrt(2), rel=1e-5)


def test_an_edited_configuration_is_seen():
    class Configured(nn.Module):
        gain = 1.0

        def forward(self, x):
            return -self.gain * self.args.k * (x - 1e6).relu()

    model, region = Configured(), interval(0, 1e6 + 1)
    model.args = argparse.Namespace(k=1.0)
    for expected in (-1, -10, -20):
        assert fastdual.bound(model, region).lower.item() == pytest.approx(expected)
        Configured.gain, model.args.k = 2.0 if model.args.k == 10 else 1.0, 10.0


def test_a_nan_weight_is_named():
    with pytest.raises(ValueError, match="weight of layer '2' is NaN"):
        fastdual.bound(relu_net([[1]], None, [[math.nan]]), interval(0, 1))


@pytest.mark.parametrize("policy", fastdual.POLICIES)
def test_zero_width(policy):
    model = relu_net([[1]], None, [[1]])
    b = fastdual.bound(model, interval(0, 0), alpha=policy)
    assert ends(b) == (0, 0)
    (b.lower + b.upper).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert lp_range(model, interval(0, 0)) == (0, 0)


def test_constant_operands():
    clamp = Lambda(lambda x: 2 - (3 - (x + 1).relu()).relu())
    assert lp_range(clamp, interval(-3, 3), intermediate="lp") == (-1, 2)


def test_no_unstable_neuron():
    assert_range(RELU, interval(1, 2), (1, 2))
    assert_range(RELU, interval(-2, -1), (0, 0))
    assert lp_range(RELU, interval(-1, 1)) == (0, 1)


def test_no_state_survives_a_call():
    model = relu_net([[1]], None, [[1]])
    for high in (1, 3, 1):
        assert ends(fastdual.bound(model, interval(0, high))) == (0, high)
    graph = fastdual.trace(model, torch.zeros(1, 1))
    model[2].weight.data *= 2
    assert ends(fastdual.bound(model, interval(0, 1))) == (0, 2)
    assert ends(fastdual.bound(graph, interval(0, 1))) == (0, 2)


def test_margins_are_bounded_as_one_function():
    model, c = relu_net([[1]], None, [[1], [1]], [1, 0]), fastdual.margins(torch.tensor([0]), 2)
    assert ends(fastdual.bound(model, interval(0, 2), c)) == (1, 1)
    assert ends(fastdual.interval_bound(model, interval(0, 2), c)) == (1, 1)


def test_eps_is_in_the_units_of_the_input():
    region = fastdual.Ball(torch.tensor([[0.95]], dtype=torch.float64), 0.1, clip=(0, 1))
    assert_range(Lambda(lambda x: (x - 0.5) / 0.25), region, (1.4, 2))


def test_a_stride_that_drops_a_column():
    conv = nn.Conv2d(1, 1, 3, stride=2, bias=False)
    nn.init.ones_(conv.weight)
    model = nn.Sequential(conv, nn.Flatten(), linear([[1] * 4], dtype=torch.float32))
    assert_range(model, fastdual.Box(torch.zeros(1, 1, 6, 5), torch.ones(1, 1, 6, 5)), (0, 36))


def test_batch_norm_with_a_negative_scale():
    norm = nn.BatchNorm1d(1, eps=1).eval()
    state = {"weight": -2.0, "bias": 1.0, "running_mean": 1.0, "running_var": 3.0}
    norm.load_state_dict({key: torch.tensor([value]) for key, value in state.items()}, strict=False)
    assert_range(nn.Sequential(norm), interval(0, 3), (-1, 2))
    assert (norm.running_mean.item(), norm.running_var.item()) == (1, 3)


def test_dense_branches():
    assert lp_range(Lambda(lambda x: x.relu() + (-x).relu()), interval(-1, 2)) == (0, 2)


def test_one_module_called_twice():
    model = Lambda(lambda x, f: f(f(x)), nn.Sequential(linear([[-2]], [1]), nn.ReLU()))
    boxes = fastdual.bound(model, interval(-1, 1), alpha="zero").intermediate
    assert [(l.item(), u.item()) for l, u in boxes.values()] == [(-1, 3), (-5, 1)]
    assert lp_range(model, interval(-1, 1), intermediate="lp") == (0, 1)


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_batch_conventions(batch):
    region = fastdual.Box(torch.zeros(batch, 2), torch.ones(batch, 2))
    difference = linear([[1, -1]], dtype=torch.float32)
    for model in (difference, Lambda(lambda x, f: f(x.view(1, -1)), difference)):
        b = fastdual.bound(model, region)
        assert (b.lower.tolist(), b.upper.tolist()) == ([[-1]] * batch, [[1]] * batch)


def test_a_network_too_large_for_the_lp_is_refused():
    model = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 3))
    with pytest.raises(exact.TooLarge, match="smaller network"):
        crosscheck.check(model, fastdual.Ball(torch.zeros(1, 3, 32, 32), 0.1))
