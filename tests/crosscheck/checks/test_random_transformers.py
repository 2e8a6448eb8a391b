"""The dual against the LP and against attacks on seeded Transformer blocks.

There are 4 of each kind, or 54 under `make sweep`.
"""

import os

import numpy as np
import pytest
import torch

import crosscheck
import exact
from crosscheck.bridge.case import Case
from crosscheck.bridge.case_boxes import boxes_for, relaxation_of
from crosscheck.bridge.network import from_boxes
from crosscheck.checks.duality import dual_parameters
from tests.blocks import KINDS, Block
from tests.crosscheck.checks.test_random_networks import C, assert_tight

BLOCKS = 3 * int(os.environ["DUALCHECK_SEEDS"]) if "DUALCHECK_SEEDS" in os.environ else 4
SAMPLES, STARTS, STEPS = 1000, 8, 25


def attack(model, regions, c):
    """The least c·model(x) found by sampling, and by PGD from the best samples."""
    generator = torch.Generator().manual_seed(0)

    def values(steps):
        return model(*(r.x + r.eps * t for r, t in zip(regions, steps, strict=True))) @ c.double()

    steps = [2 * torch.rand(SAMPLES, *r.x.shape[1:], generator=generator) - 1 for r in regions]
    least, best = values(steps).topk(STARTS, largest=False)
    steps = [t[best] for t in steps]
    for size in np.geomspace(1, 0.02, STEPS):
        reached = values([t.requires_grad_() for t in steps])
        pairs = zip(steps, torch.autograd.grad(reached.sum(), steps), strict=True)
        steps = [(t.detach() - size * slope.sign()).clamp(-1, 1) for t, slope in pairs]
        least = least.minimum(reached.detach())
    return least.min().item()


def multipliers_that_matter(graph, regions, intermediate):
    """Those of β and γ without which the recovered parameters fall short of the LP."""
    case = Case.of(graph, regions, C)
    relaxation = relaxation_of(case, boxes_for(case, slice(0, 1), intermediate), 0)
    solutions = list(map(exact.ReducedLP(relaxation).minimise, C.numpy()))
    recovered = dual_parameters(case, [exact.recover(relaxation, one) for one in solutions])
    boxes = from_boxes(graph, [relaxation.boxes], case.like)
    for name in ("beta", "gamma"):
        without = {**recovered, name: {k: 0 * t for k, t in recovered[name].items()}}
        lower = case.bound(intermediate=boxes, upper=False, **without).lower[0].numpy()
        if (lower < [one.value - 1e-4 for one in solutions]).any():
            yield name


@pytest.mark.parametrize("kind", KINDS)
def test_no_attack_is_below_the_bound_and_recovered_parameters_reach_the_lp(kind):
    worst, loose, near, mattered = 0.0, 0, 0, []
    for seed in range(BLOCKS):
        block, intermediate = Block.random(kind, seed), ("wong-kolter", "crown")[seed // 2 % 2]
        graph, regions = block.graph(), block.regions()
        report = crosscheck.check(graph, regions, C, intermediate)
        assert report.ok, f"{block}\n{report}"
        assert_tight(report, tolerance=1e-6)
        lp, attacked = report.lp[0], np.array([attack(graph.original, regions, c) for c in C])
        for name, bound in {"LP": report.lp, **report.dual}.items():
            assert (bound[0] <= attacked + 1e-9).all(), (block, name)
        worst = max(worst, (np.abs(report.dual["lp"][0] - lp) / (1 + np.abs(lp))).max())
        loose += any(report.dual["crown"][0] < lp - 1e-4)
        near += any(attacked < lp + 0.1)
        mattered += multipliers_that_matter(graph, regions, intermediate)
    counts = {name: mattered.count(name) for name in ("beta", "gamma")}
    print(f"{BLOCKS} {kind} blocks: worst gap {worst:.1e}, {loose=}, {near=}, {counts}")
    assert loose >= BLOCKS / 2, "too few have a gap for equality to mean much"
    assert near >= BLOCKS // 5, "too few attacks come near the bound to test it"
    assert counts["beta"] >= BLOCKS / 4
    assert counts["gamma"] >= BLOCKS / 4 or kind == "fourier"
