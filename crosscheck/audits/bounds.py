"""Claims that the outputs, or an inner node, stay between two ends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from crosscheck.audits.claims import Claim
from crosscheck.audits.ends import Ends, settle
from crosscheck.audits.matching import Match
from crosscheck.audits.network import Network, in_order
from crosscheck.audits.result import Kind, Verdicts
from crosscheck.audits.verdicts import Found, verdicts_of
from crosscheck.bridge.tolerance import largest_rounding, neuron_sizes, rounding_of
from crosscheck.decide.outcome import Clock

# A hidden neuron counts as 0 within this share of its size, which is our own rounding.
ZERO = 1e-12


class Target(NamedTuple):
    """With `c` (batch, objectives, outputs), the match's positions run over the objectives."""

    claim: Claim
    kind: Kind
    match: Match
    c: Tensor | None = None


def audit_bounds(
    networks: Sequence[Network],
    targets: Sequence[Target],
    at_centre: Mapping[str, Tensor],
    tolerance: float | None,
    clock: Clock,
) -> list[Verdicts]:
    if not targets:
        return []
    sizes = [neuron_sizes(network.graph, network.regions) for network in networks]
    claims = []
    for target in targets:
        size = in_order(networks, [own[target.match.node] for own in sizes])
        claims.append(_Bounds.of(target, networks, size.reshape(len(size), -1), tolerance))
    for turn, network in enumerate(networks):
        own = [claim.parts[turn] for claim in claims]
        settle(network, own, Clock(clock.left / (len(networks) - turn)))
    return [claim.verdicts(at_centre[claim.target.match.node]) for claim in claims]


@dataclass(frozen=True, eq=False)
class _Bounds:
    """Our layout is (batch, ends): an example's lower ends, and then its negated upper ends."""

    target: Target
    networks: Sequence[Network]
    places: Tensor  # (2, *the tool's shape), the flat position of each end in our layout
    claimed: Tensor  # in our layout
    rows: Tensor | None
    parts: Sequence[Ends]  # one for each network

    @staticmethod
    def of(
        target: Target, networks: Sequence[Network], size: Tensor, tolerance: float | None
    ) -> "_Bounds":
        claim, (node, index), c = target.claim, target.match, target.c
        if c is not None:
            size = (c.abs() @ size[..., None])[..., 0]
        batch, width = size.shape
        places = index + index // width * width
        places = torch.stack([places, places + width])
        flat = [(batch, width), (batch * width,)] if 1 in size.shape else [(batch, width)]
        lower, upper = claim.ends(index.shape, *([] if "at_centre" in claim.fields else flat))
        claimed = size.new_empty(batch, 2 * width)
        claimed.view(-1)[places] = torch.stack([lower, -upper])
        eps, tiny = claim.precision.eps, claim.precision.tiny
        rounding = rounding_of(claimed, size.repeat(1, 2), eps) + tiny
        limit = ceiling = _limit(claimed, rounding if tolerance is None else tolerance, tiny)
        if tolerance is None:
            # A large error that rounding might explain stays open.
            limit = limit.maximum(claimed - largest_rounding(claimed, eps))
        if node != networks[0].graph.output:
            # The sign of a hidden neuron is no verdict. If only rounding changed it, it stays open.
            limit = limit.minimum(claimed - ZERO * size.repeat(1, 2)).where(claimed == 0, limit)
            slack = rounding if tolerance is None else rounding.clamp(max=tolerance)
            ceiling = ceiling.minimum(limit).minimum(claimed - slack)
        rows = None if c is None else torch.cat([c, -c], 1)
        parts = [
            Ends(node, None if rows is None else rows[own], limit[own], ceiling[own])
            for own in (network.examples for network in networks)
        ]
        return _Bounds(target, networks, places, claimed, rows, parts)

    def verdicts(self, at_centre: Tensor) -> Verdicts:
        searched = (
            in_order(self.networks, [getattr(ends, name) for ends in self.parts])
            for name in Found._fields[1:]
        )
        found = Found(*(ends.flatten()[self.places] for ends in (self.claimed, *searched)))
        pairs = zip(self.networks, self.parts, strict=True)
        centre = in_order(self.networks, [ends.values(at_centre[n.examples]) for n, ends in pairs])
        claim, kind, match, _ = self.target
        return verdicts_of(
            claim.name, kind, match.node, found, self._witness, centre.flatten()[self.places]
        )

    def _witness(self, position: int) -> list[Tensor]:
        width = self.claimed.shape[1]
        example, end = divmod(int(self.places.flatten()[position]), width)
        pairs = zip(self.networks, self.parts, strict=True)
        network, ends = next(pair for pair in pairs if example in pair[0].examples)
        point = ends.witnesses[network.examples.tolist().index(example) * width + end]
        return [x[0] for x in network.split(point[None])]


def _limit(claimed: Tensor, tolerance: Tensor | float, tiny: float) -> Tensor:
    """The claimed lower ends less the tolerance, which never takes one across 0.

    A claim of 0 still holds for a value that would underflow to 0 in the claim's dtype.
    """
    nearest_to_zero = (claimed / 2).clamp(max=tiny).where(claimed > 0, -tiny)
    return (claimed - tolerance).maximum(nearest_to_zero.where(claimed >= 0, -math.inf))
