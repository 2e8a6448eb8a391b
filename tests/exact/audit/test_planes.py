"""Functions and products in `exact` alone: their LP, its multipliers, and the audit of claims."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

import exact
from exact.audit.boxes import audit_claims
from exact.problem.errors import PlaneError

UNIT = exact.Box([-1.0], [1.0])


def exp_planes(lower, upper):
    tangents = [(np.exp(t), np.exp(t) * (1 - t)) for t in (lower, upper)]
    chord = (np.exp(upper) - np.exp(lower)) / (upper - lower)
    return tangents, [(chord, np.exp(lower) - chord * lower)]


def level(least, most):
    return lambda lower, upper: ([(0.0, least)], [(0.0, most)])


def alone(function, size=1):
    return exact.Network({"x": exact.Input(size), "f": function}, "f")


def cube(size):
    return exact.Box(-np.ones(size), np.ones(size))


def violation(function, box=UNIT):
    return exact.audit_planes(alone(function, box.lower.size), box, {"x": box}).get("f")


def gated(seed, planes=exp_planes):
    """relu(W·(softmax(h)∘exp(h)) + h) for an affine h. The softmax has level planes only."""
    rng, every = np.random.default_rng(seed), np.arange(3)

    layers = {
        "x": exact.Input(3),
        "h": exact.Affine({"x": rng.normal(size=(3, 3))}, rng.normal(size=3)),
        "copies": exact.Affine({"h": np.tile(np.eye(3), (3, 1))}, np.zeros(9)),
        "p": exact.Function(
            "copies",
            3,
            lambda z: np.einsum("bii->bi", softmax(z.reshape(-1, 3, 3), axis=2)),
            level(0.0, 1.0),
            width=3,
            simplex=3,
        ),
        "e": exact.Function("h", 3, np.exp, planes),
        "g": exact.Product("p", "e", every, every),
        "sum": exact.Affine({"g": rng.normal(size=(3, 3)), "h": np.eye(3)}, np.zeros(3)),
        "r": exact.Relu("sum"),
        "y": exact.Affine({"r": rng.normal(size=(2, 3)), "g": np.ones((2, 3))}, np.zeros(2)),
    }
    return exact.Network(layers, "y"), exact.Ball(np.zeros(3), 0.4, (np.inf, 1)[seed % 2])


def normalisation(size, centred, limit, exponent=-0.5):
    every, mean = np.arange(size), np.full((1, size), 1 / size)
    layers = {
        "x": exact.Input(size),
        "d": exact.Affine({"x": np.eye(size) - centred * mean}, np.zeros(size)),
        "q": exact.Function("d", size, np.square, level(0.0, 4.0)),
        "variance": exact.Affine({"q": mean}, [0.01]),
        "r": exact.Function("variance", 1, lambda z: z**exponent, level(0.0, 100.0)),
        "y": exact.Product("d", "r", every, 0 * every, limit),
    }
    network = exact.Network(layers, "y")
    return network, cube(size), exact.interval_boxes(network, cube(size))


def test_exp_minus_x_with_two_tangents():
    layers = {
        "x": exact.Input(1),
        "e": exact.Function("x", 1, np.exp, exp_planes),
        "y": exact.Affine({"e": [[1.0]], "x": [[-1.0]]}, [0.0]),
    }
    relaxation = exact.Relaxation(exact.Network(layers, "y"), UNIT, {"x": UNIT})
    solution = exact.solve_lp(relaxation, [1.0])
    assert solution.value == pytest.approx(2 / (np.e + 1)) == pytest.approx(0.538, abs=5e-4)
    # The two tangents mix to the slope 1, which cancels x.
    weights = exact.recover(relaxation, solution).alpha["e"][:, 0]
    assert weights == pytest.approx([np.e / (np.e + 1), 1 / (np.e + 1), 1])


@pytest.mark.parametrize(("sign", "least"), [(1, -6.0), (-1, -8.0)])
def test_mccormick_reaches_the_corners_of_a_product(sign, least):
    box = exact.Box([-1.0, -3.0], [2.0, 4.0])
    network = alone(exact.Product("x", "x", [0], [1]), 2)
    solution = exact.solve_lp(exact.Relaxation(network, box, {"x": box}), [sign])
    assert solution.value == pytest.approx(least)


@pytest.mark.parametrize("seed", range(4))
def test_the_full_and_the_warm_lp_agree_and_meet_kkt(seed):
    network, region = gated(seed)
    boxes = (exact.interval_boxes, exact.lp_boxes)[seed // 2](network, region)
    assert {a.status for a in exact.audit_boxes(network, region, boxes).values()} == {"proved"}
    relaxation, c = exact.Relaxation(network, region, boxes), np.array([1.0, -2.0])
    warm = exact.ReducedLP(relaxation).minimise(c)
    for solution in (warm, *(exact.solve_lp(relaxation, c, ipm) for ipm in (False, True))):
        assert solution.value == pytest.approx(warm.primal_value, abs=1e-7)
        residuals = exact.kkt_residuals(relaxation, c, solution.activations, solution.multipliers)
        assert max(residual.size for residual in vars(residuals).values()) < 1e-7
        assert solution.value <= c @ network.forward(solution.input)["y"]


def test_kkt_names_a_broken_plane_a_broken_sum_and_wrong_multipliers():
    network, region = gated(0)
    relaxation = exact.Relaxation(network, region, exact.interval_boxes(network, region))
    best = exact.ReducedLP(relaxation).minimise([1.0, -2.0])

    def residuals(values=(), **multipliers):
        point = best.activations | dict(values)
        return exact.kkt_residuals(
            relaxation, best.c, point, replace(best.multipliers, **multipliers)
        )

    assert residuals({"e": best.activations["e"] + 100}).primal.layer == "e"
    assert residuals({"p": np.ones(3)}).primal.layer == "p"
    assert residuals(gamma={"p": best.multipliers.gamma["p"] + 1}).stationarity.layer == "p"
    planes = best.multipliers.planes
    assert residuals(planes=planes | {"g": -planes["g"]}).dual.layer == "g"


def test_a_limit_that_cuts_mccormicks_planes_is_recovered_as_beta():
    relaxation = exact.Relaxation(*normalisation(3, True, np.sqrt(2)))
    solution = exact.solve_lp(relaxation, [1.0, 0.0, 0.0])
    assert solution.value == pytest.approx(-np.sqrt(2))
    assert exact.recover(relaxation, solution).beta["y"] == pytest.approx([1, 0, 0])


@pytest.mark.parametrize("touch", [-0.731, 0.0042, 0.9991])
def test_a_tangent_that_is_1e_7_too_high_is_refuted_between_grid_points(touch):
    def lifted(by):
        tangent = np.exp(touch), np.exp(touch) * (1 - touch) + by
        return exact.Function("x", 1, np.exp, lambda *box: ([tangent], exp_planes(*box)[1]))

    assert violation(lifted(0.0)) is None
    found = violation(lifted(1e-7))
    assert found.message.startswith("lower plane 0 of neuron 0 is violated")
    assert found.excess == pytest.approx(1e-7, rel=1e-3)
    assert found.point == pytest.approx([touch], abs=1e-4)


def test_a_dip_near_zero_is_found_in_a_very_wide_box():
    swish = exact.Function("x", 1, lambda z: z / (1 + np.exp(-z)), level(0.0, 2e6))
    assert violation(swish, exact.Box([-1e6], [1.1e6])).excess == pytest.approx(0.2785, abs=1e-4)


@pytest.mark.parametrize("width", [3, 12])
def test_a_vectors_plane_is_refuted_inside_its_box(width):
    peak = np.linspace(-0.8, 0.7, width)

    def hill(top):
        def forward(z):
            return -np.square(z - peak).sum(1)

        return exact.Function("x", 1, forward, level(-100.0, top), width)

    assert violation(hill(0.0), cube(width)) is None
    assert violation(hill(-1e-4), cube(width)).point == pytest.approx(peak, abs=1e-3)


def test_an_undefined_value_a_wrong_interval_and_a_wrong_sum_are_violations():
    assert violation(exact.Function("x", 1, np.sqrt, level(0.0, 1.0))).excess == np.inf
    square = exact.Function(
        "x", 1, np.square, level(0.0, 1.0), interval=lambda l, u: (l * l, u * u)
    )
    assert "the interval's lower end" in violation(square).message
    squares = exact.Function("x", 2, np.square, level(0.0, 1.0), simplex=2)
    assert "not 1" in violation(squares, cube(2)).message


@pytest.mark.parametrize(("size", "centred"), [(1, True), (2, True), (5, True), (5, False)])
def test_the_limit_of_a_normalisation_is_proved_and_no_smaller_one(size, centred):
    limit = np.sqrt(size - centred)
    assert not exact.audit_planes(*normalisation(size, centred, limit))
    if limit > 0:
        found = exact.audit_planes(*normalisation(size, centred, 0.999 * limit))
        assert found["y"].excess == pytest.approx(0.001 * limit)
    assert "unproved" in exact.audit_planes(*normalisation(size, centred, limit, -1))["y"].message


def test_no_box_is_proved_from_a_violated_plane():
    def lifted(lower, upper):
        below, above = exp_planes(lower, upper)
        return below, [(slope, offset - 1e-6) for slope, offset in above]

    network, region = gated(0, lifted)
    audits, found = audit_claims(network, region, exact.interval_boxes(network, region))
    assert list(found) == ["e"]
    assert {name for name, audit in audits.items() if audit.status != "proved"} == {"e", "sum"}


def test_a_wrong_alpha_cannot_prove_a_wrong_box():
    network, region = gated(0)
    boxes = exact.interval_boxes(network, region)
    boxes["e"] = exact.Box(boxes["e"].centre, boxes["e"].upper)
    alphas = [{"e": np.outer([-5.0, 6.0, np.nan], np.ones(3))}]
    assert audit_claims(network, region, boxes, alphas=alphas)[0]["e"].status == "refuted"


def test_what_is_for_relus_only_refuses_by_name():
    relaxation = exact.Relaxation(
        alone(exact.Function("x", 1, np.exp, exp_planes)), UNIT, {"x": UNIT}
    )
    solution = exact.ReducedLP(relaxation).minimise([1.0])
    calls = [(exact.solve_dual, [1.0]), (exact.solve_kkt, [1.0])]
    calls += [(exact.recover, solution, rule) for rule in ("B", "paper")]
    for function, *arguments in calls:
        with pytest.raises(ValueError, match="only ReLU networks, and layer 'f'"):
            function(relaxation, *arguments)


def test_bad_layers_are_named():
    with pytest.raises(ValueError, match="'f' has 2 outputs of 1 entries each"):
        alone(exact.Function("x", 2, np.exp, exp_planes))
    with pytest.raises(ValueError, match="'f' needs one index into 'x'"):
        alone(exact.Product("x", "x", [0], [1]))
    network = alone(exact.Function("x", 1, np.exp, exp_planes))
    with pytest.raises(ValueError, match="no box for 'x', which 'f' reads"):
        exact.Relaxation(network, UNIT, {})
    wide = exact.Box([0.0], [1000.0])
    with pytest.raises(PlaneError, match="'f' has a NaN or infinite plane"):
        exact.solve_lp(exact.Relaxation(network, wide, {"x": wide}), [1.0])
