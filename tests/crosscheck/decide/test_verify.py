"""`verify`, and queries in `check` and `alpha`, as a user meets them."""

import json
import re
import threading
import time

import highspy
import numpy as np
import onnxruntime
import pytest

import exact
import fastdual
from crosscheck.decide import query as stages
from crosscheck.decide.attack import Attack
from crosscheck.decide.outcome import Clock
from crosscheck.vnnlib import parse_query
from tests.crosscheck.cli.test_cli import run
from tests.crosscheck.vnnlib.test_vnnlib import TENSORS
from tests.exact.cases import mlp
from tests.onnx_models import make_model, op, save


def network_file(folder, *layers):
    ops, last = [], "x"
    for index, (weight, bias) in enumerate(layers):
        ops.append(
            op("Gemm", last, np.float32(weight), np.float32(bias), out=f"z{index}", transB=1)
        )
        ops.append(op("Relu", f"z{index}", out=(last := f"r{index}")))
    shape = [1, np.shape(layers[0][0])[1]]
    return save(folder, make_model(shape, *ops[:-1], outputs=[f"z{len(layers) - 1}"]))


def query_text(boxes, outputs, condition):
    lines = [f"(declare-const Y_{j} Real)" for j in range(outputs)]
    for i, (low, high) in enumerate(boxes):
        lines.append(f"(declare-const X_{i} Real)(assert (and (>= X_{i} {low}) (<= X_{i} {high})))")
    return "\n".join([*lines, f"(assert {condition})"])


def saved(folder, text):
    (folder / "q.vnnlib").write_text(text)
    return folder / "q.vnnlib"


IDENTITY = [([[1]], [0])]
TWINS = [([[1], [1]], [0, 0]), ([[1, -1]], [0])]  # r(x) − r(x)
TOUCHING = "(or (and (>= Y_0 7.5e-1)(<= Y_0 0.25))(and (>= Y_0 {})))"


@pytest.mark.parametrize(
    ("layers", "box", "condition", "verdict"),
    [
        (IDENTITY, (0, 1), TOUCHING.format(2), "unsat"),
        (IDENTITY, (0, 1), TOUCHING.format(1), "sat"),
        (IDENTITY, (0, 1), "(> Y_0 1)", "unknown"),
        (IDENTITY, (0, 1), "(== Y_0 0.5)", "sat"),
        (IDENTITY, (0, 1), "(>= X_0 2)", "unsat"),
        (IDENTITY, (0.1, 0.1), "(>= Y_0 0)", "sat"),
        # The float32 nearest to 0.1 meets the condition, but lies outside the box.
        (IDENTITY, (0, 0.1), "(>= Y_0 0.100000001)", "unsat"),
        (TWINS, (-1, 1), "(<= Y_0 -0.25)", "unsat"),
        # (x + 2²⁴) − 2²⁴ is bad over the reals only, so nothing replays.
        ([([[1]], [2**24]), ([[1]], [-(2**24)])], (0.25, 0.75), "(>= Y_0 0.5)", "unknown"),
    ],
)
def test_small_queries(layers, box, condition, verdict, tmp_path, monkeypatch):
    monkeypatch.setattr("fastdual.branch.loop.GRACE_ROUNDS", 6)
    query = saved(tmp_path, query_text([box], 1, condition))
    result = run("verify", query, "--network", network_file(tmp_path, *layers))
    assert (result.exit_code, result.stdout.split()[0]) == (0, verdict)
    assert bool(re.search("the bound is .*; try ", result.stderr)) == (verdict == "unknown")


def decide_by(way, monkeypatch):
    """Leaves what the bounds cannot decide to splits of the "region" or "neurons", or the MILP."""
    if way == "milp":
        monkeypatch.setattr(stages, "branch_and_bound", lambda *_, **__: None)
    for limit in ("VERY_FEW_INPUTS", "FEW_INPUTS", "SOME_INPUTS") if way == "neurons" else ():
        monkeypatch.setattr(f"fastdual.branch.strategy.{limit}", 0)
    return "milp" if way == "milp" else "splitting"


