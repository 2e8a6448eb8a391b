"""Walks a plain `nn.Sequential` directly, which spares it the seconds that export takes to load."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastdual.graph.constants import parameter
from fastdual.importers.lower import lowering, spatial
from fastdual.importers.lower.builder import Value
from fastdual.importers.torch import aten, registered, state
from fastdual.importers.torch import spatial as module_spatial
from fastdual.importers.torch.checks import DROPOUTS
from fastdual.layers.registry import REGISTERED

_ATEN = aten.FIRST_ONLY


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


def _stock(function: Callable[..., Value], attributes: str = "") -> Callable[..., Value]:
    """Lowers a layer by calling `function` on its input and on these attributes of it."""
    return lambda x, layer, path: function(x, *_attributes(layer, path, attributes))


def _attributes(layer: nn.Module, path: str, names: str) -> list[Any]:
    values = [(f"{path}.{name}", getattr(layer, name)) for name in names.split()]
    return [parameter(name, x) if isinstance(x, Tensor) else x for name, x in values]


def _conv(x: Value, layer: Any, path: str) -> Value:
    weight, bias = _attributes(layer, path, "weight bias")
    padding = layer.padding
    if layer.padding_mode != "zeros":
        source = state.describe(path, layer)
        x.builder.begin(f"{path}.pad", source)
        sides = module_spatial.edges(padding, layer.kernel_size, layer.dilation)
        x, padding = spatial.pad(x, sides, layer.padding_mode), 0
        x.builder.begin(path, source)
    return module_spatial.conv(x, weight, bias, layer.stride, padding, layer.dilation, layer.groups)


def _reshape(x: Value, layer: nn.Module, path: str) -> Value:
    return lowering.reshape(x, layer(torch.empty(x.shape, device="cpu")).shape)


def _spatial_modules(rank: int) -> dict[type[nn.Module], Callable[..., Value]]:
    window = "kernel_size stride padding"
    divisor = "divisor_override" if rank > 1 else ""
    lowerings = {
        "Conv": _conv,
        "ConvTranspose": _stock(
            module_spatial.conv_transpose,
            "weight bias stride padding output_padding groups dilation",
        ),
        "BatchNorm": _stock(spatial.batch_norm, "running_mean running_var weight bias eps"),
        "MaxPool": _stock(partial(module_spatial.max_pool, rank), f"{window} dilation ceil_mode"),
        "AvgPool": _stock(
            partial(module_spatial.average_pool, rank),
            f"{window} ceil_mode count_include_pad {divisor}",
        ),
        "AdaptiveMaxPool": _stock(partial(module_spatial.adaptive_max_pool, rank), "output_size"),
        "AdaptiveAvgPool": _stock(_ATEN[f"adaptive_avg_pool{rank}d"], "output_size"),
    }
    return {getattr(nn, f"{name}{rank}d"): function for name, function in lowerings.items()}


STOCK_MODULES: dict[type[nn.Module], Callable[..., Value]] = {
    nn.Linear: _stock(lowering.linear, "weight bias"),
    nn.ReLU: _stock(_ATEN["relu"]),
    nn.LeakyReLU: _stock(_ATEN["leaky_relu"], "negative_slope"),
    nn.PReLU: _stock(_ATEN["prelu"], "weight"),
    **dict.fromkeys((nn.Hardtanh, nn.ReLU6), _stock(_ATEN["hardtanh"], "min_val max_val")),
    nn.Hardsigmoid: _stock(_ATEN["hardsigmoid"]),
    nn.Hardswish: _stock(_ATEN["hardswish"]),
    nn.Tanh: _stock(_ATEN["tanh"]),
    nn.Sigmoid: _stock(_ATEN["sigmoid"]),
    nn.SiLU: _stock(_ATEN["silu"]),
    nn.GELU: _stock(_ATEN["gelu"], "approximate"),
    nn.Softmax: _stock(_ATEN["softmax"], "dim"),
    nn.LayerNorm: _stock(_ATEN["layer_norm"], "normalized_shape weight bias eps"),
    **{kind: function for rank in (1, 2, 3) for kind, function in _spatial_modules(rank).items()},
    **dict.fromkeys((nn.Flatten, nn.Unflatten), _reshape),
    **dict.fromkeys((nn.Identity, *DROPOUTS), lambda x, *_: x),
}
