"""Lines of any slopes around an entrywise layer, each moved as near to f as the layer knows how."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.layers.elementwise import Entrywise, Lines, padding_of
from fastdual.layers.nonlinear import Errors, Family


@dataclass(frozen=True)
class FreeLines(Family):
    """Its α is the lower and the upper line's slopes, as (batch, rows, 2, *shape)."""

    layer: Entrywise
    box: Interval  # with a row axis

    def choose(self, policy: str | float) -> Tensor:
        family = self.layer.over(self.box)
        return self.slopes_of(family, family.choose(policy))

    def slopes_of(self, family: Family, alpha: Tensor) -> Tensor:
        """The slopes that α gives in the layer's own family."""
        lines = family.relax(alpha)
        assert isinstance(lines, Lines)
        *slopes, _ = torch.broadcast_tensors(lines.lower_slope, lines.upper_slope, self.box.lower)
        return torch.stack(slopes, 2)

    def relax(self, alpha: Tensor) -> Lines:
        below, above = alpha.unbind(2)
        least, _ = self.layer.offsets_of(below, *self.box)
        _, most = self.layer.offsets_of(above, *self.box)
        return Lines(below, least, above, most)

    def relax_outward(self, alpha: Tensor, errors: Errors) -> tuple[Lines, Tensor]:
        """An offset may have been mixed from the listed lines, and then it has their errors too."""
        lines = self.relax(alpha)
        with torch.no_grad():
            listed = (line for side in self.layer.listed(self.box) for line in side)
            inherited = (a.abs() * errors.inputs[0] + errors.share * b.abs() for a, b in listed)
            return lines, padding_of(lines, errors) + reduce(torch.maximum, inherited)
