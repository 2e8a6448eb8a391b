"""What the kit does not ask of the curves and the jumps: tightness, and the far ends of floats."""

import math

import mpmath
import pytest
import torch
from torch import nn

import fastdual
from crosscheck.testing import small_network
from crosscheck.testing.cases import CASES
from crosscheck.testing.subject import LayerCase, Subject
from fastdual import Interval
from fastdual.layers import LAYERS
from fastdual.layers.arcs import Arcs
from fastdual.layers.jumps import Jumps
from tests.fastdual.importers.module_cases import Function

SUBJECTS = [
    pytest.param(Subject(LAYERS[op], case), id=f"{op}-{number}")
    for op, cases in CASES.items()
    for number, case in enumerate(cases)
    if issubclass(LAYERS[op], Arcs | Jumps)
]


def layer_of(op, dtype, **weights):
    weights = {key: torch.tensor(float(w)) for key, w in weights.items()}
    return Subject(LAYERS[op], LayerCase(((1,),), weights=weights)).build(dtype)


@pytest.mark.parametrize("subject", SUBJECTS)
def test_the_offsets_of_any_slope_are_the_extremes(subject):
    """Between grid points f − slope·z moves by about a step's rise, besides its jumps."""
    layer, generator = subject.build(torch.float64), torch.Generator().manual_seed(0)
    low, high = (min(max(end, -9), 9) for end in subject.case.domain)
    shares = torch.rand(3, 8, *subject.shape, dtype=torch.float64, generator=generator)
    lower, upper = (low + (high - low) * shares[:2]).sort(0).values
    steps = torch.linspace(0, 1, 2001, dtype=torch.float64).reshape(-1, 1, 1, 1)
    z = torch.lerp(lower, upper, steps)
    y = layer.forward(z)
    slope = (2 * shares[2] - 0.5) * (y[-1] - y[0]) / (upper - lower)
    rests, (least, most) = y - slope * z, layer.offsets_of(slope, lower, upper)
    step = rests.diff(dim=0).abs().quantile(0.9, dim=0)
    for room in (rests.amin(0) - least, most - rests.amax(0)):
        assert (room > -1e-12 * (1 + y.abs().amax(0))).all()
        assert (room < 3 * step + 1e-9).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("op", ["sin", "cos"])
def test_a_wave_keeps_its_range_where_floats_are_too_coarse_for_it(op, dtype):
    lower = torch.logspace(0, 30, 300, dtype=dtype)[:, None]
    upper = (lower + 7).nextafter(2 * lower + 8)
    least, most = layer_of(op, dtype).image(Interval(lower, upper))
    assert (least == -1).all()
    assert (most == 1).all()


@pytest.mark.parametrize(
    ("op", "lower", "upper", "weights"),
    [
        ("log", 0, 1, {}),
        ("logit", 0.5, 1, {}),
        ("atanh", -1, 0, {}),
        ("asin", 0, 1.001, {}),
        ("acosh", 0.999, 2, {}),
        ("tan", 1.5, 1.6, {}),
        ("tan", 1.5, 4.8, {}),  # Two poles leave cos with the same sign at both ends.
        ("power", -1e-9, 1, {"exponent": 1.5}),
        ("power", -1, 1, {"exponent": -2}),
    ],
)
def test_a_box_that_leaves_the_domain_bounds_nothing(op, lower, upper, weights):
    layer, ones = layer_of(op, torch.float32, **weights), torch.ones(1, 1)
    box = Interval(lower * ones, upper * ones)
    assert [end.item() for end in layer.image(box)] == [-math.inf, math.inf]
    for side, far in zip(layer.listed(box), (-math.inf, math.inf), strict=True):
        assert all(slope.isfinite() and offset == far for slope, offset in side)


def test_a_value_that_rounding_moves_across_a_jump_is_enclosed():
    """Over the reals 1 − 2⁻³⁰ is below 1, and float32 computes 1."""
    model = Function(lambda m, x: (x - 2.0**-30).floor())
    ones = torch.ones(1, 1)
    for method in (fastdual.bound, fastdual.interval_bound):
        bounds = method(model, fastdual.Box(ones, ones), outward=True)
        assert -0.5 < bounds.lower <= 0


def test_a_jump_passes_gradients_straight_through_and_keeps_its_value():
    z = torch.tensor([[-math.inf], [-1.5], [0.0], [0.3], [1e30]], requires_grad=True)
    for op in ("sign", "floor", "ceil", "round", "trunc"):
        y = layer_of(op, torch.float32).forward(z)
        assert torch.equal(y, getattr(torch, op)(z))
        assert (torch.autograd.grad(y.sum(), z)[0][1:] == 1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_torch_is_as_accurate_as_outward_bounds_assume(dtype):
    generator, eps = torch.Generator().manual_seed(0), torch.finfo(dtype).eps
    sizes = 10 ** (60 * torch.rand(64, dtype=torch.float64, generator=generator) - 30)
    z = torch.cat([sizes, 1 + sizes, 1 - sizes, math.pi / 2 * sizes.round()]).to(dtype)
    names = "sin cos tan asin atan sinh cosh asinh acosh atanh log log1p expm1"
    for name in names.split():
        y = getattr(torch, name)(z)
        for point, value in zip(z[y.isfinite()].tolist(), y[y.isfinite()].tolist(), strict=True):
            with mpmath.workprec(120):
                truth = getattr(mpmath, name)(point)
                assert abs(value - truth) <= 32 * eps * abs(truth), (name, point)


@pytest.mark.parametrize("layer", [nn.SiLU(), nn.Softplus(), nn.Hardshrink()], ids=repr)
def test_the_optimiser_and_training_take_them(layer):
    model, region, c = small_network("mlp", lambda: layer)
    crown, best = (
        fastdual.bound(model, region, c, a, outward=True) for a in ("crown", "optimized")
    )
    assert (best.lower >= crown.lower).all()
    assert (best.lower > crown.lower + 1e-3).any()
    assert (best.lower < (c @ model(region.x)[..., None])[..., 0]).all()
    fastdual.robust_loss(model, region, torch.tensor([0, 1])).backward()
    assert all(w.grad.isfinite().all() and w.grad.any() for w in model.parameters())
