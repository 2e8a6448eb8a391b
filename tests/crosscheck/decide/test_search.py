"""A goal's regions and cases go through the stages together, and each keeps its own result."""

from collections import Counter

import pytest
import torch
from torch import nn

import exact
import fastdual
from crosscheck.decide import goal as goals
from crosscheck.decide.attack import Attack
from crosscheck.decide.bounds import fixed_policy
from crosscheck.decide.branching import branch_and_bound
from crosscheck.decide.goal import Goal
from crosscheck.decide.outcome import Clock
from crosscheck.decide.query import query_goal, verify
from crosscheck.decide.search import Search
from crosscheck.decide.solvers import solve_milps
from crosscheck.vnnlib import parse_query
from tests.crosscheck.decide.test_verify import query_text
from tests.networks import linear, mlp

LAST_STAGES = {"splitting": branch_and_bound, "milp": solve_milps}


@pytest.fixture
def work(monkeypatch):
    """Counts the calls of the dual and of the network, and their rows and points."""
    counts, bound, forward = Counter(), fastdual.bound, fastdual.Graph.__call__

    def counted_bound(graph, region, c, *arguments, **options):
        counts.update(bounds=1, rows=c.shape[:2].numel())
        return bound(graph, region, c, *arguments, **options)

    def counted_forward(graph, x):
        counts.update(passes=1, points=len(x))
        return forward(graph, x)

    monkeypatch.setattr(fastdual, "bound", counted_bound)
    monkeypatch.setattr(fastdual.Graph, "__call__", counted_forward)
    return counts


def traced(model, inputs):
    return fastdual.trace(model.requires_grad_(False), torch.zeros(1, inputs))


def twins():
    """(r(x) − r(x), r(x)). Around x = 0 the dual cannot show that the first output is 0."""
    return traced(nn.Sequential(linear([[1], [1]]), nn.ReLU(), linear([[1, -1], [1, 0]])), 1)


def either(inputs, disjuncts):
    return parse_query(query_text([(-9, 9)] * inputs, 2, f"(or {' '.join(disjuncts)})"))


def test_ten_thousand_disjuncts_on_one_row_take_one_row_of_the_dual(work):
    torch.manual_seed(0)
    query = either(5, (f"(>= Y_0 {1000 + i})" for i in range(10_000)))
    outcome = verify(traced(mlp(5, 20, 2), 5), query, Clock(100))
    assert (outcome.verdict, outcome.stage) == ("unsat", "crown")
    assert (work["bounds"], work["rows"]) == (1, 1)
    assert work["points"] < 20


def test_a_thousand_boxes_are_one_batch(work):
    ends = [(i / 200 + 1, i / 200 + 1.004) for i in range(1000)]
    cases = [f"(and (>= X_0 {l}) (<= X_0 {u}) (>= Y_1 {u + 0.001}))" for l, u in ends]
    assert verify(twins(), either(1, cases), Clock(100)).verdict == "unsat"
    assert (work["bounds"], work["rows"]) == (1, 1000)
    assert work["passes"] < 20
    cases[700] = "(and (>= X_0 4.5) (<= X_0 4.504) (>= Y_1 4.503))"
    assert 4.503 <= verify(twins(), either(1, cases), Clock(100)).witness.x[0] <= 4.504


def test_one_milp_serves_every_case_that_differs_only_by_a_larger_offset(monkeypatch):
    calls, minimise = [], exact.MILP.minimise
    monkeypatch.setattr(
        exact.MILP, "minimise", lambda *a, **k: calls.append(a) or minimise(*a, **k)
    )
    query = either(1, (f"(<= Y_0 {-i / 100})" for i in range(50, 0, -1)))
    search = Search(query_goal(twins(), query.regions, "cpu"))
    search.run([("crown", fixed_policy), ("milp", solve_milps)])
    assert (bool(search.ruled_out.all()), len(calls)) == (True, 1)


# Boxes with their own rows and numbers of cases, and whether each case can be met.
RAGGED = {
    "(>= X_0 -1) (<= X_0 1)": {
        "(<= Y_0 -0.25)": False,
        "(>= Y_1 0.5)": True,
        "(>= Y_1 0.7) (<= Y_1 0.8)": True,
        "(>= Y_1 0.7) (<= Y_1 0.6) (<= Y_0 1)": False,
    },
    "(>= X_0 -3) (<= X_0 2)": {"(>= (+ Y_0 Y_1) 2.1)": False},
    "(>= X_0 -2) (<= X_0 3)": {"(>= Y_0 0.1)": False, "(>= Y_1 2.1)": True},
}


