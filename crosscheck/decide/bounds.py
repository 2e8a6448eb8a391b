"""A fixed policy's outward bound on the least margin: float32 decides what it can."""

import math

import torch
from torch import Tensor

import fastdual
from fastdual.graph import enclosing
from fastdual.layers import LAYERS, Layer, Nonlinear, Product, Softmax

# float64 gains up to about this many times a float32 bound's `rounding`. Widened boxes compound,
# which may double that for each nonlinear layer, up to this share of the gap to the clean margin.
# Being wrong about either costs a proof, and never makes one.
ROUNDINGS, SHARE_OF_THE_GAP = 4, 0.4
# Under the other policies a bound jumps when rounding makes a neuron unstable.
STEADY = ("interval", "wong-kolter", "crown")


def least_margins(
    graph: fastdual.Graph,
    ball: fastdual.Ball,
    c: Tensor,
    clean: Tensor,
    policy: str,
    intermediate: str | None,
) -> Tensor:
    """`ball` is in float64, and `policy` may be "interval". `clean` is c at its centre."""

    def bound(region: fastdual.Ball | fastdual.Box, rows: Tensor) -> fastdual.Bounds:
        if policy == "interval":
            return fastdual.interval_bound(graph, region, rows, outward=True)
        return fastdual.bound(
            graph, region, rows, policy, intermediate=intermediate, upper=False, outward=True
        )

    least = c.new_full((len(c),), -math.inf)
    undecided = torch.ones_like(least, dtype=torch.bool)
    if _suits_float32(graph) and (single := _in_float32(ball)) is not None:
        bounds = bound(single, c)
        least = bounds.lower.amin(1).double()
        hopeless = (bounds.lower + _most_gain(graph, bounds, clean) < 0).any(1) & (policy in STEADY)
        undecided = ~((least > 0) | hopeless)
    if undecided.any():
        least[undecided] = bound(ball[undecided], c[undecided]).lower.amin(1)
    return least


def _most_gain(graph: fastdual.Graph, bounds: fastdual.Bounds, clean: Tensor) -> Tensor:
    """About the most by which float64 can raise these float32 bounds."""
    assert bounds.rounding is not None
    gain = ROUNDINGS * bounds.rounding.double()
    depth = sum(issubclass(kind, Nonlinear) for kind in _kinds(graph))
    compounded = gain * 2.0 ** min(depth, 100)
    return compounded.minimum(gain + SHARE_OF_THE_GAP * (clean - bounds.lower))


def _suits_float32(graph: fastdual.Graph) -> bool:
    """Products and softmaxes magnify each other's rounding, until float32 decides too little."""
    return not any(issubclass(kind, Product | Softmax) for kind in _kinds(graph))


def _kinds(graph: fastdual.Graph) -> list[type[Layer]]:
    return [LAYERS[node.op] for node in graph.nodes.values() if node.inputs]


def _in_float32(ball: fastdual.Ball) -> fastdual.Ball | fastdual.Box | None:
    """A region in float32 that holds the ball, unless that would leave float32's range."""
    x = ball.x.float()
    if not ball.x.abs().amax() + ball.radius().amax() < torch.finfo(x.dtype).max / 4:
        return None
    if ball.p == math.inf:
        return fastdual.Box(*enclosing(*ball.outward_hull(), x))
    # The ball grows by the ℓ1 distance that its centre has moved, which is at least the ℓ2 one.
    moved = (ball.x - x).abs().flatten(1).sum(1)
    eps = (ball.radius().flatten() + 2 * moved).nextafter(moved.new_tensor(math.inf))
    return fastdual.Ball(x, eps, ball.p, ball.clip)
