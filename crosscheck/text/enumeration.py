"""The last stage for word substitutions: a region of few sentences is decided one by one."""

from collections.abc import Iterator
from itertools import combinations, islice, product

import torch
from torch import Tensor

import fastdual
from crosscheck.decide.goal import Batch
from crosscheck.decide.search import Search
from fastdual.regions import Substitutions


def enumerate_sentences(search: Search, most: int) -> None:
    """It takes the regions of at most `most` sentences. Each sentence gets an outward bound."""
    regions = search.goal.region
    assert isinstance(regions, Substitutions)
    for batch in search.batches():
        for line, number in enumerate(batch.regions.tolist()):
            words = torch.cat([regions.x[number, :, None], regions.options[number]], 1)
            choices = [*islice(_choices(words, int(regions.budget[number])), most + 1)]
            if len(choices) <= most:
                _decide(search, batch.pick(slice(line, line + 1)), words, torch.tensor(choices))


def _choices(words: Tensor, budget: int) -> Iterator[list[int]]:
    """For each sentence, the option that each position takes. 0 is the position's own word."""
    repeats = (words[:, :, None] == words[:, None]).all(3).tril(-1).any(2).tolist()
    options = [[i for i in range(1, len(own)) if not own[i]] for own in repeats]
    free = [position for position, own in enumerate(options) if own]
    for count in range(min(budget, len(free)) + 1):
        for positions in combinations(free, count):
            for taken in product(*(options[position] for position in positions)):
                changes = dict(zip(positions, taken, strict=True))
                yield [changes.get(position, 0) for position in range(len(words))]


def _decide(search: Search, line: Batch, words: Tensor, choices: Tensor) -> None:
    goal, lower = search.goal, []
    for part in choices.split(goal.lines_at_once(line.cases.shape[1])):
        points = words[torch.arange(len(words)), part]
        lines = line.pick(part.new_zeros(len(part)))
        search.try_points(lines, points)
        if not search.open[line.cases].any():
            return
        box = fastdual.Box(points, points)
        found = fastdual.interval_bound(goal.graph, box, lines.rows, outward=True)
        lower.append(lines.by_case(found.lower))
    search.prove(line.cases, torch.cat(lower).amin(0))
