"""Turns an exported operation on constants alone into a constant that follows its operands.

Each has a second recipe in the module's own dtypes, where 10 × 0.7 is 7 in float32 and not
6.9999999. Only an op that is known to be continuous runs in the dtype of a call instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.torch.state import PRECISIONS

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


def named_arguments(node: fx.Node, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call by their names in aten, with the defaults."""
    target: Any = node.target
    defaults = {entry.name: entry.default_value for entry in target._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def leaves(arguments: Any, kind: Any) -> list[Any]:
    """The instances of `kind` among nested arguments, in order."""
    found: list[Any] = []
    fx.node.map_aggregate(arguments, lambda a: found.append(a) if isinstance(a, kind) else None)
    return found


def substitute(arguments: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    return fx.node.map_aggregate(arguments, lambda a: change(a) if isinstance(a, kind) else a)


def fold(
    node: fx.Node, args: Any, kwargs: Any, continuous: bool
) -> Constant | tuple[Constant, ...]:
    for dtype in dtypes(node):
        stray = dtype.is_complex and not op_name(node.target).startswith("fft_")
        if stray or (dtype.is_floating_point and dtype not in PRECISIONS):
            raise UnsupportedError(f"a constant in {dtype}")
    target: Any = node.target
    traced = node.meta.get("val")
    if op_name(target) in UNINITIALISED:
        return literal(torch.zeros(node.meta["val"].shape, dtype=dtypes(node)[0], device="cpu"))
    operands = leaves((args, kwargs), Constant)
    if not operands:
        args, kwargs = substitute((args, kwargs), torch.device, lambda _: torch.device("cpu"))
        return literal(target(*args, **kwargs))
    # For each operand its dtype in the module, or None for a Python number.
    sources = leaves((node.args, node.kwargs), fx.Node)
    own_dtypes = [next(iter(dtypes(source)), None) for source in sources]

    def call(values: Sequence[Any], device: torch.device, floating: torch.dtype | None) -> Any:
        if op_name(target) in NUMBERS:
            return values[0].detach().reshape(())
        # The export recorded its own dtype and device; each call of the graph brings others.
        remaining = iter(values)
        filled = substitute((args, kwargs), Constant, lambda _: next(remaining))
        filled = substitute(filled, torch.device, lambda _: device)
        if floating:
            filled = substitute(
                filled, torch.dtype, lambda d: floating if d.is_floating_point else d
            )
        return target(*filled[0], **filled[1])

    def in_call(index: int | None, *tensors: Tensor) -> Tensor:
        floating = next((t.dtype for t in tensors if t.is_floating_point()), torch.float64)
        result = call(tensors, tensors[0].device, floating)
        return result if index is None else result[index]

    def in_module(index: int | None, *tensors: Tensor) -> Tensor:
        pairs = zip(tensors, own_dtypes, strict=True)
        result = call([t.to(d) if d else t.item() for t, d in pairs], tensors[0].device, None)
        result = result if index is None else result[index]
        if isinstance(result, Tensor):
            return result
        dtype = torch.float64 if isinstance(result, float) else None
        return torch.tensor(result, dtype=dtype, device=tensors[0].device)

    def part(index: int | None) -> Constant:
        function, arguments = partial(in_module, index), tuple(map(_as_run, operands))
        with torch.device("cpu"):
            example = function(*(argument.example.cpu() for argument in arguments))
        as_run = Constant(example, function=function, arguments=arguments, own_dtype=True)
        if continuous and (example.is_floating_point() or example.is_complex()):
            return replace(derive(partial(in_call, index), *operands), as_run=as_run)
        return replace(derive(lambda value: value, as_run), as_run=as_run)

    if isinstance(traced, tuple | list):
        return tuple(map(part, range(len(traced))))
    return part(None)


def _as_run(constant: Constant) -> Constant:
    """The recipe in the module's dtypes. One that no fold made is a stored tensor, or a copy."""
    if constant.as_run is not None:
        return constant.as_run
    return replace(constant, arguments=tuple(map(_as_run, constant.arguments)), own_dtype=True)
