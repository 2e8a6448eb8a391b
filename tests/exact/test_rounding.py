"""Boxes, the LP and the MILP against exact fractions, with no tolerance.

The networks are tiny and badly scaled. A bound is tight where the least value is at a corner of
the region, so there any rounding to the wrong side shows.
"""

import itertools
import math
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

import exact
from exact import Affine, Ball, Box, Function, Input, Network, Product, Relaxation, Relu
from exact.lp.reduced import minimiser
from exact.problem.rounding import sum_down, sum_up
from exact.proof import NotProved
from exact.proof.ops import Ops
from exact.proof.steps import constant
from tests.exact.cases import NORMS, mlp, random_problem
from tests.exact.proof.networks import enclosed
from tests.sweep import some

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

PIECEWISE = ("relu", "relu", "leaky", "clamp", "max")
CURVED = (*PIECEWISE, "square", "square", "product", "product")
fractions = np.vectorize(Fraction, otypes=[object])


def numbers(rng, *shape):
    """Of one size or of many, from 1e-20 to 1e20."""
    exponents = rng.uniform(-1, 1, shape if rng.random() < 0.5 else ()) * rng.choice([1, 8, 20])
    return rng.normal(size=shape) * 10.0**exponents


def piecewise(source, size, forward, kinks):
    """`forward` works on floats and on fractions. The planes have the slope of the chord."""

    def planes(lower, upper):
        z = np.array([lower, *(np.clip(kink, lower, upper) for kink in kinks), upper])
        y = forward(z, float)
        slope = (y[-1] - y[0]) / np.where(upper > lower, upper - lower, 1)
        return [(slope, (y - slope * z).min(0))], [(slope, (y - slope * z).max(0))]

    at = np.outer(kinks, np.ones(size))
    layer = Function(source, size, lambda z: forward(z, float), planes, kinks=at)
    return layer, lambda z: forward(z, Fraction)


def square_planes(lower, upper):
    tangents = [(2 * t, -t * t) for t in (lower, np.clip(0, lower, upper), upper)]
    return tangents, [(lower + upper, -lower * upper)]


def square_interval(lower, upper):
    return np.clip(0, lower, upper) ** 2, np.maximum(-lower, upper) ** 2


def max_planes(lower, upper):
    return [(unit, 0.0) for unit in np.eye(2)], [(0.0, upper.max())]


def nonlinear(rng, kind, source):
    """A layer on two neurons, and the same over fractions."""
    a, b = np.sort(numbers(rng, 2))
    if kind == "relu":
        return Relu(source), lambda z: np.maximum(z, 0)
    if kind == "leaky":
        return piecewise(source, 2, lambda z, number: np.where(z > 0, z, number(a) * z), [0.0])
    if kind == "clamp":
        return piecewise(source, 2, lambda z, number: np.clip(z, number(a), number(b)), [a, b])
    if kind == "max":
        layer = Function(source, 1, lambda z: z.max(-1), max_planes, width=2, is_max=True)
        return layer, lambda z: z.max(-1, keepdims=True)
    if kind == "square":
        return Function(source, 2, np.square, square_planes, interval=square_interval), np.square
    return Product(source, source, [0, 0], [1, 0]), lambda z: z[:, :1] * z[:, ::-1]


def region_and_points(rng, norms):
    """A lopsided box or a ball, and points that are exactly in it."""
    if rng.random() < 0.6:
        lower, upper = np.sort(numbers(rng, 2, 2) * (rng.random((2, 2)) < 0.9), axis=0)
        axes = zip(lower, np.clip(0, lower, upper), upper, strict=True)
        return Box(lower, upper), fractions(list(itertools.product(*axes)))
    centre, eps, p = numbers(rng, 2), abs(numbers(rng, 1)[0]), rng.choice(norms)
    steps = [(0, 0), (1, 0), (0, 1)]
    steps += {1: [], 2: [(Fraction(3, 5), Fraction(4, 5))], math.inf: [(1, 1), (1, -1)]}[p]
    steps = Fraction(eps) * np.array(steps, dtype=object)
    return Ball(centre, eps, p), fractions(centre) + np.vstack([steps, -steps])


