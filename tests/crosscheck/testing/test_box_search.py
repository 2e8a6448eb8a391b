"""At its defaults the kit finds faults that only a small patch of boxes shows."""

import pytest
import torch

from crosscheck.testing import DualLayerError, assert_dual_layer, box_plan, replay
from fastdual.layers import LAYERS
from tests.crosscheck.testing import patches
from tests.crosscheck.testing.test_planted_bugs import failure_of
from tests.sweep import some

CORNERS = [(-3.5, 0.0), (1.2, 5.0), (-7.0, -2.0), (-0.9, 0.4), (-6.0, 6.5)]
KINDS = [*patches.faulty_layers(0, 0)]


@pytest.mark.parametrize("seed", some(range(len(CORNERS)), len(CORNERS)))
@pytest.mark.parametrize("kind", KINDS)
def test_a_patch_is_found_and_replayed(kind, seed, tmp_path):
    (l, u), saved = CORNERS[seed], tmp_path / "failure.json"
    layer = patches.faulty_layers(l, u)[kind]
    sample = failure_of(layer, seed=seed, save=saved).sample
    assert sample.v.shape[:2] == (1, 1)
    lower, upper = sample.lower[0], sample.upper[0]
    assert ((lower > l) & (lower < l + 0.5) & (upper > u) & (upper < u + 0.3)).any()
    with pytest.raises(DualLayerError):
        replay(saved, layer)
    replay(saved, layer.__base__)


@pytest.mark.parametrize("seed", some(range(3), 3))
@pytest.mark.parametrize(
    "layer", [patches.Elu, patches.SlidingElu, patches.LogSumExp, patches.SquaredLength]
)
def test_a_correct_layer_passes(layer, seed, short_box_search):
    assert assert_dual_layer(layer, seed=seed, networks=False).checks["dual inequality"] > 5000


class Dip(patches.Elu):
    """The chord has room to spare, which runs out only within 0.005 of the box [−2.3, 1.7]."""

    def planes(self, lower, upper):
        below, ((slope, offset),) = super().planes(lower, upper)
        nearness = (-((lower + 2.3) ** 2) - (upper - 1.7) ** 2).exp()
        return below, [(slope, offset + (upper - lower).clamp(max=1) * (1 - 1.00002 * nearness))]


def test_the_search_follows_the_slack_down_to_a_speck():
    sample = failure_of(Dip).sample
    assert sample.lower[0].item() == pytest.approx(-2.3, abs=0.005)
    assert sample.upper[0].item() == pytest.approx(1.7, abs=0.005)


class RaisesOnAPatch(patches.Elu):
    def planes(self, lower, upper):
        if ((lower + 6).abs().maximum((upper - 5).abs()) < 0.2).any():
            raise ZeroDivisionError
        return super().planes(lower, upper)


def test_an_exception_on_a_patch_is_a_failure_with_one_example():
    failure = failure_of(RaisesOnAPatch)
    assert "ZeroDivisionError" in failure.message
    assert len(failure.sample.v) == 1


class ReciprocalAcrossItsPole(LAYERS["reciprocal"]):
    def is_defined(self, lower, upper):
        return (lower > 0) | (upper < 0.01)


def test_a_built_in_domain_is_searched_from_outside_too(tmp_path):
    failure = failure_of(ReciprocalAcrossItsPole, save=tmp_path / "failure.json")
    assert ((failure.sample.lower[0] <= 0) & (failure.sample.upper[0] >= 0)).any()
    with pytest.raises(DualLayerError):
        replay(tmp_path / "failure.json", ReciprocalAcrossItsPole)


def test_a_search_that_runs_out_of_time_ends_after_a_turn(monkeypatch):
    monkeypatch.setattr(box_plan, "SEARCH_SECONDS", 0.0)
    state = torch.get_rng_state()
    assert assert_dual_layer("relu", networks=False).checks["dual inequality"] < 10_000
    assert torch.equal(torch.get_rng_state(), state)
