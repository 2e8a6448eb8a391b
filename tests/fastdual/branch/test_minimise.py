"""`minimise` brackets the least value at any time, on any layer and in any region."""

import math
from contextlib import suppress
from unittest import mock

import pytest
import torch
from torch import nn

import fastdual
from fastdual.branch.frontier import Domains, Frontier
from fastdual.branch.planes import best_mixture
from fastdual.branch.refinement import refined
from fastdual.branch.root import Root
from tests.networks import Lambda, interval, linear, mlp, random_region, sample
from tests.sweep import some

SQUARE = fastdual.Box(*torch.tensor([[[-1.0, -1.0]], [[1.0, 1.0]]], dtype=torch.float64))
TWINS = nn.Sequential(linear([[1], [1]]), nn.ReLU(), linear([[1, -1]]))  # r(x) − r(x)
CURVES = {
    "tanh": nn.Tanh(),
    "product": Lambda(lambda z: z * z.flip(1)),
    "softmax": nn.Softmax(1),
    "max": Lambda(lambda z: z.maximum(z.roll(1, 1)).sin()),
    "leaky": nn.LeakyReLU(0.2),
}


def results_until(domains, *arguments, **options):
    """The result after each batch. It stops by work, so that no test depends on a clock."""
    results = []

    def progress(result):
        results.append(result)
        if result.domains > domains:
            raise InterruptedError

    with suppress(InterruptedError):
        fastdual.minimise(*arguments, seconds=None, progress=progress, **options)
    return results


def refining_at_once(domains_each, roots=None):
    """A tiny search would end before its root is refined."""
    swept = Root.swept

    def refined_root(task, region):
        root = swept(task, region)
        if root.lp is not None:
            root = refined(task, root, domains_each, math.inf)
        if roots is not None:
            roots.append(root)
        return root

    return mock.patch.object(Root, "swept", refined_root)


@pytest.mark.parametrize("split", ["neurons", "region"])
@pytest.mark.parametrize("curve", some(CURVES, 2))
@pytest.mark.parametrize("seed", some(range(4), 4))
def test_the_minimum_of_a_curved_network_is_a_dense_grids(seed, curve, split):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 3), CURVES[curve], nn.Linear(3, 1)).double()
    model.requires_grad_(False)[0].weight.mul_(3)
    least = model(torch.cartesian_prod(*[torch.linspace(-1, 1, 301).double()] * 2)).min()
    found = results_until(10_000, model, SQUARE, split=split, tolerance=0.005)[-1]
    assert found.lower <= least
    assert found.upper <= least + 0.005 * (1 + least.abs())
    assert model(found.point[0]).item() == pytest.approx(found.upper.item())
    assert found.upper - found.lower <= 0.005 * (1 + found.upper.abs())


@pytest.mark.parametrize("kind", some(["l2", "inf", "clipped l1", "l0"], 3))
def test_every_result_on_the_way_is_valid_and_no_worse_than_the_last(kind):
    torch.manual_seed(0)
    model = mlp(20, 16, 16, 2).double().requires_grad_(False)
    region = random_region((20,), 1, batch=2, kinds=(kind,))
    points = sample(region, 500)
    if kind == "l0":
        region = fastdual.Ball(region.x, 2, p=0, clip=(0, 1))
        points = region.x.expand(500, -1, -1).scatter(2, torch.randint(20, (500, 2, 2)), 1.0)
    results = results_until(150, model, region)
    lower, upper = (torch.stack([getattr(r, end) for r in results]) for end in ("lower", "upper"))
    assert (lower[1:] >= lower[:-1]).all()
    assert (upper[1:] <= upper[:-1]).all()
    assert (lower[-1] <= model(points).amin(0).minimum(upper[-1])).all()
    assert (lower[-1, 0] > fastdual.bound(model, region).lower[0]).all()
    for objective, point in enumerate(results[-1].point.unbind(1)):
        assert region.contains(point).all()
        torch.testing.assert_close(model(point)[:, objective], upper[-1, :, objective])


@pytest.mark.parametrize("split", ["neurons", "region"])
def test_deciding_stops_at_each_examples_sign(split):
    region = fastdual.Box(*(end.repeat(3, 1) for end in interval(-1, 1)))
    offsets = torch.tensor([[0.1], [-0.1], [0.0]])
    found = fastdual.minimise(TWINS, region, offsets=offsets, decide=True, split=split)
    assert (found.lower[:, 0] > 0).tolist() == [True, False, False]
    assert found.upper.equal(offsets.double())


