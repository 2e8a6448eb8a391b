"""Collects a search's nodes and leaves as they come, and sorts them into trees at the end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdual.branch.tree import Ends, Leaves, Multipliers, Refinement, Tree
from fastdual.graph.interval import Interval

CROWN = Multipliers({}, {}, {})


def as_array(tensor: Tensor) -> NDArray:
    return tensor.detach().cpu().numpy().copy()


def as_arrays(tensors: Mapping[str, Tensor]) -> dict[str, NDArray]:
    return {name: as_array(tensor) for name, tensor in tensors.items()}


class Recorder:
    """It numbers the nodes, and keeps nothing else unless the record is `wanted`."""

    def __init__(self, layers: Sequence[str], wanted: bool) -> None:
        self.layers, self.wanted, self.count = tuple(layers), wanted, 0
        self.boxes: Mapping[str, Interval] = {}
        self.ends: Sequence[Ends | Refinement] = ()
        self._roots: list[tuple[int, NDArray]] = []
        self._nodes: list[list[NDArray]] = []
        self._leaves: list[Leaves] = []

    def roots(self, regions: Tensor, cases: Tensor, swept: bool) -> Tensor:
        """They must be the first nodes."""
        if self.wanted:
            self._roots = list(zip(regions.tolist(), map(np.unique, as_array(cases)), strict=True))
        own = torch.arange(len(regions), device=regions.device)
        return self.nodes(own, 0 * own, 0 * own, 0.0 * own.double(), own < 0, swept)

    def nodes(
        self,
        parent: Tensor,
        layer: Tensor,
        index: Tensor,
        point: Tensor,
        above: Tensor,
        swept: bool,
    ) -> Tensor:
        if self.wanted:
            parts = parent, layer, index, point, above, torch.full_like(above, swept)
            self._nodes.append([as_array(part) for part in parts])
        self.count += len(parent)
        return torch.arange(self.count - len(parent), self.count, device=parent.device)

    def leaves(
        self, node: Tensor, case: Tensor, weights: Tensor, multipliers: Multipliers = CROWN
    ) -> None:
        if self.wanted and len(node):
            leaves = Leaves(as_array(node), as_array(case), as_array(weights), multipliers)
            self._leaves.append(leaves)

    def trees(self, proved: Tensor) -> Iterator[Tree]:
        """One for each root, with those of its cases that the search has `proved`."""
        parent, *splits = (np.concatenate(parts) for parts in zip(*self._nodes, strict=True))
        root = parent
        while not np.array_equal(root, root[root]):
            root = root[root]
        boxes = {
            k: (as_array(box.lower[0]), as_array(box.upper[0])) for k, box in self.boxes.items()
        }
        is_proved, number = as_array(proved), np.zeros_like(parent)
        leaves = _joined(self._leaves) if self._leaves else None
        for first, (region, cases) in enumerate(self._roots):
            if leaves is None or not is_proved[cases].any():
                continue
            (nodes,) = (root == first).nonzero()
            number[nodes] = np.arange(len(nodes))
            own = _picked(leaves, (root[leaves.node] == first) & is_proved[leaves.case])
            layer, index, point, above, swept = (part[nodes] for part in splits)
            yield Tree(
                region,
                cases[is_proved[cases]],
                boxes,
                tuple(self.ends),
                self.layers,
                number[parent[nodes]],
                layer,
                index,
                point,
                above,
                swept,
                (replace(own, node=number[own.node]),),
            )


def _joined(parts: Sequence[Leaves]) -> Leaves:
    first = parts[0].multipliers
    alpha = {k: np.concatenate([part.multipliers.alpha[k] for part in parts]) for k in first.alpha}
    beta = {k: np.concatenate([part.multipliers.beta[k] for part in parts]) for k in first.beta}
    return Leaves(
        np.concatenate([part.node for part in parts]),
        np.concatenate([part.case for part in parts]),
        np.concatenate([part.weights for part in parts]),
        Multipliers(first.neurons, alpha, beta),
    )


def _picked(leaves: Leaves, chosen: NDArray) -> Leaves:
    old = leaves.multipliers
    alpha, beta = ({k: part[chosen] for k, part in own.items()} for own in (old.alpha, old.beta))
    multipliers = Multipliers(old.neurons, alpha, beta)
    return Leaves(leaves.node[chosen], leaves.case[chosen], leaves.weights[chosen], multipliers)
