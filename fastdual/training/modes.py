"""The network that a module in training mode stands for while it is bounded.

It is the module in evaluation mode, with one batch's statistics in place of BatchNorm's
running ones. That is one fixed function of each example, so its bounds are sound.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastdual.graph.dag import Graph
from fastdual.graph.errors import UnsupportedError
from fastdual.graph.logits import logits_of
from fastdual.importers.model import Groups, Model, graph_of
from fastdual.importers.torch.checks import BATCH_NORMS
from fastdual.importers.torch.forward import Forward, only_output, require_one_output
from fastdual.importers.torch.run import interleave
from fastdual.importers.torch.state import as_module_inputs, describe
from fastdual.regions.shapes import Regions, held_inputs
from fastdual.training.clean import logits_of_run


def as_evaluated(model: Model, region: Regions) -> Groups:
    """The graphs of the model's logits in evaluation mode."""
    with evaluating(model) if isinstance(model, nn.Module) else nullcontext():
        return _traced(model, region)


def as_trained(
    model: Model, region: Regions, groups: Groups, points: Sequence[Tensor], run: bool
) -> tuple[Groups, Tensor | None]:
    """The graphs to bound and, at least if `run`, the model's (batch, logits) at the points.

    `groups` is what `as_evaluated` gave. BatchNorm takes its statistics from the points.
    """
    if not isinstance(model, nn.Module) or not any(m.training for m in model.modules()):
        return groups, groups.outputs(points).reshape(len(points[0]), -1) if run else None
    norms = {
        describe(path, module): module
        for path, module in model.named_modules()
        if isinstance(module, BATCH_NORMS) and module.training
    }
    if not (run or norms):
        return groups, None
    statistics: dict[int, Tensor] = {}  # by the id of the buffer that each stands in for
    with ExitStack() as stack:
        for name, norm in norms.items():
            if isinstance(norm, nn.SyncBatchNorm):
                raise UnsupportedError(f"{name} is in training mode; use a plain BatchNorm")
            stack.enter_context(norm.register_forward_pre_hook(partial(_measure, statistics, name)))
        (like,) = as_module_inputs(model, [points[0][:0]])
        held = {i: x.to(like.device, copy=True) for i, x in held_inputs(region).items()}
        inputs = interleave([x.to(like, copy=True) for x in points], held)
        forward = Forward(tuple(region) if isinstance(region, Mapping) else ())

        def scores() -> Tensor:
            return only_output(forward.call(model, inputs))

        outputs = logits_of_run(scores) if groups.graphs[0].whole else scores()

    def measured(graph: Graph) -> Graph:
        def lookup(name: str) -> Tensor:
            tensor = graph.lookup(name)
            return statistics.get(id(tensor), tensor)

        return replace(graph, lookup=lookup)

    if norms:
        graphs = tuple(map(measured, groups.graphs))
        groups = replace(groups, model=graphs[0], graphs=graphs)
    return groups, outputs.reshape(len(points[0]), -1).to(points[0])


def _traced(model: Model, region: Regions) -> Groups:
    """With at least one graph, so that no bound reads the module's mode again."""
    groups = Groups.of(model, region)
    graph = graph_of(groups.model, groups.region)
    require_one_output(graph.outputs)
    graphs = groups.graphs or (graph,)
    # The groups must keep the same layers, and a mask may hide a class from only some of them.
    if len({cut.output for cut in map(logits_of, graphs)}) == 1:
        graphs = tuple(map(logits_of, graphs))
    return replace(groups, model=graphs[0], graphs=graphs)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, and afterwards the mode that each submodule had."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _measure(statistics: dict[int, Tensor], name: str, norm: Any, inputs: tuple[Tensor]) -> None:
    if id(norm.running_mean) in statistics:
        raise UnsupportedError(
            f"{name} runs twice in training mode, with other statistics each time; "
            "give each call a BatchNorm of its own"
        )
    (x,) = inputs
    variance, mean = torch.var_mean(x, (0, *range(2, x.dim())), correction=0)
    statistics[id(norm.running_mean)], statistics[id(norm.running_var)] = mean, variance
