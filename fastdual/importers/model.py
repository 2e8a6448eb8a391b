"""The graph of whatever a caller gives as the model, or its graphs, if masks differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from fastdual.dual.budget import slices
from fastdual.dual.problem import Overrides, Problem
from fastdual.graph.dag import Graph
from fastdual.importers.passes.softmax_forms import (
    long_softmaxes,
    with_long_softmaxes,
    with_softmax_forms,
)
from fastdual.importers.torch.run import interleave
from fastdual.importers.torch.tracing import Example, trace
from fastdual.regions.shapes import Regions, anchor, as_regions, held_inputs

Model = nn.Module | Graph


def graph_of(model: Model, region: Regions) -> Graph:
    """The model's graph, after checking that the region fits it. Its inputs go in that order."""
    anchors = tuple(anchor(entry) for entry in as_regions(region))
    if not isinstance(model, Model):
        raise ValueError(
            f"the model is a {type(model).__name__}; give an nn.Module, or a graph from load_onnx"
        )
    if len({(x.dtype, x.device) for x in anchors}) > 1:
        raise ValueError("the inputs differ in dtype or device; convert them to the same")
    held = held_inputs(region)
    if isinstance(model, nn.Module):
        model = trace(model, _keyed_as(region, interleave(anchors, held)))
    elif held:
        raise ValueError(
            f"input {_label(region, min(held))} has dtype {held[min(held)].dtype}, but a graph "
            "takes only floating-point inputs; give the module itself, or leave that input out"
        )
    elif isinstance(region, Mapping):
        model = _in_order(model, tuple(region))
    model.check_inputs(*anchors)
    return model


def _keyed_as(region: Regions, tensors: tuple[Tensor, ...]) -> Example:
    return dict(zip(region, tensors, strict=True)) if isinstance(region, Mapping) else tensors


def _label(region: Regions, position: int) -> str:
    return repr([*region][position] if isinstance(region, Mapping) else position)


def _in_order(graph: Graph, names: tuple[str, ...]) -> Graph:
    if names == graph.inputs:
        return graph
    if set(names) != set(graph.inputs):
        raise ValueError(
            f"the regions are for {', '.join(map(repr, names))}; give one for each of the model's "
            f"inputs, which are {', '.join(map(repr, graph.inputs))}"
        )
    original = partial(_reordered, graph.original, [names.index(name) for name in graph.inputs])
    whole = graph.whole and _in_order(graph.whole, names)
    return replace(graph, inputs=names, original=original, whole=whole)


def _reordered(function: Callable[..., Tensor], order: list[int], *inputs: Tensor) -> Tensor:
    return function(*(inputs[position] for position in order))


@dataclass(frozen=True)
class Groups:
    """The examples that share their boolean and integer inputs, such as masks and token ids.

    A graph holds one value of these. The module is traced once, and each value gets the same nodes
    with its own constants. `model` and `region` lack them. Without any, there are no `graphs`.
    """

    model: Model
    region: Regions
    graphs: tuple[Graph, ...] = ()
    examples: tuple[Tensor, ...] = ()  # those that each graph serves
    for_loss: bool = False  # only the objectives' bounds will be read
    keeps_planes: bool = False  # the planes in the input will be read too

    @staticmethod
    def of(model: Model | Groups, region: Regions) -> Groups:
        if isinstance(model, Groups):
            return model
        fixed = held_inputs(region)
        if not (fixed and isinstance(model, nn.Module)):
            return Groups(model, region)
        regions = as_regions(region)
        batch, firsts = len(anchor(regions[0])), [anchor(entry)[:1] for entry in regions]
        for position, x in fixed.items():
            if x.shape[:1] != (batch,) or x.numel() == 0:
                raise ValueError(
                    f"input {_label(region, position)} has shape {tuple(x.shape)}; give one row "
                    f"for each of the {batch} examples"
                )
        rows = torch.cat([x.reshape(batch, -1).cpu().long() for x in fixed.values()], 1)
        values, kinds = rows.unique(dim=0, return_inverse=True)
        examples = [(kinds == kind).nonzero()[:, 0] for kind in range(len(values))]
        held = ({i: x[own[:1]] for i, x in fixed.items()} for own in examples)
        graphs = tuple(trace(model, _keyed_as(region, interleave(firsts, one))) for one in held)
        if len({repr(graph) for graph in graphs}) > 1:
            raise ValueError("the model's layers change from one call to the next; make it fixed")
        device = anchor(regions[0]).device
        return Groups(graphs[0], regions, graphs, tuple(own.to(device) for own in examples))

    def problem(
        self,
        c: Tensor | None,
        layers: Overrides | None,
        outward: bool,
        memory: int | None,
        by_layer: Sequence[object] = (),
    ) -> Problem:
        """Its softmaxes have the forms that fit `memory` and the arguments that go by layer."""
        graph = with_softmax_forms(graph_of(self.model, self.region), memory, by_layer, layers)
        return Problem.of(graph, self.region, c, layers, outward)

    @property
    def order(self) -> Tensor | None:
        """Puts results that were joined group by group back in the order of the examples."""
        return torch.cat(self.examples).argsort() if len(self.graphs) > 1 else None

    def outputs(self, inputs: Sequence[Tensor]) -> Tensor:
        """The model's answers, for one batch of each floating-point input."""
        if len(self.graphs) < 2:
            return self.model(*inputs)
        pairs = zip(self.graphs, self.examples, strict=True)
        return torch.cat([graph(*(x[own] for x in inputs)) for graph, own in pairs])[self.order]

    def parts(
        self, problem: Problem, most: int, layers: Overrides | None
    ) -> Iterator[tuple[slice | Tensor, Problem]]:
        """The problem of `model`, in parts of at most `most` examples, each with its own layers."""
        if len(self.graphs) < 2:
            yield from ((part, problem[part]) for part in slices(len(problem.like), most))
            return
        for graph, examples in zip(self.graphs, self.examples, strict=True):
            graph = with_long_softmaxes(graph, long_softmaxes(problem.graph))
            bound = graph.bind(problem.like, layers, problem.outward)
            own = replace(problem, graph=graph, layers=bound)
            yield from ((part, own[part]) for part in examples.split(most))
