"""The two sides stay independent, each folder keeps to its level, and heavy modules load late."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOLVERS = {"cvxpy", "highspy"}
# A folder, or a module at a package's top, uses only those on the lines below its own.
LEVELS = {
    "fastdual": [
        "training branch",
        "bounds",
        "optimize importers",
        "boxes",
        "dual",
        "regions",
        "layers",
        "graph models",
    ],
    "exact": ["milp audit proof_writer", "lp", "problem proof"],
    "crosscheck": [
        "cli",
        "text",
        "commands train",
        "alpha_study",
        "pages",
        "studies testing audits",
        "decide checks",
        "bridge vnnlib data",
        "common",
    ],
}


def is_module(name):
    path = ROOT.joinpath(*name.split("."))
    return path.with_suffix(".py").exists() or (path / "__init__.py").exists()


def imports_of(package):
    """What each module imports anywhere, even inside a function or only for its types."""
    found = {}
    for path in (ROOT / package).rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        found[module] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                found[module] |= {name if is_module(name) else node.module for name in members}
    return found


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("exact", {"torch", "fastdual", "crosscheck"}),
        ("fastdual", {"exact", "crosscheck", *SOLVERS}),
    ],
)
def test_no_file_imports_the_other_side(package, forbidden):
    roots = {name.split(".")[0] for names in imports_of(package).values() for name in names}
    assert package in roots
    assert not roots & forbidden


@pytest.mark.parametrize("package", LEVELS)
def test_a_folder_uses_only_those_below_it(package):
    depth = {name: i for i, line in enumerate(LEVELS[package]) for name in line.split()}
    modules = imports_of(package)
    del modules[package]  # it gathers the public names
    assert {module.split(".")[1] for module in modules} == set(depth)
    for module, imported in modules.items():
        own = module.split(".")[1]
        for name in (name for name in imported if name.split(".")[0] == package):
            assert name != package, f"{module} imports its own package's top"
            other = name.split(".")[1]
            assert other == own or depth[other] > depth[own], f"{module} imports {name}"


@pytest.mark.parametrize("package", LEVELS)
def test_no_modules_import_each_other_in_a_circle(package):
    modules = imports_of(package)
    assert set(TopologicalSorter(modules).static_order()) >= set(modules)


def test_crosscheck_uses_only_what_fastduals_folders_export():
    imported = {name for names in imports_of("crosscheck").values() for name in names}
    used = {name for name in imported if name.split(".")[0] == "fastdual"}
    assert "fastdual.dual" in used
    assert [name for name in used if not ROOT.joinpath(*name.split(".")).is_dir()] == []


@pytest.mark.parametrize("package", LEVELS)
def test_the_tests_mirror_the_folders(package):
    folders = {path.parent.name for path in (ROOT / "tests" / package).glob("*/test_*.py")}
    assert folders
    assert folders <= set(" ".join(LEVELS[package]).split())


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
    assert "crosscheck.decide.classifier" in loaded
    assert not {"exact", "distributed", "matplotlib", "torch._dynamo", *SOLVERS} & set(loaded)
