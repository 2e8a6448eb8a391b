"""Projected gradient descent (Madry et al., 2018) with momentum (Dong et al., 2018)."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdual.branch.cases import Batch
from fastdual.graph.dag import Graph
from fastdual.graph.tensors import per_example
from fastdual.layers import Jumps, Layer
from fastdual.regions.shapes import Region

# As shares of the region's radius. The starts take turns: a long first step leaves a plateau,
# and a short one stays near a good start.
FIRST_STEPS = 2.0, 0.5, 0.1
# A neuron within about this share of its layer's mean distance from a jump may well cross it.
REACHES = 0.1, 0.03


@dataclass(frozen=True)
class Descent:
    """It lowers each line's nearest case, or if `softly` all of them, the nearer the more."""

    steps: int
    last_step: float = 0.004  # as a share of the region's radius
    softly: bool = False

    def __call__(
        self,
        graph: Graph,
        batch: Batch,
        region: Region,
        start: Tensor,
        turns: Tensor,
        deadline: float = math.inf,
    ) -> Tensor:
        """The best point of one descent for each line, in float32, from `start` in coordinates t.

        `turns` picks each descent's first step.
        """
        unit = region.support().coordinates()
        batch32 = batch._replace(rows=batch.rows.float(), offsets=batch.offsets.float())
        t = unit.feasible(start.float()[:, None])
        best, momentum, least = t.clone(), torch.zeros_like(t), t.new_full((len(t),), torch.inf)
        first = t.new_tensor(FIRST_STEPS)[turns % len(FIRST_STEPS), None, None]
        layers, reach = graph.bind(t), t.new_tensor(REACHES)[turns % len(REACHES)]
        for step in range(self.steps + 1):
            x = unit.point(unit.member(t))[:, 0].detach()
            with torch.enable_grad():
                values = batch32.values(_output(graph, layers, x.requires_grad_(), reach))
                nearest = values.amin(1)
                loss = (-(-values).logsumexp(1) if self.softly else nearest).sum()
            improved = nearest < least
            best[improved] = t[improved]
            least = least.fmin(nearest)
            if step == self.steps or time.monotonic() >= deadline:
                break
            (gradient,) = torch.autograd.grad(loss, x, materialize_grads=True)
            gradient = unit.cost(gradient[:, None])
            gradient = (gradient / gradient.abs().amax(2, keepdim=True)).nan_to_num_(0.0)
            momentum = gradient.add_(momentum, alpha=0.5)
            size = first * (self.last_step / first) ** (step / self.steps)
            t = unit.step(t, momentum, size)
        return unit.point(unit.member(unit.feasible(best.double())))[:, 0]


def _output(graph: Graph, layers: Mapping[str, Layer], x: Tensor, reach: Tensor) -> Tensor:
    """The gradient passes straight through a jump, but fades with a neuron's distance from it."""
    values = {graph.inputs[0]: x}
    for name, layer in layers.items():
        inputs = [values[source] for source in layer.node.inputs]
        if isinstance(layer, Jumps):
            z = inputs[0].detach()
            distance = torch.stack([(z - jump).abs() for jump in layer.jumps(z, z)]).amin(0)
            near = per_example(reach * distance.reshape(len(z), -1).mean(1), layer.node.shape)
            closeness = (1 / (1 + (distance / near) ** 2)).nan_to_num(1.0)
            inputs = [z + closeness * (inputs[0] - z).nan_to_num(0.0)]
        values[name] = layer.forward(*inputs)
    return values[graph.output]
