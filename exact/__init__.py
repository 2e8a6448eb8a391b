"""The reference: the relaxed LP of a network, its dual and its KKT system, in float64.

Names that need a solver are loaded on first use, so importing the package loads none.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from exact.boxes import interval_boxes, lp_boxes
from exact.claims import Violation, audit_planes
from exact.errors import PlaneError, SolverError, TooLarge, check_size
from exact.multipliers import Multipliers, backward_multipliers, dual_objective, dual_terms
from exact.network import Affine, Input, Layer, Network, Relu
from exact.nonlinear import Function, Product
from exact.recovery import Parameters, recover
from exact.regions import Ball, Box, Region
from exact.relaxation import Relaxation
from exact.residuals import Residual, Residuals, kkt_residuals
from exact.solution import Solution

if TYPE_CHECKING:
    from exact.audit import BoxAudit, audit_boxes, audit_claims
    from exact.dual import solve_dual, solve_kkt
    from exact.lp import FullLP, solve_lp
    from exact.milp import MILP, Optimum
    from exact.reduced import ReducedLP

__all__ = [
    "MILP",
    "Affine",
    "Ball",
    "Box",
    "BoxAudit",
    "FullLP",
    "Function",
    "Input",
    "Layer",
    "Multipliers",
    "Network",
    "Optimum",
    "Parameters",
    "PlaneError",
    "Product",
    "ReducedLP",
    "Region",
    "Relaxation",
    "Relu",
    "Residual",
    "Residuals",
    "Solution",
    "SolverError",
    "TooLarge",
    "Violation",
    "audit_boxes",
    "audit_claims",
    "audit_planes",
    "backward_multipliers",
    "check_size",
    "dual_objective",
    "dual_terms",
    "interval_boxes",
    "kkt_residuals",
    "lp_boxes",
    "recover",
    "solve_dual",
    "solve_kkt",
    "solve_lp",
]

_LAZY = {
    "BoxAudit": "audit",
    "audit_boxes": "audit",
    "audit_claims": "audit",
    "solve_dual": "dual",
    "solve_kkt": "dual",
    "FullLP": "lp",
    "solve_lp": "lp",
    "MILP": "milp",
    "Optimum": "milp",
    "ReducedLP": "reduced",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'exact' has no attribute {name!r}")
    return getattr(import_module(f"exact.{_LAZY[name]}"), name)
