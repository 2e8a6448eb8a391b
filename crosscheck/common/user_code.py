"""A user's own code, named on the command line as `module:function` or `file.py:function`."""

import importlib
import runpy
from collections.abc import Callable, Iterable


def load_function(spec: str, kind: str, built_in: Iterable[str], parameters: str) -> Callable:
    """Run the file or import the module. The other arguments say in an error what was expected."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise ValueError(
            f"{spec!r} is no {kind}; give one of {', '.join(built_in)}, "
            "module:function or file.py:function"
        )
    try:
        is_file = source.endswith(".py")
        names = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    except Exception as error:
        raise ValueError(
            f"the {kind} {spec!r} does not load ({one_line(error)}); "
            "give a working file.py, or a module that is installed"
        ) from error
    if not callable(function := names.get(name)):
        raise ValueError(f"{source} has no function {name!r}; define {name}({parameters}) in it")
    return function


def one_line(error: Exception) -> str:
    return " ".join([f"{type(error).__name__}:", *str(error).split()])
