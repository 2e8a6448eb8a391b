"""Where a shortcut to the boxes could change a bound or lose part of its gradient."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import fastdual
from fastdual.layers import Elementwise, spreading
from fastdual.layers.relu import Relu
from tests.networks import linear, mlp

pytestmark = pytest.mark.usefixtures("with_and_without_the_kernel")


def chain(*layers):
    """Float32 linear layers from (weight, bias), with ReLUs between them."""
    parts = [part for layer in layers for part in (linear(*layer, dtype=torch.float32), nn.ReLU())]
    return nn.Sequential(*parts[:-1]).requires_grad_(False)


def test_the_second_screen_loses_no_direction_to_underflow():
    first = [[1e-19, 0, 0]], [2]
    model = chain(first, ([[1e-28]], [0]), ([[1e38]], [-2.5e10]), ([[1]], [0]))
    bounds = fastdual.bound(model, fastdual.Ball(torch.zeros(1, 3), 1e19))
    assert bounds.upper >= 0.999 * model(torch.tensor([[1e19, 0, 0]])) > 0


def test_the_second_screen_loses_no_direction_beside_a_huge_weight_on_a_fixed_input():
    first = [[*row, *[0] * 7] for row in ([1e9, 1e9], [1e9, 0], [0, 1])], [2, 2, 2]
    model = chain(first, ([[0, 1, 1], [0, 1, 0]], [0, 0]), ([[1, -1]], [-2.5]), ([[1]], [0]))
    corner = torch.eye(9)[1:2]
    assert fastdual.bound(model, fastdual.Box(-corner, corner)).upper >= model(corner) == 0.5


def test_a_relu_that_calls_every_neuron_relaxed_gets_both_ends():
    class Cautious(Relu):
        is_relaxed = Elementwise.is_relaxed

    torch.manual_seed(0)
    problem = mlp(6, 12, 12, 12, 2).double(), fastdual.Ball(torch.rand(2, 6).double(), 0.1)
    fast, full = (
        fastdual.bound(*problem, layers={"relu": Cautious}, all_boxes=every).intermediate
        for every in (False, True)
    )
    assert_close(fast, {name: full[name] for name in fast})


def frozen_problem():
    """Every neuron of the second layer is on, and some of the third are unstable."""
    torch.manual_seed(0)
    model = mlp(24, 8, 8, 16, 3).double().requires_grad_(False)
    model[2].bias += 3
    x = torch.rand(3, 24, dtype=torch.float64)
    model[4].bias -= model[:5](x).mean(0)
    return model, x, torch.full((3,), 0.1, dtype=torch.float64)


def loss_from_all_boxes(model, region, labels, alpha):
    lower = fastdual.bound(model, region, fastdual.margins(labels, 3), alpha, all_boxes=True).lower
    return torch.log1p((-lower).exp().sum(1)).mean()


@pytest.mark.parametrize("trained", ["first layer", "third layer", "x", "eps"])
def test_the_loss_has_its_whole_gradient_through_frozen_layers(trained):
    model, x, eps = frozen_problem()
    leaf = {"first layer": model[0].weight, "third layer": model[4].weight, "x": x, "eps": eps}
    leaf = leaf[trained].requires_grad_()
    fast, plain = (
        torch.autograd.grad(loss(model, fastdual.Ball(x, eps), torch.arange(3), "crown"), leaf)
        for loss in (fastdual.robust_loss, loss_from_all_boxes)
    )
    assert_close(fast, plain)


@pytest.mark.parametrize("trained", ["first layer", "x", "eps"])
def test_a_supplied_box_does_not_cut_the_gradient_of_later_boxes(trained):
    model, x, eps = frozen_problem()
    given = {"0": fastdual.bound(model, fastdual.Ball(x, eps)).intermediate["0"]}
    leaf = {"first layer": model[0].weight, "x": x, "eps": eps}[trained].requires_grad_()
    fast, full = (
        fastdual.bound(model, fastdual.Ball(x, eps), intermediate=given, all_boxes=every).lower
        for every in (False, True)
    )
    assert_close(torch.autograd.grad(fast.sum(), leaf), torch.autograd.grad(full.sum(), leaf))


def test_the_loss_has_the_gradient_of_a_rule_that_reads_stable_neurons():
    model, x, eps = frozen_problem()

    def loss(eps):
        rule = lambda lower, upper: upper.mean(1, keepdim=True).sigmoid()  # noqa: E731
        return fastdual.robust_loss(model, fastdual.Ball(x, eps), torch.arange(3), rule)

    model[2].bias -= 3
    (slope,) = torch.autograd.grad(loss(eps.requires_grad_()), eps)
    assert_close(slope.sum(), (loss(eps + 1e-7) - loss(eps - 1e-7)) / 2e-7, rtol=1e-6, atol=0)


@pytest.mark.parametrize("limit", [0, 10**9])
def test_a_fast_transpose_has_every_kind_of_derivative(limit, monkeypatch):
    monkeypatch.setattr(spreading, "LINE_LIMIT", limit)
    monkeypatch.setenv("PYTORCH_JIT", "0")  # or forward mode first compiles unused rules
    torch.manual_seed(0)
    v, weight, tangent = torch.randn(3, 2, 2, 3, 2, dtype=torch.float64)

    def spread(v, weight):
        return spreading.Spreader(weight, (2, 3))(v, (1, 0), (4, 6))

    with forward_ad.dual_level():
        moved = forward_ad.unpack_dual(spread(v, forward_ad.make_dual(weight, tangent))).tangent
    assert_close(moved, spread(v, tangent))
    transposed = torch.func.vjp(lambda weight: spread(v, weight), weight)[1](moved)
    assert_close((transposed[0] * tangent).sum(), moved.square().sum())
    leaves = v.requires_grad_(), weight.requires_grad_()
    assert torch.autograd.gradcheck(spread, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(spread, leaves, fast_mode=True)


@pytest.mark.parametrize("policy", ["crown", "wong-kolter"])
@pytest.mark.parametrize(("width", "depth"), [(64, 12), (200, 10), (32, 40)])
def test_room_for_rounding_does_not_grow_with_the_depth(width, depth, policy):
    torch.manual_seed(0)
    model = nn.Sequential()
    for _ in range(depth):
        model.extend([nn.Linear(width, width), nn.ReLU()])
        nn.init.kaiming_normal_(model[-2].weight)
    x, widths = torch.randn(8, width), []
    for dtype in torch.float32, torch.float64:
        with torch.no_grad():
            bounds = fastdual.bound(
                model[:-1].to(dtype), fastdual.Ball(x.to(dtype), 1e-4), alpha=policy
            )
        widths.append(float((bounds.upper - bounds.lower).sum()))
    assert widths[0] == pytest.approx(widths[1], rel=5e-4)
