"""Walks the nodes of an ONNX model: folds those on constants, and lowers the others."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper, version_converter
from onnx.checker import ValidationError

from fastdual.graph.constants import Constant
from fastdual.graph.errors import UnsupportedError, first_line
from fastdual.importers.lower import Builder, Operand, Value
from fastdual.importers.onnx.batch import BatchSplitter
from fastdual.importers.onnx.call import Call, attribute_values, default_attributes
from fastdual.importers.onnx.folding import FOLDED, as_run, fold, stored
from fastdual.importers.onnx.jumps import Jumps, RuntimeDependent
from fastdual.importers.onnx.loops import LOOPS
from fastdual.importers.onnx.model import STANDARD_DOMAINS
from fastdual.importers.onnx.model import opset as opset_of
from fastdual.importers.onnx.ops import LOWERINGS
from fastdual.importers.onnx.ops_entrywise import COMPARISONS, READ_INTEGERS
from fastdual.importers.onnx.ops_ml import CLASSIFIERS, ML_LOWERINGS
from fastdual.importers.onnx.reference import is_floating
from fastdual.importers.onnx.refusals import REFUSALS
from fastdual.importers.onnx.registered import RegisteredNode, registered_op

_MALFORMED = ArithmeticError, LookupError, RuntimeError, TypeError, ValueError, ValidationError


@dataclass(frozen=True)
class Walk:
    """One pass over the nodes of a model, and what it has found so far."""

    builder: Builder
    tensors: dict[str, Operand]  # starts with the model's inputs
    types: dict[str, np.dtype]  # of the activations, in the file
    opset: int
    splitter: BatchSplitter | None = None  # for a file with a fixed batch size
    made_by: dict[Value, Call] = field(default_factory=dict)
    custom: dict[str, RegisteredNode] = field(default_factory=dict)
    jumps: Jumps = field(default_factory=Jumps)
    indices: set[str] = field(default_factory=set)  # those that TopK gives beside its values

    def outputs(self, graph: onnx.GraphProto) -> list[Operand]:
        if graph.sparse_initializer:
            with blaming(f"tensor '{graph.sparse_initializer[0].values.name}'"):
                raise UnsupportedError("a sparse tensor")
        # Each is copied as it is read, so the peak of memory is least if the largest come first.
        for tensor in sorted(graph.initializer, key=lambda tensor: -math.prod(tensor.dims)):
            with blaming(f"tensor '{tensor.name}'"):
                self.tensors[tensor.name] = stored(numpy_helper.to_array(tensor))
        for node in graph.node:
            label = node.name or next(iter(node.output), "")
            domain = "" if node.domain in STANDARD_DOMAINS else f"{node.domain}."
            op = domain + node.op_type
            source = f"{op} node '{label}'"
            self.builder.begin(label, source)
            with blaming(source):
                results = self._results(op, node, source)
                self.tensors.update(zip(node.output, results, strict=False))
                self._note_types(node)
                self.indices.update(node.output[1:] if op == "TopK" else ())
        with blaming("the output"):
            return [self._tensor(output.name) for output in graph.output]

    def _results(self, op: str, node: onnx.NodeProto, source: str) -> Sequence[Operand]:
        """A node is folded, or else read by a user's layer, by our table, or by its definition."""
        if self.splitter and (known := self.splitter.constants(node)):
            return known
        operands = {i: self._tensor(name) for i, name in enumerate(node.input) if name}
        constants = {node.input[i]: x for i, x in operands.items() if isinstance(x, Constant)}
        attributes = attribute_values(node.attribute)
        if op == "Constant" and "value" in attributes:
            return [stored(numpy_helper.to_array(attributes["value"]))]
        if op == "Constant" and "sparse_value" in attributes:
            raise UnsupportedError("a sparse tensor")
        if op == "CastLike" and node.input[0] in constants:
            constants.setdefault(node.input[1], stored(np.zeros(0, self._type(node.input[1]))))
        fixed = all(name in constants for name in node.input if name)
        if fixed and op == "If":
            return self.outputs(self._branch(node))
        if fixed and op in FOLDED:
            self._check(node)
            results = fold(node, constants, self.opset)
            self.jumps.follow(node, source, constants, results, self.opset)
            return results
        if op == "Pow" and isinstance(exponent := operands.get(1), Constant):
            self.jumps.require_fixed(exponent)
            operands[1] = stored(as_run(exponent))
        own = None if fixed else registered_op(op)
        if op in REFUSALS and not own:
            raise UnsupportedError(f"{source}: {REFUSALS[op]}")
        lower = LOWERINGS.get(op) or ML_LOWERINGS.get(op)
        if not (own or lower or op in LOOPS or (has_definition(op, self.opset) and not fixed)):
            raise UnsupportedError("this op")
        if (
            op == "Cast"
            and attributes.get("to") == onnx.TensorProto.BOOL
            and self._type(node.input[0]) == np.bool_
        ):
            return [operands[0]]  # Exporters put one before each logical op.
        self._check_types(op, node, operands)
        if op not in LOOPS:
            self._check(node)
        if self.splitter:
            operands = self.splitter.operands(node, operands)
        outputs = sum(map(bool, node.output))
        if own or op != "Clip":  # The default limits of Clip stand for ±∞.
            attributes = default_attributes(op, self.opset) | attributes
        call = Call(op, operands, attributes, outputs, self.opset, self.builder, self.made_by)
        if own:
            self.custom[node.output[0]] = RegisteredNode(own, call)
            return [self.custom[node.output[0]].lower()]
        if op in LOOPS:
            return LOOPS[op](call, partial(self._turn, attributes["body"]))
        result = lower(call) if lower else None
        if result is None:
            return self._by_definition(node, {node.input[i]: x for i, x in operands.items()})
        if op in CLASSIFIERS:
            assert isinstance(result, Value)
            return [stored(np.zeros(0)), result]  # `keep_outputs` saw that no node reads the label.
        if isinstance(result, Value) and result not in operands.values():
            self.made_by.setdefault(result, call)
        return result if isinstance(result, Sequence) else [result]

    def _turn(self, body: onnx.GraphProto, operands: Sequence[Operand]) -> list[Operand]:
        """One turn of a loop. Its body may read the tensors around it too."""
        inner = replace(self, tensors=dict(self.tensors), types=dict(self.types), splitter=None)
        for value, x in zip(body.input, operands, strict=True):
            inner.tensors[value.name] = x
            declared = value.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
            inner.types[value.name] = helper.tensor_dtype_to_np_dtype(declared)
        return inner.outputs(body)

    def _by_definition(self, node: onnx.NodeProto, operands: dict[str, Operand]) -> list[Operand]:
        """Walk the nodes by which the standard defines the op, as parts of this one."""
        types = {name: self.types[name] for name in operands if name in self.types}
        try:
            model = self._definition(node, operands)
            if any(part.op_type == node.op_type for part in model.graph.node):
                raise UnsupportedError
            inner = Walk(self.builder, operands, types, opset_of(model), jumps=self.jumps)
            with self.builder.one_step():
                results = iter(inner.outputs(model.graph))
        except (UnsupportedError, RuntimeError) as error:
            raise UnsupportedError("this op") from error  # The file has none of those nodes.
        return [next(results) if name else stored(np.zeros(0)) for name in node.output]

    def _definition(self, node: onnx.NodeProto, operands: dict[str, Operand]) -> onnx.ModelProto:
        """A model with the inputs and outputs of `node`, made of the nodes that define its op."""
        types = {name: helper.np_dtype_to_tensor_dtype(self._type(name)) for name in operands}
        inputs = [helper.make_tensor_value_info(n, types[n], x.shape) for n, x in operands.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], "definition", inputs, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)])
        # Most old versions of an op were never given a definition.
        model = version_converter.convert_version(model, onnx.defs.onnx_opset_version())
        inlined = [("", node.op_type)]
        return inliner.inline_selected_functions(model, inlined, inline_schema_functions=True)

    def _tensor(self, name: str) -> Operand:
        if name not in self.tensors:
            if name in self.indices:
                raise UnsupportedError("the indices of TopK, which depend on the input")
            raise ValueError(f"no earlier node gives '{name}'")
        return self.tensors[name]

    def _type(self, name: str) -> np.dtype:
        x = self._tensor(name)
        return as_run(x).dtype if isinstance(x, Constant) else self.types[name]

    def _check_types(self, op: str, node: onnx.NodeProto, operands: dict[int, Operand]) -> None:
        """The graph holds only real numbers, so nothing may compute in integers."""
        for position, x in operands.items():
            is_branch = op == "Where" and position > 0
            if isinstance(x, Value) or is_branch:
                dtype = self._type(node.input[position])
                is_read = op in READ_INTEGERS or (op == "CastLike" and position == 0)
                if not is_floating(dtype) and (is_branch or not is_read):
                    raise UnsupportedError(f"this op on an activation in {dtype}")

    def _note_types(self, node: onnx.NodeProto) -> None:
        """But for the ops named here, a result has the type of the first floating-point operand."""
        results = [name for name in node.output if isinstance(self.tensors.get(name), Value)]
        if not results:
            return
        sources = [name for name in node.input if name]
        if node.op_type == "If":
            sources = [output.name for output in self._branch(node).output]
        elif node.op_type == "CastLike":
            sources = sources[1:]
        types = [self._type(name) for name in sources]
        if node.op_type == "Cast":
            types = [helper.tensor_dtype_to_np_dtype(attribute_values(node.attribute)["to"])]
        elif node.op_type in COMPARISONS:
            types = [np.dtype(bool)]
        elif node.op_type == "QuantizeLinear":
            types = types[2:] or [np.dtype(np.uint8)]
        elif node.op_type != "If":
            types = [next(filter(is_floating, types), types[0])] * len(node.output)
        pairs = zip(node.output, types, strict=True)
        self.types.update({name: dtype for name, dtype in pairs if name in results})

    def _branch(self, node: onnx.NodeProto) -> onnx.GraphProto:
        condition = self._tensor(node.input[0])
        assert isinstance(condition, Constant)
        taken = "then_branch" if condition.example.item() else "else_branch"
        return attribute_values(node.attribute)[taken]

    def _check(self, node: onnx.NodeProto) -> None:
        """An attribute or an input that this opset does not have would be silently ignored."""
        if node.domain not in STANDARD_DOMAINS or not onnx.defs.has(node.op_type):
            return
        context = onnx.checker.C.CheckerContext()
        context.ir_version = onnx.IR_VERSION
        context.opset_imports = dict.fromkeys(STANDARD_DOMAINS, self.opset)
        onnx.checker.check_node(node, context)


def has_definition(op: str, opset: int) -> bool:
    """The standard defines many ops by simpler ones, so those need no lowering of their own."""
    if not onnx.defs.has(op, opset):
        return False
    newest: Any = onnx.defs.get_schema(op)
    return bool(newest.has_function or newest.has_context_dependent_function)


@contextmanager
def blaming(source: str) -> Iterator[None]:
    """Turn what goes wrong inside into one line that names `source`."""
    try:
        yield
    except RuntimeDependent as error:
        raise RuntimeDependent(f"{source}: {error}") from None
    except UnsupportedError as error:
        if source in str(error):  # The builder writes whole messages.
            raise
        raise UnsupportedError(
            f"{source}: no dual layer covers {error}; export the model without it, "
            "or add a layer with fastdual.register (for a command, in a --layers file)"
        ) from None
    except _MALFORMED as error:
        raise ValueError(
            f"{source} is malformed ({first_line(error)}); export the model again"
        ) from error
