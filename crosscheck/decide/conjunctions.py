"""Ruling out a case by its terms together, where no one term does it alone."""

import math
from dataclasses import replace

import torch
from torch import Tensor

import fastdual
from crosscheck.decide.composition import Nodes
from crosscheck.decide.outcome import Clock
from crosscheck.decide.search import Search

CASES_AT_ONCE = 32  # Each has a row of duals over the terms of all.


def combine_terms(search: Search, optimizer: fastdual.Optimizer, share: float) -> None:
    """A stage that bounds each case's largest term. It may take `share` of the time left."""
    goal, clock = search.goal, Clock(share * search.clock.left)
    cases = (search.open & (goal.terms != goal.terms[:, :1]).any(1)).nonzero()[:, 0]
    counts = goal.owner[cases].unique_consecutive(return_counts=True)[1].tolist()
    groups = [group for own in cases.split(counts) for group in own.split(CASES_AT_ONCE)]
    for done, group in enumerate(groups):
        if not clock.left:
            return
        region = goal.owner[group[:1]]
        boxes = {}
        for regions, found in search.boxes:
            if (own := regions == region).any():
                boxes = {name: box.pick(own) for name, box in found.items()}
        bounds = fastdual.bound(
            _largest_terms(goal.graph, goal.rows[goal.terms[group]], goal.offsets[group]),
            goal.region[region],
            alpha=replace(optimizer, seconds=clock.left / (len(groups) - done)),
            intermediate=boxes,
            upper=False,
            outward=True,
        )
        search.prove(group, bounds.lower[0])


def _largest_terms(graph: fastdual.Graph, rows: Tensor, offsets: Tensor) -> fastdual.Graph:
    """The graph, followed by each case's largest term. `rows` is (cases, terms, outputs).

    max(a, b) = b + relu(a − b) is at least α·a + (1 − α)·b. So the α of a tree of such maxima are
    multipliers of the terms on a simplex, which the optimiser finds along with the network's own.
    """
    nodes = Nodes(graph.nodes)
    flat = nodes.linear(nodes.flat(graph.output), rows.flatten(0, 1), offsets.flatten())
    largest = nodes.add("reshape", [flat], tuple(offsets.shape))
    while (count := nodes[largest].shape[1]) > 1:
        units, half = torch.eye(count).to(rows), math.ceil(count / 2)
        a, b, shape = units[:half], units[-half:], (len(rows), half)
        excess = nodes.add("relu", [nodes.linear(largest, a - b)], shape)
        largest = nodes.add("add", [nodes.linear(largest, b), excess], shape)
    return replace(graph, nodes=nodes, output=largest)


def with_constraints(
    least: Tensor, slopes: Tensor, region: fastdual.Constrained
) -> tuple[Tensor, Tensor]:
    """The planes of (boxes, cases, terms), with each constraint as one more term of every case.

    A plane is given by its least value in the box, and its slopes.
    """
    lowest, rounding = _lowest(region.A, region.b, *region.hull())
    cases, own = least.shape[1], (lowest - region.b - rounding).nan_to_num(-math.inf, -math.inf)
    return (
        torch.cat([least, own[:, None].expand(-1, cases, -1)], 2),
        torch.cat([slopes, region.A[:, None].expand(-1, cases, -1, -1)], 2),
    )


def cannot_all_hold(least: Tensor, slopes: Tensor, box: fastdual.Box) -> Tensor:
    """Whether some combination of each box's planes (boxes, terms) is positive all over it."""
    lowest, rounding = _lowest(slopes, least, *box)
    limits = lowest - least + rounding
    is_known = limits.isfinite()
    A, b = slopes.where(is_known[..., None], 0.0), limits.where(is_known, 1.0)
    return fastdual.Constrained(box, A, b).is_empty()


def _lowest(slopes: Tensor, other: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """The least slopes·x in each box, and the most that rounding costs its sum with `other`."""
    products = slopes * lower.flatten(1)[:, None].where(slopes > 0, upper.flatten(1)[:, None])
    size, double = products.abs().sum(2) + other.abs(), torch.finfo(torch.float64)
    return products.sum(2), (slopes.shape[2] + 4) * double.eps * size + double.tiny
