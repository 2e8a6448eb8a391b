"""A caller's TF32 or autocast never reaches a bound, and is still set afterwards."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import backends, nn

import fastdual
from fastdual.graph.precision import full_precision
from tests.networks import Lambda, mlp

OPS = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
OPS += backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
SWITCHES = backends, backends.cudnn, backends.mkldnn, *OPS
CHOICES = {
    "default": lambda: None,
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "everywhere": lambda: setattr(backends, "fp32_precision", "tf32"),
    "but convolutions": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "but recurrences": lambda: setattr(backends.cudnn.rnn, "fp32_precision", "ieee"),
    "only mkldnn": lambda: backends.mkldnn.set_flags(_fp32_precision="bf16"),
}


def settings():
    try:
        older = backends.cudnn.allow_tf32
    except RuntimeError:
        older = "at odds with the newer switches"
    return [older, *(switch.fp32_precision for switch in SWITCHES)]


def is_full():
    return {op.fp32_precision for op in OPS} <= {"none", "ieee"}


@pytest.fixture(params=CHOICES)
def lowered(request):
    CHOICES[request.param]()
    yield settings()
    torch.set_float32_matmul_precision("highest")
    backends.mkldnn.set_flags(_fp32_precision="none")
    for switch in SWITCHES:
        switch.fp32_precision = "none"
    backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize("lowered", ["everywhere"], indirect=True)
def test_switches_follow_the_global_one_again_after_an_export(lowered):
    fastdual.bound(Lambda(lambda x: x.relu()), fastdual.Ball(torch.rand(1, 2), 0.1))
    backends.fp32_precision = "ieee"
    followers = backends.cudnn, backends.cuda.matmul, backends.mkldnn, backends.mkldnn.conv
    assert {switch.fp32_precision for switch in followers} == {"ieee"}


def test_a_bound_runs_without_tf32_even_after_an_export(lowered):
    seen = []

    def rule(lower, upper):
        seen.append(is_full())
        return 0.5

    assert not is_full()
    model = Lambda(lambda x, a: a(x).relu(), nn.Linear(2, 2))
    fastdual.bound(model, fastdual.Ball(torch.rand(1, 2), 0.1), alpha=rule)
    assert set(seen) == {True}
    assert settings() == lowered


def test_the_settings_return_after_an_error_and_only_with_the_last_thread(lowered):
    def fail():
        fastdual.bound(mlp(2, 2), fastdual.Ball(torch.rand(1, 2), 0.1), alpha="none")

    with full_precision(), ThreadPoolExecutor() as pool:
        assert isinstance(pool.submit(fail).exception(), ValueError)
        assert is_full()
    assert settings() == lowered


@pytest.mark.parametrize("entry", [fastdual.bound, fastdual.interval_bound])
def test_autocast_changes_no_bound(entry):
    model, region = mlp(8, 16, 16, 3), fastdual.Ball(torch.rand(2, 8), 0.1)
    with torch.autocast("cpu"):
        under_autocast = entry(model, region).lower
        assert torch.is_autocast_enabled("cpu")
    assert torch.equal(under_autocast, entry(model, region).lower)
