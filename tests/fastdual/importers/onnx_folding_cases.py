"""Nodes on constants, for every op that is folded. Each is tried in every opset that takes it.

An argument goes by its name in the standard, so it is an attribute or an input as the opset asks.
"""

import numpy as np
from onnx import TensorProto, helper

from tests.onnx_models import ints, scalar, weights

CASES = []
LONGEST = 2**63 - 1


def case(ops, *operands, outputs=1, **named):
    CASES.extend((op, operands, outputs, named) for op in ops.split())


def floats(*values):
    return np.array(values, np.float32)


def typed(name, *values):
    return np.array(values).astype(helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name)))


CUBE, IMAGE, TABLE = weights(2, 3, 4), weights(2, 4, 5, 6), weights(3, 4)
EDGES = floats(-100, -2.5, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2.5, 100)
WILD = floats(np.nan, np.inf, -np.inf, 0, 1)
TIES = floats([[1, 3, 3], [2, 2, 0]], [[3, 3, 3], [0, 1, 2]])
WHOLE, DIVISORS = ints(7, -7, 7, -7, 0, 2**53 + 1), ints(2, 2, -2, -2, 3, 1)
COUNTS = np.arange(-11, 13).reshape(2, 3, 4) * 3 % 17 - 9
TRUTHS = np.array([[True], [False]]), np.array([True, False])

ENTRYWISE = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
HardSigmoid HardSwish Identity LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign
Sin Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Clip"""
for x in (EDGES, scalar(0.75), EDGES.astype(np.float16), EDGES.astype(np.float64)):
    case(ENTRYWISE, x)
case("Abs Neg Sign Relu Identity BitwiseNot", WHOLE[:5].astype(np.int32))
case("Celu Elu HardSigmoid LeakyRelu Selu ThresholdedRelu", EDGES, alpha=1.5)
case("HardSigmoid", EDGES, beta=0.1)
case("Selu", EDGES, gamma=2.0)
case("Shrink", EDGES, lambd=1.0, bias=0.25)
case("Gelu", EDGES, approximate="tanh")
case("IsNaN IsInf", WILD)
case("IsInf", WILD, detect_negative=0)
case("IsInf", WILD, detect_positive=0)
for limits in ({"min": -1}, {"max": 1}, {"min": -1, "max": 2}, {"min": 2, "max": -1}):
    case("Clip", EDGES, **{name: scalar(limit) for name, limit in limits.items()})
case("Clip", WHOLE[:5], min=scalar(-1, np.int64))

PAIRWISE = "Add Sub Mul Div Max Min Equal Less LessOrEqual Greater GreaterOrEqual"
case(f"{PAIRWISE} Sum Mean Pow PRelu", CUBE, TABLE)
case(f"{PAIRWISE} Sum Mean Pow", EDGES[:, None], EDGES)
case(f"{PAIRWISE} Sum Mean Pow", scalar(10), scalar(0.7))
case(PAIRWISE, scalar(10, np.float16), scalar(0.7, np.float16))
case(f"{PAIRWISE} Mod BitwiseAnd BitwiseOr BitwiseXor", WHOLE[:5], DIVISORS[:5])
case("Add Sub Mul Div Mod", WHOLE, DIVISORS)
case("Max Min Sum Mean", TABLE[0], TABLE, CUBE)
case("Max Min Sum Mean", TABLE)
case("Mod", WHOLE[:5], DIVISORS[:5], fmod=1)
case("Mod", EDGES, scalar(-0.7), fmod=1)
case("Pow", ints(2, -3, 10), ints(3, 3, 0))
case("Pow", ints(2, 1, -1), ints(-1, -2, -3))
case("Pow", ints(2, 9, 10), floats(0.5, 0.5, 2))
case("Pow", EDGES, scalar(3, np.int64))
case("PRelu", weights(3, 3, 3), weights(3, 1))
case("PRelu", weights(3, 3, 3), weights(3))
case("And Or Xor Equal", *TRUTHS)
case("Not", TRUTHS[0])
case("Where", TRUTHS[0], floats(1, 2), scalar(-np.inf))
case("Where", TRUTHS[1], ints(1, 2), ints(3))
for direction in ("LEFT", "RIGHT"):
    case("BitShift", typed("UINT8", 1, 200, 16), typed("UINT8", 1, 2, 7), direction=direction)

for name in [
    "FLOAT",
    "DOUBLE",
    "FLOAT16",
    "BFLOAT16",
    "INT64",
    "INT32",
    "INT8",
    "BOOL",
    "FLOAT8E4M3FN",
    "FLOAT8E5M2",
]:
    for x in (floats(-2.7, -0.5, 0, 0.1, 1.5, 6.9999995, 100), ints(-3, 0, 1, 100), TRUTHS[1]):
        case("Cast", x, to=getattr(TensorProto, name))
        case("CastLike", x, typed(name, 1))
    case("Cast", typed(name, 0, 1, 3), to=TensorProto.FLOAT)
case("Cast", ints(300, -129), to=TensorProto.INT8)
case("Cast", floats(1e5, -1e5), to=TensorProto.FLOAT16)
for saturate in (0, 1):
    case("Cast", floats(1e5, -1e5), to=TensorProto.FLOAT8E5M2, saturate=saturate)
for name in ("INT8", "UINT8", "INT16", "INT4", "UINT4", "INT32", "FLOAT8E4M3FN"):
    zero = typed(name, 0 if name in ("INT32", "FLOAT8E4M3FN") else 2)
    whole = typed(name, [0, 1, 2, 3], [7, 6, 5, 4])
    for op, x in (("DequantizeLinear", whole), ("QuantizeLinear", floats(EDGES[:4], EDGES[7:]))):
        case(op, x, scalar(0.1))
        case(op, x, scalar(1), zero.reshape(()))
        case(op, x, floats(0.1), zero)
        case(op, x, floats(0.1, 0.2, 0.3, 1), zero.repeat(4))
        case(op, x, floats(0.1, 0.2), zero.repeat(2), axis=-2)
        case(op, x, floats([0.1, 0.2], [1, 2]), zero.repeat(4).reshape(2, 2), block_size=3)
case("DequantizeLinear", typed("INT8", -128, 127), scalar(0.1, np.float16), scalar(5, np.int8))
case("QuantizeLinear", EDGES, scalar(0.5), output_dtype=TensorProto.INT8)

REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
ReduceProd ReduceSum ReduceSumSquare"""
for x in (CUBE, CUBE.astype(np.float16)):
    case(REDUCTIONS, x)
    case(REDUCTIONS, x, axes=ints(-1, 0), keepdims=0)
    case(REDUCTIONS, x, axes=ints(1))
