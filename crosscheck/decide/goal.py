"""One region of a query as tensors: what must be proved positive, and what counts as a witness."""

import math
from functools import partial

import torch
from torch import Tensor

import fastdual
from crosscheck.decide.outcome import Witness
from crosscheck.decide.witness import rounded_within
from crosscheck.vnnlib import Query, Region

REPLAYS = 3  # of the best candidates in a batch
NEARLY = 1e-8  # a candidate that misses by this share of the offsets is still worth a replay


def require_match(query: Query, graph: fastdual.Graph) -> None:
    """Tensors match by position, and may differ in axes of length 1 or be flat."""
    if len(graph.inputs) != 1:
        raise ValueError(f"the network has {len(graph.inputs)} inputs, and a query takes one")
    for tensor, node in (query.input, graph.inputs[0]), (query.output, graph.output):
        shapes = tensor.shape, graph.nodes[node].shape
        declared, real = ([length for length in shape if length > 1] for shape in shapes)
        if declared != real and (len(declared) > 1 or math.prod(declared) != math.prod(real)):
            raise ValueError(
                f"line {tensor.line} of the query declares {tensor.name!r} with the shape "
                f"{list(shapes[0])}, but the network's is {list(shapes[1])}; give matching files"
            )


class Goal:
    """A case is ruled out once one of its rows is proved positive. Points are flat, in float64."""

    def __init__(self, graph: fastdual.Graph, region: Region, device: torch.device | str) -> None:
        self.graph, self.region = graph, region
        tensor = partial(torch.tensor, device=device)
        self.lower, self.upper = tensor(region.outer)
        self.rows, self.offsets = tensor(region.rows), tensor(region.offsets)
        longest = max(map(len, region.cases))
        # (cases, longest), filled up by repeating a row
        self.cases = tensor([c + c[:1] * (longest - len(c)) for c in region.cases])
        self.open = tensor([True] * len(self.cases))
        # An input that is fixed at a decimal lies between two floats, but is not free.
        self.free = tensor(region.inner[0] < region.inner[1])
        # For proofs: the query's own offsets are decimals, and none is below these.
        self.least_offsets = self.offsets - torch.finfo(torch.float64).eps * self.offsets.abs()

    def shaped(self, points: Tensor) -> Tensor:
        return points.reshape(-1, *self.graph.input_shapes[0])

    def box(self, lower: Tensor, upper: Tensor) -> fastdual.Box:
        return fastdual.Box(self.shaped(lower), self.shaped(upper))

    def row_values(self, points: Tensor) -> Tensor:
        outputs = self.graph(self.shaped(points)).reshape(len(points), -1)
        return outputs @ self.rows.T.to(outputs) + self.offsets.to(outputs)

    def distances(self, points: Tensor) -> Tensor:
        """(points, cases): at most 0 where the point meets the case."""
        return self.row_values(points)[:, self.cases].amax(2).nan_to_num(math.inf)

    def witness(self, points: Tensor) -> Witness | None:
        """A point of the exact box at which both the graph and the original model are bad."""
        distances = self.distances(points).amin(1)
        best = distances.argsort()[:REPLAYS]
        lower, upper = self.lower.new_tensor(self.region.inner)
        for point in points[best[distances[best] <= NEARLY * (1 + self.offsets.abs().max())]]:
            x = self.shaped(rounded_within(point, lower, upper, self.graph.dtype))
            if self.region.is_bad(self.graph(x).flatten().tolist()):
                found = Witness(x.flatten().tolist(), self.graph.original(x).flatten().tolist())
                if self.region.is_bad(found.y) and self.region.contains(found.x):
                    return found
        return None
