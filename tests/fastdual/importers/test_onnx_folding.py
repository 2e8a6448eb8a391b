"""Constants are folded to what onnxruntime computes, in the types of the file."""

from collections import defaultdict
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from fastdual.graph.errors import UnsupportedError
from fastdual.importers.onnx.folding import FOLDED, as_run, fold, stored
from fastdual.importers.onnx_file import load_onnx
from tests.fastdual.importers.onnx_folding_cases import CASES, floats, typed
from tests.onnx_models import assert_matches_runtime, ints, make_model, op, save, scalar, weights

NEWEST_OPSET = 24
VERSIONS = defaultdict(set)
for known in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
    if not known.domain and (known.since_version <= NEWEST_OPSET or known.name not in VERSIONS):
        VERSIONS[known.name].add(max(known.since_version, 7))
OPTIONS = onnxruntime.SessionOptions()
OPTIONS.log_severity_level, OPTIONS.intra_op_num_threads = 4, 1
OPTIONS.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL


def node_of(kind, operands, outputs, named, opset):
    """The node and its arrays, or None if this opset lacks one of the arguments."""
    schema = onnx.defs.get_schema(kind, opset)
    places = {formal.name.lower(): place for place, formal in enumerate(schema.inputs)}
    arrays, attributes = dict(enumerate(operands)), {}
    for name, value in named.items():
        if name in schema.attributes:
            single = schema.attributes[name].type.name in ("INT", "FLOAT")
            if isinstance(value, np.ndarray):
                value = value.item() if single else value.tolist()
            attributes[name] = value
        elif name in places:
            arrays[places[name]] = value
        else:
            return None
    if any(isinstance(value, list) and not value for value in attributes.values()):
        return None
    if kind == "Resize" and opset in (11, 12):  # These two inputs are required, and may be empty.
        arrays = {1: floats(), 2: floats()} | arrays
    inputs = [f"x{i}" if i in arrays else "" for i in range(max(arrays, default=-1) + 1)]
    node = helper.make_node(kind, inputs, [f"y{i}" for i in range(outputs)], **attributes)
    return node, {f"x{i}": array for i, array in arrays.items()}


def in_runtime(node, arrays, opset):
    """The results as float64, and their types. None if onnxruntime does not take the node."""
    results = [f"{name} as double" for name in node.output]
    casts = [
        helper.make_node("Cast", [name], [result], to=TensorProto.DOUBLE)
        for name, result in zip(node.output, results, strict=True)
    ]
    outputs = [*map(helper.make_empty_tensor_value_info, [*results, *node.output])]
    initializers = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph([node, *casts], "case", [], outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), OPTIONS)
        values = session.run(results, {})
    except Exception:  # Its errors share no base.
        return None
    names = [output.type[len("tensor(") : -1] for output in session.get_outputs()[len(results) :]]
    types = [helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name.upper())) for name in names]
    return values, types


def assert_same(constant, value, dtype, case):
    assert (as_run(constant).dtype, constant.shape) == (dtype, value.shape), case
    tolerance = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-7}.get(dtype.name, 0)
    for ours in (as_run(constant).astype(np.float64), constant.example.double().numpy()):
        np.testing.assert_allclose(ours, value, rtol=tolerance, atol=tolerance, err_msg=case)


PAIR = abs(weights(2, 3)), weights(3, 2).T
TOO_NEW_FOR_ONNXRUNTIME = {
    "Expm1": (PAIR[:1], torch.expm1),
    "Log1p": (PAIR[:1], torch.log1p),
    "LogCumSumExp": (PAIR[1:], lambda x: x.logcumsumexp(1)),
    "GeGLU": (PAIR, lambda a, b: torch.nn.functional.gelu(a) * b),
    "SwiGLU": (PAIR, lambda a, b: torch.nn.functional.silu(a) * b),
}


@pytest.mark.parametrize("kind", TOO_NEW_FOR_ONNXRUNTIME)
def test_folding_agrees_with_torch(kind):
    (operands, function), (opset,) = TOO_NEW_FOR_ONNXRUNTIME[kind], VERSIONS[kind]
    node, arrays = node_of(kind, operands, 1, {"axis": 1} if "Cum" in kind else {}, opset)
    (result,) = fold(node, {name: stored(x) for name, x in arrays.items()}, opset)
    expected = function(*map(torch.tensor, operands)).numpy()
    assert_same(result, expected, expected.dtype, kind)


def test_erfc_is_folded_although_the_standard_lacks_it(tmp_path):
    model = make_model(("n", 1), op("Erfc", scalar(0.5), out="c"), op("Add", "x", "c"))
    graph = load_onnx(save(tmp_path, model))
    torch.testing.assert_close(graph(torch.zeros(1, 1)), torch.tensor([[0.5]]).erfc())


