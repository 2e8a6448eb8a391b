"""A product with a sparse matrix: resampling, scattered sums, and weights that are mostly 0."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.graph.node import Layer, Node, layer_type
from fastdual.graph.tensors import Shape, is_differentiated
from fastdual.layers.base import Weighted

# A matrix is taken as sparse from this size on, and up to this share of nonzero entries.
LEAST_ENTRIES, GREATEST_DENSITY = 1 << 18, 1 / 32
SAMPLED_ROWS = 8


def nonzero_entries(matrix: Tensor) -> dict[str, Tensor] | None:
    """The weights of a `Sparse` layer, if that is faster. A dense matrix costs a few rows' time."""
    if matrix.numel() < LEAST_ENTRIES or not matrix.is_cpu:  # a card would have to be waited for
        return None
    matrix = matrix.detach()
    sample = matrix[:: max(1, len(matrix) // SAMPLED_ROWS)]
    if sample.count_nonzero() > 4 * GREATEST_DENSITY * sample.numel():
        return None
    if not 0 < matrix.count_nonzero() <= GREATEST_DENSITY * matrix.numel():
        return None
    # Searching in the order of the memory is several times faster.
    row, column = matrix.nonzero().T if matrix.is_contiguous() else matrix.T.nonzero().T.flip(0)
    return {"row": row.contiguous(), "column": column.contiguous(), "weight": matrix[row, column]}


def sparse_node(linear: Node) -> Node:
    """The node of a product along the last axis, with the options that `Sparse` reads."""
    options = {"outer": math.prod(linear.shape[:-1]), "inner": 1, "stands_for": linear.op}
    return replace(linear, op="sparse", options=MappingProxyType(options))


class Sparse(Weighted):
    """Reads the input as (`outer`, n, `inner`), and multiplies the middle axis by a matrix.

    The matrix has `weight[k]` at (`row[k]`, `column[k]`). No place is listed twice, so |W| has the
    entries |weight|. A `bias` broadcasts to the node.
    """

    @cached_property
    def fan(self) -> tuple[int, int]:
        rows, columns = (int(self.weights[key].bincount().max()) for key in ("row", "column"))
        return rows, columns

    @property
    def workspace(self) -> int:
        return self.node.options["outer"] * len(self.weights["weight"]) * self.node.options["inner"]

    def overridden(self, overrides: Mapping[str, type[Layer]]) -> Layer:
        op, weights = self.node.options.get("stands_for"), dict(self.weights)
        if op is None or op not in overrides:
            return self
        places, values = (weights.pop("row"), weights.pop("column")), weights["weight"]
        matrix = values.new_zeros(self.node.shape[-1], self.node.input_shapes[0][-1])
        node = replace(self.node, op=op, options=MappingProxyType({}))
        return layer_type(op, overrides)(
            node, {**weights, "weight": matrix.index_put(places, values)}
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        y = self.linear(inputs[0], self.weights["weight"])
        return y + self.weights["bias"] if "bias" in self.weights else y

    def linear(self, z: Tensor, weight: Tensor) -> Tensor:
        return self._product(z, weight, "column", "row", self.node.shape)

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        shape = self.node.input_shapes[0]
        return (self._product(v, self.weights["weight"], "row", "column", shape),)

    def rows(self, outputs: Tensor, like: Tensor) -> tuple[Tensor, ...]:
        """The units are laid out as `_product` reads them, so that they are not copied."""
        units = like.new_zeros(self.node.size, len(outputs)).scatter_(0, outputs[None], 1.0)
        return self.transpose(units.T.unflatten(1, self.node.shape))

    def _product(self, z: Tensor, weight: Tensor, source: str, target: str, shape: Shape) -> Tensor:
        count, outer, inner = len(z), self.node.options["outer"], self.node.options["inner"]
        length = math.prod(shape) // (outer * inner)
        # An embedding bag is a sparse product that stores no term, but it lacks some derivatives.
        if inner == 1 and count and not (is_differentiated(z) or is_differentiated(weight)):
            order, sources, starts = self._bags(source, target, length)
            # The result stays in this layout, so that the next such product needs no copy.
            table = z.reshape(count * outer, -1).T.contiguous()
            sums = F.embedding_bag(
                sources, table, starts, mode="sum", per_sample_weights=weight[order]
            )
            return sums.T.reshape(count, *shape)
        terms = z.reshape(count * outer, -1, inner).index_select(1, self.weights[source])
        total = z.new_zeros(count * outer, length, inner)
        total = total.index_add(1, self.weights[target], terms * weight[:, None])
        return total.reshape(count, *shape)

    @cached_property
    def _sorted(self) -> dict[str, "_Bags"]:
        return {}

    def _bags(self, source: str, target: str, length: int) -> "_Bags":
        if target not in self._sorted:
            targets, order = self.weights[target].sort(stable=True)
            starts = torch.searchsorted(targets, torch.arange(length, device=targets.device))
            self._sorted[target] = _Bags(order, self.weights[source][order], starts)
        return self._sorted[target]


class _Bags(NamedTuple):
    """The entries in the order of the sums that they go into, and where each sum starts."""

    order: Tensor
    sources: Tensor
    starts: Tensor
