"""Count the ops and the waits on the path that a card takes, beside auto_LiRPA. It needs no card.

The tensors are on the CPU, but say that they are not, and the kernel is off. An op is a call that
torch dispatches, which on a card is at least one launch, unless it only makes a view. A wait brings
a value to the host, or sends one from there. The budget is the default on a card of 16 GiB.
"""

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from networks import as_module, data_folder, mnist
from peers import CASES, auto_lirpa, ours
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from training_step import loss_of

import fastdual
from fastdual.boxes.kernel import native
from fastdual.dual import budget

BATCH = 50
WAITS = {
    *("_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "repeat_interleave", "_linalg_check_errors"),
    "lift_fresh",  # a tensor made from Python's numbers
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Launches(TorchDispatchMode):
    """Each counter is by the function of the tool that made the call."""

    def __init__(self) -> None:
        super().__init__()
        self.ops, self.views, self.waits = Counter(), Counter(), Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, caller = op.overloadpacket.__name__, _caller()
        masked = name in INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1])
        if name in WAITS or masked:
            self.waits[caller] += 1
        (self.views if op.is_view else self.ops)[caller] += 1
        return op(*args, **kwargs or {})


def _caller() -> str:
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].startswith(("torch", "unittest")):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}.{frame.f_code.co_name}"


def counted(work: Callable[[], object]) -> Launches:
    launches, tolist = Launches(), Tensor.tolist

    def listed(tensor: Tensor) -> list:
        launches.waits[_caller()] += 1
        return tolist(tensor)

    with mock.patch.object(Tensor, "is_cpu", False), mock.patch.object(native, "library", None):
        work()  # the first call traces and plans
        with mock.patch.object(Tensor, "tolist", listed), launches:
            work()
    return launches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--mebibytes", type=int, default=(16 << 10) // budget.CARD_SHARE)
    parser.add_argument("--callers", action="store_true", help="list where the calls come from")
    parser.add_argument("--only", default="", help="a part of the rows' labels")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    budget.DEFAULT_MEMORY = arguments.mebibytes << 20
    from auto_LiRPA import BoundedTensor

    # Its tensor class cannot be built while the calls are watched. That takes no op.
    BoundedTensor.__new__ = _disable_current_modes()(BoundedTensor.__new__)
    case, graph = (
        CASES["mnist-cnn"],
        fastdual.load_onnx(data_folder() / "wong-kolter/mnist-cnn.onnx"),
    )
    x, labels = mnist(arguments.batch)
    c = fastdual.margins(labels, 10)

    def bounding(tool: str) -> Callable[[], object]:
        run = ours(graph, case, "crown")
        if tool == "auto_LiRPA":
            run = auto_lirpa(as_module(graph), x, case, "crown", sparse=True)
        return torch.no_grad()(lambda: run(x, c))

    def training(tool: str) -> Callable[[], object]:
        loss = loss_of(tool, as_module(graph), "wong-kolter")
        return lambda: loss(x, labels).backward()

    print("| Work | Tool | Ops | Views besides | Waits and uploads |\n|---|---|--:|--:|--:|")
    for label, work in ("CROWN bound", bounding), ("Loss and gradient", training):
        for tool in "dualcheck", "auto_LiRPA":
            if arguments.only in f"{label} | {tool}":
                found = counted(work(tool))
                counts = found.ops, found.views, found.waits
                print(f"| {label} | {tool} | {' | '.join(str(n.total()) for n in counts)} |")
                if arguments.callers:
                    print(*(n.most_common() for n in counts), sep="\n")


if __name__ == "__main__":
    main()
