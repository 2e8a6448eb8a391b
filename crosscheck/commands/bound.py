"""The work behind `dualcheck bound`."""

import json
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

import fastdual
from crosscheck.commands.request import Request, Task
from crosscheck.common.devices import batch_factor, graph_on, usable_device
from crosscheck.common.progress import in_shares, progress
from crosscheck.common.report import plain, rounded_down, rounded_up, table
from crosscheck.common.terminal import OVER_THE_REALS, note, show
from fastdual.dual import slices
from fastdual.optimize import AFFORDABLE_WORK

FORMAT, VERSION = "dualcheck-bound", 1
EXAMPLES_AT_ONCE = 16
OUTPUTS_SHOWN = 10


def run_bound(request: Request, method: str, as_json: bool) -> None:
    device = usable_device(request.device)
    task = request.load(labelled=False)
    graph, ball = graph_on(task.graph, device), replace(task.ball, x=task.ball.x.to(device))
    parts = []
    with progress("Bounding", len(task.indices), task.notes) as advance:
        for chunk in slices(len(task.indices), EXAMPLES_AT_ONCE * batch_factor(device)):
            with in_shares(advance, chunk.stop - chunk.start) as show_share:
                parts.append(_ranges(graph, ball[chunk], method, show_share))
    lower, upper = np.concatenate(parts, 1)
    if as_json:
        outputs = [{"name": name, "shape": own.shape} for name, own in graph.outputs.items()]
        document = {"format": FORMAT, "version": VERSION, "method": method, "outputs": outputs}
        document |= {"examples": task.indices, "lower": lower, "upper": upper}
        show(json.dumps(plain(document), allow_nan=False))
    else:
        heading = (
            f"{request.network.name}: the outputs of {len(task.indices)} example(s) by {method}, "
            f"eps {request.eps:g} {request.ball_words()}"
        )
        tabulate = _full_table if graph.output_size <= OUTPUTS_SHOWN else _short_table
        show(f"{heading}\n\n{tabulate(task, lower, upper)}")
    note(OVER_THE_REALS)


@torch.no_grad()
def _ranges(
    graph: fastdual.Graph,
    ball: fastdual.regions.Region,
    method: str,
    show_share: Callable[[float], None],
) -> NDArray:
    """(2, examples, outputs): the lower ends, and the upper ones."""
    if method == "interval":
        found = fastdual.interval_bound(graph, ball, outward=True)
    else:
        boxes = fastdual.Optimizer(max_work=AFFORDABLE_WORK) if method == "optimized" else None
        found = fastdual.bound(
            graph, ball, alpha=method, intermediate=boxes, outward=True, progress=show_share
        )
    assert found.upper is not None
    lower = found.lower.nan_to_num(-math.inf, math.inf, -math.inf)
    upper = found.upper.nan_to_num(math.inf, math.inf, -math.inf)
    return torch.stack([lower, upper]).reshape(2, len(lower), -1).cpu().numpy()


def _full_table(task: Task, lower: NDArray, upper: NDArray) -> str:
    names = _entry_names(task.graph)
    rows = [
        [str(example), name, rounded_down(low), rounded_up(high)]
        for example, lows, highs in zip(task.indices, lower.tolist(), upper.tolist(), strict=True)
        for name, low, high in zip(names, lows, highs, strict=True)
    ]
    return table(["example", "output", "lower", "upper"], rows)


def _short_table(task: Task, lower: NDArray, upper: NDArray) -> str:
    names, widths = _entry_names(task.graph), upper - lower
    rows = [
        [
            str(example),
            rounded_down(float(lower[row].min())),
            rounded_up(float(upper[row].max())),
            rounded_up(float(widths[row].mean())),
            rounded_up(float(widths[row].max())),
            names[widths[row].argmax()],
        ]
        for row, example in enumerate(task.indices)
    ]
    header = ["example", "least lower", "greatest upper", "mean width", "greatest width", "at"]
    return f"{table(header, rows)}\n\n--json gives the range of each of the {len(names)} outputs."


def _entry_names(graph: fastdual.Graph) -> list[str]:
    """Such as y[0, 2], for each entry of the flat output."""
    return [
        f"{name}{list(index)}" if math.prod(output.shape) > 1 else name
        for name, output in graph.outputs.items()
        for index in np.ndindex(*output.shape)
    ]
