"""float32 that is float32. TF32, which cuDNN uses by default, keeps only 10 bits of a factor."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import product
from threading import Lock

import torch

# Torch's public attribute for all of mkldnn sets the global switch instead.
_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
# A switch at "none" reads as its parent does. Parents come first.
SWITCHES = [("generic", "all"), *product(("cuda", "mkldnn"), ("all", "conv", "rnn", "matmul"))]


class _Switches(ABC):
    """The switches belong to the process, so only the last thread to leave puts them back."""

    def __init__(self) -> None:
        self.lock, self.users = Lock(), 0

    def __enter__(self) -> None:
        with self.lock:
            self.users += 1
            if self.users == 1:
                self._remember()
            self._switch()

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if self.users == 0:
                self._restore()

    @abstractmethod
    def _remember(self) -> None: ...

    @abstractmethod
    def _switch(self) -> None: ...

    @abstractmethod
    def _restore(self) -> None: ...


class _WithoutTf32(_Switches):
    def _switch(self) -> None:
        # The older switch too: torch.export reads it, and refuses if the two disagree.
        torch.backends.cudnn.allow_tf32 = False
        for switch in SWITCHES:
            _set(*switch, "ieee")

    def _remember(self) -> None:
        self.in_effect = {switch: _get(*switch) for switch in SWITCHES}
        self.own: dict[tuple[str, str], str] = {}
        for switch in SWITCHES:
            self.own[switch] = _get(*switch)
            _set(*switch, "none")
        # The newer switches are all off now, so torch refuses to read the older one if it is on.
        try:
            self.older_switch = torch.backends.cudnn.allow_tf32
        except RuntimeError:
            self.older_switch = True

    def _restore(self) -> None:
        torch.backends.cudnn.allow_tf32 = self.older_switch
        for switch in SWITCHES:
            _set(*switch, self.own[switch])
            # cuDNN's initial "tf32" yields to a parent, and one that was set does not.
            if _get(*switch) != self.in_effect[switch]:
                _set(*switch, "none")


_without_tf32 = _WithoutTf32()


@contextmanager
def full_precision() -> Iterator[None]:
    """No TF32, bfloat16 or autocast inside, and the caller's settings again afterwards."""
    with _without_tf32, ExitStack() as stack:
        for device in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


class _DirectConvolutions(_Switches):
    """cuDNN and NNPACK may convolve by Winograd's method or an FFT, which do not round as sums."""

    def _remember(self) -> None:
        self.cudnn = torch.backends.cudnn.enabled
        (self.nnpack,) = torch.backends.nnpack.set_flags(False)  # It has no public getter.

    def _switch(self) -> None:
        torch.backends.cudnn.enabled = False
        torch.backends.nnpack.set_flags(False)

    def _restore(self) -> None:
        torch.backends.cudnn.enabled = self.cudnn
        torch.backends.nnpack.set_flags(self.nnpack)


_direct_convolutions = _DirectConvolutions()


def direct_convolutions(wanted: bool) -> AbstractContextManager[None]:
    return _direct_convolutions if wanted else nullcontext()
