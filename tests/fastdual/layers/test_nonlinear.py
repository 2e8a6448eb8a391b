"""The engine on graphs with nonlinearities besides the ReLU."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdual
from fastdual.graph.constants import literal
from fastdual.importers.lower import lowering, nonlinear
from fastdual.importers.lower.builder import Builder
from fastdual.importers.lower.fourier import Spectrum

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture
def float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def graph(shape, build):
    builder = Builder()
    x = builder.input("x", shape, (1, *shape))
    builder.begin("y", "the model")
    return builder.finish(build(x), None, None)


def dense(x, width):
    weight = torch.randn(width, x.shape[-1]) / math.sqrt(x.shape[-1])
    return lowering.linear(x, literal(weight), literal(torch.randn(width) / 4))


def attend(x, keep=None):
    q, k, v = (dense(x, x.shape[-1]) for _ in range(3))
    p = nonlinear.softmax(lowering.matmul(q, lowering.permute(k, (0, 2, 1))), -1, keep)
    return lowering.add(x, lowering.matmul(p, v))


def head(x):
    return dense(lowering.reshape(x, (1, -1)), 2)


def block(x):
    x = nonlinear.layer_norm(attend(x), 1, None, None, 0.1)
    x = lowering.add(x, dense(nonlinear.elementwise("gelu", dense(x, 4), approximate="none"), 3))
    return head(attend(x, literal(torch.ones(3, 3).tril().bool())))


def pooled(x):
    x = lowering.relu(dense(lowering.relu(dense(x, 4)), 4))
    windows = lowering.rearrange(x, lambda z: z.unfold(-1, 2, 1))
    return head(nonlinear.elementwise("tanh", dense(nonlinear.max_over(windows, [-1], False), 3)))


def mixed(x):
    x = nonlinear.elementwise("sigmoid", Spectrum(dense(x, 4), (1, 2), 0.5).part(0))
    return head(lowering.relu(dense(lowering.multiply(dense(x, 4), x), 3)))


MODELS = {"attention": block, "max-pool": pooled, "fourier": mixed}
every_model = pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)


def inside(x, eps, count=300):
    noise = torch.rand(count, *x.shape, dtype=x.dtype) * 2 - 1
    noise[::2] = noise[::2].sign()
    return (x + eps * noise).flatten(0, 1)


@every_model
@pytest.mark.parametrize("alpha", [*fastdual.POLICIES, 0.3, lambda l, u: u / (u - l)])
def test_every_box_and_bound_holds(build, alpha):
    model, x = graph((3, 3), build), torch.randn(3, 3, 3)
    bounds = fastdual.bound(model, fastdual.Ball(x, 0.1), alpha=alpha)
    values = model.activations(inside(x, 0.1))
    for name, (lower, upper) in [*bounds.intermediate.items(), ("y", (bounds.lower, bounds.upper))]:
        value = values[name].unflatten(0, (-1, 3))
        assert (upper - lower).isfinite().all()
        assert (lower <= value + 1e-12).all(), name
        assert (value <= upper + 1e-12).all(), name
    alone = fastdual.bound(model, fastdual.Ball(x[1:2], 0.1), alpha=alpha, memory=1)
    torch.testing.assert_close(alone.lower, bounds.lower[1:2])


@every_model
@pytest.mark.parametrize("alpha", ["wong-kolter", "crown"])
def test_a_box_is_the_plain_dual_of_the_layers_before_it(build, alpha, monkeypatch):
    """The centred rows, and the softmax's shortcut, against the walk that the LP checks."""
    monkeypatch.setattr(
        "fastdual.dual.backward.central_value", lambda v, w: (v * w).sum(-1, keepdim=True)
    )
    model, ball = graph((3, 3), build), fastdual.Ball(torch.randn(2, 3, 3), 0.02)
    everything = fastdual.bound(model, ball, alpha=alpha, all_boxes=True)
    box, intervals = everything.intermediate["y"], fastdual.interval_bound(model, ball)
    assert (everything.lower > intervals.lower).all()
    torch.testing.assert_close(tuple(box), (everything.lower, everything.upper))


@every_model
def test_a_point_is_bounded_exactly(build):
    model, x = graph((3, 3), build), torch.randn(2, 3, 3)
    for bounds in (
        f(model, fastdual.Ball(x, 0.0)) for f in (fastdual.bound, fastdual.interval_bound)
    ):
        torch.testing.assert_close((bounds.lower, bounds.upper), (model(x), model(x)))


