"""Runs the module itself, as the reference for its graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastdual.graph.errors import UnsupportedError
from fastdual.graph.tensors import Shape
from fastdual.importers.torch import state

T = TypeVar("T")
# The masks and token ids among a model's inputs: one example of each, by position.
Held = Mapping[int, Tensor]


def held_name(position: int) -> str:
    """The name under which a graph looks a held input up. No attribute is called so."""
    return f"<input {position}>"


def interleave(varying: Sequence[T], held: Mapping[int, T]) -> tuple[T, ...]:
    remaining = iter(varying)
    return tuple(held[i] if i in held else next(remaining) for i in range(len(varying) + len(held)))


def only_output(result: Any) -> Tensor:
    """The one tensor that `forward` returned, bare or alone in a tuple, list or dict."""
    if isinstance(result, Tensor):
        return result
    parts = list(result.values()) if isinstance(result, dict) else result
    if not isinstance(parts, tuple | list):
        found = f"a {type(result).__name__}"
    elif len(parts) == 1:
        return only_output(parts[0])
    else:
        found = f"{len(parts)} outputs"
    raise UnsupportedError(f"forward returns {found}; wrap the model so that it returns one tensor")


@dataclass(frozen=True)
class Runner:
    """How to call a module. It holds no reference to one, so that it can be cached."""

    training: tuple[str, ...]  # the submodules that were in training mode when traced
    held: Held
    batched: bool = True  # False for a module that takes one example at a time

    @classmethod
    def of(cls, module: nn.Module, held: Held) -> Runner:
        return cls(tuple(path for path, part in module.named_modules() if part.training), held)

    def look_up(self, module: nn.Module, name: str) -> Tensor:
        held = {held_name(position): x for position, x in self.held.items()}
        return held[name] if name in held else state.look_up(module, name)

    def arguments(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The floating-point `inputs`, and between them a batch of copies of each held one."""
        like = inputs[0]
        held = {i: x.to(like.device).repeat_interleave(len(like), 0) for i, x in self.held.items()}
        return interleave(inputs, held)

    def call(self, module: nn.Module, *inputs: Tensor) -> Tensor:
        """One call of `forward`, on copies of `inputs`."""
        copies = state.as_module_inputs(module, inputs)
        placed = state.computing_on(copies[0].device)
        with torch.no_grad(), placed, state.preserved(module):
            # After a later model.train(), this call would otherwise move the running statistics.
            for path, submodule in module.named_modules():
                if submodule.training != (path in self.training):
                    submodule.training = not submodule.training
            return only_output(module(*self.arguments(copies)))

    def run(self, module: nn.Module, shape: Shape, *inputs: Tensor) -> Tensor:
        """The module's answers for a batch, as (batch, *shape)."""
        if self.batched:
            return self.call(module, *inputs).reshape(len(inputs[0]), *shape)
        rows = zip(*(x.split(1) for x in inputs), strict=True)
        return torch.stack([self.call(module, *row).reshape(shape) for row in rows])
