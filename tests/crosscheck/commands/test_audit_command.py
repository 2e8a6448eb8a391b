"""`dualcheck audit`: its file of claims, its exit status, its JSON and its page."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from crosscheck import cli
from tests.released.test_files import RELEASE, differences

VERSION_1 = Path(__file__).parents[1] / "audits/version-1"


def run(claims, *options):
    files = RELEASE / "net.onnx", "--data", RELEASE / "data.npz", "--claims", claims
    arguments = ["audit", *map(str, (*files, *options)), "--eps", "0.1", "--select", "0:2"]
    return CliRunner().invoke(cli.app, arguments, catch_exceptions=False)


def saved(folder, **arrays):
    np.savez(folder / "claims.npz", **arrays)
    return folder / "claims.npz"


def test_version_1_of_the_claims_gives_version_1_of_the_report(tmp_path):
    result = run(VERSION_1 / "claims.npz", "--json", "--html", tmp_path / "page.html")
    stored, today = json.loads((VERSION_1 / "audit.json").read_text()), json.loads(result.stdout)
    assert result.exit_code == 1
    assert list(differences(stored, today)) == []
    assert [own["counts"] for own in today["claims"]] == [own["counts"] for own in stored["claims"]]
    assert (today["fault"]["name"], today["fault"]["kind"]) == ("/<b>$act$", "lines")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;$act$" in page
    assert "<b>" not in page
    assert "image/svg+xml" in page


@pytest.mark.parametrize(
    ("lower", "status", "word"), [(-99, 0, "PROVED"), (np.nan, 0, "OPEN"), (99, 1, "REFUTED")]
)
def test_the_exit_status_says_whether_a_claim_is_false(tmp_path, lower, status, word):
    result = run(saved(tmp_path, margins=True, lower=np.array(lower, ">f4")))
    assert result.exit_code == status
    assert result.stdout.splitlines()[-1].startswith(word)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"version": 2, "lower": 0}, "has version 2, not 1"),
        ({"version": [1, 1], "lower": 0}, "save it as one number"),
        ({"version": 1}, "claims nothing"),
        ({"Lower": 0}, "unknown key 'Lower'"),
        ({"intermediate/lower": 0}, "unknown key 'intermediate/lower'"),
        ({"lower": np.array([{}], object)}, "holds Python objects"),
        ({"lower": "0"}, "save it as an array of real numbers"),
        ({"lower": 0, "margins": 1, "C": np.eye(2)}, "both 'margins' and 'C'"),
        ({"lower": np.zeros((7, 2))}, "has shape (7, 2); give (2, "),
        ({"lines/a/op": 3}, "save it as a string"),
        ({"lines/a/op": b"Tanh"}, "have the op 'Tanh'"),
    ],
)
def test_a_bad_file_of_claims(tmp_path, arrays, message):
    result = run(saved(tmp_path, **arrays))
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_file_that_is_absent_or_no_archive(tmp_path):
    assert "no such file" in run(tmp_path / "absent.npz").stderr
    assert "is not an .npz archive" in run(RELEASE / "net.onnx").stderr
