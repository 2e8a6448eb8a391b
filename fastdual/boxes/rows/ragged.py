"""Pack a ragged set of backward rows into rectangular chunks.

Rows of one group (an example, or one position in it) share their slopes, which then broadcast
instead of being copied for each row. Groups are sorted by size, so that little is padded.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# Each group also copies its slopes and gaps, which costs about as much as this many rows.
GROUP_OVERHEAD = 2
# A chunk's fixed cost, as a share of a full one's. A chunk ends early where that saves more,
# but not on a card, where launches cost more than padding.
CHUNK_OVERHEAD = 1 / 16


def map_rows(
    wanted: Tensor, capacity: int, compute: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Run `compute` on the true entries of `wanted` (groups, columns), `capacity` at a time.

    `compute` maps groups (g,) and their columns (g, r) to values (..., g, r). The result lists the
    group, the column and the value of each true entry, or is None if there is none. It waits for
    the device once.
    """
    counts, order = wanted.sum(1).sort(descending=True, stable=True)
    sizes = counts.tolist()
    if not (total := sum(sizes)):
        return None
    # Listed in the sorted order, so that each chunk's entries follow those of the one before.
    ranks, columns = wanted.index_select(0, order).nonzero_static(size=total).unbind(1)
    ends = counts.cumsum(0).unsqueeze(1)
    starts, result = ends - counts.unsqueeze(1), None
    for chosen, first, last in _chunks(sizes, capacity, wanted.is_cpu):
        entries = starts[chosen] + torch.arange(first, last, device=wanted.device)
        # Padding repeats other rows. It goes to a spare slot, or its gradient would count.
        places = entries.masked_fill_(entries >= ends[chosen], -1)
        values = compute(order[chosen], columns[places])
        if result is None:  # made once: small tensors kept between chunks would fragment the heap
            result = values.new_zeros(*values.shape[:-2], total + 1)
        result[..., places] = values
    assert result is not None
    return order[ranks], columns, result[..., :-1]


def _chunks(
    counts: list[int], capacity: int, may_end_early: bool
) -> Iterator[tuple[slice, int, int]]:
    """Ranges of groups, whose sizes descend, each with a range of rows."""
    end = len(counts) if counts[-1] else counts.index(0)
    start = 0
    while start < end:
        rows = counts[start]
        stop = min(end, start + max(1, capacity // (rows + GROUP_OVERHEAD)))
        saved, cut = max(((rows - counts[i]) * (stop - i), i) for i in range(start, stop))
        if may_end_early and saved > CHUNK_OVERHEAD * capacity:
            stop = cut
        for first in range(0, rows, capacity):
            yield slice(start, stop), first, min(first + capacity, rows)
        start = stop
