"""From the arguments of `assert_dual_layer` to the subjects that it tests."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from crosscheck.testing.cases import CASES, GRID
from crosscheck.testing.subject import LayerCase, Subject
from fastdual.graph import Shape
from fastdual.layers import BUILT_IN, LAYERS, REGISTERED, Affine, Layer, Nonlinear

# The checks build an affine layer's matrix, and an LP around the layer.
MOST_ENTRIES = 1024


def layer_class(layer: type[Layer] | str) -> type[Layer]:
    if isinstance(layer, str):
        if layer not in LAYERS:
            raise ValueError(f"there is no op '{layer}'; the ops are {', '.join(LAYERS)}")
        return LAYERS[layer]
    if not (isinstance(layer, type) and issubclass(layer, Affine | Nonlinear)):
        raise ValueError(
            f"{layer!r} is not a dual layer; give an op's name, or a subclass of one of "
            "fastdual.layers' kinds, such as Affine, Curve or Smooth"
        )
    if layer.__abstractmethods__:
        raise ValueError(f"{layer.__name__} lacks {', '.join(sorted(layer.__abstractmethods__))}")
    return layer


def subjects_of(
    layer: type[Layer],
    shapes: Sequence[int] | Sequence[Sequence[int]] | None,
    output_shape: Sequence[int] | None,
    weights: Mapping[str, Tensor | float] | None,
    options: Mapping[str, Any] | None,
    domain: tuple[float, float] | None,
    kinks: Sequence[float],
    reference: Callable[..., Tensor] | None,
) -> list[Subject]:
    """The cases of the nearest built-in ancestor, or a plain one, changed as the caller says."""
    ops = {BUILT_IN[op]: op for op in CASES}
    inherited = [CASES[ops[parent]] for parent in layer.__mro__ if parent in ops]
    cases = inherited[0] if inherited else (LayerCase((GRID,)),)
    changes: dict[str, Any] = {"kinks": tuple(map(float, kinks))}
    if reference is None and weights is None and options is None:
        reference = _registered_module(layer)
    if isinstance(reference, nn.Module):
        if weights is None:
            weights = dict([*reference.named_parameters(), *reference.named_buffers()]) or None
        if options is None:
            options = _plain_attributes(reference) or None
        reference = copy.deepcopy(reference).cpu().double().eval()
    if shapes is not None:
        changes |= {"shapes": _shapes(shapes), "output_shape": None}
    if output_shape is not None:
        changes["output_shape"] = _shapes(output_shape)[0]
    if weights is not None:
        changes["weights"] = {key: _weight(weight) for key, weight in weights.items()}
    if options is not None:
        changes["options"] = dict(options)
    if domain is not None:
        if len(domain) != 2 or not domain[0] < domain[1]:
            raise ValueError(f"domain is {domain}; give (low, high) with low < high")
        changes["domain"] = (float(domain[0]), float(domain[1]))
        changes["guards_domain"] = False
    if reference is not None or weights is not None or options is not None:
        # The table's references fit only the table's own weights and options.
        cases, changes["reference"] = cases[:1], reference
    return [_workable(Subject(layer, replace(case, **changes))) for case in cases]


def _registered_module(layer: type[Layer]) -> nn.Module | None:
    """The module that the layer stands for, if one can be made without arguments."""
    for op, entry in REGISTERED.items():
        if LAYERS[op] is layer and entry.module is not None:
            with suppress(TypeError), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                return entry.module()
    return None


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name[0] != "_" and name != "training" and isinstance(value, str | int | float | tuple)
    }


def _shapes(given: Any) -> tuple[Shape, ...]:
    several = isinstance(given, Sequence) and any(isinstance(s, Sequence) for s in given)
    shapes = given if several else [given]
    for shape in shapes:
        if not (
            isinstance(shape, Sequence) and shape and all(type(n) is int and n > 0 for n in shape)
        ):
            raise ValueError(f"{shape!r} is not a shape; give positive lengths, such as (3, 2)")
    return tuple(map(tuple, shapes))


def _weight(given: Tensor | float) -> Tensor:
    if not isinstance(given, Tensor):
        return torch.tensor(given, dtype=torch.float64)
    return given.detach().to("cpu", torch.float64 if given.is_floating_point() else given.dtype)


def _workable(subject: Subject) -> Subject:
    """Raise ValueError unless `forward` runs, on shapes that are small enough."""
    _require_small(subject.case.shapes)
    try:
        shape = subject.shape
    except Exception as error:
        raise ValueError(
            f"{subject.name}.forward raised {error!r} on inputs of the shapes "
            f"{list(subject.case.shapes)}; give the shapes=, weights=, options= and "
            "output_shape= that it needs"
        ) from error
    if not shape:
        raise ValueError(f"{subject.name}.forward must keep an axis besides the batch's")
    _require_small([shape])
    return subject


def _require_small(shapes: Sequence[Shape]) -> None:
    if (entries := sum(map(math.prod, shapes))) > MOST_ENTRIES:
        raise ValueError(
            f"the shapes {list(shapes)} hold {entries} entries, and the limit is {MOST_ENTRIES}; "
            "small shapes show the same faults"
        )
