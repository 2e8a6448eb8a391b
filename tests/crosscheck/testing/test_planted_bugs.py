"""The kit rejects unsound layers, with a small case that can be replayed."""

import runpy
from pathlib import Path

import pytest
import torch

from crosscheck.testing import DualLayerError, assert_dual_layer, replay
from fastdual.layers import LAYERS, Affine, Fused
from tests.crosscheck.testing import planted

paper = runpy.run_path(Path(__file__).parents[3] / "examples/stationary_attention.py")

CAUGHT_BY = {
    planted.ReluOffsetSign: "dual inequality",
    planted.ReluNanGradient: "finite gradients",
    planted.ReluNarrowBoxAsPoint: "dual inequality",
    planted.ReciprocalSwappedEnds: "image",
    planted.SqrtTakenForConvex: "dual inequality",
    planted.FourierMissingConjugate: "adjoint",
    planted.FourierMissingRoot: "adjoint",
    planted.FourierMagnitudeWithoutAbs: "magnitude",
    planted.GeluTakenForMonotone: "image",
    planted.GeluOfTheWrongForm: "reference",
    planted.GeluCurvatureTooSmall: "dual inequality",
    planted.SoftmaxWrongAxis: "dual inequality",
    planted.DifferencesTransposeSign: "adjoint",
    planted.ProductWrongCorners: "dual inequality",
    planted.MatmulImageFromTwoCorners: "image",
    planted.MaxTrustsTheLeader: "dual inequality",
    planted.ExpChordCancelsInFloat32: "dual inequality",
    planted.ExpClampsItsOverflow: "overflow of the image",
    planted.CentreMixesTheBatch: "batching",
    planted.TanhSlipsALittle: "dual inequality",
    planted.TanhSlipsPastRounding: "outward rounding",
    planted.CentreSlipsPastRounding: "outward rounding",
}


def failure_of(layer, *shapes, **arguments):
    with pytest.raises(DualLayerError) as caught:
        assert_dual_layer(layer, *shapes, **arguments)
    return caught.value.failure


@pytest.mark.parametrize("layer", CAUGHT_BY, ids=lambda layer: layer.__name__)
def test_a_planted_bug_is_caught_and_replayed(layer, tmp_path):
    failure = failure_of(layer, save=tmp_path / "failure.json")
    assert failure.check == CAUGHT_BY[layer]
    assert failure.sample.v.shape[:2] == (2 if failure.check == "batching" else 1, 1)
    with pytest.raises(DualLayerError) as again:
        replay(tmp_path / "failure.json", layer)
    assert str(again.value) == str(failure)
    replay(tmp_path / "failure.json", layer.__base__)


def variant(op, **members):
    return type("Variant", (LAYERS[op],), members)


def overwriting_transpose(self, v):
    return (v.mul_(self.weights["scale"]),)


def squared_alpha_overshoots(self, lower, upper, alpha):
    """Sound, but at α = 1/2 it has a line that the LP lacks."""
    return LAYERS["relu"].lines(self, lower, upper, 3 * alpha * (1 - alpha))


def loose_at_a_point(self, lower, upper):
    below, above = LAYERS["square"].planes(self, lower, upper)
    return below, [(slope, offset + 1e-6) for slope, offset in above]


def offsets_from_the_ends(self, slope, lower, upper):
    left, right = (self.forward(end) - slope * end for end in (lower, upper))
    return left.minimum(right), left.maximum(right)


def offsets_past_rounding(self, slope, lower, upper):
    least, most = LAYERS["tanh"].offsets_of(self, slope, lower, upper)
    return least + 2e-12, most


class Bent(Affine):
    def forward(self, z):
        return z + 1e-6 * z.abs()


@pytest.mark.parametrize(
    ("layer", "check", "words"),
    [
        (variant("scale_shift", transpose=overwriting_transpose), "interface", "overwrote"),
        (variant("add", transpose=lambda s, v: (v, v.double())), "interface", "float64"),
        (variant("exp", chord=lambda s, l, u: 1 / 0), "interface", "ZeroDivisionError"),
        (Bent, "linearity", "forward"),
        (variant("linear", bias=lambda s, like: like.new_zeros(1, 2)), "adjoint", "bias"),
        (variant("linear", rows=lambda s, i, like: (s.weights["weight"][i * 0],)), "rows", "W"),
        (variant("scale_shift", ends=lambda s, b: list(map(s.forward, b))), "ends", "lower end"),
        (variant("gather", one_to_one=True), "ends", "one_to_one"),
        (variant("square", planes=loose_at_a_point), "equality at ε = 0", "1e-06"),
        (variant("relu", lines=squared_alpha_overshoots), "entrywise promises", "mixture"),
        (variant("abs", is_relaxed=lambda s, l, u: l > u), "entrywise promises", "is_relaxed"),
        (variant("exp", offsets_of=offsets_from_the_ends), "free slopes", "exceeds h"),
        (variant("tanh", offsets_of=offsets_past_rounding), "outward rounding of free slopes", "h"),
        (variant("tanh", curvature=0.769), "curvature", "radius"),
    ],
)
def test_each_other_check_can_fail(layer, check, words):
    failure = failure_of(layer)
    assert failure.check == check
    assert words in failure.message


class HiddenPeak(Fused):
    """exp(−‖z‖²), whose h misses the last 0.1% of the peak: too small a target for sampling."""

    def forward(self, z):
        return (-z.square().sum(-1, keepdim=True)).exp()

    def backward(self, v, box):
        most = self.forward(torch.zeros_like(box.lower).clamp(*box))
        least = self.forward(torch.maximum(-box.lower, box.upper))
        astride = ((box.lower < -0.1) & (box.upper > 0.1)).all(-1, keepdim=True)
        most = most.where(~astride, 0.999)
        return (v * torch.zeros_like(box.lower),), (v * torch.where(v > 0, most, least)).sum(-1)


def test_the_search_climbs_to_a_violation_inside_the_box():
    failure = failure_of(HiddenPeak, (4,))
    assert failure.check == "dual inequality"
    assert failure.sample.point[0].norm() < 0.04


def test_the_corrected_derivatives_of_attention_are_autograds():
    generator = torch.Generator().manual_seed(0)
    x, v = torch.randn(2, 3, 2, generator=generator, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(paper["weights_of"], x)
    torch.testing.assert_close(paper["weights_jacobian"](x), jacobian, rtol=0, atol=1e-14)
    gradient = torch.autograd.functional.jacobian(
        lambda x: (v * (paper["weights_of"](x) @ x)).sum(), x
    )
    torch.testing.assert_close(paper["gradient"](x, v), gradient, rtol=0, atol=1e-14)


@pytest.mark.parametrize("domain", [None, (-0.1, 0.1)])
def test_the_stationary_point_layer_for_attention_is_rejected(domain):
    failure = failure_of(paper["StationaryAttention"], (3, 2), domain=domain)
    assert failure.check == "dual inequality"
    assert failure.sample.dtype == torch.float64
