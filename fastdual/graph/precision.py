"""float32 that is float32. TF32, which cuDNN uses by default, keeps only 10 bits of a factor."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import product
from threading import Lock

import torch

# Torch's public attribute for all of mkldnn sets the global switch instead.
_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
# A switch at "none" reads as its parent does. Parents come first.
SWITCHES = [("generic", "all"), *product(("cuda", "mkldnn"), ("all", "conv", "rnn", "matmul"))]


class _Shared:
    """The switches belong to the process, so only the last thread to leave puts them back."""

    def __init__(
        self, restoring: Callable[[], AbstractContextManager[object]], switch: Callable[[], None]
    ) -> None:
        self.restoring, self.switch = restoring, switch
        self.lock, self.users, self.stack = Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            self.users += 1
            if self.users == 1:
                self.stack.enter_context(self.restoring())
            self.switch()

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if self.users == 0:
                self.stack.close()


def _switch_off_tf32() -> None:
    # The older switch too: torch.export reads it, and refuses if the two disagree.
    torch.backends.cudnn.allow_tf32 = False
    for switch in SWITCHES:
        _set(*switch, "ieee")


@contextmanager
def _restoring_tf32() -> Iterator[None]:
    in_effect, own = {switch: _get(*switch) for switch in SWITCHES}, {}
    for switch in SWITCHES:
        own[switch] = _get(*switch)
        _set(*switch, "none")
    # The newer switches are all off now, so torch refuses to read the older one if it is on.
    try:
        older_switch = torch.backends.cudnn.allow_tf32
    except RuntimeError:
        older_switch = True
    yield
    torch.backends.cudnn.allow_tf32 = older_switch
    for switch in SWITCHES:
        _set(*switch, own[switch])
        # cuDNN's initial "tf32" yields to a parent, and one that was set does not.
        if _get(*switch) != in_effect[switch]:
            _set(*switch, "none")


def _switch_off_fast_convolutions() -> None:
    """cuDNN and NNPACK may convolve by Winograd's method or an FFT, which do not round as sums."""
    torch.backends.cudnn.enabled = False
    torch.backends.nnpack.set_flags(False)


@contextmanager
def _restoring_convolutions() -> Iterator[None]:
    cudnn = torch.backends.cudnn.enabled
    with torch.backends.nnpack.flags(False):
        yield
    torch.backends.cudnn.enabled = cudnn


_without_tf32 = _Shared(_restoring_tf32, _switch_off_tf32)
_direct_convolutions = _Shared(_restoring_convolutions, _switch_off_fast_convolutions)


@contextmanager
def full_precision() -> Iterator[None]:
    """No TF32, bfloat16 or autocast inside, and the caller's settings again afterwards."""
    with _without_tf32, ExitStack() as stack:
        for device in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


def direct_convolutions(wanted: bool) -> AbstractContextManager[None]:
    return _direct_convolutions if wanted else nullcontext()
