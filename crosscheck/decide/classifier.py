"""A classifier's verdict for each example: the goal of its margins, and each method's stages.

An LP method's answer is the LP's. "Certified" rests on an outward dual bound, and "not
certified" on a point that is feasible for that LP and has a margin of at most 0.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fastdual
from crosscheck.common.limits import TIME_LIMIT
from crosscheck.decide.attack import Attack
from crosscheck.decide.bounds import fixed_policy, optimize
from crosscheck.decide.branching import branch_and_bound
from crosscheck.decide.goal import Goal, at_once
from crosscheck.decide.search import Search, Stage
from fastdual.branch import Tree
from fastdual.dual import slices
from fastdual.graph import class_scores, logits_of
from fastdual.optimize import AFFORDABLE_WORK
from fastdual.regions import Region

Verdict = Literal["misclassified", "attacked", "certified", "not certified", "undecided"]

OPTIMIZING = ("optimized", "lp-last", "lp-all", "milp", "complete")
TIMED = ("milp", "complete")  # the methods that would decide every example, given the time
ATTACKS: list[Stage] = [
    ("attack", Attack("nearest", steps=16, last_step=0.1)),
    ("attack", Attack("all", steps=16, last_step=0.1)),
]
# Steps for each box and for the margins. Most examples are clear after very few.
EFFORTS = ((0, 10), (20, 30), (100, 300), (500, 2000))
EFFORTS_BEFORE_MILP = 2
MILP_BOXES = fastdual.Optimizer(steps=100, max_work=AFFORDABLE_WORK)
TOLERANCE = 1e-5


@dataclass(frozen=True)
class Decision:
    """`margin` is the best lower bound found on the least margin, and −∞ if none was sought.

    An attacked example has its `witness`, and one that ran out of time its `time_limit`.
    `trees` are the record of branch and bound, with the region and its cases numbered from 0.
    """

    verdict: Verdict
    stage: str
    margin: float
    time_limit: float | None = None
    witness: NDArray | None = field(default=None, compare=False, repr=False)
    trees: tuple[Tree, ...] = field(default=(), compare=False, repr=False)


def margin_goal(graph: fastdual.Graph, region: Region, labels: Tensor) -> Goal:
    return Goal.of_rows(logits_of(graph), region, fastdual.margins(labels, graph.output_size))


def attacked(graph: fastdual.Graph, region: Region, labels: Tensor) -> Tensor:
    """Whether a point of each example's region was found that the model misclassifies."""
    search = Search(margin_goal(graph, region, labels)).run(ATTACKS)
    return search.violated.view(len(labels), -1).any(1)


@torch.no_grad()
def decide(
    graph: fastdual.Graph,
    region: Region,
    labels: Tensor,
    method: str,
    attack: bool = True,
    time_limit: float = TIME_LIMIT,
    record: bool = False,
) -> list[Decision]:
    """`region` is in float64. `method` is a fixed policy, "interval", or one of `OPTIMIZING`."""
    graph = logits_of(graph)
    if method == "milp":
        from crosscheck.decide.solvers import require_piecewise_linear

        require_piecewise_linear(graph)
    decisions = []
    for chunk in slices(len(labels), at_once(graph, graph.output_size**2, labels.device)):
        search = Search(
            margin_goal(graph, region[chunk], labels[chunk]), trees=[] if record else None
        )
        # In float64, so that neither TF32 nor autocast can change a prediction.
        outputs = class_scores(graph(region[chunk].centre))
        wrong = (outputs.argmax(1) != labels[chunk]) | outputs.isnan().any(1)
        search.given_up |= wrong[search.goal.owner]
        search.run(_stages(method, attack, time_limit, record))
        decisions += _decisions(search, wrong.tolist(), method, time_limit)
    return decisions


def _stages(method: str, attack: bool, time_limit: float, record: bool) -> Iterator[Stage]:
    if method not in OPTIMIZING:
        yield method, partial(fixed_policy, policy=method)
        return
    if attack:
        yield from ATTACKS
    fixed_boxes = "wong-kolter" if method == "lp-last" else None
    yield "crown", partial(fixed_policy, boxes=fixed_boxes)
    efforts = EFFORTS[:EFFORTS_BEFORE_MILP] if method in TIMED else EFFORTS
    # The optimiser keeps no record, and branch and bound starts with the same work.
    for box_steps, steps in () if record and method == "complete" else efforts:
        rows = fastdual.Optimizer(steps, tolerance=TOLERANCE, decide=True)
        boxes = fixed_boxes or fastdual.Optimizer(box_steps, tolerance=TOLERANCE)
        yield "optimized", partial(optimize, rows=rows, boxes=boxes, give_up=method not in TIMED)
    if method == "complete":
        yield "splitting", partial(branch_and_bound, seconds=time_limit, attack=attack)
    elif method == "milp":
        from crosscheck.decide.solvers import solve_milps

        yield "milp", partial(optimize, rows=MILP_BOXES, boxes=MILP_BOXES)
        yield "milp", partial(solve_milps, seconds=time_limit)
    elif method != "optimized":
        from crosscheck.decide.solvers import solve_lps

        yield "highs", partial(solve_lps, boxes=fixed_boxes or "lp")


def _decisions(search: Search, wrong: list[bool], method: str, time_limit: float) -> list[Decision]:
    margins = search.by_region(search.lower, "amin")
    last = search.by_region(search.last_stage, "amax")
    given_up = search.by_region(search.given_up, "amax")
    proved, witnesses = search.by_region(search.ruled_out, "amin"), search.witness_by_region()

    def decision(example: int) -> Decision:
        margin = margins[example]
        if wrong[example]:
            return Decision("misclassified", "clean", margin)
        stage = search.stages[last[example]]
        if example in witnesses:
            point = np.reshape(witnesses[example].x, search.goal.graph.input_shapes[0])
            return Decision("attacked", stage, margin, witness=point)
        if proved[example] and not given_up[example]:
            return Decision("certified", stage, margin, trees=_trees_of(search, example))
        if given_up[example] or stage not in ("highs", "milp", "splitting"):
            return Decision("not certified", stage, margin)
        return Decision("undecided", stage, margin, time_limit if method in TIMED else None)

    return [decision(example) for example in range(len(wrong))]


def _trees_of(search: Search, example: int) -> tuple[Tree, ...]:
    trees = [tree for tree in search.trees or () if tree.region == example]
    first = int(torch.searchsorted(search.goal.owner, example)) if trees else 0
    return tuple(
        replace(
            tree,
            region=0,
            cases=tree.cases - first,
            leaves=tuple(replace(own, case=own.case - first) for own in tree.leaves),
        )
        for tree in trees
    )
