"""A tool's own relaxation, tested against the function itself on the tool's own box.

An upper line is a lower line of −f, so every claim reads: offset ≤ sign·f(z) − slope·z on the box.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

import fastdual
from crosscheck.audits.claims import SIDES, Claim
from crosscheck.audits.curves import OUR_ROUNDING, Curve, Lines
from crosscheck.audits.ends import Ends, every_stage, search
from crosscheck.audits.matching import Match, Unmatched
from crosscheck.audits.network import Network
from crosscheck.audits.result import Verdicts
from crosscheck.audits.verdicts import Found, verdicts_of
from crosscheck.bridge.tolerance import largest_rounding, rounding_of
from crosscheck.decide.outcome import Clock
from crosscheck.decide.search import ranks
from fastdual.graph import Interval, Node
from fastdual.layers import LAYERS, Entrywise, Layer

FAR = 1e6  # an infinite box is searched this far, and its line is never proved


def audit_lines(
    claim: Claim, match: Match | None, layer: Layer | None, tolerance: float | None, clock: Clock
) -> Verdicts:
    """The claim's `op` gives the function, or else the layer that it was matched to."""
    op = claim.op or (layer and layer.node.op)
    if claim.op is None and not (op == "softmax" or isinstance(layer, Entrywise)):
        raise Unmatched(f"its layer has the op {op!r}; name the activation, or give its op")
    if match and layer and op == layer.node.op == "softmax":
        _require_rows(match, layer.node.shape[-1])
    given = _read(
        claim, op == "softmax", None if claim.op or match is None else match.positions.shape
    )
    shape = given.offset.shape
    lines = Lines(*(part.flatten(0, len(shape) - 1) for part in given))
    # A box may cross by rounding. One that crosses by more holds no point to test.
    box = Interval(lines.lower, lines.upper)
    crossed = lines.lower - lines.upper > rounding_of(
        box.lower, box.upper.abs(), claim.precision.eps
    )
    testable = ~(crossed | box.radius.isnan() | ~lines.slope.isfinite()).any(1)
    is_finite = box.radius.isfinite().all(1)
    lower, upper = (end.nan_to_num(0.0, FAR, -FAR) for end in box.sorted())
    lines = lines._replace(
        lower=lower, upper=upper.maximum(lower), slope=lines.slope.nan_to_num(0, 0, 0)
    )
    function: _Function
    if op == "product":
        function = _Product()
    elif op == "softmax":
        function = _Softmax(torch.arange(len(lower), device=lower.device) % shape[-1])
    else:
        function = _curve_of(claim.op, layer, match, shape, lower.device)
    reach = Interval(lower, upper).size
    terms = (lines.slope.abs() * reach).sum(1)
    size = function.size(lines) + terms
    # The offset and the slopes may each have underflowed in the claim's dtype.
    underflow = claim.precision.tiny * (1 + reach.sum(1))
    rounding = rounding_of(lines.offset, size, claim.precision.eps) + underflow
    allowed = rounding if tolerance is None else tolerance
    limit = ceiling = (lines.offset - allowed).where(testable, math.nan)
    if tolerance is None:
        # A large error that rounding might explain stays open.
        most = largest_rounding(lines.offset.abs() + terms, claim.precision.eps)
        limit = limit.maximum(lines.offset - most)
    proved, reached, points = function.least(lines, limit, OUR_ROUNDING * size, clock)
    refuted = reached + OUR_ROUNDING * size < ceiling
    proved, reached = (
        proved.where(testable & is_finite, -math.inf),
        reached.where(testable, math.nan),
    )
    found = Found(*(part.view(shape) for part in (lines.offset, limit, proved, reached, refuted)))
    witness = (lambda k: [points[k]]) if op == "softmax" else (lambda k: points[k].unbind())
    return verdicts_of(claim.name, "lines", match and match.node, found, witness)


def _require_rows(match: Match, length: int) -> None:
    """Planes along another axis than the layer's would be tested against another function."""
    rows = torch.atleast_1d(match.positions) // length
    if rows.shape[-1] != length or (rows != rows[..., :1]).any():
        raise Unmatched("its softmax is not along the claim's last axis; move that axis to the end")


