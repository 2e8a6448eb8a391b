"""Without a card, a missing `device=` shows once the default device is meta."""

import pytest
import torch


class NothingOnMeta(torch.overrides.TorchFunctionMode):
    """Otherwise an index on the meta device would pick from a real tensor without complaint."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        # torch itself makes an empty tensor to learn the default device.
        if getattr(result, "is_meta", False) and result.numel():
            pytest.fail(f"{function.__name__} lacks device=")
        if function.__name__.startswith("scatter_reduce") and result.dtype == torch.bool:
            pytest.fail("CUDA has no scatter_reduce of booleans")
        return result
