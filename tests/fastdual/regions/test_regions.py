"""Constrained regions, ℓ0 balls and substitutions, in every use of a region."""

import itertools
import math
from unittest import mock

import pytest
import torch
from torch import nn

import fastdual
from fastdual import Ball, Box, Constrained, bound, substitutions
from fastdual.boxes.rows.window_plan import WindowPlan
from fastdual.boxes.rows.windows import WindowRows
from tests.fastdual.regions.cases import REGIONS, extreme_points, small_problem
from tests.networks import Lambda, ends, linear
from tests.sweep import SWEEP

SQUARE = Box(torch.zeros(1, 2).double(), torch.ones(1, 2).double())


@pytest.mark.parametrize("eps", [True, 1, 10**30, 1e30])
def test_any_kind_of_number_is_a_radius(eps):
    lower, upper = Ball(torch.full((1, 1), 0.5), eps, clip=(0, 1)).hull()
    assert (lower.item(), upper.item()) == (0, 1)


def test_one_changed_pixel():
    ball = Ball(torch.full((1, 3), 0.5).double(), 1, p=0, clip=(0, 1))
    for function in bound, fastdual.interval_bound:
        assert ends(function(linear([[1, 2, 3]]), ball)) == (1.5, 4.5)


def test_an_l0_ball_counts_whole_entries():
    ball = Ball(torch.full((4, 3), 0.5).double(), torch.tensor([0, 0.9, 2.5, 99]), 0, (0, 1))
    assert bound(linear([[1, 2, 3]]), ball).upper.flatten().tolist() == [3, 3, 5.5, 6]
    with pytest.raises(ValueError, match="finite clip"):
        Ball(ball.x, 1, p=0)
    with pytest.raises(ValueError, match="not convex"):
        Constrained(ball, [[1, 1, 1]], [1])


def test_conditions_tighten_the_bound_and_the_boxes():
    model = nn.Sequential(linear([[1, 1], [1, -1]]), nn.ReLU(), linear([[1, 1]]))
    triangle = Constrained(SQUARE, [[1, 1]], [0.5])
    found = bound(model, triangle, all_boxes=True)
    assert found.intermediate["0"].upper.tolist() == [pytest.approx([0.5, 0.5])]
    assert found.upper.item() == pytest.approx(1)
    assert fastdual.interval_bound(model, triangle).upper.item() == pytest.approx(1.5)
    nested = Constrained(triangle, [[1, -1]], 0)
    assert bound(model, nested).upper.item() == pytest.approx(0.5)
    unconstrained = Constrained(SQUARE, torch.zeros(0, 2), torch.zeros(0))
    assert ends(bound(model, unconstrained)) == ends(bound(model, SQUARE))


def test_many_conditions_on_few_inputs():
    angles = torch.arange(200).double() * math.pi / 100
    normals = torch.stack([angles.cos(), angles.sin()], 1)
    polygon = Constrained(SQUARE, normals, 0.25 + normals.sum(1) / 2)
    assert ends(bound(linear([[1, 1]]), polygon)) == pytest.approx((1 - 8**-0.5, 1 + 8**-0.5))


def test_gains_that_tie_in_an_l1_ball_meet_the_conditions():
    ball = Ball(torch.zeros(1, 3).double(), 1, p=1, clip=(0, 0.4))
    for row in torch.eye(3):
        assert bound(
            linear([[1, 1, 1]]), Constrained(ball, row[None], 0)
        ).upper.item() == pytest.approx(0.8)


@pytest.mark.parametrize("p", [math.inf, 2, 1])
def test_an_empty_region_is_an_error(p):
    """Each condition by itself leaves points. The second example keeps a single line."""
    ball = Ball(torch.full((3, 2), 0.5), 1, p, (0, 1))
    region = Constrained(ball, [[1, -1], [-1, 1]], [[0.1, 0.1], [0.25, -0.25], [0.1, -0.1000001]])
    assert region.is_empty().tolist() == [False, False, True]
    model = linear([[1, -1]], dtype=torch.float32)
    with pytest.raises(ValueError, match=r"no point .* at index \[2\]"):
        bound(model, region)
    assert ends(bound(model, region[1:2])) == pytest.approx((0.25, 0.25))
    assert Constrained(ball, [[0, 0]], [-1e-30]).is_empty().all()


