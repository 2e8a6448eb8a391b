"""Networks with a counterexample that rounding hides, through `bound` and every command."""

import json
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

import fastdual
from crosscheck.commands.request import Request
from crosscheck.decide.bounds import fixed_policy
from crosscheck.decide.classifier import decide
from crosscheck.decide.radius import find_radii
from fastdual.boxes.sweep import BoxSweep
from tests.crosscheck.bridge.test_exact_rounding import Calls
from tests.crosscheck.cli.test_cli import run
from tests.crosscheck.decide.stages import least_bounds
from tests.crosscheck.decide.test_verify import network_file, query_text, saved
from tests.networks import linear, mlp
from tests.onnx_models import make_model, op, save
from tests.sweep import some

DTYPES = [torch.float32, torch.float64]
METHODS = ["interval", *fastdual.POLICIES, "optimized", "lp-last", "lp-all"]
MARGIN = torch.tensor([[1.0, -1.0]])


def gemm(source, weight, bias, out):
    return op("Gemm", source, np.float32(weight), np.float32(bias), out=out, transB=1)


def lopsided_file(folder, inputs):
    """y = (0.5, r(2 − exp(mean x))). The margin is −0.5 at x = 0, and 0.5 from x = log 2 on."""
    ops = [
        gemm("x", [[1 / inputs] * inputs], [0], "m"),
        op("Exp", "m", out="e"),
        gemm("e", [[-1]], [2], "t"),
        op("Relu", "t", out="r"),
        gemm("r", [[0], [1]], [0.5, 0], "y"),
    ]
    return save(folder, make_model(["n", inputs], *ops))


def box(lower, upper, dtype):
    return fastdual.Box(*(torch.tensor([[end]], dtype=dtype) for end in (lower, upper)))


def every_bound(model, region, c, outward):
    yield fastdual.interval_bound(model, region, c, outward=outward)
    for alpha in (*fastdual.POLICIES, "optimized"):
        yield fastdual.bound(model, region, c, alpha, outward=outward)


