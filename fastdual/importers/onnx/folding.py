"""Computes the ONNX nodes whose inputs are all constants.

Each runs in the file's own types, where 10 × 0.7 is 7 in float32 and not 6.9999999. Whatever jumps
is taken from that run. The other ops run again in float64, since bounds hold over the reals.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx
import torch
from torch import Tensor

from fastdual.graph.constants import Constant
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.onnx.reference import is_floating, run_node

# An op belongs in one of these only with cases that test it against onnxruntime, or against torch
# if it is too new for that.
CONTINUOUS = frozenset(
    """
    Abs Acos Acosh Add AffineGrid Asin Asinh Atan Atanh Attention AveragePool BatchNormalization
    CausalConvWithState Celu CenterCropPad Clip Col2Im Compress Concat Conv ConvTranspose Cos Cosh
    CumProd CumSum DeformConv DepthToSpace Det DFT Div Einsum Elu Erf Erfc Exp Expand Expm1 Flatten
    Gather GatherElements GatherND GeGLU Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool
    GroupNormalization GRU HardSigmoid HardSwish Identity InstanceNormalization LayerNormalization
    LeakyRelu LinearAttention Log Log1p LogCumSumExp LogSoftmax LpNormalization LpPool LRN LSTM
    MatMul Max MaxPool MaxUnpool Mean MeanVarianceNormalization Min Mish Mul Neg
    NegativeLogLikelihoodLoss OptionalGetElement Pad Pow PRelu Reciprocal ReduceL1 ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
    Relu Reshape ReverseSequence RMSNormalization RNN RotaryEmbedding ScatterElements ScatterND Selu
    Sigmoid Sin Sinh Slice Softmax SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split Sqrt
    Squeeze STFT Sub Sum SwiGLU Swish Tan Tanh TensorScatter Tile Transpose Trilu Unsqueeze Where
    """.split()  # noqa: SIM905
)
AS_RUN = frozenset(
    """
    And ArgMax ArgMin BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow
    Cast CastLike Ceil Constant ConstantOfShape ConvInteger DequantizeLinear DynamicQuantizeLinear
    Equal EyeLike Floor Greater GreaterOrEqual GridSample HammingWindow HannWindow Hardmax IsInf
    IsNaN Less LessOrEqual MatMulInteger MelWeightMatrix Mod NonMaxSuppression NonZero Not OneHot
    OptionalHasElement Or QLinearConv QLinearMatMul QuantizeLinear Range Resize RoiAlign Round Shape
    Shrink Sign Size TfIdfVectorizer ThresholdedRelu TopK Unique Upsample Xor
    """.split()  # noqa: SIM905
)
FOLDED = CONTINUOUS | AS_RUN
_PACKED_INTEGERS = ("int2", "uint2", "int4", "uint4")


@dataclass(frozen=True, eq=False)
class FileConstant(Constant):
    """A literal, together with the array that a runtime holds in its place."""

    array: np.ndarray = field(kw_only=True)


def stored(array: np.ndarray) -> Constant:
    array = np.array(array)
    return FileConstant(_tensor(array), array=array)


def as_run(constant: Constant) -> np.ndarray:
    return constant.array if isinstance(constant, FileConstant) else constant.example.numpy()


def fold(node: onnx.NodeProto, constants: Mapping[str, Constant], opset: int) -> list[Constant]:
    arrays = {name: as_run(constant) for name, constant in constants.items()}
    results = run_node(node, arrays, opset)
    if node.op_type in ("Cast", "CastLike") and results[0].dtype.name in _PACKED_INTEGERS:
        raise UnsupportedError(f"a cast to {results[0].dtype}, which runtimes round differently")
    if node.op_type in AS_RUN or not is_floating(results[0].dtype):
        return [stored(result) for result in results]
    # Whether an exponent is whole decides whether a negative base has a power.
    exponent = node.input[1:] if node.op_type == "Pow" else ()
    for name, constant in constants.items():
        if constant.example.is_floating_point() and name not in exponent:
            arrays[name] = constant.example.double().numpy()
    return [*map(_with_real_value, results, run_node(node, arrays, opset))]


def _with_real_value(array: np.ndarray, real: np.ndarray) -> Constant:
    """An overflow is a jump too, and so is the edge of a function's domain."""
    if not is_floating(array.dtype):
        return stored(array)
    rounded = array.astype(np.float64)
    value = np.where(np.isfinite(rounded) & np.isfinite(real), real, rounded)
    return FileConstant(torch.from_numpy(value), array=array)


def _tensor(array: np.ndarray) -> Tensor:
    """Types that torch lacks, such as int4 and the float8s, go into one that holds their values."""
    if array.dtype.kind in "OSU":
        raise UnsupportedError("a tensor of strings")
    if not issubclass(array.dtype.type, np.number | np.bool_):
        array = array.astype(np.float32 if is_floating(array.dtype) else np.int64)
    return torch.from_numpy(array)
