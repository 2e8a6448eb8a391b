"""`check` on another tool's boxes: signs, missing ends, reversed ends and assumptions."""

import html
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import crosscheck
import fastdual
from fastdual.layers import LAYERS, registry
from tests.crosscheck.checks.test_check import twins
from tests.networks import interval, linear, mlp, random_network
from tests.sweep import some

DTYPES = [torch.float32, torch.float64]


def shifted_relu(shift, scale=1.0, inner=False):
    """Layer "2" is scale·r(x) + shift."""
    layers = [linear([[1]]), nn.ReLU(), linear([[scale]], [shift])]
    return nn.Sequential(*layers, *[nn.ReLU(), linear([[1]])] * inner)


def audit(model, lower, upper, dtype=torch.float64, layer="2"):
    ends = [end if end is None else torch.tensor([[end]], dtype=dtype) for end in (lower, upper)]
    return crosscheck.check(model, interval(-1, 1), None, {layer: ends})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize(
    ("shift", "claim", "scale"),
    [
        (-1e-4, 1e-4, 1),
        (-1e-9, 1e-9, 1),
        (-1e-20, 1e-20, 1),
        (-1e-9, 0, 1),
        (-1e-4, 1e-4, 1e15),
        (-1e-25, 1e-25, 1e-15),
        (0, 1e-4, 1),
    ],
)
def test_no_tolerance_covers_a_change_of_sign(shift, claim, scale, inner, dtype):
    for sign in (1, -1):
        ends = sorted([sign * claim, sign * 2 * scale])
        report = audit(shifted_relu(sign * shift, sign * scale, inner), *ends, dtype)
        finding = report.failures[0]
        assert (finding.layer, report.status("boxes")) == ("2", "failed")
        assert finding.size == pytest.approx(claim - shift, rel=1e-6, abs=0)
        assert finding.witness["input"] <= 0
        assert "passed." not in str(report)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_output_that_reaches_zero_is_not_positive_by_any_margin(dtype):
    assert audit(shifted_relu(0), 1e-20, 1, dtype).failures[0].witness
    assert audit(shifted_relu(0), 0, 1, dtype).status("boxes") == "passed"


@pytest.mark.parametrize(("shift", "claim"), [(1e-4, 1.001e-4), (-2e-4, -1.999e-4), (0, 1e-7)])
def test_the_tolerance_still_covers_float32s_rounding(shift, claim):
    report = audit(shifted_relu(shift, inner=True), claim, 2, torch.float32)
    assert report.status("boxes") == "passed"


def test_a_sign_that_the_lp_cannot_prove_is_an_assumption():
    # Layer "2" is truly 0.49999, and the LP allows -1e-5.
    report = audit(twins(0.49999, 1), 1e-5, 1, torch.float32)
    assert [finding.layer for finding in report.assumptions] == ["2"]


