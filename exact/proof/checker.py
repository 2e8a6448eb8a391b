"""Proves a certificate's claim over the reals, by float64 arithmetic that is rounded outward.

One walk from the output keeps  row·output ≥ value + Σ g·layer  true, for any multipliers ν:

    Sum    g·Σ T(source) = Σ Tᵀ(g)·source
    Relu   g·relu(t) ≥ ν·t + the least of g·relu(t) − ν·t over t ∈ {l, u, clip(0, l, u)}
    Leaf   g·z ≥ Σ min(g·l, g·u)

A sum of products with at most n roundings on each is off by at most n·UNIT times the sum of their
magnitudes, in any order of addition. So `scale` adds up those magnitudes, and n counts every
addition that the network could ask for. All numbers are at most LARGEST, so that all underflows
together cost less than UNDERFLOW.
"""

from collections.abc import Callable

import numpy as np

from exact.proof.certificate import UNIT, BoxClaim, Certificate, Multipliers
from exact.proof.layers import LARGEST, Array, Leaf, Model, Relu, Sum

UNDERFLOW = 1e-70
NUMBERS_AT_ONCE = 1 << 21

# The multipliers ν of a ReLU, from its name, the rows g that arrive, and the box of its source.
Rule = Callable[[str, Array, Array, Array], Array]


class NotProved(ArithmeticError):
    """The certificate does not prove its claim, which may be true or false."""


def parallel(name: str, g: Array, l: Array, u: Array) -> Array:
    """Both lines have the slope of the chord (Wong & Kolter 2018)."""
    width = np.maximum(u, 0) - np.minimum(l, 0)
    return g * (np.maximum(u, 0) / np.where(width > 0, width, 1))


def least_area(name: str, g: Array, l: Array, u: Array) -> Array:
    """The lower line has the slope 0 or 1, whichever leaves less area (Zhang et al. 2018)."""
    return np.where(g > 0, g * (u > -l), parallel(name, g, l, u))


def given(multipliers: Multipliers, rows: np.ndarray) -> Rule:
    def rule(name: str, g: Array, l: Array, u: Array) -> Array:
        nu = parallel(name, g, l, u)
        if name in multipliers:
            neurons, values = multipliers[name]
            nu[:, neurons] = values[rows]
        return nu

    return rule


