"""The sweep that finds the intermediate boxes, and the screens that spare it rows."""

from fastdual.boxes.plan import only_relus

__all__ = ["only_relus"]
