"""A tool's lines are tested against the function, on the tool's own box."""

import math

import pytest
import torch
from torch import nn

import crosscheck
import fastdual
from tests.networks import Lambda

REGION = fastdual.Ball(torch.tensor([[0.3, -0.2, 0.9]]), 0.1)


def prelu():
    layer = nn.PReLU(3)
    layer.weight.data = torch.tensor([0.1, 2.0, -0.5])
    return layer


def tight_lines(f, lower, upper, slope):
    """From a dense grid with 0 on it, which knows nothing of the layers."""
    z = torch.lerp(lower.double(), upper.double(), torch.linspace(0, 1, 4001).double()[:, None])
    z = torch.cat([z, torch.zeros_like(lower).clamp(lower, upper)[None]])
    least, most = (f.double()(z).detach() - slope[..., None, :] * z).aminmax(dim=-2)
    box = {"input_lower": lower[None], "input_upper": upper[None]}
    offsets = {"lower_offset": least.float(), "upper_offset": most.float()}
    return box | offsets | {"lower_slope": slope, "upper_slope": slope}


def audit(layer, lines, **options):
    return crosscheck.audit(nn.Sequential(layer), REGION, lines={"0": lines}, **options)


@pytest.mark.parametrize("make", [nn.Tanh, nn.Sigmoid, nn.GELU, nn.ReLU, nn.ReLU6, prelu])
def test_tight_lines_are_proved_and_a_slip_in_one_set_is_refuted_with_its_z(make):
    torch.manual_seed(0)
    f, lower = make(), torch.tensor([-2.0, -0.5, 0.4])
    lines = tight_lines(f, lower, lower + 3, torch.rand(4, 1, 3))  # a set for each of 4 objectives
    assert audit(f, lines).counts == {"proved": 24, "refuted": 0, "open": 0}
    lines["upper_offset"][2, 0, 1] -= 1e-4
    result = audit(f, lines)
    assert result.counts == {"proved": 23, "refuted": 1, "open": 0}
    fault = result.fault
    assert (fault.kind, fault.layer, fault.side, fault.index) == ("lines", "0", "upper", (2, 0, 1))
    assert fault.error == pytest.approx(1e-4, rel=0.02)
    z = fault.witness[0].item()
    line = lines["upper_slope"][2, 0, 1].item() * z + lines["upper_offset"][2, 0, 1].item()
    assert -0.5 <= z <= 2.5
    assert f(torch.full((1, 3), z, dtype=torch.float64))[0, 1].item() - line == pytest.approx(
        fault.error
    )


def test_a_low_tanh_line_is_the_first_fault_under_any_name():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    lines = tight_lines(nn.Tanh(), torch.zeros(3), torch.ones(3), torch.full((1, 3), 0.5))
    lines["upper_offset"] *= 0.98
    lines["at_centre"] = model[:2](REGION.x)
    result = crosscheck.audit(model, REGION, lower=9, lines={"/act": lines})
    assert (result.fault.name, result.fault.layer, result.outputs.status) == (
        "/act",
        "1",
        "refuted",
    )
    assert result.fault.witness[0] == pytest.approx(math.acosh(2**0.5), abs=0.01)


def test_lines_that_cannot_be_tested_are_open_and_a_missing_side_claims_nothing():
    lines = {
        "input_lower": [0, 2, -math.inf, 0, 0],
        "input_upper": [1, 1, 1, 1, math.inf],
        "lower_slope": [1, 1, 0, math.nan, 2],
        "lower_offset": 0,
        "op": "relu",
    }
    result = crosscheck.audit(nn.Sequential(nn.Tanh()), REGION, lines={"fused away": lines})
    status = result.lines["fused away"].lower.status.tolist()
    assert status == ["proved", "open", "open", "open", "refuted"]
    assert result.counts == {"proved": 1, "refuted": 1, "open": 3}


