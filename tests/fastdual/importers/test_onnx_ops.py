"""Every affine ONNX op against onnxruntime."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from fastdual.importers.onnx import ops_entrywise
from fastdual.importers.onnx.ops import LOWERINGS
from fastdual.importers.onnx_file import load_onnx
from tests.fastdual.importers import test_onnx_nonlinear as nonlinear
from tests.fastdual.importers.test_onnx_linear_ops import OPS, OTHER_OPS
from tests.onnx_models import assert_matches_runtime, ints, make_model, op, save, scalar, weights

ROW, SERIES, IMAGE = ("n", 4), ("n", 2, 7), ("n", 2, 5, 6)
END = np.iinfo(np.int64).max
STATISTICS = (weights(2), weights(2) + 1, weights(2) - 1, weights(2) ** 2)
RELU = op("Relu", "x", out="r")


def branch(kind):
    result = helper.make_tensor_value_info(kind, TensorProto.FLOAT, None)
    return helper.make_graph([helper.make_node(kind, ["x"], [kind])], kind, [], [result])


# name: (opset, input shape, *nodes)
CASES = {
    "gemm": (7, ROW, op("Gemm", "x", weights(3, 4), weights(3), transB=1)),
    "gemm-scaled": (9, ROW, op("Gemm", "x", weights(4, 3), weights(1, 3), alpha=0.3, beta=-2.0)),
    "gemm-no-bias": (11, ROW, op("Gemm", "x", weights(4, 3))),
    "gemm-scalar-bias": (13, ROW, op("Gemm", "x", weights(4, 3), scalar(2))),
    "gemm-trans-a": (13, (4, 2), op("Gemm", "x", weights(4, 3), weights(2, 1), transA=1)),
    "gemm-left": (13, (2, 4), op("Gemm", weights(4, 3), "x", transA=1, transB=1, alpha=2.0)),
    "gemm-residual": (13, ROW, op("Gemm", "x", weights(4, 4), "x", beta=0.5)),
    "gemm-only-c": (13, (1, 4), op("Gemm", weights(1, 2), weights(2, 4), "x", alpha=2.0)),
    "matmul": (7, SERIES, op("MatMul", "x", weights(7, 3))),
    "matmul-left": (13, SERIES, op("MatMul", weights(3, 2), "x")),
    "matmul-vector": (13, SERIES, op("MatMul", "x", weights(7))),
    "matmul-stack": (13, IMAGE, op("MatMul", "x", weights(2, 6, 3))),
    "matmul-no-batch": (13, (4,), op("MatMul", weights(3, 4), "x")),
    "matmul-column": (13, (4, 1), op("MatMul", weights(3, 4), "x")),
    "batch-norm-7": (7, IMAGE, op("BatchNormalization", "x", *STATISTICS, epsilon=0.1)),
    "batch-norm-9": (9, SERIES, op("BatchNormalization", "x", *STATISTICS, momentum=0.9)),
    "batch-norm-15": (15, ("n", 2), op("BatchNormalization", "x", *STATISTICS)),
    "conv-7": (7, IMAGE, op("Conv", "x", weights(3, 2, 2, 3), weights(3), auto_pad="VALID")),
    "conv-3d": (17, ("n", 1, 3, 3, 3), op("Conv", "x", weights(2, 1, 2, 2, 2))),
    "conv-transpose-7": (7, IMAGE, op("ConvTranspose", "x", weights(2, 3, 2, 3), weights(3))),
    "average-pool-7": (7, IMAGE, op("AveragePool", "x", kernel_shape=[2, 3], pads=[1, 0, 0, 2])),
    "global-average-pool": (7, IMAGE, op("GlobalAveragePool", "x")),
    "add": (7, IMAGE, op("Add", weights(2, 1, 1), "x")),
    "add-broadcast": (13, ("n", 1, 4), op("Add", "x", weights(3, 1))),
    "sub": (7, ROW, RELU, op("Sub", "r", "x", out="d"), op("Sub", weights(4), "d")),
    "mul": (7, IMAGE, op("Mul", "x", weights(1, 2, 1, 6))),
    "div": (7, ROW, op("Div", "x", weights(4))),
    "neg": (7, ROW, op("Neg", "x")),
    "sum": (8, ROW, RELU, op("Sum", weights(4), weights(1), "x", "r")),
    "mean": (8, ROW, RELU, op("Mean", "x", weights(4), "r")),
    "sum-of-one": (13, ROW, op("Sum", "x")),
    "concat": (11, IMAGE, RELU, op("Concat", "x", "r", "x", axis=-2)),
    "concat-constant": (7, (1, 4), op("Concat", weights(1, 2), "x", axis=1)),
    "split-7": (7, ROW, op("Split", "x", out="a y", axis=1, split=[1, 3])),
    "split-equal": (11, ROW, op("Split", "x", out="a b", axis=-1), op("Sub", "a", "b")),
    "split-13": (13, SERIES, op("Split", "x", ints(2, 4, 1), out="a y b", axis=2)),
    "split-18": (18, SERIES, op("Split", "x", out="a b y", axis=2, num_outputs=3)),
    "reshape": (7, IMAGE, op("Reshape", "x", ints(0, -1, 0))),
    "reshape-to-one-row": (14, IMAGE, op("Reshape", "x", ints(1, -1), allowzero=1)),
    "flatten": (7, IMAGE, op("Flatten", "x")),
    "flatten-negative": (11, (1, 2, 5, 6), op("Flatten", "x", axis=-1)),
    "flatten-0": (11, (2, 3), op("Flatten", "x", axis=0)),
    "squeeze-11": (11, ("n", 1, 4, 1), op("Squeeze", "x", axes=[-1, 1])),
    "squeeze-13": (13, ("n", 1, 4, 1), op("Squeeze", "x", ints(3))),
    "squeeze-all": (13, (1, 1, 4, 1), op("Squeeze", "x")),
    "unsqueeze-11": (11, ROW, op("Unsqueeze", "x", axes=[3, 1])),
    "unsqueeze-13": (13, ROW, op("Unsqueeze", "x", ints(-1, 1))),
    "unsqueeze-constant": (
        11,
        ("n", 1, 4, 4),
        op("Unsqueeze", weights(4), out="w", axes=[-1, -3]),
        op("Add", "x", "w"),
    ),
    "transpose": (7, IMAGE, op("Transpose", "x", perm=[0, 2, 3, 1])),
    "transpose-reversed": (7, (2, 3, 4), op("Transpose", "x")),
    "slice-9": (9, IMAGE, op("Slice", "x", starts=[1, -4], ends=[END, -1], axes=[1, 3])),
    "slice-10": (10, ROW, op("Slice", "x", ints(0, 1), ints(END, 3))),
    "slice-steps": (
        13,
        IMAGE,
        op("Slice", "x", ints(-1, 1), ints(-END, 9), ints(2, -1), ints(-2, 3)),
    ),
    "gather": (7, IMAGE, op("Gather", "x", ints([0, 4], [4, 2]), axis=2)),
    "gather-scalar": (13, IMAGE, op("Gather", "x", scalar(-1, np.int32), axis=-1)),
    "gather-nd": (13, (1, 3, 4), op("GatherND", "x", ints([0, 2], [0, -3]))),
    "expand": (8, ("n", 1, 4), op("Expand", "x", ints(3, 1))),
    "tile": (7, SERIES, op("Tile", "x", ints(1, 2, 3))),
    "pad-7": (7, SERIES, op("Pad", "x", pads=[0, 1, 2, 0, 0, 1], value=1.5)),
    "pad-11": (11, SERIES, op("Pad", "x", ints(0, 1, -2, 0, 0, 1), scalar(-3))),
    "pad-axes": (18, IMAGE, op("Pad", "x", ints(1, 2, 0, 1), "", ints(-1, 1))),
    **{
        f"pad-{mode}": (19, IMAGE, op("Pad", "x", ints(0, 0, 2, 1, 0, 0, 1, 3), mode=mode))
        for mode in ("edge", "reflect", "wrap")
    },
    "pad-and-crop": (19, SERIES, op("Pad", "x", ints(0, 0, -2, 0, 0, 3), mode="reflect")),
    "reduce-sum-11": (11, IMAGE, op("ReduceSum", "x", axes=[1, -1], keepdims=0)),
    "reduce-sum-13": (13, IMAGE, op("ReduceSum", "x", ints(2))),
    "reduce-sum-all": (13, (1, 2, 3), op("ReduceSum", "x", keepdims=0)),
    "reduce-sum-none": (13, ROW, op("ReduceSum", "x", noop_with_empty_axes=1)),
    "reduce-mean-7": (7, IMAGE, op("ReduceMean", "x", axes=[2, 3])),
    "reduce-mean-18": (18, IMAGE, op("ReduceMean", "x", ints(-1), keepdims=0)),
    "identity": (7, ROW, op("Identity", "x")),
    "dropout-7": (7, ROW, op("Dropout", "x", out="y mask", ratio=0.5)),
    "dropout-13": (13, ROW, op("Dropout", "x", scalar(0.5), scalar(False, bool))),
    "casts": (15, ROW, op("Cast", "x", out="d", to=TensorProto.DOUBLE), op("CastLike", "d", "x")),
    "cast-a-constant": (15, ROW, op("CastLike", ints(2), "x", out="c"), op("Mul", "x", "c")),
    "shape-chain": (
        13,
        IMAGE,
        op("Shape", "x", out="shape"),
        op("Gather", "shape", scalar(0, np.int64), out="n"),
        op("Unsqueeze", "n", ints(0), out="ns"),
        op("Constant", out="rest", value_ints=[-1, 3]),
        op("Concat", "ns", "rest", out="target", axis=0),
        op("Reshape", "x", "target"),
    ),
    "shape-part": (15, IMAGE, op("Shape", "x", out="s", end=-2), op("ConstantOfShape", "s")),
    "size": (
        13,
        (1, 4),
        op("Size", "x", out="size"),
        op("Cast", "size", out="count", to=TensorProto.FLOAT),
        op("Div", "x", "count"),
    ),
    "computed-weights": (
        13,
        ROW,
        op("Constant", out="w", value=numpy_helper.from_array(weights(3, 4))),
        op("Tanh", "w", out="t"),
        op("Transpose", "t", out="wt"),
        op("MatMul", "x", "wt"),
    ),
    "if": (
        13,
        ROW,
        op("If", scalar(False, bool), then_branch=branch("Neg"), else_branch=branch("Relu")),
    ),
    "two-inputs": (13, {"x": ROW, "z": ("n", 1)}, RELU, op("Sub", "r", "z")),
    "input-without-batch": (13, {"x": ROW, "z": (4,)}, op("Add", "x", "z")),
}


@pytest.mark.parametrize("name", CASES)
def test_op_agrees_with_onnxruntime(name, tmp_path):
    opset, shape, *nodes = CASES[name]
    assert_matches_runtime(save(tmp_path, make_model(shape, *nodes, opset=opset)))


def test_every_lowering_has_a_case():
    cases = [nodes for _, _, *nodes in (*CASES.values(), *nonlinear.CASES.values())]
    cases += [nodes for _, *nodes in nonlinear.FUSED.values()]
    elsewhere = {*OPS, *OTHER_OPS, *ops_entrywise.LOWERINGS}  # These have files of their own.
    assert set(LOWERINGS) - elsewhere <= {node[0] for nodes in cases for node in nodes}


@st.composite
def windows(draw):
    """The lengths of an input, and the attributes that convolution and pooling share."""
    rank = draw(st.integers(1, 2))

    def each(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel = each(1, 3)
    attributes = {"kernel_shape": kernel, "strides": each(1, 3)}
    auto_pad = draw(st.sampled_from([None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if auto_pad:
        strides = np.minimum(attributes["strides"], np.add(kernel, 1)).tolist()
        attributes |= {"auto_pad": auto_pad, "strides": strides}
    else:
        attributes["pads"] = [draw(st.integers(0, size - 1)) for size in kernel * 2]
        attributes["dilations"] = each(1, 2)
    return each(5, 8), attributes


@given(windows(), st.integers(1, 2))
def test_convolution_geometry(tmp_path_factory, window, group):
    lengths, attributes = window
    kernel = weights(6, 4 // group, *attributes["kernel_shape"])
    model = make_model(
        ("n", 4, *lengths), op("Conv", "x", kernel, weights(6), group=group, **attributes)
    )
    assert_matches_runtime(save(tmp_path_factory.mktemp("conv"), model))


@given(windows(), st.integers(1, 2), st.data())
def test_transposed_convolution_geometry(tmp_path_factory, window, group, choices):
    lengths, attributes = window
    strides, sizes = attributes["strides"], attributes["kernel_shape"]
    attributes["output_padding"] = [choices.draw(st.integers(0, step - 1)) for step in strides]
    if choices.draw(st.booleans()):
        attributes.pop("pads", None)
        attributes["output_shape"] = [
            (length - 1) * step + size + choices.draw(st.integers(-3, step - 1))
            for length, step, size in zip(lengths, strides, sizes, strict=True)
        ]
    node = op(
        "ConvTranspose", "x", weights(4, 3, *sizes), weights(3 * group), group=group, **attributes
    )
    model = make_model(("n", 4, *lengths), node)
    assert_matches_runtime(save(tmp_path_factory.mktemp("transposed"), model))


@given(windows(), st.integers(0, 1), st.integers(0, 1))
def test_pooling_geometry(tmp_path_factory, window, ceil_mode, count_padding):
    lengths, attributes = window
    node = op(
        "AveragePool", "x", ceil_mode=ceil_mode, count_include_pad=count_padding, **attributes
    )
    model = make_model(("n", 2, *lengths), node, opset=19)
    assert_matches_runtime(save(tmp_path_factory.mktemp("pool"), model))


@given(windows(), st.integers(0, 1))
def test_max_pooling_geometry(tmp_path_factory, window, ceil_mode):
    lengths, attributes = window
    if attributes.get("auto_pad", "").startswith("SAME"):
        # onnxruntime's MaxPool fails where the last window ends before the input does.
        tails = (np.array(lengths) - 1) % attributes["strides"]
        assume((tails < attributes["kernel_shape"]).all())
    node = op("MaxPool", "x", ceil_mode=ceil_mode, **attributes)
    model = make_model(("n", 2, *lengths), node, opset=19)
    assert_matches_runtime(save(tmp_path_factory.mktemp("max"), model))


def test_computed_weights_are_not_rounded_to_float32(tmp_path):
    model = make_model(ROW, op("Div", scalar(1), scalar(3), out="third"), op("Mul", "x", "third"))
    graph = load_onnx(save(tmp_path, model))
    assert graph(torch.ones(1, 4, dtype=torch.float64))[0, 0].item() == 1 / 3


@pytest.mark.parametrize(
    ("element", "dtype"),
    [(TensorProto.FLOAT16, torch.float16), (TensorProto.DOUBLE, torch.float64)],
)
def test_original_answers_in_the_dtype_of_the_file(element, dtype, tmp_path):
    weight = weights(4, 3).astype(helper.tensor_dtype_to_np_dtype(element))
    graph = load_onnx(save(tmp_path, make_model(ROW, op("MatMul", "x", weight), dtype=element)))
    x = torch.eye(4)
    torch.testing.assert_close(graph.original(x), graph(x).to(dtype))
