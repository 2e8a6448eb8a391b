"""The plan is data that the layers' contract decides, and the engine names no op."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastdual
from fastdual.boxes.plan import BoxMethod, BoxPlan, Rows
from fastdual.dual import Policy, Problem
from fastdual.layers import LAYERS, REGISTERED
from tests.networks import mlp

SOURCE = Path(fastdual.__file__).parent


def test_the_engine_names_no_op_and_no_built_in_layer():
    ops = LAYERS.keys() - REGISTERED.keys()
    classes = {LAYERS[op].__name__ for op in ops}
    named = set()
    for path in (SOURCE / "bounds.py", *SOURCE.glob("dual/*.py"), *SOURCE.glob("boxes/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.alias(name=word) if word in classes:
                    pass
                case ast.Attribute(attr=word) if word in {"op", *classes}:
                    pass
                case ast.Constant(value=word) if word in ops:
                    pass
                case _:
                    continue
            named.add((path.relative_to(SOURCE).as_posix(), word))
    shown_to_users = ("dual/rules.py", "op")  # a rule's site says which op it is at
    narrows_convolutions = ("boxes/rows/pruning.py", "Conv")  # to drop their dead channels
    assert named == {shown_to_users, narrows_convolutions}


def planned(model, shape, given=None, policy="crown", **options):
    x = torch.zeros(1, *shape)
    problem = Problem.of(fastdual.trace(model, x), fastdual.Ball(x, 1.0), None, None)
    method = BoxMethod(policy and Policy(policy), problem.given_boxes(given or {}), **options)
    return BoxPlan.of(problem, method), problem


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, {"0": None, "2": Rows.UNTIL_STABLE, "4": Rows.UNTIL_STABLE}),
        ({"with_intervals": True}, {"0": None, "2": Rows.RELAXED, "4": Rows.RELAXED}),
        ({"policy": None}, {"0": None, "2": None, "4": None}),
        ({"given": {"2": (-9, 9), "4": (-9, None)}}, {"0": None, "4": Rows.ALL}),
    ],
)
def test_the_rows_of_a_relu_network(options, rows):
    """The first layer's screen is exact, and a box that is given whole is not sought."""
    plan, _ = planned(mlp(3, 4, 4, 4, 2), (3,), **options)
    assert {name: node.rows for name, node in plan.nodes.items() if node.box} == rows
    assert plan.nodes["5"].screen is plan.nodes["6"].screen is None


def test_the_plan_says_which_neurons_are_worth_rows():
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3), nn.Tanh(), *mlp(3, 3, 2))
    plan, problem = planned(model, (3,))
    box = fastdual.Interval(torch.tensor([[-1.0, 1, 2]]), torch.tensor([[1.0, 2, 2]]))
    worth = {name: plan.needs_rows(name, box, problem.layers)[0].tolist() for name in "024"}
    assert worth == {"0": [False] * 3, "2": [True, True, False], "4": [True, False, False]}


def test_a_plan_stays_valid_when_the_weights_change():
    model = mlp(24, 8, 8, 2)
    before, _ = planned(model, (24,))
    for parameter in model.parameters():
        parameter.data.zero_()
    assert before.dense_chain == ("0", "2")
    assert planned(model, (24,))[0] == before


@pytest.mark.usefixtures("with_and_without_the_kernel")
def test_a_subclass_inherits_no_claim_about_its_matrix():
    class Doubled(LAYERS["linear"]):
        rows = fastdual.layers.Affine.rows

        def forward(self, z):
            return super().forward(2 * z)

        def transpose(self, v):
            return super().transpose(2 * v)

        def magnitude(self, radius):
            return super().magnitude(2 * radius)

    torch.manual_seed(0)
    model = mlp(24, 8, 8, 8, 2).double().requires_grad_(False)
    region = fastdual.Ball(torch.rand(2, 24).double(), 0.1)
    overridden = fastdual.bound(model, region, layers={"linear": Doubled})
    for layer in model[::2]:
        layer.weight *= 2
    assert_close(overridden.lower, fastdual.bound(model, region).lower)
