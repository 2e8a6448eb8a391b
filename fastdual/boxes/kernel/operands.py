"""The lines and the weights of a network, laid out for the kernel once for all its targets."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.kernel import native
from fastdual.boxes.kernel.native import Operand
from fastdual.boxes.kernel.plan import Edge, Plan, Stage
from fastdual.boxes.relaxations import CentredVectors
from fastdual.layers.forms import Dense, Filter

Parts = Sequence[Tensor | None]


def lines_of(network: CentredNetwork, stage: Stage, like: Tensor) -> Operand | None:
    """None if the kernel would lose something of the tensors."""
    name = stage.node
    if name is None:
        return native.NO_LINES
    shape = (len(like), *network.graph.nodes[name].shape)
    parts: Parts
    if name in network.supports:
        parts = None, None, network.supports[name].box_radius
    elif lines := network.lines.get(name):
        parts = lines.slope, lines.skew, lines.gap
    elif (scale := network.scale(name)) is not None:
        parts, shape = (scale, None, None), (1, *shape[1:])
    elif not isinstance(vectors := network.planes.get(name), CentredVectors):
        return native.NO_LINES
    elif stage.depth:
        parts, shape = (vectors.slope, vectors.skew, None), (*shape, stage.depth)
    else:
        parts = None, None, vectors.gap

    def lay_out() -> Operand:
        own = [part if part is None else part.expand(shape) for part in parts]
        return native.lines_operand(own, stage.size, like)

    return _kept(network, ("lines", name, stage.depth), parts, lay_out)


def weights_of(network: CentredNetwork, plan: Plan, edge: Edge, like: Tensor) -> Operand | None:
    if edge.node is None:
        return native.NO_WEIGHTS
    form, end = network.forms[edge.node], plan.stages[edge.end]
    assert isinstance(form, Dense | Filter)
    order = _order(edge, end.scatters or (isinstance(form, Dense) and end.node in network.supports))
    # Every length is given, so that a weight which no longer fits the graph is an error.
    channels = plan.stages[edge.start].shape[0], end.shape[0] // edge.groups
    shape = (*channels, *(axis.taps for axis in edge.axes))
    lay_out = partial(_weights, form.weight, shape, order, like)
    return _kept(network, ("weights", edge.node, shape, order), [form.weight], lay_out)


def _order(edge: Edge, by_inputs: bool) -> tuple[int, ...] | None:
    """The weights' axes in memory, so that the kernel's innermost loop reads them in a row."""
    if by_inputs:
        return 0, 1, 2, 3
    if edge.start == 0:  # the target's own rows read too few weights to pay for a copy
        return None
    return (2, 3, 0, 1) if edge.groups > 1 else (1, 2, 3, 0)


def _weights(
    weight: Tensor, shape: Sequence[int], order: tuple[int, ...] | None, like: Tensor
) -> Operand:
    weight = weight.reshape(shape)
    if order:
        weight = weight.permute(order).contiguous().permute([*map(order.index, range(4))])
    return native.weights_operand(weight, like)


def _kept(
    network: CentredNetwork, key: Hashable, sources: Parts, lay_out: Callable[[], Operand]
) -> Operand | None:
    tensors = [tensor for tensor in sources if tensor is not None]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return None
    if key not in network.laid_out:
        network.laid_out[key] = lay_out() if all(map(native.is_plain, tensors)) else None
    operand: Operand | None = network.laid_out[key]
    return operand
