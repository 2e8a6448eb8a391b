"""`check` beyond ReLU: other boxes and regions, users' layers, and wrong claims."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import crosscheck
import exact
import fastdual
from crosscheck.bridge.network import to_network
from fastdual.graph.constants import literal
from fastdual.importers.lower import lowering, nonlinear
from fastdual.importers.lower.builder import Builder
from fastdual.layers import LAYERS, Elementwise, Fused, Lines, Smooth
from tests.blocks import Block
from tests.crosscheck.checks.test_planted_bugs import blamed
from tests.crosscheck.checks.test_random_networks import C, assert_tight


def around(middle, outputs=3):
    """A linear layer, `middle` on its (2, 3) output under the name "f", and a linear layer."""
    generator, builder = torch.Generator().manual_seed(0), Builder()

    def linear(name, z, size):
        builder.begin(name, name)
        weight = torch.randn(size, z.shape[-1] + 1, generator=generator).double()
        return lowering.linear(z, literal(weight[:, 1:]), literal(0.3 * weight[:, 0]))

    z = lowering.reshape(linear("in", builder.input("x", (3,), (1, 3)), 6), (1, 2, 3))
    builder.begin("f", "f")
    output = linear("out", lowering.reshape(middle(z), (1, -1)), outputs)
    graph = builder.finish(output, {}.get, lambda x: graph(x))
    return graph


def entrywise(op, **options):
    return lambda z: nonlinear.elementwise(op, z, **options)


def softmax(z):
    return nonlinear.softmax(z, -1)


def norm(z, centred=True):
    return nonlinear.layer_norm(z, 1, None, None, 1e-5, centred)


def maximum(z):
    return nonlinear.max_over(z, [-1], keepdim=True)


def clamp(z):
    return nonlinear.clamp(z, literal(-0.5), literal(torch.tensor([1.0, 2.0, 3.0])))


def mixture(z):
    """A ReLU, a broadcast product and a maximum after one another."""
    return lowering.multiply(lowering.relu(entrywise("tanh")(z)), maximum(clamp(z)))


def ball(eps=0.3, batch=1, **options):
    return fastdual.Ball(torch.linspace(0, 1, 3 * batch).reshape(batch, 3), eps, **options)


@pytest.mark.parametrize("intermediate", ["lp", "interval", 0.3])
def test_other_boxes(intermediate):
    assert_tight(crosscheck.check(around(mixture), ball(), C, intermediate))


@pytest.mark.parametrize(("p", "middle"), [(1, softmax), (2, softmax), (2, mixture)])
def test_other_balls(p, middle):
    assert_tight(crosscheck.check(around(middle), ball(p=p, clip=(0, 1)), C), tolerance=1e-6)


@pytest.mark.parametrize("eps", [0.0, 1e-7, 3.0])
def test_a_point_a_sliver_and_a_wide_box(eps):
    assert_tight(crosscheck.check(around(lambda z: softmax(norm(z))), ball(eps), C))


def test_rounding_is_not_magnified_by_the_steep_planes_of_two_wide_normalisations():
    block = replace(Block.random("fourier", 1), eps=3.0)
    assert_tight(crosscheck.check(block.graph(), block.regions(), C))


def test_a_batch_with_the_optimiser_as_a_policy():
    graph = around(lambda z: softmax(norm(z, centred=False)))
    policies = {"optimised": fastdual.Optimizer(steps=3)}
    assert_tight(crosscheck.check(graph, ball(0.1, batch=2), C, policies=policies))


class Softplus(Smooth):
    curvature = 0.25

    def forward(self, z):
        return F.softplus(z)


class SlidingSoftplus(Elementwise):
    """Between the tangents at both ends. Its interval is tighter than its lines show."""

    def forward(self, z):
        return F.softplus(z)

    def lines(self, lower, upper, alpha):
        left, right = ((z.sigmoid(), F.softplus(z) - z.sigmoid() * z) for z in (lower, upper))
        below = [a + alpha * (b - a) for a, b in zip(left, right, strict=True)]
        return Lines(*below, torch.ones_like(lower), F.softplus(lower) - lower)

    def alpha(self, policy, lower, upper):
        return torch.full_like(lower, 0.5)

    def interval(self, lower, upper):
        return F.softplus(lower), F.softplus(upper)


@pytest.mark.parametrize("layer", [Softplus, SlidingSoftplus])
def test_a_registered_layer(layer):
    fastdual.register("own_softplus")(layer)
    try:
        graph = around(lambda z: entrywise("square")(entrywise("own_softplus")(z)))
        assert_tight(crosscheck.check(graph, ball(), C))
    finally:
        fastdual.layers.unregister("own_softplus")


class FlatGelu(LAYERS["gelu"]):
    curvature = 0.0


class MonotoneGelu(LAYERS["gelu"]):
    def interval(self, lower, upper):
        return self.forward(lower).minimum(self.forward(upper)), super().interval(lower, upper)[1]


class LowMax(LAYERS["max"]):
    def planes(self, lower, upper):
        below, (*above, (slope, offset)) = super().planes(lower, upper)
        return below, [*above, (slope, offset - 1e-6)]


class TanhFormGelu(LAYERS["gelu"]):
    def forward(self, z):
        return F.gelu(z, approximate="tanh")


GELU = entrywise("gelu", approximate="none")


@pytest.mark.parametrize(
    ("middle", "op", "bug", "check", "words"),
    [
        (GELU, "gelu", FlatGelu, "boxes", "plane"),
        (GELU, "gelu", MonotoneGelu, "boxes", "the interval's lower end"),
        (maximum, "max", LowMax, "boxes", "upper plane 4"),
        (GELU, "gelu", TanhFormGelu, "import", "TanhFormGelu"),
    ],
)
def test_a_wrong_claim_is_caught_and_named(middle, op, bug, check, words):
    graph = around(middle)
    report = crosscheck.check(graph, ball(), C, layers={op: bug})
    assert blamed(report, check) == {name for name, node in graph.nodes.items() if node.op == op}
    assert any(words in finding.message for finding in report.failures)
    assert not report.certified.any()


def test_a_products_wrong_planes_are_not_the_lps():
    class Narrow(LAYERS["product"]):
        def over(self, *boxes):
            family = super().over(*boxes)
            return replace(family, r=0.99 * family.r, s=0.99 * family.s)

    report = crosscheck.check(around(mixture), ball(), C, layers={"product": Narrow})
    assert blamed(report, "kkt")
    assert blamed(report, "tightness")


def test_a_box_outside_a_functions_domain_fails_without_raising():
    report = crosscheck.check(around(entrywise("reciprocal")), ball(1.0), C)
    assert blamed(report, "boxes")
    assert np.isnan(report.lp).all()


def test_what_has_no_lp_is_refused_by_name():
    class Whole(Fused):
        def forward(self, z):
            return z.tanh()

        def backward(self, v, box):
            return [0 * v], v.abs().flatten(2).sum(2)

    graph = around(entrywise("tanh"))
    with pytest.raises(fastdual.UnsupportedError, match=r"tanh \(f\): Whole lists no planes"):
        crosscheck.check(graph, ball(), layers={"tanh": Whole})
    with pytest.raises(ValueError, match="rule 'B' takes only ReLU networks, and layer 'f"):
        crosscheck.check(graph, ball(), recovery="B")


def test_the_terms_of_a_matrix_product_count_towards_the_size_limit():
    builder = Builder()
    x = builder.input("x", (50, 50), (1, 50, 50))
    graph = builder.finish(lowering.matmul(x, x), {}.get, lambda x: x @ x)
    with pytest.raises(exact.TooLarge, match="130,000 variables"):
        crosscheck.check(graph, fastdual.Ball(torch.zeros(1, 50, 50), 0.1))


def test_the_page_draws_the_lp(tmp_path):
    graph, page = around(softmax, outputs=2), tmp_path / "check.html"
    crosscheck.write_html(page, crosscheck.check(graph, ball(0.05)), graph, ball(0.05))
    assert "<img" in page.read_text()


def test_the_bridge_says_what_is_piecewise_linear():
    layers = to_network(around(mixture)).planars.values()
    tanh, clamped, largest = (layer for layer in layers if isinstance(layer, exact.Function))
    assert (tanh.kinks, tanh.is_max) == (None, False)
    assert np.allclose(clamped.kinks, [[-0.5] * 6, [1.0, 2.0, 3.0] * 2])
    assert (largest.is_max, largest.width) == (True, 3)
