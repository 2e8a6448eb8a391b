"""Compares the fast dual with the exact LP.

Names are loaded on first use, so that the command line starts without torch or a solver.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crosscheck.checker import check
    from crosscheck.report import Finding, Report

__all__ = ["Finding", "Report", "check"]

_HOMES = {"Finding": "report", "Report": "report", "check": "checker"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'crosscheck' has no attribute {name!r}")
    return getattr(import_module(f"crosscheck.{_HOMES[name]}"), name)
