"""`--layers`, on an ONNX file with an op that only the user's file knows."""

import json
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from crosscheck.common.layer_files import layers_from
from fastdual.layers import REGISTERED
from tests.crosscheck.cli.test_cli import assert_refused, run
from tests.onnx_models import make_model, op, weights
from tests.sweep import SWEEP

WAVE = """
import torch

import fastdual
from fastdual.layers import Smooth

print("loading")


class WaveModule(torch.nn.Module):
    def forward(self, z):
        return z * z.sigmoid()


@fastdual.register("wave", onnx="com.example.Wave")
class Wave(Smooth):
    curvature = 1.0

    def forward(self, z):
        return z + self.node.options["gain"] * z.sin()
"""
SILU = """
import fastdual
from fastdual.layers import Smooth
from wave_layer import WaveModule


@fastdual.register("silu", module=WaveModule)
class Silu(Smooth):
    curvature = 0.5

    def forward(self, z):
        return z * z.sigmoid()
"""
MODEL = """
from torch import nn
from wave_layer import WaveModule


def build():
    return nn.Sequential(nn.Linear(2, 3), WaveModule(), nn.Linear(3, 2))
"""
ON_DATA = "wave.onnx --data wave.npz --json"
LAYERS = "--layers wave_layer.py"
RESTS = "the results rest on your layer for 'wave' in wave_layer.py"
X = np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)


def network(x):
    z = x @ weights(2, 4)
    return (z + 0.5 * np.sin(z)) @ weights(4, 2)


def write_wave_files():
    wave = op("Wave", "z", out="h", domain="com.example", gain=0.5)
    first, last = op("MatMul", "x", weights(2, 4), out="z"), op("MatMul", "h", weights(4, 2))
    model = make_model(["n", 2], first, wave, last)
    model.opset_import.append(helper.make_opsetid("com.example", 1))
    Path("wave.onnx").write_bytes(model.SerializeToString())
    np.savez("wave.npz", x=X, y=network(X).argmax(1))
    Path("wave_layer.py").write_text(WAVE)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_wave_files()
    before = dict(REGISTERED)
    yield
    assert dict(REGISTERED) == before
    assert "wave_layer" not in sys.modules


def result_of(line, rests=RESTS):
    result = run(*line.split())
    assert result.exit_code == 0, result.output
    assert rests in result.stderr
    return json.loads(result.stdout)


def test_certify_proves_some_and_replays_counterexamples_of_the_others():
    line = f"certify {ON_DATA} --eps 0.4 --method optimized --counterexamples found"
    document = result_of(f"{line} {LAYERS}")
    assert document["certified"] > 0
    found = [*Path("found").glob("*.npz")]
    assert len(found) == document["attacked"] > 0
    for saved in map(np.load, found):
        assert network(saved["x"]).argmax(1) != saved["y"]
    assert_refused(run(*line.split()), "Wave")


def test_radius_check_and_alpha():
    assert min(result_of(f"radius {ON_DATA} --tolerance 0.01 --select 0:2 {LAYERS}")["radii"]) > 0
    assert result_of(f"check {ON_DATA} --eps 0.1 --select 0 {LAYERS}")["ok"]
    Path("relu.onnx").write_bytes(make_model(["n", 2], op("Relu", "x")).SerializeToString())
    line = f"alpha {ON_DATA} --eps 0.1 --select 0 --policy crown {LAYERS}"
    result_of(line.replace("wave.onnx", "relu.onnx"), "uses no layer of wave_layer.py")


def test_audit():
    line = {"input_lower": -1, "input_upper": 1, "lower_slope": 1, "lower_offset": -0.43}
    z = X @ weights(2, 4)
    line["at_centre"] = z + 0.5 * np.sin(z)
    np.savez("claims.npz", **{f"lines/theirs/{field}": value for field, value in line.items()})
    assert (
        result_of(f"audit {ON_DATA} --eps 0.1 --claims claims.npz {LAYERS}")["counts"]["proved"]
        == 24
    )


@pytest.mark.parametrize(("beyond", "verdict"), [(-0.01, "sat"), (50, "unsat")])
def test_verify(beyond, verdict):
    names = "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1"))
    box = "".join(f"(assert (>= X_{i} -1)) (assert (<= X_{i} 1))" for i in (0, 1))
    Path("q.vnnlib").write_text(f"{names} {box} (assert (>= Y_0 {beyond}))")
    document = result_of(f"verify q.vnnlib --network wave.onnx --json {LAYERS}")
    assert document["verdict"] == verdict
    if verdict == "sat":
        assert network(np.array(document["witness"]["x"]))[0] >= beyond
    else:
        Path("result").write_text("unsat")
        line = "verify q.vnnlib --network wave.onnx --result-file result --layers absent.py"
        assert_refused(run(*line.split()), "absent.py")
        assert Path("result").read_text() == "error\n"


def test_train_with_two_files_of_which_the_second_imports_the_first():
    Path("silu.py").write_text(SILU)
    Path("model.py").write_text(MODEL)
    line = f"train model.py:build --data wave.npz --eps 0.01 --epochs 1 --out out --json {LAYERS}"
    result_of(f"{line} --layers silu.py", "your layer for 'silu' in silu.py")
    Path("silu.py").write_text(SILU.replace("0.5", "0.6"))
    assert "other layers" in run(*line.split(), "--layers", "silu.py").stderr


def test_records_notice_a_changed_file_but_not_a_moved_one():
    line = f"certify {ON_DATA} --eps 0.1 --records run.jsonl"
    first = result_of(f"{line} {LAYERS}")
    records = Path("run.jsonl").read_bytes()
    Path("wave_layer.py").rename("moved.py")
    assert result_of(f"{line} --layers moved.py", "resuming") == first
    Path("moved.py").write_text(WAVE.replace("1.0", "2.0"))
    result = run(*line.split(), "--layers", "moved.py")
    assert result.exit_code == 2
    assert "layers_sha256" in result.stderr
    assert Path("run.jsonl").read_bytes() == records


def test_a_file_that_the_network_does_not_use_is_named():
    Path("other.py").write_text(WAVE.replace('"wave"', '"other"').replace("example.Wave", "Other"))
    line = f"certify {ON_DATA} --eps 0.1 --layers other.py {LAYERS}"
    result_of(line, "the network uses no layer of other.py")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read bad.py"),
        ("x = (", "SyntaxError"),
        ("\0", "bad.py"),
        ("\nimport a_missing_package", "bad.py, line 2: ModuleNotFoundError"),
        (WAVE.replace('print("loading")', "") + "raise SystemExit(0)", "SystemExit"),
        ("x = 1", "registers no layer"),
    ],
)
def test_a_bad_file_gets_one_line(text, cause):
    if text is not None:
        Path("bad.py").write_text(text)
    assert_refused(run(*f"certify {ON_DATA} --eps 0.1 --layers bad.py".split()), cause)


def test_a_thread_without_the_files_never_meets_their_layers():
    met = []

    def other_run():
        with layers_from(None):
            met.append("wave" in REGISTERED)

    thread = threading.Thread(target=other_run)
    with layers_from([Path("wave_layer.py")]):
        thread.start()
        thread.join(0.05)
    thread.join()
    assert met == [False]


@pytest.mark.skipif(not SWEEP, reason="it starts two processes; a cluster is tested in every run")
def test_local_workers():
    line = f"certify {ON_DATA} --eps 0.3 --chunk-size 2 {LAYERS}"
    assert result_of(f"{line} --jobs 2") == result_of(line)
