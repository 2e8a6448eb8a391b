"""Points that lie exactly in a region, at which a bound is likely to be attained.

They are real numbers and need not be floats, so they reach the very edge of a ball.
"""

import math

import numpy as np
import torch

from fastdual import Ball, Constrained
from fastdual.layers.nonlinear import Nonlinear
from fastdual.regions import Substitutions
from tests.fastdual.outward.networks import hull
from tests.fastdual.outward.oracle import FUNCTION_BITS, ZERO, mp, real, reciprocal, sqrt, zeros

JUST_INSIDE = 1 - mp.ldexp(1, 20 - FUNCTION_BITS)  # makes up for the rounding of a root


def real_region(region, example):
    if isinstance(region, Constrained):
        return RealConstrained(region, example)
    if isinstance(region, Substitutions) or getattr(region, "p", None) == 0:
        return RealChanges(region, example)
    return RealRegion(region, example)


class RealRegion:
    """One example's region: a box, cut by an ℓ1 or ℓ2 ball if p is finite. Its arrays are flat."""

    is_convex = True

    def __init__(self, region, example):
        like = hull(region)[0]
        self.shape, self.p = like.shape[1:], region.p if isinstance(region, Ball) else math.inf

        def own(value):
            return real(torch.as_tensor(value, dtype=torch.float64).expand(like.shape)[example])

        if isinstance(region, Ball):
            eps = torch.as_tensor(region.eps, dtype=torch.float64)
            eps = own(eps.reshape(-1, *[1] * len(self.shape)) if eps.dim() == 1 else eps).ravel()
            low, high = (own(end).ravel() for end in region.clip or (-math.inf, math.inf))
            self.centre, self.eps = own(region.x).ravel(), eps[0]
            self.lower = np.maximum(self.centre - eps, low)
            self.upper = np.minimum(self.centre + eps, high)
        else:
            self.lower, self.upper = (own(end).ravel() for end in hull(region))
            self.centre = (self.lower + self.upper) / 2

    def contains(self, point):
        z = point.ravel()
        in_ball = self.p == math.inf or (abs(z - self.centre) ** self.p).sum() <= self.eps**self.p
        return in_ball and (self.lower <= z).all() and (z <= self.upper).all()

    def farthest(self, direction):
        """The point with the greatest direction·z."""
        direction = real(direction.nan_to_num(0.0)).ravel()
        step = np.where(direction > 0, self.upper, self.lower) - self.centre
        if self.p != math.inf:
            share_out = _l1_steps if self.p == 1 else _l2_steps
            lengths = share_out(abs(direction), abs(step), self.eps)
            step = np.where(direction > 0, lengths, -lengths)
        return (self.centre + step).reshape(self.shape)

    def nearest_to_zero(self):
        point = np.minimum(np.maximum(self.lower, ZERO), self.upper)
        return (point if self.contains(point) else self.centre).reshape(self.shape)


class RealConstrained(RealRegion):
    """The centre keeps to the conditions, so any point can be drawn in towards it."""

    def __init__(self, region, example):
        super().__init__(region.region, example)
        self.A, self.b = real(region.A[example]), real(region.b[example])
        self.support = region[example : example + 1].support()

    def contains(self, point):
        return super().contains(point) and (self.A @ point.ravel() <= self.b).all()

    def farthest(self, direction):
        """The product's own maximiser is the hint, and is then made to lie in the region."""
        hint = self.support.maximiser(direction.nan_to_num(0.0).double()[None, None])
        step = np.minimum(np.maximum(real(hint.nan_to_num(0.0)).ravel(), self.lower), self.upper)
        step = step - self.centre
        limits = [*zip(self.b - self.A @ self.centre, self.A @ step, strict=True)]
        if self.p != math.inf:
            limits.append((self.eps, abs(step).sum() if self.p == 1 else sqrt(step @ step)))
        shares = [room * reciprocal(used) for room, used in limits if used > room * JUST_INSIDE]
        return (self.centre + step * (min([1, *shares]) * JUST_INSIDE)).reshape(self.shape)


class RealChanges:
    """At most `budget` positions take one of their options. An ℓ0 ball's are the clip's ends."""

    is_convex = False

    def __init__(self, region, example):
        self.shape = region.x.shape[1:]
        if isinstance(region, Ball):
            ends = [end.double().expand_as(region.x)[example].flatten() for end in region.clip]
            options, self.budget = torch.stack(ends, 1)[..., None], int(region.eps[example])
        else:
            options, self.budget = region.options[example], int(region.budget[example])
        self.options, self.centre = real(options), real(region.x[example]).reshape(len(options), -1)

    def contains(self, point):
        point = point.reshape(self.centre.shape)
        changed = (point != self.centre).any(1)
        is_option = (self.options == point[:, None]).all(2).any(1)
        return changed.sum() <= self.budget and is_option[changed].all()

    def farthest(self, direction):
        direction = real(direction.nan_to_num(0.0)).reshape(self.centre.shape)
        gains = ((self.options - self.centre[:, None]) * direction[:, None]).sum(2)
        point = self.centre.copy()
        for i in np.argsort(-gains.max(1), kind="stable")[: self.budget]:
            if gains[i].max() > 0:
                point[i] = self.options[i, gains[i].argmax()]
        return point.reshape(self.shape)

    def nearest_to_zero(self):
        return self.centre.reshape(self.shape)


def _l1_steps(gain, room, eps):
    steps = zeros(len(gain))
    for i in np.argsort(-gain, kind="stable"):
        steps[i] = min(room[i], eps - steps.sum())
    return steps


def _l2_steps(gain, room, eps):
    """Steps in proportion to the gains, but for those that have run out of room."""
    steps, free = zeros(len(gain)), gain > 0
    while free.any():
        left = eps**2 - (steps[~free] ** 2).sum()
        steps[free] = gain[free] * (sqrt(left / (gain[free] ** 2).sum()) * JUST_INSIDE)
        full = free & (steps > room)
        if not full.any():
            break
        steps[full], free = room[full], free & ~full
    return steps


def steepest_directions(draws, network, example, names):
    """For a neuron of each named node, its gradient at the centre: one tensor for each input."""
    centres = [sum(hull(region))[example].detach().double() / 2 for region in network.regions]
    inputs = [x.expand(len(names), *x.shape).clone().requires_grad_() for x in centres]
    values = network.graph.activations(*inputs)
    rows = [values[name][row].flatten() for row, name in enumerate(names)]
    total = sum(row[draws.randrange(len(row))] for row in rows)
    gradients = torch.autograd.grad(total, inputs, materialize_grads=True)
    return list(zip(*gradients, strict=True))


def at_a_kink(draws, layers, visited):
    """Between two visited points, the one at which a nonlinear layer's input crosses 0.

    It is exact where that input is affine between them. None if no input crosses.
    """
    (first, here), (second, there) = draws.sample(visited, 2)
    sources = [layer.node.inputs[0] for layer in layers.values() if isinstance(layer, Nonlinear)]
    for name in sources:
        if name in here and name in there:
            pairs = zip(here[name].flat, there[name].flat, strict=True)
            if crossing := [(a, b) for a, b in pairs if a * b < 0]:
                a, b = draws.choice(crossing)
                with mp.workprec(FUNCTION_BITS):
                    share = min(abs(a) * reciprocal(abs(a - b)), 1)
                if share > mp.ldexp(1, -FUNCTION_BITS):  # A smaller one might be rounded.
                    return [p + (q - p) * share for p, q in zip(first, second, strict=True)]
    return None
