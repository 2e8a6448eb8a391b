"""Walks the nodes of an ONNX model: folds those on constants, and lowers the others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from fastdual.constants import Constant, literal
from fastdual.errors import UnsupportedError
from fastdual.importers.builder import Builder, Value
from fastdual.importers.lowering import Operand
from fastdual.importers.messages import first_line
from fastdual.importers.onnx_batch import Splitter
from fastdual.importers.onnx_call import Call, attribute_values
from fastdual.importers.onnx_model import STANDARD_DOMAINS, node_type
from fastdual.importers.onnx_ops import LOWERINGS
from fastdual.importers.onnx_reference import run_node
from fastdual.importers.onnx_registered import Custom, registered_op

_NOT_FOLDED = {
    *("Bernoulli", "Dropout", "Multinomial", "Loop", "Scan", "SequenceMap"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}
_MALFORMED = (
    ArithmeticError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    onnx.checker.ValidationError,
)


@dataclass(frozen=True)
class Walk:
    builder: Builder
    tensors: dict[str, Operand]  # starts with the model's inputs
    opset: int
    splitter: Splitter | None = None  # for a file with a fixed batch size
    made_by: dict[Value, Call] = field(default_factory=dict)
    custom: dict[str, Custom] = field(default_factory=dict)

    def outputs(self, graph: onnx.GraphProto) -> list[Operand]:
        for tensor in graph.initializer:
            with blaming(f"tensor '{tensor.name}'"):
                self.tensors[tensor.name] = _constant(numpy_helper.to_array(tensor))
        for node in graph.node:
            label = node.name or next(iter(node.output), "")
            op = node_type(node.domain, node.op_type)
            source = f"{op} node '{label}'"
            self.builder.begin(label, source)
            with blaming(source):
                self.tensors.update(zip(node.output, self._results(op, node), strict=False))
        with blaming("the output"):
            return [self._tensor(output.name) for output in graph.output]

    def _results(self, op: str, node: onnx.NodeProto) -> Sequence[Operand]:
        if self.splitter and (known := self.splitter.constants(node)):
            return known
        operands = {i: self._tensor(name) for i, name in enumerate(node.input) if name}
        constants = {node.input[i]: x for i, x in operands.items() if isinstance(x, Constant)}
        attributes = attribute_values(node.attribute)
        if op == "Constant" and "value" in attributes:
            return [_constant(numpy_helper.to_array(attributes["value"]))]
        fixed = all(isinstance(x, Constant) for x in operands.values())
        if fixed:
            if op == "If":
                taken = constants[node.input[0]].example.item()
                return self.outputs(attributes["then_branch" if taken else "else_branch"])
            if onnx.defs.has(op) and op not in _NOT_FOLDED:
                self._check(node)
                return self._fold(node, constants)
        own = None if fixed else registered_op(op)
        if not own and op not in LOWERINGS:
            raise UnsupportedError("this op")
        if node.domain in STANDARD_DOMAINS and onnx.defs.has(op):
            self._check(node)
        if self.splitter:
            operands = self.splitter.operands(node, operands)
        outputs = sum(map(bool, node.output))
        call = Call(op, operands, attributes, outputs, self.opset, self.builder, self.made_by)
        if own:
            self.custom[node.output[0]] = Custom(own, call)
            return [self.custom[node.output[0]].lower()]
        result = LOWERINGS[op](call)
        if isinstance(result, Value) and result not in operands.values():
            self.made_by.setdefault(result, call)
        return result if isinstance(result, Sequence) else [result]

    def _tensor(self, name: str) -> Operand:
        if name not in self.tensors:
            raise ValueError(f"no earlier node gives '{name}'")
        return self.tensors[name]

    def _check(self, node: onnx.NodeProto) -> None:
        """An attribute or an input that this opset does not have would be silently ignored."""
        context = onnx.checker.C.CheckerContext()
        context.ir_version = onnx.IR_VERSION
        context.opset_imports = dict.fromkeys(STANDARD_DOMAINS, self.opset)
        onnx.checker.check_node(node, context)

    def _fold(self, node: onnx.NodeProto, constants: dict[str, Constant]) -> list[Constant]:
        """In float64, so that computed weights are rounded only to the dtype of each call."""
        arrays = {
            name: (c.example.double() if c.example.is_floating_point() else c.example).numpy()
            for name, c in constants.items()
        }
        return [_constant(array) for array in run_node(node, arrays, self.opset)]


@contextmanager
def blaming(source: str) -> Iterator[None]:
    """Turn what goes wrong inside into one line that names `source`."""
    try:
        yield
    except UnsupportedError as error:
        if source in str(error):  # The builder writes whole messages.
            raise
        raise UnsupportedError(
            f"{source}: no dual layer covers {error}; export the model without it, "
            "or add a layer from Python with fastdual.register"
        ) from None
    except _MALFORMED as error:
        raise ValueError(
            f"{source} is malformed ({first_line(error)}); export the model again"
        ) from error


def _constant(array: np.ndarray) -> Constant:
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    return literal(torch.from_numpy(np.array(array)))
