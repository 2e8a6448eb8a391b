"""A user's own code, named on the command line as `module:function` or `file.py:function`."""

import importlib
import runpy
from collections.abc import Iterable
from typing import Any


def load_function(
    spec: str, kind: str, built_in: Iterable[str], parameters: str, also: tuple[type, ...] = ()
) -> Any:
    """Run the file or import the module. `also` has the types that may stand for a function.

    The other arguments say in an error what was expected.
    """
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
    function = names.get(name)
    if not (callable(function) or isinstance(function, also)):
        raise ValueError(f"{source} has no function {name!r}; define {name}({parameters}) in it")
    return function


def one_line(error: Exception) -> str:
    return " ".join([f"{type(error).__name__}:", *str(error).split()])
