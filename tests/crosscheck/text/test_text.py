"""`train-text` and `certify-text`, against trying every substitution."""

import json
import shlex
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from typer.testing import CliRunner

import crosscheck
import fastdual
from crosscheck import cli
from crosscheck.data.sentences import Sentence
from crosscheck.text import training
from crosscheck.text.classifier import UNKNOWN, TextClassifier
from crosscheck.text.recipe import TextRecipe
from crosscheck.text.verdicts import Effort, decide_sentences
from crosscheck.train.ablation import with_averaged_mixing
from tests.sweep import SWEEP, some

ARCHITECTURES = ["bag-of-words", "transformer", "fourier-transformer"]
WORDS = [*"abcdefgh"]
SYNONYMS = {"a": ["b", "c"], "b": ["a"], "d": ["e", "new", "newer"], "f": ["g"], "new": ["h"]}
FILES = "--data rows.csv --synonyms list.csv"


def random_case(architecture, seed, shortest=SWEEP):
    """b and c are near a, and g is near f, so that bounds can certify some sentences."""
    torch.manual_seed(seed)
    model = TextClassifier(TextRecipe(architecture, width=4, max_words=4), WORDS, "xyz").eval()
    table = model.table.data.normal_()
    table[UNKNOWN] = 0
    table[[2, 3, 7]] = table[[2, 3, 7]].lerp(table[[1, 1, 6]], 0.9)
    choices = [*WORDS, "new"]
    texts = [" ".join(choices[i] for i in torch.randint(9, (4,))) for _ in range(12)] + [
        "a",
        "h",
    ] * shortest
    labels = model.predictions([Sentence.of(0, text, "x", {}) for text in texts]).tolist()
    labels[0] = (labels[0] + 1) % 3
    pairs = zip(texts, labels, strict=True)
    return model, [Sentence.of(0, text, "xyz"[label], SYNONYMS) for text, label in pairs]


def variants(sentence, budget):
    own = [place.word for place in sentence.places]
    for words in product(*([place.word, *place.substitutes] for place in sentence.places)):
        if budget is None or sum(a != b for a, b in zip(words, own, strict=True)) <= budget:
            yield " ".join(words)


def classes_of(model, texts):
    found = model.predictions([Sentence.of(0, text, "", {}) for text in texts])
    return {model.classes[i] for i in found}


@pytest.mark.parametrize("seed", some(range(10), 10))
@pytest.mark.parametrize(("architecture", "budget"), some(product(ARCHITECTURES, [None, 2, 1]), 4))
def test_verdicts_agree_with_trying_every_substitution(architecture, budget, seed):
    model, sentences = random_case(architecture, seed)
    complete = decide_sentences(model, sentences, budget, Effort("interval", 1000))
    bounded = decide_sentences(model, sentences, budget, Effort("crown", 0))
    for sentence, finding, by_bounds in zip(sentences, complete, bounded, strict=True):
        every = [*variants(sentence, budget)]
        truth = "certified" if classes_of(model, every) == {sentence.label} else "attacked"
        if classes_of(model, [sentence.text]) != {sentence.label}:
            truth = "misclassified"
        assert finding.verdict == truth
        assert by_bounds.verdict == truth or by_bounds.verdict == "not certified"
        if truth == "attacked":
            counterexample = sentence.rewritten(finding.changes)
            assert counterexample in every
            assert classes_of(model, [counterexample]) == {model.classes[finding.prediction]}
            assert model.classes[finding.prediction] != sentence.label
    assert seed or {"misclassified", "attacked", "certified"} <= {f.verdict for f in bounded}


def test_enumeration_alone_decides_both_ways_within_its_limit(monkeypatch):
    model, sentences = random_case("fourier-transformer", 0, shortest=True)
    truth = [f.verdict for f in decide_sentences(model, sentences, 2, Effort("crown", 1000))]
    stages = Effort.stages
    monkeypatch.setattr(Effort, "stages", lambda self: [*stages(self)][-1:])
    assert {"attacked", "certified"} < set(truth)
    assert [f.verdict for f in decide_sentences(model, sentences, 2, Effort("crown", 99))] == truth
    # "a" is one of three sentences, and "h" is alone.
    few = decide_sentences(model, sentences[-2:], 2, Effort("crown", 2))
    assert [finding.verdict for finding in few] == ["not certified", "certified"]


@pytest.mark.parametrize("architecture", some(ARCHITECTURES, 3, 2))
def test_a_sentence_passes_the_five_checks(architecture):
    model, _ = random_case(architecture, 0)
    region = model.region([model.encoded(Sentence.of(0, "a d f", "x", SYNONYMS))], 2)
    assert crosscheck.check(model.body, region, fastdual.margins([0], 3)).ok


