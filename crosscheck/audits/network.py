"""The model and its regions, in the form that `decide` takes: one graph with one input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

import fastdual
from crosscheck.bridge.import_check import require_faithful
from crosscheck.bridge.tolerance import pulled_into
from fastdual.graph import INPUT, Interval, Node, literal
from fastdual.importers import Groups, Model, graph_of
from fastdual.regions import Region, Regions, anchor, as_regions


@dataclass(frozen=True, eq=False)
class Network:
    """Some examples of the batch, which share their fixed inputs. The regions are in float64."""

    graph: fastdual.Graph
    regions: tuple[Region, ...]
    examples: Tensor

    @staticmethod
    def of(model: Model, region: Regions) -> list["Network"]:
        """Raises ArithmeticError if a graph differs from the model that it was read from."""
        groups = Groups.of(model, region)
        graph = graph_of(groups.model, groups.region)
        regions = [entry.to(torch.float64) for entry in as_regions(groups.region)]
        like = anchor(regions[0])
        examples = groups.examples or [torch.arange(len(like), device=like.device)]
        networks = [
            Network(own_graph, tuple(entry[own] for entry in regions), own)
            for own_graph, own in zip(groups.graphs or [graph], examples, strict=True)
        ]
        for network in networks:
            require_faithful(network.joined, network.region)
        return networks

    @property
    def centres(self) -> list[Tensor]:
        return [region.centre for region in self.regions]

    @cached_property
    def joined(self) -> fastdual.Graph:
        """The graph with one input, from which it takes the model's inputs if there are several."""
        graph = self.graph
        if len(graph.inputs) == 1:
            return graph
        name = "+".join(graph.nodes)  # longer than any other name
        shape = (sum(map(math.prod, graph.input_shapes)),)
        nodes = {name: Node(name, INPUT, shape), **graph.nodes}
        positions = torch.arange(1, shape[0] + 1, device="cpu")[None]
        for own, index in zip(graph.inputs, self.split(positions), strict=True):
            weights = {"index": literal(index.flatten())}
            nodes[own] = Node(own, "gather", nodes[own].shape, (name,), (shape,), weights=weights)
        joined = replace(
            graph, nodes=nodes, inputs=(name,), original=lambda x: graph.original(*self.split(x))
        )
        # A witness is rounded to the graph's dtype within `region`, which could leave a ball.
        return replace(joined, dtype=torch.float64) if self.is_enclosed else joined

    @cached_property
    def inner(self) -> Interval:
        """The box that a witness keeps to, on the joined input."""
        return Interval(*map(self.join, zip(*(r.hull() for r in self.regions), strict=True)))

    @cached_property
    def region(self) -> Region:
        """The joined input's region, which holds those of all the inputs."""
        shaped = [r for r in self.regions if not _is_box(r)]
        if self.is_enclosed or not shaped:
            hulls = (r.outward_hull() for r in self.regions)
            return fastdual.Box(*map(self.join, zip(*hulls, strict=True)))
        (ball,) = shaped
        if len(self.regions) == 1:
            return ball
        # The clip holds the other inputs fixed.
        assert isinstance(ball, fastdual.Ball)
        limits = (
            [end.expand_as(ball.x) for end in ball.limits()] if r is ball else r.hull()
            for r in self.regions
        )
        low, high = map(self.join, zip(*limits, strict=True))
        return fastdual.Ball(self.join(self.centres), ball.radius().flatten(), ball.p, (low, high))

    @cached_property
    def is_enclosed(self) -> bool:
        """Whether `region` is only a box around the regions, so that a point must be pulled in."""
        if len(self.regions) == 1 or all(map(_is_box, self.regions)):
            return False
        pairs = zip(self.regions, self.split(self.inner.radius), strict=True)
        varying = [r for r, radius in pairs if radius.any() or not _is_box(r)]
        return len(varying) > 1 or not isinstance(varying[0], fastdual.Ball)

    def inside(self, examples: Tensor, points: Tensor) -> Tensor:
        """Points of the joined `region`, moved into the regions of these examples."""
        if not self.is_enclosed:
            return points
        pairs = zip(self.regions, self.split(points), strict=True)
        return self.join([pulled_into(region[examples], x) for region, x in pairs])

    def up_to(self, name: str) -> fastdual.Graph:
        """The joined graph with this node as its output. The model shows only its own output."""
        graph = self.joined
        if name == graph.output:
            return graph
        nodes = {own: graph.nodes[own] for own in reversed(graph.ancestors(name))}
        part = replace(graph, nodes=nodes, output=name, outputs={}, whole=None)
        return replace(part, original=part)

    def join(self, inputs: Sequence[Tensor]) -> Tensor:
        return inputs[0] if len(inputs) == 1 else torch.cat([x.flatten(1) for x in inputs], 1)

    def split(self, points: Tensor) -> list[Tensor]:
        shapes = self.graph.input_shapes
        parts = points.flatten(1).split([math.prod(shape) for shape in shapes], 1)
        return [x.reshape(len(x), *shape) for x, shape in zip(parts, shapes, strict=True)]


def _is_box(region: Region) -> bool:
    if isinstance(region, fastdual.Ball):
        return region.p == math.inf
    return isinstance(region, fastdual.Box)


def in_order(networks: Sequence[Network], parts: Sequence[Tensor]) -> Tensor:
    """One tensor for the whole batch, from one for each network."""
    return torch.cat(list(parts))[torch.cat([network.examples for network in networks]).argsort()]
