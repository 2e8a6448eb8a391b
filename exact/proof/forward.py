"""Boxes from affine forms that go forward. With few inputs they save most backward passes.

A layer is form[:, 0] + form[:, 1:] @ t ± radius, for some t in [−1, 1]ᵏ that all layers share.
There is a t for each free input, and for the gap between an unstable ReLU's parallel lines.
"""

import numpy as np

from exact.proof.domains import IN_MEMORY, UNDERFLOW, Domains, batches
from exact.proof.hints import parallel
from exact.proof.layers import Array, Input, Relu, Sum

NEGLIGIBLE = 1e-12  # So narrow a gap gets no t of its own.


class Forms:
    """For one domain, during its sweep."""

    def __init__(self, domains: Domains, domain: int) -> None:
        self.domains, self.domain = domains, domain
        self.forms: dict[int, tuple[Array, Array]] = {}
        self.layers_done, self.columns = 0, 1
        widest = max((len(relu.neurons) for relu in domains.model.relus), default=1)
        self.most_columns = 1 + IN_MEMORY // (widest * domains.lower.shape[1])

    def narrow(self, relu: Relu) -> None:
        layers = self.domains.model.layers
        while (layer := layers[self.layers_done]) is not relu:
            form, radius = self._sum(layer) if isinstance(layer, Sum) else self._boxed(layer)
            # Room for the rounding of the next step, which is a share of what it adds up.
            radius = radius + self.domains.error * (abs(form).sum(1) + radius) + UNDERFLOW
            self.forms[self.layers_done] = form, radius
            self.layers_done += 1
            read = self.domains.model.read_from(self.layers_done)
            self.forms = {index: own for index, own in self.forms.items() if index in read}
        form, radius = self.forms[relu.source]
        spread, own = abs(form[:, 1:]).sum(1) + radius, np.full(len(form), self.domain)
        for sign in 1, -1:
            least = np.nan_to_num(sign * form[:, 0] - spread, nan=-np.inf, posinf=-np.inf)
            self.domains.narrow(relu.neurons, own, np.full(len(form), sign), least)

    def _sum(self, layer: Sum) -> tuple[Array, Array]:
        form, radius = (
            np.zeros((len(layer.bias), self.columns)),
            self.domains.error * layer.magnitude,
        )
        form[:, 0] = layer.bias
        for term in layer.terms:
            source, spread = self.forms[term.source]
            radius = radius + term.forward(spread[:, None], by_magnitude=True)[:, 0]
            for part in batches(self.domains.model, np.arange(source.shape[1])):
                columns = slice(part[0], part[-1] + 1)
                form[:, columns] += term.forward(source[:, columns])
        return form, radius

    def _boxed(self, layer: Input | Relu) -> tuple[Array, Array]:
        """The layer is a multiple of its source, plus a remainder between `low` and `high`."""
        l, u = (end[layer.neurons, self.domain] for end in (self.domains.lower, self.domains.upper))
        source, radius, slope, low, high = np.zeros((len(l), 1)), 0 * l, 0 * l, l, u
        if isinstance(layer, Relu):
            (source, radius), slope = self.forms[layer.source], parallel(l, u)
            corners = [np.maximum(t, 0) - slope * t for t in (l, u, np.clip(0, l, u))]
            low, high = np.min(corners, 0), np.max(corners, 0)
        gap = (high - low) / 2
        count = min(int((gap > NEGLIGIBLE).sum()), self.most_columns - self.columns)
        widest = (-gap).argsort()[:count]
        form = np.zeros((len(l), self.columns + count))
        form[:, : source.shape[1]] = slope[:, None] * source
        form[:, 0] += (low + high) / 2
        form[widest, self.columns + np.arange(count)], gap[widest] = gap[widest], 0
        self.columns += count
        # The remainder of a ReLU that is off is exactly 0.
        size = np.maximum(-l, u) * (isinstance(layer, Input) | (u > 0))
        return form, slope * radius + gap + self.domains.error * size
