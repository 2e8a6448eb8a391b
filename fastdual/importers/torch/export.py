"""Captures any module with `torch.export`, and lowers the captured program step by step."""

import inspect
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
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from fastdual.graph.constants import Constant, parameter
from fastdual.graph.errors import UnsupportedError, first_line
from fastdual.importers.lower import Builder, Value, lowering
from fastdual.importers.lower.builder import reachable
from fastdual.importers.torch import aten, folding, fourier, jumps, linear, registered, state
from fastdual.importers.torch.checks import culprit, mutation_error
from fastdual.importers.torch.forward import Forward
from fastdual.importers.torch.moves import MOVES, RESHAPES
from fastdual.importers.torch.state import PRECISIONS, describe, qualify

# torch rewrites these as it exports, so their layers go by their steps, such as `bmm`. Any other op
# that has no lowering is decomposed when its turn comes, and keeps its own name.
DECOMPOSED = ("einsum", "tensordot", "inner", "outer")
CONTROL_FLOW = ("cond", "while_loop")
DATA_DEPENDENT = (
    "has control flow or shapes that depend on the values of a tensor; "
    "make it run the same operations for every input"
)
_decompositions = cache(torch.export.default_decompositions)


class _DataAsDetach(TorchFunctionMode):
    """Export loses track of `tensor.data`, which older models use for `tensor.detach()`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads_data = getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__get__"
        return args[0].detach() if reads_data else func(*args, **(kwargs or {}))


class _Observed(nn.Module):
    """Returns the model's outputs, and then that of each call of a leaf module, to name them."""

    def __init__(self, model: nn.Module, calling: Forward) -> None:
        super().__init__()
        self.model, self.calling = model, calling

    def forward(self, *inputs: Tensor) -> tuple[dict[str, Tensor], list[dict[str, Tensor]]]:
        results: list[dict[str, Tensor]] = []

        def record(path: str, _module: nn.Module, _inputs: Any, result: Any) -> None:
            if isinstance(result, Tensor):
                results.append({path: result.clone()})  # before any in-place op changes it

        with _DataAsDetach(), ExitStack() as hooks:
            for path, module in self.model.named_modules():
                if path and all(name == "parametrizations" for name, _ in module.named_children()):
                    hooks.enter_context(module.register_forward_hook(partial(record, path)))
                if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder):
                    hook = _without_causal_guess
                    hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            result = self.calling.call(self.model, [x.clone() for x in inputs])
        return self.calling.chosen(result)[0], results


