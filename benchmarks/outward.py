"""What `outward=True` costs CROWN: in time beside the plain bound, and in its margins."""

import statistics

import torch
from networks import cifar, data_folder, mnist
from peers import CASES
from timing import Tool, machine, timed
from torch import Tensor

import fastdual

ROUNDS = 5


def crown(graph: fastdual.Graph, name: str, outward: bool) -> Tool:
    case = CASES[name]

    def run(x: Tensor, c: Tensor) -> Tensor:
        ball = fastdual.Ball(x, case.eps, clip=case.clip)
        return fastdual.bound(graph, ball, c, upper=False, outward=outward).lower

    return run


def row(name: str) -> str:
    case = CASES[name]
    graph = fastdual.load_onnx(data_folder() / case.folder / f"{name}.onnx")
    x, labels = mnist(case.images) if case.clip else (x := cifar(case.images), graph(x).argmax(1))
    c, cells = fastdual.margins(labels, 10), []
    for dtype in (torch.float32, torch.float64):
        tools = [crown(graph, name, outward) for outward in (False, True)]
        rounds = [[timed(tool, x.to(dtype), c, len(x)) for tool in tools] for _ in range(ROUNDS)]
        ratio = statistics.median(outward[0] / plain[0] for plain, outward in rounds)
        (_, plain), (_, outward) = rounds[0]
        cells += [
            f"{ratio:.2f}",
            f"{(plain - outward).median():.1g}, {(plain - outward).max():.1g}",
        ]
    return f"| `{name}` | {' | '.join(cells)} |"


@torch.no_grad()
def main() -> None:
    print(machine())
    print("| Network | Time, float32 | Margin lost | Time, float64 | Margin lost |")
    print("|---|--:|--:|--:|--:|")
    for name in CASES:
        print(row(name), flush=True)


if __name__ == "__main__":
    main()
