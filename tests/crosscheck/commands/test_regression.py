"""Output ranges of any network, and classifiers with one logit."""

import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from torch import nn
from typer.testing import CliRunner

import fastdual
from crosscheck import cli
from crosscheck.cli.options import RangeMethod

FIXTURE = Path(__file__).parents[2] / "released/bound-1.json"
WEIGHTS = {"both": [[1, -1]], "add": [[1], [1]], "half": [-0.5], "wide": [[*range(12)]]}
# |x| - 0.5, with ReLUs so that certificates cover it.
NODES = [
    ("MatMul", ["x", "both"], "pair"),
    ("Relu", ["pair"], "parts"),
    ("MatMul", ["parts", "add"], "size"),
    ("Add", ["size", "half"], "logit"),
]
HEADS = {"chance": ("Sigmoid", ["logit"], "chance"), "many": ("MatMul", ["x", "wide"], "many")}


def save(name, **outputs):
    def declared(name, size):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", size])

    nodes = [*NODES, *(HEADS[output] for output in outputs if output in HEADS)]
    used = {name for _, inputs, _ in nodes for name in inputs}
    graph = helper.make_graph(
        [helper.make_node(op, inputs, [output]) for op, inputs, output in nodes],
        "net",
        [declared("x", 1)],
        [declared(*output) for output in outputs.items()],
        [numpy_helper.from_array(np.float32(w), key) for key, w in WEIGHTS.items() if key in used],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), name)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("logit.onnx", logit=1)
    save("chance.onnx", chance=1)
    save("two.onnx", logit=1, parts=2)
    Path("data.csv").write_text("x,y\n1,1\n0.55,1\n0.25,-1\n0.25,1\n")
    np.save("x.npy", [1.0, 0.25])


