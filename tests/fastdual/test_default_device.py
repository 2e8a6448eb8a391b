"""Without a card, a missing `device=` still shows: the tensor lands on the default device."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from fastdual.optimize import adam
from tests.fastdual.device_jobs import (
    BY_LOSS,
    BY_OP,
    BY_REGION,
    BY_RULE,
    GRADIENT,
    SCREENED,
    SPLITTING,
)
from tests.meta_device import NothingOnMeta
from tests.sweep import SWEEP, some

JOBS = {
    **{name: job for name, job in BY_OP.items() if SWEEP or name.endswith(" 0")},
    **dict(some(BY_REGION.items(), 3)),
    **dict(some(BY_RULE.items(), 5)),
    **BY_LOSS,
    **SCREENED,
    **{
        name: partial(job, steps=adam.QUICK_STEPS + 1, tolerance=0)
        for name, job in some(SPLITTING.items(), 2)
    },
    **GRADIENT,
}


@pytest.mark.parametrize("name", JOBS)
def test_no_tensor_is_made_on_the_default_device(name):
    compute = JOBS[name]("cpu")
    expected = compute()  # first, since tracing has its own uses for the meta device
    with torch.device("meta"), NothingOnMeta():
        under_meta = compute()
    assert all(tensor.isfinite().all() for tensor in under_meta)
    assert_close(under_meta, expected)
