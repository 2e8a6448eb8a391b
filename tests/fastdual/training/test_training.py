"""robust_loss: its value, its gradient, and what training mode means to it."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdual
from fastdual.boxes.rows.ragged import map_rows
from tests.networks import Lambda, linear, mlp

METHODS = ("dual", "crown-ibp", "ibp")


def convolutional(*extra):
    """Its first convolution drops a row and a column; its second has uneven padding to undo."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 2, 3, 2), *extra, nn.ReLU(), nn.Conv2d(2, 2, 2, 2, 1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 3))
    return model.double(), torch.rand(4, 1, 8, 8).double(), torch.tensor([0, 1, 2, 1])


def attacked_loss(model, ball, y):
    """The highest cross-entropy that projected gradient ascent meets, for each example."""
    z, worst = ball.x, torch.zeros(len(y)).double()
    for _ in range(25):
        z = z.detach().requires_grad_()
        losses = F.cross_entropy(model(z), y, reduction="none")
        worst = worst.maximum(losses.detach())
        (gradient,) = torch.autograd.grad(losses.sum(), z)
        if ball.p == math.inf:
            z = (z + ball.eps / 4 * gradient.sign()).clamp(*ball.hull())
        else:
            move = (z - ball.x + 1e3 * gradient).renorm(ball.p, 0, ball.eps)
            z = (ball.x + move).clamp(0, 1)
    return worst


@pytest.mark.parametrize("method", METHODS)
def test_a_linear_models_loss_is_the_worst_in_the_region(method):
    model = nn.Sequential(linear([[1.0, -2.0], [0.0, 1.0]]))
    box = fastdual.Box(torch.tensor([[0.0, 0.0]]).double(), torch.tensor([[2.0, 1.0]]).double())
    worst, clean = math.log(1 + math.exp(3)), math.log(1 + math.exp(0.5))
    for weight in (0, 0.25, 1):
        loss = fastdual.robust_loss(model, box, [0], method=method, clean_weight=weight)
        assert loss.item() == pytest.approx((1 - weight) * worst + weight * clean)


def test_each_method_and_policy_uses_its_own_bound():
    torch.manual_seed(0)
    model, y = mlp(3, 8, 8, 8, 3).double(), torch.tensor([0, 2])
    ball, c = fastdual.Ball(torch.rand(2, 3).double(), 1.0), fastdual.margins(y, 3)
    bounds = {
        ("ibp", "crown"): fastdual.interval_bound(model, ball, c),
        ("crown-ibp", "crown"): fastdual.bound(model, ball, c, intermediate="interval"),
        ("dual", "crown"): fastdual.bound(model, ball, c),
        ("dual", "one"): fastdual.bound(model, ball, c, "one"),
    }
    sums = set()
    for (method, alpha), bound in bounds.items():
        losses = fastdual.robust_loss(model, ball, y, alpha, method=method, reduction="none")
        torch.testing.assert_close(losses, (1 + (-bound.lower).exp().sum(1)).log())
        total = fastdual.robust_loss(model, ball, y, alpha, method=method, reduction="sum")
        torch.testing.assert_close(total, losses.sum())
        sums.add(total.item())
    assert len(sums) == len(bounds)


@pytest.mark.parametrize("p", [math.inf, 2, 1])
def test_the_loss_bounds_the_attacked_loss_from_above(p):
    model, x, y = convolutional()
    ball = fastdual.Ball(x, 0.2, p, clip=(0, 1))
    attacked = attacked_loss(model, ball, y)
    assert (attacked >= F.cross_entropy(model(x), y, reduction="none")).all()
    assert attacked.mean() > F.cross_entropy(model(x), y)
    choices = [("dual", alpha) for alpha in (*fastdual.POLICIES, 0.3)]
    for method, alpha in [*choices, ("crown-ibp", "crown"), ("ibp", "crown")]:
        losses = fastdual.robust_loss(model, ball, y, alpha, method=method, reduction="none")
        assert (losses >= attacked - 1e-12).all(), (method, alpha)