@pytest.mark.parametrize(
    ("A", "b", "cause"),
    [
        ([[1, 1, 1]], [1], "A has shape"),
        ([[1, 1]], [1, 2], "A has shape"),
        ([[1, 1]], [[1], [2]], "b has shape"),
        ([[1, math.nan]], [1], "A is NaN"),
        ([[1, 1]], [math.inf], "b is NaN or infinite"),
    ],
)
def test_bad_conditions_are_refused(A, b, cause):
    with pytest.raises(ValueError, match=cause):
        Constrained(SQUARE, A, b)


def test_a_point_on_a_condition_is_judged_exactly():
    region = Constrained(SQUARE, [[1, 1]], [0.5])[torch.zeros(3).long()]
    points = torch.tensor([[0.25, 0.25], [0.5, 1e-30], [0.5, 0]], dtype=torch.float64)
    assert region.contains(points).tolist() == [True, False, True]


@pytest.mark.parametrize("budget", [None, 0, 1, 99, [2, 0, 1]], ids=str)
def test_substitutions_are_exact_for_a_linear_model(budget):
    torch.manual_seed(0)
    embedding = nn.Embedding(9, 2, padding_idx=0).double()
    model = nn.Sequential(nn.Flatten(), nn.Linear(8, 3)).double()
    ids = torch.tensor([[1, 2, 3, 1], [2, 2, 0, 0], [4, 0, 0, 0]])
    substitutes = {1: [5, 6, 7], 2: [8], 3: []}
    found = bound(model, substitutions(embedding, ids, substitutes, budget))
    budgets = torch.tensor(4 if budget is None else budget).expand(3)
    for sentence, most, lower, upper in zip(ids, budgets, found.lower, found.upper, strict=True):
        options = ([i, *substitutes.get(i, [])] for i in sentence.tolist())
        every = torch.tensor(list(itertools.product(*options)))
        outputs = model(embedding(every[(every != sentence).sum(1) <= most]))
        torch.testing.assert_close((lower, upper), (outputs.amin(0), outputs.amax(0)))
    found.lower.sum().backward()
    assert embedding.weight.grad[0].eq(0).all()
    assert embedding.weight.grad[2:5].ne(0).all()


def test_substitutions_take_no_substitutes_and_refuse_bad_budgets():
    table, ids = torch.rand(5, 2), torch.tensor([[1, 2]])
    for none in {}, torch.zeros(1, 2, 0):
        found = bound(nn.Flatten(), substitutions(table, ids, none, 1))
        assert found.lower.equal(found.upper)
    for budget, cause in (-1, "negative"), (1.5, "integers"), ([1, 2], "shape"):
        with pytest.raises(ValueError, match=cause):
            substitutions(table, ids, {}, budget)


@pytest.mark.parametrize("kind", REGIONS)
def test_a_bound_holds_and_does_not_depend_on_the_chunks(kind):
    model, region, c = small_problem(kind, nn.Tanh, torch.float32)
    found = bound(model, region, c)
    values = (c @ model(extreme_points(region, 30).flatten(0, 1)).view(30, 2, 3, 1))[..., 0]
    assert (found.lower <= values + 1e-5).all()
    assert (values <= found.upper + 1e-5).all()
    assert found.lower.mean() > bound(model, Box(*region.hull()), c).lower.mean()
    chunked = bound(model, region, c, upper=False, memory=2000)
    torch.testing.assert_close(chunked.lower, found.lower, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["one condition", "l0", "words"])
def test_a_convolution_gets_the_boxes_of_full_rows(kind):
    torch.manual_seed(0)
    first, second = nn.Conv1d(2, 3, 3, padding=1), nn.Conv1d(3, 2, 2, padding=1)
    model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU()).double()
    region = REGIONS[kind](torch.rand(2, 2, 9).double())
    with mock.patch.object(
        WindowRows, "deviation", autospec=True, side_effect=WindowRows.deviation
    ) as spy:
        windowed = bound(model, region, all_boxes=True).intermediate
    assert spy.called
    with mock.patch.object(WindowPlan, "of", return_value=None):
        torch.testing.assert_close(windowed, bound(model, region, all_boxes=True).intermediate)


