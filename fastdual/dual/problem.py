"""The arguments of a bound, checked and brought into one form."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fastdual.graph.dag import Graph, values_at
from fastdual.graph.interval import Interval, enclosing
from fastdual.graph.logits import class_scores
from fastdual.graph.tensors import one_hot
from fastdual.layers import Layer
from fastdual.regions.arguments import broadcasts, require, require_finite
from fastdual.regions.shapes import Regions, as_regions
from fastdual.regions.support import Support

Boxes = Mapping[str, Iterable[Tensor | None]]  # (lower, upper) by layer name
Overrides = Mapping[str, type[Layer]]


def margins(labels: Tensor, classes: int) -> Tensor:
    """C of shape (batch, classes − 1, classes): the label's output minus each other, in order.

    `classes` is the number of outputs. A lone output is the logit of class 1 against class 0, so
    its C is (batch, 1, 1): +1 for the label 1, and −1 for the label 0.
    """
    if not isinstance(labels, Tensor):
        labels = torch.as_tensor(labels)
    if labels.dim() != 1 or labels.is_floating_point():
        raise ValueError(
            f"the labels have shape {tuple(labels.shape)} and dtype {labels.dtype}; "
            "give one integer for each example, such as argmax(1) of one-hot labels"
        )
    if classes < 1:
        raise ValueError(f"classes is {classes}; give the number of the network's outputs")
    # Row k gives the score of class k from the outputs.
    scores = class_scores(torch.eye(classes, device=labels.device)).T
    labels, classes = labels.long(), len(scores)
    require(
        (labels >= 0) & (labels < classes), "a label is out of range", f"use 0 to {classes - 1}"
    )
    others = torch.arange(classes - 1, device=labels.device)
    return scores[labels, None] - scores[others + (others >= labels[:, None])]


@dataclass(frozen=True)
class Problem:
    graph: Graph
    layers: Mapping[str, Layer]
    supports: Mapping[str, Support]
    c: Tensor | None  # (batch, objectives, outputs); None stands for every output
    centres: Mapping[str, Tensor]  # of the regions, before any clipping
    outward: bool = False
    may_be_empty: bool = False  # a crossed box then proves its example, and is no error
    keeps_planes: bool = False

    @staticmethod
    def of(
        graph: Graph,
        region: Regions,
        c: Tensor | None,
        layers: Overrides | None,
        outward: bool = False,
    ) -> Problem:
        """The region must fit the graph, as `graph_of` ensures."""
        regions = dict(zip(graph.inputs, as_regions(region), strict=True))
        supports = {name: own.support(outward) for name, own in regions.items()}
        centres = {name: own.centre for name, own in regions.items()}
        like = supports[graph.inputs[0]].centre
        objectives = None if c is None else _objectives(c, like, graph.output_size)
        bound = graph.bind(like, layers, outward)
        return Problem(graph, bound, supports, objectives, centres, outward)

    @cached_property
    def at_centre(self) -> dict[str, Tensor]:
        """Every node's value at the centre of the region."""
        return values_at(self.centres, self.layers)

    @cached_property
    def like(self) -> Tensor:
        """A tensor with the batch size, dtype and device of the bound."""
        return self.supports[self.graph.inputs[0]].centre

    @property
    def objectives(self) -> int:
        return self.graph.output_size if self.c is None else self.c.shape[1]

    def __getitem__(self, examples: slice | Tensor) -> Problem:
        if isinstance(examples, slice) and examples == slice(0, self.like.shape[0]):
            return self
        supports = {name: support[examples] for name, support in self.supports.items()}
        centres = {name: centre[examples] for name, centre in self.centres.items()}
        c = None if self.c is None else self.c[examples]
        return replace(self, supports=supports, c=c, centres=centres)

    def rows(self, chosen: slice) -> Tensor:
        """Some rows of C. The identity is only ever built in such parts."""
        if self.c is not None:
            return self.c[:, chosen]
        outputs = torch.arange(chosen.start, chosen.stop, device=self.like.device)
        return one_hot(outputs, self.graph.output_size, self.like).expand(len(self.like), -1, -1)

    def require_finite_numbers(self) -> None:
        """What to check once a bound has turned out infinite: C and the weights."""
        if self.c is not None:
            require_finite(self.c, "C")
        like = self.like[:1]
        if self.outward:  # one that only overflows float32 makes the bound infinite, and no more
            like = like.double()
        for name, layer in self.graph.bind(like).items():
            for key, weight in layer.weights.items():
                if layer.takes_infinite_weights:
                    weight = weight.masked_fill(weight.isinf(), 0)
                require_finite(weight, f"the {key} of layer '{name}'")

    def shape_of(self, name: str, argument: str) -> tuple[int, ...]:
        if name not in self.graph.nodes:
            names = ", ".join(self.graph.nodes)
            raise ValueError(f"{argument} names the layer '{name}', but the layers are {names}")
        return self.graph.nodes[name].shape

    def claimed_boxes(self, boxes: Boxes) -> dict[str, Interval]:
        """The boxes in the layers' shapes, with a missing end as infinite. They may be reversed."""
        claimed = {}
        for name, ends in boxes.items():
            shape = (len(self.like), *self.shape_of(name, "intermediate"))
            if isinstance(ends, Tensor):
                raise ValueError(f"the box of '{name}' is one tensor; give a pair (lower, upper)")
            if isinstance(ends, str) or not isinstance(ends, Iterable):
                raise ValueError(
                    f"the box of '{name}' is a {type(ends).__name__}; give (lower, upper). "
                    "Policies by layer go into alpha"
                )
            first, last = ends
            low, high = -math.inf if first is None else first, math.inf if last is None else last
            lower, upper = _like(low, self.like), _like(high, self.like)
            if self.outward:
                lower, upper = enclosing(low, high, self.like)
            # The box of one example is not valid for others, so a batch axis never broadcasts.
            for end in (lower, upper):
                if not broadcasts(end, shape) or (end.dim() == len(shape) and len(end) != shape[0]):
                    raise ValueError(
                        f"the box of '{name}' has shape {tuple(end.shape)}; give {shape}"
                    )
            claimed[name] = Interval(lower.expand(shape), upper.expand(shape))
        return claimed

    def given_boxes(self, boxes: Boxes) -> dict[str, Interval]:
        given = self.claimed_boxes(boxes)
        for name, (lower, upper) in given.items():
            if not (lower <= upper).all():
                # Boxes from an earlier bound may cross by rounding.
                slack = torch.finfo(lower.dtype).eps ** 0.5 * (1 + upper.abs())
                holds = (lower <= upper) | (lower - upper <= slack)
                # A split crosses one entry. Many crossed and none in order is a swapped pair.
                if self.may_be_empty and ((lower < upper).any() or (~holds).sum() == 1):
                    holds = holds | (lower > upper)
                require(holds, f"the box of '{name}' is reversed or NaN", "give lower ≤ upper")
        return given


def _objectives(c: Tensor, like: Tensor, outputs: int) -> Tensor:
    c = _like(c, like)
    batched = c[None] if c.dim() == 2 else c
    fits = batched.dim() == 3 and len(batched) in (1, len(like)) and batched.shape[2] == outputs
    if not fits or c.numel() == 0:
        raise ValueError(
            f"C has shape {tuple(c.shape)}; give ({len(like)}, objectives, {outputs}), "
            f"or (objectives, {outputs}) to share it"
        )
    if c.is_cpu:  # a card would have to wait, so there it is checked only if the bound is infinite
        require_finite(c, "C")
    return batched if batched.shape[0] == like.shape[0] else batched.expand(len(like), -1, -1)


def _like(value: Tensor | float, like: Tensor) -> Tensor:
    return torch.as_tensor(value, dtype=like.dtype, device=like.device)
