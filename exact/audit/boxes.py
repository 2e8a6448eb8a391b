"""Proving or refuting boxes that somebody else computed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from exact.audit.box_claim import BoxClaim, replay_error
from exact.audit.planes import Violation, violation_of
from exact.audit.tangents import refined
from exact.lp.boxes import box_from_sides, interval_step, sides_of
from exact.lp.multipliers import checked_alpha
from exact.lp.reduced import minimiser
from exact.lp.substitution import fixed_alphas, side_bounds, side_corners, side_rows
from exact.problem.arrays import Array, Indices, Mask
from exact.problem.errors import SolverError
from exact.problem.hull import Hull, hull_of
from exact.problem.network import Network, Point, by_input
from exact.problem.regions import Box, Regions, checked_boxes, checked_regions
from exact.problem.relaxation import Relaxation, relax_up_to

# The network is run at the maximisers of this many of a layer's worst bounds.
_CORNERS = 32
# A layer is given up once the LP has failed to prove this many of its bounds.
_UNPROVED = 3


@dataclass(frozen=True, eq=False)
class BoxAudit:
    """The verdict on one box.

    `excess` is how far the provable range leaves the box at `neuron`, and 0 if it stays inside.
    For a refuted box it is how far the real network does, at the input `witness`.
    `box` is the claim widened to what was proved, so it is valid whatever the status.
    """

    status: Literal["proved", "refuted", "unproved"]
    excess: float
    neuron: int
    box: Box
    witness: Point | None = None


def audit_boxes(
    network: Network, region: Regions, boxes: Mapping[str, Box], tolerance: float = 1e-7
) -> dict[str, BoxAudit]:
    """Audit each box in graph order, to tolerance·(1 + |bound|), or less for a tiny neuron.

    Each bound is tried by intervals, then by closed forms, then by LP. Later layers rest on a
    claim only as far as it was proved, so an error within the tolerance cannot grow unseen.
    The tolerance covers no change of sign. A box that rests on a violated plane is never proved.
    """
    return audit_claims(network, region, boxes, tolerance)[0]


def audit_claims(
    network: Network,
    region: Regions,
    boxes: Mapping[str, Box],
    tolerance: float = 1e-7,
    alphas: Sequence[Mapping[str, ArrayLike]] = (),
    stated: Mapping[str, Array] | None = None,
    known_errors: Mapping[str, Array] | None = None,
) -> tuple[dict[str, BoxAudit], dict[str, Violation]]:
    """`audit_boxes`, and `audit_planes` over the audited boxes, in one pass.

    The closed forms try each of `alphas` first. Those that gave the boxes spare the LPs, and
    wrong ones only cost time. `stated` holds further claims as sides (−l, u), which unlike a Box
    may be reversed or infinite. `known_errors` has, for each side, the rounding to allow for.
    """
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"the tolerance is {tolerance}, expected a finite number, at least 0")
    regions = checked_regions(network, region)
    claims = {name: sides_of(box) for name, box in checked_boxes(network, boxes).items()}
    for name, sides in (stated or {}).items():
        claims[name] = np.minimum(claims.get(name, sides), sides)
    # Layers are relaxed over the claimed boxes, where those hold, so that back-substitution can
    # repeat how the next claim was computed. Interval arithmetic uses the tightest boxes known.
    relaxed_over: dict[str, Box] = {}
    tightest: dict[str, Box] = {}
    hulls: dict[str, Hull] = {}
    audits, violations = {}, {}
    for name in network.layers:
        if name in network.planars:
            hulls[name] = hull_of(network, name, relaxed_over)
            if violation := violation_of(network, regions, name, hulls[name]):
                violations[name] = violation
        box = interval_step(network, regions, name, tightest, hulls)
        relaxed_over[name] = tightest[name] = box
        if name in claims:
            earlier = relax_up_to(network, regions, relaxed_over, name, hulls)
            unit = np.tile(earlier.units[name], 2)
            known_error = (known_errors or {}).get(name, 0.0)
            claim = BoxClaim(claims[name], unit, tolerance, name == network.output, known_error)
            audit = _LayerAudit(earlier, claim, tightest[name])
            audits[name] = audit.run(alphas)
            if audits[name].status == "proved" and violations.keys() & earlier.hulls:
                audits[name] = replace(audits[name], status="unproved")
            relaxed_over[name], tightest[name] = audits[name].box, box_from_sides(audit.proved)
    return audits, violations


class _LayerAudit:
    """The audit of the box on a relaxation's output. Vectors run over its sides, (−l, u)."""

    def __init__(self, relaxation: Relaxation, claim: BoxClaim, known: Box) -> None:
        self.relaxation, self.network = relaxation, relaxation.network
        self.claim, self.proved, self.size = claim, sides_of(known), known.lower.size

    def run(self, alphas: Sequence[Mapping[str, ArrayLike]]) -> BoxAudit:
        choices = [*map(self._usable, alphas), *fixed_alphas(self.relaxation)]
        for alpha in choices:
            sides = np.flatnonzero(~self._holds())
            bounds = side_bounds(self.relaxation, sides, alpha)
            self.proved[sides] = np.fmin(self.proved[sides], bounds)
        sides = self._worst_first(self._in_doubt())
        if sides.size > 0:
            for alpha in choices:
                corners = side_corners(self.relaxation, sides[:_CORNERS], alpha)
                if refuted := self._replay(corners):
                    return refuted
            if refuted := self._try_lps(sides):
                return refuted
        excess = np.maximum(self.proved - self.claim.sides, 0)
        failed = self.claim.is_open(self.proved)
        side = int((np.where(failed, excess, 0) if failed.any() else excess).argmax())
        status: Literal["proved", "unproved"] = "unproved" if failed.any() else "proved"
        return BoxAudit(status, float(excess[side]), side % self.size, self._valid_claim())

    def _usable(self, alpha: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """The α of these layers, within [0, 1], where any value gives a valid bound."""
        own = {name: a for name, a in alpha.items() if name in self.network.layers}
        checked = checked_alpha(self.relaxation, own)
        return {name: np.fmin(np.fmax(a, 0), 1) for name, a in checked.items()}

    def _holds(self) -> Mask:
        """The sides that are proved as they were claimed."""
        is_close = self.proved - self.claim.sides <= self.claim.rounding
        return is_close & ~self.claim.changes_sign(self.proved)

    def _in_doubt(self) -> Mask:
        """A change of sign is looked into however small it is: a real input may show it exactly."""
        return self.claim.is_open(self.proved) | self.claim.changes_sign(self.proved)

    def _valid_claim(self) -> Box:
        claimed = self.claim.sides
        return box_from_sides(np.where(self._holds() & np.isfinite(claimed), claimed, self.proved))

    def _worst_first(self, selected: Mask) -> Indices:
        sides = np.flatnonzero(selected)
        return sides[np.argsort((self.claim.sides - self.proved)[sides], kind="stable")]

    def _try_lps(self, sides: Indices) -> BoxAudit | None:
        """Tighten `proved` side by side, until a minimiser refutes the box or a few sides fail."""
        try:
            minimise = minimiser(self.relaxation)
        except SolverError:
            return None
        objectives, failures = -side_rows(sides, self.size), 0
        for index, side in enumerate(sides):
            try:
                solution = minimise(objectives[[index]].toarray()[0])
            except SolverError:
                failures += 1
            else:
                solution = refined(self.relaxation, solution, -self.claim.sides[side])
                self.proved[side] = min(self.proved[side], -solution.value)
                if self._in_doubt()[side]:
                    failures += 1
                    if refuted := self._replay(by_input(self.network, solution.input, "x")):
                        return refuted
            if failures == _UNPROVED:
                break
        return None

    def _replay(self, inputs: Mapping[str, Array]) -> BoxAudit | None:
        """Run the real network on inputs from the region; a refutation if one leaves the box."""
        batch = {name: np.atleast_2d(value) for name, value in inputs.items()}
        values = self.network.forward(batch)
        z = values[self.network.output]
        reached, error = np.hstack([-z, z]), np.zeros((len(z), 2 * self.size))
        for point in np.flatnonzero((reached > self.claim.sides).any(1)):
            at_point = {name: value[point] for name, value in values.items()}
            error[point] = np.tile(replay_error(self.relaxation, at_point), 2)
        excess = np.where(self.claim.is_broken(reached, error), reached - self.claim.sides, 0)
        row, side = np.unravel_index(excess.argmax(), excess.shape)
        if excess[row, side] == 0:
            return None
        witness = self.network.point({name: value[row] for name, value in batch.items()})
        size, neuron = float(excess[row, side]), int(side) % self.size
        return BoxAudit("refuted", size, neuron, self._valid_claim(), witness)
