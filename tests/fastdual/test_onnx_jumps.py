"""A constant that jumps with a runtime's own rounding is refused, and no other is."""

import numpy as np
import pytest
from onnx import TensorProto

from fastdual.graph.errors import UnsupportedError
from fastdual.importers.onnx.folding import fold, stored
from fastdual.importers.onnx.jumps import Jumps
from fastdual.importers.onnx_file import load_onnx
from tests.fastdual.importers.onnx_folding_cases import CASES, floats
from tests.fastdual.importers.test_onnx_folding import VERSIONS, node_of
from tests.onnx_models import assert_matches_runtime, ints, make_model, op, save, scalar, weights


def path_of(folder, *nodes):
    """The model adds the sum of k to its input."""
    last = op("Cast", "k", out="f", to=TensorProto.FLOAT), op("ReduceSum", "f", out="s", keepdims=0)
    return save(folder, make_model(("n", 2), *nodes, *last, op("Add", "x", "s")))


TENTHS = floats(*[0.1] * 30)
THREE = op("ReduceSum", TENTHS, out="c", keepdims=0)
FLOOR = op("Floor", "c", out="k")
NEARLY_WHOLE = {
    "ReduceSum": [THREE],
    "ReduceSum.*in float64": [op("ReduceSum", np.full(30, 0.1), out="c")],
    "ReduceSum.*that cancels": [op("ReduceSum", floats(2**24, 1, 1, -(2**24)), out="c")],
    "ReduceSum.*that drifts": [
        op("ReduceSum", np.full((10000, 2), 0.1, np.float32), ints(0), out="t"),
        op("Add", "t", scalar(0.05), out="c"),
    ],
    "ReduceMean": [op("ReduceMean", TENTHS, out="m"), op("Mul", "m", scalar(10), out="c")],
    "MatMul": [op("MatMul", TENTHS, np.ones(30, np.float32), out="c")],
    "CumSum": [op("CumSum", TENTHS, scalar(0, np.int64), out="c")],
    "Exp": [op("Log", scalar(19), out="l"), op("Exp", "l", out="c")],
    "Log": [
        op("Log", scalar(2**13), out="a"),
        op("Log", scalar(2), out="b"),
        op("Div", "a", "b", out="c"),
    ],
    "Pow": [op("Pow", scalar(27), scalar(1 / 3), out="c")],
    "Exp.*that underflows": [op("Exp", scalar(-90), out="e"), op("Neg", "e", out="c")],
    "Tanh": [op("Tanh", scalar(30), out="c")],
    "Softmax": [op("Softmax", weights(7), out="p"), op("ReduceSum", "p", out="c")],
    "ReduceSum.*behind a cast": [
        op("ReduceSum", TENTHS, out="t"),
        op("Cast", "t", out="c", to=TensorProto.DOUBLE),
    ],
}


@pytest.mark.parametrize("name", NEARLY_WHOLE)
def test_a_floor_that_rests_on_a_runtimes_rounding_is_refused(name, tmp_path):
    cause = name.partition(".")[0]
    with pytest.raises(UnsupportedError, match=f"Floor node 'k'.*{cause} node.*as a constant"):
        load_onnx(path_of(tmp_path, *NEARLY_WHOLE[name], FLOOR))


JUMPS_AT_THREE = {
    "Cast": [op("Cast", "c", out="k", to=TensorProto.INT64)],
    "Ceil": [op("Ceil", "c", out="k")],
    "Less": [op("Less", "c", scalar(3), out="k")],
    "Sign": [op("Sub", "c", scalar(3), out="d"), op("Sign", "d", out="k")],
    "Mod": [op("Mod", "c", scalar(3), out="k", fmod=1)],
    "ThresholdedRelu": [op("ThresholdedRelu", "c", out="k", alpha=3.0)],
    "Range": [op("Range", scalar(0), "c", scalar(1), out="k")],
    "OneHot": [op("OneHot", "c", scalar(5), floats(0, 1), out="k")],
    "Hardmax": [
        op("Where", np.array([True, False]), "c", scalar(3), out="d"),
        op("Hardmax", "d", out="k"),
    ],
    "QuantizeLinear": [op("QuantizeLinear", "c", scalar(2), out="k")],
    "Resize": [op("Mul", "c", floats(1), out="d"), op("Resize", floats(1, 2), "", "d", out="k")],
    "Pow": [op("Pow", "x", "c", out="k")],
}


