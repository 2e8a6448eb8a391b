"""Queries whose minimum is exactly 0, and a MILP that is past its limits."""

import json
from decimal import Decimal, localcontext

import numpy as np
import torch

import crosscheck
import exact
import fastdual
from tests.crosscheck.cli.test_cli import run
from tests.crosscheck.decide.test_verify import IDENTITY, TWINS, network_file, query_text, saved


def checked(network, text, *options):
    result = run("check", network, "--query", saved(network.parent, text), "--json", *options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_check_does_not_certify_a_query_that_is_met_on_its_boundary(tmp_path):
    """Every ReLU is on, so the minimum is known exactly. Some LPs round to about 1e-14 above it."""
    rng, decimals = np.random.default_rng(0), np.vectorize(lambda w: Decimal(float(w)))
    for _ in range(2):
        weights = [np.float32(rng.normal(size=shape)) for shape in [(4, 3), (3, 4), (1, 3)]]
        network = network_file(tmp_path, *zip(weights, [[9] * 4, [90] * 3, [0]], strict=True))
        with localcontext(prec=200):
            first, second, (last,) = map(decimals, weights)
            least = last @ (9 * second.sum(1) + 90) + sum(min(w, 0) for w in last @ second @ first)
            clear = least - Decimal("1e-9")
        for limit, certified in (least, False), (clear, True):
            report = checked(network, query_text([(0, 1)] * 3, 1, f"(<= Y_0 {limit})"))
            assert report["certified"] == [certified]
            assert (report["ladder"][0]["verdict"] == "certified") == certified


def test_a_milp_that_is_too_large_does_not_lose_the_check(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "exact.lp.model.check_size", lambda *_: exact.problem.errors.check_size(10**9, 0)
    )
    text = query_text([(-1, 1)], 1, "(<= Y_0 -0.25)")
    (rungs,) = checked(network_file(tmp_path, *TWINS), text, "--milp")["ladder"]
    assert (rungs["milp_lower"], rungs["verdict"]) == (None, "unknown")


def test_splitting_reports_the_bound_that_earlier_stages_reached(tmp_path):
    query = saved(tmp_path, query_text([(1, 1)], 1, "(> Y_0 1)"))
    result = run("verify", query, "--network", network_file(tmp_path, *IDENTITY))
    assert result.stdout == "unknown\n"
    assert -1e-12 < float(result.stderr.split("the bound is ")[1].split(",")[0]) <= 0


def test_an_lp_that_is_positive_by_rounding_alone_certifies_nothing():
    model = torch.nn.Linear(1, 1).double()
    box = fastdual.Box(*(torch.tensor([[end]], dtype=torch.float64) for end in (1.0, 2.0)))
    for margin, certified in ((2.0**-52, False), (1e-9, True)):
        model.load_state_dict({"weight": box.lower, "bias": box.lower[0] * (margin - 1)})
        report = crosscheck.check(model, box)
        assert report.ok
        assert report.lp[0, 0] > 0
        assert report.certified[0] == certified
