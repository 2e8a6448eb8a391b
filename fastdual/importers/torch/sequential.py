"""Walks a plain `nn.Sequential` directly, which spares it the seconds that export takes to load."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastdual.graph.constants import parameter
from fastdual.importers.lower import Value, lowering, spatial
from fastdual.importers.torch import aten, registered, state
from fastdual.importers.torch.checks import DROPOUTS
from fastdual.importers.torch.folding import op_name
from fastdual.importers.torch.spatial import edges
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
            x = _stock(x, layer, path)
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


def _stock(x: Value, layer: Any, path: str) -> Value:
    """Lower the layer's op. The layer holds that op's arguments, under the same names."""
    op = STOCK_MODULES[type(layer)]
    if op is _ATEN.view.default:
        return lowering.reshape(x, layer(torch.empty(x.shape, device="cpu")).shape)
    names = [entry.name for entry in op._schema.arguments[1:] if entry.name not in aten.IGNORED]
    # ELU's op has two more arguments, which the layer leaves at their defaults.
    arguments = {
        name: getattr(layer, name) for name in (names[:1] if op is _ATEN.elu.default else names)
    }
    if getattr(layer, "padding_mode", "zeros") != "zeros":
        source = state.describe(path, layer)
        x.builder.begin(f"{path}.pad", source)
        sides = edges(layer.padding, layer.kernel_size, layer.dilation)
        x, arguments["padding"] = spatial.pad(x, sides, layer.padding_mode), 0
        x.builder.begin(path, source)
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            arguments[name] = parameter(f"{path}.{name}", value)
    result = aten.ON_ARGUMENTS[op_name(op)](x, *arguments.values())
    return result[0] if isinstance(result, tuple) else result


_ATEN = torch.ops.aten
_NAMED_AS_THEIR_OPS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ReLU, nn.PReLU, nn.SiLU, nn.GELU),
    *(nn.Tanh, nn.Sigmoid, nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Mish, nn.Softplus),
    *(nn.ELU, nn.SELU, nn.CELU, nn.Softshrink),
)
# The op that each stock layer calls.
STOCK_MODULES: dict[type[nn.Module], Any] = {
    **{kind: getattr(_ATEN, kind.__name__.lower()).default for kind in _NAMED_AS_THEIR_OPS},
    nn.LeakyReLU: _ATEN.leaky_relu.default,
    nn.LogSigmoid: _ATEN.log_sigmoid.default,
    nn.ReLU6: _ATEN.hardtanh.default,
    nn.Softmax: _ATEN.softmax.int,
    nn.LayerNorm: _ATEN.layer_norm.default,
    nn.ConvTranspose1d: _ATEN.conv_transpose1d.default,
    nn.ConvTranspose2d: _ATEN.conv_transpose2d.input,
    nn.ConvTranspose3d: _ATEN.conv_transpose3d.input,
    **dict.fromkeys((nn.Flatten, nn.Unflatten), _ATEN.view.default),
    **dict.fromkeys((nn.Identity, *DROPOUTS), _ATEN.alias.default),
}
for n in (1, 2, 3):
    STOCK_MODULES |= {
        getattr(nn, f"BatchNorm{n}d"): _ATEN._native_batch_norm_legit_no_training.default,
        getattr(nn, f"MaxPool{n}d"): getattr(_ATEN, f"max_pool{n}d").default,
        getattr(nn, f"AvgPool{n}d"): getattr(_ATEN, f"avg_pool{n}d").default,
        getattr(nn, f"AdaptiveMaxPool{n}d"): getattr(_ATEN, f"adaptive_max_pool{n}d").default,
        getattr(nn, f"AdaptiveAvgPool{n}d"): getattr(_ATEN, f"adaptive_avg_pool{n}d").default,
    }
