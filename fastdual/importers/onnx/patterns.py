"""Finds the layers that exporters spell out in several nodes: GELU, LayerNorm and RMSNorm.

A pattern is matched at its last node, looking back. The nodes that it replaces were lowered
already, and drop out of the graph unless something else reads them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from fastdual.graph.constants import Constant, literal
from fastdual.importers.lower import lowering, nonlinear
from fastdual.importers.lower.builder import Value
from fastdual.importers.lower.lowering import Operand
from fastdual.importers.onnx.call import Call

# Exporters round the constants of a formula to float32.
_ROUNDING = 2e-7


@dataclass(frozen=True)
class History:
    """Questions about how a value was made. Each answers None if it was made in another way."""

    made_by: Mapping[Value, Call]

    def call(self, x: Operand | None, op: str) -> Call | None:
        call = self.made_by.get(x) if isinstance(x, Value) else None
        return call if call and call.op == op else None

    def argument(self, x: Operand | None, op: str) -> Value | None:
        call = self.call(x, op)
        return call.x if call else None

    def with_number(self, x: Value | None, op: str) -> tuple[Value, float] | None:
        """z and c, if x is op(z, c)."""
        call = self.call(x, op)
        return _with_number(call) if call else None

    def scaled(self, x: Value | None) -> tuple[Value, float] | None:
        """z and c, if x is c·z."""
        call = self.call(x, "Mul") or self.call(x, "Div")
        return _scaled(call) if call else None

    def unscaled(self, x: Value, stop: Value | None = None) -> tuple[Value, float]:
        """z and c with x = c·z, looking back no further than `stop`."""
        factor = 1.0
        while x != stop and (step := self.scaled(x)):
            x, factor = step[0], factor * step[1]
        return x, factor

    def is_power(self, y: Value | None, x: Value, exponent: int) -> bool:
        if exponent == 1 or self.with_number(y, "Pow") == (x, exponent):
            return exponent > 1 or y == x
        pairs = _both_orders(self.call(y, "Mul"))
        return any(a == x and self.is_power(b, x, exponent - 1) for a, b in pairs)


def gelu(call: Call) -> Value | None:
    """x·(1 + erf(x/√2))/2 or its tanh form, with the ½ anywhere. `call` is a Mul or a Div."""
    history = History(call.made_by)
    outer = _scaled(call)
    product = history.call(outer[0], "Mul") if outer else call if call.op == "Mul" else None
    for a, b in _both_orders(product):
        gate, gate_factor = history.unscaled(b)
        step = _given(history.with_number(gate, "Add"), 1)
        for form, x in (("none", _under_erf(history, step)), ("tanh", _under_tanh(history, step))):
            base, base_factor = history.unscaled(a, stop=x)
            factor = 2 * gate_factor * base_factor * (outer[1] if outer else 1)
            if base == x and (factor == 1 or not outer):
                y = nonlinear.elementwise("gelu", base, approximate=form)
                return y if factor == 1 else lowering.scale_shift(y, literal(factor))
    return None


def _under_erf(history: History, y: Value | None) -> Value | None:
    return _given(history.scaled(history.argument(y, "Erf")), math.sqrt(0.5))


def _under_tanh(history: History, y: Value | None) -> Value | None:
    total = _given(history.scaled(history.argument(y, "Tanh")), math.sqrt(2 / math.pi))
    for x, term in _both_orders(history.call(total, "Add")):
        if history.is_power(_given(history.scaled(term), 0.044715), x, 3):
            return x
    return None


def normalisation(call: Call) -> Value | None:
    """d/√(mean(d²) + ε) over the last axes, where d may be x − mean(x). `call` is a Mul or a Div.

    As one layer it knows that no entry exceeds √n, which its parts do not.
    """
    history = History(call.made_by)
    for d, other in _both_orders(call)[: 1 if call.op == "Div" else 2]:
        root = other if call.op == "Div" else _inverted(history, other)
        shifted = history.with_number(history.argument(root, "Sqrt"), "Add")
        if not shifted or not shifted[1] > 0:
            continue
        squares, axes = _mean_of(history, shifted[0])
        if not history.is_power(squares, d, 2):
            continue
        x, mean = next(iter(_both_orders(history.call(d, "Sub"))), (d, None))
        centred = _mean_of(history, mean) == (x, axes)
        source = x if centred else d
        return nonlinear.layer_norm(source, axes, None, None, shifted[1], centred)
    return None


def _inverted(history: History, y: Value) -> Value | None:
    if (call := history.call(y, "Div")) and number(call.operands[0], y) == 1:
        divisor = call.operands[1]
        return divisor if isinstance(divisor, Value) else None
    return history.argument(y, "Reciprocal")


def _mean_of(history: History, y: Value | None) -> tuple[Value | None, int]:
    """x and a count, if y is the mean of x over that many last axes, which it keeps."""
    if call := history.call(y, "ReduceMean"):
        rank = len(call.x.shape)
        axes = sorted(axis % rank for axis in call.integers("axes", 1))
        last = list(range(rank - len(axes), rank))
        if axes and axes == last and call.attributes.get("keepdims", 1):
            return call.x, len(axes)
    return None, 0


def number(operand: Operand, beside: Value) -> float | None:
    """The value of a constant with one entry, if broadcasting it adds no axis to `beside`."""
    if isinstance(operand, Value) or len(operand.shape) > len(beside.shape):
        return None
    return float(operand.example) if operand.example.numel() == 1 else None


def _with_number(call: Call) -> tuple[Value, float] | None:
    x, other = call.operands[0], call.operands[1]
    if isinstance(x, Constant) and call.op in ("Add", "Mul"):
        x, other = other, x
    if isinstance(x, Value) and (value := number(other, x)) is not None:
        return x, value
    return None


def _scaled(call: Call) -> tuple[Value, float] | None:
    found = _with_number(call)
    if not found or not found[1] or not math.isfinite(found[1]):
        return None
    return found if call.op == "Mul" else (found[0], 1 / found[1])


def _given(found: tuple[Value, float] | None, expected: float) -> Value | None:
    return found[0] if found and math.isclose(found[1], expected, rel_tol=_ROUNDING) else None


def _both_orders(call: Call | None) -> list[tuple[Value, Value]]:
    """The operands of a binary op on two activations: as they stand, and exchanged."""
    a, b = (call.operands[0], call.operands[1]) if call else (None, None)
    return [(a, b), (b, a)] if isinstance(a, Value) and isinstance(b, Value) else []
