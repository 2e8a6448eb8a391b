"""Models with several outputs: joined in order, or chosen by name or position."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

import fastdual
from crosscheck.bridge.import_check import compare
from tests.onnx_models import ints, make_model, op, save, weights

Pair = namedtuple("Pair", "first second")
X = torch.tensor([[-1.0, 2.0], [3.0, -4.0], [0.5, 0.25]])


@dataclass
class Result:
    loss: None
    scores: torch.Tensor
    extra: dict


class Returns(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def nested(x):
    # The state has its batch on the second axis, as that of an LSTM does.
    state = torch.stack([2 * x, 3 * x])
    return Result(None, x.relu(), {"pair": Pair(state, -x[:, 0]), "list": [None, torch.ones(2)]})


def test_a_tuple_is_bounded_in_order():
    region = fastdual.Box(-torch.ones(1, 1), 2 * torch.ones(1, 1))
    found = fastdual.bound(Returns(lambda x: (x.relu(), -x)), region, alpha="zero")
    torch.testing.assert_close(found.lower, torch.tensor([[0.0, -2.0]]))
    torch.testing.assert_close(found.upper, torch.tensor([[2.0, 1.0]]))


def test_nested_outputs_have_names_shapes_and_places():
    graph = fastdual.trace(Returns(nested), X)
    assert {name: (out.shape, out.place) for name, out in graph.outputs.items()} == {
        "scores": ((2,), slice(0, 2)),
        "extra.pair.first": ((2, 1, 2), slice(2, 6)),
        "extra.pair.second": ((1,), slice(6, 7)),
        "extra.list.1": ((2,), slice(7, 9)),
    }
    expected = torch.cat([X.relu(), 2 * X, 3 * X, -X[:, :1], torch.ones(3, 2)], 1)
    assert torch.equal(graph(X), expected)
    assert torch.equal(graph.original(X), expected)


def test_outputs_are_chosen_by_name_or_position():
    model = Returns(nested)
    graph = fastdual.trace(model, X, outputs=["extra.pair", 1])
    assert list(graph.outputs) == ["extra.pair.first", "extra.pair.second", "scores"]
    assert torch.equal(graph.original(X), torch.cat([2 * X, 3 * X, -X[:, :1], X.relu()], 1))
    for choice, cause in (
        ("score", "no output 'score'; choose among 'scores', 'extra.pair.first'"),
        (3, "no output 3"),
        (0, "'loss' is a NoneType"),
        (["scores", 1], "twice"),
        ([], "give a name"),
    ):
        with pytest.raises(ValueError, match=cause):
            fastdual.trace(model, X, outputs=choice)


def test_a_label_is_left_out_only_beside_one_output():
    graph = fastdual.trace(Returns(lambda x: (x.argmax(1), -x)), X)
    assert torch.equal(graph(X), -X)
    assert "output '0' is a tensor of int64, so only '1' is bounded" in repr(graph)
    with pytest.raises(
        fastdual.UnsupportedError, match=r"'0' is a tensor of int64.* among '1', '2'"
    ):
        fastdual.trace(Returns(lambda x: (x.argmax(1), -x, x)), X)


def test_an_output_that_mixes_examples_is_refused():
    with pytest.raises(fastdual.UnsupportedError, match="mixes the examples"):
        fastdual.trace(Returns(lambda x: (x, x.mean(0))), X)


def with_three_outputs(batch):
    nodes = op("Relu", "x", out="r"), op("MatMul", "x", weights(2, 3), out="m")
    model = make_model((batch, 2), *nodes, op("ArgMax", "m", axis=1, out="k"), outputs=("r", "m"))
    model.graph.output.append(helper.make_tensor_value_info("k", TensorProto.INT64, None))
    return model


@pytest.mark.parametrize("batch", ["n", 1, 2])
def test_onnx_outputs(tmp_path, batch):
    path = save(tmp_path, with_three_outputs(batch))
    product = X @ torch.from_numpy(weights(2, 3))
    graph = fastdual.load_onnx(path, outputs=["m", 0])
    assert [(out.shape, out.place) for out in graph.outputs.values()] == [
        ((3,), slice(0, 3)),
        ((2,), slice(3, 5)),
    ]
    for run in graph, graph.original:
        torch.testing.assert_close(run(X), torch.cat([product, X.relu()], 1))
    assert compare(graph, [X]).agrees.all()
    with pytest.raises(fastdual.UnsupportedError, match="'k' is a tensor of int64"):
        fastdual.load_onnx(path)
    model = onnx.load(path)
    del model.graph.output[0]
    graph = fastdual.load_onnx(save(tmp_path, model))
    torch.testing.assert_close(graph.original(X), product)
    assert graph.notes == ("output 'k' is a tensor of int64, so only 'm' is bounded",)


def test_an_onnx_output_may_have_its_batch_second_but_not_mix_it(tmp_path):
    stacked = op("Unsqueeze", "x", ints(0), out="u"), op("Mul", "u", weights(2, 1, 1), out="z")
    model = make_model(("n", 2), op("Neg", "x"), *stacked, outputs=("y", "z"))
    graph = fastdual.load_onnx(save(tmp_path, model))
    a, b = np.ravel(weights(2, 1, 1))
    for run in graph, graph.original:
        torch.testing.assert_close(run(X), torch.cat([-X, a * X, b * X], 1))
    mean = op("ReduceMean", "x", axes=[0], out="z")
    model = make_model(("n", 2), op("Neg", "x"), mean, outputs=("y", "z"))
    with pytest.raises(fastdual.UnsupportedError, match="mixes the examples"):
        fastdual.load_onnx(save(tmp_path, model))
