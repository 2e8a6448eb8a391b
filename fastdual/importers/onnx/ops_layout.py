"""Lowerings of the ONNX ops that only reshape, select or repeat entries."""

import math
from itertools import accumulate
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from fastdual.graph.constants import literal
from fastdual.importers.lower import Operand, Value, lowering
from fastdual.importers.onnx.call import Call, axis_of


def reshape(call: Call) -> Value:
    shape = call.integers("shape", 1)
    if not call.attributes.get("allowzero"):
        shape = [length or call.x.shape[axis] for axis, length in enumerate(shape)]
    return lowering.reshape(call.x, shape)


def flatten(call: Call) -> Value:
    return lowering.reshape(call.x, (math.prod(call.x.shape[: call.attributes["axis"]]), -1))


def squeeze(call: Call) -> Value:
    shape = call.x.shape
    axes = [axis_of(axis, len(shape)) for axis in call.integers("axes", 1)]
    axes = axes or [axis for axis, length in enumerate(shape) if length == 1]
    return lowering.reshape(call.x, [n for axis, n in enumerate(shape) if axis not in axes])


def unsqueeze(call: Call) -> Value:
    axes, shape = call.integers("axes", 1), list(call.x.shape)
    for axis in sorted(axis_of(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return lowering.reshape(call.x, shape)


def transpose(call: Call) -> Value:
    axes = list(range(len(call.x.shape)))
    order = call.attributes.get("perm", axes[::-1])
    if sorted(order) != axes:
        raise ValueError(f"{order} is not an order of {len(axes)} axes")
    return lowering.permute(call.x, order)


def split(call: Call) -> list[Operand]:
    axis = call.attributes["axis"]
    length = call.x.shape[axis]
    sizes = call.integers("split", 1) or [math.ceil(length / call.outputs)] * call.outputs
    if sum(sizes) < length:
        raise ValueError(f"the parts {sizes} do not add up to {length}")
    parts = []
    for places in torch.arange(length).tensor_split(list(accumulate(sizes[:-1]))):
        call.x.builder.begin_again()
        parts.append(_take(call.x, {axis: places}))
    return parts


def take_slice(call: Call) -> Operand:
    starts, ends = call.integers("starts", 1), call.integers("ends", 2)
    axes = call.integers("axes", 3) or range(len(starts))
    steps = call.integers("steps", 4) or [1] * len(starts)
    places = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = call.x.shape[axis]
        # Unlike Python, ONNX moves a start before the first entry onto it, also going backwards.
        chosen = range(length)[max(start, -length) : end : step]
        places[axis] = torch.tensor(chosen, dtype=torch.int64)
    return _take(call.x, places)


def gather(call: Call) -> Operand:
    x, indices, axis = call.x, call.constant(1).example.long(), call.axis()
    places = torch.arange(x.shape[axis])[indices.flatten()]
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return lowering.reshape(_take(x, {axis: places}), shape)


def gather_nd(call: Call) -> Value:
    indices, shared = call.constant(1).example.unbind(-1), call.attributes.get("batch_dims", 0)
    own = map(torch.from_numpy, np.indices(indices[0].shape, sparse=True)[:shared])
    return lowering.rearrange(call.x, itemgetter((*own, *indices)))


def gather_elements(call: Call) -> Value:
    axis, indices = call.axis(), call.constant(1).example
    return lowering.rearrange(call.x, lambda z: elements(z, axis, indices))


def elements(z: Tensor, axis: int, indices: Tensor) -> Tensor:
    """As `torch.gather`, but an index may count from the end."""
    return z.gather(axis, indices.where(indices >= 0, indices + z.shape[axis]).long())


def compress(call: Call) -> Operand:
    places = call.constant(1).example.nonzero().flatten()
    if "axis" in call.attributes:
        return _take(call.x, {call.axis(): places})
    return _take(lowering.reshape(call.x, (-1,)), {0: places})


def reverse_sequence(call: Call) -> Value:
    time, lengths = call.attributes["time_axis"], call.constant(1).example
    if {time, call.attributes["batch_axis"]} != {0, 1}:
        raise ValueError("its time axis and batch axis must be the first two")
    steps = torch.arange(call.x.shape[time])[:, None]
    places = torch.where(steps < lengths, lengths - 1 - steps, steps)
    sequences = torch.arange(call.x.shape[1 - time])
    return lowering.rearrange(
        call.x, lambda z: z.transpose(0, time)[places, sequences].transpose(0, time)
    )


def expand(call: Call) -> Value:
    return lowering.expand(call.x, np.broadcast_shapes(call.x.shape, call.integers("shape", 1)))


def tile(call: Call) -> Value:
    return lowering.rearrange(call.x, lambda z: z.repeat(call.integers("repeats", 1)))


def triangle(call: Call) -> Value:
    (offset,) = call.integers("k", 1) or [0]
    keep = torch.triu if call.attributes.get("upper", 1) else torch.tril
    return lowering.rearrange(call.x, lambda z: keep(z, offset))


def _take(x: Value, places: dict[int, Tensor]) -> Operand:
    """Keep the given places of each axis. A node cannot be empty, and Concat drops a constant."""

    def move(z: Tensor) -> Tensor:
        for axis, chosen in places.items():
            z = z.index_select(axis, chosen)
        return z

    if all(map(len, places.values())):
        return lowering.rearrange(x, move)
    return literal(move(torch.zeros(x.shape)))
