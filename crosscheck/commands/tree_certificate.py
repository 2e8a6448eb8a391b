"""Turns the trees of a search into a certificate, and searches for those that are missing."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
import torch

import fastdual
from crosscheck.bridge.checker_graph import Matched, graph_of
from crosscheck.decide.branching import branch_and_bound
from crosscheck.decide.goal import Goal
from crosscheck.decide.outcome import Clock
from crosscheck.decide.search import Search
from exact.proof import Model, NotProved
from exact.proof.domains import Domains
from exact.proof.hints import Table
from exact.proof.layers import Array, Indices
from exact.proof.tree import FORWARD
from exact.proof_writer import Draft
from exact.proof_writer.draft import CROWN
from fastdual.branch import Ends, Multipliers, Refinement, Tree

# With so few free inputs and so many neurons, forward forms save the checker most of its passes.
FEW_INPUTS, MANY_NEURONS = 64, 20_000
FIXED = 1e-12  # the width of an input that is not free
# The optimiser's steps for a leaf that fails, in each round. Between rounds its box is halved.
REPAIR_STEPS = (10, 100, 100, 100, 100, 100, 100, 1000)
MOST_HALVED = 4096
ENDS_PER_SWEEP = 32  # The checker walks from each empty node up to the nearest sweep.


@torch.no_grad()
def certificate_of(
    model: Model,
    claim: dict[str, Any],
    network: Matched | None,
    trees: Sequence[Tree],
    seconds: float,
) -> str:
    """JSON that has passed the checker. The trees are on the network's graph, if it has one.

    Other cases get one leaf if that is enough, and else a search of `seconds`. Raises NotProved.
    """
    network, clock = network or graph_of(model), Clock(seconds)
    writer = _Writer(Draft(model, claim), network, refine=True)
    try:
        return _written(writer, trees, clock)
    except NotProved:
        if not writer.has_refined:
            raise
    # An empty node that fails on the checker's boxes has no repair, so the proof does without.
    plain = [tree for tree in trees if not any(isinstance(own, Refinement) for own in tree.ends)]
    return _written(_Writer(Draft(model, claim), network, refine=False), plain, clock)


def _written(writer: "_Writer", trees: Sequence[Tree], clock: Clock) -> str:
    left = writer.add_plain_leaves(writer.add_trees(trees, np.arange(len(writer.claim.owner))))
    if len(left) and len(left := writer.add_trees(writer.search(left, clock), left)):
        raise NotProved(
            f"{len(left):,} case(s) hold by no more than rounding, or need a longer search"
        )
    failing = writer.draft.coarsen()
    for turn, steps in enumerate(REPAIR_STEPS):
        if turn and 0 < len(failing) <= MOST_HALVED:
            failing = writer.halve(failing)
        failing = writer.repair(failing, steps)
    return writer.draft.text()


def _needs_sweep(tree: Tree) -> np.ndarray:
    """The search finds a node's boxes afresh, so only those matter that some leaf rests on."""
    is_used, nodes = np.zeros_like(tree.swept), np.concatenate([own.node for own in tree.leaves])
    while len(nodes):
        is_used[nodes] = True
        nodes = np.unique(tree.parent[nodes[~tree.swept[nodes] & (nodes > 0)]])
    return is_used & tree.swept