case(REDUCTIONS, CUBE, axes=ints())
case(REDUCTIONS, CUBE, noop_with_empty_axes=1)
case(REDUCTIONS, CUBE, axes=ints(), noop_with_empty_axes=1, keepdims=0)
case(REDUCTIONS, scalar(2))
case(REDUCTIONS, CUBE[:, :0], axes=ints(1))
case("ReduceLogSumExp", floats([1000, 1001], [-np.inf, 0]), axes=ints(1))
for x in (COUNTS, COUNTS.astype(np.int32)):
    case("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum", x, axes=ints(2))
case("ReduceMax ReduceMin", TIES > 1, axes=ints(2))
for axis in ({}, {"axis": 0}, {"axis": 1}, {"axis": -1}):
    case("Softmax LogSoftmax Hardmax ArgMax ArgMin LpNormalization Flatten", TIES, **axis)
    case("Softmax LogSoftmax", 100 * CUBE, **axis)
    case("ArgMax ArgMin", TIES, select_last_index=1, keepdims=0, **axis)
    case("LpNormalization", CUBE, p=1, **axis)
    case("TopK", TIES, outputs=2, k=ints(2), **axis)
    case("TopK", TIES, outputs=2, k=ints(2), largest=0, **axis)
    case("Unique", TIES, outputs=4, **axis)
    case("Unique", TIES[::-1], outputs=4, sorted=0, **axis)
    case("Unique", TIES[::-1], sorted=0, **axis)
    case("Compress", TIES, np.array([False, True]), **axis)
    case("OneHot", ints([0, -1], [5, -4]), scalar(3, np.int64), floats(0.1, 0.7), **axis)
    case("OneHot", floats(0.9, 2.5), floats(3.5), floats(0, 1), **axis)
    case("Gather", CUBE, ints([0, -1], [1, 0]), **axis)
    case("Gather", CUBE, scalar(-2, np.int64), **axis)
    case("Gather", CUBE, ints(), **axis)
    case("GatherElements", CUBE, ints([[0, -1], [1, 0]]), **axis)
    for reduction in ({}, *({"reduction": name} for name in ("add", "mul", "max", "min"))):
        case("ScatterElements", CUBE, ints([[0, -1], [1, 0]]), weights(1, 2, 2), **axis | reduction)
    case("Split", weights(4, 4, 4), outputs=2, **axis)
    case("Split", weights(5, 5, 5), outputs=3, num_outputs=3, **axis)
    case("Split", weights(4, 4, 4), outputs=3, split=ints(1, 0, 3), **axis)
    case("Concat", CUBE, CUBE, **axis)
    case("LayerNormalization RMSNormalization", CUBE, weights(4), **axis)
