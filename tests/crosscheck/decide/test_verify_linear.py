"""`verify` on any linear conditions, on several tensors and networks, and on ties."""

import json
import re
from fractions import Fraction

import numpy as np
import onnx
import pytest
import torch

import exact
import fastdual
from crosscheck.commands.query_network import load_model
from crosscheck.decide import query as stages
from crosscheck.decide.attack import Attack
from crosscheck.decide.outcome import Clock
from crosscheck.vnnlib import parse_query
from fastdual.branch.planes import best_mixture
from tests.crosscheck.cli.test_cli import run
from tests.crosscheck.decide.test_verify import IDENTITY, decide_by, network_file, query_text, saved
from tests.exact.cases import mlp
from tests.onnx_models import make_model, op, save, scalar

TWO_RELUS = [(np.eye(2), [0, 0])] * 2
SUM = [([[1, 1]], [0])]
SQUARE, UNIT_SQUARE = [(-1, 1)] * 2, [(0, 1)] * 2


def answer(folder, text, *networks):
    options = [part for network in networks for part in ("--network", network)]
    result = run("verify", saved(folder, text), *options, "--json", "--timeout", 60)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("layers", "box", "condition"),
    [
        (TWO_RELUS, SQUARE, "(and (<= X_0 X_1) (>= Y_0 (+ Y_1 0.01)))"),
        (SUM, UNIT_SQUARE, "(and (<= (+ X_0 X_1) 0.5) (>= Y_0 0.6))"),
        (SUM, UNIT_SQUARE, "(and (== (+ X_0 X_1) 1) (or (>= Y_0 1.001) (<= Y_0 0.999)))"),
        (SUM, UNIT_SQUARE, "(or (>= (+ X_0 X_1) 2.1) (and (<= (+ X_0 X_1) 1) (>= Y_0 1.1)))"),
        (SUM, UNIT_SQUARE, "(and (== X_0 X_1) (< X_0 X_1))"),
        (SUM, UNIT_SQUARE, "(< (+ X_0 X_1) 0)"),
        (SUM, UNIT_SQUARE, "(and (>= X_0 (+ X_1 0.1)) (>= X_1 X_0))"),
        (TWO_RELUS, SQUARE, "(or (<= Y_0 (- X_0 0.01)) (>= Y_1 (+ X_1 1.01)))"),
        (TWO_RELUS, SQUARE, "(and (== X_0 X_1) (>= (- Y_0 Y_1) 0.01))"),
    ],
)
def test_linear_conditions_that_cannot_hold(layers, box, condition, tmp_path):
    text = query_text(box, len(layers[-1][1]), condition)
    assert answer(tmp_path, text, network_file(tmp_path, *layers))["verdict"] == "unsat"


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("(and (<= (+ X_0 X_1) 0.3) (>= Y_0 0.2999))", lambda a, b: 10 * (a + b) <= 3),
        ("(<= (+ X_0 X_1) 0)", lambda a, b: a == b == 0),
        ("(and (< X_0 X_1) (>= Y_0 1.99))", lambda a, b: a < b),
        ("(and (== (+ X_0 X_1) 1) (>= X_0 0.3) (<= X_0 0.31))", lambda a, b: a + b == 1),
        ("(== (+ (* 0.3 X_0) (* 0.7 X_1)) 0.4)", lambda a, b: 3 * a + 7 * b == 4),
        ("(and (== X_0 X_1) (>= Y_0 1.5))", lambda a, b: a == b >= 0.75),
        ("(>= Y_0 (+ (* 2 X_0) 0.9))", lambda a, b: 10 * (b - a) >= 9),
        ("(or (>= Y_0 3) (and (>= (- X_0 X_1) 0.7) (>= Y_0 1.2)))", lambda a, b: 10 * (a - b) >= 7),
    ],
)
def test_a_witness_meets_each_condition_exactly_in_float32(condition, holds, tmp_path):
    found = answer(tmp_path, query_text(UNIT_SQUARE, 1, condition), network_file(tmp_path, *SUM))
    x, y = found["witness"]["x"], found["witness"]["y"]
    assert x == np.float32(x).tolist()
    assert holds(*map(Fraction, x))
    assert holds(*(Fraction(repr(value)) for value in x))
    assert y == [np.float32(x).sum()]


