"""What the commands share: a network, some examples, a ball around each, and the workers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crosscheck.common.layer_files import layer_notes
from crosscheck.common.limits import MAX_CLASSES
from crosscheck.data.reading import AS_SAVED, Reading

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    import fastdual


@dataclass(frozen=True)
class Task:
    graph: fastdual.Graph
    ball: fastdual.Ball  # in float64
    labels: Tensor  # empty if none were wanted
    indices: list[int]  # the examples' positions in the data set
    notes: tuple[str, ...]  # how the data was scaled, and which of the user's layers count


@dataclass(frozen=True)
class Request:
    network: Path
    data: Path
    eps: float
    p: float
    clip: tuple[float, float] | None
    select: str | None
    split: str
    pixel_scale: float | None
    device: str = "cpu"
    outputs: Sequence[str] | None = None
    reading: Reading = AS_SAVED

    def load(self, most: int | None = None, reach: float = 0.0, labelled: bool = True) -> Task:
        """On the CPU, whatever `device` is. `most` limits the examples if none were selected.

        The graph is compared with the file in each ball, widened to `reach` if that is larger.
        Unless it is `labelled`, the network need not be a classifier.
        """
        import torch

        import fastdual
        from crosscheck.bridge.import_check import require_faithful
        from crosscheck.data.datasets import load_dataset
        from fastdual.graph import logits_of

        graph = fastdual.load_onnx(self.network, self.outputs or None)
        if len(graph.inputs) != 1:
            raise ValueError(
                f"{self.network}: has {len(graph.inputs)} input(s), but a data set fills one; "
                "use a query with dualcheck verify, or fastdual.bound from Python"
            )
        if labelled:
            self._require_classifier(graph)
        examples = load_dataset(
            self.data,
            graph.input_shapes[0],
            graph.output_size if labelled else None,
            pixel_scale=self.pixel_scale,
            split=self.split,
            select=self.select,
            most=most,
            names=graph.classes,
            reading=self.reading,
        )
        ball = self.ball(torch.from_numpy(examples.x), graph)
        require_faithful(graph, replace(ball, eps=max(self.eps, reach)))
        labels = torch.from_numpy(examples.y)
        notes = (*graph.notes, *examples.notes, *layer_notes(graph))
        if labelled and graph.output_size == 1:
            threshold = "0" if logits_of(graph) is graph else "0.5, since it ends in a sigmoid"
            notes += (f"the network's one output means class 1 where it is above {threshold}",)
        return Task(graph, ball, labels, examples.indices.tolist(), notes)

    def _require_classifier(self, graph: fastdual.Graph) -> None:
        if len(graph.outputs) > 1 and not self.outputs:
            raise ValueError(
                f"{self.network}: has the outputs {', '.join(map(repr, graph.outputs))}; "
                "name the one with the classes' scores, with --output"
            )
        if graph.output_size > MAX_CLASSES:
            raise ValueError(
                f"{self.network}: has {graph.output_size} output(s), but the command needs a "
                f"classifier with at most {MAX_CLASSES}; dualcheck bound gives their ranges"
            )

    def ball(self, x: Tensor, graph: fastdual.Graph) -> fastdual.Ball:
        """In float64, around each example as the network receives it, however it was saved."""
        import torch

        import fastdual

        x = x.to(graph.dtype).to(torch.promote_types(graph.dtype, torch.float32))
        return fastdual.Ball(x, self.eps, self.p, self.clip).to(torch.float64)

    def ball_words(self) -> str:
        clip = "" if self.clip is None else ", clipped to [{:g}, {:g}]".format(*self.clip)
        return f"in the l-{self.p:g} norm{clip}"

    def claim(self, x: NDArray, label: int) -> dict[str, Any]:
        """That the example is robust, as a certificate states it."""
        clip = self.clip and [end if math.isfinite(end) else None for end in self.clip]
        region = {"centre": x.ravel().tolist(), "eps": self.eps, "clip": clip}
        return {"region": region, "label": label}

    def whole_network(self) -> bytes:
        """The network as one ONNX file, with the weights of its side files."""
        from fastdual.importers.onnx import read_model

        return read_model(self.network).SerializeToString(deterministic=True)


@dataclass(frozen=True)
class QueryRequest:
    """A VNN-LIB query in place of a data set and its balls."""

    network: Path
    query: Path
    select: str | None
    as_real: bool
    device: str


def request_of(
    network: Path,
    data: Path,
    eps: float | None,
    p: float,
    clip: tuple[float, float] | None,
    select: str | None,
    split: str,
    pixel_scale: float | None,
    device: str,
    as_real: bool,
    outputs: Sequence[str] | None = None,
    reading: Reading = AS_SAVED,
) -> Request | QueryRequest:
    if not data.name.lower().endswith((".vnnlib", ".vnnlib.gz")):
        if eps is None:
            raise ValueError(
                "a data set needs --eps; give it, or a query whose name ends in .vnnlib"
            )
        options = p, clip, select, split, pixel_scale, device, outputs, reading
        return Request(network, data, eps, *options)
    if (eps, p, clip, split, pixel_scale) != (None, math.inf, None, "test", None):
        raise ValueError(
            "a query states its own region; "
            "leave out --eps, --norm, --clip, --split and --pixel-scale"
        )
    if reading != AS_SAVED:
        raise ValueError(
            "a query is not a data set; "
            "leave out --label, --classes, --columns, --encoding and --channels-last"
        )
    if outputs:
        raise ValueError("a query declares its own outputs; leave out --output")
    return QueryRequest(network, data, select, as_real, device)


@dataclass(frozen=True)
class Workers:
    jobs: int = 1
    scheduler: str | None = None
    chunk_size: int | None = None

    def __post_init__(self) -> None:
        for option, count in {"--jobs": self.jobs, "--chunk-size": self.chunk_size}.items():
            if count is not None and count < 1:
                raise ValueError(f"{option} is {count}; give 1 or more")
        if self.scheduler == "":
            raise ValueError("--scheduler is empty; give an address, as tcp://HOST:PORT")
        if self.scheduler is not None and self.jobs > 1:
            raise ValueError("--jobs and --scheduler exclude each other; give one of them")
