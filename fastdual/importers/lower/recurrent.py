"""Recurrent networks, unrolled over their sequence. They follow the conventions of `lowering`.

A cell takes what the input has `fed` it, which is W x + b, and its state. It gives the next state,
whose first part is its output. Gates are in torch's order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter

import torch
import torch.nn.functional as F

from fastdual.graph.constants import Constant, derive, literal
from fastdual.importers.lower import entrywise, lowering
from fastdual.importers.lower.builder import Value
from fastdual.importers.lower.lowering import Operand, add, elementwise, multiply

Activation = Callable[[Value], Value]
State = Sequence[Operand]
SIGMOID, TANH = partial(elementwise, "sigmoid"), partial(elementwise, "tanh")


def affine(x: Operand, weight: Constant, bias: Constant | None) -> Operand:
    """A first state may be a constant."""
    if isinstance(x, Value):
        return lowering.linear(x, weight, bias)
    return derive(F.linear, x, weight, *([bias] if bias else []))


def _gates(x: lowering.X, count: int, axis: int = -1) -> list[lowering.X]:
    width = x.shape[axis] // count
    cuts = (partial(torch.narrow, dim=axis, start=i * width, length=width) for i in range(count))
    return [lowering.rearrange(x, cut) for cut in cuts]


@dataclass(frozen=True)
class Elman:
    """Elman, 1990. The weights of every cell are those on its last output."""

    weight: Constant
    bias: Constant | None
    activation: Activation = TANH

    def __call__(self, fed: Value, state: State) -> State:
        return [self.activation(add(fed, affine(state[0], self.weight, self.bias)))]


@dataclass(frozen=True)
class Gru(Elman):
    """Cho et al., 2014. In torch, the reset gate acts after the weights."""

    gate: Activation = SIGMOID
    resets_first: bool = False

    def __call__(self, fed: Value, state: State) -> State:
        (h,), inputs, weights = state, _gates(fed, 3), _gates(self.weight, 3, 0)
        biases = _gates(self.bias, 3) if self.bias else [None] * 3
        reset, keep = (self.gate(add(inputs[i], affine(h, weights[i], biases[i]))) for i in (0, 1))
        if self.resets_first:
            recalled = affine(multiply(reset, h), weights[2], biases[2])
        else:
            recalled = multiply(reset, affine(h, weights[2], biases[2]))
        new = self.activation(add(inputs[2], recalled))
        return [add(multiply(entrywise.negation(keep), new), multiply(keep, h))]


@dataclass(frozen=True)
class Lstm(Elman):
    """Hochreiter and Schmidhuber, 1997. The state is the output and the memory."""

    gate: Activation = SIGMOID
    output: Activation = TANH
    projection: Constant | None = None
    peepholes: Sequence[Constant] = ()  # of the input, forget and output gates
    coupled: bool = False  # whether it forgets as much as it takes in

    def __call__(self, fed: Value, state: State) -> State:
        h, memory = state
        take, keep, new, give = _gates(add(fed, affine(h, self.weight, self.bias)), 4)
        take = self._gate(take, memory, 0)
        kept = entrywise.negation(take) if self.coupled else self._gate(keep, memory, 1)
        taken = multiply(take, self.activation(new))
        is_empty = isinstance(memory, Constant) and memory.is_always(0)
        memory = taken if is_empty else add(multiply(kept, memory), taken)
        h = multiply(self._gate(give, memory, 2), self.output(memory))
        return [affine(h, self.projection, None) if self.projection else h, memory]

    def _gate(self, z: Value, memory: Operand, index: int) -> Value:
        if self.peepholes:
            z = add(z, lowering.scaled(memory, self.peepholes[index]))
        return self.gate(z)


def unrolled(
    cell: Elman, fed: Value, state: State, backwards: bool, lengths: Sequence[int] | None = None
) -> tuple[Value, State]:
    """The outputs at all steps, and the last state. `fed` is (steps, sequences, features).

    Beyond its length a sequence keeps its state, and gives zeros.
    """
    steps = fed.shape[0]
    outputs: list[Operand] = [literal(torch.zeros(state[0].shape, device="cpu"))] * steps
    for t in range(steps)[:: -1 if backwards else 1]:
        running = [t < length for length in lengths or [steps]]
        if not any(running):
            continue
        new = cell(lowering.rearrange(fed, itemgetter(t)), state)
        if all(running):
            outputs[t], state = new[0], new
        else:
            mask = literal(torch.tensor(running, device="cpu")[:, None])
            outputs[t] = lowering.where(mask, new[0], outputs[t])
            state = [*map(partial(lowering.where, mask), new, state)]
    return lowering.stack(outputs, 0), state
