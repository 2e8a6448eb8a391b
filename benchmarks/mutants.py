"""How many unsound mutants of the built-in layers the test kit catches at its defaults.

    python benchmarks/mutants.py LOG.jsonl [--half fresh|tuning] [--unsound 300]

A mutant has one small change (`mutations.py`) on a line of `fastdual.layers` that runs when a
layer makes a claim, and not when it computes f. `dense_search.py` says whether it is unsound.
The mutations fall in two halves, so that the kit is measured on one that it was not tuned on.
Each result goes to the log at once, and a second run goes on from there.
"""

import argparse
import json
import random
import sys
import time
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from dense_search import DenseSearch, imported_layers
from mutations import Mutation, functions_in, mutations_of

from crosscheck.testing import DualLayerError, assert_dual_layer
from crosscheck.testing.cases import CASES
from fastdual.graph import Node
from fastdual.layers import LAYERS, Layer

PACKAGE = "fastdual.layers"
WANTED_SHARE, ALLOWED_SECONDS = 0.95, 10.0

Line = tuple[str, int]


def layers_by_op() -> dict[str, list[Layer]]:
    """An op that none of the dense search's models has takes its shapes from the table of cases."""
    layers = defaultdict(list)
    for layer in imported_layers():
        layers[layer.node.op].append(layer)
    for op in sorted(CASES.keys() - layers.keys()):
        print(f"{op} is in none of the dense search's models", file=sys.stderr)
        for case in CASES[op]:
            node = Node(op, op, case.output_shape or case.shapes[0], (), case.shapes, case.options)
            ones = (torch.ones(1, *shape, dtype=torch.float64) for shape in case.shapes)
            shape = LAYERS[op](node, case.weights).forward(*ones).shape[1:]
            node = Node(op, op, tuple(shape), (), case.shapes, case.options)
            layers[op].append(LAYERS[op](node, case.weights))
    return layers


def lines_run_by(work: Callable[[], Any]) -> set[Line]:
    lines: set[Line] = set()

    def trace(frame: Any, event: str, argument: Any) -> Any:
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return trace if frame.f_globals.get("__name__", "").startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return lines


def lines_of_claims(searches: list[DenseSearch]) -> set[Line]:
    """`forward` defines what is true, so what it runs must stay as it is."""
    claims, forward = set[Line](), set[Line]()
    for search in searches:
        if claim := search.false_claim():
            sys.exit(f"The dense search refutes the {claim} of {search.layer.node.op} as it is.")
        centres = [box.centre for box in search.batches[0].boxes]
        claims |= lines_run_by(search.false_claim)
        forward |= lines_run_by(lambda: search.layer.forward(*centres))  # noqa: B023
    return claims - forward


def mutants(lines: dict[str, set[Line]], half: str) -> list[tuple[Mutation, str]]:
    """Each mutation once, in a fixed random order, with one of the ops that run its line."""
    found = {}
    for name, module in sorted(sys.modules.items()):
        for function in functions_in(module, name) if name.startswith(PACKAGE) else ():
            for mutation in mutations_of(function):
                line = function.__code__.co_filename, mutation.old.lineno
                ops = sorted(op for op in lines if line in lines[op])
                is_fresh = zlib.crc32(str(mutation).encode()) % 2 == 1
                if ops and is_fresh == (half == "fresh"):
                    found[str(mutation)] = mutation, random.Random(str(mutation)).choice(ops)
    return random.Random(0).sample([found[key] for key in sorted(found)], len(found))


def judged(mutation: Mutation, op: str, searches: list[DenseSearch]) -> dict[str, Any]:
    result: dict[str, Any] = {"mutation": str(mutation), "op": op}
    with mutation.applied():
        try:
            claims = [search.false_claim() for search in searches]
        except Exception:
            return result | {"outcome": "raises"}
        if not any(claims):
            return result | {"outcome": "not refuted"}
        result["claim"] = next(filter(None, claims))
        start = time.process_time()
        try:
            assert_dual_layer(op)
            result["outcome"] = "missed"
        except DualLayerError as error:
            result |= {"outcome": "caught", "check": error.failure.check}
        return result | {"seconds": round(time.process_time() - start, 2)}


def report(results: list[dict[str, Any]]) -> bool:
    outcomes = Counter(result["outcome"] for result in results)
    unsound = [result for result in results if "claim" in result]
    seconds = sorted(result["seconds"] for result in unsound)
    share = outcomes["caught"] / len(unsound)
    print(f"{len(results)} mutants: {dict(outcomes)}")
    ops = {result["op"] for result in unsound}
    print(
        f"Caught {outcomes['caught']} of {len(unsound)} unsound ({share:.1%}), in {len(ops)} ops."
    )
    print(f"The kit's CPU seconds: median {seconds[len(seconds) // 2]}, most {seconds[-1]}.")
    print("By check:", dict(Counter(r["check"] for r in unsound if "check" in r).most_common()))
    for result in unsound:
        if result["outcome"] == "missed":
            print(f"Missed the {result['claim']} of {result['op']}: {result['mutation']}")
    return share >= WANTED_SHARE and seconds[-1] <= ALLOWED_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("log", type=Path)
    parser.add_argument("--half", choices=["fresh", "tuning"], default="fresh")
    parser.add_argument("--unsound", type=int, default=300, help="stop after this many")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # mutants provoke all sorts
    searches = {op: [*map(DenseSearch, layers)] for op, layers in layers_by_op().items()}
    candidates = mutants({op: lines_of_claims(own) for op, own in searches.items()}, arguments.half)
    print(f"{len(candidates)} mutations in this half", file=sys.stderr)
    results = []
    with arguments.log.open("a+", encoding="utf-8") as log:
        log.seek(0)
        logged = {result["mutation"]: result for result in map(json.loads, log)}
        for mutation, op in candidates:
            if str(mutation) not in logged:
                logged[str(mutation)] = judged(mutation, op, searches[op])
                print(json.dumps(logged[str(mutation)]), file=log, flush=True)
            results.append(logged[str(mutation)])
            if sum("claim" in result for result in results) == arguments.unsound:
                break
    if not report(results):
        sys.exit(f"The kit must catch {WANTED_SHARE:.0%}, in {ALLOWED_SECONDS:g} s for a layer.")


if __name__ == "__main__":
    main()
