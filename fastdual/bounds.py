"""The entry points: bounds by the dual network, and by intervals."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastdual.boxes.plan import BoxMethod, BoxPlan
from fastdual.boxes.screen import screen_workspace
from fastdual.boxes.sweep import BoxSweep, sweep
from fastdual.dual.backward import DualPass
from fastdual.dual.budget import Budget
from fastdual.dual.objective import evaluate
from fastdual.dual.parameters import Parameters
from fastdual.dual.policies import (
    DEFAULT_POLICY,
    POLICIES,
    Alpha,
    Policy,
    describe,
    is_rule,
    with_row_axis,
)
from fastdual.dual.problem import Boxes, Overrides, Problem
from fastdual.dual.progress import Report
from fastdual.dual.results import Bounds, LinearBounds, Plane, join
from fastdual.dual.rules import remembering
from fastdual.graph.precision import direct_convolutions, full_precision
from fastdual.importers.model import Groups, Model, graph_of
from fastdual.importers.passes.merging import with_merged_chains
from fastdual.importers.passes.softmax_forms import long_softmaxes, with_long_softmaxes
from fastdual.layers import Nonlinear
from fastdual.optimize.driver import Optimization
from fastdual.optimize.settings import Optimizer, as_optimizer, starting_point
from fastdual.regions.arguments import require_finite
from fastdual.regions.shapes import Regions, as_regions
from fastdual.regions.support import box_support

# For the progress that a call reports: about how much of its time finding the boxes takes.
SWEEP_SHARE, OPTIMIZED_SWEEP_SHARE = 0.9, 0.05


@full_precision()
def bound(
    model: Model | Groups,
    region: Regions,
    C: Tensor | None = None,
    alpha: Alpha | Optimizer = DEFAULT_POLICY,
    *,
    intermediate: Alpha | Optimizer | Boxes | None = None,
    beta: Mapping[str, Tensor] | None = None,
    gamma: Mapping[str, Tensor] | None = None,
    upper: bool = True,
    all_boxes: bool = False,
    with_intervals: bool = False,
    memory: int | None = None,
    layers: Overrides | None = None,
    outward: bool = False,
    progress: Report | None = None,
) -> Bounds:
    """Bound C·model(z) for z in the region, by the dual network's objective J(α, β).

    C: (batch, objectives, outputs) or (objectives, outputs). Without it, every output is bounded.
    alpha: a policy's name, a number, a function of (lower, upper), a `Rule`, tensors or
        policies by layer name, "optimized" or an `Optimizer`.
    intermediate: how the boxes are found: a policy, "interval", or (lower, upper) by layer name,
        which are trusted, and of which one may be None. Otherwise they follow `alpha`, or "crown"
        if that is per objective.
    beta: box multipliers of the lower bound, by layer name.
    gamma: its multipliers of Σp = 1, by softmax. One that is given none picks its own.
    all_boxes: give every layer the dual's own box, not only the neurons that need one.
    with_intervals: intersect each box with the interval bound from the boxes before it.
    memory: about the most bytes that temporaries take. Results and autograd's record come on top.
        The default is 256 MiB, or an eighth of a CUDA card's memory. A softmax whose differences
        do not fit takes the long form, and the result names it.
    layers: dual layers to use in this call in place of built-in ones, by op.
    outward: widen every box and bound by a bound on its rounding, so that it holds over the reals.
    progress: a function that is given the share of the call that is done, and 1 at the end.
    """
    groups = Groups.of(model, region)
    optimizer = as_optimizer(alpha)
    box_optimizer = optimizer if intermediate is None else as_optimizer(intermediate)
    by_layer = [alpha, intermediate, beta]
    for own in filter(None, (optimizer, box_optimizer)):
        by_layer += [own.boxes, *starting_point(own)]
    problem = groups.problem(C, layers, outward, memory, by_layer)
    efforts = Optimization.efforts(optimizer, box_optimizer, len(problem.like))
    supplied = box_optimizer.boxes if box_optimizer else intermediate
    if optimizer and optimizer.boxes is not None and optimizer.boxes is not supplied:
        raise ValueError("alpha's Optimizer has boxes, which intermediate overrides; give only one")
    supplied = supplied if isinstance(supplied, Mapping) else {}
    if supplied or groups.keeps_planes:
        may_be_empty = any(efforts) and bool(supplied)
        problem = replace(problem, may_be_empty=may_be_empty, keeps_planes=groups.keeps_planes)
    start, start_beta, start_gamma = starting_point(optimizer) if optimizer else (alpha, {}, {})
    policy = Policy.of(start, problem.layers, problem.like)
    if box_optimizer and intermediate is not None:
        box_start = starting_point(box_optimizer)[0]
        box_policy = _box_policy(problem, Policy.of(box_start, problem.layers, problem.like), None)
    else:
        box_policy = _box_policy(problem, policy, intermediate)
    given = problem.given_boxes(supplied)
    method = BoxMethod(box_policy, given, all_boxes, with_intervals, groups.for_loss)
    multipliers = _multipliers(
        problem, start_beta if beta is None else beta, start_gamma if gamma is None else gamma
    )
    # Interval bounds go layer by layer, as published, and each mask has its own layers.
    if box_policy and not (all_boxes or with_intervals or len(groups.graphs) > 1):
        problem = with_merged_chains(problem, given.keys() | multipliers.beta.keys())
    budget = Budget.of(memory, problem.like, progress)
    plan = BoxPlan.of(problem, method)
    # Then C's rows are like those of any box, and nothing but their values is wanted.
    is_plain = policy is box_policy and not (
        any(efforts) or multipliers.beta or groups.keeps_planes
    )
    sweep_share = OPTIMIZED_SWEEP_SHARE if any(efforts) else SWEEP_SHARE

    def bound_of(examples: slice | Tensor, part: Problem, budget: Budget) -> Bounds:
        sides = (2 if upper else 1) if is_plain else 0
        network = sweep(part, method[examples], budget.during(0, sweep_share), plan, sides)
        if isinstance(network, Bounds):
            return network
        rest = budget.during(sweep_share, 1)
        chosen = policy[examples].completed(multipliers.pick(examples), part, network)
        if not any(efforts):
            return evaluate(
                part, network, chosen, Parameters(chosen.alpha) if upper else None, rest
            )
        optimization = Optimization(*efforts, intermediate is not None, given.keys(), plan, rest)
        return optimization.run(part, network, policy[examples], chosen, upper)

    parts, done, batch = [], 0, problem.like.shape[0]
    screen = screen_workspace(problem.graph, plan.dense_chain)
    most = budget.examples(problem.graph, problem.layers, screen)
    with direct_convolutions(outward):
        for examples, part in groups.parts(problem, most, layers):
            first, done = done, done + part.like.shape[0]
            parts.append(bound_of(examples, part, budget.during(first, done, batch)))
            budget.meter.show(done, batch)
    result = join(parts, order=groups.order)
    alpha = {
        name: result.alpha[name].expand(-1, -1, *layer.alpha_shape(problem.like))
        for name, layer in problem.layers.items()
        if isinstance(layer, Nonlinear)
    }
    beta, gamma = result.beta, result.gamma
    if optimizer is None:
        alpha, beta, gamma = _shared(alpha), _shared(beta), _shared(gamma)
    alpha, long = remembering(alpha, result.slopes), long_softmaxes(problem.graph)
    return replace(result, alpha=alpha, beta=beta, gamma=gamma, long_softmaxes=long)


def linear_bound(
    model: Model,
    region: Regions,
    C: Tensor | None = None,
    alpha: Alpha | Optimizer = DEFAULT_POLICY,
    **options: Any,
) -> LinearBounds:
    """The planes in the input below and above C·model(z), as in CROWN (Zhang et al. 2018).

    It takes the arguments of `bound`, whose values are the planes' extremes over the region.
    Where a bound is infinite, so is the bias, and the weights are 0.
    """
    groups = replace(Groups.of(model, region), keeps_planes=True)
    found = bound(groups, region, C, alpha, **options)
    shapes = [own.anchor.shape[1:] for own in as_regions(region)]

    def plane(joined: Tensor, extreme: Tensor) -> Plane:
        *parts, bias = joined.split([*(shape.numel() for shape in shapes), 1], 2)
        weights = tuple(
            part.where(extreme.isfinite()[..., None], 0).unflatten(2, shape)
            for part, shape in zip(parts, shapes, strict=True)
        )
        bias = torch.where(extreme.isfinite(), bias[..., 0], extreme)
        return Plane(weights if len(weights) > 1 else weights[0], bias)

    lower = plane(found._planes["lower"], found.lower)
    upper = None if found.upper is None else plane(found._planes["upper"], found.upper)
    return LinearBounds(lower, upper, replace(found, _planes={}))


@full_precision()
def interval_bound(
    model: Model | Groups,
    region: Regions,
    C: Tensor | None = None,
    *,
    memory: int | None = None,
    outward: bool = False,
) -> Bounds:
    """Bound C·model(z) by interval arithmetic, with C folded into the last affine layers."""
    groups = Groups.of(model, region)
    problem = groups.problem(C, None, outward, memory)
    budget = Budget.of(memory, problem.like)
    parts = []
    with direct_convolutions(outward):
        for _, part in groups.parts(problem, budget.examples(problem.graph, {}), None):
            network = BoxSweep(part, BoxMethod(None, {}), budget).run()
            ranges = {
                name: box_support(*network.rounding.image(layer, network.boxes_before(name)))
                for name, layer in network.nonlinear.items()
            }
            network = replace(network, supports={**part.supports, **ranges})
            parts.append(evaluate(part, network, Parameters({}), Parameters({}), budget))
    return replace(join(parts, order=groups.order), long_softmaxes=long_softmaxes(problem.graph))


@full_precision()
def dual_pass(
    model: Model,
    region: Regions,
    C: Tensor | None,
    bounds: Bounds,
    *,
    layers: Overrides | None = None,
) -> DualPass:
    """The backward pass behind `bounds.lower`, with the dual and the term of every layer.

    It is outward if `bounds` is.
    """
    graph = with_long_softmaxes(graph_of(model, region), bounds.long_softmaxes)
    problem = Problem.of(graph, region, C, layers, outward=bounds.rounding is not None)
    method = BoxMethod(None, problem.given_boxes(bounds.intermediate))
    policy = Policy.of(bounds.alpha, problem.layers, problem.like)
    rows = problem.rows(slice(0, problem.objectives))
    with direct_convolutions(problem.outward):
        network = BoxSweep(problem, method, Budget.of(None, problem.like)).over_given()
        chosen = policy.completed(
            _multipliers(problem, bounds.beta, bounds.gamma), problem, network
        )
        return network.run(rows, chosen, keep=True)


def _box_policy(problem: Problem, policy: Policy, intermediate: object) -> Policy | None:
    """The policy for the boxes that are not supplied, or None for intervals."""
    if intermediate is None or isinstance(intermediate, Mapping):
        return Policy(DEFAULT_POLICY) if policy.per_objective else policy
    if intermediate == "interval":
        return None
    if not (intermediate in POLICIES or is_rule(intermediate)):
        raise ValueError(
            f"intermediate is {describe(intermediate)}; give one of {', '.join(POLICIES)}, "
            "optimized, interval, an α rule, or an earlier result's intermediate"
        )
    return Policy.of(intermediate, problem.layers, problem.like)


def _multipliers(
    problem: Problem, beta: Mapping[str, Tensor], gamma: Mapping[str, Tensor]
) -> Parameters:
    def checked(given: Tensor, shape: tuple[int, ...], label: str) -> Tensor:
        require_finite(tensor := with_row_axis(given, shape, problem.like, label), label)
        return tensor

    for name in gamma:
        layer = problem.layers.get(name)
        if not (isinstance(layer, Nonlinear) and layer.sums_to_one):
            raise ValueError(f"gamma names the layer '{name}', which is no softmax")
    return Parameters(
        {},
        {k: checked(b, problem.shape_of(k, "beta"), f"beta['{k}']") for k, b in beta.items()},
        {
            k: checked(g, (*problem.shape_of(k, "gamma")[:-1], 1), f"gamma['{k}']")
            for k, g in gamma.items()
        },
    )


def _shared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without the axis of objectives, where they all share one value."""
    return {name: tensor.squeeze(1) for name, tensor in tensors.items()}
