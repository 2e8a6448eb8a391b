"""Unrolls Scan, and a Loop whose number of turns does not depend on the input."""

from collections.abc import Callable, Sequence
from itertools import count
from operator import itemgetter

import numpy as np
import torch

from fastdual.graph.constants import Constant
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Operand, Value, lowering
from fastdual.importers.onnx.call import Call
from fastdual.importers.onnx.folding import FileConstant, as_run, stored

Body = Callable[[Sequence[Operand]], list[Operand]]  # one turn, from its inputs to its outputs
MOST_TURNS = 10_000
_LAYOUT = ("scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions")


def scan(call: Call, body: Body) -> list[Operand]:
    if call.opset < 9 or any(any(call.attributes.get(name, ())) for name in _LAYOUT):
        raise UnsupportedError("a Scan before opset 9, or not forward along the first axis")
    operands, carried = [*call.operands.values()], -call.attributes["num_scan_inputs"]
    state, sequences, turns = operands[:carried], operands[carried:], []
    for step in range(sequences[0].shape[0]):
        results = body([*state, *(_entry(sequence, step) for sequence in sequences)])
        state = results[: len(state)]
        turns.append(results[len(state) :])
    return [*state, *map(_stacked, zip(*turns, strict=True))]


def loop(call: Call, body: Body) -> list[Operand]:
    limit = call.integers("M", 0)
    going = call.operands.get(1) or stored(np.array(True))
    state, turns = [x for position, x in call.operands.items() if position > 1], []
    for step in range(*limit) if limit else count():
        if isinstance(going, Value) or step == MOST_TURNS:
            raise UnsupportedError(
                f"a Loop whose end depends on the input, or is past {MOST_TURNS}"
            )
        if not going.example.item():
            break
        condition, *results = body([stored(np.array(step)), going, *state])
        going = condition if 1 in call.operands else going
        state = results[: len(state)]
        turns.append(results[len(state) :])
    return [*state, *map(_stacked, zip(*turns, strict=True))]


def _entry(sequence: Operand, step: int) -> Operand:
    if isinstance(sequence, Value):
        return lowering.rearrange(sequence, itemgetter(step))
    return FileConstant(sequence.example[step], array=np.asarray(as_run(sequence)[step]))


def _stacked(parts: Sequence[Operand]) -> Operand:
    constants = [part for part in parts if isinstance(part, Constant)]
    if len(constants) < len(parts):
        return lowering.stack(parts, 0)
    values = torch.stack([constant.example for constant in constants])
    return FileConstant(values, array=np.stack([*map(as_run, constants)]))


LOOPS = {"Loop": loop, "Scan": scan}