@pytest.mark.parametrize("kind", sorted(FOLDED - TOO_NEW_FOR_ONNXRUNTIME.keys() - {"Erfc"}))
def test_folding_agrees_with_onnxruntime(kind):
    compared = 0
    for case, opset in product((case for case in CASES if case[0] == kind), VERSIONS[kind]):
        made = node_of(*case, opset)
        if expected := made and in_runtime(*made, opset):
            node, arrays = made
            results = fold(node, {name: stored(x) for name, x in arrays.items()}, opset)
            for result in zip(results, *expected, strict=True):
                assert_same(*result, f"opset {opset}: {case}")
            compared += 1
    assert compared


ROW = ("n", 10)
TEN = op("Shape", "x", out="n", start=1), op("Cast", "n", out="ten", to=TensorProto.FLOAT)
SEVEN = *TEN, op("Mul", "ten", scalar(0.7), out="c")  # 6.9999999 in float64
THREE = *TEN, op("Mul", "ten", scalar(0.3), out="c")  # 3.0000001
FIRST_K = op("Slice", "x", ints(0), "k", ints(1))
TIMES_K = op("Mul", "x", "k")
JUMPS = {
    "an index": (*SEVEN, op("Cast", "c", out="k", to=TensorProto.INT64), FIRST_K),
    "an index by CastLike": (*SEVEN, op("CastLike", "c", "n", out="k"), FIRST_K),
    "an index after a wider float": (
        *SEVEN,
        op("Cast", "c", out="wide", to=TensorProto.DOUBLE),
        op("Cast", "wide", out="k", to=TensorProto.INT64),
        FIRST_K,
    ),
    "an index in the type of an activation": (
        *TEN,
        op("Relu", "x", out="h"),
        op("CastLike", scalar(0.69999999, np.float64), "h", out="share"),
        op("Mul", "ten", "share", out="c"),
        op("Cast", "c", out="k", to=TensorProto.INT64),
        FIRST_K,
    ),
    "floor": (*SEVEN, op("Floor", "c", out="k"), TIMES_K),
    "ceiling": (*THREE, op("Ceil", "c", out="k"), TIMES_K),
    "round": (*TEN, op("Mul", "ten", scalar(0.35), out="c"), op("Round", "c", out="k"), TIMES_K),
    "remainder": (*SEVEN, op("Mod", "c", scalar(7), out="k", fmod=1), TIMES_K),
    "sign": (*SEVEN, op("Sub", "c", scalar(7), out="d"), op("Sign", "d", out="k"), TIMES_K),
    "threshold": (*THREE, op("ThresholdedRelu", "c", out="k", alpha=3.0), TIMES_K),
    "comparison": (*SEVEN, op("Less", "c", scalar(7), out="m"), op("Where", "m", scalar(0), "x")),
    "range": (
        *THREE,
        op("Squeeze", "c", out="end"),
        op("Range", scalar(0), "end", scalar(1), out="r"),
        op("Shape", "r", out="k"),
        FIRST_K,
    ),
    "exponent": (*THREE, op("Pow", "x", "c")),
    "power of a negative number": (*THREE, op("Pow", scalar(-2), "c", out="k"), TIMES_K),
    "domain": (*SEVEN, op("Sub", "c", scalar(7), out="d"), op("Sqrt", "d", out="k"), TIMES_K),
    "overflow": (
        op("Mul", scalar(1e30), scalar(1e30), out="huge"),
        op("Div", scalar(1e38), "huge", out="tiny"),
        op("Mul", "tiny", scalar(1e22), out="k"),
        TIMES_K,
    ),
    "dequantised weights": (
        op("DequantizeLinear", typed("INT8", *range(10)), scalar(0.1), out="k"),
        TIMES_K,
    ),
}


@pytest.mark.parametrize("name", JUMPS)
def test_what_jumps_is_computed_in_the_types_of_the_file(name, tmp_path):
    assert_matches_runtime(save(tmp_path, make_model(ROW, *JUMPS[name])))


@pytest.mark.parametrize(("name", "share"), [("FLOAT16", 0.9), ("BFLOAT16", 0.7)])
def test_half_precision_is_rounded_after_every_op(name, share, tmp_path):
    assert 10 * typed(name, share).item() < 10 * share
    nodes = op("Mul", typed(name, 10), typed(name, share), out="c"), *JUMPS["an index"][-2:]
    graph = load_onnx(save(tmp_path, make_model(ROW, *nodes)))
    assert graph.output_size == graph.original(torch.ones(1, 10)).numel() == 10 * share


