"""Windows pass through what real convolutional networks have, in torch and in the kernel."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import fastdual
from fastdual.boxes.forward.choice import Direction
from fastdual.boxes.kernel import native, rows
from fastdual.boxes.rows.window_plan import WindowPlan
from fastdual.layers import unfolding
from tests.fastdual.boxes.test_kernel import WIDTHS, by_torch
from tests.networks import Lambda
from tests.sweep import SWEEP, some

KINDS = "Conv", "ConvTranspose", "MaxPool", "AvgPool"


@pytest.fixture(autouse=True, scope="module")
def only_backward_rows():
    """Forward columns would replace some rows, and give stable neurons other boxes."""
    with mock.patch.object(Direction, "forward", return_value=None):
        yield


def conv(inputs=4, outputs=4, kernel=3, stride=1, **options):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, **options)


def shuffled(x):
    return x.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2)


def normed():
    norm = nn.BatchNorm2d(4)
    nn.init.normal_(norm.weight)
    return nn.Sequential(conv(), norm)


# Each takes a map of four channels to another.
MIDDLES = {
    "max-pool": lambda: nn.MaxPool2d(2),
    "overlapping max-pool": lambda: nn.MaxPool2d(3, 2, 1),
    "max-pool that crops": lambda: nn.MaxPool2d((3, 2), (4, 2)),
    "average pool": lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "zero padding": lambda: nn.ZeroPad2d((0, 5, 2, -1)),
    "reflected padding": lambda: nn.ReflectionPad2d(2),
    "slices": lambda: Lambda(lambda x: x[:, :, 1::2, 3:].flip(1)),
    "upsampling": lambda: nn.Upsample(scale_factor=(2, 1.5)),
    "joined channels": lambda: Lambda(
        lambda x, a, b: b(torch.cat([x, a(x).relu(), x[:, :1]], 1)), conv(4, 2), conv(7, 4, 1)
    ),
    "joined maps": lambda: Lambda(lambda x, a: torch.cat([x, a(x)], 2), conv()),
    "a constant channel": lambda: Lambda(
        lambda x: torch.cat([x[:, 1:], torch.ones_like(x[:, :1])], 1)
    ),
    "down and up beside a skip": lambda: Lambda(
        lambda x, a: x + F.interpolate(a(x).relu(), size=x.shape[2:]), conv(stride=2)
    ),
    "depthwise": lambda: conv(groups=4),
    "groups": lambda: nn.Sequential(conv(4, 6, groups=2), nn.ReLU(), conv(6, 4, 3, 2, groups=2)),
    "transposed": lambda: nn.ConvTranspose2d(4, 4, (4, 3), 2, 1, output_padding=(0, 1)),
    "transposed and dilated": lambda: nn.ConvTranspose2d(4, 4, 2, (2, 1), dilation=(1, 2)),
    "normalised residual": lambda: Lambda(lambda x, a: (a(x) + x).relu(), normed()),
    "curves": lambda: nn.Sequential(nn.SiLU(), conv(kernel=1), nn.Hardswish(), nn.Sigmoid()),
}
# In torch their windows grow to the whole map.
WIDE_MIDDLES = {
    "transposed with holes": lambda: nn.ConvTranspose2d(4, 4, (2, 1), (3, 1)),
    "circular padding": lambda: nn.CircularPad2d(1),
    "shuffled channels": lambda: Lambda(shuffled),
    "a maximum over channels": lambda: Lambda(lambda x: x - x.amax(1, keepdim=True)),
}


def problem(name, seed):
    torch.manual_seed(seed)
    middle = (MIDDLES | WIDE_MIDDLES)[name]()
    first = conv(2 + 3 * (seed % 2))  # the kernel scatters only to an input with few channels
    model = nn.Sequential(first, nn.ReLU(), middle, conv(kernel=2), nn.ReLU()).double().eval()
    x = torch.rand(2, first.in_channels, 8 + seed % 3, 9, dtype=torch.float64)
    return fastdual.trace(model, x), fastdual.Ball(x, 0.03, clip=(0, 1))


def full_rows(*arguments, **options):
    with mock.patch.object(WindowPlan, "of", return_value=None):
        return by_torch(*arguments, **options)


@pytest.mark.parametrize("name", MIDDLES | WIDE_MIDDLES)
@torch.no_grad()
def test_windows_and_the_kernel_equal_full_rows(name, monkeypatch):
    plans, plan_of = [], WindowPlan.of
    monkeypatch.setattr(WindowPlan, "of", lambda *a: plans.append(plan_of(*a)) or plans[-1])
    for seed in some(range(len(name), len(name) + 12), 12):
        graph, region = problem(name, seed)
        c, policy = torch.ones(1, graph.output_size), ("crown", "wong-kolter")[seed // 2 % 2]
        expected = full_rows(graph, region, c, policy).intermediate
        assert_close(by_torch(graph, region, c, policy).intermediate, expected, atol=1e-12, rtol=0)
        assert name in WIDE_MIDDLES or plans[-1].windows[graph.consumers["0"][0]]

        monkeypatch.setattr(native, "vector_bytes", WIDTHS[seed % len(WIDTHS)])
        with mock.patch("fastdual.boxes.rows.windows.WindowRows.deviation") as in_torch:
            found = fastdual.bound(graph, region, c, policy).intermediate
        assert not in_torch.called
        assert_close(found, expected, atol=1e-12, rtol=0)


@st.composite
def stacks(draw):
    """Pools and convolutions of any geometry, in one to three dimensions."""
    rank = draw(st.sampled_from([1, 2, 2, 3]))
    lengths = lambda low, high: draw(st.tuples(*[st.integers(low, high)] * rank))  # noqa: E731
    torch.manual_seed(draw(st.integers(0, 99)))
    layers = []
    for kind in ("Conv", *draw(st.lists(st.sampled_from(KINDS), min_size=1, max_size=2)), "Conv"):
        make = getattr(nn, f"{kind}{rank}d")
        if "Pool" in kind:
            layers.append(make(lengths(2, 3), lengths(1, 3), lengths(0, 1), ceil_mode=True))
            continue
        geometry = lengths(1, 3), lengths(1, 2), lengths(0, 2)
        groups = draw(st.sampled_from([1, 2, 4])) if kind == "Conv" else 1
        layers += [make(4, 4, *geometry, dilation=lengths(1, 2), groups=groups), nn.ReLU()]
    model, side = nn.Sequential(*layers).double(), (20, 8, 3)[rank - 1]
    x = torch.rand(2, 4, *lengths(side, side + 2), dtype=torch.float64)
    try:
        assume(0 < model(x).numel() < 2000)
    except RuntimeError:
        assume(False)  # the map has shrunk below a kernel
    return fastdual.trace(model, x), fastdual.Ball(x, 0.05)


@settings(max_examples=200 if SWEEP else 15)
@given(stacks(), st.sampled_from(WIDTHS))
def test_any_geometry(stack, width):
    problem = *stack, torch.ones(1, stack[0].output_size)
    with torch.no_grad(), mock.patch.object(native, "vector_bytes", width):
        expected = full_rows(*problem).intermediate
        for bound in (by_torch, fastdual.bound):
            assert_close(bound(*problem).intermediate, expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("name", ["overlapping max-pool", "down and up beside a skip"])
def test_windows_lose_no_gradient(name):
    graph, region = problem(name, 0)
    region, c = fastdual.Ball(region.x[:1].requires_grad_(), 0.02), torch.ones(1, graph.output_size)
    found = (bound(graph, region, c).lower.sum() for bound in (fastdual.bound, full_rows))
    assert_close(*(torch.autograd.grad(total, region.x) for total in found))


@torch.no_grad()
def test_a_graph_keeps_its_plans_and_still_sees_new_weights():
    torch.manual_seed(0)
    model = nn.Sequential(conv(), nn.ReLU(), nn.Conv2d(4, 4, 3, 2), nn.ReLU()).double()
    region = fastdual.Ball(torch.rand(1, 4, 10, 10, dtype=torch.float64), 0.1)
    graph = fastdual.trace(model, region.x)
    for taps in (3, 3, 4):  # both give the same map
        model[2].weight = nn.Parameter(torch.randn(4, 4, taps, taps, dtype=torch.float64))
        expected = full_rows(graph, region).intermediate
        for bound in (fastdual.bound, by_torch):
            assert_close(bound(graph, region).intermediate, expected)
    with mock.patch.object(rows, "plan_rows") as plan:
        fastdual.bound(graph, region)
    assert not plan.called


@pytest.mark.parametrize("limit", [1, 3000, 20_000])
@pytest.mark.parametrize("stride", [(1, 1), (3, 2)])
def test_a_convolution_in_strips_equals_the_whole(stride, limit, monkeypatch):
    monkeypatch.setattr(unfolding, "UNFOLDED_BYTES", limit)
    torch.manual_seed(0)
    z, weight = torch.randn(5, 4, 17, 9).double(), torch.randn(6, 2, 3, 2).double()
    geometry = stride, (2, 1), (2, 1), 2
    assert_close(unfolding.convolve(z, weight, *geometry), F.conv2d(z, weight, None, *geometry))