case("LpNormalization", floats([0, 0], [3, -4]))
case("Flatten", CUBE, axis=3)
case("Concat", ints(), ints(1, 2), axis=0)
for exclusive, reverse in np.ndindex(2, 2):
    for x in (CUBE, COUNTS.astype(np.int32)):
        case("CumSum", x, scalar(-2, np.int64), exclusive=exclusive, reverse=reverse)

for start in (-9, -3, -1, 0, 2, 9):
    for end in (-LONGEST, -99, -3, -1, 0, 2, 99):
        for step in (-2, -1, 1, 2):
            case("Slice", floats(1, 2, 3), ints(start), ints(end), ints(0), ints(step))
case("Slice", CUBE, starts=ints(1, -9), ends=ints(LONGEST, -1))
case("Slice", CUBE, starts=ints(1, 0), ends=ints(3, 1), axes=ints(-1, 0))
case("Slice", CUBE, starts=ints(-1, 0), ends=ints(-9, 3), steps=ints(-1, 2))
case("Reshape", CUBE, ints(0, -1))
case("Reshape", floats(1), ints())
case("Reshape", CUBE[:0], ints(3, 0), allowzero=1)
case("Expand", TABLE[:, :1], ints(2, 1, 4))
case("Expand", CUBE, ints(1))
case("Expand", TRUTHS[0], ints(2, 3))
case("Tile", TABLE, ints(2, 3))
case("Transpose Shape Size NonZero", TIES)
case("Shape Size", scalar(1))
case("NonZero", np.array([False, False]))
for ends in ({"start": 1}, {"end": -1}, {"start": -9, "end": 9}, {"end": -4}, {"end": 0}):
    case("Shape", CUBE, **ends)
case("Transpose", CUBE, perm=[1, 2, 0])
case("Squeeze", weights(1, 2, 1, 1))
case("Squeeze", weights(1, 2, 1, 1), axes=ints())
case("Squeeze Unsqueeze", weights(1, 2, 1, 1), axes=ints(2, 0))
case("Squeeze Unsqueeze", weights(1, 2, 1, 1), axes=ints(0, -1))
for upper in (0, 1):
    case("Trilu", CUBE, upper=upper)
    case("Trilu", CUBE, scalar(-1, np.int64), upper=upper)
for mode in ("constant", "edge", "reflect", "wrap"):
    case("Pad", TABLE, pads=ints(1, 2, 0, 1), mode=mode)
    case("Pad", TABLE, pads=ints(1, -1, -1, 2), mode=mode)
    case("Pad", TABLE, pads=ints(1, 2), axes=ints(-1), mode=mode)
case("Pad", TABLE, pads=ints(1, 0, 0, 1), value=0.5)
case("Pad", COUNTS, pads=ints(1, 0, 0, 0, 0, 1), constant_value=scalar(5, np.int64))
case("CenterCropPad", CUBE, ints(5, 2, 1))
case("CenterCropPad", CUBE, ints(7, 2), axes=[-1, 1])
case("GatherND", CUBE, ints([0, -1], [1, 2]))
case("GatherND", CUBE, ints([-1], [1]), batch_dims=1)
case("GatherND", CUBE, ints([[0], [1], [2]], [[3], [-1], [0]]), batch_dims=2)
case("ScatterND", CUBE, ints([0, -1], [1, 2]), weights(2, 4))
for reduction in ("add", "mul", "max", "min"):
    case("ScatterND", CUBE, ints([1, 2], [1, 2]), weights(2, 4), reduction=reduction)
