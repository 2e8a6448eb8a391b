"""A traced graph computes what its module does, under the names that users expect."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from fastdual.importers.torch import sequential, state
from fastdual.importers.torch.tracing import trace
from tests.fastdual.importers.module_cases import (
    CASES,
    IMAGE,
    SERIES,
    STOCK,
    Function,
    trained,
    weight,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def row_by_row(module, x):
    return torch.cat([module(row.clone()) for row in x.split(1)])


def assert_same(graph, module, x):
    assert_close(graph(x), row_by_row(module, x), rtol=1e-11, atol=1e-11)
    assert_close(graph.original(x), graph(x), rtol=1e-11, atol=1e-11)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", CASES)
def test_graph_follows_its_module(name):
    network, shape = CASES[name]()
    module = nn.Sequential(network[2])  # the layers around it would double the time to export
    graph = trace(module, randn(2, *shape).float())  # traced in float32, and used in float64
    module.double()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    assert_same(graph, module, randn(1, *shape))
    x = 3 * randn(3, *shape)
    assert_same(graph, module, x)

    parameters = [x.requires_grad_(), *module.parameters()]
    ours, theirs = (
        torch.autograd.grad(y.square().sum(), parameters, materialize_grads=True)
        for y in (graph(x), row_by_row(module, x))
    )
    assert_close(ours, theirs)
    with torch.device("meta"):
        assert graph(x).device == x.device


@pytest.mark.parametrize("name", CASES)
def test_no_case_is_hidden_behind_dead_relus(name):
    network, shape = CASES[name]()
    assert row_by_row(network, torch.randn(20, *shape)).std(0).max() > 1e-4


def test_both_paths_give_the_same_graph(monkeypatch):
    def build():
        """Several stock cases in one chain, since each export takes a while."""
        layers, width = [], 3
        for name in ("conv_reflect", "avg_pool2d", "relu_in_place", "repeated"):
            shape, make = STOCK[name]
            body = nn.Sequential(nn.Unflatten(1, shape), make(), nn.Dropout(), nn.Flatten()).eval()
            size = torch.Size(shape).numel()
            layers += [nn.Linear(width, size), body]
            width = body(torch.zeros(1, size)).shape[1]
        return nn.Sequential(*layers).eval()

    def outline(graph):
        return [(n.name, n.op, n.shape, n.inputs, n.source) for n in graph.nodes.values()]

    direct = trace(build(), randn(1, 3))
    monkeypatch.setattr(sequential, "is_plain", lambda _: False)
    assert outline(trace(build(), randn(1, 3))) == outline(direct)


def test_stock_layers_lower_alike_when_exported():
    layers = [make() for shape, make in STOCK.values() if shape in (SERIES, IMAGE)]
    ranks = [len(shape) for shape, _ in STOCK.values() if shape in (SERIES, IMAGE)]

    def side_by_side(m, *inputs):
        pairs = zip(m.layers, ranks, strict=True)
        return torch.cat([layer(inputs[rank - 2]).flatten(1) for layer, rank in pairs], 1)

    module = Function(side_by_side, layers=nn.ModuleList(layers)).eval().double()
    inputs = randn(3, *SERIES), randn(3, *IMAGE)
    assert_close(trace(module, inputs)(*inputs), module(*inputs))


def test_stock_layers_need_no_export():
    script = """
import sys, torch
from fastdual.importers.lower import lowering
from fastdual.importers.lower.builder import Builder
from fastdual.importers.torch.tracing import trace
from tests.fastdual.importers.module_cases import CASES, STOCK
for name in STOCK:
    module, shape = CASES[name]()
    trace(module, torch.zeros(1, *shape))
x = Builder().input("x", (2, 2), (1, 2, 2))
lowering.concat([x, lowering.matmul(x, x)], 1)  # as ONNX files need
assert not {"torch._dynamo", "sympy", "fastdual.importers.torch.export"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3])


