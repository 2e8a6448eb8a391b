"""The operations of `lowering` that importers also need on constants alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastdual.graph.constants import Constant, derive, literal
from fastdual.importers.lower import lowering
from fastdual.importers.lower.builder import Value
from fastdual.importers.lower.lowering import Operand


def reshape_operand(x: Operand, shape: Sequence[int]) -> Operand:
    if isinstance(x, Value):
        return lowering.reshape(x, shape)
    return derive(lambda w: w.reshape(shape), x)


def permute_operand(x: Operand, order: Sequence[int]) -> Operand:
    if isinstance(x, Value):
        return lowering.permute(x, order)
    return derive(lambda w: w.permute(order), x)


def rearrange_operand(x: Operand, move: Callable[[Tensor], Tensor]) -> Operand:
    return lowering.rearrange(x, move) if isinstance(x, Value) else derive(move, x)


def scale_operand(x: Operand, factor: float | Constant) -> Operand:
    if factor == 1:
        return x
    scale = factor if isinstance(factor, Constant) else literal(float(factor))
    return lowering.multiply(x, scale) if isinstance(x, Value) else derive(torch.mul, x, scale)


def matmul_operands(a: Operand, b: Operand) -> Operand:
    if isinstance(a, Constant) and isinstance(b, Constant):
        return derive(torch.matmul, a, b)
    return lowering.matmul(a, b)
