"""Resampling, scatters, reductions and recurrences from ONNX, against onnxruntime."""

import runpy
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case import node as shipped

import fastdual
from fastdual.importers.onnx import to_whole_graph
from tests.fastdual.importers.onnx_folding_cases import CASES, floats
from tests.fastdual.importers.test_onnx_folding import VERSIONS, in_runtime, node_of
from tests.onnx_models import assert_matches_runtime, ints, make_model, op, save, scalar, weights
from tests.sweep import SWEEP, some

# The cases that test these ops on constants serve for their lowerings too.
OPS = """
    Col2Im Compress CumProd CumSum DeformConv GatherElements GatherND GlobalLpPool GridSample GRU
    LogSoftmax LpNormalization LpPool LRN LSTM MaxUnpool ReduceLogSumExp ReduceProd Resize
    ReverseSequence RNN RoiAlign ScatterElements ScatterND STFT TensorScatter Upsample
    """.split()  # noqa: SIM905
# The floating-point operands that may depend on the input, where that is not only the first.
FREE = {"LSTM": (0, 5, 6), "GRU": (0, 5), "ScatterElements": (0, 2), "ScatterND": (0, 2)}
# Only these have them: onnx's own cases, and the tests below.
OTHER_OPS = ("LogCumSumExp", "Scatter", "TopK")


def with_free(name, node, arrays, opset):
    free = helper.make_tensor_value_info(name, TensorProto.FLOAT, arrays[name].shape)
    constants = [numpy_helper.from_array(x, key) for key, x in arrays.items() if key != name]
    outputs = [*map(helper.make_empty_tensor_value_info, node.output)]
    graph = helper.make_graph([node], "case", [free], outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


@pytest.mark.parametrize("kind", OPS)
def test_lowering_agrees_with_onnxruntime(kind):
    cases = [case for case in CASES if case[0] == kind and case[3].get("mode") != "max"]
    opsets, compared = sorted(VERSIONS[kind]), 0
    for case in some(cases, 1 + len(cases) // 5):
        for opset in reversed(opsets):
            node, arrays = node_of(*case, opset) or (None, {})
            x = arrays.get("x0", np.zeros(0))
            if x.dtype != np.float32 or not (x.size and x.ndim and np.isfinite(x).all()):
                continue
            if not (expected := in_runtime(node, arrays, opset)):
                continue
            for name in arrays.keys() & {f"x{i}" for i in FREE.get(kind, [0])}:
                graph = to_whole_graph(with_free(name, node, arrays, opset))
                y = graph(torch.tensor(arrays[name]).reshape(1, *graph.input_shapes[0])).flatten()
                wanted = np.concatenate([z.ravel() for z in expected[0]])
                np.testing.assert_allclose(y, wanted, 1e-4, 1e-5, err_msg=f"{opset}: {node}")
                compared += 1
            if not SWEEP:
                break
    assert compared


def test_upsampling_a_unit_box_and_summing_gives_0_to_16(tmp_path):
    for mode in ("nearest", "linear"):
        resize = op("Resize", "x", "", floats(1, 1, 2, 2), out="r", mode=mode)
        model = make_model(("n", 1, 2, 2), resize, op("ReduceSum", "r", ints(2, 3)))
        box = fastdual.Box(torch.zeros(1, 1, 2, 2), torch.ones(1, 1, 2, 2))
        bounds = fastdual.bound(assert_matches_runtime(save(tmp_path, model)), box)
        assert (bounds.lower.item(), bounds.upper.item()) == (0, 16)


def test_a_fixed_batch_splits_through_a_resize_and_a_recurrence(tmp_path):
    first = weights(2, 1, 3).repeat(2, 1)
    gru = weights(2, 9, 5), weights(2, 9, 3), weights(2, 18), "", first
    nodes = (
        op("Resize", "x", "", "", ints(2, 3, 5), out="r", mode="linear"),
        op("Transpose", "r", out="t", perm=[1, 0, 2]),
        op("GRU", "t", *gru, out="all last", hidden_size=3, direction="bidirectional"),
        op("Transpose", "last", perm=[1, 0, 2]),
    )
    graph = fastdual.load_onnx(save(tmp_path, make_model((2, 3, 4), *nodes)))
    x = torch.from_numpy(weights(4, 3, 4))
    torch.testing.assert_close(graph(x), graph.original(x))


def test_top_k_gives_its_values_and_refuses_its_indices(tmp_path):
    top = op("TopK", "x", ints(3), out="y i")
    assert_matches_runtime(save(tmp_path, make_model(("n", 2, 7), top)))
    model = make_model(("n", 7), top, op("Gather", weights(7), "i", out="z"), outputs=["z"])
    with pytest.raises(fastdual.UnsupportedError, match="the indices of TopK"):
        fastdual.load_onnx(save(tmp_path, model))


def body(inputs, outputs, *ops):
    graph = make_model({}, *ops, outputs=[]).graph
    for values, types in ((graph.input, inputs), (graph.output, outputs)):
        for name, dtype in types.items():
            shape = None if dtype == TensorProto.FLOAT else []
            values.append(helper.make_tensor_value_info(name, dtype, shape))
    return graph


def test_loops_are_unrolled_unless_their_end_depends_on_the_input(tmp_path):
    real, truth = TensorProto.FLOAT, TensorProto.BOOL
    step = op("Mul", "h", "x", out="p"), op("Add", "p", "entry", out="new"), op("Neg", "p", out="z")
    scanned = body({"h": real, "entry": real}, {"new": real, "z": real}, *step)
    scan = op("Scan", "x", weights(3, 1, 2), out="last all", body=scanned, num_scan_inputs=1)
    total = op("Add", "all", "last", out="both"), op("Transpose", "both", perm=[1, 0, 2])
    assert_matches_runtime(save(tmp_path, make_model((1, 2), scan, *total)))

    def looped(*condition):
        inputs = {"i": TensorProto.INT64, "going": truth, "h": real}
        outputs = {"goes": truth, "new": real, "z": real}
        turn = body(inputs, outputs, op("Cast", "i", out="entry", to=real), *step, *condition)
        loop = op("Loop", scalar(9, np.int64), np.array(True), "x", out="last all", body=turn)
        return save(tmp_path, make_model((1, 2), loop, *total))

    assert_matches_runtime(looped(op("Less", "i", scalar(2, np.int64), out="goes")))
    moving = op("ReduceSum", "p", out="s", keepdims=0), op("Less", "s", scalar(2), out="goes")
    with pytest.raises(fastdual.UnsupportedError, match="end depends on the input"):
        fastdual.load_onnx(looped(*moving))


def test_the_cases_that_ship_with_onnx_are_right_or_refused(tmp_path):
    script = runpy.run_path(Path(__file__).parents[3] / "benchmarks" / "onnx_cases.py")
    for name in ("cumsum", "logcumsumexp", "lrn", "scatter", "scatternd", "layernormalization"):
        with suppress(ModuleNotFoundError):  # in an older onnx
            import_module(f"{shipped.__name__}.{name}")
    # Importing a module makes its cases, and making them all takes seconds.
    cases = script["cases"]() if SWEEP else shipped._NodeTestCases[::6]
    outcomes = [(case.name, *script["outcome"](case, tmp_path / "case.onnx")) for case in cases]
    assert not [outcome for outcome in outcomes if outcome[1] in script["FAULTS"]]
    assert sum(kind.startswith("right") for _, kind, _ in outcomes) > 0.4 * len(cases)