def test_a_change_of_sign_behind_a_curve_is_refuted():
    model = nn.Sequential(linear([[1]]), nn.Tanh(), linear([[1]], [math.tanh(1) - 1e-9]))
    assert audit(model, 1e-9, 2, torch.float32).failures[0].witness["input"] == [-1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", some(range(40), 8))
def test_honest_boxes_pass_where_their_true_ends_are_zero(seed, dtype):
    torch.manual_seed(seed)
    model = mlp(6, 6, 6, 6, 2).to(dtype)
    with torch.no_grad():
        model[2].weight.abs_()
        model[2].bias.zero_()
    region = fastdual.Ball(torch.rand(1, 6, dtype=dtype), 1.0, clip=(0, 1))
    for bounds in (
        fastdual.bound(model, region, alpha="zero", all_boxes=True),
        fastdual.interval_bound(model, region),
    ):
        report = crosscheck.check(model, region, None, bounds.intermediate)
        assert report.status("boxes") == "passed", str(report)


class LowChord(LAYERS["relu"]):
    def lines(self, lower, upper, alpha):
        right = super().lines(lower, upper, alpha)
        return replace(right, upper_offset=right.upper_offset - 2e-9)


def test_no_tolerance_covers_a_positive_dual_where_the_network_is_negative(monkeypatch):
    model, region = shifted_relu(1 - 1e-9, -1), interval(-1, 1)
    assert crosscheck.check(model, region).ok
    report = crosscheck.check(model, region, layers={"relu": LowChord})
    assert report.status("weak duality") == "failed"
    monkeypatch.setitem(registry.BUILT_IN_TYPES, "relu", LowChord)
    with pytest.warns(RuntimeWarning, match="UNSOUND"):
        study = crosscheck.study(model, region, policies=["crown"])
    assert not study.trials[0].policies["crown"].certified.any()


@pytest.mark.parametrize("missing", [None, math.inf])
@pytest.mark.parametrize("inner", [False, True])
def test_a_box_with_one_end_claims_only_that(missing, inner):
    model, below = shifted_relu(1, inner=inner), missing and -missing
    for ends in [(0.5, missing), (below, 2), (below, missing)]:
        report = audit(model, *ends)
        assert (report.status("boxes"), report.verdicts) == ("passed", ["certified"])
        assert report.lp.item() == pytest.approx(1)
    # The last also crosses the dual's own other end.
    for ends, size in [((1.5, missing), 0.5), ((below, 1.5), 0.5), ((5, missing), 4)]:
        refuted = next(f for f in audit(model, *ends).failures if f.witness)
        assert (refuted.layer, refuted.size) == ("2", size)
        assert "inf" in refuted.message
        assert "is refuted" in refuted.message


def test_a_one_sided_assumption_tightens_the_lp_and_the_bound():
    model, region = twins(0, -1), interval(-1, 1)
    report = audit(model, None, 0.1)
    assert (report.status("boxes"), report.lp.item()) == ("assumed", pytest.approx(-0.1))
    own = fastdual.bound(model, region)
    bounds = fastdual.bound(model, region, intermediate={"2": (None, 0.1)})
    assert bounds.intermediate["2"] == (own.intermediate["2"].lower, 0.1)
    assert own.lower < bounds.lower <= 0


@pytest.mark.parametrize("alpha", ["crown", "optimized"])
def test_bound_takes_each_missing_end_from_its_own_box(alpha):
    model, shape = random_network("dense", 3, seed=1)
    region = fastdual.Ball(torch.zeros(3, *shape, dtype=torch.float64), 0.5)
    own = fastdual.bound(model, region, all_boxes=True).intermediate
    holes = torch.Generator().manual_seed(0)
    given = {
        name: (lower.where(torch.rand(lower.shape, generator=holes) < 0.5, -math.inf), None)
        for name, (lower, _) in own.items()
    }
    bounds = fastdual.bound(model, region, alpha=alpha, intermediate=given)
    torch.testing.assert_close(bounds.intermediate, own)
    assert bounds.lower.isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("ends", "scale"),
    [((1, 0), 1), ((1e-12, -1e-12), 0), ((2e-10, 1e-10), 1e-10), ((math.inf, -math.inf), 1)],
)
def test_a_reversed_box_is_a_finding_and_the_other_checks_go_on(ends, scale, dtype):
    report = audit(shifted_relu(0, scale, inner=True), *ends, dtype)
    (finding,) = report.failures
    assert (finding.layer, "reversed" in finding.message) == ("2", True)
    assert (report.ok, report.status("tightness")) == (False, "passed")


def test_one_reversed_neuron_is_named_in_the_report_and_on_its_page(tmp_path):
    torch.manual_seed(0)
    model, region = mlp(2, 4, 2), fastdual.Ball(torch.rand(3, 2), 0.5)
    lower, upper = (end.detach().numpy() for end in fastdual.bound(model, region).intermediate["0"])
    lower[1, 2], upper[1, 2] = upper[1, 2], lower[1, 2]
    arguments = model, region, None, {"0": (lower, upper)}
    report = crosscheck.check(*arguments)
    assert [(f.example, "neuron 2" in f.message) for f in report.failures] == [(1, True)]
    assert np.isfinite(report.lp).all()
    crosscheck.write_html(tmp_path / "page.html", report, *arguments)
    assert "is reversed" in (tmp_path / "page.html").read_text()


def test_an_assumption_is_named_and_never_called_a_pass(tmp_path):
    arguments = twins(1, 1), interval(-1, 1), None, {"2": (0.9, 1.1)}
    report = crosscheck.check(*arguments)
    crosscheck.write_html(tmp_path / "page.html", report, *arguments)
    page = html.unescape((tmp_path / "page.html").read_text())
    for shown in (str(report), page, report.to_json()):
        assert "checks passed" not in shown
        assert "the box of layer(s) '2' is ASSUMED" in shown
        assert "neuron 0, [0.9, 1.1], is assumed" in shown
    assert 'class="good"' not in page
    assert "is assumed" in repr(report)


def test_a_study_says_that_supplied_boxes_are_assumed(tmp_path):
    arguments = twins(0, 1), interval(-1, 1)
    study = crosscheck.study(*arguments, policies=["crown"], intermediate={"2": (-0.1, None)})
    study.to_html(tmp_path / "page.html")
    for shown in (str(study), html.unescape((tmp_path / "page.html").read_text())):
        assert "ASSUMED, not audited: '2'" in shown
    assert json.loads(study.to_json())["assumed"] == ["2"]
    assert "ASSUMED" not in str(crosscheck.study(*arguments, policies=["crown"]))


def test_a_study_certifies_nothing_over_a_box_that_its_attack_refutes():
    arguments = twins(0, 1), interval(-1, 1)
    with pytest.warns(RuntimeWarning, match="a real input gives 0, below the LP's 0.1"):
        study = crosscheck.study(*arguments, policies=["crown"], intermediate={"2": (0.1, None)})
    assert not study.trials[0].lp_certified.any()


def test_a_box_with_nan_is_bad_input():
    with pytest.raises(ValueError, match="NaN"):
        audit(shifted_relu(0), math.nan, 1)
