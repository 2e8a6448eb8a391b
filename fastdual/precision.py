"""float32 that is float32. TF32, which cuDNN uses by default, keeps only 10 bits of a factor."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import Any

import torch

_backends: Any = torch.backends
_cudnn, _mkldnn = _backends.cudnn, _backends.mkldnn
# Parents come first, so that a switch which only follows its parent is left to do so.
SWITCHES = [_backends, _cudnn, _cudnn.conv, _cudnn.rnn, _backends.cuda.matmul]
SWITCHES += [_mkldnn, _mkldnn.matmul, _mkldnn.conv]
FULL = "none", "ieee"


class _WithoutTf32:
    """The switches belong to the process, so only the last thread to leave puts them back."""

    def __init__(self) -> None:
        self.lock, self.users = Lock(), 0
        self.before: dict[Any, str] = {}

    def __enter__(self) -> None:
        with self.lock:
            self.users += 1
            if self.users == 1:
                self.before = {switch: switch.fp32_precision for switch in SWITCHES}
            if _cudnn.conv.fp32_precision not in FULL:
                # The older switch too: torch.export reads it, and refuses if the two disagree.
                _cudnn.allow_tf32 = False
            for switch in SWITCHES:
                if switch.fp32_precision not in FULL:
                    switch.fp32_precision = "ieee"

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if self.users == 0:
                if self.before[_cudnn.conv] not in FULL:
                    _cudnn.allow_tf32 = True
                for switch, precision in self.before.items():
                    if switch.fp32_precision != precision:
                        switch.fp32_precision = precision


_without_tf32 = _WithoutTf32()


@contextmanager
def full_precision() -> Iterator[None]:
    """No TF32, bfloat16 or autocast inside, and the caller's settings again afterwards."""
    with _without_tf32, ExitStack() as stack:
        for device in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield
