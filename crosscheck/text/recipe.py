"""What a run on text is asked to do. It needs no torch."""

from dataclasses import dataclass

from crosscheck.common.limits import MAX_WIDTH, MAX_WORDS
from crosscheck.train.recipe import Recipe


@dataclass(frozen=True)
class TextRecipe(Recipe):
    """A radius is the share of the way from a word's embedding to its substitutes'."""

    eps: float = 1.0
    train_eps: float = 1.0
    method: str = "ibp"
    epochs: int = 4
    ramp: tuple[float, float] = (0, 0)
    batch_size: int = 64
    rate: float = 0.01
    budget: int | None = None
    width: int = 16
    max_words: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        require_budget(self.budget)
        self._require("width", 1 <= self.width <= MAX_WIDTH, f"1 to {MAX_WIDTH}")
        self._require("max_words", 1 <= self.max_words <= MAX_WORDS, f"1 to {MAX_WORDS}")


def require_budget(budget: int | None) -> None:
    if budget is not None and budget < 0:
        raise ValueError(f"--budget is {budget}; give 0 or more words, or leave it out for any")
