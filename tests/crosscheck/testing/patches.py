"""Correct layers as users write them, and the same with a fault on one small patch of boxes."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from fastdual.layers import LAYERS, Curve, Elementwise, Fused, Lines, Vector


def elu_slope(z):
    return z.clamp(max=0).exp()


def elu_chord(lower, upper):
    wide = upper - lower > 1e-9
    rise, run = F.elu(upper) - F.elu(lower), (upper - lower).where(wide, 1.0)
    slope = torch.where(wide, rise / run, elu_slope(upper))
    return slope, F.elu(lower) - slope * lower


def elu_tangent(z):
    return elu_slope(z), F.elu(z) - elu_slope(z) * z


class Elu(Curve):
    def forward(self, z):
        return F.elu(z)

    def planes(self, lower, upper):
        tangents = [elu_tangent(z) for z in (lower, (lower + upper) / 2, upper)]
        return tangents, [elu_chord(lower, upper)]


class SlidingElu(Elementwise):
    def forward(self, z):
        return F.elu(z)

    def lines(self, lower, upper, alpha):
        ends = zip(elu_tangent(lower), elu_tangent(upper), strict=True)
        return Lines(*((1 - alpha) * a + alpha * b for a, b in ends), *elu_chord(lower, upper))

    def alpha(self, policy, lower, upper):
        return torch.full_like(lower, 0.5)

    def interval(self, lower, upper):
        return F.elu(lower), F.elu(upper)


class LogSumExp(Vector):
    """The one plane below touches at a point that is neither a corner nor the centre."""

    def forward(self, z):
        return z.logsumexp(-1)

    def planes(self, lower, upper):
        touch = lower + 0.3 * (upper - lower)
        slope = touch.softmax(-1)
        return [(slope, self.forward(touch) - (slope * touch).sum(-1))], [(0, self.forward(upper))]


class SquaredLength(Fused):
    """v̂‖z‖² − 2v̂c·z = v̂(‖z − c‖² − ‖c‖²), for the box's centre c."""

    def forward(self, z):
        return z.square().sum(-1)

    def backward(self, v, box):
        h = v.relu() * self.forward(box.radius) - v * self.forward(box.centre)
        return (2 * v[..., None] * box.centre,), h.flatten(2).sum(2)


def faulty_layers(l, u, size=(0.5, 0.3), depth=0.01):
    """By name, layers that are wrong by `depth` where l and u are just above these values."""

    def slip(lower, upper):
        inside = (lower > l) & (lower < l + size[0]) & (upper > u) & (upper < u + size[1])
        return depth * inside.to(lower.dtype)

    def moved(planes, index, by):
        return [(a, b + by if i == index else b) for i, (a, b) in enumerate(planes)]

    class CurveChord(Elu):
        def planes(self, lower, upper):
            below, above = super().planes(lower, upper)
            return below, moved(above, 0, -slip(lower, upper))

    class CurveTangent(LAYERS["tanh"]):
        def planes(self, lower, upper):
            below, above = super().planes(lower, upper)
            return moved(below, 2, slip(lower, upper)), above

    class ElementwiseChord(SlidingElu):
        def lines(self, lower, upper, alpha):
            lines = super().lines(lower, upper, alpha)
            return replace(lines, upper_offset=lines.upper_offset - slip(lower, upper))

    class ElementwiseAlpha(SlidingElu):
        def lines(self, lower, upper, alpha):
            lines = super().lines(lower, upper, alpha)
            by = slip(lower, upper) * ((alpha > 0.6) & (alpha < 0.7))
            return replace(lines, upper_offset=lines.upper_offset - by)

    class Image(SlidingElu):
        def interval(self, lower, upper):
            return F.elu(lower) + slip(lower, upper), F.elu(upper)

    class FreeSlopes(Elu):
        def offsets_of(self, slope, lower, upper):
            least, most = super().offsets_of(slope, lower, upper)
            return least, most - slip(lower, upper)

    class VectorCorner(LAYERS["max"]):
        def planes(self, lower, upper):
            below, above = super().planes(lower, upper)
            return below, moved(above, 3, -slip(lower, upper)[..., 0])

    class VectorInside(LogSumExp):
        def planes(self, lower, upper):
            below, above = super().planes(lower, upper)
            return moved(below, 0, slip(lower, upper)[..., 0]), above

    class Product(LAYERS["product"]):
        def over(self, x, y):
            family, by = super().over(x, y), slip(*x) * (y.lower > 1)

            class Slipped(type(family)):
                def relax(self, alpha):
                    planes = super().relax(alpha)
                    return replace(planes, upper_offset=planes.upper_offset - by)

            return Slipped(**vars(family))

    class FusedStep(SquaredLength):
        def backward(self, v, box):
            handed, h = super().backward(v, box)
            return handed, h - (v.relu() * slip(*box)[..., 0]).flatten(2).sum(2)

    layers = (CurveChord, CurveTangent, ElementwiseChord, ElementwiseAlpha, Image, FreeSlopes)
    layers += (VectorCorner, VectorInside, Product, FusedStep)
    return {layer.__name__: layer for layer in layers}
