"""Lowerings of the ONNX ops that send entries to constant places."""

import math

import torch

from fastdual.graph.constants import Constant, literal
from fastdual.importers.lower import Value, sparse
from fastdual.importers.onnx.call import Call, axis_of
from fastdual.importers.onnx.ops_layout import elements
from fastdual.importers.onnx.ops_spatial import window_of

_REDUCTIONS = {
    "none": None,
    "add": "sum",
    "mul": "prod",
    "max": "amax",
    "min": "amin",
    "mean": "mean",
}


def _scatter(call: Call, places: Constant) -> Value:
    x, updates = call.operands[0], call.operands[2]
    if updates.shape != places.shape:
        raise ValueError(f"its indices need updates of shape {places.shape}")
    return sparse.scatter(x, places, updates, _REDUCTIONS[call.attributes.get("reduction", "none")])


def scatter_elements(call: Call) -> Value:
    shape, axis = call.operands[0].shape, call.attributes["axis"]
    return _scatter(
        call, sparse.places_in(shape, lambda z, i: elements(z, axis, i), call.constant(1))
    )


def scatter_nd(call: Call) -> Value:
    shape = call.operands[0].shape
    return _scatter(call, sparse.places_in(shape, lambda z, i: z[i.unbind(-1)], call.constant(1)))


def tensor_scatter(call: Call) -> Value:
    """Writes each example's update into its cache, from a given place on."""
    cache, update = call.operands[0], call.operands[1]
    axis = axis_of(call.attributes["axis"], len(cache.shape))
    starts = torch.tensor(call.integers("write_indices", 2) or [0])
    steps = torch.arange(update.shape[axis]).reshape(-1, *[1] * len(cache.shape[axis + 1 :]))
    index = (starts.reshape(-1, *[1] * len(cache.shape[1:])) + steps).expand(update.shape)
    if call.attributes["mode"] == "circular":
        index = index % cache.shape[axis]
    places = sparse.places_in(cache.shape, lambda z, i: z.gather(axis, i), literal(index))
    return sparse.scatter(cache, places, update, None)


def max_unpool(call: Call) -> Value:
    x, window = call.x, window_of(call, call.attributes["kernel_shape"])
    lengths = [(n - 1) * step + size - sum(pads) for n, size, step, pads, _ in window.axes(x)]
    shape = call.integers("output_shape", 2) or (*x.shape[:2], *lengths)
    places = sparse.places_in((math.prod(shape),), lambda z, i: z[i], call.constant(1))
    return sparse.scatter(literal(torch.zeros(shape)), places, x, None)


def col2im(call: Call) -> Value:
    lengths, kernel = call.integers("image_shape", 1), call.integers("block_shape", 2)
    return sparse.fold(call.x, lengths, window_of(call, kernel, rank=len(lengths)))
