"""The optimiser: it raises J over a batch of domains, for their boxes and for their objectives."""

from fastdual.optimize.inputs import UnitRegion, scale_of
from fastdual.optimize.settings import AFFORDABLE_WORK, Optimizer, as_optimizer

__all__ = ["AFFORDABLE_WORK", "Optimizer", "UnitRegion", "as_optimizer", "scale_of"]
