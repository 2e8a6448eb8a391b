"""Audits a BoundedModule of auto_LiRPA in one call: its outputs, inner boxes and relaxations.

auto_LiRPA keeps its boxes on its nodes. Its lines exist only during a backward pass, so they are
copied as it computes them. Run this file for an example; auto_LiRPA has to be importable.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm, operators
from torch import Tensor, nn

import crosscheck
import fastdual

Lines = dict[str, Tensor]
# With its op, a node's lines can be tested even if our graph has fused that node into another.
OPS = {
    "BoundRelu": "relu",
    "BoundTanh": "tanh",
    "BoundSigmoid": "sigmoid",
    "BoundExp": "exp",
    "BoundReciprocal": "reciprocal",
    "BoundSqrt": "sqrt",
    "BoundSoftmax": "softmax",
}


def audit_bounded(
    model: nn.Module,
    bounded: BoundedModule,
    x: BoundedTensor,
    C: Tensor | None = None,
    method: str = "CROWN",
    **options: Any,
) -> crosscheck.Audit:
    """Audit `bounded.compute_bounds` against `model`. The options are those of `audit`."""
    centre, ptb = x.data.as_subclass(Tensor), x.ptb
    region: fastdual.Ball | fastdual.Box
    if ptb.x_L is None:
        region = fastdual.Ball(centre, ptb.eps, ptb.norm)
    else:
        region, centre = fastdual.Box(ptb.x_L, ptb.x_U), ptb.x_L / 2 + ptb.x_U / 2
    probe = centre + torch.randn(centre.shape, generator=torch.Generator().manual_seed(0)).to(
        centre
    )
    at_probe, at_centre = _values(bounded, probe), _values(bounded, centre)

    passes: dict[str, dict[Any, list[Lines]]] = {}
    with ExitStack() as patches:
        for node in bounded.nodes():
            _record_lines(node, passes.setdefault(node.name, {}), patches)
        lower, upper = bounded.compute_bounds(x=(x,), C=C, method=method)

    boxes, lines = {}, {}
    for node in (node for node in bounded.nodes() if node.name in at_centre):
        name = f"{type(node).__name__.removeprefix('Bound')} {node.name}"
        values = {"at_centre": at_centre[node.name], "at_probe": at_probe[node.name]}
        # Before the first weights, both ends hold an ℓ1 or ℓ2 ball's centre, and claim nothing.
        is_point = (
            node.lower is not None and node.upper is not None and node.lower.equal(node.upper)
        )
        is_centre = is_point and ptb.norm != torch.inf
        if node.perturbed and node.name != bounded.final_name and not is_centre:
            boxes[name] = {"lower": node.lower, "upper": node.upper, **values}
        if sets := [one for own in passes[node.name].values() for one in own]:
            lines[name] = {**_joined(sets), **values, "op": OPS.get(type(node).__name__)}
    return crosscheck.audit(model, region, C, lower, upper, boxes, lines, probe=probe, **options)


def _values(bounded: BoundedModule, x: Tensor) -> dict[str, Tensor]:
    bounded(x)
    values = {node.name: getattr(node, "forward_value", None) for node in bounded.nodes()}
    return {name: y.detach().clone() for name, y in values.items() if isinstance(y, Tensor)}


def _record_lines(node: Any, passes: dict[Any, list[Lines]], patches: ExitStack) -> None:
    """Keeps the lines of the last backward pass from each later node, for each of its two ends."""
    current: list[Lines] = []

    def after(owner: Any, method: str, read: Callable[..., Iterator[Lines]]) -> None:
        original = getattr(owner, method)

        def recording(*arguments: Any, **options: Any) -> Any:
            result = original(*arguments, **options)
            for lines in read(result, *arguments, **options):
                current.append({field: part.detach().clone() for field, part in lines.items()})
            return result

        patches.enter_context(patch.object(owner, method, recording))

    def end_of_pass(
        _: Any, lower_dual: Any, *__: Any, start_node: Any = None, **___: Any
    ) -> Iterator[Lines]:
        passes[start_node and start_node.name, lower_dual is None] = current.copy()
        current.clear()
        yield from ()

    if hasattr(node, "mul_helper"):
        after(node.mul_helper, "get_relaxation", _product_planes)
    elif isinstance(node, operators.BoundRelu):
        after(node, "_backward_relaxation", lambda result, *_: _relu_lines(node, *result[:10]))
    elif isinstance(node, operators.BoundSoftmax):
        after(node, "_softmax_lse_lower", lambda *found: _softmax_planes("lower", *found))
        after(node, "_softmax_lse_upper", lambda *found: _softmax_planes("upper", *found))
    elif isinstance(node, operators.BoundActivation):
        after(
            node, "bound_relax", lambda *_, **__: _lines(node, node.lw, node.lb, node.uw, node.ub)
        )
    after(node, "bound_backward", end_of_pass)


def _lines(node: Any, *parts: Tensor) -> Iterator[Lines]:
    fields = "lower_slope", "lower_offset", "upper_slope", "upper_offset"
    box = {"input_lower": node.inputs[0].lower, "input_upper": node.inputs[0].upper}
    yield _in_sets(box | dict(zip(fields, parts, strict=True)))


def _relu_lines(node: Any, *parts: Tensor | None) -> Iterator[Lines]:
    """An optimised line differs between the passes for a lower and for an upper bound."""
    upper_slope, upper_offset, lower_slope, lower_offset, *optimised = parts
    zero = torch.zeros_like(node.inputs[0].lower)
    for below, above, offset in (optimised[::2], optimised[1::2]):
        choices = (
            (below, lower_slope),
            (lower_offset, zero),
            (above, upper_slope),
            (offset, upper_offset),
        )
        own = [fixed if first is None else first for first, fixed in choices]
        if all(part is not None for part in own):
            yield from _lines(node, *own)


def _product_planes(planes: Any, *boxes: Any, **_: Any) -> Iterator[Lines]:
    ends = "input_lower", "input_upper", "input_lower2", "input_upper2"
    fields = [
        f"{side}_{part}" for side in ("lower", "upper") for part in ("slope", "slope2", "offset")
    ]
    yield _in_sets(dict(zip([*ends, *fields], [*boxes[:4], *planes], strict=True)))


def _softmax_planes(
    side: str, planes: Any, lower: Tensor, upper: Tensor, *_: Any
) -> Iterator[Lines]:
    """Its slopes come as a diagonal less an outer product."""
    (diagonal, u, v), offset = planes
    slope = diagonal.diag_embed() - u[..., :, None] * v[..., None, :]
    other, nothing = ("upper", torch.inf) if side == "lower" else ("lower", -torch.inf)
    lines = {
        "input_lower": lower,
        "input_upper": upper,
        f"{side}_slope": slope,
        f"{side}_offset": offset,
        f"{other}_slope": slope,
        f"{other}_offset": torch.full_like(offset, nothing),
    }
    yield {field: part[None] for field, part in lines.items()}


def _joined(sets: list[Lines]) -> Lines:
    """All the distinct sets of lines, along one first axis."""
    distinct: list[Lines] = []
    for lines in sets:
        if not any(all(part.equal(other[k]) for k, part in lines.items()) for other in distinct):
            distinct.append(lines)
    return {field: torch.cat([lines[field] for lines in distinct]) for field in sets[0]}


def _in_sets(lines: Lines) -> Lines:
    """With one axis in front of the box's, for however many sets there are."""
    parts = torch.broadcast_tensors(*lines.values())
    shape = parts[0].shape[-lines["input_lower"].dim() :]
    return {field: part.reshape(-1, *shape) for field, part in zip(lines, parts, strict=True)}


if __name__ == "__main__":
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3))
    points = torch.randn(2, 4)
    ball = BoundedTensor(points, PerturbationLpNorm(eps=0.3))
    print(audit_bounded(net, BoundedModule(net, points), ball, method="alpha-CROWN"))