def test_averaged_mixing_is_uniform_attention_or_the_frequency_0():
    torch.manual_seed(0)
    x, model = torch.randn(2, 3, 4), fastdual.models.Transformer(3, 4, 2)
    averaged = with_averaged_mixing(model)(x)
    assert not torch.allclose(averaged, model(x))
    for weight in model.encoder.blocks[0].mix.query.parameters():
        weight.data.zero_()
    torch.testing.assert_close(averaged, model(x))
    model = fastdual.models.FourierTransformer(3, 4, 2)
    whole, kept = (m.encoder.blocks[0].mix(x, None) for m in (model, with_averaged_mixing(model)))
    torch.testing.assert_close(kept, whole * torch.tensor([[1.0], [0], [0]]))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Only the list says that fine and poor can stand for good and bad. "Fine." is sarcastic."""
    monkeypatch.chdir(tmp_path)
    rows = ["Good film,pos", "Bad film,neg", "good plot,pos", "bad plot,neg", "fine,neg"]
    Path("rows.csv").write_text("\n".join(["text,label", *rows]))
    Path("list.csv").write_text("good,fine\nbad,poor\n")


def run(line, status=0):
    result = CliRunner().invoke(cli.app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def test_standard_training_is_attacked_in_words(folder):
    run(f"train-text bag-of-words {FILES} --out run --method standard --epochs 8")
    Path("rows.csv").write_text('label,text\npos,"Good\n\x1b"\nneg,fine\nneg,good')
    assert run(f"certify-text run {FILES} --budget 1").splitlines() == [
        r"line 2: attacked: Good\n\x1b",
        r"  is neg with good -> fine: fine\n\x1b",
        "line 4: certified: fine",
        "line 5: misclassified: good",
        "",
        "accuracy on 3 sentence(s), up to 1 word(s): "
        "clean 66.67%, attacked 33.33%, certified 33.33%",
    ]
    assert json.loads(run(f"certify-text run {FILES} --budget 0 --json"))["certified"] == 2


@pytest.mark.parametrize("architecture", some(ARCHITECTURES, 3, 2))
def test_robust_training_certifies_and_resumes_to_the_same_weights(
    folder, monkeypatch, architecture
):
    Path("rows.csv").write_text(Path("rows.csv").read_text().removesuffix("fine,neg"))
    line = f"train-text {architecture} {FILES} --epochs 8 --batch-size 4 --attack-weight 0.3"
    run(f"{line} --out whole")
    with monkeypatch.context() as patch:
        patch.setattr(training, "tell", Mock(side_effect=KeyboardInterrupt))
        assert "resume" in run(f"{line} --out run", 130)
    assert "--rate" in run(f"{line} --out run --rate 0.123", 2)
    run(f"{line} --out run")
    weights = [TextClassifier.load(Path(out)).state_dict() for out in ("whole", "run")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    result = json.loads(run(f"certify-text run {FILES} --json"))
    assert [entry["verdict"] for entry in result["sentences"]] == 4 * ["certified"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("good,pos\nbad,Pos", "", "line 2 has the label 'pos', and line 3 'Pos'"),
        ("good,1\nbad,1.0", "", "the labels show 1 class(es)"),
        ("great,1\nawful,0", "", "no word of rows.csv has a substitute"),
        ("good,1\nbad,0", "--text review", "has no column 'review'"),
        ("good,1\nbad,0", "--budget -1", "--budget is -1"),
        ("good,1\nbad,0", "--width 100000", "--width is 100000"),
    ],
)
def test_training_refuses_bad_input_and_writes_nothing(folder, rows, options, message):
    Path("rows.csv").write_text(f"text,label\n{rows}")
    assert message in run(f"train-text transformer {FILES} --out run {options}", 2)
    assert not Path("run").exists()


def test_certifying_refuses_other_labels_and_other_folders(folder):
    released = Path(__file__).parents[2] / "released"
    for other in ("nowhere", released / "eae3a6a/run"):
        assert "holds no text classifier" in run(f"certify-text {other} {FILES}", 2)
    Path("rows.csv").write_text("text,label\ngood,pos\nbad,awful")
    refusal = run(f"certify-text {released / 'text-1'} {FILES}", 2)
    assert "rows.csv: line 3 has the label 'awful'" in refusal


def test_a_ready_made_model_takes_a_shorter_sequence_as_if_it_were_padded():
    torch.manual_seed(0)
    x, model = torch.randn(1, 4, 4), fastdual.models.Transformer(4, 4, 2)
    torch.testing.assert_close(model(x[:, :3]), model(x, torch.arange(4)[None] == 3))
    with pytest.raises(ValueError, match="or fewer tokens"):
        model(torch.randn(1, 5, 4))
    with pytest.raises(ValueError, match="takes 4 tokens, not 3"):
        fastdual.models.Transformer(4, 4, 2, pooling="flatten")(x[:, :3])
