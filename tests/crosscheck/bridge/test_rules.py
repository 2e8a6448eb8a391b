"""A user's α rule in `check`, `study` and `dualcheck alpha`: where it is called, and how."""

import copy
import html
import json

import numpy as np
import pytest
import torch
from torch import nn

import crosscheck
import fastdual
from crosscheck.common.report import RuleUse
from tests.crosscheck.cli.test_cli import DIGITS, NETWORK, one_op, run
from tests.networks import mlp


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(2, 1)

    def forward(self, lower, upper):
        return self.mix(torch.stack([lower, upper], -1)).squeeze(-1).sigmoid()


LEARNED = Learned()


@pytest.fixture
def region():
    torch.manual_seed(0)
    return fastdual.Ball(torch.rand(1, 2), 1.0)


@pytest.mark.parametrize(
    ("first", "second", "called", "not_called", "label", "note"),
    [
        (nn.Tanh, nn.Tanh, [], ["1", "3"], "mine (not called)", "its numbers are CROWN's"),
        (nn.Identity, nn.Identity, [], [], "mine (not called)", "no layer has an α"),
        (nn.ReLU, nn.Tanh, ["1"], ["3"], "mine (with crown)", "CROWN chose α on layer(s) '3'"),
        (nn.ReLU, nn.ReLU, ["1", "3"], [], "mine", None),
    ],
)
def test_the_report_says_where_a_rule_was_called(
    first, second, called, not_called, label, note, region, tmp_path
):
    model = nn.Sequential(nn.Linear(2, 3), first(), nn.Linear(3, 4), second(), nn.Linear(4, 1))
    widths = set()

    def rule(lower, upper):
        widths.add(lower.shape[1])
        return torch.full_like(lower, 0.3)

    report = crosscheck.check(model, region, policies={"mine": rule, "number": 0.3})
    assert widths == {{"1": 3, "3": 4}[layer] for layer in called}
    uses = json.loads(report.to_json())["rules"]
    assert uses == {"mine": {"called_on": called, "not_called_on": not_called}}
    crosscheck.write_html(tmp_path / "page.html", report, model, region)
    page = html.unescape((tmp_path / "page.html").read_text())
    assert f"<th>{label}</th>" in page
    assert f"  {label}  " in str(report)
    for shown in (str(report), page):
        assert note in shown if note else "The rule" not in shown


def test_a_rule_for_the_boxes_is_accounted_for_too(region):
    report = crosscheck.check(nn.Sequential(nn.Linear(2, 1), nn.Tanh()), region, None, Learned())
    assert "The rule 'intermediate' was NOT called" in str(report)


def test_a_study_never_shows_another_policy_under_a_rules_name(region):
    study = crosscheck.study(nn.Sequential(mlp(2, 3, 1), nn.Tanh()), region, policies=[Learned()])
    assert "Learned (with crown)" in str(study)
    study = crosscheck.study(nn.Linear(2, 1), region, policies=[Learned()])
    assert "The rule 'Learned' was NOT called" in str(study)
    assert json.loads(study.to_json())["rules"]["Learned"]["called_on"] == []


def test_the_command_says_that_a_rule_was_not_called(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.eye(2, dtype=np.float32), y=[0, 1])
    (tmp_path / "rule.py").write_text("def mine(lower, upper):\n    return 0.5\n")
    options = "--data", tmp_path / "data.npz", "--eps", 0.1, "--policy", f"{tmp_path}/rule.py:mine"
    result = run("alpha", one_op(tmp_path, "Neg", [2]), *options)
    assert "The rule 'mine' was NOT called" in result.stdout


@pytest.mark.parametrize("wrapped", [lambda rule: rule, lambda rule: lambda l, u: rule(l, u)])
def test_a_rule_with_float32_weights_gives_what_it_does_in_bound(wrapped, region, tmp_path):
    model, module = mlp(2, 6, 6, 2), Learned()
    rule, before = wrapped(module), copy.deepcopy(module.state_dict())
    expected = fastdual.bound(model, region, alpha=rule).lower.detach()
    policies = {"mine": rule, "started": fastdual.Optimizer(steps=0, start=rule)}
    report = crosscheck.check(model, region, None, rule, policies=policies)
    assert report.ok
    np.testing.assert_allclose(report.dual["mine"], expected, atol=1e-5)
    assert abs(report.dual["mine"] - report.dual["crown"]).max() > 1e-3
    crosscheck.write_html(tmp_path / "page.html", report, model, region, None, rule)
    study = crosscheck.study(model, region, policies=[rule], intermediate=rule)
    (outcome,) = study.trials[0].policies.values()
    np.testing.assert_allclose(outcome.lower, expected, atol=1e-5)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_the_command_takes_a_float32_module():
    policies = "--policy", "crown", "--policy", f"{__name__}:LEARNED"
    result = run("alpha", NETWORK, "--data", DIGITS, "--eps", 0.01, "--select", 0, *policies)
    assert result.exit_code == 0, result.output
    assert "LEARNED" in result.stdout


def test_a_rules_own_error_reaches_the_caller(region):
    def broken(lower, upper):
        raise RuntimeError("my own mistake")

    with pytest.raises(RuntimeError, match="my own mistake"):
        crosscheck.check(mlp(2, 3, 1), region, policies={"mine": broken})


class LearnedSlopes(Learned):
    def forward(self, site):
        return super().forward(site.centre, site.chord), None


SLOPES = fastdual.Rule(LearnedSlopes())


@pytest.mark.parametrize(
    ("policy", "name", "called"),
    [(SLOPES, "LearnedSlopes", ("1", "3")), ({"1": "one", "3": SLOPES}, "mixed", ("3",))],
)
def test_a_float32_rule_of_a_site_gives_what_it_does_in_bound(policy, name, called, region):
    model = nn.Sequential(*mlp(2, 4, 4), nn.Tanh(), nn.Linear(4, 2))
    boxes = SLOPES if policy is SLOPES else "crown"
    expected = fastdual.bound(model, region, alpha=policy, intermediate=boxes).lower.detach()
    report = crosscheck.check(model, region, None, boxes, policies={name: policy})
    assert report.ok
    study = crosscheck.study(model, region, policies=[policy], intermediate=boxes)
    for lower in report.dual[name], study.trials[0].policies[name].lower:
        np.testing.assert_allclose(lower, expected, atol=1e-5)
    assert report.rules[name] == study.rules[name] == RuleUse(called, ())


def test_the_command_takes_rules_by_layer_and_names_a_broken_one(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.eye(2, dtype=np.float32), y=[0, 1])
    network = one_op(tmp_path, "Tanh", [2])
    (tmp_path / "rules.py").write_text(
        f"from fastdual import Rule\nfrom {__name__} import SLOPES\n"
        f"mixed = {{{fastdual.load_onnx(network).output!r}: SLOPES}}\n"
        "broken = Rule(lambda site: 'steep')\n"
    )
    options = network, "--data", tmp_path / "data.npz", "--eps", 0.5, "--policy", "crown", "--json"
    result = run("alpha", *options, "--policy", f"{tmp_path}/rules.py:mixed")
    crown, mixed = json.loads(result.stdout)["trials"][0]["policies"].values()
    assert mixed["lower"] != crown["lower"]
    result = run("alpha", *options, "--policy", f"{tmp_path}/rules.py:broken")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "the policy 'broken': it failed" in result.stderr
