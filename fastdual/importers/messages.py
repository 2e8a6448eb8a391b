"""Other libraries' errors, cut to fit inside a message of ours."""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
