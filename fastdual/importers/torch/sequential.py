"""Walks a plain `nn.Sequential` directly, which spares it the seconds that export takes to load."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastdual.graph.constants import parameter
from fastdual.importers.lower import lowering, spatial
from fastdual.importers.lower.builder import Value
from fastdual.importers.lower.nonlinear import elementwise
from fastdual.importers.torch import aten, nonlinear, registered, state
from fastdual.importers.torch import spatial as module_spatial
from fastdual.importers.torch.checks import DROPOUTS
from fastdual.layers.registry import REGISTERED


def is_plain(module: nn.Module) -> bool:
    """Whether `module` is a chain of stock or registered layers that do what their types say."""
    return (
        (type(module) is nn.Sequential or registered.op_of_module(module) is not None)
        and not state.global_hooks()
        # A stock layer may call a function that a user has taken over.
        and not any(r.function in aten.ON_ARGUMENTS for r in REGISTERED.values())
        and _is_stock(module)
    )


def _is_stock(layer: nn.Module) -> bool:
    patched = any(callable(value) for value in vars(layer).values())
    if patched or state.has_hooks(layer):
        return False
    if registered.op_of_module(layer):
        return True
    known = type(layer) is nn.Sequential or type(layer) in STOCK_MODULES
    return (
        known
        and not getattr(layer, "return_indices", False)
        and all(map(_is_stock, layer.children()))
    )


def lower(module: nn.Module, x: Value, example: Tensor) -> Value:
    paths = {layer: path for path, layer in module.named_modules()}
    for layer in _chain(module):
        path = paths[layer]
        x.builder.begin(path, state.describe(path, layer))
        if registered.op_of_module(layer):
            x = _registered(x, layer, path, example)
        else:
            x = STOCK_MODULES[type(layer)](x, layer, path)
        x.builder.name_result(x, path or str(registered.op_of_module(layer)))
    return x


def _registered(x: Value, layer: nn.Module, path: str, example: Tensor) -> Value:
    z = example.new_ones(x.shape)
    with state.on_copies(layer):
        result = layer(z)
    return registered.Call.observe(path, layer, (z,), {}, result).lower(x.builder, [x])


def _chain(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for layer in module:
            yield from _chain(layer)
    else:
        yield module


def _weights(layer: nn.Module, path: str, *names: str) -> list[Any]:
    """A `Constant` for each name, or None where the layer has no such tensor."""
    tensors = {name: getattr(layer, name) for name in names}
    return [None if t is None else parameter(f"{path}.{name}", t) for name, t in tensors.items()]


def _linear(x: Value, layer: nn.Linear, path: str) -> Value:
    return lowering.linear(x, *_weights(layer, path, "weight", "bias"))


def _conv(x: Value, layer: Any, path: str) -> Value:
    weight, bias = _weights(layer, path, "weight", "bias")
    padding = layer.padding
    if layer.padding_mode != "zeros":
        source = state.describe(path, layer)
        x.builder.begin(f"{path}.pad", source)
        sides = module_spatial.edges(padding, layer.kernel_size, layer.dilation)
        x, padding = spatial.pad(x, sides, layer.padding_mode), 0
        x.builder.begin(path, source)
    return module_spatial.conv(x, weight, bias, layer.stride, padding, layer.dilation, layer.groups)


def _conv_transpose(x: Value, layer: Any, path: str) -> Value:
    geometry = layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation
    weight, bias = _weights(layer, path, "weight", "bias")
    return module_spatial.conv_transpose(x, weight, bias, *geometry)


def _batch_norm(x: Value, layer: Any, path: str) -> Value:
    mean, variance, weight, bias = _weights(
        layer, path, "running_mean", "running_var", "weight", "bias"
    )
    return spatial.batch_norm(x, mean, variance, weight, bias, layer.eps)


def _average_pool(rank: int, x: Value, layer: Any, path: str) -> Value:
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.ceil_mode
    divisor = getattr(layer, "divisor_override", None)
    return module_spatial.average_pool(rank, x, *geometry, layer.count_include_pad, divisor)


def _adaptive_pool(rank: int, x: Value, layer: Any, path: str) -> Value:
    return module_spatial.adaptive_average_pool(rank, x, layer.output_size)


def _max_pool(rank: int, x: Value, layer: Any, path: str) -> Value:
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode
    return module_spatial.max_pool(rank, x, *geometry)


def _adaptive_max_pool(rank: int, x: Value, layer: Any, path: str) -> Value:
    return module_spatial.adaptive_max_pool(rank, x, layer.output_size)


def _layer_norm(x: Value, layer: nn.LayerNorm, path: str) -> Value:
    if x.shape[-len(layer.normalized_shape) :] != layer.normalized_shape:
        raise ValueError("the input has another shape")
    weight, bias = _weights(layer, path, "weight", "bias")
    return nonlinear.layer_norm(x, layer.normalized_shape, weight, bias, layer.eps)


def _softmax(x: Value, layer: nn.Softmax, path: str) -> Value:
    if layer.dim is None:
        raise ValueError("torch guesses the axis")
    return nonlinear.softmax(x, layer.dim)


def _reshape(x: Value, layer: nn.Module, path: str) -> Value:
    return lowering.reshape(x, layer(torch.empty(x.shape, device="cpu")).shape)


STOCK_MODULES: dict[type[nn.Module], Callable[..., Value]] = {
    nn.Linear: _linear,
    nn.ReLU: lambda x, *_: lowering.relu(x),
    nn.LeakyReLU: lambda x, layer, _: nonlinear.leaky_relu(x, layer.negative_slope),
    nn.PReLU: lambda x, layer, path: nonlinear.prelu(x, *_weights(layer, path, "weight")),
    **dict.fromkeys(
        (nn.Hardtanh, nn.ReLU6),
        lambda x, layer, _: nonlinear.clamp(x, layer.min_val, layer.max_val),
    ),
    nn.Hardsigmoid: lambda x, *_: nonlinear.hardsigmoid(x),
    nn.Hardswish: lambda x, *_: nonlinear.hardswish(x),
    nn.Tanh: lambda x, *_: elementwise("tanh", x),
    nn.Sigmoid: lambda x, *_: elementwise("sigmoid", x),
    nn.SiLU: lambda x, *_: nonlinear.silu(x),
    nn.GELU: lambda x, layer, _: nonlinear.gelu(x, layer.approximate),
    nn.Softmax: _softmax,
    nn.LayerNorm: _layer_norm,
    nn.MaxPool1d: partial(_max_pool, 1),
    nn.MaxPool2d: partial(_max_pool, 2),
    nn.MaxPool3d: partial(_max_pool, 3),
    nn.AdaptiveMaxPool1d: partial(_adaptive_max_pool, 1),
    nn.AdaptiveMaxPool2d: partial(_adaptive_max_pool, 2),
    nn.AdaptiveMaxPool3d: partial(_adaptive_max_pool, 3),
    nn.AvgPool1d: partial(_average_pool, 1),
    nn.AvgPool2d: partial(_average_pool, 2),
    nn.AvgPool3d: partial(_average_pool, 3),
    nn.AdaptiveAvgPool1d: partial(_adaptive_pool, 1),
    nn.AdaptiveAvgPool2d: partial(_adaptive_pool, 2),
    nn.AdaptiveAvgPool3d: partial(_adaptive_pool, 3),
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), _conv),
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), _conv_transpose),
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), _batch_norm),
    **dict.fromkeys((nn.Flatten, nn.Unflatten), _reshape),
    **dict.fromkeys((nn.Identity, *DROPOUTS), lambda x, *_: x),
}
