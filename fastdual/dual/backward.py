"""The dual network (Wong & Kolter 2018; on any graph, Wong et al. 2018), as one backward walk.

    v_out = −c,    v_j = Σ over the consumers of j of what they hand back, plus β_j
    J = −Σ_j h_j + Σ_j min(β_j l_j, β_j u_j)

An affine layer hands back Wᵀv with h = v·b, and an input has h = max of v·z over its region.
A layer whose outputs sum to 1, as a softmax's do, subtracts that equation's multiplier γ from its
dual, and adds γ to its h.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from fastdual.dual.parameters import Parameters
from fastdual.dual.rounding import PassErrors, Rounding
from fastdual.dual.rules import Choice, Slopes, resolved
from fastdual.dual.simplex import central_value, range_weights
from fastdual.graph.dag import Graph
from fastdual.graph.interval import Interval, mark_empty
from fastdual.graph.node import Node
from fastdual.graph.tensors import one_hot, row_dot
from fastdual.layers import Affine, Layer
from fastdual.layers.nonlinear import Family, Nonlinear
from fastdual.regions.support import Support


def boxes_of(boxes: Mapping[str, Interval], examples: slice | Tensor) -> dict[str, Interval]:
    return {name: box.pick(examples) for name, box in boxes.items()}


# What a node does with the dual at its output: the duals of its inputs, and its h if it has one.
Step = Callable[[str, Tensor], tuple[Sequence[Tensor], Tensor | None]]


def walk(graph: Graph, duals: dict[str, Tensor], step: Step) -> dict[str, Tensor]:
    """Pass `duals` back through the graph, emptying it, and return each node's h."""
    terms = {}
    for name in reversed(list(graph.nodes)):
        if name in duals:
            handed, term = step(name, duals.pop(name))
            if term is not None:
                terms[name] = term
            for source, v in zip(graph.nodes[name].inputs, handed, strict=False):
                duals[source] = duals[source] + v if source in duals else v
    return terms


def transpose_rows(layer: Affine, v: Tensor) -> list[Tensor]:
    """`layer.transpose` for duals of shape (groups, rows, *shape)."""
    return [w.view(*v.shape[:2], *w.shape[1:]) for w in layer.transpose(v.flatten(0, 1))]


def unit_duals(node: Node, layer: Layer | None, neurons: Tensor, like: Tensor) -> dict[str, Tensor]:
    """Where to start a walk for single neurons (groups, rows) of a node.

    For an affine node it starts at the inputs, with the neurons' rows of W and without the bias.
    """
    if not isinstance(layer, Affine):
        return {node.name: one_hot(neurons, node.size, like).unflatten(2, node.shape)}
    duals: dict[str, Tensor] = {}
    for source, rows in zip(node.inputs, layer.rows(neurons.flatten(), like), strict=True):
        rows = rows.unflatten(0, neurons.shape)
        duals[source] = duals[source] + rows if source in duals else rows
    return duals


