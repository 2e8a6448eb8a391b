"""Weights that are mostly 0 give the bounds of their dense form, in a file and in a module."""

import copy

import pytest
import torch
from torch import nn

import fastdual
from fastdual import Ball, bound
from fastdual.layers import Linear

WIDTH = 512


class Dense(Linear):
    """A subclass never looks for zeros."""


def pruned() -> nn.Sequential:
    torch.manual_seed(0)
    wide = [nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
    model = nn.Sequential(nn.Linear(WIDTH // 4, WIDTH), nn.ReLU(), *wide, nn.Linear(WIDTH, 2))
    with torch.no_grad():
        for layer in wide[::2]:
            layer.weight.mul_(20 * (torch.rand(WIDTH, WIDTH) < 0.005))
    return model.double().eval()


def ball() -> Ball:
    x = torch.randn(3, WIDTH // 4, generator=torch.Generator().manual_seed(1))
    return Ball(x.double(), 0.01)


def assert_same(found: fastdual.Bounds, expected: fastdual.Bounds) -> None:
    torch.testing.assert_close((found.lower, found.upper), (expected.lower, expected.upper))


@torch.no_grad()
def test_a_module_is_searched_for_zeros_on_each_call():
    model = pruned()
    graph = fastdual.trace(model, ball().x)
    for is_sparse in True, False:
        assert graph.bind(ball().x)["2"].matrix_form().is_sparse == is_sparse
        assert_same(bound(graph, ball()), bound(graph, ball(), layers={"linear": Dense}))
        model[2].weight.add_(0.001)


@torch.no_grad()
def test_a_graph_that_ends_in_one_answers_contiguously():
    assert fastdual.trace(pruned()[:3], ball().x)(ball().x).is_contiguous()


def test_gradients_reach_the_zeros():
    model, gradients = pruned(), []
    for layers in None, {"linear": Dense}:
        lower = bound(model, ball(), upper=False, layers=layers).lower
        gradients.append(torch.autograd.grad(lower.sum(), model[2].weight)[0])
    torch.testing.assert_close(*gradients)
    assert gradients[0][model[2].weight == 0].any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@torch.no_grad()
def test_a_file_keeps_only_the_nonzero_entries(tmp_path):
    model = pruned()
    torch.onnx.export(copy.deepcopy(model), (ball().x[:1],), tmp_path / "net.onnx", dynamo=False)
    graph = fastdual.load_onnx(tmp_path / "net.onnx")
    node = graph.nodes["/2/Gemm"]
    assert (node.op, *node.weights["weight"].shape) == ("sparse", model[2].weight.count_nonzero())
    expected = bound(model, ball(), layers={"linear": Dense})
    for outward in False, True:
        assert_same(bound(graph, ball(), outward=outward), expected)
    own = graph.bind(ball().x, {"linear": Dense})["/2/Gemm"]
    assert type(own) is Dense
    assert torch.equal(own.weights["weight"], model[2].weight.to(ball().x))
    assert_same(bound(graph, ball(), layers={"linear": Dense}), expected)
    optimizer = fastdual.Optimizer(steps=3)
    assert (
        bound(graph, ball(), None, optimizer, intermediate="crown").lower > expected.lower
    ).all()
