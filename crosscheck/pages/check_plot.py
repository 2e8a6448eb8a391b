"""The picture of a network with two outputs: reachable points, the LP, and the dual's bounds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withTickedStroke

import exact
from crosscheck.common.report import Array
from crosscheck.pages.figures import colour, legend, panels
from crosscheck.pages.output_sets import lp_polygon, sampled_outputs

AT_LP = "dual at the LP's α"
MARGIN = 0.12


def output_picture(relaxation: exact.Relaxation, C: Array, duals: Mapping[str, Array]) -> Figure:
    """C is (objectives, 2), and `duals` holds each objective's J by policy, as in a report."""
    polygon = lp_polygon(relaxation)
    figure, (axes,) = panels(1, 4.8)
    handles: dict[str, Any] = {}
    x, y = sampled_outputs(relaxation, polygon).T
    handles["reachable (sampled)"] = axes.scatter(x, y, 4, "0.25", lw=0, zorder=3, rasterized=True)
    label = "LP polytope" if polygon.complete else "LP set (from inside)"
    (handles[label],) = axes.fill(*polygon.vertices.T, facecolor="#dfe6ee", edgecolor="#5a6b7d")

    # Each line passes through the point nearest to the vertex that it ought to touch.
    lines = []
    for name, values in duals.items():
        for c, value in zip(C, values, strict=True):
            if np.isfinite(value) and c.any():
                vertex = polygon.vertices[np.argmin(polygon.vertices @ c)]
                lines.append((name, c, vertex + c * (value - c @ vertex) / (c @ c)))
    reach = _frame(axes, np.vstack([polygon.vertices, *(point for _, _, point in lines)]))
    for name, c, point in lines:
        style: dict[str, Any] = {"color": colour(list(duals).index(name)), "linewidth": 1.1}
        if name == "lp":
            name, style = AT_LP, {"color": "black", "linewidth": 0.9, "linestyle": "--"}
        # Ticks go on a line's left, which in this direction is the side that is ruled out.
        along = reach * np.array([-c[1], c[0]]) / np.hypot(*c)
        ticks = [] if name == AT_LP else [withTickedStroke(spacing=9, length=0.5, angle=60)]
        axes.plot(*np.transpose([point - along, point + along]), path_effects=ticks, **style)
        handles[name] = Line2D([], [], **style)
    axes.set(xlabel="output 0", ylabel="output 1")
    legend(figure, handles)
    return figure


def _frame(axes: Axes, points: Array) -> float:
    """Fit the view to the points, and return its diagonal."""
    low, high = points.min(0), points.max(0)
    # A polygon may be a segment or a point, and a view may not.
    least = max(0.05 * (high - low).max(), 1e-6 * np.abs(points).max()) or 1.0
    room = MARGIN * np.maximum(high - low, least)
    low, high = low - room, high + room
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    return float(np.hypot(*(high - low)))
