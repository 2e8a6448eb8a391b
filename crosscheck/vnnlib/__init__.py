"""Reads VNN-LIB 1.0 and 2.0 queries, in exact arithmetic and with no torch."""

from crosscheck.vnnlib.query import Condition, Query, Region
from crosscheck.vnnlib.reader import parse_query, read_query

__all__ = ["Condition", "Query", "Region", "parse_query", "read_query"]
