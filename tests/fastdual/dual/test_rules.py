"""Rules give any slopes on any entrywise layer, and the layer makes them sound."""

import copy
import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import fastdual
from fastdual import Optimizer, Rule, bound
from fastdual.layers import LAYERS, Curve
from tests.networks import Lambda, ends, interval, random_network, random_region, sample

CURVES = {
    "relu": nn.ReLU(),
    "leaky": nn.LeakyReLU(-0.3),
    "clamp": nn.Hardtanh(),
    "tanh": nn.Tanh(),
    "sigmoid": nn.Sigmoid(),
    "gelu": nn.GELU(),
    "exp": Lambda(torch.exp),
    "square": Lambda(torch.square),
    "reciprocal": Lambda(lambda x: (x + 4).reciprocal()),
    "negative reciprocal": Lambda(lambda x: (x - 8).reciprocal()),
    "sqrt": Lambda(lambda x: (x + 3).sqrt()),
    "rsqrt": Lambda(lambda x: (x + 4).rsqrt()),
}


def mlp(*activations):
    torch.manual_seed(0)
    layers = [part for own in activations for part in (own, nn.Linear(6, 6))]
    model = nn.Sequential(nn.Linear(4, 6), *layers).double()
    return model, fastdual.Ball(torch.randn(3, 4).double(), 0.8)


@pytest.fixture(scope="module", params=CURVES)
def curve(request):
    graph = fastdual.trace(nn.Sequential(CURVES[request.param]), torch.ones(1, 1))
    layers = graph.bind(torch.ones(1).double())
    name = next(k for k, layer in layers.items() if hasattr(layer, "offsets_of"))
    return graph, layers[name]


@given(st.floats(-3, 3), st.floats(0, 4), st.floats(-3, 3))
def test_the_offsets_of_any_slope_touch_the_curve(curve, lower, width, slope):
    graph, layer = curve
    x = torch.linspace(lower, lower + width, 4001, dtype=torch.float64)[:, None]
    z = graph.activations(x)[layer.node.inputs[0]]
    rest = layer.forward(z) - slope * z
    least, most = layer.offsets_of(z.new_full((1, 1), slope), z[:1], z[-1:])
    assert -1e-12 <= rest.min() - least <= 5e-3
    assert -1e-12 <= most - rest.max() <= 5e-3


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh(), nn.GELU()])
def test_the_chord_is_wong_kolter_and_none_is_crown(activation):
    case = mlp(activation, activation)
    for rule, policy in (lambda site: site.chord, "wong-kolter"), (lambda site: None, "crown"):
        ours, theirs = bound(*case, alpha=Rule(rule)), bound(*case, alpha=policy)
        assert_close((ours.lower, ours.upper), (theirs.lower, theirs.upper))


def test_a_slope_is_taken_as_it_is():
    """On [−1, 1] the lines 2z − 1 and −z + 2 enclose the ReLU."""
    b = bound(nn.Sequential(nn.ReLU()), interval(-1, 1), alpha=Rule(lambda site: (2, -1)))
    assert ends(b) == (-3, 3)
    assert b.slopes["0"].flatten().tolist() == [2, -1]


@pytest.mark.parametrize("family", ["dense", "convolutional", "residual"])
@pytest.mark.parametrize("recorded", [False, True])
def test_wild_slopes_are_sound_on_every_path(family, recorded):
    model, shape = random_network(family, 3, seed=4)
    region = random_region(shape, 0, batch=2)
    rule = Rule(lambda site: (3 * site.centre.sin(), -site.upper))
    with torch.set_grad_enabled(recorded):
        b = bound(model, region, alpha=rule)
        every = bound(model, region, alpha=rule, all_boxes=True)
    outputs = model(sample(region, 200).flatten(0, 1)).unflatten(0, (200, 2))
    assert ((b.lower - 1e-12 <= outputs) & (outputs <= b.upper + 1e-12)).all()
    assert_close(b.lower, every.lower)


def test_a_site_has_the_layer_its_box_its_centre_and_the_dual():
    (model, ball), sites = mlp(nn.Tanh(), nn.ReLU()), []
    ball = fastdual.Ball(ball.x, 0.8, clip=(-1, 9))
    b = bound(model, ball, alpha=Rule(sites.append), upper=False)
    assert [(s.name, s.op, s.dual is None) for s in sites] == [
        ("1", "tanh", True),
        ("3", "relu", False),
        ("1", "tanh", False),
    ]
    site, (lower, upper) = sites[-1], b.intermediate["0"]
    assert_close((site.lower[:, 0], site.upper[:, 0]), (lower, upper))
    assert_close(site.centre[:, 0], model[0](ball.x))
    assert_close(site.chord[:, 0], (upper.tanh() - lower.tanh()) / (upper - lower))
    assert_close(site.dual, fastdual.dual_pass(model, ball, None, b).v["1"])


@pytest.mark.parametrize("memory", [None, 1, 5000])
def test_slopes_that_follow_the_dual_can_be_passed_back(memory):
    case = mlp(nn.Sigmoid(), nn.ReLU())
    rule = Rule(lambda site: None if site.dual is None else site.chord * site.dual.cos())
    b = bound(*case, alpha=rule, memory=memory)
    assert b.slopes["1"].shape == (3, 6, 2, 6)
    assert_close(b.lower, bound(*case, alpha=rule).lower)
    assert_close(bound(*case, alpha=b.alpha, intermediate=b.intermediate).lower, b.lower)


