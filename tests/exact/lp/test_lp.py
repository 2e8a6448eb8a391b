import itertools
import math

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import exact
from exact import Affine, Ball, Box, Input, Network, Relaxation, Relu
from exact.lp.full import FullLP
from exact.lp.solution import Hints, complete
from tests.exact.cases import (
    BOXES,
    NORMS,
    cutting_boxes,
    mlp,
    random_problem,
    sample,
    worst_residual,
)


def solve_reduced(relaxation, c):
    return exact.ReducedLP(relaxation).minimise(c)


SOLVERS = [exact.solve_lp, exact.solve_dual, exact.solve_kkt, solve_reduced]
IDENTITY = ([[1.0]], [0.0])

# name: (network, the input's interval, the LP's range)
RANGES = {
    "sign of the relu term": (mlp(IDENTITY, ([[-1]], [1])), (-1, 3), (-2, 1)),
    "two separate neurons": (mlp(([[1], [1]], [0, 0]), ([[1, -1]], [0])), (-1, 1), (-0.5, 0.5)),
    "dense branches": (mlp(([[1], [-1]], [0, 0]), ([[1, 1]], [0])), (-1, 2), (0, 2)),
    "narrow box": (mlp(IDENTITY, ([[1e6]], [-1])), (0, 4e-6), (-1, 3)),
    "narrow triangle": (mlp(IDENTITY, ([[1e12]], [-1])), (-4e-12, 4e-12), (-1, 3)),
    "tiny weight": (mlp(([[1e-10]], [0]), ([[1e10]], [0])), (0, 1), (0, 1)),
    "tinier weight": (mlp(([[1e-30]], [0]), ([[1e30]], [0])), (-1, 1), (0, 1)),
    "large bias": (mlp(([[1]], [2**24]), ([[1]], [-(2**24)])), (0.25, 0.75), (0.25, 0.75)),
    "zero width": (mlp(IDENTITY, IDENTITY), (0, 0), (0, 0)),
    "off": (mlp(IDENTITY, IDENTITY), (-2, -1), (0, 0)),
    "output is the input": (Network({"x": Input(1)}, "x"), (-2, 1), (-2, 1)),
    "output is a relu of a relu": (
        Network({"x": Input(1), "r": Relu("x"), "rr": Relu("r")}, "rr"),
        (-2, 1),
        (0, 1),
    ),
    "constant": (Network({"x": Input(1), "k": Affine({}, [3])}, "k"), (0, 1), (3, 3)),
}


@pytest.mark.parametrize("solve", SOLVERS)
@pytest.mark.parametrize("case", RANGES)
def test_known_ranges(case, solve):
    network, ends, (lowest, highest) = RANGES[case]
    region = Box(*ends)
    relaxation = Relaxation(network, region, exact.interval_boxes(network, region))
    for c, expected in ([1], lowest), ([-1], -highest):
        solution = solve(relaxation, c)
        assert solution.value == pytest.approx(expected, abs=1e-8)
        assert solution.primal_value == pytest.approx(expected, abs=1e-8)
        assert worst_residual(relaxation, solution) < 1e-9


