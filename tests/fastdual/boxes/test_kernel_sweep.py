"""A small call's whole sweep in the kernel gives what torch's sweep gives, or steps aside."""

import math
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import fastdual
from fastdual.boxes.kernel import native
from fastdual.layers.relu import Relu
from tests.fastdual.boxes.test_fast_path import assert_equals_plain_dual
from tests.fastdual.boxes.test_kernel import WIDTHS
from tests.networks import FAMILIES, Lambda, interval, linear, mlp, random_network, random_region


@contextmanager
def finished_sweeps():
    sweep, finished = native.sweep, []

    def watched(*arguments):
        outcome = sweep(*arguments)
        finished.extend([outcome] if outcome.has_boxes else [])
        return outcome

    with mock.patch.object(native, "sweep", watched):
        yield finished


@torch.no_grad()
def assert_equals_torch(model, region, by_kernel=True, **options):
    graph = fastdual.trace(model, region.anchor)
    with finished_sweeps() as finished:
        fast = fastdual.bound(graph, region, **options)
    assert bool(finished) == by_kernel
    with mock.patch.object(native, "library", None):
        plain = fastdual.bound(graph, region, **options)
    tolerance = 500 * torch.finfo(fast.lower.dtype).eps
    assert_close(vars(fast), vars(plain), atol=tolerance, rtol=tolerance)
    return fast


@pytest.mark.parametrize("policy", fastdual.POLICIES)
@pytest.mark.parametrize("family", FAMILIES)
def test_random_networks(family, policy):
    model, shape = random_network(family, 4, seed=4)
    with torch.no_grad():
        assert_equals_plain_dual(model, shape, policy)
    for seed, dtype in enumerate([torch.float64, torch.float32, torch.float64]):
        assert_equals_torch(model, random_region(shape, seed, batch=3).to(dtype), alpha=policy)


@given(st.data())
def test_convolutions_of_any_geometry_between_scales(data):
    torch.manual_seed(0)
    rank, groups = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))
    kind, norm = [(nn.Conv1d, nn.BatchNorm1d), (nn.Conv2d, nn.BatchNorm2d)][rank - 1]

    def block(inputs):
        ranges = (1, 3), (1, 2), (0, 2), (1, 2)
        geometry = (data.draw(st.tuples(*[st.integers(*ends)] * rank)) for ends in ranges)
        scale = norm(6)
        nn.init.normal_(scale.weight), nn.init.normal_(scale.bias, std=0.1)
        return kind(inputs, 6, *geometry, groups, bias=data.draw(st.booleans())), scale, nn.ReLU()

    model = nn.Sequential(norm(2), *block(2), *block(6), nn.Flatten()).eval()
    x = torch.rand(2, 2, *(15, 13)[:rank])
    model.extend([nn.Linear(model(x).shape[1], 5), nn.ReLU(), nn.Linear(5, 2)])
    assert_equals_torch(model.double(), fastdual.Ball(x.double(), 0.1, clip=(0, 1)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: b(x.relu()).relu(),
        lambda x, a, b: b((-2 * a(x).relu() + 0.1).relu().relu()),
        lambda x, a, b: (a(x) + b(x) + x).relu() + b((x + x).relu()).relu(),
    ],
)
def test_rectifiers_straight_after_inputs_scales_and_sums(function):
    torch.manual_seed(0)
    model = Lambda(function, nn.Linear(4, 4), nn.Linear(4, 4)).double()
    assert_equals_torch(model, fastdual.Ball(torch.randn(3, 4).double(), 0.7))


def test_an_end_that_is_exactly_zero_stays_so():
    layers = linear([[0.3], [0.7]]), nn.ReLU(), linear([[0.1, 0.9], [-0.3, -0.2]]), nn.ReLU()
    found = assert_equals_torch(nn.Sequential(*layers), interval(0.0, 0.7), alpha="zero")
    assert found.intermediate["0"].lower.tolist() == [[0, 0]]
    assert found.intermediate["2"].lower[0, 0] == found.intermediate["2"].upper[0, 1] == 0


def test_a_bound_of_exactly_zero_is_left_to_torch():
    model = nn.Sequential(linear([[0.3]], [0.01]), nn.ReLU(), linear([[0.7]]))
    with finished_sweeps() as finished:
        assert assert_equals_torch(model, interval(-0.7, 0.9), alpha="zero").lower.item() == 0
    assert [outcome.has_bounds for outcome in finished] == [False]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("width", WIDTHS)
def test_each_example_has_its_own_objectives_on_any_processor(monkeypatch, threads, width):
    monkeypatch.setattr(native, "most_threads", lambda: threads)
    monkeypatch.setattr(native, "vector_bytes", width)
    model, shape = random_network("convolutional", 3, seed=3)
    region, c = random_region(shape, 2, batch=7), torch.randn(7, 5, 3)
    with finished_sweeps() as finished:
        for options in {}, {"upper": False}, {"alpha": "wong-kolter"}:
            assert_equals_torch(model, region, C=c, **options)
    assert all(outcome.has_bounds for outcome in finished)
    assert_equals_torch(model, region, C=c[0], alpha="one", intermediate="crown")


def test_a_budget_past_64_bits():
    model, shape = random_network("dense", 4, seed=4)
    assert_equals_torch(model, random_region(shape, 0), memory=10**30)


def test_an_overflow_is_left_to_torch():
    model = nn.Sequential(linear([[1e200]]), nn.ReLU(), linear([[1e200]]), nn.ReLU())
    found = assert_equals_torch(model, interval(-1, 1), by_kernel=False)
    assert (found.lower.item(), found.upper.item()) == (-math.inf, math.inf)


def test_edited_and_replaced_weights_are_seen():
    torch.manual_seed(0)
    model, region = mlp(4, 8, 8, 2), fastdual.Ball(torch.rand(1, 4), 0.3)
    seen = [assert_equals_torch(model, region).lower]
    model[0].weight.data *= 2
    seen.append(assert_equals_torch(model, region).lower)
    model[2].weight = nn.Parameter(torch.randn(8, 8).T)
    seen.append(assert_equals_torch(model, region).lower)
    assert len({tuple(lower.flatten().tolist()) for lower in seen}) == 3


class OwnRelu(Relu):
    pass


@pytest.mark.parametrize(
    "options",
    [
        {"outward": True},
        {"all_boxes": True},
        {"with_intervals": True},
        {"alpha": 0.5},
        {"layers": {"relu": OwnRelu}},
        {"intermediate": {"0": (-9, 9)}},
    ],
)
def test_it_steps_aside(options):
    torch.manual_seed(0)
    assert_equals_torch(mlp(4, 8, 8, 2), fastdual.Ball(torch.rand(1, 4), 0.3), False, **options)


def test_it_steps_aside_for_a_gradient():
    torch.manual_seed(0)
    model, x = mlp(4, 8, 8, 2), torch.rand(1, 4)
    with finished_sweeps() as finished:
        fastdual.bound(model, fastdual.Ball(x, 0.3))
        fastdual.bound(model.requires_grad_(False), fastdual.Ball(x.requires_grad_(), 0.3))
    assert not finished
