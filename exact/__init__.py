"""The reference: the relaxed LP of a network, its dual and its KKT system, in float64.

Names that need a solver are loaded on first use, so importing the package loads none.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from exact.audit.planes import audit_planes
from exact.lp.boxes import interval_boxes, lp_boxes
from exact.lp.multipliers import Multipliers, backward_multipliers, dual_objective
from exact.lp.proved import proved_bound
from exact.lp.recovery import recover
from exact.lp.residuals import kkt_residuals
from exact.lp.solution import Solution
from exact.problem.errors import SolverError, TooLarge
from exact.problem.network import Affine, Input, Network, Relu
from exact.problem.nonlinear import Function, Product
from exact.problem.regions import Ball, Box, Constrained, Substitutions
from exact.problem.relaxation import Relaxation

if TYPE_CHECKING:
    from exact.audit.boxes import audit_boxes
    from exact.lp.dual import solve_dual, solve_kkt
    from exact.lp.full import solve_lp
    from exact.lp.reduced import ReducedLP
    from exact.milp.search import MILP

__all__ = [
    "MILP",
    "Affine",
    "Ball",
    "Box",
    "Constrained",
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
    "Substitutions",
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
    "audit_boxes": "audit.boxes",
    "solve_dual": "lp.dual",
    "solve_kkt": "lp.dual",
    "solve_lp": "lp.full",
    "MILP": "milp.search",
    "ReducedLP": "lp.reduced",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'exact' has no attribute {name!r}")
    return getattr(import_module(f"exact.{_LAZY[name]}"), name)
