"""A user's layer of each kind, written as a user would: with no thought for rounding."""

from contextlib import contextmanager

import torch

from fastdual import layers


class RunningSum(layers.Affine):
    def forward(self, z):
        return (z * self.weights["scale"]).cumsum(-1) + self.weights["shift"]


class QuarterRelu(layers.Elementwise):
    def forward(self, z):
        return z.maximum(z / 4)

    def lines(self, lower, upper, alpha):
        share = self.alpha("wong-kolter", lower, upper)
        below = torch.where(self.is_relaxed(lower, upper), alpha, share)
        offset = 0.75 * share * (-lower).relu()
        return layers.Lines(
            0.25 + 0.75 * below, torch.zeros_like(offset), 0.25 + 0.75 * share, offset
        )

    def alpha(self, policy, lower, upper):
        if policy == "crown":
            return (upper > -lower).to(upper.dtype)
        width = upper.relu() + (-lower).relu()
        return upper.relu() / (width + (width == 0))

    def interval(self, lower, upper):
        return self.forward(lower), self.forward(upper)

    def is_relaxed(self, lower, upper):
        return (lower < 0) & (upper > 0)


class Cosh(layers.Curve):
    def forward(self, z):
        return z.cosh()

    def planes(self, lower, upper):
        middle = (lower + upper) / 2
        slope = middle.sinh()
        highest = torch.maximum(lower.cosh() - slope * lower, upper.cosh() - slope * upper)
        return [(0, 1), (slope, middle.cosh() - slope * middle)], [(slope, highest)]


class Silu(layers.Smooth):
    curvature = 0.5

    def forward(self, z):
        return z * z.sigmoid()


class Shrink(layers.PiecewiseLinear):
    def forward(self, z):
        return z - z.clamp(-0.5, 0.5)

    def kinks(self):
        return [-0.5, 0.5]


class SquaredNorm(layers.Vector):
    def forward(self, z):
        return z.square().sum(-1)

    def planes(self, lower, upper):
        slope = lower + upper
        return [(0, 0), (slope, -self.forward(slope / 2))], [(slope, -(lower * upper).sum(-1))]


class AbsMinus(layers.Fused):
    def forward(self, a, b):
        return a.abs() - b

    def backward(self, v, *boxes):
        lower, upper = boxes[0]
        handed = v * (lower + upper).sign()
        corners = lower, upper, torch.zeros_like(lower).clamp(lower, upper)
        h = torch.stack([v * z.abs() - handed * z for z in corners]).amax(0)
        return (handed, -v), h.flatten(2).sum(2)


USER_LAYERS = {
    "user_affine": RunningSum,
    "user_curve": Cosh,
    "user_elementwise": QuarterRelu,
    "user_fused": AbsMinus,
    "user_piecewise": Shrink,
    "user_smooth": Silu,
    "user_vector": SquaredNorm,
}


@contextmanager
def registered():
    for op, layer in USER_LAYERS.items():
        layers.register(op)(layer)
    try:
        yield
    finally:
        for op in USER_LAYERS:
            layers.unregister(op)
