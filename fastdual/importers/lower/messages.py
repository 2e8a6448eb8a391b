"""Other libraries' errors, cut to fit inside a message of ours."""

import re

# torch, protobuf and C++ each report a failed allocation in the words of another error.
_NO_MEMORY = re.compile(r"can't allocate memory|not enough memory|alloc failed|bad_alloc")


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