def test_an_equality_that_no_float_meets_has_no_witness(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "_stages", lambda _: [("attack", Attack("each", 5, 2))])
    text = query_text(UNIT_SQUARE, 1, "(== X_0 (+ X_1 0.1))")
    assert answer(tmp_path, text, network_file(tmp_path, *SUM))["verdict"] == "unknown"


@pytest.mark.parametrize("way", ["region", "neurons", "milp"])
def test_the_last_stages_find_the_true_threshold_under_constraints(way, tmp_path, monkeypatch):
    stage = decide_by(way, monkeypatch)
    last = ("splitting", "milp")
    every = stages._stages
    monkeypatch.setattr(stages, "_stages", lambda goal: (s for s in every(goal) if s[0] in last))
    rng = np.random.default_rng(1)
    shapes = (8, 3), (8, 8), (2, 8)
    layers = [(np.float32(rng.normal(size=s)), np.float32(rng.normal(size=s[0]))) for s in shapes]
    box = exact.Box([-1] * 3, [1] * 3)
    free, least = (
        exact.MILP(mlp(*layers), region).minimise(np.eye(2)).upper
        for region in (box, exact.Constrained(box, [[1, 1, 1], [-1, -1, -1]], [0.25, 0.25]))
    )
    assert free < least - 0.01
    graph, total = fastdual.load_onnx(network_file(tmp_path, *layers)), "(+ X_0 X_1 X_2)"
    for t, verdict in (least - 1e-3, "unsat"), (least + 1e-3, "sat"):
        condition = f"(and (<= {total} 0.25) (>= {total} -0.25) (<= Y_0 {t}) (<= Y_1 {t}))"
        query = parse_query(query_text([(-1, 1)] * 3, 2, condition))
        outcome = stages.verify(graph, query, Clock(100))
        assert (outcome.verdict, outcome.stage) == (verdict, stage)


@pytest.mark.parametrize("inputs", [100, 10])
def test_terms_rule_a_case_out_together(inputs, tmp_path, monkeypatch):
    """The outputs sum to 0, so not all are positive. With a tanh there is no MILP."""
    weight = np.float32(np.random.default_rng(0).integers(-4, 5, (inputs, 3)))
    weight[:, 2] = -weight[:, :2].sum(1)
    model = make_model([1, inputs], op("Tanh", "x", out="t"), op("MatMul", "t", weight))
    text = query_text([(-0.1, 0.1)] * inputs, 3, "(and (>= Y_0 0.1) (>= Y_1 0.1) (>= Y_2 0.1))")
    monkeypatch.setattr(Attack, "__call__", lambda *_: None)
    monkeypatch.setattr("fastdual.branch.frontier.Frontier.pop", None)  # Nothing may be split.
    found = answer(tmp_path, text, save(tmp_path, model))
    assert (found["verdict"], found["stage"]) == ("unsat", "splitting")


def test_constraints_that_are_too_many_for_an_lp_join_the_cases(tmp_path, monkeypatch):
    monkeypatch.setattr("crosscheck.vnnlib.query.MAX_LP_WORK", 0)
    many = "".join(f"(<= (+ X_0 (* {k} X_1)) {k / 2})" for k in range(1, 10))
    for limit, verdict in (0.6, "unsat"), (0.4, "sat"):
        text = query_text(UNIT_SQUARE, 1, f"(and {many} (>= Y_0 {limit}))")
        assert parse_query(text).mixed.tolist() == [0, 1]
        assert answer(tmp_path, text, network_file(tmp_path, *SUM))["verdict"] == verdict


def test_planes_that_only_touch_can_all_hold():
    box = fastdual.Box(*torch.tensor([[[0.0]] * 3, [[1.0]] * 3], dtype=torch.float64))
    slopes = box.lower.new_tensor([[1], [-1]]).expand(3, 2, 1)
    least = box.lower.new_tensor([[-0.25, -0.75], [-0.25, -0.7499], [-0.25, -torch.inf]])
    _, mixed, _ = best_mixture(least, slopes, (box.upper - box.lower) / 2)
    assert (mixed > 0).tolist() == [False, True, False]


