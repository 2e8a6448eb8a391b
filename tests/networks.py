"""Small seeded networks, and the helpers that the tests share."""

import math
import random
from itertools import pairwise

import torch
from torch import nn

import fastdual

FAMILIES = ("dense", "convolutional", "residual")


class Lambda(nn.Module):
    """`function(x, *modules)` as a module."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def linear(weight, bias=None, dtype=torch.float64):
    weight = torch.tensor(weight, dtype=dtype)
    layer = nn.Linear(weight.shape[1], weight.shape[0], dtype=dtype)
    bias = torch.zeros(len(weight)) if bias is None else torch.tensor(bias, dtype=dtype)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


def interval(lower, upper, dtype=torch.float64):
    """The region [lower, upper] of a network with one input."""
    return fastdual.Box(torch.tensor([[lower]], dtype=dtype), torch.tensor([[upper]], dtype=dtype))


def ends(bounds):
    return bounds.lower.item(), bounds.upper.item()


def mlp(*widths):
    layers = [nn.Linear(widths[0], widths[1])]
    for inputs, outputs in pairwise(widths[1:]):
        layers += [nn.ReLU(), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers)


def random_network(family, depth, seed):
    """A float64 network with `depth` ReLU layers and three outputs, and its input's shape."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, shape = {"dense": _dense, "convolutional": _convolutional, "residual": _residual}[
        family
    ](rng, depth)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # The default initialisation shrinks signals, which leaves deep neurons stable.
            parameter *= 2.0 if name.endswith("weight") else 0.5
    return model.double().eval(), shape


def random_region(shape, seed, batch=1, kinds=("inf", "box", "clipped", "l1", "clipped l1")):
    kind = kinds[seed % len(kinds)]
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(batch, *shape, generator=generator, dtype=torch.float64)
    eps = 0.05 + 0.4 * torch.rand(batch, generator=generator, dtype=torch.float64)
    if kind == "box":
        return fastdual.Box(x - 0.4 * x.flip(-1), x + 0.1)
    p, factor = {"l1": (1, 4), "l2": (2, 2)}.get(kind[-2:], (math.inf, 1))
    return fastdual.Ball(x, factor * eps, p, clip=(0, 1) if "clipped" in kind else None)


def sample(region, count):
    """Points of a region, many on its boundary: (count, batch, *shape)."""
    lower, upper = region.hull() if isinstance(region, fastdual.Ball) else region
    share = (3 * torch.rand(count, *lower.shape, dtype=lower.dtype) - 1).clamp(0, 1)
    points = torch.lerp(lower, upper, share)
    if isinstance(region, fastdual.Box) or region.p == math.inf:
        return points
    step = points - region.x
    length = step.flatten(2).norm(region.p, 2).reshape(count, *region.radius().shape)
    return region.x + step * (region.radius() / length.clamp(min=1e-30)).clamp(max=1)


def _dense(rng, depth):
    widths = [rng.randint(2, 7) for _ in range(depth + 1)]
    return mlp(*widths, 3), (widths[0],)


def _convolutional(rng, depth):
    shape = (rng.randint(1, 2), rng.randint(4, 6), rng.randint(4, 5))
    layers, x = [], torch.zeros(1, *shape)
    for _ in range(depth):
        padding = rng.randint(0, 1)
        kernel = min(rng.randint(2, 3), min(x.shape[2:]) + 2 * padding)
        stride = 2 if max(x.shape[2:]) > 4 else rng.randint(1, 2)
        layers += [nn.Conv2d(x.shape[1], rng.randint(1, 3), kernel, stride, padding), nn.ReLU()]
        x = layers[-2](x)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(x.numel(), 3)), shape


def _residual(rng, depth):
    if rng.random() < 0.5:
        shape = (rng.randint(3, 6),)
        blocks = [nn.Linear(shape[0], shape[0]) for _ in range(depth + 1)]
    else:
        shape = (2, 4, 3)
        blocks = [nn.Conv2d(2, 2, rng.choice([1, 3]), padding="same") for _ in range(depth + 1)]
    skips = [rng.randint(0, index) for index in range(depth)]

    def forward(x, head, first, *rest):
        values = [first(x)]
        for block, skip in zip(rest, skips, strict=True):
            values.append(block(values[-1].relu()) + values[skip])
        return head(values[-1].flatten(1))

    return Lambda(forward, nn.Linear(math.prod(shape), 3), *blocks), shape
