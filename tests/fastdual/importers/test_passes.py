"""A formula gives the same layers from a module as from its ONNX file."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fastdual import Ball, bound, load_onnx, trace
from tests.fastdual.importers.module_cases import Function, assert_follows, side_by_side

ROOT = math.sqrt(2 / math.pi)
NORM = ["square", "sum", "scale_shift", "rsqrt", "normalise"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def layer_norm(x, axes=-1):
    d = x - x.mean(axes, keepdim=True)
    return d / torch.sqrt(d.pow(2).mean(axes, keepdim=True) + 0.125)


def by_variance(x, **options):
    variance = x.var(-1, keepdim=True, **options)
    return (x - x.mean(-1, keepdim=True)) / (variance + 0.125).sqrt()


FORMULAS = [
    (["gelu"], lambda m, x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
    (["gelu"], lambda m, x: x * (1 + torch.erf(x / torch.tensor(2.0).sqrt())) / 2),
    (["gelu"], lambda m, x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * x**3)))),
    (["gelu"], lambda m, x: x * (0.5 + 0.5 * torch.tanh(x * ROOT * (1 + 0.044715 * x * x)))),
    (["silu"], lambda m, x: x * x.sigmoid()),
    (["scale_shift", "silu", "scale_shift"], lambda m, x: (1.5 * x).sigmoid() * x),
    (["mish"], lambda m, x: x * F.softplus(x).tanh()),
    (["softsign"], lambda m, x: F.softsign(x)),
    (["hardswish"], lambda m, x: x * F.hardsigmoid(x)),
    (NORM, lambda m, x: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 0.125)),
    (["centre", *NORM], lambda m, x: layer_norm(x)),
    (["centre", *NORM], lambda m, x: layer_norm(x, (1, 2))),
    (["centre", *NORM], lambda m, x: by_variance(x, unbiased=False)),
    (["centre"], lambda m, x: x - x.mean(-1, keepdim=True)),
    (["square"], lambda m, x: x * x),
    (["exp", "rsqrt"], lambda m, x: x.exp().sqrt().reciprocal()),
    (["relu"], lambda m, x: torch.maximum(x, torch.zeros(4))),
]


def ops(graph):
    return [node.op for node in graph.nodes.values() if node.op != "reshape"]


@pytest.mark.filterwarnings("ignore")
def test_formulas_fuse_alike_from_both_importers(tmp_path):
    module, x = side_by_side([formula for _, formula in FORMULAS]), torch.randn(1, 3, 4)
    torch.onnx.export(module, (x,), tmp_path / "model.onnx", dynamo=False, opset_version=13)
    traced, loaded = trace(module, x), load_onnx(tmp_path / "model.onnx")
    assert_close(traced(x), module(x))
    expected = ["input", *(op for layers, _ in FORMULAS for op in layers), "concat"]
    assert ops(traced) == expected
    assert sorted(ops(loaded)) == sorted(expected)
    assert_close(bound(loaded, Ball(x, 0.1)).lower, bound(traced, Ball(x, 0.1)).lower)


def test_near_misses_keep_their_meaning():
    def rms(x, axis=-1, keepdim=True):
        return torch.rsqrt((x * x).mean(axis, keepdim) + 0.125)

    near_misses = [
        lambda m, x: x * (1 + torch.tanh(ROOT * (x + 0.0447 * x**3))),
        lambda m, x: x * (2 + torch.tanh(ROOT * (x + 0.044715 * x**3))),
        lambda m, x: (x + 1) * (1 + torch.tanh(ROOT * (x + 0.044715 * x**3))),
        lambda m, x: x * (x + 1).sigmoid() + x * (x.sigmoid() + 1) + x * x.mT.sigmoid(),
        lambda m, x: x * F.softplus(x, threshold=1).tanh() + x / (2 + x.abs()),
        lambda m, x: x * F.relu6(x + 2.9) + x * x.clamp(-3, 3),
        lambda m, x: x * rms(x, 1),
        lambda m, x: x * rms(x, keepdim=False)[:, None],
        lambda m, x: x * rms(x - x.mean(-1, keepdim=True)),
        lambda m, x: x * rms(x.mT),
        lambda m, x: x - x.mean(-1)[:, None],
        lambda m, x: by_variance(x),
    ]
    graph = assert_follows(side_by_side(near_misses), torch.randn(2, 3, 3))
    assert not {"gelu", "silu", "mish", "softsign", "hardswish", "normalise"} & set(ops(graph))


def test_a_number_that_may_change_is_no_part_of_a_formula():
    def forward(m, x):
        gelus = (x * (1 + torch.tanh(ROOT * (x + c * x**3))) for c in (m.trained, m.listed[0]))
        return sum(gelus) + x.clamp(min=m.floor)

    module = Function(
        forward,
        trained=nn.Parameter(torch.tensor(0.044715)),
        listed=[torch.tensor(0.044715)],
        buffers={"floor": torch.zeros(())},
    )
    x = torch.randn(2, 4)
    graph = trace(module, x)
    for number in (module.trained.detach(), module.listed[0], module.floor):
        number += 0.5
    assert_close(graph(x), module(x))
