"""A second screen for chains of small dense layers, where a radius through |W| loses too much.

It keeps the directions in which a layer can move, so that they cancel as they do in the dual:

    z − m = uᵀL + eᵀN + d,    ‖u‖₂ ≤ 1,  ‖e‖∞ ≤ 1,  |d| ≤ rest

The input box lies in an ellipsoid, whose image takes only as many directions L as the first layer
has neurons. N is a zonotope (Singh et al. 2018) with a direction for each of a layer's widest gaps.
The other gaps go into the rest.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.relaxations import CentredLines
from fastdual.dual.budget import Budget
from fastdual.dual.rounding import Outward
from fastdual.graph.dag import Graph
from fastdual.graph.interval import Interval
from fastdual.layers import Entrywise, Layer
from fastdual.layers.base import Weighted, form_of
from fastdual.layers.forms import Dense, Diagonal
from fastdual.regions.support import Support

# The first layer must narrow its input by this much, or the screen costs as much as the rows.
NARROWING = 3
GAPS_KEPT = 1 / 8  # the share of a layer's neurons whose gap gets a direction
MOST_DIRECTIONS = 512
JITTER = 1e-9  # makes a singular Gram matrix definite; it only enlarges the ellipsoid


class DenseScreen:
    """Follows the chain input → linear → (ReLU → linear)*, through any reshapes at its start."""

    _rest: Tensor
    _deviation: Tensor  # how far each neuron of the latest layer can move from its middle

    def __init__(self, network: CentredNetwork, chain: Sequence[str], budget: Budget) -> None:
        self.network, self.chain, self.budget = network, chain, budget
        self._latest = 0
        # Outward, each product and sum of directions may be off by this share of its terms.
        self._share = 0.0
        if self.chain and isinstance(network.rounding, Outward):
            self._share = 2 * network.rounding.sum_share
        # L and N in blocks of (directions, batch or 1, neurons), which stay in the cache.
        self._ellipsoid: list[Tensor] = []
        self._zonotope: list[Tensor] = []

    def cut(self, name: str, box: Interval, boxes: Mapping[str, Interval]) -> Interval:
        """Part of `box` that still encloses the dual's own. It is not differentiable."""
        if name not in self.chain[1:]:
            return box
        while self._latest < self.chain.index(name):
            self._advance(boxes[self.chain[self._latest]])
        middle = self.network.middle[name]
        deviation = self._deviation.where((middle + self._deviation).isfinite(), torch.inf)
        deviation = deviation * (1 + self._share)
        return box.intersect(self.network.rounding.around(name, middle, deviation))

    def _advance(self, box: Interval) -> None:
        """Through the ReLU over the latest layer's box, and the linear layer after it."""
        network, (before, name) = self.network, self.chain[self._latest : self._latest + 2]
        lines = network.lines[network.graph.nodes[name].inputs[0]]
        columns = self._weight(name).T.contiguous()
        gap = lines.greatest_gap(box, network.middle[before])
        most = self.budget.directions(len(gap) * max(columns.shape))
        first_slope = lines.slope if self._latest else lines.slope * self._start(lines, box, most)
        self._latest += 1
        keep = name != self.chain[-1]

        room = MOST_DIRECTIONS - len(self._weight(self.chain[0])) - sum(map(len, self._zonotope))
        widest, neurons = gap.topk(min(int(GAPS_KEPT * gap.shape[1]), room))
        others = gap.scatter(1, neurons, 0.0)
        if (error := network.rounding.error(before)) is not None:
            # The gap includes the layer's own rounding, but not that of moving the directions.
            others += self._share * gap
            self._rest = self._rest + self._share * self._deviation + error
        self._rest = others.addcmul_(self._rest, lines.slope.abs()) @ columns.abs()

        squares, sizes = torch.zeros_like(self._rest), self._rest.clone()
        for block in _moved(self._ellipsoid, first_slope, columns, keep):
            squares += block.square().sum(0)
        for block in _moved(self._zonotope, lines.slope, columns, keep):
            sizes += block.abs().sum(0)
        for own, gaps in zip(neurons.T.split(most), widest.T.split(most), strict=True):
            self._zonotope.append(F.embedding(own, columns).mul_(gaps[..., None]))
            sizes += self._zonotope[-1].abs().sum(0)
        self._deviation = sizes + _root(squares, MOST_DIRECTIONS)

    def _start(self, lines: CentredLines, box: Interval, most: int) -> Tensor:
        """Set up the first layer, whose L all examples share but for the factor that is returned.

        With that factor in L, its entries underflow no sooner than the network's own values.
        """
        (support,) = self.network.supports.values()
        weight, radius = self._weight(self.chain[0]), support.enclosure().radius.flatten(1)
        rows, factor = _enclosing_ellipsoid(weight, radius, (lines.slope != 0).any(0))
        self._ellipsoid = list(rows[:, None].split(most))
        # Rounding is relative to the ellipsoid, which can be far larger than a neuron's box, as
        # under a large weight on a fixed input. The rest takes the rounding of that excess.
        lengths = factor * rows.double().norm(dim=0).to(rows.dtype)
        excess = (lengths - 2 * torch.maximum(-box.lower, box.upper)).relu()
        additions = sum(len(self._weight(name)) for name in self.chain)
        self._rest = excess * (additions * torch.finfo(rows.dtype).eps)
        self._deviation = lengths
        return factor

    def _weight(self, name: str) -> Tensor:
        form = self.network.forms[name]
        assert isinstance(form, Dense)
        return form.weight


