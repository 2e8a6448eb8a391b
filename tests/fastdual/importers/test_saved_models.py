"""Files that skl2onnx, Keras and tf2onnx wrote with their default settings.

Those in `exported/` are tiny models of random data. One with 64 in its name is in float64.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import fastdual
from crosscheck.bridge.import_check import compare
from crosscheck.cli import app
from fastdual.graph import logits_of
from tests.onnx_models import make_model, op, save
from tests.sweep import some

FOLDER = Path(__file__).parent / "exported"
REFUSED = {
    "sklearn-forest": "TreeEnsembleClassifier node .* trees .* fit an MLP",
    "sklearn-rbf": "SVMClassifier node .* kernel RBF",
    "sklearn-svc": "SVMClassifier node .* vote",
}
LOADED = sorted({path.stem for path in FOLDER.iterdir()} - REFUSED.keys())
CLASSIFIERS = [
    name for name in LOADED if name.startswith(("sklearn-mlp", "sklearn-l", "sklearn-ovr"))
] + ["sklearn-svc-binary"]


def runtime(name, *inputs):
    """The outputs by name. onnxruntime has no ZipMap of float64, so it gets an Identity."""
    model = onnx.load(FOLDER / f"{name}.onnx")
    for node in model.graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
            model.graph.output[-1].ClearField("type")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    return dict(zip([v.name for v in model.graph.output], session.run(None, feed), strict=True))


def examples(graph, count):
    generator = torch.Generator().manual_seed(0)
    shapes = graph.input_shapes
    return [torch.randn(count, *shape, generator=generator).to(graph.dtype) for shape in shapes]


@pytest.mark.parametrize("name", LOADED)
def test_it_matches_onnxruntime(name):
    graph = fastdual.load_onnx(FOLDER / f"{name}.onnx")
    inputs = examples(graph, 5)
    answers, ours = runtime(name, *inputs), graph(*inputs).flatten(1)
    for output, where in graph.outputs.items():
        np.testing.assert_allclose(ours[:, where.place], answers[output], atol=1e-5)
    assert compare(graph, inputs).agrees.all()


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_largest_logit_is_the_label_that_the_file_gives(name):
    graph = fastdual.load_onnx(FOLDER / f"{name}.onnx")
    (x,) = examples(graph, 40)
    labels, _ = runtime(name, x).values()
    logits = logits_of(graph)
    assert [graph.classes[position] for position in logits(x).argmax(1)] == labels.tolist()
    assert len(set(labels)) > 1
    assert not {"softmax", "sigmoid"} & {node.op for node in logits.nodes.values()}


@pytest.mark.parametrize("name", ["mlp", "mlp-binary", "mlp-strings", "mlp-numbers", "svc-binary"])
def test_certify_takes_the_labels_of_scikit_learn(tmp_path, name):
    path = FOLDER / f"sklearn-{name}.onnx"
    (x,) = examples(fastdual.load_onnx(path), 6)
    labels = np.array(runtime(path.stem, x)["output_label"].tolist())

    def certify(y, *options):
        np.savez(tmp_path / "data.npz", x=x, y=y)
        arguments = [path, "--data", tmp_path / "data.npz", "--json", *options]
        return CliRunner().invoke(app, ["certify", *map(str, arguments)])

    result = certify(labels, "--eps", 1e-4)
    assert json.loads(result.stdout)["certified"] == 6
    assert "so only 'output_probability' is bounded" in result.stderr
    assert "has the label 99; use the network's own labels" in certify([99] * 6, "--eps", 0).stderr
    certify(labels, "--eps", 9, "--method", "optimized", "--counterexamples", tmp_path)
    assert np.load(tmp_path / "0.npz")["y"] == labels[0]


def test_a_command_asks_which_output_has_the_scores(tmp_path):
    model = make_model(("n", 2), op("Neg", "x", out="z"), op("Identity", "x"), outputs=("z", "y"))
    np.savez(data := tmp_path / "data.npz", x=[[1.0, 0.0]], y=[0])
    command = ["certify", str(save(tmp_path, model)), "--data", str(data), "--eps", "0.1", "--json"]
    assert "outputs 'z', 'y'; name the one" in CliRunner().invoke(app, command).stderr
    for output, certified in ("y", 1), ("0", 0):
        result = CliRunner().invoke(app, [*command, "--output", output])
        assert json.loads(result.stdout)["certified"] == certified


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_linear_is_refused_by_name(name):
    with pytest.raises(fastdual.UnsupportedError, match=REFUSED[name]):
        fastdual.load_onnx(FOLDER / f"{name}.onnx")


def test_integers_are_refused_with_a_remedy_that_works(tmp_path):
    label = op("ArgMax", "z", axis=1, out="k"), op("Cast", "k", to=onnx.TensorProto.FLOAT)
    path = save(tmp_path, make_model(("n", 2), op("Neg", "x", out="z"), *label, outputs=("y", "z")))
    with pytest.raises(fastdual.UnsupportedError, match=r"ArgMax node 'k': it gives integers"):
        fastdual.load_onnx(path)
    assert fastdual.load_onnx(path, outputs="z").output_size == 2


def test_the_exact_gelu_of_keras_is_one_layer(tmp_path):
    """Keras writes it with Erfc, which the standard does not have."""
    steps = op("Neg", "x", out="n"), op("Mul", "n", "root", out="t"), op("Erfc", "t", out="e")
    steps += op("Mul", "half", "x", out="h"), op("Mul", "h", "e")
    model = make_model(("n", 3), *steps)
    for name, value in ("root", 0.5**0.5), ("half", 0.5):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
    graph = fastdual.load_onnx(save(tmp_path, model))
    (x,) = examples(graph, 5)
    assert [node.op for node in graph.nodes.values()][1:] == ["gelu"]
    torch.testing.assert_close(graph(x), nn.functional.gelu(x))
    assert compare(graph, [x]).agrees.all()


def test_certify_takes_one_logit_with_its_classes(tmp_path):
    """A binary RidgeClassifier gives only the score of its second class."""
    options = {"coefficients": [-1.0, 1.0, 1.0, -1.0], "classlabels_ints": [3, 7]}
    classify = op("LinearClassifier", "x", out="label z", intercepts=[0.0, 0.0], **options)
    second = op("ArrayFeatureExtractor", "z", "second")
    model = make_model(("n", 2), classify, second, outputs=("label", "y"))
    for node in model.graph.node:
        node.domain = "ai.onnx.ml"
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(1), "second"))
    (data := tmp_path / "data.csv").write_text("a,b,y\n1,0,7\n0,1,3\n2,0,7\n1,0,3\n0.1,0,7\n")
    arguments = [save(tmp_path, model), "--data", data, "--label", "y", "--eps", 0.1, "--json"]
    result = CliRunner().invoke(app, ["certify", *map(str, arguments)])
    assert json.loads(result.stdout)["certified"] == 3


def test_a_gradient_in_forward_is_refused_as_such():
    class Force(nn.Module):
        def forward(self, x):
            return torch.autograd.grad(x.requires_grad_().square().sum(), x)[0]

    with pytest.raises(fastdual.UnsupportedError, match=r"'0' \(Force\) takes a gradient"):
        fastdual.trace(nn.Sequential(Force()), torch.ones(1, 2))


ENCODERS = [
    (kind, attention, head)
    for kind in ("bert", "distilbert", "roberta", "albert", "electra")
    for attention in ("eager", "sdpa")
    for head in ("AutoModel", "AutoModelForSequenceClassification")
]


@pytest.mark.parametrize(("kind", "attention", "head"), some(ENCODERS, 7))
def test_an_encoder_from_hugging_face(kind, attention, head):
    transformers = pytest.importorskip("transformers")
    widths = dict.fromkeys(("hidden_size", "embedding_size", "intermediate_size", "hidden_dim"), 8)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=9, num_hidden_layers=1, num_attention_heads=2, **widths
    )
    torch.manual_seed(0)
    model = getattr(transformers, head).from_config(config, attn_implementation=attention).eval()
    x, mask = torch.randn(2, 4, 8), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    with torch.no_grad():
        outputs = model(inputs_embeds=x, attention_mask=mask)
        region = {"inputs_embeds": fastdual.Ball(x, 1e-3), "attention_mask": mask}
        found = fastdual.bound(model, region)
    y = torch.cat([output.flatten(1) for output in outputs.values()], 1)
    assert ((found.lower <= y) & (y <= found.upper)).all()
    assert (found.upper - found.lower).max() < 0.1