def test_optimised_alpha_lowers_the_loss_and_keeps_a_gradient():
    torch.manual_seed(0)
    model, y = mlp(3, 8, 8, 3).double(), torch.tensor([0, 2])
    ball = fastdual.Ball(torch.rand(2, 3).double(), 1.0)
    loss = fastdual.robust_loss(model, ball, y, fastdual.Optimizer(steps=10))
    assert attacked_loss(model, ball, y).mean() <= loss < fastdual.robust_loss(model, ball, y)
    loss.backward()
    assert all(weight.grad.abs().sum() > 0 for weight in model.parameters())


@pytest.mark.parametrize(
    ("method", "alpha", "p", "normalised"),
    [
        ("dual", "wong-kolter", math.inf, False),
        ("dual", "crown", 2, False),
        ("dual", "crown", math.inf, True),
        ("crown-ibp", "wong-kolter", math.inf, True),
        ("ibp", "crown", math.inf, True),
    ],
)
def test_gradients_pass_gradcheck(method, alpha, p, normalised):
    model, x, y = convolutional(*[nn.BatchNorm2d(2)] * normalised)
    module = fastdual.RobustLoss(model)
    names, weights = zip(*module.named_parameters(), strict=True)

    def loss(x, *weights):
        arguments = fastdual.Ball(x, 0.1, p), y, alpha
        options = {"method": method, "clean_weight": 0.3}
        tensors = dict(zip(names, weights, strict=True))
        return torch.func.functional_call(module, tensors, arguments, options)

    inputs = [t.detach().clone().requires_grad_() for t in (x, *weights)]
    assert torch.autograd.gradcheck(loss, inputs, fast_mode=True, atol=1e-8, rtol=1e-5)


@pytest.mark.parametrize("geometry", [(4, 2, 1), (3, 2, 0), ((2, 3), (3, 2), (0, 2))])
def test_a_convolutions_transpose_has_the_right_gradient(geometry):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(2, 3, *geometry).double(), torch.rand(2, 2, 6, 7).double().requires_grad_()
    (layer,) = fastdual.trace(nn.Sequential(conv), x).bind(x).values()
    v, direction = torch.randn_like(conv(x)).requires_grad_(), torch.randn_like(x)
    ours, plain = layer.transpose(v), torch.autograd.grad(conv(x), x, v, create_graph=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(handed, (v, conv.weight), direction) for handed in (ours, plain))
    )


def test_batch_norm_in_training_mode_holds_the_clean_batchs_statistics():
    model, x, y = convolutional(nn.BatchNorm2d(2))
    plain, frozen = copy.deepcopy(model), copy.deepcopy(model).eval()
    variance, mean = torch.var_mean(model[0](x).detach(), (0, 2, 3), correction=0)
    frozen[1].running_mean, frozen[1].running_var = mean, variance
    ball = fastdual.Ball(x, 0.1)
    loss = fastdual.robust_loss(model, ball, y, clean_weight=0.5)
    torch.testing.assert_close(loss, fastdual.robust_loss(frozen, ball, y, clean_weight=0.5))
    # The running statistics move once, as in a plain step, and the mode stays.
    clean = F.cross_entropy(plain(x), y)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert all(module.training for module in model.modules())
    # With no room to move, it is a plain step, gradient through the statistics included.
    point = fastdual.robust_loss(model, fastdual.Ball(x, 0.0), y)
    torch.testing.assert_close(point, clean)
    torch.testing.assert_close(
        torch.autograd.grad(point, list(model.parameters())),
        torch.autograd.grad(clean, list(plain.parameters())),
    )


def test_a_batch_norm_in_evaluation_mode_stays_frozen():
    model, x, y = convolutional(nn.BatchNorm2d(2))
    model[1].eval()
    loss = fastdual.robust_loss(model, fastdual.Ball(x, 0.1), y, clean_weight=0.5)
    assert [model.training, model[1].training, model[1].num_batches_tracked] == [True, False, 0]
    frozen = fastdual.robust_loss(model.eval(), fastdual.Ball(x, 0.1), y, clean_weight=0.5)
    torch.testing.assert_close(loss, frozen)


