"""`verify --certificate`, `certify --method complete --certificates` and `recheck --query`."""

import gzip
import json

import numpy as np
import pytest
import torch

import fastdual
from tests.crosscheck.cli.test_cli import run
from tests.crosscheck.commands.test_evidence import result_of, task  # noqa: F401
from tests.crosscheck.decide.test_verify import TWINS, network_file, query_text, saved
from tests.onnx_models import ints, make_model, op, save
from tests.sweep import some

# The twins' output is 0, which no single bound shows where x changes its sign.
BOXES = "(or (and (<= X_0 1) (>= Y_0 0.01)) (and (<= X_0 1) (<= Y_0 -0.01)) {})"
CONJUNCTION = "(and (>= X_0 2) (>= Y_0 -1) (<= Y_0 -2))"


def verified(folder, model, condition, boxes=((-1, 3),)):
    query, file = saved(folder, query_text(boxes, 1, condition)), folder / "proof.json"
    return run("verify", query, "--network", model, "--certificate", file), query, file


def test_a_verdict_is_rechecked_as_that_of_its_query_and_of_no_other(tmp_path):
    model = network_file(tmp_path, *TWINS)
    result, query, file = verified(tmp_path, model, BOXES.format(CONJUNCTION))
    assert (result.exit_code, result.stdout) == (0, "unsat\n")
    zipped = tmp_path / "model.onnx.gz"
    zipped.write_bytes(gzip.compress(model.read_bytes()))
    document = result_of("recheck", zipped, file, "--query", query)
    assert document["query"] == {"file": str(query), "cases": 3, "left": 0}
    assert 0 < document["certificates"][0]["bound"] <= 0.01
    text = query.read_text()
    for old, new, left in [
        ("(>= X_0 -1)", "(>= X_0 -1.0000001)", 2),
        ("(>= Y_0 0.01)", "(>= Y_0 0.00999999)", 1),
        ("(>= Y_0 0.01)", "(<= Y_0 0.01)", 1),
        ("(<= Y_0 -2)", "", 1),
    ]:
        other = run("recheck", model, file, "--query", saved(tmp_path, text.replace(old, new)))
        assert other.exit_code == 1
        assert f"NOT PROVED: no proved claim has {left} of its 3 case(s)" in other.stdout
    document = json.loads(file.read_text())
    document["leaves"]["weights"] = (0 * np.array(document["leaves"]["weights"])).tolist()
    file.write_text(json.dumps(document))
    unproved = run("recheck", model, file, "--query", saved(tmp_path, text))
    assert (unproved.exit_code, "has 3 of its 3 case(s)" in unproved.stdout) == (1, True)


def test_a_file_is_replaced_only_by_a_proof_of_the_same_claim(tmp_path):
    model = network_file(tmp_path, *TWINS)
    for _ in range(2):
        result, _, file = verified(tmp_path, model, "(>= Y_0 0.01)")
        assert result.exit_code == 0
    before = file.read_bytes()
    result, _, _ = verified(tmp_path, model, "(>= Y_0 9)")
    assert (result.exit_code, result.stdout, file.read_bytes()) == (2, "", before)
    assert "give --certificate another name" in result.stderr
    file.unlink()
    result, _, _ = verified(tmp_path, model, "(>= Y_0 -1)")
    assert (result.exit_code, result.stdout.split()[0], file.exists()) == (0, "sat", False)
    assert "only unsat has a certificate" in result.stderr


def test_a_query_with_no_input_has_a_certificate_and_a_tie_has_none(tmp_path):
    model = save(tmp_path, make_model([1, 1], op("Relu", "x")))
    result, query, file = verified(tmp_path, model, "(< Y_0 0)")
    assert (result.exit_code, result.stdout, file.exists()) == (1, "unsat\n", False)
    assert "the verdict stands, but it has no certificate" in result.stderr
    result, query, file = verified(tmp_path, model, "(and (>= X_0 4) (>= Y_0 0))")
    assert result_of("recheck", model, file, "--query", query)["query"]["cases"] == 0


