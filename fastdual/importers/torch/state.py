"""Reading a module's tensors, and running it without leaving a mark on it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastdual.graph.errors import UnsupportedError
from fastdual.graph.precision import full_precision

PRECISIONS = (torch.float32, torch.float64)
# torch has no call that lists hooks. Should these tables be renamed, every module is exported.
HOOKS = ("forward_hooks", "forward_pre_hooks")


def qualify(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def describe(path: str, module: nn.Module) -> str:
    """A submodule as messages name it."""
    kind = type(module).__name__
    return f"submodule '{path}' ({kind})" if path else f"the forward of {kind}"


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, then buffers, then tensor attributes. Tied ones come under each name."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)
    for path, submodule in module.named_modules(remove_duplicate=False):
        for name, value in list(vars(submodule).items()):
            if isinstance(value, Tensor):
                yield qualify(path, name), value


def as_module_inputs(module: nn.Module, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Copies of `inputs` in the module's current dtype and on its device."""
    like = next((t for _, t in named_tensors(module) if t.is_floating_point()), None)
    if like is not None and like.dtype not in PRECISIONS:
        raise UnsupportedError(f"a module in {like.dtype} is not supported; call model.float()")
    dtype = torch.promote_types(inputs[0].dtype, torch.float32) if like is None else like.dtype
    device = (inputs[0] if like is None else like).device
    return tuple(
        x.detach().to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        for x in inputs
    )


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """Set aside the caller's lower precision and default device."""
    with full_precision(), ExitStack() as stack:
        if torch.get_default_device().type not in ("cpu", device.type):
            stack.enter_context(device)
        yield


@contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """Undo whatever is assigned or appended to the attributes of `module` and its submodules."""
    saved: list[tuple[Any, Any]] = []
    for submodule in module.modules():
        attributes = vars(submodule)
        saved.append((attributes, attributes.copy()))
        saved += [(v, v.copy()) for v in attributes.values() if isinstance(v, dict | list | set)]
    try:
        yield
    finally:
        for container, contents in saved:
            if isinstance(container, list):
                container[:] = contents
            elif container or contents:
                container.clear()
                container.update(contents)


@contextmanager
def on_copies(module: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Swap each tensor of `module` for a copy, and undo random draws. Yields the originals.

    Tied tensors get a copy each, so a trace reads each under its own name and survives untying.
    """
    originals = dict(named_tensors(module))
    devices = {t.device for t in originals.values() if t.is_cuda}
    with preserved(module), torch.random.fork_rng(devices, device_type="cuda"):
        for name, tensor in originals.items():
            path, _, attribute = name.rpartition(".")
            copy = tensor.detach().clone()
            if isinstance(tensor, nn.Parameter):
                copy = nn.Parameter(copy, tensor.requires_grad)
            setattr(module.get_submodule(path), attribute, copy)
        yield originals


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, f"_{kind}", True) for kind in HOOKS)


def global_hooks() -> list[int]:
    """The ids of the hooks that run around every module."""
    return [key for kind in HOOKS for key in getattr(nn.modules.module, f"_global_{kind}", ())]
