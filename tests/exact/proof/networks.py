"""Small networks for the checker's tests, and short ways to call it."""

import json

import numpy as np
import onnx

from exact.proof import NotProved, parse_certificate, read_onnx, recheck
from exact.proof.domains import Domains
from exact.proof.forward import Forms
from exact.proof.hints import Hints, least_area
from exact.proof.layers import Rows
from exact.proof.stored import load
from tests.onnx_models import make_model, op, save

DOUBLE = onnx.TensorProto.DOUBLE


def model_of(folder, layers):
    ops, last = [], "x"
    for index, (weight, bias) in enumerate(layers):
        weight, bias = np.array(weight, dtype=float), np.array(bias, dtype=float)
        ops.append(op("Gemm", last, weight, bias, out=f"z{index}", transB=1))
        ops.append(op("Relu", f"z{index}", out=(last := f"r{index}")))
    shape, output = [1, np.shape(layers[0][0])[1]], f"z{len(layers) - 1}"
    return read_onnx(save(folder, make_model(shape, *ops[:-1], outputs=[output], dtype=DOUBLE)))


def proved(model, document):
    try:
        return recheck(model, parse_certificate(json.dumps(document), model)).min()
    except (NotProved, ValueError):
        return None


def enclosed(model, lower, upper, rows, forward=False):
    """The box of each layer, and a backward bound on each row of the output."""
    domains = Domains.of(model, lower[None], upper[None])
    with np.errstate(all="ignore"):
        boxes = domains.sweep(Forms(domains, 0).narrow if forward else lambda relu: None)
    start, zeros = Rows(np.arange(model.outputs), rows.T), np.zeros(len(rows))
    passes = np.zeros(len(rows), int)
    hints = Hints(least_area)
    return boxes, domains.least(len(boxes) - 1, start, (zeros, zeros), passes, hints, passes)


def written_out(text):
    """The certificate's document, with lists in place of its packed arrays."""
    return json.loads(json.dumps(load(text), default=lambda array: array.unpacked().tolist()))
