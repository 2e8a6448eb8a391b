"""Compares the fast dual with the exact LP.

Names are loaded on first use, so that the command line starts without torch or a solver.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crosscheck.checker import check
    from crosscheck.html_check import write_html
    from crosscheck.report import Finding, Report
    from crosscheck.study_result import Study
    from crosscheck.study_run import study

__all__ = ["Finding", "Report", "Study", "check", "study", "write_html"]

_HOMES = {
    "Finding": "report",
    "Report": "report",
    "Study": "study_result",
    "check": "checker",
    "study": "study_run",
    "write_html": "html_check",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("crosscheck.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'crosscheck' has no attribute {name!r}")
    return getattr(import_module(f"crosscheck.{_HOMES[name]}"), name)
