"""The pytest plugin. It loads in every run of pytest, so torch waits until a fixture is used."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from crosscheck import testing

NETWORKS = ("mlp", "cnn", "residual", "attention", "fourier")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("dualcheck")
    group.addoption("--dual-seed", type=int, default=0, help="the seed of dualcheck's fixtures")
    group.addoption("--dual-rounds", type=int, default=1, help="rounds of assert_dual_layer")


@pytest.fixture
def assert_dual_layer(pytestconfig: pytest.Config, tmp_path: Path) -> Callable[..., Any]:
    """`crosscheck.testing.assert_dual_layer`, which here saves a failure under `tmp_path`."""
    seed, rounds = (pytestconfig.getoption(name) for name in ("dual_seed", "dual_rounds"))
    saved = tmp_path / "failure.json"
    return partial(testing.assert_dual_layer, seed=seed, rounds=rounds, save=saved)


@pytest.fixture(params=NETWORKS)
def make_small_network(
    request: pytest.FixtureRequest, pytestconfig: pytest.Config
) -> Callable[..., Any]:
    """Makes each network of the zoo in turn, around the activation that you give it."""
    return partial(testing.small_network, request.param, seed=pytestconfig.getoption("dual_seed"))


@pytest.fixture
def small_network(make_small_network: Callable[..., Any]) -> Any:
    """Each network of the zoo in turn, with ReLUs, as (model, region, C)."""
    return make_small_network()
