"""One network and a few regions, as each of the two sides sees them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

import exact
import fastdual
from crosscheck.bridge import to_region
from fastdual.layers import Layer
from fastdual.regions import Region, anchor


@dataclass(frozen=True)
class Case:
    graph: fastdual.Graph
    network: exact.Network
    regions: tuple[Region, ...]  # in float64
    c: Tensor  # (examples, objectives, outputs)
    layers: Mapping[str, type[Layer]] | None
    tolerance: float
    first: int = 0  # the position of its first example in the whole batch

    def __len__(self) -> int:
        return len(self.c)

    def __getitem__(self, examples: slice) -> Case:
        regions = tuple(region[examples] for region in self.regions)
        return replace(self, regions=regions, c=self.c[examples], first=self.first + examples.start)

    @property
    def like(self) -> Tensor:
        return anchor(self.regions[0])

    def exact_regions(self, example: int) -> dict[str, exact.Region]:
        pairs = zip(self.graph.inputs, self.regions, strict=True)
        return {name: to_region(region, example) for name, region in pairs}

    def bound(self, **options: Any) -> fastdual.Bounds:
        """The dual under test, through the entry point that users call."""
        return fastdual.bound(self.graph, self.regions, self.c, layers=self.layers, **options)
