"""Bounds on a network's outputs by one backward pass through the dual of its relaxed LP."""

from fastdual import models
from fastdual.bounds import bound, dual_pass, interval_bound, linear_bound
from fastdual.branch.minimum import Minimum, minimise
from fastdual.dual.backward import DualPass
from fastdual.dual.policies import POLICIES
from fastdual.dual.problem import margins
from fastdual.dual.results import Bounds, Convergence, LinearBounds
from fastdual.dual.rules import Rule
from fastdual.graph.dag import Graph
from fastdual.graph.errors import CrossedBoundsError, UnsupportedError
from fastdual.graph.interval import Interval
from fastdual.importers.onnx_file import load_onnx
from fastdual.importers.torch.tracing import trace
from fastdual.layers import register
from fastdual.optimize.settings import Optimizer
from fastdual.regions.constrained import Constrained
from fastdual.regions.shapes import Ball, Box
from fastdual.regions.text import substitution_box, substitutions, token_ball
from fastdual.training.loss import RobustLoss, robust_loss
from fastdual.training.start import init_for_bounds, ramp

__all__ = [
    "POLICIES",
    "Ball",
    "Bounds",
    "Box",
    "Constrained",
    "Convergence",
    "CrossedBoundsError",
    "DualPass",
    "Graph",
    "Interval",
    "LinearBounds",
    "Minimum",
    "Optimizer",
    "RobustLoss",
    "Rule",
    "UnsupportedError",
    "bound",
    "dual_pass",
    "init_for_bounds",
    "interval_bound",
    "linear_bound",
    "load_onnx",
    "margins",
    "minimise",
    "models",
    "ramp",
    "register",
    "robust_loss",
    "substitution_box",
    "substitutions",
    "token_ball",
    "trace",
]
