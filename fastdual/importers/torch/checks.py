"""What must hold of a module before it is traced, and of its graph afterwards."""

import traceback
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastdual.graph.dag import Graph
from fastdual.graph.errors import UnsupportedError, first_line
from fastdual.importers.torch import state
from fastdual.importers.torch.forward import Forward
from fastdual.importers.torch.run import Trace
from fastdual.importers.torch.state import describe
from fastdual.layers.jumps import Jumps
from fastdual.layers.registry import REGISTERED

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
DROPOUTS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)
SPREADS = (0.1, 2.0, 0.0, 0.5, 1.0)  # of the probes around the example, relative to its size
WIDE_SPREADS = (10.0, 1000.0)  # to wake ReLUs that are off near the example
ROUNDING_MARGIN = 64
JUMP_MARGIN = 8  # The effects of several jumps partly cancel when all are crossed at once.


class _WithoutGradients(TorchFunctionMode):
    """Export fails on a gradient too, but in words that do not say so."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            raise UnsupportedError(
                "takes a gradient, whose steps cannot be traced; "
                "write the derivative out in torch operations, layer by layer"
            )
        return func(*args, **(kwargs or {}))


def check_submodules(module: nn.Module) -> None:
    for path, submodule in module.named_modules():
        if problem := _problem(submodule):
            raise UnsupportedError(f"{describe(path, submodule)} {problem}")


def _problem(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "is TorchScript; pass the module that it was made from, or an ONNX file"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        return "has no weights yet; run the model once first"
    if isinstance(module, BATCH_NORMS) and module.running_mean is None:
        return "has no running statistics; use track_running_stats=True and call model.eval()"
    # torch.ao's quantisers read and write their own state as they run, in eval mode too.
    if hasattr(module, "fake_quant_enabled") and "forward" not in vars(module):
        return (
            "observes its input, even in eval mode; set its forward to "
            "torch.fake_quantize_per_tensor_affine, or the one per channel, with its scale and "
            "zero point, as docs/models.md shows"
        )
    drops = isinstance(module, DROPOUTS) and module.p > 0
    if module.training and (drops or isinstance(module, BATCH_NORMS)):
        return "is in training mode; call model.eval()"
    return None


def check_run(module: nn.Module, examples: tuple[Tensor, ...], forward: Forward) -> tuple[str, ...]:
    """The module must accept the example, have the outputs, and leave its own tensors alone.

    Gives the notes on outputs that are left out.
    """
    with state.on_copies(module) as originals:
        copies = {name: attrgetter(name)(module) for name in originals}
        try:
            with _WithoutGradients():
                result = forward.call(module, [x.clone() for x in examples])
        except UnsupportedError as error:
            raise UnsupportedError(f"{culprit(module, error)} {error}") from None
        except Exception as error:
            shapes = " and ".join(str(tuple(x.shape)) for x in examples)
            raise ValueError(
                f"{culprit(module, error)} fails on one example of shape {shapes}: "
                f"{first_line(error)}; pass (batch, *shape) with the shape that the model expects"
            ) from error
        buffers = dict(module.named_buffers())
        for name, before in originals.items():
            if not _identical(before, buffers.get(name, copies[name])):
                raise mutation_error(module, name)
    return forward.chosen(result)[1]


def mutation_error(module: nn.Module, name: str) -> UnsupportedError:
    path, _, attribute = name.rpartition(".")
    return UnsupportedError(
        f"{describe(path, module.get_submodule(path))} changes its tensor '{attribute}' "
        "when it runs; call model.eval(), or move that out of forward"
    )


def _identical(a: Tensor, b: Tensor) -> bool:
    if a.is_sparse:
        a, b = a.to_dense(), b.to_dense()
    return torch.equal(a, b) or (a.shape == b.shape and bool(((a == b) | a.isnan()).all()))


def culprit(module: nn.Module, error: BaseException) -> str:
    """The innermost submodule that was running when `error` was raised."""
    known = {id(submodule): (path, submodule) for path, submodule in module.named_modules()}
    owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return describe(*next((known[key] for key in reversed(owners) if key in known), ("", module)))


def compare(module: nn.Module, trace: Trace, examples: tuple[Tensor, ...]) -> bool:
    """Refuse a module that differs from its graph. Returns whether it can be run on batches."""
    graph, probes = trace.graph(module), _probes(examples, SPREADS)
    try:
        together = trace.call(module, *probes)
    except Exception:
        together = torch.empty(0)  # it takes one example only
    takes_batches = together.numel() == len(SPREADS) * graph.output_size
    for axis, length in enumerate(together.shape if takes_batches else ()):
        may_be_batch = axis == 0 or length == len(SPREADS)
        if may_be_batch and _agrees(graph, probes, together.movedim(axis, 0), trace.precision):
            return axis == 0

    alone = replace(trace, batched=False).run(module, *probes)
    if not _agrees(graph, probes, alone, trace.precision):
        raise UnsupportedError(
            f"{describe('', module)} differs from its own trace; {_remedy(module, graph)}"
        )
    if takes_batches:
        tokens_first = any(getattr(part, "batch_first", True) is False for part in module.modules())
        raise UnsupportedError(
            f"{describe('', module)} mixes the examples of a batch; "
            "make each row of its output depend on that row of the input alone"
            + (", and transpose around a layer with batch_first=False" if tokens_first else "")
        )
    return False


def check_batch_axis(module: nn.Module, trace: Trace, batches: list[Tensor]) -> None:
    """Refuse a lone example whose first axis would pass for the batch.

    x − mean broadcasts each channel of an image into an image of its own, so tracing succeeds.
    Such a module gives one answer for all the channels, and fails on any other number of them.
    """

    def answers_once(inputs: list[Tensor]) -> bool:
        try:
            return trace.call(module, *inputs).numel() == trace.detached.output_size
        except Exception:
            return False

    if trace.batched or len(batches[0]) == 1 or not answers_once(batches):
        return
    if not answers_once([torch.cat([x, x[:1]]) for x in batches]):
        raise ValueError(
            f"{describe('', module)} reads an input of shape {tuple(batches[0].shape)} as one "
            "example; add the batch axis, as in x[None]"
        )


def _remedy(module: nn.Module, graph: Graph) -> str:
    remedy = (
        "make it a fixed function of its input, written in torch operations, "
        "with no randomness or state"
    )
    if registered := sorted({node.op for node in graph.nodes.values()} & set(REGISTERED)):
        return f"check the forward of the layer registered for {', '.join(registered)}, or {remedy}"
    if torch.backends.mha.get_fastpath_enabled() and any(
        isinstance(part, nn.MultiheadAttention) for part in module.modules()
    ):
        return (
            "torch's fast path for attention treats masks differently, so run it with "
            f"torch.backends.mha.set_fastpath_enabled(False), or {remedy}"
        )
    return remedy


def still_agrees(module: nn.Module, trace: Trace, examples: tuple[Tensor, ...]) -> bool:
    probes = _probes(examples, SPREADS + WIDE_SPREADS)
    try:
        return _agrees(trace.graph(module), probes, trace.run(module, *probes), trace.precision)
    except Exception:
        return False  # tracing it again will name the cause


def _probes(examples: tuple[Tensor, ...], spreads: tuple[float, ...]) -> list[Tensor]:
    generator = torch.Generator("cpu").manual_seed(0)
    probes = []
    for example in examples:
        centre = example.nan_to_num(0.0, 0.0, 0.0)
        size = float(centre.abs().max())
        # The widest probe is at least of unit size: a tiny example may leave every ReLU off.
        widths = [max(s * size, s if s >= 1 or not size else 0.0) for s in spreads]
        noise = torch.randn(centre.numel(), len(spreads), generator=generator, device="cpu")
        steps = (noise.to(centre) * centre.new_tensor(widths)).T
        probes.append(centre + steps.reshape(len(spreads), *centre.shape[1:]).contiguous())
    return probes


def _agrees(graph: Graph, probes: list[Tensor], answers: Tensor, precision: torch.dtype) -> bool:
    """Equal up to rounding in `precision`, wherever neither side overflows."""
    ours = graph(*probes).reshape(len(probes[0]), -1)
    error = _finite(ours - answers.reshape(ours.shape).to(ours)).amax(1)
    eps = torch.finfo(precision).eps
    allowed = ROUNDING_MARGIN * eps * _finite(ours).amax(1)
    if (error <= allowed).all():
        return True
    # Cancellation makes rounding large beside the output. Measure it on the graph itself.
    single, double = (graph(*(x.to(dtype) for x in probes)) for dtype in state.PRECISIONS)
    rounding = _finite(single - double).max() * eps / torch.finfo(torch.float32).eps
    across = (_across_jumps(graph, probes, side * ROUNDING_MARGIN * eps) for side in (-1, 1))
    jumped = torch.maximum(*(_finite(y - ours).amax(1) for y in across))
    return bool((error <= allowed + ROUNDING_MARGIN * rounding + JUMP_MARGIN * jumped).all())


def _across_jumps(graph: Graph, probes: list[Tensor], share: float) -> Tensor:
    """The output, if what lies within rounding of a jump falls on one side of it."""
    values = dict(zip(graph.inputs, probes, strict=True))
    for name, layer in graph.bind(probes[0]).items():
        inputs = [values[source] for source in layer.node.inputs]
        if isinstance(layer, Jumps):
            inputs = [z + share * _finite(z).max() for z in inputs]
        values[name] = layer.forward(*inputs)
    return values[graph.output].flatten(1)


def _finite(values: Tensor) -> Tensor:
    return values.abs().nan_to_num(0.0, 0.0, 0.0)
