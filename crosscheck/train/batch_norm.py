"""BatchNorm as an aid to training: put in before it, and folded into the weights after it."""

from collections import OrderedDict

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

from fastdual.importers import BATCH_NORMS


def with_batch_norm(model: nn.Module) -> nn.Module:
    """A BatchNorm before each ReLU of `mlp` or `cnn`."""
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


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, BATCH_NORMS)]