MINUS_RELU = op("Relu", "x", out="r"), op("Neg", "r")


@pytest.mark.parametrize(
    ("ops", "condition", "verdict"),
    [
        (MINUS_RELU, "(> Y_0 0)", "unsat"),
        (MINUS_RELU, "(>= Y_0 0)", "sat"),
        (MINUS_RELU, "(> Y_0 -1e-30)", "sat"),
        (MINUS_RELU, "(or (> Y_0 0) (>= Y_0 0))", "sat"),
        ([op("Relu", "x", out="r"), op("MatMul", "r", np.float32([[-0.3]]))], "(> Y_0 0)", "unsat"),
        ([op("Relu", "x")], "(and (< (* 0.1 Y_0) 0) (< Y_0 1))", "unsat"),
        ([op("Clip", "x", scalar(0), scalar(0.5))], "(or (> Y_0 0.6) (< Y_0 0))", "unsat"),
    ],
)
def test_a_bound_that_is_exact_settles_a_strict_inequality(
    ops, condition, verdict, tmp_path, monkeypatch
):
    monkeypatch.setattr(Attack, "__call__", lambda *_: None)  # so that the bounds go first
    model = save(tmp_path, make_model([1, 1], *ops))
    assert answer(tmp_path, query_text([(-1, 1)], 1, condition), model)["verdict"] == verdict


def scaled_abs(folder, factor):
    model = make_model([1, 1], op("Abs", "x", out="a"), op("Mul", "a", scalar(factor)))
    onnx.save(model, folder / f"{factor}.onnx")
    return folder / f"{factor}.onnx"


PAIR = """(vnnlib-version <2.0>)
(declare-network f (declare-input A real [1,1]) (declare-output B real [1,1]))
(declare-network g {} (declare-input C real [1,1]) (declare-output D real [1,1]))
(assert (and (>= A[0,0] -1) (<= A[0,0] 1)))
"""
DIFFER = (
    "(assert (== A[0,0] C[0,0]))(assert (or (>= (- B[0,0] D[0,0]) {0}) (>= (- D[0,0] B[0,0]) {0})))"
)


def test_equivalence(tmp_path):
    files = f"g={scaled_abs(tmp_path, 1.05)}", f"f={scaled_abs(tmp_path, 1)}"
    text = PAIR.format("(isomorphic-to f)") + DIFFER
    assert answer(tmp_path, text.format(0.1), *files)["verdict"] == "unsat"
    witness = answer(tmp_path, text.format(0.04), *files)["witness"]
    (a, c), y = witness["x"], witness["y"]
    assert (a, y) == (c, [abs(a), np.float32(abs(a)) * np.float32(1.05)])
    paths = [scaled_abs(tmp_path, 1)] * 2
    assert load_model(paths, parse_query(text.format(0.1))).input_shapes == ((1,),)


def test_a_network_that_is_equal_to_another_takes_its_file(tmp_path):
    near = "(assert (<= (- A[0,0] C[0,0]) 0.1))(assert (<= (- C[0,0] A[0,0]) 0.1))"
    text = PAIR.format("(equal-to f)") + near + "(assert (>= (- B[0,0] D[0,0]) {}))"
    file = scaled_abs(tmp_path, 2)
    assert answer(tmp_path, text.format(0.21), f"f={file}")["verdict"] == "unsat"
    assert answer(tmp_path, text.format(0.19), f"f={file}")["verdict"] == "sat"


@pytest.mark.parametrize(
    ("relation", "names", "message"),
    [
        ("", ["f="], "takes 2 network file.*--network f=MODEL.onnx --network g=MODEL.onnx"),
        ("", ["f=", "f="], "each network needs one file"),
        ("", ["f=", ""], "each network needs one file"),
        ("(equal-to f)", ["f=", "g="], "takes 1 network file"),
        ("(equal-to f)", ["g="], "no network 'g' with a file"),
    ],
)
def test_too_few_or_too_many_files(relation, names, message, tmp_path):
    options = [part for name in names for part in ("--network", f"{name}{tmp_path}/n.onnx")]
    result = run("verify", saved(tmp_path, (PAIR.format(relation) + DIFFER).format(1)), *options)
    assert (result.exit_code, bool(re.search(message, result.stderr))) == (2, True)


