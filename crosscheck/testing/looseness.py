"""How loose an entrywise layer's lines are, beside the LP over points of the function's graph.

At each z that LP finds the least and the greatest Σ λ_k f(z_k) with Σ λ_k z_k = z and λ on the
simplex. Its two values trace the convex hull of the points, so one sweep solves it for every z.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crosscheck.testing.plan import POLICIES
from crosscheck.testing.samples import Sampler, between
from crosscheck.testing.subject import Subject
from crosscheck.testing.trial import Trial
from fastdual.layers import Elementwise

Array = NDArray[np.float64]

BOXES, POINTS = 48, 65
ALL_LINES = "all lines"


def lower_envelope(z: Array, y: Array) -> Array:
    """The LP's least value at each of the ascending points z."""
    corners: list[tuple[float, float]] = []
    for x, height in zip(z.tolist(), y.tolist(), strict=True):
        while len(corners) > 1:
            (x0, y0), (x1, y1) = corners[-2:]
            if (y1 - y0) * (x - x0) < (height - y0) * (x1 - x0):
                break
            corners.pop()
        corners.append((x, height))
    return np.interp(z, *np.array(corners).T)


@torch.no_grad()
def looseness(subject: Subject, sampler: Sampler) -> dict[str, float]:
    """The area between the lines over the hull's area, as a geometric mean over random boxes.

    It is given for each policy's two lines, and for all the lines together, which the LP has.
    It is empty if f is affine on every box.
    """
    size = int(np.prod(subject.shape))
    sample = sampler.sample(["ordinary"], -(-BOXES // size), "crown", torch.float64)
    trial = Trial(subject, sample)
    box = trial.boxes[0].per_row()
    shares = torch.linspace(0, 1, POINTS, dtype=torch.float64).reshape(
        -1, *[1] * len(subject.shape)
    )
    kinks = subject.kinks(subject.shape).clamp(*box)
    z = torch.cat([between(*box, shares), kinks], 1).sort(1).values

    def area(below: Tensor, above: Tensor) -> Array:
        return torch.trapezoid((above - below).expand_as(z), z, dim=1).flatten().numpy()

    family, y = trial.layer.over(box), trial.f(z)
    areas = {name: area(*family.relax(family.choose(name)).at(z)) for name in POLICIES}
    below, above = _every_line(trial, z)
    areas[ALL_LINES] = area(torch.stack(below).amax(0), torch.stack(above).amin(0))
    gaps = [
        -lower_envelope(points, -values) - lower_envelope(points, values)
        for points, values in zip(_by_box(z)[:BOXES], _by_box(y)[:BOXES], strict=True)
    ]
    hull = np.asarray(np.trapezoid(gaps, _by_box(z)[:BOXES]))
    curved = hull > 1e-9 * (1 + np.abs(_by_box(y)[:BOXES]).max(1))
    return {
        name: float(np.exp(np.log(own[:BOXES][curved] / hull[curved]).mean()))
        for name, own in areas.items()
        if curved.any()
    }


def _every_line(trial: Trial, z: Tensor) -> list[list[Tensor]]:
    box = trial.boxes[0].per_row()
    if isinstance(trial.layer, Elementwise):
        ends = (trial.layer.lines(*box, torch.full_like(box.lower, a)).at(z) for a in (0.0, 1.0))
        return [list(side) for side in zip(*ends, strict=True)]
    return [[a * z + b for a, b in side] for side in trial.layer.listed(box)]


def _by_box(tensor: Tensor) -> Array:
    """(batch, points, *shape) to (boxes, points)."""
    return tensor.movedim(1, -1).flatten(0, -2).numpy()
