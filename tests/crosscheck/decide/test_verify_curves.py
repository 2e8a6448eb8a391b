"""`verify` on networks with trigonometric functions and with jumps."""

import pytest

from tests.crosscheck.cli.test_cli import run
from tests.crosscheck.decide.test_verify import query_text, saved
from tests.onnx_models import ints, make_model, op, save, scalar

WAVES = op("Sin", "x", out="s"), op("Cos", "x", out="c"), op("Add", "s", "c")
SIGNS = op("Sign", "x", out="s"), op("ReduceSum", "s", ints(1))
# It is 12 in one corner, a 4096th of the way along each axis, and has no slope anywhere.
STAIRS = op("Mul", "x", scalar(1 + 2**-12), out="z"), op("Floor", "z", out="s"), SIGNS[1]
LOG = (op("Log", "x"),)


@pytest.mark.parametrize(
    ("nodes", "boxes", "condition", "verdict"),
    [
        (WAVES, [(0, 1)], "(>= Y_0 1.5)", "unsat"),
        (WAVES, [(0, 1)], "(>= Y_0 1.414)", "sat"),
        (WAVES, [(-100, 100)], "(>= Y_0 1.415)", "unsat"),
        (SIGNS, [(0.1, 1), (-1, 1)], "(<= Y_0 -0.5)", "unsat"),
        (SIGNS, [(0, 1), (-1, 1)], "(<= Y_0 -0.5)", "sat"),
        (STAIRS, [(0, 1)] * 12, "(>= Y_0 11.5)", "sat"),
        (STAIRS, [(0, 1)] * 12, "(>= Y_0 12.5)", "unsat"),
        (LOG, [(-1, 1)], "(<= Y_0 -1)", "sat"),
    ],
)
def test_verdicts(nodes, boxes, condition, verdict, tmp_path):
    model = save(tmp_path, make_model([1, len(boxes)], *nodes))
    query = saved(tmp_path, query_text(boxes, 1, condition))
    result = run("verify", query, "--network", model)
    assert (result.exit_code, result.stdout.split()[0]) == (0, verdict)