@every_model
def test_gradients_are_right(build):
    model, x = graph((3, 3), build), torch.randn(1, 3, 3, requires_grad=True)

    def lower(x):
        return fastdual.bound(model, fastdual.Ball(x, 0.03), upper=False).lower

    assert torch.autograd.gradcheck(lower, x, fast_mode=True)


@every_model
def test_the_optimiser_gains_and_its_result_can_be_passed_back(build):
    model, x = graph((3, 3), build), torch.randn(2, 3, 3)
    ball = fastdual.Ball(x, 0.2)
    start = fastdual.bound(model, ball)
    with torch.inference_mode():
        best = fastdual.bound(model, ball, alpha=fastdual.Optimizer(steps=10))
    assert (best.lower > start.lower).all()
    assert (best.upper < start.upper).all()
    assert (best.lower <= model(inside(x, 0.2)).unflatten(0, (-1, 2))).all()
    options = {"beta": best.beta, "gamma": best.gamma, "intermediate": best.intermediate}
    again = fastdual.bound(model, ball, alpha=best.alpha, **options)
    torch.testing.assert_close(again.lower, best.lower)
    warm = fastdual.Optimizer(steps=0, start=best)
    resumed = fastdual.bound(model, ball, alpha=warm, intermediate=best.intermediate)
    torch.testing.assert_close(resumed.lower, best.lower)


@every_model
def test_optimised_boxes_hold_the_activations_and_tighten_the_bound(build):
    model, x = graph((3, 3), build), torch.randn(2, 3, 3)
    ball, quick = fastdual.Ball(x, 0.2), fastdual.Optimizer(steps=5)
    plain = fastdual.bound(model, ball, alpha=quick, intermediate="crown", upper=False)
    tight = fastdual.bound(model, ball, alpha=quick, intermediate=quick, upper=False)
    assert tight.lower.sum() > plain.lower.sum()
    values = model.activations(inside(x, 0.2))
    for name, (lower, upper) in tight.intermediate.items():
        own = values[name].unflatten(0, (-1, 2))
        assert ((lower - 1e-12 <= own) & (own <= upper + 1e-12)).all()


def test_gamma_makes_the_sum_of_a_softmax_exact():
    model = graph((3,), lambda x: nonlinear.softmax(x, -1))
    ball, total = fastdual.Ball(torch.randn(1, 3), 1.0), torch.ones(1, 3)
    assert fastdual.bound(model, ball, total).lower.item() == pytest.approx(1)
    assert fastdual.bound(model, ball, total, gamma={"y": torch.zeros(1, 1)}).lower < 0.9
    with pytest.raises(ValueError, match="'x', which is no softmax"):
        fastdual.bound(model, ball, gamma={"x": torch.zeros(1, 1)})


def test_a_long_softmax_takes_its_differences_from_the_scores(monkeypatch):
    model, x = graph((3, 3), block), torch.randn(2, 3, 3)
    own = fastdual.bound(model, fastdual.Ball(x, 0.05)).lower
    monkeypatch.setattr("fastdual.layers.softmax.LONGEST_SOFTMAX", 2)
    model = replace(model, nodes=dict(model.nodes))  # or it would keep its plans
    subtracted = fastdual.bound(model, fastdual.Ball(x, 0.05)).lower
    assert subtracted.isfinite().all()
    assert subtracted.sum() < own.sum()


def ends(model, lower, upper, dtype=torch.float64, **options):
    box = fastdual.Box(*(torch.tensor([end], dtype=dtype) for end in (lower, upper)))
    bounds = fastdual.bound(model, box, **options)
    return bounds.lower[0], bounds.upper[0]


both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
every_policy = pytest.mark.parametrize("alpha", [*fastdual.POLICIES, fastdual.Optimizer(steps=20)])


@both_dtypes
@every_policy
def test_large_logits(dtype, alpha):
    model = graph((2,), lambda x: nonlinear.softmax(x, -1))
    lower, upper = ends(model, [999.0] * 2, [1001.0] * 2, dtype, alpha=alpha)
    assert -1 < lower.min() <= lower.max() <= 1 / (1 + math.e**2) + 1e-4
    assert 1 / (1 + math.e**-2) - 1e-4 <= upper.min() <= upper.max() < 2


@both_dtypes
@every_policy
def test_zero_variance(dtype, alpha):
    model = graph((2,), lambda x: nonlinear.layer_norm(x, 1, None, None, 1e-5))
    lower, upper = ends(model, [-1.0] * 2, [1.0] * 2, dtype, alpha=alpha)
    assert (upper - lower).isfinite().all()
    assert max(lower.max(), -upper.min()) <= -1 / math.sqrt(1 + 1e-5)
    if alpha != "zero":
        assert max(-lower.min(), upper.max()) <= 1 + 1e-6


