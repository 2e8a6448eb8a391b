"""Lines of any slope, from a Rule or the optimiser: the LP gets them as rows, and audits them."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import crosscheck
import fastdual
from fastdual.layers import LAYERS
from tests.crosscheck.checks.test_check_layers import (
    GELU,
    SlidingSoftplus,
    around,
    ball,
    entrywise,
    mixture,
    norm,
)
from tests.crosscheck.checks.test_planted_bugs import blamed
from tests.crosscheck.checks.test_random_networks import C, assert_tight
from tests.crosscheck.studies.test_every_layer import assert_parts_add_up
from tests.networks import interval, linear


def wild(site):
    """Slopes far from any tangent's, which differ by objective."""
    noise = 0 if site.dual is None else site.dual.sin()
    return site.chord + 2 * site.centre.cos() + noise, site.chord - site.lower.sin() * noise


def tilted_tanh(slope, offset=0.0):
    """tanh(x) − slope·x + offset, for x in [−2, −0.1], where tanh is convex."""
    layers = linear([[1], [1e-4]]), nn.Tanh(), linear([[1, -1e4 * slope]], [offset])
    return nn.Sequential(*layers), interval(-2, -0.1)


def least_of_tilted_tanh(slope):
    z = -math.acosh(slope**-0.5)
    return math.tanh(z) - slope * z


def test_a_tangent_that_the_listed_planes_lack_raises_the_lp_and_is_proved():
    least = least_of_tilted_tanh(0.7)
    model, region = tilted_tanh(0.7, offset=1e-4 - least)
    rule = fastdual.Rule(lambda site: (torch.tensor([0.7, 1.0]), None))
    listed = crosscheck.check(model, region)
    report = crosscheck.check(model, region, policies={"mine": rule})
    assert_tight(report)
    assert listed.lp.item() < -1e-3
    assert report.lp.item() == pytest.approx(1e-4, abs=1e-6)
    assert report.dual["mine"].item() == pytest.approx(1e-4, abs=1e-6)
    assert report.certified.all()
    (trial,) = crosscheck.study(model, region, policies=["crown", rule]).trials
    assert trial.lp == pytest.approx(report.lp)
    assert trial.lp_certified.all()


@pytest.mark.parametrize("middle", [mixture, lambda z: GELU(norm(z))], ids=["mixture", "norm"])
def test_every_rule_stays_below_the_lp_and_its_parts_add_up(middle):
    graph, region = around(middle), ball(0.4)
    policies = {"wild": fastdual.Rule(wild), "optimised": fastdual.Optimizer(steps=15)}
    report = crosscheck.check(graph, region, C, policies=policies)
    assert_tight(report)
    (trial,) = crosscheck.study(graph, region, C, policies=list(policies.values())).trials
    assert_parts_add_up(trial)
    assert trial.lp == pytest.approx(report.lp)
    assert trial.policies["wild"].gap.min() > 0.1


def test_a_rule_on_a_users_layer_with_one_alpha():
    fastdual.register("own_softplus")(SlidingSoftplus)
    try:
        graph = around(entrywise("own_softplus"))
        assert_tight(crosscheck.check(graph, ball(), C, policies={"wild": fastdual.Rule(wild)}))
    finally:
        fastdual.layers.unregister("own_softplus")


class HighOffsets(LAYERS["tanh"]):
    """Its listed lines are right, and only the free ones are wrong."""

    def offsets_of(self, slope, lower, upper):
        least, most = super().offsets_of(slope, lower, upper)
        return least + 1e-5 * (upper - lower > 1), most


def test_a_false_free_line_is_caught_though_the_dual_and_the_lp_agree():
    arguments, layers = tilted_tanh(0.7, offset=5), {"tanh": HighOffsets}
    assert crosscheck.check(*arguments, layers=layers).ok
    policies = {"mine": fastdual.Rule(lambda site: 0.7)}
    report = crosscheck.check(*arguments, layers=layers, policies=policies)
    assert blamed(report, "boxes") == {"1"}
    assert "free lines" in report.failures[0].message
    assert report.status("weak duality") == "passed"


def test_a_study_audits_free_lines_too(monkeypatch):
    offsets_of = LAYERS["tanh"].offsets_of
    monkeypatch.setattr(
        LAYERS["tanh"], "offsets_of", lambda *given: [end + 1e-5 for end in offsets_of(*given)]
    )
    with pytest.warns(RuntimeWarning, match="false claim.*layer '1'"):
        study = crosscheck.study(*tilted_tanh(0.7, 5), policies=[fastdual.Rule(lambda site: 0.7)])
    assert not study.trials[0].lp_certified.any()


@pytest.mark.parametrize(("excess", "status"), [(-1e-6, "passed"), (1e-5, "failed")])
def test_a_box_is_proved_up_to_the_convex_hull(excess, status):
    box = {"2": (least_of_tilted_tanh(0.7) + excess, None)}
    report = crosscheck.check(*tilted_tanh(0.7), intermediate=box)
    assert report.status("boxes") == status


def test_a_false_free_line_proves_no_box():
    box = {"2": (least_of_tilted_tanh(0.7) + 5e-6, None)}
    report = crosscheck.check(*tilted_tanh(0.7), intermediate=box, layers={"tanh": HighOffsets})
    assert report.status("boxes") != "passed"


def test_optimised_boxes_of_a_curved_network_are_proved():
    torch.manual_seed(0)
    layers = nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3), nn.GELU(), nn.Linear(3, 1)
    model, region = nn.Sequential(*layers), fastdual.Ball(torch.rand(1, 2), 2.0)
    report = crosscheck.check(model, region, None, "optimized", policies={"best": "optimized"})
    assert_tight(report)
    assert np.all(report.lp > crosscheck.check(model, region).lp + 1e-4)
