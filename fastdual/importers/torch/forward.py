"""How a module's `forward` is called, and which of its results count."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from torch import Tensor, nn

from fastdual.importers.lower.outputs import Choice, Place, choose, name_of


@dataclass(frozen=True)
class Forward:
    keywords: tuple[str, ...] = ()  # one for each input, or none if they go by position
    outputs: Choice = None

    def call(self, module: nn.Module, inputs: Sequence[Tensor]) -> Any:
        if self.keywords:
            return module(**dict(zip(self.keywords, inputs, strict=True)))
        return module(*inputs)

    def chosen(self, result: Any) -> tuple[dict[str, Tensor], tuple[str, ...]]:
        """The tensors of `result` that count, by name, and notes on those left out."""
        found = dict(_leaves(result, ()))
        places, notes = choose({place: _obstacle(x) for place, x in found.items()}, self.outputs)
        return {name_of(place): found[place] for place in places}, notes


def only_output(result: Any) -> Tensor:
    """The scores among what a classifier's `forward` returned."""
    outputs, _ = Forward().chosen(result)
    require_one_output(outputs)
    return next(iter(outputs.values()))


def require_one_output(outputs: Mapping[str, object]) -> None:
    if len(outputs) > 1:
        raise ValueError(
            f"the model has the outputs {', '.join(map(repr, outputs))}, and only one can hold the "
            "classes' scores; return only that, or choose it with trace(model, x, outputs=...)"
        )


def _leaves(result: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    parts: Any
    if isinstance(result, Mapping):  # Hugging Face's ModelOutput is one
        parts = result.items()
    elif is_dataclass(result):
        parts = [(entry.name, getattr(result, entry.name)) for entry in fields(result)]
    elif isinstance(result, tuple | list):
        parts = zip(getattr(result, "_fields", range(len(result))), result, strict=True)
    else:
        yield place, result
        return
    for key, part in parts:
        yield from _leaves(part, (*place, str(key)))


def _obstacle(result: Any) -> str | None:
    if not isinstance(result, Tensor):
        return f"a {type(result).__name__}"
    # A complex result is refused later, with its own remedy.
    usable = result.is_floating_point() or result.is_complex()
    return None if usable else f"a tensor of {str(result.dtype).removeprefix('torch.')}"
