"""torch defines many ops by simpler ones, so those need no lowering of their own."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from fastdual.graph.errors import UnsupportedError
from fastdual.importers.torch.folding import leaves, substitute


@cache
def table() -> Any:
    return torch.export.default_decompositions()


def decomposition(node: fx.Node) -> fx.Graph:
    """The steps that torch writes for `node`. They have an input for each tensor that it takes."""
    arguments = node.args, node.kwargs

    def call(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        args, kwargs = substitute(arguments, fx.Node, lambda _: next(remaining))
        result = table()[node.target](*args, **kwargs)
        return result if isinstance(result, Tensor) else tuple(result)

    examples = [source.meta["val"] for source in leaves(arguments, fx.Node)]
    try:
        steps = make_fx(torch.func.functionalize(call), tracing_mode="fake")(*examples)
    except Exception as error:  # It has none for this op, or for these arguments.
        raise UnsupportedError from error
    steps.graph.eliminate_dead_code()
    return steps.graph
