"""How far another runtime's result of a node may lie from ours.

IEEE 754 fixes how + − × ÷, square roots and casts are rounded. It leaves open the order of a sum,
and the last bits of a function such as Log. These are estimates, and no bounds.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from numpy import ndarray

from fastdual.importers.onnx.call import attribute_values
from fastdual.importers.onnx.reference import is_floating, run_node


def ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Any op that is not among these has leeway.
_FIXED = ops(
    """
    Abs Add BitCast Cast CastLike CenterCropPad Clip Compress Concat Constant ConstantOfShape
    DepthToSpace DequantizeLinear Div DynamicQuantizeLinear Expand Flatten Gather GatherElements
    GatherND GlobalMaxPool Identity LeakyRelu Max MaxPool MaxUnpool Min Mod Mul Neg OneHot
    OptionalGetElement Pad PRelu Range Reciprocal ReduceMax ReduceMin Relu Reshape ReverseSequence
    Shrink Slice SpaceToDepth Split Sqrt Squeeze Sub TensorScatter ThresholdedRelu Tile TopK
    Transpose Trilu Unique Unsqueeze Where
    """
)
_REDUCING_SUMS = ops("ReduceMean ReduceSum")
_MEANS = ops("AveragePool GlobalAveragePool Mean ReduceMean")
_PRODUCTS = ops("Conv ConvTranspose Einsum Gemm MatMul ReduceSumSquare")
_SUMS = _MEANS | _PRODUCTS | ops("Col2Im CumSum ReduceL1 ReduceSum ScatterElements ScatterND Sum")
# Runtimes approximate these, so they need not reach their limits where we do.
_SATURATING = ops("Erf Erfc Gelu Mish Sigmoid Softplus Swish Tanh")
# These add a constant inside, so a small result is no more accurate than a large one.
_SHIFTED = ops("Celu Cos Elu Gelu HardSigmoid HardSwish Mish Selu Sigmoid Softplus Swish")
_ENTRYWISE = _SATURATING | _SHIFTED
_ENTRYWISE |= ops("Acos Acosh Asin Asinh Atan Atanh Cosh Exp Expm1 Log Log1p Pow")
_ENTRYWISE |= ops("Sin Sinh Softsign Tan")
_NEVER_CANCELLING = ops("CumProd GlobalLpPool LpNormalization LpPool ReduceL2 ReduceProd Softmax")
# Their later operands are places, which must stay in the types of the file.
_SAMPLING = ops("GridSample MelWeightMatrix Resize RoiAlign Upsample")
_SHORT_BITS = 12
_LARGEST_WHOLE = 2**24


def has_leeway(node: onnx.NodeProto) -> bool:
    if node.op_type in ("GridSample", "Resize", "Upsample"):
        usual = "linear" if node.op_type == "GridSample" else "nearest"
        return attribute_values(node.attribute).get("mode", usual) != "nearest"
    if node.op_type in ("ScatterElements", "ScatterND"):
        return attribute_values(node.attribute).get("reduction") in ("add", "mul")
    return node.op_type not in _FIXED


def leeway(
    node: onnx.NodeProto, arrays: dict[str, ndarray], results: Sequence[ndarray], opset: int
) -> list[ndarray]:
    """For each entry of each result. It is 0 where nothing is rounded, as in a sum of counts."""
    names = node.input[:1] if node.op_type in _SAMPLING else arrays
    wide = {n: arrays[n].astype(np.float64) for n in names if is_floating(arrays[n].dtype)}
    operands = [wide[name] for name in node.input if name in wide]
    found = []
    for result, real in zip(results, run_node(node, arrays | wide, opset), strict=True):
        own = result.astype(np.float64)
        # Half precision works in float32, and its last rounding shows in the error.
        working = np.finfo(np.float64 if result.dtype == np.float64 else np.float32)
        eps = float(working.eps)
        error = abs(own - real)
        terms = 1 if node.op_type in _ENTRYWISE else _terms(node.op_type, operands, own)
        if node.op_type in _SUMS:
            sizes = {name: abs(x) for name, x in wide.items()}
            size = abs(run_node(node, arrays | sizes, opset)[0])
            exact = _sums_exactly(node.op_type, operands, size, terms, eps)
            amount = eps * ((1 + math.log2(terms)) * abs(own) + size)
        else:
            exact = _is_short(own) & _has_short_operands(node.op_type, operands)
            amount = eps * (2 + math.log2(terms)) * _size(node.op_type, operands, own)
        if node.op_type in _REDUCING_SUMS and result.itemsize > 2 and operands[0].size:
            error = np.maximum(error, abs(_one_by_one(node, arrays).reshape(own.shape) - real))
        amount = amount + abs(own) * (abs(own) < working.tiny)  # A runtime may flush it to 0.
        amount = np.where(exact & (error == 0), 0, amount + 2 * error)
        found.append(np.where(np.isfinite(amount) & is_floating(result.dtype), amount, 0))
    return found


def _terms(op: str, operands: Sequence[ndarray], result: ndarray) -> float:
    """About how many entries go into one entry of the result."""
    count = max((x.size for x in operands), default=1)
    if op in ("Gemm", "MatMul"):
        return max(math.sqrt(operands[0].size * operands[1].size / max(result.size, 1)), 1)
    reduces = op.startswith(("Reduce", "Global"))
    return max(count / max(result.size, 1) if reduces else count, 1)


def _size(op: str, operands: Sequence[ndarray], result: ndarray) -> ndarray:
    if op in _SHIFTED:
        return np.maximum(abs(result), 0.5)
    if op in _ENTRYWISE | _NEVER_CANCELLING:
        return abs(result)
    return np.array(max(abs(x[np.isfinite(x)]).max(initial=0) for x in (*operands, result)))


def _one_by_one(node: onnx.NodeProto, arrays: dict[str, ndarray]) -> ndarray:
    """A long sum drifts furthest if each term is added to the total of those before it."""
    x, attributes = arrays[node.input[0]], attribute_values(node.attribute)
    axes = arrays[node.input[1]].tolist() if any(node.input[1:]) else attributes.get("axes")
    axes = axes or ([] if attributes.get("noop_with_empty_axes") else range(x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    total = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(-1, count).cumsum(1)[:, -1]
    return total / count if node.op_type in _MEANS else total


def _sums_exactly(
    op: str, operands: Sequence[ndarray], size: ndarray, terms: float, eps: float
) -> ndarray:
    """Whether every partial sum is a float, in whatever order the terms come."""
    grains = [min(_grain(x).min(initial=1), 1) for x in operands]
    if op == "ReduceSumSquare":
        grains *= 2
    grain = math.prod(grains) if op in _PRODUCTS else min(grains)
    return size * (terms if op in _MEANS else 1) <= 2 * grain / eps


def _has_short_operands(op: str, operands: Sequence[ndarray]) -> ndarray:
    if op == "BlackmanWindow":  # Its own coefficients are not.
        return np.array(False)
    if op in _SATURATING:
        return operands[0] == 0
    if op in _ENTRYWISE:
        return np.all(np.broadcast_arrays(*map(_is_short, operands)), axis=0)
    return np.array(all(_is_short(x).all() for x in operands))


def _is_short(x: ndarray) -> ndarray:
    grain = _grain(x)
    return (abs(x) <= grain * 2**_SHORT_BITS) | ((grain >= 1) & (abs(x) <= _LARGEST_WHOLE))


def _grain(x: ndarray) -> ndarray:
    """The largest power of two of which each entry is a multiple."""
    fraction, exponent = np.frexp(np.where(np.isfinite(x), x, 0))
    digits = np.ldexp(fraction, 53).astype(np.int64)
    return np.where(digits == 0, np.inf, np.ldexp((digits & -digits).astype(float), exponent - 53))
