"""A trace of a module, and how to run the module itself as the reference for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from fastdual.graph.dag import Graph
from fastdual.importers.lower.outputs import joined_answers
from fastdual.importers.torch import state
from fastdual.importers.torch.forward import Forward

T = TypeVar("T")
# The masks and token ids among a model's inputs: one example of each, by position.
Held = Mapping[int, Tensor]


def held_name(position: int) -> str:
    """The name under which a graph looks a held input up. No attribute is called so."""
    return f"<input {position}>"


def interleave(varying: Sequence[T], held: Mapping[int, T]) -> tuple[T, ...]:
    remaining = iter(varying)
    return tuple(held[i] if i in held else next(remaining) for i in range(len(varying) + len(held)))


def with_held(inputs: Sequence[Tensor], held: Held) -> tuple[Tensor, ...]:
    """The floating-point `inputs`, and between them a batch of copies of each held one."""
    like = inputs[0]
    copies = {i: x.to(like.device).repeat_interleave(len(like), 0) for i, x in held.items()}
    return interleave(inputs, copies)


@dataclass(frozen=True, eq=False)
class Trace:
    """A graph without its module: the cache would keep the module alive otherwise."""

    detached: Graph
    precision: torch.dtype  # the coarsest that the module computes in
    exported: bool
    training: tuple[str, ...]  # the submodules that were in training mode when traced
    held: Held
    forward: Forward
    batched: bool = True  # False for a module that takes one example at a time

    def graph(self, module: nn.Module) -> Graph:
        """The graph that reads `module`: the same object for as long as anyone holds it."""
        graph = _graphs_in_use.get(self)
        if graph is None:
            graph = _graphs_in_use[self] = replace(
                self.detached,
                lookup=partial(self.look_up, module),
                original=partial(self.run, module),
                precisions=frozenset([self.precision]),
            )
        return graph

    def look_up(self, module: nn.Module, name: str) -> Tensor:
        if not self.held:
            return attrgetter(name)(module)
        held = {held_name(position): x for position, x in self.held.items()}
        return held[name] if name in held else attrgetter(name)(module)

    def call(self, module: nn.Module, *inputs: Tensor) -> Tensor:
        """One call of `forward`, on copies of `inputs`."""
        copies = state.as_module_inputs(module, inputs)
        placed = state.computing_on(copies[0].device)
        with torch.no_grad(), placed, state.preserved(module):
            # After a later model.train(), this call would otherwise move the running statistics.
            for path, submodule in module.named_modules():
                if submodule.training != (path in self.training):
                    submodule.training = not submodule.training
            answers, _ = self.forward.chosen(
                self.forward.call(module, with_held(copies, self.held))
            )
        return joined_answers([*answers.values()], self.detached.outputs, len(copies[0]))

    def run(self, module: nn.Module, *inputs: Tensor) -> Tensor:
        """The module's answers for a batch, as (batch, *shape)."""
        shape = self.detached.nodes[self.detached.output].shape
        if self.batched:
            return self.call(module, *inputs).reshape(len(inputs[0]), *shape)
        rows = zip(*(x.split(1) for x in inputs), strict=True)
        return torch.stack([self.call(module, *row).reshape(shape) for row in rows])


_graphs_in_use: WeakValueDictionary[Trace, Graph] = WeakValueDictionary()
