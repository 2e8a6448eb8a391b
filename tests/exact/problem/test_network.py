import math
import subprocess
import sys

import pytest
import scipy.sparse as sp

import exact
from exact import Affine, Ball, Box, Input, Network, Relaxation, Relu
from tests.exact.cases import mlp

NET = mlp(([[1.0, -1.0]], [0.0]), ([[2.0]], [1.0]))
SQUARE = Box([0, 0], [1, 1])
BOXES = {"affine1": Box([-1], [1])}


def test_forward_on_a_dag_with_two_inputs():
    layers = {
        "x": Input(2),
        "y": Input(1),
        "r": Relu("x"),
        "one": Affine({}, [1.0]),
        "out": Affine({"r": sp.csr_array([[1.0, 2.0]]), "y": [[-1.0]], "one": [[3.0]]}, [0.5]),
    }
    network = Network(layers, "out")
    assert network.forward({"x": [1, -1], "y": [2]})["out"].tolist() == [2.5]
    batch = network.forward({"x": [[1, -1], [0, 2]], "y": [[2], [0]]})
    assert batch["out"].tolist() == [[2.5], [7.5]]
    assert batch["one"].shape == (2, 1)


def test_a_network_keeps_its_own_copy_of_the_weights():
    weight = sp.csr_array([[1.0]])
    network = mlp((weight, [0.0]))
    weight.data[:] = 5
    assert network.forward([1.0])[network.output].tolist() == [1.0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Network({"r": Relu("x"), "x": Input(1)}, "r"), "'r' reads 'x'"),
        (lambda: Network({"x": Input(1)}, "y"), "output 'y'"),
        (lambda: Network({"x": Input(0)}, "x"), "'x' has size 0"),
        (lambda: mlp(([[1, 2]], [0]), ([[1, 2]], [0])), "'affine2' has a matrix of shape"),
        (lambda: mlp(([[math.nan]], [0])), "'affine1' has a NaN"),
        (lambda: mlp(([[1]], [math.inf])), "'affine1' has a NaN or infinite"),
        (lambda: Network.from_weights([[[1]]], []), "1 weights and 0 biases"),
        (lambda: NET.forward([1, 2, 3]), "'input' has shape"),
        (lambda: NET.forward([1, math.nan]), "'input' is NaN"),
        (lambda: Box([1], [0]), "reversed at index 0"),
        (lambda: Box([0], [math.inf]), "upper bound is NaN or infinite"),
        (lambda: Box([0, 0], [1]), "upper bound has shape"),
        (lambda: Ball([0], -1), "eps is negative"),
        (lambda: Ball([math.nan], 1), "centre is NaN"),
        (lambda: Ball([0], 1, p=3), "p is 3"),
        (lambda: Ball([0, 0], [1, 1], p=2), "eps has shape"),
        (lambda: Ball([0], 1, clip=(1, 0)), "clip is reversed"),
        (lambda: Ball([2], 1, clip=(0, 1)), "centre is outside its clip"),
        (lambda: Relaxation(NET, Box([0], [1]), BOXES), "region of 'input' has shape"),
        (lambda: Relaxation(NET, {"x": SQUARE}, BOXES), "exactly the inputs"),
        (lambda: Relaxation(NET, SQUARE, {}), "no box for 'affine1'"),
        (lambda: Relaxation(NET, SQUARE, {"affine1": SQUARE}), "box of 'affine1' has shape"),
        (lambda: Relaxation(NET, SQUARE, {**BOXES, "z": SQUARE}), "'z', which is not a layer"),
        (lambda: exact.solve_lp(Relaxation(NET, SQUARE, BOXES), [1, 1]), "objective c has shape"),
        (lambda: exact.audit_boxes(NET, SQUARE, BOXES, math.nan), "tolerance"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_residuals_and_interval_boxes_load_no_solver():
    script = """
import sys, exact
network = exact.Network.from_weights([[[1.0]], [[1.0]]], [[0.0], [0.0]])
region = exact.Ball([0.0], 1.0, p=2)
relaxation = exact.Relaxation(network, region, exact.interval_boxes(network, region))
multipliers = exact.backward_multipliers(relaxation, {}, {}, {})
exact.kkt_residuals(relaxation, [1.0], network.forward([0.0]), multipliers)
assert not {"cvxpy", "highspy", "scipy.optimize", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_public_name_resolves():
    assert all(hasattr(exact, name) for name in exact.__all__)
    assert not hasattr(exact, "solve")