@dataclass(frozen=True)
class DualPass:
    """One backward pass, laid open. Tensors start with the axes (batch, objectives)."""

    objective: Tensor  # J
    v: Mapping[str, Tensor]  # the dual at each layer's output, β included
    h: Mapping[str, Tensor]  # each layer's term in −J, without β's terms
    scale: Tensor  # Σ|terms|, which rounding errors in J are relative to
    gamma: Mapping[str, Tensor] = field(default_factory=dict)  # each softmax's γ, given or picked
    rounding: Tensor | None = None  # what an outward pass has taken off J
    # Of the layers whose lines were free, as in `Bounds`.
    slopes: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class DualNetwork:
    """The dual of the LP relaxed over `boxes`. The walk ends at the nodes that have a support."""

    graph: Graph
    layers: Mapping[str, Layer]
    supports: Mapping[str, Support]
    boxes: Mapping[str, Interval]
    rounding: Rounding
    # (batch,): the examples whose boxes hold no point. It is None where none can be empty.
    empty: Tensor | None = None
    _biases: dict[str, Tensor] = field(default_factory=dict)
    _families: dict[str, Family] = field(default_factory=dict)

    def __getitem__(self, examples: slice | Tensor) -> DualNetwork:
        if isinstance(examples, slice) and examples == slice(0, len(self.like)):
            return self
        supports = {name: support[examples] for name, support in self.supports.items()}
        boxes, rounding = boxes_of(self.boxes, examples), self.rounding[examples]
        empty = None if self.empty is None else self.empty[examples]
        return DualNetwork(self.graph, self.layers, supports, boxes, rounding, empty, self._biases)

    def copy(self) -> DualNetwork:
        """One that shares nothing which this one has computed, or will."""
        return replace(self, _biases={}, _families={})

    def up_to(self, name: str, with_side_branches: bool = False) -> DualNetwork:
        """The part that this node depends on, with the node as its output.

        Its side branches are all other nodes before it, and the nonlinear layers that read those.
        """
        names = self.graph.ancestors(name)[::-1]
        if with_side_branches:
            order = list(self.graph.nodes)
            before = set(order[: order.index(name)])
            readers = {j for j in self.nonlinear if before.issuperset(self.graph.nodes[j].inputs)}
            names = [j for j in order if j == name or j in before or j in readers]
        nodes = {own: self.graph.nodes[own] for own in names}
        layers = {own: self.layers[own] for own in nodes if own in self.layers}
        return replace(self, graph=replace(self.graph, nodes=nodes, output=name), layers=layers)

    def with_box(self, name: str, box: Interval) -> DualNetwork:
        empty = mark_empty(self.empty, name, box, box.lower.abs() + box.upper.abs())
        boxes, stale = {**self.boxes, name: box.sorted()}, self.graph.consumers[name]
        families = {own: family for own, family in self._families.items() if own not in stale}
        return replace(self, boxes=boxes, empty=empty, _families=families)

    @property
    def like(self) -> Tensor:
        return next(iter(self.supports.values())).centre

    @cached_property
    def nonlinear(self) -> dict[str, Nonlinear]:
        """The layers that the walk relaxes."""
        layers = ((name, j) for name, j in self.layers.items() if name not in self.supports)
        return {name: layer for name, layer in layers if isinstance(layer, Nonlinear)}

    def boxes_before(self, name: str) -> list[Interval]:
        return [self.boxes[source] for source in self.graph.nodes[name].inputs]

    def family(self, name: str) -> Family:
        if name not in self._families:
            boxes = (box.per_row() for box in self.boxes_before(name))
            self._families[name] = self.nonlinear[name].over(*boxes)
        return self._families[name]

    @cached_property
    def _range_weights(self) -> dict[str, Tensor]:
        return {
            name: range_weights(layer.image(*self.boxes_before(name))).unsqueeze(1)
            for name, layer in self.nonlinear.items()
            if layer.sums_to_one
        }

    def default_gamma(self, name: str, v: Tensor) -> Tensor:
        return central_value(v, self._range_weights[name])

    @property
    def overflowed(self) -> Tensor:
        """(batch, 1): the examples with an infinite box. Such a box is infinite in every entry."""
        corners = [box.lower.flatten(1)[:, :1] for box in self.boxes.values()]
        centre = self.like.flatten(1)[:, :1]
        return torch.cat([centre, *corners], 1).isinf().any(1, keepdim=True)

    def affine_step(self, name: str, v: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        layer = self.layers[name]
        assert isinstance(layer, Affine)
        if name not in self._biases:
            self._biases[name] = layer.bias(v)
        return transpose_rows(layer, v), row_dot(v, self._biases[name])

    def relaxed_step(
        self,
        name: str,
        v: Tensor,
        choice: Choice,
        gamma: Tensor | None,
        errors: PassErrors | None = None,
    ) -> tuple[Sequence[Tensor], Tensor]:
        layer, errors = self.nonlinear[name], errors or PassErrors(self.rounding)
        box = self.boxes_before(name)[0]
        family, alpha = resolved(choice, layer, partial(self.family, name), box, v)
        relaxation, padding = self.rounding.relax(layer, family, alpha, in_objective=True)
        if gamma is None:
            errors.of_planes(v, padding)
            return relaxation.backward(v)
        errors.of_planes(v - gamma, padding)
        errors.of_product(gamma, v.new_ones(()))
        handed, h = relaxation.backward(v - gamma)
        return handed, h + gamma.flatten(2).sum(2)

    def run(
        self,
        c: Tensor,
        parameters: Parameters,
        keep: bool = False,
        nonlinear_step: Step | None = None,
    ) -> DualPass:
        """J ≤ min c·output, for c of shape (batch, rows, outputs).

        A softmax that is given no γ picks one. `nonlinear_step` takes the place of α and γ.
        """
        kept: dict[str, Tensor] = {}
        gamma: dict[str, Tensor] = {}
        slopes: dict[str, Tensor] = {}
        errors = PassErrors(self.rounding)

        def step(name: str, v: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
            if keep:
                kept[name] = v
            if name in self.supports:
                support = self.supports[name]
                errors.of_product(v, centre := _per_row(support.centre))
                return (), row_dot(v, centre) + support(v, _per_row)
            if isinstance(layer := self.layers[name], Affine) and not (keep or layer.may_have_bias):
                return transpose_rows(layer, v), None
            if name not in self.nonlinear:
                handed, h = self.affine_step(name, v)
                errors.of_product(v, self._biases[name])
                return handed, h
            if nonlinear_step is not None:
                return nonlinear_step(name, v)
            if name in parameters.gamma:
                gamma[name] = parameters.gamma[name].expand(*v.shape[:-1], 1)
            elif self.nonlinear[name].sums_to_one:
                gamma[name] = self.default_gamma(name, v)
            choice = parameters.alpha[name]
            if not isinstance(choice, Tensor):
                slopes[name] = choice.slopes(v)
                choice = Slopes(slopes[name])
            return self.relaxed_step(name, v, choice, gamma.get(name), errors)

        output = self.graph.nodes[self.graph.output]
        duals = {output.name: -c.reshape(*c.shape[:2], *output.shape)}
        errors.of_seed(output.name, duals[output.name])
        box_terms = []
        for name, multiplier in parameters.beta.items():
            lower, upper = map(_per_row, self.boxes[name])
            multiplier = multiplier.expand(*c.shape[:2], *multiplier.shape[2:])
            duals[name] = duals[name] + multiplier if name in duals else multiplier
            end = torch.where(multiplier > 0, lower, upper)
            box_terms.append(-row_dot(multiplier, end))
            errors.of_product(multiplier, end)
            errors.of_seed(name, multiplier)
        h = walk(self.graph, duals, step)
        terms = torch.stack([*h.values(), *box_terms])
        objective, scale = -terms.sum(0), terms.detach().abs().sum(0)
        if (rounding := errors.total(scale)) is not None:
            objective = objective - rounding
        return DualPass(objective, kept, h, scale, gamma, rounding, slopes)


def _per_row(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(1)