case("DepthToSpace", IMAGE, blocksize=2)
case("DepthToSpace", weights(1, 8, 2, 3), blocksize=2, mode="CRD")
case("SpaceToDepth", weights(1, 2, 4, 6), blocksize=2)
case("Col2Im", weights(1, 8, 9), ints(4, 4), ints(2, 2))
case("Col2Im", weights(1, 4, 6), ints(4, 4), ints(2, 2), pads=[1, 0, 1, 0], strides=[2, 2])
case("ReverseSequence", CUBE, ints(1, 2, 2))
case("ReverseSequence", CUBE, ints(3, 1), batch_axis=0, time_axis=1)

case("Constant", value_float=0.1)
case("Constant", value_floats=[0.1, 0.7])
case("Constant", value_int=3)
case("Constant", value_ints=[3, -1])
case("ConstantOfShape", ints(2, 3))
case("ConstantOfShape", ints(), value=helper.make_tensor("", TensorProto.INT64, [1], [7]))
case("ConstantOfShape", ints(2), value=helper.make_tensor("", TensorProto.FLOAT, [1], [0.7]))
case("EyeLike", TABLE)
case("EyeLike", TABLE, k=-1, dtype=TensorProto.INT64)
for dtype in (np.float32, np.float64, np.int64):
    for ends in ((0, 10, 3), (5, -5, -2), (3, 0, 1)):
        case("Range", *(scalar(end, dtype) for end in ends))
for tenths in range(1, 15):
    for dtype in (np.float32, np.float64):
        case("Range", *(scalar(end, dtype) for end in (0.1, 0.1 + tenths / 10, 0.1)))
        case("Range", *(scalar(end, dtype) for end in (-0.3, tenths / 4, 0.05)))
        case("Range", *(scalar(end, dtype) for end in (0, tenths * 0.7, 0.7)))
for periodic in (0, 1):
    case("BlackmanWindow HammingWindow HannWindow", scalar(7, np.int64), periodic=periodic)

case("MatMul", CUBE, TABLE.T)
case("MatMul", TABLE[0], TABLE[1])
case("MatMul", COUNTS, COUNTS[0, 0])
case("Gemm", TABLE, TABLE.T)
case("Gemm", TABLE, TABLE, weights(3), transB=1, alpha=0.5, beta=2.0)
case("Gemm", TABLE, TABLE, weights(4, 1), transA=1, beta=0.0)
case("Einsum", CUBE, TABLE, equation="...ij, kj -> ...ki")
case("Einsum", TABLE, TABLE.T, equation="cb,ba")
case("Einsum", weights(3, 3), equation="ii->i")
case("Det", weights(2, 3, 3))
case("BatchNormalization", IMAGE, *weights(3, 4), weights(4) ** 2, epsilon=0.1)
case("InstanceNormalization", IMAGE, *weights(2, 4), epsilon=0.1)
case("GroupNormalization", IMAGE, *weights(2, 4), num_groups=2)
case("LayerNormalization", CUBE, *weights(2, 4), outputs=3, epsilon=0.1)
for x in (IMAGE, CUBE, weights(1, 2, 2, 3, 2)):
    case("GlobalAveragePool GlobalMaxPool", x)
for window in (
    {},
    {"strides": [2, 3], "pads": [1, 0, 1, 2]},
    {"dilations": [2, 1]},
    {"auto_pad": "VALID"},
    {"auto_pad": "SAME_UPPER", "strides": [2, 2]},
    {"auto_pad": "SAME_LOWER", "strides": [2, 2]},
):
    case("Conv", IMAGE, weights(6, 2, 2, 3), weights(6), group=2, **window)
    case("ConvTranspose", IMAGE, weights(4, 3, 2, 3), weights(6), group=2, **window)
    case("AveragePool MaxPool", IMAGE, kernel_shape=[2, 3], **window)
    case("AveragePool MaxPool", IMAGE, kernel_shape=[2, 3], ceil_mode=1, **window)
    case("AveragePool", IMAGE, kernel_shape=[2, 3], count_include_pad=1, **window)
case("Conv", CUBE, weights(2, 3, 2))
for signal in (weights(2, 4, 3, 1), weights(2, 4, 3, 2)):
    case("DFT", signal)
    case("DFT", signal, inverse=1, axis=scalar(2, np.int64))
    case("DFT", signal, scalar(6, np.int64), axis=scalar(1, np.int64))
