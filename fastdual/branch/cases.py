"""What a search minimises. A case's value at a point is its largest term, row·output + offset."""

import math
from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """Some cases as dense tensors. All the cases on one line belong to one region."""

    regions: Tensor  # (lines,)
    cases: Tensor  # (lines, cases); a short line repeats its last
    rows: Tensor  # (lines, rows, outputs), the distinct rows of each line
    terms: Tensor  # (lines, cases, terms), as positions among those rows
    offsets: Tensor  # (lines, cases, terms)

    def pick(self, lines: Tensor | slice) -> "Batch":
        return Batch(*(part[lines] for part in self))

    def alone(self, lines: Tensor, columns: Tensor) -> "Batch":
        """A line for each of these cases, whose rows are its terms' in order."""
        terms = self.terms[lines, columns]
        return Batch(
            self.regions[lines],
            self.cases[lines, columns, None],
            self.rows[lines[:, None], terms],
            terms.new_tensor(range(terms.shape[1])).expand_as(terms)[:, None],
            self.offsets[lines, columns, None],
        )

    def by_term(self, by_row: Tensor) -> Tensor:
        """From a number for each row, that of each term with its offset."""
        gathered = by_row.gather(1, self.terms.flatten(1)).view(self.terms.shape)
        return gathered + self.offsets.to(gathered)

    def by_case(self, by_row: Tensor) -> Tensor:
        return self.by_term(by_row).amax(2)

    def values(self, outputs: Tensor) -> Tensor:
        """Each case's value, given one output of the network for each line. NaN counts as +∞."""
        by_row = (self.rows.to(outputs) * outputs.reshape(len(outputs), 1, -1)).sum(2)
        return self.by_case(by_row).nan_to_num(math.inf, math.inf, -math.inf)
