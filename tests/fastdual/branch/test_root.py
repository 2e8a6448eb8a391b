"""The root's boxes: which neurons are tightened and when, and the LP that is built over them."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

import fastdual
from fastdual.branch import strategy
from fastdual.branch.tightening import tightened
from tests.networks import mlp, sample
from tests.sweep import some


class ReadTwice(nn.Module):
    """Two ReLUs read one layer, which follows a convolution with sparse rows."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(1, 2, 2), nn.Conv1d(2, 2, 2)
        self.left, self.right, self.last = nn.Linear(44, 8), nn.Linear(44, 8), nn.Linear(8, 1)

    def forward(self, x):
        z = self.second(self.first(x[:, None]).relu()).flatten(1)
        return self.last((self.left(z.relu()) + self.right(z.clone().relu())).relu())


def problem(kind, seed):
    torch.manual_seed(seed)
    model = ReadTwice() if kind == "read twice" else mlp(24, 24, 24, 24, 24, 1)
    model = model.double().requires_grad_(False)
    return model, fastdual.Ball(torch.randn(1, 24).double(), 0.3)


def first_splitter(model, region):
    """After it has bounded its root."""

    def stop(trees, *_, **__):
        raise InterruptedError(trees[0].splitter)

    with mock.patch.object(strategy, "run", stop), pytest.raises(InterruptedError) as stopped:
        fastdual.minimise(model, region, split="neurons", seconds=None)
    return stopped.value.args[0]


@pytest.mark.parametrize("kind", ["dense", "read twice"])
@pytest.mark.parametrize("seed", some(range(5), 2))
def test_a_tightened_root_has_the_lp_of_its_boxes(kind, seed):
    splitter = first_splitter(*problem(kind, seed))
    task, root = splitter.task, tightened(splitter.task, splitter.root, math.inf)
    afresh = replace(root, blocks={}).condensed(task.budget)
    assert root.ends
    assert kind != "dense" or root.lp.neurons < splitter.lp.neurons, "no neuron became stable"
    assert root.lp.blocks[0] is splitter.lp.blocks[0]
    for own, expected in zip(root.lp.blocks, afresh.lp.blocks, strict=True):
        for part, expected_part in zip(own, expected, strict=True):
            torch.testing.assert_close(part.to_dense(), expected_part.to_dense())


@pytest.mark.parametrize("seed", some(range(6), 2))
def test_only_the_costliest_neurons_are_tightened_at_first(seed):
    model, region = problem("dense", seed)
    splitter = first_splitter(model, region)
    among, more = splitter.costliest(0.5), splitter.costliest(0.95)
    assert 0 < sum(map(torch.sum, among.values())) < splitter.lp.neurons / 4
    root = tightened(splitter.task, splitter.root, math.inf, more)
    assert root.ends
    assert root.can_tighten
    points = sample(region, 2000).flatten(0, -2)
    for depth, (name, box) in enumerate(root.network.boxes.items()):
        old = splitter.root.network.boxes[name]
        has_moved = ((box.lower != old.lower) | (box.upper != old.upper))[0]
        assert not (has_moved & ~more[name]).any()
        assert not (among[name] & ~more[name]).any()
        z = model[: 2 * depth + 1](points)
        assert ((box.lower <= z) & (z <= box.upper)).all()


@pytest.mark.parametrize(("nearly_done", "expected"), [(0.0, [True, False]), (1.0, [True])])
def test_all_are_tightened_unless_the_search_is_nearly_done(nearly_done, expected):
    selective, deadlines = [], []

    def noted(task, root, deadline, among):
        selective.append(among is not None)
        return tightened(task, root, deadline, among)

    def one_step(trees, deadline, most_domains=math.inf, pause=None):
        if most_domains < math.inf:
            raise InterruptedError
        deadlines.append(deadline)
        trees[0].step(deadline)

    patches = {"tightened": noted, "run": one_step, "NEARLY_DONE": nearly_done}
    with mock.patch.multiple(strategy, **patches), pytest.raises(InterruptedError):
        fastdual.minimise(*problem("dense", 0), split="neurons", seconds=None)
    assert selective == expected
    assert deadlines[1:] == [math.inf], "a tree that may go on must not have its steps cut short"
