"""The entry points: bounds by the dual network, and by intervals."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastdual.backward import DualNetwork, DualPass, Interval
from fastdual.boxes import BoxMethod, BoxSweep, refuse_crossed
from fastdual.budget import DEFAULT_MEMORY, Budget, slices
from fastdual.layers import Elementwise
from fastdual.policies import DEFAULT_POLICY, POLICIES, Alpha, Policy, describe, with_row_axis
from fastdual.problem import Boxes, Model, Overrides, Problem
from fastdual.regions import Regions, require_finite
from fastdual.support import box_support


@dataclass(frozen=True, eq=False)
class Bounds:
    """lower ≤ C·output ≤ upper over the region, each (batch, objectives). Never NaN.

    `intermediate` and `alpha` are keyed by layer name, and can be passed to `bound` again.
    """

    lower: Tensor
    upper: Tensor | None
    intermediate: Mapping[str, Interval]
    alpha: Mapping[str, Tensor]


def bound(
    model: Model,
    region: Regions,
    C: Tensor | None = None,
    alpha: Alpha = DEFAULT_POLICY,
    *,
    intermediate: Alpha | Boxes | None = None,
    beta: Mapping[str, Tensor] | None = None,
    upper: bool = True,
    all_boxes: bool = False,
    with_intervals: bool = False,
    memory: int = DEFAULT_MEMORY,
    layers: Overrides | None = None,
) -> Bounds:
    """Bound C·model(z) for z in the region, by the dual network's objective J(α, β).

    C: (batch, objectives, outputs) or (objectives, outputs). Without it, every output is bounded.
    alpha: a policy's name, a number, a function of (lower, upper), or tensors by layer name.
    intermediate: how the boxes are found: a policy, "interval", or (lower, upper) by layer name,
        which are trusted. Otherwise they follow `alpha`, or "crown" if that is per objective.
    beta: box multipliers of the lower bound, by layer name.
    all_boxes: give every layer the dual's own box, not only the neurons that need one.
    with_intervals: intersect each box with the interval bound from the boxes before it.
    memory: about the most bytes that temporaries take. Results and autograd's record come on top.
    layers: dual layers to use in this call in place of built-in ones, by op.
    """
    problem = Problem.of(model, region, C, layers)
    policy = Policy.of(alpha, problem.layers, problem.like)
    method = replace(
        _box_method(problem, policy, intermediate),
        all_boxes=all_boxes,
        with_intervals=with_intervals,
    )
    multipliers = _multipliers(problem, beta or {})
    budget = Budget(memory, problem.like)
    parts = []
    for examples in slices(len(problem.like), budget.examples(problem.graph)):
        part = problem[examples]
        sweep = BoxSweep(part.graph, part.layers, part.supports, method[examples], budget)
        network = DualNetwork(part.graph, part.layers, part.supports, sweep.run())
        alphas = _choose_alpha(network, policy[examples])
        betas = {name: multiplier[examples] for name, multiplier in multipliers.items()}
        ends = _ends(part, network, alphas, betas, upper, budget, sweep.overflowed)
        parts.append(Bounds(*ends, network.boxes, {k: a.squeeze(1) for k, a in alphas.items()}))
    return _join(parts)


def interval_bound(
    model: Model, region: Regions, C: Tensor | None = None, *, memory: int = DEFAULT_MEMORY
) -> Bounds:
    """Bound C·model(z) by interval arithmetic, with C folded into the last affine layers."""
    problem = Problem.of(model, region, C, None)
    budget = Budget(memory, problem.like)
    parts = []
    for examples in slices(len(problem.like), budget.examples(problem.graph)):
        part = problem[examples]
        sweep = BoxSweep(part.graph, part.layers, part.supports, BoxMethod(None, {}), budget)
        boxes = sweep.run()
        ranges = {
            name: box_support(*layer.interval(*boxes[layer.node.inputs[0]]))
            for name, layer in part.layers.items()
            if isinstance(layer, Elementwise)
        }
        network = DualNetwork(part.graph, part.layers, {**part.supports, **ranges}, boxes)
        parts.append(
            Bounds(*_ends(part, network, {}, {}, True, budget, sweep.overflowed), boxes, {})
        )
    return _join(parts)


def dual_pass(
    model: Model,
    region: Regions,
    C: Tensor | None,
    bounds: Bounds,
    *,
    beta: Mapping[str, Tensor] | None = None,
    layers: Overrides | None = None,
) -> DualPass:
    """The backward pass behind `bounds.lower`, with the dual and the term of every layer."""
    problem = Problem.of(model, region, C, layers)
    boxes = problem.given_boxes(bounds.intermediate)
    network = DualNetwork(problem.graph, problem.layers, problem.supports, boxes)
    alphas = _choose_alpha(network, Policy.of(bounds.alpha, problem.layers, problem.like))
    rows = problem.rows(slice(0, problem.objectives))
    return network.run(rows, alphas, _multipliers(problem, beta or {}), keep=True)


def _box_method(problem: Problem, policy: Policy, intermediate: Alpha | Boxes | None) -> BoxMethod:
    default = Policy(DEFAULT_POLICY) if policy.per_objective else policy
    if intermediate is None:
        return BoxMethod(default, {})
    if isinstance(intermediate, Mapping):
        return BoxMethod(default, problem.given_boxes(intermediate))
    if intermediate == "interval":
        return BoxMethod(None, {})
    if intermediate not in POLICIES and not callable(intermediate):
        raise ValueError(
            f"intermediate is {describe(intermediate)}; give one of {', '.join(POLICIES)}, "
            "interval, an α rule, or an earlier result's intermediate"
        )
    return BoxMethod(Policy.of(intermediate, problem.layers, problem.like), {})


def _multipliers(problem: Problem, beta: Mapping[str, Tensor]) -> dict[str, Tensor]:
    multipliers = {}
    for name, given in beta.items():
        label = f"beta['{name}']"
        multipliers[name] = with_row_axis(
            given, problem.shape_of(name, "beta"), problem.like, label
        )
        require_finite(multipliers[name], label)
    return multipliers


def _choose_alpha(network: DualNetwork, policy: Policy) -> dict[str, Tensor]:
    return {
        name: policy.choose(layer, *network.boxes[layer.node.inputs[0]])
        for name, layer in network.layers.items()
        if isinstance(layer, Elementwise)
    }


def _ends(
    problem: Problem,
    network: DualNetwork,
    alpha: Mapping[str, Tensor],
    beta: Mapping[str, Tensor],
    upper: bool,
    budget: Budget,
    overflowed: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """J for C, and −J for −C, in chunks of examples and objectives."""
    for name, tensor in (*alpha.items(), *beta.items()):
        if tensor.shape[1] not in (1, problem.objectives):
            raise ValueError(
                f"α or β of '{name}' has {tensor.shape[1]} objectives; C has {problem.objectives}"
            )
    for name in beta.keys() - network.boxes.keys():
        raise ValueError(f"beta names '{name}', which has no box; use {', '.join(network.boxes)}")
    capacity = budget.rows(max(node.size for node in problem.graph.nodes.values()))

    def side(sign: int, beta: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        blocks = []
        for examples in slices(len(problem.like), max(1, capacity // problem.objectives)):
            part, rows_of = network[examples], problem[examples].rows
            passes = [
                part.run(
                    sign * rows_of(rows), _pick(alpha, examples, rows), _pick(beta, examples, rows)
                )
                for rows in slices(problem.objectives, capacity)
            ]
            blocks.append(torch.cat([torch.stack([p.objective, p.scale]) for p in passes], 2))
        value, scale = torch.cat(blocks, 1)
        # An overflow can have either sign, so +∞ proves no more than NaN.
        return sign * value.masked_fill(~value.isfinite() | overflowed[:, None], -math.inf), scale

    lower, scale = side(1, beta)
    if lower.isinf().any():
        problem.require_finite_weights()
    if not upper:
        return lower, None
    ends = Interval(lower, side(-1, {})[0])
    refuse_crossed(problem.graph.output, ends, scale)
    return ends


def _pick(tensors: Mapping[str, Tensor], examples: slice, rows: slice) -> dict[str, Tensor]:
    return {k: t[examples, rows] if t.shape[1] > 1 else t[examples] for k, t in tensors.items()}


def _join(parts: list[Bounds]) -> Bounds:
    first = parts[0]
    if len(parts) == 1:
        return first
    return Bounds(
        torch.cat([part.lower for part in parts]),
        None if first.upper is None else torch.cat([p.upper for p in parts if p.upper is not None]),
        {
            name: Interval(
                *map(torch.cat, zip(*(p.intermediate[name] for p in parts), strict=True))
            )
            for name in first.intermediate
        },
        {name: torch.cat([part.alpha[name] for part in parts]) for name in first.alpha},
    )
