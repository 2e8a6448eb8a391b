"""Affine layers that only move and add entries. Their W has no negative entry, so |W| = W."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.layers.base import SumOfProducts
from fastdual.layers.forms import Diagonal, Moves, Zero


class Unweighted(SumOfProducts):
    @property
    def fan(self) -> tuple[int, int]:
        return len(self.node.inputs), 1

    @property
    def may_have_bias(self) -> bool:
        return not self.is_built_in

    def terms(self, *sizes: Tensor) -> Tensor:
        return self.forward(*sizes)

    def magnitude(self, *radii: Tensor) -> Tensor:
        return self.forward(*radii)

    def ends(self, *boxes: Interval) -> Interval:
        return Interval(*(self.forward(*end) for end in zip(*boxes, strict=True)))

    def _places(self) -> list[Tensor]:
        """For `Moves`: the layer itself moves each input's places, and zeros for the others."""
        shapes = self.node.input_shapes
        zeros = [torch.zeros(1, *shape, dtype=torch.long, device="cpu") for shape in shapes]
        places = (torch.arange(1, z.numel() + 1, device="cpu").view_as(z) for z in zeros)
        return [
            self.forward(*zeros[:j], own, *zeros[j + 1 :]).flatten() for j, own in enumerate(places)
        ]

    def _as_output(self, y: Tensor) -> Tensor:
        return y.reshape(len(y), *self.node.shape)

    def _as_inputs(self, *duals: Tensor) -> tuple[Tensor, ...]:
        shapes = self.node.input_shapes
        return tuple(v.reshape(len(v), *shape) for v, shape in zip(duals, shapes, strict=True))


class Reshape(Unweighted):
    one_to_one = True

    def matrix_form(self) -> Diagonal:
        return Diagonal()

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._as_output(inputs[0])

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        return self._as_inputs(v)


class Permute(Unweighted):
    """Reads the input in the shape `view`, and puts its axes in `order`."""

    one_to_one = True

    def matrix_form(self) -> Moves:
        return Moves(self._places)

    def forward(self, *inputs: Tensor) -> Tensor:
        view, order = self.node.options["view"], self.node.options["order"]
        z = inputs[0].reshape(len(inputs[0]), *view)
        return self._as_output(z.permute(0, *(axis + 1 for axis in order)))

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        view, order = self.node.options["view"], self.node.options["order"]
        v = v.reshape(len(v), *(view[axis] for axis in order))
        return self._as_inputs(v.permute(0, *(order.index(axis) + 1 for axis in range(len(view)))))


class Gather(Unweighted):
    """y_i = z[index_i − 1] on flat tensors, and 0 where the index is 0: slices, pads, repeats."""

    @cached_property
    def fan(self) -> tuple[int, int]:
        return 1, int(self.weights["index"].bincount(minlength=2)[1:].max())

    @property
    def repeats_entries(self) -> bool:
        return self.node.size >= math.prod(self.node.input_shapes[0])

    def matrix_form(self) -> Moves | Zero | None:
        index = self.node.weights["index"]
        if index.parameter is None and index.function is None:
            places = index.example.to("cpu", torch.long)
            return Moves(lambda: [places]) if places.any() else Zero()
        return None if self.weights["index"].any() else Zero()

    def forward(self, *inputs: Tensor) -> Tensor:
        z = F.pad(inputs[0].reshape(len(inputs[0]), -1), (1, 0))
        return self._as_output(z.index_select(1, self.weights["index"]))

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        total = v.new_zeros(len(v), 1 + math.prod(self.node.input_shapes[0]))
        total = total.index_add(1, self.weights["index"], v.reshape(len(v), -1))
        return self._as_inputs(total[:, 1:])


class Concat(Unweighted):
    """Joins its inputs along one axis. `outer` is the product of the axes before that one."""

    def matrix_form(self) -> Moves:
        return Moves(self._places)

    def forward(self, *inputs: Tensor) -> Tensor:
        outer = self.node.options["outer"]
        return self._as_output(torch.cat([z.reshape(len(z), outer, -1) for z in inputs], 2))

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        outer = self.node.options["outer"]
        widths = [math.prod(shape) // outer for shape in self.node.input_shapes]
        return self._as_inputs(*v.reshape(len(v), outer, -1).split(widths, 2))


class Sum(Unweighted):
    """Reads the input in the shape `view`, and sums over `axes`."""

    @property
    def fan(self) -> tuple[int, int]:
        return math.prod(self.node.input_shapes[0]) // self.node.size, 1

    def forward(self, *inputs: Tensor) -> Tensor:
        view, axes = self.node.options["view"], self.node.options["axes"]
        z = inputs[0].reshape(len(inputs[0]), *view)
        return self._as_output(z.sum([axis + 1 for axis in axes]))

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        view, axes = self.node.options["view"], self.node.options["axes"]
        kept = [1 if axis in axes else length for axis, length in enumerate(view)]
        return self._as_inputs(v.reshape(len(v), *kept).expand(len(v), *view))


class Add(Unweighted):
    """The sum of two inputs of one shape: a residual connection."""

    def matrix_form(self) -> Diagonal:
        return Diagonal()

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0] + inputs[1]

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        return v, v
