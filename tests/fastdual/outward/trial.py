"""One seed: a network, a way to bound it, and the oracle's judgement of every end."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

import fastdual
from tests.fastdual.outward.calls import random_call
from tests.fastdual.outward.draws import Draws
from tests.fastdual.outward.networks import hull, random_network
from tests.fastdual.outward.oracle import Oracle, mp, real
from tests.fastdual.outward.points import at_a_kink, real_region, steepest_directions

OBJECTIVES, PLANES = "objectives", "planes"


@dataclass(frozen=True)
class Violation:
    """`claim` is a node's name, `OBJECTIVES` or `PLANES`."""

    claim: str
    example: int
    entry: int
    lower: float
    upper: float
    value: object

    def __str__(self):
        excess = max(self.lower - self.value, self.value - self.upper)
        return (
            f"{self.claim}[{self.example}, {self.entry}] is {mp.nstr(self.value, 20)}, "
            f"outside [{self.lower!r}, {self.upper!r}] by {mp.nstr(excess, 3)}"
        )


class Trial:
    """The users' layers must be registered while it is made and used."""

    def __init__(self, seed, outward):
        self.seed, self.outward, self.draws = seed, outward, Draws(seed)
        self.network = random_network(self.draws)
        self.call = random_call(self.draws, self.network)
        self.like = hull(self.network.regions[0])[0]
        self.oracle = Oracle(self.network.graph, self.network.norms)

    def __str__(self):
        nodes = (f"{name}{list(node.shape)}" for name, node in self.network.graph.nodes.items())
        regions = (f"{type(r).__name__}{getattr(r, 'p', '')}" for r in self.network.regions)
        arguments = (
            key if isinstance(value, dict) or callable(value) else f"{key}={value}"
            for key, value in self.call.arguments.items()
        )
        return (
            f"seed {self.seed}: {' '.join(nodes)}\n"
            f"  {', '.join(regions)} in {self.draws.dtype}, {self.draws.scales} weights in "
            f"{self.draws.stored}; {self.call.method}({', '.join(arguments)})"
        )

    @cached_property
    def planes(self):
        if self.draws.wants_planes and self.outward and self.call.method != "interval_bound":
            return self.call.run(self.network, self.outward, planes=True)
        return None

    @cached_property
    def bounds(self):
        return self.planes.bounds if self.planes else self.call.run(self.network, self.outward)

    @cached_property
    def claims(self):
        """(lower, upper), each (batch, entries), for every box and for the objectives."""
        lower, upper = self.bounds.lower, self.bounds.upper
        ends = lower, torch.full_like(lower, math.inf) if upper is None else upper
        claims = {**self.bounds.intermediate, OBJECTIVES: ends}
        return {name: [end.detach().flatten(1) for end in box] for name, box in claims.items()}

    @cached_property
    def ends(self):
        """Every end that the call gave, in one flat tensor."""
        boxes = [end for box in self.bounds.intermediate.values() for end in box]
        given = [*boxes, self.bounds.lower, self.bounds.upper]
        return torch.cat([end.detach().flatten() for end in given if end is not None])

    def violations(self):
        """For each claim that fails, its first failure. A NaN fails, since it holds no value."""
        found = {}
        for example in range(len(self.like)):
            c = self.call.c
            rows = None if c is None else real(c[example] if c.dim() == 3 else c)
            for values in self.visit(example):
                if (output := values.get(self.network.graph.output)) is not None:
                    values[OBJECTIVES] = output if rows is None else rows @ output.ravel()
                claims = {
                    k: [end[example].tolist() for end in box] for k, box in self.claims.items()
                }
                if self.planes and OBJECTIVES in values:
                    values[PLANES], claims[PLANES] = (
                        values[OBJECTIVES],
                        self._heights(example, values),
                    )
                for name, ends in claims.items():
                    if name in values and name not in found:
                        entries = enumerate(zip(*ends, values[name].flat, strict=True))
                        for entry, (low, high, value) in entries:
                            if not low <= value <= high:
                                found[name] = Violation(name, example, entry, low, high, value)
                                break
        return list(found.values())

    def _heights(self, example, values):
        """Those of the lower and of the upper planes at this point."""

        def height(plane):
            weights = plane.weight if isinstance(plane.weight, tuple) else (plane.weight,)
            pairs = zip(weights, self.network.graph.inputs, strict=True)
            terms = (real(w[example].flatten(1)) @ values[name].ravel() for w, name in pairs)
            return sum(terms, real(plane.bias[example]))

        lower = height(self.planes.lower)
        return lower, height(self.planes.upper) if self.planes.upper else [math.inf] * len(lower)

    def visit(self, example):
        """The nodes' values at sharp points. The first example gets most: the biases aim at it."""
        regions = [real_region(region, example) for region in self.network.regions]
        visited = []

        def add(point):
            assert all(region.contains(z) for region, z in zip(regions, point, strict=True))
            key = [list(z.flat) for z in point]
            if all(key != [list(z.flat) for z in seen] for seen, _ in visited):
                visited.append((point, self.oracle.values(point)))

        for directions in self._directions(example):
            for sign in (1, -1):
                add([r.farthest(sign * v) for r, v in zip(regions, directions, strict=True)])
        if example == 0:
            add([region.centre.reshape(region.shape) for region in regions])
            add([region.nearest_to_zero() for region in regions])
            layers = self.network.graph.bind(self.like)
            for _ in range(2 if len(visited) > 1 and all(r.is_convex for r in regions) else 0):
                if point := at_a_kink(self.draws, layers, visited):
                    add(point)
        return [values for _, values in visited]

    def _directions(self, example):
        graph, draws = self.network.graph, self.draws
        directions = []
        if self._input_duals:
            objective = draws.randrange(self.bounds.lower.shape[1])
            directions.append([v[example, objective] for v in self._input_duals])
        if example == 0 or not directions:
            directions.append([draws.normals(shape) for shape in graph.input_shapes])
        if example == 0:
            names = [*self.bounds.intermediate, graph.output]
            directions += steepest_directions(draws, self.network, 0, draws.choices(names, k=3))
        return directions

    @cached_property
    def _input_duals(self):
        """The lower bound's dual at each input, which points to the corner that it minimises at."""
        if self.call.method == "interval_bound" or not self.ends.isfinite().all():
            return []
        network = self.network
        with torch.no_grad():
            duals = fastdual.dual_pass(network.graph, network.regions, self.call.c, self.bounds).v
        return [duals[name] for name in network.graph.inputs]
