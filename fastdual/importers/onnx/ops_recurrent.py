"""Lowers ONNX's RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import torch

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Operand, Value, elementwise, entrywise, lowering, nonlinear
from fastdual.importers.lower.recurrent import Activation, Elman, Gru, Lstm, affine, unrolled
from fastdual.importers.onnx.call import Call

# For each op, where torch's gates are among ONNX's, and the default activations of one direction.
_GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_SIDES = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _between(low: float, high: float, x: Value) -> Value:
    return nonlinear.clamp(x, literal(low), literal(high))


# Each activation, and how many of α and β it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], int]] = {
    **{op: (partial(elementwise, op), 0) for op in ("relu", "sigmoid", "softsign", "tanh")},
    "affine": (entrywise.line, 2),
    "elu": (entrywise.elu, 1),
    "hardsigmoid": (lambda x, a, b: _between(0.0, 1.0, entrywise.line(x, a, b)), 2),
    "leakyrelu": (lambda x, a: elementwise("leaky_relu", x, {"slope": literal(a)}), 1),
    "scaledtanh": (
        lambda x, a, b: lowering.scaled(elementwise("tanh", lowering.scaled(x, b)), a),
        2,
    ),
    "softplus": (entrywise.softplus, 0),
    "thresholdedrelu": (lambda x, a: elementwise("threshold", x, threshold=a, value=0.0), 1),
}


def recurrence(call: Call) -> list[Value]:
    batch_first, sides = call.attributes.get("layout"), _SIDES[call.attributes["direction"]]
    x = lowering.transpose(call.operands[0], 0, 1) if batch_first else call.operands[0]
    lengths = call.integers("sequence_lens", 4)
    if not all(0 < length <= x.shape[0] for length in lengths):
        raise UnsupportedError("a sequence that is empty, or longer than the input")
    if call.constant(1).shape[0] != len(sides) or len(lengths) not in (0, x.shape[1]):
        raise ValueError("its weights or lengths do not fit its direction or its input")
    activations, outputs, last = _activations(call, len(sides)), [], []
    for side, backwards in enumerate(sides):
        input_weight, weight = (_of_side(call, call.constant(i), side) for i in (1, 2))
        input_bias = bias = None
        if both := call.optional(3):
            halves = (derive(lambda b, i=i: b.chunk(2, 1)[i], both) for i in (0, 1))
            input_bias, bias = (_of_side(call, half, side) for half in halves)
        fed = lowering.as_value(call.builder, affine(x, input_weight, input_bias))
        zeros = literal(torch.zeros(x.shape[1], weight.shape[1]))
        own = partial(torch.select, dim=batch_first or 0, index=side)
        first = map(call.operands.get, (5, 6) if call.op == "LSTM" else (5,))
        state = [lowering.rearrange(z, own) if z else zeros for z in first]
        cell = _cell(call, weight, bias, activations, side)
        y, end = unrolled(cell, fed, state, backwards, lengths)
        outputs.append(y)
        last.append(end)
    y = lowering.stack(outputs, 1)
    states = (lowering.stack(parts, batch_first or 0) for parts in zip(*last, strict=True))
    return [lowering.permute(y, (2, 0, 1, 3)) if batch_first else y, *states]


def _of_side(call: Call, weight: Constant, side: int) -> Constant:
    order = _GATES[call.op]
    return derive(lambda w: w[side].unflatten(0, (len(order), -1))[order].flatten(0, 1), weight)


def _cell(
    call: Call, weight: Constant, bias: Constant | None, functions: Iterator[Activation], side: int
) -> Elman:
    def clipped() -> Activation:
        function, limit = next(functions), call.attributes.get("clip")
        return function if limit is None else lambda x: function(_between(-limit, limit, x))

    if call.op == "RNN":
        return Elman(weight, bias, clipped())
    gate, activation = clipped(), clipped()
    if call.op == "GRU":
        return Gru(weight, bias, activation, gate, not call.attributes["linear_before_reset"])
    given = call.optional(7)
    peepholes = [derive(lambda p, i=i: p[side].chunk(3)[i], given) for i in (0, 2, 1) if given]
    coupled = bool(call.attributes["input_forget"])
    # As in onnxruntime, the memory is not clipped.
    return Lstm(weight, bias, activation, gate, next(functions), None, peepholes, coupled)


def _activations(call: Call, sides: int) -> Iterator[Activation]:
    """Those of both directions, in order. Each takes the next α and β if it has any."""
    supplies = [iter(call.attributes.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    names = [name.decode() for name in call.attributes.get("activations", ())]
    count = len(_USUAL[call.op]) * sides
    if 0 < len(names) < count:
        raise ValueError(f"it needs {count} activations")
    for name in names or _USUAL[call.op] * sides:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name}")
        function, taken = _ACTIVATIONS[name.lower()]
        numbers = [number for supply in supplies[:taken] for number in islice(supply, 1)]
        if len(numbers) < taken:
            raise UnsupportedError(f"{name} without its α or β, on which runtimes differ")
        yield partial(_applied, function, numbers)


def _applied(function: Callable[..., Value], numbers: list[float], x: Operand) -> Value:
    return function(x, *numbers)
