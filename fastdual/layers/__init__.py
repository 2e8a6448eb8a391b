"""Dual layers: the kinds that an author builds on, and the table of ops."""

from fastdual.graph.node import Layer
from fastdual.layers.base import Affine
from fastdual.layers.elementwise import Elementwise, Lines
from fastdual.layers.nonlinear import Fused
from fastdual.layers.planar import Curve, Vector
from fastdual.layers.registry import LAYERS, register, unregister
from fastdual.layers.sampled import PiecewiseLinear, Smooth

__all__ = [
    "LAYERS",
    "Affine",
    "Curve",
    "Elementwise",
    "Fused",
    "Layer",
    "Lines",
    "PiecewiseLinear",
    "Smooth",
    "Vector",
    "register",
    "unregister",
]
