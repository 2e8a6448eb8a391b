import os
from contextlib import suppress
from pathlib import Path

import pytest

from tests.sweep import SWEEP

# The test workers already fill the cores; threads on top of them only contend.
os.environ.setdefault("OMP_NUM_THREADS", "1")

with suppress(ModuleNotFoundError):  # test_cuda.py also runs where there is only torch and pytest
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=40
    )
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of real networks and data sets."""
    if "DUALCHECK_DATA" not in os.environ:
        pytest.skip("DUALCHECK_DATA does not name the folder of real networks")
    return Path(os.environ["DUALCHECK_DATA"])


@pytest.fixture
def without_the_kernel(monkeypatch):
    monkeypatch.setattr("fastdual.boxes.kernel.native.library", None)


@pytest.fixture
def with_torchs_sweep(monkeypatch):
    """The kernel then gets only the rows, as it does in a large or an outward call."""
    monkeypatch.setattr("fastdual.boxes.kernel.sweep.MOST_WORK", 0)


@pytest.fixture(params=["kernel", "torch"])
def with_and_without_the_kernel(request):
    if request.param == "torch":
        request.getfixturevalue("without_the_kernel")


@pytest.fixture
def short_box_search(monkeypatch):
    """The test kit's search over boxes takes seconds for a layer, which only the sweep spends."""
    if not SWEEP:
        monkeypatch.setattr("crosscheck.testing.box_plan.SEARCH_TURNS", 1)
