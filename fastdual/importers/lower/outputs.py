"""Chooses among a model's outputs, and joins them into the one that a graph has."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from fastdual.graph.dag import Output
from fastdual.graph.errors import UnsupportedError
from fastdual.graph.tensors import Shape
from fastdual.importers.lower import lowering
from fastdual.importers.lower.builder import Builder, Value, per_example
from fastdual.importers.lower.lowering import Operand

Choice = str | int | Sequence[str | int] | None
Place = tuple[str, ...]  # the keys that lead to an output, in what the model returns
ABSENT = "a NoneType"


def as_tuple(choice: Choice) -> tuple[str | int, ...] | None:
    if choice is None:
        return None
    entries = tuple(choice) if isinstance(choice, tuple | list) else (choice,)
    if not entries or not all(type(entry) in (str, int) for entry in entries):
        raise ValueError(f"outputs is {choice!r}; give a name or a position, or a list of them")
    return entries


def name_of(place: Place) -> str:
    return ".".join(place) or "output"


def choose(
    obstacles: Mapping[Place, str | None], choice: Choice
) -> tuple[list[Place], tuple[str, ...]]:
    """The outputs to keep, in order, and a note on each that was left out unasked.

    `obstacles` has every output. For one that cannot be bounded, it says what that is instead.
    """
    present = {place: what for place, what in obstacles.items() if what != ABSENT}
    usable = [place for place, what in present.items() if what is None]
    remedy = f"choose among {_listed(usable)}, with outputs=... or --output"
    if not usable:
        found = next(iter(present.values()), ABSENT)
        raise UnsupportedError(
            f"the model returns {found}, and no floating-point tensor; make it return its scores"
        )
    if (entries := as_tuple(choice)) is not None:
        chosen = [place for entry in entries for place in _matches(obstacles, entry, remedy)]
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"outputs is {choice!r}, which has an output twice; give each once")
    else:
        # Beside several others, a gap would leave it unclear where each lies in the result.
        chosen = usable if len(usable) == 1 else list(present)
    for place in chosen:
        if obstacles[place]:
            raise UnsupportedError(
                f"output '{name_of(place)}' is {obstacles[place]}, which has no bounds; {remedy}"
            )
    if len({name_of(place) for place in chosen}) < len(chosen):
        raise ValueError(f"two of the outputs {_listed(chosen)} share a name; rename one")
    left_out = [] if entries else [place for place in present if place not in chosen]
    return chosen, tuple(
        f"output '{name_of(place)}' is {present[place]}, so only {_listed(chosen)} is bounded"
        for place in left_out
    )


def _matches(obstacles: Mapping[Place, str | None], entry: str | int, remedy: str) -> list[Place]:
    """A name or a position stands for all that is nested under it."""
    found = [
        place
        for place in obstacles
        if any(name_of(place[:depth]) == entry for depth in range(bool(place), len(place) + 1))
    ]
    outermost = list(dict.fromkeys(place[:1] for place in obstacles))
    is_position = not found and str(entry).removeprefix("-").isdecimal()
    if is_position and -len(outermost) <= int(entry) < len(outermost):
        found = [place for place in obstacles if place[:1] == outermost[int(entry)]]
    if not found:
        raise ValueError(f"the model has no output {entry!r}; {remedy}")
    return [place for place in found if obstacles[place] != ABSENT] or found


def _listed(places: Sequence[Place]) -> str:
    return ", ".join(f"'{name_of(place)}'" for place in places)


def joined(builder: Builder, results: Mapping[str, Operand]) -> tuple[Value, dict[str, Output]]:
    """A lone output keeps its shape. Several are flattened and follow each other."""
    values = [lowering.as_value(builder, result) for result in results.values()]
    shapes = [per_example(value.shape) for value in values]
    ends = [0, *accumulate(map(math.prod, shapes))]
    outputs = {name: Output(shapes[i], slice(*ends[i : i + 2])) for i, name in enumerate(results)}
    if len(values) == 1:
        return values[0], outputs
    return lowering.concat([lowering.reshape(value, (1, -1)) for value in values], 1), outputs


def joined_answers(answers: Sequence[Tensor], outputs: Mapping[str, Output], rows: int) -> Tensor:
    """What `joined` makes of each example, from the model's own answers for a batch of `rows`."""
    pairs = zip(answers, outputs.values(), strict=True)
    if len(answers) == 1:
        return answers[0]
    return torch.cat([_by_example(answer, output.shape, rows) for answer, output in pairs], 1)


def _by_example(answer: Tensor, shape: Shape, rows: int) -> Tensor:
    """(rows, entries). The batch is on the axis that has grown: the second, in an LSTM's state."""
    answer = answer.reshape(per_example(tuple(answer.shape)))
    if answer.shape == shape:
        return answer.flatten().expand(rows, -1)
    if answer.dim() == len(shape):
        grown = next(axis for axis, length in enumerate(shape) if answer.shape[axis] != length)
        answer = answer.movedim(grown, 0)
    return answer.reshape(rows, -1)
