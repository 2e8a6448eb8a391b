"""Layers that users register for ONNX nodes."""

import pytest
import torch
import torch.nn.functional as F
from onnx import helper

import fastdual
from fastdual.importers.onnx_file import load_onnx
from fastdual.layers import Affine, Smooth, register, unregister
from tests.onnx_models import assert_matches_runtime, make_model, op, save, weights

ROW = ("n", 4)
X = torch.from_numpy(weights(3, 4))


class Elu(Smooth):
    curvature = 1.0

    def forward(self, z):
        return F.elu(z, self.node.options["alpha"])


class Project(Affine):
    def forward(self, z):
        return z @ self.weights["1"] * self.node.options["gain"]


class Slanted(Affine):
    def forward(self, z):
        return z * self.weights["slope"]


@pytest.fixture
def registered():
    def add(layer, node_type):
        register("mine", onnx=node_type)(layer)

    yield add
    unregister("mine")


@pytest.mark.parametrize("attributes", [{}, {"alpha": 0.5}])
def test_attributes_and_their_defaults_are_options(attributes, registered, tmp_path):
    path = save(tmp_path, make_model(ROW, op("Elu", "x", **attributes)))
    assert load_onnx(path).nodes["y"].op == "elu"
    registered(Elu, "Elu")
    graph = assert_matches_runtime(path)
    assert graph.nodes["y"].op == "mine"
    assert graph.nodes["y"].options == {"alpha": attributes.get("alpha", 1.0)}


def test_registered_layer_is_bounded(registered, tmp_path):
    registered(Elu, "Elu")
    graph = load_onnx(save(tmp_path, make_model(ROW, op("Elu", "x"))))
    bounds = fastdual.bound(graph, fastdual.Box(X - 0.01, X + 0.01))
    assert (bounds.lower <= F.elu(X - 0.01) + 1e-6).all()
    assert (bounds.lower >= F.elu(X - 0.01) - 1e-3).all()


def test_weights_have_the_names_of_the_standard_and_original_ignores_the_layer(
    registered, tmp_path
):
    registered(Slanted, "PRelu")
    graph = load_onnx(save(tmp_path, make_model(ROW, op("PRelu", "x", weights(4)))))
    slope = torch.from_numpy(weights(4))
    torch.testing.assert_close(graph(X), X * slope)
    torch.testing.assert_close(graph.original(X), F.prelu(X, slope))


@pytest.mark.parametrize("node_type", ["Project", "com.example.Project"])
@pytest.mark.parametrize("shape", [ROW, (1, 4), (2, 4), (4,)], ids=str)
def test_op_of_another_domain_may_change_the_shape(node_type, shape, registered, tmp_path):
    registered(Project, node_type)
    model = make_model(shape, op("Project", "x", weights(4, 2), domain="com.example", gain=2.0))
    model.opset_import.append(helper.make_opsetid("com.example", 1))
    graph = load_onnx(save(tmp_path, model))
    expected = 2 * X @ torch.from_numpy(weights(4, 2))
    torch.testing.assert_close(graph(X), expected)
    torch.testing.assert_close(graph.original(X), expected)


def test_local_function_stays_one_node_and_original_runs_its_body(registered, tmp_path):
    registered(Elu, "Block")
    model = make_model(ROW, op("Block", "x", domain="local", alpha=1.0))
    body = [helper.make_node("Relu", ["a"], ["b"])]
    model.functions.append(
        helper.make_function("local", "Block", ["a"], ["b"], body, model.opset_import, ["alpha"])
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    graph = load_onnx(save(tmp_path, model))
    torch.testing.assert_close(graph(X), F.elu(X))
    torch.testing.assert_close(graph.original(X), X.relu())
