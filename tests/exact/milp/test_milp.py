"""The MILP against an enumeration of activation patterns that shares no code with it."""

import itertools
import math

import highspy
import numpy as np
import pytest
from scipy.optimize import linprog

import exact
from tests.exact.cases import mlp, random_problem, sample
from tests.sweep import SWEEP


def enumerated(layers, ball, rows, offsets):
    """min of max(rows·output + offsets): one LP for each pattern, over (x⁺, x⁻, t)."""
    size, best = ball.centre.size, math.inf
    widths = [len(bias) for _, bias in layers[:-1]]
    room = [(0, end) for end in [*(ball.upper - ball.centre), *(ball.centre - ball.lower)]]
    for pattern in itertools.product(*(itertools.product([0, 1], repeat=n) for n in widths)):
        A, b = np.hstack([np.eye(size), -np.eye(size), np.zeros((size, 1))]), ball.centre
        left, right = [], []
        for (weight, bias), on in zip(layers[:-1], map(np.array, pattern), strict=True):
            A, b, sign = weight @ A, weight @ b + bias, 1 - 2 * on
            left, right = [*left, sign[:, None] * A], [*right, -sign * b]
            A, b = on[:, None] * A, on * b
        t, (weight, bias) = np.eye(2 * size + 1)[-1], layers[-1]
        left.append(rows @ weight @ A - t)
        right.append(-rows @ (weight @ b + bias) - offsets)
        if ball.p == 1:
            left, right = [*left, 1 - t], [*right, [ball.eps]]
        result = linprog(t, np.vstack(left), np.concatenate(right), bounds=[*room, (None, None)])
        best = min(best, result.fun if result.status == 0 else math.inf)
    return best


def tiny(seed):
    rng = np.random.default_rng(seed)
    sizes = [[3, 3, 3, 2], [2, 2, 2, 2, 2], [3, 6, 2]][seed % 3]
    layers = [
        (rng.normal(size=(after, before)), 0.3 * rng.normal(size=after))
        for before, after in itertools.pairwise(sizes)
    ]
    clip = (-0.8, 1.0) if seed % 4 < 2 else None
    ball = exact.Ball(rng.uniform(-0.3, 0.3, sizes[0]), 1.5, [math.inf, 1][seed % 2], clip)
    count = 1 if seed % 5 else 3
    return layers, ball, rng.normal(size=(count, 2)), rng.normal(size=count)


def test_it_equals_the_enumeration_of_patterns():
    seeds, branched = range(24 if SWEEP else 12), 0
    for seed in seeds:
        layers, ball, rows, offsets = tiny(seed)
        network, truth = mlp(*layers), enumerated(layers, ball, rows, offsets)
        boxes = exact.interval_boxes(network, ball) if seed % 7 < 4 else None
        milp = exact.MILP(network, ball, boxes)
        found = milp.minimise(rows, offsets)
        assert truth - 1e-6 <= found.lower <= truth + 1e-9, seed
        assert found.upper == pytest.approx(truth, abs=1e-6), seed
        assert found.upper == (rows @ network.forward(found.point)[network.output] + offsets).max()
        assert np.linalg.norm(found.point - ball.centre, ball.p) <= 1.5 + 1e-12
        assert milp.minimise(rows, offsets - truth + 1e-4, sign_only=True).lower > 0
        assert milp.minimise(rows, offsets - truth - 1e-4, sign_only=True).upper < 0
        branched += found.nodes > 1
    assert branched >= 0.4 * len(seeds)


@pytest.mark.parametrize("p", [math.inf, 1])
@pytest.mark.parametrize("seed", range(8))
def test_on_any_dag_it_lies_between_the_lp_and_every_sample(seed, p):
    network, region, c = random_problem(seed, p)
    boxes = exact.interval_boxes(network, region)
    found = exact.MILP(network, region, boxes).minimise(c)
    lp = exact.ReducedLP(exact.Relaxation(network, region, boxes)).minimise(c).value
    assert lp - 1e-7 <= found.lower <= (network.forward(sample(region))[network.output] @ c).min()
    assert found.upper - found.lower < 1e-6


