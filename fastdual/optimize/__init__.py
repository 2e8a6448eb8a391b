"""The optimiser: it reaches the LP by a primal-dual method on the unstable neurons alone."""

from fastdual.optimize.inputs import UnitRegion, scale_of
from fastdual.optimize.settings import Optimizer, as_optimizer

__all__ = ["Optimizer", "UnitRegion", "as_optimizer", "scale_of"]
