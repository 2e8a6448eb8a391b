"""A claim finds its layer by its value, and a tie never leads to a refutation."""

import pytest
import torch
from torch import nn

import crosscheck
import fastdual
from tests.networks import Lambda, linear


def heads(z):
    return z.unflatten(2, (2, 2)).transpose(1, 2)


def attention_weights(x, query, key):
    return (heads(query(x)) @ heads(key(x)).mT).softmax(-1)


@pytest.fixture(scope="module")
def attention():
    torch.manual_seed(0)
    parts = nn.Linear(4, 4), nn.Linear(4, 4)
    model = Lambda(lambda x, *own: (attention_weights(x, *own) @ heads(x)).flatten(1), *parts)
    return model.eval().requires_grad_(False), parts, torch.randn(2, 3, 4)


LAYOUTS = {
    "ours": lambda z: z,
    "flat": lambda z: z.flatten(),
    "heads in the batch": lambda z: heads(z).flatten(0, 1),
    "sequence first": lambda z: z.transpose(0, 1),
    "channels first": lambda z: z.mT,
}


def test_attention_is_audited_inside_in_any_layout(attention):
    model, parts, x = attention
    queries, weights = parts[0](x), attention_weights(x, *parts)
    radius = 0.01 * parts[0].weight.abs().sum(1).expand_as(queries)
    radius, wrong = radius.clone(), torch.zeros_like(queries)
    wrong[1, 2, 1] = 1e-3
    claims = {
        name: (laid(queries - radius + wrong), laid(queries + radius), laid(queries))
        for name, laid in LAYOUTS.items()
    }
    claims["weights"] = (weights.mT - 0.1, weights.mT + 0.1, weights.mT)
    result = crosscheck.audit(model, fastdual.Ball(x, 0.01), intermediate=claims)
    assert not result.unmatched
    for name, laid in LAYOUTS.items():
        own = result.intermediate[name]
        assert ((own.lower.status == "refuted") == (laid(wrong) > 0).numpy()).all()
        assert own.counts == {"proved": 47, "refuted": 1, "open": 0}
    assert result.intermediate["weights"].layer == "softmax"
    assert result.intermediate["weights"].status == "proved"


def test_a_relu_that_is_the_identity_at_the_centre_is_ambiguous_until_a_probe_is_given():
    model = nn.Sequential(linear([[1.0], [2.0]]), nn.ReLU(), linear([[1.0, 1.0]]))
    x = torch.tensor([[0.5]], dtype=torch.float64)
    region, after = fastdual.Ball(x, 1.0), model[:2](x).detach()
    # The tool's name for its ReLU is our name for the layer before it, where the claim is false.
    result = crosscheck.audit(model, region, intermediate={"0": (0, 3, after)})
    assert result.status == "open"
    assert "ambiguous: '0', '1' take this value" in result.unmatched["the box of '0'"]
    assert "1 name(s) matched no layer" in result.summary
    claim = {"0": (0, 3, after, model[:2](-x))}
    result = crosscheck.audit(model, region, intermediate=claim, probe=-x)
    assert (result.status, result.intermediate["0"].layer) == ("proved", "1")


@pytest.mark.parametrize(
    ("claim", "reason"),
    [
        (([[1.0, 2, 2, 3]],) * 3, "its ends are equal, as a constant's are"),
        ((-1e-3, 1e-3, [[0.0]]), "a value of 0 could be that of any node"),
        ((0, 3, [[[1.0, 2], [2, 3]]]), "fits in several orders of axes"),
        ((0, 3, [[1.0, 2, 2, 4]]), "no layer takes this value"),
        ((0, 3, [1.00002, 2, 2, 3]), "no layer takes this value"),
        ((0, 3), "no layer has this name"),
    ],
)
def test_what_cannot_be_placed_is_listed_and_keeps_the_status_open(claim, reason):
    model = nn.Sequential(linear([[1.0], [2], [3], [4]], [1, 2, 2, 3]))
    region = fastdual.Ball(torch.zeros(1, 1), 1.0)
    result = crosscheck.audit(model, region, lower=-9, intermediate={"theirs": claim})
    assert (result.status, result.outputs.status) == ("open", "proved")
    assert reason in result.unmatched["the box of 'theirs'"]
    assert reason in str(result)
