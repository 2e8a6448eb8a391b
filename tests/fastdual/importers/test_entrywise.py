"""Curves, jumps and comparisons from torch and from ONNX: the graph computes what they do."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import nn, special
from torch.testing import assert_close

from crosscheck.bridge.import_check import compare
from crosscheck.testing.arguments import layer_class
from fastdual import Ball, Box, UnsupportedError, bound, load_onnx, register, trace
from fastdual.importers.torch import sequential
from fastdual.layers import BUILT_IN, LAYERS, Smooth, unregister
from tests.fastdual.importers.module_cases import Function, side_by_side
from tests.onnx_models import assert_matches_runtime, make_model, op, save, scalar, weights
from tests.sweep import SWEEP

X = 2 * torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
STOCK = [
    *(nn.ELU(0.7), nn.SELU(), nn.CELU(0.4), nn.CELU(-2.0), nn.SiLU(), nn.Mish(), nn.Hardswish()),
    *(nn.Softplus(), nn.Softplus(-2, 1), nn.LogSigmoid(), nn.Softshrink(0.3)),
]
OTHERS = [nn.Softsign(), nn.Tanhshrink(), nn.Hardshrink(0.3), nn.Threshold(0.1, -2), nn.RReLU()]
ANYWHERE = [
    *(torch.sin, torch.cos, torch.atan, torch.sinh, torch.cosh, torch.asinh, torch.arctan),
    *(torch.erf, torch.erfc, special.ndtr, special.expit, torch.expm1, torch.exp2),
    *(torch.sign, torch.sgn, torch.floor, torch.ceil, torch.round, torch.trunc, torch.fix),
    torch.frac,
]
IN_UNIT_RANGE = [
    *(torch.log, torch.log2, torch.log10, torch.log1p, torch.logit, torch.tan),
    *(torch.asin, torch.acos, torch.atanh),
]
FORMULAS = [
    lambda m, x: x**5 + 3**x + x**m.whole + x.sigmoid() ** x + (x.abs() + 1) ** -1.7,
    lambda m, x: (1.5 + x.square()).acosh() + x.logit(0.2) + F.elu_(x + 1),
    lambda m, x: x.round(decimals=1) + x // 0.7 + x % 0.7 + x.fmod(0.7),
    lambda m, x: x.relu().heaviside(m.whole) + x.div(0.3, rounding_mode="trunc"),
    lambda m, x: (x > 0.5).float() + 2 * (x <= x.flip(1)).to(x.dtype) + x * (x.relu() == 0),
    lambda m, x: torch.where((x >= -1) & ~(x > 1), x, x.exp()) + torch.where(x < 0, -1.0, 1.0),
    lambda m, x: x.masked_fill((x < -1) | ((x > 0) ^ (x.relu() != 0)), 3.0),
    lambda m, x: torch.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 15),
    lambda m, x: torch.fake_quantize_per_channel_affine(x, m.whole.abs() / 8, m.zero, 1, -8, 7),
]


def assert_same_and_enclosed(module):
    graph = trace(module.eval(), X)
    assert_close(graph(X), module(X), rtol=1e-5, atol=1e-5)
    bounds, y = bound(graph, Ball(X[:4], 0.05), outward=True), module(X[:4] + 0.04).flatten(1)
    assert ((bounds.lower <= y) & (y <= bounds.upper)).all()
    assert (bounds.upper - bounds.lower).isfinite().all()


@pytest.mark.parametrize("layer", STOCK, ids=repr)
def test_stock_activations_are_read_directly(layer):
    assert sequential.is_plain(nn.Sequential(layer))
    assert_same_and_enclosed(nn.Sequential(layer))


def test_torch_functions():
    layers = nn.ModuleList([*STOCK, *OTHERS])
    functions = [
        *(lambda m, x, i=i: m.layers[i](x) for i in range(len(layers))),
        *(lambda m, x, f=f: f(x) for f in ANYWHERE),
        *(lambda m, x, f=f: f(0.1 + 0.8 * x.sigmoid()) for f in IN_UNIT_RANGE),
        *FORMULAS,
    ]
    whole, zero = torch.tensor([1.0, 2, 3, 4]), torch.tensor([0, 1, -2, 3], dtype=torch.int32)
    assert_same_and_enclosed(side_by_side(functions, layers=layers, whole=whole, zero=zero))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: ((x > 0) + (x > 1)).float(),  # torch takes this sum for an "or".
        lambda m, x: F.scaled_dot_product_attention(*[x[..., None]] * 3, (x > 0)[:, None]),
        lambda m, x: x.masked_fill(x > 0, -torch.inf).exp(),
        lambda m, x: F.rrelu(x, training=True),
    ][: None if SWEEP else 2],
)
def test_what_no_real_number_stands_for_is_refused(function):
    with pytest.raises(UnsupportedError, match="is not supported"):
        trace(Function(function), X)


def test_a_threshold_is_the_float_that_torch_compares_with():
    module, x = nn.Threshold(0.1, 5.0), torch.full((1, 1), 0.1)
    assert trace(module, x)(x.double()) == module(x) == 5


def test_a_difference_at_a_jump_is_no_misread():
    """49·(1/49) is below 1 in float64, and the graph multiplies where the module divides."""
    module, x = Function(lambda m, x: (x / 49).floor()), 49 * torch.ones(1, 4, dtype=torch.float64)
    graph = trace(module, x)
    assert not torch.equal(graph(x), module(x))
    assert compare(graph, [x]).agrees.all()


UNIT = op("Sigmoid", "x", out="u")
ABOVE, BELOW = op("Greater", "x", scalar(0.3), out="a"), op("LessOrEqual", weights(4), "x", out="b")
SCALES, ZEROS = np.float32([0.1, 0.2, 0.3, 0.01]), np.int8([0, 5, -128, 100])
NODES = {
    **{
        kind: [op(kind, "x")]
        for kind in """Sin Cos Atan Sinh Cosh Asinh Erf Sign Floor Ceil Round Elu Selu Celu Mish
        Softplus Softsign Shrink ThresholdedRelu""".split()  # noqa: SIM905
    },
    **{kind: [UNIT, op(kind, "u")] for kind in ("Log", "Tan", "Asin", "Acos", "Atanh")},
    "Acosh": [op("Cosh", "x", out="c"), op("Acosh", "c")],
    "Selu with attributes": [op("Selu", "x", alpha=2.0, gamma=3.0)],
    "Celu with alpha": [op("Celu", "x", alpha=2.0)],
    "Shrink with a bias": [op("Shrink", "x", lambd=0.2, bias=1.5)],
    "Shrink without a jump": [op("Shrink", "x", lambd=0.5, bias=0.5)],
    "whole exponents": [op("Pow", "x", np.int64([3, 0, 4, -1]))],
    "real exponents": [UNIT, op("Pow", "u", weights(4))],
    "two activations": [UNIT, op("Pow", "u", "x")],
    "a cast": [ABOVE, op("Cast", "a", to=TensorProto.FLOAT)],
    **{
        kind: [ABOVE, BELOW, op(kind, "a", "b", out="m"), op("Where", "m", "x", scalar(2))]
        for kind in ("And", "Or", "Xor")
    },
    "quantised": [
        op("QuantizeLinear", "x", scalar(0.1), out="q"),
        op("DequantizeLinear", "q", scalar(0.2)),
    ],
    "quantised by channel": [
        op("QuantizeLinear", "x", SCALES, ZEROS, out="q"),
        op("DequantizeLinear", "q", SCALES, ZEROS),
    ],
}


@pytest.mark.parametrize("name", NODES)
def test_onnx_nodes(name, tmp_path):
    assert_matches_runtime(save(tmp_path, make_model(("n", 4), *NODES[name], opset=19)))


@pytest.mark.parametrize(
    "nodes",
    [
        [op("QuantizeLinear", "x", scalar(0.1), out="q"), op("Add", "q", "q")],
        [ABOVE, op("Where", "a", np.int64(3), np.int64(1))],
        [ABOVE, op("CastLike", "x", "a")],
    ],
)
def test_onnx_integers_are_refused(nodes, tmp_path):
    with pytest.raises(UnsupportedError, match=r"node 'y'.*an activation in"):
        load_onnx(save(tmp_path, make_model(("n", 4), *nodes, opset=19)))


def test_a_users_op_may_have_the_name_of_a_newer_built_in_one():
    """It serves its own module, and the built-in layer still serves LogSigmoid."""
    model = nn.Sequential(nn.LogSigmoid(), nn.Softplus(2))
    earlier = trace(model, X)

    @register("softplus", module=nn.Softplus)
    class Steep(Smooth):
        curvature = 0.5

        def forward(self, z):
            return F.softplus(z, 2)

    try:
        graph = trace(model, X)
        kinds = [type(layer) for layer in graph.bind(X).values() if layer.node.op == "softplus"]
        assert kinds == [BUILT_IN["softplus"], Steep]
        assert LAYERS["softplus"] is Steep
        for each in (graph, earlier):
            assert_close(each(X), model(X))
        assert bound(model, Box(X, X + 1), layers={"softplus": Steep}).lower.le(model(X)).all()
        assert layer_class("softplus") is Steep
    finally:
        unregister("softplus")
    assert LAYERS["softplus"] is BUILT_IN["softplus"]
