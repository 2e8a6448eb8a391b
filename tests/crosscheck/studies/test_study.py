"""`study`: its gaps, where they come from, and what it does when a side goes wrong."""

import json
import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import crosscheck
import exact
import fastdual
from crosscheck.studies.result import Curve
from crosscheck.studies.tally import PolicyTally
from fastdual.graph.node import BUILT_IN_TYPES
from fastdual.layers.relu import Relu
from tests.networks import interval, linear, random_network, random_region

FIXED = list(fastdual.POLICIES)


def dense(batch=2):
    model, shape = random_network("dense", 2, seed=1)
    return model, random_region(shape, 1, batch, ["inf"])


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("convolutional", "inf"), ("dense", "clipped l1"), ("dense", "l2"), ("residual", "clipped")],
)
def test_the_shares_add_up_to_the_gap(family, kind):
    model, shape = random_network(family, 2, seed=1)
    policies = [*FIXED, fastdual.Optimizer(steps=3)]
    result = crosscheck.study(model, random_region(shape, 1, 2, [kind]), policies=policies)
    (trial,) = result.trials
    assert trial.policies["one"].statistics["mean"] > 1e-3
    for outcome in trial.policies.values():
        assert sum(outcome.by_layer.values()) == pytest.approx(outcome.gap.mean(), abs=1e-6)
        for layer, parts in outcome.by_neuron.items():
            assert parts.min() >= 0
            assert parts.sum() == pytest.approx(outcome.by_layer[layer])


def test_the_shares_add_up_over_boxes_that_need_beta():
    layers = linear([[1], [1]]), nn.ReLU(), linear([[1, -1]], [1]), nn.ReLU(), linear([[1]])
    policies = ["crown", fastdual.Optimizer(steps=5)]
    result = crosscheck.study(
        nn.Sequential(*layers), interval(-1, 1), policies=policies, intermediate={"2": (0.9, 1.1)}
    )
    assert result.trials[0].lp.item() == pytest.approx(0.9)
    for outcome in result.trials[0].policies.values():
        assert sum(outcome.by_layer.values()) == pytest.approx(outcome.gap.item(), abs=1e-9)


def test_the_gap_is_laid_at_the_neuron_with_the_wrong_alpha():
    # r(x + 2) − 2 + 4·r(−x) on [−1, 1] is least at the kink x = 0, which α = 1/4 proves.
    model = nn.Sequential(linear([[1], [-1]], [2, 0]), nn.ReLU(), linear([[1, 4]], [-2]))
    (trial,) = crosscheck.study(model, interval(-1, 1), policies=["zero", 0.25]).trials
    assert trial.policies["zero"].by_layer == pytest.approx({"input": 1, "1": 0})
    assert trial.policies["0.25"].gap.item() == pytest.approx(0)
    assert trial.optimal_alpha["1"].tolist() == [0, 0, 0, 1, *[0] * 8]

    # With 0.5·r(−x) it is least at x = −1, where α = 0 leaves the neuron's line 1 too low.
    model[2] = linear([[1, 0.5]], [-2])
    (trial,) = crosscheck.study(model, interval(-1, 1), policies=["zero"]).trials
    assert trial.policies["zero"].worst_neurons(5) == [("1", 1, pytest.approx(0.5))]
    assert trial.optimal_alpha["1"].tolist() == [*[0] * 11, 1]


def test_alpha_is_not_counted_where_the_chord_is_used():
    model = nn.Sequential(linear([[1]]), nn.ReLU(), linear([[-1]]))
    (trial,) = crosscheck.study(model, interval(-1, 1), policies=["crown"]).trials
    assert trial.optimal_alpha["1"].sum() == 0


def test_each_eps_agrees_with_bound_and_check_across_chunks():
    model, region = dense(batch=9)
    alpha = fastdual.bound(model, region, alpha="wong-kolter").alpha
    result = crosscheck.study(model, region, eps=[0.3, 0], policies=["crown", alpha])
    assert [trial.eps for trial in result.trials] == [0.3, 0]
    wide, point = result.trials
    resized = replace(region, eps=0.3)
    for name, rule in ("crown", "crown"), ("supplied", alpha):
        lower = fastdual.bound(model, resized, alpha=rule, intermediate="wong-kolter").lower
        assert wide.policies[name].lower == pytest.approx(lower.detach().numpy())
    assert wide.lp[7:] == pytest.approx(crosscheck.check(model, resized[7:]).lp)
    assert point.lp == pytest.approx(model(region.x).detach().numpy())


def test_own_rules_join_the_defaults_and_the_optimiser_converges():
    model, region = dense()
    result = crosscheck.study(model, region, policies={"half": lambda l, u: 0.5 + 0 * l})
    assert result.policies == [*FIXED, "optimized", "half"]
    outcomes = result.trials[0].policies
    curve = outcomes["optimized"].convergence
    assert outcomes["half"].convergence is None
    assert curve.below[-1] == pytest.approx(outcomes["optimized"].gap.mean(), abs=1e-7)
    assert curve.below[-1] < outcomes["crown"].gap.mean()
    assert curve.above.min() > -1e-7

    document = strict(result.to_json())
    assert (document["format"], document["version"]) == ("dualcheck-study", 1)
    half = document["trials"][0]["policies"]["half"]
    assert half["gap"]["max"] == outcomes["half"].gap.max()
    assert f"{half['gap']['median']:.3g}" in str(result)


