"""J for a problem's objectives, in chunks that keep to the memory budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fastdual.dual.backward import DualNetwork, DualPass
from fastdual.dual.budget import Budget, slices
from fastdual.dual.parameters import Parameters
from fastdual.dual.problem import Problem
from fastdual.dual.results import Bounds, join
from fastdual.graph.interval import Interval, mark_empty
from fastdual.layers import Entrywise

PLANE = "plane"  # it takes the place of a pass's duals, to be joined as they would be


def evaluate(
    problem: Problem,
    network: DualNetwork,
    for_lower: Parameters,
    for_upper: Parameters | None,
    budget: Budget,
    known: Interval | None = None,
) -> Bounds:
    """J for C, and −J for −C if there are parameters for it. Neither is worse than `known`."""
    capacity = budget.rows(max(node.size for node in problem.graph.nodes.values()))
    overflowed = network.overflowed
    row_chunks = slices(problem.objectives, capacity)
    example_chunks = slices(len(problem.like), max(1, capacity // problem.objectives))
    planes = {}

    def run(part: DualNetwork, c: Tensor, parameters: Parameters) -> DualPass:
        found = part.run(c, parameters, keep=problem.keeps_planes)
        kept = {PLANE: _plane(part, found)} if problem.keeps_planes else {}
        return replace(found, v=kept, h={}, gamma={})

    def side(sign: int, parameters: Parameters) -> DualPass:
        parameters.require_rows(problem.objectives)
        blocks, at_once = [], len(example_chunks) == len(row_chunks) == 1
        for examples in example_chunks:
            part, rows_of, passes = network[examples], problem[examples].rows, []
            for rows in row_chunks:
                own = parameters if at_once else parameters.pick(examples, rows)
                passes.append(run(part, rows_of(rows) if sign > 0 else -rows_of(rows), own))
            blocks.append(passes[0] if at_once else _along_rows(passes, keep_slopes=sign > 0))
        whole = join(blocks)
        # An overflow can have either sign, so +∞ proves no more than NaN.
        value = whole.objective.nan_to_num(-math.inf, -math.inf, -math.inf)
        value = value.masked_fill(overflowed, -math.inf)
        if problem.keeps_planes:
            planes["lower" if sign > 0 else "upper"] = sign * whole.v[PLANE]
        return replace(whole, objective=value if sign > 0 else -value)

    found = side(1, for_lower)
    lower, scale, rounding = found.objective, found.scale, found.rounding
    if rounding is not None:
        rounding = rounding.masked_fill(lower.isinf(), math.inf)
    upper = torch.full_like(lower, math.inf) if for_upper is None else side(-1, for_upper).objective
    extremes = [lower.detach().amin()]
    if known is not None:
        lower, upper = known.intersect(Interval(lower, upper))
    if for_upper is not None or known is not None:
        extremes.append((upper - lower).detach().amin())
    least, *least_width = torch.stack(extremes).tolist()
    if least == -math.inf:
        problem.require_finite_numbers()
    empty = network.empty
    if not all(width >= 0 for width in least_width):
        empty = mark_empty(empty, problem.graph.output, Interval(lower, upper), scale)
    if empty is not None:
        lower = lower.masked_fill(empty[:, None], math.inf)
        upper = upper.masked_fill(empty[:, None], -math.inf)
    return Bounds(
        lower,
        None if for_upper is None else upper,
        network.boxes,
        {
            name: a if isinstance(a, Tensor) else _alpha_near(network, name, found.slopes[name])
            for name, a in for_lower.alpha.items()
        },
        for_lower.beta,
        gamma=for_lower.gamma,
        rounding=rounding,
        empty=empty,
        slopes=found.slopes,
        _planes=planes,
    )


def _plane(network: DualNetwork, found: DualPass) -> Tensor:
    """J without the inputs' terms is the bias of a plane, whose weights are their −v."""
    weights, bias = [], found.objective
    for name in network.graph.inputs:
        if name in found.v:
            weights.append(-found.v[name].flatten(2))
            bias = bias + found.h[name]
        else:
            weights.append(bias.new_zeros(*bias.shape, network.graph.nodes[name].size))
    return torch.cat([*weights, bias[..., None]], 2)


def _along_rows(passes: Sequence[DualPass], keep_slopes: bool) -> DualPass:
    """The passes of chunks of rows as one. Slopes that no row has changed keep a single row."""
    slopes = {}
    for name, first in passes[0].slopes.items() if keep_slopes else ():
        parts = [one.slopes[name] for one in passes]
        if first.shape[1] == 1 and all(torch.equal(part, first) for part in parts[1:]):
            slopes[name] = first
        else:
            sizes = (one.objective.shape[1] for one in passes)
            parts = [p.expand(-1, n, *p.shape[2:]) for p, n in zip(parts, sizes, strict=True)]
            slopes[name] = torch.cat(parts, 1)
    return replace(join([replace(one, slopes={}) for one in passes], axis=1), slopes=slopes)


@torch.no_grad()
def _alpha_near(network: DualNetwork, name: str, slopes: Tensor) -> Tensor:
    layer = network.nonlinear[name]
    assert isinstance(layer, Entrywise)
    return layer.alpha_near(slopes, network.boxes_before(name)[0].per_row())
