"""The least of ±f(z) − slope·z on a box, for an entrywise layer f, to any precision."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from crosscheck.decide.outcome import Clock
from crosscheck.decide.search import ranks
from fastdual.graph import Interval
from fastdual.layers import Entrywise

OUR_ROUNDING = 256 * torch.finfo(torch.float64).eps  # as a share of the numbers in f − slope·z
LINES_AT_ONCE, MOST_PIECES, MOST_HALVINGS = 1 << 14, 1 << 18, 64
SETTLED = 0.01  # a line's error is searched for until it is known to this share


class Lines(NamedTuple):
    """One entry for each line. The first three have a last axis for the function's inputs."""

    lower: Tensor
    upper: Tensor
    slope: Tensor
    offset: Tensor
    sign: Tensor

    def pick(self, chosen: Tensor) -> "Lines":
        return Lines(*(part[chosen] for part in self))


@dataclass(frozen=True, eq=False)
class Curve:
    """An entrywise layer bounds f − slope·z on a box, which is halved until that is enough."""

    layer: Entrywise
    neurons: Tensor  # of each line, since a layer's weights may differ between them

    def size(self, lines: Lines) -> Tensor:
        """A line can only fail where f is about its own size, so f's larger end does not count."""
        sizes = []
        for own in torch.arange(len(lines.offset), device=lines.offset.device).split(LINES_AT_ONCE):
            places, lower, upper = self._laid_out(own, lines.lower[own], lines.upper[own])
            box = Interval(lower, upper)
            image = Interval(self.layer.forward(lower), self.layer.forward(upper)).sorted()
            smaller = image.lower.abs().minimum(image.upper.abs())
            hidden = self.layer.hidden_size(Interval(smaller, smaller), box)
            sizes.append((smaller + hidden).flatten()[places])
        return torch.cat(sizes).nan_to_num(0.0, 0.0) + lines.offset.abs().nan_to_num(0.0, 0.0)

    def least(self, lines: Lines, limit: Tensor, error: Tensor, clock: Clock) -> tuple[Tensor, ...]:
        proved, points = torch.full_like(limit, math.inf), lines.lower.clone()
        reached = proved.clone()
        for owner in torch.arange(len(limit), device=limit.device).split(LINES_AT_ONCE):
            pieces = lines.pick(owner)
            for halvings in range(MOST_HALVINGS + 1):
                bound, value, z = self._bound(owner, pieces)
                bound = (bound - error[owner]).nan_to_num(-math.inf, -math.inf, -math.inf)
                better = (ranks(owner, value) == 0) & (value < reached[owner])
                reached[owner[better]], points[owner[better]] = value[better], z[better]
                # A refuted line is followed further, to find about the whole of its error.
                least, wanted = reached[owner], limit[owner]
                nearly_least = least - SETTLED * (pieces.offset - least) - 2 * error[owner]
                halved = bound < nearly_least.where(least < wanted, wanted)
                if halvings == MOST_HALVINGS or halved.sum() > MOST_PIECES or not clock.left:
                    halved[:] = False
                proved.scatter_reduce_(0, owner[~halved], bound[~halved], "amin")
                if not halved.any():
                    break
                owner, pieces = owner[halved].repeat(2), _halves(pieces.pick(halved))
        return proved, reached, points

    def _bound(self, owner: Tensor, pieces: Lines) -> tuple[Tensor, Tensor, Tensor]:
        """For each piece a lower bound, and the least of three values with its point."""
        slope = pieces.sign[:, None] * pieces.slope
        places, lower, upper, laid_slope = self._laid_out(owner, pieces.lower, pieces.upper, slope)
        least, most = (o.flatten()[places] for o in self.layer.offsets_of(laid_slope, lower, upper))
        points = lower, lower / 2 + upper / 2, upper
        z = torch.stack([point.flatten()[places] for point in points], 1)
        y = torch.stack([self.layer.forward(point).flatten()[places] for point in points], 1)
        # Where f is undefined or overflows, a point shows nothing.
        value, best = (
            (pieces.sign[:, None] * y - pieces.slope * z).where(y.isfinite(), math.inf).min(1)
        )
        return least.where(pieces.sign > 0, -most), value, z.gather(1, best[:, None])

    def _laid_out(self, owner: Tensor, *columns: Tensor) -> tuple[Tensor, ...]:
        """Each column as a batch for the layer, with every number at its own neuron, and where."""
        node = self.layer.node
        if self.layer.is_built_in and all(w.numel() == 1 for w in self.layer.weights.values()):
            places = torch.arange(len(owner), device=owner.device)
            return places, *(column.reshape(-1, *[1] * len(node.shape)) for column in columns)
        neurons = self.neurons[owner]
        rows = ranks(neurons, owner)
        places, blank = (
            rows * node.size + neurons,
            columns[0].new_ones((int(rows.max()) + 1) * node.size),
        )
        laid = (blank.index_copy(0, places, column.flatten()) for column in columns)
        return places, *(column.view(-1, *node.shape) for column in laid)


def _halves(pieces: Lines) -> Lines:
    middle = pieces.lower / 2 + pieces.upper / 2
    halves = pieces._replace(upper=middle), pieces._replace(lower=middle)
    return Lines(*map(torch.cat, zip(*halves, strict=True)))
