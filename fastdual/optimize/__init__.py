"""The optimiser: it raises J over a batch of domains, for their boxes and for their objectives."""

from fastdual.optimize.settings import AFFORDABLE_WORK, Optimizer, as_optimizer

__all__ = ["AFFORDABLE_WORK", "Optimizer", "as_optimizer"]
