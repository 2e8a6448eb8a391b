"""Record files: what they hold, resuming from them, and refusing to."""

import codecs
import json
import math

import numpy as np
import onnx
import pytest

from crosscheck.commands import certify as command
from crosscheck.decide.classifier import Decision, decide
from tests.crosscheck.cli.test_cli import DIGITS, NETWORK, X, Y, assert_refused, run, saved


def certify(records, *options, network=NETWORK, data=DIGITS):
    usual = "--eps", 0.05, "--chunk-size", 3, "--json"
    return run("certify", network, "--data", data, "--records", records, *usual, *options)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The record file and the output of a run that nothing disturbed."""
    path = tmp_path_factory.mktemp("records") / "whole.jsonl"
    result = certify(path)
    assert result.exit_code == 0, result.output
    return path.read_bytes(), result.stdout


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that is decided."""
    sizes = []

    def counting(graph, ball, labels, **options):
        sizes.append(len(labels))
        return decide(graph, ball, labels, **options)

    monkeypatch.setattr(command, "decide", counting)
    return sizes


def examples_in(path):
    return [json.loads(line)["example"] for line in path.read_bytes().splitlines()[1:] if line]


def test_a_header_comes_first_and_then_a_record_for_each_example(path):
    counts = json.loads(certify(path, "--select", "2:7").stdout)
    header, *records = map(json.loads, path.read_text().splitlines())
    assert (header["format"], header["version"]) == ("dualcheck-records", 1)
    assert (header["settings"]["eps"], header["settings"]["select"]) == (0.05, "2:7")
    assert examples_in(path) == [2, 3, 4, 5, 6]
    assert [r["example"] for r in records if r["margin"] > 0] == counts["certified_examples"]


@pytest.mark.parametrize(
    ("lines", "more_bytes", "left"),
    [(0, 0, 8), (0, 50, 8), (1, -1, 8), (1, 4, 8), (4, 0, 5), (5, 30, 4), (5, -1, 4), (9, 0, 0)],
)
def test_a_file_cut_anywhere_resumes(lines, more_bytes, left, whole, path, batches):
    content, output = whole
    path.write_bytes(content[: sum(map(len, content.splitlines(True)[:lines])) + more_bytes])
    assert certify(path).stdout == output
    assert (sum(batches), examples_in(path)) == (left, list(range(8)))


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: codecs.BOM_UTF8 + text,
        lambda text: text.replace(b"\n", b"\n\n"),
        lambda text: text + b'{"example": 3, "ver\r\n',
    ],
)
def test_a_file_saved_by_an_editor_resumes(edit, whole, path, batches):
    content, output = whole
    path.write_bytes(edit(b"".join(content.splitlines(True)[:4])))
    assert certify(path).stdout == certify(path).stdout == output
    assert sum(batches) == 5


def test_ctrl_c_keeps_the_finished_chunks_and_says_how_to_resume(whole, path, monkeypatch):
    def interrupted(graph, ball, labels, **options):
        if examples_in(path):
            raise KeyboardInterrupt
        return decide(graph, ball, labels, **options)

    with monkeypatch.context() as patch:
        patch.setattr(command, "decide", interrupted)
        result = certify(path)
    assert (result.exit_code, result.stdout, examples_in(path)) == (130, "", [0, 1, 2])
    assert result.stderr.endswith(f"run the same command again to resume from {path}\n")
    assert certify(path).stdout == whole[1]
    assert path.read_bytes() == whole[0]


def test_a_second_run_is_refused_while_the_first_holds_the_file(whole, path, monkeypatch):
    def with_a_rival(graph, ball, labels, **options):
        monkeypatch.undo()
        assert_refused(certify(path), "in use by another run")
        return decide(graph, ball, labels, **options)

    monkeypatch.setattr(command, "decide", with_a_rival)
    assert certify(path).exit_code == 0
    assert path.read_bytes() == whole[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--eps", 0.04], "eps 0.05 (now 0.04)"),
        (["--method", "zero"], "method crown (now zero)"),
        (["--norm", 2], "norm inf (now 2)"),
        (["--clip", 0, 1], "clip null (now [0.0, 1.0])"),
        (["--select", "0:5"], "select 0:8 (now 0:5)"),
        (["--pixel-scale", 256], "data_sha256"),
    ],
)
def test_other_settings_are_refused(options, cause, whole, path):
    torn = whole[0][:-20]
    path.write_bytes(torn)
    assert_refused(certify(path, *options), cause)
    assert path.read_bytes() == torn


