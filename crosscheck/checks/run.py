"""`check`: all five checks, over a batch of regions."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

import torch
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.case_boxes import find_boxes, without_reversed
from crosscheck.bridge.network import from_boxes
from crosscheck.bridge.rules import rule_uses
from crosscheck.bridge.tolerance import precision_of
from crosscheck.checks.boxes import check_boxes
from crosscheck.checks.duality import DualityCheck, Recovery
from crosscheck.checks.forward import check_import
from crosscheck.checks.ledger import Ledger
from crosscheck.checks.proof import proved_bounds
from crosscheck.common.report import Finding, Report
from fastdual.dual import Alpha, Boxes, Overrides, Policy, boxes_of, slices
from fastdual.importers import Model, graph_of
from fastdual.optimize import Optimizer, as_optimizer
from fastdual.regions import Regions

# Parallel lines and skew ones take different paths to their boxes, so both are always audited.
AUDITED = ("wong-kolter", "crown")
# Boxes are found for several examples at once, since batching is part of what is checked.
EXAMPLES_AT_ONCE = 8


@torch.no_grad()
def check(
    model: Model,
    region: Regions,
    C: Tensor | None = None,
    intermediate: Alpha | Boxes = "wong-kolter",
    *,
    policies: Mapping[str, Alpha | Optimizer] | None = None,
    recovery: Recovery = "A",
    layers: Overrides | None = None,
    seed: int = 0,
) -> Report:
    """Cross-check the dual's lower bounds on C·model(z) against the LP, in float64.

    intermediate: the boxes of both sides: a policy, "interval", "lp", or boxes by layer name.
        An end that is None or infinite claims nothing.
    policies: your own α policies by name, checked beside the built-in ones and a random α. Lines
        that a `Rule` or the optimiser has chosen freely become rows of the LP.
    recovery: how α, β and γ are read from the LP's multipliers: Rule "A", or for a ReLU network
        also Rule "B" or "paper".
    layers: dual layers to check in place of built-in ones, by op.
    """
    graph = graph_of(model, region)
    return run_checks(graph, region, C, intermediate, policies or {}, recovery, layers, seed)


@torch.no_grad()
def run_checks(
    graph: fastdual.Graph,
    region: Regions,
    C: Tensor | None,
    intermediate: Alpha | Boxes,
    policies: Mapping[str, Alpha | Optimizer],
    recovery: Recovery,
    layers: Overrides | None = None,
    seed: int = 0,
    examples: Sequence[int] | None = None,
    advance: Callable[[int], None] = lambda count: None,
) -> Report:
    """`check`, with the examples' numbers and a progress callback for the command line."""
    if recovery not in get_args(Recovery):
        raise ValueError(f"recovery is {recovery!r}; choose 'A', 'B' or 'paper'")
    if not isinstance(policies, Mapping):
        raise ValueError("policies must name each policy; give a dict such as {'mine': rule}")
    for taken in policies.keys() & {*fastdual.POLICIES, "random", "lp"}:
        raise ValueError(f"the policy name {taken!r} is taken; choose another")
    case = Case.of(graph, region, C, layers)
    if recovery != "A":
        case.network.require_relu_only(f"the recovery rule {recovery!r}")
    problem = case.problem
    rules = {
        name: as_optimizer(rule) or Policy.of(rule, problem.layers, problem.like)
        for name, rule in {**{name: name for name in fastdual.POLICIES}, **policies}.items()
    }
    claims = problem.claimed_boxes(intermediate) if isinstance(intermediate, Mapping) else {}
    given = without_reversed(claims) if isinstance(intermediate, Mapping) else None
    ledger = Ledger(examples or range(len(case)), problem.objectives, [*rules, "random", "lp"])
    generator = torch.Generator().manual_seed(seed)
    eps = _coarse_precision(intermediate)
    advance(0)

    for chunk in slices(len(case), EXAMPLES_AT_ONCE):
        several = case[chunk]
        check_import(several, ledger, generator)
        boxes = _boxes(several, intermediate if given is None else boxes_of(given, chunk), ledger)
        others = {name: _boxes(several, name, ledger) for name in AUDITED if name != intermediate}
        for index in range(len(several)):
            example = slice(index, index + 1)
            one, valid = several[example], None
            supplied = boxes_of(boxes_of(claims, chunk), example)
            audit = partial(check_boxes, one, ledger=ledger, supplied=supplied, eps=eps)
            if boxes is not None:
                valid = audit(boxes_of(boxes, example), intermediate)
            elif given is not None and (own := others["crown"]) is not None:
                # The supplied boxes made a later one cross. Among sound ones, the audit names them.
                audit(boxes_of(own, example), "crown")
            for name, own in others.items():
                if own is not None:
                    check_boxes(one, boxes_of(own, example), name, ledger, f"{name} ")
            if valid is not None:
                alphas = {name: _of_example(rule, one.first) for name, rule in rules.items()}
                alphas["random"] = _random_alpha(one, generator)
                relaxation = exact.Relaxation(case.network, one.exact_regions(0), valid)
                shared = from_boxes(case.graph, [dict(relaxation.boxes)], one.like)
                solved = DualityCheck(one, shared, relaxation, ledger).run(alphas, recovery)
                if ledger.is_clear(one.first):
                    ledger.proved[one.first] = proved_bounds(one, intermediate, solved)
            advance(1)
    uses = rule_uses({"intermediate": intermediate, **policies}, problem.layers)
    return replace(ledger.report(), rules=uses)


def _boxes(
    case: Case, intermediate: Alpha | Boxes, ledger: Ledger
) -> dict[str, fastdual.Interval] | None:
    try:
        return find_boxes(case, intermediate)
    except (fastdual.CrossedBoundsError, exact.SolverError) as error:
        layer, size = getattr(error, "layer", case.graph.output), getattr(error, "excess", math.inf)
        cause = str(error).partition(";")[0]  # its remedy is to run this check
        ledger.fail(Finding("boxes", layer, size, case.first, f"no valid boxes: {cause}"))
        return None


def _of_example(rule: Policy | Optimizer, example: int) -> Alpha | Optimizer:
    return rule if isinstance(rule, Optimizer) else rule[example : example + 1].rule


def _coarse_precision(intermediate: Alpha | Boxes) -> float | None:
    """The ε of supplied boxes, if it is larger than that of float64, in which the check runs."""
    boxes = intermediate.values() if isinstance(intermediate, Mapping) else ()
    eps = max((precision_of(end).eps for box in boxes for end in box), default=0.0)
    return eps if eps > torch.finfo(torch.float64).eps else None


def _random_alpha(case: Case, generator: torch.Generator) -> dict[str, Tensor]:
    """Another α for each objective and each neuron."""
    return {
        name: torch.rand(*case.c.shape[:2], *shape, generator=generator, device="cpu").to(case.like)
        for name, shape in case.alpha_shapes.items()
    }
