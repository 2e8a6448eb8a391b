"""The networks that `dualcheck train` knows by name, and users' own."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

from crosscheck.common.user_code import load_function, one_line
from fastdual.graph import Shape
from fastdual.models import FourierTransformer, PatchEmbedding, Transformer

# The Transformers have one block of this width, on a grid of patches. Their norms only subtract
# the mean: LayerNorm's boxes soon fill its whole range, and then pass no gradient.
GRID, WIDTH = 4, 32
BLOCK: dict[str, Any] = {"norm": "centre", "norm_first": True, "pooling": "flatten"}


def mlp(shape: Shape, classes: int) -> nn.Module:
    """Three hidden layers of 100 units."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    for i, inputs in enumerate((math.prod(shape), 100, 100), start=1):
        layers |= {f"fc{i}": nn.Linear(inputs, 100), f"relu{i}": nn.ReLU()}
    return nn.Sequential(layers | {"fc4": nn.Linear(100, classes)})


def cnn(shape: Shape, classes: int) -> nn.Module:
    """Convolutions of 16 and 32 channels (4×4, stride 2), then 100 units: Wong & Kolter (2018)."""
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise ValueError(
            f"cnn takes images (channels, height, width) of at least 4×4, not the shape {shape}; "
            "save x in that shape, or use mlp"
        )
    channels, height, width = shape
    layers = OrderedDict(
        conv1=nn.Conv2d(channels, 16, kernel_size=4, stride=2, padding=1),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(16, 32, kernel_size=4, stride=2, padding=1),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(32 * (height // 4) * (width // 4), 100),
        relu3=nn.ReLU(),
        fc2=nn.Linear(100, classes),
    )
    return nn.Sequential(layers)


def with_batch_norm(model: nn.Module) -> nn.Module:
    """A BatchNorm before each ReLU of `mlp` or `cnn`, as an aid to training."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for name, layer in model.named_children():
        if isinstance(layer, nn.ReLU):
            before = next(reversed(layers.values()))
            kind = nn.BatchNorm2d if isinstance(before, nn.Conv2d) else nn.BatchNorm1d
            layers[name.replace("relu", "norm")] = kind(len(before.get_parameter("weight")))
        layers[name] = layer
    return nn.Sequential(layers)


def folded(model: nn.Module) -> nn.Module:
    """The same function without BatchNorm: each is folded into the layer before it."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for name, layer in model.named_children():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            name, before = layers.popitem()
            if isinstance(before, nn.Linear):
                layer = fuse_linear_bn_eval(before, layer)
            else:
                assert isinstance(before, nn.Conv2d)
                layer = fuse_conv_bn_eval(before, layer)
        layers[name] = layer
    return nn.Sequential(layers).eval()


def transformer(shape: Shape, classes: int) -> nn.Module:
    """Attention. It can afford only interval training, which needs a ReLU right on the patches."""
    patches, body = _patches(shape), Transformer(GRID**2, WIDTH, classes, **BLOCK)
    return nn.Sequential(OrderedDict(patches=patches, relu=nn.ReLU(), body=body))


def fourier_transformer(shape: Shape, classes: int) -> nn.Module:
    """Fourier mixing. All before the block's ReLUs is affine, so their boxes are exact."""
    patches, body = _patches(shape), FourierTransformer(GRID**2, WIDTH, classes, gain=0.3, **BLOCK)
    return nn.Sequential(OrderedDict(patches=patches, body=body))


def _patches(shape: Shape) -> nn.Module:
    if len(shape) != 3 or shape[1] != shape[2] or shape[1] % GRID:
        raise ValueError(
            f"the Transformers take square images whose side is a multiple of {GRID}, not the "
            f"shape {shape}; build one for it from fastdual.models, and give file.py:function"
        )
    return PatchEmbedding(shape[0], shape[1] // GRID, WIDTH)


# Each takes the shape of an example, with a channel axis if it is an image, and the classes.
ARCHITECTURES: dict[str, Callable[[Shape, int], nn.Module]] = {
    "mlp": mlp,
    "cnn": cnn,
    "transformer": transformer,
    "fourier-transformer": fourier_transformer,
}


def own_model(spec: str) -> nn.Module:
    """What the function in `module:function` or `file.py:function` returns."""
    function = load_function(spec, "architecture", ARCHITECTURES, "")
    try:
        model = function()
    except Exception as error:
        raise ValueError(
            f"the architecture {spec!r} does not load ({one_line(error)}); "
            "give a working function that takes no arguments"
        ) from error
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise ValueError(
            f"{spec} is no function that returns a torch.nn.Module with weights to train; give one"
        )
    return model
