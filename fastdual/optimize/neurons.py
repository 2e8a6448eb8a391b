"""A choice of one layer's neurons, which differs from one example to the next."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.graph.tensors import true_first


@dataclass(frozen=True)
class Neurons:
    """Some neurons of one layer in each example, padded with others to an equal number."""

    index: Tensor  # (examples, count), flat and distinct
    real: Tensor  # False on the padding

    @staticmethod
    def where(chosen: Tensor) -> Neurons:
        count = int(chosen.sum(1).max())
        index = true_first(chosen)[:, :count]
        return Neurons(index, chosen.gather(1, index))

    def read(self, tensor: Tensor, padding: float = 0.0) -> Tensor:
        """(examples, rows, *shape) as (examples, rows, count)."""
        index = self.index[:, None].expand(-1, tensor.shape[1], -1)
        return tensor.flatten(2).gather(2, index).where(self.real[:, None], padding)

    def write(self, tensor: Tensor, values: Tensor) -> Tensor:
        """A copy of (examples, 1 or rows, *shape), with (examples, rows, count) put in."""
        flat = tensor.flatten(2).expand(-1, values.shape[1], -1)
        index = self.index[:, None].expand_as(values)
        values = values.where(self.real[:, None], flat.gather(2, index))
        return flat.scatter(2, index, values).unflatten(2, tensor.shape[2:])

    def read_box(self, box: Interval) -> Interval:
        return Interval(
            self.read(box.lower[:, None], -1)[:, 0], self.read(box.upper[:, None], 1)[:, 0]
        )

    def write_box(self, box: Interval, ends: Interval) -> Interval:
        pairs = zip(box, ends, strict=True)
        return Interval(*(self.write(old[:, None], new[:, None])[:, 0] for old, new in pairs))
