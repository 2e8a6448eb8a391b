"""Products, norms, log-sum-exp, running totals and sorting, in terms of the graph's ops.

They follow the conventions of `lowering`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import entrywise, lowering, masks, nonlinear
from fastdual.importers.lower.builder import Value
from fastdual.importers.lower.lowering import Operand, X, elementwise, reshape

Join = Callable[[Value, Value], Value]  # associative and commutative

# Up to this length a running sum is one product with a triangular matrix.
LONGEST_TRIANGLE = 512
# Up to this length a log-sum-exp is a tree of softpluses. Each of those takes a backward row.
LONGEST_TREE = 1024


def part(x: X, axis: int, start: int, length: int) -> X:
    return lowering.rearrange(x, lambda z: z.narrow(axis, start, length))


def _in_rows(x: X, axes: Sequence[int], keepdim: bool) -> tuple[X, list[int]]:
    """x with a row for each result of a reduction, and the shape of those results."""
    axes = sorted({axis % len(x.shape) for axis in axes}) if x.shape else []
    others: list[int] = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdim or i in others]
    return reshape(lowering.permute(x, [*others, *axes]), (1, math.prod(shape), -1)), shape


def in_pairs(join: Join, x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    """Reduce by a balanced tree, so that n entries pass through only log₂ n relaxations."""
    y, shape = _in_rows(x, axes, keepdim)
    while (length := y.shape[-1]) > 1:
        half = length // 2
        joined = join(part(y, -1, 0, half), part(y, -1, half, half))
        y = lowering.concat([part(y, -1, length - 1, 1), joined], -1) if length % 2 else joined
    return reshape(y, shape)


def running(join: Join, x: Value, axis: int) -> Value:
    """Each entry joined with all before it, in log₂ n steps (Hillis and Steele, 1986)."""
    length, step = x.shape[axis] if x.shape else 1, 1
    while step < length:
        joined = join(part(x, axis, 0, length - step), part(x, axis, step, length - step))
        x = lowering.concat([part(x, axis, 0, step), joined], axis)
        step *= 2
    return x


def running_sum(x: Value, axis: int) -> Value:
    if not x.shape or x.shape[axis] > LONGEST_TRIANGLE:
        return running(lowering.add, x, axis)
    ones = torch.ones(x.shape[axis], x.shape[axis], dtype=torch.float64, device="cpu")
    y = lowering.linear(lowering.transpose(x, axis), literal(ones.tril()))
    return lowering.transpose(y, axis)


def sorted_along(x: Value, axis: int, descending: bool) -> Value:
    """By the merge exchange network (Batcher, 1968). Each exchange is one ReLU of a difference."""
    y = lowering.transpose(x, axis)
    length = y.shape[-1]
    for firsts, distance in _exchanges(length):
        seconds = [i + distance for i in firsts]
        others = sorted({*range(length)} - {*firsts, *seconds})
        a, b = _at(y, firsts), _at(y, seconds)
        excess = lowering.relu(lowering.subtract(a, b))
        parts = [lowering.subtract(a, excess), lowering.add(b, excess)]
        joined = lowering.concat([*parts, _at(y, others)] if others else parts, -1)
        y = _at(joined, np.argsort(firsts + seconds + others).tolist())
    return lowering.transpose(_at(y, [*range(length)][:: -1 if descending else 1]), axis)


def _at(x: Value, places: list[int]) -> Value:
    return lowering.rearrange(x, lambda z: z[..., places])


def _exchanges(length: int) -> Iterator[tuple[list[int], int]]:
    """Each round's first places, and how far their partners are: Knuth's algorithm 5.2.2M."""
    powers = [2**i for i in reversed(range((length - 1).bit_length()))]
    for p in powers:
        for distance, bit in [(p, 0), *((q - p, p) for q in powers if q > p)]:
            if firsts := [i for i in range(length - distance) if i & p == bit]:
                yield firsts, distance


def log_add_exp(a: Operand, b: Operand) -> Value:
    fills = masks.fill_of(a), masks.fill_of(b)
    if not any(fills):
        return _log_add_exp(a, b)
    return _log_add_exp(a, b, derive(torch.gt, *(fill or literal(0.0) for fill in fills)))


def running_log_sum_exp(x: Value, axis: int) -> Value:
    fill = masks.fill_of(x)
    if fill is None:
        return running(_log_add_exp, x, axis)

    def join(a: Value, b: Value) -> Value:
        """Each entry of b stands for the `step` entries that end at it."""
        step = x.shape[axis] - a.shape[axis]
        largest = derive(lambda s: s.transpose(axis, -1), fill)
        largest = derive(lambda s: F.pad(s, (step - 1, 0), value=-math.inf), largest)
        largest = derive(lambda s: s.unfold(-1, step, 1).amax(-1), largest)
        swap = derive(lambda s: (s[..., :-step] > s[..., step:]).transpose(axis, -1), largest)
        return _log_add_exp(a, b, swap)

    return running(join, x, axis)


def _log_add_exp(a: Operand, b: Operand, swap: Constant | None = None) -> Value:
    """b + softplus(a − b). Nothing overflows, and the box of a − b knows how both move together.

    A b such as −10⁹ would round a away, so the two change places where `swap` says.
    """
    if swap is not None:
        a, b = lowering.where(swap, b, a), lowering.where(swap, a, b)
    return lowering.add(b, entrywise.softplus(lowering.subtract(a, b)))


product_over = partial(in_pairs, lowering.multiply)


def log_sum_exp(x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    return _log_sum_exp(*masks.with_fills(x, [*axes]), axes, keepdim)


def _log_sum_exp(z: Value, shift: Constant | None, axes: Sequence[int], keepdim: bool) -> Value:
    """Under a mask each row is sorted by its shift, so that b is the less masked of a pair."""
    shift = shift and _in_rows(shift, axes, keepdim)[0]
    y, shape = _in_rows(z, axes, keepdim)
    if y.shape[-1] > LONGEST_TREE:
        keep = shift and derive(lambda s: s[0] > masks.HIDDEN, shift)
        return reshape(y.builder.add("log_sum_exp", [y], y.shape[:-1], {"keep": keep}), shape)
    if shift is None:
        return reshape(in_pairs(_log_add_exp, y, [-1], keepdim=False), shape)
    order = derive(lambda s: s.argsort(dim=-1, stable=True), shift)
    y = lowering.select(lambda rows, order: rows.gather(-1, order), [y], [order])
    counts = derive(lambda s, order: (s.gather(-1, order) > masks.HIDDEN).to(s.dtype), shift, order)
    while (length := y.shape[-1]) > 1:
        half = length // 2
        a, b = part(y, -1, 0, half), part(y, -1, half, half)
        excess = entrywise.softplus(lowering.subtract(a, b))
        joined = lowering.add(b, lowering.scale_shift(excess, part(counts, -1, 0, half)))
        y = lowering.concat([joined, part(y, -1, length - 1, 1)], -1) if length % 2 else joined
        counts = part(counts, -1, half, length - half)
    return reshape(y, shape)


def log_softmax(x: Value, axis: int) -> Value:
    """In a difference of two outputs the nonlinear part cancels exactly."""
    z, shift = masks.with_fills(x, [axis])
    y = lowering.subtract(z, _log_sum_exp(z, shift, [axis], True))
    return y if shift is None else masks.hidden_again(y, shift)


def norm(x: Value, order: float, total: Callable[[Value], Value]) -> Value:
    """(Σ|x|^order)^(1/order), where `total` takes the sums."""
    if order == 0 or not math.isfinite(order):
        raise UnsupportedError(f"a norm of order {order}")
    sizes = x if order % 2 == 0 else elementwise("abs", x)
    powers = entrywise.power(sizes, literal(float(order)))
    return entrywise.power(total(powers), literal(1 / order))


def norm_over(order: float, x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    if math.isinf(order):
        over = nonlinear.max_over if order > 0 else nonlinear.min_over
        return over(elementwise("abs", x), axes, keepdim)
    return norm(x, order, partial(lowering.sum_over, axes=axes, keepdim=keepdim))
