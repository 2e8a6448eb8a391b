"""The errors that fastdual raises besides plain ValueError."""


class UnsupportedError(ValueError):
    """The model does something that no dual layer covers. The message names it."""


class CrossedBoundsError(ArithmeticError):
    """A lower bound exceeds its upper bound beyond rounding: a layer or a given box is wrong."""
