"""`audit`: reads the claims, finds their layers, and has each kind decided."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from crosscheck.audits.bounds import Target, audit_bounds
from crosscheck.audits.claims import Claim, as_float64, box_claim, line_claim
from crosscheck.audits.lines import audit_lines
from crosscheck.audits.matching import Match, Matcher, Unmatched
from crosscheck.audits.network import Network, in_order
from crosscheck.audits.result import Audit, Verdicts
from crosscheck.common.limits import TIME_LIMIT
from crosscheck.decide.outcome import Clock
from fastdual import Box
from fastdual.dual import Problem
from fastdual.graph import full_precision
from fastdual.importers import Model
from fastdual.regions import Regions


@torch.no_grad()
@full_precision()
def audit(
    model: Model,
    region: Regions,
    C: Any = None,
    lower: Any = None,
    upper: Any = None,
    intermediate: Mapping[str, Any] | None = None,
    lines: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    probe: Any = None,
    tolerance: float | None = None,
    seconds: float = TIME_LIMIT,
) -> Audit:
    """Prove or refute what another tool claims about the model in the region.

    lower, upper: its bounds on C·model(z), or on the outputs. None or infinite claims nothing.
    intermediate: by name, (lower, upper) for one of our layers, or (lower, upper, at_centre) for
        whichever layer takes that value at the region's centre.
    lines: by name, a dict of input_lower, input_upper, lower_slope, lower_offset, upper_slope and
        upper_offset, and perhaps at_centre or op.
    probe: one more input for each example. A claim's value there, at_probe, settles ties.
    tolerance: the error that a claim may have. By default it is the rounding of the claim's dtype.
        It never covers a bound's change of sign.
    seconds: what is not decided by then stays open. One bound on every layer comes on top.
    """
    if isinstance(tolerance, str) or not (tolerance is None or 0 <= tolerance < math.inf):
        raise ValueError(f"tolerance is {tolerance!r}; give a finite number, at least 0")
    if isinstance(seconds, str | None) or not seconds >= 0:
        raise ValueError(f"seconds is {seconds!r}; give a number, at least 0")
    networks = Network.of(model, region)
    graph, device = networks[0].graph, networks[0].examples.device
    on_outputs = box_claim("outputs", "the outputs", (lower, upper), device)
    boxes = [
        box_claim(k, f"the box of {k!r}", v, device)
        for k, v in _named("intermediate", intermediate)
    ]
    relaxations = [line_claim(name, given, device) for name, given in _named("lines", lines)]
    if not (on_outputs or any(boxes) or relaxations):
        raise ValueError("nothing is claimed; give lower, upper, intermediate or lines")
    matcher = Matcher(networks, _points(networks, probe), tolerance or 0.0)
    at_centre = {name: values[0] for name, values in matcher.values.items()}
    targets, unmatched = [], {}
    for claim in filter(None, boxes):
        try:
            targets.append(Target(claim, "box", matcher.match(claim)))
        except Unmatched as reason:
            unmatched[claim.label] = str(reason)
    if on_outputs:
        targets.append(_on_outputs(on_outputs, matcher, C))
    clock = Clock(seconds)
    # The lines take at most half of the time, unless nothing else is claimed.
    placed = _audit_lines(
        relaxations, matcher, tolerance, Clock(seconds / 2) if targets else clock, unmatched
    )
    order = list(graph.nodes)
    bounds = audit_bounds(networks, targets, at_centre, tolerance, clock)
    placed += [(order.index(t.match.node), own) for t, own in zip(targets, bounds, strict=True)]
    return Audit(tuple(own for _, own in sorted(placed, key=lambda pair: pair[0])), unmatched)


def _named(argument: str, claims: Mapping[str, Any] | None) -> list[tuple[str, Any]]:
    if not isinstance(claims, Mapping | None):
        raise ValueError(f"{argument} is a {type(claims).__name__}; give a dict by layer name")
    return [(str(name), claim) for name, claim in (claims or {}).items()]


def _points(networks: Sequence[Network], probe: Any) -> list[list[Tensor]]:
    """The inputs at the centre, and at the probe if there is one."""
    centres = [in_order(networks, own) for own in zip(*(n.centres for n in networks), strict=True)]
    if probe is None:
        return [centres]
    given = probe if isinstance(probe, tuple) else (probe,)
    inputs = [as_float64("probe", x, centres[0].device) for x in given]
    fits = [x.numel() for x in inputs] == [x.numel() for x in centres]
    if not (fits and all(x.isfinite().all() for x in inputs)):
        shapes = ", ".join(str(tuple(x.shape)) for x in centres)
        raise ValueError(f"probe does not fit the inputs; give finite numbers of shape {shapes}")
    return [centres, [x.reshape_as(like) for x, like in zip(inputs, centres, strict=True)]]


def _on_outputs(claim: Claim, matcher: Matcher, C: Any) -> Target:
    """Without C the ends may have the output's own shape, and are otherwise flat."""
    output, c = matcher.graph.output, None
    like = matcher.values[output][0]
    if C is not None:
        centres = tuple(Box(x, x) for x in matcher.points[0])
        c = Problem.of(matcher.graph, centres, as_float64("C", C, like.device), None).c
    shape = (len(like), like[0].numel()) if c is None else c.shape[:2]
    if c is None and any(
        end.shape in (like.shape, like.shape[1:]) for end in claim.fields.values()
    ):
        shape = like.shape
    index = torch.arange(math.prod(shape), device=like.device).view(shape)
    return Target(claim, "outputs", Match(output, index), c)


def _audit_lines(
    claims: Sequence[Claim],
    matcher: Matcher,
    tolerance: float | None,
    clock: Clock,
    unmatched: dict[str, str],
) -> list[tuple[int, Verdicts]]:
    """Each result with its layer's place in the graph. Those left out go into `unmatched`."""
    order, placed, place = list(matcher.graph.nodes), [], 0
    for turn, claim in enumerate(claims):
        try:
            match = _match_of_lines(claim, matcher)
            # Lines on a node that we lack come after those that were given before them.
            place = order.index(match.node) if match else place
            layer = match and matcher.layers.get(match.node)
            own = Clock(clock.left / min(2, len(claims) - turn))
            placed.append((place, audit_lines(claim, match, layer, tolerance, own)))
        except Unmatched as reason:
            unmatched[claim.label] = str(reason)
    return placed


def _match_of_lines(claim: Claim, matcher: Matcher) -> Match | None:
    """Lines that name their op can be tested without a layer."""
    try:
        return matcher.match(claim, nonlinear=True)
    except Unmatched:
        if claim.op is None:
            raise
        return None
