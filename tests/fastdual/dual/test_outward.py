"""Outward bounds hold over the reals, with no tolerance, on networks that are hard to round.

`python -m tests.fastdual.outward 0 20000` judges any range of seeds in the same way.
"""

from contextlib import ExitStack
from fractions import Fraction
from unittest import mock

import pytest
import torch
from torch import nn

import fastdual
from fastdual import CrossedBoundsError, layers
from fastdual.boxes.forward.rows import ForwardRows
from fastdual.boxes.kernel.rows import KernelRows
from fastdual.boxes.rows.dense import DenseRows
from fastdual.boxes.rows.windows import WindowRows
from fastdual.boxes.screen import DenseScreen
from tests.fastdual.outward.oracle import DEFINITIONS, Oracle, real
from tests.fastdual.outward.trial import Trial
from tests.fastdual.outward.user_layers import USER_LAYERS, registered
from tests.sweep import some

BLOCK = 50
BLOCKS = some((range(first, first + BLOCK) for first in range(0, 4000, BLOCK)), 10)
SEEDS = [seed for block in BLOCKS for seed in block]
BUILT_IN = set(layers.LAYERS)


@pytest.fixture(scope="module", autouse=True)
def _users_layers():
    with registered():
        yield


@pytest.fixture(scope="module")
def trials():
    return {seed: Trial(seed, outward=True) for seed in SEEDS}


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_no_point_leaves_an_outward_bound(block):
    """Nor does it hold merely because it is infinite."""
    finite = 0
    for seed in block:
        trial = Trial(seed, outward=True)
        finite += bool(trial.ends.isfinite().all())
        assert not trial.ends.isnan().any(), str(trial)
        assert not [str(violation) for violation in trial.violations()], str(trial)
    assert finite >= 0.7 * len(block)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_same_check_refutes_plain_bounds(dtype):
    refuted = []
    for trial in (Trial(seed, outward=False) for seed in range(40)):
        if trial.like.dtype == dtype:
            try:
                refuted.append(bool(trial.violations()))
            except CrossedBoundsError:
                continue
    assert sum(refuted) > len(refuted) / 2


def test_the_networks_have_every_op_and_every_kind_of_layer(trials):
    ops = {node.op for trial in trials.values() for node in trial.network.graph.nodes.values()}
    assert ops - {"input"} == BUILT_IN | set(USER_LAYERS) == set(DEFINITIONS)
    exported = (getattr(layers, name) for name in layers.__all__)
    kinds = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, layers.Layer)}
    assert {layer.__base__ for layer in USER_LAYERS.values()} == kinds - {layers.Layer}


def test_the_networks_take_every_path_to_a_box():
    paths = [(DenseRows, "deviation"), (KernelRows, "deviation"), (WindowRows, "deviation")]
    with ExitStack() as stack:
        spies = [
            stack.enter_context(
                mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
            )
            for owner, name in [*paths, (DenseScreen, "_advance"), (ForwardRows, "both_deviations")]
        ]
        for trial in (Trial(seed, outward=True) for seed in SEEDS):
            trial.call.run(trial.network, outward=True)
            if all(spy.call_count >= 3 for spy in spies):
                break
    assert all(spy.call_count >= 3 for spy in spies)


def test_the_oracle_agrees_with_the_graph_on_ordinary_networks(trials):
    for trial in (trial for trial in trials.values() if trial.draws.scales == "ordinary"):
        graph = trial.network.graph
        inputs = [trial.draws.normals((1, *shape)) for shape in graph.input_shapes]
        floats = graph.activations(*inputs)
        oracle = Oracle(graph, trial.network.norms)
        for name, value in oracle.values([real(x[0]) for x in inputs]).items():
            exact = torch.tensor(value.astype(float))
            assert torch.allclose(floats[name][0], exact, rtol=1e-6, atol=1e-6), f"{name}, {trial}"


@pytest.mark.parametrize(("dtype", "slack"), [(torch.float32, 1e-2), (torch.float64, 1e-10)])
def test_outward_bounds_are_close_to_plain_ones_on_ordinary_networks(trials, dtype, slack):
    """Not all are: a box that ends exactly at a kink or at a root's edge now reaches across it."""
    close = []
    for trial in trials.values():
        if trial.draws.scales == "ordinary" and trial.like.dtype == dtype:
            plain = trial.call.run(trial.network, outward=False).lower
            close.append(torch.allclose(trial.bounds.lower, plain, rtol=slack, atol=slack))
    assert sum(close) > 0.85 * len(close)


@pytest.mark.usefixtures("with_and_without_the_kernel")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("bend", [nn.ReLU(), nn.LeakyReLU(0.5)], ids=str)
@pytest.mark.parametrize("convolve", [False, True])
def test_a_long_sum_that_drops_every_small_term_is_covered(dtype, bend, convolve):
    """Each accumulator starts with a 1, beside which all its later terms round away."""
    ones, count, small = 64, 20_000, torch.finfo(dtype).eps / 4
    x = torch.full((1, count), small, dtype=dtype)
    x[0, :ones] = 1
    summed = nn.Conv1d(count, 1, 1) if convolve else nn.Linear(count, 1)
    summed.load_state_dict({"weight": torch.ones_like(summed.weight), "bias": torch.zeros(1)})
    model = nn.Sequential(bend, summed, bend).requires_grad_(False)
    x = x[..., None] if convolve else x
    greatest = ones + (count - ones) * Fraction(small)
    for region in (fastdual.Box(x, x), fastdual.Box(0 * x, x), fastdual.Box(-x, x)):
        for method in (fastdual.bound, fastdual.interval_bound):
            bounds = method(model, region, outward=True)
            assert greatest <= Fraction(bounds.upper.item()) < 1.1 * ones
            assert greatest <= Fraction(bounds.intermediate["1"].upper.item())