def test_sentences_that_share_their_rows_get_the_boxes_of_each_alone():
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(3).eval()
    norm.weight.data = torch.tensor([1.0, -2, 0.5])
    layers = nn.Conv1d(2, 3, 3, padding=1), norm, nn.ReLU()
    model = Lambda(lambda z, head: head(z.transpose(1, 2)), nn.Sequential(*layers)).double().eval()
    region = REGIONS["words"](torch.rand(3, 7, 2).double())
    graph = fastdual.trace(model, region.x)
    together = bound(graph, region, all_boxes=True).intermediate
    for i in range(3):
        alone = bound(graph, region[i : i + 1], all_boxes=True).intermediate
        torch.testing.assert_close({k: box.pick([i]) for k, box in together.items()}, alone)


@pytest.mark.parametrize("kind", REGIONS if SWEEP else ["conditions", "l0", "words"])
def test_the_robust_loss_has_the_gradient_of_its_differences(kind):
    """In one random direction, of the first layer's weights and of the region's centre."""
    model, region, _ = small_problem(kind)
    x, turn = region.anchor + 0.3 * (kind == "one condition"), torch.randn(7, 6).double()
    fixed, move = REGIONS[kind](x), torch.randn_like(x)

    def loss(t):
        moved = REGIONS[kind](x + t * move)
        if isinstance(moved, Constrained):
            moved = Constrained(moved.region, fixed.A * (1 + t / 8), fixed.b * (1 + t / 4))
        wrapper = fastdual.RobustLoss(model)
        weights = {"model.1.weight": model[1].weight + t * turn}
        return torch.func.functional_call(wrapper, weights, (moved, torch.tensor([0, 1])))

    zero = torch.zeros((), dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(zero), zero)
    with torch.no_grad():
        difference = (loss(zero + 1e-5) - loss(zero - 1e-5)) / 2e-5
    assert gradient.item() == pytest.approx(difference.item(), rel=1e-3)


def lowest(plane, regions, sign=1):
    """The plane's least value over the regions, or its greatest for a sign of −1."""
    weights = plane.weight if isinstance(plane.weight, tuple) else (plane.weight,)
    pairs = zip(weights, regions, strict=True)
    return plane.bias + sum(
        (w * r.support().maximiser(-sign * w)).flatten(2).sum(2) for w, r in pairs
    )


@pytest.mark.parametrize(
    "options",
    [
        {"memory": 1},
        {"alpha": "wong-kolter", "outward": True},
        {"alpha": fastdual.Optimizer(steps=10)},
        # Over the tighter boxes this start is worse in some rows, which keep their first plane.
        {"alpha": fastdual.Optimizer(steps=0), "intermediate": fastdual.Optimizer(steps=10)},
    ],
    ids=str,
)
def test_the_planes_attain_the_bounds(options):
    model, region, _ = small_problem("l0")
    c = torch.randn(20, 3)
    planes, found = (
        fastdual.linear_bound(model, region, c, **options),
        bound(model, region, c, **options),
    )
    assert planes.lower.weight.shape == (2, 20, 3, 2)
    torch.testing.assert_close(lowest(planes.lower, [region]), found.lower)
    torch.testing.assert_close(lowest(planes.upper, [region], -1), found.upper)


def test_planes_in_several_inputs():
    class Joined(Lambda):
        def forward(self, x, y, unused):
            return self.parts[0](x + y.view(-1, 3, 2))

    model, region, c = small_problem("words")
    other = REGIONS["conditions"](torch.rand(2, 6).double())
    regions = region, other, Box(*other.hull())
    graph = fastdual.trace(Joined(None, model), tuple(r.anchor for r in regions))
    planes = fastdual.linear_bound(
        graph, regions, c, "optimized", intermediate="crown", upper=False
    )
    assert planes.upper is None
    assert not planes.lower.weight[2].any()
    torch.testing.assert_close(lowest(planes.lower, regions), planes.bounds.lower)


def test_a_plane_that_overflows_is_infinite_and_flat():
    model = nn.Sequential(linear([[1e300, 1]]), nn.ReLU(), linear([[1e300]]))
    planes = fastdual.linear_bound(model, SQUARE)
    assert planes.upper.bias.item() == math.inf
    assert not planes.upper.weight.any()
