"""Which layer serves each op: the built-in ones, and those that users register."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from torch import nn

from fastdual.graph.node import (
    BUILT_IN_TYPES,
    LAYER_TYPES,
    USERS_TYPES,
    L,
    Layer,
    UsersOp,
    checked_layer,
)
from fastdual.layers.activations import Elu, Hardswish, Mish, Silu, Softplus, Softsign
from fastdual.layers.bilinear import Normalise, Product
from fastdual.layers.convex import Exp, Reciprocal, Rsqrt, Sqrt, Square
from fastdual.layers.convolution import Conv, ConvTranspose
from fastdual.layers.dense import BatchedMatmul, Linear, ScaleShift
from fastdual.layers.functions import Acosh, Asinh, Atanh, Cosh, Erf, Log, Logit, Power, Sinh
from fastdual.layers.jumps import Ceil, Floor, Round, Shrink, Sign, Step, Threshold, Trunc
from fastdual.layers.long_softmax import LogShares, LogSumExp, Shares
from fastdual.layers.matmul import Matmul
from fastdual.layers.maximum import Max
from fastdual.layers.mixing import Centre, Fourier
from fastdual.layers.relu import Relu
from fastdual.layers.sampled import Abs, Clamp, Gelu, LeakyRelu, Sigmoid, Softshrink, Tanh
from fastdual.layers.softmax import Differences, Softmax
from fastdual.layers.sparse import Sparse
from fastdual.layers.structure import Add, Concat, Gather, Permute, Reshape, Sum
from fastdual.layers.trigonometric import Asin, Atan, Cos, Sin, Tan

_BUILT_IN: dict[str, type[Layer]] = {
    "abs": Abs,
    "acosh": Acosh,
    "add": Add,
    "asin": Asin,
    "asinh": Asinh,
    "atan": Atan,
    "atanh": Atanh,
    "batched_matmul": BatchedMatmul,
    "ceil": Ceil,
    "centre": Centre,
    "clamp": Clamp,
    "concat": Concat,
    "conv": Conv,
    "conv_transpose": ConvTranspose,
    "cos": Cos,
    "cosh": Cosh,
    "differences": Differences,
    "elu": Elu,
    "erf": Erf,
    "exp": Exp,
    "floor": Floor,
    "fourier": Fourier,
    "gather": Gather,
    "gelu": Gelu,
    "hardswish": Hardswish,
    "leaky_relu": LeakyRelu,
    "linear": Linear,
    "log": Log,
    "log_shares": LogShares,
    "log_sum_exp": LogSumExp,
    "logit": Logit,
    "matmul": Matmul,
    "max": Max,
    "mish": Mish,
    "normalise": Normalise,
    "permute": Permute,
    "power": Power,
    "product": Product,
    "reciprocal": Reciprocal,
    "relu": Relu,
    "reshape": Reshape,
    "round": Round,
    "rsqrt": Rsqrt,
    "scale_shift": ScaleShift,
    "shares": Shares,
    "shrink": Shrink,
    "sigmoid": Sigmoid,
    "sign": Sign,
    "silu": Silu,
    "sin": Sin,
    "sinh": Sinh,
    "softmax": Softmax,
    "softplus": Softplus,
    "softshrink": Softshrink,
    "softsign": Softsign,
    "sparse": Sparse,
    "sqrt": Sqrt,
    "square": Square,
    "step": Step,
    "sum": Sum,
    "tan": Tan,
    "tanh": Tanh,
    "threshold": Threshold,
    "trunc": Trunc,
}
BUILT_IN_TYPES.update(_BUILT_IN)
BUILT_IN: Mapping[str, type[Layer]] = MappingProxyType(_BUILT_IN)
# The first release's ops. Users may have given any other name to a layer of their own.
_RESERVED = {
    *("abs", "add", "batched_matmul", "centre", "clamp", "concat", "conv", "conv_transpose"),
    *("differences", "exp", "fourier", "gather", "gelu", "input", "leaky_relu", "linear"),
    *("matmul", "max", "normalise", "permute", "product", "reciprocal", "relu", "reshape"),
    *("rsqrt", "scale_shift", "sigmoid", "softmax", "sqrt", "square", "sum", "tanh"),
}
LAYERS: Mapping[str, type[Layer]] = MappingProxyType(LAYER_TYPES)


@dataclass(frozen=True)
class Registration:
    """What a user's op stands for in a model."""

    module: type[nn.Module] | None
    function: str | None
    onnx: str | None


_registered: dict[str, Registration] = {}
REGISTERED: Mapping[str, Registration] = MappingProxyType(_registered)


def register(
    op: str,
    *,
    module: type[nn.Module] | None = None,
    function: str | None = None,
    onnx: str | None = None,
) -> Callable[[L], L]:
    """A class decorator that makes a layer the dual of a new op. A second call replaces the first.

    module: each call of such a module becomes one node, with its tensors as `weights`.
    function: the name of a torch function, such as "mish".
    onnx: the type of an ONNX node, such as "Mish".

    For these, the layer takes precedence over a built-in one.
    """
    if not isinstance(op, str):
        raise ValueError('register needs a name; write @register("name", module=...)')
    if op in _RESERVED:
        raise ValueError(f"'{op}' is built in; override it for one call, with layers={{'{op}': …}}")
    if not (module is None or (isinstance(module, type) and issubclass(module, nn.Module))):
        raise ValueError("module must be a class of modules; write module=nn.Mish, without ()")
    if not all(isinstance(name, str | None) for name in (function, onnx)):
        raise ValueError('function and onnx must be names; write function="mish", onnx="Mish"')

    def add(layer: L) -> L:
        USERS_TYPES[op] = checked_layer(op, layer)
        _registered[UsersOp(op)] = Registration(module, function, onnx)
        return layer

    return add


def unregister(op: str) -> None:
    """Forget an op that `register` added."""
    if op not in _registered:
        raise ValueError(f"'{op}' was not added by register")
    del USERS_TYPES[op], _registered[op]


def newest_op(matches: Callable[[Registration], bool]) -> str | None:
    """Of the registered ops that stand for the same thing, the last one wins."""
    return next((op for op, entry in reversed(_registered.items()) if matches(entry)), None)