@pytest.mark.parametrize("kind", JUMPS_AT_THREE)
def test_every_kind_of_jump_is_watched(kind, tmp_path):
    with pytest.raises(UnsupportedError, match=f"{kind} node 'k'.*ReduceSum node 'c'"):
        load_onnx(path_of(tmp_path, THREE, *JUMPS_AT_THREE[kind]))


W, COUNTS = weights(200, 200), np.arange(12, dtype=np.float32).reshape(3, 4)
SETTLED = {
    "sum of counts": [op("ReduceSum", np.ones(5001, np.float32), out="c"), FLOOR],
    "mean of counts": [op("ReduceMean", floats(1, 2, 6), out="c"), FLOOR],
    "running sum of halves": [op("CumSum", COUNTS / 2, scalar(1, np.int64), out="c"), FLOOR],
    "product of counts": [op("MatMul", COUNTS, COUNTS.T, out="c"), FLOOR],
    "product of a shape": [op("ReduceProd", floats(3, 197, 197), out="c"), FLOOR],
    "root": [op("Pow", floats(16, 196, 2), scalar(0.5), out="c"), FLOOR],
    "powers": [op("Pow", scalar(2), floats(0, 0.3, 5, -1), out="c"), FLOOR],
    "Exp(0)": [op("Exp", floats(0, 0.3), out="c"), FLOOR],
    "Cos(0)": [op("Cos", floats(0, 0.3), out="c"), FLOOR],
    "enlarged mask": [op("Resize", floats(0.1, 3), "", floats(2), out="c"), FLOOR],
    "interpolated mask": [
        op("Resize", floats([0, 0, 0, 1, 1]), "", floats(1, 1.4), out="c", mode="linear"),
        op("Equal", "c", scalar(0), out="k"),
    ],
    "far from the jump": [THREE, op("Round", "c", out="k")],
    "within a piece": [THREE, op("Mod", "c", scalar(2), out="k", fmod=1)],
    "a shape": [op("Exp", W, out="c"), op("Shape", "c", out="k")],
    "the largest": [
        op("Tanh", W[0] / 4, out="c"),
        op("ReduceMax", "c", out="m"),
        op("Equal", "c", "m", out="k"),
    ],
    "binary weights": [
        op("ReduceMean", W, out="m"),
        op("Sub", W, "m", out="c"),
        op("Sign", "c", out="k"),
    ],
}


@pytest.mark.parametrize("name", SETTLED)
def test_a_jump_that_no_runtime_moves_is_folded(name, tmp_path):
    assert_matches_runtime(path_of(tmp_path, *SETTLED[name]))


@pytest.mark.parametrize("kind", sorted({case[0] for case in CASES}))
def test_a_jump_far_away_can_follow_any_op(kind):
    opset = 9 if kind == "Upsample" else max(*VERSIONS[kind], 20)
    for case in [case for case in CASES if case[0] == kind][-3:]:
        if not (made := node_of(*case, opset)):
            continue
        jumps, node = Jumps(), made[0]
        operands = {name: stored(x) for name, x in made[1].items()}
        first, *others = fold(node, operands, opset)
        jumps.follow(node, kind, operands, [first, *others], opset)
        test, _ = node_of("IsNaN", [None], 1, {}, opset)
        if first.example.is_floating_point():
            (result,) = fold(test, {"x0": first}, opset)
            jumps.follow(test, "IsNaN", {"x0": first}, [result], opset)
            assert result.example.equal(first.example.isnan())
