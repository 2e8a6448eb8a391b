"""A query's declarations against its network: element types, and dynamic axes."""

import itertools
import math

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from tests.crosscheck.cli.test_cli import assert_refused, run
from tests.crosscheck.decide.test_verify import query_text, saved
from tests.onnx_models import make_model, op, save

TYPES = {
    "float16": TensorProto.FLOAT16,
    "float32": TensorProto.FLOAT,
    "float64": TensorProto.DOUBLE,
}


def tensor_query(shape, output_shape, threshold, kinds=("real", "real")):
    """Every input is in [0, 1], and the last output reaches the threshold."""
    last = [length - 1 for length in output_shape]
    inputs = (f"x{[*index]}" for index in itertools.product(*map(range, shape)))
    return (
        f"(declare-network f (declare-input x {kinds[0]} {shape})"
        f"(declare-output y {kinds[1]} {output_shape}))"
        + "".join(f"(assert (and (>= {x} 0) (<= {x} 1)))" for x in inputs)
        + f"(assert (>= y{last} {threshold}))"
    )


@pytest.mark.parametrize("own", TYPES)
def test_element_types_must_be_the_networks_own_or_real(own, tmp_path):
    model = save(tmp_path, make_model([1], op("Relu", "x"), dtype=TYPES[own]))
    for kinds in itertools.product([*TYPES, "bfloat16", "real"], repeat=2):
        query = saved(tmp_path, tensor_query([1], [1], 0.5, kinds))
        result = run("verify", query, "--network", model, "--as-real")
        if set(kinds) <= {own, "real"}:
            assert result.stdout.startswith(f"sat\nx {kinds[0]} [1]\n")
        else:
            assert_refused(result, f"but the network's is {own}")
            assert_refused(run("check", model, "--query", query, "--as-real"), own)


@pytest.mark.parametrize(
    ("axes", "shape", "summed"),
    [
        (["n", None], [1, 3], 1),
        (["n", 3], [2, 3], 1),
        (["n", 3], [2, 3], 0),  # The examples of the batch mix.
        ([2, 3], [2, 3], 1),
        ([1, -1, 2], [1, 3, 2], 1),
        (["n"], [4], 0),
    ],
)
def test_a_query_fixes_the_dynamic_axes(axes, shape, summed, tmp_path):
    nodes = op("Relu", "x", out="r"), op("ReduceSum", "r", axes=[summed])
    model = save(tmp_path, make_model(axes, *nodes, opset=11))
    most, output_shape = shape[summed], [*shape[:summed], 1, *shape[summed + 1 :]]
    query = saved(tmp_path, tensor_query(shape, output_shape, most + 0.01))
    assert run("verify", query, "--network", model).stdout == "unsat\n"
    assert "certified" in run("check", model, "--query", query).stdout
    saved(tmp_path, tensor_query(shape, output_shape, most - 0.01))
    verdict, _, *lines = run("verify", query, "--network", model).stdout.splitlines()
    x = np.float32(lines[: math.prod(shape)]).reshape(shape)
    (y,) = onnxruntime.InferenceSession(model).run(None, {"x": x})
    assert (verdict, y.ravel()[-1] >= most - 0.01) == ("sat", True)


def test_a_flat_query_fixes_one_axis_and_no_query_changes_a_fixed_one(tmp_path):
    model = save(tmp_path, make_model(["n", "m", 2], op("ReduceSum", "x", axes=[1, 2]), opset=11))
    for threshold, verdict in (5.9, "sat"), (6.1, "unsat"):
        query = saved(tmp_path, query_text([(0, 1)] * 6, 1, f"(>= Y_0 {threshold})"))
        assert run("verify", query, "--network", model).stdout.split()[0] == verdict
    for text in query_text([(0, 1)] * 5, 1, "(>= Y_0 0)"), tensor_query([1, 2, 3], [1], 0):
        assert_refused(run("verify", saved(tmp_path, text), "--network", model), "dynamic")


def test_an_assignment_that_cannot_be_serialised_is_printed(tmp_path):
    model = save(tmp_path, make_model([1], op("Relu", "x")))
    words = "verify", saved(tmp_path, tensor_query([1], [1], 1)), "--network", model
    result = run(*words, "--serialise-assignments", tmp_path / "out")
    assert (result.exit_code, result.stdout) == (0, "sat\nx real [1]\n1.0\ny real [1]\n1.0\n")
    assert run("supports", "--serialise-assignments").stdout == "false\n"
