"""What the engine does about rounding. docs/rounding.md has the argument.

`Rounding` only keeps a box's end from crossing a kink. `Outward` bounds every error in the standard
model of floating point (Higham 2002). Each node has a size, which bounds all its values, and a
share: the relative error that affine layers have added since the last nonlinearity. The next
nonlinearity, box or objective is widened by share·size, so the rows themselves need no change.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fastdual.graph.dag import Graph
from fastdual.graph.interval import RADIUS_ROUNDINGS, Interval, widened, with_room
from fastdual.graph.tensors import per_example, row_dot
from fastdual.layers import Affine, Fused, Layer
from fastdual.layers.nonlinear import Errors, Family, Nonlinear, Relaxation
from fastdual.regions.support import Support

# For each node, besides those of its sums: casting its weights, and centre ± radius.
NODE_ROUNDINGS = 12
# Shares are counted in eps, which is twice the unit roundoff. Up to this share the second half
# pays for all products of errors, and for the rounding of the error bounds themselves.
GREATEST_SHARE = 1 / 8
UNDERFLOWS = 8  # how many times the least normal number each entry of a dual may lose
POINT_WIDTH = 1e-10  # of its size. A box this narrow is a constant's, and gains nothing by a row
ALL = slice(None)


@dataclass(frozen=True)
class Rounding:
    """Plain floating point. `sum_share` is the most that a radius or a row's deviation grows by."""

    sum_share: float

    @staticmethod
    def plain(like: Tensor) -> Rounding:
        return Rounding(RADIUS_ROUNDINGS * torch.finfo(like.dtype).eps)

    def __getitem__(self, examples: slice | Tensor) -> Rounding:
        return self

    def add(self, layer: Layer, boxes: Mapping[str, Interval]) -> None:
        """Give the next node its size and its share. Its sources' sizes must be final."""

    def cover(self, name: str, *values: Tensor) -> None:
        """Raise the node's size to cover these values of it: a box's ends, or a middle point."""

    def image(self, layer: Nonlinear, boxes: Sequence[Interval]) -> Interval:
        return layer.image(*boxes)

    def ends(
        self, layer: Affine, boxes: Sequence[Interval], examples: slice | Tensor = ALL
    ) -> Interval | None:
        """The image of boxes of these examples, if the layer can give it end by end."""
        return layer.ends(*boxes)

    def relax(
        self, layer: Nonlinear, family: Family, alpha: Tensor, in_objective: bool
    ) -> tuple[Relaxation, Tensor | None]:
        """The relaxation, and how far to move its planes, with a row axis."""
        return family.relax(alpha), None

    def error(self, name: str) -> Tensor | None:
        """For each neuron, a bound on its rounding since the last nonlinearities."""
        return None

    def varying(self, name: str, box: Interval, neurons: Tensor) -> Tensor:
        """Those of the neurons whose box is more than a point that rounding has widened."""
        return neurons

    def around(self, name: str, centre: Tensor, radius: Tensor) -> Interval:
        radius = widened(centre, radius)
        return Interval(centre - radius, centre + radius)

    def row_deviation(
        self, name: str, index: Tensor, middle: Tensor, radius: Tensor, deviation: Tensor
    ) -> Tensor:
        """The deviation of the rows of the neurons at `index`, with room for its rounding.

        `middle` is that of these neurons, and `radius` that of the whole flat node.
        The screen's `radius` stands for the size of the terms, which may cancel in a row. In a deep
        network it is far larger than they are, so it counts only for an end within its rounding.
        """
        fixed, screen = deviation.detach(), radius.detach()[index].nan_to_num_(0.0, 0.0)
        end = (middle.detach().abs() - fixed).abs_()
        terms = fixed.maximum(screen).where(end <= self.sum_share * screen, fixed)
        return with_room(deviation, end, terms)


