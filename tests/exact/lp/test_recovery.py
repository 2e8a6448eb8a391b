import dataclasses

import numpy as np
import pytest

import exact
from exact import Box, Relaxation
from tests.exact.cases import BOXES, NORMS, backward, mlp, random_problem

UNIT = Box([-1], [1])


def recovered_bound(relaxation, solution, rule):
    parameters = exact.recover(relaxation, solution, rule)
    assert all(((alpha >= 0) & (alpha <= 1)).all() for alpha in parameters.alpha.values())
    assert set(parameters.beta) == (set(relaxation.boxes) if rule == "A" else set())
    return backward(relaxation, solution.c, parameters.alpha, parameters.beta)[0]


@pytest.mark.parametrize("boxes", BOXES)
@pytest.mark.parametrize("seed", range(12))
def test_recovered_parameters_reach_the_lp(seed, boxes):
    p = NORMS[seed % 3] if boxes != "lp" else NORMS[seed // 2 % 2]
    network, region, c = random_problem(seed, p, eps=0 if seed == 7 else 1)
    relaxation = Relaxation(network, region, BOXES[boxes](network, region), box_rows=seed < 8)
    solution = exact.solve_lp(relaxation, c, interior_point=seed % 4 == 0)
    tolerance = 1e-7 if p == 2 else 1e-9
    close = pytest.approx(solution.primal_value, rel=tolerance, abs=tolerance)
    assert recovered_bound(relaxation, solution, "A") == close
    if boxes != "cutting":
        assert recovered_bound(relaxation, solution, "B") == close
    assert recovered_bound(relaxation, solution, "paper") <= solution.primal_value + 1e-7


def test_the_papers_ratio_misses_at_a_corner():
    network = mlp(([[1]], [0]), ([[1], [1]], [-0.5, 1]), ([[1, 1]], [0]))
    relaxation = Relaxation(network, UNIT, exact.interval_boxes(network, UNIT))
    # One optimal dual: λ = 2 and μ = 3 on the neuron z − 0.5, and nothing on the first ReLU.
    arriving = {"affine3": [-1], "relu2": [0, -1], "affine2": [1, -1]}
    multipliers = exact.backward_multipliers(relaxation, arriving, {}, {})
    multipliers.lam["relu2"][0], multipliers.mu["relu2"][0] = 2, 3
    solution = exact.solve_lp(relaxation, [1])
    solution = dataclasses.replace(solution, multipliers=multipliers)

    assert solution.value == exact.dual_objective(relaxation, multipliers) == 1
    assert recovered_bound(relaxation, solution, "paper") == pytest.approx(0.5)
    assert recovered_bound(relaxation, solution, "A") == pytest.approx(1)
    assert recovered_bound(relaxation, solution, "B") == pytest.approx(1)


def test_rule_b_folds_a_box_multiplier_back():
    network = mlp(([[1]], [0]), ([[1]], [1]), ([[1]], [0]))
    relaxation = Relaxation(network, UNIT, exact.interval_boxes(network, UNIT))
    beta = {"affine2": np.ones(1)}
    value, arriving = backward(relaxation, np.ones(1), beta=beta)
    multipliers = exact.backward_multipliers(relaxation, arriving, {}, beta)
    solution = dataclasses.replace(exact.solve_lp(relaxation, [1]), multipliers=multipliers)

    assert value == solution.value == 1
    assert recovered_bound(relaxation, solution, "paper") == pytest.approx(0.5)
    assert recovered_bound(relaxation, solution, "B") == pytest.approx(1)


@pytest.mark.parametrize(
    ("bias", "c", "alpha_alone", "plain", "boxed"),
    [(1, 1, 0.5, 0.5, 0.9), (0, -1, -0.3, -0.1, -0.1)],
)
def test_boxes_that_are_not_implied_need_beta(bias, c, alpha_alone, plain, boxed):
    network = mlp(([[1], [1]], [0, 0]), ([[1, -1]], [bias]), ([[1]], [0]))
    boxes = {"affine1": Box([-1, -1], [1, 1]), "affine2": Box([bias - 0.1], [bias + 0.1])}
    relaxation = Relaxation(network, UNIT, boxes)
    solution = exact.solve_lp(relaxation, [c])
    slopes = np.linspace(0, 1, 11)
    best = max(backward(relaxation, solution.c, {"relu1": np.full(2, a)})[0] for a in slopes)

    assert best == pytest.approx(alpha_alone)
    assert exact.solve_lp(Relaxation(network, UNIT, boxes, False), [c]).value == pytest.approx(
        plain
    )
    assert solution.value == pytest.approx(boxed)
    assert recovered_bound(relaxation, solution, "A") == pytest.approx(boxed)


def test_alpha_strictly_inside_its_range():
    network, region = mlp(([[1], [1]], [0, 2]), ([[1, -0.5]], [1])), Box([-1], [2])
    relaxation = Relaxation(network, region, exact.interval_boxes(network, region))
    solution = exact.solve_lp(relaxation, [1])
    for rule in ("A", "B", "paper"):
        assert exact.recover(relaxation, solution, rule).alpha["relu1"] == pytest.approx([0.5, 1])
    with pytest.raises(ValueError, match="rule is 'C'"):
        exact.recover(relaxation, solution, "C")
