"""A backward pass of the dual, read as multipliers of the LP."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.network import to_numpy
from crosscheck.bridge.nonlinear import node_of, to_alpha, with_terms
from crosscheck.common.report import Array
from exact.lp.multipliers import dual_terms
from exact.problem.hull import Hull
from exact.problem.relaxation import Triangles
from fastdual.graph import Shape


@dataclass(frozen=True)
class Reading:
    """One row of a pass in the LP's terms. Nothing is repaired, so a faulty layer shows.

    terms: what the LP's rows say that each node adds to J, which should be its −h.
    """

    multipliers: exact.Multipliers
    terms: Mapping[str, float]


@dataclass(frozen=True)
class Pass:
    """The backward pass behind the lower bounds of a case's examples.

    `lower` is (examples, objectives). The others are by layer, each (examples, objectives, size).
    A layer has `alpha` if it mixed its listed planes, and `slopes` if its lines were free.
    """

    lower: Array
    v: Mapping[str, Array]
    h: Mapping[str, Array]
    alpha: Mapping[str, Array]
    slopes: Mapping[str, Array]
    beta: Mapping[str, Array]
    gamma: Mapping[str, Array]

    @staticmethod
    def of(case: Case, bounds: fastdual.Bounds) -> Pass:
        laid_open = fastdual.dual_pass(case.graph, case.regions, case.c, bounds, layers=case.layers)
        shapes, slopes = case.parameter_shapes, bounds.slopes

        def flat(tensors: Mapping[str, Tensor], shapes: Mapping[str, Shape]) -> dict[str, Array]:
            arrays = {}
            for name, tensor in tensors.items():
                size = math.prod(shapes[name])
                rows = to_numpy(tensor).reshape(len(case), -1, size)
                arrays[name] = np.broadcast_to(rows, (*bounds.lower.shape, size))
            return arrays

        mixed = {name: alpha for name, alpha in bounds.alpha.items() if name not in slopes}
        return Pass(
            lower=to_numpy(bounds.lower),
            v=flat(laid_open.v, shapes["beta"]),
            h=flat(laid_open.h, dict.fromkeys(laid_open.h, ())),
            alpha=flat(mixed, shapes["alpha"]),
            slopes=flat(slopes, {name: (2, *shape) for name, shape in shapes["beta"].items()}),
            beta=flat(bounds.beta, shapes["beta"]),
            gamma=flat(laid_open.gamma, shapes["gamma"]),
        )

    def slopes_of(self, example: int, objective: int) -> dict[str, Array]:
        """(2, size) for each layer whose lines were free: the lower line's, then the upper's."""
        return {name: own[example, objective].reshape(2, -1) for name, own in self.slopes.items()}

    def read(self, relaxation: exact.Relaxation, example: int, objective: int) -> Reading:
        """The relaxation must have this row's free lines among its planes."""
        network = relaxation.network
        v, alpha, beta, gamma = (
            {name: own[example, objective] for name, own in arrays.items()}
            for arrays in (self.v, self.alpha, self.beta, self.gamma)
        )
        alpha = to_alpha(network, alpha)
        for name in alpha.keys() & network.curves:
            alpha[name] = _padded(relaxation.hulls[name], alpha[name])
        pivots = {}
        for name, own in self.slopes_of(example, objective).items():
            if relu := relaxation.triangles.get(name):
                alpha[name], pivots[name] = _on_triangle(relu, own, v.get(name, 0 * relu.l))
            else:
                alpha[name] = _on_own_lines(relaxation.hulls[name], own)

        m = exact.backward_multipliers(relaxation, with_terms(network, v), alpha, beta, gamma)
        terms = dict.fromkeys(map(node_of, network.layers), 0.0)
        for name, term in dual_terms(relaxation, m).items():
            terms[node_of(name)] += term
        for name, pivot in pivots.items():
            relu = relaxation.triangles[name]
            m.box_lower[relu.source] += np.maximum(pivot, 0)
            m.box_upper[relu.source] += np.maximum(-pivot, 0)
            terms[name] += float(np.minimum(pivot * relu.l, pivot * relu.u).sum())
        return Reading(m, terms)


def _padded(hull: Hull, weights: Array) -> Array:
    """Weights on the listed planes, with none on the free lines that end each side."""
    listed = weights.reshape(-1, hull.offsets.shape[1])
    free = np.zeros(((len(hull.offsets) - len(listed)) // 2, listed.shape[1]))
    sides = np.split(listed, [hull.below - len(free)])
    # All zeros stand for equal weights, but among the listed planes only.
    below, above = (side + (side.sum(0) == 0) for side in sides)
    return np.concatenate([below, free, above, free])


def _on_own_lines(hull: Hull, slopes: Array) -> Array:
    """All the weight on the last plane of each side that has the pass's slope: its free line."""
    weights = np.zeros_like(hull.offsets)
    for side, slope in zip(hull.sides, slopes, strict=True):
        from_the_end = (hull.slopes[side, :, 0] == slope)[::-1].argmax(0)
        weights[side][-1 - from_the_end, np.arange(slope.size)] = 1
    return weights


def _on_triangle(relu: Triangles, slopes: Array, arriving: Array) -> tuple[Array, Array]:
    """α, and the box multiplier that makes up the rest of a ReLU's free lines.

    The triangle is the ReLU's convex hull, so it needs no further rows. Any other line is one of
    the usual ones, turned about an end of the box, and that is what a box multiplier does.
    """
    alpha = np.where(relu.unstable, slopes[0].clip(0, 1), relu.slope)
    turn = np.where(arriving > 0, slopes[1] - relu.slope, slopes[0] - alpha)
    return alpha, turn * arriving
