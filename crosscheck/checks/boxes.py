"""Check 2: `exact` audits the boxes that both sides will use, and the planes over them."""

import math
from collections.abc import Mapping
from functools import partial

import torch

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.case_boxes import overflowed
from crosscheck.bridge.network import to_boxes, to_numpy
from crosscheck.bridge.nonlinear import node_of, to_alpha
from crosscheck.bridge.tolerance import neuron_sizes, rounding_of
from crosscheck.checks.ledger import Ledger
from crosscheck.common.report import Array, Finding
from exact.audit.boxes import audit_claims
from exact.problem.errors import PlaneError
from fastdual.dual import POLICIES, Alpha, Boxes, is_rule


def check_boxes(
    case: Case,
    boxes: Mapping[str, fastdual.Interval],
    intermediate: Alpha | Boxes,
    ledger: Ledger,
    origin: str = "",
    supplied: Mapping[str, fastdual.Interval] | None = None,
    eps: float | None = None,
) -> dict[str, exact.Box] | None:
    """Audit the boxes of a case with one example, which `intermediate` gave.

    `supplied` holds the caller's claims as they were made: one-sided or reversed, if need be.
    `eps` is their precision, whose rounding every box that rests on them may have too.
    Returns the boxes for the LP, unless they or their planes are infinite. One that is proved only
    within the tolerance is widened to what was proved: later weights may magnify the difference.
    """
    if (infinite := overflowed(boxes)) is not None:
        ledger.fail(Finding("boxes", infinite, math.inf, case.first, "the box is infinite"))
        return None
    network, regions, supplied = case.network, case.exact_regions(0), supplied or {}
    found = to_boxes(boxes, 0)
    stated = {name: to_numpy(torch.cat([-l, u])).ravel() for name, (l, u) in supplied.items()}
    errors = {} if eps is None else _rounding_of_sides(case, boxes, eps)
    try:
        alphas = _likely_alphas(case, boxes, intermediate)
        audits, violations = audit_claims(
            network, regions, found, case.tolerance, alphas, stated, errors
        )
        valid = {k: audits[k].box if audits[k].status == "proved" else found[k] for k in found}
        if any(audit.status != "proved" for audit in audits.values()):
            # The LP's planes are then not those that the audit rested on.
            violations = exact.audit_planes(network, regions, valid) | violations
    except PlaneError as error:
        ledger.fail(Finding("boxes", node_of(error.layer), math.inf, case.first, str(error)))
        return None
    for name, violation in violations.items():
        message = f"over the {origin}boxes, {violation.message}"
        ledger.fail(Finding("boxes", node_of(name), violation.excess, case.first, message))
    # A network with no nonlinearity has no box, and passes.
    ledger.judge(Finding("boxes", case.graph.output, 0.0, case.first, ""), 0.0)
    assumed: set[str] = set()
    for name, audit in audits.items():
        if audit.status == "proved":
            ledger.judge(Finding("boxes", name, audit.excess, case.first, ""), math.inf)
            continue
        lower, upper = (end.flatten()[audit.neuron].item() for end in {**boxes, **supplied}[name])
        witness = audit.witness
        if witness is not None and not isinstance(witness, dict):
            witness = {case.graph.inputs[0]: witness}
        claim = f"the {origin}box of neuron {audit.neuron}, [{lower:.9g}, {upper:.9g}],"
        finding = partial(Finding, "boxes", name, audit.excess, case.first, witness=witness)
        earlier = network.up_to(name).layers.keys()
        if lower > upper:
            ledger.fail(finding(f"{claim} is reversed: no value lies in it"))
        elif audit.status == "refuted":
            ledger.fail(finding(f"{claim} is refuted: a real input leaves it"))
        elif earlier & violations.keys():
            continue  # The violated plane has failed already, and is the cause.
        elif name in supplied or earlier & assumed:
            # The dual's own boxes inherit the standing of the supplied ones that they rest on.
            assumed.add(name)
            ledger.assume(finding(f"{claim} is assumed: it is neither proved nor refuted"))
        else:
            ledger.fail(finding(f"{claim} is unproved"))
    return valid


def _rounding_of_sides(
    case: Case, boxes: Mapping[str, fastdual.Interval], eps: float
) -> dict[str, Array]:
    sizes = neuron_sizes(case.graph, case.regions)
    errors = {k: rounding_of(torch.cat(box), sizes[k], eps) for k, box in boxes.items()}
    return {name: to_numpy(error).ravel() for name, error in errors.items()}


def _likely_alphas(
    case: Case, boxes: Mapping[str, fastdual.Interval], intermediate: Alpha | Boxes
) -> list[dict[str, Array]]:
    """The α that may have given the boxes. The audit does not trust it, but needs fewer LPs."""
    if not case.network.planars or intermediate in ("lp", "interval"):
        return []
    known = intermediate in POLICIES or is_rule(intermediate)
    alphas = []
    for policy in [intermediate] if known else ["crown", "wong-kolter"]:
        alpha = case.bound(alpha=policy, intermediate=boxes, upper=False).alpha
        alphas.append(to_alpha(case.network, {k: to_numpy(a).ravel() for k, a in alpha.items()}))
    return alphas