def test_several_outputs(tmp_path):
    model = make_model([1, 1], op("Relu", "x", out="r"), op("Neg", "x"), outputs=["r", "y"])
    text = """(declare-network f (declare-input X real [1]) (declare-output R real [1])
    (declare-output N real [1]))
    (assert (and (>= X[0] -1) (<= X[0] 1) (>= R[0] 0.5) ({} N[0] 0.5)))"""
    assert answer(tmp_path, text.format(">="), save(tmp_path, model))["verdict"] == "unsat"
    assert answer(tmp_path, text.format("<="), save(tmp_path, model))["verdict"] == "sat"


SEVERAL = """(declare-network f (declare-input U real [1,2]) (declare-input V real [1,1])
  (declare-hidden H real [1,2] "sum; of  both") ; a comment with a "
  (declare-output P real [1,2]) (declare-output Q real [1,1]))
(assert (and (== U[0,0] 1) (== U[0,1] -4) (>= V[0,0] 0) (<= V[0,0] 2) (>= H[0,0] 3)))"""


def test_the_assignment_lists_every_tensor_in_the_order_of_the_query(tmp_path):
    hidden = ("Add", ("u", "v"), ["sum; of  both"], {})
    ops = hidden, op("Relu", "sum; of  both", out="p"), op("Neg", "v", out="q")
    model = save(tmp_path, make_model({"u": ["n", 2], "v": ["n", 1]}, *ops, outputs="pq"))
    assert run("verify", saved(tmp_path, SEVERAL), "--network", model).stdout == (
        "sat\nU real [1,2]\n1.0\n-4.0\nV real [1,1]\n2.0\nH real [1,2]\n3.0\n-2.0\n"
        "P real [1,2]\n3.0\n0.0\nQ real [1,1]\n-2.0\n"
    )
    for old, new, message in [
        ("of  both", "of all", "line 2 .*hidden tensor 'sum; of all'"),
        ("H real [1,2]", "H real [1,3]", r"line 2 .*'H' with the shape \[1, 3\]"),
        ("(declare-output Q real [1,1])", "", r"1 output.*has 2 \('p', 'q'\)"),
    ]:
        result = run("verify", saved(tmp_path, SEVERAL.replace(old, new)), "--network", model)
        assert re.search(message, result.stderr)


def test_an_input_with_a_default_value_is_free_once_it_is_declared(tmp_path):
    model = make_model({"x": [1], "w0": [1]}, op("Add", "x", np.float32([0])))
    text = """(declare-network f (declare-input X real [1]) (declare-input W real [1])
    (declare-output Y real [1])) (assert (and (== X[0] 1) (== W[0] 2) (>= Y[0] 3)))"""
    assert answer(tmp_path, text, save(tmp_path, model))["witness"] == {"x": [1, 2], "y": [3]}


@pytest.mark.parametrize(
    ("text", "what"),
    [
        ((PAIR.format("") + DIFFER).format(1), "several networks"),
        (SEVERAL, "several inputs or outputs"),
        (query_text(SQUARE, 1, "(<= X_0 X_1)"), "couples an input"),
        (query_text(SQUARE, 1, "(== X_0 X_1)"), "couples an input"),
        (query_text(SQUARE, 1, "(<= Y_0 X_1)"), "couples an input"),
    ],
)
def test_check_refuses_these_forms_by_name(text, what, tmp_path):
    result = run("check", network_file(tmp_path, *IDENTITY), "--query", saved(tmp_path, text))
    assert (result.exit_code, what in result.stderr) == (2, True)


def test_supports_names_these_theories():
    flags = "hidden-node", "multiple-input-output", "multiple-network", "multiple-node-comparison"
    answers = [run("supports", f"--{flag}-theories") for flag in (*flags, "arithmetic-complexity")]
    assert [one.stdout.split()[-1] for one in answers] == ["H", "MIO", "MNET", "MNC", "LIN"]