@pytest.mark.parametrize(
    ("op", "box", "side", "offset", "status"),
    [
        ("exp", (0, 25), "lower", 1000, "refuted"),
        ("exp", (0, 60), "lower", 1, "proved"),
        ("relu", (-1, 1e7), "lower", 1, "refuted"),
        ("product", (0, 1e4), "lower", 50, "open"),
        ("sigmoid", (-200, -150), "upper", 0, "proved"),  # an underflow in float32
    ],
)
def test_a_level_lines_tolerance_follows_f_where_it_is_near(op, box, side, offset, status):
    lines = {"input_lower": box[0], "input_upper": box[1], f"{side}_slope": 0}
    if op == "product":
        lines |= {f"{field}2": value for field, value in lines.items()}
    lines |= {f"{side}_offset": torch.tensor(float(offset)), "op": op}
    assert audit(nn.Tanh(), lines).status == status


def test_lines_on_an_affine_layer_or_of_another_shape():
    lines = tight_lines(nn.Tanh(), torch.zeros(2), torch.ones(2), torch.ones(1, 2))
    assert "has the op 'linear'" in audit(nn.Linear(3, 2), lines).unmatched["the lines of '0'"]
    with pytest.raises(ValueError, match=r"do not broadcast with the layer's \(1, 3\)"):
        audit(nn.Tanh(), lines)


def test_mccormicks_planes():
    xl, xu, yl, yu = torch.tensor([[-1.0, 2.0], [3.0, 2.5], [-2.0, -4.0], [1.0, 5.0]])
    box = {"input_lower": xl, "input_upper": xu, "input_lower2": yl, "input_upper2": yu}
    below = {"lower_slope": yl, "lower_slope2": xl, "lower_offset": -xl * yl}
    above = {
        "upper_slope": yu,
        "upper_slope2": xl,
        "upper_offset": -xl * yu - torch.tensor([0, 0.01]),
    }
    result = audit(nn.Tanh(), box | below | above)
    assert result.counts == {"proved": 3, "refuted": 1, "open": 0}
    x, y = result.fault.witness
    assert x * y - (5 * x + 2 * y - 10.01) == pytest.approx(0.01, rel=1e-3)


def test_the_planes_of_a_softmax():
    """p₀ = sigmoid(z₀ − z₁) is concave where z₀ ≥ z₁, so its tangent there is above it."""
    model, region = Lambda(lambda x: x.softmax(1)).eval(), fastdual.Ball(torch.zeros(1, 2), 1.0)
    p = torch.tensor(1.0).sigmoid()
    slope = p * (1 - p) * torch.tensor([[1.0, -1.0], [0.0, 0.0]])
    box = {"input_lower": [[0.2, -0.5]], "input_upper": [[2.0, 0.0]], "upper_slope": slope}

    def result(error):
        lines = box | {"upper_offset": torch.stack([p * p - error, torch.tensor(0.5)])}
        return crosscheck.audit(model, region, lines={"softmax": lines})

    assert result(-0.01).counts == {"proved": 2, "refuted": 0, "open": 0}
    fault = result(0.01).fault
    assert (fault.index, fault.error) == ((0, 0), pytest.approx(0.01, rel=0.05))
    assert fault.witness[0] @ [1, -1] == pytest.approx(1, abs=0.1)


def test_planes_are_not_tested_along_another_axis_than_their_softmax():
    x = torch.tensor([[[0.0, 1.0], [3.0, 0.5]]])
    model, region = Lambda(lambda x: x.softmax(1)).eval(), fastdual.Ball(x, 0.1)

    def result(z, least, at_centre):
        box = {"input_lower": z, "input_upper": z, "at_centre": at_centre}
        lines = box | {"lower_slope": torch.zeros(2, 2), "lower_offset": least}
        return crosscheck.audit(model, region, lines={"p": lines})

    assert "last axis" in str(result(x, x.softmax(2), model(x)).unmatched)
    assert result(x.mT, model(x).mT, model(x).mT).status == "proved"