def test_a_recurrence_may_have_its_batch_first():
    """onnxruntime does not take this layout."""
    x, w, r, h = weights(3, 2, 5), weights(2, 12, 5), weights(2, 12, 4), weights(2, 2, 4)

    def results(x, h, layout):
        named = {"hidden_size": 4, "direction": "bidirectional", "initial_h": h, "layout": layout}
        node, arrays = node_of("GRU", (x, w, r), 2, named, 14)
        return [y.example for y in fold(node, {n: stored(a) for n, a in arrays.items()}, 14)]

    y, last = results(x, h, 0)
    expected = [y.permute(2, 0, 1, 3), last.transpose(0, 1)]
    torch.testing.assert_close(results(x.swapaxes(0, 1), h.swapaxes(0, 1), 1), expected)


def test_a_recurrence_on_constants_may_give_only_its_last_state(tmp_path):
    kind, operands, _, attributes = op(
        "LSTM", weights(3, 1, 2), weights(1, 40, 2), weights(1, 40, 10), hidden_size=10
    )
    nodes = (kind, operands, ["", "h"], attributes), op("Squeeze", "h", out="k"), TIMES_K
    assert_matches_runtime(save(tmp_path, make_model(ROW, *nodes)))


CUBE = floats([[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("node", "total"),
    [
        (op("LogSoftmax", CUBE, out="c"), -7.76076),
        (op("Hardmax", CUBE, out="c"), 1),
        (op("Slice", floats(1, 2, 3), ints(-9), ints(-99), ints(0), ints(-1), out="c"), 1),
    ],
)
def test_graph_and_original_are_free_of_the_slips_of_onnx_reference(node, total, tmp_path):
    nodes = node, op("ReduceSum", "c", out="k", keepdims=0), TIMES_K
    graph = assert_matches_runtime(save(tmp_path, make_model(ROW, *nodes, opset=11)))
    assert graph(torch.ones(1, 10))[0, 0].item() == pytest.approx(total)


@pytest.mark.parametrize("name", ["FLOAT8E4M3FN", "FLOAT8E5M2", "BFLOAT16", "INT4", "UINT4"])
def test_weights_of_a_type_that_numpy_lacks(name, tmp_path):
    nodes = op("Cast", typed(name, 1, 2, 6), out="k", to=TensorProto.FLOAT), TIMES_K
    graph = load_onnx(save(tmp_path, make_model(("n", 3), *nodes, opset=21)))
    x = torch.ones(1, 3)
    assert graph(x).tolist() == graph.original(x).tolist() == [[1, 2, 6]]


def test_output_in_bfloat16(tmp_path):
    graph = load_onnx(save(tmp_path, make_model(ROW, op("Cast", "x", to=TensorProto.BFLOAT16))))
    x = torch.from_numpy(weights(2, 10))
    assert torch.equal(graph.original(x), x.bfloat16())


SERIES = weights(1, 1, 14)
REFUSED = {
    "SequenceConstruct node": op("SequenceConstruct", SERIES, out="k"),
    "SplitToSequence node": op("SplitToSequence", SERIES, out="k"),
    "Optional node": op("Optional", SERIES, out="k"),
    "RNN.*Affine": op(
        "RNN", *[weights(1, 1, 1)] * 3, out="k", hidden_size=1, activations=["Affine"]
    ),
    "GridSample.*beyond the border": op(
        "GridSample",
        weights(1, 1, 4, 4),
        floats([[[1.2, 0]]]),
        out="k",
        mode="cubic",
        padding_mode="border",
    ),
    "QLinearMatMul.*of a tie": op(
        "QLinearMatMul",
        *[typed("UINT8", [3]), scalar(0.5), scalar(0, np.uint8)] * 2,
        scalar(0.5),
        scalar(1, np.uint8),
        out="k",
    ),
    "strings": op("Cast", SERIES, out="k", to=TensorProto.STRING),
    "cast to int4": op("Cast", SERIES, out="k", to=TensorProto.INT4),
    "MaxPool.*Indices": op("MaxPool", SERIES, out="k i", kernel_shape=[2]),
    "training mode": op("BatchNormalization", SERIES, *[floats(1)] * 4, out="k", training_mode=1),
    "Resize.*of a tie": op("Resize", SERIES, "", "", ints(1, 1, 19), out="k"),
    "largest integer": op("Slice", SERIES, ints(3), ints(2**63 - 1), ints(2), ints(-1), out="k"),
}


@pytest.mark.parametrize("pattern", REFUSED)
def test_what_cannot_be_trusted_to_fold_is_refused_by_name(pattern, tmp_path):
    with pytest.raises(UnsupportedError, match=pattern):
        load_onnx(save(tmp_path, make_model(ROW, REFUSED[pattern], TIMES_K, opset=21)))