def test_free_lines_are_saved_and_copied_and_a_change_in_place_is_followed(tmp_path):
    case = mlp(nn.Tanh())
    with torch.no_grad():
        b = bound(*case, alpha=Rule(lambda site: 0.9 * site.chord))
    torch.save(b.alpha, tmp_path / "alpha.pt")
    for alpha in torch.load(tmp_path / "alpha.pt", weights_only=True), copy.deepcopy(b).alpha:
        assert_close(bound(*case, alpha=alpha).lower, b.lower)
    assert_close(dataclasses.asdict(b)["alpha"], b.alpha)
    b.alpha["1"].fill_(0.5)
    assert_close(bound(*case, alpha=b.alpha).lower, bound(*case, alpha=dict(b.alpha)).lower)


def test_a_rule_is_no_box():
    with pytest.raises(ValueError, match=r"is a Rule; give \(lower, upper\)"):
        bound(*mlp(nn.Tanh()), intermediate={"0": Rule(lambda site: None)})


def test_rules_differ_by_layer():
    case = mlp(nn.Tanh(), nn.ReLU())
    by_name = bound(*case, alpha={"3": Rule(lambda site: site.chord)})
    by_op = bound(*case, alpha=Rule(lambda site: site.chord if site.op == "relu" else None))
    by_policy = bound(*case, alpha={"1": "crown", "3": lambda l, u: u / (u - l)})
    assert_close((by_name.lower, by_op.lower), (by_policy.lower, by_policy.lower))
    assert not torch.allclose(by_name.lower, bound(*case).lower)


def test_a_module_is_trained_through_the_bound():
    class Tilt(nn.Module):
        def __init__(self):
            super().__init__()
            self.by = nn.Parameter(torch.tensor([0.3, -0.2], dtype=torch.float64))

        def forward(self, site):
            return site.chord + self.by[0], site.chord + self.by[1]

    case, tilt = mlp(nn.GELU(), nn.Tanh(), nn.ReLU()), Tilt()

    def total(by):
        rule = Rule(lambda site: torch.func.functional_call(tilt, {"by": by}, (site,)))
        return bound(*case, alpha=rule, upper=False).lower.sum()

    assert torch.autograd.gradcheck(total, tilt.by)
    bound(*case, alpha=Rule(tilt)).lower.sum().backward()
    assert total(tilt.by + 1e-3 * tilt.by.grad.sign()) > total(tilt.by)


def test_a_users_curve_gets_offsets_from_its_own_lines():
    class Vee(Curve):
        def forward(self, z):
            return z.abs()

        def planes(self, lower, upper):
            return [(1, 0), (-1, 0)], [(0, torch.maximum(-lower, upper))]

    model, rule = Lambda(torch.abs), Rule(lambda site: (0.5, 1))
    assert ends(bound(model, interval(-2, 1), alpha=rule, layers={"abs": Vee})) == (-1, 5)
    assert LAYERS["abs"] is not Vee


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda site: math.nan, "NaN or infinite"),
        (lambda site: "crown", "is a str; return a tensor"),
        (lambda site: (1, 2, 3), "returned 3 slopes"),
        (lambda site: site.chord[:, 0], "shaped like site.lower"),
    ],
)
def test_a_bad_slope_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        bound(*mlp(nn.Tanh()), alpha=Rule(function))


def test_the_optimiser_moves_a_tangent_past_the_listed_ones():
    """eˣ − 2x is least at ln 2, where no listed tangent touches."""
    model, region = Lambda(lambda x: x.exp() - 2 * x), interval(-3, 1)
    b = bound(model, region, alpha="optimized")
    least = 2 - 2 * math.log(2)
    assert least - 0.02 < b.lower.item() <= least
    mixed = bound(model, region, alpha=dict(b.alpha))
    assert mixed.lower.item() < least - 0.1
    assert_close(bound(model, region, alpha=b.alpha).lower, b.lower)


@pytest.mark.parametrize("seed", range(2))
def test_the_optimisers_lines_attain_its_bound_where_crowns_were_the_best(seed):
    """The level line under two troughs lies between two entries of the table, or beyond it."""
    torch.manual_seed(seed)
    wave = Lambda(lambda z: (5 * z).sin())
    model = nn.Sequential(nn.Linear(3, 5), wave, nn.Linear(5, 4), wave, nn.Linear(4, 2)).double()
    ball = fastdual.Ball(torch.randn(8, 3).double(), 0.5)
    boxes = bound(model, ball, intermediate="interval").intermediate
    b = bound(model, ball, alpha=Optimizer(30), intermediate=boxes, upper=False)
    assert_close(fastdual.dual_pass(model, ball, None, b).objective, b.lower)


def test_the_optimiser_starts_from_a_rule():
    case, rule = mlp(nn.Tanh(), nn.ReLU()), Rule(lambda site: site.chord)
    first = bound(*case, alpha=rule)
    assert (bound(*case, alpha=Optimizer(3, start=rule)).lower > first.lower).all()
