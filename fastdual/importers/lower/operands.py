"""The operations of `lowering` that importers also need on constants alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastdual.graph.constants import Constant, derive, literal
from fastdual.importers.lower import lowering
from fastdual.importers.lower.builder import Value
from fastdual.importers.lower.lowering import Operand


def reshape(x: Operand, shape: Sequence[int]) -> Operand:
    if isinstance(x, Value):
        return lowering.reshape(x, shape)
    return derive(lambda w: w.reshape(shape), x)


def permute(x: Operand, order: Sequence[int]) -> Operand:
    if isinstance(x, Value):
        return lowering.permute(x, order)
    return derive(lambda w: w.permute(order), x)


def rearrange(x: Operand, move: Callable[[Tensor], Tensor]) -> Operand:
    return lowering.rearrange(x, move) if isinstance(x, Value) else derive(move, x)


def scale(x: Operand, factor: float | Constant) -> Operand:
    if factor == 1:
        return x
    number = factor if isinstance(factor, Constant) else literal(float(factor))
    return lowering.multiply(x, number) if isinstance(x, Value) else derive(torch.mul, x, number)


def matmul(a: Operand, b: Operand) -> Operand:
    if isinstance(a, Constant) and isinstance(b, Constant):
        return derive(torch.matmul, a, b)
    return lowering.matmul(a, b)
