"""`check`: all five checks, over a batch of regions."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import get_args

import torch
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge import to_network
from crosscheck.case import Case
from crosscheck.check_boxes import check_boxes, find_boxes
from crosscheck.check_duality import DualityCheck, Recovery
from crosscheck.check_import import check_import
from crosscheck.ledger import Ledger
from crosscheck.report import Finding, Report
from fastdual.backward import boxes_of
from fastdual.budget import slices
from fastdual.policies import Alpha, Policy
from fastdual.problem import Boxes, Model, Overrides, Problem, graph_of
from fastdual.regions import Regions, as_regions

LP_TOLERANCE = 1e-7
CONIC_TOLERANCE = 1e-6
# Boxes are found for several examples at once, since batching is part of what is checked.
EXAMPLES_AT_ONCE = 8


@torch.no_grad()
def check(
    model: Model,
    region: Regions,
    C: Tensor | None = None,
    intermediate: Alpha | Boxes = "wong-kolter",
    *,
    policies: Mapping[str, Alpha] | None = None,
    recovery: Recovery = "A",
    layers: Overrides | None = None,
    seed: int = 0,
) -> Report:
    """Cross-check the dual's lower bounds on C·model(z) against the LP, in float64.

    intermediate: the boxes of both sides: a policy, "interval", "lp", or boxes by layer name.
    policies: your own α policies by name, checked beside the built-in ones and a random α.
    recovery: how α and β are read from the LP's multipliers: Rule "A", Rule "B" or "paper".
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
    policies: Mapping[str, Alpha],
    recovery: Recovery,
    layers: Overrides | None = None,
    seed: int = 0,
    examples: Sequence[int] | None = None,
    advance: Callable[[int], None] = lambda count: None,
) -> Report:
    """`check`, with the examples' numbers and a progress callback for the command line."""
    if recovery not in get_args(Recovery):
        raise ValueError(f"recovery is {recovery!r}; choose 'A', 'B' or 'paper'")
    for taken in policies.keys() & {*fastdual.POLICIES, "random", "lp"}:
        raise ValueError(f"the policy name {taken!r} is taken; choose another")
    regions = tuple(entry.to(torch.float64) for entry in as_regions(region))
    problem = Problem.of(graph, regions, C, layers)
    rules = {
        name: Policy.of(rule, problem.layers, problem.like)
        for name, rule in {**{name: name for name in fastdual.POLICIES}, **policies}.items()
    }
    given = problem.given_boxes(intermediate) if isinstance(intermediate, Mapping) else None
    conic = any(isinstance(entry, fastdual.Ball) and entry.p == 2 for entry in regions)
    network = to_network(graph)
    c = problem.rows(slice(0, problem.objectives))
    case = Case(graph, network, regions, c, layers, CONIC_TOLERANCE if conic else LP_TOLERANCE)
    ledger = Ledger(examples or range(len(case)), c.shape[1], [*rules, "random", "lp"])
    generator = torch.Generator().manual_seed(seed)
    advance(0)

    for chunk in slices(len(case), EXAMPLES_AT_ONCE):
        several = case[chunk]
        check_import(several, ledger, generator)
        try:
            boxes = find_boxes(several, intermediate if given is None else boxes_of(given, chunk))
        except (fastdual.CrossedBoundsError, exact.SolverError) as error:
            layer, size = getattr(error, "layer", graph.output), getattr(error, "excess", math.inf)
            ledger.fail(Finding("boxes", layer, size, several.first, f"no valid boxes: {error}"))
            advance(len(several))
            continue
        for index in range(len(several)):
            one, own = several[index : index + 1], boxes_of(boxes, slice(index, index + 1))
            claims = check_boxes(one, own, given or (), ledger)
            if claims is not None:
                alphas = {k: rule[one.first : one.first + 1].rule for k, rule in rules.items()}
                alphas["random"] = _random_alpha(one, generator)
                relaxation = exact.Relaxation(network, one.exact_regions(0), claims)
                DualityCheck(one, own, relaxation, ledger).run(alphas, recovery)
            advance(1)
    return ledger.report()


def _random_alpha(case: Case, generator: torch.Generator) -> dict[str, Tensor]:
    """Another α for each objective and each neuron."""
    shapes = {
        name: (*case.c.shape[:2], *case.graph.nodes[name].shape) for name in case.network.relus
    }
    return {
        name: torch.rand(shape, generator=generator, device="cpu").to(case.like)
        for name, shape in shapes.items()
    }
