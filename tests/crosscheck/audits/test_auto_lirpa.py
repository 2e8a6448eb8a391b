"""The example that audits auto_LiRPA. It is no dependency, so without it these are skipped."""

import importlib.util
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("auto_LiRPA"), reason="needs auto_LiRPA"),
    pytest.mark.filterwarnings("ignore"),  # auto_LiRPA uses deprecated parts of torch.
]


@pytest.fixture(scope="module")
def benchmark():
    """It calls the example, and can make one of auto_LiRPA's relaxations unsound."""
    limit = sys.getrecursionlimit()
    yield runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/audit.py"))
    # auto_LiRPA raises it so far that the tests of deeply nested files would overflow the stack.
    sys.setrecursionlimit(limit)


@pytest.mark.parametrize(("network", "method"), [("ReLU", "alpha-CROWN"), ("tanh", "CROWN")])
def test_its_outputs_boxes_and_lines_are_proved(benchmark, network, method):
    result = benchmark["run"]((network, method, 0, 0.1), seconds=60)
    assert result.status == "proved"
    assert result.outputs.counts["proved"] == 6
    assert [own.layer for own in result.lines.values()] == ["1", "3"]
    assert {"0", "2"} <= {own.layer for own in result.intermediate.values()}


@pytest.mark.parametrize(("network", "side"), [("ReLU", "upper"), ("sigmoid", "lower")])
def test_a_shifted_line_is_the_first_fault(benchmark, network, side):
    bounded = benchmark["BoundedModule"](*benchmark["problem"](network, 0))
    _, second = benchmark["relaxed_nodes"](bounded)
    fault = benchmark["run"]((network, "CROWN", 0, 0.1), 10, (second.name, side)).fault
    assert (fault.kind, fault.layer, fault.side) == ("lines", "3", side)
