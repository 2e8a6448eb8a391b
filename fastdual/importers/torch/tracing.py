"""`trace`: from an `nn.Module` to a graph."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from fastdual.graph.constants import Constant, parameter
from fastdual.graph.dag import Graph
from fastdual.importers.lower import LONE_ERF, Builder, Value
from fastdual.importers.lower.builder import unbound
from fastdual.importers.passes import simplified
from fastdual.importers.torch import aten, cache, checks, sequential, state
from fastdual.importers.torch.run import Held, Trace, held_name, interleave, with_held


def trace(module: nn.Module, example: Tensor | tuple[Tensor, ...]) -> Graph:
    """The graph of `module`, for inputs shaped like `example`: (batch, *shape), or a tuple of such.

    The graph reads the module's tensors on every call, so it follows training. Calling `trace`
    again is cheap, and gives a new graph only if the module's structure has changed.
    A boolean or integer input, such as a padding mask, is held at its value: it must be the same
    for all the examples, and the graph takes only the other inputs.
    Raises `UnsupportedError` for what no layer covers, and `ValueError` for a wrong example.
    """
    if not isinstance(module, nn.Module):
        raise ValueError(f"the model is a {type(module).__name__}; pass a torch.nn.Module")
    batches, held = _varying_and_held(example)
    examples = tuple(x[:1] for x in batches)
    signature = *(x.shape for x in examples), *((i, x.shape, x.dtype) for i, x in held.items())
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
                known = traces[signature] = _trace_anew(module, examples, held)
            checks.check_batch_axis(module, known, batches)
    return known.graph(module)


def _varying_and_held(example: Tensor | tuple[Tensor, ...]) -> tuple[list[Tensor], Held]:
    batches = tuple(example) if isinstance(example, tuple | list) else (example,)
    if not batches or not all(isinstance(x, Tensor) for x in batches):
        raise ValueError("the example must be a (batch, *shape) tensor, or a tuple of them")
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
                "interval_bound and robust_loss allow; give the examples that share a value"
            )
    with torch.inference_mode(False):
        held = {i: x[:1].clone() for i, x in enumerate(batches) if not x.is_floating_point()}
    return [x for x in batches if x.is_floating_point()], held


def _trace_anew(module: nn.Module, examples: tuple[Tensor, ...], held: Held) -> Trace:
    training = tuple(path for path, part in module.named_modules() if part.training)

    def checked(output: Value, precision: torch.dtype, exported: bool) -> Trace:
        output = simplified(output, precision)
        graph = output.builder.finish(output, unbound, unbound)
        for node in graph.nodes.values():
            if node.op == LONE_ERF:
                raise aten.refusal("erf", node.source, "it is not a part of a GELU")
        draft = Trace(graph, precision, exported, training, held)
        return replace(draft, batched=checks.compare(module, draft, examples))

    if len(examples) == 1 and not held and sequential.is_plain(module):
        # On any failure the general path has the last word, and explains it.
        with suppress(ValueError, RuntimeError, IndexError, TypeError):
            output = sequential.lower(module, _start(examples, held)[0], examples[0])
            return checked(output, examples[0].dtype, exported=False)

    arguments = with_held(examples, held)
    checks.check_run(module, arguments)
    # Importing torch.export's machinery takes seconds, which plain models never pay.
    from fastdual.importers.torch import export

    constants = {position: parameter(held_name(position), x) for position, x in held.items()}
    operands: tuple[Value | Constant, ...] = interleave(_start(examples, held), constants)
    return checked(*export.lower(module, arguments, operands), exported=True)


def _start(examples: tuple[Tensor, ...], held: Held) -> list[Value]:
    builder = Builder()
    positions = [i for i in range(len(examples) + len(held)) if i not in held]
    names = ["input"] if len(examples) == 1 else [f"input{i}" for i in positions]
    pairs = zip(names, examples, strict=True)
    return [builder.input(name, tuple(x.shape[1:]), tuple(x.shape)) for name, x in pairs]
