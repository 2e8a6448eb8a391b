"""A long call says how far it has got, and can be stopped there."""

import pytest
import torch
from torch.testing import assert_close

import fastdual
from fastdual.boxes.kernel import native
from tests.networks import mlp, random_network, random_region


@pytest.mark.parametrize(
    "options", [{}, {"memory": 5000}, {"outward": True}, {"alpha": fastdual.Optimizer(steps=3)}]
)
def test_the_shares_rise_to_one_and_change_no_bound(options):
    model, shape = random_network("dense", 4, seed=4)
    region, shares = random_region(shape, 0, batch=3), []
    watched = fastdual.bound(model, region, progress=shares.append, **options)
    assert shares == sorted(shares)
    assert shares[0] >= 0
    assert shares[-1] == 1
    assert len(set(shares)) > 3
    assert torch.equal(watched.lower, fastdual.bound(model, region, **options).lower)


@torch.no_grad()
def test_the_kernels_sweep_goes_on_where_it_stopped(monkeypatch):
    torch.manual_seed(0)
    model, region, shares = mlp(9, 300, 300, 2), fastdual.Ball(torch.rand(60, 9), 0.001), []
    whole = fastdual.bound(model, region)
    monkeypatch.setattr(native, "TURN_MICROSECONDS", 0)
    assert_close(vars(fastdual.bound(model, region, progress=shares.append)), vars(whole))
    assert len(set(shares)) > 2


def test_an_interrupt_leaves_torchs_settings_and_the_next_call_as_they_were():
    def interrupt(share):
        if share > 0:
            raise KeyboardInterrupt

    model, shape = random_network("convolutional", 3, seed=3)
    region = random_region(shape, 0)
    before = fastdual.bound(model, region, outward=True).lower
    with pytest.raises(KeyboardInterrupt):
        fastdual.bound(model, region, outward=True, progress=interrupt)
    assert torch.backends.cudnn.enabled
    assert torch.equal(fastdual.bound(model, region, outward=True).lower, before)


def test_progress_must_be_a_function():
    with pytest.raises(ValueError, match="progress is True; give a function"):
        fastdual.bound(mlp(2, 2), fastdual.Ball(torch.zeros(1, 2), 1), progress=True)