@dataclass(frozen=True)
class Outward(Rounding):
    """Grows node by node. `sum_share` also bounds the error of any sum over whole nodes."""

    eps: float
    per_node: int  # the roundings that every layer has, besides those of its own sums
    sizes: dict[str, Tensor] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)
    images: dict[str, Interval] = field(default_factory=dict)  # of the nonlinear nodes
    value_errors: dict[str, Tensor] = field(default_factory=dict)  # of their functions
    # (batch,): all that a row loses to underflow, from each node back to the inputs.
    underflows: dict[str, Tensor] = field(default_factory=dict)

    @staticmethod
    def start(
        graph: Graph, layers: Mapping[str, Layer], supports: Mapping[str, Support]
    ) -> Outward:
        like = supports[graph.inputs[0]].centre
        number = torch.finfo(like.dtype)
        if like.is_cpu and like.new_tensor(number.tiny) / 2 == 0:
            raise ValueError(
                "outward bounds need gradual underflow; call torch.set_flush_denormal(False)"
            )
        # A row sums over the nonlinear nodes and the inputs, and J over one whole node at a time.
        terms = sum(j.node.size for j in layers.values() if isinstance(j, Nonlinear))
        inputs = {name: support.sizes() for name, support in supports.items()}
        terms += sum(graph.nodes[name].size * own.terms for name, own in inputs.items())
        terms = max(terms, *(node.size for node in graph.nodes.values()))
        terms += 2 * len(graph.nodes) + NODE_ROUNDINGS
        # Each consumer adds to a node's dual, and so does β.
        per_node = NODE_ROUNDINGS + 2 * max(map(len, graph.consumers.values()))
        outward = Outward(_limited(terms * number.eps), number.eps, per_node)
        for name, own in inputs.items():
            size = (supports[name].centre.abs() + own.deviation).detach()
            share = (per_node + own.cancelling) * number.eps
            outward._store(name, size, share, own.extent.detach().flatten(1).sum(1))
        return outward

    def __getitem__(self, examples: slice | Tensor) -> Outward:
        def picked(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: tensor[examples] for name, tensor in tensors.items()}

        return replace(
            self,
            sizes=picked(self.sizes),
            images={},
            value_errors=picked(self.value_errors),
            underflows=picked(self.underflows),
        )

    @property
    def underflow(self) -> Tensor:
        return next(reversed(self.underflows.values()))

    def add(self, layer: Layer, boxes: Mapping[str, Interval]) -> None:
        name, sources, share = layer.node.name, layer.node.inputs, self._own_share(layer)
        if isinstance(layer, Nonlinear):
            underflow = per_example(self.underflow, layer.node.shape)
            image, error = layer.outward_image(share, underflow, *(boxes[j] for j in sources))
            self.images[name], self.value_errors[name] = image, error
            self._store(name, image.size.detach(), share)
            return
        assert isinstance(layer, Affine)
        with torch.no_grad():
            sizes = [self.sizes[j] for j in sources]
            size = layer.terms(*sizes)
            if not layer.is_built_in:
                size = size.maximum(layer.any_terms(*sizes))
        self._store(name, size, share + max(self.shares[j] for j in sources))

    def cover(self, name: str, *values: Tensor) -> None:
        for value in values:
            self.sizes[name] = self.sizes[name].maximum(value.detach().abs())

    def image(self, layer: Nonlinear, boxes: Sequence[Interval]) -> Interval:
        return self.images[layer.node.name]

    def ends(
        self, layer: Affine, boxes: Sequence[Interval], examples: slice | Tensor = ALL
    ) -> Interval | None:
        underflow = self.underflows[layer.node.name][examples]
        return layer.outward_ends(self._own_share(layer), underflow, *boxes)

    def relax(
        self, layer: Nonlinear, family: Family, alpha: Tensor, in_objective: bool
    ) -> tuple[Relaxation, Tensor | None]:
        """An objective, and a fused layer's own step, also round a sum over the whole node."""
        name = layer.node.name
        own, output = self.shares[name], self.value_errors[name]
        if isinstance(layer, Fused):
            own += 3 * self.sum_share
            output = output + own * self.sizes[name]
        inputs = [(own + self.shares[j]) * self.sizes[j] for j in layer.node.inputs]
        errors = Errors(inputs, own + self.sum_share if in_objective else own, output)
        return family.relax_outward(alpha, errors.for_groups(lambda error: error.unsqueeze(1)))

    def error(self, name: str) -> Tensor:
        return self.shares[name] * self.sizes[name]

    def varying(self, name: str, box: Interval, neurons: Tensor) -> Tensor:
        return neurons & ~(box.upper - box.lower < POINT_WIDTH * self.sizes[name])

    def around(self, name: str, centre: Tensor, radius: Tensor) -> Interval:
        radius = self.error(name).add(radius, alpha=1 + NODE_ROUNDINGS * self.eps)
        return Interval(centre - radius, centre + radius)

    def row_deviation(
        self, name: str, index: Tensor, middle: Tensor, radius: Tensor, deviation: Tensor
    ) -> Tensor:
        error = self.shares[name] * self.sizes[name].flatten()[index]
        return deviation + error.add(deviation.abs(), alpha=self.sum_share)

    def share_after(self, layer: Layer | None, share: float) -> float:
        """`share`, plus what taking a vector through this node and summing over it can lose."""
        return _limited(share + self.sum_share + (self._own_share(layer) if layer else 0.0))

    def _own_share(self, layer: Layer) -> float:
        """The backward sums count twice: their error multiplies z − m, which is up to two sizes."""
        forward, backward = layer.fan
        if isinstance(layer, Affine) and not layer.is_built_in:
            forward += sum(map(math.prod, layer.node.input_shapes))
            backward += layer.node.size
        count = forward + 2 * backward
        if isinstance(layer, Nonlinear):
            count = layer.roundings + 4 * (forward + backward)
        return _limited((count + self.per_node) * self.eps)

    def _store(self, name: str, size: Tensor, share: float, more: Tensor | float = 0.0) -> None:
        """Sizes grow by underflow/eps, so that their share covers what underflows too."""
        entries = size.reshape(len(size), -1)
        total = entries.sum(1) + entries.shape[1] + more
        underflow = UNDERFLOWS * torch.finfo(size.dtype).tiny * total
        self.underflows[name] = underflow + self.underflow if self.underflows else underflow
        self.sizes[name] = size + per_example(self.underflow / self.eps, size.shape[1:])
        self.shares[name] = _limited(share)


class PassErrors:
    """Adds up what rounding can have cost one pass for J. A plain pass records nothing."""

    def __init__(self, rounding: Rounding) -> None:
        self.outward = rounding if isinstance(rounding, Outward) else None
        self.costs: list[Tensor] = []

    def of_planes(self, v: Tensor, padding: Tensor | None) -> None:
        if padding is not None:
            self.costs.append(row_dot(v.detach().abs(), padding))

    def of_product(self, v: Tensor, vector: Tensor) -> None:
        """`row_dot(v, vector)` is a term of J."""
        if self.outward:
            self.of_planes(v, self.outward.sum_share * vector.detach().abs())

    def of_seed(self, name: str, v: Tensor) -> None:
        """C or a β starts at this node, so no later nonlinearity has paid for its rounding."""
        if self.outward:
            self.of_planes(v, self.outward.error(name).unsqueeze(1))

    def total(self, scale: Tensor) -> Tensor | None:
        """`scale` is the sum of the magnitudes of J's terms."""
        if not self.outward:
            return None
        costs = torch.stack(self.costs).sum(0) + self.outward.underflow[:, None]
        return costs + self.outward.sum_share * scale


def _limited(share: float) -> float:
    return share if share <= GREATEST_SHARE else math.inf
