"""Batches of domains, and the store of those that are still open."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

STUCK = -1  # in place of a layer, where nothing is left to split


@dataclass(frozen=True, eq=False)
class Domains:
    """Each is a part of one line's region, with some of that line's cases."""

    line: Tensor  # (domains,)
    cases: Tensor  # (domains, cases), by their numbers
    bounds: Tensor  # (domains, cases), outward, and +∞ where the case needs no more work
    estimate: Tensor  # of the least of those bounds, which it may be ahead of
    urgency: Tensor  # the lowest go first
    depth: Tensor
    node: Tensor  # in the record
    # Where it is to be split: a layer by its place in the graph, an entry of that, and a point.
    layer: Tensor
    index: Tensor
    point: Tensor
    own: dict[str, Tensor] = field(default_factory=dict)  # the splitter's boxes and multipliers

    @staticmethod
    def roots(line: Tensor, cases: Tensor, node: Tensor, own: dict[str, Tensor]) -> Domains:
        bounds = torch.full_like(cases, -math.inf, dtype=torch.float64)
        least, zeros = bounds[:, 0], torch.zeros_like(line)
        return Domains(line, cases, bounds, least, least, zeros, node, zeros, zeros, least, own)

    def __len__(self) -> int:
        return len(self.line)

    def __getitem__(self, chosen: Tensor | slice) -> Domains:
        if isinstance(chosen, Tensor) and chosen.dtype == torch.bool:
            chosen = chosen.nonzero()[:, 0]
        return self.mapped(lambda tensor: tensor[chosen])

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Domains:
        shared = {k: function(part) for k, part in vars(self).items() if isinstance(part, Tensor)}
        return Domains(**shared, own={key: function(part) for key, part in self.own.items()})

    def tensors(self) -> list[Tensor]:
        shared = [part for part in vars(self).values() if isinstance(part, Tensor)]
        return shared + [self.own[key] for key in sorted(self.own)]

    def with_own(self, **own: Tensor) -> Domains:
        return replace(self, own=self.own | own)


class Frontier:
    """The open domains, in the first `count` places of one store.

    The most urgent are taken first. Once half of the memory is in use the deepest are, in ever
    smaller batches, and a depth-first search of one domain at a time adds only one for each level.
    """

    def __init__(self, first: Domains, memory: float) -> None:
        self.store, self.count = first.mapped(torch.clone), len(first)
        each = sum(part.shape[1:].numel() * part.element_size() for part in first.tensors())
        self.capacity = int(memory // each)

    @property
    def waiting(self) -> Domains:
        return self.store[: self.count]

    def push(self, domains: Domains) -> None:
        count = self.count + len(domains)
        if count > len(self.store):
            size = max(count, min(2 * count, self.capacity))
            kept, self.store = self.waiting, self.store.mapped(lambda part: _room(part, size))
            self._write(slice(0, self.count), kept)
        self._write(slice(self.count, count), domains)
        self.count = count

    def pop(self, most: int) -> Domains:
        keys = self.store.urgency[: self.count]
        if 2 * self.count > self.capacity:
            keys = -self.store.depth[: self.count]
            most = min(most, max(1, (self.capacity - self.count) // 8))
        return self.take(keys.topk(min(most, self.count), largest=False).indices)

    def take(self, places: Tensor) -> Domains:
        """The last domains move into the gaps."""
        taken, count = self.store[places], self.count - len(places)
        stays = torch.ones_like(places, dtype=torch.bool)
        stays[places[places >= count] - count] = False
        self._write(places[places < count], self.store[count + stays.nonzero()[:, 0]])
        self.count = count
        return taken

    def _write(self, places: Tensor | slice, domains: Domains) -> None:
        for stored, part in zip(self.store.tensors(), domains.tensors(), strict=True):
            stored[places] = part


def _room(like: Tensor, count: int) -> Tensor:
    return like.new_empty(count, *like.shape[1:])
