"""Branch and bound in the dual: one loop over batches of domains."""

from fastdual.branch.cases import Batch
from fastdual.branch.descent import Descent
from fastdual.branch.strategy import branch, dwarfs_its_inputs, has_few_inputs
from fastdual.branch.task import TOLERANCE, Candidates, Task
from fastdual.branch.tree import Ends, Leaves, Multipliers, Refinement, Tree

__all__ = [
    "TOLERANCE",
    "Batch",
    "Candidates",
    "Descent",
    "Ends",
    "Leaves",
    "Multipliers",
    "Refinement",
    "Task",
    "Tree",
    "branch",
    "dwarfs_its_inputs",
    "has_few_inputs",
]
