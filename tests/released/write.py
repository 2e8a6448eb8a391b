"""Writes a folder of fixtures with whichever dualcheck is on the path. Run it once, on a release:

PYTHONPATH=RELEASE python tests/released/write.py tests/released/NAME
"""

import json
import os
import re
import runpy
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from interface import interface
from onnx import helper, numpy_helper
from typer.testing import CliRunner

import crosscheck
from crosscheck import cli
from crosscheck.testing import DualLayerError, assert_dual_layer

BALLS = "net.onnx --data data.npz"
TRAIN = (
    "train own_code.py:small --data data.npz --eps 0.05 --out run --epochs 3 --batch-size 4 "
    "--rate 0.05 --focus 0.5"
)
COMMANDS = {
    "check": f"check {BALLS} --eps 0.2 --select 0:2",
    "check-query": "check net.onnx --query holds.vnnlib --milp --certificates query-certificates",
    "certify": f"certify {BALLS} --eps 0.2 --method lp-all --records records.jsonl "
    "--certificates certificates",
    "radius": f"radius {BALLS} --select 0:2 --tolerance 0.01",
    "alpha": f"alpha {BALLS} --eps 0.5 --select 0:1 --policy crown --policy optimized",
    "verify-unsat": "verify holds.vnnlib --network net.onnx",
    "verify-sat": "verify fails.vnnlib --network net.onnx",
    "recheck": "recheck net.onnx certificates query-certificates",
    "train": TRAIN,
}
QUERY = """\
(declare-const X_0 Real) (declare-const X_1 Real)
(declare-const Y_0 Real) (declare-const Y_1 Real) (declare-const Y_2 Real)
(assert (and (>= X_0 -0.5) (<= X_0 0.5) (>= X_1 -0.5) (<= X_1 0.5)))
(assert (>= Y_0 {}))
"""
OWN_CODE = '''\
"""A user's architecture, and a user's layer with a bug."""

from dataclasses import replace

from torch import nn

from fastdual.layers import LAYERS


def small():
    return nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 3))


class LowChord(LAYERS["relu"]):
    def lines(self, lower, upper, alpha):
        right = super().lines(lower, upper, alpha)
        return replace(right, upper_offset=right.upper_offset / 2)
'''


def write_inputs():
    rng = np.random.default_rng(2)
    nodes, weights, source = [], [], "x"
    x = values = rng.uniform(-1, 1, (12, 2)).astype(np.float32)
    for i, shape in enumerate([(2, 5), (5, 5), (5, 3)]):
        if i:
            nodes.append(helper.make_node("Relu", [source], [source := f"relu{i}"]))
            values = np.maximum(values, 0)
        w, b = (rng.normal(size=size).astype(np.float32) for size in (shape, shape[1]))
        weights += [numpy_helper.from_array(w, f"w{i}"), numpy_helper.from_array(b / 4, f"b{i}")]
        nodes.append(helper.make_node("Gemm", [source, f"w{i}", f"b{i}"], [source := f"fc{i}"]))
        values = values @ w + b / 4
    ends = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", size])]
        for name, size in (("x", 2), (source, 3))
    )
    graph = helper.make_graph(nodes, "net", *ends, weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "net.onnx")
    labels = values.argmax(1)
    labels[-1] = (labels[-1] + 1) % 3
    np.savez("data.npz", x=x, y=labels)
    Path("holds.vnnlib").write_text(QUERY.format(20))
    Path("fails.vnnlib").write_text(QUERY.format(-20))
    Path("own_code.py").write_text(OWN_CODE)


def run(command):
    return CliRunner().invoke(cli.app, [*command.split(), "--json"], catch_exceptions=False)


def write_outputs():
    Path("json").mkdir()
    for name, command in COMMANDS.items():
        Path(f"json/{name}.json").write_text(run(command).stdout)
    Path("commands.json").write_text(json.dumps(COMMANDS, indent=1) + "\n")
    # The run that is kept is the same one, interrupted after its second epoch.
    shutil.rmtree("run")
    with mock.patch("crosscheck.train.command._epoch_line", side_effect=["", KeyboardInterrupt]):
        run(TRAIN)
    for path in Path("run").glob(".*"):
        path.unlink()
    with suppress(DualLayerError):
        assert_dual_layer(runpy.run_path("own_code.py")["LowChord"], save="failure.json")


def write_interface():
    """Members are public only if the docs describe them, so they must occur in the docs' code."""
    root = Path(crosscheck.__file__).parents[1]
    pages = "\n".join(page.read_text() for page in [root / "README.md", *root.glob("docs/*.md")])
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", pages, re.DOTALL))
    entries = interface(set(re.findall(r"\w+", code)).__contains__)
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    Path("interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_inputs()
    write_outputs()
    write_interface()
