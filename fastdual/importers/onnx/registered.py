"""ONNX nodes that a layer of the user's stands for: `register(op, onnx=...)`."""

import numpy as np
import torch
from torch import Tensor

from fastdual.graph.constants import Constant, Evaluator
from fastdual.graph.errors import UnsupportedError
from fastdual.graph.node import Node
from fastdual.importers.lower import Value, per_example
from fastdual.importers.lower.builder import unbound
from fastdual.importers.onnx.call import Call, input_names
from fastdual.layers.registry import LAYERS, newest_op


def registered_op(node_type: str) -> str | None:
    """The newest op registered for a type. One of another domain matches with or without it."""
    names = (node_type, node_type.rpartition(".")[2])
    return newest_op(lambda entry: entry.onnx in names)


class RegisteredNode:
    """A registered layer as a function of its ONNX node's inputs, for one example."""

    def __init__(self, op: str, call: Call) -> None:
        self.op, self.call, names = op, call, input_names(call.op, call.opset)
        self._inputs = {i: x for i, x in call.operands.items() if isinstance(x, Value)}
        constants = {i: x for i, x in call.operands.items() if isinstance(x, Constant)}
        self._weights = {names.get(i, str(i)): x for i, x in constants.items()}

    def lower(self) -> Value:
        if self.call.outputs > 1:
            raise UnsupportedError(f"several outputs, as the layer '{self.op}' gives one")
        inputs, options = [*self._inputs.values()], self.call.attributes
        shape = self._forward([torch.zeros(x.shape, dtype=torch.float64) for x in inputs]).shape
        return self.call.builder.add(self.op, inputs, shape, self._weights, **options)

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        inputs = [arrays[position] for position in self._inputs]
        y = self._forward([torch.tensor(x, dtype=torch.float64, device="cpu") for x in inputs])
        return y.numpy().astype(inputs[0].dtype)

    def _forward(self, inputs: list[Tensor]) -> Tensor:
        weights, options = self._weights, self.call.attributes
        shapes = tuple(per_example(x.shape) for x in self._inputs.values())
        node = Node(self.op, self.op, shapes[0], (), shapes, options, weights)
        evaluate = Evaluator(unbound, torch.float64, torch.device("cpu"))
        layer = LAYERS[self.op](node, {key: evaluate(weight) for key, weight in weights.items()})
        y = layer.forward(*(x.reshape(-1, *shape) for x, shape in zip(inputs, shapes, strict=True)))
        if y.shape[1:] == shapes[0]:
            return y.reshape(inputs[0].shape)
        return y[0] if inputs[0].shape == shapes[0] else y
