"""The aten operations that only move entries. Each takes its fx node, then the op's arguments."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, fx

from fastdual.graph.constants import Constant, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Operand, Value, lowering
from fastdual.importers.torch import folding
from fastdual.importers.torch.folding import leaves, substitute

RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")


def _reshape(node: fx.Node, x: Value, *args: Any) -> Value:
    if leaves(args, torch.dtype):
        raise UnsupportedError("it reinterprets bits")
    target: Any = node.target  # After indexing by a mask, export does not know the shape.
    return lowering.reshape(x, target(torch.empty(x.shape, device="cpu"), *args).shape)


def _like(node: fx.Node, x: Value, *args: Any, **kwargs: Any) -> Any:
    """An op that reads only the shape of `x`."""
    if leaves(args, Value):
        return lowering.expand(args[0], x.shape)  # `fill` with an activation
    return folding.fold(
        node, (literal(torch.zeros(x.shape, device="cpu")), *args), kwargs, continuous=True
    )


def _move(node: fx.Node, *args: Any, **kwargs: Any) -> Any:
    """An op that only copies entries. Running it on their positions shows where they go."""
    target: Any = node.target
    operands = [*leaves((args, kwargs), Value), *leaves((args, kwargs), Constant)]
    indices = [c for c in operands if isinstance(c, Constant) and not c.example.is_floating_point()]
    sources = [x for x in operands if x not in indices]
    keys = [id(x) for x in (*sources, *indices)]

    def move(*tensors: Tensor) -> Any:
        filled = substitute((args, kwargs), Value | Constant, lambda x: tensors[keys.index(id(x))])
        return target(*filled[0], **filled[1])

    if len(operands) > 1:
        return lowering.select(move, sources, indices)

    def result(traced: Tensor, pick: Callable[[Any], Tensor]) -> Operand:
        if traced.numel() == 0:  # a node cannot be empty, and `cat` drops this constant
            return literal(torch.zeros(traced.shape, device="cpu"))
        sources[0].builder.begin_again()
        return lowering.rearrange(sources[0], lambda z: pick(move(z)))

    if isinstance(node.meta["val"], Tensor):
        return result(node.meta["val"], lambda moved: moved)
    return [result(part, itemgetter(index)) for index, part in enumerate(node.meta["val"])]


def each(names: str, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), function)


MOVES: dict[str, Callable[..., Any]] = {
    **each(" ".join(RESHAPES), _reshape),
    "sym_size": lambda node, x, axis: x.shape[axis],
    **each("zeros_like ones_like full_like empty_like zero fill", _like),
    **each("new_zeros new_ones new_full new_empty", _like),
    **each("slice select split split_with_sizes unbind diagonal unfold im2col as_strided", _move),
    **each(
        "index index_select gather take_along_dim tril triu masked_scatter masked_select", _move
    ),
    **each("flip fliplr roll rot90 expand repeat tile repeat_interleave", _move),
    **each("slice_scatter select_scatter diagonal_scatter hstack vstack dstack", _move),
    **each("pixel_shuffle pixel_unshuffle channel_shuffle", _move),
    **{f"upsample_nearest{n}d": _move for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": _move for n in (1, 2, 3)},
}
