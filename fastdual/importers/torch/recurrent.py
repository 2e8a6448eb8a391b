"""torch's conventions for RNN, GRU and LSTM, and for their cells."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from fastdual.graph.constants import Constant
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Operand, Value, lowering
from fastdual.importers.lower.recurrent import Elman, Gru, Lstm, affine, unrolled
from fastdual.importers.torch.folding import leaves

CELLS: dict[str, Callable[..., Elman]] = {
    "gru": Gru,
    "lstm": Lstm,
    "rnn_relu": partial(Elman, activation=lowering.relu),
    "rnn_tanh": Elman,
}


def _fed(x: Operand, state: Any, weight: Constant, bias: Constant | None) -> Value:
    """Only the first state may depend on the input."""
    builder = lowering.builder_of(x, *leaves(state, Value))
    return lowering.as_value(builder, affine(x, weight, bias))


def _require_constant(weights: Any) -> None:
    if leaves(weights, Value):
        raise UnsupportedError("its weights depend on the input")


def _cell(kind: str, x: Operand, state: Any, *weights: Any) -> Any:
    _require_constant(weights)
    input_weight, weight, input_bias, bias = weights
    fed = _fed(x, state, input_weight, input_bias)
    new = CELLS[kind](weight, bias)(fed, leaves(state, Value | Constant))
    return new if kind == "lstm" else new[0]


def _network(kind: str, x: Operand, first: Any, weights: Any, *settings: Any) -> Sequence[Value]:
    if not isinstance(settings[0], bool):
        raise UnsupportedError("a packed sequence; pass the padded one")
    _require_constant(weights)
    has_biases, layers, dropout, training, bidirectional, batch_first = settings
    if dropout and training and layers > 1:
        raise UnsupportedError("it has dropout, which model.eval() turns off")
    x = lowering.transpose(x, 0, 1) if batch_first else x
    sides, last = 1 + bidirectional, []
    count = len(weights) // (layers * sides)
    for layer in range(layers):
        outputs = []
        for side in range(sides):
            index = layer * sides + side
            input_weight, weight, *rest = weights[index * count :][:count]
            input_bias, bias, *projection = rest if has_biases else (None, None, *rest)
            options = {"projection": projection[0]} if projection else {}
            parts = leaves(first, Value | Constant)
            state = [lowering.rearrange(z, itemgetter(index)) for z in parts]
            fed = _fed(x, state, input_weight, input_bias)
            y, end = unrolled(CELLS[kind](weight, bias, **options), fed, state, side == 1)
            outputs.append(y)
            last.append(end)
        x = lowering.concat(outputs, -1)
    assert isinstance(x, Value)
    states = (lowering.stack(parts, 0) for parts in zip(*last, strict=True))
    return lowering.transpose(x, 0, 1) if batch_first else x, *states


LOWERINGS: dict[str, Callable[..., Any]] = {
    **{kind: partial(_network, kind) for kind in CELLS},
    **{f"{kind}_cell": partial(_cell, kind) for kind in CELLS},
}
