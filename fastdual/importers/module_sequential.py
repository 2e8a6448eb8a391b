"""Walks a plain `nn.Sequential` directly, which spares it the seconds that export takes to load."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from fastdual.constants import parameter
from fastdual.importers import lowering, lowering_spatial, module_spatial, module_state
from fastdual.importers.builder import Value
from fastdual.importers.module_checks import DROPOUTS


def is_plain(module: nn.Module) -> bool:
    """Whether `module` is a chain of stock layers, each of which does just what its type says."""
    return (
        type(module) is nn.Sequential
        and not module_state.global_hooks()
        and all(
            (type(layer) is nn.Sequential or type(layer) in LAYERS)
            and not module_state.has_hooks(layer)
            and not any(callable(value) for value in vars(layer).values())  # a patched method
            for layer in module.modules()
        )
    )


def lower(module: nn.Module, x: Value) -> Value:
    paths = {layer: path for path, layer in module.named_modules()}
    for layer in _chain(module):
        path = paths[layer]
        x.builder.begin(path, module_state.describe(path, layer))
        x = LAYERS[type(layer)](x, layer, path)
        x.builder.name_result(x, path)
    return x


def _chain(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.Sequential):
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
        source = module_state.describe(path, layer)
        x.builder.begin(f"{path}.pad", source)
        sides = module_spatial.edges(padding, layer.kernel_size, layer.dilation)
        x, padding = lowering_spatial.pad(x, sides, layer.padding_mode), 0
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
    return lowering.batch_norm(x, mean, variance, weight, bias, layer.eps)


def _average_pool(rank: int, x: Value, layer: Any, path: str) -> Value:
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.ceil_mode
    divisor = getattr(layer, "divisor_override", None)
    return module_spatial.average_pool(rank, x, *geometry, layer.count_include_pad, divisor)


def _adaptive_pool(rank: int, x: Value, layer: Any, path: str) -> Value:
    return module_spatial.adaptive_average_pool(rank, x, layer.output_size)


def _reshape(x: Value, layer: nn.Module, path: str) -> Value:
    return lowering.reshape(x, layer(torch.empty(x.shape, device="cpu")).shape)


LAYERS: dict[type[nn.Module], Callable[..., Value]] = {
    nn.Linear: _linear,
    nn.ReLU: lambda x, *_: lowering.relu(x),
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
