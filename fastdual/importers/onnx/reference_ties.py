"""Ops that round or compare inside. Near a tie, runtimes differ, and so these refuse it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from onnx.reference.ops import (
    op_mel_weight_matrix,
    op_non_max_suppression,
    op_qlinear_conv,
    op_qlinear_matmul,
)

_NUDGE = 2**-21  # a few roundings of float32


def _away_from_ties(
    run: Callable[..., Any], operands: Sequence[Any], place: int, attributes: dict[str, Any]
) -> tuple[ndarray]:
    """The result, if it stays the same when the operand at `place` moves a little."""
    (result,) = run(*operands, **attributes)
    if place < len(operands) and operands[place] is not None:
        for factor in (1 - _NUDGE, 1 + _NUDGE):
            moved = np.asarray(operands[place].astype(np.float32) * np.float32(factor))
            (other,) = run(*operands[:place], moved, *operands[place + 1 :], **attributes)
            if not np.array_equal(result, other):
                raise NotImplementedError(
                    "a value within rounding of a tie, on which runtimes differ"
                )
    return (result,)


class QLinearMatMul(op_qlinear_matmul.QLinearMatMul):
    def _run(self, *operands: Any, **attributes: Any) -> tuple[ndarray]:
        return _away_from_ties(super()._run, operands, 6, attributes)  # the result's scale


class QLinearConv(op_qlinear_conv.QLinearConv):
    def _run(self, *operands: Any, **attributes: Any) -> tuple[ndarray]:
        return _away_from_ties(super()._run, operands, 6, attributes)


class NonMaxSuppression(op_non_max_suppression.NonMaxSuppression):
    def _run(self, *operands: Any, **attributes: Any) -> tuple[ndarray]:
        return _away_from_ties(super()._run, operands, 3, attributes)  # the largest overlap


class MelWeightMatrix(op_mel_weight_matrix.MelWeightMatrix):
    def _run(self, *operands: Any, **attributes: Any) -> tuple[ndarray]:
        _away_from_ties(super()._run, operands, 3, attributes)  # the lowest frequency
        return _away_from_ties(super()._run, operands, 4, attributes)  # the highest


TIED_OPS = [MelWeightMatrix, NonMaxSuppression, QLinearConv, QLinearMatMul]
