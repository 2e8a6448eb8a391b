"""Time and peak memory on large networks and inputs, beside another checkout (Linux).

Each case runs in a process of its own, and uses only public names, so that an older checkout can
run it too. The seconds are the CPU time of the work itself, and the peak is the whole process's.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import large_networks
import torch
from torch import nn

import fastdual
from crosscheck import cli
from crosscheck.vnnlib import read_query

# A case prepares its work, which gives lower bounds or a verdict.
Work = Callable[[], list[float] | str]
ROOT = Path(__file__).resolve().parents[1]
TLL = (
    "tllverifybench/tllBench_n=2_N=M=64_m=1_instance_7_1.onnx.gz",
    "tllverifybench/property_N=64_1.vnnlib.gz",
)
BIASFIELD = "cifar_biasfield/cifar_bias_field_30.onnx.gz", "cifar_biasfield/prop_30.vnnlib.gz"
YOLO = "yolo/TinyYOLO.onnx.gz", "yolo/TinyYOLO_prop_000304_eps_1_255.vnnlib.gz"


def vnncomp(name: str) -> Path:
    if "DUALCHECK_DATA" not in os.environ:
        sys.exit("Set DUALCHECK_DATA to the folder of real networks (see docs/benchmarks.md).")
    return Path(os.environ["DUALCHECK_DATA"]) / "vnncomp" / name


def crown(graph: fastdual.Graph, region: fastdual.Box | fastdual.Ball, c: torch.Tensor) -> Work:
    return lambda: fastdual.bound(graph, region, c, "crown", upper=False).lower.flatten().tolist()


def query_bound(network: str, query: str) -> Work:
    """A CROWN bound on the conditions of a query's first box."""
    graph, box = fastdual.load_onnx(vnncomp(network)), read_query(vnncomp(query)).regions[0]
    ends = torch.tensor(box.outer).float().view(2, 1, *graph.input_shapes[0])
    return crown(graph, fastdual.Box(*ends), torch.tensor(box.rows).float())


def query_verdict(network: str, query: str) -> Work:
    """`dualcheck verify`, with the time that it takes to read both files."""

    def work() -> str:
        arguments = [str(vnncomp(query)), "--network", str(vnncomp(network)), "--json"]
        with redirect_stdout(io.StringIO()) as output:
            cli.app(["verify", *arguments], standalone_mode=False)
        return json.loads(output.getvalue())["verdict"]

    return work


def seeded(
    build: Callable[[], nn.Module], shape: tuple[int, ...], eps: float, dtype: torch.dtype
) -> Work:
    """A CROWN bound on nine differences of outputs, around one random input."""
    torch.manual_seed(0)
    model, x = build().to(dtype).eval(), torch.rand(1, *shape).to(dtype)
    graph = fastdual.trace(model, x)
    units = torch.eye(10, graph.output_size, dtype=dtype)
    return crown(graph, fastdual.Ball(x, eps), units[:1] - units[1:])


def pooled(side: int) -> Callable[[], Work]:
    return partial(seeded, large_networks.pooled, (3, side, side), 0.002, torch.float64)


def on_tokens(build: Callable[[], nn.Module], tokens: int) -> Callable[[], Work]:
    return partial(seeded, build, (tokens, 8), 0.02, torch.float64)


CASES: dict[str, Callable[[], Work]] = {
    "yolo": partial(query_bound, *YOLO),
    "yolo-verify": partial(query_verdict, *YOLO),
    "resnet18": partial(seeded, large_networks.resnet18, (3, 32, 32), 1e-4, torch.float32),
    "pooled-112": pooled(112),
    "pooled-224": pooled(224),
    "pooled-448": pooled(448),
    "pooled-896": pooled(896),
    "tll-64": partial(query_bound, *TLL),
    "biasfield": partial(query_bound, *BIASFIELD),
    **{f"attention-{n}": on_tokens(large_networks.Attention, n) for n in (128, 256, 512, 1024)},
    "encoder-256": on_tokens(large_networks.Encoder, 256),
}


def measure(name: str) -> dict:
    with torch.no_grad():
        work = CASES[name]()
    start = time.process_time()
    with torch.no_grad():
        result = work()
    seconds = time.process_time() - start
    # Not getrusage, whose peak starts at that of the parent.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    return {"seconds": seconds, "peak": peak, "result": result}


def in_checkout(checkout: Path, name: str, limit: float) -> dict:
    """What `measure` gives there, or under "failure" why it gives nothing."""
    command = [sys.executable, __file__, "--measure", name]
    environment = {**os.environ, "PYTHONPATH": str(checkout)}
    try:
        run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, timeout=limit)
    except subprocess.TimeoutExpired:
        return {"failure": f"over {limit:g} s"}
    return {"failure": "failed"} if run.returncode else json.loads(run.stdout)


def baseline_of(name: str, arguments: argparse.Namespace) -> dict:
    if arguments.baseline is None:
        return {"failure": ""}
    kept = arguments.keep and arguments.keep / f"{name}.json"
    if kept and kept.exists():
        return json.loads(kept.read_text())
    record = in_checkout(arguments.baseline, name, arguments.limit)
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(record))
    return record


def costs(record: dict) -> str:
    if "failure" in record:
        return f"{record['failure']} | "
    return f"{record['seconds']:.3g} | {record['peak']:.0f}"


def comparison(new: dict, old: dict) -> str:
    if "failure" in new or "failure" in old:
        return " | "
    ratio = f"{old['seconds'] / new['seconds']:.1f}"
    if isinstance(new["result"], str):
        return f"{ratio} | `{new['result']}` and `{old['result']}`"
    ours, theirs = (torch.tensor(own["result"], dtype=torch.float64) for own in (new, old))
    lead = (ours - theirs) / theirs.abs().clamp(min=1)
    return f"{ratio} | {lead.min():.0e} to {lead.max():.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, nargs="?", help="a checkout, with its kernel built")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--limit", type=float, default=900, help="seconds for each process")
    parser.add_argument("--keep", type=Path, help="a folder in which the baseline's results stay")
    parser.add_argument("--measure", choices=CASES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure)))
        return
    print(
        "| Case | Seconds | Peak MB | Baseline's seconds | Its peak MB | Times faster "
        "| Our bounds less its, relative |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    for name in arguments.cases:
        old, new = baseline_of(name, arguments), in_checkout(ROOT, name, arguments.limit)
        print(f"| {name} | {costs(new)} | {costs(old)} | {comparison(new, old)} |", flush=True)


if __name__ == "__main__":
    main()
