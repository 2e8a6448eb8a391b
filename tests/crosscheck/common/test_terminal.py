"""What every command prints: names as text, the note on the reals, and output that fails."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from crosscheck.cli import app
from crosscheck.common.terminal import OVER_THE_REALS, printable
from tests.crosscheck.cli.test_cli import run
from tests.crosscheck.decide.test_verify import query_text
from tests.onnx_models import make_model, op, save, weights

ODD_NAME = "a\x1b[2J\x9b\u202e\nforged\r"
COMMANDS = {
    "check": "check model.onnx --data data.npz --eps 1 --milp",
    "certify": "certify model.onnx --data data.npz --eps 0.001 --certificates proofs",
    "radius": "radius model.onnx --data data.npz --tolerance 0.1",
    "alpha": "alpha model.onnx --data data.npz --eps 1 --policy crown",
    "verify": "verify q.vnnlib --network model.onnx",
    "recheck": "recheck model.onnx proofs",
}
needs_a_full_disk = pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")


def write_network(activation="Relu", name=ODD_NAME):
    model = make_model(
        [1, 2],
        op("MatMul", "x", weights(2, 4), out="h"),
        op(activation, "h", out="a"),
        op("Gemm", "a", weights(4, 2), np.float32([9, 0])),
    )
    for number, node in enumerate(model.graph.node):
        node.name = f"{name}{number}"
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = name
    save(Path(), model)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_network()
    np.savez("data.npz", x=np.float32([[0.1, 0.2]]), y=[0])
    Path("q.vnnlib").write_text(query_text([(0, 1)] * 2, 2, "(>= Y_0 -99)"))
    assert run(*COMMANDS["certify"].split()).exit_code == 0


def assert_plain(result):
    for line in result.stdout.split("\n") + result.stderr.split("\n"):
        assert line.isprintable()
        assert not line.startswith("forged")


def test_only_what_cannot_be_printed_is_escaped():
    assert printable(ODD_NAME) == r"a\x1b[2J\x9b\u202e\nforged\r"
    assert printable("couche é 層 \\ \udcff") == "couche é 層 \\ \\udcff"


@pytest.mark.parametrize("activation", ["Relu", "Tanh", "Hardmax"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_nodes_name_is_shown_as_text_in_results_and_refusals(command, activation):
    write_network(activation)
    result = run(*COMMANDS[command].split())
    assert_plain(result)
    if activation == "Hardmax" or command == "alpha":
        assert r"a\x1b[2J" in result.output


@pytest.mark.filterwarnings("error:Glyph")
def test_a_nodes_name_reaches_no_warning_of_the_plots():
    assert_plain(result := run(*COMMANDS["alpha"].split(), "--html", "page.html"))
    assert result.exit_code == 0


def test_the_names_of_files_and_tensors_are_shown_as_text():
    Path("proofs/0.json").rename(f"proofs/{ODD_NAME}.json")
    Path("q.vnnlib").write_text(
        "(declare-network f (declare-input \x1bc real [2]) (declare-output y real [2]))"
        "(assert (and (== \x1bc[0] 1) (== \x1bc[1] 1) (>= y[0] -99)))"
    )
    for command in "recheck", "verify":
        result = run(*COMMANDS[command].split())
        assert_plain(result)
        assert r"\x1b" in result.stdout


@pytest.mark.parametrize("command", ["alpha", "check", "certify", "radius", "verify"])
def test_a_run_says_once_that_its_verdicts_are_over_the_reals(command):
    table, document = (run(*COMMANDS[command].split(), *options) for options in ([], ["--json"]))
    assert table.output.count(OVER_THE_REALS) == document.stderr.count(OVER_THE_REALS) == 1
    assert json.loads(document.stdout)["version"] == 1


def started(line, unbuffered="", **streams):
    program = [sys.executable, "-c", "from crosscheck.cli import main; main()"]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    streams = {"stderr": subprocess.PIPE} | streams
    return subprocess.run([*program, *line.split()], text=True, env=environment, **streams)


@needs_a_full_disk
@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_hides_that_its_result_was_not_written(command, monkeypatch, capsys):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        with pytest.raises(SystemExit, match="1"):
            app(COMMANDS[command].split())
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("error: cannot write standard output (No space left")


@needs_a_full_disk
@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("line", ["--help", "--name", "supports --vnnlib-versions"])
def test_a_full_disk_gives_one_line_and_status_1(line, unbuffered):
    with open("/dev/full", "w") as full:
        done = started(line, unbuffered, stdout=full)
        assert started(line, unbuffered, stdout=full, stderr=full).returncode == 1
    (message,) = done.stderr.splitlines()
    assert (done.returncode, "No space left" in message) == (1, True)


def test_a_reader_that_has_left_gets_no_message():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        done = started("supports --vnnlib-versions", stdout=pipe)
    assert (done.returncode, done.stderr) == (1, "")
