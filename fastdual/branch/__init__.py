"""Branch and bound in the dual: one loop over batches of domains."""

from fastdual.branch.tree import Ends, Leaves, Multipliers, Tree

__all__ = ["Ends", "Leaves", "Multipliers", "Tree"]
