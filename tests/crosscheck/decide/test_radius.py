"""Certified radii, against a network whose radii are known and through the command."""

import json
import math

import numpy as np
import pytest
import torch

import fastdual
from crosscheck.decide import radius
from crosscheck.decide.classifier import Decision, decide
from crosscheck.decide.radius import Radius, find_radii
from tests.crosscheck.cli.test_cli import DIGITS, NETWORK, X, Y, assert_refused, run, saved

LEADS = [1e-7, 0.003, 0.7, 37.0]


def radii_of_identity(leads, p=math.inf, tolerance=1e-5, max_eps=100):
    """The outputs are the inputs, and the label's leads the other by `leads`."""
    layer = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.eye_(layer.weight)
    graph = fastdual.trace(torch.nn.Sequential(layer), torch.zeros(1, 2))
    ball = fastdual.Ball(torch.tensor([[lead, 0] for lead in leads], dtype=torch.float64), 0, p)
    return find_radii(graph, ball, torch.tensor([0] * len(leads)), "crown", tolerance, max_eps)


@pytest.mark.parametrize(("p", "dual_norm"), [(math.inf, 2), (2, math.sqrt(2)), (1, 1)])
def test_radii_lie_just_below_the_true_ones(p, dual_norm):
    for lead, found in zip(LEADS, radii_of_identity(LEADS, p), strict=True):
        assert 0 < lead / dual_norm - found.eps <= 1e-5


def test_a_tolerance_below_the_spacing_of_floats_ends():
    assert radii_of_identity([0.7], tolerance=1e-300)[0].eps == pytest.approx(0.35, abs=1e-14)


@pytest.mark.parametrize("cap", [1e-6, 0.3])
def test_the_cap_and_misclassified_examples_are_marked(cap):
    assert radii_of_identity([-1, 5], max_eps=cap) == [
        Radius(0, misclassified=True, capped=False, undecided=False),
        Radius(cap, misclassified=False, capped=True, undecided=False),
    ]


def test_a_failed_solver_certifies_nothing(monkeypatch):
    def failing_from_a_tenth(graph, ball, labels, method, time_limit):
        return [Decision("certified" if ball.eps < 0.1 else "undecided", "lp", 1.0)]

    monkeypatch.setattr(radius, "decide", failing_from_a_tenth)
    (found,) = radii_of_identity([5])
    assert found.undecided
    assert 0.1 - 1e-5 <= found.eps < 0.1


def test_the_command_reports_radii_that_are_certified_and_tight(tmp_path):
    data = saved(tmp_path, y=np.array([0, *Y[1:]]))
    result = json.loads(run("radius", NETWORK, "--data", data, "--clip", 0, 1, "--json").stdout)
    assert (result["format"], result["version"]) == ("dualcheck-radius", 1)
    assert (result["radii"][0], result["misclassified_examples"]) == (0, [0])
    assert result["mean"] == pytest.approx(np.mean(result["radii"]))
    graph, x = fastdual.load_onnx(NETWORK), torch.tensor(X[1:] / 255).float().double()
    for more, verdict in [(0, "certified"), (1e-5, "not certified")]:
        ball = fastdual.Ball(x, x.new_tensor(result["radii"][1:]) + more, clip=(0, 1))
        assert {d.verdict for d in decide(graph, ball, torch.tensor(Y[1:]), "crown")} == {verdict}


def test_the_table_rounds_down_and_shows_the_cap_and_the_mean():
    result = run("radius", NETWORK, "--data", DIGITS, "--select", 3, "--max-eps", 0.001234569)
    assert [line.split() for line in result.stdout.splitlines()[3:]] == [
        ["3", "0.00123456", "reached", "--max-eps"],
        ["mean", "0.00123456"],
    ]


@pytest.mark.parametrize("option", ["--tolerance", "--max-eps"])
@pytest.mark.parametrize("value", [0, "nan", "inf"])
def test_bad_limits_are_refused(option, value):
    assert_refused(run("radius", NETWORK, "--data", DIGITS, option, value), f"{option} is {value}")


def test_data_on_an_edge_of_clip_that_float32_rounds_outwards(tmp_path):
    options = "--data", saved(tmp_path, np.where(X, 0.8, 0.0)), "--clip", 0, 0.8, "--select", 0
    result = run("radius", NETWORK, *options, "--max-eps", 0.001, "--json")
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["radii"] == [0.001]