@pytest.mark.parametrize("room", [1, goals.ELEMENTS_AT_ONCE])
@pytest.mark.parametrize("last", LAST_STAGES)
def test_every_case_can_be_settled_by_itself(last, room, monkeypatch):
    monkeypatch.setattr(goals, "ELEMENTS_AT_ONCE", room)
    query = either(1, (f"(and {box} {case})" for box in RAGGED for case in RAGGED[box]))
    goal = query_goal(twins(), query.regions, "cpu")
    search = Search(goal, "case").run([("crown", fixed_policy), (last, LAST_STAGES[last])])
    can_be_met = [met for cases in RAGGED.values() for met in cases.values()]
    assert search.violated.tolist() == can_be_met == (~search.ruled_out).tolist()
    assert (search.lower <= search.upper).all()
    for case, point in search.points.items():
        value = goal.batch(torch.tensor([[case]])).values(goal.graph(point[None]))
        assert value.item() == pytest.approx(search.upper[case].item())
    assert 0.7 <= search.witnesses[2].x[0] <= 0.8
    assert 2.1 <= search.witnesses[6].y[1] <= 3


@pytest.mark.parametrize(("scope", "witnesses"), [("goal", 1), ("region", 2), ("case", 4)])
def test_a_witness_settles_its_scope(scope, witnesses):
    box = fastdual.Box(*torch.tensor([[[1.0], [3.0]], [[2.0], [4.0]]], dtype=torch.float64))
    goal = Goal.of_rows(twins(), box, torch.tensor([[0, -1], [0, -2]]).expand(2, 2, 2))
    search = Search(goal, scope).run([("attack", Attack("each", 2)), ("crown", fixed_policy)])
    assert (len(search.witnesses), search.stages) == (witnesses, ["attack"])


@pytest.mark.parametrize("p", [1, 2, torch.inf])
def test_what_the_attack_finds_does_not_depend_on_the_batch(p):
    torch.manual_seed(0)
    graph, c = traced(mlp(4, 9, 9, 3), 4), torch.randn(3, 2, 3)
    ball, attack = fastdual.Ball(torch.randn(3, 4).double(), 1.0, p), Attack("each", 3, 2, 10)

    def found(own):
        return Search(Goal.of_rows(graph, ball[own], c[own]), "case").run([("", attack)])

    together, alone = found(slice(3)), found(slice(2, 3))
    torch.testing.assert_close(together.upper[4:], alone.upper, atol=1e-6, rtol=0)
    for case, point in together.points.items():
        assert (point - ball.x[case // 2]).norm(p) <= 1 + 1e-12


def test_the_ties_of_strict_cases_do_not_crowd_out_a_witness():
    strict = [f"(< (* {k} Y_1) 0)" for k in range(1, 9)]
    query = parse_query(query_text([(-2, -1)], 2, f"(or {' '.join(strict)} (<= Y_1 0))"))
    outcome = verify(twins(), query, Clock(5))
    assert (outcome.verdict, outcome.stage) == ("sat", "attack")


def test_a_region_that_cannot_be_proved_does_not_take_the_others_with_it(monkeypatch):
    monkeypatch.setattr("fastdual.branch.loop.GRACE_ROUNDS", 8)
    tie = "(and (>= X_0 1) (<= X_0 2) (< Y_0 0))"
    narrow = "(and (>= X_0 0) (<= X_0 3) (>= Y_1 0.7) (<= Y_1 0.7001) (<= Y_0 1e-9))"
    steep = nn.Sequential(linear([[1], [1]]), nn.ReLU(), linear([[1, -1], [1, 0]]), nn.Tanh())
    goal = query_goal(traced(steep, 1), either(1, [tie, narrow]).regions, "cpu")
    monkeypatch.setattr("fastdual.branch.region_splits.BOXES_AT_ONCE", 4)
    search = Search(goal).run([("splitting", branch_and_bound)])
    assert search.violated.tolist() == [False, True]
    assert list(search.obstacles) == [0]


def test_a_box_is_attacked_however_many_others_seem_nearer(monkeypatch):
    monkeypatch.setattr("crosscheck.decide.attack.MOST_TARGETS", 1)
    # The output is flat around the centre of both boxes, and no MILP takes the tanh.
    first, last = linear([[1] + [0] * 13]), linear([[1], [0]])
    graph = traced(nn.Sequential(first, nn.ReLU(), nn.Tanh(), last), 14)
    tie, far = "(and (<= X_0 -1) (< Y_1 0))", "(and (<= X_0 5) (>= Y_0 0.9))"
    outcome = verify(graph, either(14, [tie, far]), Clock(100))
    assert (outcome.verdict, outcome.stage) == ("sat", "attack")
