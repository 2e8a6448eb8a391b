"""The losses that mix an attack with a bound."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdual
from fastdual.training.attack import attack_points
from fastdual.training.modes import as_evaluated
from tests.networks import linear, mlp


def softplus(value):
    return math.log(1 + math.exp(value))


def test_cc_mixes_the_margins_and_mtl_the_losses():
    """The margin 2·relu(x + 2) − relu(x + 2) is 1 at worst on [−1, 1], and −1 by intervals."""
    model = nn.Sequential(linear([[1.0], [1.0]], [2.0, 2.0]), nn.ReLU(), linear([[2.0, -1.0]]))
    ball = fastdual.Ball(torch.zeros(1, 1).double(), 1.0)

    def loss(method="ibp", **options):
        return fastdual.robust_loss(model, ball, [1], method=method, **options).item()

    assert loss() == pytest.approx(softplus(1))
    assert loss(attack_weight=1) == pytest.approx(softplus(-1))
    assert loss(attack_weight=0.75) == pytest.approx(softplus(-0.5))
    mtl = 0.75 * softplus(-1) + 0.25 * softplus(1)
    assert loss(attack_weight=0.75, combine="losses") == pytest.approx(mtl)
    with_clean = 0.5 * softplus(-0.5) + 0.5 * softplus(-2)
    assert loss(attack_weight=0.75, clean_weight=0.5) == pytest.approx(with_clean)
    for method in ("dual", "crown-ibp"):
        assert loss(method, attack_weight=0.75) == pytest.approx(softplus(-1))


@pytest.mark.parametrize("method", ["dual", "crown-ibp", "ibp"])
def test_the_losses_lie_between_the_attacks_and_the_bounds(method):
    torch.manual_seed(0)
    model, y = mlp(3, 8, 8, 4).double(), torch.tensor([0, 3, 1, 2])
    ball = fastdual.Ball(torch.rand(4, 3).double(), 0.7)

    def loss(**options):
        torch.manual_seed(1)
        return fastdual.robust_loss(model, ball, y, method=method, reduction="none", **options)

    cc, mtl = loss(attack_weight=0.5), loss(attack_weight=0.5, combine="losses")
    assert (torch.stack([loss(attack_weight=1), cc, mtl, loss()]).diff(dim=0) > 0).all()


def regions():
    torch.manual_seed(0)
    x, table = torch.rand(3, 4, 2).double(), torch.randn(9, 2).double()
    yield from (fastdual.Ball(x, 0.3, p, clip=(0, 1)) for p in (math.inf, 2, 1))
    yield fastdual.Ball(x, 2, 0, clip=(0, 1))
    yield fastdual.Constrained(fastdual.Ball(x, 0.3), torch.ones(1, 4, 2), x.sum((1, 2))[:, None])
    ids = torch.randint(9, (3, 4))
    yield fastdual.substitutions(table, ids, torch.randint(9, (3, 4, 3)), budget=2)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("region", [*regions()], ids=["inf", "2", "1", "0", "cut", "words"])
def test_the_attack_stays_in_every_region_and_raises_the_loss(region, steps):
    torch.manual_seed(0)
    model, y = nn.Sequential(nn.Flatten(), nn.Linear(8, 2)).double(), torch.tensor([0, 1, 0])
    (points,) = attack_points(as_evaluated(model, region), [region], y, steps)
    rounded = region.rounded(points, torch.float64, fastdual.Interval(*region.hull()))
    assert region.contains(rounded).all()
    torch.testing.assert_close(rounded, points)
    assert F.cross_entropy(model(points), y) > F.cross_entropy(model(region.centre), y)


def test_the_attack_passes_gradients_to_the_substitute_that_it_chose():
    table = torch.tensor([[1.0], [-1.0], [3.0]], dtype=torch.float64, requires_grad=True)
    region = fastdual.substitutions(table, [[0]], {0: [1, 2]})
    model = nn.Sequential(nn.Flatten(), linear([[1.0]]))
    fastdual.robust_loss(model, region, [1], attack_weight=1).backward()
    assert table.grad.flatten().tolist() == pytest.approx([0, -1 / (1 + math.exp(-1)), 0])


def test_batch_norm_takes_its_statistics_once_from_the_attacks_points():
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=1.0), linear([[1.0]])).double()
    ball = fastdual.Ball(torch.tensor([[0.0], [4.0]]).double(), 1.0)
    loss = fastdual.robust_loss(model, ball, [1, 1], attack_weight=0.5, clean_weight=0.5)
    # The points are −1 and 3, with mean 1 and deviation 2.
    assert (model[0].running_mean.item(), model[0].num_batches_tracked.item()) == (1, 1)
    expected = (softplus(1) + softplus(-1) + softplus(0.5) + softplus(-1.5)) / 4
    assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_each_example_is_attacked_under_its_own_mask():
    torch.manual_seed(0)
    model = fastdual.models.Transformer(3, 4, 2, norm="none").double()
    x, y = torch.randn(2, 3, 4).double(), torch.tensor([0, 1])
    padding = torch.tensor([[False, False, False], [False, False, True]])
    region = fastdual.Ball(x, 0.1), padding
    attacked = fastdual.robust_loss(model, region, y, attack_weight=1, reduction="none")
    assert (F.cross_entropy(model(x, padding), y, reduction="none") < attacked).all()
    assert (attacked < fastdual.robust_loss(model, region, y, method="ibp", reduction="none")).all()


@pytest.mark.parametrize(
    "options",
    [{"attack_weight": 1.5}, {"attack_weight": math.nan}, {"combine": "cc"}, {"attack_steps": 0}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        fastdual.robust_loss(nn.Linear(1, 2), fastdual.Ball(torch.ones(1, 1), 1), [0], **options)
