"""Boxes and bounds that hold over the reals, by float64 arithmetic that is rounded outward.

One walk from the output keeps  row·output ≥ value + Σ g·layer  true, for any multipliers ν:

    Sum    g·(bias + Σ T(source)) = g·bias + Σ Tᵀ(g)·source
    Relu   g·relu(t) ≥ ν·t + the least of g·relu(t) − ν·t over t ∈ {l, u, clip(0, l, u)}
    Input  g·z ≥ Σ min(g·l, g·u)

A sum of products with at most n roundings on each is off by at most n·UNIT times the sum of their
magnitudes, in any order of addition. So `scale` adds up those magnitudes, and n counts every
addition that the network could ask for. All numbers are at most LARGEST, so that all underflows
together cost less than UNDERFLOW.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from exact.proof.claim import UNIT
from exact.proof.hints import Hints
from exact.proof.layers import LARGEST, Array, Indices, Input, Model, Relu, Rows, Sum, added

UNDERFLOW = 1e-70
# Rows go in batches that fit the cache, or else in small ones that fit the memory.
IN_CACHE, FEW_ROWS, IN_MEMORY = 1 << 18, 64, 1 << 24
NEIGHBOURS = 16  # In a wide layer, so many neurons go together for all the domains.


class NotProved(ArithmeticError):
    """The certificate does not prove its claim, which may be true or false."""


def batches(
    model: Model, items: Indices, wanted: int = FEW_ROWS, limit: int = IN_MEMORY
) -> Iterator[Indices]:
    fitting = max(IN_CACHE // model.widest, min(wanted, IN_MEMORY // model.widest))
    most = max(min(fitting, limit), 1)
    return (items[start : start + most] for start in range(0, len(items), most))


@dataclass(frozen=True, eq=False)
class Domains:
    """Sets of inputs: those at which every neuron is within its box."""

    model: Model
    lower: Array  # (neurons, domains)
    upper: Array
    # By layer, for all the domains: at least |z|, and the magnitudes that are summed in z.
    sizes: list[Array]
    error: float  # the share of a magnitude that rounding may cost

    @staticmethod
    def of(model: Model, lower: Array, upper: Array, terms: int = 1) -> "Domains":
        """From the boxes (domains, inputs). `terms` is the most that one row adds up."""
        unknown = np.full((model.neurons - model.inputs, len(lower)), np.inf)
        roundings = 16 + 3 * terms + model.entries + sum(term.roundings for term in model.terms)
        # Twice what is needed, which covers the rounding of the error terms themselves.
        error = 2 * roundings * UNIT
        return Domains(
            model, np.vstack([lower.T, -unknown]), np.vstack([upper.T, unknown]), [], error
        )

    def pick(self, domains: Indices) -> "Domains":
        lower, upper = self.lower.take(domains, 1), self.upper.take(domains, 1)
        return replace(self, lower=lower, upper=upper, sizes=list(self.sizes))

    @property
    def is_empty(self) -> np.ndarray:
        return np.asarray((self.lower > self.upper).any(0))

    def narrow(self, neurons: Indices, domains: Indices, signs: Indices, least: Array) -> None:
        """Keep only the inputs at which sign·neuron ≥ least."""
        low = signs > 0
        np.maximum.at(self.lower, (neurons[low], domains[low]), least[low])
        np.minimum.at(self.upper, (neurons[~low], domains[~low]), -least[~low])

    def sweep(self, tighten: Callable[[Relu], None]) -> list[tuple[Array, Array]]:
        """Enclose each layer by interval arithmetic, and let `tighten` narrow each ReLU's box."""
        boxes: list[tuple[Array, Array]] = []
        self.sizes.clear()
        for layer in self.model.layers:
            size = np.zeros(())
            if isinstance(layer, Input):
                lower, upper = self.lower[layer.neurons], self.upper[layer.neurons]
            elif isinstance(layer, Relu):
                own, (lower, upper) = layer.neurons, boxes[layer.source]
                self.lower[own] = np.maximum(self.lower[own], lower)
                self.upper[own] = np.minimum(self.upper[own], upper)
                tighten(layer)
                lower, upper = np.maximum(self.lower[own], 0), np.maximum(self.upper[own], 0)
            else:
                lower, upper, size = self._enclose(layer, boxes)
            size = np.maximum(size, np.maximum(-lower, upper).max(1))
            if not (size <= LARGEST).all():
                raise NotProved(f"the network's values may exceed {LARGEST:g}")
            boxes.append((lower, upper))
            self.sizes.append(size)
        return boxes

    def _enclose(self, layer: Sum, boxes: list[tuple[Array, Array]]) -> tuple[Array, Array, Array]:
        radius = np.zeros((len(layer.bias), self.lower.shape[1]))
        middle, size = radius + layer.bias[:, None], layer.magnitude
        for term in layer.terms:
            l, u = boxes[term.source]
            middle += term.forward((l + u) / 2)
            spread = np.column_stack([(u - l) / 2, self.sizes[term.source]])
            spread = term.forward(spread, by_magnitude=True)
            radius, size = radius + spread[:, :-1], size + spread[:, -1]
        radius += (self.error * size + UNDERFLOW)[:, None]
        return middle - radius, middle + radius, size

    def least(
        self, layer: int, rows: Rows, offsets: tuple[Array, Array], domains: Indices,
        hints: Hints, passes: Indices,
    ) -> Array:  # fmt: skip
        """Lower bounds on row·layer + offset, each in its domain, with the hints of its pass.

        Each offset comes with the magnitudes that were summed in it and in its row.
        """
        pending, (value, scale), rule = {layer: [rows]}, offsets, hints.rule(passes)
        span = slice(domains.min(), domains.max() + 1)
        # With one domain the boxes broadcast.
        domains = domains[: 1 if span.stop - span.start == 1 else None] - span.start
        while pending:
            index = max(pending)
            step = self.model.layers[index]
            places, g = added(pending.pop(index), self.sizes[index])
            scale = scale + self.sizes[index][places] @ abs(g)
            if isinstance(step, Sum):
                value = value + step.bias[places] @ g
                for term in step.terms:
                    back = term.transpose(Rows(places, g), self.sizes[term.source])
                    pending.setdefault(term.source, []).append(back)
                continue
            neurons = step.neurons[places]
            l, u = self.lower[neurons, span], self.upper[neurons, span]
            if isinstance(step, Input):
                l, u = l.take(domains, 1), u.take(domains, 1)
                value = value + np.minimum(g * l, g * u).sum(0)
                continue
            # Where a neuron is on in every domain, ν = g, and where it is off, ν = 0.
            is_forced = np.isin(neurons, hints.forced)
            on, off = (l >= 0).all(1) & ~is_forced, (u <= 0).all(1) & ~is_forced
            free = ~(on | off)
            l, u, arriving = l[free].take(domains, 1), u[free].take(domains, 1), g[free]
            nu = rule(neurons[free], arriving, l, u)
            corners = l, u, np.minimum(np.maximum(l, 0), u)
            at_l, at_u, at_bend = (arriving * np.maximum(t, 0) - nu * t for t in corners)
            value = value + np.minimum(np.minimum(at_l, at_u), at_bend).sum(0)
            scale = scale + self.sizes[step.source][places[free]] @ abs(nu)
            passed = g.copy()
            passed[free] = nu
            pending.setdefault(step.source, []).append(Rows(places[~off], passed[~off]))
        bound = value - (self.error * scale + UNDERFLOW)
        return np.where(np.isfinite(bound), bound, -np.inf)

    def prove_ends(
        self, relu: Relu, places: Indices, domains: Indices, signs: Indices,
        hints: Hints, passes: Indices,
    ) -> Array:  # fmt: skip
        """Lower bounds on sign·z for some inputs z of the ReLU, each in its domain."""
        least = np.empty(len(places))
        # Neighbours read nearly the same entries of each layer, so they go together.
        groups = places // NEIGHBOURS if len(relu.neurons) > NEIGHBOURS**2 else 0 * places
        wanted = max(FEW_ROWS, NEIGHBOURS * self.lower.shape[1]) if groups.any() else FEW_ROWS
        for part in batches(self.model, np.lexsort((places, domains, groups)), wanted):
            distinct, lines = np.unique(places[part], return_inverse=True)
            g, zeros = np.zeros((len(distinct), len(part))), np.zeros(len(part))
            g[lines, np.arange(len(part))] = signs[part]
            rows = Rows(distinct, g)
            least[part] = self.least(
                relu.source, rows, (zeros, zeros), domains[part], hints, passes[part]
            )
        return least
