"""What a run is asked to do. All of the recipe shapes the weights; the rest of the job does not."""

import math
from dataclasses import dataclass
from pathlib import Path

from crosscheck.data.reading import AS_SAVED, Reading


@dataclass(frozen=True)
class Recipe:
    """Each field is the flag of `dualcheck train` with that name."""

    architecture: str
    eps: float  # the radius that is evaluated
    train_eps: float
    norm: str = "inf"
    clip: tuple[float, float] | None = None
    method: str = "dual"
    alpha: str = "crown"
    epochs: int = 10
    ibp_epochs: int = 0
    ramp: tuple[float, float] = (0, 4)
    clean_weight: float = 0.0
    batch_size: int = 50
    rate: float = 2e-3
    weight_decay: float = 0.0
    max_gradient: float = 5.0
    init: str = "bounds"
    epoch_size: int | None = None
    focus: float = 0.0
    shift: float = 0.0
    validation: int = 0
    seed: int = 0
    start_from: str | None = None  # the folder of an earlier run
    batch_norm: bool = False
    freeze_batch_norm: bool = False
    attack_weight: float = 0.0
    combine: str = "margins"
    attack_steps: int = 1
    l1: float = 0.0
    cool_down: float = 0.95  # the last share of the run, over which the rate falls to 0
    random_validation: bool = False

    def __post_init__(self) -> None:
        for name in ("eps", "train_eps", "weight_decay", "l1", "shift", "validation", "seed"):
            self._require(name, 0 <= getattr(self, name) < math.inf, "a finite number, 0 or more")
        for name in ("epochs", "batch_size", "rate", "max_gradient", "epoch_size", "attack_steps"):
            value = getattr(self, name)
            self._require(name, value is None or 0 < value < math.inf, "a positive, finite number")
        self._require("ibp_epochs", 0 <= self.ibp_epochs <= self.epochs, "0 to --epochs")
        for name in ("ibp_epochs", "attack_weight"):
            suits = self.method != "standard" or not getattr(self, name)
            self._require(name, suits, "a robust --method too")
        for name in ("clean_weight", "attack_weight"):
            self._require(name, 0 <= getattr(self, name) <= 1, "a share from 0 to 1")
        self._require("cool_down", 0 < self.cool_down <= 1, "a share above 0, up to 1")
        if self.random_validation and not self.validation:
            raise ValueError("--random-validation holds nothing out; give --validation N too")
        self._require("focus", 0 <= self.focus < 1, "a share from 0 to less than 1")
        self._require(
            "ramp",
            0 <= self.ramp[0] <= self.ramp[1] <= self.epochs,
            "0 <= START <= END <= --epochs",
        )
        if self.batch_norm and self.architecture not in ("mlp", "cnn"):
            raise ValueError(
                f"--batch-norm is for mlp and cnn, not {self.architecture}; leave it out. "
                "An architecture of your own can hold its own BatchNorm"
            )

    def method_in(self, epoch: int) -> str:
        """Epochs count from 1."""
        return "ibp" if epoch <= self.ibp_epochs else self.method

    def _require(self, name: str, holds: bool, remedy: str) -> None:
        if not holds:
            raise ValueError(f"{flag(name)} is {getattr(self, name)}; give {remedy}")


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    data: Path
    out: Path
    select: str | None = None
    pixel_scale: float | None = None
    reading: Reading = AS_SAVED
    mirror: str | None = None  # where to download MNIST from, if at all
    certify_by: str = "crown"
    evaluate: int = 500
    evaluate_last: int | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        for name in ("evaluate", "evaluate_last"):
            count = getattr(self, name)
            if count is not None and count < 1:
                raise ValueError(f"{flag(name)} is {count}; give 1 or more")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
