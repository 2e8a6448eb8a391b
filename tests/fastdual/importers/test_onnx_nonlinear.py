"""The nonlinear ops against onnxruntime, and the layers that several nodes become together."""

from collections import Counter

import numpy as np
import pytest
import torch
from onnx import TensorProto

from fastdual.importers.onnx_file import load_onnx
from tests.onnx_models import assert_matches_runtime, ints, make_model, op, save, scalar, weights

ROW, SERIES, IMAGE = ("n", 4), ("n", 3, 4), ("n", 2, 5, 6)
TWO = {"x": SERIES, "z": SERIES}
POSITIVE = op("Exp", "x", out="p")
HIDE = np.array([[0, 1, 1, 0], [0, 0, 1, 1], [1, 0, 0, 0]], bool)
NO_KEY = HIDE | np.array([[0], [1], [0]], bool)
LOWEST = np.finfo(np.float32).min
HEADS = {"x": ("n", 4, 3, 2), "k": ("n", 2, 4, 2), "v": ("n", 2, 4, 3)}
GUARD = op("Softmax", "s", out="p"), op("IsNaN", "p", out="nan"), op("Where", "nan", scalar(0), "p")

# name: (opset, input shape, *nodes)
CASES = {
    **{kind: (13, ROW, op(kind, "x")) for kind in ("Abs", "Exp", "Sigmoid", "Tanh", "LeakyRelu")},
    **{kind: (20, ROW, op(kind, "x")) for kind in ("Gelu", "HardSigmoid", "HardSwish")},
    "gelu-tanh": (20, ROW, op("Gelu", "x", approximate="tanh")),
    "hard-sigmoid": (7, ROW, op("HardSigmoid", "x", alpha=0.9, beta=0.1)),
    "leaky-relu": (7, ROW, op("LeakyRelu", "x", alpha=-1.5)),
    "prelu": (9, IMAGE, op("PRelu", "x", weights(2, 1, 1))),
    "clip-7": (7, ROW, op("Clip", "x", min=-0.5, max=0.3)),
    "clip-7-below": (7, ROW, op("Clip", "x", min=-0.5)),
    "clip-above": (13, ROW, op("Clip", "x", "", scalar(0.3))),
    "clip-infinite": (13, ROW, op("Clip", "x", scalar(-np.inf), scalar(0.3))),
    "clip-crossed": (13, ROW, op("Clip", "x", scalar(0.5), scalar(-0.5))),
    "clip-nothing": (13, ROW, op("Clip", "x")),
    "clip-by-activation": (
        13,
        (1, 4),
        op("ReduceMean", "x", out="m", keepdims=0),
        op("Clip", "x", "m", scalar(1)),
    ),
    "max": (8, TWO, op("Max", weights(4), "x", "z")),
    "min": (13, TWO, op("Min", "z", weights(3, 1), "x")),
    "max-broadcasts-zeros": (13, ("n", 1, 4), op("Max", "x", 0 * weights(3, 1))),
    "reduce-max-13": (13, IMAGE, op("ReduceMax", "x", axes=[1, -1], keepdims=0)),
    "reduce-max-all": (13, (1, 2, 3), op("ReduceMax", "x")),
    "reduce-min-18": (18, IMAGE, op("ReduceMin", "x", ints(2))),
    "max-pool-7": (7, IMAGE, op("MaxPool", "x", kernel_shape=[2, 3], pads=[1, 0, 0, 2])),
    "max-pool-3d": (12, ("n", 1, 3, 4, 3), op("MaxPool", "x", kernel_shape=[2, 2, 2])),
    "global-max-pool": (7, IMAGE, op("GlobalMaxPool", "x")),
    "sqrt": (13, ROW, POSITIVE, op("Sqrt", "p")),
    "reciprocal": (13, ROW, POSITIVE, op("Reciprocal", "p")),
    "div": (13, ROW, POSITIVE, op("Div", "x", "p")),
    "div-a-constant": (13, ROW, POSITIVE, op("Div", weights(4), "p")),
    **{f"pow-{n}": (15, ROW, POSITIVE, op("Pow", "p", scalar(n))) for n in (2, 0.5, -0.5, -2)},
    "pow-broadcasts": (15, ("n", 1, 4), op("Pow", "x", ints([3], [3]))),
    "pow-of-a-constant": (15, ROW, op("Pow", weights(4) ** 2, "x")),
    "mul": (13, {"x": SERIES, "z": ("n", 1, 4)}, op("Mul", "x", "z")),
    "matmul": (13, {"x": IMAGE, "z": ("n", 1, 6, 2)}, op("MatMul", "x", "z")),
    "gemm": (13, (2, 4), op("Gemm", "x", "x", weights(4), transA=1, alpha=0.5)),
    "trilu": (14, SERIES, op("Trilu", "x", out="u"), op("Trilu", "u", ints(1)[0, ...], upper=0)),
    "softmax-9": (9, SERIES, op("Softmax", "x")),
    "softmax-11": (11, IMAGE, op("Softmax", "x", axis=-2)),
    "softmax-13": (13, SERIES, op("Softmax", "x")),
    "softmax-13-axis": (13, IMAGE, op("Softmax", "x", axis=1)),
    "softmax-of-a-constant": (
        11,
        SERIES,
        op("Softmax", weights(1, 3, 4), out="w"),
        op("Mul", "x", "w"),
    ),
    "mask-added": (13, SERIES, op("Add", "x", scalar(np.where(HIDE, -np.inf, 0)), out="s"), *GUARD),
    "mask-lowest": (13, SERIES, op("Add", "x", LOWEST * scalar(HIDE), out="s"), *GUARD),
    "mask-filled": (13, SERIES, op("Where", HIDE, scalar(-np.inf), "x", out="s"), *GUARD),
    "mask-whole-row": (13, SERIES, op("Where", NO_KEY, scalar(-np.inf), "x", out="s"), *GUARD),
    "mask-whole-row-lowest": (13, SERIES, op("Add", "x", LOWEST * scalar(NO_KEY), out="s"), *GUARD),
    "where": (16, TWO, op("Where", HIDE, "x", "z")),
    "where-constant": (16, SERIES, op("Where", HIDE, "x", weights(4))),
    "layer-norm": (17, SERIES, op("LayerNormalization", "x", weights(4), weights(4) + 1)),
    "layer-norm-axes": (
        17,
        IMAGE,
        op("LayerNormalization", "x", weights(5, 6), axis=2, epsilon=0.1),
    ),
    "rms-norm": (23, IMAGE, op("RMSNormalization", "x", weights(5, 6), axis=-2, epsilon=0.1)),
    "group-norm": (
        21,
        ("n", 4, 3),
        op("GroupNormalization", "x", weights(4), weights(4) + 1, num_groups=2),
    ),
    "instance-norm": (7, IMAGE, op("InstanceNormalization", "x", weights(2), weights(2) + 1)),
    "attention-grouped": (23, HEADS, op("Attention", "x", "k", "v", is_causal=1)),
    "attention-boolean": (23, HEADS, op("Attention", "x", "k", "v", ~HIDE, scale=0.3)),
    "attention-no-key": (23, HEADS, op("Attention", "x", "k", "v", ~NO_KEY)),
    "attention-both-masks": (23, HEADS, op("Attention", "x", "k", "v", ~HIDE, is_causal=1)),
    "attention-capped": (23, HEADS, op("Attention", "x", "k", "v", weights(3, 4), softcap=0.5)),
    "attention-3d": (23, TWO, op("Attention", "x", "z", "z", q_num_heads=2, kv_num_heads=2)),
    "attention-fixed-query": (
        23,
        (1, 3, 4),
        op("Attention", weights(1, 2, 4), "x", "x", q_num_heads=2, kv_num_heads=2),
    ),
    "einsum-scores": (12, TWO, op("Einsum", "x", "z", equation="bij, bkj -> bki")),
    "einsum-entrywise": (12, TWO, op("Einsum", "x", "z", equation="bij,bij->bj")),
    "einsum-outer": (12, TWO, op("Einsum", "x", "z", equation="bij,bkl->bli")),
    "einsum-implicit": (12, IMAGE, op("Einsum", "x", weights(3, 6), equation="...kj,ij")),
    "einsum-three": (12, TWO, op("Einsum", weights(4, 4), "x", "z", equation="jk,bij,blk->bil")),
    "einsum-diagonal": (12, ("n", 3, 2, 3), op("Einsum", "x", equation="biji->bji")),
    "einsum-broadcast": (
        12,
        {"x": IMAGE, "z": ("n", 1, 6, 2)},
        op("Einsum", "x", "z", equation="...ij,...jk->...ik"),
    ),
}