def problem(seed, kinds, norms=NORMS):
    """A network, its region, and every layer's exact values at some points of that."""
    rng = np.random.default_rng(seed)
    region, points = region_and_points(rng, norms)
    layers, real = {"x": Input(2)}, {"x": points}

    def affine(name, sources):
        terms = {source: numbers(rng, 2, real[source].shape[1]) for source in sources}
        if rng.random() < 0.3:
            for matrix in terms.values():
                matrix[1] = matrix[0] * rng.choice([-1, 1, 1 + 1e-15])
        linear = sum(real[source] @ fractions(matrix).T for source, matrix in terms.items())
        # Half of the biases cancel the layer at one point, which puts a kink next to it.
        cancelling = -linear[rng.integers(len(points))].astype(float)
        bias = cancelling if rng.random() < 0.5 else numbers(rng, 2) * rng.integers(2)
        layers[name], real[name] = Affine(terms, bias), linear + fractions(bias)
        return name

    last = "x"
    for depth in range(rng.integers(1, 3)):
        for step in range(rng.integers(1, 3)):
            last = affine(f"affine{depth}{step}", [last])
        name = f"bend{depth}"
        layers[name], function = nonlinear(rng, rng.choice(kinds), last)
        real[name], last = function(real[last]), name
    affine("y", [last, "x"] if rng.random() < 0.3 else [last])
    return Network(layers, "y"), region, real, numbers(rng, 2, 2)


def is_below(bound, values):
    return bound == -math.inf or Fraction(bound) <= min(values)


def assert_encloses(boxes, real, seed):
    for name, box in boxes.items():
        assert (fractions(box.lower) <= real[name]).all(), (seed, name)
        assert (real[name] <= fractions(box.upper)).all(), (seed, name)


def test_boxes_enclose_the_real_values(monkeypatch):
    seeds, solved = some(range(3000), 31), 0
    for seed in seeds:
        # Half of the networks are summed in floats, as large ones are.
        monkeypatch.setattr("exact.lp.boxes._FEW_TERMS", 64 * (seed % 2))
        network, region, real, _ = problem(seed, CURVED, [math.inf, 1] if seed % 3 else NORMS)
        assert_encloses(exact.interval_boxes(network, region), real, seed)
        with suppress(exact.SolverError):
            assert_encloses(exact.lp_boxes(network, region), real, seed)
            solved += 1
    assert solved > 0.9 * len(seeds)


def test_the_proved_bound_of_the_lp_is_below_the_real_values():
    seeds, solved = some(range(3000, 6000), 31), 0
    for seed in seeds:
        network, region, real, rows = problem(seed, CURVED)
        relaxation = Relaxation(network, region, exact.interval_boxes(network, region))
        with suppress(exact.SolverError):
            for solution in map(minimiser(relaxation), rows):
                bound = exact.proved_bound(relaxation, solution.c, solution.multipliers)
                assert is_below(bound, real["y"] @ fractions(solution.c)), seed
            solved += 1
    assert solved > 0.9 * len(seeds)


def test_the_lower_end_of_the_milp_is_below_the_real_values():
    seeds, solved = some(range(6000, 9000), 31), 0
    for seed in seeds:
        network, region, real, rows = problem(seed, PIECEWISE, [math.inf, 1])
        rows = rows[: 1 + (seed % 3 == 0)]
        values = real["y"] @ fractions(rows).T
        offsets = -values.min(0).astype(float) * (seed % 7 < 3)
        with suppress(exact.SolverError):
            milp = exact.MILP(network, region, exact.interval_boxes(network, region))
            lower = milp.minimise(rows, offsets).lower
            assert is_below(lower, (values + fractions(offsets)).max(1)), seed
            solved += math.isfinite(lower)
    assert solved > 0.9 * len(seeds)


def test_the_checker_of_certificates_is_below_the_real_values():
    seeds, proved = some(range(9000, 12000), 31), 0
    for seed in seeds:
        network, region, real, rows = problem(seed, ["relu"], [math.inf])
        ops = Ops((1, 2))
        values = {"x": ops.input}
        for name, layer in list(network.layers.items())[1:]:
            if isinstance(layer, Relu):
                values[name] = ops.Relu(values[layer.source], name=name)
                continue
            values[name] = constant(layer.bias)
            for source, matrix in layer.terms.items():
                weight = constant(matrix.toarray().T)
                values[name] = ops.Gemm(values[source], weight, values[name])
        values = {name: ops.in_layer(value) for name, value in values.items()}
        with suppress(NotProved):
            model = ops.model(values["y"], "")
            boxes, bounds = enclosed(model, region.lower, region.upper, rows, forward=seed % 2)
            ends = {n: [end[v.at.ravel(), 0] for end in boxes[v.layer]] for n, v in values.items()}
            assert_encloses({name: Box(*own) for name, own in ends.items()}, real, seed)
            for bound, row in zip(bounds, rows, strict=True):
                assert is_below(bound, real["y"] @ fractions(row)), seed
            proved += 1
    assert proved > 0.9 * len(seeds)


