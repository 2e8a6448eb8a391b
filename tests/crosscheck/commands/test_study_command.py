"""The work behind `dualcheck alpha`: loading users' rules, refusing early, and the output."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import crosscheck
from crosscheck.alpha_study import DEFAULT_POLICIES
from crosscheck.commands.alpha import StudyFiles, load_policies, run_alpha
from crosscheck.commands.request import Request
from tests.crosscheck.cli.test_cli import one_op, run

DEMO = Path(crosscheck.__file__).parent / "demo_data"
RULES = """
print("loading")
def half(lower, upper): return 0.5 + 0 * lower
def crown(lower, upper): return 0.25
def broken(lower): return lower
"""


@pytest.fixture(autouse=True)
def rules_file(tmp_path, monkeypatch):
    (tmp_path / "rules.py").write_text(RULES)
    (tmp_path / "unfinished.py").write_text("def half(")
    monkeypatch.chdir(tmp_path)


def one_digit(network=DEMO / "mnist-small.onnx"):
    return Request(network, DEMO / "digits.npz", 0.01, math.inf, (0, 1), "2:3", "test", None)


def test_json_and_page(capsys):
    page = Path("study.html")
    run_alpha(
        one_digit(), [0.01], ["crown", "rules.py:half"], "crown", StudyFiles(page), as_json=True
    )
    document = json.loads(capsys.readouterr().out)
    assert (document["examples"], document["intermediate"]) == ([2], "crown")
    assert [trial["eps"] for trial in document["trials"]] == [0.01]
    assert list(document["trials"][0]["policies"]) == ["crown", "half"]
    assert "mnist-small.onnx" in page.read_text(encoding="utf-8")


def test_tables_and_figures_of_a_curved_network(tmp_path):
    np.savez("data.npz", x=np.eye(2, dtype=np.float32), y=[0, 1])
    options = "--data data.npz --eps 0.3 --policy crown --tighter lp --csv b.csv --parts-csv p.csv"
    command = "alpha", one_op(tmp_path, "Tanh", [2]), *options.split()
    result = run(*command, "--figures", "plots")
    assert result.exit_code == 0, result.output
    assert "(boxes)" in result.stdout
    assert Path("b.csv").read_text().count(",crown,") == 2
    assert Path("p.csv").read_text().count(",tanh,") == 6
    assert Path("plots/gap_by_kind.pdf").read_bytes().startswith(b"%PDF")
    assert "a file of its own" in run(*command, "--html", "./b.csv").output


def test_own_rules_alone_join_the_defaults_under_free_names():
    rules = load_policies(["rules.py:crown", "torch:maximum"])
    assert list(rules) == [*DEFAULT_POLICIES, "rules.py:crown", "maximum"]
    assert rules["rules.py:crown"](torch.zeros(1), torch.ones(1)) == 0.25
    assert list(load_policies([])) == list(DEFAULT_POLICIES)


@pytest.mark.parametrize(
    ("policy", "page", "message"),
    [
        ("crwon", None, "give one of wong-kolter"),
        ("absent.py:half", None, "FileNotFoundError"),
        ("unfinished.py:half", None, "SyntaxError"),
        ("no_such_module:half", None, "a module that is installed"),
        ("rules.py:third", None, r"define third\(lower, upper\)"),
        ("crown", Path("absent/study.html"), "a folder that you can write to"),
        ("crown", Path("."), "a folder that you can write to"),
    ],
)
def test_bad_input_is_refused_before_the_network_is_read(policy, page, message):
    with pytest.raises(ValueError, match=message) as refusal:
        run_alpha(
            one_digit(Path("absent.onnx")),
            [0.01],
            [policy],
            "crown",
            StudyFiles(page),
            as_json=False,
        )
    assert "\n" not in str(refusal.value)


def test_a_rule_that_raises_is_named_and_leaves_no_page():
    page = Path("study.html")
    with pytest.raises(ValueError, match=r"the policy 'broken'.*TypeError"):
        run_alpha(
            one_digit(),
            [0.01],
            ["one", "rules.py:broken"],
            "crown",
            StudyFiles(page),
            as_json=False,
        )
    assert not page.exists()
