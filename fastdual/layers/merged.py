"""A chain of affine layers as one matrix, which is multiplied out on each call."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.graph.node import Node
from fastdual.graph.tensors import in_blocks, one_hot, per_example
from fastdual.layers.base import Affine
from fastdual.layers.dense import Linear

LINK_ROUNDINGS = 6  # of each layer, besides those of its sums. They count twice.


class Merged(Linear):
    """It maps flat tensors. Its rounding is relative to the chain's terms, which cancel in W."""

    def __init__(self, node: Node, chain: Sequence[Affine], like: Tensor) -> None:
        self.chain, (self.inputs,) = chain, node.input_shapes[0]
        self.by_columns = self.inputs <= node.size
        widest = max(self.inputs, *(layer.node.size for layer in chain))
        units = in_blocks(torch.arange(min(self.inputs, node.size), device=like.device), widest)
        if self.by_columns:
            weight = torch.cat([self._columns(block, like) for block in units]).T.contiguous()
        else:
            weight = torch.cat([self._rows(block, like) for block in units])
        bias = chain[0].bias(like)
        for layer in chain[1:]:
            bias = layer.forward(bias)
        super().__init__(node, {"weight": weight, "bias": bias.flatten()})

    def _columns(self, inputs: Tensor, like: Tensor) -> Tensor:
        z = self._shaped(one_hot(inputs, self.inputs, like))
        for layer in self.chain:
            z = layer.without_bias(z)
        return z.flatten(1)

    def _rows(self, outputs: Tensor, like: Tensor) -> Tensor:
        (v,) = self.chain[-1].rows(outputs, like)
        for layer in reversed(self.chain[:-1]):
            (v,) = layer.transpose(v)
        return v.flatten(1)

    def _shaped(self, z: Tensor) -> Tensor:
        return z.unflatten(1, self.chain[0].node.input_shapes[0])

    @property
    def fan(self) -> tuple[int, int]:
        """The backward sums stand for those that made W and b too."""
        fans = (layer.fan for layer in self.chain)
        made = sum(LINK_ROUNDINGS + (fan[0] if self.by_columns else max(fan)) for fan in fans)
        return self.inputs, self.node.size + made

    def terms(self, *sizes: Tensor) -> Tensor:
        """What underflows in a unit's pass is later multiplied by a size, so sizes grow by that."""
        size, number = self._shaped(sizes[0]), torch.finfo(sizes[0].dtype)
        passed = 1 + sizes[0].sum(1)
        for layer in self.chain:
            size = layer.terms(size)
            passed = passed + size.flatten(1).sum(1)
            size = size + per_example(passed * (number.tiny / number.eps), layer.node.shape)
        return size.flatten(1)

    def outward_ends(self, share: float, underflow: Tensor, *boxes: Interval) -> Interval | None:
        """W's own ends are tighter, but only those that go layer by layer keep an exact 0."""
        ends, box = self.ends(*boxes), Interval(*map(self._shaped, boxes[0]))
        assert ends is not None
        room = share * self.terms(boxes[0].size.detach()).detach() + underflow[:, None]
        ends = Interval(ends.lower - room, ends.upper + room)
        for layer in self.chain:
            if (image := layer.outward_ends(share, underflow, box)) is None:
                return ends
            box = image
        return ends.intersect(Interval(*(end.flatten(1) for end in box)))