@pytest.mark.parametrize("split", ["neurons", "region"])
@pytest.mark.parametrize("layer", some([nn.ReLU(), nn.Tanh()], 2))
def test_the_largest_of_several_terms(layer, split):
    """max(f(x), 0.5 − f(x)) is least where the two meet."""
    C, offsets = torch.tensor([[[[1.0], [-1.0]]]]), torch.tensor([0, 0.5])
    options = {"offsets": offsets, "split": split, "tolerance": 0.005}
    found = fastdual.minimise(nn.Sequential(layer), interval(-1, 2), C, **options)
    assert 0.24 < found.lower <= 0.25 <= found.upper < 0.26


def test_a_case_that_touches_zero_ends_without_a_time_limit(monkeypatch):
    monkeypatch.setattr("fastdual.branch.loop.GRACE_ROUNDS", 3)
    found = fastdual.minimise(TWINS, interval(-1, 1), offsets=1e-17, decide=True, seconds=None)
    assert found.lower <= 0 < found.upper


@pytest.mark.parametrize("split", ["neurons", "region"])
def test_a_rule_chooses_the_splits(split):
    model = nn.Sequential(
        linear([[1, 0], [1, 0], [0, 1], [0, 1]]), nn.ReLU(), linear([[1, -1] * 2])
    )
    for sign, first in (1, 0), (-1, 3 if split == "neurons" else 1):
        options = {"decide": True, "record": True, "split": split}
        options["rule"] = lambda candidates, sign=sign: (
            0 * candidates.score - sign * candidates.index
        )
        (tree,) = fastdual.minimise(model, SQUARE, offsets=0.2, **options).trees
        halved = (tree.swept | (split == "neurons"))[1:]
        assert tree.index[1:][halved][0] == first


def test_the_open_domains_keep_to_the_memory():
    """Here every split leaves two open domains, down to the depth 12."""
    first = torch.zeros(1, dtype=torch.long)
    root = Domains.roots(first, first[None], first, {"state": torch.zeros(1, 230)})
    frontier, seen, most = Frontier(root, memory=200_000), 0, 0
    while frontier.count:
        parents = frontier.pop(64)
        halves = parents.mapped(lambda part: torch.cat([part, part]))
        halves.urgency.copy_(halves.depth.add_(1))
        frontier.push(halves[halves.depth < 12])
        seen, most = seen + len(parents), max(most, len(frontier.store))
    assert seen == 2**12 - 1
    assert most <= frontier.capacity + 12 == 212


def test_a_mixture_of_planes_is_below_its_largest_and_finds_the_best_of_two():
    torch.manual_seed(0)
    least, slopes = torch.randn(50, 2).double(), torch.randn(50, 2, 3).double()
    weights, value, _ = best_mixture(least, slopes, torch.ones(50, 3).double())
    shares = torch.linspace(0, 1, 2001).double()
    mixtures = torch.stack([shares, 1 - shares], 1)
    best = ((least + slopes.abs().sum(2)) @ mixtures.T - (mixtures @ slopes).abs().sum(2)).amax(1)
    torch.testing.assert_close(value, best, atol=5e-3, rtol=0)
    assert (weights >= 0).all()


@pytest.mark.parametrize("split", ["neurons", "region"])
def test_an_overflow_proves_nothing(split):
    model = nn.Sequential(linear([[1e200], [1e200]]), nn.ReLU(), linear([[1e200, -1e200]]))
    for result in results_until(20, model, interval(-1, 1), offsets=-1, split=split):
        assert result.lower <= -1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": 0}, "seconds is 0"),
        ({"tolerance": math.nan}, "tolerance is nan"),
        ({"split": "relu"}, "split is 'relu'"),
        ({"record": True}, "give decide=True"),
        ({"offsets": torch.zeros(5)}, r"offsets has shape \(5,\); give \(1, 1\)"),
        ({"offsets": math.inf}, "offsets is NaN or infinite"),
        ({"memory": 0}, "memory is 0"),
        ({"rule": lambda candidates: 1.0}, "the split rule must return"),
        ({"region": (SQUARE, SQUARE)}, "one input"),
        ({"region": fastdual.Ball(torch.zeros(1, 1), 1, p=2), "split": "region"}, "only a box"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fastdual.minimise(TWINS, **{"region": interval(-1, 1)} | options)
