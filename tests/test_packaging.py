"""What installing rests on."""

import runpy
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("free_threaded", [0, 1])
def test_the_stable_abi_is_asked_for_only_where_it_exists(free_threaded, monkeypatch):
    given = {}
    setuptools = SimpleNamespace(setup=given.update, Extension=lambda *_, **options: options)
    monkeypatch.setitem(sys.modules, "setuptools", setuptools)
    monkeypatch.setattr("sysconfig.get_config_var", {"Py_GIL_DISABLED": free_threaded}.get)
    monkeypatch.chdir(ROOT)
    runpy.run_path("setup.py")
    assert given["ext_modules"][0]["py_limited_api"] == (not free_threaded)
    assert ("bdist_wheel" in given["options"]) == (not free_threaded)


def test_every_dependency_has_a_lower_limit_that_its_pin_meets():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    extras = project["optional-dependencies"]
    for wanted in map(Requirement, project["dependencies"] + extras["dask"] + extras["test"]):
        if wanted.name != project["name"]:
            assert [limit.operator for limit in wanted.specifier] == [">="], wanted
            assert pins[wanted.name] in wanted.specifier, wanted