class _Writer:
    def __init__(self, draft: Draft, network: Matched, refine: bool) -> None:
        self.refine, self.has_refined = refine, False
        self.draft, self.claim, self.network = draft, draft.claim, network
        self.roots = np.full(len(self.claim.lower), -1)  # any one root of each region
        free = (self.claim.upper - self.claim.lower > FIXED).sum(1).max(initial=0)
        is_narrow = free <= FEW_INPUTS and draft.model.neurons >= MANY_NEURONS
        self.root_sweep = CROWN | FORWARD * is_narrow

    def add_trees(self, trees: Sequence[Tree], cases: Indices) -> Indices:
        """Returns those of the cases that have no tree. Trees share the boxes that they can."""
        by_region = attrgetter("region")
        for region, group in groupby(sorted(trees, key=by_region), by_region):
            self.roots[region] = self.draft.add_roots(np.array([region]), self.root_sweep)[0]
            self._add_below(self.roots[region], [*group], 0)
        return np.setdiff1d(cases, np.concatenate([cases[:0], *(tree.cases for tree in trees)]))

    def _add_below(self, node: int, trees: list[Tree], done: int) -> None:
        """`node` sweeps, and has the boxes of the trees' first so many records of ends."""
        while True:
            groups: dict[Ends | Refinement | None, list[Tree]] = {}
            for tree in trees:
                groups.setdefault(next(iter(tree.ends[done:]), None), []).append(tree)
            record, *others = groups
            if others or record is None:
                break
            node, done = self._with_record(node, record), done + 1
        finished = groups.pop(None, [])
        nodes = self.draft.forks(node, len(finished) + len(groups))
        for own, tree in zip(nodes, finished, strict=False):
            number = self._graft(tree, own)
            for leaves in tree.leaves:
                tables = self._tables(leaves.multipliers, len(leaves.node), np.float32)
                self.draft.add_leaves(number[leaves.node], leaves.case, leaves.weights, tables)
        for own, group in zip(nodes[len(finished) :], groups.values(), strict=True):
            self._add_below(self.draft.swept_below(own), group, done)

    def _with_record(self, node: int, record: Ends | Refinement) -> int:
        """The node that has these ends too. A refined end is a split whose outer half is empty."""
        draft, neurons = self.draft, self.network.neurons[record.layer][record.index]
        if isinstance(record, Ends):
            tables = self._tables(record.multipliers, len(neurons), np.float16)
            draft.add_ends(node, neurons, record.sign, tables)
            return node
        self.has_refined = True
        ends = zip(neurons, record.sign, record.least, record.trees, strict=True)
        for done, (neuron, sign, least, tree) in enumerate(ends):
            if done and done % ENDS_PER_SWEEP == 0:
                node = draft.swept_below(node)
            halves = draft.add_children(np.array([node, node]), neuron, sign * least, [0, 1], 0)
            outer, node = halves.tolist()[::sign]
            number = self._graft(tree, outer)
            for leaves in tree.leaves:
                empty = number[leaves.node]
                tables = self._tables(leaves.multipliers, len(empty), np.float16)
                draft.add_ends(empty, np.full(len(empty), neuron), sign, tables)
                draft.mark_empty(empty)
        return draft.swept_below(node)

    def _graft(self, tree: Tree, root: int) -> Indices:
        """Returns the number that each of its nodes has in the draft."""
        number = np.append(root, self.draft.nodes + np.arange(len(tree.parent) - 1))
        neuron = np.zeros(len(number), np.intp)
        for layer in np.unique(tree.layer[1:]).tolist():
            own = np.append(False, tree.layer[1:] == layer)
            neuron[own] = self.network.neurons[tree.layers[layer]][tree.index[own]]
        splits = neuron[1:], tree.point[1:], tree.above[1:], CROWN * _needs_sweep(tree)[1:]
        self.draft.add_children(number[tree.parent[1:]], *splits)
        return number

    def _tables(self, multipliers: Multipliers, count: int, alpha_type: type) -> Iterator[Table]:
        for kind, by_layer in ("alpha", multipliers.alpha), ("beta", multipliers.beta):
            if by_layer:
                own = (self.network.neurons[name][multipliers.neurons[name]] for name in by_layer)
                neurons, values = np.concatenate([*own]), np.hstack([*by_layer.values()])
                used = np.flatnonzero(values.any(0) | (kind == "alpha"))
                used = used[neurons[used].argsort()]
                values = values[:, used].astype(alpha_type if kind == "alpha" else values.dtype)
                yield Table(kind, np.arange(count), neurons[used], values)

    def add_plain_leaves(self, cases: Indices) -> Indices:
        """Returns the cases that one leaf does not rule out."""
        regions = self.claim.owner[cases]
        new = np.unique(regions[self.roots[regions] < 0])
        self.roots[new] = self.draft.add_roots(new, self.root_sweep)
        return self.draft.add_plain_leaves(self.roots[regions], cases)

    def search(self, cases: Indices, clock: Clock) -> list[Tree]:
        claim, trees = self.claim, list[Tree]()
        parts = map(torch.from_numpy, (claim.rows, claim.owner, claim.terms, claim.offsets))
        goal = Goal(self.network.graph, self._box(claim.lower, claim.upper), *parts)
        search = Search(goal, "goal", clock, trees=trees)
        search.ruled_out[:] = True
        search.ruled_out[cases] = False
        search.run([("splitting", partial(branch_and_bound, attack=False, refine=self.refine))])
        return trees

    def repair(self, leaves: Indices, steps: int) -> Indices:
        """The checker's boxes are not quite the search's, so a leaf may need other multipliers.

        Each gets a successor that is optimised over the checker's boxes. Returns those that fail.
        """
        draft, successors = self.draft, [leaves[:0]]
        for part, _, domains, owners in draft.walk(leaves):
            node, case, weights = (
                draft.leaves[k][leaves[part]] for k in ("node", "case", "weights")
            )
            rows = np.einsum("lt,lto->lo", weights, self.claim.rows[self.claim.terms[case]])
            tables = self._optimised(domains.pick(owners), rows, steps)
            successors.append(draft.add_leaves(node, case, weights, tables))
        draft.drop(leaves)
        leaves = np.concatenate(successors)
        return leaves[~(draft.bounds(leaves) > 0)]

    def halve(self, leaves: Indices) -> Indices:
        """Each gets two successors, with boxes of their own. Returns those that fail."""
        draft, inputs = self.draft, self.draft.model.inputs
        node, case, weights = (draft.leaves[key][leaves] for key in ("node", "case", "weights"))
        axis, point = np.zeros(len(leaves), np.intp), np.zeros(len(leaves))
        for part, _, domains, owners in draft.walk(leaves):
            lower, upper = domains.lower[:inputs, owners], domains.upper[:inputs, owners]
            regions = self.claim.owner[case[part]]
            whole = (self.claim.upper[regions] - self.claim.lower[regions]).T
            axis[part] = ((upper - lower) / (whole + FIXED)).argmax(0)
            point[part] = (lower + upper)[axis[part], np.arange(len(part))] / 2
        distinct, firsts, own = np.unique(node, return_index=True, return_inverse=True)
        parent = draft.fork_off(distinct).repeat(2)
        neuron, middle = axis[firsts].repeat(2), point[firsts].repeat(2)
        halves = draft.add_children(
            parent, neuron, middle, np.tile([0, 1], len(distinct)), CROWN
        ).reshape(-1, 2)
        draft.drop(leaves)
        leaves = draft.add_leaves(halves[own].ravel(), case.repeat(2), weights.repeat(2, 0))
        return leaves[~(draft.bounds(leaves) > 0)]

    def _optimised(self, domains: Domains, rows: Array, steps: int) -> list[Table]:
        graph, neurons = self.network
        lower, upper = domains.lower.T, domains.upper.T
        boxes = {
            name: tuple(
                torch.from_numpy(end[:, neurons[name]]).reshape(-1, *graph.nodes[name].shape)
                for end in (lower, upper)
            )
            for name in self.network.sources
        }
        region = self._box(lower[:, : domains.model.inputs], upper[:, : domains.model.inputs])
        c, alpha = torch.from_numpy(rows)[:, None], fastdual.Optimizer(steps)
        found = fastdual.bound(graph, region, c, alpha, intermediate=boxes, upper=False)
        alphas, betas = (
            {name: one.reshape(len(rows), -1).numpy() for name, one in by_layer.items()}
            for by_layer in (found.alpha, found.beta)
        )
        is_unstable = (lower.min(0) < 0) & (upper.max(0) > 0)
        places = {name: np.flatnonzero(is_unstable[neurons[name]]) for name in alphas}
        places |= {name: np.arange(beta.shape[1]) for name, beta in betas.items()}
        alphas = {name: alpha[:, places[name]] for name, alpha in alphas.items()}
        return list(self._tables(Multipliers(places, alphas, betas), len(rows), np.float32))

    def _box(self, lower: Array, upper: Array) -> fastdual.Box:
        shape = self.network.graph.input_shapes[0]
        return fastdual.Box(*(torch.tensor(end).reshape(-1, *shape) for end in (lower, upper)))