@every_policy
def test_constant_operands(alpha):
    model = graph(
        (1,), lambda x: nonlinear.minimum(nonlinear.maximum(x, literal(-1.0)), literal(2.0))
    )
    lower, upper = ends(model, [-3.0], [3.0], alpha=alpha)
    assert -math.inf < lower <= -1 + 1e-12
    assert 2 - 1e-12 <= upper < math.inf


@every_policy
def test_the_padding_of_a_max_pool_never_counts(alpha):
    model = torch.nn.Sequential(torch.nn.MaxPool2d(2, 2, 1), torch.nn.MaxPool2d(2))
    lower, upper = ends(model, [[[-2.0] * 2] * 2], [[[-1.0] * 2] * 2], alpha=alpha)
    assert lower <= -2 + 1e-12
    assert upper >= -1 - 1e-12
    if alpha == "crown":
        assert (lower.item(), upper.item()) == pytest.approx((-2, -1))


@pytest.mark.parametrize(
    ("op", "lower", "upper"),
    [("reciprocal", -1.0, 1.0), ("rsqrt", 0.0, 1.0), ("sqrt", -1.0, 1.0), ("exp", 0.0, 1000.0)],
)
@pytest.mark.parametrize("after", [[], ["tanh"]])
def test_a_pole_or_an_overflow_bounds_nothing(op, lower, upper, after):
    def build(x):
        for name in [op, *after]:
            x = nonlinear.elementwise(name, x)
        return x

    model, box = graph((1,), build), fastdual.Box(torch.tensor([[lower]]), torch.tensor([[upper]]))
    for bounds in (
        fastdual.bound(model, box),
        fastdual.bound(model, box, alpha=fastdual.Optimizer(steps=2)),
        fastdual.interval_bound(model, box),
    ):
        assert (bounds.lower.item(), bounds.upper.item()) == (-math.inf, math.inf)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from(list(MODELS)), st.integers(-8, 36), st.sampled_from(fastdual.POLICIES))
def test_a_box_of_any_width_gives_a_sound_bound_in_float32(name, exponent, alpha):
    torch.manual_seed(exponent)
    model, x, eps = graph((3, 3), MODELS[name]), torch.randn(1, 3, 3), 10.0**exponent
    bounds = fastdual.bound(model, fastdual.Ball(x.float(), eps), alpha=alpha)
    values = model(torch.cat([inside(x, eps, 50), inside(x, min(eps, 1), 50)]))
    room = 1e-4 * (1 + values.abs())
    assert (bounds.lower <= values + room).all()
    assert (values - room <= bounds.upper).all()


def test_a_vision_transformer_is_bounded_more_tightly_than_by_auto_lirpa(data):
    inputs = np.load(data / "vit/inputs.npz")
    peer = json.loads((data / "vit/auto_lirpa_margins.json").read_text())["pgd_2_3_16"]
    model = fastdual.load_onnx(data / "vit/pgd_2_3_16.onnx")
    x, lower, upper, y = (torch.from_numpy(inputs[k][:2]) for k in ("x", "lower", "upper", "y"))
    c, box = fastdual.margins(y, 10).float(), fastdual.Box(lower, upper)
    plain = fastdual.bound(model, box, c, upper=False)
    best = fastdual.bound(
        model, box, c, fastdual.Optimizer(steps=3), intermediate=plain.intermediate, upper=False
    )
    assert plain.lower.mean() > np.mean(peer["crown_lse"][:2])
    assert best.lower.mean() > np.mean(peer["alpha_crown"])
    assert (best.lower < (c @ model(x).unsqueeze(2)).squeeze(2)).all()


def test_the_small_end_of_an_input_box_is_kept():
    model = graph((1,), lambda x: nonlinear.elementwise("reciprocal", x))
    box = fastdual.Box(torch.tensor([[2e-5]]).float(), torch.tensor([[2.0]]).float())
    for bounds in (fastdual.bound(model, box), fastdual.interval_bound(model, box)):
        assert bounds.upper.item() == pytest.approx(50000, rel=1e-6)


def test_a_long_maximum_is_taken_in_groups():
    model = graph((2, 2, 1030), lambda x: nonlinear.max_over(x, [-1], False))
    lengths = [node.input_shapes[0][-1] for node in model.nodes.values() if node.op == "max"]
    assert lengths == [32, 32, 2]
    x = torch.randn(1, 2, 2, 1030)
    bounds, largest = fastdual.bound(model, fastdual.Ball(x, 1e-4)), x.amax(3).flatten(1)
    torch.testing.assert_close((bounds.lower, bounds.upper), (largest - 1e-4, largest + 1e-4))
