"""The compiled kernel gives the boxes that torch gives, and steps aside where it cannot."""

import math
import os
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import fastdual
from fastdual.boxes.kernel import native
from fastdual.boxes.kernel.plan import Edge, Kind, Plan, Stage
from fastdual.graph.node import Node
from fastdual.layers.dense import Linear
from fastdual.layers.forms import Axis
from tests.fastdual.boxes.test_fast_path import BRANCHING, assert_equals_plain_dual
from tests.networks import FAMILIES, mlp, random_network

pytestmark = pytest.mark.usefixtures("with_torchs_sweep")
WIDTHS = [width for width in (16, 32, 64) if width <= native.vector_bytes] or [16]


@contextmanager
def kernel_calls():
    run = native.Program.run
    with mock.patch.object(native.Program, "run", autospec=True, side_effect=run) as spy:
        yield spy.call_args_list


def by_torch(*arguments, **options):
    with mock.patch.object(native, "library", None):
        return fastdual.bound(*arguments, **options)


@torch.no_grad()
def assert_equals_torch(model, shape, policy="crown", dtype=torch.float64, eps=0.2):
    region = fastdual.Ball(torch.rand(3, *shape, dtype=dtype), eps, clip=(0, 1))
    graph = fastdual.trace(model.to(dtype).eval(), region.x)
    tolerance = 500 * torch.finfo(dtype).eps
    with kernel_calls() as calls:
        for every in (False, True):
            fast, plain = (
                bound(graph, region, alpha=policy, all_boxes=every)
                for bound in (fastdual.bound, by_torch)
            )
            assert_close(fast.intermediate, plain.intermediate, atol=tolerance, rtol=tolerance)
    return calls


def run_plan(stages, edges, like, memory=1 << 24):
    """H of every neuron, for (stage, its lines) and (edge, its weight) after the target's shape."""
    target, *stages = stages
    plan = Plan([Stage(None, target), *(stage for stage, _ in stages)], [e for e, _ in edges])
    lines = [native.lines_operand(parts, stage.size, like) for stage, parts in stages]
    weights = [
        native.NO_WEIGHTS if w is None else native.weights_operand(w, like) for _, w in edges
    ]
    program = native.Program(native.Layout(plan), [native.NO_LINES, *lines], weights, like)
    return program.run(torch.arange(math.prod(target)), None, 1, 1, memory)[0]


def test_the_kernel_is_built():
    assert native.library, "install a C++17 compiler with OpenMP, and then the package again"


@pytest.mark.parametrize("policy", fastdual.POLICIES)
@pytest.mark.parametrize("family", FAMILIES)
def test_it_equals_the_dual_from_dense_jacobians(family, policy):
    with torch.no_grad(), kernel_calls() as calls:
        assert_equals_plain_dual(*random_network(family, 4, seed=4), policy)
    assert calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", WIDTHS)