REAL, COMPLEX = ("n", 5, 4, 1), ("n", 5, 4, 2)
SECOND, THREE, SIX, SEVEN = (scalar(n, np.int64) for n in (2, 3, 6, 7))
CASES |= {
    "dft-17": (17, REAL, op("DFT", "x")),
    "dft-20": (20, REAL, op("DFT", "x")),
    "dft-inverse": (17, REAL, op("DFT", "x", inverse=1)),
    "dft-longer": (20, REAL, op("DFT", "x", SEVEN, SECOND)),
    "dft-onesided": (17, REAL, op("DFT", "x", onesided=1)),
    "dft-complex": (17, COMPLEX, op("DFT", "x", axis=-2)),
    "dft-complex-inverse": (17, COMPLEX, op("DFT", "x", SIX, inverse=1)),
    "dft-complex-shorter": (17, COMPLEX, op("DFT", "x", THREE)),
    "dft-twice": (17, REAL, op("DFT", "x", out="f"), op("DFT", "f")),
    "dft-both-ways": (17, REAL, op("DFT", "x", out="f"), op("DFT", "f", axis=2, inverse=1)),
    "dft-after-onesided": (17, REAL, op("DFT", "x", out="f", onesided=1), op("DFT", "f", axis=2)),
    "dft-to-real-even": (20, COMPLEX, op("DFT", "x", inverse=1, onesided=1)),
    "dft-to-real-odd": (20, COMPLEX, op("DFT", "x", SEVEN, inverse=1, onesided=1)),
}


