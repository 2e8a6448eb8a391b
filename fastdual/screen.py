"""A second screen for chains of small dense layers, where a radius through |W| loses too much.

It keeps the directions in which a layer can move, so that they cancel as they do in the dual:

    z − m = ρ·uᵀL + eᵀN + d,    ‖u‖₂ ≤ 1,  ‖e‖∞ ≤ 1,  |d| ≤ rest

The input box lies in an ellipsoid, whose image takes only as many directions L as the first layer
has neurons. N has one for each of a layer's widest gaps, and the other gaps go into the rest.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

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
BLOCK = 1 << 18  # entries
JITTER = 1e-9  # makes a singular Gram matrix definite; it only enlarges the ellipsoid


class DenseScreen:
    """Follows the chain input → linear → (ReLU → linear)*, through any reshapes at its start."""

    def __init__(self, network: CentredNetwork) -> None:
        self.network, self.chain = network, dense_chain(network.graph, network.layers)
        support = network.supports[network.graph.inputs[0]]
        if not isinstance(support, BoxSupport):
            self.chain = []
        self._done = 1
        # L and N in blocks of (directions, batch or 1, neurons), which stay in the cache.
        self._round: list[Tensor] = []
        self._flat: list[Tensor] = []
        self._scale = self._rest = self._reach = support.enclosure()[1].flatten(1)

    def cut(self, name: str, box: Interval, boxes: Mapping[str, Interval]) -> Interval:
        """Part of `box` that still encloses the dual's own. It is not differentiable."""
        if name not in self.chain[1:]:
            return box
        while self._done <= self.chain.index(name):
            self._advance(boxes[self.chain[self._done - 1]])
        middle = self.network.middle[name]
        reach = self._reach.where((middle + self._reach).isfinite(), torch.inf)
        return box.intersect(Interval(middle - reach, middle + reach))

    def _advance(self, box: Interval) -> None:
        """Through the ReLU over this box, and the linear layer after it."""
        network, (before, name) = self.network, self.chain[self._done - 1 : self._done + 1]
        band = network.bands[network.graph.nodes[name].inputs[0]]
        weight, gap = network.layers[name].weights["weight"], band.gap
        if band.skew is not None:
            gap = gap + torch.maximum(*(band.skew * (end - network.middle[before]) for end in box))
        most = max(1, BLOCK // (len(gap) * max(weight.shape))) if gap.is_cpu else MOST_DIRECTIONS
        if self._done == 1:
            first = network.layers[before].weights["weight"]
            rows, self._scale = _ellipsoid(first, self._reach, (band.slope != 0).any(0))
            self._round, self._rest = list(rows[:, None].split(most)), torch.zeros_like(gap)
        room = MOST_DIRECTIONS - len(network.layers[self.chain[0]].weights["weight"])
        room -= sum(map(len, self._flat))
        widest, neurons = gap.topk(min(int(GAPS_KEPT * gap.shape[1]), room))
        self._rest = gap.scatter(1, neurons, 0.0).addcmul_(self._rest, band.slope.abs())
        self._rest = self._rest @ weight.abs().T
        self._done += 1
        # The output's box is not screened, so the layer before it need not keep its directions.
        keep = any(later != network.graph.output for later in self.chain[self._done :])
        squares, sizes = torch.zeros_like(self._rest), self._rest.clone()
        columns = weight.T.contiguous()
        for blocks, total in (self._round, squares), (self._flat, sizes):
            for i, block in enumerate(blocks):
                block = (block * band.slope) @ columns
                total += (block.square() if total is squares else block.abs()).sum(0)
                blocks[i] = block if keep else block[:0].clone()
        for own, gaps in zip(neurons.T.split(most), widest.T.split(most), strict=True):
            self._flat.append(F.embedding(own, columns).mul_(gaps[..., None]))
            sizes += self._flat[-1].abs().sum(0)
        self._reach = sizes.addcmul_(self._scale, _root(squares, MOST_DIRECTIONS))


def _ellipsoid(weight: Tensor, radius: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """L for the live neurons, and ρ. Σ r_i|a_i| ≤ ‖r∘c‖₂·‖a/c‖₂, best where c² follows |a|."""
    sizes = weight.abs().amax(1, keepdim=True).clamp(min=torch.finfo(weight.dtype).tiny)
    unit = weight / sizes
    c = (unit.abs() * (sizes / sizes.max())).mean(0).clamp(min=JITTER).sqrt()
    scaled = unit[live].double() / c
    gram = scaled @ scaled.T
    gram.diagonal().mul_(1 + JITTER).add_(JITTER)
    factor, failed = torch.linalg.cholesky_ex(gram)
    rows = weight.new_zeros(len(gram), len(weight))
    rows[:, live] = (factor.to(weight.dtype) * sizes[live]).T.masked_fill(failed != 0, torch.nan)
    return rows, _root((radius * c).square().sum(1, keepdim=True), len(c))


def _root(squares: Tensor, count: int) -> Tensor:
    """Of a sum of `count` squares, raised by all that they can have lost to underflow."""
    return (squares + count * torch.finfo(squares.dtype).tiny).sqrt()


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
