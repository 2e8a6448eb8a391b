"""Both sides agree on constrained regions, ℓ0 balls and substitutions."""

import numpy as np
import pytest
import torch
from torch import nn

import crosscheck
import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.case_boxes import relaxation_of
from crosscheck.decide.attack import Attack
from crosscheck.decide.classifier import ATTACKS, decide, margin_goal
from crosscheck.decide.radius import find_radii
from crosscheck.decide.search import Search
from tests.fastdual.regions.cases import REGIONS, extreme_points, small_problem
from tests.networks import linear
from tests.sweep import SWEEP, some

KINDS = list(REGIONS) if SWEEP else ["conditions", "l0", "words"]


@pytest.mark.parametrize("bend", some([nn.ReLU, nn.Tanh], 2))
@pytest.mark.parametrize("kind", KINDS)
def test_the_five_checks_pass_with_equality(kind, bend):
    model, region, c = small_problem(kind, bend)
    report = crosscheck.check(model, region[1:], c[1:, :1])
    assert report.ok, str(report)
    assert not report.assumptions
    assert report.dual["lp"] == pytest.approx(report.lp, abs=1e-6)
    assert report.proved == pytest.approx(report.lp, abs=1e-6)
    assert (report.replayed >= report.lp - 1e-6).all()


@pytest.mark.parametrize("kind", KINDS)
def test_the_optimiser_and_every_form_of_the_lp_agree(kind):
    model, region, c = small_problem(kind)
    case = Case.of(fastdual.trace(model, region.anchor), region, c)
    found = case.bound(alpha="optimized", intermediate="crown", upper=False)
    for example in range(2):
        relaxation, row = relaxation_of(case, found.intermediate, example), c[example, 0].numpy()
        lp = exact.solve_lp(relaxation, row).value
        assert lp - 2e-4 * (1 + abs(lp)) <= found.lower[example, 0] <= lp + 1e-7
        assert found.convergence.upper[-1, example, 0] >= lp - 1e-6
    assert exact.solve_dual(relaxation, row).value == pytest.approx(lp, abs=1e-6)
    assert exact.solve_kkt(relaxation, row).value == pytest.approx(lp, abs=1e-6)


@pytest.mark.parametrize("kind", some(["conditions", "l0", "words"], 3))
def test_a_study_explains_the_gap(kind):
    model, region, c = small_problem(kind)
    radii = {} if kind == "words" else {"eps": [1.0]}
    study = crosscheck.study(model, region[:1], c[:1], **radii)
    assert "crown" in str(study)


@pytest.mark.parametrize("kind", some(["conditions", "conditions in l1", "an equality"], 2))
def test_the_milp_keeps_to_the_conditions(kind):
    model, region, c = small_problem(kind)
    case, row = Case.of(fastdual.trace(model, region.anchor), region, c), c[0, 0].double()
    found = exact.MILP(case.network, case.exact_regions(0)).minimise(row.numpy())
    assert found.lower == pytest.approx(found.upper, abs=1e-6)
    assert (region.A[0].numpy() @ found.point <= region.b[0].numpy() + 1e-9).all()
    assert found.lower <= (model(extreme_points(region, 100)[:, 0]) @ row).min()


def test_exact_refuses_what_it_cannot_solve():
    network = exact.Network.from_weights([[[1.0, 2.0]]], [[0.0]])
    with pytest.raises(ValueError, match="no ℓ0 ball"):
        exact.MILP(network, exact.Ball([0.5, 0.5], 1, 0, (0, 1)))
    empty = exact.Constrained(exact.Box([0, 0], [1, 1]), [[1, -1], [-1, 1]], [0.1, -0.2])
    with pytest.raises(ValueError, match="no point"):
        exact.MILP(network, empty).minimise([1.0])


def test_the_residuals_see_a_point_outside_the_hull():
    network = exact.Network.from_weights([[[1.0, 2.0]]], [[0.0]])
    relaxation = exact.Relaxation(network, exact.Ball([0.5, 0.5], 1, 0, (0, 1)), {})
    solution = exact.solve_lp(relaxation, [1.0])
    for x, is_inside in ([0.25, 0.25], True), ([0.25, 0.2], False):
        residuals = exact.kkt_residuals(relaxation, [1], network.forward(x), solution.multipliers)
        assert (residuals.primal.size < 1e-12) == is_inside


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "an equality"])
def test_every_witness_lies_in_its_region(kind):
    """The labels are those that the network likes least, so that any point is a witness."""
    model, region, _ = small_problem(kind, dtype=torch.float32)
    graph, labels = fastdual.trace(model, region.anchor), model(region.anchor).argmin(1)
    region = region.to(torch.float64)
    for stage in *ATTACKS, ("attack", Attack("each", steps=3, starts=2, samples=9)):
        witnesses = Search(margin_goal(graph, region, labels)).run([stage]).witness_by_region()
        points = torch.tensor([witnesses[0].x, witnesses[1].x], dtype=torch.float64).view(2, 3, 2)
        assert points.float().double().equal(points)
        assert (points != region.anchor).any()
        if isinstance(region, fastdual.Constrained):
            assert ((region.A @ points.view(2, 6, 1))[..., 0] <= region.b).all()
        else:
            changed = points != region.x
            changed = changed.flatten(1) if kind == "l0" else changed.any(2)
            assert (changed.sum(1) <= torch.tensor([1, 2])).all()
        assert region.contains(points).all()


def test_verdicts_and_radii_count_changed_entries():
    """The margin is 1.25 at the centre, and each entry can take 0.5 of it."""
    model, x = linear([[1] * 5, [0] * 5], [-1.25, 0]), torch.full((2, 5), 0.5).double()
    graph, labels = fastdual.trace(model, x), torch.zeros(2).long()
    ball = fastdual.Ball(x, torch.tensor([2, 3]), 0, (0, 1))
    safe, attacked = decide(graph, ball, labels, "optimized")
    assert (safe.verdict, attacked.verdict) == ("certified", "attacked")
    assert np.count_nonzero(attacked.witness - 0.5) == 3
    assert [radius.eps for radius in find_radii(graph, ball, labels, "crown", 1e-5, 100)] == [2, 2]
