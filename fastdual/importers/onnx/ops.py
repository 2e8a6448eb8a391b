"""The table of ONNX ops, and the lowerings of those that do arithmetic."""

import math
from collections.abc import Callable
from functools import partial, reduce

import torch
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype as np_type

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Operand, Value, lowering
from fastdual.importers.lower.nonlinear import max_over, maximum, minimum
from fastdual.importers.lower.spatial import batch_norm
from fastdual.importers.onnx import ops_entrywise as entrywise
from fastdual.importers.onnx import ops_fourier as fourier
from fastdual.importers.onnx import ops_layout as layout
from fastdual.importers.onnx import ops_nonlinear as nonlinear
from fastdual.importers.onnx import ops_reduction as reduction
from fastdual.importers.onnx import ops_sampling as sampling
from fastdual.importers.onnx import ops_scatter as scatter
from fastdual.importers.onnx import ops_spatial as spatial
from fastdual.importers.onnx.call import Call, Lowering
from fastdual.importers.onnx.folding import as_run
from fastdual.importers.onnx.ops_einsum import einsum
from fastdual.importers.onnx.ops_recurrent import recurrence

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def _binary(operation: Callable[[Operand, Operand], Operand]) -> Lowering:
    return lambda call: operation(call.operands[0], call.operands[1])


def _variadic(operation: Callable[[Operand, Operand], Value], call: Call) -> Operand:
    activations_first = sorted(call.operands.values(), key=lambda x: isinstance(x, Constant))
    return reduce(operation, activations_first)


def _gemm(call: Call) -> Operand:
    """alpha·A B + beta·C, where A and B may be stored transposed."""
    a, b, c = call.operands[0], call.operands[1], call.operands.get(2)
    alpha, beta = call.attributes["alpha"], call.attributes["beta"]
    a = lowering.transpose(a) if len(a.shape) > 1 and call.attributes.get("transA") else a
    c = lowering.scaled(c, beta) if c and beta else None
    if isinstance(a, Value) and isinstance(b, Constant):
        rows = b if call.attributes["transB"] else lowering.permute(b, (1, 0))
        weight = lowering.scaled(rows, alpha)
        if isinstance(c, Constant) and c.shape in (weight.shape[:1], (1, weight.shape[0])):
            return lowering.linear(a, weight, derive(torch.flatten, c))
        product: Operand = lowering.linear(a, weight)
    else:
        b = lowering.permute(b, (1, 0)) if call.attributes.get("transB") else b
        product = lowering.scaled(lowering.matmul(a, b), alpha)
    return lowering.add(product, c) if c else product


def _batch_norm(call: Call) -> Value:
    if call.attributes.get("training_mode") or call.outputs > 1:
        raise UnsupportedError("training mode (call model.eval() before exporting)")
    if not call.attributes.get("spatial", 1):
        raise UnsupportedError("spatial=0")
    weight, bias, mean, variance = map(call.constant, range(1, 5))
    return batch_norm(call.x, mean, variance, weight, bias, call.attributes["epsilon"])


def _dropout(call: Call) -> list[Operand]:
    training = call.optional(2)
    if training and training.example.any():
        raise UnsupportedError("training mode (call model.eval() before exporting)")
    return [call.operands[0], literal(torch.ones(call.operands[0].shape, dtype=torch.bool))]


def _cast(call: Call) -> Value:
    """Bounds hold over the reals, where a cast between floats changes nothing."""
    like = call.operands.get(1)
    if isinstance(like, Constant) and as_run(like).dtype not in map(np_type, FLOAT_TYPES):
        raise UnsupportedError(f"a cast to {as_run(like).dtype}")
    if not like and call.attributes["to"] not in FLOAT_TYPES:
        raise UnsupportedError(f"a cast to {TensorProto.DataType.Name(call.attributes['to'])}")
    return call.x


def _shape(call: Call) -> Constant:
    axes = slice(call.attributes.get("start"), call.attributes.get("end"))
    return literal(torch.tensor(call.x.shape[axes], dtype=torch.int64))


LOWERINGS: dict[str, Lowering] = {
    **entrywise.LOWERINGS,
    **reduction.LOWERINGS,
    **dict.fromkeys(("GRU", "LSTM", "RNN"), recurrence),
    "Add": _binary(lowering.add),
    "Attention": nonlinear.attention,
    "AveragePool": spatial.pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": nonlinear.clip,
    "Col2Im": scatter.col2im,
    "Compress": layout.compress,
    "Concat": lambda call: lowering.concat([*call.operands.values()], call.attributes["axis"]),
    "Conv": spatial.conv,
    "ConvTranspose": spatial.conv,
    "DeformConv": sampling.deform_conv,
    "DFT": fourier.dft,
    "Div": _binary(lowering.divide),
    "Dropout": _dropout,
    "Einsum": einsum,
    "Expand": layout.expand,
    "Flatten": layout.flatten,
    "Gather": fourier.gather,
    "GatherElements": layout.gather_elements,
    "GatherND": layout.gather_nd,
    "Gelu": nonlinear.gelu,
    "Gemm": _gemm,
    "GlobalAveragePool": partial(spatial.global_pool, lowering.mean_over),
    "GlobalMaxPool": partial(spatial.global_pool, max_over),
    "GridSample": sampling.grid_sample,
    "GroupNormalization": nonlinear.group_norm,
    "HardSigmoid": nonlinear.hard_sigmoid,
    "Identity": lambda call: call.x,
    "InstanceNormalization": nonlinear.instance_norm,
    "IsNaN": nonlinear.is_nan,
    "LayerNormalization": partial(nonlinear.layer_norm, centred=True),
    "LeakyRelu": nonlinear.leaky_relu,
    "LpPool": spatial.pool,
    "MatMul": _binary(lowering.matmul),
    "Max": partial(_variadic, maximum),
    "MaxPool": spatial.pool,
    "MaxUnpool": scatter.max_unpool,
    "Mean": lambda call: lowering.scaled(_variadic(lowering.add, call), 1 / len(call.operands)),
    "Min": partial(_variadic, minimum),
    "Mul": _binary(lowering.multiply),
    "Neg": lambda call: lowering.scaled(call.x, -1.0),
    "Pad": spatial.pad,
    "PRelu": nonlinear.leaky_relu,
    "Reshape": layout.reshape,
    "Resize": sampling.resize,
    "ReverseSequence": layout.reverse_sequence,
    "RMSNormalization": partial(nonlinear.layer_norm, centred=False),
    "RoiAlign": sampling.roi_align,
    "Scatter": scatter.scatter_elements,
    "ScatterElements": scatter.scatter_elements,
    "ScatterND": scatter.scatter_nd,
    "Shape": _shape,
    "Size": lambda call: literal(torch.tensor(math.prod(call.x.shape))),
    "Slice": layout.take_slice,
    "Softmax": nonlinear.softmax,
    "Split": layout.split,
    "Squeeze": layout.squeeze,
    "STFT": fourier.stft,
    "Sub": _binary(lowering.subtract),
    "Sum": partial(_variadic, lowering.add),
    "TensorScatter": scatter.tensor_scatter,
    "Tile": layout.tile,
    "Transpose": layout.transpose,
    "Trilu": layout.triangle,
    "Unsqueeze": layout.unsqueeze,
    "Upsample": sampling.resize,
    "Where": nonlinear.where,
}
