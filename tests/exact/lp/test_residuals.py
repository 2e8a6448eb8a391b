import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import exact
from exact import Ball, Box, Relaxation
from exact.lp.multipliers import dual_terms
from tests.exact.cases import NORMS, backward, cutting_boxes, mlp, random_problem, sample


@given(st.integers(0, 100), st.sampled_from(NORMS))
def test_a_backward_pass_is_a_dual_point_whose_gap_is_complementarity(seed, p):
    network, region, c = random_problem(seed, p)
    relaxation = Relaxation(network, region, cutting_boxes(network, region))
    rng = np.random.default_rng(seed)
    alpha = {name: rng.uniform(size=network.sizes[name]) for name in network.relus}
    beta = {name: rng.normal(size=size) for name, size in network.sizes.items()}
    value, arriving = backward(relaxation, c, alpha, beta)
    multipliers = exact.backward_multipliers(relaxation, arriving, alpha, beta)
    real = {name: z[0] for name, z in network.forward(sample(region, 6)).items()}
    residuals = exact.kkt_residuals(relaxation, c, real, multipliers)

    assert exact.dual_objective(relaxation, multipliers) == pytest.approx(value, abs=1e-9)
    assert max(residuals.primal.size, residuals.dual.size, residuals.stationarity.size) < 1e-10
    gap = (c @ real[network.output] - value) / relaxation.objective_unit(c)
    assert gap / len(network.layers) <= residuals.complementarity.size <= gap


@pytest.fixture(params=[1e-12, 1, 1e12])
def optimum(request):
    """r(x) − 0.5·r(x + 2) + 1 on [−1, 2], at three scales. Only α = 0.5 is tight."""
    k = request.param
    network, region = mlp(([[k], [k]], [0, 2 * k]), ([[1 / k, -0.5 / k]], [1])), Box([-1], [2])
    relaxation = Relaxation(network, region, exact.interval_boxes(network, region))
    return relaxation, network.forward([0.0])


def broken(relaxation, activations, alpha=0.5, tamper=lambda arriving: None, beta=None):
    """The conditions that a backward pass breaks, with their layers."""
    alphas = {"relu1": np.array([alpha, 1])}
    _, arriving = backward(relaxation, np.ones(1), alphas, beta)
    tamper(arriving)
    multipliers = exact.backward_multipliers(relaxation, arriving, alphas, beta or {})
    residuals = exact.kkt_residuals(relaxation, [1], activations, multipliers)
    assert not any(1e-12 < residual.size < 1e-2 for residual in vars(residuals).values())
    return {name: r.layer for name, r in vars(residuals).items() if r.size > 1e-6}


def test_an_optimal_pair_breaks_nothing(optimum):
    assert broken(*optimum) == {}


def test_a_loose_alpha_breaks_complementarity_only(optimum):
    assert broken(*optimum, alpha=0.9) == {"complementarity": "input"}


def test_alpha_outside_its_range_breaks_dual_feasibility(optimum):
    assert broken(*optimum, alpha=1.5)["dual"] == "relu1"


def test_a_wrong_transpose_breaks_stationarity(optimum):
    def flip(arriving):
        arriving["input"] += 0.3

    assert broken(*optimum, tamper=flip)["stationarity"] == "input"


def test_a_point_off_the_network_breaks_primal_feasibility(optimum):
    relaxation, activations = optimum
    assert broken(relaxation, {**activations, "affine2": np.ones(1)}) == {"primal": "affine2"}


def test_beta_has_no_row_in_the_plain_lp(optimum):
    boxed, activations = optimum
    plain = Relaxation(boxed.network, boxed.region, boxed.boxes, box_rows=False)
    beta = {"affine1": np.array([0, 1]) / boxed.boxes["affine1"].upper}
    assert "dual" not in broken(boxed, activations, beta=beta)
    assert broken(plain, activations, beta=beta)["dual"] == "affine1"


def test_nan_gives_inf(optimum):
    relaxation, activations = optimum
    multipliers = exact.backward_multipliers(relaxation, {"relu1": [math.nan, 0]}, {}, {})
    activations = {**activations, "affine2": [math.nan]}
    residuals = exact.kkt_residuals(relaxation, [1], activations, multipliers)
    assert all(residual.size == math.inf for residual in vars(residuals).values())


@pytest.mark.parametrize("p", [1, 2])
def test_a_corner_of_the_enclosing_box_is_outside_the_ball(p):
    network = mlp(([[1, 1]], [0]))
    relaxation = Relaxation(network, Ball([0, 0], 1, p), {})
    multipliers = exact.backward_multipliers(relaxation, {}, {}, {})
    primal = exact.kkt_residuals(relaxation, [0], network.forward([1, 1]), multipliers).primal
    assert (primal.layer, primal.size) == ("input", pytest.approx(2 ** (1 / p) - 1))


def test_dual_terms_by_layer():
    network, region = mlp(([[1]], [0]), ([[-1]], [1])), Box([-1], [3])
    relaxation = Relaxation(network, region, {"affine1": region})
    multipliers = exact.backward_multipliers(
        relaxation, backward(relaxation, np.ones(1))[1], {}, {}
    )
    expected = {"input": -2.25, "affine1": 0, "relu1": -0.75, "affine2": 1}
    assert dual_terms(relaxation, multipliers) == pytest.approx(expected)
