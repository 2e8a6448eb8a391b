"""Proves a certificate's claim: the leaves cover each case's region, and each has a positive bound.

A node's domain is its parent's, cut by the split. Every other narrowing of a box is proved first.
"""

import math
from collections.abc import Iterator

import numpy as np

from exact.proof.certificate import MOST_HELD, Certificate, Ends, Leaves
from exact.proof.claim import Claim
from exact.proof.domains import IN_MEMORY, Domains, NotProved, batches
from exact.proof.forward import Forms
from exact.proof.hints import Hints, least_area, parallel
from exact.proof.layers import Array, Indices, Model, Relu, Rows
from exact.proof.tree import EMPTY, FORK, FORWARD, LEAST_AREA, PARALLEL, Trees


def recheck(model: Model, certificate: Certificate) -> Array:
    """For each case, a positive lower bound on its largest term. Otherwise raises NotProved."""
    if certificate.network_sha256 != model.sha256:
        raise NotProved("it is for another network: the hashes differ")
    claim, leaves = certificate.claim, certificate.leaves
    regions, cases = certificate.trees.covered(leaves.node, leaves.case)
    uncovered = np.setdiff1d(np.arange(len(claim.owner)), cases[regions == claim.owner[cases]])
    if len(uncovered):
        raise NotProved(f"the leaves of case {uncovered[0]} do not cover its region")
    bounds = np.full(len(leaves.node), -np.inf)
    for part, least, _, _ in leaf_bounds(model, certificate):
        bounds[part] = least
        if not (least > 0).all():
            case, node = leaves.case[part[least.argmin()]], leaves.node[part[least.argmin()]]
            raise NotProved(f"case {case} is only proved above {least.min():.6g} in node {node}")
    assert (bounds > 0).all(), "the walk reaches every leaf"
    by_case = np.full(len(claim.owner), np.inf)
    np.minimum.at(by_case, leaves.case, bounds)
    return by_case


class _Groups:
    """Items, which are looked up by their keys."""

    def __init__(self, keys: Indices) -> None:
        self.order = keys.argsort(kind="stable")
        self.keys = keys[self.order]

    def of(self, keys: Indices) -> tuple[Indices, Indices]:
        """The items that have one of these keys, and the position of that key for each."""
        starts = self.keys.searchsorted(keys)
        counts = self.keys.searchsorted(keys, "right") - starts
        owners = np.arange(len(keys)).repeat(counts)
        shifts = starts + counts - counts.cumsum()
        return self.order[np.arange(len(owners)) + shifts[owners]], owners