@pytest.mark.parametrize("way", ["region", "neurons", "milp"])
@pytest.mark.parametrize("seed", range(3))
def test_the_last_stages_find_the_true_threshold(seed, way, tmp_path, monkeypatch):
    stage = decide_by(way, monkeypatch)
    monkeypatch.setattr(Attack, "__call__", lambda *_: None)
    rng = np.random.default_rng(seed)
    shapes = (8, 3), (8, 8), (3, 8)
    layers = [(np.float32(rng.normal(size=s)), np.float32(rng.normal(size=s[0]))) for s in shapes]
    milp, rows = exact.MILP(mlp(*layers), exact.Box([-1] * 3, [1] * 3)), np.eye(3)
    least = min(milp.minimise(rows[:2]).upper, milp.minimise(rows[2], 9).upper)
    graph = fastdual.load_onnx(network_file(tmp_path, *layers))
    for t, verdict in (least - 1e-3, "unsat"), (least + 1e-3, "sat"):
        condition = f"(or (and (<= Y_0 {t}) (<= Y_1 {t})) (<= Y_2 {t - 9}))"
        query = parse_query(query_text([(-1, 1)] * 3, 3, condition))
        outcome = stages.verify(graph, query, Clock(100))
        assert (outcome.verdict, outcome.stage) == (verdict, stage)


def test_a_solver_that_fails_gives_unknown_and_says_why(tmp_path, monkeypatch):
    decide_by("milp", monkeypatch)
    monkeypatch.setattr(highspy.Highs, "run", lambda _: 1 / 0)
    query = saved(tmp_path, query_text([(-1, 1)], 1, "(<= Y_0 -0.25)"))
    result = run("verify", query, "--network", network_file(tmp_path, *TWINS))
    assert result.stdout == "unknown\n"
    assert re.search(r"the bound is -0\.75.*HiGHS failed", result.stderr)


def test_both_result_formats_replay_on_onnxruntime(tmp_path):
    model = network_file(tmp_path, ([[0, 1], [5, 0], [0, 0]], [0, 0, 0]))
    options = "--network", f"clf={model}", "--result-file", tmp_path / "result"
    lines = run("verify", saved(tmp_path, TENSORS), *options).stdout.splitlines()
    assert (lines[0], lines[1], lines[4]) == ("sat", "pix real [1,2]", "score real [1,3]")
    assert (tmp_path / "result").read_text().splitlines() == lines
    x, y = [*map(float, lines[2:4])], [*map(float, lines[5:])]
    assert x == np.float32(x).tolist()
    assert -0.1 <= x[0] <= 0.1
    assert 0.4 <= x[1] <= 0.6
    assert onnxruntime.InferenceSession(model).run(None, {"x": [x]})[0].tolist() == [y]
    assert y[1] >= y[0]
    run("verify", saved(tmp_path, query_text([(1, 1), (2, 2)], 3, "(>= Y_0 0)")), *options)
    expected = "sat\n((X_0 1.0)\n (X_1 2.0)\n (Y_0 2.0)\n (Y_1 5.0)\n (Y_2 0.0))\n"
    assert (tmp_path / "result").read_text() == expected


def test_a_step_that_hangs_does_not_hold_up_the_time_out(tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(Attack, "__call__", lambda *_: release.wait())
    query = saved(tmp_path, query_text([(0, 1)], 1, "(>= Y_0 2)"))
    options = "--timeout", 0.3, "--result-file", tmp_path / "result"
    result = run("verify", query, "--network", network_file(tmp_path, *IDENTITY), *options)
    release.set()
    while any(thread.name == "dualcheck-verify" for thread in threading.enumerate()):
        time.sleep(0.01)
    assert (result.exit_code, result.stdout) == (0, "timed-out\n")
    assert "longer --timeout" in result.stderr
    assert (tmp_path / "result").read_text() == "timeout\n"


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (TENSORS, "other", "declares no network 'other'"),
        (TENSORS, "clf", r"line 3 of the query declares 'pix' with the shape \[1, 2\]"),
        (TENSORS.replace("real", "float32"), "clf", "line 3.*--as-real"),
    ],
)
def test_bad_input_replaces_an_earlier_result(text, name, message, tmp_path):
    (tmp_path / "result").write_text("unsat\n")
    options = "--network", f"{name}={network_file(tmp_path, *IDENTITY)}"
    result = run("verify", saved(tmp_path, text), *options, "--result-file", tmp_path / "result")
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.search(message, result.stderr)
    assert (tmp_path / "result").read_text() == "error\n"


