"""Branch and bound in the dual, against `exact`'s MILP and LP, and against planted faults."""

import json
import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import exact
import fastdual
from crosscheck import cli
from crosscheck.bridge.case import Case
from crosscheck.decide.attack import Attack
from crosscheck.decide.goal import Goal
from crosscheck.decide.query import query_goal
from crosscheck.decide.search import Search
from crosscheck.vnnlib import read_query
from exact.lp.reduced import minimiser
from fastdual.branch import Refinement
from fastdual.branch.relu_splits import ReluSplits
from tests.crosscheck.decide.test_verify import network_file
from tests.fastdual.branch.test_minimise import refining_at_once, results_until
from tests.networks import FAMILIES, linear, mlp, random_network, random_region
from tests.sweep import some


def tiny(seed, batch=1):
    model, shape = random_network(FAMILIES[seed % 3], 2 + seed % 2, seed)
    region = random_region(shape, seed, batch)
    return Case.of(fastdual.trace(model, region.centre), region, None), region


@pytest.mark.parametrize("seed", some(range(60), 38, first=19))
def test_the_minimum_is_the_milps(seed):
    case, region = tiny(seed, batch=2)
    rows = torch.eye(3).double()
    # One output, and the larger of the other two.
    C = torch.stack([rows[[0, 0]], rows[1:]])[None]
    found = fastdual.minimise(case.graph, region, C, seconds=None, split="neurons")
    for example in range(2):
        milp = exact.MILP(case.network, case.exact_regions(example))
        for objective in range(2):
            best = milp.minimise(C[0, objective].numpy())
            lower, upper = found.lower[example, objective], found.upper[example, objective]
            assert lower <= best.upper
            assert best.lower <= upper <= lower + 2e-4 * (1 + abs(upper))


@pytest.mark.parametrize("seed", some(range(30), 15, first=4))
def test_no_domains_bound_is_above_its_own_lp(seed, monkeypatch):
    case, region = tiny(seed)
    bounded, outward = [], ReluSplits.outward

    def kept(self, domains, network, parameters):
        bounds = outward(self, domains, network, parameters)
        bounded.extend((network.boxes, k, domains.cases[k, 0], b) for k, b in enumerate(bounds))
        return bounds

    monkeypatch.setattr(ReluSplits, "outward", kept)
    results_until(40, case.graph, region, split="neurons")
    assert bounded
    for boxes, k, output, bound in bounded:
        own = {
            name: exact.Box(*(end[k].flatten().numpy() for end in box))
            for name, box in boxes.items()
        }
        relaxation = exact.Relaxation(case.network, case.exact_regions(0), own)
        try:
            least = minimiser(relaxation)(np.eye(3)[output]).primal_value
        except exact.SolverError as error:
            least = math.inf if str(error) == str(exact.problem.errors.empty_lp()) else -math.inf
        assert bound <= least + 1e-7 * (1 + abs(least))


@pytest.mark.parametrize("seed", some(range(12), 12))
def test_refined_boxes_hold_the_milps_ranges_and_beat_the_lps(seed):
    torch.manual_seed(seed)
    model, box = mlp(6, 10, 6, 5, 1).double(), fastdual.Ball(torch.zeros(1, 6).double(), 2.0)
    graph, roots = fastdual.trace(model.requires_grad_(False), box.centre), []
    with refining_at_once(16, roots):
        results_until(500, graph, box, split="neurons")
    by_lp = fastdual.bound(graph, box, alpha="optimized").intermediate
    widths = []
    for name in "2", "4":
        lower, upper = (end[0] for end in roots[0].network.boxes[name])
        part = Case.of(fastdual.trace(model[: int(name) + 1], box.centre), box, None)
        milp = exact.MILP(part.network, part.exact_regions(0))
        for row, least, most in zip(np.eye(len(lower)), lower, upper, strict=True):
            assert least <= milp.minimise(row).upper
            assert -most <= milp.minimise(-row).upper
        is_unstable = (lower < 0) & (upper > 0)
        widths.append(
            [(upper - lower)[is_unstable].sum(), 2 * by_lp[name].radius[0, is_unstable].sum()]
        )
    ours, lps = torch.tensor(widths).sum(0)
    assert ours < 0.95 * lps


@pytest.mark.parametrize("name", some(["prop_13_0.03", "prop_5_0.03", "prop_9_0.03"], 3))
def test_a_deep_network_is_decided_in_few_domains(name, data):
    """Its last layer can be all off. The best pass then hands nothing back to choose a split by."""
    folder = data / "vnncomp2021/mnistfc"
    (region,) = read_query(folder / f"{name}.vnnlib").regions
    goal = query_goal(fastdual.load_onnx(folder / "mnist-net_256x4.onnx"), [region], "cpu")
    found = results_until(60_000, goal.graph, goal.region, goal.rows, decide=True, attack=False)
    assert (found[-1].lower > 0).all()


def test_a_layer_is_refined_beside_a_branch_that_it_does_not_read():
    class Towers(nn.ModuleList):
        def forward(self, x):
            return self[0](x) + self[1](x)

    torch.manual_seed(0)
    model = Towers([mlp(4, 6, 4, 1), mlp(4, 6, 4, 1)]).double().requires_grad_(False)
    box, roots = fastdual.Ball(torch.zeros(1, 4).double(), 2.0), []
    case = Case.of(fastdual.trace(model, box.centre), box, None)
    with refining_at_once(8, roots):
        found = fastdual.minimise(case.graph, box, split="neurons", seconds=None)
    refinements = {own.layer for own in roots[0].ends if isinstance(own, Refinement)}
    assert refinements == {"0.2", "1.2"}
    best = exact.MILP(case.network, case.exact_regions(0)).minimise(np.ones(1))
    assert best.lower - 1e-3 <= found.lower <= best.upper


