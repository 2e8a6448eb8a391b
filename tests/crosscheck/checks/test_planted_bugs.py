"""Each bug that is planted in the dual has to be caught, and its layer named."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import crosscheck
import fastdual
from fastdual.boxes import centred
from fastdual.boxes import sweep as boxes
from fastdual.boxes.kernel import native
from fastdual.boxes.rows import windows
from fastdual.layers import LAYERS
from tests.networks import interval, linear, mlp
from tests.sweep import SWEEP

Relu, Linear = LAYERS["relu"], LAYERS["linear"]
RELUS, LINEARS = {"1", "3"}, {"0", "2", "4"}
SEEDS = range(12 if SWEEP else 2)


class ChordTooLow(Relu):
    def lines(self, lower, upper, alpha):
        lines = super().lines(lower, upper, alpha)
        return replace(lines, upper_offset=0.98 * lines.upper_offset)


class ChordTooHigh(Relu):
    def lines(self, lower, upper, alpha):
        lines = super().lines(lower, upper, alpha)
        return replace(lines, upper_offset=1.02 * lines.upper_offset)


class PapersRelu(Relu):
    """Section 4.5 of the paper: the upper line, whatever the sign of the dual."""

    def lines(self, lower, upper, alpha):
        lines = super().lines(lower, upper, alpha)
        return replace(lines, lower_slope=lines.upper_slope, lower_offset=lines.upper_offset)


class WrongTranspose(Linear):
    def transpose(self, v):
        weight = self.weights["weight"]
        return (v @ (weight.T if weight.shape[0] == weight.shape[1] else weight),)


class DroppedBias(Linear):
    def bias(self, like):
        return torch.zeros_like(super().bias(like))


class DroppedBiasInForward(Linear):
    def forward(self, z):
        return z @ self.weights["weight"].T


class NaNChord(Relu):
    def lines(self, lower, upper, alpha):
        lines = super().lines(lower, upper, alpha)
        return replace(lines, upper_offset=lines.upper_offset * torch.nan)


def small_case(seed):
    torch.manual_seed(seed)
    return mlp(4, 8, 8, 3), fastdual.Ball(torch.rand(1, 4), 0.6)


def blamed(report, check):
    return {finding.layer for finding in report.failures if finding.check == check}


@pytest.mark.parametrize("seed", SEEDS)
def test_the_true_layers_pass(seed):
    assert crosscheck.check(*small_case(seed)).ok


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("op", "bug", "check", "layers"),
    [
        ("relu", ChordTooLow, "tightness", RELUS),
        ("relu", ChordTooHigh, "tightness", RELUS),
        ("relu", PapersRelu, "tightness", RELUS),
        ("linear", WrongTranspose, "tightness", {"2"}),
        ("linear", DroppedBias, "tightness", LINEARS),
        ("linear", DroppedBiasInForward, "import", LINEARS),
    ],
)
def test_a_wrong_layer_is_caught_and_named(op, bug, check, layers, seed):
    # Boxes from the LP, so that the bug cannot stop the run before the later checks see it.
    report = crosscheck.check(*small_case(seed), intermediate="lp", layers={op: bug})
    assert not report.ok
    assert not report.certified.any()
    assert blamed(report, check)
    assert blamed(report, check) <= layers
    assert not crosscheck.check(*small_case(seed), layers={op: bug}).ok


@pytest.mark.parametrize("seed", SEEDS)
def test_a_box_too_small_is_caught(monkeypatch, with_torchs_sweep, seed):
    find_box = boxes.BoxSweep._find_box

    def shrunk(sweep, name, budget):
        lower, upper = find_box(sweep, name, budget)
        return fastdual.Interval(lower, upper - 0.01 * (upper - lower))

    monkeypatch.setattr(boxes.BoxSweep, "_find_box", shrunk)
    model, region = small_case(seed)
    report = crosscheck.check(model, region)
    finding = report.failures[0]
    assert (finding.check, finding.layer) == ("boxes", "0")
    # The first layer's box is exact, so a corner of the region refutes it.
    weight = model[0].weight.double()
    assert finding.size == pytest.approx(0.01 * 1.2 * weight.abs().sum(1).max().item())
    assert (torch.tensor(finding.witness["input"]) - region.x).abs().max() <= 0.6 + 1e-12


def test_a_bug_in_the_windowed_path_alone_is_caught(monkeypatch, without_the_kernel):
    deviation = windows.WindowRows.deviation
    monkeypatch.setattr(
        windows.WindowRows, "deviation", lambda *arguments: 0.5 * deviation(*arguments)
    )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 2, 3), nn.ReLU(), nn.Conv1d(2, 2, 3), nn.ReLU())
    report = crosscheck.check(model, fastdual.Ball(torch.rand(1, 1, 8), 2.0))
    assert blamed(report, "boxes") == {"2"}


def test_a_bug_in_crowns_boxes_alone_is_caught_by_default(monkeypatch, without_the_kernel):
    backward = centred.CentredLines.backward

    def without_gap(band, *arguments):
        handed, term = backward(band, *arguments)
        return handed, term if band.skew is None else 0 * term

    monkeypatch.setattr(centred.CentredLines, "backward", without_gap)
    assert blamed(crosscheck.check(*small_case(0)), "boxes") == {"2"}


@pytest.mark.parametrize("part", ["slope", "skew", "gap"])
def test_a_bug_in_the_kernels_lines_alone_is_caught(monkeypatch, with_torchs_sweep, part):
    lay_out = native.lines_operand

    def halved(parts, *others):
        parts = dict(zip(("slope", "skew", "gap"), parts, strict=True))
        if parts[part] is not None:
            parts[part] = parts[part] / 2
        return lay_out([*parts.values()], *others)

    monkeypatch.setattr(native, "lines_operand", halved)
    assert blamed(crosscheck.check(*small_case(0)), "boxes") == {"2"}


def test_a_bug_in_the_kernels_sweep_alone_is_caught(monkeypatch):
    monkeypatch.setattr("fastdual.boxes.kernel.sweep._readable", lambda tensor: 0.9 * tensor)
    assert "0" in blamed(crosscheck.check(*small_case(0)), "boxes")


def test_a_tiny_box_is_judged_on_its_own_scale():
    model = nn.Sequential(linear([[5e-8]]), nn.ReLU(), linear([[-1e9]], [1.0]))
    assert blamed(crosscheck.check(model, interval(-1, 1), None, {"0": (-5e-8, 0)}), "boxes") == {
        "0"
    }


def test_an_error_within_the_audits_tolerance_cannot_be_magnified_into_a_proof():
    model = nn.Sequential(linear([[1]], [5e-8]), nn.ReLU(), linear([[-1e9]], [1e9 + 1]))
    report = crosscheck.check(model, interval(-1, 1), None, {"0": (-1, 1)})
    assert report.status("boxes") == "passed"
    assert report.lp.item() == pytest.approx(-49, abs=1e-3)


def test_the_same_error_at_the_kink_is_refuted():
    model = nn.Sequential(linear([[1]], [-1 + 5e-8]), nn.ReLU(), linear([[-1e9]], [1.0]))
    assert blamed(crosscheck.check(model, interval(-1, 1), None, {"0": (-2, 0)}), "boxes") == {"0"}


def test_the_papers_relu_gives_a_false_proof():
    # Truly r(x) − x/2 − 1/4 is −1/4 at x = 0. The paper's layer makes it the constant +1/4.
    model = nn.Sequential(
        linear([[1.0], [1.0]], [0.0, 2.0]), nn.ReLU(), linear([[1.0, -0.5]], [0.75])
    )
    report = crosscheck.check(model, interval(-1, 1), layers={"relu": PapersRelu})
    assert report.lp.item() == pytest.approx(-0.25)
    assert report.dual["wong-kolter"].item() == pytest.approx(0.25)
    assert blamed(report, "weak duality") == {"1"}


def test_nan_in_a_layer_fails():
    report = crosscheck.check(*small_case(0), layers={"relu": NaNChord})
    assert not report.ok


def test_a_graph_that_differs_from_its_model_fails_the_import_check():
    model, region = small_case(0)
    graph = fastdual.trace(model, region.x)
    report = crosscheck.check(replace(graph, original=lambda x: graph.original(x) + 1e-3), region)
    assert blamed(report, "import") == {"4"}
