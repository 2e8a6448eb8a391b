"""Turns an exported operation on constants alone into a constant that follows its operands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fastdual.constants import Constant, derive, literal
from fastdual.errors import UnsupportedError
from fastdual.importers.module_state import PRECISIONS

# Uninitialised memory may hold NaN, which would survive a product with zero.
UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
NUMBERS = ("item", "_local_scalar_dense")  # Python numbers stay tensors, so that edits are seen


def op_name(target: Any) -> str:
    """`add` for aten.add.Tensor. A view's `_copy` twin goes by the view's name."""
    name = str(getattr(target, "__name__", target)).split(".")[0]
    return name if name in ("_to_copy", "index_copy") else name.removesuffix("_copy")


def dtypes(node: fx.Node) -> list[torch.dtype]:
    traced = node.meta.get("val")
    results = traced if isinstance(traced, tuple | list) else [traced]
    return [result.dtype for result in results if isinstance(result, Tensor)]


def leaves(arguments: Any, kind: Any) -> list[Any]:
    """The instances of `kind` among nested arguments, in order."""
    found: list[Any] = []
    fx.node.map_aggregate(arguments, lambda a: found.append(a) if isinstance(a, kind) else None)
    return found


def substitute(arguments: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    return fx.node.map_aggregate(arguments, lambda a: replace(a) if isinstance(a, kind) else a)


def fold(node: fx.Node, args: Any, kwargs: Any) -> Constant | tuple[Constant, ...]:
    for dtype in dtypes(node):
        stray = dtype.is_complex and not op_name(node.target).startswith("fft_")
        if stray or (dtype.is_floating_point and dtype not in PRECISIONS):
            raise UnsupportedError(f"a constant in {dtype}")
    target: Any = node.target
    traced = node.meta.get("val")
    if op_name(target) in UNINITIALISED:
        return literal(torch.zeros(node.meta["val"].shape, dtype=dtypes(node)[0], device="cpu"))
    if op_name(target) in NUMBERS:
        return derive(lambda tensor: tensor.detach().reshape(()), args[0])
    operands = leaves((args, kwargs), Constant)
    if not operands:
        args, kwargs = substitute((args, kwargs), torch.device, lambda _: torch.device("cpu"))
        return literal(target(*args, **kwargs))

    def call(*tensors: Tensor) -> Any:
        # The export recorded its own dtype and device; each call of the graph brings others.
        floating = next((t.dtype for t in tensors if t.is_floating_point()), torch.float64)
        remaining = iter(tensors)
        filled = substitute((args, kwargs), Constant, lambda _: next(remaining))
        filled = substitute(filled, torch.device, lambda _: tensors[0].device)
        filled = substitute(filled, torch.dtype, lambda d: floating if d.is_floating_point else d)
        return target(*filled[0], **filled[1])

    def part(index: int) -> Constant:
        return derive(lambda *tensors: call(*tensors)[index], *operands)

    if isinstance(traced, tuple | list):
        return tuple(part(index) for index in range(len(traced)))
    return derive(call, *operands)