def test_a_run_that_stopped_early_keeps_its_last_value():
    tally = PolicyTally({}, {}, shape=(2, 1))
    for example in range(2):
        tally.add((example, 0), 0.0, {})
    tally.add_curve(Curve(np.array([0, 5]), np.array([4, 2]), np.array([2, 0])))
    tally.add_curve(Curve(np.array([0, 3, 9]), np.array([8, 6, 0]), np.array([4, 2, 2])))
    curve = tally.outcome().convergence
    assert np.array([curve.steps, curve.below, curve.above]).tolist() == [
        [0, 3, 5, 9],
        [6, 5, 4, 1],
        [3, 2, 1, 1],
    ]


def test_a_solver_failure_is_counted_and_certifies_nothing(monkeypatch):
    minimise = exact.ReducedLP.minimise

    def fails_on_the_first_output(self, c):
        if c[0]:
            raise exact.SolverError("timed out")
        return minimise(self, c)

    monkeypatch.setattr(exact.ReducedLP, "minimise", fails_on_the_first_output)
    model, region = dense()
    model[-1].bias.data += 100
    with pytest.warns(RuntimeWarning, match="FAILED on 2 of 6"):
        result = crosscheck.study(model, region, policies=["one"])
    (trial,) = result.trials
    one = trial.policies["one"]
    assert one.certified.all()
    assert not trial.lp_certified.any()
    assert sum(one.by_layer.values()) == pytest.approx(one.gap[:, 1:].mean())
    assert one.statistics["mean"] == pytest.approx(one.gap[:, 1:].mean())
    assert strict(result.to_json())["trials"][0]["lp"]["lower"][0][0] is None


def test_a_bound_above_the_lp_is_flagged_and_certifies_nothing(monkeypatch):
    class ChordThroughTheOrigin(Relu):
        def lines(self, lower, upper, alpha):
            return replace(super().lines(lower, upper, alpha), upper_offset=0 * lower)

    monkeypatch.setitem(BUILT_IN_TYPES, "relu", ChordThroughTheOrigin)
    model = nn.Sequential(linear([[1]]), nn.ReLU(), linear([[-1]], [0.75]))
    with pytest.warns(RuntimeWarning, match="UNSOUND: crown .* by up to 0.5"):
        result = crosscheck.study(model, interval(-1, 1), policies=["crown"])
    assert result.unsound == strict(result.to_json())["unsound"] == ["crown"]
    assert result.trials[0].policies["crown"].lower > 0
    assert not result.trials[0].policies["crown"].certified.any()
    assert "crown (UNSOUND)" in str(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": []}, "one or more radii"),
        ({"eps": [0.1, -1]}, "eps is negative"),
        ({"eps": -1}, "eps is negative"),
        ({"eps": [0.1], "region": interval(0, 1)}, "give a Ball"),
        ({"eps": [0.1], "intermediate": {"0": (-1, 1)}}, "one region only"),
        ({"policies": {"crown": 0.5}}, "'crown' is taken"),
        ({"policies": "crown"}, "give a list"),
        ({"policies": []}, "no policy"),
        ({"policies": [lambda l, u: 2 + u]}, "the policy '<lambda>'.*outside"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    model = nn.Sequential(linear([[1]]), nn.ReLU())
    with pytest.raises(ValueError, match=message):
        crosscheck.study(model, **{"region": fastdual.Ball(torch.zeros(1, 1), 1.0), **options})


def test_the_example_is_short_and_runs(capsys):
    path = Path(__file__).parents[3] / "examples/new_alpha_rule.py"
    assert len(path.read_text(encoding="utf-8").splitlines()) < 20
    runpy.run_path(str(path))
    assert "soft-crown" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("layers", "ends"),
    [
        # The output is −5e-18, but 1 − 1e-17 is rounded to 1, which leaves +5e-18.
        ([linear([[1]], [bias]) for bias in (1.0, -1e-17, -1.0, 5e-18)], (0, 0)),
        # The box of 1 − x ends at 1, which is lost beside 1e17. The minimum is −0.5, at x = 0.
        ([linear([[-1]], [1.0]), nn.ReLU(), linear([[-1]], [0.5])], (0, 1e17)),
    ],
)
def test_rounding_certifies_nothing(layers, ends):
    trial = crosscheck.study(nn.Sequential(*layers), interval(*ends)).trials[0]
    assert not trial.lp_certified.any()
    assert not any(outcome.certified.any() for outcome in trial.policies.values())


def test_the_learned_rule_gains_on_what_it_learns_and_is_reported_on_another_network():
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/learn_alpha_rule.py"))
    torch.manual_seed(0)
    seen, unseen = (example["classifier_task"]("tanh", (4, 4), count) for count in (4, 1))
    first, later = (fastdual.Rule(example["learn"]([seen], steps)) for steps in (1, 15))
    assert seen.bound(later).lower.mean() > seen.bound(first).lower.mean()
    *_, line = example["report"]([unseen], later)
    assert re.fullmatch(r"tanh 4-4 +[\d.]+ +-?\d+% +\d+% +[\d.]+× +(99|100)% +\d+×", line)