def test_the_result_file_never_replaces_an_input(tmp_path):
    query = saved(tmp_path, TENSORS)
    assert run("verify", query, "--network", "a.onnx", "--result-file", query).exit_code == 2
    assert query.read_text() == TENSORS


def test_the_standards_other_commands():
    assert run("--name").stdout == "dualcheck\n"
    assert run("supports", "--onnx-element-types").stdout == "real\n"
    assert {"Gemm", "Relu"} <= set(run("supports", "--onnx-operators").stdout.split())
    assert run("supports", "--optimised-disjunctive-reasoning").stdout == "false\n"
    assert run("supports", "--nothing").exit_code == 2


def test_check_and_alpha_take_a_query(tmp_path):
    # On [−1, 1] only the MILP rules the case out, on [2, 3] the LP does, and on [5, 6] it is met.
    model = network_file(tmp_path, ([[1], [1]], [0, 0]), ([[1, -1], [1, 0]], [0, 0]))
    boxes = "(and (<= X_0 1) (<= Y_0 -0.25)) (and (>= X_0 2) (<= X_0 3) (>= Y_1 4)) (>= X_0 5)"
    query = saved(tmp_path, query_text([(-1, 6)], 2, f"(and (<= Y_0 1) (or {boxes}))"))
    folders = "--certificates", tmp_path / "proofs", "--counterexamples", tmp_path / "points"
    result = run("check", model, "--query", query, "--milp", "--json", *folders)
    document = json.loads(result.stdout)
    assert (document["ok"], document["certified"]) == (True, [True, True, False])
    ladder = [
        [rungs[key] for key in ("lp", "milp_lower", "attack")] for rungs in document["ladder"]
    ]
    assert np.array(ladder) == pytest.approx(np.array([[-0.25, 0.25, 0.25], [1] * 3, [-1] * 3]))
    assert [r["verdict"] for r in document["ladder"]] == ["certified", "certified", "violated"]
    assert sorted(file.name for file in (tmp_path / "proofs").iterdir()) == ["0.json", "1.json"]
    assert run("recheck", model, tmp_path / "proofs").exit_code == 0
    partly = run("recheck", model, tmp_path / "proofs", "--query", query)
    assert (partly.exit_code, "no proved claim has 1 of its 3 case(s)" in partly.stdout) == (
        1,
        True,
    )
    assert 5 <= np.load(tmp_path / "points/2.npz")["x"].item() <= 6
    study = run("alpha", model, "--data", query, "--policy", "crown", "--select", "0")
    assert "the conditions of q.vnnlib, in 1 box(es)" in study.stdout
    assert "leave out --eps" in run("check", model, "--query", query, "--eps", 1).stderr


@pytest.mark.parametrize(
    ("model", "query", "verdict"),
    [
        ("test/test_nano", "test/test_nano", "unsat"),
        ("test/test_sat", "test/test_prop", "sat"),
        ("acasxu/ACASXU_run2a_1_7_batch_2000", "acasxu/prop_1", "unsat"),
    ],
)
def test_competition_instances(data, model, query, verdict):
    folder = data / "vnncomp2021"
    result = run("verify", folder / f"{query}.vnnlib", "--network", folder / f"{model}.onnx")
    assert result.stdout.split()[0] == verdict
