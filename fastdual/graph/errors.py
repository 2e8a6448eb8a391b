"""The errors that fastdual raises besides plain ValueError, and how it reads those of others."""

import re

# torch, protobuf and C++ each report a failed allocation in the words of another error.
_NO_MEMORY = re.compile(r"can't allocate memory|not enough memory|alloc failed|bad_alloc")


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


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def ran_out_of_memory(error: BaseException | None) -> bool:
    """Whether that is the error, or led to it."""
    while error is not None:
        reported = not isinstance(error, ValueError) and _NO_MEMORY.search(str(error))
        if reported or isinstance(error, MemoryError):
            return True
        error = error.__cause__ or error.__context__
    return False