def test_every_vector_width(width, dtype, monkeypatch):
    monkeypatch.setattr(native, "vector_bytes", width)
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 11, 4, 2, 1), nn.ReLU(), nn.Conv2d(11, 5, 3, 1, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(80, 37), nn.ReLU(), nn.Linear(37, 19), nn.ReLU()),
    )
    assert assert_equals_torch(model, (3, 8, 8), dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", WIDTHS)
def test_a_wide_input_whose_size_no_vector_divides(width, dtype, monkeypatch):
    monkeypatch.setattr(native, "vector_bytes", width)
    torch.manual_seed(0)
    assert assert_equals_torch(mlp(149, 60, 53, 2), (149,), dtype=dtype, eps=0.05)


@st.composite
def convolutions(draw):
    """Channels lie on both sides of the count below which the kernel scatters."""
    rank = draw(st.integers(1, 2))
    lengths = lambda low, high: draw(st.tuples(*[st.integers(low, high)] * rank))  # noqa: E731
    conv, norm = ((nn.Conv1d, nn.BatchNorm1d), (nn.Conv2d, nn.BatchNorm2d))[rank - 1]
    channels = draw(st.lists(st.sampled_from([1, 3, 5, 10]), min_size=3, max_size=4))
    torch.manual_seed(draw(st.integers(0, 99)))
    layers = []
    for inputs, outputs in pairwise(channels):
        geometry = lengths(1, 4), lengths(1, 3), lengths(0, 2), lengths(1, 2)
        layers.append(conv(inputs, outputs, *geometry))
        if draw(st.booleans()):
            layers.append(norm(outputs))
            nn.init.normal_(layers[-1].weight)
        layers.append(draw(st.sampled_from([nn.ReLU, nn.ReLU, nn.LeakyReLU, nn.Tanh]))())
    model, shape = nn.Sequential(*layers).eval(), (channels[0], *lengths(7, 11))
    try:
        size = model(torch.zeros(1, *shape)).numel()
    except RuntimeError:
        assume(False)  # the map has shrunk below a kernel
    return model.extend([nn.Flatten(), nn.Linear(size, 5), nn.ReLU()]), shape


@given(convolutions(), st.sampled_from(["wong-kolter", "crown"]), st.sampled_from(WIDTHS))
def test_convolutions_of_any_geometry(stack, policy, width):
    with mock.patch.object(native, "vector_bytes", width):
        assert assert_equals_torch(*stack, policy)


@pytest.mark.parametrize("name", sorted(BRANCHING.keys() - {"a dense layer first"}))
def test_branches(name):
    torch.manual_seed(0)
    assert assert_equals_torch(BRANCHING[name](), (2, 10, 10))


@pytest.mark.parametrize("padding", [(0, 1), (-1, 2), (3, -2), (-2, -1), (40, 40)])
@pytest.mark.parametrize("channels", [1, 6])
def test_uneven_and_negative_padding(channels, padding):
    torch.manual_seed(0)
    weight, radius = torch.randn(2, channels, 3, 3), torch.rand(1, channels, 9, 9)
    axis = Axis(taps=3, stride=2, padding=padding[0])
    expected = F.conv2d(F.pad(radius, 2 * padding), weight.abs(), stride=2)
    stage = Stage("input", radius.shape[1:], scatters=channels == 1), (None, None, radius)
    edge = Edge(0, 1, Kind.FILTER, axes=(axis, axis)), weight
    assert_close(run_plan([expected.shape[1:], stage], [edge], radius), expected.flatten(1))


def test_threads_and_neighbouring_rows_change_no_bit():
    model, shape = random_network("residual", 4, seed=0)
    region = fastdual.Ball(torch.rand(9, *shape), 0.2)
    with kernel_calls() as calls:
        fastdual.bound(model.float().requires_grad_(False), region, all_boxes=True)
    for program, index, *_, memory in (call.args for call in calls):
        whole = program.run(index, None, 2, 1, memory)[0]
        assert torch.equal(program.run(index, None, 2, 3, memory)[0], whole)
        assert torch.equal(program.run(index[1::7], None, 1, 1, memory)[0], whole[:1, 1::7])


def test_rows_that_are_done_in_turns_report_their_progress_and_change_no_bit(problem, monkeypatch):
    with kernel_calls() as calls:
        fastdual.bound(*problem, all_boxes=True)
    program, *arguments = calls[-1].args
    whole, shown = program.run(*arguments), []
    monkeypatch.setattr(native, "TURN_MICROSECONDS", 0)
    arguments[3] = 1  # thread
    in_turns = program.run(*arguments, show=lambda done, total: shown.append(done / total))
    assert_close(in_turns, whole, atol=0, rtol=0)
    assert shown == sorted(set(shown)) != []


@pytest.mark.parametrize("layer", [0, 2, 4])
def test_an_overflow_bounds_nothing_and_spares_the_other_examples(layer):
    torch.manual_seed(0)
    model = mlp(6, 12, 12, 12, 2).requires_grad_(False)
    model[layer].weight *= 1e20
    region = fastdual.Ball(torch.rand(2, 6), torch.tensor([1e20, 0.1]))
    with kernel_calls() as calls:
        bounds = fastdual.bound(model, region)
    assert calls
    assert (bounds.lower[0] == -math.inf).all()
    assert (bounds.upper[0] == math.inf).all()
    assert_close(bounds.lower[1:], by_torch(model, region[1:]).lower, rtol=1e-4, atol=0)


@pytest.mark.parametrize("part", ["slope", "skew", "gap"])
def test_a_nan_in_a_neuron_that_is_off_reaches_the_result(part):
    ones, zeros = torch.ones(1, 2), torch.zeros(1, 2)
    lines = {"slope": zeros, "skew": zeros, "gap": zeros, part: torch.tensor([[0, math.nan]])}
    stages = [(Stage("", (2, 1, 1)), parts) for parts in ([*lines.values()], (None, None, ones))]
    edges = [(Edge(0, 1, Kind.FILTER), ones.view(1, 2, 1, 1)), (Edge(1, 2), None)]
    assert run_plan([(1, 1, 1), *stages], edges, ones).isnan()


def test_a_tensor_of_the_wrong_size_never_reaches_the_kernel():
    with pytest.raises(ValueError, match=r"gave 4 entries of \S+ where 6"):
        native.lines_operand([None, None, torch.ones(2, 2)], 2, torch.ones(3, 2))


def test_a_weight_that_has_outgrown_its_graph_never_reaches_the_kernel():
    torch.manual_seed(0)
    model, region = mlp(6, 12, 12, 2).requires_grad_(False), fastdual.Ball(torch.rand(2, 6), 0.5)
    graph = fastdual.trace(model, region.x)
    model[2].weight.data, model[2].bias.data = torch.randn(20, 12), torch.zeros(20)
    with kernel_calls() as calls, pytest.raises((RuntimeError, ValueError)):
        fastdual.bound(graph, region, all_boxes=True)
    assert not calls


@pytest.fixture
def problem():
    torch.manual_seed(0)
    model = mlp(6, 12, 12, 12, 2).double().requires_grad_(False)
    region = fastdual.Ball(torch.rand(2, 6, dtype=torch.float64), 0.2)
    with kernel_calls() as calls:
        fastdual.bound(model, region)
    assert calls
    return model, region


@pytest.mark.parametrize("reason", ["own layer", "l2 ball", "large matrix"])
def test_it_steps_aside(reason, problem, monkeypatch):
    (model, region), options = problem, {}
    if reason == "own layer":
        options["layers"] = {"linear": type("Own", (Linear,), {})}
    elif reason == "l2 ball":
        region = fastdual.Ball(region.x, 0.5, p=2)
    else:
        monkeypatch.setattr("fastdual.dual.budget.MATRIX_BYTES", 100)
    with kernel_calls() as calls:
        fastdual.bound(model, region, **options)
    assert not calls


@pytest.mark.parametrize("mode", ["backward", "forward", "torch.func"])
def test_no_derivative_is_lost(mode, problem, monkeypatch):
    monkeypatch.setenv("PYTORCH_JIT", "0")  # or forward mode first compiles unused rules
    (model, region), step = problem, torch.randn(2, 6, dtype=torch.float64)
    graph, x = fastdual.trace(model, region.x), region.x

    def total(x):
        return fastdual.bound(graph, fastdual.Ball(x, 0.2), all_boxes=True).lower.sum()

    expected = (total(x + 1e-7 * step) - total(x - 1e-7 * step)) / 2e-7
    if mode == "forward":
        with forward_ad.dual_level():
            slope = forward_ad.unpack_dual(total(forward_ad.make_dual(x, step))).tangent
    elif mode == "backward":
        slope = (torch.autograd.grad(total(x.requires_grad_()), x)[0] * step).sum()
    else:
        slope = (torch.func.grad(total)(x) * step).sum()
    assert_close(slope, expected, rtol=1e-6, atol=0)


def test_a_sum_deeper_than_pythons_stack():
    nodes = [Node("0", "input", (1,)), Node("term", "relu", (1,), ("0",), ((1,),))]
    nodes += [Node(f"{i + 1}", "add", (1,), (f"{i}", "term"), ((1,), (1,))) for i in range(520)]
    nodes.append(Node("last", "relu", (1,), ("520",), ((1,),)))
    graph = fastdual.Graph({node.name: node for node in nodes}, ("0",), "last", None, None)
    with kernel_calls() as calls:
        bounds = fastdual.bound(graph, fastdual.Ball(torch.zeros(1, 1).double(), 1.0))
    assert calls
    assert bounds.upper.item() == pytest.approx(521)


def test_a_stale_build_is_left_out(tmp_path, monkeypatch):
    (tmp_path / "rows.cpp").write_text("// a later version")
    monkeypatch.setattr(native, "__file__", str(tmp_path / "native.py"))
    with pytest.warns(UserWarning, match="has changed since it was built"):
        assert native._load() is None


def test_a_build_that_does_not_load_is_left_out(tmp_path, monkeypatch):
    (broken := tmp_path / "_rows.so").touch()
    monkeypatch.setattr(native, "find_spec", lambda _: SimpleNamespace(origin=str(broken)))
    with pytest.warns(UserWarning, match="install it again"):
        assert native._load() is None


def test_a_forked_process_starts_no_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    torch.manual_seed(0)
    model = mlp(6, 12, 12, 12, 2)
    assert {call.args[4] for call in assert_equals_torch(model, (6,))} == {2}
    monkeypatch.setattr(os, "getpid", os.getppid)
    assert {call.args[4] for call in assert_equals_torch(model, (6,))} == {1}


@pytest.mark.parametrize("policy", ["wong-kolter", "crown"])
def test_torch_takes_the_rows_that_are_too_large_for_the_budget(policy, problem):
    roomy, tight = (fastdual.bound(*problem, alpha=policy, memory=m) for m in (None, 1000))
    assert_close(tight.intermediate, roomy.intermediate)


def test_a_threads_memory_follows_the_window_and_not_the_map():
    radius, axis = torch.ones(1, 1, 500, 500), Axis(3, padding=1)
    stage = Stage("input", radius.shape[1:]), (None, None, radius)
    edge = Edge(0, 1, Kind.FILTER, axes=(axis, axis)), torch.ones(1, 1, 3, 3)
    parts = [radius.shape[1:], stage], [edge], radius
    expected = F.conv2d(radius, edge[1], padding=1).flatten(1)
    assert torch.equal(run_plan(*parts, memory=1 << 14), expected)
    assert run_plan(*parts, memory=1 << 8) is None
