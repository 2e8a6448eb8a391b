"""Captures any module with `torch.export`, and lowers the captured program step by step."""

import io
import logging
import operator
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from fastdual.constants import Constant, parameter
from fastdual.errors import UnsupportedError
from fastdual.importers import lowering, module_aten, module_folding, module_state
from fastdual.importers.builder import Builder, Value
from fastdual.importers.module_checks import culprit, first_line
from fastdual.importers.module_run import only_output
from fastdual.importers.module_state import PRECISIONS, describe, qualify

# torch rewrites these as permutations and matrix products.
DECOMPOSED = ("einsum", "tensordot", "inner")


class _Observed(nn.Module):
    """Returns the model's output, and then that of each call of a leaf module, to name them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, list[dict[str, Tensor]]]:
        results: list[dict[str, Tensor]] = []

        def record(path: str, _module: nn.Module, _inputs: Any, result: Any) -> None:
            if isinstance(result, Tensor):
                results.append({path: result.clone()})  # before any in-place op changes it

        with ExitStack() as hooks:
            for path, module in self.model.named_modules():
                if path and all(name == "parametrizations" for name, _ in module.named_children()):
                    hooks.enter_context(module.register_forward_hook(partial(record, path)))
            return only_output(self.model(*(x.clone() for x in inputs))), results


def lower(
    module: nn.Module, examples: tuple[Tensor, ...], inputs: Sequence[Value]
) -> tuple[Value, torch.dtype]:
    """The module's output as a function of `inputs`, and the coarsest dtype on the way there."""
    builder = inputs[0].builder
    with module_state.on_copies(module) as originals:
        names = {id(module_state.look_up(module, name)): name for name in originals}
        program = _capture(module, examples)
        values = _placeholders(program, inputs, names, originals)
    output, labels = _outputs(program, module)
    needed = _ancestors(output)
    for node in program.graph.nodes:
        if node in needed and node not in values:
            values[node] = _lower_node(module, builder, node, values)
        elif node in labels and isinstance(result := values.get(node.args[0]), Value):
            builder.name_result(result, labels[node])
    builder.begin("output", describe("", module))
    single = any(torch.float32 in module_folding.dtypes(n) for n in needed if n.all_input_nodes)
    return lowering.as_value(builder, values[output]), torch.float32 if single else examples[
        0
    ].dtype


def _capture(module: nn.Module, examples: tuple[Tensor, ...]) -> ExportedProgram:
    try:
        with _quiet(), torch.enable_grad():
            program = torch.export.export(_Observed(module), examples, strict=False)
            # This also turns in-place writes, through views too, into pure operations.
            return program.run_decompositions(dict(_decompositions()))
    except Exception as error:
        if "DataDependent" in type(error).__name__:
            raise UnsupportedError(
                f"{culprit(module, error)} has control flow or shapes that depend on the values "
                "of a tensor; make it run the same operations for every input"
            ) from error
        raise UnsupportedError(
            f"torch.export cannot capture {culprit(module, error)}: {first_line(error)}; "
            "write it in plain torch operations"
        ) from error


@cache
def _decompositions() -> dict[Any, Any]:
    table = torch.export.default_decompositions()
    ops = [getattr(torch.ops.aten, name).default for name in DECOMPOSED]
    return {op: table[op] for op in ops}


@contextmanager
def _quiet() -> Iterator[None]:
    """Export warns about its own internals, and prints the whole program when it fails."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous)


def _placeholders(
    program: ExportedProgram,
    inputs: Sequence[Value],
    names: dict[int, str],
    originals: dict[str, Tensor],
) -> dict[Any, Any]:
    stored = {**program.state_dict, **program.constants}
    remaining = iter(inputs)
    values: dict[fx.Node, Value | Constant] = {}
    nodes = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            values[node] = next(remaining)
        elif isinstance(tensor := stored.get(spec.target or ""), Tensor):
            name = names.get(id(tensor), str(spec.target).removeprefix("model."))
            values[node] = parameter(name, originals[name]) if name in originals else _held(tensor)
    return values


def _held(tensor: Tensor) -> Constant:
    """A tensor with no name in the module: a global, or one in a list. Gradients still reach it."""
    return Constant(tensor.detach(), function=lambda: tensor)


def _outputs(program: ExportedProgram, module: nn.Module) -> tuple[fx.Node, dict[fx.Node, str]]:
    """The model's output, and the path of the leaf module behind each recorded result."""
    (returned,) = program.graph.output_node().args
    specs = zip(returned, program.graph_signature.output_specs, strict=True)  # type: ignore[arg-type]
    nodes = [node for node, spec in specs if spec.kind == OutputKind.USER_OUTPUT]
    output, results = program.call_spec.out_spec.unflatten(nodes)
    return output, {node: path for result in results for path, node in result.items()}


def _ancestors(output: fx.Node) -> set[fx.Node]:
    found = {output}
    for node in reversed(output.graph.nodes):
        if node in found:
            found.update(node.all_input_nodes)
    return found


def _lower_node(module: nn.Module, builder: Builder, node: fx.Node, values: dict[Any, Any]) -> Any:
    args: Any = fx.node.map_arg(node.args, values.get)
    kwargs: Any = fx.node.map_arg(node.kwargs, values.get)
    if node.target is operator.getitem:
        return args[0][args[1]]
    if node.op == "get_attr":
        return None  # a branch of torch.cond or the like, which is refused at its call
    op = module_folding.op_name(node.target)
    path, owner = _owner(module, node)
    builder.begin(qualify(path, op), describe(path, owner))
    try:
        module_aten.check(op, node.target, args)
        if not any(isinstance(values[source], Value) for source in node.all_input_nodes):
            return module_folding.fold(node, args, kwargs)
        result = module_aten.lower(op, node, args, kwargs)
        for dtype in module_folding.dtypes(node) if isinstance(result, Value) else ():
            if dtype not in PRECISIONS:
                raise UnsupportedError(f"a cast to {dtype}")
        return result
    except (ValueError, TypeError, RuntimeError) as error:
        detail = f" ({first_line(error)})" if str(error) else ""
        remedy = module_aten.REMEDIES.get(op, module_aten.REMEDY)
        raise UnsupportedError(
            f"'{op}' in {describe(path, owner)} is not supported{detail}; {remedy}"
        ) from error


def _owner(module: nn.Module, node: fx.Node) -> tuple[str, nn.Module]:
    """The innermost submodule that ran `node`. One with several names goes by its first."""
    everywhere = dict(module.named_modules(prefix="model", remove_duplicate=False))
    stack = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    owner = next((everywhere[path] for path in reversed(stack) if path in everywhere), module)
    return next(path for path, other in module.named_modules() if other is owner), owner
