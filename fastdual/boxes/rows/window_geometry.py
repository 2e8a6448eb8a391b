"""Where a neuron's window lies in each earlier map. A node is (channels, *map, *anything)."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from fastdual.graph.tensors import Shape
from fastdual.layers.forms import Axis, Filter


@dataclass(frozen=True)
class Span:
    """Along one axis, the rows at the target's position i cover `length` places from starts[i]."""

    starts: tuple[int, ...]
    length: int

    def to_inputs(self, axis: Axis) -> Span:
        """What these outputs of a convolution read."""
        starts = tuple(start * axis.stride - axis.padding for start in self.starts)
        return Span(starts, (self.length - 1) * axis.stride + axis.span)

    def to_outputs(self, axis: Axis) -> Span:
        """The outputs of a convolution that read these inputs."""
        firsts = [(start + axis.padding - axis.span) // axis.stride + 1 for start in self.starts]
        ends = [
            (start + self.length - 1 + axis.padding) // axis.stride + 1 for start in self.starts
        ]
        return _covering(firsts, ends)

    def union(self, other: Span) -> Span:
        pairs = list(zip(self.starts, other.starts, strict=True))
        ends = [max(own + self.length, theirs + other.length) for own, theirs in pairs]
        return _covering([*map(min, pairs)], ends)

    def moved(self, lows: Sequence[float], highs: Sequence[float]) -> Span:
        """Where it goes if each place goes between these two, or nowhere if they are infinite."""
        shifts = {end - i for ends in (lows, highs) for i, end in enumerate(ends)}
        if len(shifts := shifts - {math.inf, -math.inf}) <= 1:
            shift = int(sum(shifts))
            return Span(tuple(start + shift for start in self.starts), self.length)
        parts = [slice(max(0, start), max(0, start + self.length)) for start in self.starts]
        firsts = [min(lows[part], default=math.inf) for part in parts]
        ends = [max(highs[part], default=-math.inf) + 1 for part in parts]
        # Where it goes nowhere it stays with its neighbour, so that unions stay small.
        first = next(filter(math.isfinite, firsts), 0)
        filled = accumulate(firsts, lambda a, b: b if b < math.inf else a, initial=first)
        return _covering([*map(int, filled)][1:], ends)


def _covering(starts: Sequence[int], ends: Sequence[float]) -> Span:
    length = max(end - start for start, end in zip(starts, ends, strict=True))
    return Span(tuple(starts), int(max(1, length)))


@dataclass(frozen=True)
class Window:
    spans: tuple[Span, ...]

    @staticmethod
    def unit(positions: Shape) -> Window:
        return Window(tuple(Span(tuple(range(count)), 1) for count in positions))

    @property
    def lengths(self) -> Shape:
        return tuple(span.length for span in self.spans)

    def extent(self, shape: Shape) -> Shape:
        """The map of a node of this shape."""
        return shape[1 : 1 + len(self.spans)]

    def of_dual(self, shape: Shape) -> Shape:
        """The shape of a row's dual at such a node."""
        return (*self.lengths, shape[0], *shape[1 + len(self.spans) :])

    def through(self, form: Filter) -> Window:
        if form.transposed:
            return Window(tuple(map(Span.to_outputs, self.spans, form.axes)))
        return self.inputs(form)

    def inputs(self, form: Filter) -> Window:
        return Window(tuple(map(Span.to_inputs, self.spans, form.axes)))

    def moved(self, places: Tensor, shape: Shape, source: Shape) -> Window:
        """Through `Moves`, whose `places` take a node of `shape` to one of the shape `source`."""
        is_zero, spans = (places == 0).view(shape), []
        for axis, own in enumerate(coordinates(places - 1, source, len(self.spans))):
            lows, highs = (
                own.view(shape).double().masked_fill(is_zero, none).movedim(axis + 1, 0).flatten(1)
                for none in (math.inf, -math.inf)
            )
            spans.append(self.spans[axis].moved(lows.amin(1).tolist(), highs.amax(1).tolist()))
        return Window(tuple(spans))

    def union(self, other: Window | None) -> Window | None:
        return other and Window(tuple(map(Span.union, self.spans, other.spans)))

    def padding_to(self, wider: Window) -> list[tuple[int, int]] | None:
        """What to add before and after on each axis, if that is the same at every position."""
        padding = []
        for own, other in zip(self.spans, wider.spans, strict=True):
            before, *others = {a - b for a, b in zip(own.starts, other.starts, strict=True)}
            if others:
                return None
            padding.append((before, other.length - own.length - before))
        return padding

    def overhang(self, extent: Shape) -> list[tuple[int, int]]:
        """How far it can reach beyond the map, before and after on each axis."""
        return [
            (max(0, -min(span.starts)), max(0, max(span.starts) + span.length - length))
            for span, length in zip(self.spans, extent, strict=True)
        ]

    def corners(self, strides: Sequence[int]) -> Tensor:
        """For each of the target's positions, the flat place of its window's first cell."""
        corners = torch.zeros((), dtype=torch.long, device="cpu")
        for span, stride in zip(self.spans, strides, strict=True):
            corners = corners[..., None] + stride * torch.tensor(span.starts, device="cpu")
        return corners.flatten()


def coordinates(places: Tensor, shape: Shape, rank: int) -> Iterator[Tensor]:
    """Where flat places of a node lie along each axis of its map."""
    for axis in range(1, 1 + rank):
        yield places // math.prod(shape[axis + 1 :]) % shape[axis]