def test_dropout_acts_on_the_clean_term_only():
    model, x, y = convolutional(nn.Dropout(0.5))
    ball = fastdual.Ball(x, 0.1)
    bounded = fastdual.robust_loss(copy.deepcopy(model).eval(), ball, y)
    assert fastdual.robust_loss(model, ball, y) == bounded
    torch.manual_seed(1)
    dropped = F.cross_entropy(model(x), y)
    torch.manual_seed(1)
    mixed = fastdual.robust_loss(model, ball, y, clean_weight=0.5)
    torch.testing.assert_close(mixed, (bounded + dropped) / 2)
    assert dropped != F.cross_entropy(model.eval()(x), y)


def test_training_mode_means_the_same_for_a_forward_of_ones_own():
    model, x, y = convolutional(nn.BatchNorm2d(2))
    own = Lambda(lambda x, net: F.dropout(net(x), 0.5, net.training), copy.deepcopy(model))
    ball = fastdual.Ball(x, 0.1)
    for _ in range(2):
        losses = (fastdual.robust_loss(m, ball, y) for m in (own, model))
        torch.testing.assert_close(*losses)
    torch.testing.assert_close(own.parts[0].state_dict(), model.state_dict())


def test_a_batch_norm_without_one_meaning_is_refused():
    norm, ball = nn.BatchNorm1d(2), fastdual.Ball(torch.rand(3, 2), 0.1)
    for layers, message in [((norm, norm), "runs twice"), ((nn.SyncBatchNorm(2),), "a plain")]:
        model = nn.Sequential(*layers)
        with pytest.raises(fastdual.UnsupportedError, match=message):
            fastdual.robust_loss(model, ball, [0, 1, 0])
        assert all(module.training for module in model.modules())


def test_an_overflow_gives_an_infinite_loss():
    huge = [linear([[1e30], [1e30]], dtype=torch.float32), nn.ReLU()]
    model = nn.Sequential(*huge, linear([[1e30, 0], [0, 1]], dtype=torch.float32))
    assert fastdual.robust_loss(model, fastdual.Ball(torch.zeros(1, 1), 1.0), [1]) == math.inf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "pgd"}, "choose one of dual"),
        ({"reduction": "max"}, "choose one of mean"),
        ({"clean_weight": math.nan}, "from 0 to 1"),
        ({"labels": [0]}, "for each of the 2 examples"),
        ({"labels": [0, 2]}, "out of range"),
        ({"labels": [0.0, 1.0]}, "one integer for each example"),
    ],
)
def test_bad_arguments_are_named(options, message):
    ball = fastdual.Ball(torch.zeros(2, 2), 0.1)
    with pytest.raises(ValueError, match=message):
        fastdual.robust_loss(mlp(2, 2), ball, **{"labels": [0, 1]} | options)


def test_a_model_wrapped_for_data_parallel_training_is_refused():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        wrapped = nn.parallel.DistributedDataParallel(mlp(2, 2))
        with pytest.raises(ValueError, match="RobustLoss"):
            fastdual.robust_loss(wrapped, fastdual.Ball(torch.zeros(1, 2), 0.1), [0])
    finally:
        torch.distributed.destroy_process_group()


def test_the_initialisation_keeps_boxes_from_growing_with_depth():
    def growth(model):
        ball = fastdual.Ball(torch.randn(8, 100), 1.0)
        first, *_, last = fastdual.interval_bound(model, ball).intermediate.values()
        return (last.upper - last.lower).mean() / (first.upper - first.lower).mean()

    torch.manual_seed(0)
    model = mlp(*[100] * 7, 2)
    assert growth(model) > 50
    assert 0.5 < growth(fastdual.init_for_bounds(model)) < 2


def test_the_ramp():
    assert [fastdual.ramp(step, 2, 6) for step in (0, 2, 3, 4, 6, 9)] == [0, 0, 5 / 32, 0.5, 1, 1]
    assert [fastdual.ramp(step, 2, 2) for step in (1, 2)] == [0, 1]
    with pytest.raises(ValueError, match="start ≤ end"):
        fastdual.ramp(0, 3, 2)


def test_one_large_group_does_not_pad_all_the_small_ones():
    wanted = torch.arange(30) < torch.tensor([[2]] * 20 + [[30]])
    computed = []

    def compute(groups, columns):
        computed.append(columns.numel())
        return 100 * groups[:, None] + columns

    groups, columns, values = map_rows(wanted, 1000, compute)
    assert sum(computed) == wanted.sum()
    assert torch.equal(values, 100 * groups + columns)
