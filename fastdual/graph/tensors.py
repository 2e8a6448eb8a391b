"""Small operations on batches of tensors, and on the rows of duals."""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

Shape = tuple[int, ...]
# Up to this size a product with a temporary costs less than setting up one without.
FEW_ENTRIES = 1 << 14
BLOCK_ENTRIES = 1 << 20


def in_blocks(indices: Tensor, width: int) -> tuple[Tensor, ...]:
    """For a loop within a layer, which sees no budget. Each index takes `width` entries."""
    return indices.split(max(1, BLOCK_ENTRIES // width))


def is_differentiated(tensor: Tensor) -> bool:
    """Whether a derivative follows the tensor, backward or forward, or `torch.func` wraps it."""
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or torch.func.debug_unwrap(tensor) is not tensor
        or unpack_dual(tensor).tangent is not None
    )


def one_hot(indices: Tensor, size: int, like: Tensor) -> Tensor:
    """Rows `indices` of the identity, as (*indices.shape, size)."""
    return like.new_zeros(*indices.shape, size).scatter_(-1, indices.unsqueeze(-1), 1.0)


def true_first(chosen: Tensor) -> Tensor:
    """For each row of booleans, the places that are true and then the others, both ascending."""
    # As bytes, since not every torch sorts booleans on CUDA.
    return chosen.byte().argsort(dim=1, descending=True, stable=True)


def may_hold_any(mask: Tensor) -> bool:
    """Whether there may be work for the true entries. Only a CPU can tell without a wait."""
    return not mask.is_cpu or bool(mask.any())


def per_example(values: Tensor, shape: Shape) -> Tensor:
    """(batch,) with axes added, so that it broadcasts against (batch, *shape)."""
    return values.reshape(-1, *[1] * len(shape))


def largest(tensor: Tensor) -> Tensor:
    """The greatest entry of each example, as (batch,)."""
    return tensor.reshape(len(tensor), -1).amax(1)


def row_dot(rows: Tensor, vectors: Tensor) -> Tensor:
    """Inner products of (groups, rows, *shape) with what broadcasts to it: (groups, rows)."""
    if vectors.dim() == 0:
        return rows.sum(tuple(range(2, rows.dim()))) * vectors
    few = rows.numel() <= FEW_ENTRIES and rows.is_cpu
    if few or (vectors.dim() == rows.dim() and vectors.shape[1] > 1):
        return (rows * vectors).flatten(2).sum(2)
    vectors = vectors.expand(len(rows), 1, *rows.shape[2:])
    if _is_channels_last(rows):
        rows, vectors = rows.movedim(2, -1), vectors.movedim(2, -1)
    # One product with no temporary. On a CPU it is much slower the other way round, or on a view.
    return torch.bmm(vectors.flatten(2).contiguous(), rows.flatten(2).mT).squeeze(1)


def laid_like(rows: Tensor, factor: Tensor) -> Tensor:
    """`factor` in the memory order of `rows`, without which their product is not vectorised."""
    if factor.dim() == rows.dim() and _is_channels_last(rows):
        return factor.movedim(2, -1).contiguous().movedim(-1, 2)
    return factor


def _is_channels_last(rows: Tensor) -> bool:
    return rows.dim() == 5 and rows.stride(2) == 1 < rows.stride(4)
