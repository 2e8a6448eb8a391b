"""Lowerings of ONNX's reductions, running totals and norms."""

import math
from collections.abc import Callable
from functools import partial

import torch

from fastdual.graph.constants import literal
from fastdual.importers.lower import Value, elementwise, entrywise, lowering, reductions, sparse
from fastdual.importers.lower.nonlinear import clamp, max_over, min_over
from fastdual.importers.onnx import ops_nonlinear, ops_spatial
from fastdual.importers.onnx.call import Call, Lowering, axis_of

# The least normal float32. A smaller norm is raised to it.
_LEAST_NORM = 2.0**-126


def _reduce(over: Callable[..., Value], call: Call) -> Value:
    axes, rank = call.integers("axes", 1), len(call.x.shape)
    if not axes and call.attributes.get("noop_with_empty_axes"):
        return call.x
    axes = [axis_of(axis, rank) for axis in axes or range(rank)]
    return over(call.x, axes, bool(call.attributes["keepdims"]))


def _running(total: Callable[[Value, int], Value], empty: float, call: Call) -> Value:
    """`empty` is the total of no entries, with which an exclusive one starts."""
    (axis,) = call.integers("axis", 1) if 1 in call.operands else [call.attributes["axis"]]
    x, axis = call.x, axis_of(axis, len(call.x.shape))
    flipped = [axis] if call.attributes.get("reverse") else []
    y = total(lowering.rearrange(x, lambda z: z.flip(flipped)), axis)
    if call.attributes.get("exclusive"):
        is_first = (torch.arange(x.shape[axis]) == 0).reshape(-1, *[1] * len(x.shape[axis + 1 :]))
        later = lowering.rearrange(y, lambda z: z.roll(1, axis))
        y = lowering.where(literal(is_first), literal(empty), later)
    return lowering.rearrange(y, lambda z: z.flip(flipped))


def _log_softmax(call: Call) -> Value:
    return lowering.reshape(reductions.log_softmax(*ops_nonlinear.scores(call)), call.x.shape)


def _lp_normalise(call: Call) -> Value:
    """The standard makes 0 of a vector that is 0."""
    norm = reductions.norm_over(call.attributes["p"], call.x, [call.axis()], keepdim=True)
    return lowering.divide(call.x, clamp(norm, literal(_LEAST_NORM), None))


def _local_response(call: Call) -> Value:
    """Krizhevsky, Sutskever and Hinton, 2012."""
    x, size, channels = call.x, call.attributes["size"], call.x.shape[1]
    taps = torch.arange(channels)[:, None] + torch.arange(size) - (size - 1) // 2
    weights = ((taps >= 0) & (taps < channels)).double()
    entries = partial(sparse.weighted_taps, taps.clamp(0, channels - 1), weights)
    squares = sparse.along(elementwise("square", x), 1, channels, entries)
    base = entrywise.line(squares, call.attributes["alpha"] / size, call.attributes["bias"])
    return lowering.multiply(x, entrywise.power(base, literal(-call.attributes["beta"])))


def _top_k(call: Call) -> Value:
    (count,) = call.integers("K", 1) or [call.attributes["k"]]
    ranked = reductions.sorted_along(call.x, call.axis(), bool(call.attributes.get("largest", 1)))
    return reductions.part(ranked, call.axis(), 0, count)


def _global_lp_pool(call: Call) -> Value:
    return ops_spatial.global_pool(partial(reductions.norm_over, call.attributes["p"]), call)


LOWERINGS: dict[str, Lowering] = {
    "CumProd": partial(_running, partial(reductions.running, lowering.multiply), 1.0),
    "CumSum": partial(_running, reductions.running_sum, 0.0),
    "GlobalLpPool": _global_lp_pool,
    "LogCumSumExp": partial(_running, reductions.running_log_sum_exp, -math.inf),
    "LogSoftmax": _log_softmax,
    "LpNormalization": _lp_normalise,
    "LRN": _local_response,
    "ReduceLogSumExp": partial(_reduce, reductions.log_sum_exp),
    "ReduceMax": partial(_reduce, max_over),
    "ReduceMean": partial(_reduce, lowering.mean_over),
    "ReduceMin": partial(_reduce, min_over),
    "ReduceProd": partial(_reduce, reductions.product_over),
    "ReduceSum": partial(_reduce, lowering.sum_over),
    "TopK": _top_k,
}
