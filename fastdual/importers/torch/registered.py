"""Makes one node of each call of a module or function that a user has registered."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from fastdual.graph.constants import Constant, parameter
from fastdual.graph.errors import UnsupportedError
from fastdual.graph.tensors import Shape
from fastdual.importers.lower import Builder, Value, lowering
from fastdual.importers.torch import state
from fastdual.importers.torch.folding import dtypes, leaves, named_arguments, op_name, substitute
from fastdual.importers.torch.forward import Forward
from fastdual.layers.registry import newest_op

MARKER = "registered_call"


def op_of_module(module: nn.Module) -> str | None:
    """A subclass may compute something else, so only the type itself counts."""
    return newest_op(lambda entry: entry.module is type(module))


def op_of_function(name: str) -> str | None:
    return newest_op(lambda entry: entry.function == name)


@dataclass(frozen=True)
class Call:
    """One call of a registered module, as a real run showed it."""

    path: str
    module: nn.Module
    tensors: tuple[str, ...]  # the names of the arguments that are tensors
    options: dict[str, Any]  # the other arguments
    shape: Shape
    in_place: bool

    @classmethod
    def observe(cls, path: str, module: nn.Module, args: Any, kwargs: Any, result: Any) -> "Call":
        arguments = _by_name(type(module).forward, module, args, kwargs)
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
        options = {name: x for name, x in arguments.items() if name not in tensors}
        if not (tensors and isinstance(result, Tensor) and all(map(_is_plain, options.values()))):
            raise UnsupportedError(
                f"{state.describe(path, module)} is registered as one layer; "
                "make it take tensors, numbers and strings, and return one tensor"
            )
        in_place = result is next(iter(tensors.values()))
        return cls(path, module, tuple(tensors), options, tuple(result.shape), in_place)

    def lower(self, builder: Builder, operands: list[Value | Constant]) -> Value:
        op = op_of_module(self.module)
        assert op is not None
        builder.begin(self.path or op, state.describe(self.path, self.module))
        weights = {
            name: parameter(state.qualify(self.path, name), tensor)
            for name, tensor in state.named_tensors(self.module)
        }
        inputs = []
        for name, x in zip(self.tensors, operands, strict=True):
            if isinstance(x, Constant) and not x.example.is_floating_point():
                weights[name] = x
            else:
                inputs.append(lowering.as_value(builder, x))
        options = {
            name: value
            for name, value in vars(self.module).items()
            if name[0] != "_" and name != "training" and _is_plain(value)
        }
        return builder.add(op, inputs, self.shape, weights, **(options | self.options))


def lower_function(op: str, node: fx.Node, args: Any, kwargs: Any) -> Value:
    """Activations become the inputs, other tensors the weights, and the rest the options."""
    given = named_arguments(node, args, kwargs)
    inputs = [x for x in given.values() if isinstance(x, Value)]
    weights = {name: x for name, x in given.items() if isinstance(x, Constant)}
    options = {name: x for name, x in given.items() if not isinstance(x, Value | Constant)}
    if not isinstance(node.meta["val"], Tensor) or not inputs:
        raise UnsupportedError("a registered function takes tensors, not lists, and returns one")
    return inputs[0].builder.add(op, inputs, node.meta["val"].shape, weights, **options)


@contextmanager
def marked(
    model: nn.Module, examples: tuple[Tensor, ...], forward: Forward
) -> Iterator[list[Call]]:
    """Within this, each registered submodule only leaves a marker with its call's number.

    Export never sees their `forward`, which may therefore be any Python.
    """
    calls: list[Call] = []
    found = {module: path for path, module in model.named_modules() if op_of_module(module)}
    running: list[nn.Module] = []

    def observe(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        running.append(module)
        result = type(module).forward(module, *args, **kwargs)
        if len(running) == 1:  # not inside another registered module
            calls.append(Call.observe(found[module], module, args, kwargs, result))
        running.pop()
        return result

    def mark(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        number, call = next(remaining)
        arguments = _by_name(type(module).forward, module, args, kwargs)
        tensors = [arguments[name] for name in call.tensors]
        result: Tensor = _marker()(tensors, call.shape, number)
        return tensors[0].copy_(result) if call.in_place else result

    if found:
        with state.on_copies(model):
            for module in found:
                module.forward = partial(observe, module)
            forward.call(model, [x.clone() for x in examples])
    remaining = enumerate(calls)
    with state.preserved(model):
        for module in found:
            module.forward = partial(mark, module)
        yield calls


def decomposed(program: Any, table: dict[Any, Any]) -> Any:
    """`run_decompositions`, which takes some functions apart unasked: registered ones hide."""
    hidden = []
    for node in program.graph.nodes:
        schema, traced = getattr(node.target, "_schema", None), node.meta.get("val")
        pure = schema and not schema.is_mutable and not any(r.alias_info for r in schema.returns)
        if pure and op_of_function(op_name(node.target)) and _keeps_dtype(node):
            hidden.append((node.target, node.args, node.kwargs))
            tensors = leaves((node.args, node.kwargs), fx.Node)
            node.target = _marker()
            node.args, node.kwargs = (tensors, list(traced.shape), -len(hidden)), {}
    if hidden:
        program.graph_module.recompile()
    program = program.run_decompositions(table)
    for node in program.graph.nodes:
        if op_name(node.target) == MARKER and node.args[2] < 0:
            node.target, *arguments = hidden[-1 - node.args[2]]
            operands = partial(next, iter(node.args[0]))
            node.args, node.kwargs = substitute(arguments, fx.Node, operands)
    return program


def _keeps_dtype(node: fx.Node) -> bool:
    """Whether a marker can stand for it: one result, in the dtype of its first argument."""
    result, first = node.meta.get("val"), node.all_input_nodes[:1]
    floating = isinstance(result, Tensor) and result.is_floating_point()
    return floating and bool(first) and dtypes(first[0]) == dtypes(node)


@cache
def _marker() -> Callable[..., Tensor]:
    def result(tensors: list[Tensor], shape: list[int], number: int) -> Tensor:
        return next(x for x in tensors if x.is_floating_point()).new_zeros(shape)

    torch.library.custom_op(f"fastdual::{MARKER}", result, mutates_args=()).register_fake(result)
    overload: Callable[..., Tensor] = getattr(torch.ops.fastdual, MARKER).default
    return overload


def _by_name(forward: Any, module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call, with the defaults. Those of `*inputs` are inputs0, inputs1, …"""
    call = inspect.signature(forward).bind(module, *args, **kwargs)
    call.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in list(call.arguments.items())[1:]:
        kind = call.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            named |= {f"{name}{index}": item for index, item in enumerate(value)}
        else:
            named |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return named


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)
