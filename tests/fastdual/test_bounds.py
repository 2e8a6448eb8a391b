"""What `bound` promises: sound results, its options, gradients, dtypes and devices."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import fastdual
from fastdual.layers import LAYERS, Affine
from tests import blocks
from tests.fastdual.importers.module_cases import CASES
from tests.networks import (
    FAMILIES,
    Lambda,
    interval,
    linear,
    mlp,
    random_network,
    random_region,
    sample,
)
from tests.sweep import some

KINDS = ("inf", "box", "clipped", "l1", "clipped l1", "l2", "clipped l2")


@pytest.fixture
def case():
    model, shape = random_network("dense", 3, seed=5)
    return model, random_region(shape, 0, batch=3)


@given(
    st.sampled_from(FAMILIES[:2]),
    st.integers(1, 4),
    st.integers(0, 999),
    st.sampled_from([*fastdual.POLICIES, 0.3, lambda l, u: torch.rand_like(l)]),
    st.sampled_from([None, "interval", "crown"]),
    st.booleans(),
)
def test_no_point_of_the_region_leaves_any_bound(family, depth, seed, alpha, boxes, with_intervals):
    model, shape = random_network(family, depth, seed)
    region = random_region(shape, seed, batch=2, kinds=KINDS)
    b = fastdual.bound(
        model, region, alpha=alpha, intermediate=boxes, with_intervals=with_intervals
    )
    points = sample(region, 200)
    graph = fastdual.trace(model, points[0])
    values = graph.activations(points.flatten(0, 1))
    by_intervals = fastdual.interval_bound(model, region)
    for name, (lower, upper) in [
        *b.intermediate.items(),
        (graph.output, (b.lower, b.upper)),
        (graph.output, (by_intervals.lower, by_intervals.upper)),
    ]:
        value = values[name].unflatten(0, (200, 2))
        assert ((lower - 1e-10 <= value) & (value <= upper + 1e-10)).all(), name


@pytest.mark.parametrize("p", [math.inf, 2, 1])
@pytest.mark.parametrize("clip", [None, (0, 1)])
def test_at_zero_eps_the_bounds_are_the_output(case, p, clip):
    model, region = case
    b = fastdual.bound(model, fastdual.Ball(region.x, 0.0, p, clip))
    assert_close((b.lower, b.upper), (model(region.x),) * 2)


def test_margins_are_the_label_minus_each_other_class_in_order():
    assert fastdual.margins(torch.tensor([1, 0]), 3).tolist() == [
        [[-1, 1, 0], [0, 1, -1]],
        [[1, -1, 0], [1, 0, -1]],
    ]


def test_boxes_are_named_after_their_modules(case):
    model, region = case
    b = fastdual.bound(model, region, upper=False)
    assert (list(b.intermediate), list(b.alpha), b.upper) == (
        ["0", "2", "4"],
        ["1", "3", "5"],
        None,
    )
    assert b.intermediate["2"].lower.shape == b.alpha["3"].shape == model[:3](region.x).shape


@pytest.mark.parametrize("policy", fastdual.POLICIES)
def test_a_result_can_be_passed_in_again(case, policy):
    b = fastdual.bound(*case, alpha=policy)
    first_box = {"0": tuple(b.intermediate["0"])}
    for options in (
        {"alpha": b.alpha},
        {"alpha": policy, "intermediate": b.intermediate},
        {"alpha": policy, "intermediate": first_box},
    ):
        again = fastdual.bound(*case, **options)
        assert_close((again.lower, again.upper), (b.lower, b.upper))


def test_a_callable_sees_the_box_and_may_stray_on_stable_neurons(case):
    def in_place(lower, upper):
        return upper / lower.neg_().add_(upper)

    assert_close(
        fastdual.bound(*case, alpha=in_place).lower,
        fastdual.bound(*case, alpha="wong-kolter").lower,
    )


def test_alpha_per_objective_applies_row_by_row(case):
    boxes = fastdual.bound(*case)
    alpha = {name: torch.rand(3, 3, a.shape[1]) for name, a in boxes.alpha.items()}
    together = fastdual.bound(*case, alpha=alpha)
    for row in range(3):
        single = {name: a[:, row] for name, a in alpha.items()}
        alone = fastdual.bound(*case, alpha=single, intermediate=boxes.intermediate)
        assert_close(alone.lower[:, row], together.lower[:, row])


def test_a_supplied_box_can_show_a_neuron_stable_where_the_duals_own_box_does_not():
    model = nn.Sequential(linear([[1]]), nn.ReLU(), linear([[1]], [0.25]), nn.ReLU())
    arguments = model, interval(-1, 1), None, "wong-kolter"
    screened = fastdual.bound(*arguments, intermediate={"1": (0, 1)})
    own = fastdual.bound(*arguments, intermediate={"1": (0, 1)}, all_boxes=True)
    assert screened.intermediate["2"].lower.item() == pytest.approx(0.25)  # the true minimum
    assert own.intermediate["2"].lower.item() == pytest.approx(-0.25)


def test_with_intervals_is_inside_the_interval_boxes():
    model, shape = random_network("dense", 5, seed=2)
    region = fastdual.Ball(torch.rand(4, *shape, dtype=torch.float64), 1.0)
    intervals = fastdual.interval_bound(model, region).intermediate

    def inside(**options):
        boxes = fastdual.bound(model, region, alpha="one", **options).intermediate
        return all(
            (l >= intervals[name].lower - 1e-12).all()
            and (u <= intervals[name].upper + 1e-12).all()
            for name, (l, u) in boxes.items()
        )

    assert inside(with_intervals=True)
    assert not inside()


def test_eps_per_example_and_per_coordinate(case):
    model, region = case
    x = region.x
    for example, eps in enumerate(region.eps.tolist()):
        alone = fastdual.bound(model, fastdual.Ball(x[example : example + 1], eps))
        assert_close(alone.lower[0], fastdual.bound(model, region).lower[example])
    eps = torch.rand_like(x[:1])
    assert_close(
        fastdual.bound(model, fastdual.Ball(x, eps)).lower,
        fastdual.bound(model, fastdual.Box(x - eps, x + eps)).lower,
    )


def test_several_inputs_take_a_region_or_a_fixed_tensor_each():
    class Difference(nn.Module):
        def forward(self, a, b, c):
            return (a - b).relu() + c

    zeros = torch.zeros(2, 1)
    regions = (fastdual.Ball(zeros, 1.0), fastdual.Box(zeros, zeros + 2), zeros + 5)
    b = fastdual.bound(Difference(), regions, alpha="zero")
    assert (b.lower.tolist(), b.upper.tolist()) == ([[5], [5]], [[6], [6]])


def test_an_affine_layer_needs_only_its_forward_function():
    class ForwardOnly(Affine):
        def forward(self, *inputs):
            return LAYERS[self.node.op](self.node, self.weights).forward(*inputs)

    overrides = {op: ForwardOnly for op, layer in LAYERS.items() if issubclass(layer, Affine)}

    def problems():
        for kind in blocks.KINDS:
            block = blocks.Block.random(kind, 0)
            yield block.graph(), block.regions()
        # The one case with a sparse layer goes first, so that the search ends early.
        for make in CASES["linear upsample"], *CASES.values():
            torch.manual_seed(0)
            model, shape = make()
            region = fastdual.Ball(torch.rand(2, *shape, dtype=torch.float64), 0.1)
            yield fastdual.trace(model.double().eval(), region.x), region

    class WithoutRows(ForwardOnly):
        too_many_for_rows = True

    # A softmax keeps its tight form if that is overridden, so the long form needs its own call.
    long = nn.Sequential(nn.Linear(2, 40), nn.Softmax(1), nn.Linear(40, 1)).double()
    arguments = long, fastdual.Ball(torch.ones(1, 2).double(), 0.1)
    own = fastdual.bound(*arguments, memory=30_000, layers={"log_shares": WithoutRows})
    assert own.long_softmaxes
    assert_close(own.lower, fastdual.bound(*arguments, memory=30_000).lower)

    seen = {"log_shares"}
    for graph, region in problems():
        ops = {node.op for node in graph.nodes.values()}
        if not ops <= seen:
            seen |= ops
            assert_close(
                vars(fastdual.bound(graph, region, layers=overrides)),
                vars(fastdual.bound(graph, region)),
            )
        if seen > set(overrides):
            break
    assert seen > set(overrides)


def directional_check(function, tensors):
    """The gradient against a central difference, along one random direction."""
    directions = [torch.randn_like(tensor) for tensor in tensors]
    gradients = torch.autograd.grad(function(), tensors)
    values = []
    with torch.no_grad():
        for step in (1e-7, -2e-7):
            for tensor, direction in zip(tensors, directions, strict=True):
                tensor += step * direction
            values.append(function())
    slope = sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))
    assert slope != 0
    assert_close(slope, (values[0] - values[1]) / 2e-7, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("policy", ["wong-kolter", "crown"])
@pytest.mark.parametrize("kind", some(KINDS, 2))
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_in_the_weights(family, kind, policy):
    model, shape = random_network(family, 3, seed=3)
    region = random_region(shape, 0, batch=3, kinds=[kind])

    def spread():
        b = fastdual.bound(model, region, alpha=policy)
        return (b.lower - 2 * b.upper).sum()

    directional_check(spread, list(model.parameters()))


def test_gradients_in_alpha_and_beta(case):
    b = fastdual.bound(*case)
    alpha = {name: (0.2 + 0.6 * torch.rand_like(a)).requires_grad_() for name, a in b.alpha.items()}
    beta = {name: torch.randn_like(l).requires_grad_() for name, (l, _) in b.intermediate.items()}
    directional_check(
        lambda: fastdual.bound(*case, alpha=alpha, beta=beta).lower.sum(),
        [*alpha.values(), *beta.values()],
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_dtype_follows_the_region(family):
    model, shape = random_network(family, 3, seed=3)
    region = random_region(shape, 2, batch=2)
    single = fastdual.bound(model, region.to(torch.float32), alpha="wong-kolter")
    double = fastdual.bound(model, region, alpha="wong-kolter")
    assert (single.lower.dtype, next(model.parameters()).dtype) == (torch.float32, torch.float64)
    assert_close(single.lower, double.lower.float(), rtol=1e-4, atol=1e-4)


def test_inference_mode(case):
    with torch.inference_mode():
        inside = fastdual.bound(*case).lower
    assert_close(inside.clone(), fastdual.bound(*case).lower)


def test_a_model_with_one_number_as_its_output():
    b = fastdual.bound(
        Lambda(lambda x: x.relu().sum((1, 2))), fastdual.Ball(torch.ones(3, 2, 2), 0.5)
    )
    assert (b.lower.tolist(), b.upper.tolist()) == ([[2]] * 3, [[6]] * 3)


class Unbounded(fastdual.layers.Smooth):
    def forward(self, z):
        return z.relu()


class BarePlanes(Unbounded):
    def planes(self, lower, upper):
        return (0 * lower, 0 * lower), (0 * upper, upper.relu())


X = torch.zeros(2, 3)
BALL = fastdual.Ball(X, 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: fastdual.bound(m, None), "needs a region"),
        (lambda m: fastdual.bound("net.onnx", BALL), "load_onnx"),
        (lambda m: fastdual.bound(m, X), "only a tensor"),
        (lambda m: fastdual.bound(m, (X, X.bool())), "only a tensor"),
        (
            lambda m: fastdual.bound(fastdual.trace(m, X), fastdual.Ball(X[:, :2], 1.0)),
            r"reshape it to \(batch, 3\)",
        ),
        (lambda m: fastdual.bound(m, BALL, alpha=lambda l, u: None), "returned None"),
        (lambda m: fastdual.bound(m, BALL, alpha=lambda l, u: 2 + u), r"index \[0, \d\];"),
        (lambda m: fastdual.bound(m, BALL, layers={"relu": BarePlanes}), "in two lists"),
        (lambda m: fastdual.bound(m, BALL, layers={"relu": Unbounded}), "lacks curvature"),
        (lambda m: fastdual.register("mish", module=nn.Mish()), "class of modules"),
        (lambda m: fastdual.register("mish", function=nn.functional.mish), "must be names"),
        (lambda m: fastdual.margins(torch.eye(2).long(), 2), r"shape \(2, 2\).*one-hot"),
        (lambda m: fastdual.bound(m, BALL, torch.ones(2, 5)), "C has shape"),
        (lambda m: fastdual.bound(m, BALL, torch.full((1, 2), math.nan)), "C is NaN"),
        (lambda m: fastdual.bound(m, BALL, alpha="crow"), "no α policy"),
        (lambda m: fastdual.bound(m, BALL, alpha=1.5), r"outside \[0, 1\]"),
        (lambda m: fastdual.bound(m, BALL, alpha=lambda l, u: l * math.nan), "NaN or outside"),
        (lambda m: fastdual.bound(m, BALL, alpha={"0": 0.5}), r"it needs \['1'\]"),
        (lambda m: fastdual.bound(m, BALL, alpha={"1": torch.ones(2, 5, 4)}), "5 objectives"),
        (lambda m: fastdual.bound(m, BALL, intermediate={"fc": (0, 1)}), "the layers are"),
        (lambda m: fastdual.bound(m, BALL, intermediate={"0": (1, 0)}), "reversed or NaN"),
        (lambda m: fastdual.bound(m, BALL, intermediate={"0": (math.nan, 0)}), "reversed or NaN"),
        (lambda m: fastdual.bound(m, BALL, intermediate={"0": (X, X)}), "has shape"),
        (
            lambda m: fastdual.bound(m, BALL, intermediate={"0": [torch.ones(1, 4)] * 2}),
            "has shape",
        ),
        (lambda m: fastdual.bound(m, BALL, intermediate={"0": X}), "give a pair"),
        (lambda m: fastdual.bound(m, BALL, intermediate="intervals"), "optimized, interval"),
        (lambda m: fastdual.Ball(X, 1.0, clip=(0, None)), "math.inf for no end"),
        (lambda m: fastdual.bound(m, BALL, beta={"2": 1.0}), "has no box"),
        (lambda m: fastdual.bound(m, BALL, layers={"rleu": Affine}), "no op 'rleu'"),
        (lambda m: fastdual.bound(m, BALL, memory=0), "memory"),
        (lambda m: fastdual.margins(torch.tensor([0, 2]), 2), r"out of range at index \[1\]"),
        (lambda m: fastdual.Ball(X, -0.1), "eps is negative"),
        (lambda m: fastdual.Ball(X, math.inf), "eps is negative or not finite"),
        (lambda m: fastdual.Ball(X, torch.ones(3)), "eps has shape"),
        (lambda m: fastdual.Ball(X, torch.ones(2, 3), p=2), "per coordinate"),
        (lambda m: fastdual.Ball(X, 1.0, p=3), "p = 3"),
        (lambda m: fastdual.Ball(X, 1.0, clip=(1, 0)), "clip is reversed"),
        (lambda m: fastdual.Ball(X + 255, 0.1, clip=(0, 1)), "outside clip"),
        (lambda m: fastdual.Ball(X / 0, 1.0), "input x is NaN"),
        (lambda m: fastdual.Ball(X.byte(), 1.0), "dtype"),
        (lambda m: fastdual.Ball(X[0], 1.0), r"\(batch, \*shape\)"),
        (lambda m: fastdual.Box(X + 1, X), "input box is reversed"),
        (lambda m: fastdual.Box(X, X + math.inf), "upper end is NaN or infinite"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(call, message):
    torch.manual_seed(0)
    with pytest.raises(ValueError, match=message):
        call(mlp(3, 4, 2))
