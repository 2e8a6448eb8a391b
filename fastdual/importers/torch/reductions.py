"""torch's reductions, running totals, norms and losses, with its own arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from numpy import broadcast_shapes

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import (
    Operand,
    Value,
    elementwise,
    entrywise,
    lowering,
    nonlinear,
    reductions,
    spatial,
)
from fastdual.importers.torch.nonlinear import clamp

Axes = int | Sequence[int] | None


def reduction(over: Callable[..., Value], x: Value, axes: Axes = None, keep: bool = False) -> Value:
    """Without `axes`, over all of them."""
    return over(x, [axes] if isinstance(axes, int) else axes or range(len(x.shape)), keep)


def _extreme(pair: Callable[..., Value], over: Any, x: Any, other: Any = None, *keep: bool) -> Any:
    """`torch.max` of two tensors, of all entries, or along an axis (without the indices)."""
    if isinstance(other, Value | Constant):
        return pair(x, other)
    result = reduction(over, x, other, *keep)
    return result if other is None else (result,)


def _variance(x: Value, axes: Axes, correction: float | None = None, keep: bool = False) -> Value:
    """The correction may come as `unbiased`, which without axes stands in their place."""
    if isinstance(axes, bool):
        axes, correction = None, axes
    centred = lowering.subtract(x, reduction(lowering.mean_over, x, axes, keep=True))
    total = reduction(lowering.sum_over, elementwise("square", centred), axes, keep)
    count = math.prod(x.shape) // math.prod(total.shape) - (1 if correction is None else correction)
    if count <= 0:
        raise UnsupportedError("a variance with no degree of freedom")
    return lowering.scale_shift(total, literal(1 / count))


def _deviation(*arguments: Any) -> Value:
    return elementwise("sqrt", _variance(*arguments))


def _with_mean(spread: Callable[..., Value], x: Value, axes: Axes, *rest: Any) -> Sequence[Value]:
    over = None if isinstance(axes, bool) else axes
    return spread(x, axes, *rest), reduction(lowering.mean_over, x, over, *rest[1:])


def _norm(x: Value, order: float, axes: Axes = None, keep: bool = False) -> Value:
    return reduction(partial(reductions.norm_over, order), x, axes, keep)


def _distances(a: Operand, b: Operand, order: float, _mode: int | None) -> Value:
    rows = lowering.reshape(a, (*a.shape[:-1], 1, -1))
    columns = lowering.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return _norm(lowering.subtract(rows, columns), order, -1)


def _cosine_similarity(a: Operand, b: Operand, axis: int, eps: float) -> Value:
    shape = broadcast_shapes(a.shape, b.shape)

    def unit(x: Operand) -> Operand:
        x = lowering.expand(x, shape)
        if isinstance(x, Constant):
            return derive(lambda w: w / w.norm(2, axis, keepdim=True).clamp(min=eps), x)
        squares = lowering.sum_over(elementwise("square", x), [axis], keepdim=True)
        return lowering.multiply(x, elementwise("rsqrt", clamp(squares, eps**2)))

    return lowering.sum_over(lowering.multiply(unit(a), unit(b)), [axis], keepdim=False)


def _instance_norm(x: Value, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Value:
    uses_own_statistics, _, eps = rest
    if uses_own_statistics:
        return spatial.group_norm(x, x.shape[1], weight, bias, eps)
    return spatial.batch_norm(x, mean, variance, weight, bias, eps)


def _huber(x: Operand, target: Operand, kind: int, delta: float, scale: float = 1) -> Value:
    """A parabola up to `delta` and a line beyond, summed, so that no comparison is needed."""
    error = lowering.subtract(x, target)
    parabola = lowering.scaled(elementwise("square", clamp(error, -delta, delta)), scale / 2)
    beyond = elementwise("abs", entrywise.shrink(error, delta, delta))
    return _total(lowering.add(parabola, lowering.scaled(beyond, scale * delta)), kind)


def _smooth_l1(x: Operand, target: Operand, kind: int, beta: float) -> Value:
    if beta == 0:
        return _total(elementwise("abs", lowering.subtract(x, target)), kind)
    return _huber(x, target, kind, beta, 1 / beta)


def _total(losses: Value, kind: int) -> Value:
    """torch numbers a loss's reductions: none, mean and sum."""
    return reduction((lowering.mean_over, lowering.sum_over)[kind - 1], losses) if kind else losses


def _ranked(x: Value, axis: int, first: int, count: int, descending: bool) -> Value:
    return reductions.part(reductions.sorted_along(x, axis, descending), axis, first, count)


def _sort(x: Value, *settings: Any) -> Sequence[Value]:
    *_, axis, descending = settings  # `stable` comes first, and moves only the indices.
    return (reductions.sorted_along(x, axis, descending),)


def _kth_value(x: Value, k: int, axis: int, keep: bool) -> Sequence[Value]:
    return (lowering.sum_over(_ranked(x, axis, k - 1, 1, False), [axis], keep),)


def _median(x: Value, axis: int | None = None, keep: bool = False) -> Any:
    """The lower of the two middle entries."""
    if axis is None:
        return _median(lowering.reshape(x, (-1,)), 0)[0]
    return _kth_value(x, (x.shape[axis] + 1) // 2, axis, keep)


# These take an activation as their first argument, and only there.
FIRST_ONLY: dict[str, Callable[..., Any]] = {
    "sum": partial(reduction, lowering.sum_over),
    "mean": partial(reduction, lowering.mean_over),
    "prod": partial(reduction, reductions.product_over),
    "amax": partial(reduction, nonlinear.max_over),
    "amin": partial(reduction, nonlinear.min_over),
    "logsumexp": partial(reduction, reductions.log_sum_exp),
    **dict.fromkeys(("log_softmax", "_log_softmax"), reductions.log_softmax),
    "var": _variance,
    "std": _deviation,
    "var_mean": partial(_with_mean, _variance),
    "std_mean": partial(_with_mean, _deviation),
    "linalg_vector_norm": _norm,
    "instance_norm": _instance_norm,
    "cumsum": reductions.running_sum,
    "cumprod": partial(reductions.running, lowering.multiply),
    "logcumsumexp": reductions.running_log_sum_exp,
    "cummax": lambda x, axis: (reductions.running(nonlinear.maximum, x, axis),),
    "cummin": lambda x, axis: (reductions.running(nonlinear.minimum, x, axis),),
    "sort": _sort,
    "topk": lambda x, k, axis, largest, _: (_ranked(x, axis, 0, k, largest),),
    "kthvalue": _kth_value,
    "median": _median,
}
ANY_OPERAND: dict[str, Callable[..., Any]] = {
    "max": partial(_extreme, nonlinear.maximum, nonlinear.max_over),
    "min": partial(_extreme, nonlinear.minimum, nonlinear.min_over),
    "logaddexp": reductions.log_add_exp,
    "dist": lambda a, b, order: _norm(lowering.subtract(a, b), order),
    "cdist": _distances,
    "cosine_similarity": _cosine_similarity,
    "huber_loss": _huber,
    "smooth_l1_loss": _smooth_l1,
}
