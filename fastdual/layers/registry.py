"""Which layer serves each op: the built-in ones, and those that users register."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from torch import nn

from fastdual.graph.node import LAYER_TYPES, L, Layer, checked_layer
from fastdual.layers.bilinear import Matmul, Normalise, Product
from fastdual.layers.convex import Exp, Reciprocal, Rsqrt, Sqrt, Square
from fastdual.layers.convolution import Conv, ConvTranspose
from fastdual.layers.dense import BatchedMatmul, Linear, ScaleShift
from fastdual.layers.maximum import Max
from fastdual.layers.mixing import Centre, Fourier
from fastdual.layers.relu import Relu
from fastdual.layers.sampled import Abs, Clamp, Gelu, LeakyRelu, Sigmoid, Tanh
from fastdual.layers.softmax import Differences, Softmax
from fastdual.layers.structure import Add, Concat, Gather, Permute, Reshape, Sum

_BUILT_IN: dict[str, type[Layer]] = {
    "abs": Abs,
    "add": Add,
    "batched_matmul": BatchedMatmul,
    "centre": Centre,
    "clamp": Clamp,
    "concat": Concat,
    "conv": Conv,
    "conv_transpose": ConvTranspose,
    "differences": Differences,
    "exp": Exp,
    "fourier": Fourier,
    "gather": Gather,
    "gelu": Gelu,
    "leaky_relu": LeakyRelu,
    "linear": Linear,
    "matmul": Matmul,
    "max": Max,
    "normalise": Normalise,
    "permute": Permute,
    "product": Product,
    "reciprocal": Reciprocal,
    "relu": Relu,
    "reshape": Reshape,
    "rsqrt": Rsqrt,
    "scale_shift": ScaleShift,
    "sigmoid": Sigmoid,
    "softmax": Softmax,
    "sqrt": Sqrt,
    "square": Square,
    "sum": Sum,
    "tanh": Tanh,
}
LAYER_TYPES.update(_BUILT_IN)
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
    """
    if not isinstance(op, str):
        raise ValueError('register needs a name; write @register("name", module=...)')
    if op == "input" or op in _BUILT_IN:
        raise ValueError(f"'{op}' is built in; override it for one call, with layers={{'{op}': …}}")
    if not (module is None or (isinstance(module, type) and issubclass(module, nn.Module))):
        raise ValueError("module must be a class of modules; write module=nn.Mish, without ()")
    if not all(isinstance(name, str | None) for name in (function, onnx)):
        raise ValueError('function and onnx must be names; write function="mish", onnx="Mish"')

    def add(layer: L) -> L:
        LAYER_TYPES[op] = checked_layer(op, layer)
        _registered[op] = Registration(module, function, onnx)
        return layer

    return add


def unregister(op: str) -> None:
    """Forget an op that `register` added."""
    if op not in _registered:
        raise ValueError(f"'{op}' was not added by register")
    del LAYER_TYPES[op], _registered[op]


def newest_op(matches: Callable[[Registration], bool]) -> str | None:
    """Of the registered ops that stand for the same thing, the last one wins."""
    return next((op for op, entry in reversed(_registered.items()) if matches(entry)), None)
