"""Seeded random DAGs, small named networks, and a backward pass that shares no code with exact."""

import math

import numpy as np
import scipy.sparse as sp

import exact
from exact import Affine, Ball, Box, Input, Network, Relu

NORMS = [math.inf, 1, 2]


def mlp(*layers):
    """An MLP from (weight, bias) pairs."""
    return Network.from_weights(*zip(*layers, strict=True))


def random_dag(seed):
    """Skips, shared sources, ReLUs of inputs and of ReLUs, constants and sometimes two inputs."""
    rng = np.random.default_rng(seed)
    layers = {"x": Input(3)}
    if seed % 3 == 0:
        layers["y"] = Input(2)
    sizes = {name: layer.size for name, layer in layers.items()}

    def affine(name, sources):
        size = int(rng.integers(2, 6))
        terms = {s: rng.normal(size=(size, sizes[s])) for s in sources}
        layers[name], sizes[name] = Affine(terms, 0.5 * rng.normal(size=size)), size

    def relu(name, source):
        layers[name], sizes[name] = Relu(source), sizes[source]

    def anywhere():
        return str(rng.choice(list(layers)))

    affine("constant", [])
    last = "x"
    for depth in range(rng.integers(1, 5)):
        sources = [last, anywhere()]
        if rng.random() < 0.4:
            relu(f"branch{depth}", anywhere())
            sources.append(f"branch{depth}")
        affine(last := f"affine{depth}", sources)
        if rng.random() < 0.3:
            scale = sp.diags_array(rng.normal(size=sizes[last]))
            layers[f"scale{depth}"] = Affine({last: scale}, np.zeros(sizes[last]))
            sizes[f"scale{depth}"], last = sizes[last], f"scale{depth}"
        relu(f"relu{depth}", last)
        last = f"relu{depth}"
    if seed % 5 > 0:
        affine("output", [last, anywhere()])
        last = "output"
    return Network(layers, last)


def random_problem(seed, p=math.inf, eps=0.7):
    """A DAG, one ball per input (clipped for odd seeds) and an objective."""
    network, rng = random_dag(seed), np.random.default_rng([seed, 1])
    clip = (-0.6, 0.8) if seed % 2 else None
    region = {
        name: Ball(rng.uniform(-0.5, 0.5, network.sizes[name]), eps, p, clip)
        for name in network.inputs
    }
    return network, region, rng.normal(size=network.sizes[network.output])


def sample(region, count=200):
    """Points of each ball, many of them on its boundary."""
    rng, points = np.random.default_rng(0), {}
    for name, ball in region.items():
        step = rng.normal(size=(count, ball.centre.size))
        step *= ball.eps / np.linalg.norm(step, ball.p, axis=1, keepdims=True)
        step *= np.minimum(1, rng.uniform(0, 2, (count, 1)))
        points[name] = np.clip(ball.centre + step, ball.lower, ball.upper)
    return points


def cutting_boxes(network, region):
    """Boxes on every layer that are not implied: the hull of a few real forward passes."""
    values = network.forward(sample(region, 6))
    return {name: Box(z.min(axis=0), z.max(axis=0)) for name, z in values.items()}


BOXES = {"interval": exact.interval_boxes, "lp": exact.lp_boxes, "cutting": cutting_boxes}


def support(region, direction):
    """max direction·z; over an ℓ1 or ℓ2 ball by a search for the norm's multiplier."""

    def in_box(step):
        return np.clip(region.centre + step, region.lower, region.upper) - region.centre

    corner = np.where(direction > 0, region.upper, region.lower)
    if isinstance(region, Box) or region.p == math.inf or not direction.any():
        return direction @ corner
    room = np.abs(corner - region.centre)
    if region.p == 1:
        prices = np.append(np.abs(direction), 0)
        gains = np.maximum(np.abs(direction) - prices[:, None], 0) @ room + prices * region.eps
        return direction @ region.centre + gains.min()
    low, high = -100.0, 100.0
    for _ in range(70):
        middle = (low + high) / 2
        inside = np.linalg.norm(in_box(np.exp(middle) * direction)) <= region.eps
        low, high = (middle, high) if inside else (low, middle)
    return direction @ (region.centre + in_box(np.exp(low) * direction))


def backward(relaxation, c, alpha=None, beta=None):
    """J(α, β), and the dual arriving at each layer."""
    network, alpha, beta = relaxation.network, alpha or {}, beta or {}
    arriving = {name: np.zeros(size) for name, size in network.sizes.items()}
    arriving[network.output] -= c
    total = 0.0
    for name, layer in reversed(network.layers.items()):
        if name in beta:
            box = relaxation.boxes[name]
            arriving[name] += beta[name]
            total += np.minimum(beta[name] * box.lower, beta[name] * box.upper).sum()
        v = arriving[name]
        if isinstance(layer, Affine):
            total -= v @ layer.bias
            for source, matrix in layer.terms.items():
                arriving[source] += matrix.T @ v
        elif isinstance(layer, Relu):
            l, u = relaxation.boxes[layer.source].lower, relaxation.boxes[layer.source].upper
            unstable = (l < 0) & (u > 0)
            s = np.where(unstable, u / np.where(unstable, u - l, 1), u > 0)
            arriving[layer.source] += v * np.where(unstable & (v < 0), alpha.get(name, s), s)
            total += (unstable * l * s) @ np.maximum(v, 0)
        else:
            region = relaxation.region
            total -= support(region[name] if isinstance(region, dict) else region, v)
    return total, arriving


def worst_residual(relaxation, solution):
    residuals = exact.kkt_residuals(
        relaxation, solution.c, solution.activations, solution.multipliers
    )
    return max(residual.size for residual in vars(residuals).values())
