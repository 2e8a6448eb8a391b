"""`check`: supplied boxes, the three recoveries, every layer, and the report."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

import crosscheck
import fastdual
from tests.fastdual.importers.module_cases import CASES
from tests.networks import Lambda, interval, linear, mlp, random_network
from tests.sweep import some


def twins(bias, sign):
    """sign·r(r(x) − r(x) + bias): layer "2" is truly `bias`, while the LP allows bias ± 0.5."""
    layers = linear([[1], [1]]), linear([[1, -1]], [bias]), linear([[sign]])
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


@pytest.mark.parametrize(
    ("bias", "sign", "alpha_alone", "with_beta"), [(1, 1, 0.5, 0.9), (0, -1, -0.3, -0.1)]
)
def test_a_box_that_is_not_implied_needs_beta_and_is_an_assumption(
    bias, sign, alpha_alone, with_beta
):
    arguments = twins(bias, sign), interval(-1, 1), None, {"2": (bias - 0.1, bias + 0.1)}
    report = crosscheck.check(*arguments)
    assert report.ok
    assert (report.lp.item(), report.dual["lp"].item()) == pytest.approx((with_beta, with_beta))
    assert [finding.layer for finding in report.assumptions] == ["2"]
    assert not report.certified.any()
    assert "certify nothing" in str(report)
    assert crosscheck.check(*arguments, recovery="B").dual["lp"].item() <= alpha_alone + 1e-9


def test_boxes_that_rest_on_an_assumption_are_assumptions():
    model = nn.Sequential(*twins(0, 1), nn.ReLU())
    report = crosscheck.check(model, interval(-1, 1), None, {"2": (-0.1, 0.1)})
    assert report.ok
    assert [finding.layer for finding in report.assumptions] == ["2", "4"]


def test_a_supplied_box_that_a_real_input_leaves_is_refuted():
    report = crosscheck.check(twins(1, 1), interval(-1, 1), None, {"0": (-1, 0.75)})
    finding = report.failures[0]
    assert (finding.check, finding.layer, finding.size) == ("boxes", "0", 0.25)
    assert finding.witness["input"].tolist() == [1]
    assert "boxes: layer '0', error 0.25" in str(report)


def test_a_supplied_box_is_named_although_it_makes_a_later_one_cross():
    model = nn.Sequential(linear([[1]]), nn.ReLU(), linear([[1]]), nn.ReLU())
    report = crosscheck.check(model, interval(0, 1), None, {"1": (5, 6)})
    assert not report
    assert ("1", 5) in [(f.layer, f.size) for f in report.failures if f.witness]


def test_the_first_wrong_box_is_listed_before_the_larger_errors_that_follow():
    model = nn.Sequential(linear([[1]]), nn.ReLU(), linear([[100]]), nn.ReLU())
    report = crosscheck.check(model, interval(0, 1), None, {"0": (0, 0.5), "2": (0, 50)})
    assert str(report).index("layer '0', error 0.5") < str(report).index("layer '2', error 50")


def test_the_papers_ratio_can_miss_where_both_rules_reach_the_lp():
    model, shape = random_network("dense", 4, seed=8)
    arguments = model, fastdual.Ball(torch.zeros(1, *shape), 1.0), None, "lp"
    missed = crosscheck.check(*arguments, recovery="paper")
    assert (missed.lp - missed.dual["lp"]).max() > 0.01
    assert {finding.check for finding in missed.failures} == {"tightness"}
    assert "the paper's ratio can miss" in str(missed)
    for rule in ("A", "B"):
        report = crosscheck.check(*arguments, recovery=rule)
        np.testing.assert_allclose(report.dual["lp"], missed.lp, atol=1e-9)


# Other cases than test_fast_path.py takes.
@pytest.mark.parametrize("name", some(CASES, 4, first=1))
def test_every_layer_passes_all_five_checks(name):
    torch.manual_seed(0)
    model, shape = CASES[name]()
    x = torch.rand(1, *shape)
    c = torch.randn(1, fastdual.trace(model.eval(), x).output_size)
    report = crosscheck.check(model, fastdual.Ball(x, 0.3), c)
    assert report.ok, str(report)


@pytest.mark.parametrize("stored", [torch.Tensor.detach, lambda end: end.detach().numpy()])
def test_boxes_computed_in_float32_are_accepted(stored):
    torch.manual_seed(0)
    model, region = mlp(100, 8, 8, 1), fastdual.Ball(100 * torch.rand(1, 100), 1.0)
    boxes = {
        k: [*map(stored, box)] for k, box in fastdual.bound(model, region).intermediate.items()
    }
    report = crosscheck.check(model, region, None, boxes)
    assert report
    assert report.worst["boxes"] > 1e-6
    assert not report.assumptions


@pytest.mark.parametrize(("p", "eps"), [(1, 0.1), (np.inf, 0.0)])
def test_data_on_a_clip_edge_that_float32_rounds(p, eps):
    region = fastdual.Ball(torch.tensor([[0.3, 0.1]]), eps, p, clip=np.array([0.1, 0.3]))
    assert crosscheck.check(mlp(2, 3, 1), region).ok


def test_several_inputs():
    class Joined(nn.Module):
        def forward(self, a, b):
            return (a - b).relu().sum(1, keepdim=True)

    x = torch.zeros(1, 2)
    report = crosscheck.check(Joined(), (fastdual.Ball(x, 1.0, p=1), x - 1))
    assert report.ok
    assert report.lp.item() == pytest.approx(1)


def test_two_relus_on_one_tensor_and_a_relu_on_a_relu():
    model = Lambda(lambda x, f: (h := f(x)).relu().relu() - 2 * h.relu() + h / 2, nn.Linear(2, 2))
    for rule in ("A", "B"):
        assert crosscheck.check(model, fastdual.Ball(torch.zeros(1, 2), 3.0), recovery=rule).ok


def test_more_examples_than_one_chunk_keep_their_places():
    torch.manual_seed(0)
    model, region = mlp(2, 3, 3, 1), fastdual.Ball(torch.rand(10, 2).double(), torch.rand(10))
    b = fastdual.bound(model, region)
    report = crosscheck.check(model, region, None, b.intermediate, policies={"mine": b.alpha})
    assert report.ok
    np.testing.assert_allclose(report.dual["mine"], b.lower.detach(), atol=1e-12)


def test_the_model_is_left_as_it_was_and_the_report_is_strict_json():
    torch.manual_seed(0)
    model = mlp(3, 4, 2)
    before = copy.deepcopy(model.state_dict())
    report = crosscheck.check(model, fastdual.Ball(torch.rand(2, 3), 0.5))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    document = json.loads(report.to_json())
    assert (document["version"], document["ok"], document["lp"]) == (1, True, report.lp.tolist())
    assert {check["status"] for check in document["checks"].values()} == {"passed"}
    assert set(document["dual"]) == {*fastdual.POLICIES, "random", "lp"}


def test_an_empty_lp_leaves_nulls_and_checks_that_did_not_run():
    report = crosscheck.check(twins(1, 1), interval(-1, 1), None, {"2": (5, 6)})
    document = json.loads(report.to_json())
    assert (document["ok"], document["lp"]) == (False, [[None]])
    assert document["checks"]["tightness"]["status"] == "not run"
    assert "FAILED" in str(report)
