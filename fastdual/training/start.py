"""A gentle start: weights whose boxes do not grow with depth, and an ε that grows from zero."""

import math

from torch import nn


def init_for_bounds(model: nn.Module) -> nn.Module:
    """Draw the weights of linear layers and convolutions from N(0, 2π/n²), for n inputs to each.

    Then a row of |W| sums to 2 on average, and a ReLU halves that, so boxes keep their width from
    layer to layer; torch's default widens them by √n/4 (Shi et al. 2021, "Fast Certified Robust
    Training with Short Warmup"). Their biases become 0. The last such layer is left as it is.
    """
    kinds = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
    for layer in [module for module in model.modules() if isinstance(module, kinds)][:-1]:
        nn.init.normal_(layer.weight, std=math.sqrt(2 * math.pi) / layer.weight[0].numel())
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    return model


def ramp(step: float, start: float, end: float) -> float:
    """The share of ε to train with: 0 until `start`, 1 from `end`, and 3t² − 2t³ between."""
    if not start <= end:
        raise ValueError(f"the ramp runs from {start} to {end}; give start ≤ end")
    if step >= end:
        return 1.0
    t = (step - start) / (end - start) if step > start else 0.0
    return t * t * (3 - 2 * t)
