"""Checks of the tensors and numbers that users pass in."""

import math

import torch
from torch import Tensor


def broadcasts(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(have in (1, want) for have, want in pairs)


def require(holds: Tensor, cause: str, remedy: str) -> None:
    """Raise ValueError, with the first index at fault, unless `holds` is true everywhere."""
    if not holds.all():
        where = f" at index {(~holds).nonzero()[0].tolist()}" if holds.numel() > 1 else ""
        raise ValueError(f"{cause}{where}; {remedy}")


def require_finite(tensor: Tensor, name: str) -> None:
    # A sum is far cheaper than a mask, and is finite only if every entry is.
    if not math.isfinite(tensor.detach().sum()):
        require(tensor.isfinite(), f"{name} is NaN or infinite", "give finite values")


def is_number(value: object, dtype: torch.dtype) -> bool:
    """Whether torch's ops take it as it is."""
    if isinstance(value, float):
        return abs(value) <= torch.finfo(dtype).max
    return type(value) is int and abs(value) < 2**63


def batch_fault(tensor: object) -> str | None:
    """Why it is no batch of inputs, whatever its values are."""
    if not isinstance(tensor, Tensor):
        return f"is a {type(tensor).__name__}; give a torch tensor"
    if tensor.dtype not in (torch.float32, torch.float64):
        return f"has dtype {tensor.dtype}; convert it to float32 or float64"
    if tensor.dim() < 2 or tensor.numel() == 0:
        return f"has shape {tuple(tensor.shape)}; give it as (batch, *shape)"
    return None


def require_batch(tensor: Tensor, name: str) -> None:
    if fault := batch_fault(tensor):
        raise ValueError(f"{name} {fault}")
    require_finite(tensor, name)
