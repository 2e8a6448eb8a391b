"""The operations that both importers translate into, each written in the graph's few ops."""

from fastdual.importers.lower.builder import Builder, Value, per_example
from fastdual.importers.lower.lowering import Operand, elementwise

__all__ = ["Builder", "Operand", "Value", "elementwise", "per_example"]