case("DFT", weights(2, 5, 1), onesided=1)
HEADS = weights(1, 4, 3, 2), weights(1, 2, 3, 2), weights(1, 2, 3, 5)
case("Attention", *HEADS)
case("Attention", *HEADS, is_causal=1, scale=0.3)
case("Attention", *HEADS, weights(3, 3), softcap=0.5)
case("Attention", *HEADS, np.tri(3, dtype=bool))
MAP = weights(1, 2, 4, 5)
for mode in ("nearest", "linear", "cubic"):
    case("Resize", MAP, scales=floats(1, 1, 2, 1.4), mode=mode)
    for grid in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"):
        options = {"mode": mode, "coordinate_transformation_mode": grid}
        case("Resize", MAP, scales=floats(1, 1, 0.6, 1.4), **options)
        case("Resize", MAP, sizes=ints(1, 2, 7, 3), **options)
        case("Resize", MAP, sizes=ints(1, 2, 1, 10), **options)
for nearest in ("floor", "ceil", "round_prefer_ceil", "round_prefer_floor"):
    for grid in ("half_pixel", "asymmetric"):
        options = {"nearest_mode": nearest, "coordinate_transformation_mode": grid}
        case("Resize", MAP, sizes=ints(1, 2, 8, 15), **options)
        case("Resize", MAP, sizes=ints(1, 2, 6, 7), **options)
case("Resize", MAP, sizes=ints(1, 2, 7, 3), mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1)
case("Resize", MAP, sizes=ints(7, 3), axes=[3, 2], mode="linear")
for mode in ("nearest", "linear"):
    for scales in (floats(1, 1, 2, 3), floats(1, 1, 1.5, 1.4), floats(1, 1, 0.8, 0.6)):
        case("Resize Upsample", MAP, scales=scales, mode=mode)
for size in range(1, 24):
    case("Resize", weights(1, 14), sizes=ints(1, size), nearest_mode="floor")
case("Swish", EDGES)
case("Swish", EDGES, alpha=0.5)
for interleaved in (0, 1):
    case("RotaryEmbedding", weights(1, 2, 3, 4), *weights(2, 1, 3, 2), interleaved=interleaved)
    case(
        "RotaryEmbedding",
        weights(1, 3, 8),
        *weights(2, 5, 1),
        ints([4, 0, 1]),
        interleaved=interleaved,
        num_heads=2,
        rotary_embedding_dim=2,
    )
