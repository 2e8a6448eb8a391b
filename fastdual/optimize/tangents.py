"""A table of an entrywise layer's tangents, along which the ascent slides each row's line.

One position p in [0, 1] stands for a point between the ends of the box, and so for a tangent on
each side. Between two entries the table mixes their lines, so every p gives sound ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from fastdual.dual.rules import Choice, Slopes
from fastdual.graph.interval import Interval
from fastdual.layers import Elementwise, Entrywise, Layer
from fastdual.layers.free_lines import FreeLines
from fastdual.layers.nonlinear import Family

CELLS = 32  # a mixture's line is then within about a thousandth of the relaxation's gap of f

# From the inputs' values at the dual's minimiser to the output's, and to J's gradients.
Response = Callable[[Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]


def has_table(layer: Layer) -> bool:
    """The lines of a user's layer may come in any order, so the ascent mixes them by weights."""
    return isinstance(layer, Entrywise) and (layer.is_built_in or layer.has_free_tangents)


@dataclass(frozen=True)
class Tangents:
    """Tensors are (batch, 2 or 2·(cells + 1), *shape), with the lower side first."""

    first: Tensor  # the slope at p = 0
    span: Tensor  # what it gains up to p = 1
    crown: Tensor  # CROWN's slopes
    offsets: Tensor
    rises: Tensor  # from each offset to the next
    cells: int

    @staticmethod
    def of(layer: Entrywise, family: Family, box: Interval) -> Tangents:
        free = FreeLines(layer, box.per_row())
        alpha = torch.cat([family.choose(policy) for policy in (0.0, 1.0, "crown")], 1)
        first, last, crown = free.slopes_of(family, alpha).unbind(1)
        # A ReLU's lines are all mixtures of two, and p is its α.
        cells = 1 if isinstance(layer, Elementwise) else CELLS
        places = torch.linspace(0, 1, cells + 1, dtype=first.dtype, device=first.device)
        places = places.reshape(-1, *[1] * (first.dim() - 1))
        lines = free.relax(torch.lerp(first[:, None], last[:, None], places))
        sides = lines.lower_offset, lines.upper_offset
        rises = [side.diff(dim=1) for side in sides]
        rises = [torch.cat([rise, rise[:, -1:]], 1) for rise in rises]
        return Tangents(first, last - first, crown, torch.cat(sides, 1), torch.cat(rises, 1), cells)

    def __getitem__(self, examples: Tensor) -> Tangents:
        names = (field.name for field in fields(self) if field.name != "cells")
        return replace(self, **{name: getattr(self, name)[examples] for name in names})

    def position(self, slopes: Tensor, v: Tensor) -> Tensor:
        """The p that gives these slopes (batch, 1 or rows, 2, *shape), on the side that v̂ uses."""
        below, above = ((slopes - self.first[:, None]) / self.span[:, None]).unbind(2)
        # A side with only one line leaves the choice to the other.
        uses_above = ((v > 0) & (self.span[:, 1:] != 0)) | (self.span[:, :1] == 0)
        return above.where(uses_above, below).nan_to_num(0.5).clamp(0, 1)

    def choice(self, position: Tensor) -> Choice:
        if self.cells == 1:
            return position
        return Slopes(torch.addcmul(self.first[:, None], position.unsqueeze(2), self.span[:, None]))

    def step(self, position: Tensor, v: Tensor) -> tuple[Sequence[Tensor], Tensor, Response]:
        """The layer's backward step, and its response to the minimiser, in closed form."""
        above = (v > 0).to(v.dtype)
        span = torch.lerp(self.span[:, :1], self.span[:, 1:], above)
        slope = torch.lerp(self.first[:, :1], self.first[:, 1:], above).addcmul_(position, span)
        place = above.mul_(self.cells + 1).add_(position, alpha=self.cells)
        cell = place.long()
        rise = self.rises.gather(1, cell)
        offset = self.offsets.gather(1, cell).addcmul_(place.frac_(), rise)

        def respond(inputs: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
            gradient = rise.mul_(-self.cells).addcmul_(span, inputs[0], value=-1).mul_(v)
            return offset.addcmul_(slope, inputs[0]), (gradient,)

        return (v * slope,), (v * offset).flatten(2).sum(2), respond
