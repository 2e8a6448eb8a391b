"""`--method milp`, `check --milp`, saved counterexamples, and certificates."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

import exact
import fastdual
from crosscheck.bridge.network import to_network
from crosscheck.decide.classifier import decide, margin_goal
from tests.crosscheck.cli.test_cli import run
from tests.crosscheck.decide.stages import lp_bounds
from tests.crosscheck.decide.test_verify import network_file
from tests.exact.cases import mlp
from tests.networks import linear
from tests.onnx_models import make_model, op, save, weights


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("task"), np.random.default_rng(5)
    shapes = (8, 4), (8, 8), (3, 8)
    layers = [(np.float32(rng.normal(size=s)), np.float32(rng.normal(size=s[0]))) for s in shapes]
    network, x = mlp(*layers), np.float32(rng.normal(size=(10, 4)))
    y = network.forward(x)[network.output].argmax(1)
    np.savez(folder / "data.npz", x=x, y=y)
    least = []
    for centre, c in zip(x, fastdual.margins(torch.tensor(y), 3).numpy(), strict=True):
        ball = exact.Ball(centre, 0.7)
        milp = exact.MILP(network, ball, exact.interval_boxes(network, ball))
        least.append(min(milp.minimise(row).upper for row in c))
    arguments = network_file(folder, *layers), "--data", folder / "data.npz", "--eps", 0.7
    return arguments, x, np.array(least)


def result_of(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_milp_decides_every_example_and_its_counterexamples_replay(task, tmp_path, monkeypatch):
    monkeypatch.setattr("crosscheck.decide.classifier.ATTACKS", [])
    arguments, x, least = task
    result = result_of("certify", *arguments, "--method", "milp", "--counterexamples", tmp_path)
    assert result["certified_examples"] == np.flatnonzero(least > 0).tolist()
    assert {s["verdict"] for s in result["stages"] if s["stage"] == "milp"} == {
        "certified",
        "attacked",
    }
    assert len([*tmp_path.iterdir()]) == result["attacked"] == (least < 0).sum()
    session = onnxruntime.InferenceSession(arguments[0])
    for example in np.flatnonzero(least < 0):
        point = np.load(tmp_path / f"{example}.npz")
        assert abs(point["x"] - x[example]).max() <= 0.7
        assert session.run(None, {"x": np.float32(point["x"])})[0].argmax() != point["y"].item()


def test_a_longer_time_limit_retries_what_ran_out_of_time(task, tmp_path):
    options = "certify", *task[0], "--method", "milp", "--records", tmp_path / "records"
    assert result_of(*options, "--time-limit", 1e-9)["undecided"] > 0
    before = (tmp_path / "records").read_text()
    result_of(*options, "--time-limit", 1e-9)
    assert (tmp_path / "records").read_text() == before
    done = result_of(*options, "--chunk-size", 1)
    records = [*map(json.loads, (tmp_path / "records").read_text().splitlines()[1:])]
    first_margins = {record["example"]: record["margin"] for record in records[:10]}
    order = [first_margins[record["example"]] for record in records[10:]]
    assert len(order) > 1
    assert order == sorted(order, reverse=True)
    assert (done["undecided"], done["certified"]) == (0, (task[2] > 0).sum())
    assert result_of(*options) == done


def test_check_shows_the_whole_ladder(task):
    arguments, _, least = task
    ladder = result_of("check", *arguments, "--select", "0:3", "--milp")["ladder"]
    for rungs, truth in zip(ladder, least, strict=False):
        assert rungs["dual"] - 1e-9 <= rungs["lp"] <= rungs["milp_lower"] + 1e-9
        assert [rungs["milp_lower"], rungs["milp_upper"]] == pytest.approx([truth] * 2, abs=1e-6)
        assert truth <= rungs["attack"] + 1e-9
        assert rungs["verdict"] == ("certified" if truth > 0 else "violated")
    assert "true minimum" in run("check", *arguments, "--select", "0", "--milp").stdout


def test_the_true_minimum_takes_no_bound_from_the_optimiser(task, monkeypatch):
    arguments, _, least = task
    bound = fastdual.bound

    def too_high(*given, **options):
        found = bound(*given, **options)
        is_optimized = isinstance(options.get("intermediate"), fastdual.Optimizer)
        return replace(found, lower=found.lower + 100 * is_optimized)

    monkeypatch.setattr(fastdual, "bound", too_high)
    (rungs,) = result_of("check", *arguments, "--select", "0", "--milp")["ladder"]
    assert rungs["milp_lower"] == pytest.approx(least[0], abs=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "milp", "--norm", "2"], "but not 2"),
        (["--time-limit", "nan"], "--time-limit is nan"),
        (["--norm", "1", "--certificates", "proofs"], "cover boxes and --norm inf"),
    ],
)
def test_refusals(task, options, message):
    result = run("certify", *task[0], *options)
    assert result.exit_code == 2
    assert message in result.stderr


def constant(value):
    return np.array(value, dtype=np.float32)


PIECEWISE = {
    "leaky": [op("LeakyRelu", "h", out="a", alpha=0.2)],
    "abs": [op("Abs", "h", out="a")],
    "clamp": [op("Clip", "h", constant(-0.3), constant(0.4), out="a")],
    "min and max": [
        op("Min", "h", constant(0.2), out="m"),
        op("Neg", "h", out="n"),
        op("Max", "m", "n", out="a"),
    ],
    "max-pool": [op("MaxPool", "h", out="a", kernel_shape=[3], pads=[1, 1])],
    "curved": [op("Tanh", "h", out="a")],
}


@pytest.mark.parametrize("name", PIECEWISE)
def test_the_milp_takes_every_piecewise_linear_layer_and_names_any_other(name, tmp_path):
    first = op("MatMul", "x", weights(2, 6), out="w"), op("Add", "w", weights(6) / 4, out="h")
    last = op("Flatten", "a", out="f"), op("MatMul", "f", weights(6, 2))
    path = save(tmp_path, make_model([1, 1, 2], *first, *PIECEWISE[name], *last))
    graph, box = fastdual.load_onnx(path), exact.Box([-1, -1], [1, 1])
    network = to_network(graph)
    if name == "curved":
        with pytest.raises(ValueError, match="'a' is not one"):
            exact.MILP(network, box)
        np.savez(tmp_path / "data.npz", x=np.float32([[0.1, 0.2]]), y=[0])
        options = "certify", path, "--data", tmp_path / "data.npz", "--eps", 1, "--method"
        assert "Tanh node 'a'" in run(*options, "milp").stderr
        return
    axis = torch.linspace(-1, 1, 201, dtype=torch.float64)
    grid = graph(torch.cartesian_prod(axis, axis)[:, None]).numpy()
    milp, nodes = exact.MILP(network, box, exact.interval_boxes(network, box)), 0
    for c in [1, 0], [-1, 0], [1, -1], [0.5, 1], [0, -1]:
        found, least = milp.minimise(c), (grid @ c).min()
        assert least - 0.05 <= found.upper - 1e-6 <= found.lower <= least
        nodes += found.nodes
    assert nodes > 5


def test_the_optimiser_stage_takes_a_curved_network():
    x, labels = torch.zeros(2, 1, dtype=torch.float64), torch.tensor([0, 0])
    layers = linear([[1], [1]]), torch.nn.Tanh(), linear([[1, -1], [0, 0]], [0.5, 0])
    graph = fastdual.trace(torch.nn.Sequential(*layers), x)
    decisions = decide(graph, fastdual.Ball(x, torch.tensor([0.1, 9.0])), labels, "optimized")
    assert [(d.stage, d.verdict) for d in decisions] == [
        ("crown", "certified"),
        ("optimized", "not certified"),
    ]


def test_a_point_counts_only_if_the_original_model_is_wrong_too():
    x, labels = torch.zeros(1, 1, dtype=torch.float64), torch.tensor([0])
    graph = fastdual.trace(torch.nn.Sequential(linear([[-1], [0]], [0.05, 0])), x)
    for p in (math.inf, 1):
        found = margin_goal(graph, fastdual.Ball(x, 0.1, p), labels).replay(labels, x + 0.1)
        assert found[0].x == [np.nextafter(np.float32(0.1), np.float32(0))]
    other = replace(graph, original=lambda z: graph(0 * z))
    verdicts = [decide(g, fastdual.Ball(x, 0.1), labels, "milp")[0].verdict for g in (graph, other)]
    assert verdicts == ["attacked", "undecided"]


def test_the_lp_stage_survives_an_overflow_but_hides_no_mistake():
    x, c = torch.zeros(1, 1, dtype=torch.float64), torch.ones(1, 1, 1, dtype=torch.float64)
    layers = [part for _ in range(3) for part in (linear([[1e150]]), torch.nn.ReLU())]
    graph = fastdual.trace(torch.nn.Sequential(*layers), x)
    assert lp_bounds(graph, fastdual.Ball(x, 1.0), c, "lp").item() == -math.inf
    with pytest.raises(ValueError, match="intermediate is"):
        lp_bounds(graph, fastdual.Ball(x, 0.0), c, "misspelt")


def test_recheck_needs_no_torch_and_no_solver(task, tmp_path):
    arguments = task[0]
    result = result_of("certify", *arguments, "--method", "lp-all", "--certificates", tmp_path)
    count = result["certified"]
    assert sorted(int(file.stem) for file in tmp_path.iterdir()) == result["certified_examples"]
    blocked = "torch", "cvxpy", "highspy", "clarabel", "fastdual", "scipy.optimize"
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked}));"
        "import crosscheck.cli; crosscheck.cli.main()"
    )
    command = [sys.executable, "-c", program, "recheck", arguments[0], tmp_path]
    assert subprocess.check_output(command, text=True).endswith(
        f"{count} of {count} proved over the reals.\n"
    )
    file = next(tmp_path.iterdir())
    file.write_text(file.read_text().replace('"eps": 0.7', '"eps": 7.0'))
    refused = run("recheck", arguments[0], file)
    assert (refused.exit_code, "NOT PROVED" in refused.stdout) == (1, True)
    file.write_text("{")
    assert run("recheck", arguments[0], file).exit_code == 2


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("command", ["certify", "check"])
def test_a_run_with_another_eps_keeps_the_earlier_certificates(command, task, tmp_path):
    options = command, *task[0], "--select", 0, "--certificates", tmp_path
    run(*options, "--eps", 0.02)
    first = contents(tmp_path)
    assert "0-2.json" in run(*options, "--eps", 0.01).stderr
    both = contents(tmp_path)
    assert both.items() > first.items()
    proofs = result_of("recheck", task[0][0], tmp_path)["certificates"]
    assert [proof["claim"].split()[6] for proof in proofs] == ["0.02", "0.01"]
    (tmp_path / "0.json").write_bytes(first["0.json"][:99])
    for eps in 0.01, 0.02:
        assert "kept" not in run(*options, "--eps", eps).stderr
    assert contents(tmp_path) == both


def test_a_run_with_another_eps_keeps_the_earlier_counterexamples(task, tmp_path):
    options = "certify", *task[0], "--method", "optimized", "--counterexamples", tmp_path
    run(*options)
    first = contents(tmp_path)
    assert "kept" not in run(*options).stderr
    assert contents(tmp_path) == first != {}
    assert "-2.npz" in run(*options, "--eps", 2).stderr
    assert contents(tmp_path).items() > first.items()


@pytest.mark.parametrize("network", ["lp-barrier/lpd-mlp-b-0.1", "wong-kolter/mnist-cnn"])
def test_certificates_of_real_networks(data, network, tmp_path):
    model, ball = data / f"{network}.onnx", ("--eps", 0.1, "--clip", 0, 1, "--select", 0)
    result_of("certify", model, "--data", data / "mnist", *ball, "--certificates", tmp_path)
    (result,) = result_of("recheck", model, tmp_path)["certificates"]
    assert result["claim"].startswith("output 7 is the largest within 0.1")