def erf_gelu(root=2**0.5):
    return (
        op("Div", "x", scalar(root), out="u"),
        op("Erf", "u", out="e"),
        op("Add", "e", scalar(1), out="gate"),
    )


def tanh_gelu(*cube, weight=0.044715):
    return (
        *cube,
        op("Mul", scalar(weight), "cube", out="term"),
        op("Add", "x", "term", out="total"),
        op("Mul", scalar((2 / np.pi) ** 0.5), "total", out="u"),
        op("Tanh", "u", out="t"),
        op("Add", scalar(1), "t", out="gate"),
    )


def root_mean_square(d, axis=-1):
    return (
        op("Pow", d, scalar(2), out="squares"),
        op("ReduceMean", "squares", out="variance", axes=[axis]),
        op("Add", "variance", scalar(0.01), out="shifted"),
        op("Sqrt", "shifted", out="root"),
    )


def centred(axis):
    return op("ReduceMean", "x", out="mean", axes=[axis]), op("Sub", "x", "mean", out="d")


def fft2(imaginary, part, **attributes):
    return (
        op("Unsqueeze", "x", ints(-1), out="r"),
        op("Concat", "r", np.full((1, 3, 4, 1), imaginary, np.float32), out="z", axis=-1),
        op("DFT", "z", out="f", axis=2, **attributes),
        op("Div", "f", scalar([2]), out="scaled"),
        op("DFT", "scaled", out="g", axis=1, **attributes),
        op("Gather", "g", scalar(part, np.int64), axis=3),
    )


HALF_LAST = op("Mul", "x", "gate", out="twice"), op("Mul", "twice", scalar(0.5))
HALF_GATE = op("Mul", scalar(0.5), "gate", out="half"), op("Mul", "x", "half")
HALF_X = op("Div", "x", scalar(2), out="half"), op("Mul", "gate", "half")
CUBE = op("Pow", "x", scalar(3), out="cube")
CUBE_BY_HAND = op("Mul", "x", "x", out="square"), op("Mul", "x", "square", out="cube")
NORM = {"square": 1, "sum": 1, "scale_shift": 1, "rsqrt": 1, "normalise": 1}

