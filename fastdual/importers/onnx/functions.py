"""The standard defines many ops by simpler ones, so those need no lowering of their own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, version_converter

from fastdual.graph.tensors import Shape


def has_definition(op: str, opset: int) -> bool:
    if not onnx.defs.has(op, opset):
        return False
    newest: Any = onnx.defs.get_schema(op)
    return bool(newest.has_function or newest.has_context_dependent_function)


def definition(
    node: onnx.NodeProto, inputs: Mapping[str, tuple[np.dtype, Shape]], opset: int
) -> onnx.ModelProto:
    """A model with the inputs and outputs of `node`, made of the nodes that define its op."""
    typed = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
        for name, (dtype, shape) in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "definition", typed, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    # Most old versions of an op were never given a definition.
    model = version_converter.convert_version(model, onnx.defs.onnx_opset_version())
    return inliner.inline_selected_functions(
        model, [("", node.op_type)], inline_schema_functions=True
    )
