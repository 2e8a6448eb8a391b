"""The matrix product of two activations, as in attention. `bilinear` has its planes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastdual.graph.interval import Interval, widened
from fastdual.graph.tensors import Shape
from fastdual.layers.bilinear import Product, ProductPlanes
from fastdual.layers.nonlinear import by_sign


class Matmul(Product):
    """x @ y, with McCormick's four planes for each product of two numbers.

    The inputs are (*stack, m, k) and (*stack, k, n), and the terms (*stack, m, k, n).
    """

    @property
    def term_shape(self) -> Shape:
        return (*self.node.input_shapes[0], self.node.shape[-1])

    @property
    def planes_type(self) -> type[ProductPlanes]:
        return MatmulPlanes if self.is_built_in else ProductPlanes

    def as_terms(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return x.unsqueeze(-1), y.unsqueeze(-3)

    def total(self, a: Tensor, b: Tensor) -> Tensor:
        """While all terms share one α, a is laid out as x and b as y, and no term is stored."""
        if a.shape[-1] == b.shape[-3] == 1 and a.shape[-2] == b.shape[-2]:
            return a.squeeze(-1) @ b.squeeze(-3)
        return (a * b).sum(-2)

    def pull(self, v: Tensor, slope: Tensor, position: int) -> Tensor:
        return torch.einsum(f"...mn,...mkn->...{('mk', 'kn')[position]}", v, slope)

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0] @ inputs[1]

    def image(self, *boxes: Interval) -> Interval:
        """Exact for each term unless both of its factors can change sign, and it needs no terms."""
        (x, r), (y, s) = ((box.centre, box.radius) for box in boxes)
        x_part, y_part = x.clamp(-r, r), y.clamp(-s, s)
        centre = x @ y + x_part @ y_part
        radius = (
            (x.abs() - x_part.abs()) @ s + x_part.abs() @ (s - y_part.abs()) + r @ (y.abs() + s)
        )
        radius = widened(centre, radius)
        lower = centre - radius
        lower = lower.masked_fill((lower < 0) & self.is_nonnegative(*boxes), 0.0)
        return Interval(lower, centre + radius)

    def hidden_size(self, image: Interval, *boxes: Interval) -> Tensor | float:
        return boxes[0].size @ boxes[1].size + super().hidden_size(image, *boxes)

    def is_nonnegative(self, *boxes: Interval) -> Tensor | bool:
        x, y = (box.lower >= 0 for box in boxes)
        return x.all(-1, keepdim=True) & y.all(-2, keepdim=True)


class MatmulPlanes(ProductPlanes):
    """Planes with one row, which can hand back a mostly zero dual without building it.

    `examples` (groups,) says whose planes each group of rows meets.
    """

    def hand_back_units(self, examples: Tensor, outputs: Tensor, signs: Tensor) -> Sequence[Tensor]:
        """For a sign at one flat output, which reads one row of x and one column of y."""
        node, term_shape = self.layer.node, self.layer.term_shape
        *stack, m, n = torch.unravel_index(outputs, node.shape)
        groups, rows = (torch.arange(length, device=m.device) for length in outputs.shape)
        signs, duals = signs.unsqueeze(-1), []
        for position, line in enumerate((m, n)):
            below, above = (
                side[position][:, 0].expand(-1, *term_shape).mT[examples[:, None], *stack, m, n]
                for side in (self.lower, self.upper)
            )
            duals.append(signs.new_zeros(*outputs.shape, *node.input_shapes[position]))
            by_line = duals[-1].mT if position else duals[-1]
            by_line[groups[:, None], rows, *stack, line] = signs * above.where(signs > 0, below)
        return duals

    def hand_back_lines(self, examples: Tensor, lines: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """For a dual on some rows of the output, here called lines: x's on those, and all of y's.

        `lines` (groups, rows, count) has their flat indices, and v their entries.
        """
        node, v = self.layer.node, v.unsqueeze(-2)
        leading = node.shape[:-1]
        places = examples[:, None, None], *torch.unravel_index(lines, leading)

        def terms(position: int) -> Tensor:
            def picked(slope: Tensor) -> Tensor:
                return slope[:, 0].expand(-1, *leading, -1, -1)[places]

            below = picked(self.lower[position])
            if self._excess is None:
                return v * below
            return by_sign(v, below, picked(self.upper[position]))

        matrices, size = math.prod(leading[:-1]), math.prod(node.input_shapes[1][-2:])
        rows = torch.arange(lines.shape[:2].numel(), device=v.device).view(*lines.shape[:2], 1)
        targets = rows * matrices + lines // leading[-1]
        of_y = v.new_zeros(rows.numel() * matrices, size)
        of_y.index_add_(0, targets.flatten(), terms(1).reshape(-1, size))
        return terms(0).sum(-1), of_y.view(*lines.shape[:2], *node.input_shapes[1])