def run(line, status=0):
    result = CliRunner().invoke(cli.app, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def result_of(line):
    return json.loads(run(f"{line} --json").stdout)


DATA = "--data data.csv --label y"


@pytest.mark.parametrize("method", RangeMethod)
def test_bound_gives_every_output_in_order_as_the_fixture_does(method):
    found = result_of(f"bound two.onnx --data x.npy --eps 0.125 --method {method}")
    exact = {
        "lower": np.array([[0.375, 0.875, 0], [-0.375, 0.125, 0]]),
        "upper": np.array([[0.625, 1.125, 0], [-0.125, 0.375, 0]]),
    }
    assert (found["lower"] <= exact["lower"]).all()
    assert (found["upper"] >= exact["upper"]).all()
    assert found["lower"][0][0] < 0.375, "rounded outward"
    for key, value in (json.loads(FIXTURE.read_text()) | {"method": method}).items():
        if key in exact:
            np.testing.assert_allclose([found[key], value], [exact[key]] * 2, atol=1e-9)
        else:
            assert found[key] == value


def test_bound_prints_its_ends_rounded_outward():
    table = run(f"bound two.onnx {DATA} --eps 0.125 --select 0 --output logit").stdout
    assert table.splitlines()[-1].split() == ["0", "logit", "0.374999", "0.625001"]


def test_bound_keeps_a_sigmoid_and_the_clip():
    found = result_of("bound chance.onnx --data x.npy --eps 0.5 --clip 0 1 --method interval")
    assert found["upper"][0] == pytest.approx([torch.tensor(0.5).sigmoid().item()])


def test_bound_is_short_for_many_outputs():
    save("many.onnx", many=12)
    rows = run("bound many.onnx --data x.npy --eps 0.125").stdout.splitlines()[3:-2]
    assert len(rows) == 2
    assert rows[0].split()[-1] == "many[11]"
    assert Decimal(rows[0].split()[2]) == Decimal("12.3751")


@pytest.mark.parametrize("method", ["crown", "interval", "lp-all", "milp"])
@pytest.mark.parametrize("network", ["logit.onnx", "chance.onnx"])
def test_one_logit_is_certified_by_its_sign(network, method):
    found = result_of(f"certify {network} {DATA} --eps 0.1 --method {method}")
    assert (found["certified_examples"], found["misclassified"]) == ([0, 2], 1)
    assert found["attacked"] == (method in ("lp-all", "milp"))


@pytest.mark.parametrize("method", ["crown", "milp"])
def test_a_tie_is_never_certified(method):
    Path("data.csv").write_text("x,y\n0.5,0\n0.5,1\n")
    assert not result_of(f"certify chance.onnx {DATA} --eps 0 --method {method}")["certified"]
    Path("data.csv").write_text("x,y\n0.25,0\n0.75,1\n")
    assert not result_of(f"certify logit.onnx {DATA} --eps 0.25 --method {method}")["certified"]


def test_radius_check_and_alpha_take_one_logit():
    radii = result_of(f"radius chance.onnx {DATA} --tolerance 0.01")["radii"]
    assert radii == pytest.approx([0.5, 0.05, 0.25, 0], abs=0.011)
    report = result_of(f"check chance.onnx {DATA} --eps 0.1 --milp")
    assert (report["ok"], report["certified"]) == (True, [True, False, True, False])
    run(f"alpha chance.onnx {DATA} --eps 0.3 --select 2 --policy crown")


def test_one_logit_leaves_evidence_and_records():
    line = f"certify logit.onnx {DATA} --eps 0.1 --method lp-all --records run.jsonl"
    run(f"{line} --certificates proofs --counterexamples found")
    assert "already holds 4" in run(line).stderr
    proofs = result_of("recheck logit.onnx proofs")["certificates"]
    assert [proof["bound"] for proof in proofs] == pytest.approx([0.4, 0.15])
    assert result_of("certify logit.onnx --data found/1.npz --eps 0")["misclassified"] == 1
    refused = run(f"certify chance.onnx {DATA} --eps 0.1 --certificates more", 2)
    assert "Sigmoid" in refused.stderr


def test_a_worker_takes_the_chosen_output():
    from crosscheck.commands.chunks import PortableWork
    from crosscheck.commands.request import Request

    network = Path("two.onnx")
    request = Request(network, Path("x.npy"), 0, np.inf, None, None, "test", None, "cpu", ["logit"])
    work = PortableWork(lambda graph, *_: [graph.output_size], request, network.read_bytes())
    assert work(([7], np.ones((1, 1)), np.ones(1))) == {7: 1}


@pytest.mark.parametrize("head", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
def test_the_loss_of_one_logit_is_the_worst_binary_cross_entropy(head):
    torch.manual_seed(0)
    linear, x, labels = nn.Linear(3, 1), torch.randn(4, 3), torch.tensor([0, 1, 1, 0])
    clean = linear(x)[:, 0]
    worst = clean - (2 * labels - 1) * 0.1 * linear.weight.abs().sum()
    losses = [F.binary_cross_entropy_with_logits(z, labels.float()) for z in (clean, worst)]
    model, ball = nn.Sequential(linear, head), fastdual.Ball(x, 0.1)
    found = fastdual.robust_loss(model, ball, labels, clean_weight=0.25)
    torch.testing.assert_close(found, 0.25 * losses[0] + 0.75 * losses[1])


def test_train_fits_one_logit_to_a_table_of_names():
    Path("own.py").write_text(
        "from torch import nn\ndef net(): return nn.Sequential(nn.Linear(1, 1), nn.Sigmoid())"
    )
    Path("data.csv").write_text("x;y\n" + "-1,5;no\n1,5;yes\n" * 8)
    data = f"{DATA} --classes no,yes --eps 0.1"
    trained = result_of(f"train own.py:net {data} --out run --epochs 2 --batch-size 2 --rate 0.3")
    assert trained["certified_error"] == 0
    assert trained["clean_loss"] < trained["robust_loss"] < np.log(2)
    assert result_of(f"certify run/model.onnx {data}")["certified"] == 16


def test_train_moves_the_channels_for_its_architecture():
    np.save("x.npy", np.random.default_rng(0).random((4, 4, 5, 3)))
    np.save("y.npy", [-1, 1, 1, -1])
    data = "--data x.npy --label y.npy --channels-last --eps 0.01"
    run(f"train mlp {data} --out run --epochs 1 --method standard")
    assert fastdual.load_onnx("run/model.onnx").input_shapes == ((3, 4, 5),)
