"""How long the VNN-LIB reader takes on large generated queries, and how much memory.

python queries.py [--scale 0.05]
"""

import argparse
import itertools
import random
import resource
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from crosscheck.vnnlib import read_query

draw = random.Random(0).random


def declared(inputs: int) -> Iterator[str]:
    yield from (f"(declare-const X_{i} Real)\n" for i in range(inputs))
    yield "(declare-const Y_0 Real)\n"


def bounds(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        yield f"(>= {name} {(low := draw())})"
        yield f"(<= {name} {low + 0.01})"


def flat_box(inputs: int) -> Iterator[str]:
    yield from declared(inputs)
    yield from (f"(assert {one})\n" for one in bounds(f"X_{i}" for i in range(inputs)))
    yield "(assert (<= Y_0 0))"


def tensor_box(rows: int) -> Iterator[str]:
    yield f"(declare-network f (declare-input X real [{rows},1000]) (declare-output Y real []))\n"
    names = (f"X[{i},{j}]" for i, j in itertools.product(range(rows), range(1000)))
    yield from (f"(assert {one})\n" for one in bounds(names))
    yield "(assert (<= Y 0))"


def boxes(count: int, inputs: int) -> Iterator[str]:
    yield from declared(inputs)
    yield "(assert (or\n"
    for _ in range(count):
        yield f"(and {' '.join(bounds(f'X_{i}' for i in range(inputs)))} (<= Y_0 {draw()}))\n"
    yield "))"


def measured(path: Path) -> tuple[float, int]:
    start = time.process_time()
    read_query(path)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="of each query's size")
    thousands = round(1000 * parser.parse_args().scale)
    queries = {
        f"1.0, a box of {150 * thousands:,} inputs": flat_box(150 * thousands),
        f"2.0, a box of {1000 * thousands:,} inputs": tensor_box(thousands),
        f"{10 * thousands:,} boxes of 150 inputs": boxes(10 * thousands, 150),
        f"{100 * thousands:,} boxes of one input": boxes(100 * thousands, 1),
    }
    print("| Query | MB of text | CPU seconds | Peak MB |\n|---|--:|--:|--:|")
    with TemporaryDirectory() as folder:
        path = Path(folder) / "query.vnnlib"
        for name, parts in queries.items():
            with path.open("w") as file:
                file.writelines(parts)
            with ProcessPoolExecutor(1) as process:
                seconds, peak = process.submit(measured, path).result()
            print(f"| {name} | {path.stat().st_size / 1e6:.0f} | {seconds:.2f} | {peak} |")


if __name__ == "__main__":
    main()
