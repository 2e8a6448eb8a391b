"""Columns that go forward give the boxes that backward rows give."""

import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastdual
from fastdual.boxes.forward.choice import Direction
from fastdual.boxes.forward.columns import Columns
from fastdual.boxes.forward.rows import ForwardRows
from fastdual.layers.dense import Linear
from tests.fastdual.boxes.paths import always_forward
from tests.fastdual.boxes.test_fast_path import assert_equals_plain_dual
from tests.fastdual.importers.module_cases import CASES
from tests.networks import FAMILIES, Lambda, mlp, random_network, random_region
from tests.sweep import some

pytestmark = pytest.mark.usefixtures("with_torchs_sweep")
KINDS = ("inf", "box", "clipped", "l1", "clipped l1", "l2", "clipped l2")


def spy_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def assert_same_both_ways(model, region, **options):
    backward = fastdual.bound(model, region, **options)
    with always_forward(), spy_on(ForwardRows, "both_deviations") as spy:
        forward = fastdual.bound(model, region, **options)
    assert spy.called
    assert_close((forward.lower, forward.upper), (backward.lower, backward.upper))
    if options.get("all_boxes"):
        assert_close(forward.intermediate, backward.intermediate)
    return forward, backward


@pytest.mark.parametrize("policy", fastdual.POLICIES)
@pytest.mark.parametrize("family", FAMILIES)
def test_they_equal_the_dual_from_dense_jacobians(family, policy):
    with always_forward(), spy_on(ForwardRows, "both_deviations") as spy:
        assert_equals_plain_dual(*random_network(family, 4, seed=4), policy)
    assert spy.called


@pytest.mark.parametrize("name", some(CASES, 12))
def test_through_every_layer(name):
    torch.manual_seed(0)
    model, shape = CASES[name]()
    with always_forward():
        assert_equals_plain_dual(model.double().eval(), shape, "crown")


@pytest.mark.parametrize("kind", some(KINDS, 3))
def test_over_every_region(kind):
    model, shape = random_network("residual", 3, seed=3)
    region = random_region(shape, 1, batch=3, kinds=(kind,))
    assert_same_both_ways(model, region, all_boxes=kind.startswith("clipped"))


@pytest.mark.parametrize("outward", [False, True])
def test_through_curves_and_with_two_inputs(outward):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.rest = mlp(3, 6, 5), mlp(2, 5), mlp(10, 7, 2)

        def forward(self, x, y):
            return self.rest(torch.cat([self.left(x).tanh(), self.right(y).sigmoid()], 1))

    torch.manual_seed(0)
    regions = tuple(fastdual.Ball(torch.rand(2, n).double(), 0.5) for n in (3, 2))
    assert_same_both_ways(Two().double(), regions, all_boxes=True, outward=outward)


def test_columns_that_do_not_fit_are_made_again():
    model, shape = random_network("convolutional", 4, seed=4)
    region = random_region(shape, 0)
    with spy_on(Columns, "_units") as seeds:
        assert_same_both_ways(model, region, alpha="wong-kolter", memory=1)
    assert seeds.call_count > len({id(call.args[1]) for call in seeds.call_args_list})


def test_a_bias_far_above_the_columns_takes_nothing_from_them():
    class Own(Linear):
        pass

    torch.manual_seed(0)
    model = mlp(2, 8, 8, 8, 2).double().requires_grad_(False)
    shifted = Lambda(lambda x, net: net((x + 1e6) * 1e-12 - 1e-6), model)
    region = fastdual.Ball(torch.zeros(1, 2).double(), 1e12)
    for layers in (None, {"linear": Own}):
        assert_same_both_ways(shifted, region, layers=layers)


@pytest.mark.parametrize("policy", ["wong-kolter", "crown"])
def test_gradients_flow_through_them(policy):
    model, shape = random_network("dense", 4, seed=4)
    region, weights = random_region(shape, 0, batch=2), list(model.parameters())
    both = assert_same_both_ways(model, region, alpha=policy)
    assert_close(*(torch.autograd.grad(found.lower.sum(), weights) for found in both))
    labels = torch.arange(2)
    backward = fastdual.robust_loss(model, region, labels, policy)
    with always_forward():
        forward = fastdual.robust_loss(model, region, labels, policy)
    assert_close(*(torch.autograd.grad(loss, weights) for loss in (forward, backward)))


def test_the_loss_keeps_its_gradient_if_columns_would_pay_only_in_its_second_pass():
    """The loss runs each layer's rows twice, the first time without autograd."""
    model, shape = random_network("dense", 4, seed=4)
    region, weights = random_region(shape, 0, batch=2), list(model.parameters())
    backward = fastdual.robust_loss(model, region, torch.arange(2))

    def cost(*_):
        return 0 if torch.is_grad_enabled() else math.inf

    with always_forward(), mock.patch.object(Direction, "_cost_to", cost):
        forward = fastdual.robust_loss(model, region, torch.arange(2))
    assert_close(*(torch.autograd.grad(loss, weights) for loss in (forward, backward)))


def test_an_eps_of_zero_has_its_gradient():
    torch.manual_seed(0)
    eps = torch.tensor([[0.5, 0.0, 0.5]], dtype=torch.float64, requires_grad=True)
    region = fastdual.Ball(torch.rand(1, 3).double(), eps)
    both = assert_same_both_ways(mlp(3, 16, 16, 2).double(), region)
    assert_close(*(torch.autograd.grad(found.lower.sum(), eps) for found in both))


@pytest.mark.parametrize(("free", "expected"), [(3, True), (600, False)])
def test_the_free_inputs_decide_the_direction(free, expected):
    torch.manual_seed(0)
    model, eps = mlp(600, 400, 400, 400, 2).requires_grad_(False), torch.zeros(1, 600)
    eps[:, :free] = 0.6 / free
    with spy_on(Columns, "at") as spy:
        fastdual.bound(model, fastdual.Ball(torch.rand(1, 600), eps))
    assert spy.called == expected