def _moved(blocks: list[Tensor], slope: Tensor, columns: Tensor, keep: bool) -> Iterator[Tensor]:
    """Each block after a ReLU and a linear layer. If `keep`, it takes the old one's place."""
    for i, block in enumerate(blocks):
        block = (block * slope) @ columns
        if keep:
            blocks[i] = block
        yield block


def _enclosing_ellipsoid(weight: Tensor, radius: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """L for the live neurons, as shared rows and each example's factor ‖r∘c‖₂.

    By Cauchy–Schwarz Σ r_i|a_i| ≤ ‖r∘c‖₂·‖a/c‖₂ for any c > 0. It is tightest if c² follows |a|.
    """
    sizes = weight.abs().amax(1, keepdim=True).clamp(min=torch.finfo(weight.dtype).tiny)
    unit = weight / sizes
    c = (unit.abs() * (sizes / sizes.max())).mean(0).clamp(min=JITTER).sqrt()
    scaled = unit[live].double() / c
    gram = scaled @ scaled.T
    # The jitter must also outweigh the rounding of the Gram matrix and of its factor.
    jitter = max(JITTER, 2 * len(gram) * (len(c) + len(gram)) * torch.finfo(gram.dtype).eps)
    gram.diagonal().mul_(1 + jitter).add_(jitter)
    factor, failed = torch.linalg.cholesky_ex(gram)
    rows = weight.new_zeros(len(gram), len(weight))
    rows[:, live] = (factor.to(weight.dtype) * sizes[live]).T.masked_fill(failed != 0, torch.nan)
    return rows, _root((radius * c).square().sum(1, keepdim=True), len(c))


def _root(squares: Tensor, count: int) -> Tensor:
    """The root of a sum of `count` squares, plus all that they can have lost to underflow."""
    return (squares + count * torch.finfo(squares.dtype).tiny).sqrt()


def dense_chain(
    graph: Graph, layers: Mapping[str, Layer], supports: Mapping[str, Support]
) -> tuple[str, ...]:
    """The dense layers that the screen follows: none unless it would pay."""
    (name, support), *others = supports.items()
    # On a card its launches and waits cost more than the rows that it saves.
    if others or support.box_radius is None or not support.centre.is_cpu:
        return ()
    most = min(MOST_DIRECTIONS, graph.nodes[name].size // NARROWING)
    path: list[Layer] = []  # the layers from the input to the first fork, without leading reshapes
    while len(graph.consumers[name]) == 1:
        (name,) = graph.consumers[name]
        if path or layers[name].weights or not isinstance(form_of(layers[name]), Diagonal):
            path.append(layers[name])
    chain = []
    for dense, bend in zip(path[::2], path[1::2], strict=False):
        fits = len(dense.node.shape) == 1 and isinstance(bend, Entrywise) and bend.is_built_in
        if not (fits and isinstance(dense, Weighted) and isinstance(form_of(dense), Dense)):
            break
        chain.append(dense.node.name)
    return tuple(chain) if len(chain) > 1 and path[0].node.size <= most else ()


def screen_workspace(graph: Graph, chain: Sequence[str]) -> int:
    """The entries in one example's temporaries."""
    widths = [graph.nodes[name].size for name in chain]
    directions = sum(widths[:1]) + int(GAPS_KEPT * sum(widths[:-1]))
    return 3 * max(widths, default=0) * min(MOST_DIRECTIONS, directions)