class LateRelu(nn.Module):
    """A layer's ReLU runs only after the next layer whose box is refined."""

    def __init__(self, is_parallel):
        super().__init__()
        self.is_parallel, self.first, self.last = is_parallel, nn.Linear(4, 6), nn.Linear(6, 1)
        self.left, self.right = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        y = self.first(x).relu()
        left = self.left(y)
        right = self.right(y if self.is_parallel else left.relu())
        return self.last(right.relu() + left.relu())


@pytest.mark.parametrize("is_parallel", [True, False])
def test_a_layer_is_refined_before_the_relu_of_an_earlier_one(is_parallel):
    torch.manual_seed(0)
    model = LateRelu(is_parallel).double().requires_grad_(False)
    box, roots = fastdual.Ball(torch.zeros(1, 4).double(), 2.0), []
    case = Case.of(fastdual.trace(model, box.centre), box, None)
    with refining_at_once(8, roots):
        found = fastdual.minimise(case.graph, box, split="neurons", seconds=None)
    assert "right" in {own.layer for own in roots[0].ends if isinstance(own, Refinement)}
    best = exact.MILP(case.network, case.exact_regions(0)).minimise(np.ones(1))
    assert best.lower - 1e-3 <= found.lower <= best.upper


def needle(seed, depth):
    """A random network that is at least 0.05, less a spike that reaches `depth` below 0.

    The spike is 0.002 wide in three directions, and has no gradient outside.
    """
    torch.manual_seed(seed)
    inputs = (3, 5, 20, 70)[seed % 4]
    base, box = mlp(inputs, 8, 8, 1).double(), fastdual.Ball(torch.zeros(1, inputs).double(), 1.0)
    point, across = 1.8 * torch.rand(1, inputs).double() - 0.9, torch.randn(3, inputs).double()
    first, second, last = base.requires_grad_(False)[::2]
    last.bias += 0.05 - fastdual.bound(base, box).lower[0]
    height, across = float(base(point)) + depth, torch.cat([across, -across])
    # Six more neurons sum to the distance from the point, and one more is the spike.
    weights = torch.cat([first.weight, across]), torch.cat([first.bias, -across @ point[0]])
    spike = torch.block_diag(second.weight, across.new_full((1, 6), -1000))
    layers = [
        linear(*(part.tolist() for part in weights)),
        nn.ReLU(),
        linear(spike.tolist(), [*second.bias.tolist(), 1]),
        nn.ReLU(),
        linear([[*last.weight[0].tolist(), -height]], last.bias.tolist()),
        *[nn.Tanh()] * (seed % 5 == 4),
    ]
    return fastdual.trace(nn.Sequential(*layers).requires_grad_(False), point), box, point


@pytest.mark.parametrize("seed", some(range(200), 67))
def test_a_counterexample_that_attacks_miss_is_never_proved_away(seed):
    depth = 10.0 ** -(1 + seed % 7)
    graph, box, point = needle(seed, depth)
    assert graph(point).item() == pytest.approx(-depth, rel=0.01)
    goal = Goal.of_rows(graph, box, torch.ones(1, 1, 1))
    assert not Search(goal).run([("attack", Attack("each", 30, 8, samples=500))]).witnesses
    with refining_at_once(4) if seed % 3 == 1 else nullcontext():
        results = results_until(250, graph, box, decide=True, attack=False)
    assert results[-1].lower <= graph(point)


def test_the_same_spike_is_proved_harmless_if_it_is_short():
    graph, box, _ = needle(2, -10)
    assert fastdual.minimise(graph, box, decide=True, attack=False).lower > 0


def test_the_commands_decide_what_the_lp_cannot(tmp_path):
    """The margin is r(x) − r(x) + 0.25, less 1 for each unit that x is above 2."""
    network = network_file(
        tmp_path, ([[1], [1], [1]], [0, 0, -2]), ([[1, -1, -1], [0] * 3], [0.25, 0])
    )
    np.savez(tmp_path / "data.npz", x=np.float32([[0], [1.5]]), y=[0, 0])

    def run(command, *options):
        line = [command, network, "--data", tmp_path / "data.npz", "--json", *options]
        return json.loads(CliRunner().invoke(cli.app, [*map(str, line)]).stdout)

    for _ in "first", "resumed":
        found = run(
            "certify", "--eps", 1, "--method", "complete", "--records", tmp_path / "records"
        )
        assert (found["certified_examples"], found["attacked"]) == ([0], 1)
        assert {"stage": "splitting", "verdict": "certified", "examples": 1} in found["stages"]
    radii = run("radius", "--method", "complete", "--tolerance", 0.2, "--select", "1:2")["radii"]
    assert 0.55 <= radii[0] < 0.75
    for rungs, least in zip(
        run("check", "--eps", 1, "--milp")["ladder"], (0.25, -0.25), strict=True
    ):
        assert rungs["branch_lower"] <= least <= rungs["branch_upper"] + 1e-9
        assert rungs["branch_lower"] == pytest.approx(rungs["milp_lower"], abs=2e-4)


def test_check_reports_a_search_that_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr("fastdual.branch.planes.less", lambda bound, level: bound - level + 1)
    np.savez(tmp_path / "data.npz", x=np.float32([[0]]), y=[1])
    line = [
        "check",
        network_file(tmp_path, ([[1], [0]], [0, 0])),
        "--data",
        tmp_path / "data.npz",
        "--milp",
    ]
    result = CliRunner().invoke(cli.app, [*map(str, line), "--eps", "1"])
    assert (result.exit_code, "OUT OF ORDER" in result.stdout) == (1, True)
