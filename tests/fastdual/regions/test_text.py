"""Regions for text hold what they promise, and no more."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastdual import bound, substitution_box, token_ball

IDS = torch.tensor([[0, 1, 2], [3, 1, 1]])
SUBSTITUTES = {0: [4, 5], 1: {6}, 3: []}
CHOSEN = torch.tensor([[True, False, True], [False, True, False]])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("p", "q"), [(math.inf, 1), (2, 2), (1, math.inf)])
@pytest.mark.parametrize("positions", [CHOSEN, [[0, -1], [1]]], ids=["booleans", "lists"])
def test_a_ball_moves_only_the_chosen_tokens(p, q, positions):
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 2)).double()
    x, eps = torch.randn(2, 3, 4, dtype=torch.float64), torch.tensor([0.5, 2.0]).double()
    moving = model[1].weight.view(2, 3, 4) * CHOSEN[:, None, :, None]
    reach = eps[:, None] * moving.flatten(2).norm(q, 2)
    bounds = bound(model, token_ball(x, positions, eps, p))
    assert_close((bounds.lower, bounds.upper), (model(x) - reach, model(x) + reach))


def test_positions_shared_by_all_examples():
    x = torch.randn(2, 3, 4)
    for positions, moving in (([0, 1], [True, True, False]), ([], [False] * 3)):
        lower, upper = token_ball(x, positions, 0.1, p=2).hull()
        assert torch.equal(upper > lower, torch.tensor(moving)[:, None].expand_as(x))


def test_the_box_is_the_hull_of_all_substitutions_and_bounds_hold_on_them():
    embedding = nn.Embedding(7, 4)
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Softmax(1), nn.Flatten(), nn.Linear(12, 2))
    box = substitution_box(embedding, IDS, SUBSTITUTES)
    bounds = bound(model, box)
    for example, ids in enumerate(IDS.tolist()):
        sentences = itertools.product(*([own, *SUBSTITUTES.get(own, ())] for own in ids))
        x = embedding(torch.tensor(list(sentences)))
        assert_close((box.lower[example], box.upper[example]), (x.amin(0), x.amax(0)))
        y = model(x)
        assert ((bounds.lower[example] <= y) & (y <= bounds.upper[example])).all()
    assert torch.autograd.grad(bounds.lower.sum(), embedding.weight)[0][6].abs().sum() > 0


def test_substitutes_by_place_and_at_chosen_positions():
    table = torch.randn(7, 4)
    by_place = torch.tensor([[[4, 5], [-1, -1], [-1, -1]], [[-1, -1], [-1, 6], [-1, -1]]])
    expected = substitution_box(table, IDS, SUBSTITUTES, positions=CHOSEN)
    assert_close(tuple(substitution_box(table, IDS, by_place)), tuple(expected))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: token_ball(x, [3], 0.1), "position is outside"),
        (lambda x: token_ball(x, [[0], [1], [2]], 0.1), "3 lists"),
        (lambda x: token_ball(x, [0.5], 0.1), "give integers"),
        (lambda x: token_ball(x, CHOSEN.T, 0.1), r"give \(2, 3\)"),
        (lambda x: token_ball(x[0], [0], 0.1), "tokens, width"),
        (lambda x: substitution_box(x[0], IDS, {}), "id is outside"),
        (lambda x: substitution_box(nn.Embedding(5, 2), IDS, SUBSTITUTES), "substitute is outside"),
        (lambda x: substitution_box(nn.Embedding(7, 2), IDS, IDS), "count"),
        (lambda x: substitution_box(nn.Embedding(7, 2, max_norm=1), IDS, {}), "more than look"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make(torch.randn(2, 3, 4))
