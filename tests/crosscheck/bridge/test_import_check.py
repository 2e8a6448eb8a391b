"""No command gives a verdict on a graph that differs from its model, and rounding stops none."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

import crosscheck
import fastdual
from crosscheck.bridge.import_check import compare, require_faithful
from fastdual.graph.constants import literal
from fastdual.importers.lower import lowering, nonlinear
from fastdual.importers.onnx.ops import LOWERINGS
from fastdual.layers import LAYERS
from tests.crosscheck.bridge.test_exact_rounding import Calls
from tests.crosscheck.cli.test_cli import DIGITS, NETWORK, run
from tests.crosscheck.decide.test_verify import query_text, saved
from tests.onnx_models import ints, make_model, op, save, scalar, weights

ROW = ("n", 4)
DATA = NETWORK, "--data", DIGITS, "--select", "0:2"
COMMANDS = {
    "certify": ("certify", *DATA, "--eps", 0.01),
    "certify in workers": ("certify", *DATA, "--eps", 0.01, "--jobs", 2),
    "radius": ("radius", *DATA),
    "check": ("check", *DATA, "--eps", 0.01),
    "alpha": ("alpha", *DATA, "--eps", 0.01),
    "demo": ("demo",),
}


def plant(monkeypatch, relu):
    monkeypatch.setitem(LOWERINGS, "Relu", lambda call: relu(call.x))


def slightly_scaled(x):
    return lowering.scale_shift(lowering.relu(x), literal(1.002))


def capped(x):
    return nonlinear.clamp(x, literal(0.0), literal(0.9))


def assert_stopped(result):
    assert (result.exit_code, result.stdout) == (1, "")
    assert "the imported graph differs from the original model" in result.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_command_stops_at_a_wrong_import(name, monkeypatch):
    plant(monkeypatch, slightly_scaled)
    assert_stopped(run(*COMMANDS[name]))


@pytest.mark.parametrize("command", ["verify", "check", "alpha"])
def test_query_stops_at_an_import_that_is_right_at_the_centre(command, monkeypatch, tmp_path):
    network = save(tmp_path, make_model(("n", 1), op("Relu", "x")))
    query = saved(tmp_path, query_text([(0, 1)], 1, "(>= Y_0 0.95)"))
    plant(monkeypatch, capped)
    files = (query, "--network", network) if command == "verify" else (network, "--query", query)
    assert_stopped(run(command, *files))


def test_radius_looks_as_far_as_it_may_certify(monkeypatch, tmp_path):
    network = save(tmp_path, make_model(("n", 2), op("Relu", "x")))
    np.savez(tmp_path / "data.npz", x=np.float32([[0.5, 0]]), y=[0])
    plant(monkeypatch, capped)
    assert_stopped(run("radius", network, "--data", tmp_path / "data.npz", "--max-eps", 0.5))


def test_training_stops_before_it_scores_a_wrong_graph(monkeypatch, tmp_path):
    trace = fastdual.trace

    def wrong(model, x):
        graph = trace(model, x)
        return replace(graph, original=lambda x: graph.original(x) + 0.01)

    monkeypatch.setattr(fastdual, "trace", wrong)
    options = "--data", DIGITS, "--eps", 0.01, "--epochs", 1, "--out", tmp_path / "run"
    assert_stopped(run("train", "mlp", *options))


def test_every_centre_is_compared(monkeypatch, tmp_path):
    plant(monkeypatch, capped)
    graph = fastdual.load_onnx(save(tmp_path, make_model(ROW, op("Relu", "x"))))
    x = torch.zeros(1000, 4, dtype=torch.float64)
    require_faithful(graph, fastdual.Ball(x, 0.1))
    x[777, 2] = 1
    with pytest.raises(ArithmeticError, match=r"centre.*output 2 is 0\.9 in the graph and 1 in"):
        require_faithful(graph, fastdual.Ball(x, 0.1))


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_wrong_output_is_found_at_any_scale_and_beside_a_larger_one(scale, monkeypatch, tmp_path):
    plant(monkeypatch, slightly_scaled)
    nodes = op("Mul", "x", scalar(1e9), out="large"), op("Relu", "x", out="small")
    model = make_model(ROW, *nodes, op("Concat", "large", "small", axis=1))
    graph, ball = fastdual.load_onnx(save(tmp_path, model)), fastdual.Ball(scale * X, 0.0)
    with pytest.raises(ArithmeticError, match="differs"):
        require_faithful(graph, ball)


def test_nan_in_one_of_the_two_alone_is_a_difference(monkeypatch, tmp_path):
    graph = fastdual.load_onnx(save(tmp_path, make_model(ROW, op("Relu", "x"))))
    ball = fastdual.Ball(X, 0.1)
    with pytest.raises(ArithmeticError, match="nan in the original"):
        require_faithful(replace(graph, original=lambda x: x.float() * torch.nan), ball)
    monkeypatch.setattr(LAYERS["relu"], "forward", lambda self, z: z * torch.nan)
    with pytest.raises(ArithmeticError, match="nan in the graph"):
        require_faithful(graph, ball)


def test_library_check_reports_the_same_difference(monkeypatch, tmp_path):
    plant(monkeypatch, slightly_scaled)
    graph = fastdual.load_onnx(save(tmp_path, make_model(ROW, op("Relu", "x"))))
    report = crosscheck.check(graph, fastdual.Ball(X[:1].abs(), 0.1))
    assert {finding.check for finding in report.failures} == {"import"}


X = torch.from_numpy(weights(20, 4)).double()
HUGE = scalar(2**24)
WIDE = op("MatMul", "x", weights(4, 500), out="w"), op("Relu", "w", out="h")
SOUND = {
    "cancellation": [op("Add", "x", HUGE, out="h"), op("Sub", "h", HUGE)],
    "cancellation inside a product": [
        op("Concat", "x", "x", out="h", axis=1),
        op("MatMul", "h", np.concatenate([weights(4, 3) + 1e4, weights(4, 3) - 1e4])),
    ],
    "cancellation in a normalisation": [
        op("BatchNormalization", "x", *np.float32([[3] * 4, [3e5] * 4, [1e5] * 4, [1] * 4]))
    ],
    "a magnified error": [op("Mul", "x", scalar(20.1), out="h"), op("Exp", "h")],
    "a long sum of equal terms": [
        op("Unsqueeze", "x", ints(1), out="u"),
        op("Tile", "u", ints(1, 2000, 1), out="h"),
        op("ReduceMean", "h", axes=[1]),
    ],
    "overflow": [op("Mul", "x", scalar(3e38), out="h"), op("Div", "h", scalar(3e38))],
    "overflow that ends finite": [op("Mul", "x", "x", out="h"), op("Reciprocal", "h")],
    "underflow": [op("Mul", "x", scalar(1e-44), out="h"), op("Mul", "h", scalar(1e38))],
    "undefined": [op("Sqrt", "x")],
    "a variance of nearly 0": [
        op("Add", "x", scalar(1e4), out="h"),
        op("LayerNormalization", "h", weights(4)),
    ],
    "a softmax": [*WIDE, op("MatMul", "h", weights(500, 3), out="s"), op("Softmax", "s")],
    "half precision inside": [
        op("Cast", "x", out="h", to=TensorProto.FLOAT16),
        op("MatMul", "h", weights(4, 3).astype(np.float16), out="p"),
        op("Cast", "p", to=TensorProto.FLOAT),
    ],
}


@pytest.mark.parametrize("name", SOUND)
def test_rounding_raises_no_alarm(name, tmp_path):
    graph = fastdual.load_onnx(save(tmp_path, make_model(ROW, *SOUND[name])))
    for scale in (0, 1e-25, 1e-3, 1, 1e5, 1e25):
        require_faithful(graph, fastdual.Ball(scale * X, scale / 10))


@pytest.mark.parametrize("element", [TensorProto.FLOAT16, TensorProto.DOUBLE])
@pytest.mark.parametrize("kind", ["LeakyRelu", "HardSigmoid", "HardSwish", "Gelu"])
def test_other_precisions_raise_no_alarm_and_hide_no_fault(kind, element, monkeypatch, tmp_path):
    weight = weights(4, 3).astype(helper.tensor_dtype_to_np_dtype(element))
    nodes = op("MatMul", "x", weight, out="h"), op(kind, "h")
    path, ball = (
        save(tmp_path, make_model(ROW, *nodes, dtype=element, opset=20)),
        fastdual.Ball(X, 1),
    )
    require_faithful(fastdual.load_onnx(path), ball)
    monkeypatch.setitem(LOWERINGS, kind, lambda call: lowering.relu(call.x))
    with pytest.raises(ArithmeticError, match="differs"):
        require_faithful(fastdual.load_onnx(path), ball)


def test_verify_finds_what_a_share_of_the_inputs_can_sum_to(tmp_path):
    """In float64, 10 × 0.7 came to 6 inputs, and the answer was unsat."""
    nodes = (
        op("Mul", np.float32([10]), scalar(0.7), out="share"),
        op("Cast", "share", out="k", to=TensorProto.INT64),
        op("Slice", "x", ints(0), "k", ints(1), out="h"),
        op("ReduceSum", "h", ints(1)),
    )
    query = saved(tmp_path, query_text([(0, 1)] * 10, 1, "(>= Y_0 6.5)"))
    result = run("verify", query, "--network", save(tmp_path, make_model(("n", 10), *nodes)))
    assert result.stdout.splitlines()[0] == "sat"


def test_an_error_that_leaves_a_roots_domain_explains_no_finite_difference():
    model = Calls(lambda x: ((x.sqrt() + 1e3) - 1e3).sum(1, keepdim=True))
    x = torch.cat([torch.zeros(1, 20), torch.full((1, 3), 0.3)], 1).double()
    graph = fastdual.trace(model, x.float())
    assert compare(graph, [x]).agrees.all()
    wrong = replace(graph, original=lambda z: graph.original(z) + 5)
    assert not compare(wrong, [x]).agrees.any()
