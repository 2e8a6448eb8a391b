"""The processes that train together: those that torchrun started, or this one alone."""

import gc
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from crosscheck.common.devices import usable_device


@dataclass(frozen=True)
class World:
    """All the processes, as the one with this `rank` sees them. Rank 0 is the main process."""

    device: torch.device
    rank: int = 0
    size: int = 1
    wrappers: list[nn.Module] = field(default_factory=list)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def shard(self) -> slice:
        """This process's part of any sequence."""
        return slice(self.rank, None, self.size)

    def wrap(self, module: nn.Module, unused_weights: bool) -> nn.Module:
        """The module with averaged gradients. `unused_weights` says that some weights get none."""
        if self.size == 1:
            return module
        wrapper = nn.parallel.DistributedDataParallel(module, find_unused_parameters=unused_weights)
        self.wrappers.append(wrapper)
        # The wrapper holds the process group, so a traceback must not be able to keep it alive.
        return cast(nn.Module, weakref.proxy(wrapper))

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum of the tensor over all processes."""
        if self.size == 1:
            return tensor
        summed = tensor.detach().to(self.device, copy=True)
        dist.all_reduce(summed)
        return summed.to(tensor.device)

    def broadcast_buffers(self, module: nn.Module) -> None:
        """Give every process the main one's running statistics."""
        for buffer in module.buffers() if self.size > 1 else ():
            dist.broadcast(buffer, 0)

    def on_main(self, work: Callable[[], Any]) -> Any:
        """Only the main process works. Every process gets its result, or its ValueError."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = work()
            except ValueError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], ValueError):
            raise outcome[0]
        return outcome[0]


@contextmanager
def process_group(device_name: str) -> Iterator[World]:
    """Join the processes that torchrun started, if it did. Each takes a card of its own."""
    distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ
    kind = device_name.partition(":")[0]
    own_card = distributed and kind != "cpu"
    name = f"{kind}:{os.environ.get('LOCAL_RANK', 0)}" if own_card else device_name
    device = usable_device(name, torch.float32)
    if own_card:
        torch.accelerator.set_device_index(device)
    if not distributed:
        yield World(device)
        return
    # torch imports this later, and its default arguments would then hold the group for ever.
    import_module("torch.distributed.nn")
    dist.init_process_group(dist.get_default_backend_for_device(device))
    world = World(device, dist.get_rank(), dist.get_world_size())
    try:
        yield world
    finally:
        # The group's threads end only with its last reference. One that outlives the interpreter
        # and then frees a tensor aborts the process.
        world.wrappers.clear()
        gc.collect()
        dist.destroy_process_group()
