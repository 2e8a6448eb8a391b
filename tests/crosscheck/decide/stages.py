"""Single stages of the pipeline, run on the rows of c."""

from functools import partial

from crosscheck.decide.bounds import optimize
from crosscheck.decide.classifier import MILP_BOXES
from crosscheck.decide.goal import Goal
from crosscheck.decide.search import Search
from crosscheck.decide.solvers import solve_lps, solve_milps


def least_bounds(graph, region, c, *stages):
    return Search(Goal.of_rows(graph, region, c)).run(stages).lower.view(c.shape[:2]).amin(1)


def lp_bounds(graph, region, c, boxes):
    return least_bounds(graph, region, c, ("highs", partial(solve_lps, boxes=boxes)))


def milp_bounds(graph, region, c):
    boxes, milp = (
        partial(optimize, rows=MILP_BOXES, boxes=MILP_BOXES),
        partial(solve_milps, seconds=10),
    )
    return least_bounds(graph, region, c, ("milp", boxes), ("milp", milp))
