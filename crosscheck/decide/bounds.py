"""The stages that bound the open cases by the dual: under a fixed policy, and optimised."""

from dataclasses import replace

from torch import Tensor

import fastdual
from crosscheck.decide.goal import Goal
from crosscheck.decide.search import Search
from fastdual.branch import Batch, dwarfs_its_inputs
from fastdual.graph import layer_type
from fastdual.layers import Layer, Nonlinear, Product, Shares, Softmax
from fastdual.optimize import AFFORDABLE_WORK
from fastdual.regions import Region

# float64 gains up to about this many times a float32 bound's `rounding`. Widened boxes compound,
# which may double that for each nonlinear layer, up to this share of the gap to a real value.
# Being wrong about either costs a proof, and never makes one.
ROUNDINGS, SHARE_OF_THE_GAP = 4, 0.4
# Under the other policies a bound jumps when rounding makes a neuron unstable.
STEADY = ("interval", "wong-kolter", "crown")


def fixed_policy(search: Search, policy: str = "crown", boxes: str | None = None) -> None:
    """float32 decides what it can, and float64 the rest. `policy` may be "interval"."""
    goal, graph = search.goal, search.goal.graph

    def bound(region: Region, batch: Batch) -> fastdual.Bounds:
        if policy == "interval":
            found = fastdual.interval_bound(graph, region, batch.rows, outward=True)
        else:
            found = fastdual.bound(
                graph, region, batch.rows, policy, intermediate=boxes, upper=False, outward=True
            )
        search.prove(batch.cases, batch.by_case(found.lower.double()))
        return found

    hopeful = search.open
    for batch in search.batches() if _suits_float32(goal) else ():
        if (region := goal.region[batch.regions].in_float32()) is not None:
            found = bound(region, batch)
            if policy in STEADY:
                hopeless = batch.by_case(_most_in_float64(graph, region, batch, found)) < 0
                # Unless each case counts by itself, one that fails is enough to fail its region.
                failed = hopeless if search.scope == "case" else hopeless.any(1)
                hopeful[batch.cases[failed]] = False
    for batch in search.batches(hopeful):
        bound(goal.region[batch.regions], batch)


def optimize(
    search: Search,
    rows: fastdual.Optimizer,
    boxes: fastdual.Optimizer | str,
    share: float = 1.0,
    give_up: bool = False,
) -> None:
    """It may take `share` of the time that is left.

    With `give_up`, a region is given up once a feasible point shows that its LP cannot decide it.
    """
    graph = search.goal.graph
    seconds = share * search.clock.left / len(search.goal.owner[search.open].unique())
    for batch in search.batches():
        limit = seconds * len(batch.regions)
        alpha, intermediate = replace(rows, seconds=limit), boxes
        if isinstance(boxes, fastdual.Optimizer):
            alpha = replace(rows, seconds=limit / 3)
            intermediate = replace(boxes, seconds=2 * limit / 3, max_work=AFFORDABLE_WORK)
        region = search.goal.region[batch.regions]
        found = fastdual.bound(
            graph, region, batch.rows, alpha, intermediate=intermediate, upper=False, outward=True
        )
        search.prove(batch.cases, batch.by_case(found.lower))
        search.boxes.append((batch.regions, dict(found.intermediate)))
        if give_up and (history := found.convergence) is not None:
            feasible = history.upper[-1] if history.ceiling is None else history.ceiling
            search.given_up[batch.cases[batch.by_case(feasible).amin(1) <= 0]] = True


def _most_in_float64(
    graph: fastdual.Graph, region: Region, batch: Batch, bounds: fastdual.Bounds
) -> Tensor:
    """About the highest that float64 can raise these float32 bounds to."""
    assert bounds.rounding is not None
    lower, gain = bounds.lower.double(), ROUNDINGS * bounds.rounding.double()
    centre = region.centre
    at_centre = (batch.rows @ graph(centre).reshape(len(centre), -1, 1).double()).squeeze(2)
    depth = sum(issubclass(kind, Nonlinear) for kind in layer_kinds(graph))
    compounded = gain * 2.0 ** min(depth, 100)
    return lower + compounded.minimum(gain + SHARE_OF_THE_GAP * (at_centre - lower))


def _suits_float32(goal: Goal) -> bool:
    """Products and softmaxes magnify each other's rounding, until float32 decides too little.

    So it does in a large network of few inputs, whose boxes are small beside their rounding.
    """
    graph, rows = goal.graph, goal.rows
    if dwarfs_its_inputs(graph, goal.region).all():
        return False
    magnifies = any(issubclass(kind, Product | Shares | Softmax) for kind in layer_kinds(graph))
    return not magnifies and rows.float().double().equal(rows)


def layer_kinds(graph: fastdual.Graph) -> list[type[Layer]]:
    return [layer_type(node.op) for node in graph.nodes.values() if node.inputs]
