"""Compares the fast dual with the exact LP.

Names are loaded on first use, so that the command line starts without torch or a solver.
"""

from typing import TYPE_CHECKING

from crosscheck.lazy import loader

if TYPE_CHECKING:
    from crosscheck.checks.run import check
    from crosscheck.pages.check import write_html
    from crosscheck.report import Finding, Report
    from crosscheck.studies.run import Study, study

__all__ = ["Finding", "Report", "Study", "check", "study", "write_html"]

_HOMES = {
    "Finding": "report",
    "Report": "report",
    "Study": "studies.run",
    "check": "checks.run",
    "study": "studies.run",
    "testing": "testing",
    "write_html": "pages.check",
}

__getattr__ = loader(__name__, _HOMES)
