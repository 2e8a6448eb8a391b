"""One network and a few regions, as each of the two sides sees them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge.network import ball_of, to_network, to_region
from crosscheck.bridge.rules import for_float64
from exact.problem.regions import Region as ExactRegion
from fastdual.dual import Overrides, Problem
from fastdual.graph import Shape
from fastdual.importers import graph_of, with_softmax_forms
from fastdual.layers import Nonlinear
from fastdual.regions import Region, Regions, anchor, as_regions

LP_TOLERANCE = 1e-7
CONIC_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Case:
    """`graph` and `regions` are what the dual sees, and `network` is what the LP sees."""

    graph: fastdual.Graph
    network: exact.Network
    regions: tuple[Region, ...]  # in float64
    c: Tensor  # (examples, objectives, outputs)
    layers: Overrides | None  # the dual layers under test, in place of built-in ones
    tolerance: float  # how closely the solver's values can be compared, relative to 1 + |value|
    first: int = 0  # the position of its first example in the whole batch

    @staticmethod
    def of(
        graph: fastdual.Graph, region: Regions, C: Tensor | None, layers: Overrides | None = None
    ) -> Case:
        regions = tuple(entry.to(torch.float64) for entry in as_regions(region))
        graph = with_softmax_forms(graph, None, overridden=layers)
        problem = Problem.of(graph_of(graph, regions), regions, C, layers)
        conic = any(ball is not None and ball.p == 2 for ball in map(ball_of, regions))
        tolerance = CONIC_TOLERANCE if conic else LP_TOLERANCE
        network = to_network(graph, layers)  # first, since it refuses what is too large
        c = problem.rows(slice(0, problem.objectives))
        return Case(graph, network, regions, c, layers, tolerance)

    def __len__(self) -> int:
        return len(self.c)

    def __getitem__(self, examples: slice) -> Case:
        regions = tuple(region[examples] for region in self.regions)
        return replace(self, regions=regions, c=self.c[examples], first=self.first + examples.start)

    @property
    def like(self) -> Tensor:
        return anchor(self.regions[0])

    @property
    def problem(self) -> Problem:
        return Problem.of(self.graph, self.regions, self.c, self.layers)

    @property
    def alpha_shapes(self) -> dict[str, Shape]:
        layers = self.graph.bind(self.like, self.layers).items()
        return {k: one.alpha_shape(self.like) for k, one in layers if isinstance(one, Nonlinear)}

    @property
    def parameter_shapes(self) -> dict[str, dict[str, Shape]]:
        """Those of `bound`'s alpha, beta and gamma, by layer, for one example and one objective."""
        nodes = {name: node.shape for name, node in self.graph.nodes.items()}
        sums = {name: (*shape[:-1], 1) for name, shape in nodes.items()}
        return {"alpha": self.alpha_shapes, "beta": nodes, "gamma": sums}

    def exact_regions(self, example: int) -> dict[str, ExactRegion]:
        pairs = zip(self.graph.inputs, self.regions, strict=True)
        return {name: to_region(region, example) for name, region in pairs}

    def bound(self, **options: Any) -> fastdual.Bounds:
        """The dual under test, through the entry point that users call."""
        options = {name: for_float64(option) for name, option in options.items()}
        return fastdual.bound(self.graph, self.regions, self.c, layers=self.layers, **options)
