"""The stage that hands the open cases to branch and bound in the dual."""

import math

from crosscheck.decide.outcome import Clock
from crosscheck.decide.search import Search
from fastdual.branch import Task, branch
from fastdual.dual import Budget

STUCK = (
    "In some domain nothing is left to split, and the outputs there are within rounding of the bad "
    "set; try moving the output bounds a little"
)


def branch_and_bound(
    search: Search, seconds: float = math.inf, share: float = 1.0, attack: bool = True
) -> None:
    """It may take `seconds` for each region, and in all `share` of the time that is left."""
    goal, clock, done = search.goal, Clock(share * search.clock.left), 0

    def report(bounded: int, waiting: int) -> None:
        nonlocal done
        done += bounded
        search.report(f"after {done:,} domains, of which {waiting:,} are open, ")

    budget = Budget.of(None, goal.rows)
    options = {"attack": attack, "trees": search.trees, "boxes": search.boxes}
    task = Task(goal.graph, goal.region, search, budget, report, **options)  # type: ignore[arg-type]
    regions = len(goal.owner[search.open].unique())
    for batch in search.batches():
        count = len(batch.regions)
        if search.open[batch.cases].any() and clock.left:
            branch(task, batch, clock.left * count / regions, seconds)
        regions -= count
    if clock.left:
        search.note_obstacle(search.open, STUCK)
