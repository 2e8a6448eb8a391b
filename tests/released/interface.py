"""Describes what CONTRIBUTING calls public, as plain data that two versions can be compared by."""

import dataclasses
import importlib
import inspect
from collections.abc import Mapping
from enum import Enum, EnumType
from types import SimpleNamespace
from typing import get_args, get_type_hints

import typer

from crosscheck import cli
from crosscheck.testing import plugin

PACKAGES = [
    "fastdual",
    "fastdual.layers",
    "fastdual.models",
    "exact",
    "crosscheck",
    "crosscheck.testing",
]
OPERATORS = ("__bool__", "__call__", "__getitem__", "__iter__", "__len__")


def interface(is_documented=lambda member: True):
    """A description of each name, member, command, flag, fixture and pytest option, by name."""
    entries = {}
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in module.__all__:
            value = getattr(module, name)
            entries[f"{package}.{name}"] = described(value)
            for member, description in _members(value) if inspect.isclass(value) else ():
                if member in OPERATORS or is_documented(member):
                    entries[f"{package}.{name}.{member}"] = description
    return entries | dict(_commands()) | dict(_plugin())


def described(value):
    if inspect.isclass(value):
        bases = [base.__name__ for base in value.__mro__[1:] if _is_public_base(base)]
        # The constructor of an exception that defines none has no signature.
        is_built_in = issubclass(value, BaseException) and not inspect.isfunction(value.__init__)
        return {"bases": bases} | ({} if is_built_in else {"arguments": _arguments(value)})
    if callable(value):
        return {"arguments": _arguments(value)}
    return {"holds": list(value)} if isinstance(value, Mapping | tuple) else {}


def breaks(released, today):
    """How today's description of one entry fails a caller who relies on the released one."""
    for key, old in released.items():
        if key not in today:
            yield f"has no {key} any more"
        elif key == "arguments":
            yield from _broken_arguments(old, today[key])
        elif key == "requires":
            yield from (f"now requires {item}" for item in today[key] if item not in old)
        elif isinstance(old, list):
            yield from (f"lost {item!r} from its {key}" for item in old if item not in today[key])
        elif old != today[key]:
            yield f"changed its {key} from {old!r} to {today[key]!r}"


def _broken_arguments(released, today):
    """Each argument is [name, kind] or [name, kind, default]."""
    by_name = {name: (position, *rest) for position, (name, *rest) in enumerate(today)}
    for position, (name, kind, *default) in enumerate(released):
        if name not in by_name:
            yield f"lost the argument {name}"
            continue
        new_position, new_kind, *new_default = by_name.pop(name)
        if new_kind != kind and (new_kind != "either" or kind.startswith("*")):
            yield f"takes {name} as {new_kind}, not as {kind}"
        elif kind in ("either", "positional", "*") and new_position != position:
            yield f"moved the argument {name}"
        if default and default != new_default:
            yield f"changed the default of {name}"
    for name, (_, kind, *default) in by_name.items():
        if not default and not kind.startswith("*"):
            yield f"requires the new argument {name}"


def _arguments(function):
    kinds = {
        inspect.Parameter.POSITIONAL_ONLY: "positional",
        inspect.Parameter.POSITIONAL_OR_KEYWORD: "either",
        inspect.Parameter.VAR_POSITIONAL: "*",
        inspect.Parameter.KEYWORD_ONLY: "keyword",
        inspect.Parameter.VAR_KEYWORD: "**",
    }
    return [
        [one.name, kinds[one.kind], *([] if one.default is one.empty else [_shown(one.default)])]
        for one in inspect.signature(function).parameters.values()
    ]


def _shown(default):
    if isinstance(default, Enum):
        default = default.value
    return default.__name__ if callable(default) else repr(default)


def _is_ours(cls):
    return cls.__module__.partition(".")[0] in PACKAGES


def _is_public_base(cls):
    if _is_ours(cls):
        return any(cls.__name__ in importlib.import_module(name).__all__ for name in PACKAGES)
    return cls.__name__ in ("Module", "tuple") or issubclass(cls, Exception)


def _members(cls):
    names = {name for base in cls.__mro__ if _is_ours(base) for name in vars(base)}
    fields = {one.name for one in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
    for name in sorted(names.union(fields)):
        if name in OPERATORS or not name.startswith("_"):
            member = None if name in fields else getattr(cls, name)
            # A field may become a property, since both are read alike.
            yield name, described(member) if inspect.isroutine(member) else {"read": True}


def _commands():
    root = typer.main.get_command(cli.app)
    commands = {f"dualcheck {name}": command for name, command in root.commands.items()}
    for name, command in {"dualcheck": root, **commands}.items():
        types = get_type_hints(command.callback)
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        options = [one for one in command.params if one.param_type_name == "option"]
        required = [one.opts[0] for one in options if one.required]
        required += [f"argument {i}" for i, one in enumerate(arguments) if one.required]
        yield name, {"requires": required}
        for position, argument in enumerate(arguments):
            yield f"{name} argument {position}", _parameter(argument, types[argument.name])
        for option in options:
            for flag in (*option.opts, *option.secondary_opts):
                yield f"{name} {flag}", _parameter(option, types[option.name])


def _parameter(parameter, annotation):
    is_flag = getattr(parameter, "is_flag", False)
    description = {"values": 0 if is_flag else parameter.nargs}
    if parameter.multiple:
        description["repeats"] = True
    if not parameter.required:
        description["default"] = _shown(parameter.default)
    for kind in (annotation, *get_args(annotation)):
        if isinstance(kind, EnumType):
            description["choices"] = [choice.value for choice in kind]
    return description


def _plugin():
    options = {}
    group = SimpleNamespace(addoption=lambda flag, **settings: options.update({flag: settings}))
    plugin.pytest_addoption(SimpleNamespace(getgroup=lambda name: group))
    for flag, settings in options.items():
        yield f"pytest {flag}", {"default": _shown(settings.get("default"))}
    for name, value in vars(plugin).items():
        if type(value).__name__ == "FixtureFunctionDefinition":
            yield f"pytest fixture {name}", {}
