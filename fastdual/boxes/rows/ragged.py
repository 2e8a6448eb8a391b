"""Pack a ragged set of backward rows into rectangular chunks.

Rows of one group (an example, or one position in it) share their slopes, which then broadcast
instead of being copied for each row. Groups are sorted by size, so that little is padded.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# Each group also copies its slopes and gaps, which costs about as much as this many rows.
GROUP_OVERHEAD = 2
# A chunk's fixed cost, as a share of a full one's. A chunk ends early where that saves more.
CHUNK_OVERHEAD = 1 / 16


def map_rows(
    wanted: Tensor, capacity: int, compute: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `compute` on the true entries of `wanted` (groups, columns), `capacity` at a time.

    `compute` maps groups (g,) and their columns (g, r) to values (g, r). The result lists the
    group, the column and the value of each true entry.
    """
    groups, columns = wanted.nonzero(as_tuple=True)
    counts = torch.bincount(groups)
    starts = counts.cumsum(0) - counts
    counts, order = counts.sort(descending=True, stable=True)
    values, places = [], []
    for chosen, first, last in _chunks(counts.tolist(), capacity):
        ranks = torch.arange(first, last, device=wanted.device)
        size = counts[chosen, None]
        entries = starts[order[chosen], None] + torch.minimum(ranks, size - 1)
        values.append(compute(order[chosen], columns[entries]).flatten())
        # Padding repeats a group's last row. It goes to a spare slot, or its gradient would count.
        places.append(torch.where(ranks < size, entries, len(columns)).flatten())
    result = values[0].new_zeros(len(columns) + 1)
    return groups, columns, result.index_copy(0, torch.cat(places), torch.cat(values))[:-1]


def _chunks(counts: list[int], capacity: int) -> Iterator[tuple[slice, int, int]]:
    """Ranges of groups, whose sizes descend, each with a range of rows."""
    end = len(counts) if counts[-1] else counts.index(0)
    start = 0
    while start < end:
        rows = counts[start]
        stop = min(end, start + max(1, capacity // (rows + GROUP_OVERHEAD)))
        saved, cut = max(((rows - counts[i]) * (stop - i), i) for i in range(start, stop))
        if saved > CHUNK_OVERHEAD * capacity:
            stop = cut
        for first in range(0, rows, capacity):
            yield slice(start, stop), first, min(first + capacity, rows)
        start = stop