def _read(claim: Claim, is_softmax: bool, shape: Sequence[int] | None) -> Lines:
    """`shape` is that of the layer, on which the lines must then lie."""
    fields, factors = claim.fields, ("", "2") if claim.op == "product" else ("",)
    like = fields["input_lower"]

    def stacked(name: str) -> Tensor:
        parts = [fields.get(name + factor, like.new_zeros(())) for factor in factors]
        if is_softmax:
            return torch.atleast_1d(parts[0])[..., None, :] if "input" in name else parts[0]
        return torch.stack(torch.broadcast_tensors(*parts), -1)

    try:
        vectors = [stacked(name) for name in ("input_lower", "input_upper")]
        vectors += [stacked(f"{side}_slope") for side in SIDES]
        offsets = [
            fields.get(f"{side}_offset", like.new_tensor(missing))
            for side, missing in zip(SIDES, (-math.inf, math.inf), strict=True)
        ]
        on_layer = like.new_zeros(()).expand(tuple(shape or ()))
        columns = (part[..., None] for part in (*offsets, on_layer))
        lower, upper, below, above, least, most, _ = torch.broadcast_tensors(*vectors, *columns)
        fits = lower.numel() > 0 and (not is_softmax or lower.shape[-1] == lower.shape[-2])
    except RuntimeError:
        fits = False
    if not fits:
        shapes = ", ".join(f"{k} {tuple(v.shape)}" for k, v in fields.items() if "at_" not in k)
        layer = "" if shape is None else f" with the layer's {tuple(shape)}"
        raise ValueError(
            f"{claim.label} do not broadcast{layer}: {shapes}; put the axis of several sets first"
        )
    offset = torch.stack([least, -most])[..., 0]
    sign = torch.stack([torch.ones_like(offset[0]), -torch.ones_like(offset[0])])
    return Lines(
        torch.stack([lower] * 2),
        torch.stack([upper] * 2),
        torch.stack([below, -above]),
        offset,
        sign,
    )


def _curve_of(
    op: str | None,
    layer: Layer | None,
    match: Match | None,
    shape: Sequence[int],
    device: torch.device,
) -> Curve:
    neurons = torch.zeros((), dtype=torch.long, device=device)
    if op is not None:
        layer = LAYERS[op](Node(op, op, (1,), ("z",), ((1,),)), {})
    elif layer and match:
        neurons = match.positions % layer.node.size
    assert isinstance(layer, Entrywise)
    return Curve(layer, neurons.expand(*shape).flatten())


class _Product:
    """x·y less a plane is linear in each factor, so it is least at a corner (McCormick, 1976)."""

    def size(self, lines: Lines) -> Tensor:
        """A slope may be interpolated between a factor's ends, and has the larger one's error."""
        return Interval(lines.lower, lines.upper).size.prod(1)

    def least(self, lines: Lines, limit: Tensor, error: Tensor, clock: Clock) -> tuple[Tensor, ...]:
        ends = lines.lower, lines.upper
        corners = torch.stack([torch.stack([x[:, 0], y[:, 1]], 1) for x, y in product(ends, ends)])
        reached, corner = (lines.sign * corners.prod(2) - (lines.slope * corners).sum(2)).min(0)
        return reached - error, reached, corners.take_along_dim(corner[None, :, None], 0)[0]


@dataclass(frozen=True, eq=False)
class _Softmax:
    """A plane is a claim on a small network, from the scores to their softmax and themselves."""

    outputs: Tensor  # the probability that each plane is for

    def size(self, lines: Lines) -> Tensor:
        """A score's rounding is relative to the score, and passes through the exponential."""
        return 1 + Interval(lines.lower, lines.upper).size.amin(1)

    def least(self, lines: Lines, limit: Tensor, error: Tensor, clock: Clock) -> tuple[Tensor, ...]:
        boxes, owner = torch.cat([lines.lower, lines.upper], 1).unique(dim=0, return_inverse=True)
        region, seconds = fastdual.Box(*boxes.chunk(2, 1)), clock.left
        (network,) = Network.of(_WithSoftmax().eval(), region)
        picked = torch.zeros_like(lines.slope).scatter(
            1, self.outputs[:, None], lines.sign[:, None]
        )
        # The planes on one box share its region, and a box with fewer is padded with no claims.
        columns = ranks(owner, owner)
        limits = limit.new_full((len(boxes), int(columns.max()) + 1), -math.inf)
        rows = limit.new_zeros(*limits.shape, boxes.shape[1])
        limits[owner, columns], rows[owner, columns] = limit, torch.cat([picked, -lines.slope], 1)
        ends = Ends(network.graph.output, rows, limits, limits)
        ends.reached = ends.values(network.graph(*network.centres)).contiguous()
        found = fastdual.bound(network.graph, region, rows, upper=False, outward=True)
        ends.proved = found.lower.contiguous()
        search(network, ends, every_stage, Clock(seconds))  # Tracing and the first bound are free.
        points, places = network.centres[0][owner], (owner * limits.shape[1] + columns).tolist()
        for line, place in enumerate(places):
            if place in ends.witnesses:
                points[line] = ends.witnesses[place]
        # Only a witness may take a value below the limit, since that refutes the plane.
        reached = ends.reached.where(ends.refuted, ends.reached.fmax(limits))
        return ends.proved[owner, columns], reached[owner, columns], points


class _WithSoftmax(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        return torch.cat([z.softmax(1), z], 1)


_Function = _Product | Curve | _Softmax
