"""The stage that hands the open cases to branch and bound in the dual."""

import math
from collections.abc import Callable
from dataclasses import replace

from crosscheck.decide.outcome import Clock
from crosscheck.decide.search import Search
from fastdual.branch import Task, branch
from fastdual.dual import Budget

INTERLUDE_AFTER, INTERLUDE_SHARE = 10.0, 0.25  # in seconds, and of the time
STUCK = (
    "In some domain nothing is left to split, and the outputs there are within rounding of the bad "
    "set; try moving the output bounds a little"
)


def branch_and_bound(
    search: Search,
    seconds: float = math.inf,
    share: float = 1.0,
    attack: bool = True,
    refine: bool = True,
    interlude: Callable[[Search], None] | None = None,
) -> None:
    """It may take `seconds` for each region, and in all `share` of the time that is left.

    The `interlude` is a stage that runs once in between, if the search goes on for long.
    """
    goal, clock, done = search.goal, Clock(share * search.clock.left), 0
    patience = Clock(min(INTERLUDE_AFTER, INTERLUDE_SHARE * clock.left))

    def report(bounded: int, waiting: int) -> None:
        nonlocal done, interlude
        if interlude is not None and not patience.left:
            interlude(search)
            interlude = None
        done += bounded
        search.report(f"after {done:,} domains, of which {waiting:,} are open, ")

    budget = Budget.of(None, goal.rows)
    task = Task(goal.graph, goal.region, search, budget, report)
    task = replace(task, attack=attack, refine=refine, trees=search.trees, boxes=search.boxes)
    is_late = True
    # Regions that ran out of their share start again, with the time that the others have left.
    while is_late and clock.left:
        is_late, regions = False, len(goal.owner[search.open].unique())
        for batch in search.batches():
            count = len(batch.regions)
            if search.open[batch.cases].any() and clock.left:
                is_late |= branch(task, batch, clock.left * count / regions, seconds)
            regions -= count
        is_late &= seconds == math.inf
    if clock.left:
        search.note_obstacle(search.open, STUCK)
