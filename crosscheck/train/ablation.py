"""Shows whether a Transformer of `fastdual.models` needs its mixing."""

import copy
from typing import Any, TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def with_averaged_mixing(model: Model) -> Model | None:
    """A copy whose mixing gets the mean token in place of each token. None if it has no mixing.

    Attention is then uniform, and a DFT keeps only its frequency 0 along the tokens.
    """
    model = copy.deepcopy(model)
    mixers = [module for name, module in model.named_modules() if name.endswith(".mix")]
    for mixer in mixers:
        mixer.register_forward_pre_hook(_averaged)
    return model if mixers else None


def _averaged(mixer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    x, *others = inputs
    return x.mean(1, keepdim=True).expand_as(x), *others