@pytest.mark.parametrize("seed", range(6))
def test_all_formulations_agree_and_satisfy_kkt(seed):
    p = NORMS[seed // 2]
    network, region, c = random_problem(seed, p)
    boxes = cutting_boxes(network, region) if seed % 3 else BOXES["interval"](network, region)
    solvers = SOLVERS[:3] if p == 2 else [*SOLVERS, lambda r, c: exact.solve_lp(r, c, True)]
    values = {}
    for box_rows in (False, True):
        relaxation = Relaxation(network, region, boxes, box_rows)
        solutions = [solve(relaxation, c) for solve in solvers]
        values[box_rows] = solutions[0].value
        close = pytest.approx(values[box_rows], rel=1e-8, abs=1e-8)
        for solution in solutions:
            assert solution.value == close
            assert solution.primal_value == close
            assert worst_residual(relaxation, solution) < 1e-8
    real = network.forward(sample(region, 6))[network.output] @ c
    assert values[False] - 1e-8 <= values[True] <= real.min() + 1e-8


def test_multipliers_have_the_documented_signs():
    network, region = mlp(IDENTITY, ([[-1]], [1])), Box([-1], [3])
    solution = exact.solve_lp(Relaxation(network, region, {"affine1": region}), [1])
    m = solution.multipliers
    assert solution.input == pytest.approx([3])
    assert m.v["affine2"] == pytest.approx([-1])
    assert m.v["affine1"] == pytest.approx(3 * m.lam["relu1"] - m.tau["relu1"])
    assert m.xi_plus["input"] == pytest.approx(m.v["affine1"])


@pytest.mark.parametrize("seed", range(4))
def test_models_are_reusable_in_any_order_and_on_any_layer(seed):
    network, region, _ = random_problem(seed, NORMS[seed % 2])
    boxes = cutting_boxes(network, region)
    relaxation = Relaxation(network, region, boxes)
    reduced, rng = exact.ReducedLP(relaxation), np.random.default_rng(seed)
    for layer in ["relu0", network.output, "x"]:
        full = FullLP(Relaxation(Network(network.layers, layer), region, boxes))
        for c in rng.normal(size=(3, network.sizes[layer])):
            assert reduced.minimise(c, layer).value == pytest.approx(
                full.minimise(c).value, abs=1e-9
            )


@pytest.mark.parametrize("solve", SOLVERS)
@pytest.mark.parametrize(("box", "c"), [((-0.1, 1e-20), 1), ((-1e-20, 0.1), -1)])
def test_a_flat_triangle_still_enforces_its_box(solve, box, c):
    network = Network({"x": Input(1), "r": Relu("x")}, "x")
    relaxation = Relaxation(network, Box([-1], [1]), {"x": Box(*box)}, box_rows=False)
    solution = solve(relaxation, [c])
    assert solution.value == pytest.approx(-0.1)
    assert worst_residual(relaxation, solution) < 1e-9


@given(st.integers(0, 30), st.sampled_from(NORMS), st.floats(0, 3))
def test_any_hints_give_a_sound_bound(seed, p, noise):
    network, region, c = random_problem(seed, p)
    relaxation = Relaxation(network, region, exact.interval_boxes(network, region))
    hints, rng = Hints.zero(relaxation), np.random.default_rng(seed)
    for hint in itertools.chain(hints.handed_back.values(), hints.beta.values()):
        hint += noise * rng.normal(size=hint.size)
    multipliers = complete(relaxation, c, network.output, hints)
    real = network.forward(sample(region))
    assert exact.dual_objective(relaxation, multipliers) <= (real[network.output] @ c).min() + 1e-9
    residuals = exact.kkt_residuals(relaxation, c, {n: z[0] for n, z in real.items()}, multipliers)
    assert max(residuals.primal.size, residuals.dual.size, residuals.stationarity.size) < 1e-10


@pytest.mark.parametrize("solve", SOLVERS)
@pytest.mark.parametrize("weight", [1, 0])
def test_invalid_boxes_give_an_empty_lp(solve, weight):
    network = mlp(([[weight]], [0]), IDENTITY)
    relaxation = Relaxation(network, Box([0], [1]), {"affine1": Box([2], [3])})
    with pytest.raises(exact.SolverError, match="LP is empty"):
        solve(relaxation, [1])


@pytest.fixture
def wide():
    rng = np.random.default_rng(0)
    network = mlp(*((rng.normal(size=(30, 30)), np.zeros(30)) for _ in range(3)))
    region = Ball(np.zeros(30), 1)
    return Relaxation(network, region, exact.interval_boxes(network, region))


def test_a_time_out_raises(wide):
    with pytest.raises(exact.SolverError, match="limit"):
        exact.solve_lp(wide, np.ones(30), time_limit=0)
    with pytest.raises(exact.SolverError, match="limit"):
        exact.ReducedLP(wide, time_limit=0).minimise(np.ones(30))


@pytest.mark.parametrize("seconds", [-1, math.nan])
def test_a_bad_time_limit_is_refused_rather_than_ignored(wide, seconds):
    with pytest.raises(ValueError, match="time limit"):
        exact.solve_lp(wide, np.ones(30), time_limit=seconds)
    with pytest.raises(ValueError, match="time limit"):
        exact.ReducedLP(wide, time_limit=seconds)


def test_a_solver_exception_raises(wide, monkeypatch):
    def fail(*args, **kwargs):
        raise cp.SolverError("out of memory")

    monkeypatch.setattr(cp.Problem, "solve", fail)
    with pytest.raises(exact.SolverError, match="out of memory"):
        exact.solve_lp(wide, np.ones(30))


def test_nan_from_the_solver_raises(wide, monkeypatch):
    monkeypatch.setattr("exact.lp.full.value_of", lambda z: np.full(z.size, math.nan))
    with pytest.raises(exact.SolverError, match="NaN"):
        exact.solve_lp(wide, np.ones(30))


@pytest.mark.parametrize("solve", SOLVERS)
def test_a_large_lp_is_refused(solve):
    size = 100_001
    network = mlp((sp.csr_array(np.ones((1, size))), [0]))
    with pytest.raises(exact.TooLarge, match=r"limits are 100,000 and 5,000,000: check a smaller"):
        solve(Relaxation(network, Ball(np.zeros(size), 1), {}), [1])


def test_the_reduced_model_refuses_an_l2_ball():
    with pytest.raises(ValueError, match="use solve_lp"):
        exact.ReducedLP(Relaxation(mlp(IDENTITY), Ball([0], 1, p=2), {}))
