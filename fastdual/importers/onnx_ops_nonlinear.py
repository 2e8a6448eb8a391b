"""Lowerings of ONNX's nonlinear ops."""

import math

from fastdual.importers import lowering, lowering_nonlinear
from fastdual.importers.builder import Value
from fastdual.importers.onnx_call import Call
from fastdual.importers.onnx_ops_layout import axis_of


def softmax(call: Call) -> Value:
    x = call.x
    if call.opset >= 13:
        return lowering_nonlinear.softmax(x, axis_of(call.attributes.get("axis", -1), len(x.shape)))
    # Before opset 13 it runs over `axis` and all the later axes together.
    leading = x.shape[: axis_of(call.attributes.get("axis", 1), len(x.shape))]
    rows = lowering.reshape(x, (*leading, math.prod(x.shape[len(leading) :])))
    return lowering.reshape(lowering_nonlinear.softmax(rows, -1), x.shape)
