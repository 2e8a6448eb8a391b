"""What is to be decided: regions of inputs, each with the cases that must be ruled out."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

import fastdual
from crosscheck.common.devices import batch_factor
from crosscheck.decide.outcome import Witness
from fastdual.branch import Batch
from fastdual.regions import Region

ELEMENTS_AT_ONCE = 1 << 23


@dataclass(frozen=True, eq=False)
class Goal:
    """A case is a conjunction of terms row·output + offset ≤ 0, on the inputs of one region.

    Its value at a point is its largest term, so a positive lower bound on that rules it out.
    Everything is in float64.
    """

    graph: fastdual.Graph
    region: Region
    rows: Tensor  # (rows, outputs)
    owner: Tensor  # (cases,), the region of each case, in ascending order
    terms: Tensor  # (cases, terms), as positions among the rows; a short case repeats a term
    offsets: Tensor  # (cases, terms)

    @staticmethod
    def of_rows(graph: fastdual.Graph, region: Region, c: Tensor) -> "Goal":
        """That every row of c (regions, rows, outputs) is positive, as margins must be."""
        rows = c.flatten(0, 1).double()
        cases = torch.arange(len(rows), device=c.device)
        offsets = rows.new_zeros(len(rows), 1)
        return Goal(graph, region, rows, cases // c.shape[1], cases[:, None], offsets)

    @cached_property
    def inner(self) -> fastdual.Interval:
        """The box that a counterexample keeps to, in each region."""
        return fastdual.Interval(*self.region.hull())

    def replay(self, cases: Tensor, points: Tensor) -> dict[int, Witness]:
        """The cases that the graph and the original model both meet, each at its rounded point."""
        graph, batch = self.graph, self.batch(cases[:, None])
        region = self.region[batch.regions]
        x = region.rounded(points, graph.dtype, self.inner.pick(batch.regions))
        outputs = [run(x).to(x).reshape(len(x), -1) for run in (graph, graph.original)]
        met = self.is_met(batch, x, outputs) & region.contains(x)
        witnesses = map(Witness, x.flatten(1)[met].tolist(), outputs[1][met].tolist())
        return dict(zip(cases[met].tolist(), witnesses, strict=True))

    def is_met(self, batch: Batch, points: Tensor, outputs: list[Tensor]) -> Tensor:
        """Whether each line's one case holds for the graph's outputs, and for the original's.

        A tie counts only after a final softmax or sigmoid, where rounding makes one of a gap.
        """
        ours, original = outputs
        if self.graph.whole is None:
            return torch.cat([batch.values(ours), batch.values(original)], 1).amax(1) < 0
        original = original - 0.5 if self.graph.whole.output_size == 1 else original
        return ((batch.values(ours) < 0) & (batch.values(original) <= 0)).all(1)

    def batch(self, cases: Tensor) -> Batch:
        """`cases` is (lines, cases). A row that several terms share is listed once."""
        terms = self.terms[cases]
        numbers, order = terms.flatten(1).sort(1)
        positions = (numbers.diff(dim=1, prepend=numbers[:, :1]) != 0).cumsum(1)
        distinct = numbers[:, :1].repeat(1, int(positions.max()) + 1).scatter(1, positions, numbers)
        terms = positions.scatter(1, order, positions).view(terms.shape)
        return Batch(
            self.owner[cases[:, 0]], cases, self.rows[distinct], terms, self.offsets[cases]
        )

    def lines_at_once(self, cases: int) -> int:
        """How many lines of so many cases fit in memory."""
        terms = cases * self.terms.shape[1]
        extra = terms + min(terms, len(self.rows)) * self.graph.output_size
        return at_once(self.graph, extra, self.rows.device)


def at_once(graph: fastdual.Graph, extra: int, device: torch.device) -> int:
    """How many runs of the graph fit in memory, if each holds `extra` further numbers."""
    size = extra + sum(node.size for node in graph.nodes.values())
    return max(1, batch_factor(device) * ELEMENTS_AT_ONCE // size)