# name: (the layers that must come out, *nodes)
FUSED = {
    "gelu-half-last": ({"gelu": 1}, *erf_gelu(), *HALF_LAST),
    "gelu-half-gate": ({"gelu": 1}, *erf_gelu(), *HALF_GATE),
    "gelu-half-x": ({"gelu": 1}, *erf_gelu(), *HALF_X),
    "gelu-doubled": ({"gelu": 1, "scale_shift": 1}, *erf_gelu(), op("Mul", "x", "gate")),
    "gelu-tanh": ({"gelu": 1}, *tanh_gelu(CUBE), *HALF_GATE),
    "gelu-tanh-by-hand": ({"gelu": 1}, *tanh_gelu(*CUBE_BY_HAND), *HALF_LAST),
    "layer-norm": (
        NORM | {"centre": 1},
        *centred(-1),
        *root_mean_square("d"),
        op("Div", "d", "root"),
    ),
    "rms-norm": (
        NORM,
        *root_mean_square("x"),
        op("Reciprocal", "root", out="inverse"),
        op("Mul", "inverse", "x"),
    ),
    "rsqrt": (
        {"exp": 1, "rsqrt": 1},
        POSITIVE,
        op("Sqrt", "p", out="r"),
        op("Div", scalar(1), "r"),
    ),
    "relu-as-clip": ({"relu": 1}, op("Clip", "x", scalar(0))),
    "relu-as-max": ({"relu": 1}, op("Max", scalar(0), "x")),
    "fft2-real": ({"fourier": 1}, *fft2(0, 0)),
    "fft2-imaginary": ({"fourier": 1}, *fft2(0, -1)),
    "ifft2-imaginary": ({"fourier": 1}, *fft2(0, 1, inverse=1)),
}
# Each is one step away from a pattern, and must keep its own meaning.
NEAR_MISSES = {
    "gelu-other-weight": (*tanh_gelu(CUBE, weight=0.05), *HALF_LAST),
    "gelu-of-a-square": (*tanh_gelu(op("Mul", "x", "x", out="cube")), *HALF_LAST),
    "gelu-gates-another": (*tanh_gelu(CUBE), op("Mul", "cube", "gate")),
    "centred-on-another-axis": (*centred(1), *root_mean_square("d"), op("Div", "d", "root")),
    "normalised-on-another-axis": (*centred(1), *root_mean_square("d", 1), op("Div", "d", "root")),
    "divides-another": (*centred(-1), *root_mean_square("d"), op("Div", "x", "root")),
    "multiplies-by-the-root": (*root_mean_square("x"), op("Mul", "x", "root")),
    "fft2-of-a-complex-signal": fft2(1, 0),
}
CASES |= {name: (17, (1, 3, 4), *nodes) for name, nodes in NEAR_MISSES.items()}


@pytest.mark.parametrize("name", CASES)
def test_op_agrees_with_onnxruntime(name, tmp_path):
    opset, shape, *nodes = CASES[name]
    assert_matches_runtime(save(tmp_path, make_model(shape, *nodes, opset=opset)))


@pytest.mark.parametrize("name", FUSED)
def test_nodes_become_the_layer_that_they_spell(name, tmp_path):
    layers, *nodes = FUSED[name]
    graph = assert_matches_runtime(save(tmp_path, make_model((1, 3, 4), *nodes)))
    assert Counter(node.op for node in graph.nodes.values()) == {"input": 1, **layers}


@pytest.mark.parametrize("name", ["mask-added", "mask-lowest", "mask-filled"])
def test_mask_deletes_keys(name, tmp_path):
    opset, shape, *nodes = CASES[name]
    graph = load_onnx(save(tmp_path, make_model(shape, *nodes, opset=opset)))
    output = graph.nodes[graph.output]
    assert output.op == "softmax"
    assert output.weights["keep"].example.tolist() == (~HIDE).tolist()


@pytest.mark.parametrize("kind", ["Gelu", "LayerNormalization", "RMSNormalization"])
def test_original_keeps_the_digits_of_a_float64_file(kind, tmp_path):
    node = op(kind, "x") if kind == "Gelu" else op(kind, "x", np.ones(4), epsilon=0.125)
    graph = load_onnx(save(tmp_path, make_model(ROW, node, opset=23, dtype=TensorProto.DOUBLE)))
    x = torch.from_numpy(weights(3, 4)).double() / 3
    torch.testing.assert_close(graph.original(x), graph(x), atol=1e-13, rtol=0)
