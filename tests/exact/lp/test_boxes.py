import numpy as np
import pytest

import exact
from exact import Affine, Ball, Box, Input, Network, Relaxation, Relu
from tests.exact.cases import NORMS, backward, mlp, random_problem, sample

UNIT = Box([-1], [1])
# r(x) − r(x) is 0, but the LP allows ±0.5 and intervals ±1.
TWINS = mlp(([[1], [1]], [0, 0]), ([[1, -1]], [0]), ([[1]], [0]))
FIRST = {"affine1": Box([-1, -1], [1, 1])}


def statuses(audits):
    return [audit.status for audit in audits.values()]


def dual_boxes(network, region, slope):
    """Boxes from the backward pass, with α = slope(l, u)."""
    boxes, alpha = {}, {}
    for name in network.relu_sources:
        head = network.up_to(name)
        relaxation = Relaxation(head, region, {n: boxes[n] for n in head.relu_sources})
        rows = np.eye(network.sizes[name])
        lower = np.array([backward(relaxation, c, alpha)[0] for c in rows])
        upper = np.array([-backward(relaxation, -c, alpha)[0] for c in rows])
        boxes[name] = Box(np.minimum(lower, upper), upper)
        for reader, relu in network.relus.items():
            if relu.source == name:
                alpha[reader] = slope(lower, upper)
    return boxes


@pytest.fixture
def failing_solver(monkeypatch):
    """Every LP of the audit fails. Returns the list of objectives that were tried."""
    tried = []

    def fail(c):
        tried.append(c)
        raise exact.SolverError("time limit")

    monkeypatch.setattr("exact.audit.boxes.minimiser", lambda relaxation: fail)
    return tried


@pytest.mark.parametrize("seed", range(6))
def test_own_boxes_are_nested_valid_and_proved(seed):
    network, region, _ = random_problem(seed, NORMS[seed % 3])
    loose, tight = exact.interval_boxes(network, region), exact.lp_boxes(network, region)
    real = network.forward(sample(region))
    assert list(loose) == list(tight) == network.relu_sources
    for name, box in tight.items():
        chain = [loose[name].lower, box.lower, real[name].min(0), real[name].max(0), box.upper]
        assert (np.diff([*chain, loose[name].upper], axis=0) >= -1e-9).all()
    for boxes in loose, tight:
        assert set(statuses(exact.audit_boxes(network, region, boxes))) == {"proved"}


def test_known_boxes():
    assert exact.interval_boxes(TWINS, UNIT)["affine2"].upper == pytest.approx([1])
    box = exact.lp_boxes(TWINS, UNIT)["affine2"]
    assert [*box.lower, *box.upper] == pytest.approx([-0.5, 0.5])


@pytest.mark.parametrize(("p", "reach"), [(1, 8), (2, 10)])
def test_the_first_affine_image_of_a_ball_is_exact(p, reach):
    layers = {
        "x": Input(2),
        "scaled": Affine({"x": 2 * np.eye(2)}, [0, 0]),
        "z": Affine({"scaled": [[3, 4]]}, [1]),
        "r": Relu("z"),
    }
    box = exact.interval_boxes(Network(layers, "r"), Ball([0, 0], 1, p))["z"]
    assert [*box.lower, *box.upper] == pytest.approx([1 - reach, 1 + reach])


@pytest.mark.parametrize(
    "slope",
    [
        lambda l, u: u / np.maximum(u - l, 1e-300),
        lambda l, u: 1.0 * (u > -l),
        lambda l, u: np.zeros_like(l),
        lambda l, u: np.ones_like(l),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_the_fixed_slopes_are_proved_without_an_lp(seed, slope, failing_solver):
    network, region, _ = random_problem(seed, NORMS[seed])
    audits = exact.audit_boxes(network, region, dual_boxes(network, region, slope))
    assert set(statuses(audits)) == {"proved"}
    assert not failing_solver


@pytest.mark.parametrize("seed", range(6))
def test_a_box_that_is_too_small_is_refuted_by_a_real_input(seed):
    network, region, _ = random_problem(seed, NORMS[seed % 3])
    boxes = exact.interval_boxes(network, region)
    name = network.relu_sources[-1]
    real = network.forward(sample(region))[name]
    boxes[name] = Box(boxes[name].lower, np.maximum(real.mean(axis=0), boxes[name].lower))

    audit = exact.audit_boxes(network, region, boxes)[name]
    assert audit.status == "refuted"
    values = network.forward(audit.witness)
    assert (values[name] - boxes[name].upper)[audit.neuron] == pytest.approx(audit.excess)
    for input_name, ball in region.items():
        x = values[input_name]
        assert np.linalg.norm(x - ball.centre, ball.p) <= ball.eps * (1 + 1e-12)
        assert ((ball.lower <= x) & (x <= ball.upper)).all()


def test_a_valid_box_beyond_the_lp_is_unproved_and_nothing_rests_on_it():
    boxes = {**FIRST, "affine2": Box([-0.1], [0.1]), "affine3": Box([0], [0.1])}
    audits = exact.audit_boxes(TWINS, UNIT, boxes)
    assert statuses(audits) == ["proved", "unproved", "unproved"]
    assert audits["affine2"].excess == pytest.approx(0.4)
    assert audits["affine2"].witness is None


def test_a_tiny_neuron_is_judged_on_its_own_scale():
    network = mlp(([[1e-10]], [0]), ([[1e10]], [0]))
    audits = exact.audit_boxes(network, UNIT, {"affine1": Box([0], [0]), "affine2": Box([0], [0])})
    assert statuses(audits) == ["refuted", "refuted"]


def test_an_lp_minimiser_refutes_what_the_corners_miss():
    # |x − 0.3| is least inside the region, where no line's corner lies.
    network = mlp(([[1], [-1]], [-0.3, 0.3]), ([[2, 1]], [0]))
    boxes = {**exact.interval_boxes(network, UNIT), "affine2": Box([0.1], [5])}
    audit = exact.audit_boxes(network, UNIT, boxes)["affine2"]
    assert (audit.status, audit.witness) == ("refuted", pytest.approx([0.3]))


def test_a_solver_error_means_unproved_and_ends_the_layer_early(failing_solver):
    network = mlp(([[1], [1]], [0, 0]), ([[1, -1]] * 10, np.zeros(10)))
    boxes = {**FIRST, "affine2": Box(np.full(10, -0.1), np.full(10, 0.1))}
    assert statuses(exact.audit_boxes(network, UNIT, boxes)) == ["proved", "unproved"]
    assert len(failing_solver) == 3
