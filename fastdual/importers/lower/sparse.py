"""Linear maps that are given by the entries of a matrix, and scatters.

They follow the conventions of `lowering`. Indices are read again on each call, as weights are.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.graph.tensors import Shape
from fastdual.importers.lower import lowering, nonlinear, reductions
from fastdual.importers.lower.builder import Value
from fastdual.importers.lower.lowering import Operand, reshape
from fastdual.importers.lower.spatial import Window

# Rows, columns and weights, which broadcast against each other. Weights in one place add up.
Entries = tuple[Tensor, Tensor, Tensor]


def along(
    x: Value, axis: int, length: int, entries: Callable[..., Entries], *arguments: Constant
) -> Value:
    """Multiply one axis by the matrix that has `length` rows and `entries(*arguments)`."""
    axis %= len(x.shape)
    width = x.shape[axis]

    def merged(*tensors: Tensor) -> Entries:
        rows, columns, weights = map(torch.flatten, torch.broadcast_tensors(*entries(*tensors)))
        counts = weights != 0
        counts[0] = True  # A layer needs at least one weight.
        places, place_of = (rows * width + columns)[counts].unique(return_inverse=True)
        total = weights.new_zeros(len(places)).index_add(0, place_of, weights[counts])
        return places // width, places % width, total

    if all(argument.is_fixed for argument in arguments):
        examples = (derive(torch.clone, argument).example for argument in arguments)
        with torch.device("cpu"):
            parts = [*map(literal, merged(*examples))]
    else:
        parts = [derive(lambda *t, i=i: merged(*t)[i], *arguments) for i in range(3)]
    weights = dict(zip(("row", "column", "weight"), parts, strict=True))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    sizes = {"outer": math.prod(before), "inner": math.prod(after)}
    return x.builder.add("sparse", [x], (*before, length, *after), weights, **sizes)


def weighted_taps(taps: Tensor, weights: Tensor) -> Entries:
    """Output i sums `weights[i]` times the inputs at `taps[i]`."""
    return torch.arange(len(taps), device=taps.device)[:, None], taps, weights


def fold(x: Value, lengths: Sequence[int], window: Window) -> Value:
    """Add overlapping patches up to an image. x is (..., channels × kernel, patches)."""
    places = []
    for length, size, step, (before, after), gap in zip(lengths, *window, strict=True):
        starts = torch.arange(-before, length + after - gap * (size - 1), step, device="cpu")
        places.append(gap * torch.arange(size, device="cpu")[:, None] + starts)
    rank = len(places)
    y = reshape(x, (-1, *window.kernel, *(each.shape[1] for each in places)))
    y = lowering.permute(y, [0, *(i + half for i in range(1, rank + 1) for half in (0, rank))])
    y = reshape(y, (*x.shape[:-2], -1, *(each.numel() for each in places)))
    for axis, (length, each) in enumerate(zip(lengths, places, strict=True), -rank):
        rows = each.flatten()
        inside = ((rows >= 0) & (rows < length)).double()
        entries = rows.clamp(0, length - 1), torch.arange(len(rows), device="cpu"), inside
        y = along(y, axis, length, lambda entries=entries: entries)
    return y


def places_in(shape: Shape, pick: Callable[..., Tensor], *indices: Constant) -> Constant:
    """The flat places that `pick(tensor, *indices)` reads from a tensor of this shape."""

    def picked(*indices: Tensor) -> Tensor:
        places = torch.arange(math.prod(shape), device=indices[0].device)
        return pick(places.reshape(shape), *indices)

    return derive(picked, *indices)


def scatter(
    x: Operand, places: Constant, updates: Operand, reduction: str | None, include_self: bool = True
) -> Value:
    """x, with each of the `updates` joined to the entry at its flat place.

    `reduction` is one of torch's: sum, mean, prod, amax or amin. With None the last update wins.
    """
    size, shape = math.prod(x.shape), x.shape
    x = reshape(lowering.floating(x), (1, size))
    updates = reshape(lowering.expand(lowering.floating(updates), places.shape), (1, -1))
    places = derive(torch.flatten, places)
    counts = derive(lambda p: p.bincount(minlength=size), places)
    if reduction is None:
        return reshape(lowering.select(_overwritten, [x, updates], [places]), shape)
    untouched = derive(lambda n: n == 0, counts)
    if reduction in ("sum", "mean"):
        kept = x if include_self else _times(x, untouched)
        y = lowering.add(kept, _summed(updates, places, size))
        if reduction == "mean":
            y = lowering.divide(y, derive(lambda n: (n + include_self).clamp(min=1), counts))
        return reshape(y, shape)
    if isinstance(updates, Constant):
        joined: Operand = derive(
            lambda u, p: u.new_ones(size).scatter_reduce(0, p, u[0], reduction, include_self=False),
            updates,
            places,
        )
    else:
        joined = _reduced(updates, places, counts, reduction)
    if include_self:
        joined = _JOINS[reduction](x, joined)
    return reshape(lowering.where(untouched, x, joined), shape)


_JOINS = {"prod": lowering.multiply, "amax": nonlinear.maximum, "amin": nonlinear.minimum}


def _times(x: Operand, factor: Constant) -> Operand:
    return lowering.scaled(x, lowering.floating(factor))


def _overwritten(x: Tensor, updates: Tensor, places: Tensor) -> Tensor:
    """Both hold positions, and those of later updates are greater."""
    return x.scatter_reduce(1, places[None], updates, "amax")


def _summed(updates: Operand, places: Constant, size: int) -> Operand:
    if isinstance(updates, Constant):
        return derive(lambda u, p: u.new_zeros(size).index_add(0, p, u[0]), updates, places)

    def entries(rows: Tensor, one: Tensor) -> Entries:
        return rows, torch.arange(len(rows), device=rows.device), one

    return along(updates, 1, size, entries, places, literal(1.0))


def _reduced(updates: Value, places: Constant, counts: Constant, reduction: str) -> Value:
    """Each place gets a row of its updates. A short row repeats its last, or ends in ones."""
    width = int(counts.example.max())

    def rows(updates: Tensor, places: Tensor, counts: Tensor) -> Tensor:
        if counts.max() > width:
            raise UnsupportedError(
                f"a scatter now sends more than {width} entries to one place; trace a copy of "
                "the model"
            )
        ranks = torch.arange(width, device=places.device).minimum(counts[:, None] - 1)
        starts = counts.cumsum(0) - counts
        return updates[:, places.argsort(stable=True)[starts[:, None] + ranks]]

    table = lowering.select(rows, [updates], [places, counts])
    if reduction != "prod":
        over = nonlinear.max_over if reduction == "amax" else nonlinear.min_over
        return over(table, [-1], keepdim=False)
    counted = derive(lambda n: torch.arange(width, device=n.device) < n[:, None], counts)
    return reductions.product_over(lowering.where(counted, table, literal(1.0)), [-1], False)
