"""Sets of inputs, and their support functions."""

from fastdual.regions.shapes import Region, Regions, anchor, as_regions
from fastdual.regions.support import box_support
from fastdual.regions.text import Substitutions

__all__ = ["Region", "Regions", "Substitutions", "anchor", "as_regions", "box_support"]
