"""Check 2: find the boxes that both sides will use, and have `exact` audit them."""

import math
from collections.abc import Collection, Mapping

import exact
import fastdual
from crosscheck.bridge import from_boxes, to_boxes
from crosscheck.case import Case
from crosscheck.ledger import Ledger
from crosscheck.report import Finding
from fastdual.policies import Alpha
from fastdual.problem import Boxes


def find_boxes(case: Case, intermediate: Alpha | Boxes) -> dict[str, fastdual.Interval]:
    if intermediate == "lp":
        tight = [exact.lp_boxes(case.network, case.exact_regions(i)) for i in range(len(case))]
        return from_boxes(case.graph, tight, case.like)
    boxes = case.bound(intermediate=intermediate, upper=False).intermediate
    # Anything beyond rounding has raised already; what is left widens, so that the LP is not empty.
    return {name: fastdual.Interval(l.minimum(u), l.maximum(u)) for name, (l, u) in boxes.items()}


def check_boxes(
    case: Case,
    boxes: Mapping[str, fastdual.Interval],
    supplied: Collection[str],
    ledger: Ledger,
    tolerance: float,
    origin: str = "",
) -> dict[str, exact.Box] | None:
    """Audit the boxes of a case with one example.

    Returns the boxes for the LP, unless they are infinite. One that is proved only within the
    tolerance is widened to what was proved, since later weights may magnify the difference.
    """
    for name, box in boxes.items():
        if not (box.upper - box.lower).isfinite().all():
            ledger.fail(Finding("boxes", name, math.inf, case.first, "the box is infinite"))
            return None
    claims = to_boxes(boxes, 0)
    audits = exact.audit_boxes(case.network, case.exact_regions(0), claims, tolerance)
    # A network with no nonlinearity has no box, and passes.
    ledger.judge(Finding("boxes", case.graph.output, 0.0, case.first, ""), 0.0)
    assumed: set[str] = set()
    for name, audit in audits.items():
        message, witness = (
            f"the {origin}box of neuron {audit.neuron} is {audit.status}",
            audit.witness,
        )
        if witness is not None:
            message += ": a real input leaves it"
            witness = witness if isinstance(witness, dict) else {case.graph.inputs[0]: witness}
        finding = Finding("boxes", name, audit.excess, case.first, message, witness=witness)
        if audit.status == "proved":
            ledger.judge(finding, math.inf)
        elif audit.status == "unproved" and (
            name in supplied or assumed & set(case.network.up_to(name).layers)
        ):
            # The dual's own boxes inherit the standing of the supplied ones that they rest on.
            assumed.add(name)
            ledger.assume(finding)
        else:
            ledger.fail(finding)
    return {k: audit.box if audit.status == "proved" else claims[k] for k, audit in audits.items()}
