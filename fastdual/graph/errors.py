"""The errors that fastdual raises besides plain ValueError."""


class UnsupportedError(ValueError):
    """The model does something that no dual layer covers. The message names it."""


class CrossedBoundsError(ArithmeticError):
    """A lower bound exceeds its upper bound beyond rounding: a layer or a given box is wrong."""

    def __init__(self, layer: str, excess: float) -> None:
        super().__init__(layer, excess)
        self.layer, self.excess = layer, excess

    def __str__(self) -> str:
        return (
            f"a lower bound of layer '{self.layer}' exceeds its upper bound by {self.excess:.3g}: "
            "a dual layer or a supplied box is unsound; crosscheck.check can find which"
        )
