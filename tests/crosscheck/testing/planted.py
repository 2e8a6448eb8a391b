"""Layers with one bug each. They borrow their parents' cases, so none gets a hint."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from fastdual import Interval
from fastdual.layers import LAYERS, Lines
from fastdual.layers.bilinear import McCormick, Side


class ReluOffsetSign(LAYERS["relu"]):
    def lines(self, lower, upper, alpha):
        right = super().lines(lower, upper, alpha)
        return replace(right, upper_offset=-right.upper_offset)


class ReluNanGradient(LAYERS["relu"]):
    def lines(self, lower, upper, alpha):
        unstable = (lower < 0) & (upper > 0)
        s = torch.where(unstable, upper / (upper - lower), (lower >= 0).to(lower.dtype))
        return Lines(alpha.where(unstable, s), s.new_zeros(()), s, s * (-lower).relu())


class ReluNarrowBoxAsPoint(LAYERS["relu"]):
    def lines(self, lower, upper, alpha):
        return super().lines(lower, upper.where(upper - lower > 1e-6, lower), alpha)


class ReciprocalSwappedEnds(LAYERS["reciprocal"]):
    def interval(self, lower, upper):
        return self.forward(lower), self.forward(upper)


class SqrtTakenForConvex(LAYERS["sqrt"]):
    def planes_inside(self, lower, upper):
        return super().planes_inside(lower, upper)[::-1]


class FourierMissingConjugate(LAYERS["fourier"]):
    def transpose(self, v):
        options = self.node.options
        count = math.prod(v.shape[axis] for axis in options["axes"])
        spectrum = count * torch.fft.ifftn(v, dim=options["axes"])
        return (options["scale"] * getattr(spectrum, options["part"]),)


class FourierMissingRoot(LAYERS["fourier"]):
    def transpose(self, v):
        spectrum = torch.fft.fftn(v, dim=self.node.options["axes"])
        return (getattr(spectrum, self.node.options["part"]),)


class FourierMagnitudeWithoutAbs(LAYERS["fourier"]):
    def magnitude(self, radius):
        return self.forward(radius).abs()


class GeluTakenForMonotone(LAYERS["gelu"]):
    def interval(self, lower, upper):
        return self.forward(lower), self.forward(upper)


class GeluOfTheWrongForm(LAYERS["gelu"]):
    def forward(self, z):
        return F.gelu(z, approximate="tanh")


class GeluCurvatureTooSmall(LAYERS["gelu"]):
    curvature = 0.6


class SoftmaxWrongAxis(LAYERS["softmax"]):
    def planes(self, lower, upper):
        return super().planes(lower.mT, upper.mT)


class DifferencesTransposeSign(LAYERS["differences"]):
    def transpose(self, v):
        return (-super().transpose(v)[0],)


class _SwappedCorners(McCormick):
    def relax(self, alpha):
        right = super().relax(alpha)
        return replace(right, upper=Side(right.upper.x, right.lower.y))


class ProductWrongCorners(LAYERS["product"]):
    def over(self, x, y):
        return _SwappedCorners(**vars(super().over(x, y)))


class MatmulImageFromTwoCorners(LAYERS["matmul"]):
    def image(self, x, y):
        first, second = x.lower @ y.lower, x.upper @ y.upper
        return Interval(first.minimum(second), first.maximum(second))


class MaxTrustsTheLeader(LAYERS["max"]):
    """Takes the entry with the greatest lower end to win wherever it also has the greatest u."""

    def planes(self, lower, upper):
        below, above = super().planes(lower, upper)
        leader = F.one_hot(lower.argmax(-1), lower.shape[-1]).to(lower.dtype)
        wins = lower.argmax(-1) == upper.argmax(-1)
        slope, offset = above[0]
        return below, [(leader.where(wins[..., None], slope), offset.where(~wins, 0.0)), *above[1:]]


class ExpChordCancelsInFloat32(LAYERS["exp"]):
    """Right in exact arithmetic, and good enough in float64."""

    def planes(self, lower, upper):
        below, ((slope, offset),) = super().planes(lower, upper)
        return below, [(slope, (offset + 1e4) - 1e4)]


class ExpClampsItsOverflow(LAYERS["exp"]):
    def interval(self, lower, upper):
        return lower.clamp(max=80).exp(), upper.clamp(max=80).exp()


class CentreMixesTheBatch(LAYERS["centre"]):
    def magnitude(self, radius):
        return (1 - 2 / radius.shape[-1]) * radius + radius.mean((0, -1), keepdim=True)


class TanhSlipsALittle(LAYERS["tanh"]):
    """One of ten lines is 1e-4 too high, and only on boxes wider than 1."""

    def planes(self, lower, upper):
        below, above = super().planes(lower, upper)
        slope, offset = below[2]
        below[2] = slope, offset + 1e-4 * (upper - lower > 1).to(offset.dtype)
        return below, above


class TanhSlipsPastRounding(LAYERS["tanh"]):
    """Too little for any tolerance to see, and enough to break an outward bound."""

    def offsets(self, slope, z, y):
        least, most = super().offsets(slope, z, y)
        return least + 2e-12, most


class CentreSlipsPastRounding(LAYERS["centre"]):
    def transpose(self, v):
        return (self.forward(v) * (1 + 2e-12),)
