"""The dual network: a checked problem, the choice of α, and the walk that gives J."""

from fastdual.dual.backward import boxes_of
from fastdual.dual.budget import Budget, slices
from fastdual.dual.policies import POLICIES, Alpha, Policy, is_rule, takes_a_rule
from fastdual.dual.problem import Boxes, Overrides, Problem
from fastdual.dual.rounding import Outward
from fastdual.dual.rules import Site

__all__ = [
    "POLICIES",
    "Alpha",
    "Boxes",
    "Budget",
    "Outward",
    "Overrides",
    "Policy",
    "Problem",
    "Site",
    "boxes_of",
    "is_rule",
    "slices",
    "takes_a_rule",
]
