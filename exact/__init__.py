"""The reference: the relaxed LP of a network, its dual and its KKT system, in float64.

Names that need a solver are loaded on first use, so importing the package loads none.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from exact.boxes import interval_boxes, lp_boxes
from exact.claims import audit_planes
from exact.errors import SolverError, TooLarge
from exact.multipliers import Multipliers, backward_multipliers, dual_objective
from exact.network import Affine, Input, Network, Relu
from exact.nonlinear import Function, Product
from exact.proved import proved_bound
from exact.recovery import recover
from exact.regions import Ball, Box
from exact.relaxation import Relaxation
from exact.residuals import kkt_residuals
from exact.solution import Solution

if TYPE_CHECKING:
    from exact.audit import audit_boxes
    from exact.dual import solve_dual, solve_kkt
    from exact.lp import solve_lp
    from exact.milp import MILP
    from exact.reduced import ReducedLP

__all__ = [
    "MILP",
    "Affine",
    "Ball",
    "Box",
    "Function",
    "Input",
    "Multipliers",
    "Network",
    "Product",
    "ReducedLP",
    "Relaxation",
    "Relu",
    "Solution",
    "SolverError",
    "TooLarge",
    "audit_boxes",
    "audit_planes",
    "backward_multipliers",
    "dual_objective",
    "interval_boxes",
    "kkt_residuals",
    "lp_boxes",
    "proved_bound",
    "recover",
    "solve_dual",
    "solve_kkt",
    "solve_lp",
]

_LAZY = {
    "audit_boxes": "audit",
    "solve_dual": "dual",
    "solve_kkt": "dual",
    "solve_lp": "lp",
    "MILP": "milp",
    "ReducedLP": "reduced",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'exact' has no attribute {name!r}")
    return getattr(import_module(f"exact.{_LAZY[name]}"), name)
