"""The samples in the README and the docs run, and their links lead somewhere."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from typer.main import get_command
from typer.testing import CliRunner

from crosscheck import cli

ROOT = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_python_samples_run(page, short_box_search):
    samples = re.findall(r"^```python\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)
    assert len(samples) == PAGES[page].count("```python")
    torch.manual_seed(0)
    namespace = {"__name__": "__main__"}
    for sample in samples:
        exec(compile(sample, page, "exec"), namespace)


@pytest.mark.parametrize("line", re.findall(r"^dualcheck +(\w+ +net.*)", PAGES["README.md"], re.M))
def test_the_readmes_commands_run(line, tmp_path, monkeypatch):
    demo = ROOT / "crosscheck/demo_data"
    shutil.copy(demo / "mnist-small.onnx", tmp_path / "net.onnx")
    shutil.copy(demo / "digits.npz", tmp_path)
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(cli.app, shlex.split(line))
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "\ndualcheck " in text])
def test_shell_samples_use_real_commands_and_options(page):
    commands = get_command(cli.app).commands
    samples = "".join(re.findall(r"^```sh\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE))
    for line in re.findall(r"^dualcheck +(.*)", samples, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        is_synopsis = "[" in line
        if not is_synopsis:
            commands[name].make_context(name, arguments)


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(([^)#]*)", PAGES["README.md"]))
    assert "docs/tutorials/audit-a-tool.md" in PAGES
    assert PAGES.keys() - linked == {"README.md"}


def test_the_table_of_ops_is_current():
    page = runpy.run_path(str(ROOT / "docs/make_ops.py"))["page"]()
    assert PAGES["docs/ops.md"] == page, "run python docs/make_ops.py"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
