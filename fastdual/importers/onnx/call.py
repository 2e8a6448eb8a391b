"""One ONNX node with its operands: what a lowering receives."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from fastdual.graph.constants import Constant
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Builder, Operand, Value


@dataclass(frozen=True)
class Call:
    op: str
    operands: Mapping[int, Operand]  # by position; an optional input that is left out is absent
    attributes: Mapping[str, Any]  # with the defaults of the file's opset
    outputs: int
    opset: int
    builder: Builder
    made_by: Mapping[Value, "Call"]  # the earlier nodes, by their results

    @property
    def x(self) -> Value:
        """The first operand, of an op whose other operands are weights or settings."""
        x = self.operands[0]
        if isinstance(x, Constant):
            raise UnsupportedError("weights or indices that depend on the input")
        return x

    def constant(self, position: int) -> Constant:
        operand = self.operands[position]
        if isinstance(operand, Value):
            raise UnsupportedError("weights or indices that depend on the input")
        return operand

    def optional(self, position: int) -> Constant | None:
        return self.constant(position) if position in self.operands else None

    def maker(self, x: Operand, *ops: str) -> "Call | None":
        """The earlier node that gave x, if it is of one of these ops."""
        call = self.made_by.get(x) if isinstance(x, Value) else None
        return call if call and call.op in ops else None

    def axis(self) -> int:
        """The attribute `axis`, counted from the front of the first operand."""
        return axis_of(self.attributes["axis"], len(self.x.shape))

    def integers(self, name: str, position: int) -> list[int]:
        """A list that is the attribute `name` in old opsets and an input in new ones, or []."""
        if position in self.operands:
            return self.constant(position).example.flatten().tolist()
        return list(self.attributes.get(name, ()))


# A lowering gives None for a form that it leaves to the standard's definition of the op.
Lowering = Callable[[Call], Operand | Sequence[Operand] | None]


def axis_of(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def attribute_values(attributes: Iterable[onnx.AttributeProto]) -> dict[str, Any]:
    values = {each.name: onnx.helper.get_attribute_value(each) for each in attributes}
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}


def default_attributes(op: str, opset: int) -> dict[str, Any]:
    """Those of the standard. One such as 0.01 stands for the nearest float32."""
    formals = onnx.defs.get_schema(op, opset).attributes if onnx.defs.has(op, opset) else {}
    return attribute_values(a.default_value for a in formals.values() if a.default_value.type)


def input_names(op: str, opset: int) -> dict[int, str]:
    """Those of the standard, by position."""
    formals = onnx.defs.get_schema(op, opset).inputs if onnx.defs.has(op, opset) else []
    variadic = onnx.defs.OpSchema.FormalParameterOption.Variadic
    return {i: formal.name for i, formal in enumerate(formals) if formal.option != variadic}
