"""The two sides stay independent, and heavy modules load only when they are needed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOLVERS = {"cvxpy", "highspy"}


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("exact", {"torch", "fastdual", "crosscheck"}),
        ("fastdual", {"exact", "crosscheck", *SOLVERS}),
    ],
)
def test_no_file_imports_the_other_side(package, forbidden):
    imported = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    roots = {name.split(".")[0] for name in imported}
    assert package in roots
    assert not roots & forbidden


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("exact", {"torch", *SOLVERS}),
        ("crosscheck.cli", {"torch", "onnx", *SOLVERS}),
    ],
)
def test_importing_loads_nothing_heavy(module, absent):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert module in loaded
    assert not absent & set(loaded)


def test_certifying_with_a_fixed_method_loads_no_solver_and_no_cluster():
    program = (
        "import sys, crosscheck.cli; crosscheck.cli.app(standalone_mode=False); print(*sys.modules)"
    )
    arguments = ["certify", "mnist-small.onnx", "--data", "digits.npz", "--eps", "0.05"]
    loaded = subprocess.check_output(
        [sys.executable, "-c", program, *arguments], text=True, cwd=ROOT / "crosscheck/demo_data"
    ).split()
    assert "crosscheck.decide.cascade" in loaded
    assert not {"exact", "distributed", "matplotlib", "torch._dynamo", *SOLVERS} & set(loaded)
