"""The command line, as a user meets it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from typer.testing import CliRunner

import crosscheck
import fastdual
from crosscheck import cli
from crosscheck.cli.options import BoxMethod, Method
from crosscheck.commands.alpha import StudyFiles
from fastdual.layers import LAYERS

DEMO = Path(crosscheck.__file__).parent / "demo_data"
NETWORK, DIGITS = DEMO / "mnist-small.onnx", DEMO / "digits.npz"
X, Y = np.load(DIGITS)["x"].reshape(-1, 1, 28, 28), np.load(DIGITS)["y"]
FIXED_METHODS = ["wong-kolter", "crown", "zero", "one", "interval"]


def run(*arguments):
    return CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)


def result_of(command, *options, data=DIGITS):
    result = run(
        command, NETWORK, "--data", data, "--eps", 0.05, "--clip", 0, 1, "--json", *options
    )
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def saved(folder, x=X, y=Y):
    np.savez(folder / "data.npz", x=x, y=y)
    return folder / "data.npz"


def one_op(folder, op, shape):
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", *shape])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n"] + [None] * len(shape))
    graph = helper.make_graph([helper.make_node(op, ["x"], ["y"])], "net", [x], [y])
    onnx.save(helper.make_model(graph), folder / "net.onnx")
    return folder / "net.onnx"


def test_demo_runs_as_an_installed_command(tmp_path):
    command = Path(sys.executable).with_name("dualcheck")
    done = subprocess.run([command, "demo"], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("All five checks passed.\n")
    assert "divided by 255" in done.stderr


def test_check_numbers_examples_as_the_data_set_does_and_writes_a_page(tmp_path):
    options = "--select", "6:7", "--norm", "1", "--intermediate", "crown"
    report = result_of("check", *options, "--html", tmp_path / "check.html")
    assert "All five checks passed." in (tmp_path / "check.html").read_text(encoding="utf-8")
    assert (report["ok"], report["examples"], np.shape(report["lp"])) == (True, [6], (1, 9))


def test_a_failed_check_exits_with_1_and_names_the_layer(monkeypatch):
    monkeypatch.setattr(LAYERS["linear"], "bias", lambda self, like: like.new_zeros(self.node.size))
    result = run("check", NETWORK, "--data", DIGITS, "--eps", 0.01, "--select", "0")
    assert result.exit_code == 1
    assert "tightness: layer 'fc" in result.stdout


@pytest.mark.parametrize("method", FIXED_METHODS)
def test_certify_counts_what_float64_proves(method, tmp_path):
    labels = np.array([0, *Y[1:]])
    counts = result_of("certify", "--method", method, data=saved(tmp_path, y=labels))
    ball = fastdual.Ball(torch.tensor(X / 255), 0.05, clip=(0, 1))
    arguments = fastdual.load_onnx(NETWORK), ball, fastdual.margins(torch.tensor(labels), 10)
    b = (
        fastdual.interval_bound(*arguments)
        if method == "interval"
        else fastdual.bound(*arguments, method)
    )
    proved = (b.lower > 0).all(1).nonzero().flatten().tolist()
    assert (counts["examples"], counts["misclassified"]) == (8, 1)
    assert (counts["certified"], counts["certified_examples"]) == (len(proved), proved)


def test_certify_prints_a_table_and_keeps_progress_off_standard_output():
    result = run("certify", NETWORK, "--data", DIGITS, "--eps", 0.01)
    assert result.stdout.splitlines()[3].split() == ["certified", "8", "100.00%"]
    assert "8/8" in result.stderr


def test_alpha_takes_several_radii_and_policies(monkeypatch):
    calls = []
    monkeypatch.setattr("crosscheck.commands.alpha.run_alpha", lambda *given: calls.append(given))
    options = "--eps 0.2 --eps 0.1 --policy zero --policy my.py:rule --intermediate lp --html a"
    assert run("alpha", NETWORK, "--data", DIGITS, *options.split()).exit_code == 0
    ((request, *rest),) = calls
    assert (request.eps, request.select) == (0.2, None)
    assert rest == [[0.2, 0.1], ["zero", "my.py:rule"], "lp", StudyFiles(Path("a")), False, None]


def test_the_command_offers_every_policy():
    shared = {*fastdual.POLICIES, "interval", "optimized"}
    assert set(Method) == {*shared, "lp-last", "lp-all", "milp", "complete"}
    assert set(BoxMethod) == {*shared, "lp"}


def test_data_saved_in_other_ways_gives_the_same_bounds(tmp_path):
    def bounds(x):
        return result_of("check", "--select", "0", "--eps", 0.002, data=saved(tmp_path, x))["dual"]

    clean = bounds((X / 255).astype(np.float32))
    for x in (X.reshape(8, 784) / 255, X[:, 0]):
        assert bounds(x) == clean


def cut(folder, source):
    (folder / source.name).write_bytes(source.read_bytes()[:1000])
    return folder / source.name


def checkpoint(folder):
    torch.save(torch.nn.Linear(2, 2).state_dict(), folder / "model.onnx")
    return folder / "model.onnx"


BAD_INPUTS = {
    "No such file": lambda d: (d / "none.onnx", DIGITS),
    "no such file or folder": lambda d: (NETWORK, d / "none.npz"),
    "cut short": lambda d: (cut(d, NETWORK), DIGITS),
    "cut short or is not an .npz": lambda d: (NETWORK, cut(d, DIGITS)),
    "PyTorch checkpoint": lambda d: (checkpoint(d), DIGITS),
    "Hardmax": lambda d: (one_op(d, "Hardmax", [784]), DIGITS),
    "60000 output(s)": lambda d: (one_op(d, "Relu", [60_000]), DIGITS),
    "but the network takes": lambda d: (NETWORK, saved(d, X[..., :27])),
    "NaN": lambda d: (NETWORK, saved(d, X * np.nan)),
    "has the label 17": lambda d: (NETWORK, saved(d, y=Y + 10)),
    "clip is reversed": lambda d: (NETWORK, DIGITS, "--clip", 1, 0),
    "outside clip": lambda d: (NETWORK, saved(d, X * 1.0), "--clip", 0, 1),
    "eps is negative": lambda d: (NETWORK, DIGITS, "--eps", -1),
    "not finite": lambda d: (NETWORK, DIGITS, "--eps", "nan"),
    "goes past": lambda d: (NETWORK, DIGITS, "--select", "0:9"),
}


def assert_refused(result, cause):
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert cause in line


@pytest.mark.parametrize("command", ["check", "certify"])
@pytest.mark.parametrize("cause", BAD_INPUTS)
def test_bad_input_gets_one_line_and_status_2(command, cause, tmp_path):
    network, data, *options = BAD_INPUTS[cause](tmp_path)
    result = run(command, network, "--data", data, "--eps", 0.1, *options)
    assert_refused(result, cause)
    assert "; " in result.stderr, "the remedy follows the cause"


@pytest.mark.parametrize("command", ["check", "alpha"])
def test_a_page_that_cannot_be_written_is_refused_before_the_work(command, tmp_path):
    options = "--eps", 0.1, "--html", tmp_path / "none" / "page.html"
    assert_refused(run(command, NETWORK, "--data", DIGITS, *options), "page.html")


def test_a_network_too_large_for_the_lp_is_refused(tmp_path):
    data = saved(tmp_path, np.zeros((1, 2, 60_000), np.float32), [1])
    network = one_op(tmp_path, "GlobalAveragePool", [2, 60_000])
    assert_refused(run("check", network, "--data", data, "--eps", 0.1), "smaller network")
    assert run("certify", network, "--data", data, "--eps", 0.1).exit_code == 0
