"""The dual against the LP on seeded networks: 18 of them, or 324 under `make sweep`."""

import os

import numpy as np
import pytest
import torch

import crosscheck
import fastdual
from tests.networks import FAMILIES, random_network, random_region
from tests.sweep import some

SEEDS_PER_CASE = int(os.environ.get("DUALCHECK_SEEDS", "2"))
C = torch.tensor([[1.0, -1.0, 0.0], [-0.5, 0.0, 1.0]])


def assert_tight(report, tolerance=1e-7):
    assert report.ok, str(report)
    assert not report.assumptions
    allowed = tolerance * (1 + np.abs(report.lp))
    for name, values in report.dual.items():
        assert (values <= report.lp + allowed).all(), name
    assert (np.abs(report.dual["lp"] - report.lp) <= allowed).all()
    assert (report.lp <= report.replayed + allowed).all()


@pytest.mark.parametrize("depth", some(range(1, 7), 3))
@pytest.mark.parametrize("family", FAMILIES)
def test_every_policy_is_below_the_lp_and_recovered_parameters_reach_it(family, depth):
    loose = 0
    for index in range(SEEDS_PER_CASE):
        seed = 1000 * depth + index
        model, shape = random_network(family, depth, seed)
        region = random_region(shape, seed)
        fixed = ("wong-kolter", "crown", "interval")[index % 3]
        # All of these boxes are implied, so Rule B has to reach the LP with α alone.
        first, second = ("A", "B") if index % 2 else ("B", "A")
        assert_tight(crosscheck.check(model, region, C, "lp", recovery=first))
        report = crosscheck.check(model, region, C, fixed, recovery=second)
        assert_tight(report)
        loose += (report.dual["wong-kolter"] < report.lp - 1e-4).any()
    assert loose >= max(1, SEEDS_PER_CASE // 3), "too few have a gap for equality to mean much"


@pytest.mark.parametrize("kind", ["l2", "clipped l2"])
@pytest.mark.parametrize("family", FAMILIES)
def test_l2_balls_match_the_conic_problem(family, kind):
    for seed in some(range(4), 2):
        model, shape = random_network(family, 1 + seed, seed)
        region = random_region(shape, seed, batch=2, kinds=[kind])
        assert_tight(crosscheck.check(model, region, C), tolerance=1e-6)


@pytest.mark.parametrize("policy", fastdual.POLICIES)
def test_the_box_of_every_layer_is_proved(policy):
    model, shape = random_network("residual", 3, seed=1)
    region = random_region(shape, 0, batch=2)
    boxes = fastdual.bound(model, region, alpha=policy, all_boxes=True).intermediate
    assert set(boxes) == set(fastdual.trace(model, region.x).nodes)
    assert_tight(crosscheck.check(model, region, C, boxes))
