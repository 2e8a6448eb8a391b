"""How many of the backend test cases that ship with onnx are read right.

    python benchmarks/onnx_cases.py [--match REGEX]

In each case the first floating-point input is free, and the others are constants. A case is right
if the graph gives its expected outputs, and an outward bound on a small box encloses them.
"""

import argparse
import re
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

import fastdual
from fastdual.importers.onnx import load_with, to_whole_graph

RADIUS = 1e-4
ROUNDING = 1e-15  # of float64: the graph computes expm1(x) as exp(x) − 1
MOST_OBJECTIVES = 64
MOST_INPUTS = 20_000  # The few larger cases take minutes in the dual, so they get intervals.
FREE_TYPES = (np.float16, np.float32, np.float64)
FAULTS = ("misread", "traceback")


def cases() -> list[TestCase]:
    with warnings.catch_warnings(action="ignore"):  # Some cases overflow on purpose.
        return collect_testcases()


def outcome(case: TestCase, path: Path) -> tuple[str, str]:
    """What became of a case, and why. Its model is written to `path`."""
    inputs, outputs = ([*map(_array, tensors)] for tensors in case.data_sets[0])
    free = next((i for i, x in enumerate(inputs) if getattr(x, "dtype", 0) in FREE_TYPES), None)
    if free is None or not all(isinstance(x, np.ndarray) for x in inputs):
        return "without a floating-point input", ""
    if not (inputs[free].size and np.isfinite(inputs[free]).all()):
        return "at an input that is empty or not finite", ""
    onnx.save(_with_one_input(case.model, inputs, free), path)
    try:
        graph, right = _loaded(path)
    except ValueError as error:
        return "refused", str(error).removeprefix(f"{path}: ")
    except Exception:
        return "traceback", traceback.format_exc()
    names = [value.name for value in case.model.graph.output]
    try:
        expected = [outputs[names.index(name)] for name in graph.outputs]
        if not (fault := _fault(graph, inputs[free], expected, case)):
            return right, ""
    except Exception:
        return "traceback", traceback.format_exc()
    with suppress(Exception):  # onnxruntime lacks many ops, and its errors share no base.
        session = onnxruntime.InferenceSession(path)
        answers = session.run([*graph.outputs], {session.get_inputs()[0].name: inputs[free]})
        if not _fault(graph, inputs[free], answers, case):
            return "disputed", "onnxruntime gives the graph's value, and not the case's"
    return "misread", fault


def _loaded(path: Path) -> tuple[fastdual.Graph, str]:
    """Many cases have constants that differ along the first axis, which is then no batch axis."""
    try:
        return fastdual.load_onnx(path), "right"
    except fastdual.UnsupportedError as error:
        if "fixed batch size" not in str(error):
            raise
    return load_with(path, to_whole_graph), "right as one example, as `verify` reads it"


def _array(tensor: object) -> object:
    if isinstance(tensor, onnx.TensorProto):
        return numpy_helper.to_array(tensor)
    return np.asarray(tensor) if isinstance(tensor, np.generic) else tensor


def _with_one_input(model: onnx.ModelProto, inputs: list, free: int) -> onnx.ModelProto:
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    del copy.graph.input[:]
    copy.graph.input.append(model.graph.input[free])
    for position, (value, array) in enumerate(zip(model.graph.input, inputs, strict=True)):
        if position != free:
            copy.graph.initializer.append(numpy_helper.from_array(array, value.name))
    return copy


def _fault(graph: fastdual.Graph, x: np.ndarray, outputs: list, case: TestCase) -> str:
    point = torch.tensor(x, dtype=torch.float64).reshape(-1, *graph.input_shapes[0])
    rows = [torch.tensor(y.astype(np.float64)).reshape(len(point), -1) for y in outputs]
    expected = torch.cat(rows, 1)
    value = graph(point).flatten(1)
    # The expected outputs were computed in the case's own precision, and bounds are over the reals.
    coarse = any(y.dtype.itemsize == 2 for y in (x, *outputs))
    size = expected.nan_to_num(0, 0, 0).abs().max().item()
    rtol = max(case.rtol, 1e-2 * coarse)
    atol = max(case.atol, ROUNDING) + size * (2e-3 if coarse else 1e-6)
    if value.shape != expected.shape or not torch.allclose(value, expected, rtol, atol, True):
        return f"{value.flatten()[:8].tolist()} in place of {expected.flatten()[:8].tolist()}"
    chosen = torch.linspace(0, value.shape[1] - 1, MOST_OBJECTIVES).long().unique()
    C = torch.nn.functional.one_hot(chosen, value.shape[1]).double()
    method = fastdual.bound if x.size <= MOST_INPUTS else fastdual.interval_bound
    with torch.no_grad():
        bounds = method(graph, fastdual.Ball(point, RADIUS), C, outward=True)
    value = value[:, chosen]
    if ((value < bounds.lower) | (value > bounds.upper) | bounds.lower.isnan()).any():
        return "the bound leaves the value out"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only the cases whose names hold this pattern")
    pattern = parser.parse_args().match
    counts, refusals = Counter[str](), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for case in (case for case in cases() if re.search(pattern, case.name)):
            kind, reason = outcome(case, Path(folder) / "case.onnx")
            counts[kind] += 1
            if kind in (*FAULTS, "disputed"):
                print(f"{kind}: {case.name}: {reason}")
            elif kind == "refused":
                refusals[re.sub(r" '[^']*'|;.*", "", reason)].append(case.name)
    for reason, names in sorted(refusals.items()):
        print(f"{len(names):4} {reason} ({names[0]})")
    print(f"onnx {onnx.__version__}:", ", ".join(f"{n} {kind}" for kind, n in counts.most_common()))


if __name__ == "__main__":
    main()
