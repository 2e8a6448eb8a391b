"""A second screen for chains of small dense layers, where a radius through |W| loses too much.

It keeps the directions in which a layer can move, so that they cancel as they do in the dual:

    z − m = ρ·uᵀL + eᵀN + d,    ‖u‖₂ ≤ 1,  ‖e‖∞ ≤ 1,  |d| ≤ rest

The input box lies in an ellipsoid, whose image takes only as many directions L as the first layer
has neurons. N has one for each of a layer's widest gaps, and the other gaps go into the rest.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdual.bands import Band
from fastdual.centred import CentredNetwork
from fastdual.graph import Graph
from fastdual.interval import Interval
from fastdual.layers import Layer
from fastdual.layers.dense import Linear
from fastdual.layers.relu import Relu
from fastdual.layers.structure import Reshape
from fastdual.support import BoxSupport

# The first layer must narrow its input by this much, or the screen costs as much as the rows.
NARROWING = 3
GAPS_KEPT = 1 / 8  # the share of a layer's neurons whose gap gets a direction
MOST_DIRECTIONS = 512
JITTER = 1e-9  # makes a singular Gram matrix definite; it only enlarges the ellipsoid


@dataclass(frozen=True)
class Directions:
    """`rows` is L above N, as (directions, batch or 1, neurons)."""

    rows: Tensor
    round: int  # how many of the rows are L's
    scale: Tensor  # ρ, (batch, 1)
    rest: Tensor

    @staticmethod
    def after_box(weight: Tensor, radius: Tensor) -> Directions:
        """Σ r_i|a_i| ≤ ‖r∘c‖₂·‖a/c‖₂ for any c > 0. It is tightest where c² follows |a|."""
        tiny = torch.finfo(weight.dtype).tiny
        sizes = weight.abs().amax(1, keepdim=True).clamp(min=tiny)
        unit = (weight / sizes).double()
        c = (unit * (sizes / sizes.max())).abs().mean(0).clamp(min=JITTER).sqrt()
        gram = (unit / c) @ (unit / c).T
        gram.diagonal().add_(JITTER * gram.diagonal() + JITTER)
        factor, failed = torch.linalg.cholesky_ex(gram)
        rows = (factor.to(weight.dtype) * sizes).T.masked_fill(failed != 0, torch.nan)
        scale = _length((radius * c.to(weight.dtype)).T)[:, None]
        rest = radius.new_zeros(len(radius), len(weight))
        return Directions(rows.contiguous()[:, None], len(weight), scale, rest)

    def after_layer(self, band: Band, moves: Interval, weight: Tensor) -> Directions:
        """Through a band and a linear layer. `moves` is the box of z − m before the band."""
        gap, old = band.gap, len(self.rows)
        if band.skew is not None:
            gap = gap + torch.maximum(band.skew * moves.lower, band.skew * moves.upper)
        widest, neurons = gap.topk(min(int(GAPS_KEPT * gap.shape[1]), MOST_DIRECTIONS - old))
        rows = gap.new_empty(old + widest.shape[1], len(gap), len(weight))
        torch.matmul(self.rows * band.slope, weight.T, out=rows[:old])
        torch.mul(weight.T.contiguous()[neurons.T], widest.T[..., None], out=rows[old:])
        rest = gap.scatter(1, neurons, 0.0).addcmul_(self.rest, band.slope.abs())
        return Directions(rows, self.round, self.scale, rest @ weight.abs().T)

    def radius(self) -> Tensor:
        """NaN or infinite after an overflow."""
        flat = self.rows[self.round :].abs().sum(0)
        return self.scale * _length(self.rows[: self.round]) + flat + self.rest


def _length(rows: Tensor) -> Tensor:
    """The ℓ2 norm along the first axis, raised by all that its squares can lose to underflow."""
    return (rows.square().sum(0) + len(rows) * torch.finfo(rows.dtype).tiny).sqrt()


class DenseScreen:
    """Follows the chain input → linear → (ReLU → linear)*, through any reshapes at its start."""

    def __init__(self, network: CentredNetwork) -> None:
        self.network, self.chain = network, dense_chain(network.graph, network.layers)
        if not all(isinstance(support, BoxSupport) for support in network.supports.values()):
            self.chain = []
        self._done = 0
        self._directions: Directions | None = None

    def cut(self, name: str, box: Interval, boxes: Mapping[str, Interval]) -> Interval:
        """Part of `box` that still encloses the dual's own. It is not differentiable."""
        if name not in self.chain[1:]:
            return box
        network = self.network
        for step in self.chain[self._done : self.chain.index(name) + 1]:
            layer = network.layers[step]
            (source,), weight = layer.node.inputs, layer.weights["weight"]
            if self._directions is None:
                radius = network.supports[network.graph.inputs[0]].enclosure()[1]
                self._directions = Directions.after_box(weight, radius.flatten(1))
            else:
                (before,) = network.graph.nodes[source].inputs
                moves = Interval(*(end - network.middle[before] for end in boxes[before]))
                self._directions = self._directions.after_layer(
                    network.bands[source], moves, weight
                )
            self._done += 1
        assert self._directions is not None
        middle, reach = network.middle[name], self._directions.radius()
        reach = reach.where((middle + reach).isfinite(), torch.inf)
        return box.intersect(Interval(middle - reach, middle + reach))


def dense_chain(graph: Graph, layers: Mapping[str, Layer]) -> list[str]:
    """The linear layers that the screen follows: none unless it would pay."""
    chain: list[str] = []
    name, *others = graph.inputs
    expected: tuple[type, ...] = Reshape, Linear
    while not others and len(graph.consumers[name]) == 1:
        (name,) = graph.consumers[name]
        layer = layers[name]
        if type(layer) not in expected or (type(layer) is Linear and len(layer.node.shape) > 1):
            break
        if type(layer) is Linear:
            chain.append(name)
        if type(layer) is not Reshape:
            expected = (Relu,) if type(layer) is Linear else (Linear,)
    widths = [graph.nodes[name].size for name in chain]
    most = min(MOST_DIRECTIONS, graph.nodes[graph.inputs[0]].size // NARROWING)
    return chain if widths and widths[0] <= most else []


def workspace(graph: Graph, layers: Mapping[str, Layer]) -> int:
    """The entries in one example's temporaries."""
    widths = [graph.nodes[name].size for name in dense_chain(graph, layers)]
    directions = sum(widths[:1]) + int(GAPS_KEPT * sum(widths[:-1]))
    return 3 * max(widths, default=0) * min(MOST_DIRECTIONS, directions)
