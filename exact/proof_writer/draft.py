"""A certificate while it is put together: trees in any order, and leaves that may yet fail."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from exact.proof import Model, NotProved, parse_certificate, recheck
from exact.proof.certificate import Certificate, Ends, Leaves
from exact.proof.checker import leaf_bounds
from exact.proof.domains import Domains
from exact.proof.hints import Hints, Table, least_area
from exact.proof.layers import Array, Indices
from exact.proof.stored import TooLarge
from exact.proof.tree import EMPTY, FORK, INTERVALS, LEAST_AREA, UNSPLIT, Trees
from exact.proof_writer.packing import claim_in, joined, text_of

CROWN = INTERVALS | LEAST_AREA
COARSE_STEPS = 16  # A coarse α is a multiple of 1/16.
# A coarse leaf must hold by this share of the median bound, to recheck under any BLAS.
ROOM = 1e-6


class _Columns:
    """Arrays of one length, to which lines are added."""

    def __init__(self, **empty: np.ndarray) -> None:
        self._parts, self.count = {key: [array] for key, array in empty.items()}, 0

    def add(self, count: int, **lines: ArrayLike) -> Indices:
        for key, parts in self._parts.items():
            own = np.asarray(lines[key], parts[0].dtype)
            parts.append(np.broadcast_to(own, (count, *parts[0].shape[1:])))
        self.count += count
        return np.arange(self.count - count, self.count)

    def __getitem__(self, key: str) -> np.ndarray:
        if len(parts := self._parts[key]) > 1:
            parts[:] = [np.concatenate(parts)]
        return parts[0]


class Draft:
    """Nodes and leaves are numbered as they are added. A table's passes count from its own call."""

    def __init__(self, model: Model, stated: dict[str, Any]) -> None:
        self.model, self._stated = model, stated
        self.claim = claim_in(stated, model)
        index, flag = np.zeros(0, np.intp), np.zeros(0, bool)
        # Each node has the split that made it. A root has its region in place of the neuron.
        self._nodes = _Columns(
            parent=index, neuron=index, point=np.zeros(0), above=flag, sweep=index
        )
        self._ends = _Columns(node=index, neuron=index, sign=index)
        weights = np.zeros((0, self.claim.terms.shape[1]))
        self.leaves = _Columns(
            node=index, case=index, weights=weights, is_kept=flag, is_coarse=flag, holds=flag
        )
        self._empty = _Columns(node=index)
        self._end_tables: list[Table] = []
        self._leaf_tables: list[Table] = []

    def add_roots(self, regions: Indices, sweep: int = CROWN) -> Indices:
        return self._nodes.add(
            len(regions), parent=-1, neuron=regions, point=0, above=0, sweep=sweep
        )

    def add_children(
        self,
        parent: Indices,
        neuron: ArrayLike,
        point: ArrayLike,
        above: ArrayLike,
        sweep: ArrayLike,
    ) -> Indices:
        """Each needs its sibling, and a parent that has no other children."""
        lines = {"neuron": neuron, "point": point, "above": above, "sweep": sweep}
        return self._nodes.add(len(parent), parent=parent, **lines)

    @property
    def nodes(self) -> int:
        return self._nodes.count

    def forks(self, node: int, count: int) -> list[int]:
        """So many childless nodes, each with the whole domain of this one."""
        if count == 1:
            return [node]
        first, second = self.add_children(np.array([node, node]), FORK, 0, [0, 1], 0).tolist()
        return self.forks(first, count // 2) + self.forks(second, count - count // 2)

    def fork_off(self, nodes: Indices) -> Indices:
        """For each of these distinct nodes, a childless one with its domain. Its children stay."""
        old = self.nodes
        pairs = self.add_children(nodes.repeat(2), FORK, 0, np.tile([0, 1], len(nodes)), 0)
        keeper = np.append(np.arange(old), -1)
        keeper[nodes] = pairs[::2]
        parent = self._nodes["parent"]
        parent[:old] = keeper[parent[:old]]
        return pairs[1::2]

    def add_ends(
        self, node: ArrayLike, neuron: Indices, sign: ArrayLike, tables: Iterable[Table]
    ) -> None:
        passes = self._ends.add(len(neuron), node=node, neuron=neuron, sign=sign)
        self._end_tables += (table._replace(passes=passes[table.passes]) for table in tables)

    def mark_empty(self, nodes: Indices) -> None:
        """Their ends must cross their boxes."""
        self._empty.add(len(nodes), node=nodes)

    def swept_below(self, node: int) -> int:
        """A childless node with this one's domain, for ends that the nodes below it inherit."""
        pair = self.add_children(np.array([node, node]), FORK, 0, [0, 1], [INTERVALS, 0])
        return int(pair[0])

    def add_leaves(
        self, node: ArrayLike, case: Indices, weights: ArrayLike, tables: Iterable[Table] = ()
    ) -> Indices:
        lines = {"node": node, "case": case, "weights": weights}
        passes = self.leaves.add(len(case), is_kept=True, is_coarse=False, holds=False, **lines)
        self._leaf_tables += (table._replace(passes=passes[table.passes]) for table in tables)
        return passes

    def drop(self, leaves: Indices) -> None:
        self.leaves["is_kept"][leaves] = False

    def add_plain_leaves(self, nodes: Indices, cases: Indices) -> Indices:
        """Rule out each case in its node by one term and CROWN's slopes. Returns those left."""
        terms = self.claim.terms.shape[1]
        weights = np.tile(np.eye(terms), (len(cases), 1))
        tried = self.add_leaves(nodes.repeat(terms), cases.repeat(terms), weights)
        bounds = self.bounds(tried).reshape(-1, terms)
        is_best = np.arange(terms) == bounds.argmax(1)[:, None]
        self.drop(tried[~(is_best & (bounds > 0)).ravel()])
        self.leaves["holds"][tried] = bounds.ravel() > 0
        return cases[~(bounds.max(1) > 0)]

    def coarsen(self) -> Indices:
        """Round the multipliers of the leaves that can afford it. Returns those that fail."""
        leaves = np.flatnonzero(self.leaves["is_kept"] & ~self.leaves["holds"])
        self.leaves["is_coarse"][leaves] = True
        bounds = self.bounds(leaves)
        finite = bounds[np.isfinite(bounds) & (bounds > 0)]
        leaves = leaves[~(bounds > (ROOM * np.median(finite) if len(finite) else 0))]
        self.leaves["is_coarse"][leaves] = False
        return leaves[~(self.bounds(leaves) > 0)] if self._leaf_tables else leaves

    def bounds(self, leaves: Indices) -> Array:
        bounds = np.empty(len(leaves))
        for part, least, _, _ in self.walk(leaves):
            bounds[part] = least
        return bounds

    def walk(self, leaves: Indices) -> Iterator[tuple[Indices, Array, Domains, Indices]]:
        """The checker's `leaf_bounds`, for only these leaves, which are in ascending order."""
        if not len(leaves):
            return iter(())
        certificate = self._certificate(leaves)
        trees, is_needed = certificate.trees, np.zeros(self.nodes, bool)
        nodes = certificate.leaves.node
        while len(nodes := np.unique(nodes[~is_needed[nodes]])):
            is_needed[nodes] = True
            nodes = trees.base[nodes]
        unsplit = np.where(trees.neuron == EMPTY, UNSPLIT, trees.neuron)
        trees = replace(trees, neuron=unsplit, sweep=trees.sweep * is_needed)
        return leaf_bounds(self.model, replace(certificate, trees=trees))

    def text(self) -> str:
        """JSON that has passed `recheck`. Otherwise raises NotProved."""
        text = text_of(self._certificate(np.flatnonzero(self.leaves["is_kept"])), self._stated)
        try:
            certificate = parse_certificate(text, self.model)
        except ValueError as error:
            raise NotProved(f"the file {error}") from None
        recheck(self.model, certificate)
        return text

    def _certificate(self, leaves: Indices) -> Certificate:
        trees, number = self._trees()
        hints = Hints(least_area, joined(self._end_tables))
        ends = Ends(number[self._ends["node"]], self._ends["neuron"], self._ends["sign"], hints)
        node, case, weights = (self.leaves[key][leaves] for key in ("node", "case", "weights"))
        hints = Hints(least_area, joined(self._tables_of(leaves)))
        own = Leaves(number[node], case, weights, hints)
        return Certificate(self.model.sha256, self.claim, trees, (ends,), own)

    def _tables_of(self, leaves: Indices) -> Iterator[Table]:
        number = np.full(self.leaves.count, -1)
        number[leaves] = np.arange(len(leaves))
        for table in self._leaf_tables:
            is_coarse = self.leaves["is_coarse"][table.passes]
            for chosen, rounded in (is_coarse, _coarse), (~is_coarse, _as_it_is):
                own = chosen & (number[table.passes] >= 0)
                values = rounded(table.kind, table.values[own])
                yield Table(table.kind, number[table.passes[own]], table.neurons, values)

    def _trees(self) -> tuple[Trees, Indices]:
        """The nodes level by level, and the number that each gets there."""
        parent, neuron, point = (self._nodes[key] for key in ("parent", "neuron", "point"))
        roots, others = np.flatnonzero(parent < 0), np.flatnonzero(parent >= 0)
        children = np.full((len(parent), 2), -1)
        children[parent[others], self._nodes["above"][others].astype(np.intp)] = others
        levels = [roots]
        while len(levels[-1]):
            pairs = children[levels[-1]]
            levels.append(pairs[pairs[:, 0] >= 0].ravel())
        order = np.concatenate(levels)
        first = children[order, 0]
        childless = np.where(np.isin(order, self._empty["node"]), EMPTY, UNSPLIT)
        splits = np.where(first < 0, childless, neuron[first]), np.where(first < 0, 0, point[first])
        try:
            return Trees(neuron[roots], *splits, self._nodes["sweep"][order]), order.argsort()
        except TooLarge as error:
            raise NotProved(f"it would have {error}") from None


def _coarse(kind: str, values: np.ndarray) -> np.ndarray:
    if kind == "alpha":
        values = np.round(values * COARSE_STEPS) / COARSE_STEPS
    most = np.finfo(np.float16).max
    return values.clip(-most, most).astype(np.float16)


def _as_it_is(kind: str, values: np.ndarray) -> np.ndarray:
    return values
