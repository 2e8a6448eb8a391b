"""Compares the fast dual with the exact LP.

Names are loaded on first use, so that the command line starts without torch or a solver.
"""

from typing import TYPE_CHECKING

from crosscheck.common.lazy import loader

if TYPE_CHECKING:
    from crosscheck.alpha_study import Study, study
    from crosscheck.audits.result import Audit
    from crosscheck.audits.run import audit
    from crosscheck.checks.run import check
    from crosscheck.common.report import Finding, Report
    from crosscheck.pages.audit import write_audit
    from crosscheck.pages.check import write_html

__all__ = [
    "Audit",
    "Finding",
    "Report",
    "Study",
    "audit",
    "check",
    "study",
    "write_audit",
    "write_html",
]

_HOMES = {
    "Audit": "audits.result",
    "audit": "audits.run",
    "Finding": "common.report",
    "Report": "common.report",
    "Study": "alpha_study",
    "check": "checks.run",
    "study": "alpha_study",
    "testing": "testing",
    "write_audit": "pages.audit",
    "write_html": "pages.check",
}

__getattr__ = loader(__name__, _HOMES)
