"""The input regions of a condensed LP, as one vector t that joins their coordinates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.regions.coordinates import Coordinates


@dataclass(frozen=True)
class Inputs:
    """Each method is that of `Coordinates`, for the product of the regions."""

    parts: tuple[Coordinates, ...]

    def __getitem__(self, examples: Tensor) -> Inputs:
        return Inputs(tuple(part[examples] for part in self.parts))

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def least(self, cost: Tensor) -> Tensor:
        return self._joined(cost, lambda part, own: part.least(own)[..., None]).sum(2)

    def minimiser(self, cost: Tensor) -> Tensor:
        return self._joined(cost, lambda part, own: part.minimiser(own))

    def prices(self, cost: Tensor) -> Tensor:
        return self._joined(cost, lambda part, own: part.prices(own))

    def feasible(self, t: Tensor) -> Tensor:
        return self._joined(t, lambda part, own: part.feasible(own))

    def project_(self, t: Tensor) -> None:
        for part, own in self._split(t):
            part.project_(own)

    def cuts(self) -> tuple[Tensor, Tensor]:
        rows, limits, before = [], [], 0
        for part in self.parts:
            G, h = part.cuts()
            rows.append(F.pad(G.double(), (before, self.size - before - part.size)))
            limits.append(h.double())
            before += part.size
        return torch.cat(rows, 1), torch.cat(limits, 1)

    def _split(self, t: Tensor) -> zip[tuple[Coordinates, Tensor]]:
        return zip(self.parts, t.split([part.size for part in self.parts], 2), strict=True)

    def _joined(self, t: Tensor, method: Callable[[Coordinates, Tensor], Tensor]) -> Tensor:
        results = [method(part, own) for part, own in self._split(t)]
        return results[0] if len(results) == 1 else torch.cat(results, 2)
