"""`trace`: from an `nn.Module` to a graph."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from fastdual.graph.constants import Constant, parameter
from fastdual.graph.dag import Graph
from fastdual.importers.lower import Builder, Operand, Value
from fastdual.importers.lower.outputs import Choice, as_tuple, joined, name_of
from fastdual.importers.passes import finished
from fastdual.importers.torch import cache, checks, sequential, state
from fastdual.importers.torch.forward import Forward
from fastdual.importers.torch.run import Held, Trace, held_name, interleave, with_held

Example = Tensor | tuple[Tensor, ...] | Mapping[str, Tensor]


def trace(module: nn.Module, example: Example, outputs: Choice = None) -> Graph:
    """The graph of `module`, for inputs shaped like `example`.

    example: (batch, *shape), or a tuple of such, or a dict of them by `forward`'s keywords.
    outputs: a name or a position, or a list of them. By default all are flattened and joined.

    The graph reads the module's tensors on every call, so it follows training. Calling `trace`
    again is cheap, and gives a new graph only if the module's structure has changed.
    A boolean or integer input, such as a padding mask, is held at its value: it must be the same
    for all the examples, and the graph takes only the other inputs.
    Raises `UnsupportedError` for what no layer covers, and `ValueError` for a wrong example.
    """
    if not isinstance(module, nn.Module):
        raise ValueError(f"the model is a {type(module).__name__}; pass a torch.nn.Module")
    forward = Forward(tuple(example) if isinstance(example, Mapping) else (), as_tuple(outputs))
    batches, held = _varying_and_held(example)
    examples = tuple(x[:1] for x in batches)
    fixed = tuple((i, x.shape, x.dtype) for i, x in held.items())
    signature = forward, tuple(x.shape for x in examples), fixed
    traces = cache.traces_of(module)
    known = traces.get(signature)
    if known and not known.exported:
        return known.graph(module)
    if known and held:
        known = replace(known, held=held)

    checks.check_submodules(module)
    # What is built here is kept, and a tensor made in inference mode could never be trained on.
    with torch.inference_mode(False), torch.no_grad():
        examples = state.as_module_inputs(module, examples)
        with state.computing_on(examples[0].device):
            # An arbitrary `forward` may read a global, which no fingerprint covers.
            if known is None or not checks.still_agrees(module, known, examples):
                known = traces[signature] = _trace_anew(module, examples, held, forward)
            checks.check_batch_axis(module, known, batches)
    return known.graph(module)


def _varying_and_held(example: Example) -> tuple[list[Tensor], Held]:
    given = tuple(example.values()) if isinstance(example, Mapping) else example
    batches = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not batches or not all(isinstance(x, Tensor) for x in batches):
        raise ValueError("the example must be a (batch, *shape) tensor, or a tuple or dict of them")
    for x in batches:
        if x.dim() == 0 or x.numel() == 0:
            raise ValueError(
                f"the example has shape {tuple(x.shape)}; pass a (batch, *shape) tensor with data"
            )
        if x.is_complex() or not any(other.is_floating_point() for other in batches):
            raise ValueError(f"the example has dtype {x.dtype}; convert it to floating point")
    for x in (x for x in batches if not x.is_floating_point()):
        if any(len(other) != len(x) for other in batches):
            raise ValueError(
                f"an input of dtype {x.dtype} has shape {tuple(x.shape)}; give one row per example"
            )
        if (x != x[0]).any():
            raise ValueError(
                f"an input of dtype {x.dtype} differs between the examples, which only bound, "
                "interval_bound, robust_loss and audit allow; give the examples that share a value"
            )
    if all(x.is_floating_point() for x in batches):
        return list(batches), {}
    with torch.inference_mode(False):
        held = {i: x[:1].clone() for i, x in enumerate(batches) if not x.is_floating_point()}
    return [x for x in batches if x.is_floating_point()], held


def _trace_anew(
    module: nn.Module, examples: tuple[Tensor, ...], held: Held, forward: Forward
) -> Trace:
    training = tuple(path for path, part in module.named_modules() if part.training)
    notes: tuple[str, ...] = ()

    def checked(
        builder: Builder, results: Mapping[str, Operand], precision: torch.dtype, exported: bool
    ) -> Trace:
        output, outputs = joined(builder, results)
        graph = replace(finished(output, precision), outputs=outputs, notes=notes)
        draft = Trace(graph, precision, exported, training, held, forward)
        return replace(draft, batched=checks.compare(module, draft, examples))

    if len(examples) == 1 and not held and forward == Forward() and sequential.is_plain(module):
        # On any failure the general path has the last word, and explains it.
        with suppress(ValueError, RuntimeError, IndexError, TypeError):
            output = sequential.lower(module, _start(examples, held, forward)[0], examples[0])
            return checked(output.builder, {name_of(()): output}, examples[0].dtype, exported=False)

    arguments = with_held(examples, held)
    notes = checks.check_run(module, arguments, forward)
    # Importing torch.export's machinery takes seconds, which plain models never pay.
    from fastdual.importers.torch import export

    constants = {position: parameter(held_name(position), x) for position, x in held.items()}
    inputs = _start(examples, held, forward)
    operands: tuple[Value | Constant, ...] = interleave(inputs, constants)
    results, precision = export.lower(module, arguments, operands, forward)
    return checked(inputs[0].builder, results, precision, exported=True)


def _start(examples: tuple[Tensor, ...], held: Held, forward: Forward) -> list[Value]:
    builder = Builder()
    positions = [i for i in range(len(examples) + len(held)) if i not in held]
    names = ["input"] if len(examples) == 1 else [f"input{i}" for i in positions]
    if forward.keywords:
        names = [forward.keywords[i] for i in positions]
    pairs = zip(names, examples, strict=True)
    return [builder.input(name, tuple(x.shape[1:]), tuple(x.shape)) for name, x in pairs]
