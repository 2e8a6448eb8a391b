"""Rewrites, for one example, the nodes of a file whose shapes have a batch size written in.

Attention moves the batch off the first axis and merges it with others, so it is followed from node
to node. The importer then compares the result with the whole file.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx
import torch

from fastdual.graph.constants import Constant, literal
from fastdual.graph.tensors import Shape
from fastdual.importers.lower import Operand, Value

# Ops whose operands line up from the last axis, and how many last axes mean something else.
_ALIGNED = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Sum", "Mean", "Max", "Min"), 0),
    **dict.fromkeys(("Concat", "Pow", "Where"), 0),
    **dict.fromkeys(("Attention", "MatMul"), 2),
}
# The operand that gives the shape of the result.
_SHAPES = {"Expand": 1, "Reshape": 1, "Resize": 3}


@dataclass(frozen=True)
class BatchSplitter:
    """Follows the batch through a file that takes `rows` examples at once."""

    whole: Mapping[str, Operand]  # every tensor of the file, at its own batch size
    rows: int
    # For each tensor, the step from one example to the next along the axis that holds the batch.
    steps: dict[str, int] = field(default_factory=dict)

    def constants(self, node: onnx.NodeProto) -> list[Operand]:
        """The node's results, if none depends on the input. They keep the file's batch size."""
        results = [self.whole[name] for name in node.output if name]
        return results if all(isinstance(x, Constant) for x in results) else []

    def operands(self, node: onnx.NodeProto, operands: dict[int, Operand]) -> dict[int, Operand]:
        name, x = next((node.input[i], x) for i, x in operands.items() if isinstance(x, Value))
        shape, result = self.whole[name].shape, self.whole[node.output[0]].shape
        # A Squeeze without axes takes the batch axis away, which then counts as the first.
        pairs = zip(shape, x.shape, strict=True) if len(shape) == len(x.shape) else ()
        axis = next((i for i, (many, one) in enumerate(pairs) if many != one), 0) - len(shape)
        step = self.steps.get(name, 1)
        if node.op_type in ("Reshape", "Flatten"):
            axis, step = self._place(result, step * math.prod(shape[axis:][1:]))
        self.steps.update(dict.fromkeys(node.output, step))
        position = _SHAPES.get(node.op_type)
        if position and position in operands:
            target = torch.tensor(result)
            target[axis] //= self.rows
            return {**operands, position: literal(target)}
        if node.op_type in ("GRU", "LSTM", "RNN"):  # Of its constants, only states have a batch.
            states = {i: self._one(operands[i], -2, self.rows, 1) for i in {5, 6} & operands.keys()}
            return operands | states
        if -axis <= _ALIGNED.get(node.op_type, math.inf):
            return operands
        return {i: self._one(w, axis, shape[axis], step) for i, w in operands.items()}

    def _place(self, shape: Shape, stride: int) -> tuple[int, int]:
        """The axis and the step of a batch whose examples lie `stride` entries apart."""
        for axis in range(len(shape)):
            step, rest = divmod(stride, math.prod(shape[axis + 1 :]))
            if not rest and shape[axis] % (step * self.rows) == 0:
                return axis, step
        raise ValueError("it spreads the batch over several axes")

    def _one(self, w: Operand, axis: int, length: int, step: int) -> Operand:
        """One example's part of a constant, such as a mask, that is the same for all."""
        if isinstance(w, Value) or len(w.shape) < -axis or w.shape[axis] != length:
            return w
        first, *others = w.example.unflatten(axis, (-1, self.rows, step)).unbind(axis - 1)
        if not all(torch.equal(first, other) for other in others):
            raise ValueError("its constant differs between examples")
        return literal(first.flatten(axis - 1, axis))
