"""Reference values and published results on real networks."""

import csv
import json
from collections import Counter

import numpy as np
import pytest

import crosscheck
import fastdual
from crosscheck.commands.request import Request
from crosscheck.decide.classifier import decide
from tests.sweep import SWEEP


def load(data, network, eps, select=None):
    return Request(data / network, data / "mnist", eps, np.inf, (0, 1), select, "test", None).load()


@pytest.mark.parametrize("line", range(8) if SWEEP else [1])
def test_reference_margins(data, line):
    row = json.loads((data / "margins.jsonl").read_text().splitlines()[line])
    task = load(data, row["network"], row["eps"], str(row["image"]))
    report = crosscheck.check(task.graph, task.ball, fastdual.margins(task.labels, 10))
    assert report.ok, str(report)
    np.testing.assert_allclose(report.dual["wong-kolter"][0], row["wong_kolter"], rtol=0, atol=1e-7)
    np.testing.assert_allclose(report.lp[0], row["lp"], rtol=0, atol=1e-7)


@pytest.mark.parametrize("line", range(9) if SWEEP else [2])
def test_published_certified_error(data, line):
    row = list(csv.DictReader((data / "lp-barrier/table1.csv").read_text().splitlines()))[line]
    task = load(data, f"lp-barrier/{row['network']}.onnx", float(row["eps"]))
    verdicts = Counter(d.verdict for d in decide(task.graph, task.ball, task.labels, "wong-kolter"))
    assert abs(10_000 - verdicts["certified"] - round(100 * float(row["greedy"]))) <= 2
    assert abs(verdicts["misclassified"] - round(100 * float(row["clean"]))) <= 2
