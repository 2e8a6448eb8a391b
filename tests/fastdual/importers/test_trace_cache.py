"""`trace` reuses a graph for as long as it is right, and no longer."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastdual.graph.errors import UnsupportedError
from fastdual.importers.torch.tracing import trace
from tests.fastdual.importers.module_cases import CASES, Function

X = torch.linspace(-2, 2, 36).reshape(3, 2, 6)


def chain():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 2, 2), nn.BatchNorm1d(2), nn.Sequential(nn.ReLU())).eval()


def reload(module):
    state = {name: t + torch.randint_like(t, 1, 4) for name, t in module.state_dict().items()}
    module.load_state_dict(state, assign=True)


STRUCTURAL_EDITS = {
    "replaced": lambda m: m[2].__setitem__(0, nn.Identity()),
    "added": lambda m: m[2].append(nn.Linear(5, 1)),
    "stride": lambda m: setattr(m[0], "stride", (2,)),
    "eps": lambda m: setattr(m[1], "eps", 1.0),
    "no bias": lambda m: setattr(m[0], "bias", None),
    "shape": lambda m: setattr(m[0], "weight", nn.Parameter(torch.randn(2, 2, 3))),
    "hook": lambda m: m[0].register_forward_hook(lambda _, inputs, y: -y),
    "patched": lambda m: setattr(m[2][0], "forward", torch.neg),
}


@pytest.mark.parametrize("name", STRUCTURAL_EDITS)
def test_a_new_structure_gives_a_new_graph(name):
    module = chain()
    stale = trace(module, X)
    STRUCTURAL_EDITS[name](module)
    graph = trace(module, X)
    assert graph is not stale
    assert_close(graph(X), module(X))


def test_a_global_hook_is_seen():
    module = chain()
    trace(module, X)

    def negate(layer, inputs, y):
        return -y if isinstance(layer, nn.ReLU) else None

    with nn.modules.module.register_module_forward_hook(negate):
        assert_close(trace(module, X)(X), module(X))


def test_training_mode_is_seen():
    module = chain()
    trace(module, X)
    with pytest.raises(UnsupportedError, match="training mode"):
        trace(module.train(), X)


@pytest.mark.parametrize("name", ["batch_norm2d", "tied", "normalise"])
def test_new_values_keep_the_graph(name):
    module, shape = CASES[name]()
    x = torch.randn(3, *shape)
    graph = trace(module, x)
    reload(module)  # which also unties weights
    if name == "normalise":
        module[2].std = torch.tensor([3.0, -1.0])
    assert_close(graph(x), module(x))
    assert trace(module, x[:1].double()) is graph


def test_indices_follow_edits():
    module = Function(lambda m, x: x[..., m.order], buffers={"order": torch.tensor([0, 1])})
    graph = trace(module, X)
    module.order[0] = 5
    assert_close(graph(X), X[..., [5, 1]])


def test_each_input_shape_has_its_graph():
    module = chain()
    wide, narrow = trace(module, X), trace(module, X[..., :4])
    assert (wide.input_shapes, narrow.input_shapes) == (((2, 6),), ((2, 4),))
    assert trace(module, X) is wide


def test_attributes_and_globals_are_seen():
    settings = {"shift": 1.0}
    module = Function(lambda m, x: x * m.scale + settings["shift"], scale=1.0)
    trace(module, X)
    module.scale = 1.0000001  # too small a change for a comparison to notice
    assert (trace(module, X)(X.double()) == X.double() * module.scale + 1).all()
    settings["shift"] = 2.0
    assert_close(trace(module, X)(X), module(X))


@pytest.mark.parametrize("name", ["linear", "weight_norm"])
def test_only_a_graph_keeps_its_module_alive(name):
    module, shape = CASES[name]()
    module = module[2:3]
    attributes = set(vars(module))
    graph = trace(module, torch.zeros(1, *shape))
    assert set(vars(module)) == attributes
    alive = weakref.ref(module)
    del module
    gc.collect()
    assert alive() is not None
    del graph
    gc.collect()
    assert alive() is None
