"""What `solve` asks of a method that steps towards the optimum of a condensed LP."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor


class Iteration(ABC):
    # The attributes that start with the axis of examples, and with those of examples and rows.
    per_example: ClassVar[tuple[str, ...]]
    per_row: ClassVar[tuple[str, ...]]

    @abstractmethod
    def step(self) -> None:
        """One step, during which the host never waits for the device."""

    @abstractmethod
    def hints(self) -> tuple[Tensor, Tensor, Tensor]:
        """ν, t and y."""

    def keep(self, examples: Tensor, rows: Tensor) -> None:
        """Go on with these examples, and these rows (examples, count) of each."""
        if len(examples) < len(getattr(self, self.per_row[0])):
            for name in self.per_example:
                setattr(self, name, getattr(self, name)[examples])
        for name in self.per_row:
            setattr(self, name, getattr(self, name)[examples[:, None], rows])
