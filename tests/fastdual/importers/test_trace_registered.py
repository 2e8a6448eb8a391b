"""A module or function that a user registers stays one node."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastdual import UnsupportedError, register, trace
from fastdual.layers import Affine, PiecewiseLinear, unregister
from fastdual.layers.registry import REGISTERED
from tests.fastdual.importers.module_cases import Function, assert_follows, weight


@pytest.fixture(autouse=True)
def _seeded_and_forgotten():
    torch.manual_seed(0)
    before = set(REGISTERED)
    yield
    for op in set(REGISTERED) - before:
        unregister(op)


class Vee(nn.Module):
    def __init__(self):
        super().__init__()
        self.corner, self.shape = weight(3), 2.0

    def forward(self, x):
        return self.shape * (x - self.corner).abs()


class VeeLayer(PiecewiseLinear):
    def forward(self, z):
        return self.node.options["shape"] * (z - self.weights["corner"]).abs()

    def kinks(self):
        return [self.weights["corner"]]


class Blend(nn.Module):
    def forward(self, a, b, share=0.5):
        """Export could not follow this."""
        return torch.from_numpy(np.add(share * a.detach().numpy(), b.detach().numpy()))


class BlendLayer(Affine):
    def forward(self, a, b):
        return self.node.options["share"] * a + b


class ShrinkLayer(PiecewiseLinear):
    def forward(self, z):
        return F.softshrink(z, self.node.options["lambd"])

    def kinks(self):
        return [-self.node.options["lambd"], self.node.options["lambd"]]


def outline(graph):
    return {name: node.op for name, node in graph.nodes.items() if node.op != "input"}


def test_alone_and_in_a_sequential_without_export(monkeypatch):
    register("vee", module=Vee)(VeeLayer)
    monkeypatch.setattr(torch.export, "export", None)
    x = torch.randn(2, 3)
    assert outline(assert_follows(Vee(), x)) == {"vee": "vee"}
    chain = nn.Sequential(nn.Linear(3, 3), Vee())
    assert outline(assert_follows(chain, x)) == {"0": "linear", "1": "vee"}


def test_modules_and_functions_inside_any_forward():
    register("vee", module=Vee)(VeeLayer)
    register("blend", module=Blend)(BlendLayer)
    register("shrink", function="softshrink")(ShrinkLayer)

    def forward(m, x):
        return m.blend(m.vee(m.vee(x)), b=F.softshrink(x) + F.softshrink(x, 0.1), share=0.3)

    graph = assert_follows(Function(forward, vee=Vee(), blend=Blend()), torch.randn(2, 3))
    assert outline(graph) == {
        **{"vee": "vee", "vee#2": "vee", "softshrink": "shrink", "softshrink#2": "shrink"},
        **{"add": "add", "blend": "blend"},
    }
    assert outline(assert_follows(Blend(), *torch.randn(2, 2, 3))) == {"blend": "blend"}


def test_a_module_that_works_in_place():
    class Floor(PiecewiseLinear):
        def forward(self, z):
            return z.relu()

        def kinks(self):
            return [0.0]

    def forward(m, x):
        y = 2 * x
        m.cut(y)
        return y

    register("floor", module=nn.Threshold)(Floor)
    module = Function(forward, cut=nn.Threshold(0, 0, inplace=True))
    assert outline(assert_follows(module, torch.randn(2, 3)))["cut"] == "floor"


def test_the_cache_notices_registrations():
    class Wrong(VeeLayer):
        def forward(self, z):
            return z.abs()

    module, x = Vee(), torch.randn(2, 3)
    register("vee", module=Vee)(VeeLayer)
    assert "vee" in outline(trace(module, x))
    register("vee", module=Vee)(Wrong)
    with pytest.raises(UnsupportedError, match="forward of the layer registered for vee"):
        trace(module, x)
    unregister("vee")
    assert "abs" in outline(trace(module, x))