@st.composite
def spatial_layers(draw):
    rank = draw(st.integers(1, 2))

    def sizes(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    kind = draw(st.sampled_from(["Conv", "Same", "ConvTranspose", "AvgPool", "AdaptiveAvgPool"]))
    layer = getattr(nn, f"{'Conv' if kind == 'Same' else kind}{rank}d")
    kernel, stride, padding, dilation = sizes(1, 4), sizes(1, 3), sizes(0, 2), sizes(1, 3)
    groups = draw(st.sampled_from([1, 2]))
    mode = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    arguments = {
        "Conv": (2, 4, kernel, stride, padding, dilation, groups, True, mode),
        "Same": (2, 4, kernel, 1, "same", dilation, groups, True, mode),
        "ConvTranspose": (2, 4, kernel, stride, padding, sizes(0, 2), groups, True, dilation),
        "AvgPool": (kernel, stride, padding, draw(st.booleans()), draw(st.booleans())),
        "AdaptiveAvgPool": (sizes(1, 5),),
    }
    return nn.Sequential(layer(*arguments[kind])).double(), (2, *sizes(1, 8))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(spatial_layers())
def test_convolution_and_pooling_geometry(case):
    module, shape = case
    x = randn(2, *shape)
    try:
        assume(module(x).numel() > 0)
    except RuntimeError:
        assume(False)
    assert_same(trace(module, x), module, x)


def test_nodes_hold_what_forward_hooks_see():
    def block(m, x):
        return m.relu(m.fc(x)) + m.scale(x)

    inner = Function(
        block,
        fc=nn.Linear(4, 4),
        relu=nn.ReLU(inplace=True),
        scale=Function(lambda m, x: ((x - 1).relu() / 2).clone()),
    )
    module = Function(lambda m, x: m.block(m.flat(x)).relu(), flat=nn.Flatten(), block=inner)
    x = randn(3, 2, 2)
    values = trace(module.double(), x).activations(x)
    assert list(values) == [
        *("input", "flat", "block.fc", "block.relu", "block.scale.sub", "block.scale.relu"),
        *("block.scale", "block.add", "relu"),
    ]
    seen = {}
    for name in ("flat", "block.fc", "block.relu", "block.scale"):
        module.get_submodule(name).register_forward_hook(
            lambda _, inputs, y, name=name: seen.update({name: y.clone()})
        )
    module(x)
    assert_close({name: values[name] for name in seen}, seen)


def test_several_inputs():
    module = Function(lambda m, a, b, unused: {"y": m.fc(a) - b[:, None]}, fc=nn.Linear(3, 2))
    inputs = randn(4, 3), randn(4), randn(4, 1)
    graph = trace(module.double(), inputs)
    assert graph.inputs == ("input0", "input1", "input2")
    assert_close(graph(*inputs), module(*inputs)["y"])
    assert_close(graph.original(*inputs), graph(*inputs))


DIFFERENCES = {
    "no output axis": lambda m, x: x[:, 0] - x[:, 1],
    "squeezed": lambda m, x: (x[:, :1] - x[:, 1:]).squeeze(),
    "first row only": lambda m, x: x.view(1, -1)[:, 0] - x.view(1, -1)[:, 1],
    "batch axis last": lambda m, x: torch.stack([x[:, 0] - x[:, 1]] * 2),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_batch_conventions(name):
    x = randn(2, 2)
    graph = trace(Function(DIFFERENCES[name]), x)
    for y in graph(x), graph.original(x):
        assert y.shape == (2, *graph.nodes[graph.output].shape)
        assert (y.reshape(2, -1) == x[:, :1] - x[:, 1:]).all()


def test_tracing_leaves_no_mark():
    def forward(m, x):
        m.calls += 1
        m.last = x
        m.history.append(x)
        return m.norm(x.sub_(1).relu_())

    module = Function(forward, calls=0, history=[], norm=trained(nn.BatchNorm1d(3))).eval()
    x = torch.randn(2, 3)
    tensors = module.state_dict(keep_vars=True)
    before = x.clone(), torch.get_rng_state(), module.norm.running_mean.clone()
    graph = trace(module, x)
    module.train()
    assert_close(graph.original(x), graph(x))
    assert_close((x, torch.get_rng_state(), module.norm.running_mean), before, rtol=0, atol=0)
    assert (module.calls, module.history, hasattr(module, "last")) == (0, [], False)
    assert module.norm.training
    assert not state.has_hooks(module.norm)
    assert all(t is tensors[name] for name, t in module.state_dict(keep_vars=True).items())


def test_a_leading_in_place_relu_spares_the_input():
    x = -torch.ones(2, 3)
    trace(nn.Sequential(nn.ReLU(inplace=True)), x).original(x)
    assert (x == -1).all()


@contextmanager
def meta_by_default():
    torch.set_default_device("meta")
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("name", ["avg_pool2d", "made_constants"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, meta_by_default])
def test_a_graph_traced_in_any_mode_can_be_trained(name, mode):
    network, shape = CASES[name]()
    module = network[:3]
    x = torch.randn(2, *shape)
    with mode():
        graph = trace(module, x.clone())
        assert trace(module, x) is graph
        assert_close(graph(x), graph.original(x))
    graph(x).sum().backward()
    assert module[0].weight.grad is not None


ROUNDING = {
    "cancellation": (lambda m, x: (x + 1e5) / 3 - 1e5 / 3, lambda x: x / 3),
    "overflow": (lambda m, x: 1 - (1e30 * (1e30 * x).relu()).relu(), lambda x: 1 - 1e60 * x.relu()),
    "float32 inside": (lambda m, x: (x.float() / 3).double(), lambda x: x / 3),
}


@pytest.mark.parametrize("name", ROUNDING)
def test_rounding_is_not_taken_for_a_difference(name):
    dtype = torch.float64 if name == "float32 inside" else torch.float32
    function, over_the_reals = ROUNDING[name]
    graph = trace(Function(function), torch.randn(1, 8, dtype=dtype))
    x = torch.randn(3, 8, dtype=torch.float64)
    assert_close(graph(x), over_the_reals(x), rtol=1e-10, atol=1e-10)


def test_tensors_without_a_name_follow_edits():
    outside = weight(3, 3)
    module = Function(lambda m, x: F.linear(x, outside) * m.scales[0], scales=[torch.rand(3)])
    x = torch.randn(2, 3)
    graph = trace(module, x)
    module.scales[0].mul_(2)
    assert_close(graph(x), module(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_by_hook():
    module = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2))).double()
    graph = trace(module, randn(1, 3))
    with torch.no_grad():
        module[0].weight_g.mul_(2)
    assert_same(graph, module, randn(3, 3))
