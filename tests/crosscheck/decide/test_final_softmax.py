"""A final softmax, log-softmax or sigmoid changes no verdict about a classification."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import fastdual
from crosscheck.cli import app
from crosscheck.decide.classifier import decide
from fastdual.graph import logits_of
from tests.onnx_models import ints, make_model, op, save, scalar, weights
from tests.sweep import some

ENDINGS = ["Softmax", "LogSoftmax", "Sigmoid"]
OPPOSITE = np.array([[1, -1]], np.float32)


def saved(folder, ending, inputs, *nodes):
    """A file whose nodes give z, and which ends in `ending`."""
    (folder := folder / ending).mkdir()
    return save(folder, make_model(("n", inputs), *nodes, op(ending, "z")))


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_method_decides_as_without_it(tmp_path, ending):
    both_signs = np.float32([[1, -1, 0, 0], [0, 0, 1, -1]])
    nodes = op("MatMul", "x", both_signs, out="h"), op("Relu", "h", out="r")
    # The large weights saturate the ending, in float32 and often in float64.
    nodes += (op("MatMul", "r", 30 * np.eye(4, dtype=np.float32) + 20, out="z"),)
    plain, ended = (fastdual.load_onnx(saved(tmp_path, e, 2, *nodes)) for e in ("Identity", ending))
    x = torch.tensor([[2, 0.1], [1, 0.9], [-0.3, -3], [0.1, 0.2]]).double()
    ball, labels = fastdual.Ball(x, 0.4), plain(x).argmax(1)
    for method in "interval", "crown", "lp-last", "milp":
        expected = decide(plain, ball, labels, method)
        assert decide(ended, ball, labels, method) == expected
    assert {decision.verdict for decision in expected} == {"certified", "attacked"}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_commands_skip_it(tmp_path, ending):
    logits = op("MatMul", "x", OPPOSITE, out="z")
    plain, ended = (saved(tmp_path, e, 1, logits) for e in ("Identity", ending))
    np.savez(data := tmp_path / "data.npz", x=[[1.0]], y=[0])
    for command in ("certify", "--eps", 0.5), ("radius", "--tolerance", 0.1):
        assert run(*command, ended, "--data", data) == run(*command, plain, "--data", data)
    report = run("check", ended, "--data", data, "--eps", 0.5, "--milp")
    assert report["certified"] == [True]
    assert report["ladder"][0]["lp"] == pytest.approx(1)


@pytest.mark.parametrize("ending", ["Softmax", "Sigmoid"])
@pytest.mark.parametrize(
    ("condition", "verdict"),
    [
        ("(<= Y_0 Y_1)", "unsat"),
        ("(<= Y_1 Y_0)", "sat"),
        ("(<= Y_0 2.0)", "sat"),  # The logit is far above 2.
        ("(>= Y_0 2.0)", "unsat"),
    ],
)
def test_a_query_skips_it_only_to_compare(tmp_path, ending, condition, verdict):
    logits = op("MatMul", "x", np.array([[101, 100]], np.float32), out="z")
    names = "".join(f"(declare-const {name} Real)" for name in ("X_0", "Y_0", "Y_1"))
    query = tmp_path / "query.vnnlib"
    query.write_text(f"{names}(assert (>= X_0 0.5))(assert (<= X_0 1.5))(assert {condition})")
    found = run("verify", query, "--network", saved(tmp_path, ending, 1, logits))
    assert found["verdict"] == verdict
    assert verdict == "unsat" or max(found["witness"]["y"]) <= 1


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.LogSoftmax(1), nn.Sigmoid()], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_the_robust_loss_is_that_of_the_logits(ending, training):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Dropout(), nn.Linear(4, 3))
    ball, labels = fastdual.Ball(100 * torch.randn(5, 2), 0.1), torch.tensor([0, 1, 2, 0, 1])
    found = []
    for model in plain, nn.Sequential(plain, ending):
        torch.manual_seed(1)
        loss = fastdual.robust_loss(model.train(training), ball, labels, clean_weight=0.5)
        found.append([loss, *torch.autograd.grad(loss, plain.parameters())])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    # `bound` is still about what the model gives.
    assert fastdual.bound(model.eval(), ball, torch.eye(3)).upper.max() < 1.01


KEPT = {
    "a softmax over each row": (
        op("Reshape", "x", ints(-1, 2, 2), out="z"),
        op("Softmax", "z", axis=2),
    ),
    "a masked class": (
        op("Add", "x", scalar([0, 0, 0, -np.inf]), out="z"),
        op("Softmax", "z"),
    ),
    "a sigmoid of some outputs": (op("Sigmoid", "x", out="z"), op("Concat", "x", "z", axis=1)),
    "a scaled sigmoid": (op("Sigmoid", "x", out="z"), op("Mul", "z", weights(4))),
    "a padded sigmoid": (op("Sigmoid", "x", out="z"), op("Pad", "z", ints(0, 0, 0, 1))),
    "a division by a sum of either sign": (
        op("ReduceSum", "x", ints(1), out="s"),
        op("Div", "x", "s"),
    ),
}


@pytest.mark.parametrize("case", KEPT)
def test_what_reorders_the_outputs_is_kept(tmp_path, case):
    graph = fastdual.load_onnx(save(tmp_path, make_model(("n", 4), *KEPT[case])))
    assert logits_of(graph) is graph


def test_compared_outputs_need_only_share_a_row_of_a_softmax(tmp_path):
    """Two outputs: a softmax down the columns of a 2 × 2 matrix, and the input."""
    nodes = op("Reshape", "x", ints(-1, 2, 2), out="m"), op("Softmax", "m", axis=1)
    model = make_model(("n", 4), *nodes, op("Neg", "x", out="z"), outputs=("y", "z"))
    graph, x = fastdual.load_onnx(save(tmp_path, model)), torch.from_numpy(weights(3, 4))
    cut = logits_of(graph, torch.tensor([[0, 2], [3, 1], [4, 7]]))
    assert torch.equal(cut(x), torch.cat([x, -x], 1))
    for across in [0, 1], [0, 4]:
        assert logits_of(graph, torch.tensor([[0, 2], across])) is graph


@pytest.mark.parametrize("method", some(["standard", "dual"], 2))
def test_training_is_the_same_without_it(tmp_path, method):
    (source := tmp_path / "nets.py").write_text(
        "from torch import nn\n"
        "def plain(): return nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))\n"
        "def ended(): return nn.Sequential(*plain(), nn.Softmax(1))\n"
    )
    np.savez(data := tmp_path / "data.npz", x=weights(20, 2), y=weights(20, 2).argmax(1))
    x, logits = torch.from_numpy(weights(5, 2)), []
    for name in "plain", "ended":
        options = "--eps", 0.1, "--epochs", 1, "--method", method, "--out", tmp_path / name
        run("train", f"{source}:{name}", "--data", data, *options)
        logits.append(logits_of(fastdual.load_onnx(tmp_path / name / "model.onnx"))(x))
    assert torch.equal(*logits)