# r(x) − r(x) on [−1, 1]: the LP gives −0.5, and the true value is 0.
TWINS = mlp(([[1], [1]], [0, 0]), ([[1, -1]], [0])), exact.Box([-1], [1])


def test_it_stops_once_the_sign_is_known():
    milp = exact.MILP(*TWINS)
    assert milp.minimise([1], 0.75).nodes > 1
    early = milp.minimise([1], 0.75, sign_only=True)
    assert (early.nodes, early.lower) == (1, pytest.approx(0.25))
    assert milp.minimise([1], -0.1, sign_only=True).nodes == 0


def test_a_time_out_proves_nothing():
    found = exact.MILP(*TWINS).minimise([1], 0.25, time_limit=0)
    assert (found.lower, found.upper, found.timed_out) == (-math.inf, 0.25, True)


@pytest.mark.parametrize("status", ["kInfeasible", "kObjectiveBound", "kOptimal", "kUnknown"])
def test_a_solver_that_lies_proves_nothing(status, monkeypatch):
    # 0.5 − r(x) is positive at the centre only.
    milp = exact.MILP(mlp(([[1]], [0]), ([[-1]], [0.5])), exact.Box([-1], [1]))
    answer = getattr(highspy.HighsModelStatus, status)
    monkeypatch.setattr(highspy.Highs, "getModelStatus", lambda _: answer)
    monkeypatch.setattr(highspy.Highs, "getDualRay", lambda _: (None, True, [-1.0, 2.0, -3.0]))
    assert milp.minimise([1], sign_only=True).lower <= -0.5


@pytest.mark.parametrize(
    ("layers", "upper", "least"),
    [
        ([([[1e-10]], [0]), ([[-1e10]], [0])], 1, -1),
        ([([[1]], [0]), ([[-1e6]], [1])], 4e-6, -3),
        ([([[1]], [0]), ([[1]], [2])], 0, 2),
    ],
)
def test_tiny_coefficients_and_narrow_boxes(layers, upper, least):
    found = exact.MILP(mlp(*layers), exact.Box([-upper], [upper])).minimise([1])
    assert least - 1e-6 <= found.lower <= least
    assert found.upper == pytest.approx(least)


def test_an_invalid_box_and_an_l2_ball_are_refused():
    network, region = TWINS
    shifted = mlp(([[1]], [5]), ([[1]], [0]))
    with pytest.raises(exact.SolverError, match="a box is invalid"):
        exact.MILP(shifted, region, {"affine1": exact.Box([-1], [1])}).minimise([1])
    with pytest.raises(ValueError, match="not an ℓ2 ball"):
        exact.MILP(network, exact.Ball([0], 1, 2), exact.interval_boxes(network, region))


@pytest.mark.parametrize("seed", range(3))
def test_a_wide_maximum_equals_the_best_of_its_entries(seed):
    """Entry 0 is never the largest. The layers have the names that the MILP's own would take."""
    rng, region = np.random.default_rng(seed), exact.Box([-1, -1], [1, 1])
    weight, bias = rng.normal(size=(5, 2)), 0.3 * rng.normal(size=5) - [50, 0, 0, 0, 0]
    largest = exact.Function("hidden 2", 1, lambda z: z.max(-1), None, width=5, is_max=True)
    layers = {"x": exact.Input(2), "hidden 2": exact.Affine({"x": weight}, bias), "y": largest}
    radius = np.abs(weight).sum(1)
    boxes = {"hidden 2": exact.Box(bias - radius - 1e-9, bias + radius + 1e-9)}
    milp = exact.MILP(exact.Network(layers, "y"), region, boxes)
    rows = np.hstack([weight, -np.ones((5, 1))])
    least = linprog([0, 0, 1], rows, -bias, bounds=[(-1, 1), (-1, 1), (None, None)]).fun
    assert milp.minimise([1]).lower == pytest.approx(least, abs=1e-6)
    assert milp.minimise([-1]).lower == pytest.approx(-(bias + radius).max(), abs=1e-6)
