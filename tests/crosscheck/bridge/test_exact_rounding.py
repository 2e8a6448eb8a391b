"""The verdicts that rest on `exact` hold over the reals: the bridge, the margins and `check`."""

import math
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

import crosscheck
import exact
import fastdual
from crosscheck.bridge.network import to_network, to_region
from crosscheck.decide.classifier import decide
from tests.crosscheck.decide.stages import lp_bounds, milp_bounds
from tests.exact.test_rounding import fractions, is_below, numbers
from tests.networks import linear
from tests.sweep import some

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def double(values):
    return torch.tensor(np.array(values), dtype=torch.float64)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def lopsided(bend):
    """y = (0.5, r(2 − f(x))), where x is the mean of 16 inputs and f(0) = 1."""
    mean = linear([[1 / 16] * 16])
    return nn.Sequential(mean, *bend, linear([[-1]], [2]), nn.ReLU(), linear([[0], [1]], [0.5, 0]))


@pytest.mark.parametrize(
    ("method", "bend"),
    [
        ("lp-last", [Calls(torch.exp)]),
        ("lp-all", [Calls(torch.exp)]),
        ("milp", [nn.ReLU(), linear([[2.0**55]], [1])]),
    ],
)
def test_the_small_end_of_a_lopsided_box_is_kept(method, bend):
    """The margin is −0.5 at x = 0."""
    ball = fastdual.Ball(double([[20.0] * 16]), 20.0)
    graph, c = fastdual.trace(lopsided(bend), ball.x), double([[[1, -1]]])
    if method == "milp":
        assert milp_bounds(graph, ball, c) <= -0.5
    else:
        boxes = "lp" if method == "lp-all" else "wong-kolter"
        assert lp_bounds(graph, ball, c, boxes) <= -0.5
    (decision,) = decide(graph, ball, torch.tensor([0]), method, attack=False)
    assert decision.verdict != "certified"
    assert decision.margin <= -0.5
    report = crosscheck.check(graph, ball, c)
    assert not report.certified.any()
    assert not (report.proved > -0.5).any()


def test_every_margin_is_below_the_real_one():
    seeds, finite = some(range(300), 25), 0
    for seed in seeds:
        rng = np.random.default_rng(seed)
        x, eps = numbers(rng, 1, 2), abs(numbers(rng, 1)[0])
        values = fractions(x) + Fraction(eps) * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
        layers = []
        for _ in range(3):
            weight = numbers(rng, 2, 2)
            values = np.maximum(values, 0) if layers else values
            values = values @ fractions(weight).T
            bias = -values[rng.integers(4)].astype(float) * rng.integers(2)
            values = values + fractions(bias)
            layers += [linear(weight, bias), nn.ReLU()]
        ball, c = fastdual.Ball(double(x), eps), double([[[1, -1]]])
        graph = fastdual.trace(nn.Sequential(*layers[:-1]), ball.x)
        bounds = [lp_bounds(graph, ball, c, boxes).item() for boxes in ("lp", "crown")]
        bounds.append(milp_bounds(graph, ball, c).item())
        bounds.append(np.fmax(crosscheck.check(graph, ball, c).proved.item(), -math.inf))
        assert all(is_below(bound, values[:, 0] - values[:, 1]) for bound in bounds), seed
        finite += np.isfinite(bounds).sum()
    assert finite > 3 * len(seeds)


def test_a_ball_is_rounded_outward():
    box = to_region(fastdual.Ball(double([[1.0, 0.25]]), 2.0**-55), 0)
    assert box.lower.tolist() == [1 - 2.0**-53, 0.25 - 2.0**-55]
    assert box.upper.tolist() == [1 + 2.0**-52, 0.25 + 2.0**-54]


def test_probing_neither_hides_a_weight_nor_overflows():
    weight, bias = [[1e-200], [1e250]], [1e100, 0]
    graph = fastdual.trace(nn.Sequential(linear(weight, bias)), double([[0.0]]))
    (layer,) = to_network(graph).affines.values()
    assert [matrix.toarray().tolist() for matrix in layer.terms.values()] == [weight]
    assert layer.bias.tolist() == bias


def test_the_entries_of_a_dft_are_within_their_stated_error():
    graph = fastdual.trace(Calls(lambda x: torch.fft.fft(x).real), double([[0.0] * 12]))
    (layer,) = (one for one in to_network(graph).affines.values() if one.absolute_error)
    (matrix,) = layer.terms.values()
    with localcontext(prec=60):
        half = Decimal(1) / 2
        quarter = [Decimal(1), Decimal(3).sqrt() / 2, half]
        cosines = [*quarter, 0, *(-c for c in quarter[:0:-1])]
        cosines += [-c for c in cosines]
        errors = [
            abs(Decimal(entry) - cosines[j * k % 12])
            for (j, k), entry in np.ndenumerate(matrix.toarray())
        ]
    assert 0 < max(errors) <= layer.absolute_error < 1e-13


def test_the_boxes_of_gelu_allow_for_its_cancellation():
    """1 + erf is 0 in float64 here, and the real GELU is about −7.6e-23."""
    model = nn.Sequential(nn.GELU(), linear([[-1e23]]), nn.ReLU())
    network = to_network(fastdual.trace(model, double([[0.0]])))
    *_, box = exact.lp_boxes(network, exact.Box([-10.0], [-10.0])).values()
    assert box.lower <= 7.6 < 7.7 <= box.upper


def twins(offset):
    """offset − r(r(x) − r(x)), which is constant, and whose LP is offset − 0.5 on [−1, 1]."""
    layers = linear([[1], [1]]), nn.ReLU(), linear([[1, -1]]), nn.ReLU(), linear([[-1]], [offset])
    box = fastdual.Box(double([[-1.0]]), double([[1.0]]))
    return fastdual.trace(nn.Sequential(*layers), box.lower), box


@pytest.mark.parametrize("intermediate", ["wong-kolter", "interval", "optimized", "lp"])
def test_check_proves_its_lp_but_for_rounding(intermediate):
    report = crosscheck.check(*twins(2), intermediate=intermediate)
    assert report.certified.all()
    assert 0 < report.rounding.item() == (report.lp - report.proved).item() < 1e-9


def test_check_proves_what_needs_supplied_boxes_without_resting_on_them():
    graph, box = twins(0.501)
    tight = fastdual.bound(graph, box, alpha="optimized").intermediate
    assert not crosscheck.check(graph, box, intermediate="crown").certified.any()
    assert crosscheck.check(graph, box, intermediate=tight).certified.all()


def test_the_outward_box_of_a_masked_key_leaves_the_lp_solvable():
    """Its probability is 0 by its planes, and up to an underflow by its box."""
    mask = torch.full((2, 2), -1e9, dtype=torch.float64).triu(1)
    attention = Calls(lambda x: (x @ x.mT + mask).softmax(-1) @ x)
    ball = fastdual.Ball(double([[[1.0, 0.5], [0.75, 2.0]]]), 0.02)
    assert crosscheck.check(attention, ball, intermediate="lp").certified.all()
