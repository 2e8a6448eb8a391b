"""`--device`. The tests that need a card skip without one; DUALCHECK_DEVICE names another kind."""

import json
import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import crosscheck
import fastdual
from crosscheck.commands import chunks
from crosscheck.commands.request import Request
from crosscheck.decide.attack import Attack
from crosscheck.decide.bounds import optimize
from tests.crosscheck.cli.test_cli import DIGITS, NETWORK, assert_refused, run
from tests.crosscheck.decide.test_verify import network_file, query_text
from tests.meta_device import NothingOnMeta
from tests.networks import random_network

CARD = os.environ.get("DUALCHECK_DEVICE", "cuda")
needs_card = pytest.mark.skipif(
    CARD == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA card"
)

BALLS = "net.onnx --data data.npz --eps 0.3"
# Each line, and what its result must mention to show that it got as far as it should.
COMMANDS = {
    f"check {BALLS} --select 0 --milp": '"ok": true',
    "check net.onnx --query sat.vnnlib --counterexamples points": "violated",
    f"certify {BALLS} --method interval": "not certified",
    f"certify {BALLS} --method optimized --norm 1 --clip -9 9 --eps 1": "attacked",
    f"certify {BALLS} --method lp-all": "highs",
    f"certify {BALLS} --method milp --counterexamples points": '"stage": "milp"',
    "radius net.onnx --data data.npz --tolerance 0.1": "radii",
    f"alpha {BALLS} --select 0 --policy crown": "by_layer",
    "verify sat.vnnlib --network net.onnx": '"sat"',
    "verify few.vnnlib --network twins.onnx": "splitting",
    "verify many.vnnlib --network wide.onnx": "splitting",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("devices"), np.random.default_rng(3)
    for name, query, inputs in ("twins", "few", 2), ("wide", "many", 13):
        twins = (np.ones((2, inputs)), [0, 0]), ([[1, -1]], [0])  # r(Σx) − r(Σx)
        network_file(folder, *twins).rename(folder / f"{name}.onnx")
        (folder / f"{query}.vnnlib").write_text(query_text([(-1, 1)] * inputs, 1, "(<= Y_0 -0.9)"))
    layers = [(rng.normal(size=s), rng.normal(size=s[0]) / 4) for s in [(6, 3), (6, 6), (2, 6)]]
    path = network_file(folder, *layers).rename(folder / "net.onnx")
    x = torch.tensor(rng.normal(size=(8, 3)))
    np.savez(folder / "data.npz", x=x, y=fastdual.load_onnx(path)(x).argmax(1))
    (folder / "sat.vnnlib").write_text(query_text([(-1, 1)] * 3, 2, "(<= Y_0 9)"))
    return folder


@pytest.fixture
def result_of(files, monkeypatch):
    """The optimiser gets one step, so that the solvers are reached, and soon."""
    monkeypatch.chdir(files)
    monkeypatch.setattr("crosscheck.decide.classifier.EFFORTS", ((1, 1),))
    one = fastdual.Optimizer(1)
    for module in "decide.classifier", "commands.ladder":
        monkeypatch.setattr(f"crosscheck.{module}.MILP_BOXES", one)
    monkeypatch.setattr("crosscheck.decide.classifier.ATTACKS", [("attack", Attack("all", 2))])
    monkeypatch.setattr("crosscheck.commands.ladder.ATTACK", Attack("each", 2, starts=8))
    brief = partial(optimize, rows=one, boxes=one)
    monkeypatch.setattr("crosscheck.decide.query.QUICK", brief)

    def result_of(line, *options):
        if "lp-all" in line:
            monkeypatch.setattr("fastdual.optimize.groups.MOST_CONDENSED", 0)
        result = run(*line.split(), "--json", *options)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return result_of


def leaves(document, path=""):
    """By path, but for times and for what depends on the choice among tied optima."""
    if not isinstance(document, dict | list):
        return {path: document}
    entries = document.items() if isinstance(document, dict) else enumerate(document)
    return {
        where: leaf
        for key, entry in entries
        if key not in ("seconds", "box_seconds", "kkt", "replayed", "witness", "worst_neurons")
        for where, leaf in leaves(entry, f"{path}/{key}").items()
    }


@pytest.mark.parametrize("line", COMMANDS)
def test_no_command_makes_a_tensor_on_the_default_device(line, result_of, monkeypatch):
    expected, load = result_of(line), fastdual.load_onnx
    assert COMMANDS[line] in json.dumps(expected)

    def load_on_the_cpu(*arguments):
        with torch.device("cpu"):
            return load(*arguments)

    monkeypatch.setattr(fastdual, "load_onnx", load_on_the_cpu)
    # The default device does not reach into another thread.
    monkeypatch.setattr("crosscheck.commands.verify._within", lambda seconds, work: work())
    with torch.device("meta"), NothingOnMeta():
        assert leaves(result_of(line)) == leaves(expected)


@needs_card
@pytest.mark.parametrize(
    "line", [*COMMANDS, "demo", f"check {BALLS} --select 0 --html page.html --certificates proofs"]
)
def test_a_card_agrees_with_the_cpu(line, result_of, monkeypatch):
    expected, bind, used = result_of(line), fastdual.Graph.bind, set()

    def watched(graph, like, *arguments):
        used.add(like.device.type)
        return bind(graph, like, *arguments)

    monkeypatch.setattr(fastdual.Graph, "bind", watched)
    assert leaves(result_of(line, "--device", CARD)) == pytest.approx(leaves(expected), abs=1e-4)
    assert torch.device(CARD).type in used


@needs_card
def test_processes_on_a_card_resume_the_records_of_a_cpu(result_of, tmp_path):
    line, records = f"certify {BALLS} --chunk-size 2 --records", tmp_path / "records"
    expected = result_of(line, records)
    records.write_text("".join(records.read_text().splitlines(True)[:3]))
    assert result_of(line, records, "--device", CARD, "--jobs", 2) == expected


@needs_card
def test_check_and_study_take_a_model_on_a_card():
    model, shape = random_network("convolutional", 2, seed=3)
    x, results = torch.rand(2, *shape), []
    for device in "cpu", CARD:
        problem = model.to(device, torch.float32), fastdual.Ball(x.to(device), 0.2, clip=(0, 1))
        report, (trial,) = crosscheck.check(*problem), crosscheck.study(*problem).trials
        assert report.ok, report
        results.append(np.stack([report.lp, trial.lp, trial.policies["crown"].lower]))
    assert results[1] == pytest.approx(results[0], abs=1e-7)


@pytest.mark.parametrize("device", ["abacus", "cuda:99", "meta"])
@pytest.mark.parametrize(
    "line",
    [
        "demo",
        "check absent.onnx --query sat.vnnlib",
        "certify absent.onnx --data data.npz --eps 1 --records new.jsonl",
        "radius absent.onnx --data data.npz --jobs 2",
        "alpha absent.onnx --data data.npz --eps 1",
        "verify sat.vnnlib --network absent.onnx",
    ],
)
def test_a_device_that_cannot_be_used_is_refused_first(line, device, files, monkeypatch):
    monkeypatch.chdir(files)
    assert_refused(run(*line.split(), "--device", device), f"--device {device} cannot be used")


def test_a_card_gets_larger_chunks_and_a_full_one_is_explained(monkeypatch):
    task = Request(NETWORK, DIGITS, 0.1, np.inf, None, None, "test", None).load()
    monkeypatch.setattr(chunks, "SMALLEST_CHUNK", 1)
    assert [len(chunks.chunks_of(task, None, (), name)) for name in ("cpu", "cuda:1")] == [8, 1]

    def full(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(fastdual, "bound", full)
    result = run("certify", NETWORK, "--data", DIGITS, "--eps", 0.1)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "out of memory; try" in result.stderr


def test_the_import_check_runs_float32_without_tf32_or_autocast():
    graph, seen = fastdual.trace(torch.nn.Sequential(torch.nn.Linear(2, 1)), torch.zeros(1, 2)), []

    def one_in_a_thousand_off(x):
        seen.append(torch.backends.cudnn.conv.fp32_precision)
        return graph.original(x) + 1e-3

    with torch.autocast("cpu"):
        wrong = replace(graph, original=one_in_a_thousand_off)
        report = crosscheck.check(wrong, fastdual.Ball(torch.ones(1, 2), 0.1))
    assert report.status("import") == "failed"
    assert seen in (["none"], ["ieee"])
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_alpha_takes_up_to_ten_examples_unless_told(result_of, monkeypatch):
    line = f"alpha {BALLS} --policy crown"
    assert result_of(line)["examples"] == [*range(8)]
    monkeypatch.setattr("crosscheck.commands.alpha.DEFAULT_EXAMPLES", 1)
    assert result_of(line)["examples"] == [0]
    assert result_of(line, "--select", "6:")["examples"] == [6, 7]
