"""Recurrences. onnx.reference passes over their lengths, their clip and most activations."""

from collections.abc import Callable, Iterator
from functools import partial
from inspect import signature
from itertools import islice
from typing import Any

import numpy as np
from numpy import ndarray
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_loop

Function = Callable[[ndarray], ndarray]
_ACTIVATIONS: dict[str, Callable[..., ndarray]] = {
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "elu": lambda x, alpha: np.where(x >= 0, x, alpha * np.expm1(x)),
    "hardsigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "leakyrelu": lambda x, alpha: np.where(x >= 0, x, alpha * x),
    "relu": lambda x: np.maximum(x, 0),
    "scaledtanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "softsign": lambda x: x / (1 + abs(x)),
    "tanh": lambda x: np.tanh(x),
    "thresholdedrelu": lambda x, alpha: x * (x > alpha),
}
# The default activations of one direction.
_USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


def recurrence(
    op: OpRun, x: ndarray, w: ndarray, r: ndarray, *rest: Any, **attributes: Any
) -> tuple[ndarray, ...]:
    bias, lengths, *initial, peepholes = (*rest, *[None] * 5)[:5]
    if batch_first := attributes.get("layout"):
        x = x.swapaxes(0, 1)
        initial = [None if z is None else z.swapaxes(0, 1) for z in initial]
    zeros = np.zeros((len(w), x.shape[1], r.shape[2]), x.dtype)
    initial = initial if op.op_type == "LSTM" else initial[:1]  # It alone has a cell state.
    states = np.stack([zeros if z is None else z for z in initial])
    bias = np.zeros((len(w), 2 * w.shape[1]), x.dtype) if bias is None else bias
    lengths = np.full(x.shape[1], len(x)) if lengths is None else lengths
    if not lengths.all():
        raise NotImplementedError("an empty sequence, on which runtimes differ")
    y = np.zeros((len(x), *zeros.shape), x.dtype)
    count = len(_USUAL[op.op_type])
    activations = _activations(attributes["activations"] or _USUAL[op.op_type] * 2, attributes)
    for side in range(len(w)):
        functions = [*islice(activations, count)]
        # onnxruntime clips what goes into the gates and the new value, but not an LSTM's cell.
        functions[:2] = (partial(_clipped, f, attributes.get("clip")) for f in functions[:2])
        outer, inner = np.split(bias[side], 2)
        peephole = np.zeros(3 * r.shape[2], x.dtype) if peepholes is None else peepholes[side]
        backwards = side == 1 or attributes["direction"] == "reverse"
        for t in range(len(x))[:: -1 if backwards else 1]:
            fed, running = x[t] @ w[side].T + outer, t < lengths
            new = np.stack(_step(op, fed, states[:, side], r[side], inner, peephole, functions))
            states[:, side, running], y[t, side, running] = new[:, running], new[0, running]
    if batch_first:
        y, states = np.moveaxis(y, 2, 0), states.swapaxes(1, 2)
    return (y, *states)[: len(op.onnx_node.output)]


def _activations(names: list[str], attributes: dict[str, Any]) -> Iterator[Function]:
    numbers = {key: list(attributes[f"activation_{key}"] or ()) for key in ("alpha", "beta")}
    for name in names:
        function = _ACTIVATIONS.get(name.lower())
        wanted = [*signature(function).parameters][1:] if function else []
        if function is None or not all(numbers[key] for key in wanted):
            raise NotImplementedError(f"the activation {name}, with the numbers given")
        yield partial(function, **{key: numbers[key].pop(0) for key in wanted})


def _clipped(function: Function, limit: float | None, x: ndarray) -> ndarray:
    return function(x if limit is None else x.clip(-limit, limit))


def _step(
    op: Any, fed: ndarray, state: ndarray, r: ndarray, bias: ndarray, p: ndarray, f: list[Function]
) -> list[ndarray]:
    """The next state, from the last one and what the input has `fed`. p holds the peepholes."""
    h, width = state[0], r.shape[1]
    fed_back = h @ r.T + bias
    if op.op_type == "RNN":
        return [f[0](fed + fed_back)]
    if op.op_type == "GRU":
        keep, reset, _ = np.split(f[0](fed + fed_back), 3, 1)
        if op.linear_before_reset:
            recalled = reset * fed_back[:, -width:]
        else:
            recalled = (reset * h) @ r[-width:].T + bias[-width:]
        return [(1 - keep) * f[1](fed[:, -width:] + recalled) + keep * h]
    cell, peephole = state[1], np.split(p, 3)
    take, give, keep, new = np.split(fed + fed_back, 4, 1)
    take = f[0](take + peephole[0] * cell)
    keep = 1 - take if op.input_forget else f[0](keep + peephole[2] * cell)
    cell = keep * cell + take * f[1](new)
    return [f[0](give + peephole[1] * cell) * f[2](cell), cell]


class Loop(op_loop.Loop):
    """onnx.reference takes no turn without a condition, and joins results where it should stack."""

    def _run(self, most: Any, going: Any = None, *state: ndarray, **rest: Any) -> Any:  # type: ignore[override]
        body, turns = rest["body"], list[Any]()
        outer = {name: x for name, x in rest["context"].items() if name not in body.rt_inits_}
        condition = np.array(True) if going is None else going
        while (going is None or condition) and (most is None or len(turns) < most):
            own = zip(body.input_names, (np.array(len(turns)), condition, *state), strict=True)
            condition, *results = body.run(None, outer | dict(own))
            state = tuple(results[: self.N])
            turns.append(results[self.N :])
        return *state, *map(np.stack, zip(*turns, strict=True))
