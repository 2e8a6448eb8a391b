"""Every built-in layer goes through the kit, from one table of cases."""

import math

import pytest
import torch

from crosscheck.testing import assert_dual_layer
from crosscheck.testing.cases import CASES
from crosscheck.testing.subject import Subject
from fastdual import Interval
from fastdual.layers import BUILT_IN, LAYERS, Smooth
from fastdual.layers.arcs import Arcs
from fastdual.layers.jumps import Jumps
from tests.sweep import some

GRIDDED = [
    Subject(LAYERS[op], case)
    for op, cases in CASES.items()
    for case in cases
    if issubclass(LAYERS[op], Smooth) and hasattr(LAYERS[op], "curvature")
]
# These share one relaxation, so a few stand for all.
ALIKE = [op for op in CASES if issubclass(LAYERS[op], Arcs | Jumps)]


def test_no_op_lacks_a_case():
    assert {op for op, cases in CASES.items() if cases} == BUILT_IN.keys()


@pytest.mark.parametrize("op", [op for op in CASES if op not in ALIKE] + some(ALIKE, 7, 5))
def test_the_layer_passes(op, short_box_search):
    result = assert_dual_layer(op)
    assert result.verdict == "passed"
    assert {"reference", "five checks, deep network"} <= result.checks.keys()


@pytest.mark.parametrize("subject", GRIDDED, ids=lambda subject: str(subject.case.options))
def test_the_constants_of_a_smooth_layer(subject):
    layer = subject.build(torch.float64)
    z = torch.linspace(-12, 12, 48001, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(layer.forward(z).sum(), z, create_graph=True)
    (bend,) = torch.autograd.grad(slope.sum(), z)
    assert 0.999 * layer.curvature < bend.abs().max() < layer.curvature - 1e-5
    far = layer.bends_within * torch.logspace(0, 6, 500, dtype=torch.float64)
    assert torch.equal(layer.forward(far), far)
    assert layer.forward(-far).abs().max() < 1e-17


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("op", "lower", "upper"),
    [("reciprocal", -1, 1), ("reciprocal", 0, 1), ("rsqrt", 0, 1), ("sqrt", -1, 1)],
)
def test_a_box_that_leaves_the_domain_bounds_nothing(op, lower, upper, dtype):
    subject = Subject(LAYERS[op], CASES[op][0])
    layer, ones = subject.build(dtype), torch.ones(1, 1, *subject.shape, dtype=dtype)
    box = Interval(lower * ones, upper * ones)
    assert [end.unique().item() for end in layer.image(box)] == [-math.inf, math.inf]
    family = layer.over(box)
    for sign in (-1, 1):
        assert not family.relax(family.choose("crown")).backward(sign * ones)[1].isfinite()


def test_a_shallow_plane_is_not_lost_beside_a_steep_one():
    """In float32, with the tangent at l below (slope −2.5e9) and the chord above (−2.5e4)."""
    subject = Subject(LAYERS["reciprocal"], CASES["reciprocal"][0])
    ones = torch.ones(1, 1, *subject.shape)
    family = subject.build(torch.float32).over(Interval(2e-5 * ones, 2 * ones))
    (v,), _ = family.relax(family.choose(0.0)).backward(ones)
    torch.testing.assert_close(v, -2.5e4 * ones, rtol=1e-6, atol=0)