@pytest.mark.parametrize("seed", range(6))
def test_the_proof_costs_only_rounding_and_takes_any_multipliers(seed):
    network, region, c = random_problem(seed, NORMS[seed % 3])
    relaxation = Relaxation(network, region, exact.interval_boxes(network, region))
    solution, rng = minimiser(relaxation)(c), np.random.default_rng(seed)
    assert 0 < solution.value - exact.proved_bound(relaxation, c, solution.multipliers) < 1e-10
    for noise in 1e-3, 1e20, math.nan:
        wrong = {
            kind: {name: m + noise * rng.normal(size=m.shape) for name, m in by_layer.items()}
            for kind, by_layer in vars(solution.multipliers).items()
        }
        assert exact.proved_bound(relaxation, c, exact.Multipliers(**wrong)) < solution.value


def test_directed_sums_are_the_nearest_floats_on_their_sides():
    rng = np.random.default_rng(0)
    for _ in range(200):
        a, b = numbers(rng, 2)
        low, high, real = float(sum_down(a, b)), float(sum_up(a, b)), Fraction(a) + Fraction(b)
        assert low <= real < math.nextafter(low, math.inf)
        assert math.nextafter(high, -math.inf) < real <= high


@pytest.mark.parametrize("find", [exact.interval_boxes, exact.lp_boxes])
def test_an_end_of_exactly_zero_stays_zero(find, monkeypatch):
    monkeypatch.setattr("exact.lp.boxes._FEW_TERMS", 0)
    network = mlp(([[-1], [0.1], [-0.1]], [1, 0, 0]), ([[0, 0, 3]], [0]), ([[1]], [0]))
    first, second = find(network, Box([0], [1])).values()
    assert [*first.lower[:2], first.upper[2], *second.lower, *second.upper] == [0] * 5


def lower_bounds(network, region):
    """The least output by intervals, by LP boxes, by the LP and by the MILP."""
    layers = {**network.layers, "read": Relu(network.output)}
    finders = exact.interval_boxes, exact.lp_boxes
    boxes = [find(Network(layers, "read"), region) for find in finders]
    relaxation = Relaxation(network, region, boxes[0])
    multipliers = minimiser(relaxation)([1.0]).multipliers
    return [
        *(own[network.output].lower[0] for own in boxes),
        exact.proved_bound(relaxation, [1.0], multipliers),
        exact.MILP(network, region).minimise([1.0]).lower,
    ]


def test_what_underflows_is_not_lost():
    network = mlp(([[1e-200]], [0]), ([[-1e200]], [0]), ([[1]], [0])).up_to("affine2")
    least = -(Fraction(1e-200) ** 2) * Fraction(1e200)
    assert all(is_below(bound, [least]) for bound in lower_bounds(network, Box([0], [1e-200])))


@pytest.mark.parametrize(
    ("error", "least"), [({"relative_error": 0.01}, 0.97), ({"absolute_error": 0.01}, 0.98)]
)
def test_the_stated_error_of_weights_is_allowed_for(error, least):
    network = Network({"x": Input(1), "y": Affine({"x": [[2.0]]}, [-1.0], **error)}, "y")
    assert all(0.8 < bound <= least for bound in lower_bounds(network, Box([1], [2])))


def test_the_stated_error_before_an_unstable_neuron_is_allowed_for():
    hidden = Affine({"x": [[2.0]]}, [-3.0], relative_error=0.01)
    layers = {"x": Input(1), "h": hidden, "r": Relu("h"), "y": Affine({"r": [[-1.0]]}, [0.0])}
    assert all(-1.2 < bound <= -1.07 for bound in lower_bounds(Network(layers, "y"), Box([1], [2])))


def test_the_stated_error_of_a_function_is_allowed_for():
    layer, _ = piecewise("x", 1, lambda z, _: abs(z), [0.0])
    layer = replace(layer, absolute_error=lambda lower, upper: upper / 200)
    network = Network({"x": Input(1), "y": layer}, "y")
    assert all(0.9 < bound <= 0.99 for bound in lower_bounds(network, Box([1], [2])))
