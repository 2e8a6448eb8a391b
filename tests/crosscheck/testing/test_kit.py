"""The kit as its users meet it: arguments, results, files, networks and the plugin."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linprog
from torch import nn

import crosscheck
import fastdual
from crosscheck.testing import DualLayerError, Failure, networks, replay
from crosscheck.testing.cases import CASES
from crosscheck.testing.looseness import lower_envelope
from crosscheck.testing.samples import Sampler
from crosscheck.testing.subject import Subject
from fastdual.layers import LAYERS, Affine, PiecewiseLinear
from tests.crosscheck.testing import planted
from tests.crosscheck.testing.patches import SquaredLength
from tests.crosscheck.testing.test_planted_bugs import failure_of

pytestmark = pytest.mark.usefixtures("short_box_search")


class Prelu(PiecewiseLinear):
    def forward(self, z):
        return z.relu() - self.weights["weight"] * (-z).relu()

    def kinks(self):
        return [0.0]


class ShiftedDifference(Affine):
    def forward(self, a, b):
        return a.cumsum(-1) - b + self.node.options["shift"]


def test_a_fused_layer_is_only_not_refuted():
    result = crosscheck.testing.assert_dual_layer(SquaredLength)
    assert result.verdict == "not refuted"
    assert "not refuted" in str(result)
    assert "passed" not in str(result)
    assert "attack, deep network" in result.checks
    assert not any("five checks" in name for name in result.checks)


def test_an_unregistered_layer_leaves_no_trace(assert_dual_layer):
    ops, state, module = dict(LAYERS), torch.get_rng_state(), nn.PReLU()
    result = assert_dual_layer(Prelu, reference=module)
    assert "five checks, shallow network" in result.checks
    assert dict(LAYERS) == ops
    assert torch.equal(torch.get_rng_state(), state)
    assert module.weight.dtype == torch.float32
    # With one kink, all the lines are the hull: a triangle, half of the parallelogram.
    (ratios,) = result.looseness
    assert ratios["all lines"] == pytest.approx(1)
    assert ratios["wong-kolter"] == pytest.approx(2)
    assert "wong-kolter 2.00" in str(result)


def test_a_registered_layer_is_compared_with_its_module():
    @fastdual.register("hardtanh, wrongly", module=nn.Hardtanh)
    class OneSided(PiecewiseLinear):
        def forward(self, z):
            return z.clamp(*self.kinks())

        def kinks(self):
            return [self.node.options["min_val"]]

    try:
        failure = failure_of("hardtanh, wrongly")
    finally:
        fastdual.layers.unregister("hardtanh, wrongly")
    assert "differs from the reference = 1," in failure.message


def test_an_affine_author_writes_only_forward():
    arguments = {"options": {"shift": 2.0}, "networks": False}
    with torch.inference_mode():
        once, twice = (
            crosscheck.testing.assert_dual_layer(
                ShiftedDifference, [(2, 3), (1, 3)], rounds=rounds, **arguments
            )
            for rounds in (1, 2)
        )
    assert twice.checks["adjoint"] == 2 * once.checks["adjoint"] > 0


def test_the_hull_is_the_lp_over_the_points():
    z = np.sort(np.random.default_rng(0).uniform(-4, 3, 12))
    y = F.gelu(torch.tensor(z)).numpy()
    solved = [linprog(y, A_eq=[z, np.ones_like(z)], b_eq=[at, 1]).fun for at in z]
    np.testing.assert_allclose(lower_envelope(z, y), solved, atol=1e-9)


@pytest.mark.parametrize(
    ("layer", "arguments", "words"),
    [
        ("lgamma", {}, "there is no op 'lgamma'"),
        (nn.ReLU, {}, "is not a dual layer"),
        (PiecewiseLinear, {}, "lacks forward, kinks"),
        (Prelu, {}, r"KeyError\('weight'\).*weights="),
        ("relu", {"shapes": (2, 0)}, "is not a shape"),
        ("relu", {"shapes": 3}, "is not a shape"),
        ("relu", {"shapes": (10**6, 10**6)}, "the limit is 1024"),
        ("relu", {"domain": (1, 1)}, "low < high"),
        ("relu", {"rounds": 0}, "rounds is 0"),
    ],
)
def test_bad_arguments_are_named(layer, arguments, words):
    with pytest.raises(ValueError, match=words):
        crosscheck.testing.assert_dual_layer(layer, **arguments)


@pytest.fixture(scope="module")
def failure():
    return failure_of(planted.ReluOffsetSign, seed=7)


def test_a_failure_is_one_entry_with_round_numbers(failure):
    assert str(failure).splitlines()[1:3] == ["  lower = -1.0", "  upper = 1.0"]
    assert str(failure).endswith("input shape [1, 1], float64, seed 7")
    assert "= 0.5 exceeds h = -0.5, by 1" in failure.message


def test_a_file_that_cannot_be_written_does_not_hide_the_failure(tmp_path):
    with pytest.raises(DualLayerError) as caught:
        crosscheck.testing.assert_dual_layer(planted.ReluOffsetSign, save=tmp_path / "no/f.json")
    assert "could not be saved" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda d: d.update(version=2), "has version 2"),
        (lambda d: d.pop("format"), "not a saved failure"),
        (lambda d: d.pop("sample"), "'sample' is missing"),
        (lambda d: d.update(check="luck"), "there is no check 'luck'"),
        (lambda d: d["case"].update(shapes=[[4]]), "is damaged"),
        (lambda d: d["sample"]["v"].update(shape=[5]), "is damaged"),
        (lambda d: d["sample"]["point"][0].update(values=[9.0]), "outside its box"),
    ],
)
def test_a_damaged_file_is_refused(failure, edit, words, tmp_path):
    path = tmp_path / "failure.json"
    failure.save(path)
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=words):
        replay(path, "relu")


class ReluThatRaises(LAYERS["relu"]):
    def forward(self, z):
        if z.abs().max() > 8:
            raise OverflowError("too large")
        return z.relu()


def test_an_exception_against_the_reference_replays_until_it_is_mended():
    found = failure_of(ReluThatRaises)
    assert found.check == "reference"
    with pytest.raises(DualLayerError, match="too large"):
        replay(found, ReluThatRaises)
    replay(found, "relu")


def test_a_pickle_is_refused(tmp_path):
    torch.save({}, tmp_path / "failure.pt")
    with pytest.raises(ValueError, match="is not JSON"):
        Failure.load(tmp_path / "failure.pt")


@pytest.mark.parametrize("stage", ["attack", "five checks"])
def test_the_networks_alone_catch_a_bug(stage):
    subject = Subject(planted.SqrtTakenForConvex, CASES["sqrt"][0])
    plan = networks.network_checks(subject, Sampler(subject, 0))
    check, sample = next(entry for entry in plan if entry[0].name.startswith(stage))
    assert check.run(subject, sample) is not None
    assert not any(op.startswith(subject.name) for op in LAYERS)


class WrongDownstream(LAYERS["square"]):
    """Right on its own, but wrong on a node that was built inside a graph."""

    def planes(self, lower, upper):
        below, above = super().planes(lower, upper)
        return [(a, b + 0.01 * bool(self.node.inputs != ("z0",))) for a, b in below], above


def test_a_failure_in_a_network_is_replayed(tmp_path):
    found = failure_of(WrongDownstream, save=tmp_path / "failure.json")
    assert found.check == "attack, shallow network"
    with pytest.raises(DualLayerError):
        replay(tmp_path / "failure.json", WrongDownstream)
    replay(tmp_path / "failure.json", "square")


def test_the_zoo_is_bounded_soundly_and_with_a_gap(small_network):
    model, region, C = small_network
    lower = fastdual.bound(model, region, C).lower
    signs = torch.randn(64, *region.x.shape, generator=torch.Generator().manual_seed(0)).sign()
    outputs = model((region.x + region.eps * signs).flatten(0, 1)).unflatten(0, (64, -1))
    least = torch.einsum("bko,sbo->sbk", C, outputs).amin(0)
    assert (lower < least).all()
    assert (lower > fastdual.interval_bound(model, region, C).lower).any()


def test_the_plugin_loads_nothing_heavy():
    program = "import sys, crosscheck.testing.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "crosscheck.testing.plugin" in loaded
    assert not {"torch", "numpy", "cvxpy", "highspy"} & set(loaded)