@pytest.mark.parametrize(
    ("kind", "condition", "message"),
    [
        ("Tanh", "(>= Y_0 2)", "certificates do not cover the Tanh node"),
        ("Relu", "(>= Y_0 X_0)", "couples an input with another variable"),
        ("Relu", "(>= Y_0 1e200)", "certificates do not cover"),
    ],
)
def test_what_has_no_certificate_is_refused_before_the_search(kind, condition, message, tmp_path):
    result, _, file = verified(
        tmp_path, save(tmp_path, make_model([1, 1], op(kind, "x"))), condition
    )
    assert (result.exit_code, result.stdout, file.exists()) == (2, "", False)
    assert message in result.stderr


def test_a_max_pool_that_needs_splits(tmp_path):
    # max(a, b) − max(b, a)
    mirror = op("Gather", "x", ints(1, 0), axis=2, out="m")
    pools = (op("MaxPool", z, kernel_shape=[2], out=f"{z}{z}") for z in "xm")
    model = save(tmp_path, make_model([1, 1, 2], mirror, *pools, op("Sub", "xx", "mm")))
    result, query, file = verified(tmp_path, model, "(>= Y_0 0.2)", [(0, 1)] * 2)
    assert (result.exit_code, result.stdout) == (0, "unsat\n")
    assert (
        0 < result_of("recheck", model, file, "--query", query)["certificates"][0]["bound"] <= 0.2
    )


@pytest.mark.parametrize("method", ["complete", "milp"])
def test_every_example_that_holds_gets_a_certificate(method, task, tmp_path):  # noqa: F811
    arguments, _, least = task
    result_of("certify", *arguments, "--method", method, "--certificates", tmp_path)
    proofs = result_of("recheck", arguments[0], tmp_path)["certificates"]
    holding = np.flatnonzero(least > 0)
    assert [proof["file"] for proof in proofs] == [str(tmp_path / f"{k}.json") for k in holding]
    assert ([proof["bound"] for proof in proofs] <= least[holding]).all()


def random_network(rng):
    """2, 16 or 72 inputs, so that the search splits inputs, neurons, or both."""
    shape = [[1, 1, 1, 2], [1, 1, 4, 4], [1, 2, 6, 6]][rng.integers(3)]
    draw = lambda *size: np.float32(rng.normal(size=size) / np.sqrt(np.prod(size[1:])))  # noqa: E731
    ops = [op("Conv", "x", draw(2, shape[1], 3, 3), draw(2), pads=[1] * 4, out="a")]
    ops += [op("Relu", "a", out="b"), op("Conv", "b", draw(2, 2, 1, 1), draw(2), out="c")]
    ops += [op("Add", "c", "ab"[rng.integers(2)], out="d")]
    pool = ["AveragePool", "AveragePool", "MaxPool"][rng.integers(3)]
    ops += [
        op(pool, "d", kernel_shape=[1, 2], strides=[1, 2], out="e"),
        op("Flatten", "e", out="f"),
    ]
    ops += [op("Gemm", "f", draw(6, shape[2] * shape[3]), draw(6) / 4, transB=1, out="g")]
    ops += [op("Relu", "g", out="h"), op("Gemm", "h", draw(1, 6), transB=1)]
    return make_model(shape, *ops), int(np.prod(shape))


@pytest.mark.parametrize("seed", some(range(40), 40))
def test_a_tight_query_on_a_random_network_is_rechecked(seed, tmp_path):
    rng = np.random.default_rng(seed)
    network, inputs = random_network(rng)
    model, x = save(tmp_path, network), rng.normal(size=inputs).round(2)
    graph, radius = fastdual.load_onnx(model), round(1 / inputs**0.7, 2)
    ball = fastdual.Ball(torch.tensor(x).view(1, *graph.input_shapes[0]), radius)
    found = fastdual.minimise(
        graph, ball, torch.tensor([[1.0], [-1.0]]), tolerance=1e-3, seconds=None
    )
    low, high = (found.lower[0] - 1e-4).tolist()
    boxes = [(f"{value - radius:.2f}", f"{value + radius:.2f}") for value in x]
    condition = f"(or (<= Y_0 {low:.6f}) (>= Y_0 {-high:.6f}))"
    result, query, file = verified(tmp_path, model, condition, boxes)
    assert (result.exit_code, result.stdout) == (0, "unsat\n"), result.stderr
    (proof,) = result_of("recheck", model, file, "--query", query)["certificates"]
    assert 0 < proof["bound"] <= (found.upper - found.lower).min() + 1.1e-4
