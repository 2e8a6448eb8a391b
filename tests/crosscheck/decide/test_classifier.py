"""An LP method's verdict is the LP's, whichever stage gives it."""

import math

import highspy
import pytest
import torch

import crosscheck
import fastdual
from crosscheck.decide import classifier
from crosscheck.decide.classifier import attacked, decide
from tests.crosscheck.decide.stages import lp_bounds
from tests.networks import linear, mlp

BOXES = {"lp-last": "wong-kolter", "lp-all": "lp"}
# Close together where the methods begin to fail, one after the other.
RADII = [0.01, 0.1, 0.15, 0.18, 0.199, 0.2052, 0.2114, 0.2176, 0.2238, 0.23, 1.0]


@pytest.fixture(scope="module")
def task():
    """One point at many radii, which range from easily certified to attacked."""
    torch.manual_seed(4)
    model = mlp(6, 14, 14, 14, 3).double().requires_grad_(False)
    for layer in model[::2]:
        layer.weight *= 2.5
    x = torch.rand(1, 6, dtype=torch.float64).expand(11, 6)
    ball = fastdual.Ball(x, torch.tensor(RADII))
    return fastdual.trace(model, x), ball, model(x).argmax(1)


@pytest.fixture(scope="module")
def least_lp(task):
    graph, ball, labels = task
    c = fastdual.margins(labels, 3).double()
    return {method: lp_bounds(graph, ball, c, boxes) for method, boxes in BOXES.items()}


def certified(decisions):
    return [decision.verdict == "certified" for decision in decisions]


def test_the_last_stage_equals_the_full_lp(task, least_lp):
    graph, ball, labels = task
    for method, boxes in BOXES.items():
        report = crosscheck.check(graph, ball[3:4], fastdual.margins(labels[:1], 3), boxes)
        assert least_lp[method][3].item() == pytest.approx(report.lp.min())


@pytest.mark.parametrize("attack", [True, False])
@pytest.mark.parametrize("method", BOXES)
def test_verdicts_are_the_lps(task, least_lp, method, attack):
    decisions = decide(*task, method, attack)
    assert certified(decisions) == (least_lp[method] > 0).tolist()
    assert all(d.margin <= lp + 1e-9 for d, lp in zip(decisions, least_lp[method], strict=True))
    outcomes = {(d.stage, d.verdict) for d in decisions}
    assert outcomes >= {("crown", "certified"), ("optimized", "not certified")}
    assert (("attack", "attacked") in outcomes) == attack


def test_each_method_proves_more_than_the_one_before(task):
    counts = [
        sum(certified(decide(*task, m))) for m in ("wong-kolter", "lp-last", "optimized", "lp-all")
    ]
    assert counts[0] < counts[1] < counts[2] == counts[3]


@pytest.mark.parametrize("method", BOXES)
def test_highs_settles_what_the_optimiser_leaves(task, least_lp, method, monkeypatch):
    monkeypatch.setattr(classifier, "EFFORTS", ((0, 0),))
    decisions = decide(*task, method)
    assert certified(decisions) == (least_lp[method] > 0).tolist()
    by_highs = [d.stage == "highs" for d in decisions]
    assert any(by_highs)

    def broken(solver):
        raise RuntimeError("out of order")

    monkeypatch.setattr(highspy.Highs, "run", broken)
    assert [d.verdict == "undecided" for d in decide(*task, method)] == by_highs


def test_examples_past_the_optimisers_limit_go_on_to_highs(task, least_lp, monkeypatch):
    monkeypatch.setattr("fastdual.optimize.groups.MOST_CONDENSED", 0)
    decisions = decide(*task, "lp-last")
    assert certified(decisions) == (least_lp["lp-last"] > 0).tolist()
    assert "highs" in {d.stage for d in decisions}


@pytest.mark.parametrize("clip", [None, (-9, 9)])
@pytest.mark.parametrize(("p", "distance"), [(math.inf, 1 / 7), (2, 1 / 5), (1, 1 / 4)])
def test_the_attack_finds_a_boundary_inside_the_ball_and_none_outside(p, distance, clip):
    x, labels = torch.zeros(2, 2, dtype=torch.float64), torch.tensor([0, 0])
    graph = fastdual.trace(torch.nn.Sequential(linear([[3, -4], [0, 0]], [1, 0])), x)
    ball = fastdual.Ball(x, distance * torch.tensor([0.999, 1.001]), p, clip)
    assert attacked(graph, ball, labels).tolist() == [False, True]
