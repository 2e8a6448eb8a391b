"""Tensors that do not depend on a network's input: parameters, literals, and functions of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

Lookup = Callable[[str], Tensor]


@dataclass(frozen=True, eq=False)
class Constant:
    """A recipe, evaluated afresh on every call, so that edits are seen and gradients flow.

    `example` is its value when the graph was built. Importers read shapes and indices from it.
    `as_run` is the same recipe in the dtypes that the model computes it in, from which indices and
    masks are made. Its steps have `own_dtype`, so the dtype of a call does not reach them.
    """

    example: Tensor
    parameter: str | None = None
    function: Callable[..., Tensor] | None = None
    arguments: tuple[Constant, ...] = ()
    as_run: Constant | None = None
    own_dtype: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.example.shape)

    @cached_property
    def is_fixed(self) -> bool:
        """Whether it is made of literals alone. Only such a one may decide the shape of a graph."""
        if self.arguments:
            return all(argument.is_fixed for argument in self.arguments)
        return self.parameter is None and self.function is None

    def is_always(self, value: float) -> bool:
        return bool((self.example == value).all()) and self.is_fixed


def literal(value: Tensor | float) -> Constant:
    """A fixed value. Python numbers keep all their digits until a call picks the dtype."""
    if isinstance(value, Tensor):
        return Constant(value.detach())
    return Constant(torch.tensor(value, dtype=torch.float64, device="cpu"))


def parameter(name: str, value: Tensor) -> Constant:
    """A tensor of the module, looked up by its dotted name on each call."""
    return Constant(value.detach(), parameter=name)


def derive(function: Callable[..., Tensor], *arguments: Constant) -> Constant:
    """`function` of other constants. It runs in the dtype and on the device of each call."""
    examples = [_cast(a.example, torch.float64, torch.device("cpu")) for a in arguments]
    with torch.device("cpu"):
        return Constant(function(*examples), function=function, arguments=arguments)


def view_of(move: Callable[[Tensor], Tensor], constant: Constant) -> Constant:
    """`derive` for a move that computes nothing, so that its example needs no float64 copy."""
    return Constant(move(constant.example.cpu()), function=move, arguments=(constant,))


@dataclass
class Evaluator:
    """Evaluates constants for one call, each of them once."""

    lookup: Lookup
    dtype: torch.dtype
    device: torch.device
    _values: dict[Constant, Tensor] = field(default_factory=dict)

    def __call__(self, constant: Constant) -> Tensor:
        if constant not in self._values:
            if constant.function is not None:
                value = constant.function(*map(self, constant.arguments))
            elif constant.parameter is not None:
                value = self.lookup(constant.parameter)
            else:
                value = constant.example
            dtype = value.dtype if constant.own_dtype else self.dtype
            self._values[constant] = _cast(value, dtype, self.device)
        return self._values[constant]


class RoundedOnce:
    """Evaluates constants in float64, and rounds each result to another evaluator's dtype."""

    def __init__(self, narrow: Evaluator) -> None:
        self.narrow = narrow
        self.wide = Evaluator(narrow.lookup, torch.float64, narrow.device)

    def __call__(self, constant: Constant) -> Tensor:
        dtype = self.narrow.dtype
        if constant.function is None and constant.example.dtype == dtype:
            return self.narrow(constant)
        value = self.wide(constant)
        if value.dtype == dtype or not value.is_floating_point():
            return value
        # Round to odd (Boldo & Melquiond 2008), so a weight that looks exact, such as 1, is exact.
        rounded = value.to(dtype)
        nearest = rounded.detach()
        side = (value.detach() - nearest).sign().to(dtype)
        moves = (side != 0) & nearest.isfinite() & (nearest.view(torch.int32) % 2 == 0)
        step = nearest.nextafter(side * torch.inf) - nearest
        return rounded + step.where(moves, 0.0)


def _cast(value: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    if value.dtype == dtype and value.device == device:
        return value
    return value.to(device, dtype if value.is_floating_point() else value.dtype)
