"""Shorter routes to the factors of a matrix product. Each node slows every backward pass."""

import math

import torch
from torch import Tensor

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.node import Node
from fastdual.importers.lower import Value


def direct_factors(y: Value) -> Value:
    return y.builder.add("matmul", [*map(_direct, y.sources)], y.shape)


def _direct(x: Value) -> Value:
    """x by one move. Attention's split, scale and transposes become a linear and a permute."""
    places = torch.arange(math.prod(x.shape), device="cpu")
    z, factor, passed = before_reshapes(x), None, 0
    while True:
        if (read := places_read(z.node)) is not None:
            places = read[places]
        elif (number := _number(z.node)) is not None:
            factor = number if factor is None else derive(torch.mul, factor, number)
        else:
            break
        z, passed = z.sources[0], passed + 1
    if z.node.op == "linear":
        width = z.shape[-1]
        features, column = (places % width).unique(return_inverse=True)
        if len(features) < width or factor is not None:
            z = _part_of_linear(z.node, z.sources[0], literal(features), factor or literal(1.0))
            return _moved(z, places // width * len(features) + column, x)
    if passed < 2:
        return x
    z = _moved(z, places, x)
    return z if factor is None else x.builder.add("scale_shift", [z], z.shape, {"scale": factor})


def before_reshapes(y: Value) -> Value:
    return before_reshapes(y.sources[0]) if y.node.op == "reshape" else y


def places_read(node: Node) -> Tensor | None:
    """The flat input entry behind each output entry, if the node always copies the same ones."""
    if node.op == "gather":
        index = node.weights["index"]
        is_literal = index.parameter is None and index.function is None
        return index.example - 1 if is_literal and index.example.all() else None
    if node.op not in ("reshape", "permute"):
        return None
    places = torch.arange(node.size, device="cpu")
    if node.op == "permute":
        places = places.reshape(node.options["view"]).permute(node.options["order"])
    return places.flatten()


def _number(node: Node) -> Constant | None:
    """The factor of a node that only multiplies by one number."""
    if node.op != "scale_shift" or set(node.weights) != {"scale"}:
        return None
    scale = node.weights["scale"]
    if math.prod(scale.shape) > 1:
        return None
    return derive(torch.squeeze, scale) if scale.shape else scale


def _part_of_linear(node: Node, z: Value, features: Constant, factor: Constant) -> Value:
    earlier = before_reshapes(z)
    z = earlier if earlier.shape[-1] == z.shape[-1] else z
    weights = {
        key: derive(lambda w, rows, by: w[rows] * by, weight, features, factor)
        for key, weight in node.weights.items()
    }
    return z.builder.add("linear", [z], (*z.shape[:-1], *features.shape), weights)


def _moved(z: Value, places: Tensor, like: Value) -> Value:
    """The entries of z at `places`, in the shape of `like`."""
    runs = _runs(places) if len(places) == math.prod(z.shape) else []
    ranked = sorted(range(len(runs)), key=lambda axis: -runs[axis][1])
    view = tuple(runs[axis][0] for axis in ranked)
    order = tuple(ranked.index(axis) for axis in range(len(runs)))
    straight = torch.arange(math.prod(z.shape), device="cpu")
    if torch.equal(places, straight):
        return Value(z.builder, z.index, like.shape)
    if runs and torch.equal(places, straight.reshape(view).permute(order).flatten()):
        return z.builder.add("permute", [z], like.shape, view=view, order=order)
    return z.builder.add("gather", [z], like.shape, {"index": literal(places + 1)})


def _runs(places: Tensor) -> list[tuple[int, int]]:
    """(length, stride) of each axis, if `places` is a strided view. Otherwise none, or any."""
    runs: list[tuple[int, int]] = []
    while len(places) > 1:
        steps = places.diff()
        length = 1 + int((steps == steps[0]).cumprod(0).sum())
        if len(places) % length:
            return []
        runs.insert(0, (length, int(steps[0])))
        places = places[::length]
    return runs
