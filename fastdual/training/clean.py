"""The logits of a module's own run, which has the dropout that its graph lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SQUASHING = ("softmax", "special_softmax", "sigmoid", "sigmoid_", "special_expit")


class _Squashings(TorchFunctionMode):
    """Records what goes into each softmax and sigmoid, and what comes out."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") not in _SQUASHING:
            return func(*args, **kwargs)
        scores = (args[0] if args else kwargs["input"]).clone()
        self.calls.append((scores, func(*args, **kwargs)))
        return self.calls[-1][1]


def logits_of_run(run: Callable[[], Tensor]) -> Tensor:
    """What `run` gives, before a final softmax or sigmoid. A log-softmax changes no loss."""
    with _Squashings() as seen:
        outputs = run()
    for scores, result in reversed(seen.calls):
        if torch.equal(result.flatten(), outputs.flatten()):
            outputs = scores.reshape(outputs.shape)
    return outputs
