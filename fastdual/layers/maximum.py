"""The largest entry of a vector: a max-pool, once its windows are gathered."""

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.graph.tensors import one_hot
from fastdual.layers.planar import Plane, Sides, Vector
from fastdual.layers.sampled import secant


class Max(Vector):
    """The convex hull of the largest entry over a box.

    z_j ≤ y ≤ θ + Σ_j [u_j − θ]₊/(u_j − l_j)·(z_j − l_j), with θ = max l or some u_j above it.
    A parallel pair stands second on each side.
    """

    parallel = (1, 1)

    @property
    def workspace(self) -> int:
        """There are n planes of n slopes each, and about two copies of them are alive at once."""
        return 2 * self.node.size * self.node.input_shapes[0][-1] ** 2

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].amax(-1)

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return lower.amax(-1), upper.amax(-1)

    def is_nonnegative(self, *boxes: Interval) -> Tensor | bool:
        return boxes[0].lower.amax(-1) >= 0

    def plane_counts(self, like: Tensor) -> tuple[int, int]:
        size = self.node.input_shapes[0][-1]
        return size + 1, size + 2

    def planes(self, lower: Tensor, upper: Tensor) -> Sides:
        def above_at(theta: Tensor) -> Plane:
            rise = (upper - theta.unsqueeze(-1)).relu()
            # An entry too narrow for a quotient takes the slope 1, which is never too small.
            slope = secant(rise, upper - lower, rise.detach().sign())
            return slope, theta - self.dot(slope, lower)

        size, zero = lower.shape[-1], lower.new_zeros(())
        floor, leader = lower.max(-1)
        units = torch.eye(size, dtype=lower.dtype, device=lower.device)
        below = [(unit, zero) for unit in units]
        above = [above_at(floor), *(above_at(u.maximum(floor)) for u in upper.unbind(-1))]
        leading = one_hot(leader, size, lower), zero
        pair = self.parallel_pair(leading, above[0], Interval(lower, upper))
        return [below[0], pair[0], *below[1:]], [above[0], pair[1], *above[1:]]