def _without_causal_guess(stack: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A pre-hook. Unless told, a stack compares its mask with the causal one, which export cannot.

    The answer only picks a faster kernel, so "no" changes nothing.
    """
    call = inspect.signature(stack.forward).bind(*args, **kwargs)
    for hint in ("is_causal", "tgt_is_causal"):
        if hint in call.signature.parameters and call.arguments.get(hint) is None:
            call.arguments[hint] = False
    return call.args, call.kwargs


def lower(
    module: nn.Module,
    examples: tuple[Tensor, ...],
    inputs: Sequence[Value | Constant],
    forward: Forward,
) -> tuple[dict[str, Value | Constant], torch.dtype]:
    """The module's outputs as functions of `inputs`, and the coarsest dtype on the way there."""
    builder = lowering.builder_of(*inputs)
    marked = registered.marked(module, examples, forward)
    with marked as calls, state.on_copies(module) as originals:
        program, made = _capture(module, examples, forward)
    values = _placeholders(program, inputs, originals, made)
    outputs, labels = _outputs(program)
    needed = reachable(outputs.values(), lambda n: n.all_input_nodes)
    owners = _owners(module, program)
    _check_program(module, program, owners)
    for node in program.graph.nodes:
        if node in needed and folding.op_name(node.target) == registered.MARKER:
            marker: Any = fx.node.map_arg(node.args, values.get)
            values[node] = calls[marker[2]].lower(builder, marker[0])
        elif node in needed and node not in values:
            values[node] = _lower_node(builder, node, values, *owners[node])
        elif node in labels and isinstance(result := _recorded(node, values), Value):
            builder.name_result(lowering.reshape(result, node.meta["val"].shape), labels[node])
    if any(isinstance(values[node], fourier.Complex) for node in outputs.values()):
        raise UnsupportedError(f"forward returns complex values; {fourier.REMEDY}")
    builder.begin("output", describe("", module))
    single = any(torch.float32 in folding.dtypes(n) for n in needed if n.all_input_nodes)
    own = next(x.dtype for x in examples if x.is_floating_point())
    return {name: values[node] for name, node in outputs.items()}, torch.float32 if single else own


def _capture(
    module: nn.Module, examples: tuple[Tensor, ...], forward: Forward
) -> tuple[ExportedProgram, set[Tensor]]:
    """The program, and those of its tensors that `forward` makes itself, as by `torch.tensor`."""
    ops = [getattr(torch.ops.aten, name).default for name in DECOMPOSED]
    try:
        with _quiet(), torch.enable_grad():
            program = torch.export.export(_Observed(module, forward), examples, strict=False)
            made = _made_in_forward(program)
            # This also turns in-place writes, through views too, into pure operations.
            return registered.decomposed(program, {op: _decompositions()[op] for op in ops}), made
    except Exception as error:
        if "DataDependent" in type(error).__name__:
            raise UnsupportedError(f"{culprit(module, error)} {DATA_DEPENDENT}") from error
        raise UnsupportedError(
            f"torch.export cannot capture {culprit(module, error)}: {first_line(error)}; "
            "write it in plain torch operations"
        ) from error


def _made_in_forward(program: ExportedProgram) -> set[Any]:
    names = program.graph_signature.inputs_to_lifted_tensor_constants
    return {
        program.constants[names[node.name]]
        for node in program.graph.nodes
        if node.name in names and all(folding.op_name(u.target) == "lift_fresh" for u in node.users)
    }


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


def _check_program(
    module: nn.Module, program: ExportedProgram, owners: dict[fx.Node, tuple[str, nn.Module]]
) -> None:
    # The example alone may happen to change nothing, as with a running maximum.
    for name in program.graph_signature.buffers_to_mutate.values():
        raise mutation_error(module, name.removeprefix("model."))
    for node in program.graph.nodes:
        if folding.op_name(node.target) in CONTROL_FLOW and node.op == "call_function":
            raise UnsupportedError(f"{describe(*owners[node])} {DATA_DEPENDENT}")


def _placeholders(
    program: ExportedProgram,
    inputs: Sequence[Value | Constant],
    tensors: dict[str, Tensor],
    made: set[Tensor],
) -> dict[Any, Any]:
    remaining = iter(inputs)
    values: dict[fx.Node, Value | Constant] = {}
    nodes = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        target = str(spec.target)
        if spec.kind == InputKind.USER_INPUT:
            values[node] = next(remaining)
        elif (name := target.removeprefix("model.")) in tensors:
            values[node] = parameter(name, tensors[name])
        elif isinstance(unnamed := program.constants.get(target), Tensor):
            # A global, or a tensor in a list, may yet be edited, and so must not pass for fixed.
            example = unnamed.detach()
            values[node] = Constant(example, function=None if unnamed in made else example.detach)
    return values


def _outputs(program: ExportedProgram) -> tuple[dict[str, fx.Node], dict[fx.Node, str]]:
    """The model's outputs, and the path of the leaf module behind each recorded result."""
    returned: Any = program.graph.output_node().args[0]
    specs = zip(returned, program.graph_signature.output_specs, strict=True)
    nodes = [node for node, spec in specs if spec.kind == OutputKind.USER_OUTPUT]
    outputs, results = program.call_spec.out_spec.unflatten(nodes)
    return outputs, {node: path for result in results for path, node in result.items()}


def _recorded(record: fx.Node, values: dict[Any, Any]) -> Any:
    """What `record` copied. After an in-place op, that is behind views that nothing else reads."""
    node = record.all_input_nodes[0]
    while node not in values and folding.op_name(node.target) in RESHAPES:
        node = node.all_input_nodes[0]
    return values.get(node)


def _lower_node(
    builder: Builder, node: fx.Node, values: dict[Any, Any], path: str, owner: nn.Module
) -> Any:
    args: Any = fx.node.map_arg(node.args, values.get)
    kwargs: Any = fx.node.map_arg(node.kwargs, values.get)
    if node.target is operator.getitem:
        if args[1] < len(args[0]):
            return args[0][args[1]]
        source = folding.op_name(node.all_input_nodes[0].target)
        raise UnsupportedError(
            f"the indices of '{source}' in {describe(path, owner)} depend on the input; "
            "use only its values"
        )
    op = folding.op_name(node.target)
    name = aten.public_name(op)
    step = "fourier" if op == "select" and aten.is_complex(node, args) else name
    builder.begin(qualify(path, step), describe(path, owner))
    try:
        return _result(node, args, kwargs)
    except (ValueError, TypeError, RuntimeError) as error:
        cause = first_line(error) if str(error) else ""
        remedy = fourier.REMEDY if aten.is_complex(node, args) else None
        if (dtypes := folding.dtypes(node)) and set(dtypes) <= set(aten.INTEGERS):
            remedy = aten.INTEGER_REMEDY
        elif name == "to" and dtypes == [torch.bool]:
            remedy = "if that is a mask among the inputs, give it as a boolean or integer tensor"
        raise aten.refusal(name, describe(path, owner), cause, remedy) from error


def _result(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Fold a call on constants. Lower any other by our table, or else by torch's decomposition."""
    op = folding.op_name(node.target)
    if _is_random(node) and "attention" not in op:
        raise UnsupportedError("it is random")
    if not folding.leaves((args, kwargs), Value | fourier.Complex):
        return folding.fold(node, args, kwargs, aten.is_continuous(op, args, kwargs))
    if aten.is_complex(node, args):
        result = fourier.lower(op, *args, **kwargs)
    elif op not in jumps.READ_BOOLEANS and _reads_comparison(node, args, kwargs):
        raise UnsupportedError("it takes a comparison of activations, so cast that to float first")
    elif own := registered.op_of_function(op):
        result = registered.lower_function(own, node, args, kwargs)
    elif op in MOVES:
        result = MOVES[op](node, *args, **kwargs)
    elif op in linear.LOWERINGS:
        result = linear.LOWERINGS[op](node, *args, **kwargs)
    elif op in aten.ON_ARGUMENTS:
        result = aten.lower(op, node, args, kwargs)
    elif aten.public_name(op) in aten.REMEDIES:
        raise UnsupportedError
    else:
        result = _by_decomposition(node, folding.leaves((args, kwargs), Value | Constant))
    if isinstance(result, Value):
        _check_type(op, node)
    return result


def _reads_comparison(node: fx.Node, args: Any, kwargs: Any) -> bool:
    sources = folding.leaves((node.args, node.kwargs), fx.Node)
    operands = folding.leaves((args, kwargs), Value | Constant)
    pairs = zip(sources, operands, strict=True)
    return any(isinstance(x, Value) and torch.bool in folding.dtypes(n) for n, x in pairs)


def _check_type(op: str, node: fx.Node) -> None:
    """The graph holds only real numbers. They can stand for floats, and for some booleans."""
    given = [dtype for source in node.all_input_nodes for dtype in folding.dtypes(source)]
    keeps_booleans = op in jumps.KEEP_BOOLEANS and set(given) == {torch.bool}
    for dtype in folding.dtypes(node):
        is_boolean = dtype == torch.bool and (keeps_booleans or op in jumps.COMPARISONS)
        if dtype not in PRECISIONS and not is_boolean:
            raise UnsupportedError(f"a cast to {dtype}")


def _by_decomposition(node: fx.Node, operands: list[Value | Constant]) -> Any:
    """torch defines many ops by simpler ones, so those need no lowering of their own."""
    arguments = node.args, node.kwargs

    def call(*tensors: Tensor) -> Any:
        args, kwargs = folding.substitute(arguments, fx.Node, partial(next, iter(tensors)))
        result = _decompositions()[node.target](*args, **kwargs)
        return result if isinstance(result, Tensor) else tuple(result)

    examples = [source.meta["val"] for source in folding.leaves(arguments, fx.Node)]
    try:
        # Steps that torch takes in C++ show only in a trace, so their writes go in a second one.
        traced = make_fx(call, tracing_mode="fake")(*examples)
        steps = make_fx(torch.func.functionalize(traced), tracing_mode="fake")(*examples).graph
    except Exception as error:  # It has none for this op, or for these arguments.
        raise UnsupportedError from error
    steps.eliminate_dead_code()
    values: dict[Any, Any] = dict(zip(steps.find_nodes(op="placeholder"), operands, strict=True))
    try:
        with lowering.builder_of(*operands).one_step():
            for step in steps.nodes:
                args, kwargs = fx.node.map_arg((step.args, step.kwargs), values.__getitem__)
                if step.target is operator.getitem:
                    values[step] = args[0][args[1]]
                elif step.op == "call_function" and step.target is not node.target:
                    values[step] = _result(step, args, kwargs)
        return fx.node.map_arg(steps.output_node().args[0], values.__getitem__)
    except (LookupError, UnsupportedError) as error:
        raise UnsupportedError from error  # The user wrote the op itself, and not its steps.


def _is_random(node: fx.Node) -> bool:
    """torch also tags the ops that are random only in training mode, or only with dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = folding.named_arguments(node, node.args, node.kwargs)
    return not any(given.get(name) == 0 for name in ("train", "training", "dropout"))


def _owners(module: nn.Module, program: ExportedProgram) -> dict[fx.Node, tuple[str, nn.Module]]:
    """The innermost submodule that ran each node. One with several names goes by its first."""
    everywhere = dict(module.named_modules(prefix="model", remove_duplicate=False))
    first_paths = {submodule: path for path, submodule in module.named_modules()}
    owners = {}
    for node in program.graph.nodes:
        stack = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        owner = next((everywhere[path] for path in reversed(stack) if path in everywhere), module)
        owners[node] = first_paths[owner], owner
    return owners
