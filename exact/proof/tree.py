"""Binary trees of splits, and the test that a case's leaves cover its region."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from exact.proof.layers import Array, Indices
from exact.proof.stored import require_at_most

MOST_NODES, MOST_LEVELS, MOST_STEPS = 1 << 24, 50_000, 1 << 27
UNSPLIT, FORK, EMPTY = -1, -2, -3  # in place of a node's neuron
# What `sweep` adds up: boxes are found again at a node, by intervals and by these methods.
INTERVALS, LEAST_AREA, PARALLEL, FORWARD = 1, 2, 4, 8


@dataclass(frozen=True, eq=False)
class Trees:
    """The roots come first, and then each level. A node's number says who its parent is.

    The k-th node that splits has the children roots + 2k, where its neuron is at most its point,
    and roots + 2k + 1, where it is at least that. So no file can hold half of a split.
    Both children of a FORK are the whole of it, so that cases can share boxes and split apart.
    An EMPTY node has no children, and boxes that cross, so it rules out every case.
    """

    regions: Indices  # of each root
    neuron: Indices  # of each node
    point: Array
    sweep: Indices

    def __post_init__(self) -> None:
        if self.levels[-1] != len(self.neuron):
            raise ValueError("its splits do not make up whole trees")

    @cached_property
    def has_children(self) -> np.ndarray:
        return (self.neuron >= 0) | (self.neuron == FORK)

    @cached_property
    def levels(self) -> list[int]:
        """The first node of each level, and last their count."""
        splits_before = np.append(0, self.has_children.cumsum())
        starts = [0, len(self.regions)]
        while starts[-2] < starts[-1] <= len(self.neuron):
            require_at_most(len(starts) - 1, MOST_LEVELS, "levels in a tree")
            starts.append(len(self.regions) + 2 * int(splits_before[starts[-1]]))
        return starts

    @cached_property
    def parent(self) -> Indices:
        """A root is its own."""
        return np.append(np.arange(len(self.regions)), np.flatnonzero(self.has_children).repeat(2))

    def is_above(self, nodes: Indices) -> np.ndarray:
        """Whether each node is the second child of its parent."""
        return (nodes - len(self.regions)) % 2 == 1

    @cached_property
    def base(self) -> Indices:
        """The nearest ancestor of each node that has boxes of its own, as every root does."""
        base = self.parent.copy()
        for level in self._below_roots:
            parents = self.parent[level]
            base[level] = np.where(self.sweep[parents] > 0, parents, base[parents])
        return base

    @cached_property
    def nested_sweeps(self) -> int:
        """The most nodes with boxes of their own on any path from a root."""
        counts = np.ones_like(self.parent)
        for level in self._below_roots:
            counts[level] = counts[self.parent[level]] + (self.sweep[level] > 0)
        return int(counts.max(initial=1))

    @property
    def _below_roots(self) -> list[slice]:
        return [*map(slice, self.levels[1:], self.levels[2:])]

    def steps(self, nodes: Indices, cases: int) -> int:
        """With leaves at these nodes: how often `covered` or the walk goes from child to parent."""
        below = np.bincount(nodes, minlength=len(self.neuron))
        is_visited = (below > 0) | (self.sweep > 0) | (self.neuron == EMPTY)
        for level in reversed(self._below_roots):
            below[self.parent[level][::2]] += below[level].reshape(-1, 2).sum(1)
        depth = np.repeat(np.arange(len(self.levels) - 1), np.diff(self.levels))
        return int(below.clip(max=cases).sum() + (depth - depth[self.base])[is_visited].sum())

    def covered(self, nodes: Indices, cases: Indices) -> tuple[Indices, Indices]:
        """If each case is ruled out in its node, the regions and cases that this rules out.

        From the last level up, a case is ruled out in a node if it is in both halves, or in one
        child that is the whole node: that of a fork, or the sibling of an empty node.
        """
        is_empty, is_whole = self.neuron == EMPTY, self.neuron[self.parent] == FORK
        for level in reversed(self._below_roots):
            pairs = is_empty[level].reshape(-1, 2)
            is_empty[self.parent[level][::2]] = pairs.all(1)
            is_whole[level] |= pairs[:, ::-1].ravel()
        count, order = len(self.neuron), nodes.argsort()
        given = np.split((cases * count + nodes)[order], nodes[order].searchsorted(self.levels[1:]))
        keys = np.zeros(0, np.intp)
        for listed in reversed(given[1:]):
            keys = np.sort(np.append(keys, listed))
            firsts = keys[:-1][np.diff(keys) == 1]
            firsts = firsts[self.is_above(firsts % count + 1)]
            keys = np.append(firsts, keys[is_whole[keys % count]])
            keys = np.unique(keys - keys % count + self.parent[keys % count])
        keys = np.append(keys, given[0])
        return self.regions[keys % count], keys // count
