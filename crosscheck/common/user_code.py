"""A user's own code, named on the command line as `module:function` or `file.py:function`."""

import importlib
import runpy
from typing import Any


def names_in(source: str) -> dict[str, Any]:
    """Run the file or import the module, and return what it defines."""
    is_file = source.endswith(".py")
    return runpy.run_path(source) if is_file else vars(importlib.import_module(source))