case("MeanVarianceNormalization", IMAGE)
case("MeanVarianceNormalization", IMAGE, axes=[1, 2])
case("LpPool", IMAGE, kernel_shape=[2, 3], strides=[2, 3], pads=[1, 0, 1, 2])
case("LpPool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, p=3)
case("LpPool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_LOWER")
case("LRN", IMAGE, size=3, alpha=0.5)
for corners in (0, 1):
    case("AffineGrid", weights(2, 2, 3), ints(2, 1, 3, 4), align_corners=corners)
case("MatMulInteger", typed("UINT8", [200, 3], [5, 255]), typed("UINT8", [9, 250], [0, 1]))
case("MatMulInteger", *[typed("UINT8", [200, 3], [5, 255])] * 2, *[scalar(9, np.uint8)] * 2)
for x in (CUBE, abs(CUBE), 0 * CUBE):
    case("DynamicQuantizeLinear", x, outputs=3)

for mode in ("linear", "cubic"):
    for grid in ("half_pixel", "pytorch_half_pixel", "asymmetric", "half_pixel_symmetric"):
        options = {"mode": mode, "coordinate_transformation_mode": grid}
        for outside in (0, 1):
            smoothed = options | {"antialias": 1, "exclude_outside": outside}
            case("Resize", IMAGE, sizes=ints(2, 4, 2, 4), **smoothed)
            case("Resize", IMAGE, scales=floats(1, 1, 0.7, 1.6), **smoothed)
        case("Resize", MAP, scales=floats(1, 1, 0.6, 1.7), **options)
    options = {"mode": mode, "coordinate_transformation_mode": "align_corners"}
    case("Resize", IMAGE, sizes=ints(2, 4, 3, 9), antialias=1, **options)
    for policy in ("not_larger", "not_smaller"):
        for sizes in (ints(7, 3), ints(2, 2), ints(9, 11)):
            case(
                "Resize", MAP, sizes=sizes, axes=[2, 3], mode=mode, keep_aspect_ratio_policy=policy
            )
for sizes in (ints(1, 2, 3, 7), ints(1, 2, 4, 1)):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    roi = floats(0, 0, 0.1, -0.3, 1, 1, 0.8, 1.2)
    case("Resize", MAP, roi, sizes=sizes + ints(0, 0, 2, 0), mode="linear", **options)
for mode in ("bilinear", "linear", "nearest", "bicubic", "cubic"):
    for padding in ("zeros", "border", "reflection"):
        for corners in (0, 1):
            options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
            case("GridSample", MAP, np.tanh(weights(1, 3, 4, 2)), **options)
            if "cubic" not in mode or padding != "border":
                case("GridSample", MAP, 1.5 * weights(1, 3, 4, 2), **options)
            case("GridSample", MAP, floats([[[0, 0], [-1, 1], [0.5, -0.5], [1, 0.25]]]), **options)
case("GridSample", weights(1, 2, 2, 3, 4), weights(1, 2, 2, 2, 3))
for kind, gates, usual in (("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3)):
    for direction, sides in (("forward", 1), ("reverse", 1), ("bidirectional", 2)):
        operands = weights(3, 2, 5), weights(sides, 4 * gates, 5), weights(sides, 4 * gates, 4)
        options = {"hidden_size": 4, "direction": direction, "outputs": 2 + (kind == "LSTM")}
        case(kind, *operands, **options | {"outputs": 1})
        options |= {"b": weights(sides, 8 * gates), "initial_h": weights(sides, 2, 4)}
        case(kind, *operands, **options)
        case(kind, *operands, sequence_lens=typed("INT32", 2, 3), **options)
        case(kind, *operands, activations=["Sigmoid", "Tanh", "Relu"][-usual:] * sides, **options)
        case(kind, *operands, clip=0.7, **options)
        names = ["Softplus", "Tanh", "Tanh"][:usual] * sides
        case(kind, *operands, clip=0.5, activations=names, **options)
        case(kind, *operands, input_forget=1, **options)
        for name in ("Affine", "HardSigmoid", "ScaledTanh", "Elu", "LeakyRelu", "Softsign"):
            numbers = {"activation_alpha": [0.3, 0.6], "activation_beta": [0.4, 0.9]}
            names = [name, "Tanh", "Sigmoid"][:usual] * sides
            case(kind, *operands, clip=1.0, activations=names, **numbers | options)
        case(kind, *operands, linear_before_reset=1, **options)
        case(kind, *operands, initial_c=-weights(sides, 2, 4), p=weights(sides, 12), **options)
for x in (IMAGE, CUBE):
    case("GlobalLpPool", x)
    case("GlobalLpPool", x, p=3)
for onesided in (0, 1):
    hop = scalar(3, np.int64)
    case("STFT", weights(2, 16, 1), hop, weights(6), onesided=onesided)
    case("STFT", weights(2, 16, 1), hop, weights(5), scalar(5, np.int64), onesided=onesided)
    case("STFT", weights(2, 16, 1), hop, frame_length=scalar(8, np.int64), onesided=onesided)
case("STFT", weights(1, 16, 2), hop, frame_length=scalar(8, np.int64), onesided=0)
for bins, length, rate in ((8, 16, 8192), (5, 64, 16000), (20, 400, 16000)):
    counts = (scalar(count, np.int64) for count in (bins, length, rate))
    case("MelWeightMatrix", *counts, scalar(20), scalar(rate / 2.1))
PLACES = ints([[[5, 7], [13, 15]]])
case("MaxUnpool", weights(1, 1, 2, 2), PLACES, kernel_shape=[2, 2], strides=[2, 2])
case(
    "MaxUnpool", weights(1, 1, 2, 2), PLACES, ints(1, 1, 5, 5), kernel_shape=[2, 2], strides=[2, 2]
)
REGIONS = floats([0, 0, 4, 3], [0.7, 1.2, 3.1, 2.4], [-2, -2, 7.3, 1]), ints(1, 0, 1)
for mode in ("avg", "max"):
    options = {"mode": mode, "output_height": 2, "output_width": 3}
    case("RoiAlign", IMAGE, *REGIONS, **options)
    case("RoiAlign", IMAGE, *REGIONS, sampling_ratio=2, spatial_scale=0.5, **options)
    case("RoiAlign", IMAGE, *REGIONS, coordinate_transformation_mode="output_half_pixel", **options)
case("DeformConv", MAP, weights(3, 2, 2, 2), weights(1, 8, 3, 4))
case(
    "DeformConv",
    *(MAP, weights(4, 1, 2, 2), weights(1, 16, 3, 3), weights(4), weights(1, 8, 3, 3)),
    **{"group": 2, "offset_group": 2, "strides": [2, 2], "pads": [1, 0, 1, 1]},
)
for reduction in ("none", "sum", "mean"):
    LOSSES = "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss"
    case(LOSSES, TABLE, ints(3, 0, 1), reduction=reduction)
    case(LOSSES, TABLE, ints(3, 0, 1), abs(weights(4)), reduction=reduction, ignore_index=0)
    case(LOSSES, CUBE, ints([2, 0, 1, 1], [0, -1, 2, 1]), reduction=reduction, ignore_index=-1)
case("SoftmaxCrossEntropyLoss", CUBE, ints([2, 0, 1, 1], [0, 0, 2, 1]), outputs=2)
BYTES, KERNEL = (abs(x * 60).astype(np.uint8) for x in (MAP, weights(4, 2, 2, 2)))
NINE = scalar(9, np.uint8)
for window in ({}, {"pads": [1, 0, 1, 2], "strides": [2, 1]}, {"auto_pad": "SAME_UPPER"}):
    case("ConvInteger", BYTES, KERNEL, **window)
    case("ConvInteger", BYTES, KERNEL, NINE, NINE, **window)
    for scale in (scalar(0.013), floats(0.011, 0.023, 0.0031, 0.047)):
        operands = BYTES, scalar(0.1), NINE, KERNEL, scale, NINE, scalar(0.37), NINE
        case("QLinearConv", *operands, **window)
        case("QLinearConv", *operands, typed("INT32", 500, -900, 0, 7), **window)
for scale in (scalar(0.37), scalar(0.037)):
    operands = BYTES[0, 0], scalar(0.1), NINE, BYTES[0, 1].T, scalar(0.013), NINE
    case("QLinearMatMul", *operands, scale, NINE)
BOXES = floats([[0, 0, 1, 1], [0, 0.1, 1, 1.1], [1, 2, 0, 0.9], [3, 3, 4, 4]]), weights(1, 2, 4)
for centred in (0, 1):
    case("NonMaxSuppression", *BOXES, ints(3), floats(0.4), center_point_box=centred)
    case("NonMaxSuppression", *BOXES, ints(2), floats(0.1), floats(0), center_point_box=centred)
for mode in ("linear", "circular"):
    case("TensorScatter", CUBE, weights(2, 2, 4), ints(1, 2 * (mode == "circular")), mode=mode)
case("TensorScatter", CUBE, weights(2, 3, 1), axis=-1)
for mode in ("TF", "IDF", "TFIDF"):
    options = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1, "mode": mode}
    options |= {
        "ngram_counts": [0, 2],
        "ngram_indexes": [0, 1, 2, 3],
        "weights": [0.5, 1.0, 2.0, 3.0],
    }
    case(
        "TfIdfVectorizer",
        ints([1, 2, 3, 1, 2], [3, 3, 2, 1, 0]),
        pool_int64s=[1, 3, 1, 2, 3, 1],
        **options,
    )
case("OptionalGetElement OptionalHasElement", TABLE)
for exclusive, reverse in np.ndindex(2, 2):
    case("CumProd", CUBE, scalar(-2, np.int64), exclusive=exclusive, reverse=reverse)
case("BitCast", TABLE, to=TensorProto.INT32)
case("BitCast", typed("INT32", 2**30, 0), to=TensorProto.FLOAT)
case("CausalConvWithState", CUBE, weights(3, 1, 2), outputs=2)
case(
    "CausalConvWithState",
    CUBE,
    weights(3, 1, 2),
    weights(3),
    weights(2, 3, 1),
    outputs=2,
    activation="silu",
)
case(
    "LinearAttention",
    *weights(3, 1, 3, 4),
    outputs=2,
    q_num_heads=2,
    kv_num_heads=2,
    update_rule="linear",
)
for rule in ("gated", "delta", "gated_delta"):
    options = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": rule, "scale": 0.3}
    options |= {"decay": -abs(weights(1, 3, 2))} if "gated" in rule else {}
    options |= {"beta": abs(weights(1, 3, 2))} if "delta" in rule else {}
    case("LinearAttention", *weights(3, 1, 3, 4), weights(1, 2, 2, 2), outputs=2, **options)