class Proof:
    """Proved boxes for the first layers of a network, and bounds that rest on them."""

    def __init__(self, model: Model, lower: Array, upper: Array) -> None:
        self.layers, self.boxes = model.layers, [(lower, upper)]
        self.sizes = [np.maximum(-lower, upper)]  # at least |z|, and the magnitudes summed in z
        terms = [term for layer in model.layers if isinstance(layer, Sum) for term in layer.terms]
        leaves = sum(layer.values.size for layer in model.layers if isinstance(layer, Leaf))
        roundings = 16 + leaves + sum(term.index.size + 2 * term.scale.size for term in terms)
        # Twice what is needed, which covers the rounding of the error terms themselves.
        self.error = 2 * roundings * UNIT
        self.rows_at_once = 1 + NUMBERS_AT_ONCE // max(t.index.size + t.scale.size for t in terms)

    def extend(self) -> None:
        """Enclose the next layer by interval arithmetic."""
        layer = self.layers[len(self.boxes)]
        if isinstance(layer, Leaf):
            lower, upper, size = layer.values, layer.values, abs(layer.values)
        elif isinstance(layer, Relu):
            (l, u), size = self.boxes[-1], self.sizes[-1]
            lower, upper = np.maximum(l, 0), np.maximum(u, 0)
        else:
            middle = radius = size = np.zeros(layer.terms[0].scale.size)
            for term in layer.terms:
                l, u = self.boxes[term.source]
                middle = middle + term.forward((l + u) / 2)
                radius = radius + term.magnitude((u - l) / 2)
                size = size + term.magnitude(np.maximum(-l, u))
            radius = radius + self.error * size + UNDERFLOW
            lower, upper = middle - radius, middle + radius
        size = np.maximum(size, np.maximum(-lower, upper))
        if not (size <= LARGEST).all():
            raise NotProved(f"the network's values may exceed {LARGEST:g}")
        self.boxes.append((lower, upper))
        self.sizes.append(size)

    def least(self, rows: Array, offsets: Array, rule: Rule) -> Array:
        """Lower bounds on rows @ z + offsets, where z is the last layer that has a box."""
        pending = {len(self.boxes) - 1: rows}
        value, scale = offsets, abs(offsets)
        while pending:
            index = max(pending)
            g, layer = pending.pop(index), self.layers[index]
            scale = scale + abs(g) @ self.sizes[index]
            if isinstance(layer, Leaf):
                l, u = self.boxes[index]
                value = value + np.minimum(g * l, g * u).sum(1)
            elif isinstance(layer, Relu):
                l, u = self.boxes[index - 1]
                pending[index - 1] = nu = rule(layer.name, g, l, u)
                corners = [g * np.maximum(t, 0) - nu * t for t in (l, u, np.clip(0, l, u))]
                value = value + np.min(corners, axis=0).sum(1)
            else:
                for term in layer.terms:
                    back = term.transpose(g, self.sizes[term.source].size)
                    pending[term.source] = pending.get(term.source, 0) + back
        bound = value - (self.error * scale + UNDERFLOW)
        return np.where(np.isfinite(bound), bound, -np.inf)

    def sides(self, neurons: np.ndarray, multipliers: Multipliers, wanted: Array) -> Array:
        """Lower bounds on the neurons and then on their negatives. It stops at those `wanted`."""
        best, count = np.full(2 * neurons.size, -np.inf), neurons.size
        # None stands for the certificate's own multipliers.
        for fixed in (None, least_area, parallel) if multipliers else (least_area, parallel):
            left = np.flatnonzero(~(best >= wanted))
            for start in range(0, left.size, self.rows_at_once):
                part = left[start : start + self.rows_at_once]
                rows = np.zeros((part.size, self.sizes[-1].size))
                rows[np.arange(part.size), neurons[part % count]] = np.where(part < count, 1, -1)
                found = self.least(rows, np.zeros(part.size), fixed or given(multipliers, part))
                best[part] = np.maximum(best[part], found)
        return best

    def narrow(self, box: BoxClaim) -> None:
        """Intersect the last box with bounds that have been proved."""
        lower, upper = self.boxes[-1]
        np.maximum.at(lower, box.neurons, box.lower)
        np.minimum.at(upper, box.neurons, box.upper)


def recheck(model: Model, certificate: Certificate) -> Array:
    """A positive lower bound on each objective of the claim. Otherwise raises NotProved."""
    if certificate.network_sha256 != model.sha256:
        raise NotProved("it is for another network: the hashes differ")
    claim = certificate.claim
    proof = Proof(model, claim.lower, claim.upper)
    try:
        with np.errstate(all="ignore"):
            for layer in model.layers[1:]:
                if isinstance(layer, Relu) and (box := certificate.boxes.get(layer.name)):
                    wanted = np.concatenate([box.lower, -box.upper])
                    proved = proof.sides(box.neurons, box.multipliers, wanted) >= wanted
                    if not proved.all():
                        neuron = box.neurons[proved.argmin() % box.neurons.size]
                        raise NotProved(f"the box of neuron {neuron} of {layer.name!r} fails")
                    proof.narrow(box)
                proof.extend()
            rule = given(certificate.multipliers, np.arange(len(claim.rows)))
            bounds = proof.least(claim.rows, claim.offsets, rule)
    except IndexError:
        raise NotProved("it names a neuron that the network does not have") from None
    if not (bounds > 0).all():
        raise NotProved(f"objective {bounds.argmin()} is only proved above {bounds.min():.6g}")
    return bounds