@pytest.mark.parametrize("outward", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_small_end_of_an_exponential_is_kept(tmp_path, dtype, outward):
    graph = fastdual.load_onnx(lopsided_file(tmp_path, 1))
    for high in (10, 17, 20, 30, 37, 40, 60):
        for bounds in every_bound(graph, box(0, high, dtype), MARGIN, outward):
            assert bounds.lower <= (-0.5 if outward else -0.5 + 1e-5)


@pytest.mark.parametrize("outward", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("before", [[], [nn.ReLU()], [nn.ReLU(), linear([[1]]), nn.ReLU()]])
def test_the_small_end_of_a_relu_networks_box_is_kept(dtype, outward, before):
    model = nn.Sequential(*before, linear([[-1]], [2]), nn.ReLU(), linear([[0], [1]], [0.5, 0]))
    for power in some(range(4, 30), 4):
        for bounds in every_bound(model, box(1, 10.0**power, dtype), MARGIN, outward):
            assert bounds.lower <= (-0.5 if outward else -0.5 + 1e-4)


@pytest.mark.parametrize(("dtype", "highs"), [(torch.float32, (16, 24)), (torch.float64, (36, 44))])
def test_the_small_end_survives_terms_that_cancel_in_a_row(dtype, highs):
    """e − r(e − 3) is min(e, 3), so the greatest output is 1, at x = 0."""
    model = Calls(lambda x: (2 - ((e := x.exp()) - (e - 3).relu())).relu())
    for high in range(*highs):
        for policy in ("crown", "wong-kolter"):
            assert fastdual.bound(model, box(0, high, dtype), alpha=policy).upper > 0.999


ROOTS = {
    "input": lambda x: x.sqrt(),
    "complement": lambda x: (1 - x).sqrt(),
    "rescaled": lambda x: ((x - 0.5) * 2 + 1).sqrt(),
    "clamped": lambda x: ((9 * x - 4).clamp(-1, 1) + 1).sqrt(),
    "product": lambda x: (x * (x - 0.5).relu()).sqrt(),
    "norm": lambda x: (x - 0.05).square().mean(1, keepdim=True).sqrt(),
}


@pytest.mark.parametrize("name", ROOTS)
def test_a_root_whose_argument_reaches_exactly_0_keeps_its_bound(name):
    for dtype, p in product(DTYPES, (np.inf, 2)):
        region = fastdual.Ball(torch.tensor([[0.0, 1.0]], dtype=dtype), 1.0, p, clip=(0, 1))
        assert fastdual.bound(Calls(ROOTS[name]), region, outward=True).lower.isfinite().all()


def test_a_shift_that_only_looks_exact_in_float32_is_not_taken_for_it():
    """(1 − 1e-12) − x is negative at x = 1."""
    model = Calls(lambda x: ((1 - 1e-12) - x).sqrt())
    assert fastdual.bound(model, box(0, 1, torch.float32), outward=True).lower == -np.inf


@pytest.mark.parametrize("outward", [False, True])
def test_an_end_that_is_exactly_0_keeps_its_neuron_stable(outward):
    """Under "zero" an unstable neuron would lose its lower line, and the bound would be −1."""
    model = nn.Sequential(linear([[1], [1]], [0, 1]), nn.ReLU(), linear([[1, -1]], [1]))
    bounds = fastdual.bound(model, box(0, 1, torch.float32), alpha="zero", outward=outward)
    assert bounds.intermediate["0"].lower[0, 0] == 0
    assert -1e-4 < bounds.lower <= 0


@pytest.mark.parametrize("method", METHODS)
def test_certify_does_not_certify_it(tmp_path, method):
    np.savez(tmp_path / "data.npz", x=np.full((1, 16), 20, np.float32), y=[0])
    arguments = lopsided_file(tmp_path, 16), "--data", tmp_path / "data.npz", "--method", method
    for eps, certified in (20, False), (1, True):
        result = run("certify", *arguments, "--eps", eps, "--json")
        assert result.exit_code == 0, result.output
        assert json.loads(result.stdout)["certified_error"] == 1 - certified


@pytest.fixture
def outward_flags(monkeypatch):
    """For each call of `bound`, `interval_bound` or `dual_pass`, whether it was outward."""
    flags, start = [], BoxSweep.__init__

    def recording(sweep, problem, *arguments):
        flags.append(problem.outward)
        start(sweep, problem, *arguments)

    monkeypatch.setattr(BoxSweep, "__init__", recording)
    return flags


@pytest.mark.parametrize("method", [*METHODS, "milp"])
def test_every_bound_of_certify_is_outward(method, outward_flags):
    """r(x) − r(x) + 0.25 is positive, but its LP is not, so no stage settles it early."""
    model = nn.Sequential(linear([[1], [1]]), nn.ReLU(), linear([[1, -1], [0, 0]], [0.25, 0]))
    ball = fastdual.Ball(torch.zeros(1, 1, dtype=torch.float64), 1.0)
    (decision,) = decide(fastdual.trace(model, ball.x), ball, torch.tensor([0]), method)
    assert (decision.verdict == "certified") == (method == "milp")
    assert set(outward_flags) == {True}


@pytest.mark.parametrize(
    ("inputs", "stage"), [(1, "splitting"), (16, "splitting"), (100, "splitting")]
)
def test_every_bound_of_verify_is_outward(tmp_path, inputs, stage, outward_flags):
    network = network_file(tmp_path, ([[1 / inputs] * inputs] * 2, [0, 0]), ([[1, -1]], [0]))
    query = saved(tmp_path, query_text([(-1, 1)] * inputs, 1, "(<= Y_0 -0.25)"))
    outcome = json.loads(run("verify", query, "--network", network, "--json").stdout)
    assert (outcome["verdict"], outcome["stage"]) == ("unsat", stage)
    assert set(outward_flags) == {True}


def test_the_radius_stops_short_of_it(tmp_path):
    """The margin is 0 where exp(x) = 1.5."""
    np.savez(tmp_path / "data.npz", x=np.full((1, 16), 20, np.float32), y=[0])
    network = lopsided_file(tmp_path, 16)
    result = run("radius", network, "--data", tmp_path / "data.npz", "--max-eps", 32, "--json")
    assert 1 < json.loads(result.stdout)["mean"] < 20 - np.log(1.5)


@pytest.mark.parametrize("inputs", [1, 16])
def test_verify_does_not_say_unsat(tmp_path, inputs):
    query = saved(tmp_path, query_text([(0, 40)] * inputs, 2, "(<= Y_0 Y_1)"))
    result = run("verify", query, "--network", lopsided_file(tmp_path, inputs))
    assert result.stdout.split()[0] in (["sat"] if inputs == 1 else ["sat", "unknown"])


def test_inputs_that_are_fixed_at_decimals_are_not_free(tmp_path):
    """tanh x − tanh x is 0, which only splitting can show, and that takes few free inputs."""
    first = [[1] + [0.01] * 19] * 2
    ops = [gemm("x", first, [0, 0], "z"), op("Tanh", "z", out="t"), gemm("t", [[1, -1]], [0], "y")]
    network = save(tmp_path, make_model([1, 20], *ops))
    query = saved(tmp_path, query_text([(-2, 2)] + [(0.1, 0.1)] * 19, 1, "(>= Y_0 0.01)"))
    outcome = json.loads(run("verify", query, "--network", network, "--json").stdout)
    assert (outcome["verdict"], outcome["stage"]) == ("unsat", "splitting")


def test_a_query_is_not_proved_by_the_rounding_of_its_decimals(tmp_path):
    """The float nearest to 0.1 is above it, so 0.1·x ≤ 0.1 would seem false at x = 1."""
    network = network_file(tmp_path, ([[1]], [0]))
    for condition in ("(<= (* 0.1 Y_0) 0.1)", "(<= (* 0.1 Y_0) (- 0.4 0.3))", "(<= Y_0 1)"):
        query = saved(tmp_path, query_text([(1, 2)], 1, condition))
        assert run("verify", query, "--network", network).stdout.split()[0] == "sat"


@pytest.mark.parametrize("p", [np.inf, 2, 1])
@pytest.mark.parametrize("policy", ["interval", "wong-kolter", "crown", "zero"])
def test_float32_decides_what_it_can_and_float64_the_rest(policy, p, monkeypatch):
    torch.manual_seed(0)
    model = mlp(6, 12, 12, 3).requires_grad_(False)
    x = torch.rand(1, 6, dtype=torch.float64)
    graph, c = fastdual.trace(model, x), fastdual.margins(model(x.float()).argmax(1), 3).double()

    def in_float64(eps):
        arguments = graph, fastdual.Ball(x, eps, p), c
        if policy == "interval":
            return fastdual.interval_bound(*arguments).lower.min()
        return fastdual.bound(*arguments, policy).lower.min()

    low, high = 0.0, 10.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (middle, high) if in_float64(middle) > 1e-10 else (low, middle)
    eps = x.new_tensor([low / 2, low, low + 1e-7, 2 * low])
    dtypes, of = [], fastdual.bounds.Problem.of

    def recording(*arguments):
        problem = of(*arguments)
        dtypes.append((problem.like.dtype, len(problem.like)))
        return problem

    monkeypatch.setattr(fastdual.bounds.Problem, "of", recording)
    ball, stage = fastdual.Ball(x.expand(4, 6), eps, p), partial(fixed_policy, policy=policy)
    least = least_bounds(graph, ball, c.expand(4, 2, 3), (policy, stage))
    assert (least > 0).tolist() == [True, True, False, False]
    assert dtypes == [(torch.float32, 4), (torch.float64, 3 if policy == "zero" else 2)]


@pytest.mark.parametrize("policy", some(["crown", "wong-kolter"], 2))
def test_float32_loses_no_proof_where_its_boxes_compound(data, policy):
    """On this deep network float64 gains over a hundred times float32's `rounding`."""
    network, images = data / "lp-barrier/mlp-9x100-nor.onnx", data / "mnist"
    task = Request(network, images, 0.0, np.inf, None, "0:40", "test", None).load()
    radii = find_radii(task.graph, task.ball, task.labels, policy, tolerance=1e-6, max_eps=1)
    beyond = fastdual.Ball(task.ball.x, task.ball.x.new_tensor([r.eps + 2e-6 for r in radii]))
    bounds = fastdual.bound(task.graph, beyond, fastdual.margins(task.labels, 10), policy)
    # CROWN's bound jumps with ε, so a few radii end at a jump.
    assert (bounds.lower.amin(1) > 0).sum() <= (policy == "crown")


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_numbers_beyond_float32_are_left_to_float64(scale):
    for weight, centre in (scale, 1.0), (1.0, scale):
        model = nn.Sequential(linear([[weight]]), nn.ReLU(), linear([[1], [0]]))
        ball = fastdual.Ball(torch.tensor([[centre]], dtype=torch.float64), centre / 2)
        (decision,) = decide(fastdual.trace(model, ball.x), ball, torch.tensor([0]), "crown")
        assert decision.margin == pytest.approx(scale / 2, rel=1e-9, abs=0)
        assert decision.verdict == "certified"


class Scores(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.query, self.key, self.factor = nn.Linear(3, 3), nn.Linear(3, 3), factor

    def forward(self, x):
        scores = self.query(x) @ self.key(x).mT
        return scores if self.factor is None else scores * self.factor


def test_all_boxes_gives_a_product_the_duals_own_box():
    widths = []
    for factor in (None, 2.0):
        torch.manual_seed(0)
        model, region = Scores(factor), fastdual.Ball(torch.randn(2, 4, 3).double(), 0.2)
        *_, (lower, upper) = fastdual.bound(model, region, all_boxes=True).intermediate.values()
        widths.append((upper - lower) / (factor or 1))
    torch.testing.assert_close(*widths)


def test_flushing_denormals_is_refused():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        with pytest.raises(ValueError, match="gradual underflow"):
            fastdual.bound(linear([[1]]), box(0, 1, torch.float32), outward=True)
    finally:
        torch.set_flush_denormal(False)


def test_convolutions_are_direct_during_an_outward_bound_only():
    seen = []

    def rule(lower, upper):
        seen.append((torch.backends.cudnn.enabled, torch._C._get_nnpack_enabled()))
        return torch.zeros_like(lower)

    for outward in (True, False):
        fastdual.bound(mlp(1, 2, 1), box(-1, 1, torch.float32), alpha=rule, outward=outward)
        assert set(seen) == {(not outward, not outward)}
        seen.clear()