def leaf_bounds(
    model: Model, certificate: Certificate
) -> Iterator[tuple[Indices, Array, Domains, Indices]]:
    """Batches of leaves, each with their bounds, some domains, and the domain of each leaf."""
    claim, leaves = certificate.claim, certificate.leaves
    leaves_at = _Groups(leaves.node)
    # A batch has a weight for each of its leaves on each row that one of them uses.
    if_rows_differ = math.isqrt(IN_MEMORY // max(claim.terms.shape[1], 1))
    most = max(IN_MEMORY // max(len(claim.rows), 1), if_rows_differ)
    for nodes, domains in _walk(model, certificate):
        own, owners = leaves_at.of(nodes)
        is_empty = domains.is_empty
        if len(unproved := nodes[(certificate.trees.neuron[nodes] == EMPTY) & ~is_empty]):
            raise NotProved(f"node {unproved[0]} is not proved empty")
        for part in batches(model, np.arange(len(own)), limit=most):
            least = bound_leaves(domains, owners[part], claim, leaves, own[part])
            yield own[part], np.where(is_empty[owners[part]], np.inf, least), domains, owners[part]


@np.errstate(all="ignore")
def bound_leaves(
    domains: Domains, owners: Indices, claim: Claim, leaves: Leaves, part: Indices
) -> Array:
    """The weighted mean of a case's terms is at most the largest of them."""
    cases, weights = leaves.case[part], leaves.weights[part]
    used, lines = np.unique(claim.terms[cases].ravel(), return_inverse=True)
    by_row = np.zeros((len(used), len(part)))
    np.add.at(by_row, (lines.reshape(weights.shape), np.arange(len(part))[:, None]), weights)
    places = np.flatnonzero(claim.rows[used].any(0))
    rows, offsets = claim.rows[used][:, places], weights * claim.offsets[cases]
    scale = abs(offsets).sum(1) + (abs(rows) @ domains.sizes[-1][places]) @ by_row
    output, start = len(domains.sizes) - 1, Rows(places, rows.T @ by_row)
    least = domains.least(output, start, (offsets.sum(1), scale), owners, leaves.hints, part)
    # With no weight at all, a positive bound shows that the domain is empty.
    return least * (1 - domains.error) / np.maximum(weights.sum(1), 1e-100)


def _walk(model: Model, certificate: Certificate) -> Iterator[tuple[Indices, Domains]]:
    """Batches of nodes with their domains: the roots, and the nodes that have any work."""
    claim, trees = certificate.claim, certificate.trees
    ends_at = [_Groups(ends.node) for ends in certificate.ends]
    is_visited = (trees.sweep > 0) | (trees.neuron == EMPTY)
    is_visited[certificate.leaves.node] = True
    is_visited[: len(trees.regions)] = False
    below = _Groups(np.where(is_visited, trees.base, -1))
    most = MOST_HELD // (trees.nested_sweeps * model.entries)

    def swept(nodes: Indices, domains: Domains) -> Domains:
        sweep, listed = trees.sweep[nodes], [group.of(nodes) for group in ends_at]
        forward = [Forms(domains, own) for own in np.flatnonzero(sweep & FORWARD).tolist()]

        def tighten(relu: Relu) -> None:
            for forms in forward:
                forms.narrow(relu)
            for ends, (passes, owners) in zip(certificate.ends, listed, strict=True):
                _prove_listed(domains, relu, ends, passes, owners)
            for flag, slope in (LEAST_AREA, least_area), (PARALLEL, parallel):
                tighten_unstable(domains, relu, Hints(slope), sweep & flag > 0)

        with np.errstate(all="ignore"):
            domains.sweep(tighten)
        return domains

    @np.errstate(all="ignore")
    def narrowed(nodes: Indices, domains: Domains) -> Domains:
        for ends, group in zip(certificate.ends, ends_at, strict=True):
            for relu in model.relus if len((listed := group.of(nodes))[0]) else ():
                _prove_listed(domains, relu, ends, *listed)
        return domains

    def children(nodes: Indices, domains: Domains) -> Iterator[tuple[Indices, Domains]]:
        found, owners = below.of(nodes)
        for sweeps in False, True:
            chosen = np.flatnonzero((trees.sweep[found] > 0) == sweeps)
            for part in batches(model, chosen, limit=most):
                own = _split(domains.pick(owners[part]), trees, found[part])
                yield found[part], (swept if sweeps else narrowed)(found[part], own)

    def roots() -> Iterator[tuple[Indices, Domains]]:
        for nodes in batches(model, np.arange(len(trees.regions)), limit=most):
            box = claim.lower[trees.regions[nodes]], claim.upper[trees.regions[nodes]]
            yield nodes, swept(nodes, Domains.of(model, *box, claim.terms.shape[1]))

    stack = [roots()]
    while stack:
        if batch := next(stack[-1], None):
            yield batch
            stack.append(children(*batch))
        else:
            stack.pop()


def _split(domains: Domains, trees: Trees, nodes: Indices) -> Domains:
    """From the domains of the nodes' bases, their own: each takes the splits on its way there."""
    bases, own = trees.base[nodes], np.arange(len(nodes))
    while len(own):
        parents, signs = trees.parent[nodes], np.where(trees.is_above(nodes), 1, -1)
        cut, least = trees.neuron[parents] != FORK, signs * trees.point[parents]
        domains.narrow(trees.neuron[parents[cut]], own[cut], signs[cut], least[cut])
        goes_on = parents != bases[own]
        nodes, own = parents[goes_on], own[goes_on]
    return domains


def _prove_listed(
    domains: Domains, relu: Relu, ends: Ends, passes: Indices, owners: Indices
) -> None:
    """Of these passes, each in its domain, those that are for this ReLU."""
    within = ends.neuron[passes] - relu.neurons.min()
    own = (within >= 0) & (within < len(relu.neurons))
    passes, owners, places = passes[own], owners[own], relu.neurons.argsort()[within[own]]
    least = domains.prove_ends(relu, places, owners, ends.sign[passes], ends.hints, passes)
    least = least if ends.most is None else np.minimum(least, ends.most[passes])
    domains.narrow(relu.neurons[places], owners, ends.sign[passes], least)


def tighten_unstable(domains: Domains, relu: Relu, hints: Hints, chosen: np.ndarray) -> None:
    """The upper ends go first, since a neuron that is off needs no lower end."""
    for sign in (-1, 1) if chosen.any() else ():
        is_unstable = (domains.lower[relu.neurons] < 0) & (domains.upper[relu.neurons] > 0)
        places, owners = np.nonzero(is_unstable & chosen)
        signs = np.full(len(places), sign)
        least = domains.prove_ends(relu, places, owners, signs, hints, places)
        domains.narrow(relu.neurons[places], owners, signs, least)