def test_data_counts_by_its_content(whole, path):
    path.write_bytes(whole[0])
    assert certify(path, data=saved(path.parent, X / 255)).stdout == whole[1]
    assert_refused(certify(path, data=saved(path.parent, y=np.roll(Y, 1))), "data_sha256")


def test_a_side_file_of_weights_counts_as_the_network(path):
    network, side = path.with_name("net.onnx"), path.with_name("weights")
    onnx.save(onnx.load(NETWORK), network, save_as_external_data=True, location=side.name)
    assert certify(path, network=network).exit_code == 0
    side.write_bytes(np.float32(0.25).tobytes() + side.read_bytes()[4:])
    assert_refused(certify(path, network=network), "network_sha256")


DAMAGE = [
    ("version 2", lambda text: text.replace(b'"version": 1', b'"version": 2')),
    ("not a dualcheck record file", lambda text: b"my notes"),
    ("not a dualcheck record file", lambda text: b"[1]\n" + text),
    ("not a dualcheck record file", lambda text: text.replace(b"-records", b"-certify")),
    ("not a dualcheck record file", lambda text: DIGITS.read_bytes()),
    ("in UTF-8", lambda text: text.decode().encode("utf-16")),
    ("line 4", lambda text: text.replace(b'"example": 2,', b'"example": 2')),
    ("line 4", lambda text: text.replace(b'"example": 2,', b'"example": 8,')),
    ("line 4: contradicts", lambda text: text.replace(b'"example": 2,', b'"example": 1,')),
    ("line 10", lambda text: text + b"my notes"),
]


@pytest.mark.parametrize(("cause", "damage"), DAMAGE)
def test_any_other_file_is_refused_and_left_as_it_is(cause, damage, whole, path):
    path.write_bytes(damage(whole[0]))
    assert_refused(certify(path), cause)
    assert path.read_bytes() == damage(whole[0])


def test_a_path_that_cannot_be_written_is_refused(tmp_path):
    assert_refused(certify(tmp_path), "not a regular file")
    assert_refused(certify(tmp_path / "none" / "run.jsonl"), "cannot write")


def test_every_verdict_is_counted_and_survives_the_file(path, monkeypatch):
    decisions = [
        Decision("misclassified", "clean", -math.inf),
        *[Decision("attacked", "pgd", -1.0)] * 2,
        Decision("certified", "lp", 0.5),
        *[Decision("certified", "crown", 1.0)] * 2,
        Decision("not certified", "lp", -0.5),
        Decision("undecided", "lp", -0.1),
    ]
    monkeypatch.setattr(command, "decide", lambda *_, **__: decisions)
    options = "--method", "lp-all", "--chunk-size", 8
    counts = json.loads(certify(path, *options).stdout)
    errors = [counts[f"{kind}_error"] for kind in ("clean", "attack", "certified")]
    assert errors == [1 / 8, 3 / 8, 5 / 8]
    assert (counts["certified_examples"], counts["undecided_examples"]) == ([3, 4, 5], [7])
    assert {"stage": "crown", "verdict": "certified", "examples": 2} in counts["stages"]

    monkeypatch.setattr(command, "decide", lambda *_, **__: pytest.fail("done twice"))
    assert json.loads(certify(path, *options).stdout) == counts
    table = run("certify", NETWORK, "--data", DIGITS, "--eps", 0.05, "--records", path, *options)
    rows = [" ".join(line.split()) for line in table.stdout.splitlines()]
    assert "misclassified or attacked (attack error) 3 37.50%" in rows
    assert "of which undecided (a solver failed) 1 12.50%" in rows
    assert "pgd attacked 2 25.00%" in rows


def test_a_run_says_how_many_of_its_verdicts_were_not_rounded_outward(whole, path, batches):
    content, output = whole
    old = b"".join(content.splitlines(True)[:4]).replace(b', "outward": true', b"")
    count = old.count(b'"verdict": "certified"')
    assert 0 < count < json.loads(output)["certified"]
    path.write_bytes(old)
    for result in certify(path), certify(path):
        assert result.stdout == output
        assert f"{count} of the certified example(s) come from records of an older" in result.stderr
    assert (sum(batches), path.read_bytes().startswith(old)) == (5, True)
    path.write_bytes(content)
    assert "older" not in certify(path).stderr
