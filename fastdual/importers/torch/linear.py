"""torch's conventions for resampling and scatters. Each lowering takes its fx node first."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fastdual.graph.constants import Constant, derive
from fastdual.graph.errors import UnsupportedError
from fastdual.graph.tensors import in_blocks, one_hot
from fastdual.importers.lower import Operand, Value, lowering, sampling, sparse
from fastdual.importers.torch.folding import dtypes, leaves, named_arguments
from fastdual.importers.torch.nonlinear import Number, operand
from fastdual.importers.torch.spatial import window_of

_REDUCTIONS = {"add": "sum", "multiply": "prod"}  # the names that `scatter` has for them


def _constant(indices: Any) -> Any:
    if leaves(indices, Value):
        raise UnsupportedError("its indices or its grid depend on the input")
    return indices


def _interpolate(node: fx.Node, x: Value, *args: Any, **kwargs: Any) -> Value:
    """Each axis has a matrix of its own, which the op gives when it runs on unit vectors.

    It runs in the module's dtype, in which torch places the pixels.
    """
    target: Any = node.target
    _, *settings = named_arguments(node, (x, *args), kwargs).values()
    sizes, align_corners, *scales = settings
    lengths, (dtype,) = node.meta["val"].shape[2:], dtypes(node)
    is_listed = target._overloadname == "vec"
    factors = (scales[0] or [None] * len(lengths)) if is_listed else scales
    ones = [1] * (len(lengths) - 1)

    def resampled(length: int, factor: float | None, units: Tensor) -> Tensor:
        size, given = sizes and [*ones, length], [*map(float, ones), factor]
        rest = [factor and given] if is_listed else given
        return target(units.reshape(len(units), 1, *ones, -1), size, align_corners, *rest)

    for axis, (length, factor) in enumerate(zip(lengths, factors, strict=True), 2):
        function = partial(resampled, length, factor)
        x = sparse.along(x, axis, length, partial(_probed, function, x.shape[axis], length, dtype))
    return x


def _probed(
    function: Callable[[Tensor], Tensor], width: int, length: int, dtype: torch.dtype
) -> sparse.Entries:
    parts = []
    for columns in in_blocks(torch.arange(width), max(width, length)):
        block = function(one_hot(columns, width, torch.zeros((), dtype=dtype))).flatten(1)
        which, rows = block.nonzero(as_tuple=True)
        parts.append((rows, columns[which], block[which, rows].double()))
    rows, columns, weights = map(torch.cat, zip(*parts, strict=True))
    return rows, columns, weights


def _grid_sample(node: fx.Node, x: Value, grid: Any, mode: int, padding: int, aligned: bool) -> Any:
    names = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return sampling.grid_sample(x, _constant(grid), *names, aligned, dtypes(node)[0], False)


def _fold(_: fx.Node, x: Value, lengths: Sequence[int], kernel: Sequence[int], *rest: Any) -> Value:
    dilation, padding, stride = rest
    return sparse.fold(x, lengths, window_of(kernel, stride, padding, dilation))


def _scatter(
    _: fx.Node,
    x: Operand,
    axis: int,
    index: Constant,
    source: Number,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    places = sparse.places_in(x.shape, lambda z, i: z.gather(axis, i), _constant(index))
    updates = operand(source)
    if updates.shape:  # Only as much of it counts as the index covers.
        updates = lowering.rearrange(updates, lambda z: z[tuple(map(slice, index.shape))])
    return sparse.scatter(x, places, updates, _REDUCTIONS.get(reduce or "", reduce), include_self)


def _index_reduce(
    _: fx.Node, x: Operand, axis: int, index: Constant, source: Operand, *rest: Any, **named: Any
) -> Value:
    places = sparse.places_in(x.shape, lambda z, i: z.index_select(axis, i), _constant(index))
    return sparse.scatter(x, places, source, *rest, **named)


def _index_put(
    _: fx.Node, x: Operand, indices: Any, updates: Operand, accumulate: bool = False
) -> Value:
    given = [index for index in _constant(indices) if index is not None]

    def pick(z: Tensor, *tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        return z[tuple(slice(None) if index is None else next(remaining) for index in indices)]

    if math.prod(updates.shape) == 1 and not accumulate:  # A mask may then change its count.
        hit = derive(lambda p: _marked(p, x.shape), sparse.places_in(x.shape, pick, *given))
        return lowering.where(hit, lowering.reshape(updates, ()), x)
    places = sparse.places_in(x.shape, pick, *given)
    updates = lowering.reshape(updates, updates.shape[-len(places.shape) :])
    return sparse.scatter(x, places, updates, "sum" if accumulate else None)


def _marked(places: Tensor, shape: Sequence[int]) -> Tensor:
    return places.flatten().bincount(minlength=math.prod(shape)).reshape(shape) > 0


LOWERINGS: dict[str, Callable[..., Any]] = {
    **{f"upsample_{mode}": _interpolate for mode in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": _interpolate,
    **{f"_upsample_{mode}2d_aa": _interpolate for mode in ("bilinear", "bicubic", "lanczos")},
    **dict.fromkeys(("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"), _grid_sample),
    "col2im": _fold,
    **dict.fromkeys(("scatter", "scatter_reduce"), _scatter),
    "scatter_add": partial(_scatter, reduce="sum"),
    "index_reduce": _index_reduce,
    "index_put": _index_put,
}
