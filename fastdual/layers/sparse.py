"""A product with a sparse matrix: resampling, and sums scattered to given places."""

import math
from functools import cached_property

from torch import Tensor

from fastdual.layers.base import Weighted


class Sparse(Weighted):
    """Reads the input as (`outer`, n, `inner`), and multiplies the middle axis by a matrix.

    The matrix has `weight[k]` at (`row[k]`, `column[k]`). No place is listed twice, so |W| has the
    entries |weight|.
    """

    @cached_property
    def fan(self) -> tuple[int, int]:
        rows, columns = (int(self.weights[key].bincount().max()) for key in ("row", "column"))
        return rows, columns

    @property
    def workspace(self) -> int:
        return self.node.options["outer"] * len(self.weights["weight"]) * self.node.options["inner"]

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.linear(inputs[0], self.weights["weight"])

    def linear(self, z: Tensor, weight: Tensor) -> Tensor:
        return self._product(z, weight, "column", "row", self.node.shape)

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        shape = self.node.input_shapes[0]
        return (self._product(v, self.weights["weight"], "row", "column", shape),)

    def _product(
        self, z: Tensor, weight: Tensor, source: str, target: str, shape: tuple[int, ...]
    ) -> Tensor:
        count, outer, inner = len(z), self.node.options["outer"], self.node.options["inner"]
        terms = z.reshape(count * outer, -1, inner).index_select(1, self.weights[source])
        total = z.new_zeros(count * outer, math.prod(shape) // (outer * inner), inner)
        total = total.index_add(1, self.weights[target], terms * weight[:, None])
        return total.reshape(count, *shape)
