"""A ReLU network's whole sweep, by the kernel. It carries out the same `BoxPlan` as `BoxSweep`.

On a small network, torch's few hundred calls take longer than their arithmetic.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fastdual.boxes.kernel import native
from fastdual.boxes.kernel.nodes import NodeKind, NodeTables
from fastdual.boxes.plan import BoxPlan
from fastdual.boxes.rows.ends import LOOSEST_FAR_END
from fastdual.dual.backward import DualNetwork
from fastdual.dual.budget import Budget
from fastdual.dual.policies import POLICIES, Policy
from fastdual.dual.problem import Problem
from fastdual.dual.results import Bounds
from fastdual.dual.rounding import Rounding
from fastdual.graph.interval import LOPSIDED, RADIUS_ROUNDINGS, Interval
from fastdual.layers import Affine, Layer
from fastdual.layers.forms import Dense, Diagonal, Filter
from fastdual.regions.support import BoxSupport

# Past this many multiply-adds in one example's forward pass, torch's blocked products win.
MOST_WORK = 1 << 21
# With inputs this much smaller than a layer, forward columns win from a quarter of that on.
FEW_INPUTS = 16
MOST_OBJECTIVE_ENTRIES = 1 << 12  # of one example's C

Parts = Sequence[Tensor | None]


def swept_by_kernel(
    problem: Problem, policy: Policy | None, plan: BoxPlan, budget: Budget, sides: int
) -> DualNetwork | Bounds | None:
    """The network, or with 1 or 2 `sides` the lower bounds or both, under the boxes' own policy.

    Bounds that are infinite, or within rounding of 0, are left to the network's own pass.
    It is None if the call is not one for the kernel, or has overflowed.
    """
    like, batch = problem.like, problem.like.shape[0]
    if not (native.library and like.is_cpu and plan.checks_once and policy) or problem.outward:
        return None
    if not all(layer.is_built_in for layer in problem.layers.values()):
        return None
    tables = problem.graph.planned(("sweep", plan), partial(NodeTables.of, problem, plan))
    if tables is None or tables.work * (4 if tables.narrowing >= FEW_INPUTS else 1) > MOST_WORK:
        return None

    boxes, alpha, held, addresses = {}, {}, [], array("q")
    for name, step in tables.steps.items():
        shape, box = problem.graph.nodes[name].shape, None
        parts: Parts | None
        if step is NodeKind.RECTIFIER:
            alpha[name] = like.new_empty(batch, 1, *shape)
            parts = alpha[name], None, None, None
        elif (parts := _tensors_of(problem, name)) is None:
            return None
        if plan.nodes[name].box:
            box = boxes[name] = Interval(
                like.new_empty(batch, *shape), like.new_empty(batch, *shape)
            )
        held.append(parts)  # the kernel has only their addresses
        addresses.extend(_addresses([*parts, *(box or (None, None))]))

    objectives, c, lower, upper = problem.objectives, None, None, None
    if sides and objectives * problem.graph.output_size <= MOST_OBJECTIVE_ENTRIES:
        c = problem.rows(slice(0, objectives)) if problem.c is None else problem.c
        c = _readable(c.resolve_neg())
    if c is not None:
        lower = like.new_empty(batch, objectives)
        upper = torch.empty_like(lower) if sides == 2 else None
    threads = native.most_threads()
    call = array("q", [tables.nodes.buffer_info()[0], addresses.buffer_info()[0]])
    call.extend((len(tables.steps), batch, tables.objective_rows.buffer_info()[0]))
    call.extend((*_addresses([c, lower, upper]), 0 if c is None else objectives))
    call.extend((POLICIES.index(policy.rule), round(1 / LOPSIDED), RADIUS_ROUNDINGS))
    call.append(LOOSEST_FAR_END)
    call.extend((like.element_size(), native.vector_bytes, threads, budget.for_rows // threads))
    outcome = native.sweep(call, budget.meter.show)
    if outcome.has_boxes and outcome.has_bounds and lower is not None:
        return Bounds(lower, upper, boxes, alpha)
    network = problem.graph, problem.layers, problem.supports, boxes, Rounding.plain(like)
    return DualNetwork(*network) if outcome.has_boxes else None


def _addresses(parts: Parts) -> list[int]:
    return [0 if part is None else part.data_ptr() for part in parts]


def _tensors_of(problem: Problem, name: str) -> Parts | None:
    """An input's or an affine layer's, or None if the kernel would lose something of them."""
    like = problem.like
    if layer := problem.layers.get(name):
        # The tables hold the taps that the graph was traced with, and a user may have changed them.
        traced = layer.node.weights.get("weight")
        if traced and traced.shape != layer.weights["weight"].shape:
            return None
        parts, sizes = _weights(layer, like)
    elif isinstance(support := problem.supports[name], BoxSupport):
        parts = support.centre, support.radius, *(support.ends or (None, None))
        sizes = [like.shape[0] * problem.graph.nodes[name].size] * 4
    else:
        return None
    read: list[Tensor | None] = [None] * 4
    for i, (part, size) in enumerate(zip(parts, sizes, strict=True)):
        if part is not None:
            read[i] = _readable(native.checked(part, size, like))
            if read[i] is None:
                return None
    return read


def _readable(tensor: Tensor) -> Tensor | None:
    recorded = tensor.requires_grad and torch.is_grad_enabled()
    return None if recorded or not native.is_plain(tensor) else tensor.contiguous()


def _weights(layer: Layer, like: Tensor) -> tuple[Parts, Sequence[int]]:
    """The weight or the scale, and the bias, with the number of entries that the kernel reads."""
    assert isinstance(layer, Affine)
    node, form = layer.node, layer.matrix_form()
    bias = layer.bias(like) if layer.may_have_bias else None
    if isinstance(form, Diagonal):
        scale = None if form.scale is None else form.scale.expand(node.shape)
        return (scale, bias), (node.size, node.size)
    if isinstance(form, Dense):
        return (form.weight, bias), (math.prod(node.input_shapes[0]) * node.size, node.size)
    assert isinstance(form, Filter)
    return (form.weight, bias), (math.prod(node.weights["weight"].shape), node.size)
