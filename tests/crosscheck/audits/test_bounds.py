"""Claims on outputs and inner nodes end proved, refuted or open, and a witness is real."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import crosscheck
import fastdual
from tests.networks import Lambda, interval, linear, mlp
from tests.sweep import some


def shifted_relu(shift, dtype=torch.float32):
    return nn.Sequential(nn.ReLU(), linear([[1.0]], [shift], dtype))


def random_problem(seed=0, batch=2, eps=0.3, p=math.inf, inputs=4):
    torch.manual_seed(seed)
    model, x = mlp(inputs, 6, 6, 2), torch.randn(batch, inputs)
    return model, fastdual.Ball(x, eps, p) if p else fastdual.Ball(x, 1, 0, clip=(-4, 4))


@pytest.mark.parametrize("seed", some(range(12), 12))
@pytest.mark.parametrize("activation", some([nn.ReLU, nn.Tanh, nn.GELU], 2))
def test_thousands_of_honest_float32_boxes_are_proved(activation, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(50, 200), activation(), nn.Linear(200, 3))
    region = fastdual.Ball(100 * torch.randn(3, 50), 0.01)  # large terms cancel in each neuron
    theirs = fastdual.bound(model, region, all_boxes=True)
    result = crosscheck.audit(model, region, None, theirs.lower, theirs.upper, theirs.intermediate)
    assert result.counts == {"proved": 2736, "refuted": 0, "open": 0}
    assert result
    first = result.intermediate["0"]
    assert (first.lower.claimed > first.lower.proved + 1e-6).any()  # so the tolerance was needed
    assert first.ratio == pytest.approx(1, abs=1e-3)


def test_a_neuron_that_is_seldom_on_keeps_its_inputs_rounding_through_later_layers():
    model = nn.Sequential(linear([[1.0] * 100], [-99.0], torch.float32), nn.ReLU(), nn.AvgPool1d(1))
    model.insert(2, nn.Unflatten(1, (1, 1)))
    region = fastdual.Ball(torch.zeros(1, 100), 1.0)
    assert crosscheck.audit(model, region, upper=np.float32(1 - 2e-5))


def test_an_exact_image_of_a_gelu_is_proved_although_ours_comes_from_a_grid():
    model = nn.Sequential(linear([[0.1] * 20]), nn.GELU(), linear([[1.0]]))
    region = fastdual.Ball(torch.zeros(1, 20), 1.0)
    assert crosscheck.audit(model, region, intermediate={"1": (-0.169972, 2)}, seconds=2)


@pytest.mark.parametrize("p", some([math.inf, 1, 2, 0], 2))
def test_a_refutation_has_an_input_of_the_region_and_the_size_of_the_error(p):
    model, ball = random_problem(p=p)
    c = torch.tensor([[1.0, -1.0]])
    at_centre = (model(ball.x) @ c.T).detach()
    result = crosscheck.audit(model, ball, c, upper=at_centre + torch.tensor([[9.0], [1e-3]]))
    assert result.status == "refuted"
    assert not result
    assert result.outputs.upper.status.tolist() == [["proved"], ["refuted"]]
    assert (result.fault.side, result.fault.index) == ("upper", (1, 0))
    (x,) = map(torch.tensor, result.outputs.upper.witness(1, 0))
    assert torch.linalg.vector_norm(x - ball.x[1], p) <= ball.eps
    excess = (model(x.float()) @ c.T - at_centre[1] - 1e-3).item()
    assert result.fault.error == pytest.approx(excess, abs=1e-6)
    assert excess > 1e-3
    with pytest.raises(ValueError, match="is proved, and has no witness"):
        result.outputs.upper.witness(0, 0)


@pytest.mark.parametrize("inputs", [1, 20])  # by splitting, and by the MILP
def test_a_claim_beyond_the_lp_is_proved_and_without_time_is_open(inputs):
    first, last = linear([[1 / inputs] * inputs] * 2), linear([[1, -1]])
    model, region = (
        nn.Sequential(first, nn.ReLU(), last),
        fastdual.Ball(torch.zeros(1, inputs), 1.0),
    )
    assert crosscheck.audit(model, region, lower=-0.01).status == "proved"
    result = crosscheck.audit(model, region, lower=-0.01, seconds=0)
    assert result.status == "open"
    assert result.outputs.lower.proved.item() < -0.4
    assert result.outputs.lower.reached.item() == 0
    assert "is open: the true one is in [" in str(result)


@pytest.mark.parametrize("tolerance", [None, 1.0])
@pytest.mark.parametrize(("claim", "shift"), [(1e-4, -1e-4), (0.0, -1e-20), (1e-20, -1e-20)])
def test_no_tolerance_covers_a_change_of_sign(claim, shift, tolerance):
    model, region = shifted_relu(shift), interval(-1, 1, torch.float32)
    result = crosscheck.audit(model, region, lower=np.float32(claim), tolerance=tolerance)
    assert result.fault.error == pytest.approx(claim - shift)


def test_an_inner_sign_is_refuted_unless_rounding_explains_it_and_is_never_proved():
    model = nn.Sequential(linear([[1.0]], [1.0], torch.float32), nn.ReLU())
    region = interval(-1 - 2**-23, 1, torch.float32)

    def status(lower):
        box = {"0": (torch.tensor(lower), None)}
        return crosscheck.audit(model, region, intermediate=box, seconds=0.3).status

    assert [status(-1e-7), status(1e-7), status(1e-4)] == ["proved", "open", "refuted"]


def test_the_tolerance_follows_the_dtype_unless_it_is_given():
    model, region = shifted_relu(1.0, torch.float64), interval(-1, 1)

    def status(error, dtype, **options):
        return crosscheck.audit(model, region, lower=dtype(1 + error), **options).status

    assert status(5e-7, np.float32) == status(1e-12, np.float64) == "proved"
    assert status(5e-5, np.float32) == status(5e-7, np.float64) == "refuted"
    assert status(5e-5, np.float32, tolerance=1e-4) == "proved"
    assert status(5e-7, np.float32, tolerance=1e-8) == "refuted"


@pytest.mark.parametrize(
    ("f", "box", "side", "claim", "status"),
    [
        (torch.exp, (0, 25), "lower", 1000, "open"),
        (torch.reciprocal, (1e-8, 1), "lower", 5, "open"),
        (lambda x: x.relu() + (x - 1e9).relu(), (0, 1), "upper", 0.1, "open"),
        (torch.floor, (1, 5), "upper", 1, "refuted"),
        (lambda x: (x - 0.5).sign() + 3, (0.5, 5), "upper", 1, "refuted"),
    ],
)
def test_a_huge_size_or_a_jump_proves_no_false_claim(f, box, side, claim, status):
    problem = Lambda(f).eval(), interval(*box, torch.float32)
    assert crosscheck.audit(*problem, **{side: np.float32(claim)}).status == status
    assert crosscheck.audit(*problem, **{side: claim}, tolerance=1e-3).status == "refuted"


def test_a_bound_may_have_underflowed():
    model, region = Lambda(torch.exp).eval(), interval(-102, -101, torch.float32)
    assert crosscheck.audit(model, region, None, region.lower.exp(), region.upper.exp())


def test_bounds_that_are_all_infinite_are_not_proved():
    result = crosscheck.audit(*random_problem(), lower=-math.inf, upper=math.inf, seconds=0)
    assert not result
    assert result.summary == "OPEN: nothing was tested. Every end is infinite."


def test_check_allows_a_float32_box_only_its_rounding():
    model, region = shifted_relu(1.0), interval(-1, 1, torch.float32)
    reports = [
        crosscheck.check(model, region, intermediate={"1": (torch.tensor(1 + error), None)})
        for error in (5e-7, 5e-5)
    ]
    assert [report.status("boxes") for report in reports] == ["passed", "failed"]


def test_ends_that_are_infinite_nan_or_crossed():
    model, region = nn.Sequential(linear([[1.0]] * 5)), interval(-1, 1)
    inf, nan = math.inf, math.nan
    result = crosscheck.audit(model, region, None, [-inf, inf, nan, 3, -2], [inf, inf, 2, -3, nan])
    assert result.outputs.lower.status.tolist() == [
        ["proved", "refuted", "open", "refuted", "proved"]
    ]
    assert result.outputs.upper.status.tolist() == [
        ["proved", "proved", "proved", "refuted", "open"]
    ]
    assert result.counts == {"proved": 2, "refuted": 3, "open": 2}
    assert result.fault.error == inf
    assert "NaN" in str(result)
    assert "NaN" not in result.to_json().replace("is NaN", "")


def test_the_first_layer_at_fault_is_named_although_later_errors_are_larger():
    model, region = random_problem(batch=1)
    boxes = dict(fastdual.bound(model, region, all_boxes=True).intermediate)
    wrong = {"4": (boxes["4"].lower + 5, None), "0": (boxes["0"].lower + 1e-3, None)}
    result = crosscheck.audit(model, region, intermediate=wrong | {"input": boxes["input"]})
    assert [own.status for own in result.claims] == ["proved", "refuted", "refuted"]
    assert (result.fault.layer, result.fault.error) == ("0", pytest.approx(1e-3, rel=1e-3))
    assert "The first fault is in the box of '0'" in result.summary


def test_looseness_is_measured_against_our_best():
    result = crosscheck.audit(nn.Sequential(linear([[1.0]])), interval(-1, 1), None, -2, 4)
    assert (result.outputs.gap, result.outputs.ratio) == pytest.approx((2, 3))


class Masked(nn.Module):
    def forward(self, a, keep, b):
        return ((a + b).relu() * keep).sum(1, keepdim=True)


@pytest.mark.parametrize(
    ("p", "b", "most"),
    some([(2, 0.5, 1 + 2**0.5), (math.inf, 0.0, 2), (2, 0.0, 2**0.5), (math.inf, 0.5, 3)], 2),
)
def test_fixed_inputs_and_several_regions(p, b, most):
    x, keep = torch.zeros(3, 2), torch.tensor([[True, True], [False, False], [True, True]])
    region = fastdual.Ball(x, 1.0, p), keep, fastdual.Box(x, x + b) if b else x
    upper = [most + 0.7, 1e-3, most - 0.05]
    result = crosscheck.audit(Masked().eval(), region, upper=upper)
    assert result.outputs.upper.status.ravel().tolist() == ["proved", "proved", "refuted"]
    first, second = result.fault.witness
    assert np.linalg.norm(first, p) <= 1
    assert ((second >= 0) & (second <= b)).all()
    assert np.maximum(first + second, 0).sum() == pytest.approx(result.fault.reached)


def test_outputs_may_keep_their_own_shape():
    model, x = Lambda(lambda x: 2 * x).eval(), torch.arange(12.0).view(2, 2, 3)
    for lower in (2 * x - 2, (2 * x - 2).flatten(1), (2 * x - 2)[0]):
        assert crosscheck.audit(model, fastdual.Ball(x, 1.0), lower=lower).counts["proved"] == 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing is claimed"),
        ({"lower": torch.zeros(1, 2)}, r"lower of the outputs has shape \(1, 2\); give \(2, 2\)"),
        ({"upper": "3"}, "upper of the outputs is not an array of real numbers"),
        ({"lower": 0, "C": np.ones((1, 3))}, "C has shape"),
        ({"lower": 0, "tolerance": -1}, "tolerance is -1"),
        ({"lower": 0, "seconds": math.nan}, "seconds is nan"),
        ({"lower": 0, "seconds": None}, "seconds is None"),
        ({"lower": 0, "tolerance": "1e-3"}, "tolerance is '1e-3'"),
        ({"lower": 0, "probe": np.ones(3)}, "probe does not fit"),
        ({"intermediate": {"0": torch.zeros(2, 6)}}, "the box of '0' is not a pair"),
        ({"intermediate": {"0": {"low": 0}}}, "no field 'low' in the box of '0'"),
        ({"intermediate": {"0": (0, 1, 1, 2)}}, "needs the argument probe"),
        ({"intermediate": [(0, 1)]}, "give a dict by layer name"),
        ({"lines": {"1": {"lower_slope": 0}}}, "lack input_lower, input_upper, lower_offset"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        crosscheck.audit(*random_problem(), **arguments)
